"""The keys of a scrape config that test_relabeling_against_prometheus.py cannot observe in a steady state."""

import json
import subprocess
import sys
import time

import pytest
from prometheus_client import CollectorRegistry, Gauge
from prometheus_client.exposition import choose_encoder

from otelproc.pdata.protobuf import MalformedError
from otelproc.receivers.prometheus.config import GlobalConfig, ScrapeConfig
from otelproc.receivers.prometheus.discovery import DiscoveredTarget
from otelproc.receivers.prometheus.relabeling import Relabeler
from otelproc.receivers.prometheus.target import ScrapeTarget
from otelproc.receivers.prometheus.target_labels import resolve_target
from otelproc.service.config import parse_config
from otelproc.settings.model import SetupError
from support import fakes, otlp
from support.otlp import STALE
from support.process import make_otlp_http_config
from support.relabel_cases import make_rule


def make_target(**options):
    config = ScrapeConfig(job_name="j", **options)
    discovered = DiscoveredTarget({"__address__": "n1:9400"})
    return ScrapeTarget(config, discovered, resolve_target(config, discovered.labels), {})


def convert_scrape(target, text, content_type="text/plain"):
    """Return the (name, value) of each point, as the scrape loop produces them. No request is sent."""
    try:
        payload = target.parse_scrape(text.encode(), content_type, time.time_ns(), 0)
    except MalformedError as error:
        payload = target.build_failure_payload(time.time_ns(), 0, error)
    return [(point.name, point.value) for point in otlp.decode_points(payload.body)]


def test_rules_run_only_when_the_series_set_changes(monkeypatch):
    target = make_target(metric_relabel_configs=[make_rule("drop", "__name__", regex="b")], sample_limit=1)
    relabeled_names = []
    apply_rules = Relabeler.apply_rules

    def record_call(relabeler, labels, *arguments):
        relabeled_names.append(labels["__name__"])
        return apply_rules(relabeler, labels, *arguments)

    monkeypatch.setattr(Relabeler, "apply_rules", record_call)
    for value in range(3):
        assert ("a", value) in convert_scrape(target, f"a {value}\nb 1\n")
    assert relabeled_names == ["a", "b"]
    for value in range(3):
        assert ("up", 0) in convert_scrape(target, f"a {value}\nc 1\n")
    assert relabeled_names == ["a", "b", "a", "c"]


def test_series_are_stale_while_the_sample_limit_is_exceeded():
    target = make_target(sample_limit=1)
    assert ("a", 1) in convert_scrape(target, "a 1\n")
    assert dict(convert_scrape(target, "a 2\nb 2\n")).items() >= {"a": STALE, "up": 0}.items()
    assert "a" not in dict(convert_scrape(target, "a 3\nb 3\n"))
    assert dict(convert_scrape(target, "a 4\n")).items() >= {"a": 4, "up": 1}.items()


def test_scrape_series_added_counts_the_series_that_the_previous_scrape_lacked():
    target = make_target()
    texts = ["a 1\nb 1\n", "a 2\nb 2\n", "b 3\nc 3\n"]
    assert [dict(convert_scrape(target, text))["scrape_series_added"] for text in texts] == [2, 0, 1]


def test_first_of_identical_series_is_kept_and_the_next_replaces_it_without_a_stale_marker():
    target = make_target(metric_relabel_configs=[make_rule("labeldrop", regex="x")])
    points = convert_scrape(target, 'a{x="1"} 1\na{x="2"} 2\n')
    assert [value for name, value in points if name == "a"] == [1]
    assert target.parse_errors == ["line 2: the final name and labels equal those of line 1"]
    assert [value for name, value in convert_scrape(target, 'a{x="2"} 3\n') if name == "a"] == [3]


def test_samples_of_one_series_with_their_own_timestamps_are_all_kept():
    points = convert_scrape(make_target(), "a 1 1000\na 2 2000\n")
    assert [value for name, value in points if name == "a"] == [1, 2]


def test_track_timestamps_staleness_ends_a_series_with_its_own_timestamps():
    target = make_target(track_timestamps_staleness=True)
    convert_scrape(target, "a 1 1000\n")
    assert ("a", STALE) in convert_scrape(target, "b 1\n")


def test_fallback_scrape_protocol_applies_only_to_an_unknown_content_type():
    target = make_target(fallback_scrape_protocol="OpenMetricsText1.0.0")
    assert ("up", 0) in convert_scrape(target, "a 1\n", "")
    assert ("up", 1) in convert_scrape(target, "a 1\n# EOF\n", "")
    assert ("up", 1) in convert_scrape(target, "a 1\n", "text/plain")


def test_server_address_is_the_instance_only_if_the_rules_select_another_host():
    def get_server_address(address):
        rules = [
            make_rule(target="instance", replacement="n2"),
            make_rule(target="__address__", replacement=address),
        ]
        return dict(make_target(relabel_configs=rules).settings.resource_attributes)["server.address"]

    assert get_server_address("n1:5000") == "n1"
    assert get_server_address("n3:9290") == "n2"


def test_target_with_a_lone_surrogate_in_a_label_is_invalid():
    with pytest.raises(ValueError, match="not valid UTF-8"):
        resolve_target(ScrapeConfig(job_name="j"), {"__address__": "n1:9400", "rack": "\ud800"})


def test_scrape_config_inherits_the_global_keys_that_it_does_not_set():
    defaults = GlobalConfig(
        sample_limit=5,
        label_limit=7,
        body_size_limit="1.5MB",
        evaluation_interval="1m",
        keep_dropped_targets=9,
    )
    config = ScrapeConfig(
        job_name="j", label_limit=8, enable_http2=False, always_scrape_classic_histograms=True
    )
    config = config.inherit_defaults(defaults)
    assert (config.sample_limit, config.label_limit, config.body_size_limit) == (5, 8, 1_572_864)


def make_config_text(**options):
    receivers = {"prometheus": {"config": {"scrape_configs": [{"job_name": "j", **options}]}}}
    pipelines = {"metrics": {"receivers": ["prometheus"], "exporters": ["debug"]}}
    return json.dumps(
        {"receivers": receivers, "exporters": {"debug": {}}, "service": {"pipelines": pipelines}}
    )


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (make_rule(), "0: the action replace requires target_label"),
        (make_rule("hashmod", target="x"), "0: the action hashmod requires a positive modulus"),
        (make_rule("labeldrop", "x"), "0: the action labeldrop does not use source_labels"),
        (make_rule("keepequal", "x", "y", regex="a"), "0: the action keepequal does not use regex"),
        (
            make_rule("lowercase", "x", "y", replacement="a"),
            "0: the action lowercase does not use replacement",
        ),
        (make_rule("labelmap", replacement=""), "0: the action labelmap requires a replacement"),
        (make_rule("keep", regex="(?!a)b"), "0.regex: not a valid RE2 regular expression"),
        (make_rule("keep", regex=r"(a)\1"), "0.regex: not a valid RE2 regular expression"),
        (make_rule("keep", regex=r"(\C).*"), "0.regex: not a valid RE2 regular expression"),
        (make_rule(target="x", replacement="\ud800"), "0.replacement: the text"),
        (make_rule("rename"), "0.action: must be 'replace', 'keep'"),
    ],
)
def test_invalid_rule_is_reported_with_its_location(rule, message):
    with pytest.raises(SetupError) as error:
        parse_config(make_config_text(relabel_configs=[rule]), "c.yaml")
    assert f"scrape_configs.0.relabel_configs.{message}" in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"body_size_limit": "ten"}, "expected a size such as"),
        ({"scrape_protocols": ["PrometheusProto"]}, "PrometheusProto is not supported"),
        ({"bearer_token": "t", "basic_auth": {"username": "u"}}, "set only one of"),
    ],
)
def test_invalid_option_is_reported(options, message):
    with pytest.raises(SetupError, match=message):
        parse_config(make_config_text(**options), "c.yaml")


def test_config_without_rules_does_not_import_re2():
    script = (
        "import sys; from otelproc.service.config import parse_config; parse_config(sys.argv[1], 'c.yaml');"
        "print('re2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, make_config_text()], text=True) == "False\n"


class RoutingExporter(fakes.FakeHttpServer):
    """Serves a UTF-8 name with the official client library, and redirects the paths in `locations`."""

    def __init__(self):
        self.locations = {}
        self.requests = []
        self._registry = CollectorRegistry()
        Gauge("gpu.power", "", registry=self._registry).set(1)
        super().__init__()
        self._server.socket.listen(64)  # All scrape configs connect at once.
        self.address = f"127.0.0.1:{self.port}"

    def handle_request(self, path, headers, body):
        self.requests.append((path, headers))
        if path in self.locations:
            return 302, b"", {"Location": self.locations[path]}
        encode_registry, content_type = choose_encoder(headers["Accept"])
        return 200, encode_registry(self._registry), {"Content-Type": content_type}

    def list_headers(self, path):
        return [headers for requested_path, headers in list(self.requests) if requested_path == path]


def test_requests_follow_the_options_of_their_scrape_config(
    make_service, backend, register_cleanup, tmp_path
):
    exporter, other_server, proxy = (register_cleanup(RoutingExporter()) for _ in range(3))
    exporter.locations = {
        "/redirect": "/redirected",
        "/no_redirect": "/never",
        "/loop": "/loop",
        "/other_server": other_server.url,
    }
    (tmp_path / "token").write_text("from-file\n")
    options_by_name = {
        "default": {},
        "underscores": {"metric_name_escaping_scheme": "underscores", "enable_compression": False},
        "protocols": {"scrape_protocols": ["PrometheusProto", "OpenMetricsText1.0.0"]},
        "token_file": {"bearer_token_file": str(tmp_path / "token")},
        "redirect": {"bearer_token": "inline"},
        "no_redirect": {"follow_redirects": False},
        "loop": {},
        "other_server": {"bearer_token": "inline"},
        "proxy": {"proxy_url": proxy.url},
        "interval": {
            "scrape_interval": "1h",
            "relabel_configs": [
                make_rule(target="__scrape_interval__", replacement="2s"),
                make_rule(target="__scrape_timeout__", replacement="2s"),
            ],
        },
        "target_limit": {"target_limit": 1},
        "invalid": {
            "relabel_configs": [make_rule(target="__address__", replacement=f"u@{exporter.address}")]
        },
        "dropped": {"relabel_configs": [make_rule("drop")]},
    }
    scrape_configs = [
        {
            "job_name": name,
            "metrics_path": f"/{name}",
            "static_configs": [
                {"targets": [exporter.address], "labels": {"case": name, "copy": str(index)}}
                for index in range(2 if name == "target_limit" else 1)
            ],
            **options,
        }
        for name, options in options_by_name.items()
    ]
    receivers = {
        "prometheus": {"config": {"global": {"scrape_interval": "3s"}, "scrape_configs": scrape_configs}}
    }
    service = make_service(make_otlp_http_config(backend), receivers=receivers).start()
    expected_up_values = {
        name: int(name not in ("no_redirect", "loop", "other_server", "target_limit"))
        for name in options_by_name.keys() - {"invalid", "dropped"}
    }
    service.wait_until(
        lambda: (
            {point.labels["case"]: point.value for point in backend.list_samples("up")} == expected_up_values
        )
    )
    assert {point.labels["case"] for point in backend.list_samples("gpu_power")} == {"underscores"}
    assert {point.labels["case"] for point in backend.list_samples("gpu.power")} >= {"default", "protocols"}
    assert exporter.list_headers("/underscores")[0]["Accept-Encoding"] == "identity"
    assert exporter.list_headers("/protocols")[0]["Accept"].startswith("application/openmetrics-text")
    assert exporter.list_headers("/token_file")[0]["Authorization"] == "Bearer from-file"
    assert exporter.list_headers("/redirected")[0]["Authorization"] == "Bearer inline"
    assert not other_server.requests
    assert proxy.list_headers(f"{exporter.url}/proxy")
    assert not any(map(exporter.list_headers, ("/never", "/proxy", "/target_limit", "/invalid", "/dropped")))
    service.wait_until(lambda: len(exporter.list_headers("/interval")) >= 2)
    diagnostics = str(service.fetch_report("doctor", expected_exit_status=1))
    assert "the label __address__ is invalid: expected HOST:PORT" in diagnostics
    assert "drops every target of the scrape config" in diagnostics
    assert "but target_limit is 1" in diagnostics
