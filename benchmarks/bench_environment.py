"""The environment of a measured program: a simulated Slurm, scrape targets, a sender and a backend."""

import asyncio
import functools
import gzip
import itertools
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import grpc
import loads
import programs
import trustme
from aiohttp import web
from backend import CountingBackend
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
from scenarios import Scenario
from slurm_server import run_slurm_server

from otelproc.demo.cluster import SimulatedCluster
from otelproc.otlp.signals import GRPC_METHODS

_RECONNECT_OPTIONS = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
"""gRPC's default backoff would add seconds to the measured duration of a restart."""


@dataclass
class BenchmarkEnvironment:
    scenario: Scenario
    cluster: SimulatedCluster
    ports: programs.Ports
    directory: Path
    backend: CountingBackend
    points_per_node: int
    measured_process: programs.MeasuredProcess | None = None
    requests: loads.RequestGenerator | None = None
    send_body: Callable[[bytes], Awaitable[object]] | None = None
    sent_count: int = 0
    """The number of points that were generated for the program's requests or scrapes."""

    def build_request(self, time_seconds: float) -> bytes:
        body, node_count = self.requests.build_request(time_seconds)
        self.sent_count += node_count * self.points_per_node
        return body

    async def iter_due_times(self, duration_seconds: float, points_per_second: float) -> AsyncIterator[float]:
        """Yield the time of each request when it is due. The caller must build one request for each."""
        start_seconds = time.time()
        initial_count = self.sent_count
        while (offset_seconds := (self.sent_count - initial_count) / points_per_second) < duration_seconds:
            await asyncio.sleep(start_seconds + offset_seconds - time.time())
            yield start_seconds + offset_seconds
        await asyncio.sleep(start_seconds + duration_seconds - time.time())

    async def send_load(self, duration_seconds: float, points_per_second: float) -> None:
        async for due_seconds in self.iter_due_times(duration_seconds, points_per_second):
            await self.send_body(self.build_request(due_seconds))

    async def wait_for_points(self, point_count: int, timeout_seconds: float) -> None:
        """Wait until the backend has `point_count` points, and raise DeliveryError unless all have a job."""
        backend = self.backend
        expected_count = point_count * self.scenario.samples_per_point
        deadline_seconds = time.monotonic() + timeout_seconds
        while backend.point_count < expected_count and time.monotonic() < deadline_seconds:
            await asyncio.sleep(0.05)
        if (
            not expected_count <= backend.point_count <= backend.attributed_count
            or backend.unattributed_count
        ):
            raise DeliveryError(
                f"expected {expected_count} points from {self.scenario.program}; "
                f"{backend.point_count} arrived, {backend.unattributed_count} with no job\n"
                + self.measured_process.log_path.read_text()[-2000:]
            )


class DeliveryError(Exception):
    """Points did not reach the backend before a timeout, or reached it without a job."""


async def _serve_targets(environment: BenchmarkEnvironment, stack: AsyncExitStack) -> None:
    scenario = environment.scenario
    templates_by_port = {
        programs.find_free_port(): itertools.cycle(templates)
        for templates in zip(*loads.build_rounds("exposition", scenario.nodes), strict=True)
    }

    async def handle_scrape(request: web.BaseRequest) -> web.Response:
        environment.sent_count += environment.points_per_node
        template = next(templates_by_port[request.url.port])
        if scenario.is_recording:  # A recording becomes a template, so it must keep the placeholders.
            template = template._replace(encode_energy=None)
        headers = {"Content-Encoding": "gzip", "Content-Type": "text/plain; version=0.0.4"}
        return web.Response(body=gzip.compress(template.render_body(time.time()), 1), headers=headers)

    runner = web.ServerRunner(web.Server(handle_scrape, access_log=None))
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    for port in templates_by_port:
        await web.TCPSite(runner, "127.0.0.1", port).start()
    environment.ports.targets = list(templates_by_port)


@functools.cache
def _record_collector_scrapes(node_count: int) -> loads.Rounds:
    """Return the requests that a real Collector sends after scraping the nodes."""
    scenario = Scenario(
        "otlp",
        "collector",
        receiver="scrape",
        nodes=node_count,
        points_per_second=200 * node_count,
        is_recording=True,
    )
    bodies_by_node: dict[bytes, list[bytes]] = {}

    async def record_bodies() -> None:
        async with start_environment(scenario) as environment:
            bodies = environment.backend.recorded_bodies
            while (
                len(bodies_by_node) < node_count or min(map(len, bodies_by_node.values())) < loads.ROUND_COUNT
            ):
                await asyncio.sleep(1)
                for body in bodies:
                    (resource,) = MetricsData.FromString(body).resource_metrics
                    bodies_by_node.setdefault(resource.resource.SerializeToString(), []).append(body)
                bodies.clear()

    asyncio.run(record_bodies())
    return [
        [
            loads.create_template(bodies[index], loads.read_timestamp_ns(bodies[index]), template.gpu_watts)
            for bodies, template in zip(bodies_by_node.values(), templates, strict=True)
        ]
        for index, templates in enumerate(loads.build_rounds("exposition", node_count))
    ]


def prepare_load(scenario: Scenario) -> loads.Rounds:
    """Return the cached rounds of `scenario`. The first call for a recorded load needs its own event loop."""
    if scenario.load == "collector":
        return _record_collector_scrapes(scenario.nodes)
    return loads.build_rounds(scenario.load, scenario.nodes, scenario.receiver == "json")


async def _create_sender(
    scenario: Scenario, port: int, authority: trustme.CA, stack: AsyncExitStack
) -> Callable:
    if scenario.receiver == "grpc":
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        address = f"127.0.0.1:{port}"
        channel = (
            grpc.aio.secure_channel(address, credentials)
            if scenario.tls
            else grpc.aio.insecure_channel(address, _RECONNECT_OPTIONS)
        )
        export = (await stack.enter_async_context(channel)).unary_unary(GRPC_METHODS[scenario.signal])
        return lambda body: export(body, compression=grpc.Compression.Gzip if scenario.gzip else None)
    media_subtype = "json" if scenario.receiver == "json" else "x-protobuf"
    headers = {"Content-Type": f"application/{media_subtype}"}
    if scenario.gzip:
        headers["Content-Encoding"] = "gzip"
    session = await stack.enter_async_context(aiohttp.ClientSession(headers=headers, raise_for_status=True))

    async def post_request(body: bytes) -> None:
        data = gzip.compress(body, 1) if scenario.gzip else body
        async with session.post(f"http://127.0.0.1:{port}/v1/{scenario.signal}", data=data) as response:
            await response.read()

    return post_request


@asynccontextmanager
async def start_environment(
    scenario: Scenario, *, is_padded: bool = True
) -> AsyncIterator[BenchmarkEnvironment]:
    """Start the program and its environment. `is_padded` is passed to `run_slurm_server`."""
    rounds = None if scenario.receiver == "scrape" else prepare_load(scenario)
    cluster = loads.create_cluster(scenario.load, scenario.nodes, scenario.run_seconds)
    authority = trustme.CA()
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ports = programs.Ports()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            directory / "server.pem"
        )
        backend = CountingBackend(
            "card_model" if scenario.load == "amd" else "modelName", record_bodies=scenario.is_recording
        )
        points_per_node = loads.count_points_per_node(scenario.load)
        environment = BenchmarkEnvironment(scenario, cluster, ports, directory, backend, points_per_node)
        if rounds:
            environment.requests = loads.RequestGenerator(rounds, scenario)
            environment.send_body = await _create_sender(scenario, ports.receiver, authority, stack)
        else:
            await _serve_targets(environment, stack)
        if scenario.program == "otelproc":
            stack.enter_context(run_slurm_server(cluster, ports.slurm, is_padded=is_padded))
        await backend.start(ports.http, ports.grpc)
        stack.push_async_callback(backend.stop)
        command, config = programs.CONFIGURE_FUNCTIONS[scenario.program](scenario, ports, directory)
        environment.measured_process = programs.MeasuredProcess(command, config, directory)
        stack.callback(environment.measured_process.stop)
        if rounds:
            await environment.measured_process.wait_until_listening(ports.receiver)
        yield environment
