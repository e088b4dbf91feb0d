"""send_mail, against a real SMTP server and a sendmail stub."""

import email
import email.policy
import random
import socket
import ssl

import pytest
import trustme
from aiosmtpd.smtp import AuthResult
from pydantic import ValidationError

from otelproc.notifications.mail import DeliveryError, MailSettings, send_mail
from support.smtp_server import SmtpServer

HEADER_NAMES = ["From", "To", "Subject", "Date", "Message-ID", "Auto-Submitted"]


@pytest.fixture
def server():
    with SmtpServer() as server:
        yield server


def build_settings(server, **smtp_options):
    return MailSettings(smtp=server.settings | smtp_options, sender="slurm", default_domain="example.org")


def write_sendmail(directory, script):
    path = directory / "sendmail"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_a_message_has_both_parts_and_qualified_addresses(server):
    text = "first\n.\nFrom here \N{FULL BLOCK}\n" + "x" * 2000 + "\n"
    send_mail(build_settings(server), "alice, bob@example.com,alice", "Job 1", text, "<p>\xe9</p>\n")
    [mail] = server.mails
    assert (mail.sender, mail.recipients) == ("slurm@example.org", ["alice@example.org", "bob@example.com"])
    assert (mail.subject, mail.get_body(), mail.get_body("html")) == ("Job 1", text, "<p>\xe9</p>\n")
    assert mail.content.isascii() and max(map(len, mail.content.splitlines())) <= 998


def test_any_subject_stays_the_text_of_one_header(server):
    fragments = ["\r\n", "\n", "Bcc: eve", "=?utf-8?q?a=0ABcc:_eve?=", "\xe9", "\u2028", "\x00", "\udcff"]
    generator = random.Random(1)
    for _ in range(40):
        subject = f"<{''.join(generator.choices([*fragments, 'x' * 30], k=generator.randrange(8)))}>"
        send_mail(build_settings(server), "alice", subject, "")
        mail = server.mails[-1]
        replacements = dict.fromkeys(map(ord, "\r\n\u2028\x00"), " ") | {0xDCFF: "\ufffd"}
        assert mail.subject == subject.translate(replacements)
        assert [name for name in mail.message if not name.startswith(("Content-", "MIME-"))] == HEADER_NAMES


def test_a_long_subject_keeps_its_start_and_end(server):
    send_mail(build_settings(server), "alice", f"Job_id=1 Name={'x' * 2000} Ended", "")
    subject = server.mails[0].subject
    assert len(subject) == 500 and subject.startswith("Job_id=1") and subject.endswith("x Ended")


@pytest.mark.parametrize(
    "recipient", ["", "-oQ/tmp", "a\nBcc: b", "a\n", "|command", "/tmp/file", "a b", "a,-b", "a@b@c", "\xe9"]
)
def test_an_invalid_recipient_is_rejected(server, recipient):
    with pytest.raises(DeliveryError, match="expected a user name or an address"):
        send_mail(build_settings(server), recipient, "subject", "")
    assert not server.mails


@pytest.mark.parametrize(("recipient", "mail_count"), [("bob", 0), ("alice,bob", 1)])
def test_a_refused_recipient_is_an_error(server, recipient, mail_count):
    server.refused_recipients.add("bob@example.org")
    with pytest.raises(DeliveryError, match=r"bob@example\.org.*no such user"):
        send_mail(build_settings(server), recipient, "subject", "")
    assert len(server.mails) == mail_count


def test_a_server_that_does_not_respond_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        settings = MailSettings(
            smtp={"host": "127.0.0.1", "port": listener.getsockname()[1]}, timeout="100ms"
        )
        with pytest.raises(DeliveryError, match="timed out"):
            send_mail(settings, "alice", "subject", "")


def test_starttls_verifies_the_server_and_authenticates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    (password_file := tmp_path / "password").write_text("secret\n")

    def check_credentials(server, session, envelope, mechanism, credentials):
        return AuthResult(success=tuple(credentials) == (b"slurm", b"secret"), handled=False)

    options = {"starttls": True, "username": "slurm", "password_file": password_file}
    with SmtpServer(tls_context=context, auth_required=True, authenticator=check_credentials) as server:
        send_mail(build_settings(server, ca_file=ca_file, **options), "alice", "subject", "")
        with pytest.raises(DeliveryError, match="CERTIFICATE_VERIFY_FAILED"):
            send_mail(build_settings(server, **options), "alice", "subject", "")
        password_file.write_text("incorrect\n")
        with pytest.raises(DeliveryError, match="535"):
            send_mail(build_settings(server, ca_file=ca_file, **options), "alice", "subject", "")
    assert len(server.mails) == 1


def test_starttls_does_not_fall_back_to_plain_text(server):
    with pytest.raises(DeliveryError, match="STARTTLS"):
        send_mail(build_settings(server, starttls=True), "alice", "subject", "")
    assert not server.mails


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"smtp": {"host": "a", "username": "b"}}, "must be set together"),
        ({"smtp": {"host": "a", "username": "b", "password_file": __file__}}, "require starttls"),
        ({"sender": "-f x"}, "expected an address"),
        ({"default_domain": "@example.org"}, "without @"),
    ],
)
def test_invalid_settings_are_rejected(settings, expected_message):
    with pytest.raises(ValidationError, match=expected_message):
        MailSettings(**settings)


@pytest.mark.parametrize(
    ("sender", "expected_arguments"),
    [(None, "-i -- alice"), ("a@example.org", "-i -f a@example.org -- alice")],
)
def test_sendmail_receives_the_recipients_as_operands(tmp_path, sender, expected_arguments):
    path = write_sendmail(tmp_path, 'echo "$*" > "$0.arguments"; cat > "$0.message"')
    send_mail(MailSettings(sendmail_path=path, sender=sender), "alice", "subject", "text\n")
    assert (tmp_path / "sendmail.arguments").read_text().strip() == expected_arguments
    message = email.message_from_bytes(
        (tmp_path / "sendmail.message").read_bytes(), policy=email.policy.default
    )
    assert (message["From"], message["To"], message.get_content()) == (sender, "alice", "text\n")


@pytest.mark.parametrize(
    ("script", "timeout", "expected_message"),
    [
        ("echo queue is full >&2; exit 75", "30s", "status 75: 'queue is full'"),
        ("exec sleep 60", "100ms", "did not exit within the timeout of 0.1 s"),
        (None, "30s", "cannot run .*No such file"),
    ],
)
def test_a_sendmail_failure_is_an_error(tmp_path, script, timeout, expected_message):
    path = write_sendmail(tmp_path, script) if script else tmp_path / "missing"
    with pytest.raises(DeliveryError, match=expected_message):
        send_mail(MailSettings(sendmail_path=path, timeout=timeout), "alice", "subject", "")
