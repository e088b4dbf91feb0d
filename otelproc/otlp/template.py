"""The OTLP encoding of a series set, with zeros in place of the words of its points.

An encoding is a sequence of prefixes, each followed by a block. The metrics of a scrape usually have points
with equal encodings, which form one block. Any other point is a prefix, and its attributes are the block.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain, count, groupby
from operator import add, attrgetter, itemgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from otelproc.otlp.loops import mark_metric, mark_resource
from otelproc.pdata.attributes import encode_attributes
from otelproc.pdata.batch import AttributeSet, Metric, SeriesSet
from otelproc.pdata.bodies import BodyFormat
from otelproc.pdata.cache import CacheKey
from otelproc.pdata.interning import create_interner
from otelproc.pdata.protobuf import FIELD_HEADERS
from otelproc.runtime.arrays import IndexArray, get_start_offsets, intern_indices

_MAX_INTERNED_BYTES = 1024
_intern_value = create_interner()
_get_encoded = attrgetter("encoded")

type _FragmentSelector = Callable[[Sequence[bytes]], Sequence[bytes]]
type _Points = tuple[tuple[bytes, ...], tuple[int, ...]]
"""The prefix and the attribute index of each point of a run."""


class _MetricRun(NamedTuple):
    """Consecutive rows that form one OTLP metric, or the log records or spans of one scope."""

    metric: Metric
    start: int
    end: int


@dataclass(slots=True, eq=False, weakref_slot=True)
class TemplateLayout:
    """The encoding of a resource's scopes. Nodes whose attributes have equal sizes share an instance."""

    prefixes: Sequence[bytes]
    block_indices: IndexArray
    """For each prefix, an index into `block_selectors`."""
    block_selectors: Sequence[_FragmentSelector]
    """Each selects the fragments of a block from a template's attributes followed by `constants`."""
    constants: tuple[bytes, ...]
    word_offsets: IndexArray
    size_bytes: int


@dataclass(slots=True)
class EncodingTemplate:
    body_format: BodyFormat
    layout: TemplateLayout
    field_header: bytes
    resource_header: bytes
    """`field_header` and `resource_header` precede the first prefix of `layout`."""
    attributes: tuple[bytes, ...]
    """The encoding of each distinct attribute set."""
    size_bytes: int

    def build_blocks(self) -> list[bytes]:
        fragments = self.attributes + self.layout.constants
        return [b"".join(select_fragments(fragments)) for select_fragments in self.layout.block_selectors]


_metric_layouts: WeakValueDictionary[object, TemplateLayout] = WeakValueDictionary()


@cache
def _get_template_key(loop_marker: str) -> CacheKey[EncodingTemplate]:
    """Return the cache key that all encoders with `loop_marker` share."""
    return CacheKey()


def get_template(series_set: SeriesSet, body_format: BodyFormat, loop_marker: str) -> EncodingTemplate:
    key = _get_template_key(loop_marker)
    template = series_set.cache.get(key)
    if template is None or template.body_format is not body_format:
        template = _build_template(series_set, body_format, loop_marker)
        # The template of log records or spans contains their bodies, so it cannot be used again.
        if series_set.metrics[0].data_type.data_field:
            series_set.cache[key] = template
    return template


def _build_template(series_set: SeriesSet, body_format: BodyFormat, loop_marker: str) -> EncodingTemplate:
    indices_by_set: defaultdict[AttributeSet, int] = defaultdict(count().__next__)
    attribute_indices = tuple(map(indices_by_set.__getitem__, series_set.attribute_sets))
    attributes = tuple(map(_get_encoded, indices_by_set))
    attribute_sizes = tuple(map(len, attributes))
    metrics = series_set.metrics
    build_layout = partial(
        _build_layout, metrics, body_format, attribute_indices, attribute_sizes, loop_marker
    )
    resource_header = series_set.resource.encoded
    if metrics[0].data_type.data_field:
        key = (metrics, body_format, loop_marker, array("I", attribute_indices + attribute_sizes).tobytes())
        layout = _metric_layouts.get(key) or _metric_layouts.setdefault(key, build_layout())
    else:
        layout = build_layout()
        if loop_marker:
            resource_header = mark_resource(series_set.resource, loop_marker)
    payload_bytes = len(resource_header) + layout.size_bytes
    field_header = _intern_value(FIELD_HEADERS[1][payload_bytes])
    return EncodingTemplate(
        body_format, layout, field_header, resource_header, attributes, len(field_header) + payload_bytes
    )


@lru_cache(maxsize=64)
def _find_runs(metrics: tuple[Metric, ...]) -> tuple[list[_MetricRun], list[bytes]]:
    """Return the runs, and the encoded `extra_attribute` of each row, or [] if no row has one.

    Metrics that differ only in `extra_attribute` form one run.
    """
    runs = []
    start = 0
    for _, group in groupby(metrics, lambda metric: metric.header if metric.extra_attribute else metric):
        run_metrics = list(group)
        runs.append(_MetricRun(run_metrics[0], start, start + len(run_metrics)))
        start += len(run_metrics)
    if not any(run.metric.extra_attribute for run in runs):
        return runs, []
    return runs, [
        encode_attributes(filter(None, [metric.extra_attribute]), metric.data_type.attributes_field)
        for metric in metrics
    ]


def _intern_prefix(prefix: bytes) -> bytes:
    """Without interning, every layout would hold a copy of each metric header and body."""
    return _intern_value(prefix) if len(prefix) <= _MAX_INTERNED_BYTES else prefix


def _wrap_in_field(field_number: int, prefix: bytes, remaining_bytes: int) -> bytes:
    """Return the start of a field whose payload is `prefix` followed by `remaining_bytes` more bytes."""
    return FIELD_HEADERS[field_number][len(prefix) + remaining_bytes] + prefix


def _build_run_prefixes(
    runs: Sequence[_MetricRun], run_sizes: Sequence[int], loop_marker: str
) -> list[bytes]:
    """Return the headers that precede the points of each run. `run_sizes` has the size of those points."""
    run_prefixes = []
    for scope, scope_runs in groupby(zip(runs, run_sizes, strict=True), lambda entry: entry[0].metric.scope):
        prefixes = []
        point_bytes = 0
        for (metric, _, _), size_bytes in scope_runs:
            prefix = b""
            if data_field := metric.data_type.data_field:
                prefix = _wrap_in_field(data_field, metric.data_header, size_bytes)
                prefix = _wrap_in_field(2, mark_metric(metric, loop_marker) + prefix, size_bytes)
            prefixes.append(prefix)
            point_bytes += size_bytes
        prefixes[0] = _wrap_in_field(2, scope + prefixes[0], sum(map(len, prefixes[1:])) + point_bytes)
        run_prefixes += prefixes
    return run_prefixes


def _build_selectors(
    blocks: Iterable[_Points | int], attribute_count: int
) -> tuple[list[_FragmentSelector], tuple[bytes, ...]]:
    """Return the selector of each of `blocks`, and their constants. An integer is an attribute index."""
    constant_indices: defaultdict[bytes, int] = defaultdict(count(attribute_count).__next__)
    selectors: list[_FragmentSelector] = []
    for block in blocks:
        if isinstance(block, int):
            selectors.append(_get_single_selector(block))
        else:
            prefixes, attribute_indices = block
            index_pairs = zip(map(constant_indices.__getitem__, prefixes), attribute_indices, strict=True)
            selectors.append(itemgetter(*chain.from_iterable(index_pairs)))
    return selectors, tuple(map(_intern_prefix, constant_indices))


@lru_cache(maxsize=256)
def _get_single_selector(index: int) -> _FragmentSelector:
    return itemgetter(slice(index, index + 1))


def _build_layout(
    metrics: tuple[Metric, ...],
    body_format: BodyFormat,
    attribute_indices: tuple[int, ...],
    attribute_sizes: Sequence[int],
    loop_marker: str,
) -> TemplateLayout:
    """`attribute_indices` has, for each row, an index into `attribute_sizes`."""
    is_metrics = bool(metrics[0].data_type.data_field)
    runs, extra_attributes = _find_runs(metrics)
    bodies = body_format.templates
    if extra_attributes:
        bodies = list(map(add, bodies, extra_attributes, strict=True))
    row_attribute_sizes = map(attribute_sizes.__getitem__, attribute_indices)
    payload_sizes = list(map(add, map(len, bodies), row_attribute_sizes, strict=True))
    headers = list(map(FIELD_HEADERS[1 if is_metrics else 2].__getitem__, payload_sizes))
    point_prefixes = tuple(map(add, headers, bodies, strict=True))
    run_sizes = [len(b"".join(headers[start:end])) + sum(payload_sizes[start:end]) for _, start, end in runs]
    run_prefixes = _build_run_prefixes(runs, run_sizes, loop_marker)

    run_points = [(point_prefixes[start:end], attribute_indices[start:end]) for _, start, end in runs]
    # The bodies of records do not repeat, so they are neither compared nor interned.
    run_counts = Counter(run_points if is_metrics else ())
    indices_by_block: defaultdict[_Points | int, int] = defaultdict(count().__next__)
    prefixes: list[bytes] = []
    block_indices: list[int] = []
    for run_prefix, points in zip(run_prefixes, run_points, strict=True):
        if run_counts and run_counts[points] > 1:
            prefixes.append(run_prefix)
            block_indices.append(indices_by_block[points])
        else:
            prefixes.append(run_prefix + points[0][0])
            prefixes += points[0][1:]
            block_indices += map(indices_by_block.__getitem__, points[1])

    word_offsets = body_format.word_offsets
    if len(word_offsets):
        header_sizes = np.array(list(map(len, headers)))
        prefix_offsets = np.cumsum(list(map(len, run_prefixes))).repeat(
            [end - start for _, start, end in runs]
        )
        body_offsets = prefix_offsets + get_start_offsets(header_sizes + payload_sizes) + header_sizes
        word_offsets = (body_offsets[body_format.word_rows] + word_offsets).astype(np.int32)
    return TemplateLayout(
        tuple(map(_intern_prefix, prefixes)) if is_metrics else prefixes,
        intern_indices(block_indices) if is_metrics else np.array(block_indices, np.int32),
        *_build_selectors(indices_by_block, len(attribute_sizes)),
        word_offsets,
        sum(map(len, run_prefixes)) + sum(run_sizes),
    )
