"""Run the Job and User dashboards through the query filter, a real prom-label-proxy and Prometheus."""

import configparser
import json
import signal
import time
from contextlib import closing

import pytest
import requests
from ruamel.yaml import YAML

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from support.dashboards import DASHBOARDS, VARIABLES, list_panels, parse_variable_query, substitute_variables
from support.environment import REPOSITORY_ROOT, wait_until
from support.fakes import make_job, make_node
from support.harness import ProcessorHarness
from support.label_proxy import read_unit_arguments, run_proxy_chain
from support.otlp import make_gauge
from support.scenario import JobScenario, make_readings
from support.servers import Prometheus

GRAFANA_DIRECTORY = REPOSITORY_ROOT / "config/grafana"
PROMETHEUS_DIRECTORY = REPOSITORY_ROOT / "config/prometheus"
MIB = 2**20
BCRYPT_HASH_OF_SECRET = "$2b$04$abcdefghijklmnopqrstuu2r9OfJnfCsdneAXAGHnS4UpFFP8WIrW"
BOB_FIELDS = {"user_name": "bob", "name": "bob-name", "account": "bob-account", "partition": "bob-partition"}
BOB_JOB_IDS = ["100", "102", "104"]

# The scenario lasts 900 s, and ends at the current time because recording rules are evaluated then.
#   n1 GPU 0: bob's job 100 at 90% for 300 s, then alice's job 101 at 80%. The GPU has ECC errors.
#   n1 GPU 1: bob's job 102 at 70%.
#   n2 GPU 0: alice's job 103, idle at 100 W for 300 s, then her job 101 at 40%.
#   n3 GPU 0: shared by bob's job 104 and carol's job 105.
# A key is a panel title or a $variable. A panel has the distinct values of each of its queries.
ALICE_JOB_RESULTS = {
    "User": [["alice"]],
    "Account": [["vision"]],
    "Partition": [["batch"]],
    "Nodes": [[2]],
    "GPUs": [[2]],
    "Run time": [[600]],
    "Mean utilization": [[0.6]],
    "Idle time": [[0]],
    "Coverage": [[1]],
    "Peak memory": [[80 * MIB]],
    "Energy": [[0.1]],
    "Energy coverage": [[1]],
    "Utilization by GPU": [[0.4, 0.8]],
    "Usage by GPU": [[0], [0.4, 0.8], [1], [40 * MIB, 80 * MIB], [1 / 30, 2 / 30]],
    "CPUs used": [[1, 3]],
    "Host memory": [[100 * MIB, 300 * MIB], [200 * MIB, 600 * MIB]],
    "Memory": [[40 * MIB, 80 * MIB]],
    "Power": [[200, 400]],
    "Temperature": [[20, 40]],
    "Clock": [[4e8, 8e8]],
    "SM activity": [[0.2, 0.4]],
    "Tensor activity": [[0.1, 0.2]],
    "Highest health level (2 = critical)": [[0, 2]],
    "$cluster": ["lab"],
    "$node": ["n1", "n2"],
    "$gpu": ["0"],
}


def build_alice_user_results(start_seconds):
    start_ms = start_seconds * 1000
    return {
        "GPU-hours": [[1500 / 3600]],
        "Idle GPU-hours": [[300 / 3600]],
        "Energy": [[0.1 + 1 / 120]],
        "Mean utilization": [[720 / 1500]],
        "Coverage": [[1]],
        "Allocated GPUs": [[1, 2]],
        "Jobs by idle GPU-hours": [
            [0, 300 / 3600],
            [300 / 3600, 1200 / 3600],
            [0, 0.6],
            [1],
            [start_ms, start_ms + 300_000],
            [start_ms + 301_000, start_ms + 901_000],
        ],
        "$cluster": ["lab"],
        "$user": ["alice"],
        "$account": ["vision"],
    }


def read_yaml(path):
    return YAML(typ="safe").load(path)


def make_scrape(time_seconds, start_seconds):
    is_first_period = time_seconds < start_seconds + 300
    utilizations = {
        ("n1", 0): 90 if is_first_period else 80,
        ("n1", 1): 70,
        ("n2", 0): 0 if is_first_period else 40,
        ("n3", 0): 50,
    }
    metrics = [make_gauge(time_seconds, 5, "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", Hostname="n1", gpu=0)]
    for (host, gpu), utilization in utilizations.items():
        metrics += make_readings(
            time_seconds,
            gpu,
            host,
            util=utilization,
            watts=5 * utilization or 100,
            mib=utilization,
            celsius=utilization / 2,
            mhz=10 * utilization,
            sm=utilization / 200,
            tensor=utilization / 400,
        )
    # A second cluster has the same node name and job IDs, with other owners.
    for job_id, username in (("101", "bob"), ("102", "dave")):
        labels = {"slurm_cluster": "other", "slurm_node": "n1", "job_id": job_id, "username": username}
        metrics.append(make_gauge(time_seconds, 1, "slurm_gpu_allocation", gpu=7, **labels))
    cgroups = [("lab", "n1", "101", 3), ("", "n2", "101", 1), ("other", "n1", "101", 9), ("", "n1", "102", 7)]
    for cluster, host, job_id, cpu_count in () if is_first_period else cgroups:
        labels = {"Hostname": host, "job_id": job_id, "slurm_cluster": cluster}
        values = {
            "cpu_seconds_total": cpu_count * (time_seconds - start_seconds),
            "memory_used_bytes": cpu_count * 100 * MIB,
            "memory_limit_bytes": cpu_count * 200 * MIB,
        }
        metrics += [make_gauge(time_seconds, values[name], f"slurm_job_{name}", **labels) for name in values]
    return metrics


def write_scenario(harness, prometheus, start_seconds):
    harness.add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage")
    harness.add_processor(HealthProcessor, "health")
    harness.nodes = [make_node("n1", "gpu:2"), make_node("n2", "gpu:1"), make_node("n3", "gpu:1,shard:2")]
    handover_seconds = start_seconds + 300
    runs = [
        (make_job(100, start_seconds, **BOB_FIELDS), handover_seconds),
        (make_job(101, handover_seconds, "n[1-2]", ["gpu:1(IDX:0)"] * 2), None),
        (make_job(102, start_seconds, "n1", ["gpu:1(IDX:1)"], **BOB_FIELDS), None),
        (make_job(103, start_seconds, "n2"), handover_seconds),
        (make_job(104, start_seconds, "n3", ["shard:1(1/2)"], **BOB_FIELDS), None),
        (make_job(105, start_seconds, "n3", ["shard:1(1/2)"], user_name="carol"), None),
    ]
    JobScenario(harness, *runs, prometheus=prometheus).run_steps(
        range(start_seconds + 15, start_seconds + 901, 15),
        lambda time_seconds: make_scrape(time_seconds, start_seconds),
    )


def load_recording_rules(prometheus):
    """Install the shipped rules with a shorter interval, and wait until the last has been evaluated."""
    document = read_yaml(PROMETHEUS_DIRECTORY / "recording-rules.yaml")
    (group,) = document["groups"]
    group["interval"] = "500ms"
    (prometheus.directory / "recording-rules.yaml").write_text(json.dumps(document))
    prometheus.process.send_signal(signal.SIGHUP)
    wait_until(lambda: prometheus.run_query(group["rules"][-1]["record"]))


class GrafanaClient:
    """Sends the requests that Grafana sends to the shipped data source for a signed-in user."""

    def __init__(self, url, start_seconds=0):
        self.url = url
        self.start_seconds = start_seconds

    def send_request(self, login, path, method="GET", password="", **options):
        headers = {"X-Grafana-User": login}
        return requests.request(
            method, self.url + path, headers=headers, auth=("grafana", password), timeout=30, **options
        )

    def fetch_data(self, login, path, method="GET", **parameters):
        options = {"params" if method == "GET" else "data": parameters}
        response = self.send_request(login, f"/api/v1/{path}", method, **options)
        assert response.ok, response.text
        return response.json()["data"]

    def _fetch_distinct_values(self, login, panel, target, variables):
        query = substitute_variables(target["expr"], variables)
        if target.get("instant"):
            result = self.fetch_data(login, "query", "POST", query=query)["result"]
        else:
            end_seconds = int(time.time()) + 1
            time_range = {"start": end_seconds - 1800, "end": end_seconds, "step": 15}
            result = self.fetch_data(login, "query_range", "POST", query=query, **time_range)["result"]
        if panel.get("options", {}).get("textMode") == "name":
            return sorted(value for series in result for value in series["metric"].values())
        samples = [sample for series in result for sample in series.get("values") or [series["value"]]]
        return sorted({round(float(value), 9) for _, value in samples})

    def _fetch_variable_values(self, login, variable, variables):
        """Grafana uses the label API or the series API, depending on the data source's options."""
        selector, label = parse_variable_query(variable, variables)
        values = self.fetch_data(login, f"label/{label}/values", **{"match[]": selector})
        all_series = self.fetch_data(login, "series", "POST", **{"match[]": selector})
        assert values == sorted({series[label] for series in all_series})
        return values

    def fetch_dashboard_results(self, login, name, **variables):
        variables = VARIABLES | variables
        dashboard = DASHBOARDS[name]
        assert not dashboard.get("annotations", {}).get("list"), "annotation queries are not tested"
        results = {
            panel["title"]: [
                self._fetch_distinct_values(login, panel, target, variables) for target in panel["targets"]
            ]
            for panel in list_panels(dashboard)
        }
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                results[f"${variable['name']}"] = self._fetch_variable_values(login, variable, variables)
        return results


def assert_results_equal(results, expected_results):
    assert results.keys() == expected_results.keys()
    for key, expected_rows in expected_results.items():
        for row, expected_row in zip(results[key], expected_rows, strict=True):
            assert row == expected_row or row == pytest.approx(expected_row, rel=1e-12, abs=1e-8), key


def drop_empty_results(results):
    return {key: rows for key, rows in results.items() if any(rows)}


@pytest.fixture(scope="module", params=[{}, {"attributes": ["username"]}], ids=["default", "username only"])
def grafana(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("private-dashboards")
    # Unlike a file name, a pattern may match no file when Prometheus starts.
    prometheus = Prometheus(directory / "prometheus", config={"rule_files": ["*.yaml"]})
    start_seconds = int(time.time()) - 905
    with closing(prometheus), run_proxy_chain(directory, prometheus.port) as (query_filter, _):
        with closing(ProcessorHarness(tmp_path_factory.mktemp("state"), **request.param)) as harness:
            write_scenario(harness, prometheus.start(), start_seconds)
        load_recording_rules(prometheus)
        yield GrafanaClient(query_filter.url, start_seconds)


def test_job_dashboard_returns_the_owners_results(grafana):
    assert_results_equal(grafana.fetch_dashboard_results("alice", "job"), ALICE_JOB_RESULTS)


@pytest.mark.parametrize("user", [".*", "alice", "(alice|bob)"])
def test_user_dashboard_returns_only_the_callers_results(grafana, user):
    results = grafana.fetch_dashboard_results("alice", "user", user=user)
    assert_results_equal(results, build_alice_user_results(grafana.start_seconds))


@pytest.mark.parametrize(
    ("name", "variables", "title", "bob_values"),
    [
        ("job", {"job": "100"}, "Power", [450]),
        ("job", {"job": "102"}, "Power", [350]),
        ("job", {"job": "101", "cluster": "other"}, "CPUs used", [9]),
        ("user", {"account": "bob-account"}, "GPU-hours", [round((300 + 900 + 450) / 3600, 9)]),
    ],
)
def test_another_users_variable_values_return_nothing(grafana, name, variables, title, bob_values):
    assert grafana.fetch_dashboard_results("bob", name, **variables)[title] == [bob_values]
    own_variables = {"$user": ["alice"], "$account": ["vision"]} if name == "user" else {}
    results = grafana.fetch_dashboard_results("alice", name, **variables)
    assert drop_empty_results(results) == {"$cluster": ["lab"], **own_variables}


def test_another_users_name_is_rejected_by_every_panel(grafana):
    for panel in list_panels(DASHBOARDS["user"]):
        for target in panel["targets"]:
            query = substitute_variables(target["expr"], VARIABLES | {"user": "bob"})
            response = grafana.send_request("alice", "/api/v1/query", "POST", data={"query": query})
            assert response.status_code == 400
            assert "conflicts with injected matcher" in response.json()["error"]


def test_shared_gpu_shows_own_totals_but_no_readings(grafana):
    results = grafana.fetch_dashboard_results("carol", "job", job="105")
    assert (results["User"], results["Run time"], results["Power"]) == ([["carol"]], [[900]], [[]])


def test_cgroup_series_that_matches_two_clusters_gets_no_owner(grafana):
    for login, cluster in (("bob", "lab"), ("dave", "other")):
        results = grafana.fetch_dashboard_results(login, "job", job="102", cluster=cluster)
        assert (results["$node"], results["CPUs used"], results["Host memory"]) == (["n1"], [[]], [[], []])


@pytest.mark.parametrize(("login", "expected_job_ids"), [("alice", ["101", "103"]), ("carol", ["105"])])
def test_label_and_series_apis_return_only_the_callers_series(grafana, login, expected_job_ids):
    assert set(BOB_JOB_IDS) <= set(grafana.fetch_data("bob", "label/job_id/values"))
    assert grafana.fetch_data(login, "label/job_id/values") == expected_job_ids
    assert grafana.fetch_data(login, "label/username/values") == [login]
    for label in grafana.fetch_data(login, "labels"):
        assert "bob" not in str(grafana.fetch_data(login, f"label/{label}/values"))
    all_series = grafana.fetch_data(login, "series", **{"match[]": '{__name__=~".+"}'})
    assert {series["username"] for series in all_series} == {login}
    assert "bob" not in str(all_series)


@pytest.mark.parametrize("selector", ['{username="bob"}', '{job_name="bob-name"}', '{job_id="102"}'])
@pytest.mark.parametrize("path", ["series", "labels", "label/job_id/values"])
def test_another_users_selector_matches_no_labels_or_series(grafana, path, selector):
    assert grafana.fetch_data("bob", path, **{"match[]": selector})
    assert not grafana.fetch_data("alice", path, **{"match[]": selector})


@pytest.mark.parametrize("login", ["admin", ".*", "alice|bob", "alice@example.org"])
def test_login_that_is_not_a_slurm_user_matches_nothing(grafana, login):
    assert grafana.fetch_data(login, "query", query='{__name__=~".+"}')["result"] == []


def test_selector_in_an_aggregation_parameter_is_rejected(grafana):
    query = 'topk(scalar(count(slurm_gpu_allocation{job_id="102"}) or vector(0)), vector(1))'
    response = grafana.send_request("alice", "/api/v1/query", params={"query": query})
    assert response.status_code == 400
    assert "the first argument of topk must be" in response.json()["error"]


def test_multipart_body_is_rejected(grafana):
    body = {"match[]": (None, '{username="bob"}')}
    response = grafana.send_request("alice", "/api/v1/label/job_name/values", files=body)
    assert "bob" not in response.text
    assert response.status_code == 415


@pytest.mark.parametrize("path", ["query", "query_range", "series", "labels", "label/job_id/values"])
def test_anonymous_request_is_rejected(grafana, path):
    response = grafana.send_request(None, f"/api/v1/{path}", params={"query": "slurm_gpu_allocation"})
    assert response.status_code == 400
    assert "X-Grafana-User" in response.json()["error"]


@pytest.mark.parametrize("path", ["status/tsdb", "targets", "metadata", "read", "write"])
def test_api_without_label_enforcement_is_not_forwarded(grafana, path):
    for method in ("GET", "POST"):
        assert grafana.send_request("alice", f"/api/v1/{path}", method).status_code == 404


def test_prometheus_password_protects_every_port(tmp_path, register_cleanup):
    web_config_path = tmp_path / "web.yml"
    web_config_path.write_text(json.dumps({"basic_auth_users": {"grafana": BCRYPT_HASH_OF_SECRET}}))
    prometheus = register_cleanup(Prometheus(tmp_path / "prometheus", f"--web.config.file={web_config_path}"))
    prometheus_url = prometheus.url
    prometheus.url = prometheus_url.replace("//", "//grafana:secret@")  # For the readiness check.
    with run_proxy_chain(tmp_path, prometheus.start().port) as (query_filter, label_proxy):
        for url in (query_filter.url, label_proxy.url, prometheus_url):
            for password, expected_status in (("", 401), ("secret", 200)):
                response = GrafanaClient(url).send_request("bob", "/api/v1/query?query=1", password=password)
                assert response.status_code == expected_status


def test_default_organization_has_only_the_query_filter_as_a_data_source():
    settings = configparser.ConfigParser()
    settings.read(GRAFANA_DIRECTORY / "grafana.ini")
    assert settings.getboolean("dataproxy", "send_user_header")
    assert not settings.getboolean("users", "allow_org_create")
    default_organization_id = settings.getint("users", "auto_assign_org_id")

    def list_entries(directory_name, kind, key):
        paths = (GRAFANA_DIRECTORY / directory_name / kind).iterdir()
        return [entry for path in paths for entry in read_yaml(path)[key]]

    (restricted_source,) = list_entries("provisioning", "datasources", "datasources")
    (unrestricted_source,) = list_entries("administrators", "datasources", "datasources")
    (user_provider,) = list_entries("provisioning", "dashboards", "providers")
    (administrator_provider,) = list_entries("administrators", "dashboards", "providers")
    assert restricted_source["orgId"] == user_provider["orgId"] == default_organization_id
    assert unrestricted_source["orgId"] == administrator_provider["orgId"] > default_organization_id
    assert user_provider["name"] != administrator_provider["name"]
    assert restricted_source["url"].startswith("http://127.0.0.1:")
    filter_options, proxy_options = (
        dict(argument.split("=") for argument in read_unit_arguments(name) if "=" in argument)
        for name in ("query-filter", "label-proxy")
    )
    assert restricted_source["url"] == f"http://{filter_options['--listen']}"
    assert filter_options["--upstream"] == proxy_options["-insecure-listen-address"]
    assert filter_options["--upstream"].startswith("127.0.0.1:")
    assert proxy_options["-upstream"] == unrestricted_source["url"]


def test_shipped_prometheus_config_loads_the_recording_rules():
    assert "recording-rules.yaml" in read_yaml(PROMETHEUS_DIRECTORY / "prometheus.yml")["rule_files"]
