"""Client for the Prometheus query API. User input enters a query only as an escaped, quoted string."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from otelproc.reports.client import MAX_ERROR_LENGTH, ApiClient, ClientSettings
from otelproc.reports.model import QueryError

type SeriesLabels = dict[str, str]

_READ_CHUNK_BYTES = 1 << 20
_JSON_PUNCTUATION_TO_SPACES = bytes.maketrans(b'[]",', b"    ")


def build_matcher(label: str, values: Iterable[str], operator: str = "=~") -> str:
    pattern = "|".join(map(re.escape, values))
    return f"{label}{operator}{json.dumps(pattern, ensure_ascii=False)}"


def build_selector(metric_name: str, conditions: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Build a PromQL selector. Each condition is an attribute name and its allowed values."""
    matchers = (
        build_matcher("slurm_cluster" if attribute == "cluster" else attribute, allowed_values)
        for attribute, allowed_values in conditions
    )
    return f"{metric_name}{{{','.join(matchers)}}}"


class SampleSeries(msgspec.Struct):
    """The stored samples of one series."""

    labels: SeriesLabels = msgspec.field(name="metric")
    encoded_samples: msgspec.Raw = msgspec.field(name="values", default=msgspec.Raw(b"[]"))
    """The JSON array of [TIME, "VALUE"] pairs, in ascending order of time."""

    def list_numbers(self) -> list[bytes]:
        """Return the text of each sample's time and value, alternating."""
        return bytes(self.encoded_samples).translate(_JSON_PUNCTUATION_TO_SPACES).split()

    def iter_samples(self) -> Iterator[tuple[float, float]]:
        numbers = map(float, self.list_numbers())
        return zip(numbers, numbers, strict=True)


class _Result[T](msgspec.Struct):
    result: list[T]


class _Response(msgspec.Struct):
    status: str
    error: str = ""
    data: msgspec.Raw = msgspec.Raw(b"null")


class PrometheusClient:
    def __init__(self, url: str, settings: ClientSettings) -> None:
        self._client = ApiClient(url, settings, "is this the URL of Prometheus?")

    def _fetch_data[T](self, method: str, path: str, parameters: Mapping[str, Any], data_type: type[T]) -> T:
        response = self._client.send_request(f"/api/v1/{path}", parameters, method=method)
        address = self._client.redacted_address
        try:
            body = msgspec.json.decode(b"".join(response.iter_content(_READ_CHUNK_BYTES)), type=_Response)
            if body.status != "success":
                raise QueryError(f"{address} rejected a query: {body.error[:MAX_ERROR_LENGTH]}")
            return msgspec.json.decode(body.data, type=data_type)
        except OSError:
            raise QueryError(f"the response from {address} was truncated") from None
        except ValueError, msgspec.DecodeError:
            raise QueryError(
                f"{address} returned HTTP status {response.status_code} "
                "with a body that is not a Prometheus API response"
            ) from None

    def fetch_result(self, path: str, parameters: Mapping[str, Any]) -> list[Any]:
        """Post `parameters` to /api/v1/`path`, and return `data.result` from the response."""
        return self._fetch_data("POST", path, parameters, _Result[Any]).result

    def fetch_label_values(
        self, label: str, selector: str | None, since_seconds: float, until_seconds: float
    ) -> list[str]:
        """Read the index only. The result can include series from outside the time range."""
        parameters = {"match[]": selector, "start": since_seconds, "end": until_seconds}
        return self._fetch_data("GET", f"label/{label}/values", parameters, list[str])

    def fetch_samples(self, selector: str, since_seconds: float, until_seconds: float) -> list[SampleSeries]:
        """Return the stored samples in the time range. Prometheus 3 omits one at `since_seconds`."""
        window_ms = max(1, round((until_seconds - since_seconds) * 1000))
        parameters = {"query": f"{selector}[{window_ms}ms]", "time": until_seconds}
        return self._fetch_data("POST", "query", parameters, _Result[SampleSeries]).result

    def query_instant(self, expression: str, time_seconds: float) -> list[tuple[SeriesLabels, float]]:
        result = self.fetch_result("query", {"query": expression, "time": time_seconds})
        return [(series["metric"], float(series["value"][1])) for series in result]

    def query_range(
        self, expression: str, start_seconds: float, step_seconds: float, step_count: int
    ) -> list[tuple[SeriesLabels, dict[int, float]]]:
        """Return the labels of each series, and its values keyed by step index, from 0 to `step_count`."""
        end_seconds = start_seconds + step_count * step_seconds
        parameters = {"query": expression, "start": start_seconds, "end": end_seconds, "step": step_seconds}
        result = []
        for series in self.fetch_result("query_range", parameters):
            values_by_step = {
                round((time_seconds - start_seconds) / step_seconds): float(value)
                for time_seconds, value in series["values"]
            }
            result.append((series["metric"], values_by_step))
        return result
