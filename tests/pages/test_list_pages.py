"""The jobs and usage pages and their files, from a running service with a known history."""

import csv
import io
import time
from urllib.parse import urljoin

import pytest
import requests

from otelproc.accounting.records import UsageRates
from support import fakes
from support.html_documents import parse_html
from support.process import OtelprocProcess, make_slurm_config, run_cli
from support.run_records import make_record, store_records

MARKUP_NAME = '<script>alert("x")</script>&amp;\x1b[2J'
MARKUP_ACCOUNT = '=a"><b>&c=d'


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    start_seconds = int(time.time()) - 6 * 3600
    rates = UsageRates(price_per_gpu_hour=2)
    records = [
        make_record(11, start_seconds, 3600, rates=rates, state="COMPLETED", job_name=MARKUP_NAME),
        make_record(12, start_seconds + 60, 3600, rates=rates, state="FAILED", utilization=0),
        make_record(13, start_seconds + 120, 4 * 3600, rates=rates, username="bob", account=MARKUP_ACCOUNT),
        make_record(11, start_seconds - 20 * 86400, 3600, job_name="earlier-job"),
        make_record(14, start_seconds - 3 * 86400, 3600, rates=rates),
    ]
    slurm = fakes.FakeSlurm()
    service = OtelprocProcess(
        tmp_path_factory.mktemp("pages"),
        {"debug": {}},
        make_slurm_config(slurm) | {"usage": {"sacct": False}},
    )
    store_records(service.state_directory, records)
    yield service.start()
    service.kill_process()
    slurm.close()


def fetch_page(service, path, expected_status=200):
    response = requests.get(urljoin(service.status_url, path), timeout=30)
    assert response.status_code == expected_status, response.text
    return parse_html(response.text)


def list_cells(document, key):
    cells = document.iter("td")
    return ["".join(cell.itertext()) for cell in cells if f"key-{key}" in cell.get("class").split()]


def find_link(document, text):
    return next(link.get("href") for link in document.iter("a") if link.text == text)


@pytest.mark.parametrize(
    ("query", "expected_jobs"),
    [
        ("", ["13", "12", "11"]),
        ("since=&username=&state=", ["13", "12", "11"]),
        ("since=7d", ["13", "12", "11", "14"]),
        ("until=2d&since=4d", ["14"]),
        ("username=+bob+", ["13"]),
        ("state=FAILED", ["12"]),
        ("sort=-idle_gpu_hours,job", ["12", "11", "13"]),
        ("nodes=n[2-9]", []),
    ],
)
def test_filters_select_jobs(service, query, expected_jobs):
    assert list_cells(fetch_page(service, f"/jobs?{query}"), "job") == expected_jobs


def test_heading_toggles_the_order_and_keeps_the_filters(service):
    descending_path = "/jobs" + find_link(fetch_page(service, "/jobs?username=alice"), "Utilization")
    descending_page = fetch_page(service, descending_path)
    assert list_cells(descending_page, "utilization") == ["50%", "0%"]
    ascending_page = fetch_page(service, "/jobs" + find_link(descending_page, "Utilization"))
    assert list_cells(ascending_page, "utilization") == ["0%", "50%"]


def test_names_stay_text_in_cells_links_and_form_fields(service):
    document = fetch_page(service, "/jobs")
    assert list_cells(document, "name")[-1] == '<script>alert("x")</script>&amp;\\x1b[2J'
    filtered_document = fetch_page(service, find_link(document, MARKUP_ACCOUNT))
    assert list_cells(filtered_document, "job") == ["13"]
    assert filtered_document.find(".//input[@name='account']").get("value") == MARKUP_ACCOUNT


def test_usage_page_and_its_download_have_the_same_totals(service):
    document = fetch_page(service, "/usage?since=1d&by=account")
    assert list_cells(document, "gpu_hours") == ["4.00", "2.00"]
    assert [bar.get("width") for bar in document.findall(".//*[@role='img']/rect")] == [
        "100.0%",
        "0.0%",
        "50.0%",
        "25.0%",
    ]
    response = requests.get(urljoin(service.status_url, find_link(document, "Download CSV")), timeout=30)
    assert response.headers["Content-Type"] == "text/csv; charset=utf-8"
    rows = csv.DictReader(io.StringIO(response.text))
    assert [(row["account"], row["gpu_hours"], row["cost"]) for row in rows] == [
        (f"'{MARKUP_ACCOUNT}", "4", "8"),
        ("vision", "2", "4"),
    ]


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("/jobs?since=<b>", "since: expected a time"),
        ("/jobs?since=@1e300", "since: expected a time"),
        ("/jobs?limit=0", "limit must be one of 50, 200, 1000, got '0'"),
        ("/jobs?sort=x", "`sort` must be one of"),
        ("/usage?by=run", "`by` must be one of"),
        ("/usage?until=0001-01-02", "since must come before"),
        ("/usage.csv?nodes=n[1-", "nodes"),
    ],
)
def test_invalid_parameter_gets_an_error_page(service, path, expected_message):
    assert expected_message in fetch_page(service, path, 400).find(".//*[@role='alert']").text


def test_until_selects_an_earlier_job_with_the_same_id(service):
    assert fetch_page(service, "/jobs/11?until=10d").find(".//h1").text == "Job 11: earlier-job"
    assert fetch_page(service, "/jobs/11").find(".//h1").text.startswith("Job 11: <script>")


@pytest.mark.parametrize("job_id", ["11", "//example.org", "a\r\nb: c"])
def test_job_search_redirects_within_the_site(service, job_id):
    response = requests.get(f"{service.status_url}/jobs", {"id": job_id}, allow_redirects=False, timeout=30)
    assert response.headers["Location"] == f"./jobs/{requests.utils.quote(job_id, safe='')}"


@pytest.mark.parametrize(
    ("arguments", "key", "expected_cells"),
    [
        (["jobs", "--user", "alice"], "job", ["12", "11"]),
        (["usage", "--since", "7d", "--by", "user"], "gpu_hours", ["4.00", "3.00"]),
        (["job", "13"], "utilization", ["50%"]),
    ],
)
def test_html_file_is_self_contained(service, arguments, key, expected_cells):
    result = run_cli(*arguments, "--format", "html", "--endpoint", f"127.0.0.1:{service.status_port}")
    assert result.returncode == 0, result.stderr
    document = parse_html(result.stdout)
    assert list_cells(document, key) == expected_cells
    urls = [element.get(name) for element in document.iter() for name in ("href", "src", "action")]
    assert [url for url in urls if url and not url.startswith(("#", "data:"))] == []
