"""otelproc-mail, called as slurmctld calls it. tests/integration/test_real_mail.py uses a real slurmctld."""

import json
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from otelproc.cli import mail
from otelproc.notifications.mail import MailSettings
from otelproc.reports import mail_layout
from otelproc.slurm.mail_event import parse_mail_event
from support import fakes
from support.environment import REPOSITORY_ROOT, wait_until
from support.process import OTELPROC_EXECUTABLE, OtelprocProcess, make_remote_write_config, make_slurm_config
from support.run_records import build_report, make_record, store_records
from support.smtp_server import SmtpServer

MAIL_EXECUTABLE = Path(OTELPROC_EXECUTABLE).with_name("otelproc-mail")
NOW_SECONDS = int(time.time())
OLD_START_SECONDS = NOW_SECONDS - 86400


@pytest.fixture(scope="module")
def slurm_server():
    server = fakes.FakeSlurm()
    yield server
    server.close()


@pytest.fixture(scope="module")
def service(tmp_path_factory, slurm_server):
    """Its history has job 1 of alice, which ended yesterday, on the clusters `lab` and `other`."""
    backend = fakes.FakeBackend()
    processors = make_slurm_config(slurm_server) | {"usage": {"sacct": False}}
    service = OtelprocProcess(tmp_path_factory.mktemp("mail"), make_remote_write_config(backend), processors)
    service.state_directory.mkdir(mode=0o700)
    records = [
        make_record(1, OLD_START_SECONDS, cluster=name, job_name=f"on-{name}") for name in ("lab", "other")
    ]
    store_records(service.state_directory, records)
    yield service.start()
    service.kill_process()
    backend.close()


class MailProgram:
    def __init__(self, directory, smtp_server, port):
        self.mails = smtp_server.mails
        self.smtp_server = smtp_server
        self.settings = {"mail": {"smtp": smtp_server.settings, "sender": "slurm@example.org"}}
        self.port = port
        self._directory = directory

    def build_environment(self, mail_type="Ended", **variables):
        """Write the settings files. $PATH has none of Slurm's commands."""
        (self._directory / "mail.yaml").write_text(json.dumps(self.settings))
        (self._directory / "client.yaml").write_text(f"endpoint: 127.0.0.1:{self.port}")
        return {
            "PATH": str(self._directory),
            "OTELPROC_MAIL_CONFIG": str(self._directory / "mail.yaml"),
            "OTELPROC_CLIENT_CONFIG": str(self._directory / "client.yaml"),
            "SLURM_JOB_MAIL_TYPE": mail_type,
            "SLURM_CLUSTER_NAME": "lab",
            "SLURM_JOB_USER": "alice",
            "SLURM_JOB_RESTART_COUNT": "0",
            # Slurm passes these from release 23.02.
            "SLURM_JOB_START_TIME": str(OLD_START_SECONDS),
            "SLURM_JOB_END_TIME": str(OLD_START_SECONDS + 3600),
            **{name: str(value) for name, value in variables.items()},
        }

    def spawn_process(self, job_id=1, **variables):
        command = [MAIL_EXECUTABLE, "-s", f"Slurm Job_id={job_id} Name=x Ended", "alice"]
        return subprocess.Popen(
            command, env=self.build_environment(**variables), stderr=subprocess.PIPE, text=True
        )

    def run_process(self, **options):
        """Return the body of the only mail, and the error output."""
        process = self.spawn_process(**options)
        _, error_output = process.communicate(timeout=100)
        assert process.returncode == bool(error_output)
        [received_mail] = self.mails
        return received_mail.get_body().strip(), error_output


@pytest.fixture
def program(tmp_path, service):
    with SmtpServer() as smtp_server:
        yield MailProgram(tmp_path, smtp_server, service.status_port)


@pytest.mark.parametrize(
    ("cluster", "expected_title"), [(None, "Job 1: on-lab"), ("other", "Job 1: on-other")]
)
def test_the_report_is_of_the_selected_cluster(program, cluster, expected_title):
    program.settings["cluster"] = cluster
    body, error_output = program.run_process()
    assert (body.splitlines()[0], error_output) == (expected_title, "")


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_CLUSTER_NAME": "third"},
        {"SLURM_JOB_USER": "bob"},
        {"SLURM_JOB_START_TIME": OLD_START_SECONDS + 3601},
        {"SLURM_JOB_START_TIME": OLD_START_SECONDS - 600, "SLURM_JOB_RESTART_COUNT": 1},
        {"SLURM_JOB_START_TIME": 0},
    ],
    ids=["cluster", "owner", "reused ID", "restart count", "reused ID without a start time"],
)
def test_another_run_with_the_same_id_is_not_reported(program, variables):
    body, error_output = program.run_process(**variables)
    assert body == "" and "no report of this run" in error_output


def test_the_mail_waits_for_the_end_only_until_the_timeout(program, service, slurm_server):
    start_seconds = int(time.time()) - 60
    slurm_server.jobs = [job := fakes.make_job(3, start_seconds)]
    service.wait_until(lambda: service.fetch_report("jobs", "--state", "running")["rows"])
    options = {"job_id": 3, "SLURM_JOB_START_TIME": start_seconds}

    body, _ = program.run_process(mail_type="Reached 80% of time limit", **options)
    assert "RUNNING" in body and "had not recorded the end" not in body
    program.mails.clear()
    body, _ = program.run_process(SLURM_JOB_END_TIME=start_seconds + 1, **options)
    assert "RUNNING" in body and "had not recorded the end" in body
    program.mails.clear()

    # The job has no data from sacct, for which the mail would wait in the first 10 s after the end.
    end_seconds = int(time.time()) - 10
    program.settings["report_timeout"] = "80s"
    process = program.spawn_process(mail_type="Reached time limit", SLURM_JOB_END_TIME=end_seconds, **options)
    time.sleep(3)
    slurm_server.jobs = [fakes.make_ended_job(job, end_seconds, job_state="TIMEOUT")]
    wait_until(lambda: program.mails, 100)
    assert process.communicate(timeout=30) == (None, "")
    [received_mail] = program.mails
    assert "TIMEOUT" in received_mail.get_body() and "had not recorded" not in received_mail.get_body()


@pytest.mark.parametrize(
    ("subject", "expected_fields"),
    [
        ("Slurm Job_id=5 Name=Slurm Array Summary Job_id=6_* (6) Ended", ("5", False, 100)),
        ("Slurm Array Task Job_id=5_0 (5) Name=x Ended", ("5_0", False, 100)),
        ("Slurm Array Summary Job_id=5_* (5) Name=x Ended", ("5", True, None)),
    ],
)
def test_the_job_is_read_from_the_start_of_the_subject(program, subject, expected_fields):
    event = parse_mail_event(subject, program.build_environment(SLURM_JOB_START_TIME=100))
    assert (event.job_id, event.is_array, event.start_seconds) == expected_fields


def test_the_plain_mail_is_sent_if_otelproc_hangs(program):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program.port = listener.getsockname()[1]
        program.settings["report_timeout"] = "300ms"
        body, error_output = program.run_process()
    assert body == "" and "within the report_timeout of 0.3 s" in error_output


def test_the_plain_mail_is_sent_if_a_setting_is_invalid(program):
    program.settings["report_timeout"] = "2m"
    body, error_output = program.run_process()
    assert body == "" and "mail.yaml:1: report_timeout: must be less than or equal to 80" in error_output


def test_the_plain_mail_is_sent_if_the_report_raises(program, monkeypatch):
    monkeypatch.setattr(mail_layout, "format_mail_parts", lambda report: 1 / 0)
    result = CliRunner().invoke(mail.main, ["-s", "Slurm Job_id=1", "alice"], env=program.build_environment())
    assert result.exit_code == 1 and "was sent without a report: ZeroDivisionError" in result.output
    assert [received_mail.get_body().strip() for received_mail in program.mails] == [""]


def test_a_refused_mail_is_logged(program):
    program.smtp_server.refused_recipients.add("alice")
    result = CliRunner().invoke(
        mail.main, ["-s", "-subject", "alice"], env=program.build_environment("Began")
    )
    assert result.exit_code == 1 and re.search("'-subject' failed: .*no such user", result.output)


@pytest.mark.parametrize("text", ["mail: [", "- 1", "mail: {smtp: {}}", None])
def test_unusable_mail_settings_select_sendmail(tmp_path, monkeypatch, text):
    if text:
        (tmp_path / "mail.yaml").write_text(text)
    monkeypatch.setenv("OTELPROC_MAIL_CONFIG", str(tmp_path / "mail.yaml"))
    settings, errors = mail.load_settings()
    assert settings.mail == MailSettings() and "mail.yaml" in errors[0]


def test_the_example_settings_are_valid_with_their_smtp_section(tmp_path, monkeypatch):
    text = (REPOSITORY_ROOT / "config/controller/mail.yaml").read_text()
    (tmp_path / "smtp-password").write_text("secret")
    (tmp_path / "mail.yaml").write_text(
        re.sub("  # (?!To )", "  ", text).replace("/etc/otelproc", str(tmp_path))
    )
    monkeypatch.setenv("OTELPROC_MAIL_CONFIG", str(tmp_path / "mail.yaml"))
    settings, errors = mail.load_settings()
    assert (errors, settings.mail.smtp.port) == ([], 587)


def test_the_mail_of_a_large_job_is_bounded_and_has_its_idle_gpu():
    record = make_record(1, gpu_types=["h100"] * 4000, num_nodes="1000")
    for index, gpu in enumerate(record.gpus):
        gpu.node = f"rack{index // 4}n"
    record.gpus[3001].busy_seconds = 0
    text, html = mail_layout.format_mail_parts(build_report("job", [record], job="1"))
    gpu_lines = re.findall(r"^rack\d+n +\d+ .*", text, re.MULTILINE)
    assert len(gpu_lines) == 32 and gpu_lines[0].split()[:2] == ["rack750n", "3001"]
    assert re.search(r"GPUs \(mean\) +1,999.50 +4,000", text) and "32 of 4,000 rows" in text
    # Gmail truncates a message at 102 kB.
    assert len(text) + len(html) < 40_000
