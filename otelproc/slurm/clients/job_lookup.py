"""Query the controller for one job or one node, without loading all jobs or all nodes."""

import re
import secrets
import time
from collections.abc import Mapping
from typing import Protocol

import msgspec

from otelproc.slurm import hostlist, json_parser
from otelproc.slurm.clients.commands import fetch_major_version, run_slurm_command
from otelproc.slurm.clients.controller_time import fetch_controller_time, fetch_sdiag_as_json
from otelproc.slurm.clients.slurmctld import SlurmctldClient
from otelproc.slurm.clients.slurmrestd import SlurmrestdClient
from otelproc.slurm.model import JobRecord, JobSourceError, NodeStatus, SlurmNode
from otelproc.slurm.user_names import resolve_user_names

# These two tables map the columns of `squeue` to the keys of Slurm's JSON.
_SQUEUE_TEXT_COLUMNS = {
    "State": "job_state",
    "Name": "name",
    "UserName": "user_name",
    "Account": "account",
    "Partition": "partition",
    "QOS": "qos",
    "NodeList": "nodes",
    "Cluster": "cluster",
    "WCKey": "wckey",
    "MCSLabel": "mcs_label",
    "OverSubscribe": "oversubscribe",
}
_SQUEUE_NUMBER_COLUMNS = {
    "JobID": "job_id",
    "NumNodes": "node_count",
    "ArrayJobID": "array_job_id",
    "ArrayTaskID": "array_task_id",
    "HetJobID": "het_job_id",
    "HetJobOffset": "het_job_offset",
    "StartTime": "start_time",
    "EndTime": "end_time",
    "SubmitTime": "submit_time",
    "ResizeTime": "resize_time",
    "RestartCnt": "restart_cnt",
    "NumCPUs": "cpus",
}
_SINFO_COLUMNS = ("NodeList", "NodeHost", "NodeAddr", "Gres", "GresUsed", "StateComplete", "CPUs", "Version")
_ALLOCATED_STATES = ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING")
_USER_CONTROLLED_KEYS = ("name", "mcs_label", "account", "wckey")
"""The fields that the job's owner sets and that `scontrol show job` prints before the GRES detail."""
_DETAIL_HEADER = "\n   JOB_GRES="
_DETAIL_LINE_PATTERN = re.compile(r"     Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(\S*)")

type _JobFields = dict[str, str | int | None]


class JobLookupClient(Protocol):
    async def fetch_job(self, name: str) -> JobRecord:
        """`name` is a job id or a SLUID. Raise JobSourceError if the controller has no such job."""

    async def fetch_node(self, name: str) -> tuple[SlurmNode, NodeStatus]: ...

    async def fetch_nodes(self) -> Mapping[SlurmNode, NodeStatus]:
        """List all nodes. This is used only to determine which node runs on this host."""

    async def fetch_time(self, node: str) -> int:
        """Return the controller's time in seconds since the epoch."""

    async def close(self) -> None: ...


def _build_job_not_found_error(name: str) -> JobSourceError:
    return JobSourceError(
        f"the controller reports no job {name}; "
        "with PrivateData=jobs, otelproc's user must be a Slurm operator"
    )


async def _extract_job(body: bytes, name: str) -> JobRecord:
    """Select job `name`. The response for an array or a heterogeneous job has all of its components."""
    for job in json_parser.parse_jobs(body).jobs:
        if not name.isdigit() or job.run.job_id == int(name):
            await resolve_user_names([job])
            return job
    raise _build_job_not_found_error(name)


class RestLookupClient:
    def __init__(self, slurmrestd: SlurmrestdClient) -> None:
        self._slurmrestd = slurmrestd

    async def close(self) -> None:
        await self._slurmrestd.close()

    async def fetch_job(self, name: str) -> JobRecord:
        is_federated = name.isdecimal() and int(name) > json_parser.MAX_LOOKUP_JOB_ID
        body = await self._slurmrestd.fetch_json("jobs" if is_federated else f"job/{name}")
        return await _extract_job(body, name)

    async def fetch_nodes(self) -> Mapping[SlurmNode, NodeStatus]:
        return json_parser.parse_nodes(await self._slurmrestd.fetch_json("nodes"))

    async def fetch_time(self, node: str) -> int:
        return await fetch_controller_time(self._slurmrestd.fetch_json, f"node/{node}")

    async def fetch_node(self, name: str) -> tuple[SlurmNode, NodeStatus]:
        return json_parser.parse_nodes(await self._slurmrestd.fetch_json(f"node/{name}")).popitem()


def parse_gres_detail_text(text: str, user_text: str) -> dict[str, str]:
    """Return each host's GRES from `text`, the output of `scontrol --details show job`.

    `user_text` is all user-controlled text that precedes the detail. Headers in it are skipped.
    """
    forged_header_count = user_text.count(_DETAIL_HEADER)
    blocks = text.split(_DETAIL_HEADER)[1 + forged_header_count :]
    if not blocks:
        return {}
    gres_by_host: dict[str, str] = {}
    for line in blocks[0].split("\n")[1:]:
        if not (match := _DETAIL_LINE_PATTERN.fullmatch(line)):
            break
        gres_by_host |= dict.fromkeys(hostlist.expand_hosts(match[1]), match[2])
    return gres_by_host


def _convert_squeue_row(row: Mapping[str, str]) -> _JobFields:
    fields: _JobFields = {}
    for column, key in _SQUEUE_TEXT_COLUMNS.items():
        fields[key] = "" if row[column] == "(null)" else row[column]
    for column, key in _SQUEUE_NUMBER_COLUMNS.items():
        fields[key] = int(row[column]) if row[column].isdigit() else None
    return fields


def _format_exact_job_id(fields: _JobFields, name: str) -> str:
    """Return an id that selects only one task of an array, or one component of a heterogeneous job."""
    if fields["array_task_id"] is not None:
        return f"{fields['array_job_id']}_{fields['array_task_id']}"
    if fields["het_job_offset"] is not None:
        return f"{fields['het_job_id']}+{fields['het_job_offset']}"
    return name


class CommandLookupClient:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._supports_json = False

    async def close(self) -> None:
        pass

    async def _fetch_text(self, *command: str) -> str:
        output = await run_slurm_command(*command, timeout_seconds=self._timeout_seconds)
        return output.decode(errors="replace")

    async def fetch_node(self, name: str) -> tuple[SlurmNode, NodeStatus]:
        """Use `sinfo`, which loads only this node. `scontrol show node NAME` loads all nodes."""
        output_format = ",".join(f"{column}:0|" for column in _SINFO_COLUMNS)
        text = await self._fetch_text(
            "sinfo", "--local", "--all", "--noheader", "--Node", f"--nodes={name}", "-O", output_format
        )
        values = text.partition("\n")[0].split("|")[:-1]
        if len(values) != len(_SINFO_COLUMNS) or values[0] != name:
            raise JobSourceError(f"the controller does not list node {name} in any partition")
        _, hostname, address, gres, gres_used, states, cpus, slurmd_version = values
        node = SlurmNode(
            name=name,
            hostname=hostname,
            address=address,
            gres=gres,
            cpu_count=int(cpus) if cpus.isdecimal() else 0,
            slurmd_version=slurmd_version,
            is_described=True,
        )
        # `sinfo` has no boot time column, but this process runs on the node itself.
        boot_seconds = round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))
        return node, NodeStatus(gres_used, frozenset(states.upper().split("+")), boot_seconds=boot_seconds)

    async def fetch_nodes(self) -> Mapping[SlurmNode, NodeStatus]:
        return json_parser.parse_nodes(await SlurmctldClient(self._timeout_seconds).fetch_json("nodes"))

    async def fetch_time(self, node: str) -> int:
        return json_parser.parse_reply_time_seconds(await fetch_sdiag_as_json(self._timeout_seconds))

    async def fetch_job(self, name: str) -> JobRecord:
        if not self._supports_json:
            self._supports_json = await fetch_major_version(self._timeout_seconds) >= 23
        if self._supports_json:
            command = ("scontrol", "--local", "--all", "--details", "--json", "show", "job", name)
            body = await run_slurm_command(*command, timeout_seconds=self._timeout_seconds)
        else:
            body = msgspec.json.encode({"jobs": [await self._fetch_record_from_text(name)]})
        return await _extract_job(body, name)

    async def _fetch_squeue_fields(self, name: str) -> _JobFields:
        # The delimiter is random, so that a job name cannot contain it and shift the columns.
        delimiter = f"@{secrets.token_hex(8)}"
        columns = [*_SQUEUE_TEXT_COLUMNS, *_SQUEUE_NUMBER_COLUMNS]
        output_format = ",".join(f"{column}:0{delimiter}" for column in columns)
        text = await self._fetch_text(
            "squeue", "--local", "--all", "-h", "--states=all", "-j", name, "-O", output_format
        )
        values = text.split(delimiter)
        for offset in range(0, len(values) - len(columns), len(columns)):
            row = dict(zip(columns, values[offset:], strict=False))
            if row["JobID"] == name:
                row["State"] = row["State"].strip()
                return _convert_squeue_row(row)
        raise _build_job_not_found_error(name)

    async def _fetch_record_from_text(self, name: str) -> dict[str, object]:
        """Build a job's JSON record on Slurm 22.05, which has JSON output only for the whole queue.

        The GPU indices of a single job are available only in text, which a job name can forge.
        """
        fields = await self._fetch_squeue_fields(name)
        exact_id = _format_exact_job_id(fields, name)
        record: dict[str, object] = {
            **fields,
            "array_job_id": fields["array_job_id"] if "_" in exact_id else 0,
            "exclusive": fields["oversubscribe"] == "NO",
        }
        if fields["job_state"] not in _ALLOCATED_STATES:
            return record
        text = await self._fetch_text("scontrol", "--local", "--all", "--details", "show", "job", exact_id)
        if text.count(_DETAIL_HEADER) > 1:
            current_fields = await self._fetch_squeue_fields(name)
            has_changed = any(current_fields[key] != fields[key] for key in _USER_CONTROLLED_KEYS)
            if has_changed or f" JobName={fields['name']}\n" not in text:
                raise JobSourceError(f"job {name} was renamed while it was being read")
        user_text = "\n".join(str(fields[key]) for key in _USER_CONTROLLED_KEYS)
        try:
            gres_by_host = parse_gres_detail_text(text, user_text)
        except hostlist.HostlistError as error:
            raise JobSourceError(str(error)) from None
        if not gres_by_host:
            raise JobSourceError(f"the controller returned no GRES detail for job {name}")
        return record | {"nodes": ",".join(gres_by_host), "gres_detail": list(gres_by_host.values())}
