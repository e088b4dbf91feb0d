"""Reloads of an `OtelprocProcess`, and senders that retry as a Collector does."""

import json
import re
import signal
import threading
import time
from contextlib import contextmanager

import grpc
import requests

from support import otlp
from support.process import GRPC_EXPORT_METHOD

_RESULT_PATTERN = re.compile(r"reloaded the config|the config is unchanged|cannot reload the config")
# These are the retryable codes in the OTLP specification.
_RETRYABLE_GRPC_CODES = {
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
}
_RETRYABLE_HTTP_STATUSES = (429, 502, 503, 504)


def write_config(service, text=None):
    (service.directory / "config.new").write_text(text or json.dumps(service.config, indent=1))
    (service.directory / "config.new").replace(service.directory / "config.yaml")


def reload_config(service, text=None):
    """Write `text` or `service.config`, send SIGHUP, and return the log until the service is ready again."""
    write_config(service, text)
    log_offset = len(service.read_log())
    service.process.send_signal(signal.SIGHUP)

    def read_finished_log():
        assert service.process.poll() is None, service.read_log()
        text = service.read_log()[log_offset:]
        is_starting = "reloading the config" in text and "] ready" not in text
        return _RESULT_PATTERN.search(text) and not is_starting and text

    return service.wait_until(read_finished_log, 60)


class RetryingSender:
    """Sends the power of the eight GPUs of `host` in a loop. Each request has a later timestamp."""

    def __init__(self, host, send_request):
        """`send_request` returns whether the request was acknowledged, and raises for a permanent error."""
        self.host = host
        self.acknowledged_times_seconds = []
        self.retry_count = 0
        self._send_request = send_request
        self._is_stopping = False
        self._error = None
        self._thread = threading.Thread(target=self._send_requests, daemon=True)
        self._thread.start()

    def _send_requests(self):
        try:
            while not self._is_stopping:
                time_seconds = time.time_ns() // 1_000_000 / 1000
                body = otlp.encode_request(otlp.make_gpu_gauges(time_seconds, self.host))
                deadline_seconds = time.monotonic() + 60
                while not self._send_request(body):
                    assert time.monotonic() < deadline_seconds, "no acknowledgement for 60 s"
                    self.retry_count += 1
                    time.sleep(0.02)
                self.acknowledged_times_seconds.append(time_seconds)
                time.sleep(0.02)
        except Exception as error:
            self._error = error

    def wait_for_acknowledgements(self, service, count=5):
        expected_count = len(self.acknowledged_times_seconds) + count
        service.wait_until(lambda: self._error or len(self.acknowledged_times_seconds) >= expected_count)

    def stop(self):
        self._is_stopping = True
        self._thread.join()
        if self._error:
            raise self._error


@contextmanager
def run_http_sender(host, port):
    def post_request(body):
        try:
            response = session.post(f"http://127.0.0.1:{port}/v1/metrics", body, timeout=30)
        except requests.ConnectionError:
            return False
        assert response.ok or response.status_code in _RETRYABLE_HTTP_STATUSES, response.content
        return response.ok

    with requests.Session() as session:
        session.headers["Content-Type"] = "application/x-protobuf"
        sender = RetryingSender(host, post_request)
        try:
            yield sender
        finally:
            sender.stop()


@contextmanager
def run_grpc_sender(host, port):
    def call_export(body):
        try:
            channel.unary_unary(GRPC_EXPORT_METHOD)(body, timeout=30)
        except grpc.RpcError as error:
            assert error.code().name in _RETRYABLE_GRPC_CODES, error
            return False
        return True

    options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        sender = RetryingSender(host, call_export)
        try:
            yield sender
        finally:
            sender.stop()
