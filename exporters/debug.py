"""The `debug` exporter, which prints each batch to standard output."""

from typing import Literal

from otelproc.component import NO_RECORDED_VALUE, Batch, ConfigModel, Context, DirectExporter, Metric
from otelproc.otlp.signals import SIGNALS


class DebugExporterConfig(ConfigModel):
    verbosity: Literal["basic", "normal", "detailed"] = "basic"
    """`basic` prints one line per resource, `normal` adds one line per data point, and `detailed` also
    prints resource attributes and timestamps."""


def _format_value(metric: Metric, value: float) -> str:
    if value is NO_RECORDED_VALUE:
        return "no value"
    return str(value) if metric.data_type.is_number else metric.data_type.name.lower()


class DebugExporter(DirectExporter):
    Config = DebugExporterConfig
    signals = SIGNALS

    def __init__(self, config: DebugExporterConfig, context: Context) -> None:
        self._verbosity = config.verbosity

    def export_batch(self, batch: Batch, arrival_ns: int) -> int:
        series_set = batch.series_set
        is_detailed = self._verbosity == "detailed"
        # Strings are printed with repr(), so that a job name cannot inject terminal escape sequences.
        resource_text = f" from {dict(series_set.resource.attributes)!r}" if is_detailed else ""
        lines = [f"{len(batch)} points{resource_text}"]
        if self._verbosity != "basic":
            for metric, attribute_set, time_ns, value in zip(
                series_set.metrics, series_set.attribute_sets, batch.timestamps_ns, batch.values, strict=True
            ):
                attributes = attribute_set.to_dict()
                if metric.extra_attribute:
                    attributes.update([metric.extra_attribute])
                time_text = f" at {time_ns}" if is_detailed else ""
                lines.append(f"  {metric.name!r} {attributes!r} {_format_value(metric, value)}{time_text}")
        print("\n".join(lines), flush=True)
        return len(batch)
