"""Compare two replicas behind a real Collector's load balancer with one instance, using a Prometheus for each setup."""

import json
import time

import pytest
import requests

from support import fakes, otlp, servers
from support.environment import find_free_port
from support.process import make_remote_write_config, make_slurm_config, run_cli
from support.scenario import list_visible_jobs, make_readings

NODES = [f"n{index:02}" for index in range(24)]
ORDERED_DELIVERY_CONFIG = {
    "tls": {"insecure": True},
    "sending_queue": {"num_consumers": 1},
    "retry_on_failure": {"max_elapsed_time": "0s", "initial_interval": "200ms", "max_interval": "500ms"},
}


def build_collector_config(port, single_instance, replicas):
    replica_endpoints = [replica.protocols["grpc"]["endpoint"] for replica in replicas]
    return {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "exporters": {
            "otlp": {"endpoint": single_instance.protocols["grpc"]["endpoint"], **ORDERED_DELIVERY_CONFIG},
            "load_balancing": {
                "routing_key": "attributes",
                "routing_attributes": ["server.address"],
                "protocol": {"otlp": ORDERED_DELIVERY_CONFIG},
                "resolver": {"static": {"hostnames": replica_endpoints}},
            },
        },
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"metrics": {"receivers": ["otlp"], "exporters": ["otlp", "load_balancing"]}},
        },
    }


def send_scrapes(port, time_seconds, step):
    for node_index, node in enumerate(NODES):
        metrics = []
        for gpu in (0, 1):
            watts = 200 + 9 * step + gpu
            metrics += make_readings(time_seconds, gpu, node, util=30 + step + node_index, watts=watts)
        response = requests.post(
            f"http://127.0.0.1:{port}/v1/metrics",
            otlp.encode_request(metrics, {"server.address": node}),
            headers={"Content-Type": "application/x-protobuf"},
            timeout=30,
        )
        assert response.ok


def count_power_samples(prometheus):
    return sum(prometheus.query_values("count_over_time(slurm_gpu_power_watts[1h])"))


def fetch_sorted_samples(prometheus, name_pattern):
    samples = prometheus.fetch_stored_samples(f'{{__name__=~"{name_pattern}"}}')
    return sorted((sorted(labels.items()), time_seconds, value) for labels, time_seconds, value in samples)


def fetch_health_series(prometheus):
    return {str(labels) for labels, _, _ in fetch_sorted_samples(prometheus, "slurm_gpu_health")}


def fetch_job_report(prometheus, job_id):
    return json.loads(run_cli("job", job_id, "--prometheus", prometheus.url, "--format", "json").stdout)


def test_two_replicas_match_a_single_instance_even_if_one_is_killed(
    make_service, slurm, register_cleanup, make_directory
):
    single_backend = register_cleanup(servers.Prometheus(make_directory())).start()
    replica_backend = register_cleanup(servers.Prometheus(make_directory())).start()
    processors = make_slurm_config(slurm) | {"gpu": {}, "usage": {}, "health": {}}
    slurm.nodes = [fakes.make_node(name, "gpu:2") for name in NODES]
    single_instance = make_service(make_remote_write_config(single_backend), processors).start()
    replicas = [make_service(make_remote_write_config(replica_backend), processors).start() for _ in range(2)]
    services = [single_instance, *replicas]
    port = find_free_port()
    collector_config = build_collector_config(port, single_instance, replicas)
    register_cleanup(servers.Collector(make_directory(), collector_config, port)).start()
    start_seconds = int(time.time()) + 2
    runs = [
        (fakes.make_job(101, start_seconds, "n[00-23]", ["gpu:1(IDX:0)"] * 24), start_seconds + 9),
        (fakes.make_job(102, start_seconds + 2, "n05", ["gpu:1(IDX:1)"]), start_seconds + 8),
    ]
    slurm.jobs = lambda: list_visible_jobs(runs, time.time())
    steps = range(-1, 12)
    for step in steps:
        time_seconds = start_seconds + step + 0.25
        time.sleep(max(0, time_seconds - time.time()))
        send_scrapes(port, time_seconds, step)
        if step == 3:
            replicas[0].kill_process()
        if step == 5:
            replicas[0].spawn_process()
    expected_count = len(steps) * len(NODES) * 2
    single_instance.wait_until(lambda: count_power_samples(single_backend) == expected_count, 60)
    single_instance.wait_until(lambda: count_power_samples(replica_backend) == expected_count, 60)
    for service in services:
        service.wait_until_drained()

    pattern = "DCGM_.*|slurm_job_.*|slurm_gpu_(allocation|power_watts|utilization_ratio)"
    assert fetch_sorted_samples(single_backend, pattern) == fetch_sorted_samples(replica_backend, pattern)
    assert fetch_health_series(single_backend) == fetch_health_series(replica_backend)
    replica_report = fetch_job_report(replica_backend, 101)
    assert fetch_job_report(single_backend, 101) == replica_report
    assert replica_report["gpu_hours"] * 3600 == pytest.approx(24 * 9)
    assert [service.fetch_report("job", 101).get("partial") for service in services] == [None, True, True]
    assert replicas[0].fetch_report("check")["rows"] == []
