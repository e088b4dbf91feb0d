"""Levels follow DCGM's and RDC's health watches and NVIDIA's XID catalog. A repeated XID is a new event."""

import pytest

from otelproc.processors.health.processor import HealthProcessor
from support.fakes import make_job
from support.harness import BASE_TIME
from support.otlp import make_gauge
from support.scenario import JobScenario, make_readings


@pytest.fixture
def scenario(harness):
    harness.add_processor(HealthProcessor, "health", skip=["gpu_count"])
    return JobScenario(harness, (make_job(101, BASE_TIME), None))


def build_scrape(time_seconds, values, **labels):
    points = [
        make_gauge(time_seconds, value, name, Hostname="n1", gpu=0, **labels)
        for name, value in values.items()
    ]
    return [*make_readings(time_seconds, celsius=40), *points]


def get_findings(harness):
    return [(row["check"], row["level"]) for row in harness.get_report("check")["rows"]]


def get_event_levels(harness):
    return [event.labels["level"] for event in harness.events]


@pytest.mark.parametrize(
    ("field", "old_value", "new_value", "expected_finding"),
    [
        ("GET_GPU_RECOVERY_ACTION", 0, 4, ("driver_verdict", "critical")),
        ("GPU_RECOVERY_ACTION", 0, 3, ("driver_verdict", "warning")),
        ("RETIRED_SBE", 0, 11, None),
        ("RETIRED_DBE", 10, 11, None),
        ("RETIRED_SBE", 0, 62, None),
        ("RETIRED_SBE", 0, 63, ("memory_repair", "critical")),
        ("RETIRED_DBE", 16, 17, None),
        ("RETIRED_DBE", 16, 18, ("memory_repair", "critical")),
        ("RETIRED_PENDING", 0, 1, ("memory_repair", "warning")),
        ("UNCORRECTABLE_REMAPPED_ROWS", 0, 512, ("memory_repair", "warning")),
        ("XID_ERRORS", 0, 63, ("xid", "warning")),
        ("XID_ERRORS", 0, 45, None),
    ],
)
def test_a_dcgm_field_has_the_vendors_level(harness, scenario, field, old_value, new_value, expected_finding):
    for step, value in enumerate([old_value, old_value, new_value, new_value]):
        time_seconds = BASE_TIME + 10 * step
        scenario.run_step(time_seconds, build_scrape(time_seconds, {f"DCGM_FI_DEV_{field}": value}))
    assert get_findings(harness) == ([expected_finding] if expected_finding else [])


@pytest.mark.parametrize(
    ("mount", "file_system", "expected_level"),
    [
        ("/var/lib/docker/containers/4f/mounts/shm", "tmpfs", None),
        ("/run/containerd/io.containerd.grpc.v1.cri/sandboxes/4f/shm", "tmpfs", None),
        ("/opt/containers/4f/shm", "tmpfs", "warning"),
        ("/tmp", "tmpfs", "critical"),
        ("/var/lib/docker", "xfs", "critical"),
    ],
)
def test_a_full_file_system_is_critical_only_if_it_is_a_node_disk(
    harness, scenario, mount, file_system, expected_level
):
    labels = {"Hostname": "n1", "mountpoint": mount, "fstype": file_system}
    values = {"node_filesystem_size_bytes": 64 << 20, "node_filesystem_avail_bytes": 0}
    scenario.run_step(
        BASE_TIME, [make_gauge(BASE_TIME, value, name, **labels) for name, value in values.items()]
    )
    assert get_findings(harness) == ([("disk", expected_level)] if expected_level else [])


def test_rdcs_accumulating_ecc_counter_is_critical_while_it_increases(harness, scenario):
    def send_counter(start_offset_seconds, end_offset_seconds, get_value):
        for offset_seconds in range(start_offset_seconds, end_offset_seconds, 10):
            time_seconds = BASE_TIME + offset_seconds
            point = make_gauge(
                time_seconds, get_value(offset_seconds), "ecc_uncorrect_total", gpu_index=0, hostname="n1"
            )
            scenario.run_step(time_seconds, [point])

    send_counter(0, 30, lambda offset_seconds: 0)
    assert get_findings(harness) == []
    send_counter(30, 300, lambda offset_seconds: offset_seconds)
    assert get_findings(harness) == [("ecc", "critical")]
    send_counter(300, 500, lambda offset_seconds: 290)  # The counter stops increasing after a GPU reset.
    assert get_findings(harness) == []
    assert get_event_levels(harness) == ["critical", "ok"]


def test_a_fault_that_begins_and_ends_in_one_request_emits_both_events(harness, scenario):
    points = [
        point
        for offset_seconds, celsius in ((0, 40), (10, 99), (20, 40))
        for point in make_readings(BASE_TIME + offset_seconds, celsius=celsius)
    ]
    scenario.run_step(BASE_TIME + 30, points)
    assert get_event_levels(harness) == ["critical", "ok"]
    assert "99°C" in harness.events[0].value


XID_SERIES = {
    "gauge": ({"DCGM_FI_DEV_XID_ERRORS": 79}, {"err_code": 79}),
    "window": ({"DCGM_EXP_XID_ERRORS_COUNT": 1}, {"xid": 79}),
    "total": ({"DCGM_EXP_XID_ERRORS_TOTAL": 1}, {"xid": 79}),
}


@pytest.mark.parametrize(("values", "labels"), XID_SERIES.values(), ids=list(XID_SERIES))
@pytest.mark.parametrize("healthy_scrape_count", [0, 1, 5])
def test_an_xid_that_recurs_after_a_reboot_is_critical_again(
    harness, scenario, values, labels, healthy_scrape_count
):
    def send_scrapes(start_offset_seconds, scrape_count, has_xid):
        for step in range(scrape_count):
            time_seconds = BASE_TIME + start_offset_seconds + 10 * step
            scenario.run_step(time_seconds, build_scrape(time_seconds, values if has_xid else {}, **labels))

    send_scrapes(0, 2, has_xid=False)
    send_scrapes(20, 3, has_xid=True)
    assert get_findings(harness) == [("xid", "critical")]
    harness.nodes[0]["boot_time"] = BASE_TIME + 60
    scenario.run_step(BASE_TIME + 70)
    assert get_findings(harness) == []
    send_scrapes(80, healthy_scrape_count, has_xid=False)
    send_scrapes(130, 3, has_xid=True)
    assert get_findings(harness) == [("xid", "critical")]
    assert get_event_levels(harness).count("critical") == 2


def test_an_xid_series_that_ends_and_returns_is_a_new_event(harness, scenario):
    for step, has_xid in enumerate([False, False, True, True, False, False, True, True]):
        time_seconds = BASE_TIME + 10 * step
        values = {"DCGM_FI_DEV_XID_ERRORS": 31} if has_xid else {}
        scenario.run_step(time_seconds, build_scrape(time_seconds, values))
    assert [event.time_seconds - BASE_TIME for event in harness.events] == [20, 60]


def test_a_second_sender_without_the_xid_series_does_not_repeat_the_event(harness, scenario):
    harness.poll_slurm(BASE_TIME + 600)
    for offset_seconds in range(0, 300, 5):
        has_xid_series = offset_seconds % 30 == 0
        xid_code = 31 if offset_seconds else 0
        values = {"DCGM_FI_DEV_XID_ERRORS": xid_code} if has_xid_series else {}
        harness.send(build_scrape(BASE_TIME + offset_seconds, values), {"service.name": str(has_xid_series)})
    assert get_event_levels(harness) == ["warning"]
