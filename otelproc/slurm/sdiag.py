"""Parse the scheduler's statistics, from slurmrestd's `diag` response or the output of `sdiag`."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from otelproc.otlp.metrics_builder import ScrapedSample
from otelproc.slurm.model import JobSourceError

_METRIC_PREFIX = "slurm_scheduler_"
_MAIN_SECTION = "Main schedule statistics"
_BACKFILL_SECTION = "Backfilling stats"


class _Statistic(NamedTuple):
    metric_suffix: str
    json_key: str
    text_section: str
    """The section of the text output that has `text_label`. "" is the whole output."""
    text_label: str
    description: str


_STATISTICS = [
    _Statistic(
        "threads", "server_thread_count", "", "Server thread count", "Number of active server threads"
    ),
    _Statistic(
        "agent_queue_size", "agent_queue_size", "", "Agent queue size", "Number of queued outgoing RPCs"
    ),
    _Statistic(
        "dbd_queue_size",
        "dbd_agent_queue_size",
        "",
        "DBD Agent queue size",
        "Number of messages queued for slurmdbd",
    ),
    *(
        _Statistic(f"jobs_{event}_total", f"jobs_{event}", "", f"Jobs {event}", f"Number of {event} jobs")
        for event in ("submitted", "started", "completed", "canceled", "failed")
    ),
    *(
        _Statistic(
            f"{aggregate}_cycle_seconds",
            f"schedule_cycle_{aggregate}",
            _MAIN_SECTION,
            f"{aggregate.title()} cycle",
            f"{aggregate.title()} cycle duration of the main scheduler",
        )
        for aggregate in ("last", "max", "mean")
    ),
    _Statistic(
        "queue_length",
        "schedule_queue_length",
        _MAIN_SECTION,
        "Last queue length",
        "Number of pending jobs in the main scheduler's last cycle",
    ),
    _Statistic(
        "backfilled_jobs_total",
        "bf_backfilled_jobs",
        _BACKFILL_SECTION,
        "Total backfilled jobs (since last slurm start)",
        "Number of jobs that the backfill scheduler started",
    ),
    *(
        _Statistic(
            f"backfill_{aggregate}_cycle_seconds",
            f"bf_cycle_{aggregate}",
            _BACKFILL_SECTION,
            f"{aggregate.title()} cycle",
            f"{aggregate.title()} cycle duration of the backfill scheduler",
        )
        for aggregate in ("last", "mean")
    ),
    _Statistic(
        "backfill_queue_length",
        "bf_queue_len",
        _BACKFILL_SECTION,
        "Last queue length",
        "Number of pending jobs in the backfill scheduler's last cycle",
    ),
]
METRIC_DESCRIPTIONS = {
    _METRIC_PREFIX + statistic.metric_suffix: f"{statistic.description} (sdiag's `{statistic.json_key}`)."
    for statistic in _STATISTICS
}


class _DiagReply(msgspec.Struct):
    statistics: dict[str, Any]


def parse_json_statistics(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=_DiagReply).statistics
    except msgspec.DecodeError as error:
        raise JobSourceError(f"the `diag` response contains no statistics: {error}") from None


def parse_text_statistics(body: bytes) -> dict[str, Any]:
    """Return the values in the output of `sdiag`, under the keys of the JSON response."""
    text = body.decode(errors="replace")
    sections = {
        "": text,
        _MAIN_SECTION: text.partition(_MAIN_SECTION)[2].partition(_BACKFILL_SECTION)[0],
        _BACKFILL_SECTION: text.partition(_BACKFILL_SECTION)[2],
    }
    values = {}
    for statistic in _STATISTICS:
        pattern = rf"^\s*{re.escape(statistic.text_label)}: *(\d+)"
        if match := re.search(pattern, sections[statistic.text_section], re.MULTILINE):
            values[statistic.json_key] = int(match[1])
    return values


def iter_scheduler_samples(statistics: dict[str, Any]) -> Iterator[ScrapedSample]:
    for statistic in _STATISTICS:
        value = statistics.get(statistic.json_key)
        if isinstance(value, int):
            name = _METRIC_PREFIX + statistic.metric_suffix
            is_counter = name.endswith("_total")
            # Slurm reports durations in microseconds.
            yield ScrapedSample(name, {}, value / 1e6 if name.endswith("_seconds") else value, is_counter)
