"""A simulated slurmrestd, whose responses have the format of Slurm 24.11."""

import time
from collections.abc import Callable, Iterable, Mapping
from itertools import batched
from typing import Any, Protocol

import msgspec
from aiohttp import web

from otelproc.demo.cluster import GPUS_PER_NODE, SimulatedJob, SimulatedNode
from otelproc.transport.config import ServerConfig
from otelproc.transport.http_server import HttpServer

_GPU_TYPES_BY_VENDOR = {"nvidia": "h100", "amd": "mi300x"}
_TIME_LIMIT_SECONDS = 86400
_RECORDS_PER_WRITE = 100


class JobSchedule(Protocol):
    nodes: list[SimulatedNode]

    def iter_listed_jobs(self, time_seconds: float) -> Iterable[SimulatedJob]: ...

    def iter_running_jobs(self, node: SimulatedNode, time_seconds: float) -> Iterable[SimulatedJob]: ...


def wrap_number(number: int | None) -> dict[str, Any]:
    """Return slurmrestd's representation of an optional number."""
    return {"set": number is not None, "infinite": False, "number": number or 0}


def _get_job_state(job: SimulatedJob, now_seconds: float) -> list[str]:
    return ["RUNNING" if now_seconds < job.end_seconds else job.final_state]


def build_job_record(job: SimulatedJob, now_seconds: float) -> dict[str, Any]:
    is_running = now_seconds < job.end_seconds
    gpu_type = _GPU_TYPES_BY_VENDOR[job.node.vendor]
    gres_detail = f"gpu:{gpu_type}:{len(job.gpu_indices)}(IDX:{job.gpu_indices[0]}-{job.gpu_indices[-1]})"
    return {
        "job_id": job.job_id,
        "name": job.name,
        "user_name": job.user,
        "account": job.account,
        "partition": gpu_type,
        "qos": "normal",
        "cluster": "simulated",
        "job_state": _get_job_state(job, now_seconds),
        "nodes": ",".join(node.name for node in job.nodes),
        "node_count": wrap_number(len(job.nodes)),
        "gres_detail": [gres_detail] * len(job.nodes) if is_running else [],
        "array_job_id": wrap_number(0),
        "array_task_id": wrap_number(None),
        "restart_cnt": 0,
        "submit_time": wrap_number(job.start_seconds),
        "start_time": wrap_number(job.start_seconds),
        "end_time": wrap_number(job.start_seconds + _TIME_LIMIT_SECONDS if is_running else job.end_seconds),
        **job.build_record_fields(now_seconds),
    }


def build_node_record(cluster: JobSchedule, node: SimulatedNode, now_seconds: float) -> dict[str, Any]:
    gres_name = f"gpu:{_GPU_TYPES_BY_VENDOR[node.vendor]}"
    used_count = sum(len(job.gpu_indices) for job in cluster.iter_running_jobs(node, now_seconds))
    return {
        "name": node.name,
        "hostname": node.name,
        "address": node.name,
        "partitions": [_GPU_TYPES_BY_VENDOR[node.vendor]],
        "gres": f"{gres_name}:{GPUS_PER_NODE}",
        "gres_used": f"{gres_name}:{used_count}",
    }


class SimulatedSlurmrestd:
    def __init__(
        self,
        cluster: JobSchedule,
        job_padding: Mapping[str, Any] | None = None,
        node_padding: Mapping[str, Any] | None = None,
        read_time_seconds: Callable[[], float] = time.time,
    ) -> None:
        """`job_padding` and `node_padding` are extra fields that give a record a realistic size."""
        self._cluster = cluster
        self._job_padding = job_padding or {}
        self._node_padding = node_padding or {}
        self._read_time_seconds = read_time_seconds
        self._jobs_by_id: dict[str, SimulatedJob] = {}

    def build_server(self, endpoint: str) -> HttpServer:
        handlers_by_path = {
            "diag": self._get_statistics,
            "jobs": self._list_jobs,
            "jobs/state/": self._list_job_states,
            "job/{job_id}": self._get_job,
            "nodes": self._list_nodes,
        }
        routes = {("GET", f"/slurm/v0.0.42/{path}"): handler for path, handler in handlers_by_path.items()}
        return HttpServer(ServerConfig(endpoint=endpoint), routes)

    async def _send_list(
        self,
        request: web.BaseRequest,
        key: str,
        records: Iterable[dict[str, Any]],
        padding: Mapping[str, Any],
    ) -> web.StreamResponse:
        """Stream `records`, because the padded job list of a large cluster is over 100 MiB."""
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        await response.write(f'{{"{key}":['.encode())
        record_suffix = b""
        for index, batch in enumerate(batched(records, _RECORDS_PER_WRITE, strict=False)):
            if not record_suffix:
                extra_fields = {name: value for name, value in padding.items() if name not in batch[0]}
                record_suffix = b"," + msgspec.json.encode(extra_fields)[1:] if extra_fields else b"}"
            encoded_records = b",".join(msgspec.json.encode(record)[:-1] + record_suffix for record in batch)
            await response.write(b"," + encoded_records if index else encoded_records)
        trailer = {"last_update": wrap_number(int(self._read_time_seconds())), "errors": []}
        await response.write_eof(b"]," + msgspec.json.encode(trailer)[1:])
        return response

    async def _send_jobs(
        self, request: web.BaseRequest, jobs: list[SimulatedJob], now_seconds: float
    ) -> web.StreamResponse:
        records = (build_job_record(job, now_seconds) for job in jobs)
        return await self._send_list(request, "jobs", records, self._job_padding)

    async def _list_jobs(self, request: web.BaseRequest) -> web.StreamResponse:
        now_seconds = self._read_time_seconds()
        return await self._send_jobs(request, list(self._cluster.iter_listed_jobs(now_seconds)), now_seconds)

    async def _get_job(self, request: web.BaseRequest) -> web.StreamResponse:
        job = self._jobs_by_id[request.path.rpartition("/")[2]]
        return await self._send_jobs(request, [job], self._read_time_seconds())

    async def _list_job_states(self, request: web.BaseRequest) -> web.StreamResponse:
        now_seconds = self._read_time_seconds()
        self._jobs_by_id = {str(job.job_id): job for job in self._cluster.iter_listed_jobs(now_seconds)}
        states = (
            {"job_id": job_id, "state": _get_job_state(job, now_seconds)}
            for job_id, job in self._jobs_by_id.items()
        )
        return await self._send_list(request, "jobs", states, {})

    async def _list_nodes(self, request: web.BaseRequest) -> web.StreamResponse:
        now_seconds = self._read_time_seconds()
        records = (build_node_record(self._cluster, node, now_seconds) for node in self._cluster.nodes)
        return await self._send_list(request, "nodes", records, self._node_padding)

    async def _get_statistics(self, _: web.BaseRequest) -> web.StreamResponse:
        return web.json_response({"statistics": {"req_time": wrap_number(int(self._read_time_seconds()))}})
