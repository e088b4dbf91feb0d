"""Post an export request, and convert an HTTP error response to an exception for the retry loop."""

import re
import time
from collections.abc import Container, Mapping
from email.utils import parsedate_to_datetime

from otelproc.component.errors import PermanentError, RetryableError, SplittableError
from otelproc.transport.http_client import HttpClient, HttpResponse, TransportError

_CONFIG_HINTS_BY_STATUS = {
    **dict.fromkeys((301, 302, 303, 307, 308), "set `endpoint` to the target of the redirect"),
    **dict.fromkeys((401, 403, 407), "check the credentials"),
    **dict.fromkeys((404, 405, 410, 421), "check the URL in `endpoint`"),
    408: "the request timed out",
    415: "check `compression`, and check that the URL is for this protocol",
}
"""These statuses do not indicate invalid data, so the request stays queued until the cause is fixed."""
_SPLITTABLE_STATUSES = (400, 409, 413, 422)

_TLS_REQUIRED_PATTERN = re.compile(
    r"HTTP request (was sent )?to (an )?HTTPS|SSL certificate|speaking plain HTTP"
)
_UNSUPPORTED_FORMAT_PATTERN = re.compile(
    r"unsupported (compression|content type|Content-Encoding)", re.IGNORECASE
)
SAMPLE_TOO_OLD_PATTERN = re.compile(r"out of bounds|too old|timestamp-too-old")
_LATE_SAMPLE_PATTERN = re.compile(rf"{SAMPLE_TOO_OLD_PATTERN.pattern}|out[ -]of[ -]order")
_LATE_SAMPLE_HINT = "to accept samples this late, the backend needs a longer out_of_order_time_window"
_DATA_ERROR_AS_500_PATTERN = re.compile(r"^too old sample|invalid temporality and type combination")
"""Prometheus 2.39 to 2.49 return status 500 for the first data error, and Prometheus 3 for the second."""
_REFUSED_COUNT_PATTERN = re.compile(r"(\d+) series were rejected|add (\d+) (?:samples|series)")
"""The first alternative matches Mimir's message, and the second matches Thanos's."""
_TOO_LARGE_PATTERN = re.compile(r"ingestion burst size limit|err-mimir-distributor-max-")


def parse_retry_after_seconds(response: HttpResponse) -> float | None:
    """Return the delay in the Retry-After header, or None if the header is missing or invalid."""
    header = response.headers.get("Retry-After", "").strip()
    try:
        if header.isdigit():
            return float(header)
        return parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError, OverflowError:
        return None


async def post_request(client: HttpClient, body: bytes, headers: Mapping[str, str]) -> HttpResponse:
    """Post `body`, and return the response. Raise RetryableError if no response is received."""
    try:
        return await client.send_request(headers=headers, body=body)
    except TransportError as error:
        raise RetryableError(str(error)) from None


def _find_config_hint(response: HttpResponse) -> str | None:
    """Return how to fix the exporter's config, if `response` indicates a problem with it."""
    if response.status == 400 and _TLS_REQUIRED_PATTERN.search(response.excerpt):
        return "check `tls` and the URL's scheme"
    if response.status == 400 and _UNSUPPORTED_FORMAT_PATTERN.search(response.excerpt):
        return "set `compression: gzip`, and check that the URL is for this protocol"
    return _CONFIG_HINTS_BY_STATUS.get(response.status)


def _is_splittable_by_message(response: HttpResponse) -> bool:
    """Return whether the body reports a size limit or invalid data, even if the status is retryable."""
    if response.status < 500:
        return bool(_TOO_LARGE_PATTERN.search(response.excerpt))
    return response.status == 500 and bool(_DATA_ERROR_AS_500_PATTERN.search(response.excerpt))


def _is_partial_write(response: HttpResponse) -> bool:
    """Return whether Mimir or Thanos stored the valid samples before it reported the invalid ones."""
    if response.status == 400:
        return "err-mimir-" in response.excerpt
    if "err-mimir-max-active-series" in response.excerpt:
        return True
    return response.status == 409 and bool(re.search(r"add \d+ |conflict", response.excerpt))


def raise_for_status(
    client: HttpClient, response: HttpResponse, retryable_statuses: Container[int], hint: str = ""
) -> None:
    """Raise RetryableError, SplittableError or PermanentError unless the status of `response` is 2xx.

    If `hint` is not empty, it replaces the default advice at the end of the error message.
    """
    status = response.status
    if 200 <= status < 300:
        return
    config_hint = _find_config_hint(response)
    advice = hint or config_hint
    if not advice and _LATE_SAMPLE_PATTERN.search(response.excerpt):
        advice = _LATE_SAMPLE_HINT
    message = "; ".join(
        filter(None, (f"{client.describe_destination()} returned status {status}", response.excerpt, advice))
    )

    if config_hint:
        raise RetryableError(message, parse_retry_after_seconds(response))
    if _is_splittable_by_message(response):
        raise SplittableError(message)
    if _is_partial_write(response):
        matches = _REFUSED_COUNT_PATTERN.findall(response.excerpt)
        refused_counts = [int(mimir_count or thanos_count) for mimir_count, thanos_count in matches]
        # Thanos repeats its count for each replica, so the counts must not be summed.
        raise PermanentError(message, max(refused_counts, default=1), is_count_exact=bool(refused_counts))
    # Proxies differ in the status for an unreachable backend. tinyproxy returns 500.
    if status in retryable_statuses or (status >= 500 and client.is_forwarded):
        raise RetryableError(message, parse_retry_after_seconds(response), may_be_data_error=status == 500)
    if status in _SPLITTABLE_STATUSES:
        raise SplittableError(message)
    raise PermanentError(message)
