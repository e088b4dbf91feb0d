"""A reverse proxy between Grafana and prom-label-proxy.

prom-label-proxy 0.16 does not enforce its label in the parameter of an aggregation or in a multipart body.
Each request is rebuilt from the validated values, so the upstream server cannot parse it differently.
"""

import re
from collections.abc import AsyncIterator
from urllib.parse import parse_qsl, urlencode

import aiohttp
from aiohttp import web
from yarl import URL

from otelproc.prometheus.aggregation_check import validate_aggregation_parameters
from otelproc.runtime.logs import log

MAX_PARAMETER_BYTES = 256 * 1024
"""The limit for the query string and the body together."""

_PATH_PATTERN = re.compile(r"/api/v1/(query|query_range|series|labels|label/\w+/values)", re.ASCII)
_PARAMETER_NAMES = {"query", "match[]", "time", "start", "end", "step", "timeout", "limit", "lookback_delta"}
_REQUEST_HEADER_NAMES = ("X-Grafana-User", "Authorization")
_RESPONSE_HEADER_NAMES = ("Content-Type", "WWW-Authenticate")
_FORM_CONTENT_TYPE = "application/x-www-form-urlencoded"
_SESSION_KEY = web.AppKey("session", aiohttp.ClientSession)


def _build_error_response(status: int, message: str, error_type: str = "bad_data") -> web.Response:
    document = {"status": "error", "errorType": error_type, "error": f"otelproc query-filter: {message}"}
    return web.json_response(document, status=status)


async def _read_parameters(request: web.Request) -> list[tuple[str, str]]:
    encoded_parameters = request.rel_url.raw_query_string.encode() + b"&" + await request.read()
    if len(encoded_parameters) - 1 > MAX_PARAMETER_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_PARAMETER_BYTES, len(encoded_parameters))
    parameters = parse_qsl(encoded_parameters.decode(), keep_blank_values=True, errors="strict")
    for name, value in parameters:
        if name == "query":
            validate_aggregation_parameters(value)
    return [(name, value) for name, value in parameters if name in _PARAMETER_NAMES]


def _read_headers(request: web.Request) -> dict[str, str]:
    headers = {name: request.headers[name] for name in _REQUEST_HEADER_NAMES if name in request.headers}
    for name, value in headers.items():
        if len(request.headers.getall(name)) > 1 or not value.isprintable():
            raise ValueError(f"the header {name} must have one value of printable characters")
    return headers


async def _forward_request(request: web.Request) -> web.StreamResponse:
    if request.method not in ("GET", "POST") or not _PATH_PATTERN.fullmatch(request.path):
        return _build_error_response(404, f"{request.method} {request.path} is not forwarded", "not_found")
    if request.body_exists and request.content_type != _FORM_CONTENT_TYPE:
        return _build_error_response(415, f"the body must have the Content-Type {_FORM_CONTENT_TYPE}")
    try:
        parameters, headers = await _read_parameters(request), _read_headers(request)
    except web.HTTPRequestEntityTooLarge:
        return _build_error_response(413, f"the parameters exceed the limit of {MAX_PARAMETER_BYTES} bytes")
    except UnicodeError:
        return _build_error_response(400, "the parameters are not valid UTF-8")
    except ValueError as error:
        return _build_error_response(400, str(error))

    url, body = request.path, None
    if request.method == "GET":
        url += f"?{urlencode(parameters)}"
    else:
        body, headers["Content-Type"] = urlencode(parameters), _FORM_CONTENT_TYPE
    try:
        upstream_response = await request.app[_SESSION_KEY].request(
            request.method, URL(url, encoded=True), data=body, headers=headers, allow_redirects=False
        )
    except aiohttp.ClientError as error:
        log.warning("the request to prom-label-proxy failed", error=str(error))
        return _build_error_response(502, f"the request to prom-label-proxy failed: {error}", "unavailable")
    async with upstream_response:
        response = web.StreamResponse(status=upstream_response.status)
        for name in _RESPONSE_HEADER_NAMES:
            if name in upstream_response.headers:
                response.headers[name] = upstream_response.headers[name]
        await response.prepare(request)
        async for chunk in upstream_response.content.iter_any():
            await response.write(chunk)
        return response


def build_application(upstream_url: URL) -> web.Application:
    async def open_session(application: web.Application) -> AsyncIterator[None]:
        # Users share the session, so it stores no cookies. Prometheus applies its own query timeout.
        async with aiohttp.ClientSession(
            upstream_url,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            skip_auto_headers=["Accept-Encoding"],
        ) as application[_SESSION_KEY]:
            yield

    # aiohttp rejects a request line above max_line_size itself, with a plain-text error.
    handler_args = {"max_line_size": 2 * MAX_PARAMETER_BYTES, "auto_decompress": False}
    application = web.Application(client_max_size=MAX_PARAMETER_BYTES + 1, handler_args=handler_args)
    application.cleanup_ctx.append(open_session)
    application.router.add_route("*", "/{path:.*}", _forward_request)
    return application
