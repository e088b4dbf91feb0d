"""Create the job source that the config selects."""

import shutil
from collections.abc import Callable, MutableMapping

from otelproc.attribution.allocation_index import AllocationIndex
from otelproc.attribution.mapping.mapper import GpuIndexMapper
from otelproc.component import HttpClient
from otelproc.extensions.cluster_config import SlurmConfig
from otelproc.slurm import local_host
from otelproc.slurm.clients.job_lookup import CommandLookupClient, JobLookupClient, RestLookupClient
from otelproc.slurm.clients.pyslurm import PyslurmClient
from otelproc.slurm.clients.slurmctld import SlurmctldClient
from otelproc.slurm.clients.slurmrestd import SlurmrestdClient
from otelproc.slurm.conf_files import get_setting, read_optional_conf
from otelproc.slurm.model import SlurmNode
from otelproc.slurm.node_registry import NodeRegistry
from otelproc.slurm.rate_limit import read_rate_limit
from otelproc.slurm.sources.cluster import ClusterJobSource
from otelproc.slurm.sources.local import LocalJobSource
from otelproc.slurm.sources.local_node import LocalNode
from otelproc.slurm.sources.scanner import LocalJobScanner


def get_source_type(config: SlurmConfig) -> str:
    if config.metadata_source != "auto":
        return "slurmd" if config.metadata_source == "nvml" else config.metadata_source
    if config.endpoint:
        return "slurmrestd"
    if config.query_slurmctld is not None:
        return "slurmctld" if config.query_slurmctld else "slurmd"
    return "slurmd" if local_host.find_configured_node_name() else "slurmctld"


def create_slurmrestd_client(config: SlurmConfig) -> SlurmrestdClient:
    return SlurmrestdClient(
        [HttpClient(url, config) for url in config.endpoint], config.user, config.token_file
    )


def create_job_source(
    source_type: str,
    config: SlurmConfig,
    rest_client: SlurmrestdClient | None,
    allocation_index: AllocationIndex,
    node_registry: NodeRegistry,
    mapper: GpuIndexMapper,
    job_ids: MutableMapping[str, str],
    read_time_ns: Callable[[], int],
) -> ClusterJobSource | LocalJobSource:
    """Create the source of type `source_type`, which is a result of `get_source_type`."""
    rate_limit = read_rate_limit(config.root_path)
    if source_type not in ("slurmd", "files"):
        client_class = PyslurmClient if source_type == "pyslurm" else SlurmctldClient
        return ClusterJobSource(rest_client or client_class(config.timeout), read_time_ns, rate_limit)
    host = config.node or local_host.get_local_node_name()
    files_only = source_type == "files"
    node_name = node_registry.find_node_name(host)
    if node_name is None:
        node_name = host
        node_registry.replace_nodes([SlurmNode(node_name)])
    lookup_client: JobLookupClient | None
    if rest_client:
        lookup_client = RestLookupClient(rest_client)
    elif files_only and not shutil.which("scontrol"):
        lookup_client = None
    else:
        lookup_client = CommandLookupClient(config.timeout)
    prolog_flags = get_setting(read_optional_conf(config.root_path, "slurm.conf"), "prologflags").lower()
    # X11 and RunInJob imply Contain.
    has_contain_flag = any(flag in prolog_flags for flag in ("contain", "x11", "runinjob"))
    node = LocalNode(
        host,
        node_registry.nodes[node_name],
        rate_limit,
        has_full_job_visibility=files_only or has_contain_flag,
    )
    scanner = LocalJobScanner(
        node_name,
        lambda: mapper.get_order(node.name),
        config.job_directory,
        config.root_path,
        allocation_index.watermark_ns,
        files_only=files_only,
    )
    running_jobs = allocation_index.list_running_jobs(node_name)
    return LocalJobSource(node, scanner.scan_jobs, lookup_client, running_jobs, job_ids, read_time_ns)
