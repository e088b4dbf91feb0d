"""Write findings, and the jobs that ran while they were active, to the finding history."""

from collections.abc import Iterable, Iterator

from otelproc.accounting import finding_history
from otelproc.accounting.finding_history import KEY_FIELD_COUNT, StoredFinding
from otelproc.component import Context
from otelproc.extensions.cluster_state import ClusterState
from otelproc.health.results import CRITICAL, WARNING
from otelproc.health.state import Finding, NodeHealth
from otelproc.health.store import HealthChange
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.storage.map_names import MapName

_CONFIRMATION_INTERVAL_SECONDS = 30
_JOB_LOOKUP_OVERLAP_SECONDS = 10 * _CONFIRMATION_INTERVAL_SECONDS
"""The allocation index can lag the last confirmation by a poll, so consecutive look-ups overlap."""
_EXPIRY_INTERVAL_SECONDS = 3600

type _FindingKey = tuple[str, str]
"""The GPU's label, which is empty for the node itself, and the check name."""


class FindingRecorder:
    def __init__(self, context: Context, cluster: ClusterState, retention_seconds: float) -> None:
        self._checkpoint_store = context.checkpoint_store
        self._cluster = cluster
        self._retention_seconds = retention_seconds
        self._checkpoint_store.database.executescript(finding_history.SCHEMA)
        self._checkpoint_store.history_tables.update(finding_history.TABLE_NAMES)
        self._open_findings_by_node = context.open_persistent_map(
            MapName.OPEN_FINDINGS, str, dict[tuple[str, str], StoredFinding]
        )
        self._last_expiry_seconds = 0.0

    def record_change(self, change: HealthChange) -> None:
        key = (change.entity.label, change.check_name)
        self._close_finding(change.node, key, change.time_seconds)
        if change.finding and change.level in (WARNING, CRITICAL):
            self._open_finding(change.node, key, change.finding)

    def confirm_findings(self, node: str, node_health: NodeHealth | None, now_seconds: float) -> None:
        """Extend the open findings of `node` to `now_seconds`, and add the jobs that have started since."""
        entities = node_health.list_entities() if node_health else ()
        active_findings = {
            (entity.label, check_name): finding
            for entity in entities
            for check_name, finding in entity.active_findings.items()
        }
        if not active_findings and node not in self._open_findings_by_node:
            return
        for key in self._open_findings_by_node.get(node, {}).keys() - active_findings.keys():
            self._close_finding(node, key, now_seconds)
        for key, finding in active_findings.items():
            if key not in self._open_findings_by_node.get(node, {}):
                self._open_finding(node, key, finding)
            record = self._open_findings_by_node[node][key]
            if now_seconds - record.end_seconds >= _CONFIRMATION_INTERVAL_SECONDS:
                self._store_finding(
                    record._replace(end_seconds=now_seconds), self._find_jobs(record, now_seconds)
                )

    def delete_expired_findings(self, now_seconds: float) -> None:
        if abs(now_seconds - self._last_expiry_seconds) > _EXPIRY_INTERVAL_SECONDS:
            self._last_expiry_seconds = now_seconds
            for statement in finding_history.DELETE_EXPIRED_SQL:
                self._checkpoint_store.stage_statement(statement, [(now_seconds - self._retention_seconds,)])

    def _open_finding(self, node: str, key: _FindingKey, finding: Finding) -> None:
        cluster_name = self._cluster.poller.node_registry.cluster
        start_seconds = finding.start_time_seconds
        record = StoredFinding(
            cluster_name,
            node,
            *key,
            start_seconds,
            finding.level,
            finding.message,
            start_seconds,
            is_open=True,
        )
        self._store_finding(record, [*finding.affected_jobs.jobs, *self._find_jobs(record, start_seconds)])

    def _close_finding(self, node: str, key: _FindingKey, time_seconds: float) -> None:
        if record := self._open_findings_by_node.get(node, {}).get(key):
            end_seconds = max(time_seconds, record.start_seconds)
            closed_record = record._replace(end_seconds=end_seconds, is_open=False)
            self._store_finding(closed_record, self._find_jobs(record, end_seconds))

    def _store_finding(self, record: StoredFinding, jobs: Iterable[tuple[str, str]]) -> None:
        job_rows = [(*record[:KEY_FIELD_COUNT], *job) for job in jobs]
        self._checkpoint_store.stage_statement(finding_history.INSERT_FINDING_SQL, [record])
        self._checkpoint_store.stage_statement(finding_history.INSERT_JOB_SQL, job_rows)
        findings = self._open_findings_by_node.get(record.node, {}) | {(record.gpu, record.check): record}
        if open_findings := {key: finding for key, finding in findings.items() if finding.is_open}:
            self._open_findings_by_node[record.node] = open_findings
        else:
            del self._open_findings_by_node[record.node]

    def _find_jobs(self, record: StoredFinding, end_seconds: float) -> Iterator[tuple[str, str]]:
        """Yield the id and the username of each job on the finding's GPU or node since the last look-up.

        They come from the allocation index, because a job can run between two samples, and a lost GPU sends
        no samples.
        """
        last_lookup_seconds = min(record.end_seconds, end_seconds)
        start_seconds = max(record.start_seconds, last_lookup_seconds - _JOB_LOOKUP_OVERLAP_SECONDS)
        intervals = self._cluster.poller.allocation_index.find_intervals(
            record.node, int(start_seconds * NS_PER_SECOND), int(end_seconds * NS_PER_SECOND)
        )
        for interval in intervals:
            if not interval.run or interval.unknown_reason:
                continue
            for gres_index in interval.gpus or ():
                name_and_slice = self._cluster.mapper.get_exporter_name(record.node, gres_index) or ()
                if not record.gpu or record.gpu == "/".join(filter(None, name_and_slice)):
                    yield interval.run.attributes.job_id, interval.run.attributes.username
                    break
