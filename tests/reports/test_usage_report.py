import random
from collections import Counter
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from otelproc.accounting import history
from otelproc.accounting.query import ReportQuery
from otelproc.accounting.records import PRICE_FREE, PRICE_MISSING, UsageRates
from otelproc.reports import reconcile
from otelproc.slurm.clients.sacct import SacctAllocation
from support.run_records import GPU_WATTS, START_SECONDS, build_report, get_report, make_record, render_table

EUR_RATES = UsageRates(2, currency="EUR")
MISSING_RATES = UsageRates(price_status=PRICE_MISSING)


def list_values(report, *keys):
    return [tuple(row[key] for key in keys) for row in report["rows"]]


def join_notes(report):
    return " ".join(report["notes"])


def list_month_starts(zone_name):
    return [int(datetime(2026, month, 1, tzinfo=ZoneInfo(zone_name)).timestamp()) for month in range(1, 13)]


@pytest.mark.parametrize("seed", range(12))
def test_groups_equal_an_hour_by_hour_count(seed, monkeypatch):
    monkeypatch.setattr(history, "_RUNS_PER_WINDOW", seed)
    rng = random.Random(seed)
    zone_name = rng.choice(["Europe/Berlin", "America/New_York", "Pacific/Kiritimati", "Pacific/Pago_Pago"])
    month_starts = list_month_starts(zone_name)
    since_seconds = month_starts[1] + 3600 * rng.choice([0, 5, -300])
    until_seconds = month_starts[4] + 3600 * rng.choice([0, 7, -300])
    keys = rng.sample(["user", "account", "qos", "cluster", "gpu_type"], rng.randrange(4))
    keys.insert(rng.randrange(len(keys) + 1), "month")
    fields = [key.replace("user", "username") for key in keys]
    records, expected_hours, expected_runs = [], Counter(), set()
    for job_id in range(40):
        start_seconds = rng.choice(month_starts[:6]) + 3600 * rng.randint(-4, 4)
        hour_count = rng.choice([1, 2, 4, 9, 1500])
        gpu_types = rng.choices(["a100", "h100"], k=rng.randint(1, 2))
        attributes = {name: rng.choice("ab") for name in ("username", "account", "qos", "cluster")}
        records.append(
            make_record(
                job_id, start_seconds, hour_count * 3600, gpu_types=gpu_types, rates=EUR_RATES, **attributes
            )
        )
        end_seconds = min(until_seconds, start_seconds + hour_count * 3600)
        for hour_seconds in range(max(since_seconds, start_seconds), end_seconds, 3600):
            month = datetime.fromtimestamp(hour_seconds, ZoneInfo(zone_name)).strftime("%Y-%m")
            for gpu_type in gpu_types:
                group = tuple(
                    (attributes | {"month": month, "gpu_type": gpu_type})[field] for field in fields
                )
                expected_hours[group] += 1
                expected_runs.add((group, job_id))

    report = get_report(
        "usage",
        records[:30],
        records[30:],
        by=",".join(keys),
        since=since_seconds,
        until=until_seconds,
        month_starts=",".join(map(str, month_starts)),
    )
    rows = dict(zip(list_values(report, *fields), report["rows"], strict=True))
    assert len(rows) == len(report["rows"])
    assert {group: row["gpu_hours"] for group, row in rows.items()} == expected_hours
    assert {group: row["runs"] for group, row in rows.items()} == Counter(group for group, _ in expected_runs)
    for group, row in rows.items():
        assert row["cost"] == pytest.approx(2 * expected_hours[group])
        assert row["energy_kwh"] == pytest.approx(GPU_WATTS / 1000 * expected_hours[group])
    assert report["gpu_hours"] == expected_hours.total()
    assert list_values(report, "month") == sorted(list_values(report, "month"))


def test_boundaries_are_the_range_and_the_month_starts_within_it():
    starts = list_month_starts("Asia/Kathmandu")
    parameters = {"since": starts[1] + 5, "until": starts[4], "month_starts": ",".join(map(str, starts))}
    assert ReportQuery.from_parameters(parameters).boundaries == [starts[1] + 5, starts[4]]
    query = ReportQuery.from_parameters(parameters | {"by": "user,month"})
    assert query.boundaries == [starts[1] + 5, *starts[2:5]]


@pytest.mark.parametrize(
    ("parameters", "expected_message"),
    [
        ({"by": "user,week"}, "got 'week'"),
        ({"by": "user,"}, "got ''"),
        ({"by": "user,run"}, "got 'run'"),
        ({"by": "month", "month_starts": "x"}, "`month_starts` must"),
        ({"by": "month", "month_starts": "0,1,2", "until": 2}, "`month_starts` must"),
        ({"by": "month", "month_starts": "0,2678400"}, "`month_starts` must"),
        ({"by": "month", "month_starts": "2678400,5097600", "until": 3e6}, "`month_starts` must"),
        ({"sort": "cost; DROP TABLE runs"}, "`sort` must be one of"),
        ({"state": "FAILED,crashed"}, "got 'crashed'"),
    ],
)
def test_invalid_parameters_are_rejected(parameters, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        ReportQuery.from_parameters(parameters)


def test_qos_filter_applies_to_stored_and_running_runs():
    stored_records = [make_record(1, qos="high"), make_record(2)]
    running_records = [make_record(3, qos="high", is_running=True), make_record(4, is_running=True)]
    report = get_report("usage", stored_records, running_records, by="qos", qos="high,low")
    assert list_values(report, "qos", "runs", "gpu_hours") == [("high", 2, 2)]


def test_unpriced_usage_has_no_cost_in_its_group_or_in_the_total():
    records = [
        make_record(1, rates=EUR_RATES),
        make_record(2, rates=EUR_RATES, username="bob"),
        make_record(3, duration_seconds=1800, rates=MISSING_RATES, username="bob"),
    ]
    report = get_report("usage", records)
    assert list_values(report, "username", "cost", "unpriced_gpu_hours") == [
        ("bob", None, 0.5),
        ("alice", 2, 0),
    ]
    assert (report["cost"], report["currency"]) == (None, "EUR")
    assert "no price for 0.50 GPU-hours" in join_notes(report)
    assert "2.00 EUR" in render_table(build_report("usage", records), 80)


@pytest.mark.parametrize("name", ["usage", "jobs"])
@pytest.mark.parametrize("is_stored", [True, False])
def test_only_a_site_with_prices_is_told_about_unpriced_usage(name, is_stored):
    def render_record(record):
        return render_table(build_report(name, *([[record]] if is_stored else [[], [record]])))

    assert "no price for 1.00 GPU-hours" in render_record(make_record(1, rates=MISSING_RATES))
    table = render_record(make_record(1))
    assert "price" not in table
    assert "Cost" not in table


@pytest.mark.parametrize("name", ["usage", "jobs"])
def test_free_usage_costs_zero(name):
    records = [make_record(1, rates=UsageRates(currency="EUR", price_status=PRICE_FREE))]
    assert list_values(get_report(name, records), "cost", "currency") == [(0, "EUR")]
    (row_line,) = [line for line in render_table(build_report(name, records)).splitlines() if "alice" in line]
    assert row_line.rstrip().endswith(" 0.00 EUR")


@pytest.mark.parametrize("other_currency", ["USD", ""])
def test_different_currencies_are_never_added(other_currency):
    records = [make_record(1, rates=EUR_RATES), make_record(2, rates=UsageRates(3, currency=other_currency))]
    report = get_report("usage", records)
    assert list_values(report, "gpu_hours", "cost", "currency") == [(2, None, None)]
    assert (report["cost"], report["currency"]) == (None, None)
    assert "different currencies" in join_notes(report)
    report = get_report("usage", records, by="user,currency")
    assert set(list_values(report, "cost", "currency")) == {(2, "EUR"), (3, other_currency or None)}
    assert report["cost"] is None


@pytest.mark.parametrize("name", ["usage", "jobs"])
@pytest.mark.parametrize(
    ("price_per_kwh", "metered_fraction", "has_note"),
    [(0.3, 0.98, True), (0.3, 0.995, False), (0, 0.5, False)],
)
def test_missing_readings_of_priced_energy_have_a_note(name, price_per_kwh, metered_fraction, has_note):
    rates = UsageRates(2, price_per_kwh)
    records = [
        make_record(1, rates=rates, metered_fraction=metered_fraction),
        make_record(2, duration_seconds=360_000, rates=rates, username="bob"),
    ]
    assert ("no energy readings" in join_notes(get_report(name, records))) == has_note


@pytest.mark.parametrize("name", ["usage", "jobs"])
def test_gaps_make_a_report_incomplete(name):
    records = [make_record(1)]
    report = get_report(name, records)
    assert report["is_complete"] is True
    assert "Incomplete" not in join_notes(report)
    report = get_report(name, records, gaps=[(0, START_SECONDS - 5)])
    assert report["is_complete"] is False
    assert "`otelproc import`" in join_notes(report)
    assert "outage" not in join_notes(report)
    report = get_report(name, [], gaps=[(START_SECONDS, START_SECONDS + 600)])
    assert report["is_complete"] is False
    assert "runs may be missing because of an outage" in join_notes(report)
    assert "import" not in join_notes(report)


def test_only_the_months_that_a_gap_overlaps_are_incomplete():
    starts = list_month_starts("UTC")
    report = get_report(
        "usage",
        [make_record(1, starts[1] - 3600, 30 * 86400)],
        gaps=[(starts[1], starts[2])],
        by="month",
        since=starts[0],
        until=starts[3],
        month_starts=",".join(map(str, starts)),
    )
    assert list_values(report, "month", "since", "until", "is_complete") == [
        ("2026-01", starts[0], starts[1], True),
        ("2026-02", starts[1], starts[2], False),
        ("2026-03", starts[2], starts[3], True),
    ]


def test_reconciled_run_from_sacct_is_grouped_by_several_keys_and_has_no_cost():
    allocations = [
        SacctAllocation(
            job_id,
            "train",
            "lab",
            "alice",
            "vision",
            "batch",
            qos,
            "COMPLETED",
            "0:0",
            "n1",
            "gres/gpu=1",
            START_SECONDS,
            START_SECONDS,
            START_SECONDS + 3600,
        )
        for job_id, qos in (("1", "normal"), ("2", "high"))
    ]
    per_run_report = build_report("usage", [make_record(1, rates=EUR_RATES)], by="run").load_rows()
    query = ReportQuery.from_parameters({"by": "account,qos"})
    report = reconcile.build_reconciled_report(query, per_run_report, allocations, START_SECONDS + 7200)
    assert [(row["account"], row["qos"], row["gpu_hours"], row["cost"]) for row in report.rows] == [
        ("vision", "high", 1, None),
        ("vision", "normal", 1, 2),
    ]
    assert [row["job_id"] for row in report.appendix["differences"].rows] == ["2"]
