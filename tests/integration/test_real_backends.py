"""Send job changes, late samples and unsupported data to Prometheus 2 and 3, directly and through a real Collector."""

import time

import pytest
import requests
from opentelemetry.proto.metrics.v1 import metrics_pb2
from ruamel.yaml import YAML

from support import fakes, otlp, servers
from support.environment import REPOSITORY_ROOT, find_free_port
from support.process import FAST_RETRY_CONFIG, make_remote_write_config, make_slurm_config

SHIPPED_CONFIG = YAML(typ="safe").load(REPOSITORY_ROOT / "config/prometheus/prometheus.yml")
OUT_OF_ORDER_CONFIG = {"storage": SHIPPED_CONFIG["storage"]}
for_each_prometheus_version = pytest.mark.parametrize(
    "server_class", [servers.Prometheus, servers.Prometheus3], ids=["2", "3"]
)


def make_prometheus_otlp_config(prometheus, **options):
    return {"otlphttp": {"endpoint": f"{prometheus.url}/api/v1/otlp", **FAST_RETRY_CONFIG, **options}}


def assert_job_changes_end_old_series(service, slurm, prometheus, send_sample):
    """Allocate one 300 W GPU to two consecutive jobs and then to none, and check that it is counted once."""

    def has_job_series(job_id):
        send_sample()
        return prometheus.query_values(f'slurm_gpu_power_watts{{job_id="{job_id or ""}"}}')

    for job_id in (101, 102, None):
        now_seconds = int(time.time())
        slurm.jobs = [fakes.make_ended_job(job, min(now_seconds, job["end_time"])) for job in slurm.jobs]
        if job_id:
            slurm.jobs.append(fakes.make_job(job_id, now_seconds))
        service.wait_until(lambda job_id=job_id: has_job_series(job_id), 60)
        service.wait_until(lambda: prometheus.query_values("sum(slurm_gpu_power_watts)") == [300], 5)
        service.wait_until(lambda: prometheus.query_values(f"sum({otlp.POWER_METRIC})") == [300], 5)
        time.sleep(1)  # Slurm's timestamps have a resolution of one second.


def make_forwarding_collector(directory, port, exporters):
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "exporters": exporters,
        "service": {
            "telemetry": {"metrics": {"level": "none"}},
            "pipelines": {"metrics": {"receivers": ["otlp"], "exporters": list(exporters)}},
        },
    }
    return servers.Collector(directory, config, port)


@pytest.mark.parametrize("make_exporter_config", [make_remote_write_config, make_prometheus_otlp_config])
def test_gpu_is_counted_once_after_its_job_changes(
    make_service, slurm, register_cleanup, make_directory, make_exporter_config
):
    prometheus = register_cleanup(servers.Prometheus3(make_directory())).start()
    service = make_service(make_exporter_config(prometheus), make_slurm_config(slurm) | {"gpu": {}}).start()

    def send_sample():
        service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=[0])))

    assert_job_changes_end_old_series(service, slurm, prometheus, send_sample)
    assert service.fetch_metric("dropped_points_total") == 0


def test_shipped_collector_round_trip_ends_old_series(
    make_service, slurm, prometheus, register_cleanup, make_directory
):
    return_port = find_free_port()
    return_endpoint = f"127.0.0.1:{return_port}"
    gpu_exporter = register_cleanup(
        fakes.FakeExporter(lambda: f'{otlp.POWER_METRIC}{{gpu="0",Hostname="n1"}} 300\n')
    )
    shipped_config = YAML(typ="safe").load(REPOSITORY_ROOT / "config/between-collectors.yaml")
    otlp_config = shipped_config["exporters"]["otlp"] | {"endpoint": return_endpoint, **FAST_RETRY_CONFIG}
    processors = shipped_config["processors"] | make_slurm_config(slurm)
    service = make_service({"otlp": otlp_config}, processors).start()
    environment = {
        "SCRAPE_INTERVAL": "1s",
        "GPU_EXPORTER": gpu_exporter.target,
        "RETURN_ENDPOINT": return_endpoint,
        "OTELPROC_ENDPOINT": f"127.0.0.1:{service.grpc_port}",
        "REMOTE_WRITE_URL": f"{prometheus.url}/api/v1/write",
    }
    config_path = REPOSITORY_ROOT / "config/collector/round-trip.yaml"
    register_cleanup(servers.Collector(make_directory(), config_path, return_port, **environment)).start()
    assert_job_changes_end_old_series(service, slurm, prometheus, lambda: None)
    assert prometheus.query_values("slurm_job_gpu_energy_joules_total offset 1s")
    assert service.fetch_metric("dropped_points_total") == 0


def test_output_that_a_collector_sends_back_is_dropped_and_diagnosed(
    make_service, register_cleanup, make_directory
):
    port = find_free_port()
    exporters = {"otlphttp": {"endpoint": f"http://127.0.0.1:{port}", **FAST_RETRY_CONFIG}}
    service = make_service(exporters).start()
    collector_exporters = {
        "otlp_grpc": {"endpoint": f"127.0.0.1:{service.grpc_port}", "tls": {"insecure": True}}
    }
    register_cleanup(make_forwarding_collector(make_directory(), port, collector_exporters)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until(lambda: service.fetch_metric("dropped_points_total", reason="loop") == 8)
    service.wait_until_drained()
    assert service.fetch_metric("sent_points_total") == 8
    assert "output back to it" in str(service.fetch_report("doctor", expected_exit_status=1))


@pytest.mark.parametrize("compression", ["zstd", "snappy"])
@pytest.mark.parametrize("protocol", ["otlp_http", "otlp_grpc"])
def test_collector_compression_is_accepted_over_http_and_diagnosed_over_grpc(
    make_service, backend, register_cleanup, make_directory, protocol, compression
):
    service = make_service(make_remote_write_config(backend)).start()
    collector_port = find_free_port()
    service_port = service.http_port if protocol == "otlp_http" else service.grpc_port
    endpoint = f"http://127.0.0.1:{service_port}"
    exporters = {protocol: {"endpoint": endpoint, "compression": compression, "tls": {"insecure": True}}}
    register_cleanup(make_forwarding_collector(make_directory(), collector_port, exporters)).start()
    response = requests.post(
        f"http://127.0.0.1:{collector_port}/v1/metrics",
        otlp.encode_request(otlp.make_gpu_gauges(time.time())),
        headers={"Content-Type": "application/x-protobuf"},
        timeout=10,
    )
    assert response.ok
    if protocol == "otlp_http":
        service.wait_until(lambda: len(backend.points) == 8)
    else:
        service.wait_until(lambda: service.fetch_metric("refused_requests_total", reason="unreadable"), 10)
        assert "compression: gzip" in str(service.fetch_report("doctor", expected_exit_status=1))


@for_each_prometheus_version
def test_samples_older_than_the_out_of_order_window_are_retained_without_blocking_delivery(
    make_service, register_cleanup, make_directory, server_class
):
    config = {"storage": {"tsdb": {"out_of_order_time_window": "10m"}}}
    prometheus = register_cleanup(server_class(make_directory(), config=config)).start()
    service = make_service(make_remote_write_config(prometheus)).start()
    now_seconds = time.time()
    for host, age_seconds in (("n1", 10), ("n2", 4 * 3600), ("n3", 0)):
        service.send(otlp.encode_request(otlp.make_gpu_gauges(now_seconds - age_seconds, host)))
        service.wait_until_drained()
    assert prometheus.query_values(f"count({otlp.POWER_METRIC})") == [16]
    assert service.fetch_metric("refused_points") == 8


@for_each_prometheus_version
def test_refused_backlog_can_be_resent_after_the_out_of_order_window_is_enabled(
    make_service, register_cleanup, make_directory, server_class
):
    def count_stored_samples(server):
        return server.query_values(f"sum(count_over_time({otlp.POWER_METRIC}[4h]))")[0]

    directory = make_directory()
    prometheus = register_cleanup(server_class(directory)).start()
    service = make_service(make_remote_write_config(prometheus)).start()
    now_seconds = int(time.time())
    service.send(otlp.encode_request(otlp.make_gpu_gauges(now_seconds, "other", [0], name="recent")))
    service.wait_until_drained()
    sample_times = range(now_seconds - 3 * 3600, now_seconds, 15)
    backlog = [gauge for time_seconds in sample_times for gauge in otlp.make_gpu_gauges(time_seconds)]
    service.send(otlp.encode_request(backlog))
    service.wait_until_drained(90)
    stored_count = count_stored_samples(prometheus)
    assert 0 < stored_count < len(backlog)
    assert service.fetch_metric("refused_points") == len(backlog) - stored_count

    prometheus.stop()
    reconfigured_prometheus = register_cleanup(server_class(directory, config=OUT_OF_ORDER_CONFIG))
    reconfigured_prometheus.port = prometheus.port
    reconfigured_prometheus.url = prometheus.url
    reconfigured_prometheus.start()
    service.fetch_report("resend")
    service.wait_until_drained(90)
    assert count_stored_samples(reconfigured_prometheus) == len(backlog)
    assert service.fetch_metric("refused_points") == 0


def test_late_samples_are_stored_with_the_shipped_out_of_order_window(
    make_service, register_cleanup, make_directory
):
    prometheus = register_cleanup(servers.Prometheus3(make_directory(), config=OUT_OF_ORDER_CONFIG)).start()
    service = make_service(make_remote_write_config(prometheus)).start()
    now_seconds = time.time()
    for age_seconds in (10, 100):
        service.send(otlp.encode_request(otlp.make_gpu_gauges(now_seconds - age_seconds)))
        service.wait_until_drained()
    assert len(prometheus.fetch_stored_samples(otlp.POWER_METRIC)) == 16


def test_only_delta_points_are_dropped_when_prometheus_3_rejects_zstd_and_deltas(
    make_service, register_cleanup, make_directory
):
    prometheus = register_cleanup(servers.Prometheus3(make_directory())).start()
    now_seconds = time.time()
    points = [metric.gauge.data_points[0] for metric in otlp.make_gpu_gauges(now_seconds, indices=range(700))]
    temporality = metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
    delta_sum = metrics_pb2.Metric(
        name="steps",
        sum={"data_points": points, "aggregation_temporality": temporality, "is_monotonic": True},
    )
    metrics = [*otlp.make_gpu_gauges(now_seconds), delta_sum, *otlp.make_gpu_gauges(now_seconds, "n2")]
    service = make_service(make_prometheus_otlp_config(prometheus, compression="zstd")).start()
    service.send(otlp.encode_request(metrics))
    service.wait_until(lambda: "set `compression: gzip`" in service.read_log())
    assert service.stop() == 0
    service.config["exporters"] = make_prometheus_otlp_config(prometheus)
    service.start().wait_until_drained()
    assert prometheus.query_values(f"count({otlp.POWER_METRIC})") == [16]
    assert service.fetch_metric("dropped_points_total") == 700
