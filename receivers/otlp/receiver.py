"""The `otlp` receiver, which accepts OTLP over gRPC and HTTP."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from otelproc.component import ConfigModel, Context, Lifecycle, Receiver
from otelproc.otlp.signals import SIGNALS
from otelproc.settings.model import EnabledByPresence

from .admission import AdmissionController, OtlpGrpcServerConfig, OtlpHttpServerConfig


class OtlpProtocolsConfig(ConfigModel):
    grpc: Annotated[OtlpGrpcServerConfig | None, EnabledByPresence] = None
    """If this key is present, the receiver accepts OTLP over gRPC."""
    http: Annotated[OtlpHttpServerConfig | None, EnabledByPresence] = None
    """If this key is present, the receiver accepts OTLP over HTTP, as protobuf or JSON."""

    @model_validator(mode="after")
    def _require_protocol(self) -> Self:
        if not (self.grpc or self.http):
            raise ValueError("no protocol is enabled; add `grpc:`, `http:` or both")
        return self


class OtlpReceiverConfig(ConfigModel):
    protocols: OtlpProtocolsConfig = Field(
        default_factory=lambda: OtlpProtocolsConfig(grpc=OtlpGrpcServerConfig(), http=OtlpHttpServerConfig())
    )
    """The protocols to accept. If `protocols` is omitted, both gRPC and HTTP are enabled."""


class OtlpReceiver(Receiver):
    Config = OtlpReceiverConfig
    signals = SIGNALS

    def __init__(self, config: OtlpReceiverConfig, context: Context) -> None:
        admission = AdmissionController(context)
        protocols = config.protocols
        self._servers: list[Lifecycle] = []
        # The imports are deferred, because the gRPC library uses 10 MiB of memory even if it is unused.
        if protocols.grpc:
            from .grpc_server import OtlpGrpcServer

            self._servers.append(OtlpGrpcServer(protocols.grpc, admission))
        if protocols.http:
            from .http_server import OtlpHttpServer

            self._servers.append(OtlpHttpServer(protocols.http, admission))

    async def start(self) -> None:
        for server in self._servers:
            await server.start()

    async def stop(self) -> None:
        for server in self._servers:
            await server.stop()
