"""The configuration of the `slurm` processor."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from otelproc.attribution.attributor import NodeMetricsMode
from otelproc.component import ClientConfig, Duration, PositiveDuration, Url
from otelproc.gpu.device_order import DeviceOrder
from otelproc.gpu.profiles import ExporterProfile
from otelproc.slurm import hostlist
from otelproc.slurm.model import JOB_ATTRIBUTES


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _validate_job_attribute(name: str) -> str:
    if name not in JOB_ATTRIBUTES:
        raise ValueError(f"must be one of {', '.join(JOB_ATTRIBUTES)}, got {name!r}")
    return name


def _validate_device_order(entries: tuple[str, ...]) -> tuple[str, ...]:
    return DeviceOrder(entries).entries


def _validate_hostlist(text: str) -> str:
    hostlist.expand_hosts(text)
    return text


Hostlist = Annotated[str, AfterValidator(_validate_hostlist)]


class SlurmConfig(ClientConfig):
    metadata_source: Literal["auto", "slurmrestd", "slurmctld", "slurmd", "files", "pyslurm", "nvml"] = "auto"
    """The source of job data. `auto` selects slurmrestd if `endpoint` is set, slurmd on a compute node,
    and slurmctld otherwise."""
    endpoint: Annotated[
        tuple[Url, ...], BeforeValidator(_wrap_string_in_list, json_schema_input_type=str | list[str])
    ] = ()
    """The address of slurmrestd, as a URL or unix:PATH. A list of addresses is tried in order."""
    user: Annotated[str, Field(pattern=r"^[!-~]+$")] | None = None
    """The name of the Slurm user to whom the slurmrestd token was issued."""
    token_file: Path | None = None
    """The file that contains the slurmrestd token: the bare token, the unmodified output of
    `scontrol token`, or a mounted Secret. By default the token is read from $SLURM_JWT."""
    timeout: PositiveDuration = 60
    """The maximum duration of one request to Slurm."""
    cache_duration: Annotated[Duration, AfterValidator(lambda seconds: seconds or 5)] = 5
    """The interval between polls of Slurm. 0 selects the default. The sources slurmd and files scan the
    node at least every 5 s."""
    max_wait: Duration | None = None
    """The maximum time for which samples wait for job data before they are forwarded with the state
    `unknown`. The default is 3m, or three poll intervals if that is longer."""
    min_job_age: PositiveDuration = 300
    """The time for which Slurm keeps a finished job in its job list (MinJobAge in slurm.conf). Set it if
    your cluster's value is shorter than the default."""
    attributes: tuple[Annotated[str, AfterValidator(_validate_job_attribute)], ...] = JOB_ATTRIBUTES
    """The job attributes to add to each point. If the list is empty, `gpu_state` is not added either."""
    node_metrics: NodeMetricsMode = "sole_job"
    """Selects when a point that names no GPU gets job attributes: if its node runs exactly one job
    (`sole_job`), for all of the node's jobs (`all_jobs`), or never (`none`)."""
    node: str | None = None
    """If set, all points are attributed to this node. Any of the node's names is accepted."""
    node_from: Annotated[
        tuple[str, ...], BeforeValidator(_wrap_string_in_list, json_schema_input_type=str | list[str])
    ] = ()
    """The point or resource attributes in which to look for the node's name before the built-in ones."""
    node_aliases: dict[str, str] = Field(default_factory=dict)
    """Maps host names that Slurm does not know to the names of their Slurm nodes."""
    device_order: dict[
        Hostlist, Annotated[tuple[str, ...], Field(min_length=1), AfterValidator(_validate_device_order)]
    ] = {}
    """Maps a hostlist to the devices of those nodes, in the order of Slurm's GPU indices.
    `otelproc gpus --device-order` prints this setting."""
    expect_all_nodes: bool = True
    """If true, `otelproc doctor` fails on a gateway when a GPU node that is in service sends no samples.
    Set it to false in a replica, which receives only some of the nodes."""
    dialects: dict[str, ExporterProfile] = {}
    """Additional exporter profiles, which specify the labels that identify a GPU. They are tried before
    the built-in profiles."""
    cluster: str | None = None
    """The name of the cluster in all series, log records and reports. The default is Slurm's ClusterName."""
    job_directory: Path = Path("/run/otelproc-jobs")
    """The directory to which the prolog hook writes job records, for the sources files and slurmd."""
    root_path: Path = Path("/")
    """The directory under which the host's /proc, /sys and /etc/slurm are mounted. Set it in a container."""
    query_slurmctld: bool | None = None
    """Selects the source as in GCM, if `metadata_source` is `auto` and `endpoint` is not set: true
    selects slurmctld, and false selects slurmd."""
    cache_filepath: str | None = None
    """This option is accepted for compatibility with GCM, and has no effect."""

    def build_device_orders(self) -> dict[str, DeviceOrder]:
        orders = {hosts: DeviceOrder(entries) for hosts, entries in self.device_order.items()}
        return {node: order for hosts, order in orders.items() for node in hostlist.expand_hosts(hosts)}

    @model_validator(mode="after")
    def _validate_endpoint(self) -> Self:
        if self.metadata_source == "slurmrestd" and not self.endpoint:
            raise ValueError("metadata_source slurmrestd needs `endpoint`; set it to the URL of slurmrestd")
        return self
