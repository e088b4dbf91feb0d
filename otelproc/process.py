"""Run the service as a process: its signal handlers, reloads, logging, file limit and memory allocator.

A reload stops the service and executes the program again. It therefore recovers its state as a restart does,
and no cache, thread or file descriptor of a component or a library outlives it.
"""

import asyncio
import ctypes
import gc
import os
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otelproc.service.config import RootConfig
    from otelproc.service.reload import ConfigReloader
    from otelproc.service.renames import Renames
    from otelproc.service.service import Service

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_MAX_OPEN_FILES = 131_072

# These are the mallopt(3) parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

# gRPC reads these variables at import time. Its log is disabled because it has no rate limit. Its fork
# handlers are unnecessary because child processes call exec immediately.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# NumPy's OpenBLAS starts a thread with a buffer for each core at import time. otelproc never calls it.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _list_stop_signals(can_reload: bool) -> tuple[signal.Signals, ...]:
    is_hangup_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # `nohup` does this.
    return _STOP_SIGNALS if can_reload or is_hangup_ignored else (*_STOP_SIGNALS, signal.SIGHUP)


def exit_on_signal(*, can_reload: bool = False) -> None:
    """Exit with status 0 on SIGTERM or SIGINT. Until the service has started, there is nothing to drain.

    If `can_reload` is true, SIGHUP stays pending until `run_service` handles it. Otherwise it exits too.
    """
    if can_reload:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    for signal_number in _list_stop_signals(can_reload):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)  # A reload blocks them.


def _configure_memory_management() -> None:
    # A request buffer takes megabytes for about a millisecond. By default, glibc maps and unmaps each one.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 8 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 1)
    # Garbage collection blocks the event loop in proportion to the size of the generation. The oldest
    # generation contains every cache, so it is collected rarely.
    gc.set_threshold(20_000, 3, 1000)


def _raise_open_file_limit() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, _MAX_OPEN_FILES), hard_limit))


async def _wait_for_first(awaitables: list[Awaitable[object]]) -> None:
    """Wait until one of `awaitables` completes, cancel the others, and propagate its exception."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    completed_tasks, pending_tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending_tasks:
        task.cancel()
    await asyncio.gather(*pending_tasks, return_exceptions=True)
    completed_tasks.pop().result()


class _SignalEvents:
    """Translates signals into the events `stop_requested` and `reload_requested`."""

    def __init__(self, can_reload: bool) -> None:
        self.stop_requested = asyncio.Event()
        self.reload_requested = asyncio.Event()
        self._can_reload = can_reload
        self._has_terminal = sys.stderr.isatty()

    def install_handlers(self) -> None:
        loop = asyncio.get_running_loop()
        for signal_number in _list_stop_signals(self._can_reload):
            loop.add_signal_handler(signal_number, self.stop_requested.set)
        if self._can_reload:
            # With `add_signal_handler`, closing the loop would restore the default action, which terminates.
            signal.signal(
                signal.SIGHUP, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(self._handle_hangup)
            )
            signal.siginterrupt(signal.SIGHUP, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [*_STOP_SIGNALS, signal.SIGHUP])

    def _handle_hangup(self) -> None:
        if self._has_terminal and not sys.stderr.isatty():
            # The terminal was closed, so each write to the log would raise an exception.
            with open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), sys.stderr.fileno())
            self.stop_requested.set()
        else:
            self.reload_requested.set()

    async def defer_signals(self) -> None:
        """Keep later signals pending for the next program, and dispatch those that have already arrived."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [*_STOP_SIGNALS, signal.SIGHUP])
        # Other threads can still receive a signal, which a handler would then lose. That is harmless for
        # SIGHUP, because the next program reads the config file again.
        for signal_number in _STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_DFL)
        await asyncio.sleep(0.001)


async def _wait_for_config_change(service: Service, reloader: ConfigReloader, signals: _SignalEvents) -> None:
    """Handle reload requests until one finds a changed, valid config, and prepare `service` for it."""
    from otelproc.runtime.threads import run_in_daemon_thread
    from otelproc.service import systemd

    while True:
        await signals.reload_requested.wait()
        signals.reload_requested.clear()
        systemd.notify_reload_started()
        try:
            config, snapshot = await run_in_daemon_thread(reloader.load_config)
        except Exception as error:
            reloader.record_failure(error)
        else:
            if reloader.begin_reload(snapshot):
                await service.prepare_reload(config)
                return
        systemd.notify_ready()


async def _run_until_exit(
    service: Service,
    known_renames: Renames | None,
    signals: _SignalEvents,
    run_concurrently: Callable[[], Awaitable[None]] | None,
    reloader: ConfigReloader | None,
) -> bool:
    """Run `service` until a stop, and return False after an internal error. A reload does not return."""
    from otelproc.runtime.reexec import reexecute_program
    from otelproc.settings.model import SetupError

    async with service.run_components(known_renames):
        gc.freeze()
        stop_conditions: list[Awaitable[object]] = [signals.stop_requested.wait()]
        if run_concurrently:
            stop_conditions.append(run_concurrently())
        if reloader:
            reloader.register_metrics(service.telemetry)
            reloader.confirm_start()
            stop_conditions.append(_wait_for_config_change(service, reloader, signals))
        await _wait_for_first(stop_conditions)
    gc.freeze()  # Otherwise the interpreter would free each cached object at exit, which takes seconds.
    if reloader and reloader.is_reloading:
        await signals.defer_signals()
        if not signals.stop_requested.is_set():
            try:
                reexecute_program(reloader.encode_state())
            except OSError as error:
                raise SetupError(f"cannot execute {sys.argv[0]}: {error.strerror}") from None
    return not service.has_crashed


def run_service(
    config: RootConfig,
    run_concurrently: Callable[[], Awaitable[None]] | None = None,
    reloader: ConfigReloader | None = None,
) -> bool:
    """Run the service until SIGTERM or SIGINT arrives, or until `run_concurrently` returns.

    SIGHUP reloads the config if `reloader` is given, and otherwise stops the service. Return False if the
    service stopped because of an internal error.
    """
    from otelproc.service.reload import apply_log_config
    from otelproc.service.service import Service
    from otelproc.web.report_api import build_routes

    route_builder = partial(
        build_routes, get_process_diagnostics=reloader.iter_diagnostics if reloader else tuple
    )

    async def run_until_stopped(config: RootConfig) -> bool:
        signals = _SignalEvents(can_reload=reloader is not None)
        known_renames = None
        while True:
            signals.install_handlers()
            service = Service(config, route_builder, signals.stop_requested)
            if known_renames is not None:
                gc.collect()  # Otherwise `gc.freeze` would keep the failed config's components forever.
            try:
                return await _run_until_exit(service, known_renames, signals, run_concurrently, reloader)
            except Exception as error:
                if not (reloader and reloader.is_reloading):
                    raise
                config = reloader.roll_back_config(error)
                known_renames = service.rollback_renames

    _raise_open_file_limit()
    _configure_memory_management()
    apply_log_config(config)
    try:
        return asyncio.run(run_until_stopped(config))
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The interpreter's shutdown would reset a handler.
