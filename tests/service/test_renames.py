"""Queues and state migrate to the new id when a pipeline or component is renamed."""

import shutil
import time

import pytest

from support import fakes, otlp
from support.environment import DATA_DIRECTORY
from support.process import make_otlp_http_config, make_remote_write_config, make_slurm_config
from support.scenario import make_readings


def rename_component(service, section, old_id, *new_ids):
    component_config = service.config[section].pop(old_id)
    service.config[section] |= dict.fromkeys(new_ids, component_config)
    for pipeline in service.config["service"]["pipelines"].values():
        index = pipeline[section].index(old_id)
        pipeline[section][index : index + 1] = new_ids


def rename_pipeline(service):
    pipelines = service.config["service"]["pipelines"]
    pipelines["metrics/x"] = pipelines.pop("metrics")


def test_totals_findings_and_backlog_are_preserved_when_all_ids_are_renamed(make_service, slurm, backend):
    backend.response_override = lambda points: (503, b"")
    service = make_service(
        make_otlp_http_config(backend),
        make_slurm_config(slurm) | {"usage": {}, "health": {"skip": ["gpu_count"]}},
    ).start()
    start_seconds = int(time.time()) + 1
    job = fakes.make_job(101, start_seconds)
    slurm.jobs = [job]

    def send_samples(offsets_seconds):
        service.wait_until(lambda: time.time() > start_seconds + max(offsets_seconds) + 0.5)
        for offset_seconds in offsets_seconds:
            time_seconds = start_seconds + offset_seconds
            xid = 79 if offset_seconds > 0 else 0
            xid_gauge = otlp.make_gauge(time_seconds, xid, "DCGM_FI_DEV_XID_ERRORS", Hostname="n1", gpu=0)
            readings = make_readings(time_seconds, watts=300, joules=1000 + 300 * offset_seconds)
            service.send(otlp.encode_request([xid_gauge, *readings]))

    send_samples([0, 1, 2])
    service.wait_until(lambda: service.fetch_metric("queued_points", queue="inbox metrics") == 0)
    service.stop()
    for processor_id in ("slurm", "usage", "health"):
        rename_component(service, "processors", processor_id, f"{processor_id}/x")
    rename_component(service, "exporters", "otlphttp", "otlphttp/x")
    rename_pipeline(service)
    backend.response_override = lambda points: None
    service.start()
    send_samples([3, 4])
    slurm.jobs = [fakes.make_ended_job(job, start_seconds + 4)]
    service.wait_until(lambda: service.fetch_report("job", 101)["state"] == "ended")
    service.wait_until_drained()
    assert service.fetch_report("job", 101)["energy_kwh"] * 3.6e6 == pytest.approx(1200)
    samples = [point for point in backend.get_points_by_name() if point.value is not otlp.STALE]
    assert [sample.time_seconds - start_seconds for sample in samples] == [0, 1, 2, 3, 4]
    findings = service.fetch_report("check", expected_exit_status=2)["rows"]
    assert [finding["jobs"] for finding in findings] == ["101 (alice)"]
    assert "orphaned queue" not in service.read_log()


def test_ambiguous_rename_is_rejected_until_the_queue_is_empty(make_service, backend):
    backend.response_override = lambda points: (503, b"")
    service = make_service(make_otlp_http_config(backend)).start()
    service.send(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.stop()
    renamed_service = make_service(make_otlp_http_config(backend), directory=service.directory)
    rename_component(renamed_service, "exporters", "otlphttp", "otlphttp/a", "otlphttp/b")
    assert renamed_service.spawn_process().process.wait(30) == 1
    assert "rename one id per start" in renamed_service.read_log()
    backend.response_override = lambda points: None
    service.start().wait_until_drained()
    assert service.stop() == 0
    assert len(backend.points) == 8
    assert renamed_service.start().stop() == 0


def test_rename_during_upgrade_from_format_1_loses_no_data(make_service, slurm, backend, register_cleanup):
    remote_write_backend = register_cleanup(fakes.FakeBackend())
    exporters = make_otlp_http_config(backend) | make_remote_write_config(remote_write_backend)
    service = make_service(exporters, make_slurm_config(slurm) | {"usage": {"retention": "9000d"}})
    shutil.copytree(DATA_DIRECTORY / "state-1", service.state_directory)
    for section, old_id in (("processors", "slurm"), ("processors", "usage"), ("exporters", "otlphttp")):
        rename_component(service, section, old_id, f"{old_id}/x")
    rename_pipeline(service)
    service.start().wait_until(lambda: len(backend.get_points_by_name()) == 8)
    assert service.fetch_report("job", 102)["gpu_hours"] * 3600 >= 100
