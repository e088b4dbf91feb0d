"""Accept connections up to a limit, so that idle clients cannot exhaust the process's file descriptors."""

import asyncio
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from otelproc.runtime.logs import log

_MAX_CONNECTIONS = 16_384
_HANDSHAKE_TIMEOUT_SECONDS = 10


def get_connection_limit() -> int:
    """Return the maximum number of connections to one server.

    It is at most a sixth of RLIMIT_NOFILE, because the queues, the database and the clients need
    descriptors too.
    """
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(_MAX_CONNECTIONS, soft_limit // 6)


class ConnectionPool:
    """The open connections of one server. At the limit, the least recently used one is closed."""

    def __init__(
        self, create_protocol: Callable[[], asyncio.Protocol], ssl_context: ssl.SSLContext | None
    ) -> None:
        self._create_protocol = create_protocol
        self._ssl_context = ssl_context
        self._connection_limit = get_connection_limit()
        self._connections: dict[asyncio.Protocol, socket.socket] = {}
        """The sockets by protocol, ordered from the least to the most recently used."""
        self._next_scan_size = 0
        self._handshake_tasks: set[asyncio.Task[None]] = set()

    def mark_used(self, protocol: asyncio.Protocol) -> None:
        if connection := self._connections.pop(protocol, None):
            self._connections[protocol] = connection

    def _remove_closed_connections(self) -> None:
        """Scan the pool each time that its size has doubled, because aiohttp has no close callback."""
        if len(self._connections) >= self._next_scan_size:
            self._connections = {
                protocol: connection
                for protocol, connection in self._connections.items()
                if connection.fileno() >= 0
            }
            self._next_scan_size = min(self._connection_limit, 2 * len(self._connections) + 16)

    def _evict_least_recently_used(self) -> None:
        log.warning("closed the least recently used connection", limit=self._connection_limit)
        connection = self._connections.pop(next(iter(self._connections)))
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    async def accept_connections(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        with listener:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    log.warning("cannot accept a connection", error=str(error))
                    await asyncio.sleep(0.1)
                    continue
                self._remove_closed_connections()
                if len(self._connections) >= self._connection_limit:
                    self._evict_least_recently_used()
                protocol = self._create_protocol()
                self._connections[protocol] = connection
                handshake_task = asyncio.create_task(self._attach_protocol(protocol, connection))
                self._handshake_tasks.add(handshake_task)
                handshake_task.add_done_callback(self._handshake_tasks.discard)
                await asyncio.sleep(0)  # An evicted connection releases its descriptor in the event loop.

    async def _attach_protocol(self, protocol: asyncio.Protocol, connection: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                connection,
                ssl=self._ssl_context,
                ssl_handshake_timeout=_HANDSHAKE_TIMEOUT_SECONDS if self._ssl_context else None,
            )
        except OSError:
            connection.close()
