"""The parameters of a report, which select the runs that it covers."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, Self

import msgspec

from otelproc.accounting import months, query_keys
from otelproc.slurm import hostlist
from otelproc.slurm.model import JOB_ATTRIBUTES, JobRun

_MAX_TIME_SECONDS = 2**33
_MAX_INT32 = 2**31 - 1


class Period(NamedTuple):
    """A part of a query's time range that has rows of its own."""

    month: str
    """YYYY-MM, or empty if the query does not group by month."""
    since: float
    until: float


class ReportQuery(msgspec.Struct, dict=True):
    """The field names are the query keys of the HTTP API. `since` and `until` are seconds since the epoch."""

    since: float = 0
    until: float = math.inf
    cluster: str = ""
    username: str = ""
    """A comma-separated list, as are `account` and `partition`."""
    account: str = ""
    partition: str = ""
    nodes: str = ""
    """A Slurm hostlist."""
    job: str = ""
    """A job id, an array job id, or ARRAY_TASK."""
    idle_for: float = 0
    """If not 0, select only the running jobs that have been idle for this many seconds."""
    for_action: bool = False
    """If true, the idle jobs will be cancelled, which requires a verified device order."""
    by: str = "user"
    """A comma-separated list of keys of GROUP_BY_FIELDS, or `run`."""
    limit: int = 0
    only: str | None = None
    """If set, the caller may see only the jobs of this user, and those of `only_accounts`."""
    only_accounts: tuple[str, ...] = ()
    qos: str = ""
    """A comma-separated list, as are the remaining fields."""
    state: str = ""
    sort: str = ""
    month_starts: str = ""
    """The starts of the caller's months, as Unix times. By default, this process's time zone applies."""
    timelines: bool = False
    """If true, each GPU row of the job report has the field `timeline`."""

    @classmethod
    def from_parameters(
        cls,
        parameters: Mapping[str, object],
        restricted_to_user: str | None = None,
        coordinated_accounts: tuple[str, ...] = (),
    ) -> Self:
        """Raise ValueError if a value in `parameters` is invalid."""
        query = msgspec.convert(
            {**parameters, "only": restricted_to_user, "only_accounts": coordinated_accounts},
            cls,
            strict=False,
        )
        # A coordinator may cancel others' jobs, so `--ids` lists them only if a filter asks for them.
        if query.for_action and not (query.account or query.username):
            query.only_accounts = ()
        if not 0 <= query.since < min(query.until, _MAX_TIME_SECONDS):
            raise ValueError(
                f"--since must come before --until and be a Unix time between 0 and {_MAX_TIME_SECONDS}, "
                f"got --since {query.since:.0f} and --until {query.until:.0f}"
            )
        if not 0 <= query.limit <= _MAX_INT32:
            raise ValueError(f"limit must be between 0 and {_MAX_INT32}, got {query.limit}")
        if not 0 <= query.idle_for < _MAX_INT32 + 1:
            raise ValueError(f"--idle-for must be between 0 and {_MAX_INT32} s, got {query.idle_for:g}")
        try:
            _ = query.hosts
        except hostlist.HostlistError as error:
            raise ValueError(f"--nodes: {error}") from None
        _ = query.periods, query.states, query.sort_keys
        return query

    @cached_property
    def group_fields(self) -> tuple[str, ...]:
        return () if self.by == "run" else query_keys.parse_group_fields(self.by)

    @cached_property
    def states(self) -> frozenset[str]:
        return query_keys.parse_states(self.state) if self.state else frozenset()

    @property
    def slurm_states(self) -> frozenset[str]:
        return self.states.difference(query_keys.RUN_STATES)

    @cached_property
    def sort_keys(self) -> list[query_keys.SortKey]:
        return query_keys.parse_sort_keys(self.sort) if self.sort else []

    @cached_property
    def periods(self) -> list[Period]:
        """The time range, split at the start of each month if the query groups by month."""
        if "month" not in self.group_fields:
            return [Period("", self.since, self.until)]
        if self.month_starts:
            starts = months.parse_month_starts(self.month_starts, self.since, self.until)
        else:
            starts = months.list_month_starts(self.since, self.until)
        return [
            Period(months.format_month(start), max(start, self.since), min(end, self.until))
            for start, end in zip(starts, [*starts[1:], math.inf], strict=True)
            if start < self.until and end > self.since
        ]

    @property
    def boundaries(self) -> list[float]:
        """The times at which a report clips runs, in ascending order: `since`, month starts and `until`."""
        return [*(period.since for period in self.periods), self.until]

    @cached_property
    def hosts(self) -> frozenset[str]:
        return frozenset(hostlist.expand_hosts(self.nodes))

    @cached_property
    def conditions(self) -> list[tuple[str, list[str]]]:
        """Pairs of an attribute name and its allowed values, for the attributes that every report has."""
        filters = {"username": self.username, "account": self.account, "partition": self.partition}
        conditions = [(name, values.split(",")) for name, values in filters.items() if values]
        if self.cluster:
            conditions.append(("cluster", [self.cluster]))
        return conditions

    @cached_property
    def run_conditions(self) -> list[tuple[str, list[str]]]:
        """`conditions`, and those that apply only to runs."""
        return [*self.conditions, ("qos", self.qos.split(","))] if self.qos else self.conditions

    @cached_property
    def job_alternatives(self) -> list[dict[str, str]]:
        """The attribute sets that `job` can denote. A run must have all the attributes of one of them."""
        if task := re.fullmatch(r"([0-9]+)_([0-9]+)", self.job):
            return [{"array_job_id": task[1], "array_task_id": task[2]}]
        return [{"job_id": self.job}, {"array_job_id": self.job}] if self.job else [{}]

    def matches_attributes(self, attributes: Mapping[str, str]) -> bool:
        if (
            self.only not in (None, attributes.get("username", ""))
            and attributes.get("account") not in self.only_accounts
        ):
            return False
        return all(attributes.get(key) in values for key, values in self.run_conditions) and any(
            expected.items() <= attributes.items() for expected in self.job_alternatives
        )

    def matches_run(self, run: JobRun) -> bool:
        has_filters = self.only is not None or self.run_conditions or self.job
        return not has_filters or self.matches_attributes(
            dict(zip(JOB_ATTRIBUTES, run.attributes, strict=True), cluster=run.cluster)
        )

    def matches_state(self, is_running: bool, slurm_state: str) -> bool:
        return not self.states or not self.states.isdisjoint(
            ("running" if is_running else "ended", slurm_state)
        )

    def matches_node(self, node: str) -> bool:
        return not self.nodes or node in self.hosts

    def matches_any_node(self, nodes: Iterable[str]) -> bool:
        return not self.nodes or not self.hosts.isdisjoint(nodes)
