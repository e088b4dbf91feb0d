"""Parse Slurm's JSON, from slurmrestd or the client commands, in every version from 22.05 on.

A reply that indicates a failure in any way raises JobSourceError, so that it is never interpreted as
an idle cluster. This module does no I/O.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from sys import intern
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128_intdigest

from otelproc.slurm import model
from otelproc.slurm.json_chunks import ConsumingBuffer, Steps, consume_leading_records, run_steps
from otelproc.slurm.model import (
    MAX_NAME_BYTES,
    JobAttributes,
    JobDetails,
    JobPhase,
    JobRecord,
    JobRun,
    JobSourceError,
    NodeStatus,
    ResourceRequest,
    SlurmNode,
    truncate_utf8,
)

MAX_REPLY_BYTES = 1 << 30
MAX_LOOKUP_JOB_ID = 0x03FF_FFFE
"""slurmrestd's `job/ID` rejects higher ids, which occur in a federation."""
_PHASES_BY_STATE = {
    state: phase
    for phase, states in {
        JobPhase.ALLOCATED: "RUNNING SUSPENDED CONFIGURING STOPPED RESIZING SIGNALING",
        JobPhase.PENDING: "PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED SPECIAL_EXIT RESV_DEL_HOLD REVOKED "
        "EXPEDITING",
        JobPhase.ENDED: "COMPLETED CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL DEADLINE "
        "OUT_OF_MEMORY STAGE_OUT LAUNCH_FAILED",
        JobPhase.COMPLETING: "COMPLETING",
    }.items()
    for state in states.split()
}
_PAUSED_STATES = frozenset(("SUSPENDED", "STOPPED", "CONFIGURING"))
_NO_VALUE = 0xFFFF_FFFE
_MAX_TRES_LENGTH = 4096
_NOBODY_UID = 65534
_GPU_TOTAL_PATTERN = re.compile(r"gres/(?:gpu|shard|mps)(?::[^=,]*)?=[1-9]")
_GPU_REQUEST_PATTERN = re.compile(r"gpu|shard|mps")
_EXCLUSIVE_VALUES = frozenset(("true", "node", "topo"))


class _NoValNumber(msgspec.Struct, gc=False):
    """The encoding of an optional number in newer API versions."""

    set: bool = True
    infinite: bool = False
    number: int = 0


_Number = int | _NoValNumber | None


def _unwrap_number(value: _Number) -> int | None:
    if isinstance(value, _NoValNumber):
        return value.number if value.set and not value.infinite else None
    return value


class _Signal(msgspec.Struct, gc=False):
    id: _Number = None


class _ExitCode(msgspec.Struct, gc=False):
    """Releases 23.02 and earlier have a wait status instead, which 23.02 wraps in `number`."""

    return_code: _Number = None
    signal: _Signal | None = None
    number: int | None = None


class _Job(msgspec.Struct, gc=False):
    job_id: int
    job_state: str | tuple[str, ...]
    name: str | None = None
    user_name: str | None = None
    user_id: int | None = None
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    cluster: str | None = None
    nodes: str | None = None
    gres_detail: tuple[str | None, ...] | None = None
    tres_alloc_str: str | None = None
    node_count: _Number = None
    array_job_id: _Number = None
    array_task_id: _Number = None
    restart_cnt: _Number = None
    start_time: _Number = None
    end_time: _Number = None
    submit_time: _Number = None
    resize_time: _Number = None
    suspend_time: _Number = None
    eligible_time: _Number = None
    tasks: _Number = None
    state_reason: str | None = None
    array_task_string: str | None = None
    tres_req_str: str | None = None
    tres_per_job: str | None = None
    tres_per_node: str | None = None
    tres_per_socket: str | None = None
    tres_per_task: str | None = None
    cpus: _Number = None
    het_job_id: _Number = None
    time_limit: msgspec.Raw = msgspec.Raw(b"null")
    exit_code: msgspec.Raw = msgspec.Raw(b"null")
    """This field and `time_limit` are decoded separately, so that a new encoding cannot hide the job."""
    cron: str | None = None
    shared: str | int | tuple[str, ...] | None = None
    exclusive: str | bool | tuple[str, ...] | None = None


class _JobNodes(msgspec.Struct):
    nodes: str


class _Node(msgspec.Struct, gc=False):
    name: str
    hostname: str | None = None
    address: str | None = None
    gres: str | None = None
    gres_used: str | None = None
    state: str | tuple[str, ...] | None = None
    state_flags: tuple[str, ...] | None = None
    reason: str | None = None
    partitions: tuple[str, ...] | None = None
    boot_time: _Number = None
    cluster_name: str | None = None
    instance_id: str | None = None
    comment: str | None = None
    cpus: int | None = None
    effective_cpus: int | None = None
    version: str | None = None
    slurmd_version: str | None = None


class _PodInfo(msgspec.Struct):
    """The JSON that Slinky's operator stores in a node's comment."""

    node: str
    pod_name: str = msgspec.field(name="podName")


class _Statistics(msgspec.Struct):
    req_time: _Number = None


class _SlurmInfo(msgspec.Struct):
    cluster: str | None = None


class _Meta(msgspec.Struct):
    slurm: _SlurmInfo | None = None


class _Reply(msgspec.Struct):
    meta: _Meta | None = None
    jobs: list[msgspec.Raw] | None = None
    nodes: list[_Node] | None = None
    errors: list[Any] | None = None
    last_update: _Number = None
    statistics: _Statistics | None = None

    @property
    def cluster(self) -> str:
        return (self.meta and self.meta.slurm and self.meta.slurm.cluster) or ""


_decode_reply = msgspec.json.Decoder(_Reply).decode
_decode_job = msgspec.json.Decoder(_Job).decode
_decode_raw_jobs = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_nodes = msgspec.json.Decoder(list[_Node]).decode


class JobList(NamedTuple):
    jobs: list[JobRecord]
    parse_errors: list[tuple[str, str]]
    """The nodes ("" if they are unreadable too) and the error message of each job that failed to parse."""
    cluster: str


def _decode_leniently[Value](decode: Callable[[Any], Value], data: bytes | msgspec.Raw) -> Value:
    try:
        return decode(data)
    except ValueError:
        return decode(_sanitize_utf8(data))


def _parse_reply(body: bytes) -> _Reply:
    try:
        reply = _decode_leniently(_decode_reply, body)
    except (ValueError, RecursionError) as error:
        raise JobSourceError(f"the response is not valid Slurm JSON: {error}") from None
    if reply.errors:
        message = reply.errors[0]
        if isinstance(message, dict):
            message = message.get("error") or message.get("description")
        raise JobSourceError(f"Slurm reports an error: {str(message)[:200]}")
    if _unwrap_number(reply.last_update) == 0 and not (reply.jobs or reply.nodes):
        raise JobSourceError("the response is empty and has no timestamp, so slurmctld did not respond")
    return reply


def _sanitize_utf8(body: bytes | msgspec.Raw) -> str:
    """Replace invalid UTF-8 and escaped surrogates. Slurm does not validate the bytes of a job name."""
    text = bytes(body).decode(errors="replace")
    # Escaped backslashes are matched and kept, so that they are not read as the start of an escape.
    return re.sub(
        r"\\\\|\\u[dD][89a-fA-F]..", lambda match: match[0] if len(match[0]) == 2 else "\ufffd", text
    )


def validate_reply(body: bytes) -> None:
    _parse_reply(body)


def parse_reply_time_seconds(body: bytes) -> int:
    """Return the controller's time of the reply. Despite its name, `last_update` is also that time."""
    reply = _parse_reply(body)
    if seconds := _unwrap_number(reply.statistics.req_time if reply.statistics else reply.last_update):
        return seconds
    raise JobSourceError("the response does not contain the controller's time")


def _get_unresolved_user_id(job: _Job) -> int | None:
    """Some releases leave `user_name` empty, and Slurm writes "nobody" for a uid that it cannot resolve."""
    is_resolved = job.user_name and (job.user_name != "nobody" or job.user_id == _NOBODY_UID)
    return None if is_resolved else job.user_id


def _is_exclusive(job: _Job) -> bool:
    """Depending on the release, `shared` and `exclusive` are scalars or single-element lists."""
    shared, exclusive = (
        value[0] if isinstance(value, tuple) and value else value for value in (job.shared, job.exclusive)
    )
    return shared == "none" or str(exclusive).lower() in _EXCLUSIVE_VALUES


def _is_cpu_only(job: _Job) -> bool:
    if not (job.tres_req_str or job.cron):
        return False
    requests = (job.tres_req_str, job.tres_per_job, job.tres_per_node, job.tres_per_socket, job.tres_per_task)
    return not _GPU_REQUEST_PATTERN.search(" ".join(filter(None, (*requests, job.tres_alloc_str))))


def _get_phase(states: tuple[str, ...]) -> JobPhase:
    """`states` is a base state followed by flags."""
    phase = _PHASES_BY_STATE.get(states[0]) if states else None
    if phase is None:
        raise ValueError(f"unknown job state {'+'.join(states)[:60]!r}")
    return JobPhase.COMPLETING if "COMPLETING" in states else phase


def _build_attributes(job: _Job, unresolved_user_id: int | None) -> JobAttributes:
    array_job_id = _unwrap_number(job.array_job_id)
    array_task_id = _unwrap_number(job.array_task_id)
    is_array_task = array_job_id and array_task_id is not None and array_task_id < _NO_VALUE
    return JobAttributes(
        job_id=str(job.job_id),
        job_name=truncate_utf8(job.name or "", MAX_NAME_BYTES),
        username=(job.user_name or "") if unresolved_user_id is None else str(unresolved_user_id),
        account=job.account or "",
        partition=job.partition or "",
        qos=job.qos or "",
        num_nodes=str(_unwrap_number(job.node_count) or ""),
        array_job_id=str(array_job_id or ""),
        array_task_id=str(array_task_id) if is_array_task else "",
    ).intern_strings()


def _format_exit_code(encoded: bytes) -> str:
    exit_code = msgspec.json.decode(encoded, type=int | _ExitCode | None)
    if isinstance(exit_code, _ExitCode):
        if exit_code.number is None:
            signal_number = _unwrap_number(exit_code.signal.id) if exit_code.signal else None
            return_code = _unwrap_number(exit_code.return_code)
            return (
                f"{return_code or 0}:{signal_number or 0}" if signal_number or return_code is not None else ""
            )
        exit_code = exit_code.number
    if exit_code is None or not 0 <= exit_code < _NO_VALUE:
        return ""
    return f"{exit_code >> 8 & 0xFF}:{exit_code & 0x7F}"


@lru_cache(maxsize=1024)
def _build_details(state: str, exit_code: bytes, time_limit: bytes, tres: str) -> JobDetails:
    try:
        limit_minutes = _unwrap_number(msgspec.json.decode(time_limit, type=_Number)) or 0
        limit_seconds = 60 * limit_minutes if 0 < limit_minutes < _NO_VALUE else 0
        return JobDetails(state, _format_exit_code(exit_code), limit_seconds, tres)
    except ValueError, RecursionError:
        return JobDetails(state, tres=tres)


def _parse_job(raw: msgspec.Raw, include_resource_request: bool) -> JobRecord:
    job = _decode_leniently(_decode_job, raw)
    states = (job.job_state,) if isinstance(job.job_state, str) else job.job_state
    phase = _get_phase(states)
    start_seconds = _unwrap_number(job.start_time) or 0
    end_seconds = _unwrap_number(job.end_time) or 0
    submit_seconds = _unwrap_number(job.submit_time) or 0
    resize_seconds = _unwrap_number(job.resize_time) or 0
    if phase is JobPhase.ALLOCATED and not (start_seconds and job.nodes):
        raise ValueError(f"job {job.job_id} is running but has no start time or no nodes")
    uint32_values = (job.job_id, start_seconds, submit_seconds, resize_seconds)
    if end_seconds < 0 or min(uint32_values) < 0 or max(uint32_values) >= 2**32:
        raise ValueError(f"job {job.job_id} has an id or a timestamp that is out of range")
    unresolved_user_id = _get_unresolved_user_id(job)
    # An entry is null for a node on which the job has no GRES.
    gres_detail = tuple([intern(entry or "") for entry in job.gres_detail or ()])
    is_exclusive = _is_exclusive(job)
    resource_request = None
    if include_resource_request and phase is not JobPhase.ENDED:
        state = "COMPLETING" if phase is JobPhase.COMPLETING else states[0]
        resource_request = _build_resource_request(job, state)
    return JobRecord(
        run=JobRun(
            cluster=intern(job.cluster or ""),
            job_id=job.job_id,
            start=start_seconds,
            restart=_unwrap_number(job.restart_cnt) or 0,
            attributes=_build_attributes(job, unresolved_user_id),
        ),
        phase=phase,
        nodes=intern(job.nodes or ""),
        gres_detail=gres_detail,
        end_seconds=min(end_seconds, 2**32),
        submit_seconds=submit_seconds,
        resize_seconds=resize_seconds,
        has_gpus=not gres_detail and bool(_GPU_TOTAL_PATTERN.search(job.tres_alloc_str or "")),
        suspend_seconds=_unwrap_number(job.suspend_time) or 0,
        is_paused=not _PAUSED_STATES.isdisjoint(states),
        resource_request=resource_request,
        cpus_per_node=(_unwrap_number(job.cpus) or 0) / (_unwrap_number(job.node_count) or 1),
        is_exclusive=is_exclusive,
        is_cpu_only=not (gres_detail or is_exclusive) and _is_cpu_only(job),
        het_job_id=_unwrap_number(job.het_job_id) or 0,
        unresolved_user_id=unresolved_user_id,
        details=_build_details(
            states[0],
            bytes(job.exit_code) if _PHASES_BY_STATE[states[0]] is JobPhase.ENDED else b"null",
            bytes(job.time_limit),
            (job.tres_alloc_str or "")[:_MAX_TRES_LENGTH],
        ),
    )


def _build_resource_request(job: _Job, state: str) -> ResourceRequest:
    node_count = _unwrap_number(job.node_count) or 1
    requests = (
        (job.tres_per_job, 1),
        (job.tres_per_node, node_count),
        (job.tres_per_socket, node_count),
        (job.tres_per_task, _unwrap_number(job.tasks) or 1),
    )
    gpu_count = model.count_requested_gpus(
        job.tres_req_str or "", *((text, multiplier) for text, multiplier in requests if text)
    )
    return ResourceRequest(
        state=state,
        reason=job.state_reason or "",
        eligible_seconds=_unwrap_number(job.eligible_time) or 0,
        task_count=model.count_array_tasks(job.array_task_string or "") if state == "PENDING" else 1,
        gpus_per_task=gpu_count,
    )


def _is_local(record_cluster: str | None, local_cluster: str) -> bool:
    """In a federation, a reply can include the jobs and nodes of other clusters."""
    return not (record_cluster and local_cluster) or record_cluster == local_cluster


def _parse_job_nodes(raw: msgspec.Raw) -> str:
    """Return the hostlist of an otherwise invalid job record, or "" if it is invalid too."""
    try:
        return msgspec.json.decode(raw, type=_JobNodes).nodes
    except ValueError, RecursionError:
        return ""


class _ParsedJob(msgspec.Struct, gc=False):
    record: JobRecord
    cluster: str
    """The name that Slurm reported. A configured name replaces the one in `record`."""


class _PartialList(msgspec.Struct):
    jobs: list[_ParsedJob] = []
    parse_errors: list[tuple[str, str]] = []
    jobs_by_digest: dict[int, _ParsedJob] = {}


class JobListParser:
    """Parses successive job lists, and reuses the JobRecord of each job whose JSON is unchanged."""

    def __init__(self, include_resource_requests: bool = False) -> None:
        self.includes_resource_requests = include_resource_requests
        self._jobs_by_digest: dict[int, _ParsedJob] = {}
        self._buffered_list: _PartialList | None = None
        # Users control part of a record, so they must not be able to compute its digest.
        self._digest_seed = secrets.randbits(64)

    def _add_jobs(self, partial_list: _PartialList, raw_jobs: Iterable[msgspec.Raw]) -> None:
        for raw in raw_jobs:
            digest = xxh3_128_intdigest(raw, self._digest_seed)
            if not (job := self._jobs_by_digest.get(digest)):
                try:
                    record = _parse_job(raw, self.includes_resource_requests)
                except (ValueError, RecursionError) as error:
                    partial_list.parse_errors.append((_parse_job_nodes(raw), str(error)))
                    continue
                job = _ParsedJob(record, record.run.cluster)
            partial_list.jobs.append(job)
            # A user name that otelproc resolves expires, so such a record is not reused.
            if job.record.unresolved_user_id is None:
                partial_list.jobs_by_digest[digest] = job

    def _add_chunk(self, partial_list: _PartialList, chunk: bytes) -> None:
        self._add_jobs(partial_list, _decode_leniently(_decode_raw_jobs, chunk))

    def create_buffer(self) -> ConsumingBuffer:
        """Start a list whose records are parsed as they arrive. Pass the remainder to `parse_in_steps`."""
        self._buffered_list = _PartialList()
        return ConsumingBuffer("jobs", partial(self._add_chunk, self._buffered_list))

    def parse_in_steps(self, body: bytes) -> Steps[JobList]:
        """Parse the local cluster's jobs. Pass them to `resolve_user_names` to fill in missing user names."""
        partial_list = self._buffered_list or _PartialList()
        self._buffered_list = None
        remainder = yield from consume_leading_records(body, "jobs", partial(self._add_chunk, partial_list))
        reply = _parse_reply(remainder)
        if reply.jobs is None:
            raise JobSourceError("the response contains no job list")
        self._add_jobs(partial_list, reply.jobs)
        self._jobs_by_digest = partial_list.jobs_by_digest
        cluster = reply.cluster
        jobs = [job.record for job in partial_list.jobs if _is_local(job.cluster, cluster)]
        return JobList(jobs, partial_list.parse_errors, cluster)


def parse_jobs(body: bytes, include_resource_requests: bool = False) -> JobList:
    return run_steps(JobListParser(include_resource_requests).parse_in_steps(body))


@lru_cache(maxsize=256)
def _normalize_node_states(state: str | tuple[str, ...], flags: tuple[str, ...]) -> frozenset[str]:
    states = (state,) if isinstance(state, str) else state
    return frozenset(name.upper() for name in (*states, *flags))


@lru_cache(maxsize=256)
def _intern_partitions(partitions: tuple[str, ...]) -> tuple[str, ...]:
    return partitions


def _build_node_status(node: _Node) -> NodeStatus:
    # Positional arguments halve the cost of a NamedTuple, and every node is parsed at every second poll.
    return NodeStatus(
        intern(node.gres_used or ""),
        _normalize_node_states(node.state or (), node.state_flags or ()),
        node.reason or "",
        _intern_partitions(node.partitions or ()),
        _unwrap_number(node.boot_time) or 0,
    )


def parse_machine_name(instance_id: str | None, comment: str | None) -> str:
    """Return the name of the Kubernetes node or cloud instance.

    Soperator stores the Kubernetes node's name in `instance_id`, and Slinky stores it in `comment`.
    """
    if comment and comment.startswith("{"):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(comment, type=_PodInfo).node
    return instance_id or ""


def _build_node(node: _Node) -> SlurmNode:
    return SlurmNode(
        intern(node.name),
        intern(node.hostname or ""),
        intern(node.address or ""),
        intern(node.gres or ""),
        parse_machine_name(node.instance_id, node.comment),
        node.effective_cpus or node.cpus or 0,
        intern(node.version or node.slurmd_version or ""),
        True,
    )


def parse_nodes_in_steps(body: bytes) -> Steps[dict[SlurmNode, NodeStatus]]:
    # The name of the local cluster can follow the list, so the nodes are filtered last.
    entries: list[tuple[str | None, SlurmNode, NodeStatus]] = []

    def add_nodes(nodes: Iterable[_Node]) -> None:
        entries.extend([(node.cluster_name, _build_node(node), _build_node_status(node)) for node in nodes])

    remainder = yield from consume_leading_records(
        body, "nodes", lambda chunk: add_nodes(_decode_leniently(_decode_nodes, chunk))
    )
    reply = _parse_reply(remainder)
    if not reply.nodes:
        raise JobSourceError("the response lists no nodes")
    add_nodes(reply.nodes)
    cluster = reply.cluster
    return {node: status for node_cluster, node, status in entries if _is_local(node_cluster, cluster)}


def parse_nodes(body: bytes) -> dict[SlurmNode, NodeStatus]:
    return run_steps(parse_nodes_in_steps(body))
