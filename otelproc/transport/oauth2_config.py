"""The keys of the Collector's `oauth2client` extension."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, SecretStr, model_validator

from otelproc.settings.files import ReadableFile, read_lines
from otelproc.settings.model import ConfigModel, Duration, PositiveDuration, SetupError
from otelproc.transport.address import Url
from otelproc.transport.forward_proxy import ProxyUrl
from otelproc.transport.tls import ClientTlsConfig

_ParameterValues = Annotated[
    tuple[SecretStr, ...],
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value], json_schema_input_type=str | list[str]
    ),
]


class OAuth2ClientConfig(ConfigModel):
    token_url: Url
    """The URL of the authorization server's token endpoint."""
    client_id: str = ""
    """The client's identifier at the authorization server."""
    client_id_file: ReadableFile | None = None
    """The path of a file that contains the identifier. It takes precedence over `client_id`."""
    client_secret: SecretStr = SecretStr("")
    """The client's secret."""
    client_secret_file: ReadableFile | None = None
    """The path of a file that contains the secret. It takes precedence over `client_secret`."""
    grant_type: Literal["client_credentials"] = "client_credentials"
    """Only the client credentials grant is supported."""
    scopes: tuple[str, ...] = ()
    """The scopes that are requested for the token."""
    endpoint_params: dict[str, _ParameterValues] = {}
    """Additional parameters of the token request, such as `audience`. Each is one value or a list."""
    tls: ClientTlsConfig | None = None
    """The TLS settings for connections to `token_url`."""
    proxy_url: ProxyUrl | None = None
    """The forward proxy for requests to `token_url`. By default, the proxy variables select it."""
    timeout: PositiveDuration = 30
    """The time limit for one request to `token_url`."""
    expiry_buffer: Duration = 300
    """A token is replaced this long before it expires, but not in the first half of its lifetime."""

    @model_validator(mode="after")
    def _validate_request_parameters(self) -> Self:
        try:
            client_id, client_secret = self.read_credentials()
        except SetupError as error:
            raise ValueError(str(error)) from None
        if not client_id:
            raise ValueError("set client_id or client_id_file")
        if not client_secret:
            raise ValueError("set client_secret or client_secret_file")
        if self.scopes and "scope" in self.endpoint_params:
            raise ValueError("set only one of scopes and endpoint_params.scope")
        return self

    def read_credentials(self) -> tuple[str, str]:
        """Return the client's identifier and its secret."""
        client_id = read_lines(self.client_id_file)[0] if self.client_id_file else self.client_id
        if self.client_secret_file:
            return client_id, read_lines(self.client_secret_file)[0]
        return client_id, self.client_secret.get_secret_value()
