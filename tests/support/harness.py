"""Runs components in the test process, with an injected clock and injected Slurm responses."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

from otelproc.component import Context
from otelproc.component.context import ServiceResources
from otelproc.otlp.decoder import MetricsDecoder
from otelproc.otlp.encoder import OtlpEncoder
from otelproc.processors.slurm import SlurmProcessor
from otelproc.reports import render
from otelproc.reports.model import Caller, ReportProvider
from otelproc.runtime.clock import Clock
from otelproc.service.extension_registry import ExtensionRegistry
from otelproc.service.ingest_queue import IngestQueue
from otelproc.service.pipeline import Pipeline
from otelproc.slurm.sources.cluster import ClusterJobSource
from otelproc.storage.checkpoint_store import CheckpointStore
from otelproc.telemetry.metrics import Telemetry
from support import fakes, otlp

BASE_TIME = 1_799_000_000


class StaticTransport:
    """A Slurm client that returns a fixed response body for each path."""

    api_version = 0

    def __init__(self, **bodies):
        self.bodies = bodies

    async def fetch_json(self, path):
        return self.bodies[path]


def convert_to_points(batches):
    encoder = OtlpEncoder(1 << 24)
    payloads = [payload for batch in batches for payload in encoder.add_batch(batch)]
    payloads += encoder.flush()
    return [point for payload in payloads for point in otlp.decode_points(payload.body)]


class RecordingSink:
    """Replaces an exporter's sending queue and records the batches."""

    has_capacity = True

    def __init__(self):
        self.exporter = SimpleNamespace(loop_marker="", run_timers=lambda now_ns: None)
        self.batches = []

    def export_batch(self, batch, arrival_ns):
        self.batches.append(batch)


class RaisingPipeline(Pipeline):
    """The pipeline catches the exceptions of components, but they must fail the test."""

    def _report_internal_error(self, dropped_count):
        raise


class ProcessorHarness:
    """A real pipeline that starts with the `slurm` processor, which `slurm_options` configures."""

    def __init__(self, directory, **slurm_options):
        self._directory = directory
        self._slurm_options = slurm_options
        self._runner = asyncio.Runner()
        self._processor_definitions = []
        self.nodes = [fakes.make_node("n1"), fakes.make_node("n2")]
        self.events = []
        self.now_seconds = BASE_TIME
        self._open_components()

    def add_processor(self, processor_class, name, **options):
        """Append a processor to the pipeline. `restart` creates it again."""
        self._processor_definitions.append((processor_class, name, options))
        self.processors.append(self.create_component(processor_class, name, **options))
        return self

    def get_report(self, name, restricted_to_user=None, **query):
        """Return the report as `--format json` prints it."""
        return json.loads(render.format_json(self.build_report(name, restricted_to_user, **query)))

    def build_report(self, name, restricted_to_user=None, **query):
        for component in (*self._registry.list_extensions(), *self._components):
            if isinstance(component, ReportProvider):
                handlers = component.get_report_handlers()
                if name in handlers:
                    return self.run(handlers[name](query, Caller(restricted_to_user)))
        raise LookupError(f"no component provides the report {name!r}")

    def make_clock(self):
        """Return a clock that reads `now_seconds`, which `poll_slurm` sets."""
        return Clock(
            lambda: otlp.to_nanoseconds(self.now_seconds),
            lambda: otlp.to_nanoseconds(self.now_seconds - BASE_TIME),
        )

    def _open_components(self):
        self.resources = ServiceResources(
            CheckpointStore(self._directory), Telemetry(), self.make_clock(), internal_logs={"logs": []}
        )
        self._decoder = MetricsDecoder()
        self._components = []
        self._queues = []
        self._sink = RecordingSink()
        options = {"metadata_source": "slurmctld", "root_path": str(self._directory), **self._slurm_options}
        self._registry = ExtensionRegistry(
            self.resources, {"slurm": SlurmProcessor.Config.model_validate(options)}
        )
        self.slurm_processor = self.create_component(SlurmProcessor, "slurm", **options)
        self.cluster, self.gpu_status = self._registry.list_extensions()
        self.poller = self.cluster.poller
        self.processors = [self.slurm_processor]
        for processor_class, name, processor_options in self._processor_definitions:
            self.processors.append(self.create_component(processor_class, name, **processor_options))
        self.pipeline = self.build_pipeline("metrics", self.processors)

    def build_pipeline(self, pipeline_id, processors):
        """Return a real `Pipeline`. It shares the list `processors`, so later additions take effect."""
        context = Context(self.resources, f"inbox {pipeline_id}", pipeline_id)
        self._queues.append(IngestQueue(pipeline_id, 1 << 20, context))
        return RaisingPipeline(self._queues[-1], processors, [self._sink], context)

    def create_component(self, component_class, name, pipeline_id="metrics", **options):
        async def create_in_event_loop():
            config = component_class.Config.model_validate(options)
            context = Context(self.resources, name, pipeline_id)
            return self._registry.create_component(component_class, config, context, ["slurm"])

        self._components.append(self._runner.run(create_in_event_loop()))
        return self._components[-1]

    def run(self, coroutine):
        return self._runner.run(coroutine)

    def commit_checkpoint(self):
        for component in (*self._registry.list_extensions(), *self._components):
            component.prepare_checkpoint()
        self.resources.checkpoint_store.stage_changes()
        self._runner.run(self.resources.checkpoint_store.commit_checkpoint([]))

    def _close_components(self):
        for component in self._components:
            self._runner.run(component.stop())
        for queue in self._queues:
            queue.close()
        self.resources.checkpoint_store.close()

    def restart(self):
        self.commit_checkpoint()
        self._close_components()
        self._open_components()
        assert not self.resources.checkpoint_store.was_corrupt

    def close(self):
        self._close_components()
        self._runner.close()

    def poll_slurm(self, time_seconds, *jobs, body=None, nodes=None):
        """Set the clock and apply a poll that lists `jobs`. `body` and `nodes` are raw responses."""
        transport = StaticTransport(
            jobs=body or json.dumps({"jobs": jobs}).encode(),
            nodes=nodes or json.dumps({"nodes": self.nodes}).encode(),
        )
        self.now_seconds = time_seconds
        self.resources.clock.mark_verified()
        source = ClusterJobSource(transport, lambda: otlp.to_nanoseconds(time_seconds))
        self.poller.apply_poll(self._runner.run(source.poll_jobs()))
        self.poller.failure = None

    def _collect_output(self, with_markers):
        """Return and clear the exported batches, and append the emitted log records to `events`."""
        log_requests = self.resources.internal_logs["logs"]
        self.events += [event for request in log_requests for event in otlp.decode_events(request.body)]
        log_requests.clear()
        batches = self._sink.batches
        self._sink.batches = []
        return [
            batch for batch in batches if with_markers or not batch.series_set.attribute_sets[0].is_superseded
        ]

    def decode(self, body):
        return list(self._decoder.decode(body))

    def process_metrics(
        self, metrics, resource=None, arrival_seconds=None, *, with_markers=False, pipeline=None
    ):
        """Pass `metrics`, a list of messages or an encoded request, through the pipeline.

        If `with_markers` is true, the result includes the stale markers for series whose labels changed.
        """
        self.arrival_ns = (
            otlp.to_nanoseconds(arrival_seconds)
            if arrival_seconds
            else self.poller.allocation_index.watermark_ns
        )
        body = metrics if isinstance(metrics, bytes) else otlp.encode_request(metrics, resource)
        (pipeline or self.pipeline).consume_request(body, 0, self.arrival_ns)
        return self._collect_output(with_markers)

    def send(self, metrics, resource=None, arrival_seconds=None):
        return convert_to_points(self.process_metrics(metrics, resource, arrival_seconds))

    def run_timers(self, time_seconds):
        return convert_to_points(self.collect_timer_batches(time_seconds))

    def collect_timer_batches(self, time_seconds, *, with_markers=False, pipeline=None):
        (pipeline or self.pipeline).run_timers(otlp.to_nanoseconds(time_seconds))
        return self._collect_output(with_markers)

    def get_output_labels(self, metric, resource=None):
        return self.send([metric], resource)[0].labels

    def get_gpu_jobs(self, time_seconds, host="n1", indices=range(8), **attributes):
        """Return the job ID label of each GPU, or its `gpu_state` label if it has no job."""
        points = self.send(otlp.make_gpu_gauges(time_seconds, host, indices, **attributes))
        return [
            point.labels.get("job_id", point.labels["gpu_state"])
            for point in points
            if point.name == otlp.POWER_METRIC
        ]

    def get_counts_by_label(self, name, label):
        """Return the positive sums of the internal metric `name`, grouped by the value of `label`."""
        counts = Counter()
        for line in self.resources.telemetry.render_metrics().splitlines():
            if line.startswith(f"otelproc_{name}{{") and f'{label}="' in line:
                label_value = line.partition(f'{label}="')[2].partition('"')[0]
                counts[label_value] += float(line.rpartition(" ")[2])
        del counts[""]
        return +counts
