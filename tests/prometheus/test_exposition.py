"""Parsing of the Prometheus text format and OpenMetrics."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.openmetrics import exposition as reference_openmetrics
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from otelproc.pdata.protobuf import MalformedError
from otelproc.prometheus import exposition
from support.environment import require_external_data


def parse_text(text, is_openmetrics=False):
    """Return the (name, labels, value) of each sample, and the error messages."""
    tokens = exposition.tokenize_scrape(text, is_openmetrics)
    scrape = exposition.parse_series(tokens, is_openmetrics)
    samples = [
        (series.name, series.labels, float(tokens.values[series.line_index])) for series in scrape.series
    ]
    return samples, scrape.errors


def test_valid_openmetrics_cases_match_the_reference_parser():
    lines = require_external_data("protocol/openmetrics-parser-cases.jsonl").read_text().splitlines()
    cases = [json.loads(line) for line in lines]
    failed_cases = []
    for case in cases:
        try:
            samples, _ = parse_text(case["text"], is_openmetrics=True)
            actual = [(name, labels, repr(value)) for name, labels, value in samples]
        except MalformedError:
            actual = None
        # Like Prometheus, otelproc accepts some invalid cases. None may raise an error other than MalformedError.
        if not case["valid"]:
            continue
        expected = [
            (sample.name, sample.labels, repr(float(sample.value)))
            for family in text_string_to_metric_families(case["text"])
            for sample in family.samples
        ]
        # The reference parser drops a sample with a repeated timestamp. otelproc does that in the exporters.
        is_expected_difference = actual and expected and "duplicate_timestamps" in case["case"]
        if actual != expected and not is_expected_difference:
            failed_cases.append(case["case"])
    assert len(cases) == 210
    assert not failed_cases


@given(
    st.dictionaries(st.text(), st.floats(allow_nan=False), min_size=1, max_size=4), st.text(), st.booleans()
)
def test_client_library_output_is_parsed(series, description, is_openmetrics):
    registry = CollectorRegistry()
    gauge = Gauge("a_b", description, ["x"], registry=registry)
    for label, value in series.items():
        gauge.labels(label).set(value)
    generate_text = reference_openmetrics.generate_latest if is_openmetrics else generate_latest
    text = generate_text(registry).decode()
    assert parse_text(text, is_openmetrics) == (
        [("a_b", {"x": label}, value) for label, value in series.items()],
        [],
    )


def test_text_format_accepts_optional_whitespace():
    samples, errors = parse_text('# a comment\r\n\r\n  a { x = "1" , y="}#" , }\t2 1500 \r\nb{}3\nc +Inf')
    assert samples == [("a", {"x": "1", "y": "}#"}, 2), ("b", {}, 3), ("c", {}, math.inf)]
    assert not errors


@pytest.mark.parametrize(
    "line", ["b 1_000", "b 0x1p3", "b", 'b{x="1",x="2"} 1', "b{x=1} 1", "b1", "# TYPE b invalid"]
)
def test_text_format_skips_only_the_invalid_line(line):
    samples, (error,) = parse_text(f"a 1\n{line}\nc 3\n")
    assert [name for name, _, _ in samples] == ["a", "c"]
    assert error.startswith("line 2: ")


def test_response_without_a_valid_sample_is_an_error():
    with pytest.raises(MalformedError, match="line 1"):
        parse_text("<html>\n</html>\n")


@given(st.text(min_size=1), st.text(min_size=1).filter(lambda name: not name.startswith("__")), st.booleans())
def test_quoted_names_of_the_client_library_are_parsed(metric_name, label_name, is_openmetrics):
    registry = CollectorRegistry()
    Gauge(metric_name, "Text.", [label_name], registry=registry).labels("}").set(1)
    generate_text = reference_openmetrics.generate_latest if is_openmetrics else generate_latest
    tokens = exposition.tokenize_scrape(
        generate_text(registry, escaping="allow-utf-8").decode(), is_openmetrics
    )
    (series,), errors = exposition.parse_series(tokens, is_openmetrics)
    assert (series.name, series.labels, series.family.type, errors) == (
        metric_name,
        {label_name: "}"},
        "gauge",
        [],
    )


@pytest.mark.parametrize(
    "series_text", ['{x="1"}', "{}", 'b{"c"}', '{"b","c"}', '{""}', 'b{""="1"}', 'b{x="1","x"="2"}']
)
def test_series_with_invalid_quoted_names_is_an_error(series_text):
    _, (error,) = parse_text(f"a 1\n{series_text} 2\n")
    assert error.startswith("line 2: ")
    with pytest.raises(MalformedError, match="line 2: "):
        parse_text(f"a 1\n{series_text} 2\n# EOF\n", is_openmetrics=True)
