"""The public API for receivers, processors and exporters. Third-party components import only this module."""

from otelproc.component.base import (
    Component,
    DerivingProcessor,
    DirectExporter,
    Exporter,
    Lifecycle,
    Processor,
    QueuedExporter,
    Receiver,
)
from otelproc.component.context import Context, EventConfig, OverloadedError, RequestConsumer
from otelproc.component.errors import PermanentError, RetryableError, SplittableError
from otelproc.component.extension import Extension, ExtensionScope
from otelproc.component.http_export import post_request, raise_for_status
from otelproc.component.queue_config import QueueConfig, RetryConfig
from otelproc.otlp.encoder import Payload
from otelproc.otlp.events import Event
from otelproc.pdata.batch import (
    NO_RECORDED_VALUE,
    AttributeSet,
    Batch,
    DataType,
    Metric,
    Resource,
    SeriesSet,
    TimedBatch,
)
from otelproc.pdata.cache import CacheKey
from otelproc.settings.model import ConfigModel, Duration, PositiveDuration, SetupError
from otelproc.telemetry.diagnostic import Diagnostic
from otelproc.transport.address import Url
from otelproc.transport.config import ClientConfig
from otelproc.transport.http_client import HttpClient

__all__ = [
    "NO_RECORDED_VALUE",
    "AttributeSet",
    "Batch",
    "CacheKey",
    "ClientConfig",
    "Component",
    "ConfigModel",
    "Context",
    "DataType",
    "DerivingProcessor",
    "Diagnostic",
    "DirectExporter",
    "Duration",
    "Event",
    "EventConfig",
    "Exporter",
    "Extension",
    "ExtensionScope",
    "HttpClient",
    "Lifecycle",
    "Metric",
    "OverloadedError",
    "Payload",
    "PermanentError",
    "PositiveDuration",
    "Processor",
    "QueueConfig",
    "QueuedExporter",
    "Receiver",
    "RequestConsumer",
    "Resource",
    "RetryConfig",
    "RetryableError",
    "SeriesSet",
    "SetupError",
    "SplittableError",
    "TimedBatch",
    "Url",
    "post_request",
    "raise_for_status",
]
