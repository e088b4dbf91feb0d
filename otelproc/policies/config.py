"""The policy file of `otelproc enforce`."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from otelproc.notifications.mail import MailSettings
from otelproc.notifications.webhook import WebhookSettings
from otelproc.settings.model import ConfigModel, EnabledByPresence, PositiveDuration, SetupError
from otelproc.settings.validation import ConfigValidator
from otelproc.settings.yaml_document import YamlDocument


def _validate_name_pattern(pattern: str) -> str:
    """A list that was written as one string would exempt nobody."""
    if not re.fullmatch(r"[^,\s]+", pattern):
        raise ValueError("expected one name, without commas or spaces")
    return pattern


_NamePatterns = tuple[Annotated[str, AfterValidator(_validate_name_pattern)], ...]
_RuleName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,24}$")]


class Exemptions(ConfigModel):
    users: _NamePatterns = ()
    """The users whose jobs are exempt."""
    accounts: _NamePatterns = ()
    """The accounts whose jobs are exempt. Their subaccounts are not included."""
    qos: _NamePatterns = ()
    """The QOS whose jobs are exempt."""
    partitions: _NamePatterns = ()
    """The partitions whose jobs are exempt."""
    reservations: _NamePatterns = ()
    """The reservations whose jobs are exempt."""


class Rule(ConfigModel):
    type: Literal["idle", "partial_use", "low_utilization"]
    """The condition that the rule tests."""
    warn_after: PositiveDuration
    """The minimum idle time for an `idle` rule, and the minimum run time for the others."""
    grace_period: PositiveDuration | None = None
    """If set, a job that stays idle for this long after its warning is cancelled. Only for `idle`."""
    utilization_below: float = Field(0.15, gt=0, le=1)
    """The threshold of the mean utilization, from 0 to 1. Only for `low_utilization`."""
    min_coverage: float = Field(0.9, ge=0.5, le=1)
    """The share of each GPU's allocated time that must have readings. Not for `idle`, which requires all."""
    partitions: _NamePatterns = ()
    """The partitions to which the rule applies. By default it applies to all."""
    exempt: Exemptions = Exemptions()
    """The exemptions from this rule, with the keys of the top-level `exempt`."""
    message: str = ""
    """Text to append to the rule's mail, such as a link to the site's documentation."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.grace_period and self.type != "idle":
            raise ValueError("grace_period requires type: idle, because only idle jobs are cancelled")
        if "utilization_below" in self.model_fields_set and self.type != "low_utilization":
            raise ValueError("utilization_below requires type: low_utilization")
        if "min_coverage" in self.model_fields_set and self.type == "idle":
            raise ValueError("min_coverage does not apply to type: idle, which requires full coverage")
        return self


class Policy(ConfigModel):
    rules: dict[_RuleName, Rule] = Field(min_length=1)
    """The rules, by name. A name has at most 24 letters, digits, hyphens and underscores."""
    exempt: Exemptions = Exemptions()
    """The exemptions from all rules."""
    max_cancellations: int = Field(5, ge=0)
    """The maximum number of jobs that one run of the command tries to cancel."""
    mail: Annotated[MailSettings | None, EnabledByPresence] = None
    """If present, messages are mailed to the job's user."""
    webhook: WebhookSettings | None = None
    """If present, messages are posted to this webhook."""

    @model_validator(mode="after")
    def _validate_channels(self) -> Self:
        if not (self.mail or self.webhook):
            raise ValueError("set mail or webhook, so that warnings can be delivered")
        return self


def _list_bare_durations(rules: object) -> list[tuple[str, str]]:
    """Return the rule and the key of each duration without a unit, which Slurm's users read as minutes."""
    return [
        (name, key)
        for name, rule in (rules.items() if isinstance(rules, dict) else ())
        for key in ("warn_after", "grace_period")
        if isinstance(rule, dict) and str(rule.get(key)).strip().replace(".", "", 1).isdecimal()
    ]


def load_policy(path: Path) -> Policy:
    """Raise SetupError with the line and the key of each error."""
    document = YamlDocument.from_file(path)
    validator = ConfigValidator(document)
    policy = validator.validate_section(Policy, document.data, ())
    rules = document.data.get("rules") if isinstance(document.data, dict) else None
    for name, key in _list_bare_durations(rules):
        validator.add_error(("rules", name, key), "expected a duration with a unit, such as 30m")
    if not policy or validator.errors:
        raise SetupError(validator.format_errors())
    return policy
