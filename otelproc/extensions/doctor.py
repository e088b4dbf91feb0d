"""The checks of `otelproc doctor` that explain why job labels are missing or wrong, and how to fix them."""

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from otelproc.attribution.attributor import UNKNOWN_REASON_DESCRIPTIONS
from otelproc.attribution.cluster_poller import ClusterPoller
from otelproc.attribution.mapping.mapper import GpuIndexMapper
from otelproc.attribution.mapping.node_mapping import MappingStatus
from otelproc.attribution.node_resolver import OTHER_CLUSTER_PREFIX
from otelproc.component import Diagnostic
from otelproc.extensions.gpu_status_cache import RECENT_WINDOW_NS, GpuStatus, GpuStatusCache
from otelproc.gpu.quantities import Quantity
from otelproc.health.inventory_rules import is_in_maintenance
from otelproc.runtime.units import NS_PER_SECOND
from otelproc.slurm.node_registry import NodeRegistry

_REFRESH_SETTINGS = {
    "dcgm-exporter": "dcgm-exporter's --collect-interval (DCGM_EXPORTER_INTERVAL; 30000 ms by default)",
    "rdc": "the RDC plugin's --rdc_update_freq (10 s by default)",
    "collector-dcgm": "the dcgm receiver's collection_interval (20 s by default)",
}
_ORDER_ADVICE = "Run `otelproc gpus --device-order` on an affected node, and add its output to the config."
_DEVICE_ORDER_REASONS = (
    "slices_not_placed",
    "more_gpus_than_slurm",
    "device_not_placed",
    "device_order_unusable",
    "device_order_contradicted",
)
_IDLE_UTILIZATION_RANGE = (0, 0.05)
_BUSY_UTILIZATION_RANGE = (0.5, 2)
_MAX_LISTED_NAMES = 5
_MAX_LISTED_HOSTS = 10
_MAX_SUGGESTION_CANDIDATES = 5000
_TOKEN_WARNING_SECONDS = 600
_MAX_CLOCK_OFFSET_SECONDS = 2
_MAX_ARRIVAL_DELAY_SECONDS = 30


def format_name_list(names: Collection[str]) -> str:
    text = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def check_slurm_access(
    poller: ClusterPoller, source_type: str, token_expiry_seconds: float | None, now_seconds: float
) -> Iterator[Diagnostic]:
    if outage_reason := poller.get_outage_reason():
        yield Diagnostic("problem", "Slurm", f"No jobs come from {source_type}: {outage_reason}.")
    elif poller.source.failure:
        yield Diagnostic("problem", "Slurm", f"New jobs cannot be looked up: {poller.source.failure}.")
    else:
        node_count = len(poller.node_registry.nodes)
        yield Diagnostic("ok", "Slurm", f"Jobs are read from {source_type}, for {node_count} nodes.")
    if token_expiry_seconds:
        remaining_seconds = token_expiry_seconds - now_seconds
        advice = "Check that otelproc-token.timer is running."
        if remaining_seconds <= 0:
            yield Diagnostic("problem", "token", f"The token has expired. {advice}")
        elif remaining_seconds < _TOKEN_WARNING_SECONDS:
            yield Diagnostic("warning", "token", f"The token expires in {remaining_seconds:.0f} s. {advice}")


def _parse_numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]


def suggest_node_name(host: str, nodes: Collection[str]) -> str | None:
    """Return the most similar of `nodes` that has the same numbers as `host`, or else the only node."""
    short_name = re.sub(r"[.:].*", "", host).lower()
    numbers = _parse_numbers(short_name)
    for node in difflib.get_close_matches(short_name, nodes, n=50, cutoff=0.4):
        if _parse_numbers(node) == numbers:
            return node
    return next(iter(nodes)) if len(nodes) == 1 else None


def _describe_window(uptime_ns: int) -> str:
    if uptime_ns >= RECENT_WINDOW_NS:
        return "in the last ten minutes"
    return f"since the start, {uptime_ns // NS_PER_SECOND} s ago"


def check_node_coverage(
    status_cache: GpuStatusCache, poller: ClusterPoller, now_ns: int, uptime_ns: int
) -> Iterator[Diagnostic]:
    expected_nodes = [
        node
        for node, status in poller.node_statuses.items()
        if poller.node_registry.get_node_gres(node).gpu_types and not is_in_maintenance(status)
    ]
    missing_nodes = [node for node in expected_nodes if not status_cache.is_reporting(node, now_ns)]
    if missing_nodes and status_cache.last_arrivals:
        message = (
            f"{len(missing_nodes)} of {len(expected_nodes)} GPU nodes have sent no sample "
            f"{_describe_window(uptime_ns)}: {format_name_list(missing_nodes)}. "
            "Check their exporters and scrape targets. "
            "If other replicas receive their samples, set `expect_all_nodes: false`."
        )
        yield Diagnostic("problem", "samples", message)


def check_hosts(
    status_cache: GpuStatusCache, node_registry: NodeRegistry, now_ns: int, uptime_ns: int
) -> Iterator[Diagnostic]:
    unresolved_hosts = []
    if node_registry.nodes:
        unresolved_hosts = [
            host for host in status_cache.unresolved_hosts if not node_registry.find_node_name(host)
        ]
    yield from _describe_unresolved_hosts(unresolved_hosts, node_registry)
    offset_seconds_by_node = {
        node: offset_ns / NS_PER_SECOND
        for node, (_, offset_ns) in status_cache.last_arrivals.items()
        if status_cache.is_reporting(node, now_ns)
    }
    if offset_seconds_by_node:
        yield Diagnostic(
            "ok", "samples", f"GPU samples arrive from {format_name_list(offset_seconds_by_node)}."
        )
    elif not unresolved_hosts:
        message = (
            f"No GPU sample has arrived {_describe_window(uptime_ns)}. Check the senders and scrape targets."
        )
        yield Diagnostic("problem", "samples", message)
    yield from _check_node_clocks(offset_seconds_by_node)


def _describe_unresolved_hosts(hosts: Sequence[str], node_registry: NodeRegistry) -> Iterator[Diagnostic]:
    for host in hosts[:_MAX_LISTED_HOSTS]:
        if host.startswith(OTHER_CLUSTER_PREFIX):
            advice = "Give each cluster its own receiver and pipeline."
            message = f"GPU points of {host} reach the slurm processor of another cluster. {advice}"
            yield Diagnostic("problem", "hosts", message)
            continue
        if not host or re.match(r"localhost|127\.|\[::1", host):
            advice = "Scrape the exporter by its node's name, set host.name in the Collector, or set `node`."
            yield Diagnostic("problem", "hosts", f"GPU points have no usable host name. {advice}")
            continue
        node = suggest_node_name(host, list(node_registry.nodes)[:_MAX_SUGGESTION_CANDIDATES])
        instruction = f"If it is {node}, add" if node else "Add"
        config_entry = f'node_aliases: {{"{host}": {node or "NODE"}}}'
        message = f"{host} matches no Slurm node. {instruction} `{config_entry}`, or set node_from."
        yield Diagnostic("problem", "hosts", message)
    omitted_count = len(hosts) - _MAX_LISTED_HOSTS
    if omitted_count > 0:
        yield Diagnostic("problem", "hosts", f"{omitted_count} more hosts match no Slurm node.")


def _check_node_clocks(offset_seconds_by_node: dict[str, float]) -> Iterator[Diagnostic]:
    """Each offset is the timestamp of the node's last sample minus its arrival time."""
    leads_seconds = {
        node: offset for node, offset in offset_seconds_by_node.items() if offset > _MAX_CLOCK_OFFSET_SECONDS
    }
    if leads_seconds:
        message = (
            f"The clocks of {format_name_list(leads_seconds)} are up to "
            f"{max(leads_seconds.values()):.0f} s ahead of Slurm's. Check NTP."
        )
        yield Diagnostic("problem", "clocks", message)
    delays_seconds = {
        node: -offset
        for node, offset in offset_seconds_by_node.items()
        if offset < -_MAX_ARRIVAL_DELAY_SECONDS
    }
    if delays_seconds:
        message = (
            f"Samples of {format_name_list(delays_seconds)} arrive up to "
            f"{max(delays_seconds.values()):.0f} s after their timestamps. "
            "This is expected for a backlog. Otherwise their clocks are behind: check NTP."
        )
        yield Diagnostic("warning", "clocks", message)


def check_system_clock(error_seconds: float) -> Iterator[Diagnostic]:
    if abs(error_seconds) > _MAX_CLOCK_OFFSET_SECONDS:
        direction = "ahead of" if error_seconds > 0 else "behind"
        message = (
            f"This host's clock is {abs(error_seconds):.0f} s {direction} the controller's, which otelproc "
            "uses instead. A Collector on this host sets wrong timestamps. Check NTP."
        )
        yield Diagnostic("problem", "clocks", message)


def check_mappings(status_cache: GpuStatusCache, mapper: GpuIndexMapper, now_ns: int) -> Iterator[Diagnostic]:
    nodes = [node for node in status_cache.last_arrivals if status_cache.is_reporting(node, now_ns)]
    nodes_by_status = defaultdict(list)
    for node in nodes:
        nodes_by_status[mapper.get_status(node)].append(node)
    for status in MappingStatus:
        if nodes_by_status[status]:
            node_list = format_name_list(nodes_by_status[status])
            message = f"The mapping to Slurm's GPU indices is {status} on {node_list}."
            yield Diagnostic(
                "warning" if status is MappingStatus.CONTRADICTED else "ok", "device order", message
            )
    overridden_nodes = [node for node in nodes if mapper.is_source_overridden(node)]
    if overridden_nodes:
        node_list = format_name_list(overridden_nodes)
        message = f"GPU memory use on {node_list} contradicts the order from device_order or gres.conf."
        yield Diagnostic("problem", "device order", f"{message} {_ORDER_ADVICE}")


def list_unrecognized_metrics(status_cache: GpuStatusCache) -> Iterator[Diagnostic]:
    names_by_label = defaultdict(list)
    for name, label in sorted(status_cache.unrecognized_metrics.items()):
        names_by_label[label].append(name)
    for label, names in names_by_label.items():
        # Log records and spans have no metric name, and the empty prefix matches everything.
        name_list = format_name_list([name or "log records or spans" for name in names])
        config_entry = json.dumps({f"by-{label}": {"metrics": names[:20], "index": [label]}})
        message = (
            f"Points of {name_list} have the label {label} but match no known exporter, so they get no job "
            "attributes. If the label is the GPU's index on the node, and not within a job, "
            f"add `dialects: {config_entry}`."
        )
        yield Diagnostic("warning", "dialects", message)


def _has_state_and_utilization(status: GpuStatus, state: str, utilization_range: tuple[float, float]) -> bool:
    minimum, maximum = utilization_range
    utilization = status.readings.get(Quantity.UTILIZATION, -1)
    return status.attribution.allocation.state == state and minimum <= utilization <= maximum


def check_gpu_statuses(status_cache: GpuStatusCache, now_ns: int) -> Iterator[Diagnostic]:
    nodes_by_unknown_reason = defaultdict(set)
    repeating_nodes_by_profile = defaultdict(set)
    allocated_idle_nodes = set()
    free_busy_nodes = set()
    for status in status_cache.iter_current_statuses(now_ns):
        node = status.attribution.node or ""
        device = status.attribution.device
        if reason := status.attribution.allocation.reason:
            nodes_by_unknown_reason[reason].add(node)
        if device and status.change_count >= 2 and status.repeat_count >= max(2, 0.6 * status.change_count):
            repeating_nodes_by_profile[device.profile_name].add(node)
        if _has_state_and_utilization(status, "allocated", _IDLE_UTILIZATION_RANGE):
            allocated_idle_nodes.add(node)
        if _has_state_and_utilization(status, "free", _BUSY_UTILIZATION_RANGE):
            free_busy_nodes.add(node)
    for reason, nodes in nodes_by_unknown_reason.items():
        description = UNKNOWN_REASON_DESCRIPTIONS.get(reason, reason)
        message = f"GPUs on {format_name_list(nodes)} are unknown: {description}."
        if reason in _DEVICE_ORDER_REASONS:
            yield Diagnostic("problem", "device order", f"{message} {_ORDER_ADVICE}")
        else:
            yield Diagnostic("problem" if reason == "jobs_hidden" else "warning", "attribution", message)
    if mismatched_nodes := allocated_idle_nodes & free_busy_nodes:
        message = (
            f"On {format_name_list(mismatched_nodes)}: allocated GPU idle, free GPU active. "
            f"The device order may be wrong. {_ORDER_ADVICE}"
        )
        yield Diagnostic("problem", "device order", message)
    for profile_name, nodes in repeating_nodes_by_profile.items():
        setting = _REFRESH_SETTINGS.get(profile_name, "the exporter's refresh interval")
        message = (
            f"The exporter on {format_name_list(nodes)} repeats its readings, so a job can get the readings "
            f"of the previous job. Lower {setting} to the scrape interval."
        )
        yield Diagnostic("warning", "exporter", message)
