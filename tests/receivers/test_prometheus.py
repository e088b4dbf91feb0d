import json
import time

from support import fakes
from support.otlp import STALE
from support.process import make_remote_write_config


def make_receivers_config(**scrape_config):
    # The interval also limits the scrape timeout, and a scrape that times out makes its series stale.
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [{"job_name": "j", **scrape_config}]}
    return {"prometheus": {"config": config}}


def get_latest_values(backend):
    return {
        point.name: point.value
        for point in backend.points
        if not point.name.startswith(("scrape_", "target_"))
    }


def wait_for_values(service, backend, expected_values):
    service.wait_until(lambda: get_latest_values(backend) == expected_values)


def test_series_become_stale_when_they_disappear_or_the_target_fails(make_service, backend, register_cleanup):
    text = '# TYPE a counter\na{job="scraped",rack="9"} 1\nb 2\nnot a line\n'
    exporter = register_cleanup(fakes.FakeExporter(lambda: text))
    receivers = make_receivers_config(
        static_configs=[{"targets": [exporter.target], "labels": {"rack": "1"}}]
    )
    service = make_service(make_remote_write_config(backend), receivers=receivers).start()
    wait_for_values(service, backend, {"a": 1, "b": 2, "up": 1})
    assert backend.get_points_by_name("a")[0].labels == {
        "job": "j",
        "instance": exporter.target,
        "rack": "1",
        "exported_job": "scraped",
        "exported_rack": "9",
    }
    assert "line 4: " in service.read_log()

    exporter.get_text = lambda: "b 3\n"
    wait_for_values(service, backend, {"a": STALE, "b": 3, "up": 1})

    exporter.get_text = lambda: None
    wait_for_values(service, backend, {"a": STALE, "b": STALE, "up": 0})
    assert "returned HTTP status 503" in str(service.fetch_report("doctor", expected_exit_status=1))
    assert [point.value for point in backend.get_points_by_name("a")].count(STALE) == 1


def test_timestamped_openmetrics_sample_gets_no_stale_marker(make_service, backend, register_cleanup):
    timestamp_seconds = int(time.time()) - 30.5
    text = f'# TYPE a counter\na_total 1 {timestamp_seconds} # {{id="x"}} 1\n# EOF\n'
    exporter = register_cleanup(
        fakes.FakeExporter(lambda: text, "application/openmetrics-text; version=1.0.0")
    )
    receivers = make_receivers_config(static_configs=[{"targets": [exporter.target]}])
    service = make_service(make_remote_write_config(backend), receivers=receivers).start()
    wait_for_values(service, backend, {"a_total": 1, "up": 1})

    exporter.get_text = lambda: text.removesuffix("# EOF\n")
    wait_for_values(service, backend, {"a_total": 1, "up": 0})
    assert [point.time_seconds for point in backend.get_points_by_name("a_total")] == [timestamp_seconds]


def replace_file(path, text):
    """Replace `path` atomically. A truncated discovery file is valid and has no targets."""
    temporary_path = path.with_suffix(".new")
    temporary_path.write_text(text)
    temporary_path.replace(path)


class AuthenticatedExporter(fakes.FakeHttpServer):
    def handle_request(self, path, headers, body):
        if path == "/m?x=1" and headers["Authorization"] == "Bearer t":
            return 200, b"a 1\n"
        return 401, b""


def test_authenticated_targets_follow_valid_changes_of_the_discovery_file(
    make_service, backend, register_cleanup, tmp_path
):
    exporter = register_cleanup(AuthenticatedExporter())
    targets_path = tmp_path / "targets.json"
    targets_path.write_text(json.dumps([{"targets": [f"127.0.0.1:{exporter.port}"]}]))
    receivers = make_receivers_config(
        file_sd_configs=[{"files": [f"{tmp_path}/*.json"]}],
        metrics_path="/m",
        params={"x": ["1"]},
        authorization={"credentials": "t"},
    )
    service = make_service(make_remote_write_config(backend), receivers=receivers).start()
    wait_for_values(service, backend, {"a": 1, "up": 1})

    replace_file(targets_path, '[{"targets": ["http://wrong"]}]')
    service.wait_until(lambda: f"{targets_path}:1: " in service.read_log())
    assert get_latest_values(backend) == {"a": 1, "up": 1}

    targets_path.write_text("[]")
    wait_for_values(service, backend, {"a": STALE, "up": STALE})


class RecordingExporter(fakes.FakeExporter):
    def __init__(self, get_text):
        self.requested_paths = []
        super().__init__(get_text)

    def handle_request(self, path, headers, body):
        self.requested_paths.append(path)
        return super().handle_request(path, headers, body)


def test_federation_target_uses_url_labels_and_honors_scraped_labels(make_service, backend, register_cleanup):
    exporter = register_cleanup(
        RecordingExporter(lambda: 'a{job="scraped",instance="n7:9400",rack=""} 1\nb 2\n')
    )
    labels = {"rack": "1", "__metrics_path__": "/federate", "__scheme__": "http", "__param_x": "1"}
    receivers = make_receivers_config(
        static_configs=[{"targets": [exporter.target], "labels": labels}],
        honor_labels=True,
        scheme="https",
        params={"x": ["9"], "y": ["2"]},
    )
    service = make_service(make_remote_write_config(backend), receivers=receivers).start()
    wait_for_values(service, backend, {"a": 1, "b": 2, "up": 1})
    assert exporter.requested_paths[0] == "/federate?x=1&y=2"
    assert backend.get_points_by_name("a")[0].labels == {"job": "scraped", "instance": "n7:9400"}
    assert backend.get_points_by_name("b")[0].labels == {"job": "j", "instance": exporter.target, "rack": "1"}

    exporter.get_text = lambda: "b 3\n"
    wait_for_values(service, backend, {"a": STALE, "b": 3, "up": 1})
