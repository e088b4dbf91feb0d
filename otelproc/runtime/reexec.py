"""Replace the process with a new instance of its program, which keeps the PID and inherits one message."""

import ctypes
import os
import sys
from contextlib import suppress
from typing import NoReturn

_DESCRIPTOR_VARIABLE = "OTELPROC_RELOAD_FD"


def reexecute_program(message: bytes) -> NoReturn:
    """Execute the command line again, and pass `message` to `read_inherited_message`. Can raise OSError."""
    # The message can contain secrets, so it must be neither on disk nor in the environment. Python builds for
    # an old glibc, such as conda-forge's, lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"otelproc-reload", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb") as file:
        file.write(message)
        file.seek(0)
        # Executing the script instead of the interpreter keeps the process name, which `pkill` matches.
        os.execve(sys.argv[0], sys.argv, {**os.environ, _DESCRIPTOR_VARIABLE: str(descriptor)})


def read_inherited_message() -> bytes | None:
    """Return the argument of `reexecute_program`, or None if that did not start this program."""
    descriptor = os.environ.pop(_DESCRIPTOR_VARIABLE, None)
    if descriptor is None:
        return None
    with suppress(ChildProcessError):  # The previous program's child processes would remain as zombies.
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    with os.fdopen(int(descriptor), "rb") as file:
        return file.read()
