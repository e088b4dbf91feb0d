"""The measurements of a run from before the install, which `otelproc import` reads from Prometheus."""

import msgspec

from otelproc.accounting.records import GpuRecord
from otelproc.slurm.clients.sacct_runs import SacctRun


class ImportedRun(msgspec.Struct, array_like=True):
    run: SacctRun
    gpus: list[GpuRecord] = []
    """The GPUs that have measurements. The service sets their `gpu_type` and `rates`."""
    buckets: dict[int, list[float]] = {}
    """See `RunRecord.buckets`."""
