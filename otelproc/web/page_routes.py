"""Serve the HTML pages. They get their data from the reports, with the access rights of the caller."""

from functools import partial
from http import HTTPStatus
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from aiohttp import web

from otelproc.reports.model import QueryError
from otelproc.transport.http_server import HttpHandler
from otelproc.web.pages.context import Links, PageContext, PageNotFoundError

if TYPE_CHECKING:
    from otelproc.web.report_api import ReportApi

_RENDERERS_BY_PATH = {
    "/": "overview:render_overview_page",
    "/jobs": "jobs:render_jobs_page",
    "/jobs/{job_id}": "job:render_job_page",
    "/nodes/{node}": "node:render_node_page",
    "/usage": "usage:render_usage_page",
    "/usage.csv": "usage:render_usage_csv",
}
"""The modules are imported at the first request, so that a sidecar does not keep Jinja2 in memory."""


def _build_response(text: str, status: int = 200) -> web.Response:
    from otelproc.web.pages.environment import CONTENT_SECURITY_POLICY

    headers = {
        "Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'",
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "no-referrer",  # A signed link is a credential.
        "Cache-Control": "no-store",
    }
    return web.Response(status=status, text=text, content_type="text/html", headers=headers)


def _build_error_response(status: int, message: str, links: Links) -> web.Response:
    from otelproc.web.pages.environment import render_template

    page = render_template("error.html", links, title=HTTPStatus(status).phrase, message=message.strip())
    return _build_response(page, status)


async def _handle_page(api: ReportApi, path: str, request: web.Request) -> web.Response:
    query = {key: value.strip() for key, value in request.query.items() if value.strip()}
    links = Links(None, query)
    try:
        caller = await api.authenticate_page_request(request)
        if not caller.linked_job:
            links = Links("../" * (path.count("/") - 1) or "./", query)
        if path == "/jobs" and "id" in query and (job_url := links.build_url("jobs", query["id"])):
            return web.Response(status=303, headers={"Location": job_url})
        context = PageContext(partial(api.build_report, caller=caller), links, query, request.match_info)
        response = _build_response(
            await resolve_name(f"otelproc.web.pages.{_RENDERERS_BY_PATH[path]}")(context)
        )
    except web.HTTPError as error:
        return _build_error_response(error.status, error.text or "", links)
    except PageNotFoundError as error:
        return _build_error_response(404, str(error), links)
    except QueryError as error:
        return _build_error_response(400, str(error), links)
    if path.endswith(".csv"):
        response.content_type = "text/csv"
        response.headers["Content-Disposition"] = f'attachment; filename="{path.removeprefix("/")}"'
    return response


def build_page_routes(api: ReportApi) -> dict[tuple[str, str], HttpHandler]:
    return {("GET", path): partial(_handle_page, api, path) for path in _RENDERERS_BY_PATH}
