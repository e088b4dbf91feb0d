"""The service's side of `otelproc enforce`: the evidence, the record of actions, and the lease."""

import asyncio
import math
import secrets
import sqlite3
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import closing
from itertools import batched
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from otelproc.accounting import action_history
from otelproc.accounting.action_history import PolicyAction
from otelproc.accounting.history import get_run_key
from otelproc.accounting.idle import IdleCandidate
from otelproc.accounting.policy_evidence import EvidenceSnapshot, RunEvidence, build_run_evidence
from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import RunRecord
from otelproc.attribution.mapping.node_mapping import MappingStatus
from otelproc.component import Context
from otelproc.extensions import history_commands
from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.history_commands import build_response
from otelproc.reports.model import CommandHandler, QueryError, Report
from otelproc.runtime.units import NS_PER_SECOND

if TYPE_CHECKING:
    from otelproc.extensions.job_history import UsageSource

LEASE_TIMEOUT_SECONDS = 300
_EXPIRY_INTERVAL_SECONDS = 3600
_RUNS_PER_YIELD = 200

type RunCollector = Callable[[ReportQuery], Awaitable[tuple[list[RunRecord], list[IdleCandidate]]]]


class _Parameters(msgspec.Struct):
    cluster: str = ""
    lease: str = ""
    job: str = ""
    username: str = ""


class _Lease(NamedTuple):
    """The exclusive right to act on a cluster. Concurrent commands would warn twice and exceed the limit."""

    token: str
    expiry_uptime_seconds: float


def _is_order_reliable(cluster_state: ClusterState, record: RunRecord) -> bool:
    """The device order does not matter on a node of which the run holds every GPU."""
    return all(
        cluster_state.mapper.get_status(node) not in (MappingStatus.ASSUMED, MappingStatus.CONTRADICTED)
        or gpu_count == cluster_state.poller.node_registry.get_gres_count(node)
        for node, gpu_count in Counter(gpu.node for gpu in record.gpus).items()
    )


class PolicyCommands:
    def __init__(self, context: Context, sources: Sequence[UsageSource], collect_runs: RunCollector) -> None:
        self._store = context.checkpoint_store
        self._store.database.executescript(action_history.SCHEMA)
        self._store.history_tables.add(action_history.TABLE_NAME)
        self._clock = context.clock
        self._sources = sources
        self._collect_runs = collect_runs
        self._leases_by_cluster: dict[str, _Lease] = {}
        self._next_expiry_uptime_seconds = -math.inf

    def get_handlers(self) -> Mapping[str, CommandHandler]:
        return {
            "enforce/acquire": self._acquire_lease,
            "enforce/evidence": self._collect_evidence,
            "enforce/actions": self._record_actions,
            "enforce/release": self._release_lease,
        }

    def _read_uptime_seconds(self) -> float:
        return self._clock.read_uptime_ns() / NS_PER_SECOND

    def delete_expired_actions(self) -> None:
        if not self._sources or self._read_uptime_seconds() < self._next_expiry_uptime_seconds:
            return
        self._next_expiry_uptime_seconds = self._read_uptime_seconds() + _EXPIRY_INTERVAL_SECONDS
        cutoff_seconds = min(
            source.corrector.read_time_seconds() - source.corrector.retention_seconds
            for source in self._sources
        )
        self._store.stage_statement(action_history.DELETE_EXPIRED_SQL, [(cutoff_seconds,)])

    def _parse_request(self, values: Mapping[str, str]) -> tuple[_Parameters, UsageSource]:
        """The returned parameters always name the cluster."""
        parameters = history_commands.parse_parameters(values, _Parameters)
        correctors = [source.corrector for source in self._sources]
        corrector = history_commands.select_corrector(correctors, parameters.cluster)
        parameters.cluster = corrector.editor.cluster
        return parameters, self._sources[correctors.index(corrector)]

    def _set_lease(self, cluster: str, token: str) -> None:
        self._leases_by_cluster[cluster] = _Lease(token, self._read_uptime_seconds() + LEASE_TIMEOUT_SECONDS)

    def _renew_lease(self, parameters: _Parameters) -> None:
        lease = self._leases_by_cluster.get(parameters.cluster)
        if not lease or lease.token != parameters.lease:
            raise QueryError("the lease was lost: otelproc restarted, or another `otelproc enforce` took it")
        self._set_lease(parameters.cluster, lease.token)

    async def _acquire_lease(self, values: Mapping[str, str], body: bytes) -> Report:
        parameters, _ = self._parse_request(values)
        # If the service cannot write, the same warning would be sent on every run of the command.
        await history_commands.wait_for_commit(self._store)
        lease = self._leases_by_cluster.get(parameters.cluster)
        if lease and (remaining_seconds := lease.expiry_uptime_seconds - self._read_uptime_seconds()) > 0:
            raise QueryError(
                "another `otelproc enforce` is running on this cluster; "
                f"if it was killed, its lease expires in {remaining_seconds:.0f} s"
            )
        token = secrets.token_hex(16)
        self._set_lease(parameters.cluster, token)
        return build_response(lease=token)

    async def _release_lease(self, values: Mapping[str, str], body: bytes) -> Report:
        parameters, _ = self._parse_request(values)
        self._renew_lease(parameters)
        del self._leases_by_cluster[parameters.cluster]
        return build_response()

    async def _record_actions(self, values: Mapping[str, str], body: bytes) -> Report:
        parameters, source = self._parse_request(values)
        actions = history_commands.decode_body(body, list[PolicyAction])
        self._renew_lease(parameters)
        now_seconds = source.corrector.read_time_seconds()
        actions = [action._replace(time_seconds=now_seconds) for action in actions]
        for statement, rows in action_history.build_insert_statements(actions):
            self._store.stage_statement(statement, rows)
        await history_commands.wait_for_commit(self._store)
        return build_response()

    async def _collect_evidence(self, values: Mapping[str, str], body: bytes) -> Report:
        """A dry run has no lease."""
        parameters, source = self._parse_request(values)
        poller = source.cluster_state.poller
        # Any nonzero `idle_for` selects the candidates. The command applies the window of each rule.
        query = ReportQuery(
            cluster=parameters.cluster, job=parameters.job, username=parameters.username, idle_for=1
        )
        records, candidates = await self._collect_runs(query)
        time_seconds = source.corrector.read_time_seconds()
        if failure := poller.failure or poller.source.failure:
            raise QueryError(f"otelproc has no current data from Slurm: {failure}")
        records_by_key = {get_run_key(record.run): record for record in records}
        runs = []
        for batch in batched(candidates, _RUNS_PER_YIELD, strict=False):
            for candidate in batch:
                record = records_by_key[candidate.run_key]
                is_reliable = _is_order_reliable(source.cluster_state, record)
                runs.append(build_run_evidence(record, candidate, is_order_reliable=is_reliable))
            await asyncio.sleep(0)
        await asyncio.to_thread(self._load_actions, runs)
        if parameters.lease:
            self._renew_lease(parameters)
        return build_response(snapshot=EvidenceSnapshot(time_seconds, poller.reported_cluster, runs))

    def _load_actions(self, runs: Sequence[RunEvidence]) -> None:
        with closing(sqlite3.connect(self._store.directory / "state.db", isolation_level=None)) as database:
            database.execute("BEGIN")
            for evidence in runs:
                evidence.actions = action_history.list_actions(database, [get_run_key(evidence.run)])
