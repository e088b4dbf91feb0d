"""Run a small scenario through the real pipeline, so that the references list its actual fields."""

import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import structlog

from otelproc.otlp.events import encode_logs_request
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.receivers.slurm.sacct_collector import build_job_event
from otelproc.reports.model import Report
from otelproc.slurm.clients.sacct import SacctAllocation

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import fakes, otlp
from support.harness import BASE_TIME, ProcessorHarness
from support.scenario import JobScenario, make_readings

REPORT_QUERIES = {
    "gpus": ("gpus", {}),
    "jobs": ("jobs", {}),
    "jobs?idle_for=SECONDS": ("jobs", {"idle_for": "60"}),
    "job?job=ID": ("job", {"job": "101"}),
    "usage": ("usage", {}),
    "check": ("check", {}),
    "check?since=TIME": ("check", {"since": str(BASE_TIME)}),
}


class SampleOutput(NamedTuple):
    reports: dict[str, Report]
    log_records: Sequence[otlp.DecodedPoint]


def _make_samples(time_seconds: int) -> list:
    active = make_readings(
        time_seconds, 0, util=90, watts=300, mib=1000, celsius=99, mhz=1400, sm=0.5, tensor=0.2
    )
    return [*active, *make_readings(time_seconds, 1, util=0, watts=60)]


@cache
def build_sample_output() -> SampleOutput:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with tempfile.TemporaryDirectory() as directory:
        harness = ProcessorHarness(Path(directory))
        harness.add_processor(GpuProcessor, "gpu")
        harness.add_processor(UsageProcessor, "usage", price_per_gpu_hour=2, co2_grams_per_kwh=300)
        harness.add_processor(HealthProcessor, "health", skip=["gpu_count"])
        finished_job = (fakes.make_job(101, BASE_TIME), BASE_TIME + 120)
        idle_job = (fakes.make_job(102, BASE_TIME, gres=["gpu:1(IDX:1)"]), None)
        JobScenario(harness, finished_job, idle_job).run_steps(
            range(BASE_TIME, BASE_TIME + 600, 15), _make_samples
        )
        harness.commit_checkpoint()
        reports = {
            title: harness.build_report(name, **query).load_rows()
            for title, (name, query) in REPORT_QUERIES.items()
        }
        harness.close()
    text_fields = dict.fromkeys(SacctAllocation._fields, "text")
    allocation = SacctAllocation(**text_fields | {"submit": 1, "start": 2, "end": 3})
    sacct_request, _ = encode_logs_request([build_job_event(allocation, "")])
    return SampleOutput(reports, [*harness.events, *otlp.decode_events(sacct_request)])
