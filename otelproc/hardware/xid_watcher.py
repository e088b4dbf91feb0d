"""Wait for NVIDIA's XID events. NVML keeps no history of them, so the session stays open."""

import threading
import time
from collections import Counter
from contextlib import suppress

from otelproc.hardware.nvml_session import GpuLibraryError, open_session
from otelproc.otlp.metrics_builder import ScrapedSample

_RETRY_INTERVAL_SECONDS = 10
_EVENT_TIMEOUT_MS = 10_000


class XidWatcher:
    def __init__(self) -> None:
        self._xid_counts_by_uuid: dict[str, Counter[int]] = {}
        self._last_xid_by_uuid: dict[str, int] = {}
        threading.Thread(target=self._run_with_retries, daemon=True).start()

    def _run_with_retries(self) -> None:
        while True:
            with suppress(GpuLibraryError):
                self._record_events()
            time.sleep(_RETRY_INTERVAL_SECONDS)

    def _record_events(self) -> None:
        with open_session() as library:
            event_set = library.nvmlEventSetCreate()
            # The UUIDs are read in advance, because a GPU that has fallen off the bus cannot be queried.
            uuids_by_handle = {}
            try:
                for index in range(library.nvmlDeviceGetCount()):
                    with suppress(library.NVMLError):
                        handle = library.nvmlDeviceGetHandleByIndex(index)
                        library.nvmlDeviceRegisterEvents(
                            handle, library.nvmlEventTypeXidCriticalError, event_set
                        )
                        uuid = library.nvmlDeviceGetUUID(handle)
                        uuids_by_handle[bytes(handle)] = uuid
                        self._xid_counts_by_uuid.setdefault(uuid, Counter())
                while True:
                    with suppress(library.NVMLError_Timeout):
                        event = library.nvmlEventSetWait(event_set, _EVENT_TIMEOUT_MS)
                        handle = event.device
                        uuid = uuids_by_handle.get(bytes(handle)) or library.nvmlDeviceGetUUID(handle)
                        self._record_xid(uuid, event.eventData)
            finally:
                library.nvmlEventSetFree(event_set)

    def _record_xid(self, uuid: str, xid: int) -> None:
        self._last_xid_by_uuid[uuid] = xid
        # The counter is replaced, not modified, because a scraper thread may be iterating over it.
        self._xid_counts_by_uuid[uuid] = self._xid_counts_by_uuid.get(uuid, Counter()) + Counter([xid])

    def add_xid_samples(self, samples: list[ScrapedSample]) -> list[ScrapedSample]:
        """Return `samples`, which belong to one GPU, followed by that GPU's last XID and XID counts."""
        if not samples:
            return samples
        labels = samples[0].labels
        uuid = labels["UUID"]
        if uuid not in self._xid_counts_by_uuid:
            return samples
        count_samples = (
            ScrapedSample("nvml_xid_errors_total", {**labels, "xid": str(xid)}, count, is_counter=True)
            for xid, count in self._xid_counts_by_uuid[uuid].items()
        )
        last_xid_sample = ScrapedSample("DCGM_FI_DEV_XID_ERRORS", labels, self._last_xid_by_uuid.get(uuid, 0))
        return [*samples, last_xid_sample, *count_samples]
