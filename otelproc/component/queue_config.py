"""The queue and retry options of a queued exporter."""

from typing import Literal

from pydantic import Field

from otelproc.settings.model import MIB, ConfigModel, Duration, PositiveDuration


class RetryConfig(ConfigModel):
    enabled: bool = True
    """If true, retry a request that fails with a temporary error, such as a timeout. If false, drop it."""
    initial_interval: PositiveDuration = 1
    """The delay before the first retry, in seconds or as a duration such as `500ms`."""
    multiplier: float = Field(1.5, ge=1, le=100)
    """The factor by which the delay grows after each retry, up to `max_interval`."""
    randomization_factor: float = Field(0.3, ge=0, lt=1)
    """The random jitter of each delay, as a fraction of it: 0.3 makes a delay up to 30% shorter or longer."""
    max_interval: PositiveDuration = 15
    """The maximum delay between retries before jitter is applied, in seconds or as a duration such as `1m`.
    If the backend requests a longer delay, that delay is used, up to one hour."""
    max_elapsed_time: Duration = 0
    """Drop a request that still fails this long after its first attempt, in seconds or as a duration such as
    `5m`. If 0, retry without a time limit."""


class SendingQueueConfig(ConfigModel):
    sizer: Literal["bytes"] = "bytes"
    """The unit of `queue_size`. Unless this is set to `bytes`, `queue_size` has no effect, because the
    OpenTelemetry Collector counts requests by default."""
    queue_size: int = Field(1024 * MIB, ge=4096)
    """The capacity of the queue, in compressed bytes on disk. While the queue is full, the pipelines that
    use this exporter pause; no queued data is dropped."""


class QueueConfig(ConfigModel):
    sending_queue: SendingQueueConfig = Field(default_factory=SendingQueueConfig)
    """The disk queue that stores requests until the backend accepts them, also across restarts."""
    retry_on_failure: RetryConfig = Field(default_factory=RetryConfig)
    """The exponential backoff with which failed requests are retried."""
    max_refused_bytes: int = Field(1024 * MIB, ge=4096)
    """The disk space, in bytes, for requests that the backend refused permanently. They are kept for
    `otelproc resend`. When the limit is exceeded, the oldest requests are deleted."""
