"""The requests that the benchmarks send.

They are built in advance, so the sender uses little CPU, and stored compressed, so it uses little memory.
A scrape gets its timestamp, its energy counters and its order of metrics when it is sent.
"""

import functools
import itertools
import json
import random
import struct
import time
from array import array
from collections.abc import Callable, Sequence
from compression import zstd
from typing import NamedTuple

from google.protobuf import json_format
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData, NumberDataPoint
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from scenarios import Scenario

from otelproc.demo import scrapes
from otelproc.demo.cluster import GPUS_PER_NODE, SimulatedCluster, SimulatedNode, compute_nvidia_watts
from otelproc.pdata.protobuf import encode_delimited

GPU_INDICES = range(GPUS_PER_NODE)
_UNIQUE_PLACEHOLDER = "#" * 12
_ENERGY_PLACEHOLDER_MILLIJOULES = 987_654_321_000
_BOOT_SECONDS = time.time() - 86_400
ROUND_COUNT = 3
"""The number of distinct scrapes of each node. Their gauge values are repeated in a cycle."""

type NumberEncoder = Callable[[int], bytes]


def _encode_decimal(number: int) -> bytes:
    return b"%d" % number


_encode_fixed64 = struct.Struct("<Q").pack
_NUMBER_ENCODERS = (struct.Struct("<d").pack, _encode_fixed64, _encode_decimal)


class _TemplateCluster(SimulatedCluster):
    def read_energy_joules(self, node: SimulatedNode, time_seconds: float) -> list[float]:
        return [_ENERGY_PLACEHOLDER_MILLIJOULES / 1000] * GPUS_PER_NODE


class ScrapeTemplate(NamedTuple):
    compressed_body: bytes
    timestamp_ns: int
    """The timestamp of the points in the body. 0 if they have none."""
    encode_time: NumberEncoder
    encode_energy: NumberEncoder | None
    """None if the body has no energy counter."""
    metric_offsets: Sequence[int]
    """The boundaries of the metrics in the body. Empty if their order is fixed."""
    gpu_watts: Sequence[float]

    def render_body(self, time_seconds: float) -> bytes:
        body = zstd.decompress(self.compressed_body)
        if self.metric_offsets:
            metrics = [body[start:end] for start, end in itertools.pairwise(self.metric_offsets)]
            random.shuffle(metrics)
            body = b"".join((body[: self.metric_offsets[0]], *metrics))
        if self.timestamp_ns:
            body = body.replace(
                self.encode_time(self.timestamp_ns), self.encode_time(_to_nanoseconds(time_seconds))
            )
        if encode := self.encode_energy:
            first_segment, *segments = body.split(encode(_ENERGY_PLACEHOLDER_MILLIJOULES))
            parts = [first_segment]
            for watts, segment in zip(self.gpu_watts, segments, strict=True):
                parts += (encode(round(1000 * watts * (time_seconds - _BOOT_SECONDS))), segment)
            body = b"".join(parts)
        return body


type Rounds = list[list[ScrapeTemplate]]
"""Each round has one scrape of every node."""


def _to_nanoseconds(seconds: float) -> int:
    return int(seconds * 1000) * 1_000_000


def _build_key_values(labels: dict[str, str]) -> list[KeyValue]:
    return [KeyValue(key=key, value=AnyValue(string_value=value)) for key, value in labels.items()]


def _build_resource(node: SimulatedNode) -> dict:
    return {
        "attributes": _build_key_values({"service.name": "gpus", "service.instance.id": f"{node.name}:9400"})
    }


def build_exposition(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    labels = [
        ",".join(f'{key}="{value}"' for key, value in scrapes.build_gpu_labels(node, gpu).items())
        for gpu in GPU_INDICES
    ]
    lines = []
    for name, values in scrapes.read_metric_values(cluster, node, time_seconds).items():
        lines.append(f"# HELP {name} Simulated.\n# TYPE {name} gauge\n")
        lines.extend(f"{name}{{{labels[gpu]}}} {values[gpu]}\n" for gpu in GPU_INDICES)
    return "".join(lines).encode()


def _build_histogram_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    age_seconds = int(time_seconds - cluster.start_seconds) + 1
    common_fields = {
        "time_unix_nano": _to_nanoseconds(time_seconds),
        "explicit_bounds": [2.0**index for index in range(9)],
    }
    common_fields |= {
        "bucket_counts": [age_seconds] * 10,
        "count": 10 * age_seconds,
        "sum": 1.5 * age_seconds,
    }
    points = [
        common_fields | {"attributes": _build_key_values(scrapes.build_gpu_labels(node, gpu))}
        for gpu in GPU_INDICES
    ]
    data = {"aggregation_temporality": 2, "data_points": points}
    metrics = [{"name": f"kernel.time{index}", "unit": "ms", "histogram": data} for index in range(25)]
    resources = [{"resource": _build_resource(node), "scope_metrics": [{"metrics": metrics}]}]
    return MetricsData(resource_metrics=resources).SerializeToString()


def _list_points(message: MetricsData) -> list[NumberDataPoint]:
    metrics = message.resource_metrics[0].scope_metrics[0].metrics
    return [point for metric in metrics for point in getattr(metric, metric.WhichOneof("data")).data_points]


def _build_uneven_label_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    """Add a label whose length depends on the node and the GPU, as the name of a pod does."""
    message = MetricsData.FromString(scrapes.build_scrape_request(cluster, node, time_seconds))
    rng = random.Random(node.index)
    pod_names = ["p" * rng.randint(5, 40) for _ in GPU_INDICES]
    for index, point in enumerate(_list_points(message)):
        point.attributes.extend(_build_key_values({"pod": pod_names[index % GPUS_PER_NODE]}))
    return message.SerializeToString()


def _build_integer_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    message = MetricsData.FromString(scrapes.build_scrape_request(cluster, node, time_seconds))
    for point in _list_points(message):
        point.as_int = round(point.as_double)
    return message.SerializeToString()


def _split_scrape(request: bytes, rng: random.Random) -> tuple[bytes, bytes]:
    """Divide one node's scrape at a random point, as the batch processor does at `send_batch_max_size`."""
    head, tail = MetricsData.FromString(request), MetricsData.FromString(request)
    head_metrics = head.resource_metrics[0].scope_metrics[0].metrics
    tail_metrics = tail.resource_metrics[0].scope_metrics[0].metrics
    metric_index = rng.randrange(len(head_metrics))
    point_index = rng.randrange(1, GPUS_PER_NODE)
    data_field = head_metrics[metric_index].WhichOneof("data")
    del head_metrics[metric_index + 1 :]
    del getattr(head_metrics[-1], data_field).data_points[point_index:]
    del tail_metrics[:metric_index]
    del getattr(tail_metrics[0], data_field).data_points[:point_index]
    return head.SerializeToString(), tail.SerializeToString()


def _build_unique_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    message = MetricsData.FromString(scrapes.build_scrape_request(cluster, node, time_seconds))
    for index, point in enumerate(_list_points(message)):
        point.attributes.extend(_build_key_values({"request": f"{_UNIQUE_PLACEHOLDER}-{index}"}))
    return message.SerializeToString()


def _build_records(node: SimulatedNode, build_fields: Callable[[int], dict]) -> list[dict]:
    labels = [_build_key_values(scrapes.build_gpu_labels(node, gpu)) for gpu in GPU_INDICES]
    return [{"attributes": labels[index % GPUS_PER_NODE], **build_fields(index)} for index in range(200)]


def _build_logs_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    def build_log_fields(step: int) -> dict:
        return {
            "time_unix_nano": _to_nanoseconds(time_seconds),
            "body": {"string_value": f"step {step}: loss {time_seconds / (step + 1)}"},
        }

    scopes = [{"log_records": _build_records(node, build_log_fields)}]
    return LogsData(
        resource_logs=[{"resource": _build_resource(node), "scope_logs": scopes}]
    ).SerializeToString()


def _build_traces_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    def build_span_fields(step: int) -> dict:
        ids = {
            "trace_id": struct.pack("<Qd", node.index, time_seconds),
            "span_id": struct.pack("<Q", step + 1),
        }
        return {
            "name": "forward",
            "start_time_unix_nano": _to_nanoseconds(time_seconds),
            "end_time_unix_nano": _to_nanoseconds(time_seconds),
            **ids,
        }

    scopes = [{"spans": _build_records(node, build_span_fields)}]
    return TracesData(
        resource_spans=[{"resource": _build_resource(node), "scope_spans": scopes}]
    ).SerializeToString()


def _build_sdk_request(cluster: SimulatedCluster, node: SimulatedNode, time_seconds: float) -> bytes:
    from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.resources import Resource

    reader = InMemoryMetricReader()
    labels = [scrapes.build_gpu_labels(node, gpu) for gpu in GPU_INDICES]
    provider = MeterProvider([reader], Resource.create({"host.name": node.name}), shutdown_on_exit=False)
    for name, values in scrapes.read_metric_values(cluster, node, time_seconds).items():
        gauge = provider.get_meter("gpus").create_gauge(name)
        for gpu in GPU_INDICES:
            gauge.set(values[gpu], labels[gpu])
    return encode_metrics(reader.get_metrics_data()).SerializeToString()


REQUEST_BUILDERS = {
    "dcgm": scrapes.build_scrape_request,
    "amd": scrapes.build_scrape_request,
    "histograms": _build_histogram_request,
    "uneven labels": _build_uneven_label_request,
    "integers": _build_integer_request,
    "unique": _build_unique_request,
    "logs": _build_logs_request,
    "traces": _build_traces_request,
    "sdk": _build_sdk_request,
    "exposition": build_exposition,
}
_SHUFFLED_LOADS = ("dcgm", "amd", "uneven labels", "integers", "unique")
"""The loads that imitate a scraping Collector, which sends the metrics of each scrape in random order."""


def create_cluster(
    load: str,
    node_count: int,
    run_seconds: tuple[int, int],
    cluster_type: type[SimulatedCluster] = SimulatedCluster,
) -> SimulatedCluster:
    node_counts = (0, node_count) if load == "amd" else (node_count, 0)
    return cluster_type.from_node_counts(*node_counts, int(time.time()) - 2, run_seconds)


def count_points_per_node(load: str) -> int:
    cluster = create_cluster(load, 1, (60, 60))
    return GPUS_PER_NODE * len(scrapes.read_metric_values(cluster, cluster.nodes[0], time.time()))


def read_timestamp_ns(request: bytes) -> int:
    metric = MetricsData.FromString(request).resource_metrics[0].scope_metrics[0].metrics[0]
    return getattr(metric, metric.WhichOneof("data")).data_points[0].time_unix_nano


def _find_metric_offsets(request: bytes) -> Sequence[int]:
    """`request` must have one scope, and end with its metrics."""
    metrics = MetricsData.FromString(request).resource_metrics[0].scope_metrics[0].metrics
    field_sizes = [len(encode_delimited(2, metric.SerializeToString())) for metric in metrics]
    return array("I", itertools.accumulate(field_sizes, initial=len(request) - sum(field_sizes)))


def _convert_to_json(request: bytes) -> bytes:
    message = MetricsData.FromString(request).resource_metrics[0]
    document = json_format.MessageToDict(message, use_integers_for_enums=True)
    return json.dumps(document, separators=(",", ":")).encode()


def create_template(
    body: bytes,
    timestamp_ns: int,
    gpu_watts: Sequence[float],
    *,
    is_json: bool = False,
    is_shuffled: bool = False,
) -> ScrapeTemplate:
    if is_json:
        body = _convert_to_json(body)
    return ScrapeTemplate(
        zstd.compress(body, 1),
        timestamp_ns,
        _encode_decimal if is_json else _encode_fixed64,
        next(
            (encode for encode in _NUMBER_ENCODERS if encode(_ENERGY_PLACEHOLDER_MILLIJOULES) in body), None
        ),
        _find_metric_offsets(body) if is_shuffled and not is_json else (),
        gpu_watts,
    )


@functools.cache
def build_rounds(load: str, node_count: int, is_json: bool = False) -> Rounds:
    cluster = create_cluster(load, node_count, (86_000, 86_000), _TemplateCluster)
    rounds: Rounds = [[] for _ in range(ROUND_COUNT)]
    for node in cluster.nodes:
        utilizations = (cluster.get_gpu_utilization(node, gpu, cluster.start_seconds) for gpu in GPU_INDICES)
        gpu_watts = array("d", map(compute_nvidia_watts, utilizations))
        for round_index, templates in enumerate(rounds):
            time_seconds = cluster.start_seconds + 1.5 * round_index
            body = REQUEST_BUILDERS[load](cluster, node, time_seconds)
            timestamp_ns = 0 if load == "exposition" else _to_nanoseconds(time_seconds)
            if load == "sdk":
                timestamp_ns = read_timestamp_ns(body)
            templates.append(
                create_template(
                    body, timestamp_ns, gpu_watts, is_json=is_json, is_shuffled=load in _SHUFFLED_LOADS
                )
            )
    return rounds


class RequestGenerator:
    """Cycles through the rounds of a load."""

    def __init__(self, rounds: Rounds, scenario: Scenario) -> None:
        self._scenario = scenario
        self._batches = itertools.cycle(
            batch
            for templates in rounds
            for batch in itertools.batched(templates, scenario.nodes_per_request, strict=False)
        )
        self._rng = random.Random(1)
        self._carried_tail = b""

    def build_request(self, time_seconds: float) -> tuple[bytes, int]:
        """Return the next request and its number of nodes, whose timestamps are 10 ms apart."""
        templates = next(self._batches)
        resources = [
            template.render_body(time_seconds - index / 100) for index, template in enumerate(templates)
        ]
        if self._scenario.cuts_scrapes:
            head, tail = _split_scrape(resources.pop(), self._rng)
            resources = [self._carried_tail, *resources, head]
            self._carried_tail = tail
        if self._scenario.receiver == "json":
            body = b'{"resourceMetrics":[%b]}' % b",".join(resources)
        else:
            body = b"".join(resources)
        if self._scenario.load == "unique":
            body = body.replace(_UNIQUE_PLACEHOLDER.encode(), b"%012x" % int(time_seconds * 1e4))
        return body, len(templates)
