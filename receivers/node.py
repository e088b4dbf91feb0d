"""The `node` receiver: InfiniBand and RoCE ports, PCIe links, file systems, and job CPU and memory usage."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from otelproc.component import Context
from otelproc.extensions.cluster_state import ClusterState
from otelproc.gpu.profiles import INVENTORY_METRIC
from otelproc.hardware import inventory, sysfs
from otelproc.hardware.scraper_runner import ScrapeFunction
from otelproc.otlp.metrics_builder import ScrapedSample
from otelproc.slurm import cgroups
from otelproc.slurm.local_host import get_local_node_name

from .scraper import ScraperReceiver, ScraperReceiverConfig


class NodeReceiverConfig(ScraperReceiverConfig):
    root_path: Path = Path("/")
    """The directory that contains the host's /sys, /proc and /dev. Set it when running in a container."""


class NodeReceiver(ScraperReceiver):
    Config = NodeReceiverConfig

    def __init__(
        self, config: NodeReceiverConfig, context: Context, clusters: Sequence[ClusterState]
    ) -> None:
        super().__init__(config, context)
        self._root = config.root_path
        self._clusters = clusters
        self._cgroup_finder = cgroups.JobCgroupFinder(get_local_node_name(), config.root_path)

    def _read_job_usage(self, job_ids_by_cgroup: Mapping[str, str], cluster_name: str) -> list[ScrapedSample]:
        samples = []
        for cgroup_name, directories in self._cgroup_finder.list_job_directories().items():
            job_id = cgroup_name if cgroup_name.isdigit() else job_ids_by_cgroup.get(cgroup_name)
            if not job_id:
                continue
            labels = {"job_id": job_id} | ({"slurm_cluster": cluster_name} if cluster_name else {})
            for name, value in dict(cgroups.read_cgroup_usage(directories)).items():
                is_counter = name.endswith("_total")
                samples.append(ScrapedSample(name, labels, value, is_counter))
        return samples

    def _read_inventory(self) -> list[ScrapedSample]:
        """A gateway joins these series with gres.conf to find the node's device order."""
        return [
            ScrapedSample(
                INVENTORY_METRIC,
                {
                    "gpu": str(gpu.index),
                    "gpu_uuid": gpu.uuid,
                    "pci_bus_id": gpu.pci_address,
                    "device_file": gpu.device_files[0],
                    "vendor": "nvidia" if gpu.device_files[0].startswith("nvidia") else "amd",
                },
                1,
            )
            for gpu in inventory.read_driver_gpus(self._root)
        ]

    def get_scrapers(self) -> Mapping[str, ScrapeFunction]:
        job_ids_by_cgroup = {
            cgroup_name: job_id
            for cluster in self._clusters
            for cgroup_name, job_id in cluster.get_local_job_ids().items()
        }
        # With several clusters, it is unknown to which of them this node belongs.
        cluster_name = self._clusters[0].poller.node_registry.cluster if len(self._clusters) == 1 else ""
        return {
            **sysfs.build_scrapers(self._root),
            "cgroups": lambda: self._read_job_usage(job_ids_by_cgroup, cluster_name),
            "inventory": self._read_inventory,
        }
