"""`otelproc-mail`, the MailProg of slurm.conf."""

import os
from pathlib import Path
from typing import Annotated

import click
from pydantic import Field

from otelproc.cli.help_text import format_examples
from otelproc.notifications.mail import DeliveryError, MailSettings, send_mail
from otelproc.settings.model import ConfigModel, PositiveDuration, SetupError
from otelproc.settings.validation import ConfigValidator
from otelproc.settings.yaml_document import YamlDocument

DEFAULT_CONFIG_PATH = Path("/etc/otelproc/mail.yaml")
_DEFAULT_SEARCH_PATH = "/usr/local/bin:/usr/bin:/bin"


class MailProgramSettings(ConfigModel):
    """The keys of mail.yaml."""

    mail: MailSettings = MailSettings()
    """How mail is delivered."""
    report_timeout: Annotated[PositiveDuration, Field(le=80)] = 45
    """The maximum time for which a mail waits for its report. slurmctld kills MailProg after 120 s."""
    cluster: str | None = None
    """The `cluster` option of otelproc's `slurm` processor, if it is set. The default is ClusterName."""


def load_settings() -> tuple[MailProgramSettings, list[str]]:
    """Return the settings and the errors of their file. A valid `mail` section applies despite errors."""
    configured_path = os.environ.get("OTELPROC_MAIL_CONFIG")
    if not configured_path and not os.path.lexists(DEFAULT_CONFIG_PATH):
        return MailProgramSettings(), []
    try:
        document = YamlDocument.from_file(Path(configured_path or DEFAULT_CONFIG_PATH))
    except SetupError as error:
        return MailProgramSettings(), [str(error)]
    validator = ConfigValidator(document)
    if settings := validator.validate_section(MailProgramSettings, document.data, ()):
        return settings, []
    section = document.data.get("mail") if isinstance(document.data, dict) else None
    mail_settings = ConfigValidator(document).validate_section(MailSettings, section, ())
    return MailProgramSettings(mail=mail_settings or MailSettings()), validator.errors


def _build_body(settings: MailProgramSettings, subject: str) -> tuple[str, str | None]:
    """Return the text and the HTML. Slurm's own mail has an empty body."""
    from otelproc.slurm.mail_event import parse_mail_event

    if not (event := parse_mail_event(subject, os.environ)):
        return "", None
    from otelproc.cli.mail_report import MailReportPoller
    from otelproc.reports.mail_layout import format_mail_parts

    poller = MailReportPoller(event, settings.cluster or event.cluster, settings.report_timeout)
    return format_mail_parts(poller.wait_for_report())


@click.command(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=format_examples("otelproc-mail -s 'A test' alice@example.org"),
)
@click.option("-s", "subject", required=True, help="Use this subject.")
@click.argument("recipients")
def main(subject: str, recipients: str) -> None:
    """Send a mail of Slurm, with the job's report. Set MailProg in slurm.conf to this program.

    RECIPIENTS is a comma-separated list. The settings are in $OTELPROC_MAIL_CONFIG, by default
    /etc/otelproc/mail.yaml. The exit status is 1 if the mail was not sent, or was sent without its report.
    """
    os.environ.setdefault("PATH", _DEFAULT_SEARCH_PATH)  # slurmctld passes none.
    settings, errors = load_settings()
    text, html = "", None
    if not errors:
        try:
            text, html = _build_body(settings, subject)
        except Exception as error:  # No failure of the report may prevent the mail.
            errors.append(f"{type(error).__name__}: {error}")
    outcome = "was sent without a report"
    try:
        send_mail(settings.mail, recipients, subject, text, html)
    except DeliveryError as error:
        # There is no second attempt, because a server that timed out may have accepted the message.
        outcome = "failed"
        errors.append(str(error))
    if errors:
        from otelproc.reports.render import escape_control_characters

        # slurmctld logs the output at its default level only if the exit status is not 0.
        message = f"otelproc-mail: the mail {subject[:80]!r} {outcome}: {'; '.join(errors)}"
        click.echo(escape_control_characters(message), err=True)
        raise SystemExit(1)
