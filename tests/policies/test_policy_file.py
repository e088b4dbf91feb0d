import re

import pytest

from otelproc.notifications.mail import DeliveryError
from otelproc.notifications.webhook import WebhookSettings, post_webhook
from otelproc.policies.config import load_policy
from otelproc.settings.model import SetupError
from support.environment import REPOSITORY_ROOT, find_free_port

IDLE_RULES = "rules:\n  idle: {type: idle, warn_after: 1h}\n"


def test_example_policy_cancels_nothing():
    rules = load_policy(REPOSITORY_ROOT / "config/policies/policy.yaml").rules.values()
    assert [rule.type for rule in rules] == ["idle", "partial_use", "low_utilization"]
    assert not any(rule.grace_period for rule in rules)


def test_policy_in_the_manual_is_valid(tmp_path):
    """Its fence is `yml`, because test_docs.py validates each `yaml` block as the service's config."""
    (text,) = re.findall(r"```yml\n(.*?)```", (REPOSITORY_ROOT / "docs/policies.md").read_text(), re.DOTALL)
    (tmp_path / "policy.yaml").write_text(text)
    assert load_policy(tmp_path / "policy.yaml").rules["idle"].grace_period == 3600


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("", ":1: rules: this key is required"),
        ("[]", ":1: expected a mapping"),
        (IDLE_RULES, ":1: set mail or webhook"),
        (f"{IDLE_RULES}mail:\nexempt: {{user: [a]}}", ":4: exempt.user: unknown key; did you mean 'users'?"),
        (f"{IDLE_RULES}mail:\nexempt: {{users: alice}}", ":4: exempt.users: expected a list"),
        (f"{IDLE_RULES}mail:\nexempt: {{users: ['a,b']}}", ":4: exempt.users.0: expected one name"),
        (f"{IDLE_RULES}webhook: {{url: example}}", ":3: webhook.url: expected a URL"),
        (
            "mail:\nrules:\n  a: {type: idle, warn_after: 1h, grace_period: 30}",
            ":3: rules.a.grace_period: expected a duration with a unit",
        ),
        (
            "mail:\nrules:\n  a: {type: partial_use, warn_after: 1h, grace_period: 1h}",
            ":3: rules.a: grace_period requires type: idle",
        ),
        (
            "mail:\nrules:\n  a: {type: idle, warn_after: 1h, utilization_below: 0.1}",
            ":3: rules.a: utilization_below requires type: low_utilization",
        ),
        (
            "mail:\nrules:\n  a: {type: low_utilization, warn_after: 1h, utilization_below: 15}",
            ":3: rules.a.utilization_below: must be less than or equal to 1",
        ),
    ],
)
def test_invalid_policy_is_reported_with_its_line(tmp_path, text, expected_error):
    (tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(SetupError, match=re.escape(f"policy.yaml{expected_error}")):
        load_policy(tmp_path / "policy.yaml")


def test_webhook_error_does_not_contain_the_secret_path(tmp_path):
    (tmp_path / "ca.pem").write_text("not a certificate")
    settings = WebhookSettings(
        url=f"https://127.0.0.1:{find_free_port()}/secret", ca_file=tmp_path / "ca.pem"
    )
    with pytest.raises(DeliveryError, match=r"^the request to the webhook on 127.0.0.1 failed with \w+$"):
        post_webhook(settings, {})
