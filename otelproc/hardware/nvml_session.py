"""Initialize NVML, translate its errors and list MIG devices. Every call can block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class GpuLibraryError(Exception):
    """The vendor's GPU library or its driver is unavailable, or returned an error."""


class LibraryNotInstalledError(GpuLibraryError):
    """The state of the GPUs is unknown, which does not mean that one has failed."""


class SharedNvmlSession:
    """A reference-counted NVML initialization that the threads of one collection share.

    Sessions are kept short, because an open session prevents an administrator from resetting a GPU.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._library: Any = None
        self._reference_count = 1
        """The creator holds one reference until it calls `release_library`."""

    @contextmanager
    def acquire_library(self) -> Iterator[Any]:
        try:
            import pynvml
        except ImportError:
            raise LibraryNotInstalledError("nvidia-ml-py is not installed; install otelproc[nvml]") from None
        try:
            with self._lock:
                if not self._library:
                    pynvml.nvmlInit()
                    self._library = pynvml
                self._reference_count += 1
            try:
                yield pynvml
            finally:
                self.release_library()
        except pynvml.NVMLError_LibraryNotFound:
            raise LibraryNotInstalledError("libnvidia-ml is not installed") from None
        except pynvml.NVMLError as error:
            raise GpuLibraryError(f"NVML: {error}") from None

    def release_library(self) -> None:
        with self._lock:
            self._reference_count -= 1
            library = self._library
            if self._reference_count <= 0 and library:
                self._library = None
                self._reference_count = 0
                with suppress(library.NVMLError):
                    library.nvmlShutdown()


@contextmanager
def open_session(session: SharedNvmlSession | None = None) -> Iterator[Any]:
    """Yield the initialized pynvml module, from `session` or from a new session that ends with the block."""
    if not session:
        session = SharedNvmlSession()
        session.release_library()
    with session.acquire_library() as library:
        yield library


def list_mig_devices(library: Any, handle: Any) -> list[Any]:
    mig_handles = []
    with suppress(library.NVMLError_NotSupported, library.NVMLError_FunctionNotFound):
        if library.nvmlDeviceGetMigMode(handle)[0]:
            for mig_index in range(library.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(library.NVMLError_NotFound):
                    mig_handles.append(library.nvmlDeviceGetMigDeviceHandleByIndex(handle, mig_index))
    return mig_handles
