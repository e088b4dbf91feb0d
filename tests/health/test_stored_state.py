"""The health state is stored in one map and two tables. It loads if any of them is missing or corrupt."""

import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from otelproc.health.sample_times import SampleTimes
from otelproc.health.state import NodeHealth
from otelproc.health.store import HealthStore
from otelproc.processors.health.processor import HealthProcessor
from otelproc.runtime.tracked_map import InMemoryMap
from otelproc.storage.map_names import MapName
from support.environment import DATA_DIRECTORY
from support.faults import build_node_scrape
from support.harness import BASE_TIME, ProcessorHarness


def send_scrapes(harness, start_offset_seconds, end_offset_seconds, overrides=None):
    for time_seconds in range(BASE_TIME + start_offset_seconds, BASE_TIME + end_offset_seconds, 30):
        harness.poll_slurm(time_seconds)
        harness.run_timers(time_seconds)
        metrics = build_node_scrape(time_seconds, overrides)
        harness.send([metric for metric in metrics if not metric.name.startswith("node_")])


def test_the_sample_times_of_a_node_without_changes_survive_a_restart(harness):
    harness.add_processor(HealthProcessor, "health")
    send_scrapes(harness, 0, 300)
    harness.restart()
    assert harness.get_report("check")["checked"] == {"n1": BASE_TIME + 240}


@pytest.mark.parametrize("name", [MapName.NODE_HEALTH, MapName.HEALTH_GPU_TIMES, MapName.HEALTH_NODE_TIMES])
def test_a_corrupt_map_or_table_causes_no_finding(tmp_path, name):
    with closing(ProcessorHarness(tmp_path).add_processor(HealthProcessor, "health")) as harness:
        send_scrapes(harness, 0, 300)
        harness.commit_checkpoint()
    with closing(sqlite3.connect(tmp_path / "state.db")) as database, database:
        database.execute("UPDATE pages SET data = x'c1' WHERE map = ?", (f"metrics health {name}",))

    with closing(ProcessorHarness(tmp_path).add_processor(HealthProcessor, "health")) as harness:
        assert harness.resources.checkpoint_store.was_corrupt
        send_scrapes(harness, 300, 600)
        assert harness.events == []
        send_scrapes(harness, 600, 660, {"lost": 1})
        assert [event.labels["check"] for event in harness.events] == ["gpu_count"]


def test_the_state_of_format_1_loads_completely(tmp_path):
    database_path = shutil.copy(DATA_DIRECTORY / "state-1" / "state.db", tmp_path)
    with closing(sqlite3.connect(database_path)) as database:
        query = "SELECT data FROM pages WHERE map LIKE ?"
        pages = [page for (page,) in database.execute(query, (f"% {MapName.NODE_HEALTH}",))]

    def decode_pages():
        decode_page = msgspec.msgpack.Decoder(dict[str, NodeHealth]).decode
        return InMemoryMap(entry for page in pages for entry in decode_page(page).items())

    store = HealthStore(decode_pages(), SampleTimes.create_in_memory())
    expected_by_node = decode_pages()
    assert any(node_health.gpus for node_health in expected_by_node.values())
    for node, expected in expected_by_node.items():
        node_health = store.load_node_health(node)
        expected.row = node_health.row
        for key, gpu in expected.gpus.items():
            gpu.row = node_health.gpus[key].row
        # No rule reads the previous input time of a GPU check, so the table omits it.
        for (is_gpu_check, check_name), (_, last_seconds) in expected.input_times_seconds.items():
            if is_gpu_check:
                expected.input_times_seconds[True, check_name] = (last_seconds, last_seconds)
        assert node_health == expected
