"""A slurmrestd client with failover between servers and detection of the API version."""

import base64
import io
import os
import re
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from otelproc.runtime.logs import log
from otelproc.runtime.threads import run_in_daemon_thread
from otelproc.settings.files import read_lines
from otelproc.settings.model import SetupError
from otelproc.slurm import json_parser
from otelproc.slurm.json_parser import MAX_REPLY_BYTES
from otelproc.slurm.model import JobSourceError
from otelproc.transport.auth import validate_header_value
from otelproc.transport.http_client import BufferFactory, HttpClient, HttpResponse, TransportError

_API_VERSIONS = (*range(45, 35, -1), *range(46, 56))
"""The versions in probing order: those of Slurm 26.05 back to 22.05, then those of future releases."""
_TOKEN_HEADER = "x-slurm-user-token"


class SlurmrestdClient:
    def __init__(self, servers: Sequence[HttpClient], user: str | None, token_file: Path | None) -> None:
        self._servers = deque(servers)
        self._user = user
        self._token_file = token_file
        self._api_versions: dict[HttpClient, int] = {}
        self.token_expiry_seconds: float | None = None

    @property
    def api_version(self) -> int:
        return self._api_versions.get(self._servers[0], 0)

    async def close(self) -> None:
        for server in self._servers:
            await server.close()

    async def fetch_json(self, path: str, create_buffer: BufferFactory = io.BytesIO) -> bytes:
        headers = await self._build_headers()
        for _ in range(len(self._servers) - 1):
            try:
                return await self._fetch_from_server(self._servers[0], path, headers, create_buffer)
            except JobSourceError as error:
                log.warning("slurmrestd request failed; trying the next endpoint", error=str(error))
                self._servers.rotate(-1)
        return await self._fetch_from_server(self._servers[0], path, headers, create_buffer)

    async def _load_token(self) -> str:
        if not self._token_file:
            return os.environ.get("SLURM_JWT", "").strip()
        try:
            # The file may be on a network file system.
            return await run_in_daemon_thread(partial(read_token, self._token_file))
        except SetupError as error:
            raise JobSourceError(str(error)) from None

    async def _build_headers(self) -> dict[str, str]:
        token = await self._load_token()
        self.token_expiry_seconds = parse_token_expiry_seconds(token)
        headers = {"accept": "application/json", "x-slurm-user-name": self._user, _TOKEN_HEADER: token}
        return {name: value for name, value in headers.items() if value}

    async def _fetch_from_server(
        self, server: HttpClient, path: str, headers: dict[str, str], create_buffer: BufferFactory
    ) -> bytes:
        cached_version = self._api_versions.get(server)
        versions = (cached_version, *_API_VERSIONS) if cached_version else _API_VERSIONS
        for version in dict.fromkeys(versions):
            try:
                # No `flags` parameter is sent: some flags empty the GPU detail, and others hide partitions.
                response = await server.send_request(
                    f"/slurm/v0.0.{version}/{path}",
                    headers=headers,
                    max_response_bytes=MAX_REPLY_BYTES,
                    create_buffer=create_buffer,
                )
            except TransportError as error:
                raise JobSourceError(str(error)) from None
            if response.status in (200, 304):
                if version != cached_version:
                    log.info("detected the slurmrestd API", url=server.redacted_url, api=f"v0.0.{version}")
                    self._api_versions[server] = version
                return response.body
            if response.status != 404 or b'"errors"' in response.body:
                detail = self._describe_failure(response, headers.get(_TOKEN_HEADER, ""))
                raise JobSourceError(f"{server.redacted_url} returned status {response.status}: {detail}")
        raise JobSourceError(
            f"{server.redacted_url} serves no supported Slurm API version; "
            "check that `endpoint` is the URL of slurmrestd"
        )

    def _describe_failure(self, response: HttpResponse, token: str) -> str:
        if self.token_expiry_seconds and self.token_expiry_seconds <= time.time():
            return "the token has expired; renew it with `scontrol token`"
        if response.status in (401, 403, 511):
            return "the credentials were rejected; check `user` and `token_file`"
        try:
            json_parser.validate_reply(response.body)
        except JobSourceError as error:
            message = str(error).replace(token, "[redacted]") if token else str(error)
            return f"{message}; check that slurmctld is up and the token is valid"
        return "the response contains no error message"


class _JwtClaims(msgspec.Struct):
    exp: float


def read_token(path: Path) -> str:
    """Read a file that contains the bare token or the output of `scontrol token`.

    `path` may be a mounted Kubernetes Secret with the key `token`, or `SLURM_JWT` as Slinky writes it.
    """
    if path.is_dir():
        path /= "SLURM_JWT" if (path / "SLURM_JWT").exists() else "token"
    lines = [line for line in read_lines(path) if not line.startswith("#")]
    if len(lines) != 1:
        raise SetupError(f"{path} must contain one token, but has {len(lines)} lines")
    token = re.sub(r"^(export +)?SLURM_JWT=", "", lines[0]).strip("'\"")
    return validate_header_value(token, f"the token in {path}")


def parse_token_expiry_seconds(token: str) -> float | None:
    """Return the expiry of a JWT in seconds since the epoch, or None if `token` has none."""
    try:
        payload = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        return msgspec.json.decode(payload, type=_JwtClaims).exp
    except IndexError, ValueError, RecursionError:
        return None
