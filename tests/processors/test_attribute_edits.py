"""The `attributes` and `resource` processors at each position of a pipeline, and their config errors."""

import hashlib
import json
import time

import pytest

from otelproc.otlp.encoder import OtlpEncoder
from otelproc.otlp.events import Event, encode_logs_request
from otelproc.otlp.signals import get_signal_codec
from otelproc.processors.attributes import AttributesProcessor
from otelproc.processors.filter import FilterProcessor
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.resource import ResourceProcessor
from otelproc.processors.slurm import SlurmProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.service.config import parse_config
from otelproc.settings.model import SetupError
from support.fakes import make_job
from support.harness import BASE_TIME, convert_to_points
from support.otlp import POWER_METRIC, STALE, decode_events, encode_request, make_gauge, to_nanoseconds
from support.process import make_remote_write_config, make_slurm_config
from support.scenario import list_visible_jobs, make_readings

HASH_USERNAME = {"action": "hash", "key": "username"}
ALICE_DIGEST = hashlib.sha256(b"alice").hexdigest()
DERIVING_PROCESSORS = {"gpu": GpuProcessor, "usage": UsageProcessor, "health": HealthProcessor}
RUNS = [(make_job(101, BASE_TIME), BASE_TIME + 95), (make_job(102, BASE_TIME + 95), BASE_TIME + 185)]


def make_deletions(*keys):
    return [{"action": "delete", "key": key} for key in keys]


def insert_attributes_processor(harness, index, *actions, **options):
    processor = harness.create_component(AttributesProcessor, "attributes", actions=actions, **options)
    harness.processors.insert(index, processor)


def insert_resource_processor(harness, index, *actions):
    harness.processors.insert(
        index, harness.create_component(ResourceProcessor, "resource", attributes=actions)
    )


def add_deriving_processors(harness):
    for name, processor_class in DERIVING_PROCESSORS.items():
        harness.add_processor(processor_class, name)
    return harness


def make_scrape(time_seconds):
    return [
        *make_readings(time_seconds, 0, labels={"UUID": "GPU-0"}, util=50, watts=300, celsius=99),
        *make_readings(time_seconds, 1, labels={"UUID": "GPU-1"}, util=0, watts=70, celsius=30),
    ]


def run_jobs(harness, build_scrape=make_scrape):
    """Return all output, with stale markers, while job 102 follows job 101 on GPU 0 of n1."""
    batches = []
    for time_seconds in range(BASE_TIME + 10, BASE_TIME + 300, 10):
        harness.poll_slurm(time_seconds, *list_visible_jobs(RUNS, time_seconds))
        batches += harness.process_metrics(build_scrape(time_seconds), {"host.name": "n1"}, with_markers=True)
        batches += harness.collect_timer_batches(time_seconds, with_markers=True)
    return convert_to_points(batches)


def sort_points(points):
    return sorted(
        (point.name, sorted(point.labels.items()), point.time_seconds, str(point.value)) for point in points
    )


def test_host_that_is_fixed_before_slurm_selects_the_node(harness):
    harness.poll_slurm(BASE_TIME + 10, make_job(101, BASE_TIME), make_job(102, BASE_TIME, nodes="n2"))
    assert harness.get_gpu_jobs(BASE_TIME + 1, "pod-n2-x", [0]) == ["unknown"]
    insert_attributes_processor(
        harness, 0, {"action": "extract", "key": "Hostname", "pattern": r"-(?P<Hostname>n\d)-"}
    )
    assert harness.get_gpu_jobs(BASE_TIME + 2, "pod-n2-x", [0]) == ["102"]
    assert harness.get_gpu_jobs(BASE_TIME + 2, "pod-n1-x", [0]) == ["101"]


def test_resource_host_that_is_set_before_slurm_selects_the_node(harness):
    harness.poll_slurm(BASE_TIME + 10, make_job(101, BASE_TIME), make_job(102, BASE_TIME, nodes="n2"))
    insert_resource_processor(
        harness, 0, {"action": "upsert", "key": "host.name", "from_attribute": "machine"}
    )
    for machine, job_id in (("n1", "101"), ("n2", "102")):
        labels = harness.get_output_labels(
            make_gauge(BASE_TIME + 1, gpu=0), {"host.name": "gateway", "machine": machine}
        )
        assert (labels["slurm_node"], labels["job_id"]) == (machine, job_id)


def test_last_processor_edits_derived_series_and_their_stale_markers(make_harness):
    def edit_labels(labels):
        edited = {key: value for key, value in labels.items() if key not in ("Hostname", "UUID", "check")}
        if "username" in labels:
            edited["username"] = hashlib.sha256(labels["username"].encode()).hexdigest()
        if "check" in labels:
            edited["rule"] = labels["check"]
        return edited | {"owner": edited.get("username", "nobody"), "qos": labels.get("qos", "none")}

    reference_points = run_jobs(add_deriving_processors(make_harness()))
    harness = add_deriving_processors(make_harness())
    insert_resource_processor(harness, 4, *make_deletions("host.name"))
    insert_attributes_processor(
        harness,
        5,
        HASH_USERNAME,
        {"action": "insert", "key": "owner", "from_attribute": "username", "default_value": "nobody"},
        {"action": "insert", "key": "qos", "value": "none"},
        {"action": "insert", "key": "rule", "from_attribute": "check"},
        *make_deletions("Hostname", "UUID", "check"),
    )
    insert_attributes_processor(harness, 6, *make_deletions("absent"))
    points = run_jobs(harness)
    assert sort_points(points) == sort_points(
        point._replace(labels=edit_labels(point.labels)) for point in reference_points
    )
    ended_names = {
        point.name for point in points if point.value is STALE and point.labels["owner"] == ALICE_DIGEST
    }
    assert ended_names >= {POWER_METRIC, "slurm_gpu_power_watts", "slurm_gpu_allocation", "slurm_gpu_health"}


@pytest.mark.parametrize("index", [1, 2, 3, 4])
def test_deleting_all_attributes_after_slurm_changes_no_report_or_event(make_harness, index):
    reference, harness = (add_deriving_processors(make_harness()) for _ in range(2))
    insert_attributes_processor(harness, index, {"action": "delete", "pattern": "."})
    insert_resource_processor(harness, index, {"action": "delete", "pattern": "."})
    run_jobs(reference)
    assert all(not point.labels for point in run_jobs(harness) if point.name == POWER_METRIC)
    assert {event.name for event in reference.events} == {"slurm.job.usage", "slurm.gpu.health"}
    assert harness.events == reference.events
    for name, query in (("job", {"job": "101"}), ("job", {"job": "102"}), ("gpus", {})):
        assert harness.get_report(name, **query) == reference.get_report(name, **query)


@pytest.mark.parametrize("excluded_names", [[], ["other"]])
def test_deriving_processors_read_the_labels_that_an_earlier_processor_deleted(harness, excluded_names):
    def build_scrape(time_seconds):
        return [
            *make_readings(time_seconds, amd=True, util=50, mhz=1000),
            make_gauge(time_seconds, 2**30, "slurm_job_memory_used_bytes", Hostname="n1", job_id=101),
            make_gauge(time_seconds, 1, "other"),
        ]

    insert_attributes_processor(harness, 1, *make_deletions("clock_type", "job_id"))
    insert_resource_processor(harness, 2, *make_deletions("host.name"))
    harness.add_processor(FilterProcessor, "filter", exclude=excluded_names)
    points = run_jobs(add_deriving_processors(harness), build_scrape)
    assert {point.value for point in points if point.name == "slurm_gpu_clock_hertz"} == {1e9, STALE}
    assert [row["host_memory_peak"] for row in harness.get_report("job", job="101")["node_usage"]] == [2**30]


def test_own_log_record_gets_no_job_after_its_resource_is_changed(harness):
    harness.poll_slurm(BASE_TIME + 10, make_job(101, BASE_TIME))
    time_ns = to_nanoseconds(BASE_TIME + 1)
    request, _ = encode_logs_request([Event("slurm.gpu.health", time_ns, {"slurm_node": "n2"}, "text")])
    (batch,) = get_signal_codec("logs").create_decoder().decode(request)
    actions = [{"action": "insert", "key": "host.name", "value": "n1"}]
    for processor in (
        harness.create_component(ResourceProcessor, "resource", "logs", attributes=actions),
        harness.create_component(SlurmProcessor, "slurm", "logs", metadata_source="slurmctld"),
    ):
        (batch,) = processor.process_batch(batch, time_ns)
    encoder = OtlpEncoder(1 << 20)
    (payload,) = (*encoder.add_batch(batch), *encoder.flush())
    assert [event.labels for event in decode_events(payload.body)] == [{"slurm_node": "n2"}]


def test_known_series_reuse_the_edited_series_set(harness):
    harness.poll_slurm(BASE_TIME + 10, make_job(101, BASE_TIME))
    for index in (0, 3):
        insert_attributes_processor(harness, index, HASH_USERNAME)
        insert_resource_processor(harness, index, *make_deletions("rack"))
    first, second = (
        harness.process_metrics(make_scrape(BASE_TIME + offset), {"rack": "r1"})[0] for offset in (1, 2)
    )
    assert first.series_set is second.series_set
    assert first.series_set.resource.attributes == {}


@pytest.mark.parametrize("index", [0, 1])
def test_stale_marker_of_a_deleted_attribute_does_not_end_the_merged_series(harness, index):
    harness.poll_slurm(BASE_TIME + 10, make_job(101, BASE_TIME))
    insert_attributes_processor(harness, index, *make_deletions("pod"))
    points = harness.send(
        [
            make_gauge(BASE_TIME + 1, value, Hostname="n1", gpu=0, pod=pod)
            for value, pod in ((STALE, "old"), (5, "new"))
        ]
    )
    assert [point.value for point in points if point.name == POWER_METRIC] == [5]
    assert harness.get_counts_by_label("dropped_points_total", "reason") == {"superseded_marker": 1}


def test_unquoted_value_is_a_string_and_matches_the_text_of_any_scalar(harness):
    text = """
    receivers: {otlp: {protocols: {grpc: }}}
    processors:
      attributes:
        include: {match_type: strict, attributes: [{key: size, value: 8}]}
        actions: [{action: insert, key: count, value: 1.50}, {action: insert, key: flag, value: true}]
    exporters: {debug: }
    service: {pipelines: {logs: {receivers: [otlp], processors: [attributes], exporters: [debug]}}}
    """
    options = (
        parse_config(text, "config.yaml").processors["attributes"].config.model_dump(exclude_defaults=True)
    )
    harness.processors[:] = [harness.create_component(AttributesProcessor, "attributes", **options)]
    gauges = [make_gauge(BASE_TIME, size=8) for _ in range(3)]
    for gauge, size in zip(gauges[1:], (8, 9), strict=True):
        gauge.gauge.data_points[0].attributes[0].value.int_value = size
    assert [(point.labels.get("count"), point.labels.get("flag")) for point in harness.send(gauges)] == [
        ("1.50", "true"),
        ("1.50", "true"),
        (None, None),
    ]


def test_remote_write_sends_merged_series_once_and_keeps_distinct_series(make_service, slurm, backend):
    """The backend asserts that no request has a series twice."""
    now_seconds = int(time.time())
    slurm.jobs = [make_job(101, now_seconds - 60, gres=["gpu:2(IDX:0-1)"])]
    rename_actions = [
        {"action": "insert", "key": "partition", "from_attribute": "disk"},
        *make_deletions("disk"),
    ]
    processors = make_slurm_config(slurm) | {
        "resource": {"attributes": make_deletions("host.name")},
        "attributes": {
            "actions": [HASH_USERNAME, *rename_actions],
            "exclude": {"match_type": "strict", "metric_names": ["up"]},
        },
        "attributes/merge": {
            "actions": make_deletions("gpu"),
            "include": {"match_type": "regexp", "metric_names": ["POWER"]},
        },
    }
    service = make_service(make_remote_write_config(backend), processors).start()
    for time_seconds in (now_seconds - 20, now_seconds - 10):
        for host in ("n1", "n2"):
            gauges = [make_gauge(time_seconds, 300 + gpu, gpu=gpu) for gpu in (0, 1)]
            gauges += [make_gauge(time_seconds, 1, "up", disk="a", job_id=1)]
            gauges += [make_gauge(time_seconds, 1, "disk_bytes", disk=disk, job_id=1) for disk in "ab"]
            service.send(encode_request(gauges, {"host.name": host}))
    service.wait_until_drained()
    samples = [
        (point.labels["slurm_node"], point.labels.get("username"), point.value)
        for point in backend.get_points_by_name()
    ]
    assert sorted(samples) == [("n1", ALICE_DIGEST, 300)] * 2 + [("n2", None, 300)] * 2
    assert sorted(point.labels["partition"] for point in backend.get_points_by_name("disk_bytes")) == list(
        "aaaabbbb"
    )
    assert [point.labels["disk"] for point in backend.get_points_by_name("up")] == ["a"] * 4
    assert (
        service.fetch_metric("dropped_points_total")
        == service.fetch_metric("dropped_points_total", reason="duplicate")
        == 4
    )


def make_action_options(**action):
    return {"actions": [{"action": "insert", "key": "a", **action}]}


def make_include_options(**conditions):
    return {"actions": [HASH_USERNAME], "include": conditions}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "actions: this key is required"),
        (make_action_options(), "actions.0: insert needs value or from_attribute or default_value"),
        (make_action_options(key="", value="x"), "insert needs key"),
        (make_action_options(value="x", from_attribute="b"), "set only one of value and from_attribute"),
        (make_action_options(value="x", pattern="b"), "insert does not use pattern"),
        (make_action_options(value=["x"]), "actions.0.value: a list or a mapping is not supported"),
        (make_action_options(from_context="auth.subject"), "from_context is not supported"),
        (make_action_options(action="rename"), "actions.0.action: must be 'insert'"),
        (make_action_options(action="delete", key=""), "delete needs key or pattern"),
        (make_action_options(action="hash", pattern="(?=a)"), "not a valid RE2 regular expression"),
        (make_action_options(action="extract"), "extract needs pattern"),
        (make_action_options(action="extract", pattern="(?P<b>x)(y)"), "each with a distinct name"),
        (make_action_options(action="convert", converted_type="bool"), "converted_type: must be 'string'"),
        (make_include_options(match_type="strict"), "include: set at least one of"),
        (make_include_options(metric_names=["a"]), "set match_type to strict or regexp"),
        (make_include_options(match_type="regexp", metric_names=["("]), "not a valid RE2 regular expression"),
        (make_include_options(span_names=["a"], libraries=[]), "span_names is not supported; match by attributes or resources; libraries is not"),
        (make_include_options(resources=[{"key": "a"}]), "include.resources is not supported for metrics"),
    ],
)  # fmt: skip
def test_invalid_or_unsupported_option_is_an_error(options, expected_message, capfd):
    config = {
        "receivers": {"otlp": {"protocols": {"grpc": None}}},
        "processors": {"attributes": options},
        "exporters": {"debug": None},
        "service": {
            "pipelines": {
                "metrics": {"receivers": ["otlp"], "processors": ["attributes"], "exporters": ["debug"]}
            }
        },
    }
    with pytest.raises(SetupError, match=r"^config\.yaml:1: processors\.attributes") as error:
        parse_config(json.dumps(config), "config.yaml")
    assert expected_message in str(error.value)
    assert capfd.readouterr().err == ""
