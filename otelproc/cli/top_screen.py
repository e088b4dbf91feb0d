"""The terminal of the interactive `top`. curses decodes the keys and handles resizing and suspension."""

import curses
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from types import FrameType

from otelproc.accounting.query_keys import SortKey
from otelproc.cli.top_view import TopView
from otelproc.reports.model import Report
from otelproc.runtime.threads import submit_to_daemon_thread

_KEY_TIMEOUT_MS = 50
_SLOW_FETCH_SECONDS = 2
_QUIT_KEYS = (ord("q"), ord("Q"))
_REDRAW_KEY = 12
"""Ctrl-L."""
_ACTIONS_BY_KEY: dict[int, Callable[[TopView], None]] = {
    curses.KEY_UP: lambda view: view.scroll_by(-1),
    curses.KEY_DOWN: lambda view: view.scroll_by(1),
    curses.KEY_PPAGE: lambda view: view.scroll_by(-view.page_size),
    curses.KEY_NPAGE: lambda view: view.scroll_by(view.page_size),
    curses.KEY_HOME: lambda view: view.scroll_by(-view.row_count),
    curses.KEY_END: lambda view: view.scroll_by(view.row_count),
    curses.KEY_LEFT: lambda view: view.move_sort_column(-1),
    curses.KEY_RIGHT: lambda view: view.move_sort_column(1),
    ord("<"): lambda view: view.move_sort_column(-1),
    ord(">"): lambda view: view.move_sort_column(1),
    ord("r"): TopView.reverse_order,
}


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + signal_number)


@contextmanager
def _open_window() -> Iterator[curses.window]:
    """Unlike `curses.wrapper`, this keeps the terminal's colors and restores it after a signal."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signal_number, _exit_on_signal)
    try:
        window = curses.initscr()
        curses.noecho()
        curses.cbreak()
        window.keypad(True)
        with suppress(curses.error):  # Some terminals cannot hide the cursor.
            curses.curs_set(0)
        yield window
    finally:
        with suppress(curses.error):  # The terminal may have been closed.
            curses.endwin()


def _iter_keys(window: curses.window) -> Iterator[int]:
    """Wait briefly for a key, and yield all that are pending, so that a held key causes one redraw."""
    window.timeout(_KEY_TIMEOUT_MS)
    while (key := window.getch()) != -1:
        yield key
        window.timeout(0)


def _draw_view(window: curses.window, view: TopView, status_suffix: str) -> None:
    height, width = window.getmaxyx()
    window.erase()
    for line_index, segments in enumerate(view.render_lines(width, height, status_suffix)):
        with suppress(curses.error):  # Writing the last cell of the window is reported as an error.
            window.move(line_index, 0)
            for text, style, _ in segments:
                is_bold, is_dim = (style.bold, style.dim) if style else (False, False)
                window.addstr(text, curses.A_BOLD if is_bold else curses.A_DIM if is_dim else curses.A_NORMAL)
    window.refresh()


def run_screen(
    fetch_report: Callable[[], Report], interval_seconds: float, sort_keys: Sequence[SortKey]
) -> None:
    """Show the reports until the user quits. `fetch_report` runs in a thread, and its errors propagate."""
    view = TopView(sort_keys)
    fetch: Future[Report] | None = None
    fetch_due_seconds = time.monotonic()
    drawn_suffix: str | None = None
    """None if the screen is out of date."""
    with _open_window() as window:
        while os.isatty(0):
            if fetch and fetch.done():
                view.set_report(fetch.result())
                fetch = drawn_suffix = None
                fetch_due_seconds = time.monotonic() + interval_seconds
            wait_seconds = time.monotonic() - fetch_due_seconds
            if not fetch and wait_seconds >= 0:
                fetch = submit_to_daemon_thread(fetch_report)
            is_slow = wait_seconds >= _SLOW_FETCH_SECONDS
            status_suffix = f", waiting {wait_seconds:.0f} s for a response" if is_slow else ""
            if status_suffix != drawn_suffix:
                _draw_view(window, view, status_suffix)
                drawn_suffix = status_suffix
            for key in _iter_keys(window):
                if key in _QUIT_KEYS:
                    return
                if key == _REDRAW_KEY:
                    window.redrawwin()
                elif key in _ACTIONS_BY_KEY:
                    _ACTIONS_BY_KEY[key](view)
                drawn_suffix = None
