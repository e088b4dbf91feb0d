"""Run calls that may block indefinitely, such as GPU driver calls, in daemon threads."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

_MAX_IDLE_WORKERS = 4


class _Worker:
    """A daemon thread that runs one call at a time. Reuse is cheaper than a new thread for each call."""

    def __init__(self) -> None:
        self.calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        threading.Thread(target=self._run_calls, daemon=True).start()

    def _run_calls(self) -> None:
        while self._run_call(*self.calls.get()):
            pass

    def _run_call(self, function: Callable[[], Any], future: Future[Any]) -> bool:
        """Return whether this worker was added to `_idle_workers`."""
        try:
            resolve_future = partial(future.set_result, function())
        except Exception as error:
            resolve_future = partial(future.set_exception, error)
        # The worker becomes idle before the future is resolved, so that the caller's next call can reuse it.
        is_reusable = len(_idle_workers) < _MAX_IDLE_WORKERS
        if is_reusable:
            _idle_workers.append(self)
        resolve_future()
        return is_reusable


_idle_workers: list[_Worker] = []
os.register_at_fork(after_in_child=_idle_workers.clear)


def submit_to_daemon_thread[Result](function: Callable[[], Result]) -> Future[Result]:
    """Call `function` in an idle daemon thread, or in a new one if none is idle.

    Unlike with ThreadPoolExecutor, a call that hangs blocks neither other calls nor the exit of the process.
    """
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()
    try:
        worker = _idle_workers.pop()
    except IndexError:
        worker = _Worker()
    worker.calls.put((function, future))
    return future


def run_in_daemon_thread[Result](function: Callable[[], Result]) -> asyncio.Future[Result]:
    """Call `function` in a daemon thread, and return an awaitable for its result."""
    return asyncio.wrap_future(submit_to_daemon_thread(function))
