"""Ends a series with a stale marker when the attributes that otelproc adds to it change.

The markers are generated once, before the exporters.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from itertools import count
from operator import attrgetter, itemgetter

import msgspec
import numpy as np

from otelproc.pdata.batch import NO_RECORDED_VALUE, AttributeSet, Batch, DataType, Metric, SeriesSet
from otelproc.pdata.bodies import NO_RECORDED_VALUE_FLAG, PointBodies
from otelproc.pdata.cache import CacheKey
from otelproc.pdata.interning import create_interner
from otelproc.runtime.units import NS_PER_SECOND

_IDLE_TIMEOUT_NS = 600 * NS_PER_SECOND
"""Prometheus no longer returns a series whose last sample is this old, so it needs no marker."""
_MAX_IDENTITIES = 2_000_000
_MAX_CHECKS_PER_EVICTION = 10_000
_get_arrival_ns = attrgetter("arrival_ns")
_intern_value = create_interner()


class LabelVersion(msgspec.Struct, array_like=True, eq=False, gc=False):
    """The attributes with which the metrics in `names` were last exported, for one input attribute set."""

    own_attributes: bytes
    names: frozenset[str]
    time_ns: int
    """The timestamp of the newest sample. A change of this field alone is not checkpointed."""
    arrival_ns: int = 0
    is_replaced: bool = False
    """True if names have moved to another version, which invalidates cached references to this one."""
    shared_attributes: tuple[bytes, ...] = ()

    def __post_init__(self) -> None:
        self.names = _intern_value(self.names)


type _EndedRow = tuple[int, AttributeSet]
"""A row of a batch, and the previous attribute set of its series."""


def _get_series_name(metric: Metric) -> str:
    return " ".join((metric.name, *metric.extra_attribute)) if metric.extra_attribute else metric.name


def _build_marker_body(data_type: DataType, body: bytes) -> bytes:
    """Return a marker with the buckets and quantiles of `body`, because each is a series in Prometheus."""
    point = data_type.point_class.FromString(body)
    marker = data_type.point_class(time_unix_nano=point.time_unix_nano, flags=NO_RECORDED_VALUE_FLAG)
    if data_type is DataType.HISTOGRAM:
        marker.explicit_bounds[:] = point.explicit_bounds
        marker.bucket_counts[:] = [0] * len(point.bucket_counts)
        if point.HasField("sum"):
            marker.sum = 0
    elif data_type is DataType.SUMMARY:
        for quantile in point.quantile_values:
            marker.quantile_values.add(quantile=quantile.quantile)
    elif data_type is DataType.EXPONENTIAL_HISTOGRAM:
        marker.scale = point.scale
        for marker_buckets, buckets in ((marker.positive, point.positive), (marker.negative, point.negative)):
            marker_buckets.offset = buckets.offset
            marker_buckets.bucket_counts[:] = [0] * len(buckets.bucket_counts)
    return bytes(marker.SerializeToString())


def _build_marker_batch(batch: Batch, ended_rows: Sequence[_EndedRow]) -> Batch:
    rows, previous_attribute_sets = zip(*sorted(ended_rows, key=itemgetter(0)), strict=True)
    metrics = tuple(map(batch.series_set.metrics.__getitem__, rows))
    bodies = None
    if not all(metric.data_type.is_number for metric in metrics):
        input_bodies = batch.get_bodies().select_rows(rows).to_bytes()
        data_types = [metric.data_type for metric in metrics]
        bodies = PointBodies.from_bytes(list(map(_build_marker_body, data_types, input_bodies, strict=True)))
    return Batch.from_columns(
        SeriesSet(batch.series_set.resource, metrics, previous_attribute_sets),
        np.array(batch.timestamps_ns, np.uint64).take(rows),
        np.full(len(rows), NO_RECORDED_VALUE),
        bodies,
    )


def _group_rows(batch: Batch) -> list[tuple[int, dict[AttributeSet, list[int]]]]:
    """Return each timestamp in ascending order, with the rows of each attribute set that has it."""
    groups: dict[int, dict[AttributeSet, list[int]]] = {
        time_ns: defaultdict(list) for time_ns in batch.distinct_timestamps_ns
    }
    for row, time_ns, attribute_set in zip(count(), batch.timestamps_ns, batch.series_set.attribute_sets):
        groups[time_ns][attribute_set].append(row)
    return list(groups.items())


class StaleMarkerTracker:
    def __init__(self, versions: MutableMapping[bytes, Sequence[LabelVersion]]) -> None:
        self._versions_by_identity = versions
        self._start_ns = 0
        self._current_versions_key = CacheKey[Sequence[LabelVersion] | None]()
        """The versions that cover all tracked rows of a series set, or None if some rows have none."""
        self._unchecked_digests: list[bytes] = []
        """The identities that the eviction in progress has yet to compare with `_idle_before_ns`."""
        self._idle_before_ns = 0

    def find_ended_series(self, batch: Batch, arrival_ns: int) -> list[Batch]:
        """Return the stale markers of the series that `batch` supersedes. Export them after `batch`."""
        if self._unchecked_digests:
            # A point adds at most one identity, so the eviction keeps up with any input.
            self._continue_eviction(min(len(batch), _MAX_CHECKS_PER_EVICTION))
        versions = batch.series_set.cache.get(self._current_versions_key)
        if versions is None:
            return self._update_identities(batch, arrival_ns)
        for version in versions:
            if version.is_replaced:
                return self._update_identities(batch, arrival_ns)
        time_ns = min(batch.distinct_timestamps_ns[-1], arrival_ns)
        for version in versions:
            version.arrival_ns = arrival_ns
            if time_ns > version.time_ns:
                version.time_ns = time_ns
        return []

    def _update_identities(self, batch: Batch, arrival_ns: int) -> list[Batch]:
        series_set = batch.series_set
        if all(attribute_set.identity_attributes is None for attribute_set in set(series_set.attribute_sets)):
            series_set.cache[self._current_versions_key] = ()
            return []
        names_by_metric = {metric: _get_series_name(metric) for metric in set(series_set.metrics)}
        row_names = list(map(names_by_metric.__getitem__, series_set.metrics))
        resource_attributes = sorted(series_set.resource.attributes.items())
        resource_hash = hashlib.blake2b(repr(resource_attributes).encode(), digest_size=12)
        ended_rows: list[_EndedRow] = []
        versions: dict[LabelVersion, None] = {}
        is_covered = True
        for timestamp_ns, rows_by_attribute_set in _group_rows(batch):
            time_ns = min(timestamp_ns, arrival_ns)
            for attribute_set, rows in rows_by_attribute_set.items():
                if attribute_set.identity_attributes is None:
                    continue
                identity_hash = resource_hash.copy()
                identity_hash.update(attribute_set.identity_attributes)
                rows_by_name = {row_names[row]: row for row in rows}
                if version := self._update_versions(
                    identity_hash.digest(), attribute_set, rows_by_name, time_ns, arrival_ns, ended_rows
                ):
                    versions[version] = None
                else:
                    is_covered = False
        series_set.cache[self._current_versions_key] = tuple(versions) if is_covered else None
        return [_build_marker_batch(batch, ended_rows)] if ended_rows else []

    def _update_versions(
        self,
        identity_digest: bytes,
        attribute_set: AttributeSet,
        rows_by_name: Mapping[str, int],
        time_ns: int,
        arrival_ns: int,
        ended_rows: list[_EndedRow],
    ) -> LabelVersion | None:
        """Move the series in `rows_by_name` to `attribute_set`, and append those that end to `ended_rows`.

        Return the version that now covers all those series, or None if there is none.
        """
        versions = self._versions_by_identity.get(identity_digest, ())
        if not versions and len(self._versions_by_identity) >= _MAX_IDENTITIES:
            return None
        names = frozenset(rows_by_name)
        other_versions = []
        current_version = None
        for version in versions:
            if b"".join((version.own_attributes, *version.shared_attributes)) == attribute_set.encoded:
                # This frees a copy of the same bytes.
                version.own_attributes = attribute_set.own_attributes
                version.shared_attributes = attribute_set.shared_attributes
                current_version = version
                continue
            common_names = version.names & names
            if common_names and time_ns > version.time_ns:
                previous_attribute_set = AttributeSet(
                    version.own_attributes,
                    attribute_set.field_number,
                    attribute_set.identity_attributes,
                    shared_attributes=version.shared_attributes,
                    is_superseded=True,
                )
                ended_rows += [(rows_by_name[name], previous_attribute_set) for name in common_names]
                if remaining_names := version.names - common_names:
                    other_versions.append(msgspec.structs.replace(version, names=remaining_names))
                version.is_replaced = True
            else:
                names -= common_names  # These samples are out of order, so the newer version stays current.
                other_versions.append(version)
        if not names:
            return None
        if current_version is None:
            current_version = LabelVersion(
                attribute_set.own_attributes,
                names,
                time_ns,
                arrival_ns,
                False,
                attribute_set.shared_attributes,
            )
            self._versions_by_identity[identity_digest] = (*other_versions, current_version)
        else:
            current_version.time_ns = max(time_ns, current_version.time_ns)
            current_version.arrival_ns = arrival_ns
            if not names <= current_version.names:
                current_version.names = _intern_value(current_version.names | names)
                self._versions_by_identity[identity_digest] = (*other_versions, current_version)
        return current_version if len(names) == len(rows_by_name) else None

    def evict_idle(self, now_ns: int) -> None:
        """Start to delete the versions of idle series. Each later batch continues the work.

        Time before the first call does not count as idle time.
        """
        self._start_ns = self._start_ns or now_ns
        self._idle_before_ns = now_ns - _IDLE_TIMEOUT_NS
        if self._start_ns < self._idle_before_ns:
            self._unchecked_digests = self._unchecked_digests or list(self._versions_by_identity)
            self._continue_eviction(_MAX_CHECKS_PER_EVICTION)

    def _continue_eviction(self, check_count: int) -> None:
        for identity_digest in self._unchecked_digests[-check_count:]:
            versions = self._versions_by_identity[identity_digest]
            if max(map(_get_arrival_ns, versions)) < self._idle_before_ns:
                for version in versions:
                    version.is_replaced = True
                del self._versions_by_identity[identity_digest]
        del self._unchecked_digests[-check_count:]
