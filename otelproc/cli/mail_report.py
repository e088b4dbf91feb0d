"""Wait for the report of the run that a Slurm mail is about."""

import threading
import time
from concurrent.futures import Future, wait

import click

from otelproc.accounting.query import ReportQuery
from otelproc.cli.job_fetcher import JobReportFetcher
from otelproc.reports import job as job_report
from otelproc.reports.job_lookup import build_slurm_report
from otelproc.reports.job_resources import get_facts
from otelproc.reports.mail_layout import MAX_ROW_COUNT
from otelproc.reports.model import QueryError, Report
from otelproc.slurm.clients.job_runs import JobRunsClient
from otelproc.slurm.mail_event import MailEvent

_MAX_POLL_INTERVAL_SECONDS = 4
_GRACE_PERIOD_SECONDS = 10
"""The time after a job's end for which its report waits for data that may not exist, such as sacct's."""
_MAX_END_AGE_SECONDS = 600
"""If Slurm gives none of the job's times, a run that ended longer ago belongs to an earlier job."""
_MAX_CLOCK_SKEW_SECONDS = 5
_INCOMPLETE_NOTE = "otelproc had not recorded the end of the job when this mail was sent. Totals may be low."


class MailReportPoller:
    """`cluster` is otelproc's name for the cluster, which can differ from that in `event`."""

    def __init__(self, event: MailEvent, cluster: str, timeout_seconds: float) -> None:
        self._event = event
        self._cluster = cluster
        self._timeout_seconds = timeout_seconds
        self._slurm_client = JobRunsClient()
        self._fetcher = JobReportFetcher(
            {"prometheus": None, "cluster": cluster, "username": event.username, "limit": MAX_ROW_COUNT}
        )
        self._start_seconds = event.start_seconds
        self._end_seconds = event.end_seconds
        self._min_end_seconds = time.time() - _MAX_END_AGE_SECONDS
        self._latest_report: Report | None = None

    def _fetch_job_times(self) -> None:
        """Ask the controller for the times that the mail's environment lacks."""
        event = self._event
        runs = [
            entry.run
            for entry in self._slurm_client.fetch_queue_entries(event.job_id, "")
            if event.is_array or entry.restart_count == event.restart_count
            if ReportQuery(job=event.job_id, username=event.username).matches_attributes(
                entry.run.attributes._asdict()
            )
        ]
        if runs and event.is_array:
            self._min_end_seconds = min(run.submit_seconds for run in runs)
            self._end_seconds = max((run.end_seconds for run in runs if run.nodes), default=0) or None
        elif runs:
            self._start_seconds = runs[0].start_seconds or None
            self._end_seconds = runs[0].end_seconds or None

    def _is_same_run(self, report: Report) -> bool:
        """The query selects the cluster and the owner. This excludes other runs that have the job's ID."""
        facts = get_facts(report)
        if not self._event.is_array:
            if self._start_seconds and facts["run_start"] == self._start_seconds:
                return True
            restart_count = max((row["restart"] for row in report.rows), default=facts["runs"] - 1)
            if restart_count != self._event.restart_count:
                return False
            if self._start_seconds:
                # A job that was cancelled while pending has only an end.
                start_seconds: float = facts["run_start"] or facts["end"] or 0
                return start_seconds >= self._start_seconds - _MAX_CLOCK_SKEW_SECONDS
        last_seconds = facts["end"] or max(
            (row["start"] + row["elapsed"] for row in (facts, *report.rows) if row.get("elapsed")), default=0
        )
        return bool(last_seconds >= self._min_end_seconds)

    def _fetch_report(self) -> Report | None:
        event = self._event
        try:
            if self._is_same_run(report := self._fetcher.fetch_report(event.job_id)):
                return report
        except click.ClickException as error:
            if job_report.format_missing_job(event.job_id, True) in error.message:
                raise QueryError(
                    "otelproc shows SlurmUser only its own jobs; add SlurmUser to service.status.admins"
                ) from None
            if job_report.format_missing_job(event.job_id, False) not in error.message:
                raise QueryError(error.message) from None
        # Without a cluster name, Slurm answers for the local cluster, and needs no slurmdbd.
        query = ReportQuery(job=event.job_id, username=event.username, limit=MAX_ROW_COUNT)
        slurm_report = build_slurm_report(self._slurm_client, query)
        return slurm_report if slurm_report and self._is_same_run(slurm_report) else None

    def _has_end(self, report: Report) -> bool:
        facts = get_facts(report)
        if facts["state"] != "ended":
            return False
        # An array's last task can be so short that otelproc has not polled it yet.
        return not self._event.is_array or (facts["end"] or 0) >= (self._end_seconds or 0)

    def _is_final(self, report: Report, end_age_seconds: float) -> bool:
        if not self._event.has_ended:
            return True
        facts = get_facts(report)
        is_recorded = facts["gpu_hours"] is not None
        if not self._has_end(report) or (facts["gpus_requested"] and facts["start"] and not is_recorded):
            return False
        is_complete = is_recorded and (self._event.is_array or not job_report.is_slurm_data_missing(report))
        return is_complete or end_age_seconds >= _GRACE_PERIOD_SECONDS

    def _poll_report(self) -> None:
        if not self._start_seconds:
            self._fetch_job_times()
        # The wait is measured from the job's end, so that a mail that slurmctld delayed does not wait again.
        end_seconds = min(self._end_seconds or time.time(), time.time())
        interval_seconds = 1
        while True:
            end_age_seconds = time.time() - end_seconds
            if report := self._fetch_report():
                self._latest_report = report
            if end_age_seconds >= self._timeout_seconds or (
                report and self._is_final(report, end_age_seconds)
            ):
                return
            time.sleep(interval_seconds)
            interval_seconds = min(interval_seconds + 1, _MAX_POLL_INTERVAL_SECONDS)

    def wait_for_report(self) -> Report:
        """Return the final report or, after the timeout, the latest one. Raise if there is none."""
        future: Future[None] = Future()

        def run_polls() -> None:
            try:
                self._poll_report()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        # An executor would join its thread at exit, and so wait for a request that hangs.
        threading.Thread(target=run_polls, daemon=True).start()
        wait([future], self._timeout_seconds)
        if not (report := self._latest_report):
            if future.done():
                future.result()
            raise QueryError(
                f"no report of this run on cluster {self._cluster} was available "
                f"within the report_timeout of {self._timeout_seconds:g} s"
            )
        if self._event.has_ended and not self._has_end(report):
            report.notes.insert(0, _INCOMPLETE_NOTE)
        if self._event.is_heterogeneous:
            report.notes.insert(0, "This is the first component of a heterogeneous job. Each has a report.")
        return report
