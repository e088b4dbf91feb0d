"""Hostlists in static targets, HTTP discovery, and Slurm discovery with a fake slurmrestd."""

import json
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otelproc.gpu.profiles import EXPORTER_PROFILES
from otelproc.prometheus import exposition
from otelproc.receivers.prometheus import http_sd, slurm_sd
from otelproc.receivers.prometheus.discovery_config import TargetGroup
from otelproc.service.config import parse_config
from otelproc.settings.model import SetupError
from support import fakes
from support.environment import find_free_port, require_external_data
from support.node_exporters import (
    UNRELATED_TEXT,
    NodeExporter,
    build_amd_text,
    build_nvidia_text,
    reserve_closed_port,
)
from support.otlp import STALE
from support.process import make_remote_write_config, make_slurm_config, run_cli

UTILIZATION = "slurm_gpu_utilization_ratio"


def make_receiver(**scrape_config):
    return {"config": {"scrape_configs": [{"job_name": "gpus", "scrape_interval": "2s", **scrape_config}]}}


def get_current_points(backend, name):
    """Return the latest point of each series that is not stale."""
    points = {tuple(sorted(point.labels.items())): point for point in backend.get_points_by_name(name)}
    return [point for point in points.values() if point.value is not STALE]


def get_up_values(backend):
    return {point.labels["instance"]: point.value for point in get_current_points(backend, "up")}


def get_job_readings(backend, name=UTILIZATION):
    return {
        (point.labels["slurm_node"], point.labels["job_id"], point.value)
        for point in get_current_points(backend, name)
        if "job_id" in point.labels
    }


def read_doctor_output(service):
    output = run_cli("doctor", "--endpoint", f"127.0.0.1:{service.status_port}", "--format", "json").stdout
    assert json.loads(output)
    return output


def parse_scrape_config(processor_ids, **scrape_config):
    components = {
        "receivers": {"prometheus": make_receiver(**scrape_config)},
        "processors": dict.fromkeys(processor_ids),
        "exporters": {"debug": None},
    }
    pipeline = {section: list(section_components) for section, section_components in components.items()}
    return parse_config(json.dumps({**components, "service": {"pipelines": {"metrics": pipeline}}}), "c.yaml")


@pytest.mark.parametrize(
    ("target", "expected_addresses"),
    [
        ("gpu[08-10]:9400", ["gpu08:9400", "gpu09:9400", "gpu10:9400"]),
        ("a[1,3],b:80", ["a1:80", "a3:80", "b:80"]),
        ("r[1-2]n[1].example.org", ["r1n1.example.org", "r2n1.example.org"]),
        ("10.0.0.[1-2]:9400", ["10.0.0.1:9400", "10.0.0.2:9400"]),
        ("n:[9400-9401]", ["n:9400", "n:9401"]),
        ("[::1]:9400", ["[::1]:9400"]),
        ("[2001:db8::1]", ["[2001:db8::1]"]),
    ],
)
def test_static_target_is_expanded(target, expected_addresses):
    assert list(TargetGroup(targets=[target]).targets) == expected_addresses


@given(st.integers(0, 500), st.integers(0, 20), st.integers(1, 65535))
def test_every_host_of_a_range_gets_the_port(first, extra_count, port):
    group = TargetGroup(targets=[f"n[{first:03}-{first + extra_count:03}]:{port}"])
    assert list(group.targets) == [f"n{first + offset:03}:{port}" for offset in range(extra_count + 1)]


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [
        ("gpu[3-1]:9400", "descending"),
        ("gpu[1-3:9400", "unbalanced"),
        ("gpu[1-999999]:9400", "more than 200,000"),
        ("gpu[1-2]:0", "HOST:PORT"),
        ("a:1,b:2", "HOST:PORT"),
        (",:9400", "HOST:PORT"),
        ("[:::]:9400", ":::"),
    ],
)
def test_invalid_static_target_is_reported_with_its_location(target, expected_message):
    with pytest.raises(SetupError, match=rf"static_configs\.0\.targets\.1: .*{expected_message}"):
        parse_scrape_config([], static_configs=[{"targets": ["n1:1", target]}])


def test_target_may_be_a_url_if_it_is_relabeled():
    rules = [{"target_label": "__address__", "replacement": "blackbox:9115"}]
    groups = [{"targets": ["https://example.org/a,b", "n[1-2]"]}]
    root_config = parse_scrape_config([], static_configs=groups, relabel_configs=rules)
    (scrape_config,) = root_config.receivers["prometheus"].config.config.scrape_configs
    assert scrape_config.static_configs[0].targets == ("https://example.org/a,b", "n1", "n2")
    with pytest.raises(SetupError, match="HOST:PORT"):
        parse_scrape_config([], static_configs=groups)
    with pytest.raises(SetupError, match="descending"):
        parse_scrape_config([], static_configs=[{"targets": ["n[2-1]"]}], relabel_configs=rules)


@pytest.mark.parametrize(
    ("processor_ids", "options", "expected_message"),
    [
        ([], {}, "needs the slurm processor"),
        (["slurm/a", "slurm/b"], {}, "must set `processor` to one of: slurm/a, slurm/b"),
        (["slurm"], {"processor": "slurm/c"}, "must set `processor` to one of: slurm"),
        (["slurm"], {"fallback_ports": [70000]}, "fallback_ports.0"),
    ],
)
def test_invalid_slurm_discovery_is_rejected(processor_ids, options, expected_message):
    with pytest.raises(SetupError, match=expected_message):
        parse_scrape_config(processor_ids, slurm_sd_configs=[{"port": 9400, **options}])


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{}",
        b"[null]",
        b'[{"target": []}]',
        b'[{"targets": [1]}]',
        b'[{"labels": {"": "a"}}]',
        b'[{"targets": ["\xff"]}]',
    ],
)
def test_http_response_that_prometheus_rejects_is_rejected(body):
    with pytest.raises(ValueError, match=r"."):
        http_sd._parse_targets(body, "http://sd")


def test_http_response_is_limited():
    labels = {f"l{index}": "v" for index in range(2001)}
    with pytest.raises(ValueError, match="4,000,000 labels"):
        http_sd._parse_targets(json.dumps([{"targets": ["a"] * 2000, "labels": labels}]).encode(), "")
    with pytest.raises(ValueError, match="200,000 targets"):
        http_sd._parse_targets(json.dumps([{"targets": ["a"] * 200_001}]).encode(), "")


class FakeDiscoveryServer(fakes.FakeHttpServer):
    groups = ()
    content_type = "application/json; charset=utf-8"

    def handle_request(self, path, headers, body):
        self.last_headers = headers
        return 200, json.dumps(self.groups).encode(), {"Content-Type": self.content_type}


def test_http_targets_follow_valid_responses(make_service, backend, register_cleanup):
    exporter = register_cleanup(fakes.FakeExporter(lambda: "a 1\n"))
    server = register_cleanup(FakeDiscoveryServer())
    server.groups = [{"targets": [exporter.target, "http://invalid"], "labels": {"rack": "1"}}, {}]
    sd_config = {"url": server.url, "refresh_interval": "1s", "authorization": {"credentials": "token"}}
    receivers = {"prometheus": make_receiver(http_sd_configs=[sd_config])}
    service = make_service(make_remote_write_config(backend), receivers=receivers).start()
    service.wait_until(lambda: get_up_values(backend) == {exporter.target: 1})
    assert get_current_points(backend, "a")[0].labels == {
        "job": "gpus",
        "instance": exporter.target,
        "rack": "1",
    }
    assert server.last_headers["X-Prometheus-Refresh-Interval-Seconds"] == "1"
    assert server.last_headers["Authorization"] == "Bearer token"
    assert "skipped an invalid target" in service.read_log()

    server.content_type = "text/html"
    server.groups = []
    service.wait_until(lambda: "must be application/json, got 'text/html'" in read_doctor_output(service))
    assert get_up_values(backend) == {exporter.target: 1}

    server.content_type = "application/json"
    service.wait_until(lambda: get_up_values(backend) == {})
    assert "cannot be refreshed" not in read_doctor_output(service)


def has_gpu_reading(text):
    cluster = SimpleNamespace(declared_metrics=(), exporter_profiles=EXPORTER_PROFILES)
    scraped_series = exposition.parse_series(exposition.tokenize_scrape(text, False), False).series
    return any(slurm_sd._is_gpu_reading(series, cluster) for series in scraped_series)


def test_every_captured_gpu_exporter_is_recognized():
    paths = list(require_external_data("exporters").glob("*.prom"))
    assert [path.name for path in paths if not has_gpu_reading(path.read_text())] == [
        "node-exporter-ib-pci.prom"
    ]


def test_slurm_targets_follow_the_nodes(make_service, slurm, backend, register_cleanup):
    port = find_free_port()
    nodes = {
        "n1": fakes.make_node("n1", address="127.0.1.1"),
        "n2": fakes.make_node("n2", address="127.0.1.2"),
        "cloud": fakes.make_node("cloud", address="127.0.1.3", state="idle", state_flags=["POWERED_DOWN"]),
        "cpu": fakes.make_node("cpu", gres="", address="127.0.1.4"),
    }
    slurm.nodes = lambda: list(nodes.values())
    slurm.jobs = [fakes.make_job(101, time.time() - 9, "n1"), fakes.make_job(102, time.time() - 9, "n2")]
    # The host labels of n1 and n2 name each other.
    exporters = [
        register_cleanup(
            NodeExporter(f"127.0.1.{number}", port, build_nvidia_text(node, host_label, number * 10))
        )
        for number, node, host_label in [
            (1, "n1", "n2"),
            (2, "n2", "n1"),
            (3, "cloud", "pod"),
            (4, "cpu", ""),
            (5, "n2", ""),
        ]
    ]
    service = make_service(
        make_remote_write_config(backend),
        make_slurm_config(slurm) | {"gpu": {}},
        receivers={"prometheus": make_receiver(slurm_sd_configs=[{"port": port}])},
    ).start()

    def wait_for_targets(*numbers):
        service.wait_until(
            lambda: get_up_values(backend) == {f"127.0.1.{number}:{port}": 1 for number in numbers}
        )

    wait_for_targets(1, 2)
    service.wait_until(lambda: get_job_readings(backend) == {("n1", "101", 0.1), ("n2", "102", 0.2)})
    assert exporters[2].request_count == 0

    nodes["cloud"]["state_flags"] = []
    nodes["n1"]["partitions"] = ["debug"]
    nodes["n2"]["address"] = "127.0.1.5"
    wait_for_targets(1, 3, 5)
    service.wait_until(lambda: get_job_readings(backend) == {("n1", "101", 0.1), ("n2", "102", 0.5)})

    del nodes["cloud"]
    nodes["n2"] |= {"state": "idle", "state_flags": ["POWERING_DOWN"]}
    wait_for_targets(1)
    assert {point.labels["slurm_node"] for point in get_current_points(backend, "DCGM_FI_DEV_GPU_UTIL")} == {
        "n1"
    }
    assert all(point.labels["slurm_node"] for point in backend.get_points_by_name("up"))
    assert STALE not in [
        point.value for point in backend.get_points_by_name("up") if point.labels["slurm_node"] == "n1"
    ]
    assert exporters[3].request_count == 0
    assert "matches no Slurm node" not in read_doctor_output(service)


def test_fallback_port_is_used_only_for_a_gpu_exporter(make_service, slurm, backend, register_cleanup):
    port, fallback_port = find_free_port(), find_free_port()
    texts_by_node = {
        "nvidia": (build_nvidia_text("nvidia", "pod"), UNRELATED_TEXT),
        "amd": (UNRELATED_TEXT, build_amd_text("amd", "pod")),
        "missing": (None, UNRELATED_TEXT),
        "drained": (None, None),
    }
    slurm.nodes = []
    servers = {}
    for number, (node, texts) in enumerate(texts_by_node.items(), 1):
        host = f"127.0.1.{number}"
        slurm.nodes.append(
            fakes.make_node(node, address=host, state="idle", state_flags=["DRAIN"] * (node == "drained"))
        )
        for node_port, text in zip((port, fallback_port), texts, strict=True):
            server = NodeExporter(host, node_port, text) if text else reserve_closed_port(host, node_port)
            servers[node, node_port] = register_cleanup(server)
    sd_config = {"port": port, "fallback_ports": [fallback_port]}
    receivers = {"prometheus": make_receiver(slurm_sd_configs=[sd_config])}
    service = make_service(
        make_remote_write_config(backend), make_slurm_config(slurm), receivers=receivers
    ).start()
    expected_up_values = {
        f"127.0.1.1:{port}": 1,
        f"127.0.1.2:{fallback_port}": 1,
        f"127.0.1.3:{port}": 0,
        f"127.0.1.4:{port}": 0,
    }
    service.wait_until(lambda: get_up_values(backend) == expected_up_values)
    assert {
        point.labels["instance"] for point in backend.get_points_by_name("up")
    } == expected_up_values.keys()
    assert not {point.name for point in backend.points} & {"training_loss", "gpu_utilization", "gpu_usage"}
    assert servers["nvidia", fallback_port].request_count == 0
    assert (
        f"1 targets are down, such as 127.0.1.3:{port}: request to http://127.0.1.3:{port}/metrics"
    ) in read_doctor_output(service)
    warnings = [line for line in service.read_log().splitlines() if "warning" in line]
    assert len(warnings) == 1
    assert f"no GPU exporter responds on port {fallback_port} either" in warnings[0]

    servers["missing", fallback_port].close()
    register_cleanup(NodeExporter("127.0.1.3", fallback_port, build_amd_text("missing", "pod")))
    del expected_up_values[f"127.0.1.3:{port}"]
    service.wait_until(
        lambda: get_up_values(backend) == expected_up_values | {f"127.0.1.3:{fallback_port}": 1}
    )
    assert "targets are down" not in read_doctor_output(service)


def test_nodes_with_one_address_are_attributed_by_their_host_labels(
    make_service, slurm, backend, register_cleanup
):
    exporter = register_cleanup(fakes.FakeExporter(lambda: build_nvidia_text("n2", "n2")))
    slurm.nodes = [fakes.make_node(name, address="127.0.0.1") for name in ("n1", "n2")]
    slurm.jobs = [fakes.make_job(101, time.time() - 9, "n1"), fakes.make_job(102, time.time() - 9, "n2")]
    receivers = {"prometheus": make_receiver(slurm_sd_configs=[{"port": exporter.port}])}
    service = make_service(
        make_remote_write_config(backend), make_slurm_config(slurm), receivers=receivers
    ).start()
    service.wait_until(lambda: get_job_readings(backend, "DCGM_FI_DEV_GPU_UTIL") == {("n2", "102", 80)})
    assert "n1, n2 share a NodeAddr" in read_doctor_output(service)


def test_nodes_without_gres_need_all_nodes(make_service, slurm, backend, register_cleanup):
    exporter = register_cleanup(fakes.FakeExporter(lambda: "a 1\n"))
    slurm.nodes = [fakes.make_node("cpu", gres="", address="127.0.0.1")]
    receivers = {
        "prometheus": make_receiver(slurm_sd_configs=[{"port": exporter.port}]),
        "prometheus/all": make_receiver(
            job_name="all", slurm_sd_configs=[{"port": exporter.port, "all_nodes": True}]
        ),
    }
    service = make_service(
        make_remote_write_config(backend), make_slurm_config(slurm), receivers=receivers
    ).start()
    service.wait_until(lambda: backend.get_points_by_name("a"))
    assert {
        (point.labels["job"], point.labels["slurm_node"]) for point in backend.get_points_by_name("a")
    } == {("all", "cpu")}
    assert "The job gpus has no targets" in read_doctor_output(service)


def test_meta_labels_are_available_and_relabeling_does_not_change_the_node(
    make_service, slurm, backend, register_cleanup
):
    exporter = register_cleanup(fakes.FakeExporter(lambda: build_nvidia_text("n1", "n2")))
    gres = "gpu:a100:4,gpu:h100:4"
    slurm.nodes = [
        fakes.make_node("n1", gres, hostname="host1", address="127.0.0.1", partitions=["batch", "debug"]),
        fakes.make_node("n2", address="127.0.1.2", partitions=["debug"]),
    ]
    slurm.jobs = [fakes.make_job(101, time.time() - 9)]
    rules = [
        {"source_labels": ["__meta_slurm_partitions"], "regex": ".*,batch,.*", "action": "keep"},
        {"regex": "__meta_slurm_(.*)", "replacement": "meta_$1", "action": "labelmap"},
        {"regex": "__meta_.*", "action": "labeldrop"},
        {"target_label": "instance", "replacement": "n2"},
    ]
    receivers = {
        "prometheus": make_receiver(slurm_sd_configs=[{"port": exporter.port}], relabel_configs=rules)
    }
    service = make_service(
        make_remote_write_config(backend), make_slurm_config(slurm), receivers=receivers
    ).start()
    service.wait_until(lambda: backend.get_points_by_name("up"))
    assert [point.labels for point in get_current_points(backend, "up")] == [
        {
            "job": "gpus",
            "instance": "n2",
            "slurm_node": "n1",
            "meta_cluster": "lab",
            "meta_address": "127.0.0.1",
            "meta_node": "n1",
            "meta_hostname": "host1",
            "meta_partitions": ",batch,debug,",
            "meta_gres": gres,
            "meta_gpu_count": "8",
            "meta_gpu_types": ",a100,h100,",
        }
    ]


def test_sidecar_scrapes_only_its_own_node(make_service, slurm, backend, register_cleanup, tmp_path):
    port = find_free_port()
    slurm.nodes = [fakes.make_node(f"n{number}", address=f"127.0.1.{number}") for number in (1, 2)]
    exporters = [
        register_cleanup(NodeExporter(f"127.0.1.{number}", port, build_nvidia_text("n", "n1")))
        for number in (1, 2)
    ]
    (tmp_path / "sys/fs/cgroup/system.slice/slurmstepd.scope").mkdir(parents=True)
    processors = make_slurm_config(
        slurm, metadata_source="slurmd", node="n2", root_path=str(tmp_path), job_directory=str(tmp_path)
    )
    receivers = {"prometheus": make_receiver(slurm_sd_configs=[{"port": port}])}
    service = make_service(make_remote_write_config(backend), processors, receivers=receivers).start()
    service.wait_until(lambda: get_up_values(backend) == {f"127.0.1.2:{port}": 1})
    assert {point.labels["slurm_node"] for point in backend.get_points_by_name("DCGM_FI_DEV_GPU_UTIL")} == {
        "n2"
    }
    assert exporters[0].request_count == 0


def test_clusters_with_the_same_node_names_are_not_confused(make_service, make_directory, register_cleanup):
    port = find_free_port()
    backends, exporters, processors, receivers = {}, {}, {}, {}
    for number, name in enumerate("ab", 1):
        slurm = register_cleanup(fakes.FakeSlurm())
        slurm.nodes = [fakes.make_node("n1", address=f"127.0.1.{number}")]
        slurm.jobs = [fakes.make_job(100 + number, time.time() - 9, cluster=name)]
        register_cleanup(NodeExporter(f"127.0.1.{number}", port, build_nvidia_text(name, "n1", number)))
        backends[name] = register_cleanup(fakes.FakeBackend())
        exporters[f"prometheusremotewrite/{name}"] = make_remote_write_config(backends[name])[
            "prometheusremotewrite"
        ]
        processors[f"slurm/{name}"] = make_slurm_config(slurm)["slurm"]
        receivers[f"prometheus/{name}"] = make_receiver(
            slurm_sd_configs=[{"port": port, "processor": f"slurm/{name}"}]
        )
    # The pipeline of b also lists the receiver of a, by mistake.
    pipelines = {
        f"metrics/{name}": {
            "receivers": sorted({"prometheus/a", f"prometheus/{name}"}),
            "processors": [f"slurm/{name}"],
            "exporters": [f"prometheusremotewrite/{name}"],
        }
        for name in "ab"
    }
    service = make_service(
        exporters, processors, receivers=receivers, service={"pipelines": pipelines}
    ).start()
    service.wait_until(
        lambda: len(get_up_values(backends["a"])) == 1 and len(get_up_values(backends["b"])) == 2
    )
    assert get_job_readings(backends["a"], "DCGM_FI_DEV_GPU_UTIL") == {("n1", "101", 1)}
    assert get_job_readings(backends["b"], "DCGM_FI_DEV_GPU_UTIL") == {("n1", "102", 2)}
    assert "GPU points of the cluster a reach the slurm processor of another" in read_doctor_output(service)
