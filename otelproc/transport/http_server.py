"""An HTTP server with a component's TLS config and authentication."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Mapping

from aiohttp import web

from otelproc.runtime.logs import log
from otelproc.transport.address import bind_listening_sockets
from otelproc.transport.auth import INVALID_CREDENTIALS_MESSAGE, ServerAuthenticator
from otelproc.transport.config import ServerConfig
from otelproc.transport.connections import ConnectionPool
from otelproc.transport.host_check import HostPolicy, is_from_browser
from otelproc.transport.local_access import LocalAccessPolicy
from otelproc.transport.peer_identity import is_forwarded

type HttpHandler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _log_refused_request(reason: str, message: str, peer: object) -> None:
    log.warning(f"refused a request: {reason}", error=message, peer=peer)


class HttpServer:
    def __init__(
        self,
        config: ServerConfig,
        routes: Mapping[tuple[str, str], HttpHandler],
        public_paths: Container[str] = (),
        *,
        local_access: LocalAccessPolicy | None = None,
        on_refusal: Callable[[str, str, object], None] = _log_refused_request,
    ) -> None:
        """`routes` maps a method and a path to a handler. Requests for `public_paths` need no credentials.

        `on_refusal` is called with the reason, the error message and the peer of each unauthorized request.
        """
        self._config = config
        self._public_paths = public_paths
        self._route_paths = list(dict.fromkeys(path for _, path in routes))
        self._authenticator = ServerAuthenticator(config.auth) if config.auth else None
        self._host_policy = HostPolicy(config)
        self._local_access = local_access
        self._on_refusal = on_refusal
        application = web.Application(middlewares=[self._handle_request])
        application.add_routes(web.route(method, path, handler) for (method, path), handler in routes.items())
        self._runner = web.AppRunner(application, access_log=None, auto_decompress=False, shutdown_timeout=2)
        self._accept_tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._runner.setup()
        assert self._runner.server
        ssl_context = self._config.tls.build_reloading_ssl_context() if self._config.tls else None
        self._connection_pool = ConnectionPool(self._runner.server, ssl_context)
        self._accept_tasks = [
            asyncio.create_task(self._connection_pool.accept_connections(listener), eager_start=True)
            for listener in bind_listening_sockets(self._config.endpoint)
        ]

    async def stop(self) -> None:
        for task in self._accept_tasks:
            task.cancel()
        await asyncio.gather(*self._accept_tasks, return_exceptions=True)
        await self._runner.cleanup()

    async def _check_access(self, request: web.BaseRequest) -> web.Response | None:
        """Return a 401 or 403 response, or None if `request` is authorized."""
        # Other clients, such as Prometheus, may use any DNS name, because no web page controls them.
        if is_from_browser(request) and (host_error := await self._host_policy.find_denial_reason(request)):
            self._on_refusal("forbidden", host_error, request.remote)
            return web.Response(status=403, text=f"{host_error}\n")
        if self._authenticator:
            header_value = request.headers.get(self._authenticator.header_name, "")
            if not await self._authenticator.authenticate_request(header_value):
                self._on_refusal("unauthenticated", INVALID_CREDENTIALS_MESSAGE, request.remote)
                headers = {"WWW-Authenticate": self._authenticator.challenge}
                return web.Response(status=401, text=f"{INVALID_CREDENTIALS_MESSAGE}\n", headers=headers)
        if self._local_access:
            host, port, *_ = request.get_extra_info("peername") or ("127.0.0.1", 0)
            denial_reason = await self._local_access.find_denial_reason(
                host, port, is_forwarded=is_forwarded(request)
            )
            if denial_reason:
                self._on_refusal("forbidden", denial_reason, request.remote)
                return web.Response(status=403, text=f"{denial_reason}\n")
        return None

    @web.middleware
    async def _handle_request(self, request: web.Request, handler: HttpHandler) -> web.StreamResponse:
        self._connection_pool.mark_used(request.protocol)
        if request.path not in self._public_paths:
            error_response = await self._check_access(request)
            if error_response is not None:
                return error_response
        try:
            return await handler(request)
        except web.HTTPNotFound:
            return web.Response(status=404, text=f"not found; valid paths: {', '.join(self._route_paths)}\n")
        except web.HTTPException:
            raise
        except Exception:
            log.exception("a request failed because of an internal error in otelproc; please report it")
            return web.Response(status=503, text="internal error; see the log\n")
