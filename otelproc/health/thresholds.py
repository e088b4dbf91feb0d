"""The thresholds of the passive checks."""

from typing import Annotated

from pydantic import Field

from otelproc.settings.model import ConfigModel, Duration, PositiveDuration

_Ratio = Annotated[float, Field(gt=0, le=1)]


class HealthThresholds(ConfigModel):
    silent_after: PositiveDuration = 120
    """The `silent` check fails when a node has sent no GPU sample for this duration. If three of the node's
    collection intervals are longer, they apply instead, up to 30 minutes."""
    events_last: Duration = 3600
    """A finding for a link error or an application's XID stays active for this duration."""
    critical_xids: frozenset[int] = frozenset(
        (46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)
    )
    """These XID codes indicate a hardware fault and are critical. The finding stays active until the node
    boots or the XID gauge returns to 0, for at most a week."""
    harmless_xids: frozenset[int] = frozenset(
        (14, 37, 44, 45, 66, 92, 106, 107, 108, 141, 152, 153, 157, 160, 161)
    )
    """These XID codes are ignored. The defaults are those that require no action in NVIDIA's catalog. A code
    that is neither here nor in `critical_xids` is a warning."""
    correctable_errors: int = 50_000_000
    """The `ecc` check warns above this number of correctable ECC errors since the driver was loaded. A single
    uncorrectable error is always critical."""
    remapped_rows: int = 512
    """The `memory_repair` check warns when at least this many memory rows have been remapped because of
    uncorrectable errors."""
    retired_pages: int = 62
    """The `memory_repair` check is critical above this number of retired memory pages, summed over all
    causes. On AMD GPUs it only warns."""
    throttling_for: Duration = 120
    """The `throttling` check warns when a thermal or hardware slowdown has lasted for this duration."""
    warning_celsius: float | dict[str, float] = {"nvidia": 87, "amd": 100, "intel": 95}
    """The `temperature` check warns at or above this temperature, in °C. Give one number, or a map from
    vendor to number. On AMD GPUs it applies to the junction temperature."""
    critical_celsius: float | dict[str, float] = {"nvidia": 95, "amd": 108, "intel": 105}
    """The `temperature` check is critical at or above this temperature, in °C. Give one number, or a map from
    vendor to number."""
    pcie_width: int | None = None
    """A GPU's PCIe link with fewer than this many lanes is critical. If unset, the check warns when a link is
    narrower than it was in the last week, or than the links of the node's other GPUs of the same model."""
    pcie_replays_per_minute: int | None = None
    """The `pcie_replays` check warns above this number of replays per minute. The default is the lane count
    times the link speed in GT/s times 0.06, or 31 if both are unknown."""
    link_crc_errors_per_second: float = 100
    """NVLink CRC errors are critical at or above this rate per second, and a warning below it."""
    leftover_mib: float = 512
    """The `leftovers` check warns when a GPU that is not allocated to a job has more than this much memory
    in use, in MiB."""
    leftover_for: Duration = 120
    """The `leftovers` check warns only after an unallocated GPU has exceeded `leftover_mib`, or 5%
    utilization, for this duration."""
    infiniband_ports: tuple[str, ...] = ()
    """These InfiniBand ports, written like `mlx5_0:1`, must be active. Every port that was active in the last
    week must be active too."""
    infiniband_gbps: float | None = None
    """The `infiniband` check warns when an active port's rate is below this value, in Gb/s. The default is
    the port's highest rate in the last week."""
    disk_warning: _Ratio = 0.9
    """The `disk` check warns when at least this fraction of a file system's bytes or inodes is in use."""
    disk_critical: _Ratio = 0.98
    """The `disk` check is critical when at least this fraction is in use. A network file system or a tmpfs
    only causes a warning, unless it is mounted at / or /tmp."""
    mounts: tuple[str, ...] = ()
    """The `mounts` check is critical on a node that lacks one of these mount points."""
