"""A local SMTP server that stores the messages that it receives."""

import asyncio
import email
import email.policy
import threading
from dataclasses import dataclass
from email.message import EmailMessage

from aiosmtpd.smtp import SMTP


@dataclass
class ReceivedMail:
    sender: str
    recipients: list[str]
    content: bytes
    message: EmailMessage

    @property
    def subject(self):
        return str(self.message["Subject"])

    def get_body(self, subtype="plain"):
        """Return the text of the part with this subtype, or None if there is none."""
        part = self.message.get_body((subtype,))
        return None if part is None else part.get_content().replace("\r\n", "\n")


class SmtpServer:
    """A context manager. `smtp_options` are those of aiosmtpd's SMTP class."""

    def __init__(self, **smtp_options):
        self.mails = []
        self.refused_recipients = set()
        self._smtp_options = smtp_options

    @property
    def settings(self):
        """The `smtp` section of MailSettings."""
        return {"host": "127.0.0.1", "port": self.port}

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if address in self.refused_recipients:
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mails.append(ReceivedMail(envelope.mail_from, envelope.rcpt_tos, envelope.content, message))
        return "250 OK"

    async def _run_server(self, started):
        self._loop = asyncio.get_running_loop()
        self._stopped = asyncio.Event()
        server = await self._loop.create_server(
            lambda: SMTP(self, hostname="localhost", **self._smtp_options), "127.0.0.1", 0
        )
        self.port = server.sockets[0].getsockname()[1]
        started.set()
        await self._stopped.wait()
        server.close()
        server.abort_clients()
        await server.wait_closed()

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run_server(started)), daemon=True)
        self._thread.start()
        assert started.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()
