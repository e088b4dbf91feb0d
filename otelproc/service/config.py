"""Load a config file, resolve its components through entry points, and validate its pipelines."""

from collections.abc import Collection, Iterator
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from otelproc.service import collector_rules
from otelproc.service.collector_models import HealthCheckConfig
from otelproc.service.collector_translation import translate_section
from otelproc.service.config_models import (
    COMPONENT_SECTIONS,
    ID_PATTERN,
    PROXY_SECRET_HEADER,
    ComponentFactory,
    PipelineConfig,
    ProxyConfig,
    RootConfig,
    ServiceConfig,
    StatusConfig,
    get_component_type,
    get_pipeline_signal,
)
from otelproc.service.pipeline_validation import PipelineValidator
from otelproc.settings.files import read_text
from otelproc.settings.model import ConfigModel, SetupError
from otelproc.settings.validation import MAX_REPORTED_ERRORS, ConfigValidator, find_near_miss, suggest_key
from otelproc.settings.yaml_document import KeyPath, YamlDocument, iter_scalars
from otelproc.transport.auth import AUTH_EXTENSION_MODELS

__all__ = [
    "COMPONENT_SECTIONS",
    "PROXY_SECRET_HEADER",
    "ComponentFactory",
    "PipelineConfig",
    "ProxyConfig",
    "RootConfig",
    "ServiceConfig",
    "StatusConfig",
    "get_component_type",
    "get_extension_models",
    "get_pipeline_signal",
    "load_config",
    "parse_config",
]

_TOP_LEVEL_KEYS = (*COMPONENT_SECTIONS, "extensions", "connectors", "service")
_UNUSED_NOTICE = "no pipeline uses this component, so the service does not run it"


def get_extension_models() -> dict[str, type[ConfigModel]]:
    return {**AUTH_EXTENSION_MODELS, "health_check": HealthCheckConfig}


def load_config(path: Path) -> RootConfig:
    return parse_config(read_text(path), str(path))


def parse_config(text: str, file_name: str) -> RootConfig:
    """Parse and validate `text`. Raise SetupError with one line for each error."""
    validator = ConfigValidator(YamlDocument(text, file_name, defer_reference_errors=True))
    config = _ConfigLoader(validator).load_config()
    if config is None:
        raise SetupError(validator.format_errors())
    return config


class _ConfigLoader:
    """Validates the whole file in one pass. A check is skipped only if an input of it is already invalid."""

    def __init__(self, validator: ConfigValidator) -> None:
        self._validator = validator
        self._entry_points = entry_points()  # Each call reads the metadata of every installed package.
        self._sections: dict[str, dict[str, Any]] = {}
        """The raw top-level sections. One that is not a mapping is missing."""
        self._used_ids: set[tuple[str, str]] = set()
        self._built_in_ids: set[tuple[str, str]] = set()
        self._misspelled_ids: set[tuple[str, str]] = set()
        """The corrected ids of the components whose type is misspelled, each with its section."""
        self._factories: dict[str, dict[str, ComponentFactory[Any]]] = {
            name: {} for name in COMPONENT_SECTIONS
        }
        self._health_checks: dict[str, HealthCheckConfig] = {}

    def load_config(self) -> RootConfig | None:
        validator = self._validator
        document = {} if validator.document.data is None else validator.document.data
        if not isinstance(document, dict):
            validator.add_error((), "expected a mapping of keys to values")
            return None
        if "scrape_configs" in document and document.keys().isdisjoint(_TOP_LEVEL_KEYS):
            self._report_prometheus_config(document)
            return None
        self._read_sections(document)
        self._find_used_ids()
        self._load_extensions()
        for section in (*COMPONENT_SECTIONS, "connectors"):
            self._load_components(section)
        service = self._load_service()
        if service is None or validator.error_count:
            return None
        return RootConfig(
            self._factories["receivers"],
            self._factories["processors"],
            self._factories["exporters"],
            self._remove_built_in_processors(service),
            tuple(self._health_checks.values()),
            tuple(validator.list_notices()),
        )

    def _report_prometheus_config(self, document: dict[str, Any]) -> None:
        """Say where a prometheus.yml belongs, and report the errors that it would have there."""
        self._validator.add_error((), collector_rules.PROMETHEUS_FILE_MESSAGE)
        self._validator.source_paths["receivers", "prometheus", "config"] = ()
        self._sections["receivers"] = {"prometheus": {"config": document}}
        self._used_ids.add(("receivers", "prometheus"))
        self._load_components("receivers")

    def _read_sections(self, document: dict[str, Any]) -> None:
        validator = self._validator
        values = {key: value for key, value in document.items() if key in _TOP_LEVEL_KEYS}
        for key in (key for key in document if key not in _TOP_LEVEL_KEYS):
            validator.add_error((key,), f"unknown key; {suggest_key(key, _TOP_LEVEL_KEYS)}")
            if (section := find_near_miss(key, _TOP_LEVEL_KEYS)) and section not in values:
                values[section] = document[key]
                validator.source_paths[section,] = (key,)
        for section in _TOP_LEVEL_KEYS:
            value = values.get(section)
            if section == "service" and section not in values:
                validator.add_error((section,), "this key is required")
            elif value is None or isinstance(value, dict):
                self._sections[section] = value or {}
            else:
                validator.add_error((section,), "expected a mapping of keys to values")

    def _find_used_ids(self) -> None:
        """Read the references from the raw sections, so that an error in `service` hides no other error."""
        for path, text in iter_scalars(self._sections.get("service")):
            match path:
                case ("extensions", *_):
                    self._used_ids.add(("extensions", text))
                case ("pipelines", _, str(section), *_):
                    self._used_ids.add((section, text))
                    if section != "processors":
                        self._used_ids.add(("connectors", text))

    def _iter_authenticators(self, path: KeyPath, value: object) -> Iterator[tuple[KeyPath, str]]:
        """Yield the path of each `auth` section in `value`, and the id of its extension."""
        for scalar_path, text in iter_scalars(value, path):
            if scalar_path[-2:] == ("auth", "authenticator"):
                yield scalar_path[:-1], text

    def _resolve_type(self, section: str, component_id: str, installed_types: Collection[str]) -> str | None:
        """Return the type in `component_id` if it is installed. Otherwise add an error or a notice."""
        validator = self._validator
        path = (section, component_id)
        component_type = get_component_type(component_id)
        built_in_types = collector_rules.BUILT_IN_TYPES.get(section, {})
        alternative = collector_rules.list_unsupported_types(section).get(component_type)
        if not ID_PATTERN.fullmatch(component_id):
            message = "an id must be TYPE or TYPE/NAME, without whitespace; NAME has at most 61 characters"
            validator.add_error(path, message)
        elif component_type in installed_types:
            return component_type
        elif component_type in built_in_types:
            self._built_in_ids.add(path)
            is_used = path in self._used_ids or section == "extensions"
            validator.add_notice(path, built_in_types[component_type] if is_used else _UNUSED_NOTICE)
        elif not alternative and (
            near_miss := find_near_miss(component_type, [*installed_types, *built_in_types])
        ):
            validator.add_error(path, f"unknown type; did you mean {near_miss!r}?")
            self._misspelled_ids.add((section, near_miss + component_id.removeprefix(component_type)))
        elif path not in self._used_ids:
            validator.add_notice(path, "not supported, and ignored because the service does not use it")
        else:
            alternative = alternative or collector_rules.format_default_alternative(section, installed_types)
            validator.add_error(path, f"not supported; {alternative}")
        return None

    def _load_extensions(self) -> None:
        validator = self._validator
        raw_extensions = self._sections.get("extensions", {})
        users = {
            (section, component_id): raw_value
            for section in (*COMPONENT_SECTIONS, "extensions")
            for component_id, raw_value in self._sections.get(section, {}).items()
            if (section, component_id) in self._used_ids
        } | {("service",): self._sections.get("service")}
        for path, raw_value in users.items():
            self._used_ids |= {("extensions", name) for _, name in self._iter_authenticators(path, raw_value)}
        models = get_extension_models()
        authenticators = validator.context["extensions"] = {}
        # A health_check can refer to an authenticator, so it is validated after them.
        for extension_id in sorted(
            raw_extensions, key=lambda name: get_component_type(name) == "health_check"
        ):
            path = ("extensions", extension_id)
            if not (extension_type := self._resolve_type(*path, models)):
                continue
            if extension_type == "health_check" and path not in self._used_ids:
                validator.add_notice(path, "not served, because it is not listed in service.extensions")
                continue
            config = self._validate_section(models[extension_type], raw_extensions[extension_id], path)
            if isinstance(config, HealthCheckConfig):
                self._health_checks[extension_id] = config
                validator.add_notice(path, config.format_notice())
            elif config:
                authenticators[extension_id] = config

    def _validate_section[Model: ConfigModel](
        self, model: type[Model], raw_value: object, path: KeyPath
    ) -> Model | None:
        """Translate and validate a section. Skip an unused component that needs an unsupported feature."""
        validator = self._validator
        override_count = len(validator.message_overrides)
        value = translate_section(validator, model, raw_value, path)
        rejected_auth_paths = [
            auth_path
            for auth_path, extension_id in self._iter_authenticators(path, value)
            if self._is_defined("extensions", extension_id)
            and extension_id not in validator.context.get("extensions", ())
            and extension_id not in self._health_checks
            and ("extensions", extension_id) not in self._built_in_ids
        ]
        validator.suppressed_paths.update(rejected_auth_paths)
        if path[0] != "service" and path not in self._used_ids:
            if rejected_auth_paths or len(validator.message_overrides) > override_count:
                validator.add_notice(path, "has unsupported settings, and is ignored because it is not used")
                return None
            if path[0] in COMPONENT_SECTIONS:
                validator.add_notice(path, _UNUSED_NOTICE)
        return validator.validate_section(model, value, path)

    def _load_components(self, section: str) -> None:
        """Import the class of each component in `section`, and validate the component's config."""
        entry_points_by_type: dict[str, EntryPoint] = {
            entry_point.name: entry_point
            for entry_point in self._entry_points.select(group=f"otelproc.{section}")
        }
        for component_id, raw_value in self._sections.get(section, {}).items():
            path = (section, component_id)
            if not (component_type := self._resolve_type(*path, entry_points_by_type)):
                continue
            entry_point = entry_points_by_type[component_type]
            try:
                component_class = entry_point.load()
            except (ImportError, AttributeError) as error:
                self._validator.add_error(path, f"cannot load {entry_point.value}: {error}")
                continue
            if config := self._validate_section(component_class.Config, raw_value, path):
                self._factories[section][component_id] = ComponentFactory(component_class, config)

    def _is_defined(self, section: str, component_id: str) -> bool:
        """Return whether a reference is correct, or might be after a reported error has been fixed."""
        return (
            section not in self._sections
            or component_id in self._sections[section]
            or (section, component_id) in self._misspelled_ids
            or (section in ("receivers", "exporters") and self._is_defined("connectors", component_id))
        )

    def _validate_reference(self, path: KeyPath, section: str, component_id: str) -> bool:
        """Return whether `component_id` is defined. If it is not, add an error at `path`."""
        if self._is_defined(section, component_id):
            return True
        advice = f"add it under '{section}:'"
        # The search is linear in the number of ids, so it is skipped for errors that are only counted.
        if self._sections[section] and self._validator.error_count < MAX_REPORTED_ERRORS:
            advice += f", or {suggest_key(component_id, self._sections[section])}"
        self._validator.add_error(path, f"{component_id!r} is not defined; {advice}")
        return False

    def _load_service(self) -> ServiceConfig | None:
        if "service" not in self._sections:
            return None
        raw_service = self._sections["service"]
        service = self._validate_section(ServiceConfig, raw_service, ("service",))
        for path, extension_id in iter_scalars(raw_service.get("extensions"), ("service", "extensions")):
            self._validate_reference(path, "extensions", extension_id)
        if service:
            self._validate_status_endpoints(service)
        if isinstance(raw_pipelines := raw_service.get("pipelines"), dict):
            pipeline_validator = PipelineValidator(
                self._validator, self._factories, self._built_in_ids, self._validate_reference
            )
            pipeline_validator.validate_pipelines(raw_pipelines)
        return service

    def _validate_status_endpoints(self, service: ServiceConfig) -> None:
        metrics_path = ("service", "telemetry", "metrics")
        if service.telemetry.metrics.model_fields_set:
            self._validator.add_notice(metrics_path, service.telemetry.metrics.format_notice())
        listeners: list[tuple[KeyPath, str]] = [
            *((("extensions", name), config.endpoint) for name, config in self._health_checks.items()),
            *((metrics_path, endpoint) for endpoint in service.telemetry.metrics.list_endpoints()),
        ]
        owners = {service.status.endpoint: "service.status"}
        for path, endpoint in listeners:
            if endpoint in owners:
                self._validator.add_error(path, f"{owners[endpoint]} also listens on {endpoint}; change one")
            owners[endpoint] = ".".join(map(str, path))

    def _remove_built_in_processors(self, service: ServiceConfig) -> ServiceConfig:
        """This is done after validation, so that errors give the list indices of the file."""
        pipelines = {}
        for pipeline_id, pipeline in service.pipelines.items():
            processors = tuple(filter(self._factories["processors"].__contains__, pipeline.processors))
            pipelines[pipeline_id] = pipeline.model_copy(update={"processors": processors})
        return service.model_copy(update={"pipelines": pipelines})
