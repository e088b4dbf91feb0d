"""The gpu processor normalizes readings, and discards blank, ambiguous and invalid values."""

import pytest

from otelproc.processors.gpu import GpuProcessor
from support import fakes
from support.fakes import make_job
from support.harness import BASE_TIME
from support.otlp import STALE, make_gauge

MIB = 2**20
DCGM_BLANK = 140737488355328


@pytest.fixture
def derive_values(harness):
    harness.processors.append(
        harness.create_component(
            GpuProcessor, "gpu", readings={"my_watts": {"quantity": "power", "scale": 0.001}}
        )
    )
    harness.poll_slurm(BASE_TIME + 100, make_job(101, BASE_TIME))
    timestamps = iter(range(BASE_TIME, BASE_TIME + 100))

    def send_rows(*rows, resource=None):
        """Send rows of (name, value[, labels]). Return the derived values by name, GPU and slice."""
        time_seconds = next(timestamps)
        metrics = [
            make_gauge(time_seconds, value, name, **(labels[0] if labels else {"gpu": 0}))
            for name, value, *labels in rows
        ]
        points = harness.send(metrics, {"host.name": "n1", **(resource or {})})
        forwarded = sorted((point.name, repr(point.value)) for point in points[: len(rows)])
        assert forwarded == sorted(
            (name, repr(value if value is STALE else float(value))) for name, value, *_ in rows
        )
        derived = {}
        for point in points:
            if point.name.startswith("slurm_gpu_") and point.name != "slurm_gpu_allocation":
                name = point.name.removeprefix("slurm_gpu_")
                key = " ".join(filter(None, (name, point.labels["gpu"], point.labels.get("slice"))))
                assert key not in derived
                derived[key] = point.value if point.value is STALE else pytest.approx(point.value)
        return derived

    return send_rows


def test_derived_series_has_gpu_model_and_job_labels(harness, derive_values):
    point = harness.send(
        [
            make_gauge(
                BASE_TIME, 50, "DCGM_FI_DEV_GPU_UTIL", Hostname="n1", gpu=0, modelName="H100", UUID="GPU-a"
            )
        ]
    )[-1]
    expected = {"slurm_cluster": "lab", "slurm_node": "n1", "gpu": "0", "vendor": "nvidia", "model": "H100"}
    assert (point.name, point.time_seconds, point.value) == ("slurm_gpu_utilization_ratio", BASE_TIME, 0.5)
    assert point.labels.items() >= (expected | {"job_id": "101", "gpu_state": "allocated"}).items()


def test_blank_and_out_of_range_values_are_discarded_and_counted(harness, derive_values):
    scrapes = [
        derive_values(("DCGM_FI_PROF_SM_ACTIVE", value)) for value in (0.5, DCGM_BLANK, DCGM_BLANK, 0.7)
    ]
    assert [derived.get("sm_activity_ratio 0") for derived in scrapes] == [0.5, STALE, None, 0.7]
    assert (
        derive_values(("DCGM_FI_DEV_FB_USED", 2147483634), ("DCGM_FI_DEV_POWER_USAGE", 9223372036854775792))
        == {}
    )
    assert (
        derive_values(
            ("DCGM_FI_DEV_GPU_UTIL", 101),
            ("DCGM_FI_DEV_GPU_TEMP", float("nan")),
            ("DCGM_FI_DEV_SM_CLOCK", -1),
        )
        == {}
    )
    assert harness.get_counts_by_label("left_out_readings_total", "reason") == {"blank": 4, "impossible": 3}


def test_blank_reading_ends_its_series_after_the_input_series_set_changes(derive_values):
    assert derive_values(("DCGM_FI_PROF_SM_ACTIVE", 0.5)) == {"sm_activity_ratio 0": 0.5}
    # The additional metric results in a new SeriesSet, whose cache is empty.
    rows = [("DCGM_FI_PROF_SM_ACTIVE", DCGM_BLANK), ("DCGM_FI_PROF_PCIE_TX_BYTES", 5)]
    assert derive_values(*rows) == {"sm_activity_ratio 0": STALE}
    assert derive_values(*rows) == {}


def test_scrape_that_is_split_across_requests_ends_no_series(derive_values):
    for _ in range(2):
        assert derive_values(("DCGM_FI_PROF_SM_ACTIVE", 0.5)) == {"sm_activity_ratio 0": 0.5}
        assert derive_values(("DCGM_FI_DEV_POWER_USAGE", 200)) == {"power_watts 0": 200}


def test_stale_marker_in_the_input_ends_the_derived_series(derive_values):
    assert derive_values(("DCGM_FI_PROF_GR_ENGINE_ACTIVE", STALE)) == {"utilization_ratio 0": STALE}


@pytest.mark.parametrize(
    ("value", "other_metric", "expected"),
    [
        (87, None, 0.87),
        (0.87, None, 0.87),
        (1, "DCGM_FI_DEV_FB_FREE_BYTES", 1),
        (1, "DCGM_FI_DEV_SM_CLOCK", 0.01),
        (1, None, None),
    ],
)
def test_scale_of_the_utilization_ratio_is_inferred(derive_values, value, other_metric, expected):
    derived = derive_values(
        ("DCGM_FI_DEV_GPU_UTIL_RATIO", value), (other_metric or "DCGM_FI_PROF_PCIE_TX_BYTES", 5)
    )
    assert derived.get("utilization_ratio 0") == expected


def test_utilization_is_derived_for_data_center_consumer_and_mig_gpus(derive_values):
    def make_profiling_rows(labels, value):
        return [(f"DCGM_FI_PROF_{name}_ACTIVE", value, labels) for name in ("GR_ENGINE", "SM")]

    derived = derive_values(
        *(("DCGM_FI_DEV_GPU_UTIL", 90, {"gpu": gpu}) for gpu in (0, 1)),
        *make_profiling_rows({"gpu": 0}, 0.8),
        *make_profiling_rows({"gpu": 1}, 0),
        *make_profiling_rows({"gpu": 2, "GPU_I_ID": 7}, 0.6),
        ("DCGM_FI_DEV_GPU_TEMP", 30, {"gpu": 3}),
    )
    assert derived == {
        "utilization_ratio 0": 0.9,
        "utilization_ratio 1": 0.9,
        "utilization_ratio 2 7": 0.6,
        "sm_activity_ratio 0": 0.8,
        "sm_activity_ratio 2 7": 0.6,
        "temperature_celsius 3": 30,
    }


def test_gpu_power_is_split_among_its_slices(derive_values):
    slice_labels = [{"gpu": 0, "GPU_I_ID": size, "GPU_I_PROFILE": f"{size}g.40gb"} for size in (3, 4)]
    derived = derive_values(
        ("DCGM_FI_DEV_POWER_USAGE", 280, slice_labels[0]), ("DCGM_FI_DEV_POWER_USAGE", 275, slice_labels[1])
    )
    assert derived == {"power_watts 0 3": 120, "power_watts 0 4": 160}


def test_series_that_is_repeated_for_each_job_counts_once(derive_values):
    assert derive_values(
        *(("DCGM_FI_DEV_POWER_USAGE", 200, {"gpu": 0, "hpc_job": job_id}) for job_id in (7, 8))
    ) == {"power_watts 0": 200}


def test_false_zeros_from_amd_exporters_are_discarded(derive_values):
    amd_labels = {"gpu_id": 0, "card_model": "MI210"}
    rows = {
        "gpu_junction_temperature": 0,
        "gpu_edge_temperature": 55,
        "gpu_gfx_activity": 80,
        "gpu_prof_sm_active": 0,
    }
    derived = derive_values(
        *((name, value, amd_labels) for name, value in rows.items()), ("gpu_power_usage", 0, amd_labels)
    )
    assert derived == {"temperature_celsius 0": 55, "utilization_ratio 0": 0.8}


def test_metrics_of_collector_receivers_are_recognized(derive_values):
    memory = [
        ("gpu.dcgm.memory.bytes_used", value * 1e6, {"gpu.memory.state": state})
        for state, value in [("used", 100), ("free", 800), ("reserved", 124)]
    ]
    derived = derive_values(*memory, ("gpu.dcgm.utilization", 0.4, {}), resource={"gpu.number": "2"})
    assert derived == {
        "memory_used_bytes 2": 100 * MIB,
        "memory_limit_bytes 2": 1024 * MIB,
        "utilization_ratio 2": 0.4,
    }
    assert derive_values(("nvml.gpu.utilization", 0.3, {"gpu_number": 1, "uuid": "GPU-b"})) == {
        "utilization_ratio 1": 0.3
    }
    assert derive_values(("hw.power", 40, {"pci.bdf": "0000:1A:00.0"})) == {"power_watts 0000:1a:00.0": 40}
    assert derive_values(("node_drm_gpu_busy_percent", 7, {"card": "card1"})) == {
        "utilization_ratio card1": 0.07
    }


def test_configured_metric_mapping_is_applied(derive_values):
    assert derive_values(("my_watts", 5000)) == {"power_watts 0": 5}


def test_configured_exporter_profile_applies_only_to_its_metrics(make_harness):
    harness = make_harness(
        dialects={"custom": {"vendor": "acme", "metrics": ["acme_"], "index": ["unit"], "host": ["box"]}}
    )
    harness.nodes = [fakes.make_node("n1")]
    harness.poll_slurm(BASE_TIME, make_job(101, BASE_TIME))
    assert (
        harness.get_output_labels(make_gauge(BASE_TIME, name="acme_load", unit=0, box="n1"))["gpu_state"]
        == "allocated"
    )
    assert "gpu_state" not in harness.get_output_labels(make_gauge(BASE_TIME, name="other", unit=0, box="n1"))


def test_slice_with_a_false_zero_utilization_uses_its_engine_activity(derive_values):
    labels = {"gpu": 0, "GPU_I_ID": 3, "GPU_I_PROFILE": "1g.10gb"}
    derived = derive_values(
        ("DCGM_FI_DEV_GPU_UTIL", 0, labels), ("DCGM_FI_PROF_GR_ENGINE_ACTIVE", 0.95, labels)
    )
    assert derived == {"utilization_ratio 0 3": 0.95}


def test_byte_counter_does_not_determine_the_scale_of_a_ratio(derive_values):
    derived = derive_values(("DCGM_FI_DEV_GPU_UTIL_RATIO", 87), ("DCGM_FI_DEV_NVLINK_COUNT_TX_BYTES", 5))
    assert derived == {"utilization_ratio 0": 0.87}


def test_rdc_7_has_no_memory_limit_and_its_sm_activity_is_valubusy(harness, derive_values):
    labels = {"gpu_index": 0, "hostname": "n1"}
    memory = make_gauge(BASE_TIME, 4_123_000, "gpu_memory_total", **labels)
    memory.sum.data_points.append(make_gauge(BASE_TIME, 4_123_000, **labels).gauge.data_points[0])
    memory.sum.is_monotonic, memory.sum.aggregation_temporality = True, 2
    points = harness.send(
        [
            memory,
            make_gauge(BASE_TIME, 95, "valubusy", **labels),
            make_gauge(BASE_TIME, 12, "occupancy_percent", **labels),
        ]
    )
    derived = {point.name: point.value for point in points if point.name.startswith("slurm_gpu_")}
    assert derived == {"slurm_gpu_sm_activity_ratio": pytest.approx(0.95), "slurm_gpu_allocation": 1}
