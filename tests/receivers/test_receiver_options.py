"""The options of the `prometheus` and `otlp` receivers have the effects in docs/configuration.md."""

import base64
import json
import ssl
import threading
import time

import grpc
import pytest
import trustme

from support import fakes, otlp
from support.process import make_otlp_http_config, make_remote_write_config


class ScrapeTarget(fakes.FakeHttpServer):
    """Serves one sample with a timestamp. A response is delayed while `may_respond` is clear."""

    def __init__(self, tls_context=None):
        self.timestamp_seconds = int(time.time()) - 100
        self.authorization = None
        self.may_respond = threading.Event()
        self.may_respond.set()
        super().__init__(tls_context)
        self.address = f"127.0.0.1:{self.port}"

    def handle_request(self, path, headers, body):
        self.authorization = headers["Authorization"]
        self.may_respond.wait()
        return 200, f"a 1 {self.timestamp_seconds * 1000}\n".encode()


@pytest.fixture
def target(register_cleanup):
    return register_cleanup(ScrapeTarget())


@pytest.fixture
def start_scraping(make_service, backend):
    """Return a function that starts otelproc with one scrape config and waits for the first scrape."""

    def start_service(target, **options):
        scrape_config = {
            "job_name": "j",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [target.address]}],
            **options,
        }
        receivers = {"prometheus": {"config": {"scrape_configs": [scrape_config]}}}
        service = make_service(make_remote_write_config(backend), receivers=receivers).start()
        service.wait_until(lambda: backend.list_samples("up"))
        return service

    return start_service


def test_a_sample_gets_the_scrape_time_without_honor_timestamps(start_scraping, target, backend):
    start_seconds = time.time()
    start_scraping(target, honor_timestamps=False).wait_until(lambda: backend.list_samples("a"))
    assert start_seconds <= backend.list_samples("a")[0].time_seconds <= time.time()


def test_a_scrape_sends_the_token_in_credentials_file_with_its_type(start_scraping, target, tmp_path):
    (tmp_path / "token").write_text("t\n")
    authorization = {"type": "Token", "credentials_file": str(tmp_path / "token")}
    start_scraping(target, authorization=authorization).wait_until(lambda: target.authorization)
    assert target.authorization == "Token t"


def test_a_scrape_sends_the_credentials_in_basic_auth(start_scraping, target):
    service = start_scraping(target, basic_auth={"username": "alice", "password": "p"})
    service.wait_until(lambda: target.authorization)
    assert target.authorization == f"Basic {base64.b64encode(b'alice:p').decode()}"


def test_tls_config_verifies_the_target(start_scraping, backend, register_cleanup, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("target.test").configure_cert(context)
    tls_config = {"ca_file": str(tmp_path / "ca"), "server_name": "target.test"}
    service = start_scraping(register_cleanup(ScrapeTarget(context)), scheme="https", tls_config=tls_config)
    service.wait_until(lambda: backend.list_samples("up")[-1].value == 1)


def test_a_scrape_is_aborted_after_scrape_timeout(start_scraping, target, backend, request):
    target.may_respond.clear()
    request.addfinalizer(target.may_respond.set)
    service = start_scraping(target, scrape_interval="2s", scrape_timeout="200ms")
    service.wait_until(lambda: backend.list_samples("scrape_duration_seconds"))
    assert backend.list_samples("up")[0].value == 0
    assert 0.19 <= backend.list_samples("scrape_duration_seconds")[0].value < 1.9


def test_a_discovery_file_is_reloaded_regardless_of_refresh_interval(
    start_scraping, target, backend, tmp_path
):
    targets_path = tmp_path / "targets.json"
    targets_path.write_text(json.dumps([{"targets": [target.address]}]))
    discovery = {"files": [str(targets_path)], "refresh_interval": "1d"}
    service = start_scraping(target, static_configs=[], file_sd_configs=[discovery])
    targets_path.write_text(json.dumps([{"targets": [target.address], "labels": {"rack": "2"}}]))
    service.wait_until(lambda: any("rack" in point.labels for point in backend.list_samples("up")))


def make_request(padding_bytes):
    return otlp.encode_request([otlp.make_gauge(time.time())], {"padding": "x" * padding_bytes})


def test_a_body_above_max_request_body_size_is_rejected(make_service, backend):
    service = make_service(make_otlp_http_config(backend))
    body = make_request(2000)
    service.protocols["http"]["max_request_body_size"] = len(body)
    service.start()
    assert service.post_http(body).status_code == 200
    assert service.post_http(make_request(2001)).status_code == 413


def test_a_message_above_max_recv_msg_size_mib_is_rejected(make_service, backend):
    service = make_service(make_otlp_http_config(backend))
    service.protocols["grpc"]["max_recv_msg_size_mib"] = 1
    service.start()
    assert service.call_grpc(make_request((1 << 20) - 1000)) == b""
    with pytest.raises(grpc.RpcError) as error:
        service.call_grpc(make_request(1 << 20))
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
