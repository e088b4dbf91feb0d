"""Features that must work in every kind of installation."""

import json
import os
import subprocess
import time

import jsonschema
import pytest
from ruamel.yaml import YAML

from support import fakes, otlp
from support.environment import REPOSITORY_ROOT
from support.process import OTELPROC_EXECUTABLE, make_remote_write_config, make_slurm_config, run_cli

MINIMAL_SERVICE_CONFIG = {
    "pipelines": {"metrics": {"receivers": ["otlp"], "exporters": ["debug"]}},
    "inbox_size": "${env:SIZE}",
}
INVALID_PROCESSOR_CONFIGS = {
    "unknown key": {"slurm": {"max_wiat": "3m"}},
    "unknown type": {"slurn": None},
    "invalid value": {"usage": {"series": "maybe"}},
}


@pytest.fixture(scope="module")
def schema_validator():
    return jsonschema.Draft202012Validator(json.loads(run_cli("schema").stdout))


def read_example_files(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and "__" not in str(path.relative_to(directory))
    }


def test_service_attributes_samples_and_serves_job_report(make_service, slurm, backend):
    slurm.jobs = [fakes.make_job(101, time.time() - 9)]
    service = make_service(
        make_remote_write_config(backend), make_slurm_config(slurm) | {"gpu": {}, "usage": {}, "health": {}}
    ).start()
    service.call_grpc(otlp.encode_request(otlp.make_gpu_gauges(time.time())))
    service.wait_until_drained()
    job_ids = [point.labels.get("job_id") for point in backend.get_points_by_name("slurm_gpu_power_watts")]
    assert job_ids == ["101", *[None] * 7]
    assert service.fetch_report("job", "101")["username"] == "alice"
    assert service.stop() == 0


def test_examples_writes_every_file_with_executable_hooks(tmp_path):
    output_directory = tmp_path / "new"
    assert run_cli("examples", output_directory).returncode == 0
    assert read_example_files(output_directory) == read_example_files(REPOSITORY_ROOT / "config")
    assert os.access(output_directory / "hooks/prolog", os.X_OK)


def test_examples_does_not_overwrite_existing_directory(tmp_path):
    assert "File exists" in run_cli("examples", tmp_path).stderr


def test_schema_accepts_example_configs(schema_validator):
    for path in (REPOSITORY_ROOT / "config").glob("*.yaml"):
        schema_validator.validate(YAML(typ="safe").load(path))


def test_schema_accepts_named_components_and_environment_variables(schema_validator):
    processors = {"slurm/b": {"max_wait": 90, "device_order": {"n1": [1, "0/2"]}}}
    schema_validator.validate({"service": MINIMAL_SERVICE_CONFIG, "processors": processors})


@pytest.mark.parametrize(
    "processors", INVALID_PROCESSOR_CONFIGS.values(), ids=list(INVALID_PROCESSOR_CONFIGS)
)
def test_schema_rejects_invalid_processor_config(schema_validator, processors):
    with pytest.raises(jsonschema.ValidationError):
        schema_validator.validate({"service": MINIMAL_SERVICE_CONFIG, "processors": processors})


def test_bash_completion_lists_matching_commands():
    script = f"""
        source <({OTELPROC_EXECUTABLE} completion bash)
        COMP_WORDS=(otelproc jo) COMP_CWORD=1
        _otelproc_completion {OTELPROC_EXECUTABLE}
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True) == "job jobs\n"
