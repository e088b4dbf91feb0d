"""Simulated slurmrestd responses, as each release's `openapi` and `data_parser` plugins format them."""

import json
import re

from otelproc.slurm.model import JobSourceError

LATEST_API_BY_RELEASE = {
    "22.05": 38,
    "23.02": 39,
    "23.11": 40,
    "24.05": 41,
    "24.11": 42,
    "25.05": 43,
    "25.11": 44,
    "26.05": 45,
}
_MAX_JOB_ID = 0x03FFFFFF
_COUNT_FIELDS = ("node_count", "array_job_id", "array_task_id", "cpus")
_TIME_FIELDS = (
    "start_time",
    "end_time",
    "submit_time",
    "resize_time",
    "suspend_time",
    "eligible_time",
    "boot_time",
)


def _wrap_number(number):
    return {"set": number is not None, "infinite": False, "number": number or 0}


def _wrap_fields(record, names):
    return record | {
        name: _wrap_number(record[name]) for name in names if isinstance(record.get(name, ""), int | None)
    }


def _split_state(state):
    """From v0.0.40 a state is a base state followed by flags."""
    if not isinstance(state, str):
        return state
    return {"COMPLETING": ["COMPLETED", "COMPLETING"], "EXPEDITING": ["PENDING", "EXPEDITING"]}.get(
        state, [state]
    )


def convert_job(record, api):
    if api >= 39:
        record = _wrap_fields(record, _COUNT_FIELDS)
        record["shared"] = [record["shared"]] if record.get("shared") else []
    if api >= 40:
        record = _wrap_fields(record, _TIME_FIELDS) | {"job_state": _split_state(record["job_state"])}
    if api >= 44:
        record["step_id"] = {"sluid": record.get("sluid", ""), "job_id": _wrap_number(record["job_id"])}
    if api >= 45:
        del record["shared"]
    return record


def convert_node(record, api):
    if api >= 39 and "state" in record:
        state = record["state"]
        record = record | {
            "state": [state.upper(), *record.get("state_flags", ())] if isinstance(state, str) else state
        }
    if api >= 40:
        record = _wrap_fields(record, _TIME_FIELDS)
    if api >= 45 and record.get("gres_used"):
        record = record | {"gres_used": record["gres_used"].replace(":(null)", "")}
    return record


def build_response(api, path, jobs, nodes, now_seconds):
    """Return the HTTP status and the body for `path`, the part of the URL that follows the API version."""
    timestamp = _wrap_number(int(now_seconds)) if api >= 40 else int(now_seconds)
    envelope = {"errors": []}
    if api >= 40:
        envelope |= {"meta": {"slurm": {"cluster": "lab"}}, "last_update": timestamp}
    resource, _, name = path.partition("?")[0].partition("/")
    if resource == "diag":
        return 200, {"errors": [], "statistics": {"req_time": timestamp}}
    if path == "jobs/state/":
        states = [{"job_id": str(job["job_id"]), "state": _split_state(job["job_state"])} for job in jobs]
        return (200, {"jobs": states}) if api >= 40 else (404, "Unable find requested URL.")
    if resource == "job" and re.fullmatch(r"\d+", name) and int(name) >= _MAX_JOB_ID:
        return 400, {"errors": [{"error": "Invalid job id specified", "error_number": 2017}]}
    if resource in ("job", "jobs"):
        key = "jobs"
        records = [
            convert_job(job, api) for job in jobs if name in ("", str(job["job_id"]), job.get("sluid"))
        ]
    else:
        key = "nodes"
        records = [convert_node(node, api) for node in nodes if name in ("", node["name"])]
    if name and not records:
        return 500, {"errors": [{"error": f"Unknown {resource} {name}"}]}
    return 200, envelope | {key: records}


class SimulatedTransport:
    """Returns the simulated responses without an HTTP server, at the time `now_seconds`."""

    def __init__(self, api, now_seconds):
        self.api_version = api
        self.now_seconds = now_seconds
        self.jobs = []
        self.nodes = []
        self.requested_paths = []
        self.is_down = False

    async def fetch_json(self, path):
        self.requested_paths.append(path)
        status, body = build_response(self.api_version, path, self.jobs, self.nodes, self.now_seconds)
        if status != 200 or self.is_down:
            raise JobSourceError(f"{path} returned status {status}")
        return json.dumps(body).encode()

    def count_requests(self):
        """Count the RPCs that slurmctld's rate limit counts. A node request also loads the partitions."""
        return sum(2 if path.startswith("node") else 1 for path in self.requested_paths)
