"""A service with a known history, and the two routes on which alice's browser can reach it."""

import fcntl
import itertools
import math
import os
import pwd
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import requests

from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from support import fakes, otlp
from support.environment import skip_or_fail
from support.harness import ProcessorHarness
from support.process import OtelprocProcess, make_slurm_config
from support.scenario import JobScenario, list_visible_jobs, make_readings

MARKUP_NAME = '</title><img src=x onerror="alert(1)"><b>&amp;'
PROXY_SECRET = "0123456789abcdef" * 2
PROXY_PREFIX = "/portal"
_USAGE_OPTIONS = {"price_per_gpu_hour": 2, "sacct": False}
_FAULTY_GPU = ("n1", 4)
_TUNNEL_SCRIPT = """
import asyncio, concurrent.futures.thread, encodings.idna, os, sys

async def copy_stream(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()

async def forward_connection(reader, writer):
    upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", port)
    await asyncio.gather(
        copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer), return_exceptions=True
    )

async def run_tunnel():
    server = await asyncio.start_server(forward_connection, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()

uid, port = map(int, sys.argv[1:])
os.setgroups([]), os.setgid(uid), os.setuid(uid)
asyncio.run(run_tunnel())
"""


def _make_run(job_id, name, node, gpu_indices, start_seconds, end_seconds, utilization):
    """A job with an odd ID is alice's, and one with an even ID is bob's."""
    record = fakes.make_job(
        job_id,
        start_seconds,
        node,
        [f"gpu:{len(gpu_indices)}(IDX:{','.join(map(str, gpu_indices))})"],
        name=name,
        account="vision" if job_id % 2 else "confidential",
        qos="normal" if end_seconds else "interactive",
    )
    return SimpleNamespace(
        record=record,
        gpus=[(node, index) for index in gpu_indices],
        end_seconds=end_seconds,
        utilization=utilization,
    )


class Site:
    """The jobs that have ended have the QOS `normal`. A GPU draws 500 W while it is allocated."""

    def __init__(self, directory, slurm):
        start_seconds = self._start_seconds = int(time.time()) - 5400
        end_seconds = start_seconds + 3600
        self._runs = [
            _make_run(101, "train", "n1", [0, 1], start_seconds, end_seconds, 80),
            _make_run(103, MARKUP_NAME, "n1", [2], start_seconds, start_seconds + 1800, 40),
            _make_run(770202, "secret-model", "n2", [0, 1, 2, 3], start_seconds, end_seconds, 50),
            _make_run(105, MARKUP_NAME, "n1", [0], end_seconds + 60, None, 90),
            _make_run(770204, "secret-notebook", "n1", [4, 5], end_seconds + 60, None, 0),
        ]
        self._job_periods = [(run.record, run.end_seconds) for run in self._runs]
        secret_path = directory / "proxy-secret"
        secret_path.write_text(PROXY_SECRET)
        self.service = OtelprocProcess(
            directory,
            {"debug": {}},
            make_slurm_config(slurm) | {"usage": _USAGE_OPTIONS, "health": {"silent_after": "1h"}},
        )
        self.service.config["service"]["status"] |= {
            "proxy": {"secret_file": str(secret_path)},
            "coordinator_clusters": [],
        }
        slurm.jobs = lambda: list_visible_jobs(self._job_periods, time.time())

    def _make_scrape(self, time_seconds):
        utilizations = {
            gpu: run.utilization
            for run in self._runs
            if run.record["start_time"] <= time_seconds < (run.end_seconds or math.inf)
            for gpu in run.gpus
        }
        has_fault = time_seconds > self._start_seconds + 4500
        metrics = []
        for node, index in itertools.product(("n1", "n2"), range(8)):
            is_allocated = (node, index) in utilizations
            # The memory varies, because constant readings mean a frozen exporter.
            values = {"watts": 500, "mib": 9000} if is_allocated else {"watts": 60, "mib": 0}
            values["mib"] += time_seconds % 7
            metrics += make_readings(
                time_seconds, index, node, util=utilizations.get((node, index), 0), **values
            )
            xid = 79 if has_fault and (node, index) == _FAULTY_GPU else 0
            metrics.append(
                otlp.make_gauge(time_seconds, xid, "DCGM_FI_DEV_XID_ERRORS", Hostname=node, gpu=index)
            )
        return metrics

    def start(self):
        with closing(ProcessorHarness(self.service.state_directory)) as harness:
            harness.add_processor(UsageProcessor, "usage", **_USAGE_OPTIONS)
            harness.add_processor(HealthProcessor, "health")
            times_seconds = range(self._start_seconds - 50, int(time.time()), 60)
            JobScenario(harness, *self._job_periods).run_steps(times_seconds, self._make_scrape)
            harness.commit_checkpoint()
        self.service.start()
        self.service.send(otlp.encode_request(self._make_scrape(time.time())))
        self.service.wait_until_drained()

    def close(self):
        self.service.kill_process()


class AuthenticatingProxy(fakes.FakeHttpServer):
    """Serves the pages under PROXY_PREFIX to a user who has logged in as alice."""

    def __init__(self, upstream_url):
        self._upstream_url = upstream_url
        super().__init__()

    def handle_request(self, path, headers, body):
        if not path.startswith(f"{PROXY_PREFIX}/"):
            return 404, b"The path is outside the proxy's prefix."
        response = requests.get(
            self._upstream_url + path.removeprefix(PROXY_PREFIX),
            headers={"X-Forwarded-User": "alice", "Otelproc-Proxy-Secret": PROXY_SECRET},
            allow_redirects=False,
            timeout=30,
        )
        omitted_names = ("content-length", "content-encoding", "transfer-encoding")
        forwarded_headers = {
            name: value for name, value in response.headers.items() if name.lower() not in omitted_names
        }
        return response.status_code, response.content, forwarded_headers


@contextmanager
def open_tunnel_as_alice(port):
    """Forward a local port from a process of alice, as sshd does, and yield its URL."""
    if os.geteuid():
        skip_or_fail("root, to act as another user")
    # tests/lab/slurm-lab creates the same user under the same lock.
    with Path("/run/lock/slurm-lab.lock").open("w") as lock_file:
        if subprocess.run(["id", "alice"], capture_output=True).returncode:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            subprocess.run(["useradd", "--user-group", "--no-create-home", "alice"], capture_output=True)
    command = [sys.executable, "-IS", "-c", _TUNNEL_SCRIPT, str(pwd.getpwnam("alice").pw_uid), str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as tunnel:
        try:
            yield f"http://127.0.0.1:{int(tunnel.stdout.readline())}"
        finally:
            tunnel.kill()
