"""The subset of Prometheus's scrape configuration that the `prometheus` receiver accepts."""

import re
from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from otelproc.component import ClientConfig, ConfigModel, PositiveDuration
from otelproc.settings.files import ReadableFile
from otelproc.transport.auth import AuthConfig, BearerTokenConfig
from otelproc.transport.forward_proxy import ProxyUrl

from .client_config import HttpClientConfig
from .discovery_config import DiscoveryConfig
from .relabeling import RelabelConfig, validate_utf8

_DEFAULT_INTERVAL_SECONDS = 60
_DEFAULT_TIMEOUT_SECONDS = 10
_NullAsEmpty = BeforeValidator(lambda value: () if value is None else value)

_TextProtocol = Literal[
    "PrometheusText0.0.4", "PrometheusText1.0.0", "OpenMetricsText0.0.1", "OpenMetricsText1.0.0"
]


def _parse_size(value: object) -> object:
    """Convert a size to bytes. As in Prometheus, both KB and KiB are 1024 bytes."""
    if not isinstance(value, str) or value.isdecimal():
        return value
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)(?:([KMGT])i?)?B", value)
    if not match:
        raise ValueError("expected a size such as 512KB or 10MB")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _validate_label_name(name: str) -> str:
    if not name or name.startswith("__"):
        raise ValueError("expected a label name that does not begin with __")
    return validate_utf8(name)


def _require_text_protocol(protocols: tuple[str, ...]) -> tuple[str, ...]:
    if set(protocols) == {"PrometheusProto"}:
        raise ValueError("PrometheusProto is not supported; add a text protocol such as PrometheusText0.0.4")
    return protocols


class InheritedConfig(ConfigModel):
    """The keys whose value in `global` applies to each scrape config that does not set them."""

    scrape_interval: PositiveDuration | None = None
    """The time between scrapes of a target, in seconds or as a duration. A scrape config inherits the
    value in `global`, which defaults to `1m`."""
    scrape_timeout: PositiveDuration | None = None
    """The time limit for one scrape, in seconds or as a duration, and at most `scrape_interval`. A scrape
    config inherits the value in `global`, which defaults to `10s`."""
    scrape_protocols: Annotated[
        tuple[Literal[_TextProtocol, "PrometheusProto"], ...], AfterValidator(_require_text_protocol)
    ] = ()
    """The formats to request, in order of preference. `PrometheusProto` is skipped. By default, the text
    format is preferred to OpenMetrics."""
    sample_limit: int = Field(0, ge=0)
    """A scrape fails if more samples than this remain after metric relabeling. 0 is no limit."""
    target_limit: int = Field(0, ge=0)
    """All scrapes of a scrape config fail if more targets than this remain after relabeling. 0 is no
    limit."""
    label_limit: int = Field(0, ge=0)
    """A scrape fails if a series has more labels than this, including `__name__`. 0 is no limit."""
    label_name_length_limit: int = Field(0, ge=0)
    """A scrape fails if a label name has more bytes than this. 0 is no limit."""
    label_value_length_limit: int = Field(0, ge=0)
    """A scrape fails if a label value or a metric name has more bytes than this. 0 is no limit."""
    body_size_limit: Annotated[int, BeforeValidator(_parse_size, json_schema_input_type=int | str)] = Field(
        0, ge=0
    )
    """A scrape fails if its uncompressed body reaches this size, in bytes or as in `10MB`. The limit of
    16 MiB always applies."""
    metric_name_validation_scheme: Literal["utf8", "legacy"] | None = None
    """With `legacy`, a scrape fails if it has a name that needs quotes. The default is `utf8`."""
    metric_name_escaping_scheme: Literal["allow-utf-8", "underscores", "dots", "values"] | None = None
    """How targets are asked to escape names. The default is `allow-utf-8`, or `underscores` with `legacy`
    validation."""
    keep_dropped_targets: int = Field(0, ge=0)
    """This count is accepted for compatibility and has no effect: dropped targets are not listed."""
    always_scrape_classic_histograms: bool = False
    """This flag is accepted for compatibility and has no effect: histograms are always scraped as classic
    ones."""


class GlobalConfig(InheritedConfig):
    external_labels: dict[
        Annotated[str, AfterValidator(_validate_label_name)], Annotated[str, AfterValidator(validate_utf8)]
    ] = Field(default_factory=dict)
    """Labels that are added, after relabeling, to every scraped series that does not have them."""
    evaluation_interval: PositiveDuration | None = None
    """This duration is accepted for compatibility and has no effect: otelproc evaluates no PromQL rules."""


class ScrapeConfig(HttpClientConfig, DiscoveryConfig, InheritedConfig):
    job_name: str = Field(min_length=1)
    """The unique name of this scrape config, which becomes the `job` label of its series."""
    metrics_path: str = Field("/metrics", pattern=r"^/[!-~]*$")
    """The URL path at which the targets serve their metrics."""
    params: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Query parameters that are added to the URL, each with a list of values."""
    scheme: Literal["http", "https"] = "http"
    """The URL scheme for scrapes."""
    honor_labels: bool = False
    """If true, a scraped label takes precedence over a target label of the same name. If false, the
    scraped label is renamed to `exported_NAME`."""
    honor_timestamps: bool = True
    """If true, samples keep the timestamps that a target exposes. If false, they get the scrape time."""
    track_timestamps_staleness: bool = False
    """If true, a series with its own timestamps also gets a stale marker when it disappears."""
    relabel_configs: Annotated[tuple[RelabelConfig, ...], _NullAsEmpty] = ()
    """The rules that change the labels of each target, or drop it, before it is scraped."""
    metric_relabel_configs: Annotated[tuple[RelabelConfig, ...], _NullAsEmpty] = ()
    """The rules that change the labels of each scraped series, or drop it."""
    fallback_scrape_protocol: _TextProtocol = "PrometheusText0.0.4"
    """The format of a response whose Content-Type is neither the text format nor OpenMetrics."""
    follow_redirects: bool = True
    """If true, up to ten redirects to the same scheme, host and port are followed. Others never are."""
    enable_compression: bool = True
    """If true, targets are asked to compress their responses with gzip."""
    enable_http2: bool = True
    """This flag is accepted for compatibility and has no effect: scrapes use HTTP/1.1."""
    bearer_token: SecretStr | None = None
    """The older form of `authorization.credentials`."""
    bearer_token_file: ReadableFile | None = None
    """The older form of `authorization.credentials_file`."""
    proxy_url: ProxyUrl | None = None
    """The forward proxy for scrapes, as `http://HOST:PORT`. The proxy variables do not apply to scrapes."""

    @property
    def interval_seconds(self) -> float:
        return self.scrape_interval or _DEFAULT_INTERVAL_SECONDS

    @property
    def timeout_seconds(self) -> float:
        return min(self.scrape_timeout or _DEFAULT_TIMEOUT_SECONDS, self.interval_seconds)

    @property
    def requires_legacy_names(self) -> bool:
        return self.metric_name_validation_scheme == "legacy"

    def inherit_defaults(self, defaults: GlobalConfig) -> Self:
        names = InheritedConfig.model_fields
        return self.model_copy(
            update={name: getattr(self, name) or getattr(defaults, name) for name in names}
        )

    def build_client_config(self, timeout_seconds: float) -> ClientConfig:
        config = super().build_client_config(timeout_seconds).model_copy(update={"proxy_url": self.proxy_url})
        if self.bearer_token or self.bearer_token_file:
            if config.auth or (self.bearer_token and self.bearer_token_file):
                raise ValueError(
                    "set only one of authorization, basic_auth, bearer_token and bearer_token_file"
                )
            extension = BearerTokenConfig(token=self.bearer_token, filename=self.bearer_token_file)
            auth = AuthConfig.model_construct(authenticator="", extension=extension)
            config = config.model_copy(update={"auth": auth})
        return config

    @model_validator(mode="after")
    def _validate_timeout(self) -> Self:
        if self.scrape_timeout and self.scrape_interval and self.scrape_timeout > self.scrape_interval:
            raise ValueError(
                f"scrape_timeout ({self.scrape_timeout:g} s) must not exceed "
                f"scrape_interval ({self.scrape_interval:g} s)"
            )
        return self


class PrometheusScrapingConfig(ConfigModel):
    defaults: GlobalConfig = Field(default_factory=GlobalConfig, alias="global")
    """The external labels, and the defaults for all scrape configs."""
    scrape_configs: tuple[ScrapeConfig, ...] = Field(min_length=1)
    """The scrape jobs, each with its targets and the settings for scraping them."""

    @model_validator(mode="after")
    def _validate_unique_job_names(self) -> Self:
        for job_name, count in Counter(job.job_name for job in self.scrape_configs).items():
            if count > 1:
                raise ValueError(f"{count} scrape configs have the job_name {job_name!r}; it must be unique")
        return self


class PrometheusReceiverConfig(ConfigModel):
    config: PrometheusScrapingConfig
    """The scrape configuration, in a subset of the format of prometheus.yml."""
