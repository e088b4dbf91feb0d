"""The finding history lists every job that ran on a GPU while a finding was active."""

import pytest
from structlog.testing import capture_logs

from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.health.processor import HealthProcessor
from otelproc.processors.usage import UsageProcessor
from support.fakes import make_job
from support.harness import BASE_TIME
from support.scenario import JobScenario, make_readings


def build_scrape(time_seconds):
    """Return a scrape every 25 s, except at offset 200. GPU 0 is overheated from offset 100 to 400."""
    offset_seconds = time_seconds - BASE_TIME
    if offset_seconds % 25 or offset_seconds == 200:
        return []
    return [
        *make_readings(time_seconds, 0, util=50, celsius=99 if 100 <= offset_seconds < 400 else 40),
        *make_readings(time_seconds, 1, util=50, celsius=40),
    ]


@pytest.fixture
def scenario(harness):
    harness.add_processor(GpuProcessor, "gpu")
    harness.add_processor(UsageProcessor, "usage")
    harness.add_processor(HealthProcessor, "health", retention="1h", skip=["gpu_count", "leftovers"])
    return JobScenario(
        harness,
        (make_job(100, BASE_TIME), BASE_TIME + 50),
        (make_job(101, BASE_TIME + 60), BASE_TIME + 150),
        (make_job(102, BASE_TIME + 200), BASE_TIME + 210),  # This job runs between two samples.
        (make_job(103, BASE_TIME + 300), BASE_TIME + 450),
        (make_job(104, BASE_TIME + 500), None),
        (make_job(105, BASE_TIME, gres=["gpu:1(IDX:1)"]), None),
    )


def run_scenario(scenario, start_offset_seconds, end_offset_seconds):
    scenario.run_steps(
        range(BASE_TIME + start_offset_seconds, BASE_TIME + end_offset_seconds, 5), build_scrape
    )
    scenario.harness.commit_checkpoint()


def get_history_rows(harness, since=BASE_TIME, **query):
    return harness.get_report("check", since=since, **query)["rows"]


@pytest.fixture
def ended_finding(harness, scenario):
    """Run the whole scenario, with a restart while the finding is active."""
    run_scenario(scenario, 0, 250)
    harness.restart()
    run_scenario(scenario, 250, 600)


def test_an_active_finding_has_no_end_time(harness, scenario):
    run_scenario(scenario, 0, 250)
    assert [row["until"] for row in get_history_rows(harness)] == [None]


def test_an_ended_finding_moves_to_the_history_with_every_affected_job(harness, ended_finding):
    assert harness.get_report("check")["rows"] == []
    (row,) = get_history_rows(harness)
    assert (row["level"], row["gpu"]) == ("critical", "0")
    assert (row["since"], row["until"]) == (BASE_TIME + 100, BASE_TIME + 400)
    assert row["jobs"] == "101 (alice), 102 (bob), 103 (alice)"


def test_the_history_is_filtered_by_user_time_and_node(harness, ended_finding):
    assert get_history_rows(harness, restricted_to_user="bob")[0]["jobs"] == "102 (bob)"
    assert get_history_rows(harness, since=BASE_TIME + 401) == []
    assert get_history_rows(harness, nodes="n2") == []


def test_the_report_of_each_affected_job_has_the_finding(harness, ended_finding):
    findings_by_job = {
        job_id: harness.get_report("job", job=str(job_id)).get("findings") for job_id in range(100, 106)
    }
    assert [job_id for job_id, rows in findings_by_job.items() if rows] == [101, 102, 103]
    assert findings_by_job[102][0]["finding"] == "The temperature is 99°C."


def test_an_ended_finding_is_deleted_after_the_retention_period(harness, scenario, ended_finding):
    scenario.run_step(BASE_TIME + 7200)
    harness.commit_checkpoint()
    assert "temperature" not in [row["check"] for row in get_history_rows(harness)]


def test_the_gpu_report_has_the_active_finding(harness, scenario):
    run_scenario(scenario, 0, 130)
    assert [row["finding"] for row in harness.get_report("gpus")["rows"]] == ["temperature (critical)", None]


def test_a_new_finding_is_logged(scenario):
    with capture_logs() as log_entries:
        run_scenario(scenario, 0, 130)
    (entry,) = (entry for entry in log_entries if entry["event"] == "health is critical")
    assert (entry["node"], entry["gpu"], entry["job_id"]) == ("n1", "0", "101")
    assert entry["finding"] == "The temperature is 99°C."
