"""The Collector's settings that open a listener: the `health_check` extension and the telemetry metrics."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from otelproc.settings.model import ConfigModel
from otelproc.transport.address import Endpoint, parse_host_and_port
from otelproc.transport.config import ServerConfig


class ResponseBodyConfig(ConfigModel):
    healthy: str = ""
    """The body of a response with the status 200."""
    unhealthy: str = ""
    """The body of a response with the status 503."""


class HealthCheckConfig(ServerConfig):
    endpoint: Endpoint = "localhost:13133"
    """The address on which probes get the status of `/healthz`. Nothing else is served there."""
    path: str = Field("/", pattern=r"^/[A-Za-z0-9_.~/-]*$")
    """The URL path of the probe. A path that ends with a slash also matches every path below it."""
    response_body: ResponseBodyConfig | None = None
    """If set, these bodies replace the JSON object with the key `status`."""

    def format_notice(self) -> str:
        return f"mapped to the liveness check /healthz, which is served on {self.endpoint} at {self.path}"


class PrometheusReaderConfig(ConfigModel):
    host: str = "localhost"
    """The host name or IP address on which `/metrics` is served."""
    port: int = Field(ge=1, le=65535)
    """The port on which `/metrics` is served."""

    @model_validator(mode="after")
    def _validate_host(self) -> Self:
        try:
            parse_host_and_port(self.endpoint)
        except ValueError:
            raise ValueError("host must be a host name or an IP address") from None
        return self

    @property
    def endpoint(self) -> str:
        host = self.host.strip("[]")
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


class PullExporterConfig(ConfigModel):
    prometheus: PrometheusReaderConfig


class PullReaderConfig(ConfigModel):
    exporter: PullExporterConfig


class MetricReaderConfig(ConfigModel):
    pull: PullReaderConfig | None = None


class MetricsTelemetryConfig(ConfigModel):
    level: Annotated[
        Literal["none", "basic", "normal", "detailed"],
        BeforeValidator(lambda level: str(level).lower(), json_schema_input_type=str),
    ] = "normal"
    """`none` disables `address` and `readers`. All other levels serve the same metrics."""
    address: Endpoint | None = None
    """An address, as HOST:PORT, on which only `/metrics` is served, without TLS or authentication."""
    readers: tuple[MetricReaderConfig, ...] = ()
    """The same as `address`, in the form that newer Collectors use."""

    def list_endpoints(self) -> list[str]:
        if self.level == "none":
            return []
        endpoints = [reader.pull.exporter.prometheus.endpoint for reader in self.readers if reader.pull]
        return list(dict.fromkeys([self.address, *endpoints] if self.address else endpoints))

    def format_notice(self) -> str:
        notice = "mapped to otelproc's own metrics, named otelproc_*, at /metrics of service.status"
        if endpoints := self.list_endpoints():
            notice += f" and, without authentication, of {', '.join(endpoints)}"
        return notice
