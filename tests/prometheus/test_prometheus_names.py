"""Compares the translated metric and label names with the output of the Collector."""

import csv

import pytest

from otelproc.pdata.batch import DataType, Metric
from otelproc.prometheus.naming import translate_label_name, translate_metric_name
from support.environment import DATA_DIRECTORY

DATA_TYPES_BY_NAME = {"counter": DataType.SUM, "updown": DataType.SUM}


def read_cases(file_name):
    with (DATA_DIRECTORY / "protocol" / file_name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def build_metric(row, **options):
    data_type = DATA_TYPES_BY_NAME.get(row["type"]) or DataType[row["type"].upper()]
    return Metric(
        row["name"], data_type, b"", b"", unit=row["unit"], is_monotonic=row["type"] == "counter", **options
    )


@pytest.mark.parametrize("row", read_cases("names.tsv"), ids=lambda row: row["name"])
def test_metric_names_match_the_collector(row):
    assert translate_metric_name(build_metric(row)) == row["expected"]


@pytest.mark.parametrize("row", read_cases("names-other-strategies.tsv"), ids=lambda row: row["name"])
def test_metric_names_without_suffixes_match_the_collector(row):
    assert (
        translate_metric_name(build_metric(row), add_suffixes=False)
        == row["UnderscoreEscapingWithoutSuffixes"]
    )


@pytest.mark.parametrize("row", read_cases("labels.tsv"), ids=lambda row: row["attribute"])
def test_label_names_match_the_collector(row):
    assert (translate_label_name(row["attribute"]) or "ERROR") == row["expected"]


def test_scraped_counter_keeps_its_name():
    row = {"name": "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "unit": "", "type": "counter"}
    assert translate_metric_name(build_metric(row, has_prometheus_name=True)) == row["name"]


def test_namespace_is_prepended_to_the_name():
    assert translate_metric_name(
        build_metric({"name": "3d.busy", "unit": "s", "type": "counter"}), "my.site"
    ) == ("my_site_3d_busy_seconds_total")
