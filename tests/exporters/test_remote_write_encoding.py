"""The content of the requests that the remote write exporter encodes."""

import random

import pytest
from opentelemetry.proto.metrics.v1 import metrics_pb2

from otelproc.exporters.prometheus.remote_write_exporter import RemoteWriteExporter
from otelproc.pdata.batch import AttributeSet, Batch, Metric, Resource, SeriesSet
from otelproc.prometheus.queued_request import OUT_OF_ORDER_PREFIX
from otelproc.prometheus.series_tracker import SeriesTracker
from support import otlp
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.otlp import POWER_METRIC, STALE, make_gauge, make_gpu_gauges


class ExporterDriver:
    """Passes metrics through the harness's pipeline to a remote write exporter, without sending them."""

    def __init__(self, harness, with_slurm=False, **options):
        self.harness = harness
        self._with_slurm = with_slurm
        self._options = options
        self._create_exporter()

    def _create_exporter(self):
        if not self._with_slurm:
            self.harness.processors[:] = []
        self.exporter = self.harness.create_component(
            RemoteWriteExporter, "write", endpoint="http://127.0.0.1:1", **self._options
        )

    def restart_exporter(self):
        self.harness.restart()
        self._create_exporter()

    def encode_batches(self, batches):
        arrival_ns = self.harness.arrival_ns
        payloads = [payload for batch in batches for payload in self.exporter.encode(batch, arrival_ns)]
        payloads += self.exporter.flush()
        return [otlp.decompress_record(payload.body) for payload in payloads]

    def export_bodies(self, *inputs, resource=None, arrival_seconds=BASE_TIME + 100):
        batches = [
            batch
            for metrics in inputs
            for batch in self.harness.process_metrics(metrics, resource, arrival_seconds, with_markers=True)
        ]
        return self.encode_batches(batches)

    def export_requests(self, *inputs, **options):
        """Return one list of samples per request."""
        return [otlp.decode_remote_write(body) for body in self.export_bodies(*inputs, **options)]

    def export_samples(self, *inputs, name=None, **options):
        """Return the samples of all requests, or only those of the metric `name`."""
        requests = self.export_requests(*inputs, **options)
        return [sample for request in requests for sample in request if name in (None, sample.name)]

    def get_dropped_counts(self):
        return self.harness.get_counts_by_label("dropped_points_total", "reason")


@pytest.fixture
def writer(harness):
    return ExporterDriver(harness)


def build_metric(name, data_field, point, time_seconds=BASE_TIME, unit="", **data_header):
    point = {"time_unix_nano": otlp.to_nanoseconds(time_seconds), **point}
    return metrics_pb2.Metric(name=name, unit=unit, **{data_field: {"data_points": [point], **data_header}})


def get_values_by_series(samples):
    """Map (name, value of `le` or `quantile`) to the sample value."""
    return {
        (sample.name, sample.labels.get("le", sample.labels.get("quantile"))): sample.value
        for sample in samples
    }


@pytest.mark.parametrize("should_restart", [False, True])
def test_job_change_sends_stale_markers_in_the_request_of_the_new_samples(harness, should_restart):
    writer = ExporterDriver(harness, with_slurm=True)
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    writer.export_samples(make_gpu_gauges(BASE_TIME + 1, indices=[0]))
    if should_restart:
        writer.restart_exporter()
    harness.poll_slurm(
        BASE_TIME + 15,
        make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 10),
        make_job(102, BASE_TIME + 10),
    )
    (request,) = writer.export_requests(
        make_gpu_gauges(BASE_TIME + 11, indices=[0]), arrival_seconds=BASE_TIME + 101
    )
    assert {
        (sample.name, sample.labels["job_id"], sample.time_seconds, sample.value) for sample in request
    } == {
        (POWER_METRIC, "101", BASE_TIME + 11, STALE),
        (POWER_METRIC, "102", BASE_TIME + 11, 300),
        ("slurm_gpu_allocation", "101", BASE_TIME + 11, STALE),
        ("slurm_gpu_allocation", "102", BASE_TIME + 11, 1),
    }


def test_hosts_that_differ_only_in_their_resource_have_distinct_series(writer):
    bodies = [
        otlp.encode_request(
            [build_metric("system.memory.usage", "sum", {"as_int": 5}, unit="By")], {"host.name": host}
        )
        for host in "ab"
    ]
    assert writer.export_samples(*bodies) == [
        ("system_memory_usage_bytes", {"host_name": host}, BASE_TIME, 5) for host in "ab"
    ]


def test_resource_attributes_become_job_instance_and_target_info(harness):
    writer = ExporterDriver(harness, external_labels={"site": "x", "zone": "y"})
    resource = {
        "service.name": "gpus",
        "service.namespace": "hpc",
        "service.instance.id": "n1:9400",
        "os.type": "linux",
    }
    attributes = {
        "job": "overridden",
        "zone": "z",
        "a.b": "1",
        "a_b": "2",
        "empty": "",
        "__name__": "reserved",
    }
    target_labels = {"job": "hpc/gpus", "instance": "n1:9400", "site": "x"}
    assert writer.export_samples([make_gauge(BASE_TIME, **attributes)], resource=resource) == [
        (POWER_METRIC, {**target_labels, "zone": "z", "a_b": "1;2"}, BASE_TIME, 300),
        ("target_info", {**target_labels, "zone": "y", "os_type": "linux"}, BASE_TIME, 1),
    ]


TARGET_ATTRIBUTES = {"service.name": "gpus", "service.instance.id": "n1:9400", "os.type": "linux"}


def export_target_info_offsets(writer, resources_by_offset):
    """Export one gauge at each offset from BASE_TIME, and return the offsets of the `target_info` samples."""
    gauge = Metric.create_gauge("g", "")
    batches = [
        Batch.from_values(
            SeriesSet(resource, (gauge,), (AttributeSet.from_pairs([]),)),
            otlp.to_nanoseconds(BASE_TIME + offset_seconds),
            [1],
        )
        for offset_seconds, resource in resources_by_offset.items()
    ]
    writer.harness.arrival_ns = otlp.to_nanoseconds(BASE_TIME + 100)
    samples = [sample for body in writer.encode_batches(batches) for sample in otlp.decode_remote_write(body)]
    return [sample.time_seconds - BASE_TIME for sample in samples if sample.name == "target_info"]


def test_target_info_rate_limit_does_not_depend_on_the_resource_cache(writer):
    # Each Resource instance has an empty cache, as sample has after an eviction from the decoder.
    resources = {
        offset_seconds: Resource.from_attributes(TARGET_ATTRIBUTES)
        for offset_seconds in (0, 10, 29, 30, 40, 60)
    }
    assert export_target_info_offsets(writer, resources) == [0, 30, 60]


def test_target_info_rate_limit_is_per_resource(writer):
    resources = {
        0: Resource.from_attributes(TARGET_ATTRIBUTES),
        10: Resource.from_attributes(TARGET_ATTRIBUTES | {"service.instance.id": "n2:9400"}),
    }
    assert export_target_info_offsets(writer, resources) == [0, 10]


def test_samples_of_one_series_are_sent_in_order_in_separate_requests(writer):
    requests = writer.export_requests(
        [make_gauge(BASE_TIME + 20), make_gauge(BASE_TIME + 10)],
        make_gpu_gauges(BASE_TIME + 21),
        [make_gauge(BASE_TIME + 30)],
        make_gpu_gauges(BASE_TIME + 31),
    )
    assert [[sample.time_seconds for sample in request if not sample.labels] for request in requests] == [
        [BASE_TIME + 10],
        [BASE_TIME + 20],
        [BASE_TIME + 30],
    ]


@pytest.mark.parametrize("options", [{}, {"out_of_order": True}])
def test_duplicate_is_dropped_and_out_of_order_sample_is_sent_separately(harness, options):
    writer = ExporterDriver(harness, **options)
    writer.export_samples([make_gauge(BASE_TIME + 10)])
    writer.restart_exporter()
    requests = writer.export_requests(
        [make_gauge(BASE_TIME + 10), make_gauge(BASE_TIME + 10, name="new")],
        [make_gauge(BASE_TIME + 5), make_gauge(BASE_TIME + 5, name="other")],
    )
    assert [
        [(sample.name, sample.time_seconds - BASE_TIME) for sample in request] for request in requests
    ] == [
        [("new", 10), ("other", 5)],
        [(POWER_METRIC, 5)],
    ]
    assert writer.get_dropped_counts() == {"not_newer": 1}


@pytest.mark.parametrize(
    ("ahead_steps", "expected_dropped_steps"),
    [({3}, [3]), (set(range(3, 14)), [3])],
    ids=["one sample", "all later samples"],
)
def test_only_the_first_sample_five_minutes_in_the_future_is_dropped(
    writer, ahead_steps, expected_dropped_steps
):
    bodies = [
        writer.export_bodies(
            [make_gauge(BASE_TIME + 10 * step + 300 * (step in ahead_steps))],
            arrival_seconds=BASE_TIME + 10 * step,
        )
        for step in range(14)
    ]
    assert [step for step, step_bodies in enumerate(bodies) if not step_bodies] == expected_dropped_steps
    assert not any(body.startswith(OUT_OF_ORDER_PREFIX) for step_bodies in bodies for body in step_bodies)
    assert writer.get_dropped_counts() == {"in_future": 1}


def test_delta_histogram_with_too_few_buckets_is_dropped(writer):
    def build_histogram(offset_seconds, counts):
        point = {"explicit_bounds": [1, 2], "bucket_counts": counts, "count": sum(counts)}
        return [build_metric("h", "histogram", point, BASE_TIME + offset_seconds, aggregation_temporality=1)]

    writer.export_samples(build_histogram(0, [1, 2, 3]), build_histogram(1, [1]))
    assert list(get_values_by_series(writer.export_samples(build_histogram(2, [1, 2, 3]))).values()) == [
        2,
        6,
        12,
        12,
    ]
    assert writer.get_dropped_counts() == {"untranslatable": 1}


def test_job_change_ends_every_series_of_a_histogram(harness):
    writer = ExporterDriver(harness, with_slurm=True)
    point = {"explicit_bounds": [1], "bucket_counts": [1, 2], "count": 3, "sum": 9}
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    harness.poll_slurm(
        BASE_TIME + 15,
        make_ended_job(make_job(101, BASE_TIME), BASE_TIME + 10),
        make_job(102, BASE_TIME + 10),
    )
    first_samples, second_samples = (
        writer.export_samples(
            [build_metric("node_h", "histogram", point, time_seconds, aggregation_temporality=2)],
            resource={"host.name": "n1"},
        )
        for time_seconds in (BASE_TIME + 1, BASE_TIME + 11)
    )
    ended_series = [(sample.name, sample.labels) for sample in second_samples if sample.value is STALE]
    assert len(first_samples) == 4
    assert ended_series == [(sample.name, sample.labels) for sample in first_samples]


def test_future_timestamps_of_one_node_do_not_affect_other_nodes(writer, captured_logs):
    samples = writer.export_samples(
        make_gpu_gauges(BASE_TIME + 7200, "n1") + make_gpu_gauges(BASE_TIME, "n2")
    )
    assert [sample.labels["Hostname"] for sample in samples] == ["n2"] * 8
    assert writer.get_dropped_counts() == {"in_future": 8}
    assert [line["node"] for line in captured_logs if "clock" in line["event"]] == ["n1"]
    assert len(writer.export_samples(make_gpu_gauges(BASE_TIME + 1, "n1"))) == 8


def test_samples_more_than_50_minutes_apart_are_in_separate_requests(writer):
    requests = writer.export_requests(
        make_gpu_gauges(BASE_TIME, "n1"),
        make_gpu_gauges(BASE_TIME - 2000, "n2"),
        make_gpu_gauges(BASE_TIME - 3100, "n3"),
        make_gpu_gauges(BASE_TIME, "n4"),
    )
    assert [{sample.labels["Hostname"] for sample in request} for request in requests] == [
        {"n1", "n2"},
        {"n3"},
        {"n4"},
    ]


@pytest.mark.parametrize(
    ("input_label_count", "expected_dropped_labels"),
    [(17, set()), (18, {"uuid"}), (20, {"uuid", "num_nodes", "qos"})],
)
def test_optional_labels_are_dropped_down_to_max_labels(harness, input_label_count, expected_dropped_labels):
    writer = ExporterDriver(harness, with_slurm=True)
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME, array_job_id=0))
    (sample,) = writer.export_samples(
        make_gpu_gauges(
            BASE_TIME, indices=[0], UUID="u", **{f"x{index}": index for index in range(input_label_count - 1)}
        ),
        name=POWER_METRIC,
    )
    assert len(sample.labels) + 1 == 30
    assert {"uuid", "num_nodes", "qos", "job_name"} - set(sample.labels) == expected_dropped_labels


def test_truncated_label_values_remain_distinct(writer):
    values = [
        sample.labels["note"]
        for sample in writer.export_samples(
            [make_gauge(BASE_TIME, note="é" * 3000 + suffix) for suffix in "ab"]
        )
    ]
    assert len(set(values)) == 2
    assert all(len(value.encode()) <= 2048 for value in values)


def test_requests_do_not_exceed_max_batch_size_bytes(harness):
    writer = ExporterDriver(harness, max_batch_size_bytes=1024)
    bodies = writer.export_bodies(
        make_gpu_gauges(BASE_TIME, indices=range(100)), make_gpu_gauges(BASE_TIME, "n2")
    )
    assert max(map(len, bodies)) <= 1024
    assert sum(len(otlp.decode_remote_write(body)) for body in bodies) == 108


HISTOGRAM_POINT = {
    "count": 6,
    "sum": 9.5,
    "explicit_bounds": [0.00001, 1, 2.5],
    "bucket_counts": [1, 2, 0, 3],
}
EXPECTED_BUCKETS = {
    ("d_bucket", "0.00001"): 1,
    ("d_bucket", "1"): 3,
    ("d_bucket", "2.5"): 3,
    ("d_bucket", "+Inf"): 6,
}


def test_histograms_and_summaries_expand_to_classic_series(writer):
    summary = {"count": 4, "sum": 8, "quantile_values": [{"quantile": 0.5, "value": 2}]}
    samples = writer.export_samples(
        [
            build_metric("d", "histogram", HISTOGRAM_POINT),
            make_gauge(BASE_TIME, 1.0, "g"),
            build_metric("s", "summary", summary),
        ]
    )
    other_values = {("d_count", None): 6, ("d_sum", None): 9.5, ("g", None): 1}
    assert get_values_by_series(samples) == EXPECTED_BUCKETS | other_values | {
        ("s", "0.5"): 2,
        ("s_count", None): 4,
        ("s_sum", None): 8,
    }


def test_point_without_a_recorded_value_ends_all_of_its_series(writer):
    samples = writer.export_samples(
        [
            build_metric("d", "histogram", HISTOGRAM_POINT | {"flags": 1}),
            make_gauge(BASE_TIME, STALE),
            make_gauge(BASE_TIME, float("nan"), "n"),
        ]
    )
    assert [sample.name for sample in samples if sample.value is not STALE] == ["n"]
    assert len(samples) == 8


def test_exemplars_are_attached_to_their_bucket(writer):
    exemplar = {
        "as_double": 0.5,
        "trace_id": b"\xab" * 16,
        "filtered_attributes": otlp.build_key_values({"long": "x" * 200}),
    }
    metrics = [build_metric("d", "histogram", HISTOGRAM_POINT | {"exemplars": [exemplar]})]
    metrics.append(build_metric("g", "gauge", {"as_int": 1, "exemplars": [exemplar]}))
    (body,) = writer.export_bodies(metrics)
    exemplars_by_last_label = {
        series.labels[-1].value: series.exemplars[0]
        for series in otlp.ReferenceWriteRequest.FromString(body).series
        if series.exemplars
    }
    assert set(exemplars_by_last_label) == {"g", "1"}
    assert [(label.name, label.value) for label in exemplars_by_last_label["1"].labels] == [
        ("trace_id", "ab" * 16)
    ]


def test_deltas_accumulate_across_restarts_without_double_counting(writer):
    def build_deltas(time_seconds):
        delta_options = {"time_seconds": time_seconds, "aggregation_temporality": 1}
        return [
            build_metric("c", "sum", {"as_int": 2}, is_monotonic=True, **delta_options),
            build_metric("d", "histogram", HISTOGRAM_POINT, **delta_options),
        ]

    writer.export_samples(build_deltas(BASE_TIME))
    writer.restart_exporter()
    samples = get_values_by_series(
        writer.export_samples(build_deltas(BASE_TIME), build_deltas(BASE_TIME + 10))
    )
    assert samples == {key: 2 * count for key, count in EXPECTED_BUCKETS.items()} | {
        ("c_total", None): 4,
        ("d_count", None): 12,
        ("d_sum", None): 19,
    }


def test_exponential_histograms_can_be_sent_as_classic_histograms(harness):
    point = {"count": 7, "sum": 20, "zero_count": 1, "positive": {"offset": 1, "bucket_counts": [2, 0, 3]}}
    point["negative"] = {"bucket_counts": [1]}
    samples = ExporterDriver(harness, exponential_histograms="classic").export_samples(
        [build_metric("e", "exponential_histogram", point)]
    )
    buckets = {sample.labels["le"]: sample.value for sample in samples if sample.name == "e_bucket"}
    assert buckets == {"-1": 1, "0": 2, "4": 4, "16": 7, "+Inf": 7}


def test_samples_above_max_label_sets_are_sent_untracked(harness):
    writer = ExporterDriver(harness, max_label_sets=3)
    assert len(writer.export_samples(make_gpu_gauges(BASE_TIME))) == 8
    assert harness.get_counts_by_label("untracked_label_sets_total", "component") == {"write": 5}


@pytest.mark.parametrize("seed", range(6))
def test_each_series_has_one_live_version_for_any_batching(harness, seed):
    rng = random.Random(seed)
    writer = ExporterDriver(harness, with_slurm=True)
    jobs = [make_job(100 + index, BASE_TIME + 20 * index) for index in range(6)]
    for index in range(6):
        harness.poll_slurm(
            BASE_TIME + 20 * index + 19,
            *(make_ended_job(job, job["start_time"] + 20) for job in jobs[:index]),
            jobs[index],
        )
    newest_times = {}
    live_job_ids = {}
    for step in range(60):
        names = rng.sample([f"dcgm_{letter}" for letter in "abcde"], rng.randint(1, 5))
        times_by_name = {name: BASE_TIME + max(0, 2 * step - rng.choice((0, 0, 0, 7))) for name in names}
        bodies = writer.export_bodies(
            [
                make_gauge(time_seconds, name=name, Hostname="n1", gpu=0)
                for name, time_seconds in times_by_name.items()
            ],
            arrival_seconds=BASE_TIME + 119,
        )
        samples = [
            sample
            for body in bodies
            if not body.startswith(OUT_OF_ORDER_PREFIX)
            for sample in otlp.decode_remote_write(body)
        ]
        in_order_times = {
            name: time_seconds
            for name, time_seconds in times_by_name.items()
            if time_seconds > newest_times.get(name, 0)
        }
        assert {
            sample.name: sample.time_seconds for sample in samples if sample.value == 300
        } == in_order_times
        newest_times |= in_order_times
        for sample in samples:
            job_ids = live_job_ids.setdefault(sample.name, set())
            if sample.value is STALE:
                job_ids.remove(sample.labels["job_id"])
            else:
                job_ids.add(sample.labels["job_id"])
        assert all(
            live_job_ids[name] == {str(100 + (time_seconds - BASE_TIME) // 20)}
            for name, time_seconds in newest_times.items()
        )
        if rng.random() < 0.1:
            writer.restart_exporter()


@pytest.mark.parametrize("seed", range(6))
def test_independent_request_has_no_series_of_the_three_before_it(harness, seed):
    rng = random.Random(seed)
    writer = ExporterDriver(harness, with_slurm=True, max_batch_size_bytes=1024)
    payloads = []
    for step in range(60):
        job_start = BASE_TIME + step // 10 * 10
        ended_jobs = (
            [make_ended_job(make_job(100 + step // 10, job_start - 10), job_start)] if step >= 10 else []
        )
        harness.poll_slurm(BASE_TIME + step + 0.9, *ended_jobs, make_job(101 + step // 10, job_start))
        metrics = make_gpu_gauges(
            BASE_TIME + step, rng.choice(["n1", "n2"]), rng.sample(range(8), rng.randint(1, 8))
        )
        for batch in harness.process_metrics(metrics, with_markers=True):
            payloads += writer.exporter.encode(batch, harness.arrival_ns)
        if rng.random() < 0.3:
            payloads += writer.exporter.flush()
    series_sets = [
        {
            (sample.name, *sample.labels.items())
            for sample in otlp.decode_remote_write(otlp.decompress_record(payload.body))
        }
        for payload in payloads
    ]
    in_flight = []
    concurrent_count = 0
    for payload, series in zip(payloads, series_sets, strict=True):
        in_flight = in_flight[-3:] if writer.exporter.is_independent(payload) else []
        assert all(series.isdisjoint(other_series) for other_series in in_flight)
        concurrent_count += bool(in_flight)
        in_flight.append(series)
    assert concurrent_count


def test_new_metric_of_a_label_set_does_not_expand_the_groups_of_its_other_metrics(writer, monkeypatch):
    expanded_rows = []
    get_series = SeriesTracker._get_series
    monkeypatch.setattr(
        SeriesTracker, "_get_series", lambda self, row: expanded_rows.append(row) or get_series(self, row)
    )
    writer.export_samples([make_gauge(BASE_TIME + index / 100, name=f"m{index}") for index in range(200)])
    assert len(expanded_rows) < 200


def test_histograms_that_differ_in_an_attribute_named_le_stay_distinct(writer):
    point = {"explicit_bounds": [1], "bucket_counts": [1, 2], "count": 3}
    metrics = [
        build_metric("h", "histogram", point | {"attributes": otlp.build_key_values({"le": value})})
        for value in "ab"
    ]
    assert [sample.labels for sample in writer.export_samples(metrics, name="h_bucket")] == [
        {"exported_le": value, "le": bound} for value in "ab" for bound in ("1", "+Inf")
    ]
