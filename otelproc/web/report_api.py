"""The report API at /api/v1/NAME. It authenticates callers, and restricts regular users to their own jobs."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web

from otelproc.reports.long_report import LongReport
from otelproc.reports.model import (
    Caller,
    Column,
    CommandHandler,
    CommandProvider,
    QueryError,
    Report,
    ReportHandler,
    ReportProvider,
)
from otelproc.service.config import RootConfig, StatusConfig, get_component_type
from otelproc.service.graph import ComponentGraph
from otelproc.settings.model import MIB
from otelproc.telemetry.diagnostic import Diagnostic
from otelproc.transport.http_server import HttpHandler
from otelproc.web.authentication import CallerAuthenticator
from otelproc.web.job_links import JobLinkSigner
from otelproc.web.page_routes import build_page_routes
from otelproc.web.resend import build_resend_handler
from otelproc.web.restriction import Restriction, mark_restricted, resolve_restriction

if TYPE_CHECKING:
    from otelproc.web.coordinators import CoordinatorDirectory

MAX_COMMAND_BODY_BYTES = 64 * MIB
_LEVEL_ORDER = ("problem", "warning", "ok")
_MAX_CONCURRENT_REPORTS = 3
_MAX_PENDING_REPORTS = 256


def build_doctor_handler(get_diagnostics: Callable[[], Iterable[Diagnostic]]) -> ReportHandler:
    """Return the handler of the `doctor` report, which lists distinct diagnostics, most severe first."""

    async def build_report(query: Mapping[str, str], caller: Caller) -> Report:
        diagnostics = list(dict.fromkeys(get_diagnostics()))
        diagnostics.sort(key=lambda diagnostic: _LEVEL_ORDER.index(diagnostic.level))
        rows = []
        for diagnostic in diagnostics:
            message = diagnostic.message
            if diagnostic.detail and caller.restricted_to_user is None:
                message = f"{message} {diagnostic.detail}"
            rows.append({"level": diagnostic.level, "topic": diagnostic.topic, "finding": message})
        columns = [Column("level", "Level"), Column("topic", "Topic"), Column("finding", "Finding")]
        return Report(columns, rows)

    return build_report


class ReportApi:
    def __init__(
        self,
        config: StatusConfig,
        report_handlers: Mapping[str, ReportHandler],
        command_handlers: Mapping[str, CommandHandler],
        coordinators: CoordinatorDirectory | None = None,
        state_directory: Path | None = None,
    ) -> None:
        """`state_directory` stores the key of the signed links. Without it, there are no links."""
        self._authenticator = CallerAuthenticator(config)
        self._coordinators = coordinators
        self._report_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REPORTS)
        self._pending_report_count = 0
        """The number of reports that are running or waiting for the semaphore."""
        self._report_handlers = dict(report_handlers)
        self._link_signer: JobLinkSigner | None = None
        if state_directory and "job" in report_handlers:
            self._link_signer = JobLinkSigner(config, state_directory, report_handlers["job"])
            self._report_handlers["link"] = self._link_signer.build_link_report
        self.routes: dict[tuple[str, str], HttpHandler] = {
            ("GET", f"/api/v1/{name}"): partial(self._handle_report, name) for name in self._report_handlers
        }
        for name, command_handler in command_handlers.items():
            self.routes["POST", f"/api/v1/{name}"] = partial(self._handle_command, name, command_handler)

    async def authenticate_page_request(self, request: web.Request) -> Caller:
        """Identify the user of a browser. Raise an HTTP error whose text is meant for that user."""
        token = request.query.get("token")
        if token is None or not self._link_signer:
            return await self._authenticator.authenticate_caller(request, is_read_only=True)
        link = self._link_signer.verify_token(token)
        if request.path != f"/jobs/{link.job}":
            raise web.HTTPForbidden(text=f"this link opens only the page of job {link.job}\n")
        return Caller(link.viewer, linked_job=link.job, link_token=token)

    async def build_report(self, name: str, parameters: Mapping[str, str], caller: Caller) -> Report:
        """Build the report `name` with the rights of `caller`.

        Raise QueryError for an invalid query, and HTTPTooManyRequests if too many reports are pending.
        """
        if caller.linked_job is None:
            report, restriction = await self._run_handler(name, parameters, caller)
            if restriction and name != "link":
                mark_restricted(report, name, restriction)
            return report
        if not self._link_signer or (name, parameters.get("job")) != ("job", caller.linked_job):
            raise QueryError(f"this link opens only the page of job {caller.linked_job}")
        link = self._link_signer.verify_token(caller.link_token)
        report, _ = await self._run_handler(name, link.restrict_parameters(parameters), caller)
        if not link.matches_report(report):
            raise QueryError(f"the ID {link.job} no longer denotes the job for which this link was created")
        return report

    async def _run_handler(
        self, name: str, parameters: Mapping[str, str], caller: Caller
    ) -> tuple[Report, Restriction | None]:
        handler = self._report_handlers.get(name)
        if handler is None:
            raise QueryError(f"no component in this service's config provides the report {name!r}")
        if self._pending_report_count >= _MAX_PENDING_REPORTS:
            message = f"{_MAX_PENDING_REPORTS} report requests are already pending; retry later\n"
            raise web.HTTPTooManyRequests(text=message)
        parameters = dict(parameters)  # The access check and the handler must use the same values.
        restriction: Restriction | None = None
        self._pending_report_count += 1
        try:
            if caller.restricted_to_user is not None:
                restriction = await resolve_restriction(
                    self._coordinators, caller.restricted_to_user, name, parameters.get("cluster", "")
                )
                caller = restriction.caller
            async with self._report_semaphore:
                await asyncio.sleep(0.001)  # Yield the event loop to the receivers between two reports.
                return await handler(parameters, caller), restriction
        finally:
            self._pending_report_count -= 1

    async def _handle_report(self, name: str, request: web.Request) -> web.StreamResponse:
        caller = await self._authenticator.authenticate_caller(request, is_read_only=True)
        try:
            report = await self.build_report(name, request.query, caller)
        except QueryError as error:
            return web.Response(status=400, text=f"{error}\n")
        return await _send_report(request, report)

    async def _handle_command(
        self, name: str, handler: CommandHandler, request: web.Request
    ) -> web.StreamResponse:
        caller = await self._authenticator.authenticate_caller(request, is_read_only=False)
        # Rejecting the Origin header prevents cross-site request forgery: browsers add it to every POST.
        if caller.restricted_to_user is not None or "Origin" in request.headers:
            return web.Response(status=403, text=f"only root, otelproc's user and `admins` may run {name}\n")
        try:
            body = await request.clone(client_max_size=MAX_COMMAND_BODY_BYTES).read()
            report = await handler(request.query, body)
        except web.HTTPRequestEntityTooLarge:
            message = f"the request body exceeds the limit of {MAX_COMMAND_BODY_BYTES // MIB} MiB\n"
            return web.Response(status=413, text=message)
        except QueryError as error:
            return web.Response(status=400, text=f"{error}\n")
        return await _send_report(request, report)


def _create_coordinator_directory(config: RootConfig, graph: ComponentGraph) -> CoordinatorDirectory | None:
    has_slurm_processor = "slurm" in map(get_component_type, config.processors)
    if not has_slurm_processor or config.service.status.coordinator_clusters == ():
        return None
    from otelproc.web.coordinators import CoordinatorDirectory  # It imports the Slurm extensions.

    return CoordinatorDirectory(config.service, graph)


def build_routes(
    config: RootConfig,
    graph: ComponentGraph,
    get_process_diagnostics: Callable[[], Iterable[Diagnostic]] = tuple,
) -> dict[tuple[str, str], HttpHandler]:
    """Return the routes of the API and the pages. Of several providers of a report, the first is used."""
    report_handlers = {
        "doctor": build_doctor_handler(lambda: (*get_process_diagnostics(), *graph.iter_diagnostics()))
    }
    command_handlers = {"resend": build_resend_handler(graph.sending_queues)}
    for component in graph.components:
        if isinstance(component, ReportProvider):
            report_handlers = {**component.get_report_handlers(), **report_handlers}
        if isinstance(component, CommandProvider):
            command_handlers = {**component.get_command_handlers(), **command_handlers}
    coordinators = _create_coordinator_directory(config, graph)
    service = config.service
    api = ReportApi(service.status, report_handlers, command_handlers, coordinators, service.state_dir)
    return api.routes | build_page_routes(api)


async def _send_report(request: web.BaseRequest, report: Report) -> web.StreamResponse:
    if not isinstance(report, LongReport):
        return web.Response(body=msgspec.json.encode(report), content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with suppress(OSError):  # The client may disconnect at any time.
        await response.prepare(request)
        for chunk in report.encode_json():
            await response.write(chunk)
            await asyncio.sleep(0)
    return response
