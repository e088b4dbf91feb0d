"""Fuzzes the parsers with atheris: `fuzz.py [SECONDS [TARGET...]]`. Only EXPECTED_ERRORS may be raised."""

import contextlib
import functools
import gzip
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import atheris
import cramjam
import structlog

REPOSITORY_ROOT = Path(__file__).parents[1]
sys.path.append(str(REPOSITORY_ROOT / "tests"))
with atheris.instrument_imports(include=["otelproc"]):
    from google.protobuf import json_format
    from opentelemetry.proto.metrics.v1 import metrics_pb2

    from otelproc.exporters.prometheus.remote_write_exporter import RemoteWriteExporter
    from otelproc.otlp import compression, json_codec, splitter, validation
    from otelproc.otlp.encoder import OtlpEncoder
    from otelproc.pdata.protobuf import MalformedError, TooLargeError
    from otelproc.pdata.stale_markers import StaleMarkerTracker
    from otelproc.prometheus import exposition
    from otelproc.runtime.tracked_map import InMemoryMap
    from otelproc.service import config
    from otelproc.settings.model import SetupError
    from otelproc.slurm import gres, hostlist
    from otelproc.slurm.model import JobSourceError
    from otelproc.storage.disk_queue import DiskQueue
    from otelproc.storage.segment import QueuePosition, encode_record, format_segment_name
    from support import fakes, otlp
    from support.harness import BASE_TIME, ProcessorHarness

TEMP_DIRECTORY = Path(tempfile.mkdtemp(prefix="otelproc-fuzz-"))
EXPECTED_ERRORS = (MalformedError, TooLargeError, SetupError, JobSourceError, hostlist.HostlistError)
JOBS = [
    fakes.make_job(1, BASE_TIME, "n[1-2]", ["gpu:2(IDX:0,3)", "shard:1(1/4,0/4)"]),
    fakes.make_ended_job(fakes.make_job(2, BASE_TIME), BASE_TIME + 1),
]


def _build_seed_request() -> bytes:
    point = {
        "time_unix_nano": BASE_TIME * 10**9,
        "attributes": otlp.build_key_values({"gpu": 0, "Hostname": "n1"}),
        "count": 2,
    }
    exemplars = {"exemplars": [{"as_int": 1, "trace_id": bytes(16)}]}
    fields_by_type = {
        "histogram": {"explicit_bounds": [1], "bucket_counts": [1, 1], **exemplars},
        "exponential_histogram": {"scale": 9, "positive": {"offset": 3, "bucket_counts": [1, 1]}},
    }
    metrics = [
        metrics_pb2.Metric(
            name=metric_type, **{metric_type: {"data_points": [point | fields], "aggregation_temporality": 1}}
        )
        for metric_type, fields in fields_by_type.items()
    ]
    summary = metrics_pb2.Metric(name="s", summary={"data_points": [point | {"quantile_values": [{}]}]})
    return otlp.encode_request(
        [*otlp.make_gpu_gauges(BASE_TIME, indices=[0, 1]), *metrics, summary], {"host.name": "n1"}
    )


@functools.cache
def _get_pipeline() -> tuple[ProcessorHarness, RemoteWriteExporter]:
    harness = ProcessorHarness(TEMP_DIRECTORY / "state")
    harness.poll_slurm(BASE_TIME + 5, *JOBS)
    exporter = harness.create_component(
        RemoteWriteExporter, "write", endpoint="http://127.0.0.1:1", max_label_sets=1000
    )
    return harness, exporter


def fuzz_otlp_protobuf(data: bytes) -> None:
    validation.validate_metrics_request(data)
    split_payloads = splitter.split_request(data, "metrics")
    harness, exporter = _get_pipeline()

    def count_points(bodies: Iterable[bytes]) -> int:
        return sum(len(batch) for body in bodies for batch in harness.decode(body))

    batches = harness.process_metrics(data)
    assert count_points(payload.body for payload in split_payloads) == count_points([data])

    tracker = StaleMarkerTracker(InMemoryMap())
    batches += [
        marker for batch in batches for marker in tracker.find_ended_series(batch, harness.arrival_ns)
    ]
    encoder = OtlpEncoder(1 << 20)
    otlp_payloads = [payload for batch in batches for payload in encoder.add_batch(batch)]
    otlp_payloads += encoder.flush()
    assert count_points(payload.body for payload in otlp_payloads) == sum(map(len, batches))

    write_payloads = [payload for batch in batches for payload in exporter.encode(batch, harness.arrival_ns)]
    write_payloads += exporter.flush()
    for payload in write_payloads:
        otlp.ReferenceWriteRequest.FromString(otlp.decompress_record(payload.body))


def fuzz_slurm_response(data: bytes) -> None:
    harness = _get_pipeline()[0]
    harness.poll_slurm(harness.poller.allocation_index.watermark_ns / 1e9 + 30, body=data or b" ")
    harness.get_gpu_jobs(harness.poller.allocation_index.watermark_ns / 1e9 - 1)
    harness.commit_checkpoint()


def fuzz_queue_segment(data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=TEMP_DIRECTORY) as directory:
        Path(directory, format_segment_name(QueuePosition())).write_bytes(data)
        with contextlib.closing(DiskQueue(Path(directory), 1 << 20, lambda lost_point_count: None)) as queue:
            queue.recover_positions(QueuePosition(), QueuePosition(), discard_after_end=False)
            while record := queue.peek_record(queue.end):
                assert record.body == b"body"
                queue.head = record.end


def decode_text(data: bytes) -> str:
    return data.decode(errors="replace")


def fuzz_exposition(data: bytes, is_openmetrics: bool) -> None:
    lines = exposition.tokenize_scrape(decode_text(data), is_openmetrics)
    scrape = exposition.parse_series(lines, is_openmetrics)
    for series in scrape.series:
        float(lines.values[series.line_index])
        float(lines.timestamps[series.line_index] or 0)


EXPOSITION = b'# HELP a b\n# TYPE a histogram\na_bucket{le="+Inf",x="\\n"} 1 2\na_count{x="\\n"} 1 2\n# EOF\n'
TARGETS = {
    "text": (lambda data: fuzz_exposition(data, False), EXPOSITION),
    "openmetrics": (lambda data: fuzz_exposition(data, True), EXPOSITION),
    "otlp": (fuzz_otlp_protobuf, _build_seed_request()),
    "otlp-json": (
        lambda data: validation.validate_metrics_request(json_codec.convert_json_to_protobuf(data)),
        json_format.MessageToJson(
            metrics_pb2.MetricsData.FromString(_build_seed_request()), indent=None
        ).encode(),
    ),
    "gzip": (lambda data: compression.decompress_body(data, "gzip", 1000), gzip.compress(b"a" * 900)),
    "zstd": (
        lambda data: compression.decompress_body(data, "zstd", 1000),
        compression.compress_body(b"a" * 900, "zstd"),
    ),
    "snappy": (
        lambda data: compression.decompress_body(data, "snappy", 1000),
        bytes(cramjam.snappy.compress_raw(b"a" * 900)),
    ),
    "hostlist": (lambda data: hostlist.expand_hosts(decode_text(data)), b"r[1-2]n[03,01-02]-ib,x"),
    "gres": (
        lambda data: gres.parse_gpu_shares(decode_text(data), gres.parse_node_gres(decode_text(data))),
        b"gpu:a:2(IDX:0,3),shard:1(1/4)",
    ),
    "slurm": (fuzz_slurm_response, json.dumps({"jobs": JOBS}).encode()),
    "config": (
        lambda data: config.parse_config(decode_text(data), "fuzz"),
        (REPOSITORY_ROOT / "config/gateway.yaml").read_bytes(),
    ),
    "queue": (fuzz_queue_segment, encode_record(QueuePosition(), b"body", 1, 1)),
}


def run_fuzzer(name: str, duration_seconds: str) -> None:
    target, seed = TARGETS[name]

    def run_input(data: bytes) -> None:
        with contextlib.suppress(*EXPECTED_ERRORS):
            target(data)

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    corpus = TEMP_DIRECTORY / "corpus"
    corpus.mkdir()
    (corpus / "seed").write_bytes(seed)
    fuzzer_flags = [
        f"-max_total_time={duration_seconds}",
        "-timeout=5",
        f"-artifact_prefix={TEMP_DIRECTORY}/",
        "-verbosity=0",
    ]
    atheris.Setup([sys.argv[0], str(corpus), *fuzzer_flags, "-print_final_stats=1"], run_input)
    atheris.Fuzz()


if __name__ == "__main__":
    duration_seconds, *names = sys.argv[1:] or ["60"]
    if len(names) == 1:
        run_fuzzer(names[0], duration_seconds)
    failed_names = [
        name
        for name in names or TARGETS
        if subprocess.run([sys.executable, __file__, duration_seconds, name]).returncode
    ]
    sys.exit(f"failed: {', '.join(failed_names)}" if failed_names else None)
