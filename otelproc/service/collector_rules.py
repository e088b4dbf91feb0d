"""What becomes of the Collector's and Prometheus's component types and keys that otelproc's models lack.

The names are those of Collector 0.165 and Prometheus 3. Where a table key has several names, spaces
separate them.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple


class Ignored(NamedTuple):
    """The key is removed, with a notice. If `accepts_value` rejects its value, it is not supported."""

    notice: str
    accepts_value: Callable[[object], bool] | None = None
    alternative: str = ""


class Flattened(NamedTuple):
    """The keys of this section are moved to its parent, where they take precedence."""

    notice: str


class Unsupported(NamedTuple):
    """The key is an error. If the model has the key, only `values` are."""

    alternative: str
    values: tuple[str, ...] = ()


type KeyRule = Ignored | Flattened | Unsupported


def _require_value(value: str, behavior: str, alternative: str = "remove this key") -> Ignored:
    """Return a rule that accepts only `value`, which selects the `behavior` that otelproc always has."""
    return Ignored(
        f"has no effect: {behavior}",
        lambda actual_value: str(actual_value).lower() == value,
        f"{behavior}, so {alternative}",
    )


def _is_console_output(paths: object) -> bool:
    return isinstance(paths, list) and all(path in ("stdout", "stderr") for path in paths)


def _has_no_processors(traces: object) -> bool:
    return not (isinstance(traces, dict) and traces.get("processors"))


def _is_disabled(section: object) -> bool:
    return not (isinstance(section, dict) and str(section.get("enabled")).lower() == "true")


CANONICAL_TYPES = {
    "otlp_grpc": "otlp",
    "otlp_http": "otlphttp",
    "prometheus_remote_write": "prometheusremotewrite",
}
COUNTING_SIZERS = ("requests", "items")
QUEUE_SIZE_NOTICE = (
    "mapped to the disk queue, which holds 1 GiB and not a number of requests or items; "
    "to change that, set `sizer: bytes` and give queue_size in bytes"
)
PROMETHEUS_FILE_MESSAGE = (
    "this is a Prometheus config; copy its `global` and `scrape_configs` to receivers.prometheus.config "
    "of an otelproc config, such as standalone.yaml from `otelproc examples`"
)

BUILT_IN_TYPES = {
    "processors": {
        "batch": "mapped to the built-in batching: exporters send about once a second, and limit requests "
        "to their max_batch_size_bytes; this processor's settings have no effect",
        "memory_limiter": "mapped to the built-in backpressure: a backlog waits on disk, and requests are "
        "refused beyond service.inbox_size; no memory limit is enforced, so use systemd's MemoryMax for one",
    },
    "extensions": {
        # Moving the state to `directory` would abandon the job history that is in the state directory.
        "file_storage": "mapped to the built-in disk queues, which are in service.state_dir; "
        "`directory` is neither read nor written, so put service.state_dir on persistent storage",
    },
}
"""The notice for each type that otelproc replaces with a built-in feature, by section."""

_SEND_FROM_COLLECTOR = "run it in a Collector that sends OTLP to otelproc"
_SEND_TO_COLLECTOR = "run it in a Collector to which otelproc exports OTLP"
_UNSUPPORTED_TYPES = {
    "receivers": {
        "hostmetrics host_metrics": "scrape node_exporter with the prometheus receiver, "
        f"or {_SEND_FROM_COLLECTOR}",
        "dcgm": "use the nvml receiver, or scrape dcgm-exporter with the prometheus receiver",
        "prometheus_simple": "list the endpoint in static_configs of the prometheus receiver",
        "receiver_creator": "use the prometheus receiver with slurm_sd_configs or http_sd_configs",
        "nop": "remove it, and any pipeline that has no other receiver",
        "filelog file_log journald syslog jaeger zipkin opencensus statsd kafka influxdb kubeletstats "
        "kubelet_stats k8s_cluster docker_stats prometheusremotewrite prometheus_remote_write": (
            _SEND_FROM_COLLECTOR
        ),
    },
    "processors": {
        "resourcedetection resource_detection": "set the attributes with the resource processor, "
        f"or {_SEND_FROM_COLLECTOR}",
        "transform metricstransform metrics_transform": "use the attributes or resource processor, or "
        f"metric_relabel_configs in a scrape config, or {_SEND_TO_COLLECTOR}",
        "deltatocumulative delta_to_cumulative": "the Prometheus exporters accumulate deltas themselves; "
        f"for an OTLP backend, {_SEND_TO_COLLECTOR}",
        "k8sattributes k8s_attributes": _SEND_FROM_COLLECTOR,
        "cumulativetodelta cumulative_to_delta groupbyattrs interval metricsgeneration metricstarttime "
        "metric_start_time probabilistic_sampler tail_sampling redaction span": _SEND_TO_COLLECTOR,
    },
    "exporters": {
        "logging": "use the debug exporter, with `verbosity` instead of `loglevel`",
        "nop": "use the debug exporter, or remove the pipeline",
        "loki jaeger": "send to the backend's OTLP endpoint with the otlphttp exporter",
        "awsemf awsxray awscloudwatchlogs azuremonitor azure_monitor clickhouse datadog elasticsearch "
        "googlecloud googlemanagedprometheus influxdb kafka loadbalancing load_balancing otelarrow sapm "
        "signalfx splunk_hec zipkin": _SEND_TO_COLLECTOR,
    },
    "extensions": {
        "pprof": "remove it, because it profiles Go programs; py-spy can profile otelproc",
        "zpages": "remove it, and use `otelproc doctor` and /metrics of service.status",
        "memory_ballast": "remove it, because it only tunes Go's garbage collector",
        "healthcheckv2": "use health_check, or /healthz and /readyz of service.status",
        "db_storage redis_storage": "remove it, because the queues are in service.state_dir",
        "sigv4auth": "export through a proxy or a Collector that signs the requests",
        "headers_setter": "set constant values in the exporter's `headers`",
        "oidc": "authenticate senders with bearertokenauth, basicauth or client certificates",
        "opamp": "edit the config file, and reload it with SIGHUP",
        "k8s_observer host_observer docker_observer": "discover targets with slurm_sd_configs, "
        "file_sd_configs or http_sd_configs",
    },
    "connectors": {
        "forward": "list the receivers and the processors in each pipeline that needs them",
    },
}


def list_unsupported_types(section: str) -> dict[str, str]:
    """Return the alternative to each common Collector type of `section` that otelproc lacks."""
    return {
        component_type: alternative
        for names, alternative in _UNSUPPORTED_TYPES[section].items()
        for component_type in names.split()
    }


def format_default_alternative(section: str, installed_types: Collection[str]) -> str:
    """Return the alternative to a type that is not in the table."""
    if section == "connectors":
        return f"otelproc has no connectors, so {_SEND_TO_COLLECTOR}"
    advice = {"receivers": _SEND_FROM_COLLECTOR, "extensions": "remove it"}.get(section, _SEND_TO_COLLECTOR)
    return f"{advice}, or use one of: {', '.join(sorted(installed_types))}"


_CONNECTION_TUNING = Ignored("has no effect: otelproc uses its own connection settings")
_DISK_QUEUE = Ignored("mapped to the built-in sending queue, which is always on disk in service.state_dir")
_CONCURRENCY = Ignored("mapped to the built-in sender, which keeps the samples of each series in order")
_NO_MIDDLEWARE = Unsupported("remove it, or put a reverse proxy in between")
_NO_SCOPE_LABELS = _require_value("true", "otel_scope_* labels are never added")
_USE_PEM_FILES = Unsupported("write the PEM text to files, and set ca_file, cert_file and key_file")
_NO_TLS_TUNING = Unsupported("remove it; OpenSSL's and gRPC's defaults apply, with TLS 1.2 or later")
_USE_CLIENT_SECRET = Unsupported("use the grant client_credentials, with client_secret and endpoint_params")
_KEEP_IN_PROMETHEUS = Unsupported("keep it in a Prometheus to which otelproc exports")

_SERVER_RULES: dict[str, KeyRule] = {
    "keepalive keep_alives_enabled read_buffer_size write_buffer_size max_concurrent_streams read_timeout "
    "read_header_timeout write_timeout idle_timeout": _CONNECTION_TUNING,
    "include_metadata": Ignored("has no effect: no component reads the headers of a request"),
    "transport": _require_value("tcp", "HOST:PORT uses TCP", "write the endpoint as unix:PATH for a socket"),
    "cors response_headers": Unsupported("add the headers in a reverse proxy"),
    "compression_algorithms": Unsupported("remove it; each request's own encoding is used"),
    "middlewares": _NO_MIDDLEWARE,
}
_CLIENT_RULES: dict[str, KeyRule] = {
    "keepalive read_buffer_size write_buffer_size max_idle_conns max_idle_conns_per_host max_conns_per_host "
    "idle_conn_timeout disable_keep_alives http2_read_idle_timeout http2_ping_timeout force_attempt_http2 "
    "wait_for_ready": _CONNECTION_TUNING,
    "compression_params": Ignored("has no effect: the compression level is fixed"),
    "middlewares dialer_middleware cookies": _NO_MIDDLEWARE,
}
_TRANSLATION_RULES: dict[str, KeyRule] = {
    "disable_scope_info without_scope_info": _NO_SCOPE_LABELS,
    "resource_constant_labels": Unsupported(
        "set resource_to_telemetry_conversion.enabled, which copies every resource attribute"
    ),
    "translation_strategy": Unsupported(
        "use UnderscoreEscapingWithSuffixes or UnderscoreEscapingWithoutSuffixes",
        ("NoUTF8EscapingWithSuffixes", "NoTranslation"),
    ),
}
_SCRAPE_RULES: dict[str, KeyRule] = {
    "scrape_failure_log_file": Ignored("has no effect: failed scrapes are in otelproc's log"),
    "scrape_classic_histograms": Ignored("has no effect: classic histograms are always scraped"),
    "scrape_native_histograms convert_classic_histograms_to_nhcb": _require_value(
        "false", "only classic histograms are scraped"
    ),
    "extra_scrape_metrics": _require_value("false", "the extra scrape metrics are not generated"),
    "native_histogram_bucket_limit native_histogram_min_bucket_factor": Ignored(
        "has no effect: only classic histograms are scraped"
    ),
}
_DISCOVERY_TYPES = (
    "aws azure consul digitalocean dns docker dockerswarm ec2 eureka gce hetzner ionos kubernetes kuma "
    "lightsail linode marathon nerve nomad openstack ovhcloud puppetdb scaleway serverset stackit triton "
    "uyuni vultr"
)
_PROMETHEUS_CLIENT_RULES: dict[str, KeyRule] = {
    "oauth2 http_headers": Unsupported("use `authorization`, `basic_auth` or a client certificate"),
    "no_proxy proxy_from_environment proxy_connect_header": Unsupported(
        "set proxy_url in each scrape config whose targets need a proxy"
    ),
}

KEY_RULES: list[tuple[str, dict[str, KeyRule]]] = [
    (
        "*.tls",
        {
            "ca_pem cert_pem key_pem": _USE_PEM_FILES,
            "max_version cipher_suites include_insecure_cipher_suites curve_preferences": _NO_TLS_TUNING,
            "include_system_ca_certs_pool": _require_value(
                "false", "ca_file replaces the system's CA certificates", "append them to that file"
            ),
            "client_ca_file_reload": Ignored("has no effect: changed files are always reloaded"),
            "tpm": Unsupported("set key_file to an unencrypted PEM private key"),
            "min_version": Unsupported("use 1.2 or 1.3", ("1.0", "1.1")),
        },
    ),
    ("receivers.otlp.protocols.grpc", _SERVER_RULES),
    ("receivers.otlp.protocols.http", _SERVER_RULES),
    (
        "receivers.otlp.protocols.http",
        {
            f"{signal}_url_path": _require_value(
                f"/v1/{signal}", f"the path is always /v1/{signal}", "change the senders' URL"
            )
            for signal in ("metrics", "logs", "traces")
        },
    ),
    (
        "receivers.prometheus",
        {
            "trim_metric_suffixes": _require_value("false", "scraped metrics keep their names"),
            "use_start_time_metric report_extra_scrape_metrics scrape_on_shutdown": _require_value(
                "false", "this feature is always disabled"
            ),
            "target_allocator": Unsupported("use http_sd_configs in a scrape config"),
            "api_server": Unsupported("query the `up` series for the state of the targets"),
            "start_time_metric_regex discovery_reload_on_startup initial_scrape_offset": Unsupported(
                "remove it"
            ),
        },
    ),
    (
        "receivers.prometheus.config",
        {
            "rule_files alerting remote_read": _KEEP_IN_PROMETHEUS,
            "remote_write": Unsupported("use the prometheusremotewrite exporter, with `url` as its endpoint"),
            "scrape_config_files": Unsupported("copy the files' entries to scrape_configs"),
            "storage runtime tracing otlp": Ignored("has no effect: it configures a Prometheus server"),
        },
    ),
    ("receivers.prometheus.config.global", _SCRAPE_RULES),
    (
        "receivers.prometheus.config.global",
        {
            "rule_query_offset query_log_file": Ignored(
                "has no effect: otelproc evaluates no rules or queries"
            )
        },
    ),
    ("receivers.prometheus.config.scrape_configs", _SCRAPE_RULES | _PROMETHEUS_CLIENT_RULES),
    (
        "receivers.prometheus.config.scrape_configs",
        {
            " ".join(f"{name}_sd_configs" for name in _DISCOVERY_TYPES.split()): Unsupported(
                "use slurm_sd_configs for Slurm's nodes, or else file_sd_configs or http_sd_configs"
            ),
        },
    ),
    (
        "receivers.prometheus.config.scrape_configs.http_sd_configs",
        _PROMETHEUS_CLIENT_RULES
        | {"proxy_url": Unsupported("use a URL that is reached directly, or file_sd_configs")},
    ),
    (
        "receivers.prometheus.config.scrape_configs.http_sd_configs",
        {
            "bearer_token bearer_token_file": Unsupported("set the token in `authorization`"),
            "enable_http2": _CONNECTION_TUNING,
            "follow_redirects": Ignored("has no effect: redirects are not followed"),
        },
    ),
    ("*.tls_config", {"ca cert key": _USE_PEM_FILES, "min_version max_version": _NO_TLS_TUNING}),
    (
        "processors.filter",
        {
            "error_mode": Ignored("has no effect: matching a name cannot fail"),
            "metrics metric_conditions": Unsupported(
                "list name patterns such as DCGM_* in `include` and `exclude`, "
                "or drop series with metric_relabel_configs"
            ),
            "logs traces spans profiles log_conditions trace_conditions profile_conditions": Unsupported(
                f"this filter is only for metrics, so {_SEND_TO_COLLECTOR}"
            ),
        },
    ),
    ("processors.slurm", {"mode": Unsupported("select the source of job data with metadata_source")}),
    (
        "exporters.*.sending_queue",
        {
            "enabled storage": _DISK_QUEUE,
            "num_consumers": _CONCURRENCY,
            "block_on_overflow blocking": Ignored("has no effect: a full queue always pauses its pipelines"),
            "wait_for_result": _require_value("false", "a request is acknowledged once it is queued on disk"),
            "batch": Ignored("mapped to the built-in batching, which max_batch_size_bytes limits"),
        },
    ),
    ("exporters.otlp", _CLIENT_RULES),
    (
        "exporters.otlp",
        {
            "compression": Unsupported("use gzip or none", ("snappy", "zstd")),
            "balancer_name": _require_value(
                "pick_first", "one address is used at a time", "remove this key, or use a load balancer"
            ),
            "authority": Unsupported("set tls.server_name_override"),
            "user_agent": Unsupported("identify the sender in `headers`"),
        },
    ),
    ("exporters.otlphttp", _CLIENT_RULES),
    (
        "exporters.otlphttp",
        {
            "compression": Unsupported("use gzip, zstd or none", ("snappy", "zlib", "deflate", "lz4")),
            "encoding": Unsupported("use proto", ("json",)),
            "profiles_endpoint": Ignored("has no effect: otelproc has no profiles pipelines"),
        },
    ),
    ("exporters.prometheusremotewrite", _CLIENT_RULES | _TRANSLATION_RULES),
    (
        "exporters.prometheusremotewrite",
        {
            "http": Flattened("mapped to the exporter's keys of the same names"),
            "remote_write_queue wal": _DISK_QUEUE,
            "max_batch_request_parallelism": _CONCURRENCY,
            "compression": _require_value("snappy", "remote write always uses snappy"),
            "send_metadata": _require_value(
                "false",
                "only remote write 2.0 carries metadata",
                "replace this key with `protobuf_message: io.prometheus.write.v2.Request`",
            ),
            "convert_explicit_histograms_to_nhcb": _require_value("false", "classic histograms stay classic"),
            "export_created_metric": Ignored(
                "has no effect: no _created series is generated", _is_disabled, "remove it"
            ),
            "include_metadata_keys": Unsupported("set constant values in `headers`"),
        },
    ),
    ("exporters.prometheus", _SERVER_RULES | _TRANSLATION_RULES),
    (
        "exporters.prometheus",
        {
            "sending_queue": Ignored("has no effect: this exporter serves the latest values from memory"),
            "enable_open_metrics": Ignored("has no effect: the text format is served, without exemplars"),
        },
    ),
    (
        "exporters.*.resource_to_telemetry_conversion",
        {"exclude_service_attributes": _require_value("false", "every resource attribute is copied")},
    ),
    (
        "exporters.debug",
        {
            "sampling_initial sampling_thereafter use_internal_logger sending_queue": Ignored(
                "has no effect: every batch is printed to standard output"
            )
        },
    ),
    (
        "exporters.file",
        {
            "format": _require_value("json", "the file always has one JSON request on each line"),
            "append": _require_value("true", "the file is never truncated"),
            "flush_interval": Ignored("has no effect: every request is flushed"),
            "rotation compression": Unsupported("rotate and compress the file with logrotate"),
            "create_directory directory_permissions": Unsupported("create the directory before the start"),
            "group_by encoding": Unsupported(_SEND_TO_COLLECTOR),
        },
    ),
    (
        "extensions.oauth2client",
        {
            "client_certificate_key client_certificate_key_file client_certificate_key_id "
            "signature_algorithm iss audience claims": _USE_CLIENT_SECRET,
            "grant_type": _USE_CLIENT_SECRET._replace(
                values=("urn:ietf:params:oauth:grant-type:jwt-bearer",)
            ),
        },
    ),
    ("extensions.health_check", _SERVER_RULES),
    (
        "extensions.health_check",
        {
            "check_collector_pipeline": Ignored(
                "has no effect: it is disabled",
                _is_disabled,
                "probe /readyz of service.status, which fails while requests are refused",
            ),
            "use_v2 http grpc component_health": Unsupported("set `endpoint` and `path`"),
        },
    ),
    (
        "service.telemetry",
        {
            "resource": Ignored("has no effect: otelproc's own metrics and log have no resource attributes"),
            "traces": Ignored(
                "has no effect: otelproc does not trace itself",
                _has_no_processors,
                "otelproc does not trace itself, so remove this key",
            ),
        },
    ),
    (
        "service.telemetry.logs",
        {
            "output_paths error_output_paths": Ignored(
                "mapped to otelproc's log, which is written to standard error",
                _is_console_output,
                "the log is written to standard error, so redirect that, as with systemd's StandardError",
            ),
            "sampling": Ignored("mapped to the built-in limit of one repeated warning or error a minute"),
            "development disable_caller disable_stacktrace disable_zap_resource initial_fields": Ignored(
                "has no effect: the fields of otelproc's log are fixed"
            ),
            "processors": Unsupported("collect standard error, with `encoding: json`"),
        },
    ),
    ("service.telemetry.metrics", {"views": Unsupported("drop or rename the metrics in their scraper")}),
    (
        "service.telemetry.metrics.readers",
        {"periodic": Unsupported("scrape /metrics of service.status, as with the prometheus receiver")},
    ),
    (
        "service.telemetry.metrics.readers.pull.exporter.prometheus",
        {
            "without_scope_info without_units without_type_suffix with_resource_constant_labels": Ignored(
                "has no effect: the names and labels of otelproc's own metrics are fixed"
            )
        },
    ),
]
"""The rules for the keys of each section whose path, without names and list indices, matches a pattern."""
