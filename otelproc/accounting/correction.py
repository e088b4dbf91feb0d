"""Combines a run's measurements with its allocations in slurmdbd, which are the authority for GPU time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from msgspec.structs import replace

from otelproc.accounting.records import UNKNOWN_GRES_INDEX, GpuGroup, GpuRecord, RunRecord, SacctSegment
from otelproc.slurm.model import expand_nodes


def _select_gpus(gpus: Sequence[GpuRecord], segment: SacctSegment, nodes: Sequence[str]) -> list[GpuRecord]:
    """Return those of the recorded `gpus` that `segment` includes."""
    node_set = set(nodes)
    if segment.is_shared or not segment.gpu_groups:
        return [gpu for gpu in gpus if gpu.node in node_set]
    polled_gpus = [gpu for gpu in gpus if gpu.node in node_set and gpu.gres_index != UNKNOWN_GRES_INDEX]
    polled_gpus.sort(key=lambda gpu: -gpu.get_allocated_seconds(segment.start_seconds, segment.end_seconds))
    gpu_count = sum(group.gpu_count for group in segment.gpu_groups)
    selected_gpus = polled_gpus[:gpu_count]
    # The node of a GPU that only slurmdbd reported is nominal, so its type selects it.
    remaining_counts = Counter({group.gpu_type: group.gpu_count for group in segment.gpu_groups})
    remaining_counts.subtract(gpu.gpu_type for gpu in selected_gpus)
    for gpu in sorted(gpus, key=lambda gpu: gpu.node not in node_set):
        if gpu.gres_index == UNKNOWN_GRES_INDEX and remaining_counts[gpu.gpu_type] > 0:
            remaining_counts[gpu.gpu_type] -= 1
            selected_gpus.append(gpu)
    return selected_gpus[:gpu_count]


def _iter_unrecorded_groups(segment: SacctSegment, gpus: Sequence[GpuRecord]) -> Iterator[GpuGroup]:
    """Yield the group of each GPU of `segment` that is not one of `gpus`."""
    if gpus and segment.is_shared:
        return
    type_counts = Counter(gpu.gpu_type for gpu in gpus)
    # A group without a type can hold any GPU, so it comes last.
    groups = [
        group
        for group in sorted(segment.gpu_groups, key=lambda group: not group.gpu_type)
        for _ in range(group.gpu_count - type_counts[group.gpu_type])
    ]
    yield from islice(groups, sum(group.gpu_count for group in segment.gpu_groups) - len(gpus))


def apply_segments(record: RunRecord) -> RunRecord:
    """Return a view of `record` whose allocation intervals are those of its `sacct_segments`."""
    segments = record.sacct_segments
    if not segments or (record.gpus and not segments[-1].is_final):
        return record
    intervals_by_gpu: dict[int, dict[int, tuple[float, float, float]]] = {id(gpu): {} for gpu in record.gpus}
    gpus = list(record.gpus)
    for index, segment in enumerate(segments):
        nodes = expand_nodes(segment.nodes) or [""]
        selected_gpus = _select_gpus(gpus, segment, nodes)
        # slurmdbd has no count for each node, so the other GPUs are spread over the nodes that have none.
        used_nodes = {gpu.node for gpu in selected_gpus}
        free_nodes = [node for node in nodes if node not in used_nodes] or nodes
        for group, node in zip(list(_iter_unrecorded_groups(segment, selected_gpus)), cycle(free_nodes)):
            interval = (segment.start_seconds, segment.end_seconds, group.share)
            gpus.append(GpuRecord(node, UNKNOWN_GRES_INDEX, group.gpu_type, group.rates, {index: interval}))
            selected_gpus.append(gpus[-1])
        for gpu in selected_gpus:
            *_, (_, _, share) = gpu.allocation_intervals.values()
            intervals_by_gpu.setdefault(id(gpu), {})[index] = (
                segment.start_seconds,
                segment.end_seconds,
                share,
            )
    # The time before the first known segment, which only a resize can have, stays as it was recorded.
    known_since_seconds = segments[0].start_seconds
    corrected_gpus = []
    for gpu in gpus:
        intervals = intervals_by_gpu[id(gpu)]
        if segments[0].is_continuation:
            for index, (start_seconds, end_seconds, share) in enumerate(gpu.allocation_intervals.values(), 1):
                if start_seconds < known_since_seconds:
                    intervals[-index] = (start_seconds, min(end_seconds, known_since_seconds), share)
        empty_interval = {0: (float(known_since_seconds), float(known_since_seconds), 1.0)}
        corrected_gpus.append(replace(gpu, allocation_intervals=intervals or empty_interval))
    return replace(
        record,
        gpus=corrected_gpus,
        end_seconds=segments[-1].end_seconds,
        is_running=False,
        is_end_unknown=False,
    )
