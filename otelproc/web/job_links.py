"""Create and verify expiring signed links, each of which opens the page of one job."""

import asyncio
import hashlib
import math
import secrets
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from aiohttp import web
from itsdangerous import BadData, SignatureExpired, URLSafeTimedSerializer

from otelproc.reports.model import Caller, Column, QueryError, Report, ReportHandler
from otelproc.service.config import StatusConfig
from otelproc.settings.durations import parse_duration
from otelproc.transport.address import parse_host_and_port, parse_socket_path
from otelproc.transport.host_check import resolve_full_host_name

_KEY_FILE_NAME = "link.key"
_KEY_BYTES = 32
_DEFAULT_LIFETIME_SECONDS = 86400
_DISPLAY_PARAMETERS = ("limit", "timelines")
"""The parameters that the holder of a link may set. A filter could select the runs of another job."""
_INVALID_LINK_MESSAGE = "this link is incomplete or has been revoked; ask for a new one\n"
_EXPIRED_LINK_MESSAGE = "this link has expired; ask for a new one\n"


class JobLink(NamedTuple):
    """The content of a token, which is signed but not encrypted."""

    job: str
    cluster: str
    username: str
    start_seconds: int
    """The start of the job's first run, which distinguishes it from other jobs with the same id."""
    viewer: str
    """The user with whose current rights the report is built: the link's creator, or else the job's user."""
    expiry_seconds: int

    def restrict_parameters(self, parameters: Mapping[str, str]) -> dict[str, str]:
        display_parameters = {key: parameters[key] for key in _DISPLAY_PARAMETERS if key in parameters}
        return display_parameters | {"job": self.job, "cluster": self.cluster, "username": self.username}

    def matches_report(self, report: Report) -> bool:
        return _identify_job(report) == (self.cluster, self.username, self.start_seconds)


def _identify_job(report: Report) -> tuple[str, str, int]:
    facts = {column.key: value for column, value in report.facts}
    return facts["cluster"], facts["username"], facts["start"]


class JobLinkSigner:
    def __init__(self, config: StatusConfig, state_directory: Path, build_job_report: ReportHandler) -> None:
        self._config = config
        self._key_path = state_directory / _KEY_FILE_NAME
        self._build_job_report = build_job_report

    def _load_serializer(self) -> URLSafeTimedSerializer | None:
        """The key is read at each use, so that deleting its file revokes all links at once."""
        try:
            key = self._key_path.read_bytes()
        except FileNotFoundError:
            return None
        if len(key) != _KEY_BYTES:  # A crash can leave an empty file, and anyone can sign with an empty key.
            return None
        return URLSafeTimedSerializer(key, "job link", signer_kwargs={"digest_method": hashlib.sha256})

    def _sign_link(self, link: JobLink) -> str:
        try:
            while not (serializer := self._load_serializer()):
                # A temporary file has mode 0600.
                with tempfile.NamedTemporaryFile(dir=self._key_path.parent, delete_on_close=False) as file:
                    file.write(secrets.token_bytes(_KEY_BYTES))
                    file.close()
                    Path(file.name).replace(self._key_path)
        except OSError as error:
            raise QueryError(f"cannot use {_KEY_FILE_NAME} in `state_dir`: {error.strerror}") from None
        return serializer.dumps(link)

    def verify_token(self, token: str) -> JobLink:
        """Raise HTTPForbidden unless `token` is valid."""
        serializer = self._load_serializer()
        if not (serializer and self._config.max_link_lifetime and token.isascii()):
            raise web.HTTPForbidden(text=_INVALID_LINK_MESSAGE)
        try:
            link = JobLink(*serializer.loads(token, max_age=math.ceil(self._config.max_link_lifetime)))
        except SignatureExpired:
            raise web.HTTPForbidden(text=_EXPIRED_LINK_MESSAGE) from None
        except BadData:
            raise web.HTTPForbidden(text=_INVALID_LINK_MESSAGE) from None
        if time.time() >= link.expiry_seconds:
            raise web.HTTPForbidden(text=_EXPIRED_LINK_MESSAGE)
        return link

    def _parse_lifetime(self, text: str | None) -> float:
        max_seconds = self._config.max_link_lifetime
        if not max_seconds:
            raise QueryError("links are disabled, because `service.status.max_link_lifetime` is 0")
        if text is None:
            return min(_DEFAULT_LIFETIME_SECONDS, max_seconds)
        try:
            seconds = float(parse_duration(text))  # type: ignore[arg-type]
        except ValueError as error:
            raise QueryError(f"lifetime: {error}") from None
        if not 1 <= seconds <= max_seconds:
            raise QueryError(
                f"lifetime must be between 1 s and {max_seconds:.0f} s "
                f"(`service.status.max_link_lifetime`), got {seconds:g} s"
            )
        return seconds

    async def _resolve_base_url(self) -> str:
        """The request's Host header is not used, because the client chooses it."""
        if self._config.external_url:
            return self._config.external_url.rstrip("/")
        if parse_socket_path(self._config.endpoint):
            raise QueryError(
                "a link needs `service.status.external_url`, because `endpoint` is a Unix socket"
            )
        host, port = parse_host_and_port(self._config.endpoint)
        if host in ("0.0.0.0", "::"):
            host = await asyncio.to_thread(resolve_full_host_name)
        scheme = "https" if self._config.tls else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    async def build_link_report(self, parameters: Mapping[str, str], caller: Caller) -> Report:
        lifetime_seconds = self._parse_lifetime(parameters.get("lifetime"))
        base_url = await self._resolve_base_url()
        job = parameters.get("job", "")
        selection = {"job": job, "cluster": parameters.get("cluster", ""), "limit": "1"}
        cluster, username, start_seconds = _identify_job(await self._build_job_report(selection, caller))
        viewer = caller.restricted_to_user or username
        link = JobLink(
            job, cluster, username, start_seconds, viewer, math.ceil(time.time() + lifetime_seconds)
        )
        url = f"{base_url}/jobs/{quote(job, safe='')}?token={self._sign_link(link)}"
        facts = [(Column("url", "URL"), url), (Column("expires", "Expires", "time"), link.expiry_seconds)]
        notes = ["The link also needs the credentials of `service.status.auth`."] if self._config.auth else []
        return Report([], [], notes, facts=facts)
