"""The keys of `retry_on_failure` have the effects that docs/configuration.md describes."""

import asyncio
from types import SimpleNamespace

import pytest

from otelproc.component import Context, Payload, RetryableError, RetryConfig
from otelproc.service import retry_sender


@pytest.fixture
def record_retry_delays(harness, monkeypatch):
    """Return a function that sends one request, which fails `failure_count` times, and returns the delays."""

    def send_request(failure_count, **options):
        delays_seconds = []

        async def record_delay(delay_seconds):
            delays_seconds.append(delay_seconds)

        async def send_payload(payload):
            if len(delays_seconds) < failure_count:
                raise RetryableError("the backend is unavailable")

        sender = retry_sender.RetrySender(
            SimpleNamespace(send=send_payload),
            RetryConfig.model_validate(options),
            Context(harness.resources, "write", "metrics"),
            lambda payload: None,
        )
        with monkeypatch.context() as patch:
            patch.setattr(asyncio, "sleep", record_delay)
            patch.setattr(retry_sender, "time", SimpleNamespace(monotonic=lambda: sum(delays_seconds)))
            harness.run(sender.send_payload(Payload(b"request", 1)))
        return delays_seconds

    return send_request


def test_the_delay_grows_by_multiplier_up_to_max_interval(record_retry_delays):
    assert record_retry_delays(5, multiplier=3, randomization_factor=0) == [1, 3, 9, 15, 15]


def test_randomization_factor_sets_the_range_of_the_jitter(record_retry_delays):
    """With 300 delays, the probability that a correct implementation fails is below 1e-40."""
    delays_seconds = record_retry_delays(300, multiplier=1, randomization_factor=0.75)
    assert 0.25 <= min(delays_seconds) < 0.7
    assert 1.3 < max(delays_seconds) <= 1.75


def test_a_failed_request_is_dropped_if_retries_are_disabled(harness, record_retry_delays):
    assert record_retry_delays(1, enabled=False) == []
    assert harness.get_counts_by_label("dropped_points_total", "reason").total() == 1


def test_a_request_is_dropped_after_max_elapsed_time(harness, record_retry_delays):
    """The attempt at 4 s is the first that fails after the limit."""
    delays_seconds = record_retry_delays(10, multiplier=1, randomization_factor=0, max_elapsed_time="3500ms")
    assert delays_seconds == [1, 1, 1, 1]
    assert harness.get_counts_by_label("dropped_points_total", "reason").total() == 1
