"""Prometheus's keys for credentials and TLS, which scrapes and HTTP discovery share."""

from typing import Self

from pydantic import SecretStr, model_validator

from otelproc.component import ClientConfig, ConfigModel
from otelproc.settings.files import ReadableFile
from otelproc.transport.auth import AuthConfig, BasicAuthConfig, BasicCredentials, BearerTokenConfig
from otelproc.transport.tls import ClientTlsConfig


class AuthorizationConfig(ConfigModel):
    type: str = "Bearer"
    """The authentication scheme that precedes the token in the Authorization header."""
    credentials: SecretStr | None = None
    """The token that is sent with every request. Set either this or `credentials_file`."""
    credentials_file: ReadableFile | None = None
    """The path of a file that contains the token."""


class ScrapeTlsConfig(ConfigModel):
    ca_file: ReadableFile | None = None
    """The path of a PEM CA certificate that verifies targets, instead of the system's CA certificates."""
    cert_file: ReadableFile | None = None
    """The path of the PEM client certificate that is presented to targets."""
    key_file: ReadableFile | None = None
    """The path of the unencrypted PEM private key for `cert_file`."""
    server_name: str | None = None
    """The host name that a target's certificate must match, instead of the host in its address."""
    insecure_skip_verify: bool = False
    """If true, the certificates of targets are not verified."""


class HttpClientConfig(ConfigModel):
    authorization: AuthorizationConfig | None = None
    """If set, every request carries a token in the Authorization header."""
    basic_auth: BasicCredentials | None = None
    """The credentials for basic authentication, with the keys of `client_auth` in `basicauth`."""
    tls_config: ScrapeTlsConfig | None = None
    """The TLS settings for requests, with Prometheus's keys `ca_file`, `cert_file`, `key_file`,
    `server_name` and `insecure_skip_verify`."""

    @model_validator(mode="after")
    def _validate_client_settings(self) -> Self:
        self.build_client_config(timeout_seconds=1)  # This validates the credential and certificate files.
        return self

    def build_client_config(self, timeout_seconds: float) -> ClientConfig:
        extension: BearerTokenConfig | BasicAuthConfig | None = None
        if self.authorization:
            extension = BearerTokenConfig(
                scheme=self.authorization.type,
                token=self.authorization.credentials,
                filename=self.authorization.credentials_file,
            )
        elif self.basic_auth:
            extension = BasicAuthConfig(client_auth=self.basic_auth)
        auth = AuthConfig.model_construct(authenticator="", extension=extension) if extension else None
        tls = None
        if self.tls_config:
            tls_fields = self.tls_config.model_dump(exclude={"server_name"})
            tls = ClientTlsConfig(server_name_override=self.tls_config.server_name, **tls_fields)
        return ClientConfig.model_construct(tls=tls, auth=auth, timeout=timeout_seconds)
