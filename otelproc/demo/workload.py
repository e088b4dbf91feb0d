"""The demo's users and jobs. Times are hours relative to the start of the demo, so the past is negative."""

from typing import NamedTuple

from otelproc.demo import profiles
from otelproc.demo.profiles import LoadProfile

NVIDIA_NODES = tuple(f"nv{number:02}" for number in range(1, 9))
AMD_NODES = ("amd01", "amd02")
HISTORY_HOURS = 50
ACCOUNTS_BY_USER = {
    "alice": "vision",
    "bob": "speech",
    "carol": "climate",
    "dave": "vision",
    "erin": "biology",
    "farid": "physics",
    "grace": "speech",
}


class JobTemplate(NamedTuple):
    name: str
    user: str
    profile: LoadProfile
    gpus_per_node: int
    mean_hours: float
    """A scripted job runs for exactly this long."""
    final_state: str = "COMPLETED"


class ScriptedJob(NamedTuple):
    template: JobTemplate
    start_hours: float
    nodes: tuple[str, ...]
    first_gpu_index: int = 0
    array_task_id: int | None = None


class NodeOutage(NamedTuple):
    """The node's exporter sends nothing in this period."""

    node: str
    start_hours: float
    end_hours: float


class GpuFault(NamedTuple):
    """From `start_hours` on, the GPU reports `xid`, does no work and gets no new job."""

    node: str
    gpu_index: int
    start_hours: float
    xid: int


RANDOM_TEMPLATES = (
    JobTemplate("train-resnet", "alice", profiles.simulate_training, 4, 5),
    JobTemplate("segment-scans", "alice", profiles.simulate_training, 2, 3),
    JobTemplate("train-conformer", "bob", profiles.simulate_training, 8, 6),
    JobTemplate("transcribe", "bob", profiles.simulate_slow_input, 2, 3),
    JobTemplate("ocean-model", "carol", profiles.simulate_solver, 8, 7),
    JobTemplate("downscale", "carol", profiles.simulate_solver, 4, 4, "TIMEOUT"),
    JobTemplate("notebook", "dave", profiles.simulate_notebook, 1, 5, "CANCELLED"),
    JobTemplate("train-detector", "dave", profiles.simulate_single_process, 4, 3),
    JobTemplate("md-run", "erin", profiles.simulate_solver, 4, 6),
    JobTemplate("lattice-qcd", "farid", profiles.simulate_solver, 8, 5),
    JobTemplate("serve-tts", "grace", profiles.simulate_inference, 2, 7),
)
"""Jobs are drawn from these at random, and run wherever GPUs are free."""

EXAMPLE_JOB = ScriptedJob(
    JobTemplate("finetune-llm", "dave", profiles.simulate_straggler, 4, 9.2), -10.5, ("amd01",)
)
"""The demo ends with this job's report."""
OUTAGE = NodeOutage("nv02", -6.1, -4.9)
FAULT = GpuFault("nv05", 3, -1.6, xid=79)
SCRIPTED_JOBS = (
    EXAMPLE_JOB,
    ScriptedJob(
        JobTemplate("pretrain-vit", "alice", profiles.simulate_training, 8, 20), -13.2, ("nv01", "nv02")
    ),
    ScriptedJob(
        JobTemplate("climate-ensemble", "carol", profiles.simulate_solver, 8, 14),
        -41,
        ("nv01", "nv02", "nv03", "nv04"),
    ),
    ScriptedJob(
        JobTemplate("jupyter", "bob", profiles.simulate_abandoned_session, 4, 24, "TIMEOUT"), -11.4, ("nv03",)
    ),
    ScriptedJob(
        JobTemplate("train-diffusion", "grace", profiles.simulate_memory_leak, 4, 5.5, "FAILED"),
        -21,
        ("nv04",),
    ),
    # This job hangs on FAULT, and fails half an hour later.
    ScriptedJob(
        JobTemplate("lattice-qcd", "farid", profiles.simulate_solver, 8, 7, "FAILED"), -8.1, (FAULT.node,)
    ),
    *(
        ScriptedJob(
            JobTemplate("fold-proteins", "erin", profiles.simulate_training, 1, 2 + task_id % 5 / 4),
            -19 + 3.2 * (task_id // 8),
            ("nv06",),
            first_gpu_index=task_id % 8,
            array_task_id=task_id,
        )
        for task_id in range(16)
    ),
)
