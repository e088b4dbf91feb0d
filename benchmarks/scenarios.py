"""The scenarios of the side-by-side benchmark, keyed by their row titles in docs/performance.md."""

from dataclasses import dataclass, replace
from pathlib import Path

ALL_PROCESSORS = ("gpu", "usage", "health")


@dataclass(frozen=True)
class Scenario:
    exporter: str = "prometheusremotewrite"
    program: str = "otelproc"
    """A key of programs.CONFIGURE_FUNCTIONS."""
    remote_write_2: bool = False
    receiver: str = "grpc"
    """One of grpc, http, json and scrape."""
    load: str = "dcgm"
    """A key of loads.REQUEST_BUILDERS, or "collector" for requests recorded from a real Collector."""
    nodes_per_request: int = 40
    gzip: bool = False
    tls: bool = False
    nodes: int = 1000
    points_per_second: int = 50_000
    disk_queue: bool = False
    """If true, enable the Collector's persistent queue. otelproc always uses a persistent queue."""
    processors: tuple[str, ...] = ALL_PROCESSORS
    """The processors that otelproc runs after `slurm`."""
    edits_attributes: bool = False
    """If true, both programs apply programs.RESOURCE_ACTIONS and programs.POINT_ACTIONS."""
    relabels: bool = False
    """If true, both programs scrape with programs.RELABEL_RULES and programs.EXTERNAL_LABELS."""
    run_seconds: tuple[int, int] = (86_000, 86_000)
    """Minimum and maximum duration of a simulated job."""
    cuts_scrapes: bool = False
    """If true, each request ends in the middle of a node's scrape, and the next one has the rest."""
    is_cold_start: bool = False
    """If true, measure from the start of the process, with no warm-up."""
    is_recording: bool = False
    """If true, the Collector has no processors, and the backend keeps its requests to be used as a load."""
    state_directory: Path | None = None
    """An existing state directory for otelproc. By default it starts with an empty one."""

    @property
    def signal(self) -> str:
        return self.load if self.load in ("logs", "traces") else "metrics"

    @property
    def samples_per_point(self) -> int:
        """Remote write has a series for each of a histogram's ten buckets, its sum and its count."""
        return 12 if (self.load, self.exporter) == ("histograms", "prometheusremotewrite") else 1

    def list_runs(self) -> tuple[Scenario, Scenario]:
        """Return this row's run and the Collector's, without the fields that do not affect each of them."""
        run = replace(self, is_cold_start=False)
        collector_run = replace(run, program="collector", processors=(), run_seconds=Scenario.run_seconds)
        return replace(run, disk_queue=False), collector_run


def _list_both_exporters(name: str, scenario: Scenario) -> dict[str, Scenario]:
    return {f"{name}, remote write": scenario, f"{name}, OTLP": replace(scenario, exporter="otlp")}


_NODE_SIZED = Scenario(nodes_per_request=1, gzip=True)
_SMALL_CLUSTER = Scenario(nodes=100, points_per_second=5000, nodes_per_request=5)
_SCRAPE = Scenario(receiver="scrape", nodes=250, points_per_second=10_000)
_RECORDS = Scenario("otlp", points_per_second=20_000, nodes=400, nodes_per_request=10)
SCENARIOS = {
    **_list_both_exporters("gateway", Scenario()),
    "gateway, remote write 2.0": Scenario(remote_write_2=True),
    **_list_both_exporters("gateway, slurm only", Scenario(processors=())),
    "gateway, resource and attributes, remote write": Scenario(edits_attributes=True),
    "gateway, OTLP, Collector's disk queue on": Scenario("otlp", disk_queue=True),
    **_list_both_exporters("node-sized", _NODE_SIZED),
    "node-sized, OTLP, grpcio alone": replace(_NODE_SIZED, exporter="otlp", program="grpcio"),
    "in by scrape, remote write": _SCRAPE,
    "in by scrape, relabeled, remote write": replace(_SCRAPE, relabels=True),
    "in by gzipped gRPC, remote write": Scenario(gzip=True),
    "in by gRPC with TLS, remote write": Scenario(tls=True),
    "in by HTTP, remote write": Scenario(receiver="http"),
    "in by gzipped HTTP, remote write": Scenario(receiver="http", gzip=True),
    "in by JSON, remote write": replace(_SMALL_CLUSTER, receiver="json"),
    "out by OTLP/HTTP": Scenario("otlphttp"),
    "out by /metrics": Scenario("prometheus", nodes=400, points_per_second=16_000),
    "logs, OTLP": replace(_RECORDS, load="logs"),
    "spans, OTLP": replace(_RECORDS, load="traces"),
    **_list_both_exporters("unseen: scrapes cut in two", Scenario(cuts_scrapes=True)),
    **_list_both_exporters("unseen: labels of different lengths", Scenario(load="uneven labels")),
    **_list_both_exporters("unseen: integer values", Scenario(load="integers")),
    **_list_both_exporters(
        "unseen: attributes that never repeat",
        replace(_SMALL_CLUSTER, load="unique", points_per_second=10_000),
    ),
    "unseen: AMD's exporter, remote write": Scenario(load="amd", points_per_second=22_400),
    "unseen: a real Collector's requests, remote write": Scenario(
        load="collector", nodes=240, points_per_second=24_000
    ),
    "unseen: the SDK's requests, remote write": Scenario(load="sdk", nodes=240, points_per_second=24_000),
    "unseen: histograms, OTLP": Scenario("otlp", load="histograms", nodes=400, points_per_second=20_000),
    "unseen: histograms, remote write": replace(_SMALL_CLUSTER, load="histograms"),
    "unseen: jobs of 10 to 60 s, remote write": Scenario(run_seconds=(10, 60)),
    "unseen: a cold start, remote write": Scenario(is_cold_start=True),
}
