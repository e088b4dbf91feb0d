"""Measure past runs from exporter series that were backfilled into a real Prometheus."""

import math
import random
from collections import defaultdict

import msgspec
import pytest

from otelproc.accounting.imported_run import ImportedRun
from otelproc.reports.client import ClientSettings
from otelproc.reports.model import QueryError
from otelproc.reports.prometheus.client import PrometheusClient
from otelproc.reports.prometheus.past_usage import PastUsageReader, UnmeasuredReason
from otelproc.slurm.clients.sacct_runs import SacctRun
from otelproc.slurm.model import JobAttributes, JobDetails, SlurmNode
from support import fakes, servers
from support.exporter_history import SCRAPE_TIMES, ExporterHistory

ORIGIN_SECONDS = 1_749_999_600
"""The times in this file are relative to this one, which is one hour before the end of a query window."""
DCGM_BLANK_VALUE = 2147483632


def select_times(start_seconds, end_seconds, times=SCRAPE_TIMES):
    return [time_seconds for time_seconds in times if start_seconds <= time_seconds < end_seconds]


def exclude_times(start_seconds, end_seconds):
    return [time_seconds for time_seconds in SCRAPE_TIMES if not start_seconds <= time_seconds < end_seconds]


def make_random_jobs():
    """Return the id, start, end, GPU and utilization percentage of each job of the shared node `random`."""
    generator = random.Random(17)
    jobs = []
    for gpu in range(4):
        start_seconds = generator.randrange(100)
        while (end_seconds := start_seconds + generator.randrange(70, 900)) < 8500:
            jobs.append((1000 + len(jobs), start_seconds, end_seconds, gpu, generator.randrange(101)))
            start_seconds = end_seconds + generator.choice([0, 1, 200])
    return jobs


def add_fault_cases(history):
    history.add_dcgm_gpu("gap", 0, times=exclude_times(1000, 2000))
    history.add_dcgm_gpu("blank", 0, lambda seconds: DCGM_BLANK_VALUE if 1000 <= seconds < 2000 else 50)
    history.add_dcgm_gpu(
        "reset", 0, compute_joules=lambda seconds: 210 * (seconds - 1000 if seconds > 1000 else seconds + 1e5)
    )
    history.add_dcgm_gpu("slow-counter", 0, compute_joules=lambda seconds: 1e7 + 210 * (seconds // 60 * 60))
    history.add_dcgm_gpu("frozen", 0, compute_joules=lambda seconds: 1e7 + 210 * min(seconds, 1025))
    history.add_dcgm_gpu("stuck", 0, lambda seconds: 50 + seconds // 30 % 2, compute_joules=lambda _: 1e7)
    history.add_dcgm_gpu("duplicate", 0, replica="a", times=exclude_times(1000, 2000))
    history.add_dcgm_gpu("duplicate", 0, replica="b", times=range(-888, 9000, 30))
    history.add_dcgm_gpu("video", 0, 0)
    labels = {"Hostname": "video", "gpu": 0, "UUID": "GPU-video-0"}
    history.add_series("DCGM_FI_DEV_ENC_UTIL", labels, lambda seconds: 30 * (seconds < 1805))


def add_ambiguous_cases(history):
    history.add_dcgm_gpu("twin", 0, UUID="GPU-east", site="east")
    history.add_dcgm_gpu("twin", 0, UUID="GPU-west", site="west")
    history.add_dcgm_gpu("domain.west.example", 0)
    history.add_dcgm_gpu("domain.east.example", 0, times=select_times(8000, 9000))
    history.add_dcgm_gpu("labeled", 0, 90, cluster="west")
    history.add_dcgm_gpu("labeled", 0, 10, select_times(8000, 9000), UUID="GPU-east", cluster="east")
    for site in ("east", "west"):
        history.add_series(
            "gpu_util", {"instance": "no-uuid:5000", "gpu_index": 0, "site": site}, lambda _: 5
        )
    history.add_dcgm_gpu("mig", 0)
    history.add_dcgm_gpu("mig", 1, GPU_I_ID=3, GPU_I_PROFILE="3g.40gb", hpc_job=1)


def add_job_id_cases(history):
    for job_id, start_seconds, end_seconds, gpu, percent in make_random_jobs():
        history.add_dcgm_gpu("random", gpu, percent, select_times(start_seconds, end_seconds), hpc_job=job_id)
    history.add_dcgm_gpu("shared", 0, 70, hpc_job=21)
    history.add_dcgm_gpu("shared", 0, 70, select_times(1000, 2000), hpc_job=22)
    history.add_dcgm_gpu("shared", 1, 30, hpc_job="30_4")
    for gpu in (2, 3):
        history.add_dcgm_gpu("shared", gpu, hpc_job=23)
    history.add_dcgm_gpu("foreign", 0, hpc_job=999)
    for gpu in (0, 1):
        labels = {"hostname": "amd", "gpu_id": gpu, "serial_number": f"69{gpu}", "job_id": 40 + gpu}
        history.add_series("amd_gpu_gfx_activity", labels, lambda _, gpu=gpu: 20 + gpu)
        history.add_series("amd_gpu_package_power", labels, lambda seconds: 500 + seconds // 30 % 2)
        labels = {"hostname": "mi250", "gpu_id": gpu, "serial_number": "1234"}
        history.add_series("gpu_gfx_activity", labels, lambda seconds: seconds % 7)
        history.add_series("gpu_average_package_power", labels, lambda _, gpu=gpu: 0 if gpu else 400)
        labels = {"instance": "jobstats:9445", "ordinal": gpu, "minor_number": gpu, "uuid": f"GPU-j{gpu}"}
        history.add_series(
            "nvidia_gpu_jobId", labels, lambda seconds, gpu=gpu: 50 + (seconds // 1800 + gpu) % 2
        )
        history.add_series("nvidia_gpu_duty_cycle", labels, lambda _, gpu=gpu: 60 + gpu)
        history.add_series("nvidia_gpu_power_usage_milliwatts", labels, lambda seconds: 3e5 + seconds % 4)
        history.add_dcgm_gpu("jobstats", gpu, 60 + gpu, UUID=f"GPU-j{gpu}")


@pytest.fixture(scope="module", params=[servers.Prometheus, servers.Prometheus3])
def client(request, tmp_path_factory):
    history = ExporterHistory(ORIGIN_SECONDS)
    for host in ("n1", "n2.example.org"):
        history.add_dcgm_gpu(host, 0, lambda seconds: 10 + seconds / 100)
        history.add_dcgm_gpu(host, 1, 0)
    history.add_dcgm_gpu("exporter-pod-x7", 0, instance="10.1.2.3:9400")
    add_fault_cases(history)
    add_ambiguous_cases(history)
    add_job_id_cases(history)
    server = history.start_prometheus(tmp_path_factory.mktemp("prometheus"), request.param)
    yield PrometheusClient(server.url, ClientSettings())
    server.close()


def make_run(nodes, gpu_count=1, start_seconds=0, end_seconds=3600, job_id=1, tres="", **attributes):
    return SacctRun(
        JobAttributes(str(job_id), **attributes),
        JobDetails("COMPLETED", "0:0", 0, tres or f"cpu=1,gres/gpu={gpu_count}"),
        nodes,
        ORIGIN_SECONDS + start_seconds - 5,
        ORIGIN_SECONDS + start_seconds,
        ORIGIN_SECONDS + end_seconds,
    )


def measure_gpus(client, run, gpu_counts=None, **options):
    (result,) = PastUsageReader(client, gpu_counts or {}, **options).measure_runs([run])
    return result.gpus


def get_unmeasured_reasons(client, runs, gpu_counts):
    reader = PastUsageReader(client, gpu_counts)
    assert reader.measure_runs(runs) == list(map(ImportedRun, runs))
    assert reader.unmeasured_run_counts.total() == len(runs)
    return set(reader.unmeasured_run_counts)


@pytest.mark.parametrize("gpu_counts", [{"n1": 2, "n2": 2}, {"n1": 2}, {}])
def test_run_on_whole_nodes_has_the_integrals_of_its_readings(client, gpu_counts):
    run = make_run("n[1-2]", 4, 200, 8000)
    (result,) = PastUsageReader(client, gpu_counts).measure_runs([run])
    assert [(gpu.node, gpu.gres_index, gpu.gpu_name) for gpu in result.gpus] == [
        (node, index, str(index)) for node in ("n1", "n2") for index in (0, 1)
    ]
    busy_gpu, idle_gpu = result.gpus[:2]
    # The scrapes at 215 s and 7985 s are the first and last, so 30 s use the power and not the counter.
    expected_joules = 7770 * 210 + 30 * 200
    assert busy_gpu.measured_totals == pytest.approx([7800, 7800 * 0.51, 0, 7800, expected_joules])
    assert idle_gpu.measured_totals == pytest.approx([7800, 0, 7800, 7800, expected_joules])
    assert busy_gpu.allocation_intervals == {0: (run.start_seconds, run.end_seconds, 1)}
    assert busy_gpu.stats_by_quantity["memory"].maximum == 2**30
    stats = busy_gpu.stats_by_quantity["utilization"]
    assert (stats.minimum, stats.maximum, stats.sample_count) == pytest.approx((0.1215, 0.8985, 260))
    expected_percents = [12 + 78 * (step + 0.5) / 120 for step in range(120)]
    assert list(busy_gpu.utilization_timeline) == pytest.approx(expected_percents, abs=0.51)
    assert (busy_gpu.memory_timeline, busy_gpu.memory_scale_bytes) == (bytes([100] * 120), 2**30)
    assert (busy_gpu.power_timeline, busy_gpu.power_scale_watts) == (bytes([round(200 / 2.56)] * 120), 256)
    assert list(result.buckets) == [ORIGIN_SECONDS + 1800 * index for index in range(1, 6)]
    assert result.buckets[ORIGIN_SECONDS + 3600] == pytest.approx(
        [4 * 1800, 2 * 1800 * 0.37, 2 * 1800, 4 * 1800, 4 * 1800 * 210], rel=1e-4
    )
    assert math.fsum(totals[4] for totals in result.buckets.values()) == pytest.approx(4 * expected_joules)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(result), type=ImportedRun) == result


def test_segment_of_a_resized_run_starts_at_the_resize(client):
    run = make_run("n1", 2)
    run.submit_seconds = ORIGIN_SECONDS + 3000
    assert [gpu.observed_seconds for gpu in measure_gpus(client, run)] == pytest.approx([600, 600])


def test_run_that_started_weeks_before_the_first_sample_is_partly_covered(client):
    gpus = measure_gpus(client, make_run("n1", 2, -14 * 86400, 3600))
    assert [gpu.observed_seconds for gpu in gpus] == pytest.approx([3600 + 895] * 2)


def test_node_without_series_does_not_prevent_measuring_the_others(client):
    gpus = measure_gpus(client, make_run("n1,absent", 4), {"n1": 2, "absent": 2})
    assert [gpu.node for gpu in gpus] == ["n1", "n1"]


# The scrapes next to the range from 1000 s to 2000 s are at 995 s and 2015 s. The run's first is at 5 s, and
# its last at 3575 s.
@pytest.mark.parametrize(
    ("node", "expected_totals"),
    [
        ("gap", [2580, 1290, 0, 3600, 3570 * 210 + 30 * 200]),
        ("blank", [2580, 1290, 0, 3600, 3570 * 210 + 30 * 200]),
        ("reset", [3600, 1800, 0, 3600, 3540 * 210 + 60 * 200]),
        ("slow-counter", [3600, 1800, 0, 3600, 3540 * 210 + 60 * 200]),
        ("stuck", [3600, 3600 * 0.505, 0, 3600, 3600 * 200]),
        ("frozen", [1175, 587.5, 0, 1175, 1020 * 210 + 155 * 200]),
        ("duplicate", [3600, 1800, 0, 3600, 3577 * 210 + 23 * 200]),
        ("video", [3600, 0, 1810, 3600, 3570 * 210 + 30 * 200]),
    ],
)
def test_faulty_series_have_true_totals_and_coverage(client, node, expected_totals):
    (gpu,) = measure_gpus(client, make_run(node), {node: 1})
    assert gpu.measured_totals == pytest.approx(expected_totals, rel=1e-4)


@pytest.mark.parametrize(
    ("runs", "gpu_counts", "expected_reason"),
    [
        ([make_run("n1", 1)], {"n1": 2}, UnmeasuredReason.SHARED_NODE),
        ([make_run("n1", 2), make_run("n1", 2, 3000, 4000, 2)], {"n1": 2}, UnmeasuredReason.SHARED_NODE),
        ([make_run("n1", 1)], {}, UnmeasuredReason.GPU_COUNT),
        ([make_run("n1", 1)], {"n1": 1}, UnmeasuredReason.GPU_COUNT),
        ([make_run("n1", 3)], {"n1": 3}, UnmeasuredReason.GPU_COUNT),
        ([make_run("n[1-2]", 3)], {"n1": 2, "n2": 1}, UnmeasuredReason.GPU_COUNT),
        ([make_run("n1,absent", 2)], {}, UnmeasuredReason.GPU_COUNT),
        ([make_run("shared", 1, job_id=23)], {"shared": 4}, UnmeasuredReason.GPU_COUNT),
        ([make_run("twin")], {"twin": 1}, UnmeasuredReason.AMBIGUOUS_HOST),
        ([make_run("domain")], {"domain": 1}, UnmeasuredReason.AMBIGUOUS_HOST),
        ([make_run("labeled")], {"labeled": 1}, UnmeasuredReason.AMBIGUOUS_HOST),
        ([make_run("no-uuid")], {"no-uuid": 1}, UnmeasuredReason.AMBIGUOUS_HOST),
        ([make_run("mig", 1)], {}, UnmeasuredReason.PARTIAL_GPU),
        ([make_run("mig", 2)], {"mig": 2}, UnmeasuredReason.PARTIAL_GPU),
        ([make_run("n1", tres="gres/gpu=2,gres/gpu:1g.10gb=2")], {"n1": 2}, UnmeasuredReason.PARTIAL_GPU),
        ([make_run("shared", job_id=21, tres="gres/shard=1")], {"shared": 4}, UnmeasuredReason.PARTIAL_GPU),
        ([make_run("foreign")], {"foreign": 1}, UnmeasuredReason.NO_SAMPLES),
        ([make_run("n1", 2, 20000, 21000)], {"n1": 2}, UnmeasuredReason.NO_SAMPLES),
        ([make_run("n1", 2, 100, 100)], {"n1": 2}, UnmeasuredReason.NO_SAMPLES),
    ],
)
def test_run_without_certain_evidence_has_no_measurement(client, runs, gpu_counts, expected_reason):
    assert get_unmeasured_reasons(client, runs, gpu_counts) == {expected_reason}


def test_cluster_label_selects_the_series_of_this_cluster(client):
    (gpu,) = measure_gpus(client, make_run("labeled"), cluster="west")
    assert gpu.busy_seconds == pytest.approx(0.9 * 3600)
    assert measure_gpus(client, make_run("labeled"), cluster="east") == []


def test_host_resolves_by_the_address_of_its_node(client):
    assert measure_gpus(client, make_run("cloud")) == []
    (gpu,) = measure_gpus(client, make_run("cloud"), slurm_nodes=[SlurmNode("cloud", address="10.1.2.3")])
    assert (gpu.node, gpu.observed_seconds) == ("cloud", pytest.approx(3600))


def test_job_label_attributes_each_gpu_of_a_shared_node(client, monkeypatch):
    jobs = make_random_jobs()
    runs = [make_run("random", 1, start, end, job_id) for job_id, start, end, _, _ in jobs]
    runs.append(make_run("random", tres="cpu=1"))
    call_counts = defaultdict(int)
    fetch_samples = client.fetch_samples

    def count_query(*arguments):
        call_counts["fetch_samples"] += 1
        return fetch_samples(*arguments)

    monkeypatch.setattr(client, "fetch_samples", count_query)
    *results, cpu_result = PastUsageReader(client, {"random": 4}).measure_runs(runs)
    assert cpu_result == ImportedRun(runs[-1])
    for (_, start_seconds, end_seconds, gpu_index, percent), result in zip(jobs, results, strict=True):
        (gpu,) = result.gpus
        duration_seconds = end_seconds - start_seconds
        times = select_times(start_seconds, end_seconds)
        expected_joules = 200 * duration_seconds + 10 * (times[-1] - times[0])
        assert gpu.gpu_name == str(gpu_index)
        assert gpu.measured_totals == pytest.approx(
            [duration_seconds * factor for factor in (1, percent / 100, percent == 0, 1)] + [expected_joules]
        )
    assert len(jobs) > 50
    # Two query windows, and the host labels Hostname and instance.
    assert call_counts["fetch_samples"] == 4


def test_time_in_which_two_jobs_are_named_is_not_covered(client):
    (gpu,) = measure_gpus(client, make_run("shared", job_id=21), {"shared": 4})
    # The first and the last scrape that name both jobs are at 1025 s and 1985 s.
    assert (gpu.observed_seconds, gpu.metered_seconds) == pytest.approx((2640, 2640))
    assert measure_gpus(client, make_run("shared", 1, 1000, 2000, 22), {"shared": 4}) == []


def test_job_label_can_name_an_array_task(client):
    run = make_run("shared", job_id=35, array_job_id="30", array_task_id="4")
    (gpu,) = measure_gpus(client, run, {"shared": 4})
    assert (gpu.gpu_name, gpu.busy_seconds) == ("1", pytest.approx(0.3 * 3600))


def test_amd_exporter_names_its_job(client):
    (gpu,) = measure_gpus(client, make_run("amd", job_id=41), {"amd": 2})
    assert gpu.gpu_name == "1"
    assert gpu.measured_totals == pytest.approx([3600, 0.21 * 3600, 0, 3600, 500.5 * 3600], rel=1e-4)


def test_dies_of_one_board_share_its_energy(client):
    gpus = measure_gpus(client, make_run("mi250", 2), {"mi250": 2})
    assert [(gpu.energy_joules, gpu.is_estimate) for gpu in gpus] == [(pytest.approx(200 * 3600), True)] * 2


def test_jobstats_exporter_names_its_job_in_a_metric(client):
    (gpu,) = measure_gpus(client, make_run("jobstats", 1, 1800, 3600, 50), {"jobstats": 2})
    assert gpu.gpu_name == "1"
    assert gpu.measured_totals == pytest.approx([1800, 0.61 * 1800, 0, 1800, 300 * 1800], rel=1e-4)


def test_gpus_that_two_exporters_report_count_once(client):
    gpus = measure_gpus(client, make_run("jobstats", 2, job_id=50), {"jobstats": 2})
    assert [gpu.busy_seconds for gpu in gpus] == pytest.approx([0.6 * 3600, 0.61 * 3600])


@pytest.mark.parametrize(
    ("status", "body", "expected_message"),
    [
        (422, b'{"status":"error","error":"too many samples"}', "rejected a query: too many samples"),
        (200, b"<html>", "not a Prometheus API response"),
        (200, b'{"status":"success","data":{}}', "not a Prometheus API response"),
    ],
)
def test_failed_query_raises_query_error(register_cleanup, status, body, expected_message):
    class FailingPrometheus(fakes.FakeHttpServer):
        def handle_request(self, path, headers, request_body):
            return status, body

    failing_client = PrometheusClient(register_cleanup(FailingPrometheus()).url, ClientSettings())
    with pytest.raises(QueryError, match=expected_message):
        measure_gpus(failing_client, make_run("n1"))
