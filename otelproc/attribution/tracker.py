"""Convert successive polls into allocation intervals: runs that started, ended or were not observed."""

from collections.abc import Collection, Iterable, Mapping

import msgspec

from otelproc.attribution.allocation_index import IN_MEMORY_RETENTION_NS, AllocationIndex
from otelproc.attribution.intervals import ALL_NODES, AllocationInterval
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm import hostlist
from otelproc.slurm.gres import GpuShares, get_gres_by_host, parse_gpu_shares
from otelproc.slurm.model import OPEN_ENDED, JobPhase, JobRecord, JobRun, PollResult, SlurmNode, expand_nodes
from otelproc.slurm.node_registry import NodeRegistry

_MAX_CLOCK_SKEW_NS = 60 * NS_PER_SECOND
_MAX_END_ERROR_NS = 30 * NS_PER_SECOND
_NO_GPUS: GpuShares = {}


class _OpenRun(msgspec.Struct, gc=False):
    run: JobRun
    intervals: list[AllocationInterval]
    allocation_fields: tuple[str, tuple[str, ...], GpuShares | None] | None = None
    """The `nodes`, `gres_detail` and `gpu_shares` of the record from which `intervals` were computed."""
    job: JobRecord | None = None
    """The latest record of the job."""


def _expand_nodes(nodes: str) -> list[str]:
    """Return the names in the hostlist `nodes`, or [ALL_NODES] if it is empty or invalid."""
    try:
        return expand_nodes(nodes) or [ALL_NODES]
    except hostlist.HostlistError:
        return [ALL_NODES]


def _is_requeuing(job: JobRecord, poll: PollResult) -> bool:
    """Return True if `job` is being requeued, in which case its times are estimates for its next run."""
    return (
        job.phase is JobPhase.COMPLETING
        and job.run.restart > 0
        and job.end_seconds * NS_PER_SECOND > poll.end_ns + NS_PER_SECOND
    )


class AllocationTracker:
    def __init__(
        self, allocation_index: AllocationIndex, node_registry: NodeRegistry, min_job_age_ns: int
    ) -> None:
        self._allocation_index = allocation_index
        self._node_registry = node_registry
        self._min_job_age_ns = min_job_age_ns
        self._open_runs: dict[int, _OpenRun] = {}
        self._closed_runs: dict[tuple[int, int], tuple[JobRun, int]] = {}
        """Recently ended runs by (job ID, start), each with the end_ns up to which intervals cover it."""
        self._requeues: set[tuple[int, int]] = set()
        """The (job ID, restart count) of each requeued job in the last poll."""
        self._previous_poll_ns = 0
        self.runs_with_unknown_end: list[JobRun] = []
        """The runs that the last poll closed, and that may have continued for over _MAX_END_ERROR_NS."""
        for interval in allocation_index.iter_intervals():
            if interval.run and interval.end_ns == OPEN_ENDED:
                open_run = self._open_runs.setdefault(interval.run.job_id, _OpenRun(interval.run, []))
                open_run.intervals.append(interval)
            elif interval.run:
                self._record_closed_run(interval.run, interval.end_ns)

    def apply_poll(self, poll: PollResult) -> None:
        self.runs_with_unknown_end = []
        allocation_index = self._allocation_index
        if poll.start_ns < allocation_index.watermark_ns - NS_PER_SECOND:
            allocation_index.rewind_watermark(poll.start_ns - self._min_job_age_ns - 1)
        self._previous_poll_ns = allocation_index.watermark_ns or poll.start_ns - self._min_job_age_ns
        self._record_poll_uncertainty(poll)
        self._apply_job_records(poll)
        cutoff_ns = self._previous_poll_ns - IN_MEMORY_RETENTION_NS
        self._closed_runs = {
            key: (run, end_ns) for key, (run, end_ns) in self._closed_runs.items() if end_ns > cutoff_ns
        }
        allocation_index.advance_watermark(poll.start_ns)

    def _record_poll_uncertainty(self, poll: PollResult) -> None:
        """Record the periods and GPUs for which the job list of `poll` may be incomplete."""
        add_uncertain_interval = self._allocation_index.add_uncertain_interval
        previous_poll_ns = self._previous_poll_ns
        if not self._allocation_index.watermark_ns:
            add_uncertain_interval(ALL_NODES, None, 0, previous_poll_ns, "outside_history")
        elif poll.start_ns - previous_poll_ns > self._min_job_age_ns:
            add_uncertain_interval(ALL_NODES, None, previous_poll_ns + 1, poll.start_ns, "gap_between_polls")
        for nodes, gpus, reason in poll.uncertain_allocations:
            for node in _expand_nodes(nodes):
                add_uncertain_interval(node, gpus, previous_poll_ns + 1, poll.start_ns + 1, reason)

    def _apply_job_records(self, poll: PollResult) -> None:
        unmatched_runs = self._open_runs
        previous_requeues = self._requeues
        self._open_runs = {}
        self._requeues = set()
        ended_runs: list[tuple[_OpenRun, JobRecord]] = []
        unallocated_jobs: list[JobRecord] = []
        for job in poll.jobs:
            run = job.run
            open_run = unmatched_runs.pop(run.job_id, None)
            if run.restart:
                self._record_requeue(job, open_run, previous_requeues, poll)
            if job.phase is not JobPhase.ALLOCATED:
                unallocated_jobs.append(job)
            elif open_run and open_run.run.start == run.start:
                self._update_run(open_run, job, poll)
                continue
            elif run.job_id not in self._open_runs:
                self._open_run(job)
            if open_run:
                ended_runs.append((open_run, job))

        # Runs are closed after the new ones are opened, because an end time can depend on a successor.
        for open_run, job in ended_runs:
            self._close_run(open_run, self._find_end_ns(open_run, job, poll), poll)
        for open_run in unmatched_runs.values():
            self._close_run(open_run, None, poll)
        for job in unallocated_jobs:
            has_run = job.phase is not JobPhase.PENDING and job.nodes and job.run.start
            if has_run and not _is_requeuing(job, poll):
                self._record_unobserved_job(job, poll)

    def _record_requeue(
        self,
        job: JobRecord,
        open_run: _OpenRun | None,
        previous_requeues: Collection[tuple[int, int]],
        poll: PollResult,
    ) -> None:
        requeue = (job.run.job_id, job.run.restart)
        self._requeues.add(requeue)
        was_previous_run_observed = open_run and open_run.run.restart >= job.run.restart - 1
        if was_previous_run_observed or requeue in previous_requeues or job.is_cpu_only:
            return
        # A run started and ended between two polls, and the requeue erased its node list.
        if _is_requeuing(job, poll):
            end_ns = poll.start_ns + 1
        else:
            end_ns = min((job.submit_seconds + 1) * NS_PER_SECOND, poll.end_ns)
        self._allocation_index.add_uncertain_interval(
            ALL_NODES, None, self._previous_poll_ns + 1, end_ns, "job_not_seen"
        )

    def _resolve_gpus_by_node(
        self, job: JobRecord, previous_gpus_by_node: Mapping[str, GpuShares | None]
    ) -> dict[str, GpuShares | None]:
        """Return the GPUs of `job` on each of its nodes, with None where they are unknown.

        `previous_gpus_by_node` is from the last poll. Shrinking a job does not move its remaining GPUs.
        """
        if job.gpu_shares or (job.gpu_shares is not None and not self._node_registry.is_unmanaged(job.nodes)):
            return {job.nodes: job.gpu_shares}
        nodes = _expand_nodes(job.nodes)
        if nodes == [ALL_NODES]:
            return {ALL_NODES: None}
        for node in nodes:
            if node not in self._node_registry.nodes:
                self._node_registry.add_node(SlurmNode(node))
        if not (job.gres_detail or job.has_gpus):
            return {node: self._get_whole_node_gpus(job, node) for node in nodes}
        gres_by_node = get_gres_by_host(job, nodes)
        if gres_by_node is None:
            return {node: previous_gpus_by_node.get(node) if job.resize_seconds else None for node in nodes}
        gpus_by_node = {}
        for node, gres_entry in gres_by_node.items():
            if gres_entry:
                gpus_by_node[node] = parse_gpu_shares(gres_entry, self._node_registry.get_node_gres(node))
            else:
                gpus_by_node[node] = self._get_whole_node_gpus(job, node)
        return gpus_by_node

    def _get_whole_node_gpus(self, job: JobRecord, node: str) -> GpuShares:
        """On a node with no GPU GRES, a job holds all the GPUs unless it leaves CPUs for other jobs."""
        gpu_count = self._node_registry.observed_gpu_counts.get(node, 0)
        if not (gpu_count and self._node_registry.is_unmanaged(node)):
            return _NO_GPUS
        if not job.is_exclusive and 0 < job.cpus_per_node < self._node_registry.nodes[node].cpu_count:
            return _NO_GPUS
        return dict.fromkeys(range(gpu_count), 1.0)

    def _extend_to_observed_gpus(self, interval: AllocationInterval, job: JobRecord) -> None:
        gpus = self._get_whole_node_gpus(job, interval.node)
        if interval.gpus is not None and len(gpus) > len(interval.gpus) and not job.gpu_shares:
            self._allocation_index.set_gpus(interval, gpus)

    def update_gpu_count(self, node: str) -> None:
        """Extend the open intervals of `node`, which has no GPU GRES, to the GPUs that its samples show."""
        for interval in self._allocation_index.get_intervals(node):
            if interval.run and interval.end_ns == OPEN_ENDED:
                open_run = self._open_runs.get(interval.run.job_id)
                if open_run and open_run.job:
                    self._extend_to_observed_gpus(interval, open_run.job)

    def _open_interval(
        self, node: str, run: JobRun, gpus: GpuShares | None, start_ns: int
    ) -> AllocationInterval:
        unknown_reason = "job_not_placed" if gpus is None else ""
        return self._allocation_index.add_interval(node, run, gpus, start_ns, OPEN_ENDED, unknown_reason)

    def _open_run(self, job: JobRecord) -> None:
        job_start_ns = job.observed_start_ns or job.run.start * NS_PER_SECOND
        # A run that was missing from a poll keeps its original attributes, and resumes where it was closed.
        run, start_ns = self._closed_runs.get((job.run.job_id, job.run.start), (job.run, job_start_ns))
        if job.resize_seconds > run.start:
            # The job released GPUs before it was first observed, and its record does not show which.
            self._allocation_index.add_uncertain_interval(
                ALL_NODES,
                None,
                max(start_ns, self._previous_poll_ns),
                job.resize_seconds * NS_PER_SECOND,
                "job_not_seen",
            )
        gpus_by_node = self._resolve_gpus_by_node(job, {})
        intervals = [self._open_interval(node, run, gpus, start_ns) for node, gpus in gpus_by_node.items()]
        allocation_fields = (job.nodes, job.gres_detail, job.gpu_shares)
        self._open_runs[run.job_id] = _OpenRun(run, intervals, allocation_fields, job)

    def _update_run(self, open_run: _OpenRun, job: JobRecord, poll: PollResult) -> None:
        self._open_runs[job.run.job_id] = open_run
        open_run.job = job
        allocation_fields = (job.nodes, job.gres_detail, job.gpu_shares)
        if open_run.allocation_fields != allocation_fields:
            open_run.allocation_fields = allocation_fields
            self._replace_changed_intervals(open_run, job, poll)

    def _replace_changed_intervals(self, open_run: _OpenRun, job: JobRecord, poll: PollResult) -> None:
        previous_gpus_by_node = {interval.node: interval.gpus for interval in open_run.intervals}
        gpus_by_node = self._resolve_gpus_by_node(job, previous_gpus_by_node)
        for interval in open_run.intervals:
            self._extend_to_observed_gpus(interval, job)
        if all(gpus_by_node.get(interval.node, ()) == interval.gpus for interval in open_run.intervals) and (
            gpus_by_node.keys() == previous_gpus_by_node.keys()
        ):
            return  # This is the case for nearly every run at the first poll after a restart.
        changed_intervals = {
            interval.node: interval
            for interval in open_run.intervals
            if interval.node not in gpus_by_node or gpus_by_node[interval.node] != interval.gpus
        }
        open_run.intervals = [
            interval for interval in open_run.intervals if interval.node not in changed_intervals
        ]
        unchanged_nodes = {interval.node for interval in open_run.intervals}

        # The resize time dates this change only if it is recent and follows the intervals that it ends.
        resize_ns = job.resize_seconds * NS_PER_SECOND
        is_change_time_known = resize_ns > self._previous_poll_ns - _MAX_CLOCK_SKEW_NS and all(
            resize_ns > interval.start_ns for interval in changed_intervals.values()
        )
        change_ns = resize_ns if is_change_time_known else self._previous_poll_ns + 1
        for interval in changed_intervals.values():
            self._allocation_index.end_interval(interval, change_ns)
            if not is_change_time_known:
                self._allocation_index.add_uncertain_interval(
                    interval.node, interval.gpus, interval.end_ns, poll.start_ns, "job_end_unknown"
                )
        for node, gpus in gpus_by_node.items():
            if node in unchanged_nodes:
                continue
            previous_interval = changed_intervals.get(node)
            previous_gpus = (previous_interval and previous_interval.gpus) or _NO_GPUS
            may_have_new_gpus = gpus is None or not gpus.keys() <= previous_gpus.keys()
            start_ns = change_ns
            if may_have_new_gpus and not is_change_time_known:
                self._allocation_index.add_uncertain_interval(
                    node, gpus, change_ns, poll.start_ns, "job_not_placed"
                )
                start_ns = poll.start_ns
            open_run.intervals.append(self._open_interval(node, open_run.run, gpus, start_ns))

    def _find_end_ns(self, open_run: _OpenRun, job: JobRecord, poll: PollResult) -> int | None:
        """Return the end time of `open_run`, or None if the current record `job` does not determine it."""
        ended_run = open_run.run
        is_same_run = job.run.start == ended_run.start
        if job.observed_end_ns and is_same_run:
            return job.observed_end_ns
        # For a job that is canceled while suspended, Slurm reports the suspend time as the end time.
        if _is_requeuing(job, poll) or job.end_seconds == job.suspend_seconds != 0:
            return None
        max_end_seconds = (poll.end_ns + _MAX_CLOCK_SKEW_NS) // NS_PER_SECOND
        if is_same_run and ended_run.start <= job.end_seconds <= max_end_seconds:
            return job.end_seconds * NS_PER_SECOND
        if job.run.restart == ended_run.restart + 1 and job.submit_seconds > ended_run.start:
            # A requeue sets SubmitTime after the epilog, so the next job on these GPUs may start earlier.
            return min([job.submit_seconds * NS_PER_SECOND, *self._iter_successor_start_times(open_run)])
        if (
            job.run.restart == ended_run.restart
            and job.phase is not JobPhase.PENDING
            and job.submit_seconds <= ended_run.start < job.run.start
        ):
            # Slurm resets the start time of a job once its nodes have booted.
            return job.run.start * NS_PER_SECOND
        return None

    def _iter_successor_start_times(self, open_run: _OpenRun) -> Iterable[int]:
        """Yield the `start_ns` of each later interval on a GPU that `open_run` held exclusively."""
        for interval in open_run.intervals:
            exclusive_indices = {index for index, share in (interval.gpus or {}).items() if share == 1}
            for other_interval in self._allocation_index.get_intervals(interval.node):
                if (
                    not other_interval.unknown_reason
                    and other_interval.start_ns > interval.start_ns
                    and not exclusive_indices.isdisjoint(other_interval.gpus or ())
                ):
                    yield other_interval.start_ns

    def _close_run(self, open_run: _OpenRun, reported_end_ns: int | None, poll: PollResult) -> None:
        """If `reported_end_ns` is None, the GPUs are unknown from the previous poll until `poll`."""
        end_ns = self._previous_poll_ns + 1 if reported_end_ns is None else reported_end_ns
        for interval in open_run.intervals:
            self._allocation_index.end_interval(interval, end_ns)
            if reported_end_ns is None:
                self._allocation_index.add_uncertain_interval(
                    interval.node, interval.gpus, end_ns, poll.start_ns, "job_end_unknown"
                )
        if reported_end_ns is None and poll.start_ns - end_ns > _MAX_END_ERROR_NS:
            self.runs_with_unknown_end.append(open_run.run)
        self._record_closed_run(open_run.run, end_ns)

    def _record_unobserved_job(self, job: JobRecord, poll: PollResult) -> None:
        """Add intervals for the period of a finished job in which no poll observed it running."""
        run, recorded_end_ns = self._closed_runs.get((job.run.job_id, job.run.start), (job.run, 0))
        if job.observed_end_ns:
            # The prolog and epilog hooks have recorded the GPUs and the exact times.
            start_ns = recorded_end_ns or job.observed_start_ns
            if job.observed_end_ns > start_ns:
                self._allocation_index.add_interval(
                    job.nodes, run, job.gpu_shares, start_ns, job.observed_end_ns
                )
                self._record_closed_run(run, job.observed_end_ns)
            return

        start_ns = recorded_end_ns or run.start * NS_PER_SECOND
        end_ns = min(job.end_seconds * NS_PER_SECOND or poll.start_ns, poll.end_ns + _MAX_CLOCK_SKEW_NS)
        if not recorded_end_ns:
            # Slurm's times are whole seconds, so a short job can have equal start and end times.
            end_ns = max(end_ns, start_ns + NS_PER_SECOND)
        if end_ns <= max(start_ns, self._previous_poll_ns - IN_MEMORY_RETENTION_NS):
            return
        for node in _expand_nodes(job.nodes):
            if job.is_cpu_only and not self._node_registry.is_unmanaged(node) and node != ALL_NODES:
                self._allocation_index.add_interval(node, run, _NO_GPUS, start_ns, end_ns)
            else:
                self._allocation_index.add_interval(node, run, None, start_ns, end_ns, "job_not_seen")
        self._record_closed_run(run, end_ns)

    def _record_closed_run(self, run: JobRun, end_ns: int) -> None:
        key = (run.job_id, run.start)
        _, recorded_end_ns = self._closed_runs.get(key, (run, 0))
        self._closed_runs[key] = (run, max(end_ns, recorded_end_ns))
