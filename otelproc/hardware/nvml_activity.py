"""The mean activity of a GPU since the previous collection, which includes short bursts of work."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_SAMPLE_TYPES = {"DEV_GPU_UTIL": 1, "DEV_MEM_COPY_UTIL": 2, "DEV_ENC_UTIL": 3, "DEV_DEC_UTIL": 4}
_GPM_METRICS: dict[str, tuple[Sequence[int], float]] = {
    "PROF_GR_ENGINE_ACTIVE": ([1], 0.01),
    "PROF_SM_ACTIVE": ([2], 0.01),
    "PROF_SM_OCCUPANCY": ([3], 0.01),
    "PROF_PIPE_TENSOR_ACTIVE": ([5], 0.01),
    "PROF_DRAM_ACTIVE": ([10], 0.01),
    "DEV_DEC_UTIL": ([*range(30, 38), *range(40, 48), 50], 1),
    "DEV_ENC_UTIL": (range(166, 170), 1),
}
"""The GPM metric ids and the scale of each DCGM field. A field with several ids takes their maximum."""
_GPM_METRIC_IDS = [metric_id for metric_ids, _ in _GPM_METRICS.values() for metric_id in metric_ids]
WHOLE_GPU = -1


class ActivitySampler:
    """Samples one GPU. The results have DCGM's units, and its field names without the prefix DCGM_FI_."""

    def __init__(self) -> None:
        self._last_timestamps: dict[str, int] = {}
        """NVML's timestamp, in microseconds, of the newest sample of each field."""
        self._buffered_percents: dict[str, list[int]] = defaultdict(list)
        self._gpm_samples: dict[int, Any] = {}

    def drain_buffers(self, library: Any, handle: Any) -> None:
        """Read the driver's sample buffers. They hold about 15 s, so call this at a shorter interval."""
        for field, sample_type in _SAMPLE_TYPES.items():
            with suppress(library.NVMLError):
                last_timestamp = self._last_timestamps.get(field, 0)
                _, samples = library.nvmlDeviceGetSamples(handle, sample_type, last_timestamp)
                samples = [sample for sample in samples if sample.timeStamp > last_timestamp]
                self._last_timestamps[field] = max(
                    (sample.timeStamp for sample in samples), default=last_timestamp
                )
                # Discard the first read, whose samples can belong to an earlier job.
                if last_timestamp:
                    self._buffered_percents[field] += (sample.sampleValue.uiVal for sample in samples)

    def collect_buffer_means(self, library: Any, handle: Any) -> dict[str, float]:
        self.drain_buffers(library, handle)
        percents = self._buffered_percents
        self._buffered_percents = defaultdict(list)
        return {field: sum(values) / len(values) for field, values in percents.items() if values}

    def collect_gpm_means(
        self, library: Any, handle: Any, instance_ids: Sequence[int]
    ) -> dict[int, dict[str, float]]:
        """Return the means for each of `instance_ids`, which are GPU instance ids or WHOLE_GPU."""
        previous_samples = self._gpm_samples
        self._gpm_samples = {}
        means = {}
        try:
            for instance_id in instance_ids:
                with suppress(library.NVMLError):
                    if not library.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                        break
                    sample = _read_gpm_sample(library, handle, instance_id)
                    self._gpm_samples[instance_id] = sample
                    if instance_id in previous_samples:
                        means[instance_id] = _compute_gpm_means(
                            library, previous_samples[instance_id], sample
                        )
        finally:
            for sample in previous_samples.values():
                library.nvmlGpmSampleFree(sample)
        return means


def _read_gpm_sample(library: Any, handle: Any, instance_id: int) -> Any:
    sample = library.nvmlGpmSampleAlloc()
    try:
        if instance_id == WHOLE_GPU:
            return library.nvmlGpmSampleGet(handle, sample)
        return library.nvmlGpmMigSampleGet(handle, instance_id, sample)
    except library.NVMLError:
        library.nvmlGpmSampleFree(sample)
        raise


def _compute_gpm_means(library: Any, first_sample: Any, second_sample: Any) -> dict[str, float]:
    request = library.c_nvmlGpmMetricsGet_t()
    request.version = library.NVML_GPM_METRICS_GET_VERSION
    request.numMetrics = len(_GPM_METRIC_IDS)
    request.sample1 = first_sample
    request.sample2 = second_sample
    metrics = request.metrics[: len(_GPM_METRIC_IDS)]
    for metric, metric_id in zip(metrics, _GPM_METRIC_IDS, strict=True):
        metric.metricId = metric_id
    library.nvmlGpmMetricsGet(request)
    percents = {
        metric.metricId: min(metric.value, 100)
        for metric in metrics
        if not metric.nvmlReturn and 0 <= metric.value < 101
    }
    return {
        field: scale * max(values)
        for field, (metric_ids, scale) in _GPM_METRICS.items()
        if (values := [percents[metric_id] for metric_id in metric_ids if metric_id in percents])
    }
