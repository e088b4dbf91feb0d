"""Emit slurmdbd's finished jobs, QOS table and association table as log records."""

import zlib
from collections.abc import Sequence
from datetime import datetime
from itertools import batched
from typing import Self

from pydantic import model_validator

from otelproc.component import ConfigModel, Context, Event, OverloadedError, PositiveDuration
from otelproc.otlp import events
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.clients import sacct
from otelproc.slurm.model import MAX_NAME_BYTES, JobSourceError, truncate_utf8
from otelproc.storage.map_names import MapName

_QUERY_WINDOW_SECONDS = 6 * 3600
_LOOKBACK_SECONDS = 3600
"""A job is still emitted if slurmdbd records its end up to this long after the end time."""
_SECONDS_PER_DAY = 86400
_MAX_EVENTS_PER_REQUEST = 5000
_START_KEY = "first"
"""The watermark from which jobs are collected continuously. A backfill covers only earlier times."""
_JOBS_KEY = "jobs"
"""The watermark up to which jobs have been collected."""
_ATTRIBUTE_FIELDS = ("job_id", "username", "account", "partition", "qos")
_FIELDS_BY_TABLE = {
    "qos": "Name,Priority,UsageFactor,GrpTRES,MaxTRES,MaxWall,MaxTRESPU,MaxJobsPU,Flags",
    "association": "Cluster,Account,User,Partition,Share,QOS,DefaultQOS,GrpTRES,GrpTRESMins,MaxJobs,MaxTRES",
}


class BackfillConfig(ConfigModel):
    since: datetime
    """The start of the time range, inclusive. It is in local time unless it has a UTC offset."""
    until: datetime
    """The end of the time range, exclusive. It is in local time unless it has a UTC offset."""

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.since.timestamp() >= self.until.timestamp():
            raise ValueError(f"since must come before until, got since={self.since} and until={self.until}")
        return self


class SacctCollectorConfig(ConfigModel):
    records_interval: PositiveDuration = 300
    """The time between runs of `sacct` and `sacctmgr` in a logs pipeline, in seconds or as a duration
    such as `5m`."""
    backfill: BackfillConfig | None = None
    """If set, the jobs that ended in this time range are also emitted, once."""


def build_job_event(job: sacct.SacctAllocation, cluster_name: str) -> Event:
    attributes = {
        "slurm_cluster": cluster_name or job.cluster,
        "job_name": truncate_utf8(job.job_name, MAX_NAME_BYTES),
    }
    attributes |= {field: getattr(job, field) for field in _ATTRIBUTE_FIELDS}
    excluded_fields = (*_ATTRIBUTE_FIELDS, "cluster", "job_name")
    body = {field: value for field, value in job._asdict().items() if field not in excluded_fields}
    body["gpus"] = sum(job.gpu_counts_by_type.values())
    return Event("slurm.job.finished", job.end * NS_PER_SECOND, attributes, body)


class SacctCollector:
    def __init__(self, config: SacctCollectorConfig, context: Context, cluster_name: str) -> None:
        """A non-empty `cluster_name` replaces slurmdbd's name for the cluster."""
        self._cluster_name = cluster_name
        self._backfill = config.backfill
        self._context = context
        self._watermarks = context.open_persistent_map(MapName.SACCT_WATERMARKS, str, int)
        """Unix times in seconds, and the checksum of each table when it was last emitted."""
        self._emitted_jobs = context.open_persistent_map(
            MapName.SACCT_SENT_RECORDS, tuple[str, int, int], bool
        )
        """The job id, start time and end time of each emitted job that a later query can return again."""

    def _enqueue_events(self, log_events: Sequence[Event]) -> None:
        consumer = self._context.consumers["logs"]
        try:
            for event_batch in batched(log_events, _MAX_EVENTS_PER_REQUEST, strict=False):
                consumer.enqueue_request(*events.encode_logs_request(event_batch))
        except OverloadedError as error:
            raise JobSourceError(str(error)) from None

    async def _emit_finished_jobs(self, since_seconds: int, until_seconds: int) -> None:
        finished_jobs = {
            (job.job_id, job.start, job.end): job
            for job in await sacct.fetch_allocations(since_seconds, until_seconds)
            # Until the job's start record arrives, slurmdbd has a placeholder with no partition or name.
            if job.partition
            if since_seconds <= job.end < until_seconds
        }
        new_jobs = {key: job for key, job in finished_jobs.items() if key not in self._emitted_jobs}
        self._enqueue_events([build_job_event(job, self._cluster_name) for job in new_jobs.values()])
        start_seconds = self._watermarks[_START_KEY]
        self._emitted_jobs.update({key: True for key, job in new_jobs.items() if job.end >= start_seconds})

    async def collect_records(self, now_seconds: int) -> None:
        backfill_since_seconds = int(self._backfill.since.timestamp()) if self._backfill else 0
        backfill_until_seconds = int(self._backfill.until.timestamp()) if self._backfill else 0
        start_seconds = now_seconds
        if backfill_since_seconds < now_seconds <= backfill_until_seconds:
            # slurmdbd may still lack jobs from the lookback period, so the repeated queries cover it.
            start_seconds = max(backfill_since_seconds, now_seconds - _LOOKBACK_SECONDS)
        start_seconds = self._watermarks.setdefault(_START_KEY, start_seconds)
        await self._collect_recent_jobs(start_seconds, now_seconds)
        await self._collect_backfill_jobs(backfill_since_seconds, backfill_until_seconds, start_seconds)
        await self._collect_tables(now_seconds)

    async def _collect_recent_jobs(self, start_seconds: int, now_seconds: int) -> None:
        watermark_seconds = self._watermarks.get(_JOBS_KEY, start_seconds)
        while watermark_seconds < now_seconds:
            since_seconds = max(start_seconds, watermark_seconds - _LOOKBACK_SECONDS)
            watermark_seconds = min(now_seconds, watermark_seconds + _QUERY_WINDOW_SECONDS)
            await self._emit_finished_jobs(since_seconds, watermark_seconds)
            self._watermarks[_JOBS_KEY] = watermark_seconds
            expiry_seconds = watermark_seconds - _LOOKBACK_SECONDS
            for key in [key for key in self._emitted_jobs if key[2] < expiry_seconds]:
                del self._emitted_jobs[key]

    async def _collect_backfill_jobs(
        self, since_seconds: int, until_seconds: int, start_seconds: int
    ) -> None:
        watermark_key = f"backfill {since_seconds} {until_seconds}"
        end_seconds = min(until_seconds, start_seconds)
        watermark_seconds = self._watermarks.get(watermark_key, since_seconds)
        while watermark_seconds < end_seconds:
            window_end_seconds = min(end_seconds, watermark_seconds + _QUERY_WINDOW_SECONDS)
            await self._emit_finished_jobs(watermark_seconds, window_end_seconds)
            watermark_seconds = window_end_seconds
            self._watermarks[watermark_key] = watermark_seconds

    async def _collect_tables(self, now_seconds: int) -> None:
        """Emit each table when it changes, and otherwise once a day."""
        for table, fields in _FIELDS_BY_TABLE.items():
            rows = await sacct.fetch_sacctmgr_table(table, fields.split(","))
            checksum = zlib.crc32(repr((rows, now_seconds // _SECONDS_PER_DAY)).encode())
            if self._watermarks.get(table) != checksum:
                now_ns = now_seconds * NS_PER_SECOND
                self._enqueue_events([Event(f"slurm.{table}", now_ns, {}, row) for row in rows])
                self._watermarks[table] = checksum
