"""The user header of a reverse proxy, through the real process and connections of other local users."""

import json

import pytest

from otelproc.service.config import parse_config
from otelproc.settings.model import SetupError
from support.run_records import make_record
from support.web_access import run_history_service, send_request_as_user

SECRET = "0123456789abcdef" * 2
SECRET_HEADER = "Otelproc-Proxy-Secret"
USER_HEADER = "X-Forwarded-User"
PROXY_UID = 33  # www-data
REGULAR_UID = 54321
RECORDS = [
    make_record(1, username="alice", job_name="name-of-alice"),
    make_record(2, username="bob", job_name="name-of-bob"),
    make_record(3, username=str(REGULAR_UID)),
]
ALL_JOB_IDS = ["1", "2", "3"]


def fetch_job_ids(service, uid, headers):
    """Return the ids of the visible jobs, or the HTTP status of an error."""
    response = send_request_as_user(uid, service.status_port, "/api/v1/jobs", headers)
    if response.status_code != 200:
        return response.status_code
    return sorted(row["job_id"] for row in json.loads(response.text)["rows"])


@pytest.fixture(scope="module")
def secret_service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("secret")
    (directory / "secret").write_text(f"{SECRET}\n")
    proxy = {"secret_file": str(directory / "secret")}
    with run_history_service(directory, RECORDS, proxy=proxy, admins=["carol", "@daemon"]) as service:
        yield service


@pytest.mark.parametrize(
    ("username", "expected"),
    [
        ("alice", ["1"]),
        ("Alice", []),
        ("root", []),
        ("0", []),
        ("carol", ALL_JOB_IDS),
        ("daemon", ALL_JOB_IDS),
        ("@daemon", 403),
        ("", 403),
        ("alice, bob", 403),
        ("alice,bob", 403),
        ("al\xffice", 403),
    ],
)
def test_proxy_with_the_secret_names_the_user(secret_service, username, expected):
    assert fetch_job_ids(secret_service, 0, {SECRET_HEADER: SECRET, USER_HEADER: username}) == expected


@pytest.mark.parametrize(
    "headers",
    [
        [(USER_HEADER, "carol")],
        [(USER_HEADER, "carol"), (SECRET_HEADER, "")],
        [(USER_HEADER, "carol"), (SECRET_HEADER, SECRET[:-1])],
        [(USER_HEADER, "carol"), (SECRET_HEADER, "\xff" * 32)],
        [(USER_HEADER, "carol"), (SECRET_HEADER, "other"), (SECRET_HEADER, SECRET)],
        [(USER_HEADER, "carol"), (USER_HEADER.lower(), "alice"), (SECRET_HEADER, SECRET)],
        [(SECRET_HEADER, SECRET)],
        [(SECRET_HEADER, "other")],
    ],
)
def test_incomplete_proxy_request_does_not_get_the_rights_of_its_owner(secret_service, headers):
    response = send_request_as_user(0, secret_service.status_port, "/api/v1/jobs", headers)
    assert response.status_code == 403
    assert "`service.status.proxy." in response.text


def test_direct_requests_keep_their_owner(secret_service):
    assert fetch_job_ids(secret_service, 0, {}) == ALL_JOB_IDS
    assert fetch_job_ids(secret_service, REGULAR_UID, {}) == ["3"]


def test_pages_and_commands_have_the_rights_of_the_proxied_user(secret_service):
    def send_request(path, username="alice", method="GET"):
        headers = {SECRET_HEADER: SECRET, USER_HEADER: username}
        return send_request_as_user(0, secret_service.status_port, path, headers, method)

    assert "name-of-alice" in send_request("/jobs/1").text
    assert send_request("/jobs/2").status_code == 404
    assert "name-of-bob" in send_request("/jobs/2", "bob").text
    assert send_request("/api/v1/resend", "root", "POST").status_code == 403


def test_replaced_secrets_apply_to_the_next_request(secret_service):
    path = secret_service.directory / "secret"
    headers = {SECRET_HEADER: "f" * 32, USER_HEADER: "bob"}
    path.write_text(f"{SECRET}\n{'f' * 32}\n")
    assert fetch_job_ids(secret_service, 0, headers) == ["2"]
    path.write_text(f"{SECRET}\n")
    assert fetch_job_ids(secret_service, 0, headers) == 403
    assert SECRET not in secret_service.read_log()


def test_local_user_authenticates_the_proxy_and_auth_still_applies(tmp_path):
    options = {
        "proxy": {"local_user": "www-data", "user_header": "Remote-User"},
        "auth": {"authenticator": "bearertokenauth"},
        "extensions": {"bearertokenauth": {"token": "token"}},
    }
    credentials = {"Authorization": "Bearer token"}
    user = {"Remote-User": "alice", "X-Forwarded-For": "192.0.2.1"}
    with run_history_service(tmp_path, RECORDS, **options) as service:
        assert fetch_job_ids(service, PROXY_UID, credentials | user) == ["1"]
        assert fetch_job_ids(service, PROXY_UID, user) == 401
        assert fetch_job_ids(service, PROXY_UID, credentials) == 403
        assert fetch_job_ids(service, REGULAR_UID, credentials | user) == 403
        assert fetch_job_ids(service, 0, credentials | user) == 403
        assert fetch_job_ids(service, REGULAR_UID, credentials) == ALL_JOB_IDS


def test_no_header_is_trusted_by_default(tmp_path):
    with run_history_service(tmp_path, RECORDS) as service:
        for uid in (0, PROXY_UID, REGULAR_UID):
            assert fetch_job_ids(service, uid, {USER_HEADER: "alice", SECRET_HEADER: SECRET}) == 401
        assert fetch_job_ids(service, REGULAR_UID, {"Remote-User": "alice"}) == ["3"]
        headers = {USER_HEADER: "alice", "Accept-Language": "en"}
        response = send_request_as_user(0, service.status_port, "/jobs/1", headers)
        assert response.status_code == 401
        assert "SSH tunnel" in response.text


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ({"proxy": None}, "set exactly one of secret_file and local_user"),
        ({"proxy": {"local_user": "a", "secret_file": "SHORT"}}, "set exactly one of"),
        (
            {"proxy": {"secret_file": "VALID"}, "auth": {"authenticator": "bearertokenauth"}},
            "cannot be combined",
        ),
        ({"proxy": {"local_user": "root"}}, "local_user must not be root"),
        ({"proxy": {"secret_file": "SHORT"}}, "at least 32"),
        ({"proxy": {"local_user": "a", "user_header": "a b"}}, "user_header"),
        ({"external_url": "gpus.example.org"}, "external_url: expected an http"),
        ({"external_url": "https://a:b@gpus.example.org"}, "without a user"),
        ({"allowed_hosts": ["gpus.example.org:443"]}, "without a scheme or a port"),
    ],
)
def test_invalid_access_settings_are_rejected(tmp_path, status, expected):
    (tmp_path / "short").write_text("short\n")
    (tmp_path / "valid").write_text(SECRET)
    pipelines = {"metrics": {"receivers": ["otlp"], "exporters": ["debug"]}}
    sections = {"receivers": {"otlp": {}}, "exporters": {"debug": {}}}
    sections["extensions"] = {"bearertokenauth": {"token": "token"}}
    text = json.dumps(sections | {"service": {"status": status, "pipelines": pipelines}})
    text = text.replace("SHORT", str(tmp_path / "short")).replace("VALID", str(tmp_path / "valid"))
    with pytest.raises(SetupError, match=expected):
        parse_config(text, "config.yaml")
