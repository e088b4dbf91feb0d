"""otelproc and a real Prometheus 3 scrape one exporter with the same scrape configs, and send the same series."""

import contextlib
import gzip
import json
import math
import re
import struct
from collections import defaultdict
from typing import NamedTuple

import cramjam
import pytest
import requests
from opentelemetry.proto.metrics.v1 import metrics_pb2

from support import fakes, relabel_cases, servers
from support.environment import wait_until
from support.otlp import STALE, DecodedPoint, ReferenceWriteRequest
from support.process import OtelprocProcess, make_otlp_http_config, make_remote_write_config
from support.relabel_cases import METRIC_RULES, TARGET_RULES, make_rule

DROP_GO_RULES = [make_rule("drop", "__name__", regex="go_.*")]
OTHER_OPTIONS = {
    "honor_labels": {
        "honor_labels": True,
        "metric_relabel_configs": [make_rule(source="job", target="copy")],
    },
    "at_sample_limit": {"sample_limit": 6, "metric_relabel_configs": DROP_GO_RULES},
    "over_sample_limit": {"sample_limit": 5, "metric_relabel_configs": DROP_GO_RULES},
    "duplicates_over_sample_limit": {
        "sample_limit": 6,
        "metric_relabel_configs": METRIC_RULES["labeldrop_duplicates"],
    },
    "at_label_limit": {"label_limit": 9},
    "over_label_limit": {"label_limit": 8},
    "at_name_length_limit": {"label_name_length_limit": 21},
    "over_name_length_limit": {"label_name_length_limit": 20},
    "over_value_length_limit": {"label_value_length_limit": 29},
    "under_body_size_limit": {"body_size_limit": "1KB"},
    "over_body_size_limit": {"body_size_limit": "100B"},
    "normalized_bounds": {
        "metrics_path": "/histogram",
        "metric_relabel_configs": [make_rule("drop", "le", regex=r"0\.5|1\.0|2\.5e\+06")],
    },
    "utf8_text": {"metrics_path": "/utf8"},
    "utf8_openmetrics": {"metrics_path": "/openmetrics"},
    "utf8_rules": {
        "metrics_path": "/utf8",
        "metric_relabel_configs": [make_rule(source="__name__ gpu.id 温度", target="all.é")],
    },
    "utf8_with_legacy_validation": {"metrics_path": "/utf8", "metric_name_validation_scheme": "legacy"},
    "utf8_target_with_legacy_validation": {
        "metric_name_validation_scheme": "legacy",
        "metric_relabel_configs": [make_rule(source="gpu", target="$1", replacement="x")],
    },
}
TABLE_CASES = {
    **{f"metric_{name}": {"metric_relabel_configs": rules} for name, rules in METRIC_RULES.items()},
    **{f"target_{name}": {"relabel_configs": rules} for name, rules in TARGET_RULES.items()},
    **OTHER_OPTIONS,
}
RANDOM_CASES = {f"random_{seed}": relabel_cases.make_random_options(seed) for seed in range(100)}
ALL_CASES = TABLE_CASES | RANDOM_CASES | {"redirected_address": {}}
LEGACY_NAME_CASES = [name for name in TABLE_CASES if not re.search("utf8_(text|open|rules|label)", name)]
GLOBAL_CONFIG = {"scrape_interval": "3s", "external_labels": {"site": "lab", "model": "external"}}
VARYING_METRICS = ("scrape_duration_seconds", "scrape_series_added")


class EchoExporter(fakes.FakeHttpServer):
    """Adds a series that shows the URL and the timeout of the request."""

    def __init__(self):
        super().__init__()
        self._server.socket.listen(1024)  # All scrape configs connect at once.

    def handle_request(self, path, headers, body):
        path = path.replace("%3A", ":")  # Only Go escapes a colon in a query. Both forms are equivalent.
        route = path.partition("?")[0]
        timeout_text = headers["X-Prometheus-Scrape-Timeout-Seconds"]
        text = f'{relabel_cases.GPU_TEXT}request{{path="{path}"}} {timeout_text}\n'
        content_type = "application/openmetrics-text" if route == "/openmetrics" else "text/plain"
        return 200, relabel_cases.TEXTS_BY_PATH.get(route, text).encode(), {"Content-Type": content_type}


class PrometheusBackend(fakes.FakeHttpServer):
    """Unlike FakeBackend, it accepts a request with several samples of one series."""

    def __init__(self):
        self.points = []
        super().__init__()

    def handle_request(self, path, headers, body):
        points = []
        for series in ReferenceWriteRequest.FromString(bytes(cramjam.snappy.decompress_raw(body))).series:
            labels = {label.name: label.value for label in series.labels}
            name = labels.pop("__name__")
            for sample in series.samples:
                (value,) = struct.unpack("<d", struct.pack("<Q", sample.bits))
                points.append(
                    DecodedPoint(name, labels, sample.time / 1000, STALE if math.isnan(value) else value)
                )
        self.points += points
        return 200, b""


class OtlpBackend(fakes.FakeHttpServer):
    """Records points with their names unchanged, and the resource's identity as `job` and `instance`."""

    def __init__(self):
        self.points = []
        super().__init__()

    def handle_request(self, path, headers, body):
        body = gzip.decompress(body) if headers["Content-Encoding"] == "gzip" else body
        points = []
        for resource_metrics in metrics_pb2.MetricsData.FromString(body).resource_metrics:
            resource = decode_attributes(resource_metrics.resource)
            identity = {"job": resource.get("service.name"), "instance": resource.get("service.instance.id")}
            identity = {name: value for name, value in identity.items() if value}
            for metric in (metric for scope in resource_metrics.scope_metrics for metric in scope.metrics):
                for point in getattr(metric, metric.WhichOneof("data")).data_points:
                    value = STALE if point.flags else point.as_double
                    labels = decode_attributes(point) | identity
                    points.append(DecodedPoint(metric.name, labels, point.time_unix_nano / 1e9, value))
        self.points += points
        return 200, b""


def decode_attributes(message):
    return {pair.key: pair.value.string_value for pair in message.attributes}


def make_scrape_config(case_name, address):
    """The last rule of each list sets the label `case`, which the case's own rules may have removed."""
    options = ALL_CASES[case_name]
    case_rule = make_rule(target="case", replacement=case_name)
    target_rules = options.get("relabel_configs", [])
    targets = [address]
    if case_name == "redirected_address":
        targets = [address, address.replace("127.0.0.1", "localhost")]
        target_rules = [
            make_rule(source="__address__", target="__param_target"),
            make_rule(source="__param_target", target="instance"),
            make_rule(target="__address__", replacement=address),
        ]
    metric_rules = options.get("metric_relabel_configs")
    return {
        "job_name": case_name,
        "params": {"module": ["first", "second"]},
        "static_configs": [{"targets": targets, "labels": {"rack": "1", "__meta_zone": "east-1"}}],
        **options,
        "relabel_configs": [*target_rules, case_rule],
        "metric_relabel_configs": [*metric_rules, case_rule] if metric_rules else [],
    }


def collect_series(backend):
    """Return, for each case, the latest value of each series. Of two samples at one time, the first counts."""
    latest_points = {}
    for point in list(backend.points):
        key = (point.name, *sorted(point.labels.items()))
        if key not in latest_points or latest_points[key].time_seconds < point.time_seconds:
            latest_points[key] = point
    series_by_case = defaultdict(dict)
    for key, point in latest_points.items():
        if point.value is not STALE and point.name != "target_info":
            value = None if point.name in VARYING_METRICS else point.value
            series_by_case[point.labels["case"]][key] = value
    return series_by_case


class Outputs(NamedTuple):
    prometheus: dict
    otlp: dict
    remote_write: dict


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        exporter, *backends = (
            stack.enter_context(contextlib.closing(server_class()))
            for server_class in (EchoExporter, PrometheusBackend, OtlpBackend, fakes.FakeBackend)
        )
        scrape_configs = [make_scrape_config(name, f"127.0.0.1:{exporter.port}") for name in ALL_CASES]
        config = {"global": GLOBAL_CONFIG, "scrape_configs": scrape_configs}
        remote_write = {
            "url": backends[0].url,
            "queue_config": {"batch_send_deadline": "200ms", "max_shards": 1},
            "metadata_config": {"send": False},
        }
        prometheus = servers.Prometheus3(
            tmp_path_factory.mktemp("prometheus"), config=config | {"remote_write": [remote_write]}
        )
        stack.callback(prometheus.close)
        prometheus.start()
        service = OtelprocProcess(
            tmp_path_factory.mktemp("otelproc"),
            make_otlp_http_config(backends[1]) | make_remote_write_config(backends[2]),
            receivers={"prometheus": {"config": json.loads(json.dumps(config).replace("$", "$$"))}},
        )
        stack.callback(service.kill_process)
        service.start()

        def fetch_active_cases():
            targets = requests.get(f"{prometheus.url}/api/v1/targets", timeout=30).json()["data"]
            return {target["scrapePool"] for target in targets["activeTargets"]}

        wait_until(fetch_active_cases, 60, prometheus.read_log)
        snapshots = []

        def have_outputs_converged():
            snapshots[:] = map(collect_series, backends)
            expected, otlp_series, remote_write_series = snapshots
            return (
                expected == otlp_series
                and expected.keys() == fetch_active_cases()
                and all(remote_write_series.get(name) == expected.get(name) for name in LEGACY_NAME_CASES)
            )

        # After a timeout, the tests show the differences.
        with contextlib.suppress(AssertionError):
            wait_until(have_outputs_converged, 45)
        return Outputs(*snapshots)


@pytest.mark.parametrize("case_name", ALL_CASES)
def test_otlp_output_equals_that_of_prometheus(outputs, case_name):
    assert outputs.otlp[case_name] == outputs.prometheus[case_name], ALL_CASES[case_name]


def test_remote_write_output_equals_that_of_prometheus(outputs):
    for case_name in LEGACY_NAME_CASES:
        assert outputs.remote_write[case_name] == outputs.prometheus[case_name], case_name


def test_remote_write_replaces_invalid_characters_of_names(outputs):
    (labels,) = (
        dict(key[1:])
        for key, value in outputs.remote_write["utf8_text"].items()
        if key[0] == "gpu_power" and value == 1
    )
    assert labels["gpu_id"] == "0"


def test_cases_cover_successful_failed_and_dropped_targets(outputs):
    up_values = {
        name: next((value for key, value in outputs.prometheus[name].items() if key[0] == "up"), None)
        for name in ALL_CASES
    }
    assert sum(up_values[name] == 1 for name in RANDOM_CASES) >= 50
    assert {up_values[name] for name in RANDOM_CASES} == {0, 1, None}
    for name in OTHER_OPTIONS:
        if name.endswith("_limit"):
            assert up_values[name] == (0 if "over_" in name else 1), name
