"""The periods from which the job history may lack runs or their ends."""

from collections.abc import MutableMapping

_MERGE_DISTANCE_SECONDS = 3600
"""Closer gaps are merged, which bounds their number at a site without slurmdbd."""

type Gap = tuple[float, float]


class HistoryGaps:
    def __init__(self, state: MutableMapping[str, list[Gap]], key: str) -> None:
        self._state = state
        self._key = key

    @property
    def is_initialized(self) -> bool:
        return self._key in self._state

    def list_gaps(self, since_seconds: float, until_seconds: float) -> list[Gap]:
        """Return the whole gaps that overlap the time range, in ascending order."""
        return [
            (start, end)
            for start, end in self._state.get(self._key, ())
            if start < until_seconds and end > since_seconds
        ]

    def add_gap(self, since_seconds: float, until_seconds: float) -> None:
        near_gaps = self.list_gaps(
            since_seconds - _MERGE_DISTANCE_SECONDS, until_seconds + _MERGE_DISTANCE_SECONDS
        )
        # The time before the history has another remedy than an outage, so it is not merged with one.
        near_gaps = [gap for gap in near_gaps if gap[0] or since_seconds <= gap[1]]
        starts, ends = zip((since_seconds, until_seconds), *near_gaps, strict=True)
        merged_gap = (min(starts), max(ends))
        if near_gaps != [merged_gap]:
            self._state[self._key] = sorted(
                set(self._state.get(self._key, ())).difference(near_gaps) | {merged_gap}
            )

    def remove_range(self, since_seconds: float, until_seconds: float) -> None:
        """Record that the history is complete in the time range."""
        if self.list_gaps(since_seconds, until_seconds):
            self._state[self._key] = [
                part
                for start, end in self._state[self._key]
                for part in ((start, min(end, since_seconds)), (max(start, until_seconds), end))
                if part[0] < part[1]
            ]
