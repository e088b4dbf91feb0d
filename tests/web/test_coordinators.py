"""What coordinators and members see in each report, through the real process with a fake sacctmgr."""

import json
import os
import random
import sqlite3
import sys
import time
from contextlib import closing

import pytest
import requests

from support import fakes
from support.otlp import encode_request
from support.process import make_otlp_http_config, make_slurm_config
from support.sack import FakeSackDaemon, send_request_as_uid
from support.scenario import make_readings

# These uids are not in the user database, so they are also the user names.
COORDINATOR_UID = 54321
MEMBER_UID = 54322
SACCTMGR_SCRIPT = """#!{python} -IS
import json, pathlib, sys
state = json.loads(pathlib.Path(sys.argv[0]).with_name("state.json").read_text())
if "error" in state:
    sys.exit(state["error"])
print(state["user" if "user" in sys.argv else "cluster"])
"""
HIDDEN_VALUES = ("7770003", "7770004", "7770005", "secretname", "mallory")
"""These occur only in the jobs of accounts that COORDINATOR_UID does not coordinate."""


def make_jobs(start_seconds):
    def make_job(job_id, gpu, username, account, name="train"):
        gres = [f"gpu:1(IDX:{gpu})"]
        return fakes.make_job(
            job_id, start_seconds, gres=gres, user_name=str(username), account=account, name=name
        )

    return [
        make_job(1000, 0, COORDINATOR_UID, "vision"),
        make_job(1001, 1, MEMBER_UID, "speech"),
        make_job(1002, 2, "carol", "asr"),
        make_job(7770003, 3, MEMBER_UID, "vision", "secretname"),
        make_job(7770004, 4, "mallory", "speech2", "secretname"),
        make_job(7770005, 5, "mallory", "", "secretname"),
    ]


class Site:
    """A service for the cluster `lab`. Each GPU of n1 has a job of `make_jobs` and a finding."""

    def __init__(self, make_service, slurm, backend, daemon, directory):
        self.slurm = slurm
        self.daemon = daemon
        self._state_path = directory / "state.json"
        (directory / "sacctmgr").write_text(SACCTMGR_SCRIPT.format(python=sys.executable))
        (directory / "sacctmgr").chmod(0o755)
        self.set_slurmdbd_state()
        slurm.nodes = [fakes.make_node("n1", "gpu:6")]
        self._next_scrape_seconds = int(time.time()) - 5
        slurm.jobs = make_jobs(self._next_scrape_seconds)
        processors = make_slurm_config(slurm) | {"gpu": {}, "usage": {}, "health": {}}
        self.service = make_service(
            make_otlp_http_config(backend), processors, env=os.environ | {"PATH": str(directory)}
        )
        self.status_config = self.service.config["service"]["status"]
        self.status_config["sack_socket"] = daemon.path

    def set_slurmdbd_state(self, **state):
        defaults = {"user": f"{COORDINATOR_UID}|speech,asr\n{MEMBER_UID}|", "cluster": "lab"}
        self._state_path.write_text(json.dumps(defaults | state))

    def send_scrapes(self):
        """Send a scrape for each elapsed second, because a gap would delay the storing of a run."""
        while self._next_scrape_seconds <= time.time():
            readings = [
                make_readings(self._next_scrape_seconds, gpu, util=0, watts=60, celsius=99)
                for gpu in range(6)
            ]
            self.service.send(encode_request([metric for metrics in readings for metric in metrics]))
            self._next_scrape_seconds += 1

    def start(self, job_count=6):
        self.service.start()

        def is_ready():
            self.send_scrapes()
            return (
                len(self.list_job_ids(0)) == job_count
                and len(self.list_finding_jobs(0, since=1)) == 6
                and len(self.list_finding_jobs(0)) == 6
            )

        self.service.wait_until(is_ready)
        return self

    def send_request(self, uid, name, parameters):
        return send_request_as_uid(self.service, self.daemon, uid, name, params=parameters)

    def fetch_report(self, uid, name, **parameters):
        response = self.send_request(uid, name, parameters)
        assert response.status_code == 200, response.text
        report = response.json()
        return report | {column["key"]: value for column, value in report["facts"]}

    def list_job_ids(self, uid, name="jobs", **parameters):
        return sorted(
            row["job_id"] for row in self.fetch_report(uid, name, **parameters)["rows"] if row["job_id"]
        )

    def list_finding_jobs(self, uid, **parameters):
        rows = self.fetch_report(uid, "check", **parameters)["rows"]
        return sorted({job.split()[0] for row in rows for job in row["jobs"].split(", ") if job})


@pytest.fixture
def site(make_service, slurm, backend, tmp_path, register_cleanup):
    return Site(make_service, slurm, backend, register_cleanup(FakeSackDaemon(tmp_path / "sack")), tmp_path)


def assert_no_query_reveals_other_accounts(site):
    values_by_parameter = {
        "only": ["mallory", ""],
        "only_accounts": ["vision", "speech2"],
        "account": ["vision", "speech2", "speech,vision", ",", "%", "' OR 1=1 --"],
        "username": ["mallory", str(MEMBER_UID), ","],
        "cluster": ["lab", ""],
        "nodes": ["n1"],
        "partition": ["batch"],
        "since": [1],
        "limit": [1, 3],
        "idle_for": [1],
        "for_action": ["true"],
        "by": ["user", "account", "partition", "gpu_type", "run"],
        "job": [1001, 7770003, 7770004, 7770005],
    }
    pairs = [(key, value) for key, values in values_by_parameter.items() for value in values]
    generator = random.Random(17)
    queries = [[pair] for pair in pairs] + [generator.sample(pairs, 3) for _ in range(20)]
    for name in ("jobs", "job", "usage", "gpus", "check"):
        for query in queries:
            response = site.send_request(COORDINATOR_UID, name, query)
            assert response.status_code in (200, 400), (name, query, response.text)
            # An error message may repeat the query's own values.
            repeated_values = str(query) if response.status_code == 400 else ""
            leaks = [
                value for value in HIDDEN_VALUES if value in response.text and value not in repeated_values
            ]
            # The digits of a job id can occur in a floating-point number.
            assert not [value for value in leaks if not value.isdigit() or f'"{value}' in response.text], (
                query
            )
    assert not site.fetch_report(COORDINATOR_UID, "usage", account="speech2")["rows"]
    assert site.send_request(COORDINATOR_UID, "job", {"job": 7770003}).status_code == 400


def assert_coordinator_sees_only_their_accounts(site):
    expected_ids = ["1000", "1001", "1002"]
    assert site.list_job_ids(COORDINATOR_UID) == expected_ids
    assert site.list_job_ids(COORDINATOR_UID, for_action="true") == ["1000"]
    assert site.list_job_ids(COORDINATOR_UID, for_action="true", account="asr") == ["1002"]
    assert site.list_finding_jobs(COORDINATOR_UID, since=1) == expected_ids
    assert site.list_finding_jobs(COORDINATOR_UID) == expected_ids
    rows = site.fetch_report(COORDINATOR_UID, "usage", by="account")["rows"]
    assert {row["account"]: row["runs"] for row in rows} == {"vision": 1, "speech": 1, "asr": 1}
    assert site.fetch_report(COORDINATOR_UID, "job", job=1002)["username"] == "carol"
    assert_no_query_reveals_other_accounts(site)


def test_coordinator_sees_running_jobs_of_only_their_accounts(site):
    site.start()
    assert site.list_job_ids(COORDINATOR_UID, "gpus") == ["1000", "1001", "1002"]
    rows = site.fetch_report(COORDINATOR_UID, "gpus")["rows"]
    assert [row["temperature"] for row in rows] == [99, 99, 99, None, None, None]
    assert site.list_job_ids(MEMBER_UID) == site.list_finding_jobs(MEMBER_UID) == ["1001", "7770003"]
    assert_coordinator_sees_only_their_accounts(site)


def test_coordinator_sees_stored_jobs_of_only_their_accounts(site):
    site.start()
    site.slurm.jobs = [fakes.make_ended_job(job, time.time() + 1) for job in site.slurm.jobs]

    def are_runs_stored():
        site.send_scrapes()
        with closing(sqlite3.connect(site.service.state_directory / "state.db")) as database:
            return database.execute("SELECT count(*) FROM runs").fetchone() == (6,)

    site.service.wait_until(are_runs_stored)
    site.service.stop()
    site.service.start()
    assert_coordinator_sees_only_their_accounts(site)


def test_every_restricted_report_says_so(site):
    site.start()
    for name in ("jobs", "job", "usage", "gpus", "check", "doctor"):
        reports = {uid: site.fetch_report(uid, name, job=1001) for uid in (0, COORDINATOR_UID, MEMBER_UID)}
        assert "restricted_to_user" not in reports[0]
        assert not [note for note in reports[0]["notes"] if "Restricted" in note]
        for uid in (COORDINATOR_UID, MEMBER_UID):
            assert reports[uid]["restricted_to_user"] == str(uid)
            assert [note for note in reports[uid]["notes"] if "Restricted" in note] == reports[uid]["notes"][
                -1:
            ]
        assert reports[MEMBER_UID]["coordinated_accounts"] == []
        if name != "doctor":
            assert reports[COORDINATOR_UID]["coordinated_accounts"] == ["asr", "speech"]
            assert "accounts that you coordinate (asr, speech)" in reports[COORDINATOR_UID]["notes"][-1]
    assert site.fetch_report(MEMBER_UID, "usage")["notes"][-1] == (
        "Restricted: this report includes only your own jobs (54322). The figures are your own share."
    )


def test_link_of_a_coordinator_ends_with_their_rights(site):
    site.status_config["coordinator_cache_duration"] = "200ms"
    site.start()
    assert site.send_request(COORDINATOR_UID, "link", {"job": 7770003}).status_code == 400
    url = site.fetch_report(COORDINATOR_UID, "link", job=1002)["url"]
    site.service.wait_until(lambda: "carol" in requests.get(url, timeout=30).text)
    site.set_slurmdbd_state(user=f"{COORDINATOR_UID}|speech")
    site.service.wait_until(lambda: requests.get(url, timeout=30).status_code == 404)


def test_rights_follow_slurmdbd(site):
    site.status_config["coordinator_cache_duration"] = "1ms"
    site.start()
    assert site.list_job_ids(COORDINATOR_UID) == ["1000", "1001", "1002"]
    assert (
        send_request_as_uid(site.service, site.daemon, COORDINATOR_UID, "resend", "POST").status_code == 403
    )

    for state in (
        {"user": f"{COORDINATOR_UID}|"},
        {"user": f"{COORDINATOR_UID}0|speech"},
        {"error": "You are not running a supported accounting_storage plugin"},
    ):
        site.set_slurmdbd_state(**state)
        assert site.list_job_ids(COORDINATOR_UID) == ["1000"]
        assert site.fetch_report(COORDINATOR_UID, "jobs")["notes"][-1].endswith("your own share.")

    site.set_slurmdbd_state(error="sacctmgr: error: Sending PersistInit msg: Connection refused")
    assert site.list_job_ids(COORDINATOR_UID) == ["1000"]
    assert "slurmdbd has not answered" in site.fetch_report(COORDINATOR_UID, "jobs")["notes"][-1]
    assert "Connection refused" in site.service.read_log()
    site.set_slurmdbd_state()
    site.service.wait_until(lambda: len(site.list_job_ids(COORDINATOR_UID)) == 3)


@pytest.mark.parametrize(
    ("alias", "coordinator_clusters", "expected_count"),
    [(None, [], 1), (None, ["other"], 1), ("prod", None, 1), ("prod", ["prod"], 3)],
)
def test_coordinator_clusters_selects_where_the_rights_apply(
    site, alias, coordinator_clusters, expected_count
):
    site.service.config["processors"]["slurm"]["cluster"] = alias
    site.status_config["coordinator_clusters"] = coordinator_clusters
    site.start()
    assert len(site.list_job_ids(COORDINATOR_UID)) == expected_count
    assert len(site.list_job_ids(COORDINATOR_UID, "gpus")) == expected_count
    assert len(site.list_finding_jobs(COORDINATOR_UID)) == expected_count


@pytest.mark.parametrize("registered_cluster", ["lab", "cloud"])
def test_account_of_the_same_name_on_another_slurmdbd_is_not_included(
    site, register_cleanup, registered_cluster
):
    cloud = register_cleanup(fakes.FakeSlurm())
    cloud.nodes = [fakes.make_node("c1")]
    # The id and the user are also those of a job on `lab`.
    cloud.jobs = [
        fakes.make_job(1002, time.time() - 100, "c1", user_name="carol", account="speech", cluster="cloud")
    ]
    config = site.service.config
    config["processors"]["slurm/cloud"] = make_slurm_config(cloud)["slurm"]
    pipelines = config["service"]["pipelines"]
    config["processors"]["usage/cloud"] = {}
    pipelines["metrics/cloud"] = pipelines["metrics"] | {"processors": ["slurm/cloud", "usage/cloud"]}
    site.set_slurmdbd_state(cluster=registered_cluster)
    site.service.start()

    def has_all_jobs():
        site.service.send(encode_request(make_readings(time.time(), host="c1", util=0)))
        return "cloud" in {row["cluster"] for row in site.fetch_report(0, "jobs")["rows"]}

    site.service.wait_until(has_all_jobs)
    site.service.stop()
    site.start(job_count=7)

    def list_runs(parameters):
        rows = site.send_request(COORDINATOR_UID, "jobs", parameters).json()["rows"]
        return {(row["cluster"], row["job_id"]) for row in rows} - {("lab", "1000")}

    expected_runs = {"lab": {("lab", "1001"), ("lab", "1002")}, "cloud": {("cloud", "1002")}}[
        registered_cluster
    ]
    other_cluster = "cloud" if registered_cluster == "lab" else "lab"
    assert list_runs({"cluster": registered_cluster}) == expected_runs
    assert list_runs([("cluster", registered_cluster), ("cluster", other_cluster)]) == expected_runs
    assert not list_runs([("cluster", other_cluster), ("cluster", registered_cluster)])
    assert not list_runs({"cluster": "lab,cloud"})
    assert not list_runs({})
    note = site.fetch_report(COORDINATOR_UID, "usage")["notes"][-1]
    assert note.endswith(f"set --cluster to one of: {registered_cluster}.")
    if registered_cluster == "cloud":  # `check` has the nodes of only the first cluster.
        assert site.list_finding_jobs(COORDINATOR_UID, cluster="cloud") == ["1000"]
        assert not site.list_job_ids(COORDINATOR_UID, "gpus", cluster="cloud")
