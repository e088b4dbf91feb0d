"""Fake slurmrestd, backend and Prometheus exporter, which listen on loopback."""

import gzip
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cramjam

from support import otlp, slurm_releases
from support.environment import find_free_port


def make_job(job_id, start_seconds, nodes="n1", gres=("gpu:1(IDX:0)",), **fields):
    """Return a job record in the format of Slurm 22.05."""
    return {
        "job_id": job_id,
        "job_state": "RUNNING",
        "name": f"job-{job_id}",
        "user_name": "alice" if job_id % 2 else "bob",
        "account": "vision",
        "partition": "batch",
        "qos": "normal",
        "cluster": "lab",
        "nodes": nodes,
        "node_count": max(1, len(gres)),
        "gres_detail": list(gres),
        "start_time": int(start_seconds),
        "submit_time": int(start_seconds),
        "end_time": int(start_seconds) + 86400,
        "restart_cnt": 0,
        "array_job_id": 0,
        "array_task_id": None,
        **fields,
    }


def make_ended_job(record, end_seconds, **fields):
    return {**record, "job_state": "COMPLETED", "end_time": int(end_seconds), "gres_detail": [], **fields}


def make_node(name, gres="gpu:8", **fields):
    return {"name": name, "hostname": name, "address": name, "gres": gres, **fields}


class BackgroundHttpServer:
    def __init__(self, handler_class, tls_context=None):
        self.port = find_free_port()
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self.port}"
        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), handler_class)
        self._server.handle_error = lambda *_: None
        if tls_context:
            self._server.socket = tls_context.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class FakeHttpServer(BackgroundHttpServer):
    """Subclasses define `handle_request`, which returns (status, body) or (status, body, headers)."""

    def __init__(self, tls_context=None):
        fake_server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, response, *optional_headers = fake_server.handle_request(
                    self.path, self.headers, body
                )
                headers = {"Content-Length": len(response)}
                headers.update(*optional_headers)
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(response)

            def do_POST(self):
                self.do_GET()

            def log_message(self, *_):
                pass

        super().__init__(Handler, tls_context)


class FakeSlurm(FakeHttpServer):
    """A fake slurmrestd that serves `jobs` and `nodes` in the format of `api_version`.

    Each of the two is a list of records in the format of Slurm 22.05, or a function that returns one.
    """

    def __init__(self, tls_context=None):
        self.jobs = []
        self.nodes = [make_node("n1"), make_node("n2")]
        self.api_version = 38
        self.token = None
        self.failure_response = None
        self.delay_seconds = 0
        self.read_time_seconds = time.time
        self.requested_paths = []
        super().__init__(tls_context)

    def handle_request(self, path, headers, body):
        self.requested_paths.append(path)
        time.sleep(self.delay_seconds)
        if not path.startswith(f"/slurm/v0.0.{self.api_version}/"):
            return 404, b"Unable find requested URL."
        if self.failure_response:
            return self.failure_response
        if self.token and headers.get("X-SLURM-USER-TOKEN") != self.token:
            return 401, b"Authentication failure"
        jobs = self.jobs() if callable(self.jobs) else self.jobs
        nodes = self.nodes() if callable(self.nodes) else self.nodes
        status, response = slurm_releases.build_response(
            self.api_version, path.split("/", 3)[3], jobs, nodes, self.read_time_seconds()
        )
        return status, json.dumps(response).encode()


class FakeBackend(FakeHttpServer):
    """Accepts remote write and OTLP over HTTP, and records the points.

    If `response_override(points)` returns a response, it is sent and the points are not recorded.
    """

    def __init__(self, tls_context=None):
        self.points = []
        self.attempts = []
        self.last_headers = None
        self.response_override = lambda points: None
        super().__init__(tls_context)

    def handle_request(self, path, headers, body):
        self.last_headers = headers
        encoding = headers.get("Content-Encoding")
        if encoding == "snappy":
            points = otlp.decode_remote_write(bytes(cramjam.snappy.decompress_raw(body)))
        else:
            points = otlp.decode_points(gzip.decompress(body) if encoding == "gzip" else body)
        self.attempts.append((time.monotonic(), body))
        if response := self.response_override(points):
            return response
        self.points += points
        return 200, b""

    def get_points_by_name(self, name=otlp.POWER_METRIC):
        return [point for point in self.points if point.name == name]

    def list_samples(self, name=otlp.POWER_METRIC):
        """Return the points of one metric, without stale markers."""
        return [point for point in self.get_points_by_name(name) if point.value is not otlp.STALE]


class FakeExporter(FakeHttpServer):
    """Serves the result of `get_text()` on every path, or status 503 if it is None."""

    def __init__(self, get_text, content_type="text/plain; version=0.0.4"):
        self.get_text = get_text
        self.content_type = content_type
        super().__init__()
        self.target = f"127.0.0.1:{self.port}"

    def handle_request(self, path, headers, body):
        text = self.get_text()
        return (503, b"") if text is None else (200, text.encode(), {"Content-Type": self.content_type})


def build_dcgm_text(hosts):
    label_sets = [
        f'{{gpu="{gpu}",UUID="GPU-{host}-{gpu}",device="nvidia{gpu}",modelName="A100",Hostname="{host}"}}'
        for host in hosts
        for gpu in range(8)
    ]
    families = [(otlp.POWER_METRIC, "gauge", 300), ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "counter", 5000)]
    lines = []
    for name, metric_type, value in families:
        lines.append(f"# HELP {name} Text.\n# TYPE {name} {metric_type}\n")
        lines.extend(f"{name}{label_set} {value}\n" for label_set in label_sets)
    return "".join(lines)
