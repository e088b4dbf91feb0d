"""Check one node's device order against its GPUs' memory use, and infer the order from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec

from otelproc.attribution.intervals import AllocationInterval
from otelproc.attribution.mapping import evidence as order_evidence
from otelproc.attribution.mapping.evidence import END_WINDOW_NS, EXCLUSION_MARGIN, MemoryUse
from otelproc.attribution.mapping.memory_trackers import MemoryTrackers, TrackerState, Transition


class OrderEvidence(msgspec.Struct, array_like=True, gc=False):
    """The accumulated observations of a node. The fields are stored by position.

    Each list has one element for each of the node's GPUs.
    """

    penalties: list[list[int]] = []
    inferred_indices: list[int] = []
    is_contradicted: bool = False


class _Contradiction(NamedTuple):
    """A contradiction that later samples can retract, because the memory use may not be caused by a job."""

    gpu: int
    use: MemoryUse
    interval: AllocationInterval
    unused_gpus: Sequence[int]


class OrderChecker:
    """A `gpu` is an index into the members of the node's registry. There is one for each GRES index."""

    def __init__(
        self,
        evidence: OrderEvidence,
        trackers: MemoryTrackers,
        gpu_count: int,
        source_indices: Sequence[tuple[int, int]],
        is_assumed: bool,
        get_intervals: Callable[[int], Sequence[AllocationInterval] | None],
    ) -> None:
        """`source_indices` is the order to check, as pairs of a GPU and its GRES index.

        `get_intervals` returns the node's intervals since a time, or None if some are no longer in memory.
        """
        self._evidence = evidence
        self._trackers = trackers
        self._get_intervals = get_intervals
        self._source_indices = source_indices
        self._is_assumed = is_assumed
        self.tracker_rows = trackers.allocate_rows(gpu_count)
        self._uses: list[MemoryUse | None] = [None] * gpu_count
        """The latest period of use of each GPU, if its start was observed."""
        self._started_uses: list[tuple[int, MemoryUse]] = []
        self._finished_uses: list[tuple[int, MemoryUse]] = []
        self._tentative_contradiction: _Contradiction | None = None

    @property
    def has_pending_checks(self) -> bool:
        return bool(self._started_uses or self._finished_uses or self._tentative_contradiction)

    def _get_indices(self) -> Mapping[int, int]:
        return dict(enumerate(self._evidence.inferred_indices)) or dict(self._source_indices)

    def _get_tracker(self, gpu: int) -> TrackerState:
        return self._trackers.get_state(self.tracker_rows[gpu])

    def record_transition(self, transition: Transition) -> None:
        """Schedule a check of the use that started or ended."""
        gpu = self.tracker_rows.tolist().index(transition.tracker_row)
        use = self._uses[gpu]
        if not transition.is_continuous:
            use = None
        elif transition.is_in_use:
            use = MemoryUse(transition.earliest_ns, transition.time_ns)
            intervals = self._get_intervals(use.earliest_start_ns)
            if intervals is not None:
                held_mask = order_evidence.get_held_mask(
                    intervals, use.earliest_start_ns, use.latest_start_ns
                )
                use = use._replace(held_mask_at_start=held_mask)
                self._started_uses.append((gpu, use))
        elif use:
            use = use._replace(earliest_end_ns=transition.earliest_ns, latest_end_ns=transition.time_ns)
            self._finished_uses.append((gpu, use))
        self._uses[gpu] = use

    def run_checks(self, time_ns: int) -> None:
        """Run the pending checks for which the samples up to `time_ns` are sufficient."""
        # The samples of the other GPUs from the same scrape may arrive in later requests, so a check waits
        # for the next scrape.
        started_uses = self._started_uses
        self._started_uses = []
        for gpu, use in started_uses:
            if self._get_tracker(gpu).sample_ns == use.latest_start_ns:
                self._started_uses.append((gpu, use))
            elif self._uses[gpu] == use:
                self._check_start(gpu, use, time_ns)
        while self._finished_uses and time_ns > self._finished_uses[0][1].latest_end_ns + END_WINDOW_NS:
            self._check_finished_use(*self._finished_uses.pop(0))
        if self._tentative_contradiction and self._should_retract(self._tentative_contradiction, time_ns):
            self._tentative_contradiction = None
            self._evidence.is_contradicted = False

    def _check_start(self, gpu: int, use: MemoryUse, time_ns: int) -> None:
        """Contradict the order if a free GPU is used at the start of a job whose own GPU remains unused."""
        evidence = self._evidence
        indices = self._get_indices()
        if evidence.is_contradicted or not self._is_assumed or gpu not in indices:
            return
        intervals = self._get_intervals(use.earliest_start_ns) or ()
        held_mask = order_evidence.get_held_mask(intervals, use.earliest_start_ns, time_ns)
        started_free_gpus = [
            other_gpu
            for other_gpu, index in indices.items()
            if not (held_mask >> index) & 1 and self._has_started(other_gpu, use)
        ]
        candidates = []
        for interval in intervals:
            if order_evidence.matches_use_start(interval, use) and interval.end_ns > time_ns:
                unused_gpus = [
                    other_gpu
                    for other_gpu, index in indices.items()
                    if index in (interval.gpus or ()) and self._is_unused(other_gpu, use)
                ]
                if unused_gpus:
                    candidates.append(_Contradiction(gpu, use, interval, unused_gpus))
        # An active test uses all free GPUs, which are more than the new jobs could account for.
        unused_count = sum(len(candidate.unused_gpus) for candidate in candidates)
        if gpu in started_free_gpus and len(started_free_gpus) <= unused_count:
            self._tentative_contradiction = max(candidates, key=lambda candidate: candidate.interval.start_ns)
            evidence.is_contradicted = True
            # The order may have changed, so the earlier observations alone exclude nothing.
            evidence.penalties = [
                [min(penalty, EXCLUSION_MARGIN - 1) for penalty in penalties]
                for penalties in evidence.penalties
            ]

    def _has_started(self, gpu: int, use: MemoryUse) -> bool:
        """Return True if the current use of `gpu` started at about the same time as `use`."""
        current_use = self._uses[gpu]
        return (
            current_use is not None
            and current_use.latest_start_ns >= use.earliest_start_ns
            and self._get_tracker(gpu).is_in_use
        )

    def _is_unused(self, gpu: int, use: MemoryUse) -> bool:
        tracker = self._get_tracker(gpu)
        return not tracker.is_in_use and tracker.transition_ns <= use.latest_start_ns <= tracker.sample_ns

    def _should_retract(self, contradiction: _Contradiction, time_ns: int) -> bool:
        """Return True if the use outlasted the job, or if the job has since started to use its own GPUs."""
        max_release_ns = contradiction.interval.end_ns + 2 * order_evidence.RELEASE_DELAY_NS
        if self._uses[contradiction.gpu] == contradiction.use and time_ns > max_release_ns:
            return True
        if time_ns >= contradiction.interval.end_ns:
            return False
        if not all(self._get_tracker(gpu).is_in_use for gpu in contradiction.unused_gpus):
            return False
        # The use of the job's GPUs counts only if no other job could have caused it.
        intervals = self._get_intervals(time_ns) or ()
        other_intervals = [interval for interval in intervals if interval is not contradiction.interval]
        job_uses = filter(None, (self._uses[gpu] for gpu in contradiction.unused_gpus))
        return not any(
            order_evidence.matches_use_start(interval, use)
            for use in job_uses
            for interval in other_intervals
        )

    def _check_finished_use(self, gpu: int, use: MemoryUse) -> None:
        evidence = self._evidence
        contradiction = self._tentative_contradiction
        if (
            contradiction
            and contradiction.gpu == gpu
            and contradiction.use.earliest_start_ns == use.earliest_start_ns
            and contradiction.use.latest_start_ns == use.latest_start_ns
        ):
            self._tentative_contradiction = None
            evidence.is_contradicted = order_evidence.matches_use_end(contradiction.interval, use)
        intervals = self._get_intervals(use.earliest_end_ns - order_evidence.RELEASE_DELAY_NS) or ()
        if possible_indices := order_evidence.find_possible_indices(intervals, use):
            gpu_count = len(self._uses)
            evidence.penalties = evidence.penalties or [[0] * gpu_count for _ in range(gpu_count)]
            evidence.penalties[gpu] = order_evidence.add_observation(
                evidence.penalties[gpu], possible_indices
            )
        if evidence.penalties:
            self._update_conclusion()

    def _update_conclusion(self) -> None:
        evidence = self._evidence
        if assignment := order_evidence.find_unique_assignment(evidence.penalties):
            self._tentative_contradiction = None
            evidence.inferred_indices = assignment
            evidence.is_contradicted = False
            return
        # It takes one more observation to contradict a configured, discovered or inferred order.
        is_order_assumed = self._is_assumed and not evidence.inferred_indices
        margin = EXCLUSION_MARGIN - 1 if is_order_assumed else EXCLUSION_MARGIN
        indices = self._get_indices()
        for gpu, penalties in enumerate(evidence.penalties):
            if gpu in indices and penalties[indices[gpu]] >= margin:
                self._tentative_contradiction = None
                evidence.is_contradicted = True
