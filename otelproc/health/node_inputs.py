"""A node's input layout, bound to the state of its GPUs and to their current jobs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from otelproc.attribution.attributes import PointAttribution
from otelproc.health.input_layout import NodeLayout
from otelproc.health.reading_rules import get_temperature_thresholds
from otelproc.health.state import EntityHealth, JobSet, intern_job_set
from otelproc.health.store import HealthStore, MonitoredNode
from otelproc.health.thresholds import HealthThresholds
from otelproc.pdata.batch import SeriesSet
from otelproc.slurm.gres import MAX_GPUS_PER_NODE

GPU_PARAMETERS_DTYPE = np.dtype(
    [
        ("row", "<i4"),
        ("readings_index", "<i4"),
        ("warning_celsius", "<f8"),
        ("critical_celsius", "<f8"),
        ("is_free", "?"),
    ]
)


@dataclass(slots=True, eq=False)
class NodeInputs:
    """`gpus`, `job_sets` and `gpu_parameters` have one element for each of `layout.gpus`."""

    node: MonitoredNode
    layout: NodeLayout
    known_gpus: object
    """`node.health.gpus` when these inputs were built. Removing a GPU or the node replaces it."""
    gpus: Sequence[EntityHealth]
    job_sets: Sequence[JobSet]
    gpu_parameters: bytes
    """Records of GPU_PARAMETERS_DTYPE. Bytes are smaller than an array, and faster to concatenate."""
    last_values: bytes | None = None
    """The GPU rules' inputs at their last evaluation, or None if the next one must not be skipped."""

    def is_outdated(self) -> bool:
        return self.known_gpus is not self.node.health.gpus


def list_gpu_attributions(series_set: SeriesSet, layout: NodeLayout) -> list[PointAttribution]:
    attributions = [series_set.attribute_sets[gpu.first_row].attribution for gpu in layout.gpus]
    return [attribution for attribution in attributions if isinstance(attribution, PointAttribution)]


def _build_job_set(attribution: PointAttribution) -> JobSet:
    allocation = attribution.allocation
    jobs = [(share.run.attributes.job_id, share.run.attributes.username) for share in allocation.job_shares]
    return intern_job_set(JobSet(tuple(jobs), tuple(attribution.added_attributes), allocation.state))


def build_node_inputs(
    store: HealthStore, thresholds: HealthThresholds, series_set: SeriesSet, layout: NodeLayout
) -> NodeInputs:
    """Register the node and its GPUs in `store`."""
    node = store.ensure_node(layout.node)
    if len(node.health.gpus) > MAX_GPUS_PER_NODE:
        store.retain_gpus(node, ())
    gpus = []
    job_sets = []
    parameters = []
    for gpu_layout, attribution in zip(layout.gpus, list_gpu_attributions(series_set, layout), strict=True):
        assert attribution.device
        gpu = store.register_gpu(node, attribution.device, gpu_layout.driver_version)
        gpus.append(gpu)
        job_sets.append(_build_job_set(attribution))
        thresholds_celsius = get_temperature_thresholds(thresholds, attribution.device.vendor)
        is_free = attribution.allocation.state == "free"
        parameters.append((gpu.row, gpu_layout.readings_index, *thresholds_celsius, is_free))
    if gpus:
        node.steady_outcomes = None
    store.mark_modified(node)
    encoded_parameters = np.array(parameters, GPU_PARAMETERS_DTYPE).tobytes()
    return NodeInputs(node, layout, node.health.gpus, tuple(gpus), tuple(job_sets), encoded_parameters)
