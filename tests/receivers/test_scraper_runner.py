"""How ScraperRunner isolates failed scrapers, and the errors that it records for them."""

import asyncio
import threading

import pytest

from otelproc.hardware.scraper_runner import ScraperRunner


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [(OSError("I/O error"), "I/O error"), (PermissionError(), "PermissionError")],
    ids=["with a message", "without a message"],
)
def test_recorded_failure_keeps_its_type_and_has_a_message(error, expected_message):
    def raise_error():
        raise error

    runner = ScraperRunner(timeout_seconds=10)
    assert asyncio.run(runner.run_scrapers({"PCIe": raise_error})) == []
    assert type(runner.failures["PCIe"]) is type(error)
    assert str(runner.failures["PCIe"]) == expected_message


def test_scraper_starts_while_the_previous_one_is_blocked():
    second_started = threading.Event()
    runner = ScraperRunner(timeout_seconds=10)
    scrapers = {"GPU 0": second_started.wait, "GPU 1": second_started.set}
    assert asyncio.run(runner.run_scrapers(scrapers)) == [True, None]
