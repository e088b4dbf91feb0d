"""The attributes that otelproc adds to a data point."""

from collections.abc import Sequence

import msgspec

from otelproc.attribution.intervals import GpuAllocation
from otelproc.gpu.device import GpuDevice
from otelproc.pdata.batch import AttributePairs, AttributeSet
from otelproc.slurm.model import JOB_ATTRIBUTES, JobRun, truncate_utf8

_MAX_JOINED_BYTES = 1024

type AttributeList = list[tuple[str, str]]


class PointAttribution(msgspec.Struct, frozen=True, eq=False, gc=False):
    """The node, device and jobs of a point.

    It is attached to the point's AttributeSet, so that later processors do not parse the attributes.
    """

    node: str | None
    host: str
    """The host name as it appears in the point."""
    device: GpuDevice | None
    allocation: GpuAllocation
    cluster: str
    added_attributes: AttributePairs
    """The job attributes and the `gpu_state` that were added to the point."""
    gres_indices: tuple[int, ...] = ()
    """Slurm's indices for the device, or () if they are unknown."""


def build_job_attributes(allocation: GpuAllocation, attribute_names: Sequence[str]) -> AttributeList:
    """Return the attributes in `attribute_names`. The values of several jobs are joined by commas."""
    if not allocation.job_shares:
        return []
    attributes_by_job = [job_share.run.attributes for job_share in allocation.job_shares]
    return [
        (name, truncate_utf8(",".join(sorted(set(values) - {""})), _MAX_JOINED_BYTES))
        for name, *values in zip(JOB_ATTRIBUTES, *attributes_by_job, strict=True)
        if name in attribute_names
    ]


def build_gpu_attributes(allocation: GpuAllocation, attribute_names: Sequence[str]) -> AttributeList:
    if not attribute_names:
        return []
    return [*build_job_attributes(allocation, attribute_names), ("gpu_state", allocation.state)]


def build_run_attributes(
    run: JobRun,
    node: str,
    exporter_name: tuple[str, str] | None,
    gres_index: int,
    *other_pairs: AttributePairs,
) -> AttributeSet:
    """Return the attributes of a per-job series.

    `exporter_name` is the exporter's index and slice for the GPU, or None if they are unknown.
    """
    if exporter_name:
        device_attributes = [("gpu", exporter_name[0]), ("slice", exporter_name[1])]
    else:
        device_attributes = [("slurm_index", str(gres_index))]
    return AttributeSet.from_pairs(
        [("slurm_cluster", run.cluster), ("slurm_node", node), *device_attributes],
        (*zip(JOB_ATTRIBUTES, run.attributes, strict=True), ("restart", str(run.restart))),
        *other_pairs,
    )
