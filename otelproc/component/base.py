"""The base classes of receivers, processors and exporters.

A component's state is checkpointed if it is stored in a map from `context.open_persistent_map` or written
with `context.checkpoint_store.stage_statement`. After a crash, that state and the queues are restored from
the same checkpoint. All timestamps are nanoseconds since the Unix epoch, from `context.clock`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from otelproc.component.context import Context
from otelproc.otlp.encoder import Payload
from otelproc.pdata.batch import Batch, TimedBatch
from otelproc.settings.model import ConfigModel
from otelproc.telemetry.diagnostic import Diagnostic


class Lifecycle:
    """The lifecycle hooks of components and extensions. Queues use all except `start` and `stop`."""

    async def start(self) -> None:
        """Acquire resources such as ports. Raise SetupError for a problem that the operator must fix."""

    async def run(self) -> None:
        """Run background work. The task is cancelled before `stop` is called."""

    async def stop(self) -> None:
        """Release resources. This is called even if `start` failed or was never called."""

    def prepare_checkpoint(self) -> None:
        """Stage any state that is not written when it changes. This is called before each checkpoint."""

    def get_diagnostics(self) -> Iterable[Diagnostic]:
        """Return the diagnostics that `otelproc doctor` reports for this component."""
        return ()


class Component(Lifecycle):
    Config: ClassVar[type[ConfigModel]] = ConfigModel
    """The model that validates the component's section of the config file."""
    signals: ClassVar[Sequence[str]] = ("metrics",)
    """The signals that the component supports."""
    required_processors: ClassVar[Sequence[str]] = ()
    """The processor types that the component depends on. They must precede a processor in its pipeline."""

    def __init__(self, config: Any, context: Context) -> None:
        """`config` is an instance of `Config`. Additional parameters receive extensions by their type."""

    @classmethod
    def validate_pipeline_usage(cls, config: Any, signal: str, processors: Mapping[str, ConfigModel]) -> None:
        """Raise SetupError if the component cannot be used with `config` in a pipeline of `signal`.

        `processors` maps the id of each processor that any pipeline uses to its config.
        """


class Receiver(Component):
    """A source of data. One instance serves all the pipelines that list the receiver."""

    @classmethod
    def get_processor_ids(cls, config: Any) -> Sequence[str]:
        """Return the ids of the processors whose extensions are passed to the receiver's constructor."""
        return ()


class Processor(Component):
    """A transformation of batches. Each pipeline has its own instance, and no method may block."""

    forwards_on_error: ClassVar[bool] = True
    """If true, a batch for which `process_batch` raises is forwarded unchanged. Otherwise it is dropped."""

    def is_ready(self, arrival_ns: int, get_newest_time_ns: Callable[[], int]) -> bool:
        """Return whether the next request in the ingest queue, received at `arrival_ns`, can be processed.

        `get_newest_time_ns` returns the newest timestamp in that request.
        """
        return True

    def prepare_batches(self, batches: Sequence[TimedBatch]) -> Iterable[TimedBatch]:
        """Yield `batches` in order, each after any work that is cheaper for many batches at once.

        `process_batch` is called for each batch before the next one is requested. This must not raise.
        """
        return batches

    def process_batch(self, batch: Batch, arrival_ns: int) -> Iterable[Batch]:
        """Return the batches to forward in place of `batch`, which was received at `arrival_ns`."""
        raise NotImplementedError

    def run_timers(self, now_ns: int) -> Iterable[Batch]:
        """Run periodic work, and return the batches that it generates.

        This is called about once per second, after every request received before `now_ns` was processed.
        """
        return ()


class DerivingProcessor(Processor):
    """A processor that forwards its input unchanged, and derives batches from those of many nodes at once."""

    def derive_batches(self, batches: Sequence[TimedBatch]) -> Iterable[TimedBatch]:
        """Return the batches to forward in addition to `batches`. This is called instead of `process_batch`.

        If it raises, it is called again for each batch alone, so that one bad batch affects no other.
        """
        raise NotImplementedError


class Exporter(Component):
    """A destination of data. Each signal has its own instance."""

    loop_marker = ""
    """The attribute key that marks the exporter's output, if a Collector could send that output back."""

    def run_timers(self, now_ns: int) -> None:
        """Run periodic work, on the same schedule as `Processor.run_timers`."""


class DirectExporter(Exporter):
    """An exporter without a sending queue, for destinations that are always available."""

    def export_batch(self, batch: Batch, arrival_ns: int) -> int:
        """Export `batch`, and return the number of points that were accepted."""
        raise NotImplementedError


class QueuedExporter(Exporter):
    """An exporter that encodes requests into a disk queue and sends them from it.

    Its `Config` must extend QueueConfig.
    """

    def encode(self, batch: Batch, arrival_ns: int) -> Iterable[Payload]:
        """Encode `batch`, and return the complete requests. The remainder may be buffered until `flush`."""
        raise NotImplementedError

    def flush(self) -> Iterable[Payload]:
        """Return requests for all buffered points. This is called before each checkpoint."""
        raise NotImplementedError

    async def send(self, payload: Payload) -> None:
        """Make one attempt to send `payload`. The sending queue implements retries for all exporters.

        On failure, raise RetryableError, SplittableError or PermanentError.
        """
        raise NotImplementedError

    def is_independent(self, payload: Payload) -> bool:
        """Return whether `payload` may be sent while the three requests before it are in flight."""
        return False

    def split_payload(self, payload: Payload) -> Sequence[Payload]:
        """Split `payload` into smaller requests, so that the points that the backend refuses are isolated."""
        raise NotImplementedError
