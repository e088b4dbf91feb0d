"""The rules that compare a node with its Slurm configuration and state, or with other nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from otelproc.health.results import CRITICAL, RESULT_NO_INPUT, RESULT_OK, WARNING, CheckResult
from otelproc.health.state import EntityHealth, JobSet, NodeHealth
from otelproc.health.thresholds import HealthThresholds
from otelproc.slurm.gres import NodeGres
from otelproc.slurm.model import NodeStatus

_MAINTENANCE_STATES = frozenset(
    "DRAIN DOWN FAIL FUTURE MAINT MAINTENANCE POWERED_DOWN POWERING_DOWN POWERING_UP REBOOT_ISSUED".split()  # noqa: SIM905
)
_DRIVER_GPU_COUNTS = (("NVML count", "are detected by NVML"), ("nvidia count", "have a device file"))
"""The key of each count in the node's `rule_state`, and its description in a message."""
_MAX_DERIVED_TIMEOUT_SECONDS = 1800


def _format_gpu_list(gpus: Iterable[EntityHealth]) -> str:
    return ", ".join(f"{gpu.label} ({gpu.hardware_id})" if gpu.hardware_id else gpu.label for gpu in gpus)


def merge_job_sets(gpus: Iterable[EntityHealth]) -> JobSet:
    return JobSet(tuple(dict.fromkeys(job for gpu in gpus for job in gpu.job_set.jobs)))


def check_gpu_count(
    node_health: NodeHealth, gres: NodeGres, is_reporting: bool
) -> tuple[CheckResult, list[EntityHealth]]:
    """Return the result and the missing GPUs.

    If `is_reporting` is false, the exporter is down, and the absence of samples does not make a GPU missing.
    """
    all_gpus = node_health.gpus.values()
    reporting_gpus = node_health.list_reporting_gpus() if is_reporting else []
    has_two_scrapes = any(gpu.previous_sample_time_seconds for gpu in reporting_gpus)
    reporting_ids = {gpu.hardware_id or gpu.name for gpu in reporting_gpus}
    missing_gpus = [
        gpu for gpu in all_gpus if has_two_scrapes and (gpu.hardware_id or gpu.name) not in reporting_ids
    ]
    has_slices = any(gpu.slice for gpu in all_gpus)
    # Two exporters can report the same GPU, and a node can have GPUs of two vendors. The highest count of
    # each vendor is inserted last.
    counts_by_exporter = Counter([(gpu.vendor, gpu.profile_name) for gpu in reporting_gpus])
    counts_by_vendor = {vendor: count for (vendor, _), count in reversed(counts_by_exporter.most_common())}
    reporting_count = sum(counts_by_vendor.values())
    gres_count = len(gres.gpu_types)
    # An expected count of 0 means unknown. Some exporters report a GPU with MIG slices as a single GPU.
    expected_count = gres_count if has_slices or not gres.has_mig else 0
    expected_physical_count = 0 if gres.has_mig or has_slices or len(counts_by_vendor) > 1 else gres_count

    messages = []
    required_count = expected_count or reporting_count + len(missing_gpus)
    if has_two_scrapes and reporting_count < required_count:
        messages.append(f"{reporting_count} of {required_count} GPUs report.")
    for state_key, description in _DRIVER_GPU_COUNTS:
        driver_count = node_health.node_entity.rule_state.get(state_key)
        if driver_count and driver_count < expected_physical_count:
            messages.append(f"{int(driver_count)} of {expected_physical_count} GPUs {description}.")
    if messages:
        if has_two_scrapes and not missing_gpus:
            missing_gpus = [gpu for gpu in all_gpus if gpu not in reporting_gpus]
        if missing_gpus:
            messages.append(f"Missing: {_format_gpu_list(missing_gpus)}.")
        if reporting_gpus:
            messages.append(f"Working: {_format_gpu_list(reporting_gpus)}.")
        return CheckResult(CRITICAL, " ".join(messages)), missing_gpus
    if not (has_two_scrapes and expected_count):
        return RESULT_NO_INPUT, []
    if reporting_count > expected_count:
        return CheckResult(WARNING, f"{reporting_count} GPUs report, but Slurm has {expected_count}."), []
    return RESULT_OK, []


def is_in_maintenance(status: NodeStatus) -> bool:
    """Return whether the node's Slurm state explains an absence of samples.

    Slurm itself sets a node DOWN when it stops responding. That is a failure, not maintenance.
    """
    states = status.states & _MAINTENANCE_STATES
    return bool(states - {"DOWN"} if status.reason.startswith("Not responding") else states)


def get_no_data_timeout_seconds(node_health: NodeHealth, thresholds: HealthThresholds) -> float:
    """Return `silent_after`, or three of the node's collection intervals if that is longer."""
    intervals_seconds = [
        gpu.last_sample_time_seconds - gpu.previous_sample_time_seconds
        for gpu in node_health.gpus.values()
        if gpu.previous_sample_time_seconds
    ]
    derived_timeout_seconds = min(3 * max(intervals_seconds, default=0), _MAX_DERIVED_TIMEOUT_SECONDS)
    return max(thresholds.silent_after, derived_timeout_seconds)


def build_no_data_result(elapsed_seconds: float, status: NodeStatus | None) -> CheckResult:
    message = f"No GPU sample for {elapsed_seconds:.0f} s."
    if status and "NOT_RESPONDING" in status.states:
        return CheckResult(CRITICAL, f"{message} The node does not respond to Slurm either.")
    return CheckResult(WARNING, f"{message} Check that the node's exporter is running.")


def build_frozen_exporter_result(
    gpus: Iterable[EntityHealth], profile_name: str, thresholds: HealthThresholds
) -> CheckResult:
    """The result is an event, so that another exporter's scrape of the same node does not end the finding."""
    gpu_labels = ", ".join(gpu.label for gpu in gpus)
    message = f"{profile_name} repeats one scrape of GPU {gpu_labels}; restart the exporter."
    return CheckResult(WARNING, message, keep_firing_seconds=thresholds.silent_after)


def _check_driver_version(version: str, node_counts_by_version: Counter[str]) -> CheckResult:
    node_count = node_counts_by_version.total()
    if not version or node_count < 2:
        return RESULT_NO_INPUT
    common_version, common_count = node_counts_by_version.most_common(1)[0]
    if 2 * common_count <= node_count:  # No version has a majority.
        return RESULT_NO_INPUT
    if version == common_version:
        return RESULT_OK
    message = (
        f"The driver version is {version}; {common_count} nodes with this GPU model have {common_version}."
    )
    return CheckResult(WARNING, message)


def get_driver(node_health: NodeHealth) -> tuple[str, str] | None:
    """Return the model and the driver version of the GPU with the newest sample."""
    gpu = max(node_health.gpus.values(), key=lambda gpu: gpu.last_sample_time_seconds, default=None)
    return (gpu.model, gpu.driver_version) if gpu else None


def check_driver_versions(drivers_by_node: Mapping[str, tuple[str, str]]) -> dict[str, CheckResult]:
    """Compare each node's driver version with that of most nodes that have the same GPU model."""
    node_counts = Counter(drivers_by_node.values())
    versions_by_model: dict[str, Counter[str]] = defaultdict(Counter)
    for (model, version), node_count in node_counts.items():
        if version:
            versions_by_model[model][version] = node_count
    results = {
        (model, version): _check_driver_version(version, versions_by_model[model])
        for model, version in node_counts
    }
    return {node: results[driver] for node, driver in drivers_by_node.items()}
