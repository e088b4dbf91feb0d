"""The remote write encoding of a series table, without its samples."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import cramjam
import msgspec
import numpy as np

from otelproc.pdata.cache import CacheKey
from otelproc.prometheus.series_tracker import TrackedSeries, split_into_groups
from otelproc.prometheus.table_shape import TableShape
from otelproc.prometheus.write_protocols import EncodedLabels, EncodedRun, WriteProtocol, encode_label
from otelproc.runtime.arrays import BoolArray, IndexArray


class EncodedShape(NamedTuple):
    runs: Sequence[EncodedRun]
    label_sizes: IndexArray
    """For each series, the size of its varying label."""
    max_size_bytes: int
    """The size of all series, except for the constant labels of their runs."""


class RunLabels(NamedTuple):
    """The labels before and after the varying label of each run."""

    leading: tuple[bytes | tuple[bytes, ...], ...]
    trailing: tuple[bytes | tuple[bytes, ...], ...]


class WriteTemplate(msgspec.Struct, eq=False, gc=False):
    shape: EncodedShape
    compressed_labels: bytes
    """The runs of a node repeat most labels, so compression saves four fifths of a template's memory."""
    max_size_bytes: int
    """An upper bound on the encoded size. It is exact for remote write 1.0."""
    tracked_series: Sequence[TrackedSeries] = ()

    def decompress_labels(self) -> RunLabels:
        return _decode_labels(cramjam.lz4.decompress_block(self.compressed_labels))


_decode_labels = msgspec.msgpack.Decoder(RunLabels).decode


class WriteTemplateBuilder:
    def __init__(self, protocol: WriteProtocol) -> None:
        self._protocol = protocol
        self._shape_key = CacheKey[EncodedShape]()

    def _build_shape(self, runs: Sequence[EncodedRun]) -> EncodedShape:
        label_sizes = np.array([len(label) for run in runs for label in run.labels], np.intp)
        overhead_bytes = sum(sum(map(self._protocol.get_max_overhead_bytes, run.metrics)) for run in runs)
        return EncodedShape(runs, label_sizes, int(label_sizes.sum()) + overhead_bytes)

    def _assemble_template(
        self,
        shape: EncodedShape,
        leading_labels: Sequence[EncodedLabels],
        trailing_labels: Sequence[EncodedLabels],
    ) -> WriteTemplate:
        get_max_bytes = self._protocol.get_max_label_bytes
        label_bytes = sum(
            len(run.labels) * (get_max_bytes(leading) + get_max_bytes(trailing))
            for run, leading, trailing in zip(shape.runs, leading_labels, trailing_labels, strict=True)
        )
        compressed_labels = cramjam.lz4.compress_block(
            msgspec.msgpack.encode((leading_labels, trailing_labels))
        )
        return WriteTemplate(shape, bytes(compressed_labels), shape.max_size_bytes + label_bytes)

    def build_template(
        self, table_shape: TableShape, run_labels: Iterable[Mapping[str, str]], identities: Sequence[bytes]
    ) -> WriteTemplate:
        """`run_labels` has the constant labels of each run, and `identities` the digest of each label set."""
        shape = table_shape.cache.get(self._shape_key)
        if shape is None:
            runs = [
                EncodedRun(
                    tuple([encode_label((run.label_name, value)) for value in run.label_values]), run.metrics
                )
                for run in table_shape.runs
            ]
            shape = table_shape.cache[self._shape_key] = self._build_shape(runs)
        sides = []
        for run, labels in zip(table_shape.runs, run_labels, strict=True):
            pairs = sorted(labels.items())
            index = bisect_left(pairs, (run.label_name, ""))
            encoded_labels = list(map(encode_label, pairs))
            sides.append(self._protocol.prepare_labels(encoded_labels[:index], encoded_labels[index:]))
        template = self._assemble_template(shape, *(zip(*sides, strict=True) if sides else ((), ())))
        template.tracked_series = split_into_groups(identities, table_shape.name_sets)
        return template

    def select_series(self, template: WriteTemplate, is_selected: BoolArray) -> WriteTemplate:
        """Return a template of the selected series. It has no `tracked_series`."""
        selectors = iter(is_selected.tolist())
        runs = []
        for run in template.shape.runs:
            run_selectors = [next(selectors) for _ in run.labels]
            runs.append(
                EncodedRun(
                    tuple(compress(run.labels, run_selectors)), tuple(compress(run.metrics, run_selectors))
                )
            )
        has_series = [bool(run.labels) for run in runs]
        labels = template.decompress_labels()
        return self._assemble_template(
            self._build_shape(list(compress(runs, has_series))),
            list(compress(labels.leading, has_series)),
            list(compress(labels.trailing, has_series)),
        )
