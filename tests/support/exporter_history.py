"""Backfills GPU exporters' series into a real Prometheus."""

import json
import subprocess

from support.environment import require_executable

SCRAPE_TIMES = range(-895, 9000, 30)


class ExporterHistory:
    def __init__(self, origin_seconds):
        """The times of the samples are relative to `origin_seconds`."""
        self._origin_seconds = origin_seconds
        self._lines = []

    def add_series(self, name, labels, compute_value, times=SCRAPE_TIMES):
        label_text = ",".join(f"{key}={json.dumps(str(value))}" for key, value in labels.items())
        self._lines += [
            f"{name}{{{label_text}}} {compute_value(time_seconds)} {self._origin_seconds + time_seconds}\n"
            for time_seconds in times
        ]

    def add_dcgm_gpu(self, host, gpu, percent=50, times=SCRAPE_TIMES, compute_joules=None, **labels):
        """The power is 200 W, but the energy counter increases by 210 J/s, which shows which was used."""
        labels = {
            "Hostname": host,
            "gpu": gpu,
            "UUID": f"GPU-{host}-{gpu}",
            "instance": f"{host}:9400",
        } | labels
        compute_joules = compute_joules or (lambda time_seconds: 1e7 + 210 * time_seconds)
        for name, compute_value in {
            "GPU_UTIL": percent if callable(percent) else lambda _: percent,
            "POWER_USAGE": lambda _: 200,
            "TOTAL_ENERGY_CONSUMPTION": lambda time_seconds: 1000 * compute_joules(time_seconds),
            "FB_USED": lambda _: 1024,
        }.items():
            self.add_series(f"DCGM_FI_DEV_{name}", labels, compute_value, times)

    def start_prometheus(self, directory, server_class):
        (directory / "samples").write_text("".join(self._lines) + "# EOF\n")
        command = [
            require_executable("promtool"),
            "tsdb",
            "create-blocks-from",
            "openmetrics",
            "samples",
            "data",
        ]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return server_class(directory, "--storage.tsdb.retention.time=100y").start()
