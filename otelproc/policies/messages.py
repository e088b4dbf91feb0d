"""Compose and deliver the message about one user's jobs that violate one rule."""

import textwrap
from collections.abc import Sequence

from otelproc.notifications.mail import DeliveryError, send_mail
from otelproc.notifications.webhook import post_webhook
from otelproc.policies.config import Policy, Rule
from otelproc.policies.rules import Decision
from otelproc.reports.render import escape_control_characters, format_duration

_LINE_WIDTH = 72
_CONDITIONS = {
    "idle": "idle GPUs",
    "partial_use": "unused GPUs",
    "low_utilization": "low GPU utilization",
}
_ADVICE = {
    "idle": "Please cancel a job that you no longer need, so that others can use its GPUs.",
    "partial_use": "Please request only as many GPUs as your program uses.",
    "low_utilization": "Please check whether your program waits for input or for CPUs, or needs fewer GPUs.",
}


def _format_subject(decisions: Sequence[Decision], rule: Rule) -> str:
    first = decisions[0]
    jobs = f"Job {first.job.job_id}" if len(decisions) == 1 else f"{len(decisions):,} jobs"
    status = (
        " cancelled" if first.decision_type == "cancel" else " will be cancelled" if rule.grace_period else ""
    )
    return f"{jobs} on {first.job.runs[0].run.cluster}{status}: {_CONDITIONS[rule.type]}"


def _format_consequence(decision: Decision, rule: Rule) -> str:
    if decision.decision_type == "cancel":
        return "The job was cancelled, because its GPUs stayed idle after a warning."
    if not rule.grace_period:
        return _ADVICE[rule.type]
    return (
        f"A job whose GPUs stay idle for another {format_duration(rule.grace_period)} after this message "
        f"will be cancelled. To keep it, resume its work on the GPUs. {_ADVICE[rule.type]}"
    )


def _format_mail_text(decisions: Sequence[Decision], rule: Rule) -> str:
    paragraphs = []
    for decision in decisions:
        job_name = escape_control_characters(decision.job.runs[0].run.attributes.job_name)
        paragraphs.append(f"Job {decision.job.job_id} ({job_name})\n  {decision.finding}")
    first = decisions[0]
    paragraphs += (
        textwrap.fill(_format_consequence(first, rule), _LINE_WIDTH),
        rule.message.strip(),
        f"Rule: {first.rule_name}\nReport: otelproc job {first.job.job_id}",
    )
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _build_webhook_document(decisions: Sequence[Decision], rule: Rule) -> dict[str, object]:
    first = decisions[0]
    subject = _format_subject(decisions, rule)
    return {
        # Chat services interpret `text` as markup, so it has no job names.
        "text": f"{first.job.username}: {subject}. {_format_consequence(first, rule)}",
        "action": first.decision_type,
        "rule": first.rule_name,
        "cluster": first.job.runs[0].run.cluster,
        # Mattermost would use a field `username` as the sender's name.
        "user": first.job.username,
        "grace_period_seconds": rule.grace_period,
        "jobs": [
            {"job": job.job_id, "name": job.runs[0].run.attributes.job_name, "finding": finding}
            for job, _, _, finding, _ in decisions
        ],
    }


def deliver_message(policy: Policy, decisions: Sequence[Decision]) -> tuple[bool, str]:
    """Return whether the user was notified, and the error of a channel that failed.

    If mail is configured, only mail notifies the user: the webhook may be read only by administrators.
    """
    rule = policy.rules[decisions[0].rule_name]
    is_delivered = False
    try:
        if policy.mail:
            subject = _format_subject(decisions, rule)
            send_mail(policy.mail, decisions[0].job.username, subject, _format_mail_text(decisions, rule))
            is_delivered = True
        if policy.webhook:
            post_webhook(policy.webhook, _build_webhook_document(decisions, rule))
    except DeliveryError as error:
        return is_delivered, str(error)
    return True, ""
