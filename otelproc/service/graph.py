"""Build the components, extensions and queues that a config describes, and connect them."""

from collections.abc import Iterator
from urllib.parse import unquote

from otelproc.component import (
    Context,
    DirectExporter,
    EventConfig,
    Extension,
    Lifecycle,
    QueueConfig,
    QueuedExporter,
)
from otelproc.component.context import ServiceResources
from otelproc.runtime.logs import log
from otelproc.service.config import RootConfig, get_pipeline_signal
from otelproc.service.extension_registry import ExtensionRegistry
from otelproc.service.ingest_queue import FanoutConsumer, IngestQueue
from otelproc.service.pipeline import DirectExporterAdapter, Pipeline
from otelproc.service.renames import INGEST_QUEUE_ID
from otelproc.service.sending_queue import SendingQueue
from otelproc.storage.disk_queue import has_backlog
from otelproc.telemetry.diagnostic import Diagnostic


class ComponentGraph:
    """The components and queues of a service.

    `build_components` fills the attributes incrementally, so that if it raises, the caller can close the
    objects that were already created.
    """

    def __init__(self, config: RootConfig, resources: ServiceResources) -> None:
        self._config = config
        self._resources = resources
        processor_configs = {
            processor_id: factory.config for processor_id, factory in config.processors.items()
        }
        self._registry = ExtensionRegistry(resources, processor_configs)
        self._sinks: dict[tuple[str, str], SendingQueue | DirectExporterAdapter] = {}
        self.receivers: list[Lifecycle] = []
        self.processors_and_exporters: list[Lifecycle] = []
        self.ingest_queues: dict[str, IngestQueue] = {}
        self.sending_queues: list[SendingQueue] = []
        self.pipelines: dict[str, Pipeline] = {}

    @property
    def extensions(self) -> list[Extension]:
        return self._registry.list_extensions()

    @property
    def components(self) -> list[Lifecycle]:
        return [*self.extensions, *self.processors_and_exporters, *self.receivers]

    @property
    def queues(self) -> list[IngestQueue | SendingQueue]:
        return [*self.ingest_queues.values(), *self.sending_queues]

    def build_components(self) -> None:
        pipeline_configs = self._config.service.pipelines
        for pipeline_id in pipeline_configs:
            context = Context(self._resources, f"{INGEST_QUEUE_ID} {pipeline_id}")
            self.ingest_queues[pipeline_id] = IngestQueue(
                pipeline_id, self._config.service.inbox_size, context
            )
        for pipeline_id in pipeline_configs:
            self._build_pipeline(pipeline_id)
        for pipeline_id in pipeline_configs:
            self._connect_log_pipelines(pipeline_id)
        receiver_ids = (
            receiver_id for pipeline in pipeline_configs.values() for receiver_id in pipeline.receivers
        )
        for receiver_id in dict.fromkeys(receiver_ids):
            self._build_receiver(receiver_id)
        self._warn_of_orphaned_queues()

    def iter_diagnostics(self) -> Iterator[Diagnostic]:
        for component in (*self.components, *self.queues):
            yield from component.get_diagnostics()
        yield from self._resources.losses.iter_diagnostics()
        yield from self._resources.checkpoint_store.iter_diagnostics()

    def _build_pipeline(self, pipeline_id: str) -> None:
        pipeline_config = self._config.service.pipelines[pipeline_id]
        sinks = [
            self._get_or_build_sink(exporter_id, get_pipeline_signal(pipeline_id))
            for exporter_id in pipeline_config.exporters
        ]
        processors = []
        for processor_id in pipeline_config.processors:
            factory = self._config.processors[processor_id]
            context = Context(self._resources, processor_id, pipeline_id)
            candidate_ids = [processor_id, *pipeline_config.processors]
            processor = self._registry.create_component(
                factory.component_class, factory.config, context, candidate_ids
            )
            processors.append(processor)
        self.processors_and_exporters += processors
        context = Context(self._resources, f"{INGEST_QUEUE_ID} {pipeline_id}", pipeline_id)
        self.pipelines[pipeline_id] = Pipeline(self.ingest_queues[pipeline_id], processors, sinks, context)

    def _connect_log_pipelines(self, pipeline_id: str) -> None:
        """Link a pipeline to the logs pipelines that its processors emit to, so that backpressure applies."""
        processor_ids = self._config.service.pipelines[pipeline_id].processors
        configs = [self._config.processors[processor_id].config for processor_id in processor_ids]
        target_ids = {config.logs_to or "logs" for config in configs if isinstance(config, EventConfig)}
        self.pipelines[pipeline_id].log_pipelines = [
            self.pipelines[target_id]
            for target_id in target_ids - {pipeline_id}
            if target_id in self.pipelines
        ]

    def _build_receiver(self, receiver_id: str) -> None:
        context = Context(self._resources, receiver_id, is_receiver=True)
        queues_by_signal: dict[str, list[IngestQueue]] = {}
        for pipeline_id, pipeline_config in self._config.service.pipelines.items():
            if receiver_id in pipeline_config.receivers:
                signal_queues = queues_by_signal.setdefault(get_pipeline_signal(pipeline_id), [])
                signal_queues.append(self.ingest_queues[pipeline_id])
        for signal_name, queues in queues_by_signal.items():
            context.consumers[signal_name] = FanoutConsumer(queues, context)
        context.increment_counter("accepted_points_total", 0)
        factory = self._config.receivers[receiver_id]
        processor_ids = factory.component_class.get_processor_ids(factory.config)
        self.receivers.append(
            self._registry.create_component(factory.component_class, factory.config, context, processor_ids)
        )

    def _get_or_build_sink(self, exporter_id: str, signal_name: str) -> SendingQueue | DirectExporterAdapter:
        """Return the exporter's sink, which all pipelines of the signal share. Create it on first use."""
        key = (exporter_id, signal_name)
        if key not in self._sinks:
            self._sinks[key] = self._build_sink(Context(self._resources, exporter_id, signal_name))
        return self._sinks[key]

    def _build_sink(self, context: Context) -> SendingQueue | DirectExporterAdapter:
        factory = self._config.exporters[context.id]
        exporter = self._registry.create_component(factory.component_class, factory.config, context, ())
        self.processors_and_exporters.append(exporter)
        if isinstance(exporter, DirectExporter):
            return DirectExporterAdapter(exporter, context)
        assert isinstance(exporter, QueuedExporter)
        assert isinstance(factory.config, QueueConfig)
        will_replay = not any(queue.is_ahead_of_checkpoint for queue in self.ingest_queues.values())
        sending_queue = SendingQueue(exporter, factory.config, context, will_replay=will_replay)
        self.sending_queues.append(sending_queue)
        return sending_queue

    def _warn_of_orphaned_queues(self) -> None:
        used_directories = {queue.queue.directory for queue in self.queues}
        queues_directory = self._resources.checkpoint_store.directory / "queues"
        for directory in set(queues_directory.glob("*/")) - used_directories:
            if has_backlog(directory):
                # The rate limiter distinguishes messages by `node`; otherwise it would log only one queue.
                log.warning(
                    "found an orphaned queue whose id is not in the config; "
                    "restore the id to send its data, or delete the directory",
                    node=unquote(directory.name),
                    directory=str(directory),
                )
