"""Send mail through the local sendmail program or an SMTP server."""

import email.policy
import getpass
import re
import smtplib
import socket
import ssl
import subprocess
from contextlib import closing, suppress
from email.header import Header
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from otelproc.settings.files import ReadableFile, read_lines
from otelproc.settings.model import ConfigModel, PositiveDuration, SetupError

_DOMAIN_PATTERN = r"[A-Za-z0-9](?:[A-Za-z0-9._-]{0,251}[A-Za-z0-9])?"
# Narrower than RFC 5322: mail programs read `-`, `|`, `/`, `:`, `%` and `!` as options, files or routes.
_ADDRESS_PATTERN = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.+='&~#$-]{{0,63}}(?:@{_DOMAIN_PATTERN})?")
_MAX_SUBJECT_LENGTH = 500
_MAX_ERROR_LENGTH = 300
_MESSAGE_POLICY = email.policy.default.clone(cte_type="7bit", refold_source="none")
_SMTP_POLICY = _MESSAGE_POLICY.clone(linesep="\r\n")


class DeliveryError(Exception):
    """The mail system did not accept a message. The error message gives the cause."""


def is_valid_address(address: str) -> bool:
    """Return whether `address` is a user name or has the form user@domain."""
    return _ADDRESS_PATTERN.fullmatch(address) is not None


def _validate_address(address: str) -> str:
    if not is_valid_address(address):
        raise ValueError("expected an address without a display name, such as slurm@example.org")
    return address


def _validate_domain(domain: str) -> str:
    if not re.fullmatch(_DOMAIN_PATTERN, domain):
        raise ValueError("expected a domain name without @, such as example.org")
    return domain


class SmtpSettings(ConfigModel):
    host: str = Field(min_length=1)
    """The host name or IP address of the SMTP server."""
    port: int = Field(25, ge=1, le=65535)
    """The port of the SMTP server."""
    starttls: bool = False
    """Whether to require STARTTLS and verify the server's certificate."""
    ca_file: ReadableFile | None = None
    """The path of the CA certificates that verify the server. By default, the system's are used."""
    username: str | None = None
    """The user name for SMTP authentication, which requires `starttls`."""
    password_file: ReadableFile | None = None
    """The path of a file that contains the password of `username`."""

    @model_validator(mode="after")
    def _validate_security(self) -> Self:
        if bool(self.username) != bool(self.password_file):
            raise ValueError("username and password_file must be set together")
        if (self.username or self.ca_file) and not self.starttls:
            raise ValueError("username and ca_file require starttls: true")
        return self


class MailSettings(ConfigModel):
    sendmail_path: Path = Path("/usr/sbin/sendmail")
    """The path of the sendmail program, which is used unless `smtp` is set."""
    smtp: SmtpSettings | None = None
    """The SMTP server to send through, instead of sendmail."""
    sender: Annotated[str, AfterValidator(_validate_address)] | None = None
    """The sender's address. By default it is that of the user who runs the program."""
    default_domain: Annotated[str, AfterValidator(_validate_domain)] | None = None
    """The domain that is appended to a user name without one. By default the mail system chooses it."""
    timeout: PositiveDuration = 30
    """The timeout of sendmail, and of each SMTP command."""


def _add_domain(address: str, domain: str | None) -> str:
    return address if "@" in address or not domain else f"{address}@{domain}"


def _get_sender(settings: MailSettings) -> str | None:
    """Return None if sendmail chooses the sender."""
    if not settings.sender and not settings.smtp:
        return None
    user_name = settings.sender or getpass.getuser()
    return _add_domain(user_name, settings.default_domain or socket.gethostname())


def _replace_surrogates(text: str) -> str:
    """Python decodes the bytes of an argument that are not UTF-8 to surrogates, which cannot be encoded."""
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def _encode_subject(subject: str) -> str:
    line = re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", _replace_surrogates(subject))
    if len(line) > _MAX_SUBJECT_LENGTH:
        # The end of a subject has the job's state.
        line = f"{line[: _MAX_SUBJECT_LENGTH // 2]}...{line[3 - _MAX_SUBJECT_LENGTH // 2 :]}"
    # A mail client would decode a literal `=?` as the start of an RFC 2047 encoded word.
    if line.isascii() and "=?" not in line:
        return line
    return Header(line, "utf-8", header_name="Subject").encode()


def _build_message(
    sender: str | None, recipients: list[str], subject: str, text: str, html: str | None
) -> EmailMessage:
    message = EmailMessage(_MESSAGE_POLICY)
    if sender:
        message["From"] = sender
    message["To"] = ", ".join(recipients)
    message.set_raw("Subject", _encode_subject(subject))
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=sender.partition("@")[2] if sender else socket.gethostname())
    message["Auto-Submitted"] = "auto-generated"  # RFC 3834: suppresses automatic replies.
    message.set_content(_replace_surrogates(text), cte="quoted-printable")
    if html is not None:
        message.add_alternative(_replace_surrogates(html), subtype="html", cte="quoted-printable")
    return message


def _send_with_sendmail(
    settings: MailSettings, sender: str | None, recipients: list[str], message: EmailMessage
) -> None:
    path = settings.sendmail_path
    # -i: a line with only a period does not end the message.
    command = [str(path), "-i", *(["-f", sender] if sender else []), "--", *recipients]
    try:
        result = subprocess.run(
            command,
            input=message.as_bytes(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=settings.timeout,
            check=False,
        )
    except OSError as error:
        raise DeliveryError(f"cannot run {path}: {error.strerror}; set sendmail_path or smtp") from None
    except subprocess.TimeoutExpired:
        raise DeliveryError(f"{path} did not exit within the timeout of {settings.timeout:g} s") from None
    if result.returncode:
        output = result.stdout.decode(errors="replace").strip()[:_MAX_ERROR_LENGTH]
        raise DeliveryError(f"{path} exited with status {result.returncode}: {output!a}")


def _send_with_smtp(
    smtp: SmtpSettings, timeout_seconds: float, sender: str, recipients: list[str], message: EmailMessage
) -> None:
    server_name = f"the SMTP server {smtp.host}:{smtp.port}"
    try:
        with closing(smtplib.SMTP(smtp.host, smtp.port, timeout=timeout_seconds)) as client:
            if smtp.starttls:
                client.starttls(context=ssl.create_default_context(cafile=smtp.ca_file))
            if smtp.username and smtp.password_file:
                client.login(smtp.username, read_lines(smtp.password_file)[0])
            refusals = client.sendmail(sender, recipients, message.as_bytes(policy=_SMTP_POLICY))
            with suppress(OSError):  # The message is accepted, regardless of the response to QUIT.
                client.quit()
    except UnicodeError:
        # The text of this error has a character of the password.
        raise DeliveryError(f"the host, username and password of {server_name} must be ASCII") from None
    except (OSError, SetupError) as error:
        raise DeliveryError(f"cannot send through {server_name}: {str(error)[:_MAX_ERROR_LENGTH]}") from None
    if refusals:
        raise DeliveryError(f"{server_name} refused some recipients: {str(refusals)[:_MAX_ERROR_LENGTH]}")


def send_mail(
    settings: MailSettings, recipient: str, subject: str, text: str, html: str | None = None
) -> None:
    """Send one message, and raise DeliveryError unless the mail system accepts it for every address.

    `recipient` is a user name, an address, or a comma-separated list of them. The call blocks.
    """
    addresses = [address.strip(" ") for address in recipient.split(",")]
    for address in addresses:
        if not is_valid_address(address):
            raise DeliveryError(
                f"expected a user name or an address as the recipient, got {address[:_MAX_ERROR_LENGTH]!a}"
            )
    recipients = list(dict.fromkeys(_add_domain(name, settings.default_domain) for name in addresses))
    try:
        sender = _get_sender(settings)
    except OSError:
        raise DeliveryError("the current user has no name; set sender") from None
    message = _build_message(sender, recipients, subject, text, html)
    if settings.smtp and sender:
        _send_with_smtp(settings.smtp, settings.timeout, sender, recipients, message)
    else:
        _send_with_sendmail(settings, sender, recipients, message)
