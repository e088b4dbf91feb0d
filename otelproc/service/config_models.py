"""The models of the `service` section, and the result of loading a config file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from yarl import URL

from otelproc.component import Component, Exporter, PositiveDuration, Processor, Receiver
from otelproc.service.collector_models import HealthCheckConfig, MetricsTelemetryConfig
from otelproc.settings.files import ReadableFile, read_lines
from otelproc.settings.model import MIB, ConfigModel, Duration, EnabledByPresence, SetupError
from otelproc.settings.state_directory import get_default_state_directory
from otelproc.transport.address import Endpoint
from otelproc.transport.config import ServerConfig

COMPONENT_SECTIONS = ("receivers", "processors", "exporters")
PROXY_SECRET_HEADER = "Otelproc-Proxy-Secret"
_PROXY_SECRET_PATTERN = re.compile(r"[A-Za-z0-9+/=_.-]{32,}")
ID_PATTERN = re.compile(r"[a-zA-Z]\w{0,62}(/[^\s/][^\s]{0,60})?", re.ASCII)


class PipelineConfig(ConfigModel):
    receivers: tuple[str, ...] = ()
    """The ids of the receivers that supply data to this pipeline. At least one is required, except in a logs
    pipeline, which can receive its log records from processors."""
    processors: Annotated[tuple[str, ...], BeforeValidator(lambda value: value or ())] = ()
    """The ids of the processors that are applied to the data, in the order in which they run."""
    exporters: tuple[str, ...] = Field(min_length=1)
    """The ids of the exporters. Each exporter receives all of the pipeline's output."""


class ProxyConfig(ConfigModel):
    user_header: str = Field("X-Forwarded-User", pattern=r"^[A-Za-z0-9_-]+$")
    """The request header in which the proxy sends the Slurm user name. The proxy must replace any value
    that its client sends."""
    secret_file: ReadableFile | None = None
    """The path of a file with one secret of at least 32 characters on each line. The proxy sends one of them
    in the header `Otelproc-Proxy-Secret`. Set either this or `local_user`."""
    local_user: str | None = Field(None, min_length=1)
    """The account that runs the proxy on otelproc's host. Every connection that it owns is treated as the
    proxy's. Set either this or `secret_file`."""

    @model_validator(mode="after")
    def _validate_proof(self) -> Self:
        if bool(self.secret_file) == bool(self.local_user):
            raise ValueError("set exactly one of secret_file and local_user, which authenticate the proxy")
        if self.local_user == "root":
            raise ValueError("local_user must not be root, which also owns other programs; set secret_file")
        try:
            self.read_secrets()
        except SetupError as error:
            raise ValueError(str(error)) from None
        return self

    def read_secrets(self) -> list[str]:
        secrets = read_lines(self.secret_file) if self.secret_file else []
        if not all(map(_PROXY_SECRET_PATTERN.fullmatch, secrets)):
            raise SetupError(
                f"each line of {self.secret_file} must be a secret of at least 32 hexadecimal or base64 "
                "characters; generate one with `openssl rand -hex 32`"
            )
        return secrets


def _validate_external_url(url: str) -> str:
    if not (re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url) and URL(url).host):
        raise ValueError("expected an http:// or https:// URL without a user, a query or a fragment")
    return url


class StatusConfig(ServerConfig):
    endpoint: Endpoint = "localhost:9465"
    """The address on which the status server listens, as `HOST:PORT` or `unix:PATH`. Commands such as
    `otelproc jobs` and `otelproc doctor` connect to it."""
    admins: tuple[str, ...] = ()
    """The users, and groups written as `@NAME`, who can see all jobs in reports and run `otelproc resend`.
    Root and the user that runs otelproc are always admins. Other users see only their own jobs, and
    those of the accounts that they coordinate."""
    show_all_jobs: bool = False
    """If true, reports show all jobs to every client that can connect, without identifying the user."""
    munge_socket: Path | None = None
    """The path of the MUNGE daemon's socket, which is used to identify users on other hosts. If unset,
    MUNGE's default path is used."""
    sack_socket: Path | None = None
    """The path of the socket of sackd or another Slurm daemon, which identifies users on other hosts where
    Slurm uses `auth/slurm`. If unset, `$SLURM_SACK_SOCKET` or Slurm's default paths are used."""
    coordinator_clusters: tuple[str, ...] | None = None
    """The clusters, named as in reports, on which Slurm's account coordinators see the jobs of their
    accounts. By default these are the clusters of the slurmdbd that `sacctmgr` queries. An empty list
    disables this."""
    coordinator_cache_duration: PositiveDuration = 60
    """The time for which a user's coordinated accounts are cached. A removed coordinator keeps access for
    at most this long."""
    proxy: Annotated[ProxyConfig | None, EnabledByPresence] = None
    """If set, a reverse proxy that authenticates users, such as Open OnDemand or oauth2-proxy, may name the
    user of a request in a header."""
    external_url: Annotated[str, AfterValidator(_validate_external_url)] | None = None
    """The URL at which browsers reach the pages, including a proxy's path prefix. Links from
    `otelproc job --link` start with it, and its host is an allowed host. By default, links use `endpoint`."""
    max_link_lifetime: Duration = 7 * 86400
    """The longest time for which a link from `otelproc job --link` is valid. 0 disables links."""

    @model_validator(mode="after")
    def _validate_proxy(self) -> Self:
        # A client can make a proxy drop its headers, by listing them in the Connection header.
        if self.auth and self.proxy and self.proxy.secret_file:
            raise ValueError(
                "auth and proxy.secret_file cannot be combined, because a request without the proxy's "
                "headers would see all jobs; remove auth, or set proxy.local_user"
            )
        return self

    def list_host_names(self) -> list[str]:
        external_host = self.external_url and URL(self.external_url).raw_host
        return [*super().list_host_names(), *([external_host] if external_host else [])]


class LogConfig(ConfigModel):
    level: Annotated[
        Literal["debug", "info", "warn", "error"],
        BeforeValidator(
            lambda level: str(level).lower(),
            json_schema_input_type=Literal[
                "debug", "info", "warn", "error", "DEBUG", "INFO", "WARN", "ERROR"
            ],
        ),
    ] = "info"
    """The minimum severity of the messages that are logged."""
    encoding: Literal["console", "json"] = "console"
    """The log format: human-readable text, or one JSON object per line."""


class TelemetryConfig(ConfigModel):
    logs: LogConfig = Field(default_factory=LogConfig)
    """The settings of otelproc's own log, which is written to standard error."""
    metrics: MetricsTelemetryConfig = Field(default_factory=MetricsTelemetryConfig)
    """Additional addresses for otelproc's own metrics, with the Collector's keys. `status` always serves
    these metrics."""


class ServiceConfig(ConfigModel):
    state_dir: Path = Field(default_factory=get_default_state_directory)
    """The directory that stores the queues, the checkpoint and the job history. Each otelproc process needs
    its own. The default is `$STATE_DIRECTORY` (set by systemd), otherwise `$XDG_STATE_HOME/otelproc`,
    otherwise `~/.local/state/otelproc`."""
    inbox_size: int = Field(1024 * MIB, ge=4096)
    """The capacity of each pipeline's ingest queue, in compressed bytes on disk. This queue stores received
    requests until they are processed. While it is full, new requests are refused with a retryable error."""
    status: StatusConfig = Field(default_factory=StatusConfig)
    """The HTTP server for the health checks (`/healthz`, `/readyz`), otelproc's own metrics (`/metrics`) and
    reports (`/api/v1`)."""
    telemetry: TelemetryConfig = Field(default_factory=TelemetryConfig)
    """The settings for monitoring otelproc itself."""
    extensions: tuple[str, ...] = ()
    """The ids of the extensions in use. A `health_check` is served only if it is listed. An authenticator is
    active wherever an `auth` setting refers to it, even if it is not listed."""
    pipelines: dict[str, PipelineConfig] = Field(min_length=1)
    """The pipelines, by name. A name is a signal (`metrics`, `logs` or `traces`), optionally followed by
    `/NAME`, as in `metrics/gpu`."""


@dataclass(frozen=True)
class ComponentFactory[ComponentT: Component]:
    component_class: type[ComponentT]
    config: ConfigModel


@dataclass(frozen=True)
class RootConfig:
    receivers: Mapping[str, ComponentFactory[Receiver]]
    processors: Mapping[str, ComponentFactory[Processor]]
    exporters: Mapping[str, ComponentFactory[Exporter]]
    service: ServiceConfig
    health_checks: tuple[HealthCheckConfig, ...] = ()
    notices: tuple[str, ...] = field(default=(), compare=False)
    """One line for each Collector setting that is mapped to a built-in feature, or that has no effect."""


def get_pipeline_signal(pipeline_id: str) -> str:
    return pipeline_id.partition("/")[0]


def get_component_type(component_id: str) -> str:
    return component_id.partition("/")[0]
