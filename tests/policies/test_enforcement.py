"""A job is cancelled only after a delivered warning about the same run and the same idle period."""

import json
import random

import pytest

from otelproc.policies import enforcer
from otelproc.policies.service_client import ServiceClient
from otelproc.processors.usage import UsageProcessor
from otelproc.reports import job_layout
from otelproc.reports.model import QueryError
from support import fakes
from support.fakes import make_job
from support.harness import BASE_TIME
from support.policy_scenario import IDLE_RULE, PolicyScenario
from support.scenario import make_readings
from support.smtp_server import SmtpServer

WARNED = [("101", "warn", "done")]
CANCELLED = [("101", "cancel", "done")]
BUSY = (90, 0, 0, 0)


class FakeWebhook(fakes.FakeHttpServer):
    def __init__(self):
        self.status = 200
        self.requests = []
        super().__init__()

    def handle_request(self, path, headers, body):
        self.requests.append((headers, json.loads(body or "null")))
        return (200, b"") if path == "/login" else (self.status, b"", {"Location": "/login"})


def make_run(job_id, indices="0", start_seconds=BASE_TIME, **fields):
    gres = f"gpu:{len(indices.split(','))}(IDX:{indices})"
    return make_job(job_id, start_seconds, gres=[gres], **fields), None


@pytest.fixture
def make_scenario(make_harness, monkeypatch):
    def create_scenario(*runs, is_order_known=True, **usage_options):
        options = {"device_order": {"n1": list("0123")}} if is_order_known else {}
        harness = make_harness(**options).add_processor(UsageProcessor, "usage", **usage_options)
        harness.nodes = [fakes.make_node("n1", "gpu:4"), fakes.make_node("n2", "gpu:4")]
        return PolicyScenario(harness, smtp_server, monkeypatch, *(runs or [make_run(101)]))

    with SmtpServer() as smtp_server:
        yield create_scenario


@pytest.fixture
def warned_scenario(make_scenario):
    scenario = make_scenario()
    assert scenario.advance_time(360).enforce_policy() == WARNED
    return scenario


def test_idle_job_is_warned_once_and_cancelled_after_the_grace_period(make_scenario):
    scenario = make_scenario(make_run(101, name="a\x1b[2J\nb"))
    scenario.policy["rules"] = {"idle": IDLE_RULE | {"message": "See the site's rules."}}
    assert scenario.advance_time(270).enforce_policy() == []
    assert scenario.advance_time(90).enforce_policy() == WARNED
    scenario.harness.restart()
    assert scenario.advance_time(270).enforce_policy() == []
    assert scenario.advance_time(30).enforce_policy() == CANCELLED
    assert scenario.enforce_policy() == []
    warning, notice = scenario.smtp_server.mails
    assert warning.recipients == notice.recipients == ["alice"]
    assert warning.subject == "Job 101 on lab will be cancelled: idle GPUs"
    assert notice.subject == "Job 101 on lab cancelled: idle GPUs"
    for text in (r"Job 101 (a\x1b[2J\nb)", "another 5m00s", "See the site's rules."):
        assert text in warning.get_body()
    actions = scenario.harness.get_report("job", job="101")["actions"]
    assert [(row["time"] - BASE_TIME, row["action"], row["result"]) for row in actions] == [
        (360, "warn", "done"),
        (660, "cancel", "done"),
    ]


def test_job_that_resumed_needs_a_new_warning(warned_scenario):
    assert warned_scenario.advance_time(30, BUSY).advance_time(1200).enforce_policy() == WARNED
    assert warned_scenario.advance_time(300).enforce_policy() == CANCELLED


def test_gap_in_the_readings_requires_a_new_warning(warned_scenario):
    assert warned_scenario.advance_time(600, ()).enforce_policy() == []
    assert warned_scenario.advance_time(1200).enforce_policy() == WARNED


@pytest.mark.parametrize("fields", [{"restart_cnt": 1}, {"user_name": "bob"}], ids=["requeue", "reuse"])
def test_warning_does_not_apply_to_another_run_with_the_same_id(warned_scenario, fields):
    end_seconds = warned_scenario.time_seconds + 10
    first_record, _ = warned_scenario.runs[0]
    warned_scenario.runs = [(first_record, end_seconds), make_run(101, "0", end_seconds + 40, **fields)]
    assert warned_scenario.advance_time(1200).enforce_policy() == WARNED


def test_undelivered_warning_does_not_count_and_is_recorded_once(make_scenario):
    scenario = make_scenario(make_run(101), make_run(102, "1"))
    scenario.smtp_server.refused_recipients.add("alice")
    assert scenario.advance_time(360).enforce_policy() == [("101", "warn", "failed"), ("102", "warn", "done")]
    assert scenario.advance_time(600).enforce_policy() == [
        ("102", "cancel", "done"),
        ("101", "warn", "failed"),
    ]
    assert "no such user" in scenario.errors[0]
    scenario.smtp_server.refused_recipients.clear()
    assert scenario.enforce_policy() == WARNED
    assert scenario.enforce_policy() == []
    assert scenario.list_recorded_actions("101") == [("warn", "failed"), ("warn", "done")]


def test_crash_between_sending_and_recording_repeats_the_warning(make_scenario):
    def raise_before_recording(name, body):
        if name == "enforce/actions":
            raise KeyboardInterrupt

    scenario = make_scenario().advance_time(360)
    scenario.before_command = raise_before_recording
    with pytest.raises(KeyboardInterrupt):
        scenario.enforce_policy()
    scenario.before_command = lambda name, body: None
    assert scenario.advance_time(600).enforce_policy() == WARNED
    assert len(scenario.smtp_server.mails) == 2


def test_crash_during_scancel_leaves_a_record(warned_scenario, monkeypatch):
    def raise_interrupt(job_id):
        raise KeyboardInterrupt

    monkeypatch.setattr(enforcer.controller, "cancel_job", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        warned_scenario.advance_time(300).enforce_policy()
    assert warned_scenario.list_recorded_actions("101") == [("warn", "done"), ("cancel", "unconfirmed")]


@pytest.mark.parametrize("change", ["activity", "exemption", "requeue"])
def test_change_immediately_before_scancel_prevents_it(warned_scenario, change):
    def apply_change(name, body):
        if b"unconfirmed" not in body:
            return
        if change == "activity":
            warned_scenario.harness.send(make_readings(warned_scenario.time_seconds - 1, util=80))
        else:
            warned_scenario.squeue_overrides[101] = (
                {"QOS": "high"} if change == "exemption" else {"RestartCnt": "1"}
            )

    warned_scenario.policy["exempt"] = {"qos": ["high"]}
    warned_scenario.advance_time(300).before_command = apply_change
    assert warned_scenario.enforce_policy() == [("101", "cancel", "skipped")]
    assert warned_scenario.cancelled_job_ids == []
    assert warned_scenario.list_recorded_actions("101") == [("warn", "done"), ("cancel", "skipped")]


def test_warning_that_announced_no_cancellation_does_not_permit_one(make_scenario):
    scenario = make_scenario()
    scenario.policy["rules"] = {"idle": {"type": "idle", "warn_after": "5m"}}
    assert scenario.advance_time(360).enforce_policy() == WARNED
    assert "will be cancelled" not in scenario.smtp_server.mails[0].get_body()
    assert scenario.advance_time(1200).enforce_policy() == []
    scenario.policy["rules"] = {"idle": IDLE_RULE}
    assert scenario.enforce_policy() == WARNED


def test_shortened_grace_period_does_not_apply_to_earlier_warnings(warned_scenario):
    warned_scenario.policy["rules"] = {"idle": IDLE_RULE | {"grace_period": "1m"}}
    assert warned_scenario.advance_time(270).enforce_policy() == []
    assert warned_scenario.advance_time(30).enforce_policy() == CANCELLED


def test_forward_clock_step_does_not_end_the_grace_period(warned_scenario):
    warned_scenario.harness.now_seconds += 300
    assert warned_scenario.enforce_policy() == []


def test_backward_clock_step_invalidates_the_warning(warned_scenario):
    warned_scenario.harness.now_seconds -= 20
    assert warned_scenario.enforce_policy() == WARNED


def test_limit_counts_failures_and_a_failing_job_does_not_block_the_others(make_scenario):
    scenario = make_scenario(make_run(101), make_run(103, "1"), make_run(105, "2"))
    scenario.policy["max_cancellations"] = 1
    scenario.protected_job_ids.add("101")
    scenario.advance_time(360).enforce_policy()
    assert [mail.subject for mail in scenario.smtp_server.mails] == [
        "3 jobs on lab will be cancelled: idle GPUs"
    ]
    assert [result for *_, result in scenario.advance_time(300).enforce_policy()] == [
        "failed",
        "deferred",
        "deferred",
    ]
    assert scenario.errors == ["cannot cancel job 101: Access/permission denied"]
    assert len(scenario.smtp_server.mails) == 1
    scenario.enforce_policy()
    assert scenario.cancelled_job_ids == ["103"]


def test_dry_run_changes_nothing(make_scenario):
    scenario = make_scenario().advance_time(360)
    assert scenario.enforce_policy(is_dry_run=True) == [("101", "warn", "planned")]
    assert scenario.smtp_server.mails == scenario.list_recorded_actions("101") == []
    scenario.enforce_policy()
    assert scenario.advance_time(300).enforce_policy(is_dry_run=True) == [("101", "cancel", "planned")]
    assert scenario.cancelled_job_ids == []


def test_exemptions_and_a_mismatched_controller_record_prevent_a_cancellation(warned_scenario):
    warned_scenario.advance_time(300)
    for exemptions, overrides, expected_result in (
        ({"users": ["alice"]}, {}, "exempt"),
        ({"accounts": ["Vision"]}, {}, "exempt"),
        ({"qos": ["norm*"]}, {}, "exempt"),
        ({"partitions": ["batch"]}, {}, "exempt"),
        ({"reservations": ["*"]}, {"Reservation": "course"}, "exempt"),
        ({"reservations": ["*"], "users": ["ali"]}, {}, "planned"),
        ({"qos": ["high"]}, {"QOS": ""}, "uncertain"),
        ({}, {"QOS": ""}, "planned"),
        ({}, {"Cluster": "other"}, "uncertain"),
        ({}, {"StartTime": "1"}, "uncertain"),
        ({}, {"UserName": "bob"}, "uncertain"),
        ({}, {"State": "SUSPENDED"}, "uncertain"),
    ):
        warned_scenario.squeue_overrides[101] = overrides
        for section in (
            {"exempt": exemptions, "rules": {"idle": IDLE_RULE}},
            {"exempt": {}, "rules": {"idle": IDLE_RULE | {"exempt": exemptions}}},
        ):
            warned_scenario.policy |= section
            ((*_, result),) = warned_scenario.enforce_policy(is_dry_run=True)
            assert result == expected_result, (section, overrides)


def test_rule_applies_only_to_its_partitions(make_scenario):
    scenario = make_scenario(make_run(101), make_run(103, "1", partition="debug"))
    scenario.policy["rules"] = {"idle": IDLE_RULE | {"partitions": ["batch"]}}
    assert scenario.advance_time(360).enforce_policy() == WARNED


def test_assumed_device_order_prevents_actions_if_another_gpu_is_active(make_scenario):
    scenario = make_scenario(make_run(101), make_run(102, "1"), is_order_known=False)
    scenario.policy["rules"] = {"idle": IDLE_RULE, "low": {"type": "low_utilization", "warn_after": "5m"}}
    scenario.advance_time(360, (0, 90, 0, 0))
    assert scenario.enforce_policy(is_dry_run=True) == [("101", "none", "uncertain")] * 2
    assert all("device order" in row["finding"] for row in scenario.rows)


def test_array_report_lists_the_actions_of_its_tasks(make_scenario):
    scenario = make_scenario(
        make_run(103, array_job_id=101, array_task_id=0),
        make_run(101, "1", array_job_id=101, array_task_id=1),
    )
    assert scenario.advance_time(360, BUSY).enforce_policy() == [("101_1", "warn", "done")]
    table = job_layout.build_table_report(scenario.harness.build_report("job", job="101"))
    assert [row["job"] for row in table.appendix["actions"].rows] == ["101_1"]
    assert scenario.list_recorded_actions("101_0") == []


def test_heterogeneous_job_is_one_unit(make_scenario):
    components = [make_run(101 + offset, str(offset), het_job_id=101, user_name="alice") for offset in (0, 1)]
    scenario = make_scenario(*components)
    assert scenario.advance_time(360, (0, 90, 0, 0)).enforce_policy() == []
    assert scenario.advance_time(360).enforce_policy() == WARNED
    scenario.policy["exempt"] = {"partitions": ["debug"]}
    scenario.squeue_overrides[102] = {"Partition": "debug"}
    assert scenario.advance_time(300).enforce_policy() == []
    scenario.squeue_overrides.clear()
    assert scenario.enforce_policy() == CANCELLED
    assert scenario.list_recorded_actions("102") == [("warn", "done"), ("cancel", "done")]


@pytest.mark.parametrize(
    ("utilizations", "expected_findings"),
    [
        ((90, 90, 90, 90), []),
        ((90, 90, 90, 0), ["The job has not used 1 of its 4 GPUs."]),
        ((10, 10, 10, 10), ["The mean GPU utilization is 10.0%, which is below 20%."]),
        ((90, 90, 90, None), []),
        ((10, 0, 10, None), []),
        ((0, 0, 0, 0), ["All GPUs were idle for 10m00s."]),
    ],
)
def test_underuse_rules_warn_once_and_require_coverage(make_scenario, utilizations, expected_findings):
    scenario = make_scenario(make_run(101, "0,1,2,3"), is_order_known=False)
    scenario.policy["rules"] = {
        "idle": {"type": "idle", "warn_after": "5m"},
        "partial": {"type": "partial_use", "warn_after": "5m", "min_coverage": 0.8},
        "low": {"type": "low_utilization", "warn_after": "5m", "utilization_below": 0.2},
    }
    assert scenario.advance_time(270, utilizations).enforce_policy() == []
    scenario.advance_time(330, utilizations).enforce_policy()
    assert [row["finding"] for row in scenario.rows] == expected_findings
    assert scenario.advance_time(600, utilizations).enforce_policy() == []


def test_lease_excludes_a_concurrent_command_until_it_expires(make_scenario):
    scenario = make_scenario().advance_time(360)
    stalled_client = ServiceClient(scenario)
    with stalled_client.hold_lease():
        with pytest.raises(QueryError, match="another `otelproc enforce` is running"):
            scenario.enforce_policy()
        assert scenario.advance_time(300).enforce_policy() == WARNED
        with pytest.raises(QueryError, match="lease was lost"):
            stalled_client.fetch_evidence()


def test_webhook_delivers_a_warning_only_with_a_success_status(make_scenario, register_cleanup):
    webhook = register_cleanup(FakeWebhook())
    scenario = make_scenario(make_run(101, name="<!channel>")).advance_time(360)
    del scenario.policy["mail"]
    scenario.policy["webhook"] = {"url": f"{webhook.url}/secret", "headers": {"X-Key": "k"}, "timeout": "20s"}
    for webhook.status in (500, 302):
        assert scenario.enforce_policy() == [("101", "warn", "failed")]
        assert scenario.errors == [
            f"a message for alice failed: the webhook on 127.0.0.1 returned HTTP status {webhook.status}"
        ]
    webhook.status = 204
    assert scenario.enforce_policy() == WARNED
    headers, document = webhook.requests[-1]
    assert headers["X-Key"] == "k"
    assert "<!channel>" not in document.pop("text")
    assert document == {
        "action": "warn",
        "rule": "idle",
        "cluster": "lab",
        "user": "alice",
        "grace_period_seconds": 300,
        "jobs": [{"job": "101", "name": "<!channel>", "finding": "All GPUs were idle for 6m00s."}],
    }


def test_mail_decides_the_delivery_if_both_channels_are_set(make_scenario, register_cleanup):
    webhook = register_cleanup(FakeWebhook())
    scenario = make_scenario().advance_time(360)
    scenario.policy["webhook"] = {"url": webhook.url}
    scenario.smtp_server.refused_recipients.add("alice")
    assert scenario.enforce_policy() == [("101", "warn", "failed")]
    scenario.smtp_server.refused_recipients.clear()
    webhook.status = 500
    assert scenario.enforce_policy() == WARNED
    assert len(scenario.errors) == len(webhook.requests) == 1


def test_actions_expire_with_the_retention(make_scenario):
    scenario = make_scenario(retention="90m")
    scenario.advance_time(360).enforce_policy()
    for expected_actions in ([("warn", "done")], []):
        scenario.time_seconds += 3600
        scenario.advance_time(30, BUSY).harness.commit_checkpoint()
        assert scenario.list_recorded_actions("101") == expected_actions


@pytest.mark.parametrize("seed", range(6))
def test_cancellation_always_follows_a_warning_and_a_grace_period_without_activity(make_scenario, seed):
    generator = random.Random(seed)
    scenario = make_scenario()
    last_interruption_seconds = BASE_TIME
    warning_seconds = None
    for _ in range(300):
        event = generator.choices(["idle", "busy", "outage"], [12, 2, 1])[0]
        duration_seconds = 150 if event == "outage" else generator.choice([30, 60, 150])
        scenario.advance_time(duration_seconds, {"idle": (0,), "busy": (50,), "outage": ()}[event])
        if event != "idle":
            last_interruption_seconds = scenario.time_seconds
        scenario.smtp_server.refused_recipients = {"alice"} if generator.random() < 0.3 else set()
        if generator.random() < 0.5 and scenario.enforce_policy() == WARNED:
            warning_seconds = scenario.time_seconds
        if scenario.cancelled_job_ids:
            break
    assert scenario.cancelled_job_ids == ["101"]
    assert last_interruption_seconds + 300 <= warning_seconds <= scenario.time_seconds - 300
