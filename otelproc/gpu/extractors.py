"""Select, for each GPU or slice in a series set, the rows from which its readings are extracted."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from otelproc.gpu.device import GpuDevice
from otelproc.gpu.quantities import (
    AMBIGUOUS_SCALE_METRICS,
    AVERAGED_METRICS,
    CARD_ONLY_METRICS,
    MetricMapping,
    Quantity,
)

_CARD_LEVEL_QUANTITIES = (Quantity.POWER, Quantity.ENERGY, Quantity.TEMPERATURE, Quantity.CLOCK)
_ADDITIVE_QUANTITIES = (Quantity.POWER, Quantity.ENERGY)
_MERGED_DIES_METRIC = "mean of dies"
"""A placeholder metric name for the rows of the two dies of one board."""
_AVERAGED_METRIC_NAMES = (*AVERAGED_METRICS, _MERGED_DIES_METRIC)

type MetricMatcher = Callable[[str, str], list[tuple[int, str, MetricMapping]]]
"""Given a profile name and a metric name, returns (rank, name, mapping) for each matching mapping."""


class GpuPoint(NamedTuple):
    row: int
    metric_name: str
    host: str
    device: GpuDevice
    labels: Mapping[str, str]
    is_counter: bool = False


class _MetricMatch(NamedTuple):
    """The rows of one device that match one metric mapping."""

    metric_name: str
    mapping: MetricMapping
    rows: list[int]


class ExtractorInput(NamedTuple):
    quantity: Quantity
    rows: tuple[int, ...]
    """The input is the mean of the values of these rows."""
    scale: float
    """The factor that converts to SI units, or 0 if the scale must be inferred from each value."""


@dataclass(eq=False, slots=True)
class DeviceExtractor:
    """The rows to read for one GPU, MIG slice or partition."""

    row: int
    """The row of one of the device's points."""
    device: GpuDevice
    inputs: Sequence[ExtractorInput] = ()
    power_fraction: float = 1
    """The device's fraction of the card's power and energy. `extract_readings` applies it to power only."""
    is_shared: bool = False
    """True if the device's power and energy are an estimated fraction of those of a card."""
    matches_by_quantity: dict[Quantity, dict[int, _MetricMatch]] = field(default_factory=dict)
    """The matches of each quantity by rank. `build_extractors` clears it once `inputs` is built."""


def _get_card_key(host: str, device: GpuDevice) -> tuple[str, object]:
    """Return a key that is equal for all the devices of one physical card."""
    if device.vendor != "amd" and not device.is_partition:
        return host, device.name
    if device.serial or device.index is None:
        return host, device.serial or device.name
    # Without a partition mode, partition 0 looks like a whole card, so its index identifies the card.
    return host, device.index - int(device.slice or 0)


def describe_topology(hosts_and_devices: Iterable[tuple[str, GpuDevice]]) -> Hashable:
    """Return all that `build_extractors` reads of the devices, with numbers in place of identifiers."""
    card_numbers: dict[object, int] = {}
    name_numbers: dict[str, int] = {}
    return tuple(
        (
            card_numbers.setdefault(_get_card_key(host, device), len(card_numbers)),
            name_numbers.setdefault(device.name, len(name_numbers)),
            device.profile_name,
            device.index,
            device.slice,
            device.is_partition,
            device.mig_profile,
        )
        for host, device in hosts_and_devices
    )


def _get_compute_slice_count(device: GpuDevice) -> int:
    """Return the 3 of a MIG profile such as 3g.40gb, or 1 if the device has no MIG profile."""
    match = re.search(r"(\d+)g\.", device.mig_profile)
    return max(1, int(match[1])) if match else 1


def _has_unique_index(extractor: DeviceExtractor, extractors: Sequence[DeviceExtractor]) -> bool:
    index = extractor.device.index
    return index is not None and sum(other.device.index == index for other in extractors) == 1


def _distribute_to_dies(dies: Sequence[DeviceExtractor]) -> None:
    """Split the power and energy of an MI250 board. One die reports them, and the other 0 or nothing."""
    for quantity in _ADDITIVE_QUANTITIES:
        matches_by_die = [die.matches_by_quantity.get(quantity, {}) for die in dies]
        merged_matches = {}
        for rank in {rank for die_matches in matches_by_die for rank in die_matches}:
            matches = [die_matches[rank] for die_matches in matches_by_die if rank in die_matches]
            # Each die gets the mean of the rows, so the value of a single row must be halved.
            scale = matches[0].mapping.scale * len(matches) / len(dies)
            mapping = matches[0].mapping.model_copy(update={"scale": scale})
            rows = [match.rows[0] for match in matches]
            merged_matches[rank] = _MetricMatch(_MERGED_DIES_METRIC, mapping, rows)
        if merged_matches:
            for die in dies:
                die.matches_by_quantity[quantity] = merged_matches
                die.is_shared = True


def _distribute_card_readings(extractors: Sequence[DeviceExtractor]) -> None:
    """Assign the readings of one card to its slices, partitions or dies, so that their sum is correct."""
    has_partitions = any(extractor.device.is_partition for extractor in extractors)
    instances = [
        extractor
        for extractor in extractors
        if extractor.device.is_sliced or (has_partitions and _has_unique_index(extractor, extractors))
    ]
    if instances:
        whole_cards = [extractor for extractor in extractors if extractor not in instances]
        _distribute_to_instances(whole_cards, instances)
        _remove_instance_quantities(whole_cards, instances)
    elif len(extractors) == 2:
        _distribute_to_dies(extractors)


def _distribute_to_instances(
    whole_cards: Sequence[DeviceExtractor], instances: Sequence[DeviceExtractor]
) -> None:
    # MIG slices repeat the card's value, not always identically. Of AMD partitions, only the first has it.
    sources = [*whole_cards, *sorted(instances, key=lambda instance: instance.device.index or 0)]
    for quantity in _CARD_LEVEL_QUANTITIES:
        source = next((source for source in sources if quantity in source.matches_by_quantity), None)
        if source is None:
            continue
        for instance in instances:
            if quantity in _ADDITIVE_QUANTITIES or quantity not in instance.matches_by_quantity:
                instance.matches_by_quantity[quantity] = source.matches_by_quantity[quantity]
    total_slice_count = sum(_get_compute_slice_count(instance.device) for instance in instances)
    for instance in instances:
        instance.power_fraction = _get_compute_slice_count(instance.device) / total_slice_count
        instance.is_shared = True


def _remove_instance_quantities(
    whole_cards: Sequence[DeviceExtractor], instances: Sequence[DeviceExtractor]
) -> None:
    """Remove from `whole_cards` the quantities that `instances` report, so that none is counted twice."""
    instance_quantities = {quantity for instance in instances for quantity in instance.matches_by_quantity}
    if Quantity.ENGINE_ACTIVITY in instance_quantities:
        instance_quantities.add(Quantity.UTILIZATION)
    if Quantity.MEMORY_USED in instance_quantities:
        instance_quantities |= {Quantity.MEMORY_LIMIT, Quantity.MEMORY_FREE}
    for card in whole_cards:
        card.matches_by_quantity = {
            quantity: matches
            for quantity, matches in card.matches_by_quantity.items()
            if quantity not in instance_quantities
        }


def _infer_ambiguous_scale(metric_names: Iterable[str]) -> float:
    """Return the scale of AMBIGUOUS_SCALE_METRICS that the other metric names imply, or 0 if unknown."""
    dcgm_names = [name for name in metric_names if name.startswith("DCGM_FI_DEV_")]
    if any(re.search(r"_FB_\w+_BYTES$|_CLOCK_HERTZ$", name) for name in dcgm_names):
        return 1
    return 0.01 if {"DCGM_FI_DEV_FB_USED", "DCGM_FI_DEV_SM_CLOCK"}.intersection(dcgm_names) else 0


def build_metric_matcher(
    mappings_by_profile: Mapping[str, Sequence[tuple[str, MetricMapping]]],
) -> MetricMatcher:
    @lru_cache(maxsize=4096)
    def match_metric(profile_name: str, metric_name: str) -> list[tuple[int, str, MetricMapping]]:
        return [
            (rank, name, mapping)
            for rank, (name, mapping) in enumerate(mappings_by_profile.get(profile_name, ()))
            if f"_{metric_name}".endswith(f"_{name}")
        ]

    return match_metric


def build_extractors(points: Sequence[GpuPoint], match_metric: MetricMatcher) -> list[DeviceExtractor]:
    extractors_by_device: dict[tuple[str, GpuDevice], DeviceExtractor] = {}
    extractors_by_card: dict[object, dict[tuple[str, str], DeviceExtractor]] = {}
    mappings_by_metric: dict[tuple[str, str], list[tuple[int, str, MetricMapping]]] = {}
    for point in points:
        device = point.device
        metric_key = (device.profile_name, point.metric_name)
        if metric_key not in mappings_by_metric:
            mappings_by_metric[metric_key] = match_metric(*metric_key)
        extractor = extractors_by_device.get((point.host, device))
        if extractor is None:
            card_extractors = extractors_by_card.setdefault(_get_card_key(point.host, device), {})
            new_extractor = DeviceExtractor(point.row, device)
            extractor = card_extractors.setdefault((device.name, device.slice), new_extractor)
            extractors_by_device[point.host, device] = extractor
        for rank, name, mapping in mappings_by_metric[metric_key]:
            # RDC 7.0 adds the total memory to a counter at every update.
            is_accumulated = point.is_counter and mapping.quantity is Quantity.MEMORY_LIMIT
            is_card_value = device.is_partition and name in CARD_ONLY_METRICS
            if mapping.matches_labels(point.labels) and not is_accumulated and not is_card_value:
                matches = extractor.matches_by_quantity.setdefault(mapping.quantity, {})
                matches.setdefault(rank, _MetricMatch(name, mapping, [])).rows.append(point.row)

    ambiguous_scale = _infer_ambiguous_scale(metric_name for _, metric_name in mappings_by_metric)
    extractors: list[DeviceExtractor] = []
    for card_extractors in extractors_by_card.values():
        _distribute_card_readings(list(card_extractors.values()))
        extractors += [extractor for extractor in card_extractors.values() if extractor.matches_by_quantity]
    for extractor in extractors:
        extractor.inputs = list(_iter_inputs(extractor, ambiguous_scale))
        extractor.matches_by_quantity = {}
    return extractors


def _iter_inputs(extractor: DeviceExtractor, ambiguous_scale: float) -> Iterator[ExtractorInput]:
    for quantity, matches in extractor.matches_by_quantity.items():
        for _, (metric_name, mapping, rows) in sorted(matches.items()):
            scale = ambiguous_scale if metric_name in AMBIGUOUS_SCALE_METRICS else mapping.scale
            if metric_name in _AVERAGED_METRIC_NAMES:
                yield ExtractorInput(quantity, tuple(rows), scale)
                continue
            # If the exporter repeats a series for each job, the copies are tried in turn and one is used.
            for row in rows:
                yield ExtractorInput(quantity, (row,), scale)
