"""Complete or replace a job report with what Slurm knows. This runs in the command, never in the service."""

import math
import time
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from otelproc.accounting.query import ReportQuery
from otelproc.reports import job, jobs
from otelproc.reports.job_resources import JobResources, get_facts, get_resources, update_facts
from otelproc.reports.model import Report
from otelproc.reports.sbatch_options import set_resources
from otelproc.slurm.clients.job_runs import JobRunsClient, QueueEntry
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.model import ACTIVE_STATES

_CONTINUED_STATES = frozenset(("REQUEUED", "RESIZING", "PREEMPTED", "NODE_FAIL"))
"""The states of a record after which the same job can have another record."""


def _matches_job_id(run: SacctRun, query: ReportQuery) -> bool:
    """Slurm also returns the other components of a heterogeneous job, and the other tasks of an array."""
    return query.matches_attributes({**run.attributes._asdict(), "cluster": query.cluster})


def _merge_segments(runs: Sequence[SacctRun]) -> list[tuple[SacctRun, bool]]:
    """Return each run, and whether it was resized. slurmdbd starts a new record at each resize."""
    merged_runs: list[tuple[SacctRun, bool]] = []
    for run in sorted(runs, key=lambda run: (run.attributes.job_id, run.submit_seconds)):
        previous = merged_runs[-1][0] if merged_runs else None
        if previous and (previous.attributes.job_id, previous.details.state) == (
            run.attributes.job_id,
            "RESIZING",
        ):
            first_segment = {
                "submit_seconds": previous.submit_seconds,
                "start_seconds": previous.start_seconds,
            }
            merged_runs[-1] = (replace(run, **first_segment), True)
        else:
            merged_runs.append((run, False))
    return merged_runs


def _add_run(resources: JobResources, run: SacctRun, is_resized: bool) -> None:
    resources.is_resized |= is_resized
    resources.slurm_state = run.details.state
    resources.exit_code = run.details.exit_code or None
    resources.add_request(run.details)
    if run.end_seconds and run.nodes:
        resources.elapsed = run.end_seconds - run.start_seconds
        resources.add_step_usage(run.step_usage)


def _find_same_run(client: JobRunsClient, report: Report) -> tuple[SacctRun, bool] | None:
    """The ID, the user and the start time together exclude other clusters' jobs and older jobs."""
    facts = get_facts(report)
    job_id = facts.get("job_id")
    if not job_id:  # The service is of an earlier release.
        return None
    identity = (job_id, facts["username"], facts["run_start"])

    def select_run(runs: Sequence[SacctRun]) -> tuple[SacctRun, bool] | None:
        for run, is_resized in _merge_segments(runs):
            if (run.attributes.job_id, run.attributes.username, run.start_seconds) == identity:
                return run, is_resized
        return None

    # The report's cluster name can be an alias that Slurm does not know.
    return (
        select_run(client.fetch_recorded_runs(job_id, facts["cluster"]))
        or select_run(client.fetch_recorded_runs(job_id, ""))
        or select_run([entry.run for entry in client.fetch_queue_entries(job_id, "")])
    )


def complete_report(client: JobRunsClient, report: Report) -> None:
    """Add the state, the request and the step usage of the latest run in a single job's `report`."""
    if not (match := _find_same_run(client, report)):
        report.notes += [f"The query to Slurm failed: {error}" for error in client.errors[:1]]
        return
    run, is_resized = match
    resources = get_resources(report)
    facts = get_facts(report)
    # Slurm's answer can be older or newer than the report. Its state applies only if the two agree.
    if (facts["state"] == "running") == (not run.end_seconds):
        _add_run(resources, run, is_resized)
        if run.end_seconds:
            update_facts(report, {"end": run.end_seconds, "is_end_unknown": False})
    else:
        resources.is_resized |= is_resized
        resources.add_request(run.details)
    set_resources(report, resources)


def _select_latest_job(entries: Sequence[tuple[SacctRun, bool]]) -> list[tuple[SacctRun, bool]]:
    """Slurm's job IDs wrap around. A new job begins with another user, or with an ID that had finished."""
    selected: list[tuple[SacctRun, bool]] = []
    finished_ids: set[str] = set()
    # The tasks of an array have the same submit time.
    for _, group in groupby(
        sorted(entries, key=lambda entry: entry[0].submit_seconds), lambda entry: entry[0].submit_seconds
    ):
        new_entries = list(group)
        if selected and any(
            run.attributes.job_id in finished_ids
            or run.attributes.username != selected[-1][0].attributes.username
            for run, _ in new_entries
        ):
            selected = []
            finished_ids.clear()
        selected += new_entries
        finished_ids.update(
            run.attributes.job_id for run, _ in new_entries if run.details.state not in _CONTINUED_STATES
        )
    return selected


def _fetch_runs(
    client: JobRunsClient, query: ReportQuery
) -> tuple[list[tuple[SacctRun, bool]], dict[str, QueueEntry]]:
    """Return the runs of the latest job that matches `query`, and the controller's entries by job ID."""
    queue_entries = {
        entry.run.attributes.job_id: entry for entry in client.fetch_queue_entries(query.job, query.cluster)
    }
    recorded_runs = _merge_segments(client.fetch_recorded_runs(query.job, query.cluster))
    # slurmdbd lags behind the controller, but only it has the usage of a finished run.
    runs = [
        (run, is_resized)
        for run, is_resized in recorded_runs
        if run.end_seconds or run.attributes.job_id not in queue_entries
    ]
    finished_keys = {(run.attributes.job_id, run.end_seconds) for run, _ in runs}
    runs += [
        (entry.run, False)
        for job_id, entry in queue_entries.items()
        if (job_id, entry.run.end_seconds) not in finished_keys
    ]
    matching_runs = [
        (run, is_resized)
        for run, is_resized in runs
        if _matches_job_id(run, query)
        and (run.start_seconds or run.submit_seconds) < query.until
        and (run.end_seconds or math.inf) > query.since
    ]
    return _select_latest_job(matching_runs), queue_entries


def _build_run_row(run: SacctRun, cluster: str) -> dict[str, object]:
    attributes = run.attributes
    is_running = run.details.state in ACTIVE_STATES
    start_seconds = run.start_seconds if run.nodes else 0
    array_task = f"{attributes.array_job_id}_{attributes.array_task_id}"
    return {
        "job": array_task if attributes.array_task_id else attributes.job_id,
        "job_id": attributes.job_id,
        "cluster": cluster or None,
        "username": attributes.username,
        "account": attributes.account,
        "partition": attributes.partition,
        "qos": attributes.qos,
        "name": attributes.job_name,
        "state": "running" if is_running else "ended" if run.end_seconds else None,
        "slurm_state": run.details.state,
        "exit_code": run.details.exit_code or None,
        "start": start_seconds or None,
        "end": run.end_seconds or None,
        "elapsed": max(0, (run.end_seconds or int(time.time())) - start_seconds) if start_seconds else None,
        "nodes": run.nodes,
    }


def _describe_source(run: SacctRun, queue_entry: QueueEntry | None) -> str:
    if not run.nodes and run.end_seconds:
        return "The job never started."
    if not run.nodes:
        reason = queue_entry.pending_reason if queue_entry else ""
        return f"The job has not started{f' (reason: {reason})' if reason else ''}."
    if run.has_gpus:
        return "otelproc has no record of this job, so there are no GPU readings."
    return "Slurm records no GPUs for this job."


def build_slurm_report(client: JobRunsClient, query: ReportQuery) -> Report | None:
    """Return the report of a job that the reader does not know, or None if Slurm lists no such job."""
    runs, queue_entries = _fetch_runs(client, query)
    if not runs:
        return None
    run, is_resized = runs[-1]
    row = _build_run_row(run, query.cluster)
    cluster_phrase = f"cluster {query.cluster}" if query.cluster else "the local cluster"
    origin_note = f"This report is from Slurm, on {cluster_phrase}."
    title = f"Job {query.job}: {run.attributes.job_name}"
    values = row | {"job": query.job, "runs": len(runs), "run_start": row["start"]}
    if len({run.attributes.job_id for run, _ in runs}) > 1:
        rows = [_build_run_row(run, query.cluster) for run, _ in runs]
        facts = job.build_facts(values | job.summarize_task_rows(rows))
        notes = [*job.iter_task_notes(rows, query.limit), origin_note]
        rows = [{column.key: row.get(column.key) for column in jobs.COLUMNS} | row for row in rows]
        return Report(jobs.COLUMNS, rows[-query.limit :], notes, title, facts)

    queue_entry = queue_entries.get(run.attributes.job_id)
    if queue_entry and queue_entry.run.submit_seconds != run.submit_seconds:
        queue_entry = None
    notes = [_describe_source(run, queue_entry), origin_note]
    report = Report(job.build_gpu_columns(len(runs)), [], notes, title, job.build_facts(values))
    resources = get_resources(report)
    resources.is_requeued = len(runs) > 1 or bool(queue_entry and queue_entry.restart_count)
    node_count = run.attributes.num_nodes
    resources.node_count = int(node_count) if node_count.isdecimal() else None
    _add_run(resources, run, is_resized)
    set_resources(report, resources)
    return report
