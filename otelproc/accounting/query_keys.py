"""Parse the lists of `--by`, `--sort` and `--state`, for the command line and the HTTP API."""

from collections.abc import Collection
from typing import NamedTuple

from otelproc.slurm.state_codes import STATE_CODES

GROUP_BY_FIELDS = {
    "user": "username",
    **{key: key for key in ("account", "partition", "qos", "cluster", "gpu_type", "month", "currency")},
}
"""The field of the report's rows for each key of `--by`."""
RUN_SORT_EXPRESSIONS = {
    "job": (
        "CAST(iif(array_task_id = '', job_id, array_job_id) AS INTEGER)",
        "CAST(array_task_id AS INTEGER)",
    ),
    **{key: (f'"{key}"',) for key in ("username", "account", "partition", "qos", "cluster")},
    "name": ("job_name",),
    "state": ("iif(slurm_state != '', slurm_state, iif(is_running, 'RUNNING', NULL))",),
    "start": ("start",),
    "end": ('iif(is_running OR is_end_unknown, NULL, "end")',),
    "elapsed": ('"end" - start',),
    "gpus": ("gpus",),
    "gpu_hours": ("allocated",),
    "utilization": ("1.0 * busy / observed",),
    "idle_gpu_hours": ("iif(observed, idle, NULL)",),
    "coverage": ("min(1, 1.0 * observed / allocated)",),
    "energy_kwh": ("iif(metered, energy, NULL)",),
    "co2_kg": ("nullif(co2, 0)",),
    "cost": ("iif((cost OR allocated) AND NOT unpriced, cost, NULL)",),
    "memory_peak": ("memory_peak",),
}
"""The SQL that orders the table `runs` by a field of the jobs report. It is NULL where the field is null."""
RUN_STATES = ("running", "ended")
"""The values of the field `state`, which, unlike Slurm's states, are known for every run."""
_STATES_BY_CODE = {code: state for state, code in STATE_CODES.items()}


class SortKey(NamedTuple):
    field: str
    is_descending: bool


def parse_group_fields(text: str) -> tuple[str, ...]:
    """Return the field for each distinct key in `text`. Raise ValueError if a key is unknown."""
    keys = dict.fromkeys(text.split(","))
    for key in keys:
        if key not in GROUP_BY_FIELDS:
            raise ValueError(f"`by` must be one of {', '.join(GROUP_BY_FIELDS)}, got {key!r}")
    return tuple(GROUP_BY_FIELDS[key] for key in keys)


def parse_sort_keys(text: str, fields: Collection[str] = RUN_SORT_EXPRESSIONS) -> list[SortKey]:
    """A leading `-` means descending order, as in squeue. Raise ValueError if a key is not in `fields`."""
    keys_by_field: dict[str, SortKey] = {}
    for key in text.split(","):
        name = key[1:] if key.startswith(("-", "+")) else key
        field = GROUP_BY_FIELDS.get(name, name)
        if field not in fields:
            raise ValueError(f"`sort` must be one of {', '.join(fields)}, got {key!r}")
        keys_by_field.setdefault(field, SortKey(field, key.startswith("-")))
    return list(keys_by_field.values())


def parse_states(text: str) -> frozenset[str]:
    """Return Slurm's full names and RUN_STATES. Raise ValueError if a state in `text` is unknown."""
    states = set()
    for name in text.split(","):
        slurm_state = _STATES_BY_CODE.get(name.upper(), name.upper())
        # In any other letter case, `running` is Slurm's state, which excludes suspended jobs.
        if name == "running" or name.lower() == "ended":
            states.add(name.lower())
        elif slurm_state in STATE_CODES:
            states.add(slurm_state)
        else:
            raise ValueError(
                "`state` must be running, ended, or a Slurm job state or its abbreviation, "
                f"such as FAILED, TIMEOUT or OOM, got {name!r}"
            )
    return frozenset(states)
