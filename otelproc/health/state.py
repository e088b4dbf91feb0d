"""The checkpointed health state of each GPU and node: check levels and active findings.

The structs and tuples are stored by position, so their fields must not be reordered. The times that
change with every scrape are stored in tables, and are copied to these structs when a rule needs them.
"""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from operator import attrgetter
from sys import intern
from typing import Any, NamedTuple

import msgspec

from otelproc.health.results import CRITICAL, OK, UNKNOWN, WARNING, CheckResult
from otelproc.pdata.batch import AttributePairs
from otelproc.pdata.interning import create_interner

SAME_SCRAPE_SECONDS = 0.5
"""Samples whose timestamps differ by at most this much belong to one scrape."""
NO_ROW = -1
_REPLACED_EXPORTER_SECONDS = 1800
_get_previous_sample_time = attrgetter("previous_sample_time_seconds")
_EMPTY_MAPPING: Mapping[str, Any] = {}
intern_job_set = create_interner()


@lru_cache(maxsize=256)
def _build_shared_mapping(
    items: tuple[tuple[str, Hashable], ...], value_types: Hashable
) -> Mapping[str, Any]:
    """`value_types` is part of the cache key, because 0 equals 0.0, and a level must remain an integer."""
    return dict(items)


def intern_mapping[Value: Hashable](mapping: Mapping[str, Value]) -> Mapping[str, Value]:
    """Return an equal mapping that other GPUs share, and that must therefore never be modified."""
    return _build_shared_mapping(tuple(mapping.items()), tuple(map(type, mapping.values())))


def _replace_entry[Value](mapping: Mapping[str, Value], key: str, value: Value | None) -> Mapping[str, Value]:
    """Return `mapping` with `value` under `key`, or without `key` if `value` is None."""
    if value is not None:
        return {**mapping, key: value}
    if key not in mapping:
        return mapping
    return {name: entry for name, entry in mapping.items() if name != key} or _get_empty_mapping()


def _get_empty_mapping() -> Mapping[str, Any]:
    return _EMPTY_MAPPING


class JobSet(NamedTuple):
    """The jobs to which a GPU is allocated."""

    jobs: tuple[tuple[str, str], ...] = ()
    """The id and the username of each job."""
    attributes: AttributePairs = ()
    """The attributes that the slurm processor adds to the GPU's points."""
    gpu_state: str = "unknown"


class Finding(msgspec.Struct, array_like=True, gc=False):
    """A check's active warning or critical condition."""

    level: int
    message: str
    start_time_seconds: float
    affected_jobs: JobSet
    expiry_time_seconds: float = 0
    """The time at which the finding of an event ends. It is 0 for other findings."""


class EntityHealth(msgspec.Struct, array_like=True, gc=False):
    """The check state of a GPU or a slice, or of the node itself if `name` is empty.

    The mappings are replaced instead of modified, so that GPUs can share equal ones.
    """

    name: str = ""
    slice: str = ""
    hardware_id: str = ""
    """The GPU's UUID or serial number."""
    profile_name: str = ""
    model: str = ""
    driver_version: str = ""
    last_sample_time_seconds: float = 0
    previous_sample_time_seconds: float = 0
    job_set: JobSet = JobSet()
    previous_job_set: JobSet = JobSet()
    last_nonempty_job_set: JobSet = JobSet()
    """The jobs of the GPU's most recent allocation, however old it is."""
    levels: Mapping[str, int] = msgspec.field(default_factory=_get_empty_mapping)
    """The level of each check. Checks whose level is UNKNOWN are omitted."""
    active_findings: Mapping[str, Finding] = msgspec.field(default_factory=_get_empty_mapping)
    pending_since_seconds: Mapping[str, float] = msgspec.field(default_factory=_get_empty_mapping)
    """The time at which each check with a `pending_seconds` began to fail."""
    rule_state: Mapping[str, float] = msgspec.field(default_factory=_get_empty_mapping)
    vendor: str = ""
    row: int = NO_ROW
    """The GPU's row in the table of sample times."""

    def __post_init__(self) -> None:
        """Share equal fields with other GPUs, which a decoded instance would not."""
        self.levels = intern_mapping(self.levels)
        self.pending_since_seconds = intern_mapping(self.pending_since_seconds)
        self.active_findings = self.active_findings or _EMPTY_MAPPING
        self.rule_state = intern_mapping(self.rule_state)
        self.job_set = intern_job_set(self.job_set)
        self.previous_job_set = intern_job_set(self.previous_job_set)
        self.last_nonempty_job_set = intern_job_set(self.last_nonempty_job_set)
        self.profile_name = intern(self.profile_name)
        self.model = intern(self.model)
        self.driver_version = intern(self.driver_version)
        self.vendor = intern(self.vendor)

    @property
    def label(self) -> str:
        return "/".join(filter(None, (self.name, self.slice)))

    def delete_check(self, check_name: str) -> None:
        self.levels = _replace_entry(self.levels, check_name, None)
        self.active_findings = _replace_entry(self.active_findings, check_name, None)
        self._set_pending_since(check_name, None)

    def _set_pending_since(self, check_name: str, time_seconds: float | None) -> None:
        self.pending_since_seconds = _replace_entry(self.pending_since_seconds, check_name, time_seconds)

    def get_affected_jobs(self) -> JobSet:
        """Return the jobs of the last two samples, because a fault often ends the job that it affects."""
        if not self.previous_sample_time_seconds:
            return JobSet()
        current_jobs = self.job_set.jobs
        previous_jobs = self.previous_job_set.jobs
        if current_jobs and previous_jobs and current_jobs != previous_jobs:
            return JobSet(tuple(dict.fromkeys((*previous_jobs, *current_jobs))))
        return self.job_set if current_jobs else self.previous_job_set

    def apply_result(
        self, check_name: str, result: CheckResult, time_seconds: float, affected_jobs: JobSet | None = None
    ) -> bool:
        """Apply `result` to a check. Return True if the level changed or a new XID occurred.

        `affected_jobs` is for a new finding. By default it is derived from this entity's job sets.
        """
        level, message, pending_seconds, keep_firing_seconds = result
        finding = self.active_findings.get(check_name)
        previous_level = self.levels.get(check_name, UNKNOWN)
        is_failing = level in (WARNING, CRITICAL)
        is_event = keep_firing_seconds != 0
        if finding and time_seconds < finding.expiry_time_seconds:
            # An unexpired event ends only with an OK event, an event of its own level, or a higher level.
            is_reset = level == OK and is_event
            is_superseded = is_failing and (level >= finding.level if is_event else level > finding.level)
            if not (is_reset or is_superseded):
                return False
        if not (is_failing and pending_seconds):
            self._set_pending_since(check_name, None)
        elif not finding:
            failing_since_seconds = self.pending_since_seconds.get(check_name, time_seconds)
            self._set_pending_since(check_name, failing_since_seconds)
            if time_seconds - failing_since_seconds < pending_seconds:
                level = OK
                is_failing = False
        if not is_failing:
            self.active_findings = _replace_entry(self.active_findings, check_name, None)
        elif finding and level == previous_level and not is_event:
            finding.message = message
            finding.expiry_time_seconds = 0
        else:
            if affected_jobs is None:
                includes_previous_jobs = is_event or not (self.job_set.jobs or pending_seconds)
                affected_jobs = self.get_affected_jobs() if includes_previous_jobs else self.job_set
            expiry_seconds = time_seconds + keep_firing_seconds if is_event else 0
            new_finding = Finding(level, message, time_seconds, affected_jobs, expiry_seconds)
            self.active_findings = _replace_entry(self.active_findings, check_name, new_finding)
        if level != previous_level:
            stored_level = None if level == UNKNOWN else level
            self.levels = intern_mapping(_replace_entry(self.levels, check_name, stored_level))
        return level != previous_level or (check_name == "xid" and is_failing)


class NodeHealth(msgspec.Struct, array_like=True, gc=False):
    """The check state of one node and its GPUs."""

    node_entity: EntityHealth = msgspec.field(default_factory=EntityHealth)
    gpus: dict[tuple[str, str], EntityHealth] = {}
    last_arrival_time_seconds: float = 0
    """The time at which the node's last GPU sample arrived."""
    last_maintenance_time_seconds: float = 0
    """The last time at which the node's Slurm state explained an absence of samples."""
    input_times_seconds: dict[tuple[bool, str], tuple[float, float]] = {}
    """The times of each check's previous and last input. A key is (is a GPU check, check name)."""
    boot_time_seconds: float = 0
    row: int = NO_ROW
    """The node's row in the table of arrival and input times."""

    def list_entities(self) -> list[EntityHealth]:
        return [self.node_entity, *self.gpus.values()]

    def list_reporting_gpus(self) -> list[EntityHealth]:
        """Return the GPUs, except those that were absent from their exporter's last two scrapes."""
        gpus = self.gpus.values()
        # The newest time of each exporter is inserted last.
        previous_scrape_seconds = {
            gpu.profile_name: gpu.previous_sample_time_seconds
            for gpu in sorted(gpus, key=_get_previous_sample_time)
        }
        reporting_gpus = [
            gpu
            for gpu in gpus
            if gpu.last_sample_time_seconds > previous_scrape_seconds[gpu.profile_name] - SAME_SCRAPE_SECONDS
        ]
        if len(previous_scrape_seconds) > 1:
            # The GPUs of an exporter that was replaced by another must not count as reporting indefinitely.
            cutoff_seconds = max(previous_scrape_seconds.values()) - _REPLACED_EXPORTER_SECONDS
            reporting_gpus = [
                gpu
                for gpu in reporting_gpus
                if gpu.last_sample_time_seconds > cutoff_seconds or self._has_single_exporter(gpu)
            ]
        sliced_names = {gpu.name for gpu in reporting_gpus if gpu.slice}
        if not sliced_names:
            return reporting_gpus
        return [gpu for gpu in reporting_gpus if gpu.slice or gpu.name not in sliced_names]

    def _has_single_exporter(self, gpu: EntityHealth) -> bool:
        """Return whether only the exporter of `gpu` reports GPUs of that vendor."""
        return all(
            other_gpu.profile_name == gpu.profile_name
            for other_gpu in self.gpus.values()
            if other_gpu.vendor == gpu.vendor
        )
