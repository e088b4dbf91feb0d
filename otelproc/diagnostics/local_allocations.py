"""Attribute this node's samples to its current jobs, with the components of a node sidecar.

All state is in memory, so this works without a state directory and on a full disk.
"""

import asyncio
import os
import socket
import time
from collections.abc import Sequence

from otelproc.attribution.allocation_index import AllocationIndex
from otelproc.attribution.attributes import PointAttribution
from otelproc.attribution.attributor import JobAttributor
from otelproc.attribution.classifier import SeriesClassifier
from otelproc.attribution.cluster_poller import ClusterPoller
from otelproc.attribution.intervals import GpuAllocation
from otelproc.attribution.mapping.discovery import OrderDiscovery
from otelproc.attribution.mapping.mapper import GpuIndexMapper
from otelproc.attribution.node_resolver import NodeResolver
from otelproc.extensions import job_sources
from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.gpu.device import GpuDevice
from otelproc.gpu.extractors import build_metric_matcher
from otelproc.gpu.profiles import EXPORTER_PROFILES
from otelproc.otlp.decoder import MetricsDecoder
from otelproc.otlp.metrics_builder import MetricsBuilder, ScrapedSample
from otelproc.pdata.batch import Batch
from otelproc.runtime.tracked_map import InMemoryMap
from otelproc.slurm.node_registry import NodeRegistry


class LocalAllocations:
    def __init__(self, config: SlurmConfig) -> None:
        self.node_registry = NodeRegistry({})
        self._allocation_index = AllocationIndex()
        mapper = GpuIndexMapper(
            self.node_registry,
            self._allocation_index,
            InMemoryMap(),
            config.build_device_orders(),
            lambda node: self._poller.tracker.update_gpu_count(node),
        )
        source = job_sources.create_job_source(
            "slurmd", config, None, self._allocation_index, self.node_registry, mapper, {}, time.time_ns
        )
        self._runner = asyncio.Runner()
        self._poller: ClusterPoller = ClusterPoller(
            source, self._allocation_index, self.node_registry, config.min_job_age
        )
        # The first scan does not establish the state at its own start time, so a second one follows.
        self.refresh_allocations()
        self.refresh_allocations()
        self.node = source.local_node or ""
        self._runner.run(
            OrderDiscovery(mapper, self.node_registry, config.root_path).refresh_order(self.node)
        )
        self._decoder = MetricsDecoder()
        self._attributor = self._create_attributor(mapper)

    def _create_attributor(self, mapper: GpuIndexMapper) -> JobAttributor:
        # No job attributes are added to the labels: the checks read each point's PointAttribution.
        job_attributes = ()
        resolver = NodeResolver(self.node_registry, (), None, lambda: self.node)
        classifier = SeriesClassifier(resolver, EXPORTER_PROFILES, job_attributes, (), lambda *_: None)
        # The samples lack their real times, so their memory use must not be evidence for a device order.
        match_no_metric = build_metric_matcher({})
        return JobAttributor(
            self._allocation_index,
            self.node_registry,
            classifier,
            mapper,
            match_no_metric,
            job_attributes,
            "none",
            lambda attribution: None,
        )

    @property
    def last_error(self) -> str | None:
        return self._poller.failure or self._poller.source.failure

    def refresh_allocations(self) -> None:
        self._runner.run(self._poller.run_poll())

    def close(self) -> None:
        self._runner.run(self._poller.source.close())
        self._runner.close()

    def attribute_samples(self, samples: Sequence[ScrapedSample]) -> Batch | None:
        """Return `samples` as a batch with the allocations of the last poll, or None if there are no samples.

        The points are stamped at the allocation index's watermark, because any later time is unknown. Before
        the first successful poll, they are stamped just after it, so that every allocation is unknown.
        """
        time_ns = self._allocation_index.watermark_ns or 1
        # A new builder emits no stale markers. NodeResolver maps this `host.name` to the local node.
        payload = MetricsBuilder({"host.name": socket.gethostname()}).encode_samples(time_ns, samples)
        batch = next(self._decoder.decode(payload.body), None)
        return None if batch is None else self._attributor.attribute_batch(batch, time_ns).batch

    def find_available_devices(self, samples: Sequence[ScrapedSample]) -> set[GpuDevice]:
        """Return the devices in `samples` that were known to be available at the last poll."""
        batch = self.attribute_samples(samples)
        if batch is None:
            return set()
        attributions = [attribute_set.attribution for attribute_set in set(batch.series_set.attribute_sets)]
        return {
            attribution.device
            for attribution in attributions
            if isinstance(attribution, PointAttribution)
            and attribution.device
            and is_gpu_available(attribution.allocation)
        }


def is_gpu_available(allocation: GpuAllocation) -> bool:
    """Return whether the GPU is free or, in a job's prolog or epilog, wholly allocated to that job."""
    if allocation.state == "free":
        return True
    if os.environ.get("SLURM_SCRIPT_CONTEXT") not in ("prolog_slurmd", "epilog_slurmd"):
        return False
    shares = [(job_share.run.attributes.job_id, job_share.share) for job_share in allocation.job_shares]
    return shares == [(os.environ.get("SLURM_JOB_ID"), 1)]
