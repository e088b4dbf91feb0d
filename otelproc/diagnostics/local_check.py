"""`otelproc check --local`: apply the passive rules to two scrapes of this node, then run active tests."""

import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from otelproc.attribution.device_index import DeviceIndexBuilder, Scrape
from otelproc.diagnostics.active_tests import evaluate_test_result
from otelproc.diagnostics.config import DiagnosticsConfig
from otelproc.diagnostics.local_allocations import LocalAllocations
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.extractors import build_metric_matcher
from otelproc.gpu.quantities import METRIC_MAPPINGS
from otelproc.gpu.readings import extract_readings
from otelproc.hardware import inventory
from otelproc.hardware.local_scraper import LocalScraper
from otelproc.health.monitor import HealthMonitor
from otelproc.health.reading_rules import GpuUse, classify_gpu_use
from otelproc.health.results import CRITICAL, LEVEL_NAMES, UNKNOWN, CheckResult
from otelproc.health.sample_times import SampleTimes
from otelproc.health.store import HealthStore
from otelproc.health.thresholds import HealthThresholds
from otelproc.otlp.metrics_builder import ScrapedSample
from otelproc.processors.health.commands import ActiveTestConfig, run_command
from otelproc.reports.health import build_health_report
from otelproc.reports.model import Caller, Report
from otelproc.runtime.tracked_map import InMemoryMap
from otelproc.runtime.units import NS_PER_SECOND

_SCRAPE_INTERVAL_SECONDS = 0.6
_PENDING_SECONDS = 0.5
"""No state is kept between runs, so a condition is a finding if it holds in both scrapes."""
_DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)


class _LocalScrape(NamedTuple):
    samples: Sequence[ScrapedSample]
    is_idle_by_device: Mapping[GpuDevice, bool]


def _observe_scrape(
    monitor: HealthMonitor, thresholds: HealthThresholds, allocations: LocalAllocations, scraper: LocalScraper
) -> _LocalScrape:
    """Scrape this node, and apply the passive rules to the samples."""
    time_seconds, samples = scraper.read_samples()
    batch = allocations.attribute_samples(samples)
    if batch is None:
        return _LocalScrape(samples, {})
    devices = DeviceIndexBuilder(build_metric_matcher(METRIC_MAPPINGS)).get_device_index(batch.series_set)
    readings = extract_readings([devices.plan], [batch.value_column], Counter())
    # The monitor gets the real time: both batches have the same timestamp, the watermark.
    time_ns = round(time_seconds * NS_PER_SECOND)
    scrape = Scrape(batch, time_ns, time_ns, devices)
    monitor.observe_scrapes([scrape], readings, is_frozen=None)
    idle_devices = {
        attribution.device
        for attribution, use in zip(devices.attributions, classify_gpu_use(readings, thresholds), strict=True)
        if use == GpuUse.IDLE
    }
    return _LocalScrape(samples, {device: device in idle_devices for device in monitor.list_devices(scrape)})


def build_device_environment(
    devices: Collection[GpuDevice], root_path: Path, *, includes_all_gpus: bool
) -> dict[str, str | None] | None:
    """Return the environment that restricts a test to `devices`, or None if no variable can select them."""
    environment: dict[str, str | None] = dict.fromkeys(_DEVICE_VARIABLES)
    sorted_devices = sorted(devices, key=lambda device: device.index or 0)
    if not inventory.read_amd_gpus(root_path):
        uuids = dict.fromkeys(f"GPU-{device.uuid}" for device in sorted_devices)
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}
    # HIP rejects amdsmi's UUIDs, and ROCr's indices follow KFD's order, not the PCI order.
    rocr_ids = inventory.read_rocr_ids(root_path)
    if all(device.pci in rocr_ids for device in devices):
        return environment | {
            "ROCR_VISIBLE_DEVICES": ",".join(rocr_ids[device.pci] for device in sorted_devices)
        }
    return environment if includes_all_gpus else None


def _find_testable_devices(allocations: LocalAllocations, scrape: _LocalScrape) -> set[GpuDevice]:
    """Poll the node's jobs, and return the devices that are available and were idle in `scrape`.

    A slice is returned only if all slices of its GPU are.
    """
    allocations.refresh_allocations()
    available_devices = allocations.find_available_devices(scrape.samples)
    busy_gpu_names = {
        device.name
        for device, is_idle in scrape.is_idle_by_device.items()
        if device not in available_devices or not is_idle
    }
    return {device for device in scrape.is_idle_by_device if device.name not in busy_gpu_names}


def _run_gpu_test(
    test: ActiveTestConfig, config: DiagnosticsConfig, allocations: LocalAllocations, scrape: _LocalScrape
) -> CheckResult | None:
    """Return None if the test's GPUs are not known to be free, or if a job gets one during the test."""
    devices = _find_testable_devices(allocations, scrape)
    includes_all_gpus = len(devices) == len(scrape.is_idle_by_device)
    accepts_subset = any("{gpus}" in argument for argument in test.command)
    if not devices or not (includes_all_gpus or accepts_subset):
        return None
    environment = build_device_environment(
        devices, config.slurm.root_path, includes_all_gpus=includes_all_gpus
    )
    if environment is None:
        return None

    def get_abort_reason() -> str:
        if devices <= _find_testable_devices(allocations, scrape):
            return ""
        return "A GPU of the test is no longer known to be free."

    physical_gpus = sorted({(device.index or 0, device.uuid) for device in devices})
    index_list = ",".join(str(index) for index, _ in physical_gpus)
    command = [argument.replace("{gpus}", index_list) for argument in test.command]
    result = run_command(command, test.timeout, environment, get_abort_reason=get_abort_reason)
    if result.was_aborted:
        return None
    if any(device.is_sliced for device in devices):
        expected_gpu_count = 1
    elif includes_all_gpus:
        gres = allocations.node_registry.get_node_gres(allocations.node)
        expected_gpu_count = max(len(physical_gpus), len(gres.gpu_types))
    else:
        expected_gpu_count = len(physical_gpus)
    return evaluate_test_result(test, result, expected_gpu_count)


def _build_result_row(node: str, check_name: str, result: CheckResult) -> dict[str, object]:
    return {
        "level": LEVEL_NAMES[result.level],
        "node": node,
        "gpu": "",
        "check": check_name,
        "jobs": "",
        "since": time.time(),
        "finding": result.message,
    }


def run_local_check(config: DiagnosticsConfig, run_tests: bool) -> Report:
    thresholds = config.health.model_copy(
        update={"throttling_for": _PENDING_SECONDS, "leftover_for": _PENDING_SECONDS}
    )
    scraper = LocalScraper(config.slurm.root_path)
    with closing(LocalAllocations(config.slurm)) as allocations:
        node = allocations.node
        get_node_gres = allocations.node_registry.get_node_gres
        store = HealthStore(InMemoryMap(), SampleTimes.create_in_memory(), config.health.skip)
        monitor = HealthMonitor(thresholds, store, get_node_gres, lambda node: True)
        _observe_scrape(monitor, thresholds, allocations, scraper)
        time.sleep(_SCRAPE_INTERVAL_SECONDS)
        scrape = _observe_scrape(monitor, thresholds, allocations, scraper)
        report = build_health_report({node: store.ensure_node(node).health}, Caller(None))
        for source, error in scraper.failures.items():
            is_gpu_failure = scraper.is_gpu_failure(source, expects_gpus=bool(get_node_gres(node).gpu_types))
            failure_result = CheckResult(
                CRITICAL if is_gpu_failure else UNKNOWN, f"Cannot read {source}: {error}."
            )
            report.rows.append(_build_result_row(node, "reading", failure_result))
        if allocations.last_error:
            report.notes.append(f"Cannot get this node's GPUs and jobs from Slurm: {allocations.last_error}.")
        tests = config.health.tests if run_tests else {}
        for name, test in tests.items():
            result = None
            if not test.uses_gpus:
                result = evaluate_test_result(test, run_command(test.command, test.timeout), 0)
            elif not scraper.failures:  # After an incomplete scrape, no GPU is known to be idle.
                result = _run_gpu_test(test, config, allocations, scrape)
            if result is None:
                report.notes.append(f"The test {name} was skipped: its GPUs are not known to be free.")
            else:
                report.rows.append(_build_result_row(node, name, result))
    return report
