"""Run every query of the committed dashboards on a real Prometheus and compare with hand-calculated values."""

import itertools
import json
import re
import subprocess
import sys
import time

import pytest
import requests

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.telemetry.metrics import SELF_METRIC_DESCRIPTIONS
from support import fakes
from support.dashboards import DASHBOARDS, VARIABLES, list_panels, parse_variable_query, substitute_variables
from support.environment import DATA_DIRECTORY, REPOSITORY_ROOT, require_executable
from support.fakes import make_job
from support.otlp import make_gauge
from support.scenario import JobScenario, make_readings

ALERTS_PATH = REPOSITORY_ROOT / "config/prometheus/alerts.yaml"
ALERT_TESTS_PATH = DATA_DIRECTORY / "alerts-test.yaml"
GRAFANA_UNITS = {"none", "short", "s", "percentunit", "bytes", "kwatth", "watt", "celsius", "hertz", "cps", "dateTimeAsIso"}  # fmt: skip
MIB = 2**20
START_SECONDS = int(time.time()) // 60 * 60 - 1500
NOW_SECONDS = START_SECONDS + 1205

# For 600 s, job 101 runs on an NVIDIA GPU at 80% and 400 W, and on an AMD GPU at 40% and 200 W. Job 102 then
# leaves the NVIDIA GPU idle at 100 W. GPU 1 of n1 is active at 300 W without a job, and GPU 0 of n1 has ECC
# errors. The last sample is 5 s before NOW_SECONDS.
EXPECTED_JOB_TABLE = [
    [1 / 6, 0],
    [1 / 3, 1 / 6],
    [0.6, 0],
    [1, 1],
    [START_SECONDS * 1000, (START_SECONDS + 600) * 1000],
    [(START_SECONDS + 601) * 1000, (START_SECONDS + 1201) * 1000],
]
# A key is a panel title or a $variable. A panel has a label value, a number, or a list of values per query.
EXPECTED_RESULTS = {
    "job": {
        "User": "alice",
        "Account": "vision",
        "Partition": "batch",
        "Nodes": 2,
        "GPUs": 2,
        "Run time": 600,
        "Mean utilization": 0.6,
        "Idle time": 0,
        "Coverage": 1,
        "Peak memory": 80 * MIB,
        "Energy": 0.1,
        "Energy coverage": 1,
        "Utilization by GPU": [[0.4, 0.8]],
        "Usage by GPU": [[0, 0], [0.4, 0.8], [1, 1], [40 * MIB, 80 * MIB], [1 / 30, 2 / 30]],
        "CPUs used": [[1, 3]],
        "Host memory": [[100 * MIB, 300 * MIB], [400 * MIB, 400 * MIB]],
        "Memory": [[40 * MIB, 80 * MIB]],
        "Power": [[200, 400]],
        "Temperature": [[50, 50]],
        "Clock": [[1e9, 1e9]],
        "SM activity": [[0.2, 0.4]],
        "Tensor activity": [[0.1, 0.2]],
        "Highest health level (2 = critical)": [[0, 2]],
        "$cluster": ["lab"],
        "$node": ["n1", "n2"],
        "$gpu": ["0"],
    },
    "user": {
        "GPU-hours": 0.5,
        "Idle GPU-hours": 1 / 6,
        "Energy": 0.1 + 1 / 60,
        "Mean utilization": 0.4,
        "Coverage": 1,
        "Allocated GPUs": 2,
        "Jobs by idle GPU-hours": EXPECTED_JOB_TABLE,
        "$cluster": ["lab"],
        "$user": ["alice", "bob"],
        "$account": ["vision"],
    },
    "cluster": {
        "Reporting": 3,
        "Allocated": 1,
        "Allocated and active": 0,
        "Allocated but idle": 1,
        "Power": 500,
        "Active without a job": 1,
        "GPUs": [[3], [2], [2], [0]],
        "Power over time": 900,
        "Utilization by node": [[0.4, 0.7]],
        "Top users": [[1 / 6, 1 / 3]],
        "Top accounts": 0.5,
        "Least efficient jobs": EXPECTED_JOB_TABLE,
        "Findings by check": [[1, 1]],
        "$cluster": ["lab"],
        "$partition": ["batch"],
    },
    "health": {
        "Nodes checked": 2,
        "Nodes with a critical finding": 1,
        "Nodes with a warning": 1,
        "Nodes without data": 0,
        "Findings (2 = critical)": [[1, 2]],
        "Running jobs on critical GPUs": 1,
        "Findings by check": [[1, 1]],
        "Checks without input": [[1, *[2] * 12]],
        "Nodes by state": 2,
        "GPUs by state": 3,
        "Pending GPUs": 8,
        "Longest wait": 70,
        "$cluster": ["lab"],
        "$node": ["n1", "n2"],
    },
    "itself": {
        "Attribution coverage": 0.99,
        "Time since last successful poll": 4,
        "Highest queue usage": 0.25,
        "Token expires in": 1000,
        "Points": [[100], [20], [119]],
        "Dropped points": 1,
        "GPU points by state": 90,
        "Slurm polls": 0.2,
        "Queue usage": 0.25,
        "Oldest queued record": 3,
        "$instance": ["gateway"],
    },
}
SLURM_GAUGES = {"cluster_nodes": 2, "cluster_gpus": 3, "queue_gpus": 8, "queue_longest_wait_seconds": 70}
SELF_GAUGES = {
    "attribution_coverage_ratio": 0.99,
    "ledger_age_seconds": 4,
    "queue_bytes": 25,
    "queue_capacity_bytes": 100,
    "queue_age_seconds": 3,
    "slurm_token_expiry_timestamp_seconds": NOW_SECONDS + 1000,
}
SELF_COUNTER_RATES = {
    "accepted_points": 100,
    "added_points": 20,
    "sent_points": 119,
    "dropped_points": 1,
    "gpu_points": 90,
    "slurm_polls": 0.2,
}
for_each_dashboard = pytest.mark.parametrize("name", DASHBOARDS)


def make_scrape(time_seconds):
    is_first_job = time_seconds < START_SECONDS + 600
    metrics = []
    for host, gpu, utilization in (("n1", 0, 80 * is_first_job), ("n2", 0, 40 * is_first_job), ("n1", 1, 60)):
        values = {
            "util": utilization,
            "watts": 5 * utilization or 100,
            "mib": utilization,
            "celsius": 50,
            "mhz": 1000,
            "sm": utilization / 200,
            "tensor": utilization / 400,
        }
        metrics += make_readings(time_seconds, gpu, host, amd=host == "n2", **values)
    metrics.append(make_gauge(time_seconds, 5, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", Hostname="n1", gpu=0))
    # The cgroups of job 101 on n1 and n2, and of a job with the same ID in another cluster.
    for host, cpu_count, cluster in (("n1", 3, "lab"), ("n2", 1, ""), ("n1", 9, "other")) * is_first_job:
        cgroup_values = {
            "cpu_seconds_total": cpu_count * (time_seconds - START_SECONDS),
            "memory_used_bytes": cpu_count * 100 * MIB,
            "memory_limit_bytes": 400 * MIB,
        }
        labels = {"Hostname": host, "job_id": "101", "slurm_cluster": cluster}
        for name, value in cgroup_values.items():
            metrics.append(make_gauge(time_seconds, value, f"slurm_job_{name}", **labels))
    for name, value in SLURM_GAUGES.items():
        metrics.append(make_gauge(time_seconds, value, f"slurm_{name}", slurm_cluster="lab", state="pending"))
    uptime_seconds = time_seconds - START_SECONDS + 99
    self_counters = {f"{name}_total": rate * uptime_seconds for name, rate in SELF_COUNTER_RATES.items()}
    self_metrics = SELF_GAUGES | self_counters
    assert self_metrics.keys() <= SELF_METRIC_DESCRIPTIONS.keys()
    for name, value in self_metrics.items():
        metrics.append(make_gauge(time_seconds, value, f"otelproc_{name}", instance="gateway"))
    return metrics


def assert_panel_results(prometheus, dashboard_name, panel, expected):
    location = (dashboard_name, panel["title"])
    results = []
    for target in panel["targets"]:
        query_seconds = NOW_SECONDS if target.get("instant") else START_SECONDS + 305
        results.append(prometheus.run_query(substitute_variables(target["expr"]), query_seconds))
    if isinstance(expected, str):
        assert [list(series["metric"].values()) for series in results[0]] == [[expected]], location
        return
    expected_by_query = expected if isinstance(expected, list) else [[expected]]
    for result, expected_values in zip(results, expected_by_query, strict=True):
        values = sorted(float(series["value"][1]) for series in result)
        assert values == pytest.approx(sorted(expected_values), rel=1e-12, abs=1e-9), location


def fetch_variable_values(prometheus, variable):
    selector, label = parse_variable_query(variable)
    url = f"{prometheus.url}/api/v1/label/{label}/values"
    return requests.get(url, {"match[]": selector}, timeout=30).json()["data"]


@pytest.mark.parametrize("options", [{}, {"attributes": []}], ids=["default", "no attributes"])
def test_every_query_returns_the_expected_result(make_harness, prometheus, options):
    harness = (
        make_harness(**options)
        .add_processor(GpuProcessor, "gpu")
        .add_processor(UsageProcessor, "usage")
        .add_processor(HealthProcessor, "health")
    )
    harness.nodes = [fakes.make_node("n1", "gpu:2"), fakes.make_node("n2", "gpu:1")]
    runs = [
        (make_job(101, START_SECONDS, "n[1-2]", ["gpu:1(IDX:0)"] * 2), START_SECONDS + 600),
        (make_job(102, START_SECONDS + 600), None),
    ]
    scenario = JobScenario(harness, *runs, prometheus=prometheus)
    scenario.run_steps(range(START_SECONDS + 15, NOW_SECONDS, 15), make_scrape)
    for name, dashboard in DASHBOARDS.items():
        unchecked_results = dict(EXPECTED_RESULTS[name])
        for panel in list_panels(dashboard):
            assert_panel_results(prometheus, name, panel, unchecked_results.pop(panel["title"]))
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                expected_values = unchecked_results.pop(f"${variable['name']}")
                assert fetch_variable_values(prometheus, variable) == expected_values
        assert not unchecked_results


@for_each_dashboard
def test_committed_dashboard_matches_its_generator(name):
    script = f"import dashboards; print(dashboards.DASHBOARDS[{name!r}]())"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT / "tools")
    assert json.loads(output) == DASHBOARDS[name]


@for_each_dashboard
def test_panels_have_valid_ids_units_and_data_sources(name):
    panels = list_panels(DASHBOARDS[name])
    assert len({panel["id"] for panel in panels}) == len(panels)
    assert {panel["fieldConfig"]["defaults"]["unit"] for panel in panels} <= GRAFANA_UNITS
    assert all(panel["datasource"]["uid"] == "${datasource}" for panel in panels)


@for_each_dashboard
def test_referenced_variables_and_dashboards_exist(name):
    text = json.dumps(DASHBOARDS[name])
    variable_names = {variable["name"] for variable in DASHBOARDS[name]["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]\w*)", text)) <= variable_names
    assert set(re.findall(r"/d/([\w-]+)", text)) <= {dashboard["uid"] for dashboard in DASHBOARDS.values()}


@for_each_dashboard
def test_panels_fit_the_grid_without_overlap(name):
    cells = []
    for panel in list_panels(DASHBOARDS[name]):
        position = panel["gridPos"]
        columns = range(position["x"], position["x"] + position["w"])
        rows = range(position["y"], position["y"] + position["h"])
        cells += itertools.product(columns, rows)
    assert len(set(cells)) == len(cells)
    assert max(column for column, _ in cells) < 24


def test_heatmaps_show_the_full_range_including_idle_gpus():
    panels = [panel for dashboard in DASHBOARDS.values() for panel in list_panels(dashboard)]
    heatmap_options = [panel["options"] for panel in panels if panel["type"] == "heatmap"]
    assert len(heatmap_options) == 2
    for options in heatmap_options:
        assert options["filterValues"]["le"] < 0
        assert options["cellValues"]["unit"] == "percentunit"
        assert (options["color"]["min"], options["color"]["max"]) == (0, 1)


def test_dashboard_links_preserve_variables():
    assert all(link["includeVars"] for dashboard in DASHBOARDS.values() for link in dashboard["links"])


def test_coverage_never_exceeds_100_percent(make_harness, prometheus):
    start_seconds = int(time.time()) - 100
    harness = make_harness().add_processor(UsageProcessor, "usage")
    scenario = JobScenario(harness, (make_job(101, start_seconds), None), prometheus=prometheus)
    scenario.run_steps(
        [start_seconds + 0.9 + 10 * step for step in range(6)],
        lambda time_seconds: make_readings(time_seconds, util=time_seconds % 90),
    )
    (panel,) = (panel for panel in list_panels(DASHBOARDS["job"]) if panel["title"] == "Coverage")
    query = substitute_variables(panel["targets"][0]["expr"], VARIABLES | {"__range": "1h"})
    assert [series["value"][1] for series in prometheus.run_query(query)] == ["1"]


def test_committed_idle_alert_matches_its_generator():
    script = f"""
import pathlib, idle_alert
text = pathlib.Path({str(ALERTS_PATH)!r}).read_text()
assert idle_alert.replace_rule(text) == text
assert idle_alert.build_rule() in text
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY_ROOT / "tools").returncode == 0


def test_alert_rules_pass_their_promtool_tests():
    command = [require_executable("promtool"), "test", "rules", ALERT_TESTS_PATH]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_rule_has_a_promtool_test():
    tested_alerts = set(re.findall(r"alertname: (\w+)", ALERT_TESTS_PATH.read_text()))
    assert tested_alerts == set(re.findall(r"alert: (\w+)", ALERTS_PATH.read_text()))
