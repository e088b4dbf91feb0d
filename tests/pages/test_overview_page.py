"""The overview and the node page, from samples and Slurm jobs with known answers."""

import random
import time

import pytest
import requests

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.reports.model import QueryError
from otelproc.reports.nodes import GpuSummary, build_node_row
from otelproc.web.pages import heatmap
from otelproc.web.pages.context import Links, PageContext, PageNotFoundError
from otelproc.web.pages.overview import render_overview_page
from support.fakes import FakeSlurm, make_job, make_node
from support.harness import BASE_TIME, ProcessorHarness
from support.otlp import encode_request
from support.process import make_remote_write_config, make_slurm_config
from support.rendered_pages import (
    find_by_class,
    get_column,
    get_facts,
    get_link_query,
    get_text,
    parse_main_element,
    render_node,
    render_overview,
)
from support.scenario import JobScenario, make_readings

MARKUP_NAME = "<script>alert(1)</script>"
END_TIME = BASE_TIME + 360


def build_metrics(time_seconds):
    percentages_by_node = {"n1": [10, 30, 60, 100, 0, 0, 0, 0], "n2": [40, 0], "n10": [0, 0, 0]}
    metrics = []
    for node, percentages in percentages_by_node.items():
        for gpu, percentage in enumerate(percentages):
            celsius = 99 if (node, gpu) == ("n1", 4) else 40
            watts = 437 if (node, gpu) == ("n1", 5) else 100 + percentage
            metrics += make_readings(time_seconds, gpu, node, util=percentage, watts=watts, celsius=celsius)
    for instance_id, percentage in ((1, 80), (2, 0)):
        labels = {"GPU_I_ID": instance_id, "GPU_I_PROFILE": "1g.10gb"}
        metrics += make_readings(time_seconds, 0, "n3", labels, util=percentage)
    return metrics


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """n1 has two jobs, n2 a shared GPU, n3 MIG slices, n4 no samples, and n10 more GPUs than Slurm lists."""
    harness = ProcessorHarness(tmp_path_factory.mktemp("pages"), device_order={"n3": ["0/1", "0/2"]})
    harness.add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage", sacct=False)
    harness.add_processor(HealthProcessor, "health", skip=["silent", "gpu_count"])
    harness.nodes = [
        make_node("n1", "gpu:8", partitions=["batch"]),
        make_node("n2", "gpu:2,shard:8", partitions=["batch", "debug"]),
        make_node("n3", "gpu:1g.10gb:2", partitions=["debug"]),
        make_node("n4", "gpu:2", partitions=["debug"]),
        make_node("n10", "gpu:2", partitions=["debug"]),
        make_node("login", ""),
    ]
    jobs = [
        make_job(70101, BASE_TIME, "n1", ["gpu:4(IDX:0-3)"], name=MARKUP_NAME),
        make_job(70102, BASE_TIME, "n1", ["gpu:2(IDX:4-5)"], name="secret-model", account="speech"),
        make_job(70103, BASE_TIME, "n2", ["shard:2(2/4,0/4)"]),
        make_job(70104, BASE_TIME, "n2", ["shard:2(2/4,0/4)"], account="speech"),
        make_job(70105, BASE_TIME, "n3", ["gpu:1g.10gb:2(IDX:0-1)"]),
        make_job(70107, BASE_TIME, "n10", ["gpu:1(IDX:0)"]),
    ]
    scenario = JobScenario(harness, *((job, None) for job in jobs))
    scenario.run_steps(range(BASE_TIME, END_TIME + 1, 30), build_metrics)
    yield harness
    harness.close()


def get_cell_classes(page):
    return {
        get_text(label): [cell.get("class").removeprefix("cell ") for cell in cells]
        for label, cells in zip(
            find_by_class(page, "node-label"), find_by_class(page, "node-cells"), strict=True
        )
    }


def get_card_texts(page):
    return [get_text(card) for card in page.iter("article")]


def test_each_gpu_has_the_cell_of_its_state_in_natural_order(cluster):
    classes_by_node = get_cell_classes(parse_main_element(render_overview(cluster)))
    assert list(classes_by_node.items()) == [
        ("n1", ["band-0", "band-1", "band-2", "band-3", "idle critical", "idle", "free", "free"]),
        ("n2", ["band-1 shared", "free"]),
        ("n3", ["band-3", "idle"]),
        ("n4", ["stale", "stale"]),
        ("n10", ["unknown"] * 3),
    ]


def test_the_totals_have_the_known_values_and_agree_with_the_gpu_report(cluster):
    page = parse_main_element(render_overview(cluster))
    assert get_facts(page) == {
        "GPUs": "17",
        "Allocated": "9",
        "Utilization of allocated": "36%",  # (10 + 30 + 60 + 100 + 40 + 80) / 9
        "Allocated but idle": "3",
        "Free": "3",
        "Findings": "1",
    }
    report = cluster.get_report("gpus")
    assert (report["gpus"], report["allocated"], report["idle"]) == (15, 9, 3)
    all_bar, *partition_bars = find_by_class(page, "allocation-bars")[0]
    widths = {rect.get("class"): float(rect.get("width").removesuffix("%")) for rect in all_bar.iter("rect")}
    gpu_counts = {"utilized": 3.2, "unused": 5.8, "free": 3, "unknown": 3, "stale": 2}
    assert widths == pytest.approx({key: 100 * count / 17 for key, count in gpu_counts.items()}, abs=0.01)
    assert [(get_text(bar[0]), get_text(bar[2])) for bar in partition_bars] == [
        ("batch", "70% allocated, 24% utilized"),
        ("debug", "33% allocated, 13% utilized"),
    ]


def test_the_waste_is_sorted_by_idle_gpu_hours_and_the_findings_are_listed(cluster):
    page = parse_main_element(render_overview(cluster))
    assert get_column(page, "waste", "job") == ["70102", "70105"]
    assert get_column(page, "waste", "idle_gpu_hours")[0] == "0.20"  # Two GPUs for six minutes.
    assert get_column(page, "findings", "node") == ["n1"]
    assert "99°C" in get_column(page, "findings", "finding")[0]


@pytest.mark.parametrize(
    ("query", "expected_nodes", "expected_finding_nodes"),
    [
        ({"partition": "debug"}, ["n2", "n3", "n4", "n10"], []),
        ({"nodes": "n[1,3]"}, ["n1", "n3"], ["n1"]),
        ({"first": "n3", "last": "n10"}, ["n3", "n4", "n10"], []),
    ],
)
def test_filters_select_nodes_and_their_findings(cluster, query, expected_nodes, expected_finding_nodes):
    page = parse_main_element(render_overview(cluster, **query))
    assert list(get_cell_classes(page)) == expected_nodes
    assert get_column(page, "findings", "node") == expected_finding_nodes
    assert ("70102" in get_column(page, "waste", "job")) == ("n1" in expected_nodes)


@pytest.mark.parametrize("query", [{"cluster": "other"}, {"nodes": "n99"}, {"first": "x1"}])
def test_filters_without_a_match_say_so(cluster, query):
    assert "No GPU matches the filters." in render_overview(cluster, **query)


def test_an_invalid_hostlist_is_a_query_error(cluster):
    with pytest.raises(QueryError, match="unbalanced"):
        render_overview(cluster, nodes="n[1")


def test_a_restricted_user_sees_neither_the_jobs_nor_the_readings_of_others(cluster):
    def render_pages(username):
        pages = [render_overview(cluster, username)]
        pages += [render_node(cluster, node, username) for node in ("n1", "n2")]
        return [page.partition("</head>")[2] for page in pages]

    restricted_pages = render_pages("alice")
    restricted_html = "".join(restricted_pages)
    unrestricted_html = "".join(render_pages(None))
    for secret in ("bob", "70102", "70104", "secret-model", "437 W"):
        assert secret in unrestricted_html
        assert secret not in restricted_html
    page = parse_main_element(render_overview(cluster, "alice"))
    assert get_cell_classes(page)["n1"][3:6] == ["band-3", "unmeasured critical", "unmeasured"]
    assert get_facts(page)["Utilization of visible jobs"] == "46%"  # (10 + 30 + 60 + 100 + 40 + 80) / 7
    assert get_facts(page)["Idle in visible jobs"] == "1"
    assert "Another user's job" in get_card_texts(parse_main_element(render_node(cluster, "n1", "alice")))[5]


def test_the_node_page_has_readings_holders_findings_and_jobs(cluster):
    html = render_node(cluster, "n1")
    page = parse_main_element(html)
    assert get_facts(find_by_class(page, "node-facts")[0])["Mapping"] == "assumed"
    cards = list(page.iter("article"))
    assert get_facts(cards[1]) == {"Util": "30%", "Memory": "-", "Power": "130 W", "Temp": "40°C"}
    assert f"Job 70101 · alice {MARKUP_NAME}" in get_text(cards[1])
    assert cards[1].find(".//a").get("href") == "../jobs/70101?cluster=lab"
    assert "<script" not in html
    assert "Free" in get_text(cards[7])
    assert get_column(page, "findings", "jobs") == ["70102 (bob)"]
    assert sorted(get_column(page, "jobs", "job")) == ["70101", "70102"]


@pytest.mark.parametrize(
    ("node", "expected_text"),
    [
        ("n2", "GPU 0 Shared Jobs 70103, 70104 · alice,bob"),
        ("n3", "GPU 0/1 Allocated Job 70105"),
        ("n4", "GPU 0 No recent sample"),
        ("n10", "The job is unknown: the exporter reports more GPUs than Slurm manages"),
    ],
)
def test_the_node_page_explains_special_gpus(cluster, node, expected_text):
    assert expected_text in get_card_texts(parse_main_element(render_node(cluster, node)))[0]


@pytest.mark.parametrize("node", ["n99", "login", "n[1-2]", "n[1]", "n1,n2", "n[", " "])
def test_an_unknown_node_is_not_found(cluster, node):
    with pytest.raises(PageNotFoundError):
        render_node(cluster, node)


def test_a_service_without_data_or_without_processors_says_what_is_missing(harness):
    assert "No GPU samples have been received" in render_overview(harness)
    harness.add_processor(GpuProcessor, "gpu")
    JobScenario(harness).run_step(BASE_TIME, make_readings(BASE_TIME, util=0))
    for html in (render_overview(harness), render_node(harness, "n1")):
        assert "only if a pipeline has the usage processor" in html
        assert "no pipeline has the health processor" in html

    async def reject_report(name, parameters):
        raise QueryError("no such report")

    html = harness.run(render_overview_page(PageContext(reject_report, Links("./", {}))))
    assert "needs the slurm processor" in html


def test_cells_follow_job_changes_and_missing_samples(harness):
    def get_classes():
        return get_cell_classes(parse_main_element(render_overview(harness)))["n1"]

    harness.nodes = [make_node("n1", "gpu:2")]
    harness.add_processor(GpuProcessor, "gpu")
    scenario = JobScenario(
        harness, (make_job(1, BASE_TIME), BASE_TIME + 20), (make_job(2, BASE_TIME + 25), None)
    )
    scenario.run_step(BASE_TIME + 10, make_readings(BASE_TIME + 10, util=90))
    assert get_classes() == ["band-3", "stale"]
    scenario.run_step(BASE_TIME + 22)
    assert get_classes() == ["free", "stale"]
    scenario.run_step(BASE_TIME + 30)
    assert get_classes() == ["unmeasured", "stale"]  # The readings are those of job 1.
    scenario.run_step(BASE_TIME + 700)
    assert get_classes() == ["stale", "stale"]


def test_a_replica_omits_the_nodes_that_it_does_not_receive(make_harness):
    harness = make_harness(expect_all_nodes=False).add_processor(GpuProcessor, "gpu")
    JobScenario(harness).run_step(BASE_TIME, make_readings(BASE_TIME, util=0))
    assert list(get_cell_classes(parse_main_element(render_overview(harness)))) == ["n1"]


def test_a_large_cluster_is_shown_as_groups_whose_links_lead_to_the_gpus(harness):
    harness.nodes = [make_node(f"n{index}") for index in range(1, 1251)]
    harness.poll_slurm(BASE_TIME)
    html = render_overview(harness)
    assert len(html) < 100_000
    page = parse_main_element(html)
    assert get_facts(page)["GPUs"] == "10,000"
    links = list(find_by_class(page, "node-groups")[0])
    assert len(links) == 50
    group_page = parse_main_element(render_overview(harness, **get_link_query(links[3])))
    assert get_cell_classes(group_page) == {f"n{index}": ["stale"] * 8 for index in range(76, 101)}


@pytest.mark.parametrize("seed", range(8))
def test_groups_divide_any_selection_into_smaller_ranges_of_one_cluster(seed):
    rng = random.Random(seed)
    devices = [GpuSummary(str(index), "free", None, 0, ()) for index in range(rng.choice([1, 8, 56, 200]))]
    template_row = build_node_row({}, devices, [])
    rows = [
        template_row | {"cluster": cluster_name, "node": index}
        for cluster_name in "ab"
        for index in range(rng.randint(200, 7000))
    ]
    while groups := heatmap.build_node_groups(rows):
        assert 2 <= len(groups) <= 51
        assert sum(group.totals.gpus for group in groups) == len(rows) * len(devices)
        cluster_name, first_node, last_node, totals = rng.choice(groups)
        rows = [
            row for row in rows if row["cluster"] == cluster_name and first_node <= row["node"] <= last_node
        ]
        assert totals.gpus == len(rows) * len(devices)
    assert len(rows) <= 256
    assert len(rows) * len(devices) <= 2048


def test_the_pages_cover_every_cluster_of_a_service(make_service, backend, register_cleanup):
    processors = {}
    pipelines = {}
    for cluster_name, job_id, node in (("lab", 11, "n1"), ("cloud", 22, "c1")):
        slurm = register_cleanup(FakeSlurm())
        slurm.nodes = [make_node(node, "gpu:1"), make_node("common", "gpu:1")]
        slurm.jobs = [make_job(job_id, time.time() - 100, node, cluster=cluster_name)]
        processors[f"slurm/{cluster_name}"] = make_slurm_config(slurm, cluster=cluster_name)["slurm"]
        pipelines[f"metrics/{cluster_name}"] = {
            "receivers": ["otlp"],
            "processors": [f"slurm/{cluster_name}", "gpu"],
            "exporters": list(make_remote_write_config(backend)),
        }
    service = make_service(
        make_remote_write_config(backend), processors | {"gpu": {}}, service={"pipelines": pipelines}
    )
    service.start()

    def fetch_page(path):
        return parse_main_element(requests.get(service.status_url + path, timeout=30).text)

    def has_both_jobs():
        metrics = [point for node in ("n1", "c1") for point in make_readings(time.time(), host=node, util=90)]
        service.send(encode_request(metrics))
        return get_facts(fetch_page("/")).get("Allocated") == "2"

    service.wait_until(has_both_jobs)
    page = fetch_page("/")
    assert [get_text(heading) for heading in page.iter("h3")] == ["cloud", "lab"]
    assert list(get_cell_classes(fetch_page("/?cluster=cloud"))) == ["c1", "common"]
    assert "Job 22" in get_card_texts(fetch_page("/nodes/c1"))[0]
    assert [get_link_query(link) for link in fetch_page("/nodes/common").iter("a")] == [
        {"cluster": "cloud"},
        {"cluster": "lab"},
    ]
    assert requests.get(f"{service.status_url}/nodes/c1?cluster=lab", timeout=30).status_code == 404
    rows = service.fetch_report("gpus")["rows"]
    assert [(row["cluster"], row["job_id"]) for row in rows] == [("cloud", "22"), ("lab", "11")]
    node_rows = requests.get(f"{service.status_url}/api/v1/gpus?by=node", timeout=30).json()["rows"]
    assert node_rows[0]["devices"] == [
        {"gpu": "0", "state": "allocated", "utilization": 0.9, "level": 0, "jobs": [["22", "bob"]]}
    ]
