"""A GPU keeps its identity, and the mapping to Slurm's indices is checked against memory use."""

import pytest

from otelproc.attribution.mapping.discovery import OrderDiscovery
from otelproc.attribution.mapping.node_mapping import IndexMismatch
from otelproc.hardware.inventory import PhysicalGpu
from otelproc.processors.gpu import GpuProcessor
from otelproc.processors.usage import UsageProcessor
from otelproc.settings.model import SetupError
from otelproc.slurm import gres_conf
from support import fakes
from support.fakes import make_ended_job, make_job
from support.harness import BASE_TIME
from support.order_simulation import DAY_SECONDS, simulate_nodes
from support.otlp import STALE, make_gauge
from support.scenario import JobScenario, make_readings


def make_gpu_job(job_id, index, start=BASE_TIME, **fields):
    return make_job(job_id, start, gres=[f"gpu:1(IDX:{index})"], **fields)


def build_scrape(time, gpu_ids, value=300.0, **labels):
    """`gpu_ids` has one letter for each GPU that the exporter reports, in the exporter's order."""
    return [
        make_gauge(time, value, Hostname="n1", gpu=index, UUID=f"GPU-{gpu_id}", **labels)
        for index, gpu_id in enumerate(gpu_ids)
    ]


def get_attributed_jobs(harness, metrics, resource=None):
    """Send `metrics`, and return the job ID of each point, or its GPU state if it has no job."""
    points = harness.send(metrics, resource)[: len(metrics)]
    return [point.labels.get("job_id", point.labels["gpu_state"]) for point in points]


def get_mapping_status(harness):
    return harness.cluster.mapper.get_status("n1")


@pytest.fixture
def four_gpus(harness):
    harness.nodes = [fakes.make_node("n1", "gpu:4")]
    harness.poll_slurm(BASE_TIME + 100, make_gpu_job(101, 0), make_gpu_job(103, 2), make_gpu_job(104, 3))
    harness.send(build_scrape(BASE_TIME + 1, "abcd"))
    return harness


@pytest.mark.parametrize("should_restart", [False, True])
def test_each_gpu_keeps_its_job_when_the_exporter_renumbers(four_gpus, should_restart):
    if should_restart:
        four_gpus.restart()
    assert get_attributed_jobs(four_gpus, build_scrape(BASE_TIME + 11, "acd")) == ["101", "103", "104"]


def test_stale_markers_of_the_old_numbering_do_not_affect_the_new_numbering(four_gpus):
    markers = build_scrape(BASE_TIME + 11, "abcd", STALE)[1:]
    jobs = get_attributed_jobs(four_gpus, build_scrape(BASE_TIME + 11, "acd") + markers)
    assert jobs == ["101", "103", "104", "free", "103", "104"]
    assert get_attributed_jobs(four_gpus, build_scrape(BASE_TIME + 21, "acd")) == ["101", "103", "104"]


def test_allocation_series_follow_the_new_numbering(four_gpus):
    points = four_gpus.send(build_scrape(BASE_TIME + 11, "acd"))
    allocations = [
        point for point in points if point.name == "slurm_gpu_allocation" and point.value is not STALE
    ]
    assert {point.labels["job_id"]: point.labels["gpu"] for point in allocations} == {
        "101": "0",
        "103": "1",
        "104": "2",
    }


def test_energy_of_a_renumbered_gpu_is_added_to_the_same_job(make_harness):
    harness = make_harness().add_processor(GpuProcessor, "gpu").add_processor(UsageProcessor, "usage")
    harness.nodes = [fakes.make_node("n1", "gpu:4")]
    watts = {"a": 100, "b": 70, "c": 300, "d": 500}

    def build_metrics(time):
        gpu_ids = "abcd" if time < BASE_TIME + 100 else "acd"
        return [
            metric
            for index, gpu_id in enumerate(gpu_ids)
            for metric in make_readings(
                time, index, labels={"UUID": f"GPU-{gpu_id}"}, watts=watts[gpu_id], util=time % 97
            )
        ]

    scenario = JobScenario(
        harness, (make_gpu_job(103, 2), BASE_TIME + 200), (make_gpu_job(104, 3), BASE_TIME + 200)
    )
    scenario.run_steps(range(BASE_TIME, BASE_TIME + 230, 10), build_metrics)
    joules = [harness.get_report("job", job=str(job_id))["energy_kwh"] * 3.6e6 for job_id in (103, 104)]
    assert joules == pytest.approx([300 * 200, 500 * 200])


def test_replacement_gpu_inherits_the_index_of_the_replaced_gpu(four_gpus):
    four_gpus.send(build_scrape(BASE_TIME + 11, "abd"))
    assert get_attributed_jobs(four_gpus, build_scrape(BASE_TIME + 21, "abxd")) == [
        "101",
        "free",
        "103",
        "104",
    ]


def test_new_gpu_in_a_renumbered_and_incomplete_set_is_unknown(four_gpus):
    assert get_attributed_jobs(four_gpus, build_scrape(BASE_TIME + 11, "cxd")) == ["103", "unknown", "104"]


def test_without_hardware_ids_the_node_is_unknown_while_a_gpu_is_missing(harness):
    harness.nodes = [fakes.make_node("n1", "gpu:4")]
    harness.poll_slurm(BASE_TIME + 100, make_gpu_job(103, 2))
    jobs = [
        get_attributed_jobs(
            harness,
            [make_gauge(BASE_TIME + step, name="gpu_util", gpu_index=index) for index in range(count)],
            {"host.name": "n1"},
        )
        for step, count in enumerate((4, 3, 4))
    ]
    assert jobs == [["free", "free", "103", "free"], ["unknown"] * 3, ["free", "free", "103", "free"]]


def test_format_1_index_mismatches_are_migrated(harness):
    mismatches = harness.resources.checkpoint_store.open_persistent_map(
        "metrics slurm shifts", str, IndexMismatch
    )
    mismatches["n1"] = IndexMismatch("slices_not_placed", 0)
    harness.restart()
    harness.restart()
    harness.poll_slurm(BASE_TIME + 5, make_job(101, BASE_TIME))
    assert harness.get_gpu_jobs(BASE_TIME + 1, indices=[0]) == ["unknown"]


def simulate_swapped_node(harness, runs, times, get_gpus_used_without_job=lambda time: ()):
    """Simulate a node whose GPUs 0 and 1 are GRES indices 1 and 0. Return their jobs at each of `times`."""
    jobs = {}
    for time in times:
        running_jobs = [job for job, end_time in runs if job["start_time"] <= time < end_time]
        ended_jobs = [
            make_ended_job(job, end_time) for job, end_time in runs if end_time <= time < end_time + 300
        ]
        harness.poll_slurm(time, *running_jobs, *ended_jobs)
        busy_gpus = set(get_gpus_used_without_job(time))
        for job in running_jobs:
            if job["name"] != "idle" and time >= job["start_time"] + 10:
                gres_index = int(job["gres_detail"][0][-2])
                busy_gpus.add(1 - gres_index)
        metrics = [
            metric
            for gpu in range(2)
            for metric in make_readings(
                time, gpu, labels={"UUID": f"GPU-{gpu}"}, mib=9000 * (gpu in busy_gpus), watts=70 + time % 7
            )
        ]
        jobs[time] = get_attributed_jobs(harness, metrics)[::2]
    return jobs


@pytest.fixture
def two_gpus(harness):
    harness.nodes = [fakes.make_node("n1", "gpu:2")]
    return harness


THREE_RUNS = [
    (make_gpu_job(101 + run_index, 0, BASE_TIME + 20 + 200 * run_index), BASE_TIME + 120 + 200 * run_index)
    for run_index in range(3)
]


def test_memory_use_on_a_free_gpu_at_job_start_contradicts_the_assumed_order(two_gpus):
    jobs = simulate_swapped_node(two_gpus, THREE_RUNS, range(BASE_TIME, BASE_TIME + 200, 10))
    assert jobs[BASE_TIME + 10] == ["free"] * 2
    assert jobs[BASE_TIME + 40] == ["unknown"] * 2
    assert jobs[BASE_TIME + 190] == ["free"] * 2
    two_gpus.restart()
    assert get_mapping_status(two_gpus) == "contradicted"


def test_repeated_observations_infer_the_order_and_it_survives_a_restart(two_gpus):
    simulate_swapped_node(two_gpus, THREE_RUNS, range(BASE_TIME, BASE_TIME + 600, 10))
    two_gpus.restart()
    jobs = simulate_swapped_node(
        two_gpus, [(make_gpu_job(200, 0, BASE_TIME + 600), BASE_TIME + 900)], [BASE_TIME + 610]
    )
    assert jobs == {BASE_TIME + 610: ["free", "200"]}
    assert [row["mapping"] for row in two_gpus.get_report("gpus")["rows"]] == ["inferred"] * 2


def test_two_observations_are_too_few_to_infer_an_order(two_gpus):
    simulate_swapped_node(two_gpus, THREE_RUNS[:2], range(BASE_TIME, BASE_TIME + 600, 10))
    assert get_mapping_status(two_gpus) == "contradicted"


def test_contradiction_is_retracted_when_the_memory_use_does_not_end_with_the_job(two_gpus):
    idle_run = (make_gpu_job(101, 0, BASE_TIME + 20, name="idle"), BASE_TIME + 9000)
    jobs = simulate_swapped_node(
        two_gpus,
        [idle_run],
        range(BASE_TIME, BASE_TIME + 300, 10),
        lambda time: [1] * (BASE_TIME + 30 <= time < BASE_TIME + 100),
    )
    assert jobs[BASE_TIME + 60] == ["unknown"] * 2
    assert jobs[BASE_TIME + 290] == ["101", "free"]


def test_a_configured_order_that_memory_use_contradicts_is_replaced_and_reported(make_harness):
    harness = make_harness(device_order={"n1": ["0", "1"]})
    harness.nodes = [fakes.make_node("n1", "gpu:2")]
    simulate_swapped_node(harness, THREE_RUNS[:1], range(BASE_TIME, BASE_TIME + 200, 10))
    assert get_mapping_status(harness) == "configured"
    simulate_swapped_node(harness, THREE_RUNS, range(BASE_TIME + 200, BASE_TIME + 600, 10))
    assert get_mapping_status(harness) == "inferred"
    assert any("contradicts" in finding.message for finding in harness.gpu_status.get_diagnostics())


@pytest.fixture(scope="module")
def simulated_days():
    return simulate_nodes(range(40))


def test_simulation_never_infers_a_wrong_order(simulated_days):
    assert not any(day.has_wrong_inference for day in simulated_days)


def test_simulation_detects_every_permuted_order_within_a_day(simulated_days):
    assert all(day.detection_seconds is not None for day in simulated_days if day.is_permuted)


def test_simulation_infers_some_permuted_orders_within_a_day(simulated_days):
    assert sum(day.inference_seconds is not None for day in simulated_days if day.is_permuted) >= 5


def test_simulation_rarely_contradicts_a_correct_order(simulated_days):
    contradicted_seconds = sum(day.contradicted_seconds for day in simulated_days if not day.is_permuted)
    assert contradicted_seconds < 0.05 * 20 * DAY_SECONDS


MINOR_SOURCES = {
    "a gauge": lambda index, minor: make_gauge(BASE_TIME + 1, minor, "DCGM_FI_DEV_MINOR_NUMBER", gpu=index, UUID=f"GPU-{index}"),
    "a label": lambda index, minor: make_gauge(BASE_TIME + 1, gpu=index, UUID=f"GPU-{index}", DCGM_FI_DEV_MINOR_NUMBER=minor),
    "jobstats": lambda index, minor: make_gauge(BASE_TIME + 1, name="nvidia_gpu_duty_cycle", ordinal=index, minor_number=minor),
    "the node receiver": lambda index, minor: make_gauge(BASE_TIME + 1, 1, "node_gpu_info", gpu=index, gpu_uuid=index + 0xABCDEF00, device_file=f"nvidia{minor}"),
}  # fmt: skip


@pytest.mark.parametrize("conf", ["AutoDetect=nvidia", "NodeName=n[1-9] Name=gpu File=/dev/nvidia[0-1]"])
@pytest.mark.parametrize("build_point", MINOR_SOURCES.values(), ids=list(MINOR_SOURCES))
def test_a_gateway_discovers_the_order_from_gres_conf_and_minor_numbers(
    two_gpus, tmp_path, monkeypatch, conf, build_point
):
    (tmp_path / "gres.conf").write_text(conf)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    two_gpus.poll_slurm(BASE_TIME + 5, make_gpu_job(101, 0), make_gpu_job(102, 1))
    two_gpus.run(two_gpus.cluster.start())
    two_gpus.send([build_point(0, 1), build_point(1, 0)], {"host.name": "n1"})
    assert two_gpus.get_gpu_jobs(BASE_TIME + 2, indices=range(2)) == ["102", "101"]
    assert get_mapping_status(two_gpus) == "discovered"


def build_physical_gpu(index, minor, *instance_ids):
    return PhysicalGpu(
        index,
        "",
        "",
        (f"nvidia{minor}",),
        minor,
        tuple((str(instance_id), "") for instance_id in instance_ids),
    )


DETECTED_ORDERS = {
    "slices by instance id": ("nvml", "24.11.5", [build_physical_gpu(0, 0, 2, 3, 9, 7)], "0/2 0/3 0/7 0/9"),
    "sliced GPUs by minor number, after whole GPUs": ("nvml", "26.05.1", [build_physical_gpu(0, 2, 1), build_physical_gpu(1, 1, 1), build_physical_gpu(2, 3), build_physical_gpu(3, 0)], "2 3 1/1 0/1"),
    "slices by NVML's position up to 23.02.6": ("nvml", "22.05.8", [build_physical_gpu(0, 1, 9, 7), build_physical_gpu(1, 0, 2, 3)], "1/2 0/9 1/3 0/7"),
    "full, where both plugins agree": ("full", "26.05.1", [build_physical_gpu(0, 0), build_physical_gpu(1, 1)], "0 1"),
}  # fmt: skip


@pytest.mark.parametrize(
    ("mode", "release", "gpus", "expected"), DETECTED_ORDERS.values(), ids=list(DETECTED_ORDERS)
)
def test_autodetected_devices_are_sorted_as_slurm_sorts_them(mode, release, gpus, expected):
    assert (
        gres_conf.build_autodetected_entries(gres_conf.GresConf(mode, []), gpus, release) == expected.split()
    )


def test_autodetect_full_has_no_order_where_the_plugins_disagree():
    with pytest.raises(SetupError, match="AutoDetect=full"):
        gres_conf.build_autodetected_entries(
            gres_conf.GresConf("full", []), [build_physical_gpu(0, 1), build_physical_gpu(1, 0)], "26.05.1"
        )


GRES_CONFS = {
    "clean": (b"Name=gpu File=/dev/nvidia[1,0]\n", ["102", "101"]),
    "a Latin-1 comment": (b"# r\xe9seau\nName=gpu File=/dev/nvidia[1,0]\n", ["102", "101"]),
    "a space after the backslash": (b"Name=gpu \\ \n File=/dev/nvidia[1,0]\n", ["102", "101"]),
    "a BOM and CRLF": (b"\xef\xbb\xbfName=gpu \\\r\n File=/dev/nvidia[1,0]\r\n", ["102", "101"]),
    "a missing include": (b"Include other.conf\n", ["unknown"] * 2),
    "a broken hostlist": (b"Name=gpu File=/dev/nvidia[1,0\n", ["unknown"] * 2),
}


@pytest.mark.parametrize(("conf", "expected"), GRES_CONFS.values(), ids=list(GRES_CONFS))
def test_sidecar_uses_the_gres_conf_order_or_unknown_and_never_the_exporter_index(
    two_gpus, tmp_path, monkeypatch, conf, expected
):
    (tmp_path / "gres.conf").write_bytes(conf)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    for minor in range(2):
        directory = tmp_path / f"proc/driver/nvidia/gpus/0000:0{minor}:00.0"
        directory.mkdir(parents=True)
        (directory / "information").write_text(f"Device Minor: {minor}\n")
    two_gpus.poll_slurm(BASE_TIME + 5, make_gpu_job(101, 0), make_gpu_job(102, 1))
    discovery = OrderDiscovery(two_gpus.cluster.mapper, two_gpus.cluster.poller.node_registry, tmp_path)
    two_gpus.run(discovery.refresh_order("n1"))
    assert two_gpus.get_gpu_jobs(BASE_TIME + 2, indices=range(2)) == expected
