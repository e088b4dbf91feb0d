"""Run records with round figures, and reports on them that need no pipeline."""

import asyncio
import json
import sqlite3

from otelproc.accounting import history
from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import BUCKET_SECONDS, GpuRecord, RunRecord, UsageRates, get_bucket_end
from otelproc.reports import catalog, render
from otelproc.reports.runs import RunRepository
from otelproc.slurm.model import JobAttributes, JobDetails, JobRun
from otelproc.storage.checkpoint_store import CheckpointStore

START_SECONDS = 1_780_000_000
GPU_WATTS = 500


def make_record(
    job_id,
    start_seconds=START_SECONDS,
    duration_seconds=3600,
    *,
    gpu_types=("h100",),
    rates=None,
    utilization=0.5,
    metered_fraction=1.0,
    cluster="lab",
    state="",
    exit_code="",
    is_running=False,
    is_end_unknown=False,
    **attributes,
):
    """Return a run with a constant load. With `utilization=None`, it has no utilization readings."""
    end_seconds = start_seconds + duration_seconds
    per_second_totals = [
        float(utilization is not None),
        utilization or 0.0,
        float(utilization == 0),
        metered_fraction,
        metered_fraction * GPU_WATTS,
    ]
    gpus = [
        GpuRecord(
            "n1",
            index,
            gpu_type,
            rates or UsageRates(),
            {0: (start_seconds, end_seconds, 1)},
            str(index),
            "",
            *(total * duration_seconds for total in per_second_totals),
        )
        for index, gpu_type in enumerate(gpu_types)
    ]
    buckets = {}
    for bucket_end in range(get_bucket_end(start_seconds + 1), end_seconds + BUCKET_SECONDS, BUCKET_SECONDS):
        seconds = min(bucket_end, end_seconds) - max(bucket_end - BUCKET_SECONDS, start_seconds)
        buckets[bucket_end] = [total * seconds * len(gpus) for total in per_second_totals]
    job_attributes = JobAttributes(str(job_id), "train", "alice", "vision", "batch", "normal", "1", "", "")
    return RunRecord(
        JobRun(cluster, job_id, start_seconds, 0, job_attributes._replace(**attributes)),
        gpus,
        buckets,
        end_seconds,
        is_running,
        details=JobDetails(state, exit_code),
        is_end_unknown=is_end_unknown,
    )


def build_report(name, stored_records, unstored_records=(), *, gaps=(), idle_candidates=(), **parameters):
    database = sqlite3.connect(":memory:")
    try:
        history.create_tables(database)
        for sql, rows in history.build_insert_statements(stored_records):
            database.executemany(sql, rows)
        query = ReportQuery.from_parameters(parameters)
        runs = RunRepository(
            query, history.RunHistory(database), unstored_records, idle_candidates, lambda _: [], gaps=gaps
        )
        return catalog.USAGE_REPORTS[name](runs)
    finally:
        database.close()


def get_report(*arguments, **options):
    """Return the result of `build_report` as `--format json` prints it."""
    return json.loads(render.format_json(build_report(*arguments, **options)))


def store_records(state_directory, records):
    async def commit_records():
        store = CheckpointStore(state_directory)
        history.create_tables(store.database)
        for statement in history.build_insert_statements(records):
            store.stage_statement(*statement)
        await store.commit_checkpoint([])
        store.close()

    asyncio.run(commit_records())


def render_table(report, width=200):
    from rich.console import Console

    console = Console(width=width)
    with console.capture() as capture:
        console.print(render.build_table(report, width))
    return capture.get()
