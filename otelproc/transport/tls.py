"""TLS config with the Collector's keys. A replaced certificate file applies to the next connection."""

import ssl
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from otelproc.settings.files import FileBackedValue, ReadableFile, read_lines
from otelproc.settings.model import ConfigModel, Duration, SetupError

_TLS_VERSIONS = {"1.2": ssl.TLSVersion.TLSv1_2, "1.3": ssl.TLSVersion.TLSv1_3}


def read_pem(path: Path | None) -> bytes | None:
    return ("\n".join(read_lines(path)) + "\n").encode() if path else None


class _BaseTlsConfig(ConfigModel):
    cert_file: ReadableFile | None = None
    """The path of the PEM certificate that is presented to the peer. It requires `key_file`."""
    key_file: ReadableFile | None = None
    """The path of the unencrypted PEM private key for `cert_file`."""
    min_version: Literal["1.2", "1.3"] = "1.2"
    """The minimum TLS version for HTTP. gRPC cannot reject TLS 1.2, so 1.3 is a config error for gRPC."""
    reload_interval: Duration = 0
    """This duration is accepted for compatibility and has no effect: changed files are always reloaded."""

    @model_validator(mode="after")
    def _validate_certificate_files(self) -> Self:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("cert_file and key_file must be set together")
        try:
            self.build_ssl_context()
        except SetupError as error:
            raise ValueError(str(error)) from None
        return self

    def build_ssl_context(self) -> ssl.SSLContext:
        raise NotImplementedError

    def _configure_ssl_context(self, context: ssl.SSLContext, ca_file: Path | None) -> ssl.SSLContext:
        context.minimum_version = _TLS_VERSIONS[self.min_version]
        try:
            if ca_file:
                context.load_verify_locations(cadata=(read_pem(ca_file) or b"").decode("ascii", "ignore"))
        except OSError, ValueError:
            raise SetupError(f"{ca_file} contains no PEM certificate") from None
        try:
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file, password="")
        except OSError:
            raise SetupError(
                f"{self.cert_file} and {self.key_file} are not a PEM certificate and its unencrypted key"
            ) from None
        return context


def validate_grpc_tls_version(tls: _BaseTlsConfig | None) -> None:
    if tls and tls.min_version == "1.3":
        raise ValueError("gRPC cannot enforce tls.min_version 1.3; remove it, or use OTLP over HTTP")


class ServerTlsConfig(_BaseTlsConfig):
    cert_file: ReadableFile
    """The path of the server's PEM certificate."""
    key_file: ReadableFile
    """The path of the unencrypted PEM private key for `cert_file`."""
    client_ca_file: ReadableFile | None = None
    """The path of a PEM CA certificate. If set, clients must present a certificate signed by this CA."""

    @property
    def files(self) -> tuple[Path | None, ...]:
        return self.cert_file, self.key_file, self.client_ca_file

    def build_ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED if self.client_ca_file else ssl.CERT_NONE
        # A resumed session would skip verification against a replaced client_ca_file.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        return self._configure_ssl_context(context, self.client_ca_file)

    def build_reloading_ssl_context(self) -> ssl.SSLContext:
        """Return a context that switches each new connection to the current certificate files."""
        current_context = FileBackedValue(self.build_ssl_context, *self.files)

        def set_current_context(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
            connection.context = current_context.get()

        listener_context = self.build_ssl_context()
        listener_context.sni_callback = set_current_context
        return listener_context


class ClientTlsConfig(_BaseTlsConfig):
    insecure: bool = False
    """If true, a gRPC client connects without TLS, unless `ca_file` is set or the endpoint begins with
    https://. For HTTP, the scheme of the URL determines this."""
    ca_file: ReadableFile | None = None
    """The path of a PEM CA certificate that verifies the server, instead of the system's CA certificates."""
    insecure_skip_verify: bool = False
    """If true, the server's certificate is not verified. This applies only to HTTP."""
    server_name_override: str | None = None
    """The host name that the server's certificate must match, instead of the host in the endpoint."""

    @property
    def files(self) -> tuple[Path | None, ...]:
        return self.cert_file, self.key_file, self.ca_file

    def build_ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.insecure_skip_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif not self.ca_file:
            context.set_default_verify_paths()
        return self._configure_ssl_context(context, self.ca_file)
