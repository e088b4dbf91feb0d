"""The authentication headers of a client's requests."""

from collections.abc import Mapping
from typing import Protocol

from otelproc.transport.auth import AuthConfig, build_auth_headers
from otelproc.transport.oauth2_config import OAuth2ClientConfig


class ClientAuthenticator(Protocol):
    async def fetch_headers(self) -> Mapping[str, str]:
        """Return the headers for the next request. Raise TransportError if they are unavailable."""

    def invalidate_headers(self, headers: Mapping[str, str]) -> None:
        """Record that the server rejected the credentials in `headers`, a result of `fetch_headers`."""


class _StaticAuthenticator:
    def __init__(self, auth: AuthConfig | None) -> None:
        self._headers = build_auth_headers(auth)

    async def fetch_headers(self) -> Mapping[str, str]:
        return self._headers.get()

    def invalidate_headers(self, headers: Mapping[str, str]) -> None:
        """Only the operator can replace these credentials."""


def create_client_authenticator(auth: AuthConfig | None) -> ClientAuthenticator:
    if auth and isinstance(auth.extension, OAuth2ClientConfig):
        # That module imports HttpClient, which imports this one.
        from otelproc.transport.oauth2 import get_shared_authenticator

        return get_shared_authenticator(auth.authenticator, auth.extension)
    return _StaticAuthenticator(auth)
