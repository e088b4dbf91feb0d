"""The status server's liveness, readiness and metrics endpoints."""

import json
import time
from collections.abc import Mapping, Sequence

from aiohttp import web

from otelproc.prometheus.text_format import CONTENT_TYPE
from otelproc.service.collector_models import HealthCheckConfig
from otelproc.service.config import RootConfig
from otelproc.service.ingest_queue import IngestQueue
from otelproc.service.scheduler import PipelineScheduler
from otelproc.telemetry.metrics import Telemetry
from otelproc.transport.config import ServerConfig
from otelproc.transport.http_server import HttpHandler, HttpServer

HEALTH_CHECK_PATHS = ("/healthz", "/readyz")
"""These paths require no credentials, because their responses contain no telemetry data."""
_LIVENESS_TIMEOUT_SECONDS = 120


def is_alive(scheduler: PipelineScheduler) -> bool:
    return time.monotonic() - scheduler.last_cycle_start_seconds < _LIVENESS_TIMEOUT_SECONDS


def _build_probe_response(failure_reason: str | None) -> web.Response:
    if failure_reason:
        return web.Response(status=503, text=f"{failure_reason}\n")
    return web.Response(text="ok\n")


def build_status_routes(
    scheduler: PipelineScheduler, ingest_queues: Sequence[IngestQueue], telemetry: Telemetry
) -> dict[tuple[str, str], HttpHandler]:
    async def handle_liveness(_: web.BaseRequest) -> web.Response:
        if is_alive(scheduler):
            return _build_probe_response(None)
        return _build_probe_response(f"no pipeline cycle has started for {_LIVENESS_TIMEOUT_SECONDS} s")

    async def handle_readiness(_: web.BaseRequest) -> web.Response:
        for queue in ingest_queues:
            if overload_reason := queue.find_overload_reason():
                return _build_probe_response(overload_reason)
        return _build_probe_response(None)

    async def handle_metrics(_: web.BaseRequest) -> web.Response:
        return web.Response(body=telemetry.render_metrics().encode(), headers={"Content-Type": CONTENT_TYPE})

    return {
        ("GET", "/healthz"): handle_liveness,
        ("GET", "/readyz"): handle_readiness,
        ("GET", "/metrics"): handle_metrics,
    }


def _build_health_check_server(config: HealthCheckConfig, handle_liveness: HttpHandler) -> HttpServer:
    # Sites use this as a liveness probe. Like the Collector's, it must not fail while a backend is down.
    async def handle_probe(request: web.Request) -> web.Response:
        status = (await handle_liveness(request)).status
        is_healthy = status == web.HTTPOk.status_code
        if bodies := config.response_body:
            return web.Response(status=status, text=bodies.healthy if is_healthy else bodies.unhealthy)
        body = {"status": "Server available" if is_healthy else "Server not available"}
        return web.json_response(text=json.dumps(body, separators=(",", ":")), status=status)

    # In Go's ServeMux, a pattern that ends with a slash matches every path below it.
    pattern = config.path + "{suffix:.*}" if config.path.endswith("/") else config.path
    return HttpServer(config, {("*", pattern): handle_probe})


def build_extra_servers(
    config: RootConfig, status_routes: Mapping[tuple[str, str], HttpHandler]
) -> list[HttpServer]:
    """Return the unstarted servers for a Collector's `health_check` and telemetry addresses.

    Each serves one route, so that reports are available only on `service.status`.
    """
    servers = [
        _build_health_check_server(health_check, status_routes["GET", "/healthz"])
        for health_check in config.health_checks
    ]
    metrics_routes = {("GET", "/metrics"): status_routes["GET", "/metrics"]}
    for endpoint in config.service.telemetry.metrics.list_endpoints():
        servers.append(HttpServer(ServerConfig(endpoint=endpoint), metrics_routes))
    return servers
