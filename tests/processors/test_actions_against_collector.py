"""The `attributes` and `resource` processors give the same attributes as a real Collector."""

import math
import random

import pytest
import requests
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from otelproc.otlp.encoder import OtlpEncoder
from otelproc.otlp.signals import get_signal_codec
from otelproc.processors.attributes import AttributesProcessor
from otelproc.processors.resource import ResourceProcessor
from support import fakes, servers
from support.environment import find_free_port
from support.harness import ProcessorHarness

REQUEST_CLASSES = {"metrics": MetricsData, "logs": LogsData, "traces": TracesData}
METRIC_TYPES = ("gauge", "sum", "histogram", "exponential_histogram", "summary")
KEYS = ("a", "b", "ab", "host.name", "größe", "http.status")
STRINGS = (
    *("", "r12-gpu03", "zürich-7", "two\nlines", "true", "200", "-7", "+7", "007", " 7", "1_000", "1__0", "٣"),
    *("1.50", ".5", "1e3", "1e400", "1e", "0x1p-2", "0x10", "inf", "-Infinity", "NaN", "+nan", str(2**63), str(-(2**63))),
)  # fmt: skip
VALUES = (
    *({"string_value": text} for text in STRINGS),
    *({"int_value": number} for number in (0, 200, -3, 2**53 + 1)),
    *({"double_value": number} for number in (0.0, -0.0, 2.0, -2.75, 1e-6, 1.5e-7, 1e-12, 1e18)),
    *({"bool_value": flag} for flag in (True, False)),
    {"bytes_value": b"\x00\xff"},
    {"array_value": {"values": [{"string_value": "<é>"}, {"int_value": 1}]}},
    {"kvlist_value": {"values": [{"key": "z", "value": {"bool_value": True}}, {"key": "k", "value": {}}]}},
    {},
)
# Go does not define the conversion of these doubles to an integer, so no action converts the key `large`.
LARGE_DOUBLES = (1e21, -1.5e300, math.inf, -math.inf, math.nan)
KEY_PATTERNS = ("^a", r"b\z", r"\.", "(?i)GRÖ", "absent", ".")
EXTRACT_PATTERNS = (r"(?P<rack>r\d+)-(?<b>.*)", r"^(?P<a>\pL*)(?P<ab>-)?", r"(?P<b>\d)(?:\.(?P<a>\d+))?", "(?P<a>.*)")  # fmt: skip
MARK = [{"action": "insert", "key": "matched", "value": "yes"}]


def make_attribute_lists():
    rng = random.Random(19)
    lists = [[], *([("a", value)] for value in VALUES)]
    lists += [[("large", {"double_value": number})] for number in LARGE_DOUBLES]
    lists += [[(key, rng.choice(VALUES)) for key in rng.sample(KEYS, rng.randint(2, 6))] for _ in range(40)]
    return [[{"key": key, "value": value} for key, value in pairs] for pairs in lists]


def make_request(signal):
    """Each resource has one item with the same attributes, which is identified by its timestamp."""
    resources = []
    for index, attributes in enumerate(make_attribute_lists(), 1):
        item = {
            "attributes": attributes,
            "start_time_unix_nano" if signal == "traces" else "time_unix_nano": index,
        }
        resource = {"attributes": attributes, "dropped_attributes_count": 2}
        if signal == "metrics":
            metric = {"name": f"gpu.metric{index % 3}", METRIC_TYPES[index % 5]: {"data_points": [item]}}
            scopes = {"scope_metrics": [{"metrics": [metric]}]}
        else:
            service = [{"key": "service.name", "value": {"string_value": f"service{index % 4}"}}]
            resource["attributes"] = attributes + (service if index % 4 else [])
            scopes = (
                {"scope_logs": [{"log_records": [item]}]}
                if signal == "logs"
                else {"scope_spans": [{"spans": [item]}]}
            )
        resources.append({"resource": resource, "schema_url": "schema", **scopes})
    field_name = REQUEST_CLASSES[signal].DESCRIPTOR.fields[0].name
    return REQUEST_CLASSES[signal](**{field_name: resources}).SerializeToString()


def make_random_action(rng):
    action = rng.choice(("insert", "update", "UPSERT", "delete", "hash", "extract", "convert"))
    key = {"key": rng.choice(KEYS)}
    if action in ("delete", "hash"):
        pattern = {"pattern": rng.choice(KEY_PATTERNS)}
        options = rng.choice((key, pattern, key | pattern))
    elif action == "extract":
        options = key | {"pattern": rng.choice(EXTRACT_PATTERNS)}
    elif action == "convert":
        options = key | {"converted_type": rng.choice(("string", "int"))}
    else:
        source, default = {"from_attribute": rng.choice(KEYS)}, {"default_value": rng.choice(STRINGS)}
        options = key | rng.choice(({"value": rng.choice(STRINGS)}, source, default, source | default))
    return {"action": action, **options}


def make_conversion(converted_type, key="a"):
    return {"action": "convert", "key": key, "converted_type": converted_type}


def list_action_cases():
    sources = (
        {"value": "x"},
        {"value": ""},
        {"from_attribute": "b"},
        {"from_attribute": "b", "default_value": "d"},
    )
    table = [
        *(
            [{"action": action, "key": "a", **source}]
            for action in ("insert", "update", "upsert")
            for source in sources
        ),
        *(
            [{"action": action, **selector}]
            for action in ("delete", "hash")
            for selector in ({"key": "a"}, {"key": "a", "pattern": "a"})
        ),
        *([{"action": "extract", "key": "a", "pattern": pattern}] for pattern in EXTRACT_PATTERNS),
        *([make_conversion(name)] for name in ("string", "int", "double")),
        [make_conversion("string", "large")],
        [make_conversion("double"), make_conversion("string")],
        [make_conversion("double"), {"action": "hash", "key": "a"}],
    ]
    rng = random.Random(19)
    return table + [[make_random_action(rng) for _ in range(rng.randint(2, 6))] for _ in range(45)]


def list_match_cases():
    rules_by_signal = {
        "metrics": [
            {"match_type": "strict", "metric_names": ["gpu.metric1", "metric2"]},
            {"match_type": "regexp", "metric_names": ["c[01]", "^metric"]},
        ],
        "logs": [
            {"attributes": [{"key": "a"}, {"key": "b"}]},
            {"match_type": "strict", "attributes": [{"key": "a", "value": "r12-gpu03"}]},
            {"match_type": "regexp", "attributes": [{"key": "a", "value": r"true|^-?2|\A\z"}]},
            {
                "match_type": "regexp",
                "resources": [{"key": "service.name", "value": "[12]"}],
                "attributes": [{"key": "b"}],
            },
        ],
        "traces": [
            {"match_type": "strict", "services": ["service1", "service3"]},
            {
                "match_type": "regexp",
                "services": ["nil|2"],
                "attributes": [{"key": "a"}],
                "resources": [{"key": "ab"}],
            },
        ],
    }
    cases = []
    for signal, rules in rules_by_signal.items():
        cases += [(signal, {section: rule}) for rule in rules for section in ("include", "exclude")]
        cases.append((signal, {"include": rules[-1], "exclude": rules[0]}))
    return [(signal, {"actions": MARK, **sections}) for signal, sections in cases]


ACTION_CASES = [
    (list(REQUEST_CLASSES)[index % 3], {"actions": actions})
    for index, actions in enumerate(list_action_cases())
]
CASES = ACTION_CASES + list_match_cases()


def list_children(message, field_number):
    return getattr(message, message.DESCRIPTOR.fields_by_number[field_number].name)


def list_resources_and_items(signal, body):
    pairs = []
    for parent in list_children(REQUEST_CLASSES[signal].FromString(body), 1):
        (item,) = list_children(list_children(parent, 2)[0], 2)
        if signal == "metrics":
            (item,) = getattr(item, item.WhichOneof("data")).data_points
        assert (parent.schema_url, parent.resource.dropped_attributes_count) == ("schema", 2)
        pairs.append((parent.resource, item))
    return pairs


def describe_attributes(message):
    return sorted((pair.key, str(pair.value)) for pair in message.attributes if pair.key != "service.name")


class PathRecorder(fakes.FakeHttpServer):
    def __init__(self):
        self.bodies_by_path = {}
        super().__init__()

    def handle_request(self, path, headers, body):
        self.bodies_by_path[path] = body
        return 200, b""


@pytest.fixture(scope="module")
def collector_outputs(tmp_path_factory, request):
    """Return the Collector's output for each of CASES. Each has its own pipeline."""
    recorder = PathRecorder()
    request.addfinalizer(recorder.close)
    port = find_free_port()
    config = {
        "receivers": {"otlp": {"protocols": {"http": {"endpoint": f"127.0.0.1:{port}"}}}},
        "processors": {},
        "exporters": {},
        "service": {"telemetry": {"metrics": {"level": "none"}}, "pipelines": {}},
    }
    for index, (signal, options) in enumerate(CASES):
        config["processors"][f"attributes/{index}"] = options
        # Without a queue, the Collector responds only after the export.
        config["exporters"][f"otlp_http/{index}"] = {
            "endpoint": f"{recorder.url}/{index}",
            "compression": "none",
            "sending_queue": {"enabled": False},
        }
        config["service"]["pipelines"][f"{signal}/{index}"] = {
            "receivers": ["otlp"],
            "processors": [f"attributes/{index}"],
            "exporters": [f"otlp_http/{index}"],
        }
    collector = servers.Collector(tmp_path_factory.mktemp("collector"), config, port)
    request.addfinalizer(collector.close)
    collector.start()
    for signal in REQUEST_CLASSES:
        headers = {"Content-Type": "application/x-protobuf"}
        response = requests.post(
            f"http://127.0.0.1:{port}/v1/{signal}", make_request(signal), headers=headers, timeout=60
        )
        assert response.ok, response.content
    return [
        list_resources_and_items(signal, recorder.bodies_by_path[f"/{index}/v1/{signal}"])
        for index, (signal, _) in enumerate(CASES)
    ]


@pytest.fixture(scope="module")
def run_processor(tmp_path_factory):
    harness = ProcessorHarness(tmp_path_factory.mktemp("state"))
    # All cases share these batches, so a processor that modified its input would fail the later ones.
    batches = {
        signal: list(get_signal_codec(signal).create_decoder().decode(make_request(signal)))
        for signal in REQUEST_CLASSES
    }

    def process_request(processor_class, signal, options):
        processor = harness.create_component(processor_class, "edit", signal, **options)
        encoder = OtlpEncoder(1 << 24)
        for batch in batches[signal]:
            (output,) = processor.process_batch(batch, 0)
            assert not list(encoder.add_batch(output))
        (payload,) = encoder.flush()
        return list_resources_and_items(signal, payload.body)

    yield process_request
    harness.close()


def test_attributes_processor_equals_the_collector(collector_outputs, run_processor):
    for (signal, options), expected in zip(CASES, collector_outputs, strict=True):
        actual = run_processor(AttributesProcessor, signal, options)
        for (resource, item), (expected_resource, expected_item) in zip(actual, expected, strict=True):
            assert describe_attributes(item) == describe_attributes(expected_item), (options, resource)
            assert describe_attributes(resource) == describe_attributes(expected_resource)


def test_resource_processor_equals_the_same_actions_in_the_collector(collector_outputs, run_processor):
    """The Collector's two processors share their actions, and tests/lab builds only `attributes`."""
    for (signal, options), expected in zip(ACTION_CASES, collector_outputs, strict=False):
        actual = run_processor(ResourceProcessor, signal, {"attributes": options["actions"]})
        for (resource, item), (input_resource, expected_item) in zip(actual, expected, strict=True):
            assert describe_attributes(resource) == describe_attributes(expected_item), (options, item)
            assert describe_attributes(item) == describe_attributes(input_resource)
