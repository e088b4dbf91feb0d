"""The service's side of `otelproc import` and `otelproc reprice`. Each request does a bounded step."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec

from otelproc.accounting.history_queries import PageCursor, list_run_page
from otelproc.accounting.imported_run import ImportedRun
from otelproc.extensions.history_corrector import HistoryCorrector
from otelproc.reports.model import Column, CommandHandler, QueryError, Report
from otelproc.storage.checkpoint_store import CheckpointStore

_RUNS_PER_PAGE = 5000
_RUNS_PER_YIELD = 100
_COMMIT_TIMEOUT_SECONDS = 60
_Time = Annotated[float, msgspec.Meta(ge=0, le=2**33)]


class _ImportStep(msgspec.Struct):
    since: _Time
    cluster: str = ""
    has_measurements: bool = False
    until: _Time = 0
    """If it is not 0, all runs that ended from `since` until this time have now been submitted."""
    is_last: bool = False

    @property
    def watermark_keys(self) -> tuple[str, str]:
        """The keys of the start and the progress of an interrupted import of this kind."""
        prefix = "measured import" if self.has_measurements else "import"
        return f"{prefix} since", f"{prefix} until"


class _RepriceStep(msgspec.Struct):
    since: _Time
    until: float = math.inf
    cluster: str = ""
    is_dry_run: bool = False


def parse_parameters[Model](parameters: Mapping[str, str], model: type[Model]) -> Model:
    try:
        return msgspec.convert(dict(parameters), model, strict=False)
    except msgspec.ValidationError as error:
        raise QueryError(f"invalid parameters: {error}") from None


def decode_body[Body](body: bytes, body_type: type[Body]) -> Body:
    try:
        return msgspec.msgpack.decode(body, type=body_type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise QueryError(f"invalid request body: {error}") from None


def build_response(**values: Any) -> Report:
    return Report([], [], facts=[(Column(key, "", hidden=True), value) for key, value in values.items()])


def select_corrector(all_correctors: Sequence[HistoryCorrector], cluster: str) -> HistoryCorrector:
    correctors = [corrector for corrector in all_correctors if cluster in ("", corrector.editor.cluster)]
    if len(correctors) != 1:
        names = ", ".join(corrector.editor.cluster for corrector in all_correctors)
        raise QueryError(f"--cluster must be one of {names}, got {cluster!r}")
    if not correctors[0].poller.poll_counts["ok"] and correctors[0].poller.failure:
        raise QueryError(f"otelproc has no data from Slurm: {correctors[0].poller.failure}")
    return correctors[0]


async def wait_for_commit(store: CheckpointStore) -> None:
    """The wait makes a response durable, and bounds the records that are in memory."""
    # A commit that is already in progress does not include the latest changes.
    expected_count = store.commit_count + (2 if store.is_committing else 1)
    try:
        async with asyncio.timeout(_COMMIT_TIMEOUT_SECONDS):
            while store.commit_count < expected_count:
                await asyncio.sleep(0.02)
    except TimeoutError:
        raise QueryError(f"otelproc cannot write to {store.directory}; run `otelproc doctor`") from None


class HistoryCommands:
    def __init__(self, correctors: Sequence[HistoryCorrector], checkpoint_store: CheckpointStore) -> None:
        self._correctors = correctors
        self._checkpoint_store = checkpoint_store

    def get_handlers(self) -> Mapping[str, CommandHandler]:
        return {
            "import/start": self._start_import,
            "import/runs": self._import_runs,
            "reprice": self._reprice_runs,
        }

    async def _start_import(self, parameters: Mapping[str, str], body: bytes) -> Report:
        step = parse_parameters(parameters, _ImportStep)
        corrector = select_corrector(self._correctors, step.cluster)
        poller = corrector.poller
        if poller.source.local_node:
            raise QueryError("a node sidecar has only its own node's runs; import into a gateway")
        if not poller.reported_cluster:
            raise QueryError("Slurm has not reported the cluster's name, which 22.05 does only with a job")
        if step.since < corrector.read_time_seconds() - corrector.retention_seconds:
            day_count = corrector.retention_seconds / 86400
            raise QueryError(f"--since is older than the usage processor's retention of {day_count:g} days")
        since_key, until_key = step.watermark_keys
        watermarks = corrector.watermarks
        if not watermarks.get(since_key, math.inf) <= step.since <= watermarks.get(until_key, 0):
            watermarks[since_key] = watermarks[until_key] = step.since
        registry = poller.node_registry
        return build_response(
            slurm_cluster=poller.reported_cluster,
            resume_seconds=watermarks[until_key],
            gpu_counts_by_node={node: registry.get_gres_count(node) for node in registry.nodes},
            slurm_nodes=list(registry.nodes.values()),
        )

    async def _import_runs(self, parameters: Mapping[str, str], body: bytes) -> Report:
        step = parse_parameters(parameters, _ImportStep)
        corrector = select_corrector(self._correctors, step.cluster)
        new_count = await corrector.apply_runs(decode_body(body, list[ImportedRun]), emits_new_runs=False)
        since_key, until_key = step.watermark_keys
        if step.is_last:
            # A run is found by its end, so no part of the period is complete before the last step.
            corrector.gaps.remove_range(step.since, step.until)
            corrector.watermarks.pop(since_key, None)
            corrector.watermarks.pop(until_key, None)
        elif step.until:
            corrector.watermarks[until_key] = step.until
        await wait_for_commit(self._checkpoint_store)
        corrector.history_changed.set()
        return build_response(new_count=new_count)

    async def _reprice_runs(self, parameters: Mapping[str, str], body: bytes) -> Report:
        """Price one page of stored runs. `body` has the cursor, and is empty for the first page."""
        step = parse_parameters(parameters, _RepriceStep)
        corrector = select_corrector(self._correctors, step.cluster)
        editor = corrector.editor
        cursor: PageCursor = (step.since, "\U0010ffff", 0)
        if body:
            cursor = decode_body(body, tuple[float, str, int])
        elif not step.is_dry_run:
            for index, key in enumerate(list(editor.aggregator.open_runs), 1):
                if key[2] < step.until:
                    editor.reprice_run(key, is_dry_run=False)
                if index % _RUNS_PER_YIELD == 0:
                    await asyncio.sleep(0)
            # The runs that finished meanwhile are then in the pages.
            await wait_for_commit(self._checkpoint_store)
        page = list_run_page(
            self._checkpoint_store.database, editor.cluster, cursor, step.until, _RUNS_PER_PAGE
        )
        changes = []
        for index, (_, job_id, start_seconds) in enumerate(page, 1):
            if change := editor.reprice_run(
                (editor.cluster, job_id, start_seconds), is_dry_run=step.is_dry_run
            ):
                changes.append(change)
            if index % _RUNS_PER_YIELD == 0:
                await asyncio.sleep(0)
        changed_count = sum(old_totals != new_totals for old_totals, new_totals in changes)
        if not step.is_dry_run:
            await wait_for_commit(self._checkpoint_store)
            corrector.history_changed.set()
        return build_response(
            cursor=page[-1] if len(page) == _RUNS_PER_PAGE else None,
            run_count=len(changes),
            changed_count=changed_count,
            old_cost=sum(old_totals.cost for old_totals, _ in changes),
            new_cost=sum(new_totals.cost for _, new_totals in changes),
            unpriced_seconds=sum(new_totals.unpriced_seconds for _, new_totals in changes),
        )
