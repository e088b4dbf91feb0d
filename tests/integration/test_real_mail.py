"""otelproc-mail as the MailProg of a real slurmctld, with a real SMTP server."""

import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from support import servers
from support.environment import wait_until
from support.otlp import encode_request
from support.process import OTELPROC_EXECUTABLE, make_remote_write_config
from support.scenario import make_readings
from support.smtp_server import SmtpServer

MAIL_EXECUTABLE = Path(OTELPROC_EXECUTABLE).with_name("otelproc-mail")
JOB_NAME = "<b>x</b> \xe9\nBcc: eve@example.org"


def build_environment(lab, service):
    return {
        "SLURM_CONF": lab.environment["SLURM_CONF"],
        "OTELPROC_MAIL_CONFIG": str(service.directory / "mail.yaml"),
        "OTELPROC_CLIENT_CONFIG": str(service.directory / "client.yaml"),
    }


@pytest.fixture
def smtp_server():
    with SmtpServer() as server:
        yield server


@pytest.fixture
def service(lab, make_lab_service, backend, smtp_server):
    """A running otelproc, which the lab's MailProg queries."""
    processors = lab.make_slurm_config(cache_duration="500ms") | {"usage": {}}
    service = make_lab_service(make_remote_write_config(backend), processors).start()
    service.wait_until(lambda: service.fetch_metric("slurm_polls_total", result="ok"))
    mail_settings = {"smtp": smtp_server.settings, "sender": "slurm", "default_domain": "example.org"}
    (service.directory / "mail.yaml").write_text(json.dumps({"mail": mail_settings}))
    (service.directory / "client.yaml").write_text(f"endpoint: 127.0.0.1:{service.status_port}")
    variables = " ".join(f"{name}={value}" for name, value in build_environment(lab, service).items())
    wrapper = lab.directory / "bin/mail"
    original_script = wrapper.read_text()
    wrapper.write_text(f'#!/bin/sh\n{variables} exec {MAIL_EXECUTABLE} "$@"\n')
    yield service
    wrapper.write_text(original_script)


def submit_script(lab, user, script, *options):
    return lab.run_as_user(user, "sbatch", "--parsable", *options, "--wrap", script).strip()


def read_controller_log(lab):
    return (lab.directory / "log/slurmctld.log").read_text(errors="replace")


def get_fact(mail, title):
    return re.search(rf"(?:^|  ){title}  +(\S+)", mail.get_body(), re.MULTILINE)[1]


def test_slurm_mails_have_the_report_of_their_job(lab, service, smtp_server):
    end_options = ["--mail-type=END", "--gres=gpu:1", "-w", "gpu02"]
    trigger = service.directory / "stop"
    service.directory.chmod(0o755)
    job_id = submit_script(
        lab,
        "alice",
        f"until [ -e {trigger} ]; do sleep 0.2; done",
        *("--mail-type=BEGIN,END", "--mail-user=alice,carol@example.com"),
        *("--gres=gpu:2", "-w", "gpu01", "-J", JOB_NAME),
    )
    failed_id = submit_script(lab, "bob", "exit 3", "--mail-type=FAIL")
    array_id = submit_script(lab, "bob", "sleep 2", "--array=1-3", *end_options)
    tasks_id = submit_script(lab, "bob", "sleep 2", "--array=7", *end_options, "--mail-type=END,ARRAY_TASKS")
    requeued_id = submit_script(lab, "bob", "sleep 600", *end_options, "--mail-type=REQUEUE")
    het_id = submit_script(lab, "bob", "sleep 2", *end_options, ":", "-n1")
    service.wait_until(
        lambda: {job_id, requeued_id} <= {row["job"] for row in service.fetch_report("jobs")["rows"]}
    )
    for _ in range(6):
        readings = [make_readings(time.time(), gpu, "gpu01", util=80 if gpu == 0 else 0) for gpu in range(8)]
        service.send(encode_request([metric for metrics in readings for metric in metrics]))
        time.sleep(0.5)
    trigger.touch()
    lab.run_as_user("root", "scontrol", "requeuehold", requeued_id)
    wait_until(lambda: len(smtp_server.mails) >= 7, 120, lambda: read_controller_log(lab)[-3000:])

    def get_mail(subject_pattern):
        [mail] = [mail for mail in smtp_server.mails if re.search(subject_pattern, mail.subject)]
        return mail

    began = get_mail(f"Job_id={job_id} .* Began")
    assert (began.get_body().strip(), began.get_body("html")) == ("", None)
    ended = get_mail(f"Job_id={job_id} .* Ended")
    assert ended.recipients == ["alice@example.org", "carol@example.com"]
    assert f"Name={JOB_NAME.replace('\n', ' ')} Ended" in ended.subject and "Bcc" not in ended.message
    assert [get_fact(ended, title) for title in ("User", "Cluster", "State")] == ["alice", "lab", "COMPLETED"]
    assert re.search(r"^gpu01 +0 .* 80% .*\ngpu01 +1 .* 0% ", ended.get_body(), re.MULTILINE)
    assert f"Job {job_id}: &lt;b&gt;x&lt;/b&gt; \xe9" in ended.get_body("html")
    assert ">80%</td>" in ended.get_body("html")

    failed = get_mail(f"Job_id={failed_id} .* Failed")
    assert [get_fact(failed, title) for title in ("User", "State", "Exit code")] == ["bob", "FAILED", "3:0"]
    assert (
        get_mail(rf"Summary Job_id={array_id}_\*").get_body().startswith(f"Job {array_id}: wrap, 3 tasks\n")
    )
    assert get_mail(f"Task Job_id={tasks_id}_7").get_body().startswith(f"Job {tasks_id}_7: wrap\n")
    requeued = get_mail(f"Job_id={requeued_id} .* Requeued")
    assert (
        requeued.get_body().startswith(f"Job {requeued_id}: wrap\n")
        and get_fact(requeued, "Nodes") == "gpu02"
    )
    assert "first component of a heterogeneous job" in get_mail(f"Job_id={het_id} ").get_body()
    assert not any("had not recorded the end" in mail.get_body() for mail in smtp_server.mails)

    # The lab's SlurmUser is root, so the user bob stands in for one who is not an administrator.
    environment = {"SLURM_JOB_MAIL_TYPE": "Ended", "SLURM_CLUSTER_NAME": "lab", "SLURM_JOB_USER": "alice"}
    result = subprocess.run(
        [
            *servers.make_user_options("bob")["prefix"],
            MAIL_EXECUTABLE,
            "-s",
            f"Slurm Job_id={job_id} as bob",
            "alice",
        ],
        env=build_environment(lab, service) | environment | {"SLURM_JOB_RESTART_COUNT": "0"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1 and "add SlurmUser to service.status.admins" in result.stderr
    assert get_mail("as bob").get_body().strip() == ""

    service.stop()
    unreported_id = submit_script(lab, "alice", "true", *end_options)
    log_pattern = rf"error: MailProg .*Job_id={unreported_id} .* without a report: .*is otelproc running"
    wait_until(lambda: re.search(log_pattern, read_controller_log(lab)), 120)
    assert get_mail(f"Job_id={unreported_id} .* Ended").get_body().strip() == ""
    assert len(smtp_server.mails) == 9
