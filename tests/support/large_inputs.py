"""Inputs near the stated limits, for the tests of bounded memory and the benchmarks of bounded time."""

import itertools
import random
import struct
import time
from pathlib import Path

import msgspec

from otelproc.accounting import history
from otelproc.accounting.records import (
    STATS_QUANTITY_NAMES,
    GpuRecord,
    RunRecord,
    SummaryStats,
    UsageRates,
    get_bucket_end,
)
from otelproc.pdata.attributes import encode_attributes
from otelproc.pdata.protobuf import encode_delimited
from otelproc.slurm.model import JobAttributes, JobRun
from otelproc.storage.checkpoint_store import CheckpointStore
from support import otlp

_TIMELINE = bytes(range(90))
"""A run has 60 to 120 steps."""


def _build_resource(points, attributes):
    gauge = b"".join(encode_delimited(1, point) for point in points)
    metric = encode_delimited(1, otlp.POWER_METRIC.encode()) + encode_delimited(5, gauge)
    resource = encode_delimited(1, encode_attributes(attributes.items(), 1))
    scope_metrics = encode_delimited(2, encode_delimited(2, metric))
    return encode_delimited(1, resource + scope_metrics)


def _build_point(time_ms, **attributes):
    # 0x19 and 0x21 are the protobuf tags of time_unix_nano and as_double.
    return struct.pack("<BQBd", 0x19, time_ms * 10**6, 0x21, 300) + encode_attributes(attributes.items(), 7)


def build_distinct_times(count):
    """Return a request with `count` points of one GPU, one for each millisecond up to now."""
    first_ms = int(time.time() * 1000) - count
    return _build_resource(
        (_build_point(first_ms + index, gpu="0") for index in range(count)), {"host.name": "n1"}
    )


def build_distinct_series(count):
    now_ms = int(time.time() * 1000)
    return _build_resource(
        (_build_point(now_ms, k=str(index)) for index in range(count)), {"host.name": "n1"}
    )


def build_distinct_resources(count):
    point = _build_point(int(time.time() * 1000), gpu="0")
    return b"".join(_build_resource([point], {"host.name": f"h{index}"}) for index in range(count))


def build_scrape(size_bytes):
    line = 'node_series_{:03}{{path="/var/lib/{:08}",note="' + "x" * 120 + '"}} 1\n'
    return "".join(line.format(index // 1000, index) for index in range(size_bytes // len(line.format(0, 0))))


def build_record(job_id: int, end_seconds: int, rng: random.Random, gpu_count: int = 0) -> RunRecord:
    duration_seconds = rng.choice((60, 600, 3600, 14400))
    start_seconds = end_seconds - duration_seconds
    user_index = rng.randrange(500)
    attributes = JobAttributes(
        str(job_id), "train", f"user{user_index}", f"account{user_index % 40}", "batch", "normal", "1", "", ""
    )
    # Observed, busy, idle and metered seconds, then joules.
    gpu_totals = [duration_seconds * factor for factor in (1.0, 0.7, 0.1, 1.0, 400.0)]
    first_gpu = GpuRecord(
        f"gpu{job_id % 1000:04}",
        0,
        "h100",
        UsageRates(),
        {job_id: (start_seconds, end_seconds, 1)},
        "0",
        "",
        *gpu_totals,
        {name: SummaryStats(1, 2, 3, 2) for name in STATS_QUANTITY_NAMES},
    )
    first_gpu.set_timelines([_TIMELINE] * 3, (1, 1024, 2**37))
    gpu_count = gpu_count or rng.choice((1, 1, 2, 4))
    gpus = [
        msgspec.structs.replace(
            first_gpu,
            node=f"gpu{job_id % 1000 + index // 8:04}",
            gres_index=index % 8,
            gpu_name=str(index % 8),
        )
        for index in range(gpu_count)
    ]
    buckets = {get_bucket_end(end_seconds): [gpu_count * total for total in gpu_totals]}
    return RunRecord(JobRun("lab", job_id, start_seconds, 0, attributes), gpus, buckets, end_seconds)


async def fill_history(directory: Path, run_count: int, day_count: int) -> None:
    """Store `run_count` runs whose end times are evenly spaced over the last `day_count` days."""
    store = CheckpointStore(directory)
    history.create_tables(store.database)
    rng = random.Random(1)
    period_seconds = day_count * 86400
    first_end_seconds = int(time.time()) - period_seconds
    for job_ids in itertools.batched(range(run_count), 10_000, strict=False):
        records = [
            build_record(job_id, first_end_seconds + job_id * period_seconds // run_count, rng)
            for job_id in job_ids
        ]
        for statement in history.build_insert_statements(records):
            store.stage_statement(*statement)
        await store.commit_checkpoint([])
    store.close()
