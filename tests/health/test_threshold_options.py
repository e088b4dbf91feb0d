"""Each option of the health processor has the effect that docs/configuration.md describes."""

from functools import partial

import pytest

from otelproc.processors.health.processor import HealthProcessor
from support.faults import build_node_scrape
from support.harness import BASE_TIME
from support.otlp import decode_events
from support.scenario import JobScenario


def start_scenario(harness, **options):
    """Add a health processor with `options`, and send healthy scrapes up to BASE_TIME."""
    scenario = JobScenario(harness.add_processor(HealthProcessor, "health", **options))
    return scenario.run_steps([BASE_TIME - 10, BASE_TIME], build_node_scrape)


def send_scrapes(scenario, end_offset_seconds, overrides):
    """Send a scrape every 10 s, up to and including BASE_TIME + `end_offset_seconds`."""
    times_seconds = range(scenario.harness.now_seconds + 10, BASE_TIME + end_offset_seconds + 1, 10)
    scenario.run_steps(times_seconds, partial(build_node_scrape, overrides=overrides))


def get_levels(harness, check_name):
    return [row["level"] for row in harness.get_report("check")["rows"] if row["check"] == check_name]


# Each case has the options, the check, the name of a value in the scrape, and the expected level by value.
THRESHOLD_CASES = [
    ({"critical_xids": [31]}, "xid", "XID_ERRORS", {31: "critical", 79: "warning"}),
    ({"harmless_xids": [31]}, "xid", "XID_ERRORS", {31: None, 45: "warning"}),
    ({"correctable_errors": 10}, "ecc", "ECC_SBE_VOL_TOTAL", {10: None, 11: "warning"}),
    ({"remapped_rows": 5}, "memory_repair", "UNCORRECTABLE_REMAPPED_ROWS", {4: None, 5: "warning"}),
    # The scrape also has one page that was retired for a double-bit error.
    ({"retired_pages": 10}, "memory_repair", "RETIRED_SBE", {9: None, 10: "critical"}),
    ({"warning_celsius": 60}, "temperature", "GPU_TEMP", {59: None, 60: "warning"}),
    ({"warning_celsius": {"nvidia": 60, "amd": 50}}, "temperature", "GPU_TEMP", {59: None, 60: "warning"}),
    ({"critical_celsius": 90}, "temperature", "GPU_TEMP", {89: "warning", 90: "critical"}),
    ({"pcie_width": 8}, "pcie_width", "PCIE_LINK_WIDTH", {8: None, 4: "critical"}),
    # The counter starts at 900.
    ({"pcie_replays_per_minute": 5}, "pcie_replays", "PCIE_REPLAY_COUNTER", {905: None, 906: "warning"}),
    # The counter starts at 7, and the scrape interval is 10 s.
    (
        {"link_crc_errors_per_second": 2},
        "gpu_link",
        "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL",
        {26: "warning", 27: "critical"},
    ),
    # The values are 200 Gb/s and 100 Gb/s. The port's earlier rate is 400 Gb/s.
    ({"infiniband_gbps": 200}, "infiniband", "rate_bytes_per_second", {2.5e10: None, 1.25e10: "warning"}),
    # The file system has 100 bytes.
    ({"disk_warning": 0.75}, "disk", "avail_bytes", {26: None, 25: "warning"}),
    ({"disk_critical": 0.95}, "disk", "avail_bytes", {6: "warning", 5: "critical"}),
]


@pytest.mark.parametrize(
    ("options", "check_name", "overrides", "expected_level"),
    [
        pytest.param(options, check_name, {name: value}, level, id=f"{next(iter(options))}-{value}")
        for options, check_name, name, levels_by_value in THRESHOLD_CASES
        for value, level in levels_by_value.items()
    ],
)
def test_the_configured_threshold_determines_the_level(
    harness, options, check_name, overrides, expected_level
):
    send_scrapes(start_scenario(harness, **options), 10, overrides)
    assert get_levels(harness, check_name) == ([expected_level] if expected_level else [])


@pytest.mark.parametrize(("port", "expected_levels"), [("mlx5_0:1", []), ("mlx5_1:1", ["critical"])])
def test_a_port_in_infiniband_ports_must_be_active(harness, port, expected_levels):
    """The port mlx5_1:1 has never been active."""
    start_scenario(harness, infiniband_ports=[port])
    assert get_levels(harness, "infiniband") == expected_levels


@pytest.mark.parametrize(("used_mib", "expected_levels"), [(100, []), (101, ["warning"])])
def test_a_free_gpu_is_a_warning_above_leftover_mib(harness, used_mib, expected_levels):
    send_scrapes(start_scenario(harness, leftover_mib=100), 150, {"FB_USED": used_mib})
    assert get_levels(harness, "leftovers") == expected_levels


def test_the_leftovers_warning_is_delayed_by_leftover_for(harness):
    scenario = start_scenario(harness, leftover_for="30s")
    send_scrapes(scenario, 30, {"FB_USED": 1024})
    assert get_levels(harness, "leftovers") == []
    send_scrapes(scenario, 40, {"FB_USED": 1024})
    assert get_levels(harness, "leftovers") == ["warning"]


def test_an_application_xid_stays_active_for_events_last(harness):
    scenario = start_scenario(harness, events_last="1m")
    send_scrapes(scenario, 60, {"XID_ERRORS": 31})
    assert get_levels(harness, "xid") == ["warning"]
    send_scrapes(scenario, 80, {"XID_ERRORS": 31})
    assert get_levels(harness, "xid") == []


def test_a_node_without_samples_is_a_warning_after_silent_after(harness):
    scenario = start_scenario(harness, silent_after="5m")
    scenario.run_steps(range(BASE_TIME + 10, BASE_TIME + 300, 10))
    assert get_levels(harness, "silent") == []
    scenario.run_steps(range(BASE_TIME + 300, BASE_TIME + 330, 10))
    assert get_levels(harness, "silent") == ["warning"]


def test_log_records_go_only_to_the_pipeline_in_logs_to(harness):
    log_requests = harness.resources.internal_logs["logs/health"] = []
    send_scrapes(start_scenario(harness, logs_to="logs/health"), 10, {"GPU_TEMP": 99})
    events = [event for request in log_requests for event in decode_events(request.body)]
    assert [event.labels["check"] for event in events] == ["temperature"]
    assert harness.events == []
