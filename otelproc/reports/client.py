"""HTTP client that fetches reports from a running otelproc service."""

import os
import socket
import subprocess
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import requests
from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from otelproc.reports.long_report import decode_report
from otelproc.reports.model import MUNGE_PAYLOAD, QueryError, Report
from otelproc.transport import sack
from otelproc.transport.urls import redact_url

DEFAULT_CLIENT_CONFIG_PATH = "/etc/otelproc/client.yaml"
DEFAULT_ENDPOINT = "localhost:9465"
MAX_ERROR_LENGTH = 300
"""Maximum number of characters of a server's error message that are shown to the user."""
_REQUEST_TIMEOUT_SECONDS = 120
_MUNGE_TIMEOUT_SECONDS = 30
_READ_CHUNK_BYTES = 1 << 20
_PROCESSORS_BY_REPORT = {"gpus": "slurm", "check": "health"}
"""The processor that serves each report. The `usage` processor serves the accounting reports."""


class ClientSettings(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of client.yaml."""

    endpoint: str | None = None
    prometheus: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    token_file: str | None = None
    munge_socket: str | None = None
    sack_socket: str | None = None


def load_client_settings() -> ClientSettings:
    """Read $OTELPROC_CLIENT_CONFIG, which must exist if it is set, or else the optional default file."""
    configured_path = os.environ.get("OTELPROC_CLIENT_CONFIG")
    path = Path(configured_path or DEFAULT_CLIENT_CONFIG_PATH)
    if not configured_path and not os.path.exists(path):
        return ClientSettings()
    from otelproc.settings.model import SetupError
    from otelproc.settings.yaml_document import YamlDocument

    try:
        return msgspec.convert(YamlDocument.from_file(path).data or {}, ClientSettings)
    except SetupError as error:
        raise QueryError(str(error)) from None
    except msgspec.ValidationError as error:
        valid_keys = ", ".join(ClientSettings.__struct_fields__)
        raise QueryError(f"{path}: {error}; the valid keys are {valid_keys}") from None


class _UnixSocketAdapter(HTTPAdapter):
    """Sends every request to the Unix socket at `socket_path`, regardless of the URL's host."""

    def __init__(self, socket_path: str) -> None:
        super().__init__()

        class UnixSocketConnection(HTTPConnection):
            def connect(self) -> None:
                self.sock = socket.socket(socket.AF_UNIX)
                self.sock.settimeout(_REQUEST_TIMEOUT_SECONDS)
                self.sock.connect(socket_path)

        self._pool = HTTPConnectionPool("localhost")
        self._pool.ConnectionCls = UnixSocketConnection

    def get_connection_with_tls_context(self, *_: Any, **__: Any) -> HTTPConnectionPool:
        return self._pool


def _read_token(token_file: str) -> str:
    try:
        return Path(token_file).read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "the file is not UTF-8 text")
        raise QueryError(f"cannot read token_file {token_file}: {reason}") from None


class ApiClient:
    """HTTP session with otelproc's status server or with Prometheus.

    `connection_hint` is appended to the error message if the server at `address` cannot be reached.
    """

    def __init__(self, address: str, settings: ClientSettings, connection_hint: str) -> None:
        self.redacted_address = redact_url(address)
        self._connection_hint = connection_hint
        self._session = requests.Session()
        # Ignore $HTTP_PROXY: the server identifies the caller by its socket, which a proxy would hide.
        self._session.trust_env = False
        if address.startswith("unix:"):
            self._base_url = "http://localhost"
            socket_path = address.removeprefix("unix:").removeprefix("//")
            self._session.mount("http://", _UnixSocketAdapter(socket_path))
        elif "://" in address:
            self._base_url = address.rstrip("/")
        else:
            self._base_url = f"http://{address}"
        self._session.verify = settings.ca_file or True
        if settings.cert_file and settings.key_file:
            self._session.cert = (settings.cert_file, settings.key_file)
        if settings.token_file:
            self._session.headers["Authorization"] = f"Bearer {_read_token(settings.token_file)}"

    def send_request(
        self,
        path: str,
        query: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        method: str = "GET",
        body: bytes | None = None,
    ) -> requests.Response:
        """Send `query` as URL parameters, or as a form if `method` is not GET and there is no `body`."""
        is_form = method != "GET" and body is None
        try:
            return self._session.request(
                method,
                self._base_url + path,
                params=None if is_form else query,
                data=query if is_form else body,
                headers=headers,
                timeout=_REQUEST_TIMEOUT_SECONDS,
                stream=True,
            )
        except requests.exceptions.SSLError:
            raise QueryError(
                f"TLS connection to {self.redacted_address} failed; "
                f"set ca_file in {DEFAULT_CLIENT_CONFIG_PATH}"
            ) from None
        except OSError, ValueError:
            raise QueryError(f"no response from {self.redacted_address}; {self._connection_hint}") from None


def _create_slurm_authorization(settings: ClientSettings, challenge: str | None) -> str:
    if not challenge:
        raise QueryError("otelproc's host has no SACK socket")
    socket_path = sack.find_socket_path(settings.sack_socket)
    if not socket_path:
        raise QueryError("this host has no SACK socket; is sackd running?")
    return f"{sack.AUTHORIZATION_SCHEME} {sack.create_token(socket_path, challenge)}"


def _create_munge_authorization(settings: ClientSettings) -> str:
    command = ["munge", "--string", MUNGE_PAYLOAD, "--ttl", "60"]
    if settings.munge_socket:
        command += ["--socket", settings.munge_socket]
    try:
        result = subprocess.run(
            command, capture_output=True, check=True, text=True, timeout=_MUNGE_TIMEOUT_SECONDS
        )
    except OSError, subprocess.SubprocessError:
        raise QueryError("`munge` failed; is munged running?") from None
    return f"Munge {result.stdout.strip()}"


def _read_error_message(response: requests.Response) -> str:
    return response.text.strip()[:MAX_ERROR_LENGTH]


def _send_with_credentials(
    send_request: Callable[[Mapping[str, str]], requests.Response],
    settings: ClientSettings,
    challenge: str | None,
) -> requests.Response:
    """Try each mechanism in turn, because a host can have the daemons of both."""
    mechanisms: dict[str, Callable[[], str]] = {
        "auth/slurm": lambda: _create_slurm_authorization(settings, challenge),
        "MUNGE": lambda: _create_munge_authorization(settings),
    }
    failures = []
    for mechanism, create_authorization in mechanisms.items():
        try:
            authorization = create_authorization()
        except (QueryError, sack.SackError) as error:
            failures.append(f"{mechanism}: {error}")
            continue
        response = send_request({"Authorization": authorization})
        if response.status_code != 401:
            return response
        failures.append(f"{mechanism}: {_read_error_message(response)}")
    reasons = " ".join(f"({failure})" for failure in failures)
    raise QueryError(f"otelproc on another host requires an auth/slurm token or a MUNGE credential {reasons}")


def fetch_report(
    endpoint: str,
    settings: ClientSettings,
    name: str,
    query: Mapping[str, Any],
    method: str = "GET",
    body: bytes | None = None,
) -> Report:
    """Fetch the report `name`, and authenticate if the server requires it. A `body` is sent with POST."""
    if body is not None:
        method = "POST"
    client = ApiClient(endpoint, settings, "is otelproc running, and is this its service.status.endpoint?")
    address = client.redacted_address
    path = f"/api/v1/{name}"
    send_request = partial(client.send_request, path, query, method=method, body=body)
    response = send_request()
    if response.status_code == 401 and response.headers.get("WWW-Authenticate") == "Munge":
        # Reading the body lets the connection be reused, so the retry reaches the replica that has the nonce.
        _read_error_message(response)
        response = _send_with_credentials(send_request, settings, response.headers.get(sack.CHALLENGE_HEADER))
    if response.status_code == 404:
        processor = _PROCESSORS_BY_REPORT.get(name, "usage")
        raise QueryError(
            f"{address} does not serve the {name} report; "
            f"add the {processor} processor to its metrics pipeline"
        )
    if not response.ok:
        message = _read_error_message(response)
        raise QueryError(message or f"{address} returned HTTP status {response.status_code}")
    try:
        return decode_report(response.iter_lines(_READ_CHUNK_BYTES))
    except OSError:
        raise QueryError(f"the response from {address} was truncated") from None
    except msgspec.DecodeError:
        raise QueryError(f"{address} did not return a report; is it otelproc's status server?") from None
