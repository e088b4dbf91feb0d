"""Fetch a job's report from the service or Prometheus, and complete it from Slurm."""

import os
import pwd
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

from otelproc.cli import reporting

if TYPE_CHECKING:
    from otelproc.reports.model import Report
    from otelproc.slurm.clients.job_runs import JobRunsClient

_JOB_ID_PATTERN = re.compile(r"[1-9][0-9]{0,9}(_[0-9]{1,10})?")
_SOURCE_KEYS = ("endpoint", "prometheus")


def _get_user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


class JobReportFetcher:
    """Fetches job reports from the reader, and asks Slurm for what the reader lacks."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options

    @cached_property
    def _slurm_client(self) -> JobRunsClient:
        from otelproc.slurm.clients.job_runs import JobRunsClient

        return JobRunsClient()

    def fetch_report(self, job_id: str) -> Report:
        from otelproc.reports import job as job_report

        if not _JOB_ID_PATTERN.fullmatch(job_id):
            raise click.ClickException(f"expected a job ID such as 123 or 123_4, got {job_id!a}")
        try:
            report = reporting.query_report("job", job=job_id, **self._options)
        except click.ClickException as error:
            for is_restricted in (True, False):
                if job_report.format_missing_job(job_id, is_restricted) in error.message:
                    return self._fetch_slurm_report(job_id, is_restricted, error.message)
            raise
        if not job_report.is_array_report(report) and job_report.is_slurm_data_missing(report):
            from otelproc.reports.job_lookup import complete_report

            self._slurm_client.errors.clear()
            complete_report(self._slurm_client, report)
        return report

    def _fetch_slurm_report(self, job_id: str, is_restricted: bool, reader_message: str) -> Report:
        """Slurm may show a user every job, but a caller whom the service restricts sees only their own."""
        from otelproc.reports.job_lookup import build_slurm_report
        from otelproc.reports.model import Caller
        from otelproc.reports.render import escape_control_characters
        from otelproc.reports.runs import parse_report_query

        parameters = {
            key: value
            for key, value in self._options.items()
            if value is not None and key not in _SOURCE_KEYS
        }
        query = parse_report_query(
            parameters | {"job": job_id}, Caller(_get_user_name() if is_restricted else None)
        )
        self._slurm_client.errors.clear()
        if report := build_slurm_report(self._slurm_client, query):
            return report
        causes = [f"the query to Slurm failed: {error}" for error in self._slurm_client.errors[:1]]
        raise click.ClickException(escape_control_characters("; ".join([reader_message, *causes])))
