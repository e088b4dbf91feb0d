"""The state that both Prometheus exporters need: delta totals, and the reporting of dropped samples."""

from otelproc.component import Context, SeriesSet
from otelproc.prometheus.deltas import DeltaAccumulator
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.storage.map_names import MapName

_LOG_MESSAGES_BY_REASON = {
    "in_future": "dropped samples whose timestamps are in the future; check the node's clock",
    "no_timestamp": "dropped samples that have no timestamp",
    "not_newer": (
        "dropped samples that are not newer than the previous sample of their series; "
        "the sender repeated them or sent them out of order"
    ),
    "duplicate": "dropped samples that have the same name, labels and timestamp as another sample",
    "untranslatable": "dropped points whose name, scale or buckets Prometheus cannot represent",
    "over_limit": "dropped samples of new series because the limit is reached; increase max_label_sets",
}
_NODE_ATTRIBUTES = ("slurm_node", "Hostname", "hostname", "host.name", "service.instance.id", "service.name")
_EVICTION_INTERVAL_NS = 120 * NS_PER_SECOND
_STARTUP_GRACE_NS = 480 * NS_PER_SECOND
"""Delays the first eviction, because after a long outage every series is idle until its sender reconnects."""


def _find_node_name(series_set: SeriesSet) -> str:
    """Return the node name for a log message, or "" if no attribute provides one."""
    longest_set = max(series_set.attribute_sets[:64], key=lambda attribute_set: len(attribute_set.encoded))
    attributes = {**series_set.resource.attributes, **longest_set.to_dict()}
    return next(filter(None, map(attributes.get, _NODE_ATTRIBUTES)), "")


class TranslationState:
    def __init__(self, context: Context, max_delta_series: int) -> None:
        self._context = context
        totals = context.open_persistent_map(MapName.DELTA_TOTALS, bytes, tuple[int, bytes])
        self.delta_accumulator = DeltaAccumulator(totals, max_delta_series)
        self._first_eviction_ns = context.clock.read_ns() + _STARTUP_GRACE_NS + _EVICTION_INTERVAL_NS
        self._next_eviction_ns = self._first_eviction_ns

    def record_added_points(self, point_count: int) -> None:
        self._context.record_added_points(point_count)

    def record_dropped_points(self, point_count: int, reason: str, series_set: SeriesSet) -> None:
        self._context.record_dropped_points(point_count, reason)
        self._context.log.warning(
            _LOG_MESSAGES_BY_REASON[reason],
            node=_find_node_name(series_set)[:100],
            metric=series_set.metrics[0].name[:100],
        )

    def is_startup_over(self, now_ns: int) -> bool:
        return now_ns >= self._first_eviction_ns

    def evict_idle_if_due(self, now_ns: int) -> bool:
        """Evict idle delta totals if the eviction interval has elapsed, and return True if it has."""
        if now_ns < self._next_eviction_ns:
            return False
        self._next_eviction_ns = now_ns + _EVICTION_INTERVAL_NS
        self.delta_accumulator.evict_idle(now_ns)
        return True
