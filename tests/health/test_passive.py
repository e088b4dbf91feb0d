"""The health processor detects each fault in time, and reports no false positives."""

from functools import partial

import pytest

from otelproc.health.results import CRITICAL, LEVEL_NAMES, OK, UNKNOWN
from otelproc.processors.health.processor import HealthProcessor
from support.fakes import make_job, make_node
from support.faults import FAULT_CASES, build_node_scrape
from support.harness import BASE_TIME
from support.otlp import STALE, make_gauge
from support.scenario import JobScenario, make_readings

GPU_1_GRES = ["gpu:1(IDX:1)"]
DCGM_BLANK_INT64 = 9223372036854775792


@pytest.fixture
def scenario(harness):
    harness.add_processor(HealthProcessor, "health", mounts=["/scratch"])
    return JobScenario(harness, (make_job(101, BASE_TIME, gres=GPU_1_GRES), None))


def get_findings(harness, **query):
    rows = harness.get_report("check", **query)["rows"]
    return [(row["level"], row["node"], row["gpu"], row["check"], row["jobs"]) for row in rows]


def get_last_level(scenario, check_name, **labels):
    _, level = scenario.get_series("slurm_gpu_health", check=check_name, **labels)[-1]
    return level


def build_times(first_offset_seconds, last_offset_seconds, step_seconds=10):
    """Return times relative to BASE_TIME. Both offsets are inclusive."""
    return range(BASE_TIME + first_offset_seconds, BASE_TIME + last_offset_seconds + 1, step_seconds)


@pytest.mark.parametrize("fault", FAULT_CASES.values(), ids=list(FAULT_CASES))
def test_a_fault_is_reported_with_its_job_within_two_intervals(harness, scenario, fault):
    build_faulty_scrape = partial(build_node_scrape, overrides=fault.overrides)
    gpu_labels = {"gpu": "1"} if fault.is_gpu_fault else {}
    scenario.run_steps(build_times(0, 30), build_node_scrape)
    assert get_findings(harness) == []
    assert get_last_level(scenario, fault.check_name, **gpu_labels) == OK
    if fault.has_pending_period:
        scenario.run_steps(build_times(40, 150), build_faulty_scrape)
        assert get_findings(harness) == []
        scenario.run_steps(build_times(150, 160), build_faulty_scrape)
    else:
        scenario.run_steps(build_times(40, 50), build_faulty_scrape)

    affects_job = "files in /dev" not in fault.overrides
    expected_jobs = "101 (alice)" if affects_job else ""
    assert get_findings(harness) == [
        (fault.level, "n1", gpu_labels.get("gpu", ""), fault.check_name, expected_jobs)
    ]
    (event,) = harness.events
    assert fault.expected_message in event.value
    assert event.labels["level"] == fault.level
    assert event.labels.get("job_id", "") == ("101" if affects_job else "")
    series_labels = {"gpu": "1", "job_id": "101"} if fault.is_gpu_fault else {}
    level = get_last_level(scenario, fault.check_name, slurm_cluster="lab", **series_labels)
    assert level == LEVEL_NAMES.index(fault.level)
    assert harness.get_report("check", restricted_to_user="bob")["rows"][0]["jobs"] == ""
    harness.restart()
    assert len(get_findings(harness)) == 1


def test_a_check_returns_to_ok_after_a_transient_fault(harness, scenario):
    overrides_by_offset = {
        40: {"lost": 1},
        50: {"lost": 1},
        60: {"CLOCK_THROTTLE_REASONS": 8},
        90: {"GPU_TEMP": 90},
    }
    for time_seconds in build_times(0, 300):
        overrides = overrides_by_offset.get(time_seconds - BASE_TIME)
        scenario.run_step(time_seconds, build_node_scrape(time_seconds, overrides))
    assert [(event.labels["check"], event.labels["level"]) for event in harness.events] == [
        ("gpu_count", "critical"),
        ("gpu_count", "ok"),
        ("temperature", "warning"),
        ("temperature", "ok"),
    ]


def test_a_check_without_valid_input_is_unknown(scenario):
    for time_seconds in build_times(0, 20):
        blank_ecc = make_gauge(
            time_seconds, DCGM_BLANK_INT64, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", Hostname="n1", gpu=0
        )
        scenario.run_step(time_seconds, [*make_readings(time_seconds, celsius=40), blank_ecc])
    assert get_last_level(scenario, "temperature") == OK
    for check_name in ("ecc", "xid", "infiniband", "leftovers"):
        assert get_last_level(scenario, check_name) == UNKNOWN


def test_a_check_becomes_unknown_when_its_input_stops(scenario):
    scenario.run_steps(build_times(30, 40), build_node_scrape)
    scenario.run_steps(build_times(50, 200), partial(make_readings, celsius=40, labels={"UUID": "GPU-0"}))
    assert get_last_level(scenario, "ecc", gpu="0") == UNKNOWN
    assert get_last_level(scenario, "infiniband") == UNKNOWN


def test_the_series_are_emitted_as_soon_as_a_job_starts(scenario):
    scenario.runs.append((make_job(102, BASE_TIME + 25, gres=["gpu:1(IDX:2)"]), None))
    scenario.run_steps(build_times(0, 30), build_node_scrape)
    assert scenario.get_series("slurm_gpu_health", check="ecc", job_id="102") == [(BASE_TIME + 30, OK)]


def test_a_new_series_set_with_the_same_jobs_causes_no_extra_emission(scenario):
    scenario.run_steps(build_times(0, 10), build_node_scrape)
    emitted_points = scenario.get_series("slurm_gpu_health")
    extra_point = make_gauge(BASE_TIME + 20, 1, "node_load1", Hostname="n1")
    scenario.run_step(BASE_TIME + 20, [*build_node_scrape(BASE_TIME + 20), extra_point])
    assert scenario.get_series("slurm_gpu_health") == emitted_points


def test_an_xid_stays_attributed_to_the_job_that_ran_when_the_gauge_changed(harness, scenario):
    scenario.runs = [
        (make_job(101, BASE_TIME, gres=GPU_1_GRES), BASE_TIME + 35),
        (make_job(102, BASE_TIME + 45, gres=GPU_1_GRES), None),
    ]
    scenario.run_steps([BASE_TIME], build_node_scrape)
    scenario.run_steps(build_times(40, 80, 40), partial(build_node_scrape, overrides={"XID_ERRORS": 62}))
    build_harmless_xid_scrape = partial(build_node_scrape, overrides={"XID_ERRORS": 45})
    scenario.run_steps(build_times(120, 4000, 40), build_harmless_xid_scrape)
    assert get_findings(harness) == [("critical", "n1", "1", "xid", "101 (alice)")]
    assert len(harness.events) == 1
    assert get_last_level(scenario, "xid", job_id="101", gpu="1") == CRITICAL
    assert not scenario.get_series("slurm_gpu_health", check="xid", job_id="102")
    harness.nodes[0]["boot_time"] = BASE_TIME + 4010
    scenario.run_steps(build_times(4020, 4040), build_harmless_xid_scrape)
    assert get_findings(harness) == []


def test_an_xid_from_before_the_first_sample_is_attributed_to_no_job(harness, scenario):
    for time_seconds in build_times(0, 30):
        metrics = build_node_scrape(time_seconds, {"XID_ERRORS": 79})
        metrics += build_node_scrape(time_seconds, {"XID_ERRORS": 31}, "n2")
        scenario.run_step(time_seconds, metrics)
    assert get_findings(harness) == [("warning", "n1", "1", "xid", "")]


def test_memory_use_on_a_free_gpu_is_attributed_to_its_last_job(harness, scenario):
    scenario.runs = [(make_job(101, BASE_TIME, gres=GPU_1_GRES), BASE_TIME + 195)]
    build_scrape = partial(build_node_scrape, overrides={"FB_USED": 40960})
    scenario.run_steps(build_times(0, 310), build_scrape)
    assert get_findings(harness) == []
    scenario.run_steps([BASE_TIME + 320], build_scrape)
    assert get_findings(harness) == [("warning", "n1", "1", "leftovers", "101 (alice)")]


def test_a_minority_driver_version_is_a_warning(harness, scenario):
    harness.nodes.append(make_node("n3"))
    for time_seconds in build_times(0, 20):
        metrics = build_node_scrape(time_seconds)
        metrics += build_node_scrape(time_seconds, host="n2", driver="535.2")
        metrics += build_node_scrape(time_seconds, host="n3")
        scenario.run_step(time_seconds, metrics)
    assert get_findings(harness) == [("warning", "n2", "", "driver_version", "")]


NO_DATA_CASES = {
    "exporter down": ({"state": "mixed"}, "warning"),
    "unreachable": ({"state": ["DOWN", "NOT_RESPONDING"], "reason": "Not responding"}, "critical"),
    "drained": ({"state": "idle", "state_flags": ["DRAIN", "NOT_RESPONDING"], "reason": "repair"}, None),
    "set down": ({"state": ["DOWN", "NOT_RESPONDING"], "reason": "repair"}, None),
    "powered down": ({"state": ["IDLE", "POWERED_DOWN"]}, None),
    "removed": ({"name": "n9", "hostname": "n9", "address": "n9"}, None),
}


def build_stale_markers(time_seconds):
    markers = []
    for metric in build_node_scrape(time_seconds):
        labels = {pair.key: pair.value.string_value for pair in metric.gauge.data_points[0].attributes}
        markers.append(make_gauge(time_seconds, STALE, metric.name, **labels))
    return markers


@pytest.mark.parametrize(("node_fields", "expected_level"), NO_DATA_CASES.values(), ids=list(NO_DATA_CASES))
def test_the_level_of_a_node_without_samples_depends_on_its_slurm_state(
    harness, scenario, node_fields, expected_level
):
    scenario.runs = []
    scenario.run_steps(build_times(0, 30), build_node_scrape)
    scenario.run_steps([BASE_TIME + 40], build_stale_markers)
    harness.nodes[0] |= node_fields
    scenario.run_steps(build_times(50, 140))
    assert get_findings(harness) == []
    scenario.run_steps(build_times(150, 160))
    assert get_findings(harness) == ([(expected_level, "n1", "", "silent", "")] if expected_level else [])
    is_removed = "name" in node_fields
    assert get_last_level(scenario, "gpu_count") == (STALE if is_removed else UNKNOWN)
    # n2 has never sent a sample, so another replica may be responsible for it.
    assert not scenario.get_series("slurm_gpu_health", slurm_node="n2")

    harness.nodes[0] = make_node("n1")
    scenario.run_steps(build_times(170, 190), build_node_scrape)
    assert get_findings(harness) == []
    for check_name in ("silent", "gpu_count", "ecc"):
        assert get_last_level(scenario, check_name) == OK


def test_the_downtime_of_otelproc_does_not_count_as_time_without_samples(harness, scenario):
    scenario.run_steps(build_times(0, 30), build_node_scrape)
    harness.restart()
    scenario.run_steps(build_times(1000, 1020))
    scenario.run_steps(build_times(1030, 1050), build_node_scrape)
    assert harness.events == []


def test_a_scrape_in_several_requests_causes_no_finding(harness, scenario):
    for time_seconds in build_times(0, 60):
        metrics = build_node_scrape(time_seconds)
        for request_metrics in (metrics[:50], metrics[50:-6], metrics[-6:]):
            scenario.run_step(time_seconds, request_metrics)
    assert harness.events == []
    assert get_last_level(scenario, "gpu_count") == OK


def test_a_missing_gpu_is_identified_after_the_others_are_renumbered(harness, scenario):
    def build_renumbered_scrape(time_seconds):
        return [
            metric
            for gpu in range(7)
            for metric in make_readings(time_seconds, gpu, labels={"UUID": f"GPU-{gpu + 1}"}, celsius=30)
        ]

    scenario.run_steps(build_times(0, 10), build_node_scrape)
    scenario.run_steps(build_times(20, 30), build_renumbered_scrape)
    assert "Missing: 0 (GPU-0). Working: 0 (GPU-1)" in harness.events[0].value


def test_nodes_ignore_nodes_and_skip_select_what_is_checked(make_harness):
    def build_scrape(time_seconds):
        overrides = {"GPU_TEMP": 99, "ECC_DBE_VOL_TOTAL": 1}
        return [
            metric
            for host in ("n1", "n2", "n4")
            for metric in build_node_scrape(time_seconds, overrides, host)
        ]

    harness = make_harness()
    harness.add_processor(HealthProcessor, "health", nodes="n[1-3]", ignore_nodes="n1", skip=["ecc"])
    harness.nodes += [make_node("n3"), make_node("n4")]
    JobScenario(harness).run_steps(build_times(0, 130), build_scrape)
    assert get_findings(harness) == [
        ("critical", "n2", "1", "temperature", ""),
        ("warning", "n3", "", "silent", ""),
    ]


def test_each_gpu_counts_once_on_a_node_with_two_vendors_and_duplicate_exporters(harness, scenario):
    def build_scrape(time_seconds):
        metrics = [metric for gpu in range(4) for metric in make_readings(time_seconds, gpu, celsius=40)]
        metrics += [
            make_gauge(
                time_seconds, 0, "nvml.gpu.utilization", Hostname="n1", gpu_number=gpu, uuid=f"GPU-{gpu}"
            )
            for gpu in range(4)
        ]
        if (time_seconds - BASE_TIME) % 60 == 0:  # The AMD exporter has a longer interval.
            for gpu in range(4, 8):
                metrics += make_readings(time_seconds, gpu, amd=True, celsius=40)
        return [*metrics, make_gauge(time_seconds, 4, "node_gpu_device_files", Hostname="n1", kind="nvidia")]

    scenario.run_steps(build_times(0, 300), build_scrape)
    assert harness.events == []
    assert get_last_level(scenario, "gpu_count") == OK
