"""The price list, against amounts that are calculated by hand."""

from datetime import datetime

import pytest
from pydantic import ValidationError
from pytest import approx

from otelproc.accounting.pricing import PriceList, PricingConfig
from otelproc.accounting.records import UsageRates
from otelproc.processors.usage import UsageProcessor
from otelproc.settings.yaml_document import YamlDocument
from otelproc.slurm.model import JobAttributes, JobRun
from support import fakes
from support.fakes import make_job
from support.harness import BASE_TIME
from support.scenario import JobScenario, make_readings

PRICES_YAML = """
currency: EUR
price_per_gpu_hour: {H100: 3, a100: 1.5}
prices:
  - {gpu_type: h100, since: 2027-02-01, price_per_gpu_hour: 4}
  - {partition: debug, price_per_gpu_hour: 0.5}
  - {qos: Scavenger, price_per_gpu_hour: 0}
  - {account: industry, price_per_gpu_hour: 9}
  - {account: industry, gpu_type: a100, until: "2027-02-01T12:00", price_per_gpu_hour: 7}
"""


@pytest.mark.parametrize(
    ("gpu_type", "start", "attributes", "expected_price"),
    [
        ("h100", "2027-01-31T23:59:59", {}, 3),
        ("H100", "2027-02-01T00:00:00", {}, 4),
        ("A100", "2027-03-01", {}, 1.5),
        ("l40", "2027-03-01", {}, None),
        ("", "2027-03-01", {}, None),
        ("l40", "2027-03-01", {"partition": "debug"}, 0.5),
        ("h100", "2027-03-01", {"partition": "debug", "qos": "scavenger"}, 0),
        ("h100", "2027-03-01", {"qos": "scavenger", "account": "industry"}, 9),
        ("a100", "2027-02-01T11:59:59", {"account": "industry"}, 7),
        ("a100", "2027-02-01T12:00:00", {"account": "industry"}, 9),
    ],
)
def test_the_most_specific_rule_at_the_start_sets_the_price(
    tmp_path, gpu_type, start, attributes, expected_price
):
    (tmp_path / "prices.yaml").write_text(PRICES_YAML)
    config = PricingConfig.model_validate(YamlDocument.from_file(tmp_path / "prices.yaml").data)
    run = JobRun("lab", 1, int(datetime.fromisoformat(start).timestamp()), 0, JobAttributes(**attributes))
    rates = PriceList(config).find_rates(run, gpu_type)
    assert (rates.price_per_gpu_hour if rates.is_priced else None) == expected_price
    assert rates.currency == "EUR"
    assert UsageRates.from_labels(dict(rates.to_labels())) == rates


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"price_per_gpu_hour": {"H100": 1, "h100": 2}}, "differ only in letter case"),
        ({"prices": [{"qos": "high"}]}, "sets no rate"),
        ({"prices": [{"since": 2027, "pue": 2}]}, "must be a date"),
        ({"prices": [{"since": "2027-02-01", "until": "2027-01-01", "pue": 2}]}, "since must come before"),
        (
            {"prices": [{"qos": "a", "pue": 2}, {"qos": "A", "pue": 3}]},
            r"prices\[0\] and prices\[1\] both set pue",
        ),
        ({"pue": 0.5}, "greater than or equal to 1"),
    ],
)
def test_an_invalid_price_list_is_refused(options, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        PricingConfig.model_validate(options)


def run_one_hour_jobs(make_harness, **options):
    """Alice's job has an h100 at 500 W, and bob's an l40 without readings."""
    harness = make_harness().add_processor(UsageProcessor, "usage", **options)
    harness.nodes = [fakes.make_node("n1", "gpu:h100:8"), fakes.make_node("n2", "gpu:l40:8")]
    runs = [
        (make_job(101, BASE_TIME, "n1"), BASE_TIME + 3600),
        (make_job(102, BASE_TIME, "n2"), BASE_TIME + 3600),
    ]
    JobScenario(harness, *runs).run_steps(
        range(BASE_TIME, BASE_TIME + 4500, 25),
        lambda time_seconds: make_readings(time_seconds, util=50, watts=500),
    )
    harness.commit_checkpoint()
    accounting = harness.processors[-1]._accounting
    harness.run(accounting.check_stored_prices())
    report = harness.get_report("usage")
    levels = {diagnostic.topic: diagnostic for diagnostic in accounting.get_diagnostics()}
    return report, {row["username"]: row for row in report["rows"]}, levels.get("prices")


def test_a_type_in_another_letter_case_is_priced_and_a_missing_price_is_a_problem(make_harness):
    report, rows, diagnostic = run_one_hour_jobs(make_harness, price_per_gpu_hour={"H100": 300})
    assert (rows["alice"]["cost"], rows["bob"]["cost"], report["cost"]) == (300, None, None)
    assert report["unpriced_gpu_hours"] == 1
    assert diagnostic.level == "problem"
    assert "GPU types: l40" in diagnostic.message


def test_free_usage_costs_zero_and_pue_multiplies_energy_in_cost_and_co2(make_harness):
    prices = [{"gpu_type": "h100", "price_per_kwh": 0.4}]
    _, rows, diagnostic = run_one_hour_jobs(
        make_harness, price_per_gpu_hour=0, prices=prices, pue=1.5, co2_grams_per_kwh=200
    )
    assert [rows["alice"][key] for key in ("energy_kwh", "cost", "co2_kg")] == approx([0.5, 0.3, 0.15])
    assert (rows["bob"]["cost"], diagnostic.level) == (0, "ok")


def test_energy_without_readings_has_no_cost_figure(make_harness):
    _, rows, _ = run_one_hour_jobs(make_harness, price_per_kwh=0.4)
    assert (rows["alice"]["cost"], rows["bob"]["cost"]) == (approx(0.2), None)


def test_a_site_without_prices_has_no_cost_and_no_problem(make_harness):
    report, _, diagnostic = run_one_hour_jobs(make_harness)
    assert (report["cost"], diagnostic) == (None, None)
