"""Builders of the accounting reports, keyed by the report's name in /api/v1/NAME."""

from otelproc.reports import job, jobs, usage

USAGE_REPORTS = {
    "jobs": jobs.build_jobs_report,
    "job": job.build_job_report,
    "usage": usage.build_usage_report,
}
