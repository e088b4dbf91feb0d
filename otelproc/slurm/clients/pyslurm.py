"""Query the controller through pyslurm, and convert the results to the format of Slurm's JSON."""

import asyncio
import importlib
from collections.abc import Mapping
from typing import Any

import msgspec

from otelproc.settings.model import SetupError
from otelproc.slurm.clients.controller_time import fetch_sdiag_as_json
from otelproc.slurm.model import JobSourceError

_JOB_ATTRIBUTES_BY_JSON_KEY = {
    "job_id": "id",
    "job_state": "state",
    "node_count": "num_nodes",
    "array_job_id": "array_id",
    "het_job_id": "heterogeneous_id",
    "restart_cnt": "requeue_count",
    "name": "name",
    "user_name": "user_name",
    "user_id": "user_id",
    "account": "account",
    "partition": "partition",
    "qos": "qos",
    "array_task_id": "array_task_id",
    "cluster": "cluster",
    "cpus": "cpus",
    "start_time": "start_time",
    "end_time": "end_time",
    "submit_time": "submit_time",
    "resize_time": "resize_time",
    "suspend_time": "suspend_time",
}


def _format_gres(entries: Mapping[str, Any]) -> str:
    """Each value of `entries` is a count, or a dictionary with a count and indices."""
    return ",".join(
        f"{name}:{value['count']}(IDX:{value['indexes']})" if isinstance(value, dict) else f"{name}:{value}"
        for name, value in entries.items()
    )


def _format_allocated_gres(node: Any) -> str:
    """From 25.5 the counts come from TRES, in which `gpu` is the total of all `gpu:TYPE` entries."""
    try:
        entries = dict(node.allocated_gres)
    except ValueError:  # pyslurm 22.5 cannot parse `gpu:(null):3(IDX:0-2)`.
        return ""
    for name, count in entries.items():
        base_name, _, gres_type = name.partition(":")
        if gres_type and isinstance(count, int) and isinstance(entries.get(base_name), int):
            entries[base_name] = max(0, entries[base_name] - count)
    return _format_gres(entries)


def _convert_job(job: Any) -> dict[str, Any]:
    try:
        record = {key: getattr(job, attribute) for key, attribute in _JOB_ATTRIBUTES_BY_JSON_KEY.items()}
        layout = job.get_resource_layout_per_node()
        gres_detail = [_format_gres(resources["gres"] or {}) for resources in layout.values()]
    except ValueError, KeyError, IndexError:
        # The parser counts this incomplete record as unreadable, and keeps the other jobs.
        return {"nodes": job.allocated_nodes or ""}
    if any(gres_detail):
        record["nodes"] = ",".join(layout)
        record["gres_detail"] = gres_detail
    else:
        record["nodes"] = job.allocated_nodes
    # Up to 25.11 pyslurm reports task 0 as unset. The record of an array's pending tasks has no layout.
    if record["array_job_id"] and record["array_task_id"] is None and layout:
        record["array_task_id"] = 0
    return record


def _convert_node(node: Any) -> dict[str, Any]:
    return {
        "name": node.name,
        "hostname": node.hostname,
        "address": node.address,
        "gres": _format_gres(node.configured_gres),
        "gres_used": _format_allocated_gres(node),
        "comment": node.comment,
        "effective_cpus": node.effective_cpus,
    }


class PyslurmClient:
    api_version = 0

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        try:
            self._pyslurm = importlib.import_module("pyslurm")
        except ImportError as error:
            raise SetupError(
                f"pyslurm cannot be loaded ({error}); install the release that matches your Slurm version"
            ) from None

    async def close(self) -> None:
        pass

    async def fetch_json(self, path: str) -> bytes:
        if path == "diag":
            return await fetch_sdiag_as_json(self._timeout_seconds)
        loaders = {"jobs": self._load_jobs, "nodes": self._load_nodes}
        try:
            records = await asyncio.wait_for(asyncio.to_thread(loaders[path]), self._timeout_seconds)
            return msgspec.json.encode({path: records})
        except Exception as error:  # pyslurm's exceptions have no common base class.
            raise JobSourceError(f"pyslurm: {type(error).__name__}: {error}") from None

    def _load_jobs(self) -> list[dict[str, Any]]:
        return [_convert_job(job) for job in self._pyslurm.Jobs.load().values()]

    def _load_nodes(self) -> list[dict[str, Any]]:
        return [_convert_node(node) for node in self._pyslurm.Nodes.load().values()]
