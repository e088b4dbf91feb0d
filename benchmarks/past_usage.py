"""Time `otelproc import --prometheus` for one day of dcgm-exporter's series in a real Prometheus."""

import argparse
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import cramjam
import numpy as np
import requests

from otelproc.reports.client import ClientSettings
from otelproc.reports.prometheus.client import PrometheusClient
from otelproc.reports.prometheus.past_usage import PastUsageReader
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.model import JobAttributes, JobDetails

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import servers

DAY_SECONDS = 86400
SCRAPE_SECONDS = 30
GPUS_PER_NODE = 8
SAMPLE_DTYPE = np.dtype([("prefix", "S3"), ("value", "<f8"), ("time_tag", "u1"), ("time_varint", "u1", 6)])


def encode_field(number, body):
    """The length is a padded varint, which protobuf accepts."""
    length = len(body)
    return bytes([number << 3 | 2, length & 127 | 128, length >> 7 & 127 | 128, length >> 14]) + body


def write_hour(url, nodes, start_seconds):
    time_seconds = np.arange(start_seconds, start_seconds + 3600, SCRAPE_SECONDS)
    samples = np.zeros(len(time_seconds), SAMPLE_DTYPE)
    samples["prefix"], samples["time_tag"] = b"\x12\x10\x09", 0x10
    samples["time_varint"] = (1000 * time_seconds[:, None] >> 7 * np.arange(6) & 127) | [*[128] * 5, 0]
    percents = time_seconds // SCRAPE_SECONDS * 37 % 101
    values_by_field = {
        "DEV_GPU_UTIL": percents,
        "PROF_GR_ENGINE_ACTIVE": percents / 100,
        "DEV_ENC_UTIL": 0,
        "DEV_DEC_UTIL": 0,
        "DEV_FB_USED": 40000 + percents,
        "DEV_POWER_USAGE": 250.125 + percents,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 300_000 * (time_seconds % 10**8),
    }
    encoded_series = []
    for field, values in values_by_field.items():
        samples["value"] = values
        for node in nodes:
            for gpu in range(GPUS_PER_NODE):
                labels = {"Hostname": node, "UUID": f"GPU-{node}-{gpu}", "__name__": f"DCGM_FI_{field}"}
                labels |= {"gpu": str(gpu), "instance": f"{node}:9400"}
                encoded_labels = b"".join(
                    encode_field(1, encode_field(1, name.encode()) + encode_field(2, value.encode()))
                    for name, value in labels.items()
                )
                encoded_series.append(encode_field(1, encoded_labels + samples.tobytes()))
    body = bytes(cramjam.snappy.compress_raw(b"".join(encoded_series)))
    requests.post(f"{url}/api/v1/write", body, timeout=300).raise_for_status()


def make_runs(nodes, since_seconds):
    generator = random.Random(1)
    runs = []
    for node in nodes:
        end_seconds = since_seconds
        while (start_seconds := end_seconds) < since_seconds + DAY_SECONDS:
            end_seconds = min(start_seconds + generator.randrange(300, 7200), since_seconds + DAY_SECONDS)
            attributes = JobAttributes(str(len(runs) + 1))
            details = JobDetails(tres=f"gres/gpu={GPUS_PER_NODE}")
            runs.append(SacctRun(attributes, details, node, start_seconds, start_seconds, end_seconds))
    return runs


def read_cpu_seconds(process_id):
    return sum(map(int, Path(f"/proc/{process_id}/stat").read_text().split()[13:15])) / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=125)
    nodes = [f"n{index}" for index in range(parser.parse_args().nodes)]
    since_seconds = (int(time.time()) // DAY_SECONDS - 1) * DAY_SECONDS
    runs = make_runs(nodes, since_seconds)
    with tempfile.TemporaryDirectory() as directory:
        server = servers.Prometheus(Path(directory)).start()
        try:
            for hour_seconds in range(since_seconds, since_seconds + DAY_SECONDS, 3600):
                write_hour(server.url, nodes, hour_seconds)
            client = PrometheusClient(server.url, ClientSettings())
            reader = PastUsageReader(client, dict.fromkeys(nodes, GPUS_PER_NODE))
            before = np.array([time.monotonic(), time.process_time(), read_cpu_seconds(server.process.pid)])
            results = reader.measure_runs(runs)
            after = np.array([time.monotonic(), time.process_time(), read_cpu_seconds(server.process.pid)])
        finally:
            server.close()
    gpus = [gpu for result in results for gpu in result.gpus]
    gpu_seconds = len(nodes) * GPUS_PER_NODE * DAY_SECONDS
    print(f"{len(runs)} runs on {len(nodes) * GPUS_PER_NODE} GPUs")
    print("{:.1f} s elapsed; CPU time: {:.1f} s in otelproc, {:.1f} s in Prometheus".format(*after - before))
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
    print(f"coverage: {sum(gpu.observed_seconds for gpu in gpus) / gpu_seconds:.4f}")
    print(f"mean power: {sum(gpu.energy_joules for gpu in gpus) / gpu_seconds:.1f} W")


if __name__ == "__main__":
    main()
