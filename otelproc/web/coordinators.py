"""Determine which jobs a user may view as a coordinator of Slurm accounts."""

import asyncio
import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing
from typing import Any

from otelproc.extensions.cluster_state import ClusterState
from otelproc.extensions.job_history import JobHistoryExtension
from otelproc.service.config import ServiceConfig
from otelproc.service.graph import ComponentGraph
from otelproc.slurm.clients.commands import run_slurm_command
from otelproc.slurm.clients.sacct import fetch_sacctmgr_table
from otelproc.web.coordinator_cache import CoordinatorCache, CoordinatorRights

_QUERY_TIMEOUT_SECONDS = 20
_NO_SLURMDBD_MESSAGE = "not running a supported accounting_storage plugin"
_FINDING_JOBS_SQL = (
    "SELECT DISTINCT cluster, job_id, username, account "
    "FROM finding_jobs LEFT JOIN runs USING (job_id, cluster, username)"
)


async def fetch_coordinated_accounts(username: str) -> tuple[str, ...]:
    """Return the accounts that `username` coordinates. slurmdbd includes their sub-accounts."""
    if not shutil.which("sacctmgr"):
        return ()
    output = await run_slurm_command(
        *("sacctmgr", "--noheader", "--parsable2", "show", "user", f"names={username}", "withcoord"),
        "format=User,Coordinators",
        timeout_seconds=_QUERY_TIMEOUT_SECONDS,
        ignored_error=_NO_SLURMDBD_MESSAGE,
    )
    for line in output.decode(errors="replace").split("\n"):
        listed_username, _, accounts = line.partition("|")
        if listed_username == username:  # sacctmgr ignores letter case, and splits `names` at commas.
            return tuple(sorted(set(accounts.split(",")) - {""}))
    return ()


class CoordinatorDirectory:
    def __init__(self, config: ServiceConfig, graph: ComponentGraph) -> None:
        self._configured_clusters = config.status.coordinator_clusters
        self._database_path = config.state_dir / "state.db"
        self._cluster_states = [state for state in graph.extensions if isinstance(state, ClusterState)]
        self._job_history = next(
            (extension for extension in graph.extensions if isinstance(extension, JobHistoryExtension)), None
        )
        self.cache = CoordinatorCache(self._fetch_rights, config.status.coordinator_cache_duration)

    def _read_rows(self, table_name: str, sql: str) -> list[Any]:
        """Run `sql`, or return no rows if `table_name` does not exist. This blocks."""
        with closing(sqlite3.connect(self._database_path)) as database:
            has_table = database.execute("SELECT 1 FROM pragma_table_info(?)", (table_name,)).fetchall()
            return database.execute(sql).fetchall() if has_table else []

    async def _fetch_slurmdbd_clusters(self) -> frozenset[str]:
        """Return the names under which the service knows the clusters of sacctmgr's slurmdbd."""
        if self._configured_clusters is not None:
            return frozenset(self._configured_clusters)
        rows = await fetch_sacctmgr_table("cluster", ["Cluster"], _QUERY_TIMEOUT_SECONDS)
        clusters = {row["Cluster"] for row in rows}
        registries = [(state.poller.node_registry, state.rest_client) for state in self._cluster_states]
        has_alias = any(
            registry.has_configured_cluster and registry.cluster not in clusters for registry, _ in registries
        )
        if has_alias:
            # A registered name may then denote the renamed cluster, and not the one that reports that name.
            clusters -= {registry.cluster for registry, rest_client in registries if rest_client}
        # Without slurmrestd, a cluster is read through the same slurm.conf as sacctmgr, whatever its name.
        clusters |= {registry.cluster for registry, rest_client in registries if not rest_client}
        return frozenset(clusters - {""})

    async def _fetch_rights(self, username: str) -> CoordinatorRights:
        accounts = await fetch_coordinated_accounts(username)
        if not accounts:
            return CoordinatorRights()
        clusters = await self._fetch_slurmdbd_clusters()
        # The history also has the runs of clusters that have been removed from the config.
        rows = await asyncio.to_thread(self._read_rows, "runs", "SELECT DISTINCT cluster FROM runs")
        known_clusters = {cluster for (cluster,) in rows}
        known_clusters.update(state.poller.node_registry.cluster for state in self._cluster_states)
        known_clusters.update(cluster for cluster, _, _, _ in self._list_unstored_runs())
        has_other_clusters = not known_clusters <= clusters
        return CoordinatorRights(accounts, clusters & known_clusters, has_other_clusters)

    def _list_unstored_runs(self) -> list[tuple[str, str, str, str]]:
        """Return the cluster, job id, user name and account of the open and the recently finished runs."""
        if not self._job_history:
            return []
        records = list(self._job_history.history_writer.get_recent_records().values())
        for source in self._job_history.usage_sources:
            records += source.aggregator.open_runs.values()
        runs = (record.run for record in records)
        return [
            (run.cluster, run.attributes.job_id, run.attributes.username, run.attributes.account)
            for run in runs
        ]

    async def find_finding_jobs(self, rights: CoordinatorRights) -> frozenset[tuple[str, str]]:
        """Return the id and the user name of each job that has a finding and that `rights` cover.

        A finding has no account, so it is taken from the job's runs. Job ids can repeat, so all runs with
        that id and user must be covered.
        """
        if not self._job_history:
            return frozenset()
        unstored_runs = self._list_unstored_runs()
        stored_runs = await asyncio.to_thread(self._read_rows, "finding_jobs", _FINDING_JOBS_SQL)
        accounts_by_job: dict[tuple[str, str, str], set[str]] = defaultdict(set)
        for cluster, job_id, username, account in (*stored_runs, *unstored_runs):
            accounts_by_job[cluster, job_id, username] |= {account} - {None}
        coordinated_accounts = set(rights.accounts)
        covered_jobs = set()
        other_jobs = set()
        for (cluster, job_id, username), accounts in accounts_by_job.items():
            is_covered = cluster in rights.clusters and accounts and accounts <= coordinated_accounts
            (covered_jobs if is_covered else other_jobs).add((job_id, username))
        return frozenset(covered_jobs - other_jobs)
