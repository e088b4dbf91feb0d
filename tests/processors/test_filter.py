"""The filter processor keeps or drops metrics by name."""

import pytest

from otelproc.processors.filter import FilterProcessor
from support.harness import BASE_TIME
from support.otlp import make_gauge


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ({}, ["a_x", "a_y", "b"]),
        ({"include": ["a_*"]}, ["a_x", "a_y"]),
        ({"include": ["a_*", "b"], "exclude": ["*_y"]}, ["a_x", "b"]),
        ({"include": ["a"]}, []),
    ],
)
def test_metrics_are_kept_by_name(harness, options, expected_names):
    harness.processors[:] = [harness.create_component(FilterProcessor, "filter", **options)]
    for iteration in range(2):
        points = harness.send(
            [make_gauge(BASE_TIME + iteration, len(name) + iteration, name) for name in ("a_x", "a_y", "b")]
        )
        assert [(point.name, point.value) for point in points] == [
            (name, len(name) + iteration) for name in expected_names
        ]
    assert harness.get_counts_by_label("dropped_points_total", "reason")["filtered"] == 2 * (
        3 - len(expected_names)
    )
