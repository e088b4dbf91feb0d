"""The client's side of `otelproc import` and `otelproc reprice`."""

import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from otelproc.accounting.imported_run import ImportedRun
from otelproc.reports import client
from otelproc.reports.model import QueryError
from otelproc.slurm.clients import sacct_runs
from otelproc.slurm.model import JobSourceError, SlurmNode

_MAX_REQUEST_ITEMS = 20_000
"""The number of runs and measured GPUs at which a request is sent."""
_MAX_UNSENT_SECONDS = 10
"""Bounds the work that an interruption loses."""
_RECORDING_DELAY_SECONDS = 5
_REPRICE_TOTALS = ("run_count", "changed_count", "old_cost", "new_cost", "unpriced_seconds")

type ProgressCallback = Callable[[float], None]


class CommandClient:
    def __init__(self, endpoint: str | None, cluster: str) -> None:
        self.settings = client.load_client_settings()
        self._endpoint = endpoint or self.settings.endpoint or client.DEFAULT_ENDPOINT
        self._cluster = cluster

    def send_command(self, name: str, parameters: Mapping[str, Any], body: bytes = b"") -> dict[str, Any]:
        query = {"cluster": self._cluster, **parameters}
        report = client.fetch_report(self._endpoint, self.settings, name, query, "POST", body=body)
        return {column.key: value for column, value in report.facts}


class _RunSubmitter:
    """Collects runs, and submits them in requests of a bounded size."""

    def __init__(self, command_client: CommandClient, parameters: Mapping[str, Any]) -> None:
        self._client = command_client
        self._parameters = parameters
        self._runs: list[ImportedRun] = []
        self._item_count = 0
        self._until_seconds = 0.0
        self._last_sent_seconds = time.monotonic()
        self.counts: Counter[str] = Counter()

    def add_window(self, runs: list[ImportedRun], until_seconds: float) -> None:
        for run in runs:
            if self._item_count >= _MAX_REQUEST_ITEMS:
                self.submit_runs()
            self._runs.append(run)
            self._item_count += 1 + len(run.gpus) + len(run.buckets) // 10
        self.counts.update(read=len(runs), measured=sum(bool(run.gpus) for run in runs))
        self._until_seconds = until_seconds
        if time.monotonic() - self._last_sent_seconds > _MAX_UNSENT_SECONDS:
            self.submit_runs()

    def submit_runs(self, *, is_last: bool = False) -> None:
        parameters = {**self._parameters, "until": self._until_seconds, "is_last": is_last}
        response = self._client.send_command("import/runs", parameters, msgspec.msgpack.encode(self._runs))
        self.counts["new"] += response["new_count"]
        self._runs = []
        self._item_count = 0
        self._last_sent_seconds = time.monotonic()


async def import_runs(
    command_client: CommandClient,
    since_seconds: float,
    prometheus_url: str | None,
    set_progress: ProgressCallback,
) -> tuple[Counter[str], list[tuple[str, int]]]:
    """Return the numbers of runs that were `read`, `measured` and `new`, and of unmeasured runs by reason."""
    parameters = {"since": since_seconds, "has_measurements": bool(prometheus_url)}
    state = command_client.send_command("import/start", parameters)
    cluster = state["slurm_cluster"]
    usage_reader = None
    if prometheus_url:
        from otelproc.reports.prometheus.client import PrometheusClient
        from otelproc.reports.prometheus.past_usage import PastUsageReader

        prometheus = PrometheusClient(prometheus_url, command_client.settings)
        usage_reader = PastUsageReader(
            prometheus,
            state["gpu_counts_by_node"],
            cluster=cluster,
            slurm_nodes=msgspec.convert(state["slurm_nodes"], list[SlurmNode]),
        )
    submitter = _RunSubmitter(command_client, parameters)
    until_seconds = time.time()
    # The windows overlap slightly, and a run must not be counted in both.
    previous_runs: set[tuple[str, int, int]] = set()
    try:
        if not await sacct_runs.check_slurmdbd(cluster):
            raise QueryError("slurmdbd has not recorded GPUs, because AccountingStorageTRES lacks gres/gpu")
        async for end_seconds, runs in sacct_runs.iter_finished_runs(
            cluster, state["resume_seconds"], until_seconds
        ):
            runs_by_key = {
                (run.attributes.job_id, run.start_seconds, run.end_seconds): run
                for run in runs
                if run.has_gpus
            }
            new_runs = [run for key, run in runs_by_key.items() if key not in previous_runs]
            previous_runs = set(runs_by_key)
            submitter.add_window(
                usage_reader.measure_runs(new_runs) if usage_reader else list(map(ImportedRun, new_runs)),
                min(end_seconds, until_seconds - _RECORDING_DELAY_SECONDS),
            )
            set_progress((end_seconds - since_seconds) / (until_seconds - since_seconds))
    except JobSourceError as error:
        submitter.submit_runs()
        raise QueryError(f"cannot read slurmdbd: {error}; run the command again to continue") from None
    submitter.submit_runs(is_last=True)
    return submitter.counts, [*usage_reader.unmeasured_run_counts.most_common()] if usage_reader else []


def reprice_runs(
    command_client: CommandClient,
    since_seconds: float,
    until_seconds: float,
    is_dry_run: bool,
    set_progress: ProgressCallback,
) -> Mapping[str, float]:
    """Return the sum of each of _REPRICE_TOTALS."""
    parameters = {"since": since_seconds, "until": until_seconds, "is_dry_run": is_dry_run}
    totals = dict.fromkeys(_REPRICE_TOTALS, 0.0)
    body = b""
    while True:
        response = command_client.send_command("reprice", parameters, body)
        totals = {name: total + response[name] for name, total in totals.items()}
        if not response["cursor"]:
            set_progress(1)
            return totals
        body = msgspec.msgpack.encode(response["cursor"])
        set_progress(min(1, (response["cursor"][0] - since_seconds) / (until_seconds - since_seconds)))
