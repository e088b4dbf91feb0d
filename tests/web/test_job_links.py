"""Signed links, through the real process and connections of other local users."""

import asyncio
import json
import random
import stat
import string
import time
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from otelproc.reports.model import Caller, QueryError
from otelproc.service.config import StatusConfig
from otelproc.web.job_links import JobLinkSigner
from support.process import run_cli
from support.run_records import START_SECONDS, build_report, make_record, store_records
from support.web_access import run_history_service, send_request_as_user

OWNER_UID = 54321
OTHER_UID = 54322
OWNER = str(OWNER_UID)
LATER_SECONDS = START_SECONDS + 86400
RECORDS = [
    make_record(1, START_SECONDS - 86400, username=OWNER, job_name="hidden-earlier"),
    make_record(1, username=OWNER, job_name="linked-name"),
    make_record(1, username=OWNER, job_name="hidden-cluster", cluster="other"),
    make_record(2, username=OWNER, job_name="hidden-sibling"),
    make_record(3, username="bob", job_name="hidden-bob"),
    *(
        make_record(10 + task, username="bob", job_name="sweep", array_job_id="10", array_task_id=str(task))
        for task in range(2)
    ),
]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with run_history_service(tmp_path_factory.mktemp("links"), RECORDS, max_link_lifetime="2d") as service:
        yield service


def request_link(service, query, uid=OWNER_UID):
    return send_request_as_user(uid, service.status_port, f"/api/v1/link?{query}")


def create_link(service, query="job=1&cluster=lab", uid=OWNER_UID):
    response = request_link(service, query, uid)
    assert response.status_code == 200, response.text
    return {column["key"]: value for column, value in json.loads(response.text)["facts"]}


def get_token(link):
    return parse_qs(urlsplit(link["url"]).query)["token"][0]


def fetch_anonymously(url, **parameters):
    """With a forwarding header, the connection has no owner, like one from another host."""
    return requests.get(url, parameters, headers={"Forwarded": "for=laptop"}, timeout=30)


def test_link_opens_the_page_for_a_day(service):
    before_seconds = time.time()
    link = create_link(service)
    assert link["url"].startswith(f"{service.status_url}/jobs/1?token=")
    assert before_seconds <= link["expires"] - 86400 <= time.time() + 1
    response = fetch_anonymously(link["url"])
    assert response.status_code == 200
    assert "linked-name" in response.text
    assert response.headers["Referrer-Policy"] == "no-referrer"
    assert fetch_anonymously(f"{service.status_url}/jobs/1", cluster="lab").status_code == 401
    path = link["url"].removeprefix(service.status_url)
    assert "linked-name" in send_request_as_user(OTHER_UID, service.status_port, path).text
    assert stat.S_IMODE((service.state_directory / "link.key").stat().st_mode) == 0o600


def test_link_opens_nothing_else(service):
    token = get_token(create_link(service))
    pages = ["/", "/jobs", "/jobs?id=2", "/jobs/2", "/jobs/3", "/jobs/01", "/jobs/1_0", "/nodes/n1", "/usage"]
    for path in (*pages, "/usage.csv", "/jobs/1%2F..%2F2"):
        response = fetch_anonymously(service.status_url + path, token=token)
        assert response.status_code == 403, path
    for name in ("job", "jobs", "usage", "gpus", "doctor", "link"):
        response = fetch_anonymously(f"{service.status_url}/api/v1/{name}", token=token, job=1, cluster="lab")
        assert response.status_code == 401, name
    for parameters in ({"cluster": "other"}, {"job": 2}, {"until": f"@{START_SECONDS - 60}"}, {"page": 1}):
        text = fetch_anonymously(f"{service.status_url}/jobs/1", token=token, **parameters).text
        assert "linked-name" in text
        assert "hidden-" not in text


def test_link_to_an_array_or_a_task_opens_only_that_id(service):
    for job, other_job in (("10", "10_1"), ("10_1", "10")):
        link = create_link(service, f"job={job}", uid=0)
        assert "sweep" in fetch_anonymously(link["url"]).text
        assert (
            fetch_anonymously(f"{service.status_url}/jobs/{other_job}", token=get_token(link)).status_code
            == 403
        )


def test_changed_token_is_refused(service):
    token = get_token(create_link(service))
    generator = random.Random(18)
    changed_tokens = ["", ".", "..", "é", "\0", token[:-2], token.rpartition(".")[0], f"{token}.{token}"]
    # The last character of base64 has unused bits.
    for index in generator.sample(range(len(token) - 1), 25):
        character = generator.choice(string.ascii_letters.replace(token[index], ""))
        changed_tokens.append(token[:index] + character + token[index + 1 :])
    for changed_token in changed_tokens:
        response = fetch_anonymously(f"{service.status_url}/jobs/1", token=changed_token)
        assert response.status_code == 403, changed_token


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("job=3", "no job 3 of yours"),
        ("job=3&only=bob&username=bob", "no job 3 of yours"),
        ("job=999", "no job 999 of yours"),
        ("job=1", "select one with --cluster"),
        ("", "requires a job ID"),
        ("job=2&lifetime=49h", "between 1 s and 172800 s (`service.status.max_link_lifetime`)"),
        ("job=2&lifetime=0", "between 1 s and"),
        ("job=2&lifetime=nan", "lifetime: expected a duration"),
    ],
)
def test_link_needs_a_visible_job_and_a_bounded_lifetime(service, query, expected):
    response = request_link(service, query)
    assert response.status_code == 400
    assert expected in response.text


def test_link_expires(service):
    link = create_link(service, "job=2&lifetime=1s")
    time.sleep(max(0, link["expires"] - time.time()) + 0.01)
    response = fetch_anonymously(link["url"])
    assert response.status_code == 403
    assert "has expired" in response.text


@pytest.mark.parametrize("key", [None, b""])
def test_deleted_or_empty_key_revokes_all_links(service, key):
    old_url = create_link(service)["url"]
    key_path = service.state_directory / "link.key"
    key_path.unlink()
    if key is not None:
        key_path.write_bytes(key)
    assert fetch_anonymously(old_url).status_code == 403
    assert fetch_anonymously(create_link(service)["url"]).status_code == 200
    assert fetch_anonymously(old_url).status_code == 403


def test_link_survives_a_restart_and_never_opens_a_later_job(tmp_path):
    with run_history_service(tmp_path, RECORDS) as service:
        urls = [create_link(service, f"job={job}&cluster=lab", uid=0)["url"] for job in (1, 2, 3)]
        service.stop()
        later_records = [
            make_record(job, LATER_SECONDS, username=OWNER, job_name="later-name") for job in (1, 3)
        ]
        store_records(service.state_directory, later_records)
        service.start()
        responses = [fetch_anonymously(url) for url in urls]
    assert [response.status_code for response in responses] == [400, 200, 200]
    assert "no longer denotes the job" in responses[0].text
    assert "hidden-bob" in responses[2].text
    assert not [response for response in responses if "later-name" in response.text]


def test_command_prints_the_link(service):
    def run_job_command(*arguments):
        return run_cli("job", *arguments, "--endpoint", f"127.0.0.1:{service.status_port}")

    result = run_job_command("1", "--link", "--cluster", "lab", "--lifetime", "2h")
    assert "linked-name" in fetch_anonymously(result.stdout.removesuffix("\n")).text
    assert "Anyone who has this link" in result.stderr
    before_seconds = time.time()
    report = service.fetch_report("job", "2", "--link", "--lifetime", "2h")
    assert before_seconds <= report["expires"] - 7200 <= time.time() + 1
    assert "hidden-sibling" in fetch_anonymously(report["url"]).text
    assert "--link takes one job ID, got 2" in run_job_command("1,2", "--link").stderr
    assert "--link and --until cannot" in run_job_command("1", "--link", "--until", "1d").stderr
    assert "--lifetime needs --link" in run_job_command("1", "--lifetime", "1h").stderr


def build_link_url(directory, **options):
    async def build_job_report(parameters, caller):
        return build_report("job", RECORDS, **parameters)

    signer = JobLinkSigner(StatusConfig(**options), directory, build_job_report)
    return asyncio.run(signer.build_link_report({"job": "2"}, Caller(None))).facts[0][1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "http://localhost:9465"),
        ({"endpoint": "[::1]:80"}, "http://[::1]:80"),
        ({"endpoint": "0.0.0.0:80"}, "http://gateway.example.org:80"),
        ({"endpoint": "unix:/a", "external_url": "https://ood/rnode/a/1/"}, "https://ood/rnode/a/1"),
    ],
)
def test_url_starts_with_the_external_url_or_the_endpoint(tmp_path, monkeypatch, options, expected):
    monkeypatch.setattr("otelproc.web.job_links.resolve_full_host_name", lambda: "gateway.example.org")
    assert build_link_url(tmp_path, **options).startswith(f"{expected}/jobs/2?token=")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"endpoint": "unix:/a"}, "external_url"), ({"max_link_lifetime": 0}, "disabled")],
)
def test_config_without_links_is_reported(tmp_path, options, expected):
    with pytest.raises(QueryError, match=expected):
        build_link_url(tmp_path, **options)
