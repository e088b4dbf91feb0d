"""Daemon threads are reused, and a call that hangs delays nothing else."""

import subprocess
import sys
import threading
import weakref
from functools import partial

import pytest

from otelproc.runtime.threads import submit_to_daemon_thread
from support.environment import wait_until

TIMEOUT_SECONDS = 30


def run_script(script):
    """Run `script` in a new interpreter, which has no threads from other tests. Return its output."""
    preamble = "import threading\nfrom otelproc.runtime.threads import submit_to_daemon_thread as submit\n"
    return subprocess.check_output(
        [sys.executable, "-c", preamble + script], text=True, timeout=TIMEOUT_SECONDS
    )


def test_sequential_calls_share_one_thread():
    assert run_script("print(len({submit(threading.current_thread).result() for _ in range(100)}))") == "1\n"


def test_hung_call_blocks_neither_a_later_call_nor_the_exit():
    assert (
        run_script("submit(int).result(); submit(threading.Event().wait); print(submit(int).result())")
        == "0\n"
    )


def test_concurrent_calls_each_get_a_thread_and_surplus_threads_exit():
    barrier = threading.Barrier(20, timeout=TIMEOUT_SECONDS)

    def wait_for_other_calls():
        barrier.wait()
        return threading.current_thread()

    futures = [submit_to_daemon_thread(wait_for_other_calls) for _ in range(barrier.parties)]
    threads = {future.result(TIMEOUT_SECONDS) for future in futures}
    assert len(threads) == barrier.parties
    wait_until(lambda: sum(thread.is_alive() for thread in threads) < barrier.parties / 2)


def test_exception_reaches_the_caller_and_does_not_affect_the_next_call():
    with pytest.raises(ValueError, match="invalid literal"):
        submit_to_daemon_thread(partial(int, "x")).result(TIMEOUT_SECONDS)
    assert submit_to_daemon_thread(partial(int, "7")).result(TIMEOUT_SECONDS) == 7


def test_idle_thread_does_not_retain_the_last_result():
    result_reference = weakref.ref(submit_to_daemon_thread(set).result(TIMEOUT_SECONDS))
    wait_until(lambda: result_reference() is None)
