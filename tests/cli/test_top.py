"""`otelproc top` in a pseudo-terminal. tmux is the terminal emulator for the tests that read the screen."""

import json
import os
import select
import shlex
import signal
import subprocess
import termios
import threading

import msgspec
import pytest

from otelproc.accounting.query_keys import SortKey
from otelproc.cli.top_view import TopView
from otelproc.reports import gpus
from otelproc.reports.model import Column, Report
from support import fakes
from support.environment import require_executable, wait_until
from support.process import OTELPROC_EXECUTABLE, run_cli

ENTER_ALTERNATE_SCREEN = b"\x1b[?1049h"
LEAVE_ALTERNATE_SCREEN = b"\x1b[?1049l"
HIDE_CURSOR = b"\x1b[?25l"
SHOW_CURSOR = b"\x1b[?25h"


def make_gpu_report(gpu_count):
    """Node nN has one GPU, which draws N watts, except that n2 has no reading."""
    rows = [
        {"node": f"n{number}", "gpu": "0", "state": "free", "power": None if number == 2 else number}
        for number in range(1, gpu_count + 1)
    ]
    return Report(gpus.COLUMNS, rows, facts=[(Column("gpus", "GPUs", "number"), gpu_count)])


class GpuReportServer(fakes.FakeHttpServer):
    def __init__(self):
        self.status = 200
        self.set_report(make_gpu_report(100))
        self.may_respond = threading.Event()
        self.may_respond.set()
        super().__init__()

    def set_report(self, report):
        self.body = msgspec.json.encode(report)

    def handle_request(self, path, headers, body):
        self.may_respond.wait()
        return self.status, self.body

    def close(self):
        self.may_respond.set()
        super().close()


@pytest.fixture
def server(register_cleanup):
    return register_cleanup(GpuReportServer())


class TmuxTerminal:
    """A private tmux server with one window of 100 by 25 characters, which runs `top`."""

    def __init__(self, directory, server, *options):
        self._command_prefix = [require_executable("tmux"), "-u", "-f", os.devnull, "-S", directory / "tmux"]
        command = shlex.join(
            [str(OTELPROC_EXECUTABLE), "top", "-d", "0.2s", "--endpoint", server.url, *options]
        )
        script = f"echo before; LINES=12 {command}; echo status=$?; read line"
        self.run_tmux(*shlex.split("start-server ; set -g status off ; new-session -d -x 100 -y 25"), script)

    def run_tmux(self, *arguments):
        return subprocess.check_output([*self._command_prefix, *arguments], text=True, timeout=60)

    def read_screen(self):
        return self.run_tmux("capture-pane", "-p")

    def wait_for_text(self, text):
        return wait_until(
            lambda: text in (screen := self.read_screen()) and screen, describe_state=self.read_screen
        )

    def assert_page(self, keys, expected_status, expected_numbers):
        """Press `keys`, and wait until the screen has the status line and exactly these nodes."""
        self.run_tmux("send-keys", *keys.split())

        def has_page():
            screen = self.read_screen()
            nodes = [line.split()[0] for line in screen.splitlines() if line.startswith("n")]
            return expected_status in screen and nodes == [f"n{number}" for number in expected_numbers]

        wait_until(has_page, describe_state=self.read_screen)

    def close(self):
        self.run_tmux("kill-server")


@pytest.fixture
def open_terminal(register_cleanup, tmp_path_factory, server):
    return lambda *options: register_cleanup(TmuxTerminal(tmp_path_factory.mktemp("t"), server, *options))


def test_keys_scroll_sort_and_quit(open_terminal, server):
    terminal = open_terminal()
    terminal.wait_for_text("q quit")
    terminal.assert_page("", "GPUs 1-20 of 100, by Node, ascending", range(1, 21))
    terminal.assert_page("Up Down Down", "GPUs 3-22", range(3, 23))
    terminal.assert_page("PageDown", "GPUs 23-42", range(23, 43))
    terminal.assert_page("End Down", "GPUs 81-100", range(81, 101))
    terminal.assert_page("PageUp Up", "GPUs 60-79", range(60, 80))
    terminal.assert_page("Home", "GPUs 1-20", range(1, 21))
    terminal.assert_page("r", "by Node, descending", range(100, 80, -1))
    terminal.assert_page("Left Left Left Right", "by Power, descending", range(100, 80, -1))
    terminal.assert_page("r", "by Power, ascending", [1, *range(3, 22)])
    terminal.assert_page("End", "GPUs 81-100", [*range(82, 101), 2])
    server.set_report(make_gpu_report(30))
    terminal.assert_page("", "GPUs 11-30 of 30", [*range(12, 31), 2])
    terminal.run_tmux("resize-window", "-x", "80", "-y", "10")
    terminal.assert_page("Home", "GPUs 1-5 of 30", [1, 3, 4, 5, 6])
    terminal.run_tmux("send-keys", "q")
    assert terminal.wait_for_text("status=").split() == ["before", "status=0"]


def test_keys_work_while_a_fetch_is_slow(open_terminal, server):
    server.set_report(make_gpu_report(100_000))
    terminal = open_terminal("--sort", "-power", "--fields", "node,state")
    terminal.assert_page("", "GPUs 1-20 of 100,000", range(100_000, 99_980, -1))
    server.may_respond.clear()
    terminal.wait_for_text("for a response")
    terminal.assert_page("End", "GPUs 99,981-100,000", [*range(20, 2, -1), 1, 2])
    terminal.run_tmux("send-keys", "q")
    terminal.wait_for_text("status=0")


def test_job_names_are_escaped_and_a_row_takes_one_line(open_terminal, server):
    report = make_gpu_report(100)
    report.rows[0] |= {"name": "\x1b[2J\n[red]日本", "finding": "temperature (critical), " * 9}
    server.set_report(report)
    terminal = open_terminal("--fields", "node,name,finding")
    terminal.assert_page("", "GPUs 1-20", range(1, 21))
    assert r"\x1b[2J\n[red]日本" in terminal.read_screen()


class PseudoTerminal:
    def __init__(self, server, *options, terminal_type="xterm"):
        self.controller_fd, self.terminal_fd = os.openpty()
        termios.tcsetwinsize(self.terminal_fd, (25, 100))
        self.initial_attributes = termios.tcgetattr(self.terminal_fd)
        self.output = b""
        self.process = subprocess.Popen(
            [
                "env",
                "--default-signal",  # A suite that was started in the background ignores SIGINT and SIGQUIT.
                "setsid",
                "--ctty",
                OTELPROC_EXECUTABLE,
                "top",
                "-d",
                "0.2s",
                "--endpoint",
                server.url,
                *options,
            ],
            stdin=self.terminal_fd,
            stdout=self.terminal_fd,
            stderr=self.terminal_fd,
            env=os.environ | {"TERM": terminal_type},
        )

    def read_output(self):
        while select.select([self.controller_fd], [], [], 0)[0]:
            self.output += os.read(self.controller_fd, 65536)
        return self.output

    def wait_for_output(self, expected):
        wait_until(lambda: expected in self.read_output(), describe_state=lambda: self.output)

    def wait_for_exit(self):
        wait_until(
            lambda: self.read_output() and self.process.poll() is not None, describe_state=lambda: self.output
        )
        self.read_output()
        return self.process.returncode

    def assert_restored(self):
        assert termios.tcgetattr(self.terminal_fd) == self.initial_attributes
        assert self.output.rindex(LEAVE_ALTERNATE_SCREEN) > self.output.rindex(ENTER_ALTERNATE_SCREEN)
        assert self.output.rindex(SHOW_CURSOR) > self.output.rindex(HIDE_CURSOR)
        assert b"Traceback" not in self.output

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.controller_fd)
        os.close(self.terminal_fd)


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize(
    ("cause", "expected_status"),
    [(b"q", 0), (b"\x03", 0), (b"\x1c", 131), (signal.SIGTERM, 143), (signal.SIGHUP, 129)],
)
def test_terminal_is_restored_after_a_key_or_a_signal(
    register_cleanup, server, cause, expected_status, is_loaded
):
    if not is_loaded:
        server.may_respond.clear()
    terminal = register_cleanup(PseudoTerminal(server))
    terminal.wait_for_output(b"n20" if is_loaded else b"Loading")
    assert termios.tcgetattr(terminal.terminal_fd) != terminal.initial_attributes
    if isinstance(cause, bytes):
        os.write(terminal.controller_fd, cause)
    else:
        terminal.process.send_signal(cause)
    assert terminal.wait_for_exit() == expected_status
    terminal.assert_restored()


def test_error_is_printed_after_the_terminal_is_restored(register_cleanup, server):
    terminal = register_cleanup(PseudoTerminal(server))
    terminal.wait_for_output(b"n20")
    server.status = 404
    assert terminal.wait_for_exit() == 1
    terminal.assert_restored()
    assert b"does not serve the gpus report" in terminal.output.rpartition(LEAVE_ALTERNATE_SCREEN)[2]


def test_count_leaves_the_list_on_the_screen(register_cleanup, server):
    terminal = register_cleanup(PseudoTerminal(server, "--count", "1", "--sort", "-power"))
    assert terminal.wait_for_exit() == 0
    assert b"n100" in terminal.output
    assert ENTER_ALTERNATE_SCREEN not in terminal.output


def test_unknown_terminal_type_gets_the_list_without_keys(register_cleanup, server):
    terminal = register_cleanup(PseudoTerminal(server, terminal_type="no-such-terminal"))
    terminal.wait_for_output(b"more GPUs do not fit")
    assert termios.tcgetattr(terminal.terminal_fd) == terminal.initial_attributes


def test_sort_applies_to_json_and_to_fields_that_are_not_shown(server):
    server.set_report(make_gpu_report(11))
    result = run_cli(
        "top", "--sort", "state,-power", "--fields", "node", "--format", "json", "--endpoint", server.url
    )
    assert json.loads(result.stdout)["rows"] == [
        {"node": f"n{number}"} for number in [*range(11, 2, -1), 1, 2]
    ]


@pytest.mark.parametrize("gpu_count", [0, 3])
def test_view_fits_any_terminal_size(gpu_count):
    view = TopView([SortKey("temperature", True)])
    view.set_report(make_gpu_report(gpu_count))
    for width in (1, 2, 10, 80):
        for height in (1, 2, 3, 4, 5, 24):
            lines = view.render_lines(width, height)
            assert len(lines) == height
            assert all(sum(segment.cell_length for segment in line) <= width for line in lines)
