"""The rules that evaluate a node's own metrics: InfiniBand ports, PCIe links and file systems."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from otelproc.hardware.sysfs import SYSTEM_MOUNTS
from otelproc.health.gpu_rules import CheckRule
from otelproc.health.inputs import InputValues
from otelproc.health.results import CRITICAL, RESULT_NO_INPUT, WARNING, CheckResult, merge_results
from otelproc.health.rule_context import RuleContext

_PORT_STATE_ACTIVE = 4
_PHYSICAL_STATE_LINK_UP = 5
_BYTES_PER_GIGABIT = 1.25e8
_ALWAYS_FULL_FILE_SYSTEMS = ("squashfs", "iso9660", "erofs", "fuse.")
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "wekafs", "panfs")
_WARNING_ONLY_FILE_SYSTEMS = (*_NETWORK_FILE_SYSTEMS, "tmpfs", "ramfs")
"""Draining nodes does not free a shared file system, and a tmpfs usually belongs to one job or container."""
_DISK_RESOURCES = (("avail_bytes", "size_bytes", "space"), ("files_free", "files", "inodes"))
"""The input for the free amount, the input for the total, and the resource's name in a message."""


def _group_by_labels(inputs: InputValues) -> dict[tuple[str, ...], dict[str, float]]:
    values_by_labels: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    for (input_name, *label_values), value in inputs.items():
        values_by_labels[tuple(label_values)][input_name] = value
    return values_by_labels


def _check_port(port: str, values: dict[str, float], context: RuleContext) -> Iterator[CheckResult]:
    thresholds = context.thresholds
    port_state = values.pop("state", None)
    physical_state = values.pop("physical", _PHYSICAL_STATE_LINK_UP)
    rate_gbps = values.pop("rate", 0) / _BYTES_PER_GIGABIT
    is_up = port_state == _PORT_STATE_ACTIVE and physical_state == _PHYSICAL_STATE_LINK_UP
    if port_state is not None:
        # A port that has never been up is assumed to have no cable.
        was_up = context.track_weekly_maximum(f"{port} up", is_up)
        if not is_up and (was_up or port in thresholds.infiniband_ports):
            yield CheckResult(CRITICAL, f"Port {port} is down.")
    if is_up and rate_gbps > 0:
        expected_gbps = thresholds.infiniband_gbps or context.track_weekly_maximum(f"{port} rate", rate_gbps)
        if rate_gbps < expected_gbps:
            yield CheckResult(WARNING, f"Port {port} runs at {rate_gbps:g} of {expected_gbps:g} Gb/s.")
    # The remaining values are error counters.
    for counter_name, count in values.items():
        increase = context.track_counter_increase(f"{port} {counter_name}", count)
        if increase and is_up:
            message = f"On port {port}, {counter_name} increased by {increase:,.0f}."
            yield CheckResult(WARNING, message, keep_firing_seconds=thresholds.events_last)


def _check_infiniband(inputs: InputValues, context: RuleContext) -> CheckResult:
    required_ports = context.thresholds.infiniband_ports
    values_by_port = {":".join(labels): values for labels, values in _group_by_labels(inputs).items()}
    context.rule_state.update({f"port {port}": context.time_seconds for port in values_by_port})
    last_seen_seconds = {
        key.removeprefix("port "): time_seconds
        for key, time_seconds in context.rule_state.items()
        if key.startswith("port ")
    }
    results = [
        CheckResult(CRITICAL, f"Port {port} is missing.")
        for port in sorted({*last_seen_seconds, *required_ports} - values_by_port.keys())
        if last_seen_seconds.get(port, 0) < context.previous_time_seconds
        and (port in required_ports or context.track_weekly_maximum(f"{port} up", 0))
    ]
    for port, values in values_by_port.items():
        results += _check_port(port, values, context)
    return merge_results(results)


def _check_pcie_width(inputs: InputValues, context: RuleContext) -> CheckResult:
    results = []
    for (_, segment, bus, device, function), lane_count in inputs.items():
        if lane_count <= 0:
            continue
        address = f"{segment}:{bus}:{device}.{function}"
        max_lane_count = context.track_weekly_maximum(f"{address} lanes", lane_count)
        if lane_count < max_lane_count:
            message = (
                f"The PCIe link of {address} has {lane_count:.0f} lanes, down from {max_lane_count:.0f}."
            )
            results.append(CheckResult(WARNING, message))
    return merge_results(results)


def _check_disk(inputs: InputValues, context: RuleContext) -> CheckResult:
    results = []
    thresholds = context.thresholds
    for (mount, file_system), values in _group_by_labels(inputs).items():
        if (
            values.get("readonly")
            or file_system.startswith(_ALWAYS_FULL_FILE_SYSTEMS)
            or SYSTEM_MOUNTS.match(mount)
        ):
            continue
        for free_input, total_input, resource in _DISK_RESOURCES:
            if free_input not in values or not values.get(total_input):
                continue
            used_ratio = 1 - values[free_input] / values[total_input]
            if used_ratio >= min(thresholds.disk_warning, thresholds.disk_critical):
                is_node_disk = mount in ("/", "/tmp") or not file_system.startswith(
                    _WARNING_ONLY_FILE_SYSTEMS
                )
                level = CRITICAL if used_ratio >= thresholds.disk_critical and is_node_disk else WARNING
                results.append(CheckResult(level, f"{mount} has {used_ratio:.0%} of its {resource} in use."))
    return merge_results(results)


def _check_mounts(inputs: InputValues, context: RuleContext) -> CheckResult:
    required_mounts = context.thresholds.mounts
    if not required_mounts:
        return RESULT_NO_INPUT
    results = []
    for mount in required_mounts:
        last_seen_key = f"mount {mount}"
        if inputs.get(("error", mount)) == 0:
            context.rule_state[last_seen_key] = context.time_seconds
        # A scrape can arrive in several requests, so the mount must be absent from the previous scrape too.
        if context.rule_state.get(last_seen_key, 0) < context.previous_time_seconds:
            results.append(CheckResult(CRITICAL, f"{mount} is not mounted, or does not respond."))
    return merge_results(results)


RULES: Mapping[str, CheckRule] = {
    "infiniband": _check_infiniband,
    "pcie_width": _check_pcie_width,
    "disk": _check_disk,
    "mounts": _check_mounts,
}
CHECKS = ("gpu_count", "silent", "driver_version", "frozen_exporter", *RULES)
