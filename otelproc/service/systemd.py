"""Send readiness, reload, watchdog and shutdown notifications to systemd. See sd_notify(3)."""

import asyncio
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

_NOTIFICATIONS_PER_TIMEOUT = 3
_RELOAD_WATCHDOG_TIMEOUT_US = 300_000_000
"""A reload includes a start, which sends no watchdog notifications. This is the unit's TimeoutStartSec."""


def send_notification(message: str) -> None:
    """Send `message` to $NOTIFY_SOCKET, if that variable is set."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # The socket is in the abstract namespace.
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
        notify_socket.sendto(message.encode(), socket.MSG_DONTWAIT, address)


def _get_watchdog_timeout_us() -> int:
    return int(os.environ.get("WATCHDOG_USEC") or 0)


def notify_reload_started() -> None:
    send_notification(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
    if timeout_us := _get_watchdog_timeout_us():
        send_notification(f"WATCHDOG_USEC={max(timeout_us, _RELOAD_WATCHDOG_TIMEOUT_US)}")


def notify_ready() -> None:
    """Report the end of a start or a reload, and restore the configured watchdog timeout."""
    if timeout_us := _get_watchdog_timeout_us():
        send_notification(f"WATCHDOG_USEC={timeout_us}")
    send_notification("READY=1")


async def run_watchdog_loop(is_alive: Callable[[], bool]) -> None:
    """Notify the watchdog while `is_alive` returns True. Return immediately if the watchdog is disabled."""
    timeout_seconds = _get_watchdog_timeout_us() / 1e6
    if not timeout_seconds:
        return
    while True:
        if is_alive():
            send_notification("WATCHDOG=1")
        await asyncio.sleep(timeout_seconds / _NOTIFICATIONS_PER_TIMEOUT)
