"""The job page, without a browser: the coordinates of its charts, and what it shows for each kind of job."""

import asyncio
import random
import re
import statistics
import time
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import msgspec
import pytest

from otelproc.reports import job
from otelproc.reports.job_resources import update_facts
from otelproc.reports.model import Column, QueryError, Report
from otelproc.reports.timelines import GpuTimeline
from otelproc.web.pages import charts
from otelproc.web.pages.charts import StepSeries, TimeAxis
from otelproc.web.pages.charts_distribution import TimelineGrid
from otelproc.web.pages.context import Links, PageContext, PageNotFoundError
from otelproc.web.pages.job import render_job_page, render_job_reports
from otelproc.web.pages.job_charts import POWER
from tests.support.job_reports import STEP_SECONDS, build_timeline_report, make_finding, make_timeline_record
from tests.support.run_records import START_SECONDS, build_report, make_record

NO_DATA = 255
MARKUP = '"><script>alert(1)</script>{{7*7}}'


class PageParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.builder = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.builder.start(tag, dict(attributes))
        if tag in ("meta", "link", "input"):
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)


def parse_page(html):
    parser = PageParser()
    parser.feed(html)
    return parser.builder.close()


def render_page(report, **query):
    return parse_page(render_job_reports([report], Links("../", query)))


def render_file(*reports):
    return parse_page(render_job_reports(reports))


def find_by_class(root, class_name):
    return [element for element in root.iter() if class_name in (element.get("class") or "").split()]


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def get_main_text(page):
    return get_text(page.find(".//main"))


def list_texts(root, tag):
    return [get_text(element) for element in root.iter(tag)]


def get_tiles(page):
    return {get_text(title): get_text(value) for title, value in find_by_class(page, "tiles")[0]}


def get_path(chart, name):
    (path,) = find_by_class(chart, f"job-{name}")
    return path.get("d")


def list_gaps(chart):
    return [(gap.get("x"), gap.get("width")) for gap in find_by_class(chart, "job-gap")]


def list_markers(chart):
    return [
        (marker.get("class").split("-")[-1], marker.find("rect").get("x"), marker.find("rect").get("width"))
        for marker in find_by_class(chart, "job-marker")
    ]


def get_utilization_charts(page):
    return {
        get_text(gpu.find(".//h3")): find_by_class(gpu, "job-utilization")[0]
        for gpu in find_by_class(page, "job-gpu")
    }


def build_single_run_report(utilizations, findings=(), **options):
    return build_timeline_report([make_timeline_record(utilizations, **options)], findings)


@pytest.fixture
def berlin_time_zone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture(scope="module")
def large_report():
    """GPU 5 of n300 has a fault, the node n101 is slow, and GPU 0 of n500 is unused."""
    utilizations = [[90] * 4] * 4000
    utilizations[800:808] = [[40] * 4] * 8
    utilizations[3992] = [0] * 4
    return build_single_run_report(utilizations, [make_finding("n300", "5", STEP_SECONDS)])


def test_paths_have_the_coordinates_of_the_readings():
    page = render_page(build_single_run_report([[0, 50, 50, 100]]))
    utilization, memory, power = find_by_class(page, "job-chart")
    assert get_path(utilization, "line") == "M0 100H250V50H750V0H1000"
    assert get_path(utilization, "area") == "M0 100V100H250V50H750V0H1000V100Z"
    # The peaks are 40 of 80 GiB, and 700 W on an axis up to 800 W.
    assert get_path(memory, "line") == "M0 100H250V75H750V50H1000"
    assert get_path(power, "line") == "M0 100H250V56H750V12H1000"
    assert [
        list(map(get_text, find_by_class(chart, "job-value"))) for chart in (utilization, memory, power)
    ] == [
        ["100%", "50%", "0"],
        ["80 GiB", "40 GiB", "0"],
        ["800 W", "400 W", "0"],
    ]
    assert list_gaps(utilization) == []
    assert get_text(power.find("svg/title")) == "Power of n1 GPU 0: between 0 W and 700 W, last 700 W"
    values_table = find_by_class(page, "job-values")[0]
    assert list_texts(values_table.findall(".//tbody/tr")[1], "td")[1:] == [
        "15m00s",
        "50%",
        "20.0 GiB",
        "350 W",
    ]


def test_gap_interrupts_the_line_and_is_marked():
    page = render_page(build_single_run_report([[80, NO_DATA, NO_DATA, 20, NO_DATA]]))
    chart = get_utilization_charts(page)["n1 GPU 0"]
    assert get_path(chart, "line") == "M0 20H200M600 80H800"
    assert list_gaps(chart) == [("20.0%", "40.0%"), ("80.0%", "20.0%")]
    assert "no readings for 60% of the time" in get_text(chart.find("svg/title"))
    assert list_texts(find_by_class(page, "legend")[0], "span") == ["No readings"]


@pytest.mark.parametrize(
    ("values", "expected_gaps"),
    [([1] * 9, []), ([1] * 8, [(80, 20)]), ([1] * 8 + [None], [(80, 20)]), ([], [(0, 100)]), ([1] * 12, [])],
)
def test_incomplete_last_step_is_not_a_gap(values, expected_gaps):
    assert charts.list_gaps(StepSeries(0, 10, values), TimeAxis(0, 100)) == expected_gaps


@pytest.mark.usefixtures("berlin_time_zone")
@pytest.mark.parametrize(
    ("duration_seconds", "expected_ticks"),
    [
        # 1,780,000,000 is 2026-05-28 22:26:40 in this time zone.
        (4 * 3600, [(13.9, "23:00"), (38.9, "May 29"), (63.9, "01:00"), (88.9, "02:00")]),
        (30, [(33.3, "22:26:50"), (66.7, "22:27:00")]),
        (10 * 86400, [(10.6, "May 30"), (30.6, "Jun 1"), (50.6, "Jun 3"), (70.6, "Jun 5"), (90.6, "Jun 7")]),
    ],
)
def test_ticks_are_at_round_local_times(duration_seconds, expected_ticks):
    assert TimeAxis(START_SECONDS, START_SECONDS + duration_seconds).list_ticks() == expected_ticks


def test_findings_are_marked_on_their_gpus_only():
    findings = [
        make_finding("n1", "1", STEP_SECONDS, 2 * STEP_SECONDS),
        make_finding("n2", "", 3 * STEP_SECONDS, level=1),
        make_finding("n1", "2", 5 * STEP_SECONDS),
    ]
    page = render_page(build_single_run_report([[90] * 4] * 10, findings))
    markers_by_gpu = {name: list_markers(chart) for name, chart in get_utilization_charts(page).items()}
    assert {name: markers for name, markers in markers_by_gpu.items() if markers} == {
        "n1 GPU 1": [("critical", "25.0%", "25.0%")],
        "n1 GPU 2": [("critical", "100%", "0%")],  # It was detected after the end of the run.
        "n2 GPU 0": [("warning", "75.0%", "25.0%")],
        "n2 GPU 1": [("warning", "75.0%", "25.0%")],
    }
    assert len(list_markers(find_by_class(page, "job-chart")[0])) == 3
    assert "XID 79" in get_text(find_by_class(page, "job-gpu")[1])
    assert "XID 79" in get_text(page.find(".//*[@id='job1-findings']"))


def test_distribution_chart_has_the_median_and_the_range():
    page = render_page(build_single_run_report([[10, 20], [50, NO_DATA], [90, 60]]))
    chart = find_by_class(page, "job-chart")[0]
    assert get_path(chart, "line") == "M0 50H500V60H1000"
    assert get_path(chart, "range") == "M0 10H500V40H1000V80H500V90H0Z"


@pytest.mark.parametrize("seed", range(10))
def test_distribution_matches_the_statistics_module(seed):
    generator = random.Random(seed)
    timelines = []
    for step_seconds in (10, *generator.choices((10, 20, 40), k=generator.randrange(5, 40))):
        percents = bytes(generator.choices([*range(101), *[NO_DATA] * 10], k=160 // step_seconds))
        scale_watts = generator.choice((300, 700))
        timelines.append(GpuTimeline(1000, step_seconds, power=percents, power_scale_watts=scale_watts))
    all_timelines = [*timelines, GpuTimeline(1000, 1), GpuTimeline(1160, 10, power=b"\0")]
    distribution = POWER.summarize_series(all_timelines, TimelineGrid(all_timelines, TimeAxis(1000, 1160)))
    assert len(distribution.median.values) == 16
    for index in range(16):
        values = [
            percent * timeline.power_scale_watts / 100
            for timeline in timelines
            if (percent := timeline.power[10 * index // timeline.step_seconds]) != NO_DATA
        ]
        deciles = statistics.quantiles(values, n=10, method="inclusive")
        expected = [min(values), deciles[0], deciles[4], deciles[8], max(values)]
        assert [series.values[index] for series in distribution] == pytest.approx(expected)


def test_summary_has_totals_resources_advice_and_options():
    page = render_page(build_single_run_report([[80] * 4, [0] * 4]))
    assert get_tiles(page) == {
        "State": "COMPLETED",
        "GPU utilization": "40%",
        "GPU-hours": "2.00",
        "Idle GPU-hours": "1.00",
        "Energy (kWh)": "1.00",
        "Cost": "4.00 EUR",
    }
    assert list_texts(find_by_class(page, "job-advice")[0], "li") == [
        "GPU 1 was never used. Request fewer GPUs."
    ]
    assert list_texts(find_by_class(page, "job-resources")[0][0], "dd") == ["1h00m of 4h00m", "25%"]
    assert get_text(find_by_class(page, "job-command")[0]).startswith("sbatch --time=01:15:00")


def test_actions_precede_the_advice_and_unknown_appendixes_are_shown():
    report = build_single_run_report([[0] * 4])
    report.appendix["actions"] = Report(
        [Column("action", "Action")], [{"action": "warn"}], [], "Policy actions"
    )
    report.appendix["new_section"] = Report([Column("value", "Value")], [{"value": "x"}] * 101)
    page = render_page(report)
    headings = list_texts(page, "h2")
    assert (headings[:2], headings[-1]) == (["Policy actions", "Advice"], "New section")
    assert "the first 100 of 101 rows" in get_main_text(page)


def test_markup_stays_text():
    report = build_single_run_report(
        [[90] * 4], [make_finding(MARKUP, "", 0, message=MARKUP)], job_name=MARKUP
    )
    report.rows[0] |= {"node": MARKUP, "gpu": MARKUP, "gpu_type": MARKUP}
    for page in (render_page(report, node=MARKUP, other=MARKUP), render_file(report)):
        assert list_texts(page, "h1") == [f"Job 7: {MARKUP}"]
        assert list_texts(page, "h3") == [f"{MARKUP} GPU {MARKUP}"]
        assert MARKUP in get_text(find_by_class(page, "job-marker")[0])
        assert not [
            element for element in page.iter() if element.tag == "script" or "style" in element.attrib
        ]


def test_requeued_job_has_the_charts_and_findings_of_each_run():
    records = [
        make_timeline_record([[30] * 4]),
        make_timeline_record([[70] * 2], START_SECONDS + 5 * STEP_SECONDS, restart=1),
    ]
    findings = [make_finding("n1", "0", 2700, 3600), make_finding("n1", "0", 5400, level=1)]
    report = build_timeline_report(records, findings)
    expected_runs = [
        ("M0 30H1000", [("warning", "50.0%", "50.0%")]),
        ("M0 70H1000", [("critical", "75.0%", "25.0%")]),
    ]

    def list_runs(page):
        return [
            (get_path(chart, "line"), list_markers(chart)) for chart in find_by_class(page, "job-utilization")
        ]

    assert list_runs(render_page(report)) == expected_runs[:1]
    assert list_runs(render_page(report, run="0")) == expected_runs[1:]
    assert list_runs(render_file(report)) == expected_runs
    run_links = render_page(report).findall(".//nav[@aria-label='Runs']/a")
    assert [link.get("href") for link in run_links] == ["?run=0#job1-runs", "?run=1#job1-runs"]


def test_large_job_leads_with_outliers(large_report):
    page = render_page(large_report)
    names = list_texts(page, "h3")
    assert names[:10] == ["n300 GPU 5", *(f"n101 GPU {index}" for index in range(8)), "n500 GPU 0"]
    assert len(names) == 16
    assert list_texts(find_by_class(page, "job-labels")[0], "span") == [
        "critical finding: 1 GPU",
        "slowest: 8 GPUs",
        "unused: 1 GPU",
    ]
    assert page.find(".//a[@rel='next']").get("href") == "?page=2#job1-rows"


def test_every_gpu_of_a_large_job_is_reachable(large_report):
    page = render_page(large_report, order="node", page="250")
    assert list_texts(page, "h3") == [f"n{node} GPU {index}" for node in (499, 500) for index in range(8)]
    assert page.find(".//a[@rel='next']") is None
    page = render_page(large_report, node="n321", cluster="lab")
    assert list_texts(page, "h3") == [f"n321 GPU {index}" for index in range(8)]
    assert page.find(".//input[@type='hidden']").attrib == {
        "type": "hidden",
        "name": "cluster",
        "value": "lab",
    }
    assert "No node of this run has “x”" in get_main_text(render_page(large_report, node="x"))


def test_file_is_bounded_and_has_no_links(large_report):
    html = render_job_reports([large_report, build_single_run_report([[90] * 4])])
    page = parse_page(html)
    assert len(html) < 400_000
    assert "This file has 32 of the 4,000 GPUs." in get_main_text(page)
    element_ids = [element.get("id") for element in page.iter() if element.get("id")]
    assert len(element_ids) == len(set(element_ids))
    assert {link.get("href") for link in page.iter("a")} <= {f"#{element_id}" for element_id in element_ids}
    assert page.find(".//form") is None


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        ({"page": "2"}, "page must be an integer from 1 to 1, got '2'"),
        ({"page": "x"}, "page must be an integer from 1 to 1, got 'x'"),
        ({"run": "3"}, "run must be one of 0, got '3'"),
        ({"order": "x"}, "order must be one of outliers, node, got 'x'"),
    ],
)
def test_invalid_query_is_rejected(query, expected_message):
    with pytest.raises(QueryError, match=re.escape(expected_message)):
        render_page(build_single_run_report([[90] * 4]), **query)


def test_json_form_of_the_report_gives_the_same_charts():
    report = build_single_run_report([[10, NO_DATA, 90], [50] * 3], [make_finding("n1", "0", 900)])
    decoded_report = msgspec.json.decode(msgspec.json.encode(report), type=Report)
    assert isinstance(decoded_report.rows[0]["timeline"], dict)
    assert (
        render_job_reports([decoded_report]).split("<footer>")[0]
        == (render_job_reports([report]).split("<footer>")[0])
    )


def test_array_has_linked_and_paginated_tasks():
    records = [
        make_record(100 + index, START_SECONDS + index, array_job_id="7", array_task_id=str(index), **options)
        for index, options in enumerate([{}] * 100 + [{"utilization": None}, {"utilization": 0.1}])
    ]
    report = build_report("job", records, job="7", timelines="true")

    def list_task_urls(**query):
        return [cell[0].get("href") for cell in find_by_class(render_page(report, **query), "key-job")[1:]]

    assert list_task_urls() == [f"../jobs/7_{index}?cluster=lab" for index in range(100)]
    assert list_task_urls(page="2") == ["../jobs/7_100?cluster=lab", "../jobs/7_101?cluster=lab"]
    assert list_task_urls(order="utilization")[0] == "../jobs/7_101?cluster=lab"
    assert len(render_file(report).findall(".//tbody/tr")) == 102


def test_running_job_says_so():
    page = render_page(build_single_run_report([[90] * 4], is_running=True))
    assert get_tiles(page)["State"] == "RUNNING"
    assert "and still running" in get_main_text(page)


def test_run_without_memory_and_power_timelines_has_one_chart():
    report = build_single_run_report([[90] * 4])
    report.rows[0]["timeline"] = GpuTimeline(START_SECONDS, STEP_SECONDS, bytes([90] * 4))
    page = render_page(report)
    assert list_texts(page, "figcaption") == ["Utilization"]
    assert "There is no timeline of memory or power." in get_main_text(page)


@pytest.mark.parametrize("parameters", [{"timelines": "true"}, {}])
def test_job_without_readings_has_no_charts_and_no_utilization(parameters):
    record = make_record(7, utilization=None, metered_fraction=0)
    page = render_page(build_report("job", [record], job="7", **parameters))
    assert find_by_class(page, "job-chart") == []
    assert get_tiles(page) == {"State": "ended", "GPU-hours": "1.00", "Cost": "not priced"}
    assert "this run has no timeline of GPU readings" in get_main_text(page)


def test_report_from_slurm_alone():
    facts = job.build_facts({"job": "7", "runs": 1, "username": "alice", "state": "ended"})
    report = Report(
        job.build_gpu_columns(1), [], ["Slurm records no GPUs for this job."], "Job 7: sort", facts
    )
    update_facts(report, {"slurm_state": "TIMEOUT", "elapsed": 600, "time_limit": 600})
    page = render_file(report)
    assert get_tiles(page) == {"State": "TIMEOUT"}
    assert list_texts(page, "h2") == ["Next time", "Notes", "Used and requested"]
    assert get_text(find_by_class(page, "job-command")[0]) == "sbatch --time=00:20:00"


def test_missing_job_is_not_found():
    async def build_empty_report(name, parameters):
        return build_report(name, [], **parameters)

    context = PageContext(build_empty_report, Links("../", {}), {}, {"job_id": "7"})
    with pytest.raises(PageNotFoundError, match="no job 7 has a recorded GPU allocation"):
        asyncio.run(render_job_page(context))
