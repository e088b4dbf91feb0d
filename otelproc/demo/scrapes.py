"""Metrics of the simulated nodes' GPU exporters, encoded as OTLP the way a scraping Collector sends them."""

import random
import struct
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.demo.cluster import GPUS_PER_NODE, SimulatedCluster, SimulatedNode, compute_nvidia_watts
from otelproc.pdata.attributes import encode_attributes
from otelproc.pdata.protobuf import encode_delimited

type ValueFunction = Callable[[float, float], float]
"""Computes a metric's value from the GPU's utilization (0 to 1) and the cluster's uptime in seconds."""


def _make_constant(value: float) -> ValueFunction:
    return lambda utilization, uptime_seconds: value


_NVIDIA_VALUE_FUNCTIONS: dict[str, ValueFunction] = {
    "DCGM_FI_DEV_GPU_UTIL": lambda utilization, uptime_seconds: round(100 * utilization),
    "DCGM_FI_DEV_MEM_COPY_UTIL": lambda utilization, uptime_seconds: round(60 * utilization),
    "DCGM_FI_DEV_POWER_USAGE": lambda utilization, uptime_seconds: round(
        compute_nvidia_watts(utilization), 3
    ),
    "DCGM_FI_DEV_GPU_TEMP": lambda utilization, uptime_seconds: round(32 + 40 * utilization),
    "DCGM_FI_DEV_MEMORY_TEMP": lambda utilization, uptime_seconds: round(38 + 40 * utilization),
    "DCGM_FI_DEV_SM_CLOCK": lambda utilization, uptime_seconds: 1980 if utilization else 345,
    "DCGM_FI_DEV_MEM_CLOCK": _make_constant(2619),
    "DCGM_FI_DEV_FB_USED": lambda utilization, uptime_seconds: round(72000 * round(utilization, 1)),
    "DCGM_FI_DEV_FB_FREE": lambda utilization, uptime_seconds: 81080 - round(72000 * round(utilization, 1)),
    "DCGM_FI_DEV_FB_RESERVED": _make_constant(479),
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE": lambda utilization, uptime_seconds: round(utilization, 6),
    "DCGM_FI_PROF_SM_ACTIVE": lambda utilization, uptime_seconds: round(0.85 * utilization, 6),
    "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE": lambda utilization, uptime_seconds: round(0.5 * utilization, 6),
    "DCGM_FI_PROF_DRAM_ACTIVE": lambda utilization, uptime_seconds: round(0.4 * utilization, 6),
    "DCGM_FI_PROF_PCIE_TX_BYTES": lambda utilization, uptime_seconds: round(
        9e8 * utilization + uptime_seconds % 977
    ),
    "DCGM_FI_PROF_PCIE_RX_BYTES": lambda utilization, uptime_seconds: round(
        4e9 * utilization + uptime_seconds % 787
    ),
    "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL": lambda utilization, uptime_seconds: round(3100 * uptime_seconds),
    "DCGM_FI_DEV_ENC_UTIL": _make_constant(0),
    "DCGM_FI_DEV_DEC_UTIL": _make_constant(0),
    "DCGM_FI_DEV_XID_ERRORS": _make_constant(0),
    "DCGM_FI_DEV_ROW_REMAP_FAILURE": _make_constant(0),
    "DCGM_FI_DEV_PCIE_REPLAY_COUNTER": _make_constant(0),
    "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS": _make_constant(0),
    "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS": _make_constant(0),
}
_AMD_VALUE_FUNCTIONS: dict[str, ValueFunction] = {
    "gpu_gfx_activity": lambda utilization, uptime_seconds: round(100 * utilization),
    "gpu_package_power": lambda utilization, uptime_seconds: round(130 + 590 * utilization),
    "gpu_junction_temperature": lambda utilization, uptime_seconds: round(40 + 42 * utilization),
    "gpu_used_vram": lambda utilization, uptime_seconds: round(170000 * round(utilization, 1)),
    "gpu_total_vram": _make_constant(196592),
    "gpu_ecc_uncorrect_total": _make_constant(0),
    "gpu_health": _make_constant(1),
}
_VALUE_FUNCTIONS_BY_VENDOR = {"nvidia": _NVIDIA_VALUE_FUNCTIONS, "amd": _AMD_VALUE_FUNCTIONS}
_COUNTER_SUFFIXES = ("_COUNTER", "_ROWS", "_BANDWIDTH_TOTAL", "_ENERGY_CONSUMPTION")
_SCOPE_NAME = "github.com/open-telemetry/opentelemetry-collector-contrib/receiver/prometheusreceiver"

# Requests are encoded by hand, so that the benchmarks can generate load quickly. In a NumberDataPoint,
# as_double is field 4 and time_unix_nano is field 3; both have the 64-bit wire type.
_AS_DOUBLE_TAG = 0x21
_TIME_UNIX_NANO_TAG = 0x19
_pack_value_and_time = struct.Struct("<BdBQ").pack
_CUMULATIVE_MONOTONIC_FIELDS = b"\x10\x02\x18\x01"
"""The fields aggregation_temporality (cumulative) and is_monotonic (true) of a Sum."""


def build_gpu_labels(node: SimulatedNode, gpu_index: int) -> dict[str, str]:
    device_id = random.Random(f"{node.name} {gpu_index}").getrandbits(128)
    if node.vendor == "amd":
        return {
            "card_model": "MI300X",
            "gpu_compute_partition_type": "spx",
            "gpu_id": str(gpu_index),
            "hostname": node.name,
            "serial_number": str(device_id % 10**12),
        }
    return {
        "DCGM_FI_DRIVER_VERSION": "580.105.08",
        "Hostname": node.name,
        "UUID": f"GPU-{uuid.UUID(int=device_id)}",
        "device": f"nvidia{gpu_index}",
        "gpu": str(gpu_index),
        "modelName": "NVIDIA H100 80GB HBM3",
        "pci_bus_id": f"00000000:{0x18 + 0x11 * gpu_index:02X}:00.0",
    }


@cache
def _encode_node_attributes(node: SimulatedNode) -> tuple[bytes, list[bytes]]:
    """Return the node's encoded resource, and the encoded data point attributes of each GPU."""
    resource = {
        "service.name": "gpus",
        "server.address": node.name,
        "service.instance.id": f"{node.name}:9400",
        "server.port": "9400",
        "url.scheme": "http",
    }
    gpu_attributes = [
        encode_attributes(build_gpu_labels(node, gpu_index).items(), 7) for gpu_index in range(GPUS_PER_NODE)
    ]
    return encode_delimited(1, encode_attributes(resource.items(), 1)), gpu_attributes


@cache
def _encode_metric_header(name: str) -> bytes:
    metric_type = "counter" if name.endswith(_COUNTER_SUFFIXES) else "gauge"
    metadata = [KeyValue(key="prometheus.type", value=AnyValue(string_value=metric_type))]
    return metrics_pb2.Metric(name=name, description="Simulated.", metadata=metadata).SerializeToString()


def read_metric_values(
    cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float
) -> dict[str, list[float]]:
    """Return the value for each GPU of `node`, by metric name."""
    uptime_seconds = time_seconds - cluster.start_seconds
    utilizations = [
        cluster.get_gpu_utilization(node, gpu_index, time_seconds) for gpu_index in range(GPUS_PER_NODE)
    ]
    values_by_name = {
        name: [compute_value(utilization, uptime_seconds) for utilization in utilizations]
        for name, compute_value in _VALUE_FUNCTIONS_BY_VENDOR[node.vendor].items()
    }
    if node.vendor == "nvidia":
        values_by_name["DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"] = [
            round(1000 * joules) for joules in cluster.read_energy_joules(node, time_seconds)
        ]
    return values_by_name


def build_scrape_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    return encode_scrape(node, read_metric_values(cluster, node, time_seconds), time_seconds)


def encode_scrape(
    node: SimulatedNode, values_by_name: Mapping[str, Sequence[float]], time_seconds: float
) -> bytes:
    """Encode one scrape of `node` as an OTLP request. Concatenated requests are also a valid request."""
    resource, gpu_attributes = _encode_node_attributes(node)
    timestamp_ns = int(time_seconds * 1000) * 1_000_000
    metrics = []
    for name, values in values_by_name.items():
        points = []
        for value, attributes in zip(values, gpu_attributes, strict=True):
            point = _pack_value_and_time(_AS_DOUBLE_TAG, value, _TIME_UNIX_NANO_TAG, timestamp_ns)
            points.append(encode_delimited(1, point + attributes))
        if name.endswith(_COUNTER_SUFFIXES):
            data = encode_delimited(7, b"".join(points) + _CUMULATIVE_MONOTONIC_FIELDS)  # Metric.sum
        else:
            data = encode_delimited(5, b"".join(points))  # Metric.gauge
        metrics.append(encode_delimited(2, _encode_metric_header(name) + data))
    random.shuffle(metrics)  # The Collector also sends the metrics of a scrape in random order.
    scope = encode_delimited(1, encode_delimited(1, _SCOPE_NAME.encode()))
    scope_metrics = encode_delimited(2, scope + b"".join(metrics))
    return encode_delimited(1, resource + scope_metrics)
