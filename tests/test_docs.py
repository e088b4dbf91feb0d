"""Run every config, otelproc command and query in the manual. Commands that set up a host are only parsed."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from otelproc.service import config
from support import servers
from support.environment import REPOSITORY_ROOT, wait_until
from support.otlp import encode_request
from support.process import OTELPROC_EXECUTABLE, make_remote_write_config
from support.scenario import make_readings

PAGES = [*REPOSITORY_ROOT.glob("*.md"), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def list_code_blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_commands():
    """Return the distinct shell lines that use otelproc. `otelproc examples` is first because it writes the configs."""
    commands = dict.fromkeys(
        line
        for block in list_code_blocks("sh")
        for line in block.splitlines()
        if re.search(r"(^|<\()otelproc |state\.db", line)
    )
    return sorted(commands, key=lambda command: "otelproc examples" not in command)


def merge_configs(base, overrides):
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    return base | {key: merge_configs(base.get(key), value) for key, value in overrides.items()}


def make_cluster_readings(utilization):
    """Return readings of all 32 GPUs, with `utilization` on GPU 0 of gpu01 and zero elsewhere."""
    metrics = []
    for node in ("gpu01", "gpu02", "gpu03", "gpu04"):
        for gpu in range(8):
            gpu_utilization = utilization if (node, gpu) == ("gpu01", 0) else 0
            metrics += make_readings(time.time(), gpu, node, util=gpu_utilization, watts=300)
    return metrics


@pytest.mark.parametrize("block", list_code_blocks("yaml"), ids=lambda block: " ".join(block.split()[:3]))
def test_config_fragment_is_valid_when_merged_into_a_shipped_config(block, tmp_path):
    for file_name in re.findall(r"/etc/otelproc/([\w.]+)", block):
        (tmp_path / file_name).write_text("secret" * 6)
    base_name = "node.yaml" if "metadata_source: files" in block else "gateway.yaml"
    base = YAML(typ="safe").load((REPOSITORY_ROOT / "config" / base_name).read_text())
    fragment = YAML(typ="safe").load(block)
    merged_text = json.dumps(merge_configs(base, fragment), default=str).replace(
        "/etc/otelproc", str(tmp_path)
    )
    root_config = config.parse_config(merged_text, "the docs")
    assert fragment.get("processors", {}).keys() <= root_config.processors.keys()


def test_link_targets_and_anchors_exist():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in list_anchors(target), (page, anchor)


def test_shell_blocks_have_valid_syntax():
    subprocess.run(["bash", "-n"], input="".join(list_code_blocks("sh")), text=True, check=True)


def test_generated_reference_tables_are_up_to_date():
    script = "import reference; print(reference.list_outdated_pages())"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY_ROOT / "tools", text=True)
    assert output == "[]\n"


def test_commands_and_queries_work_on_a_real_cluster(lab, make_lab_service, prometheus, tmp_path):
    job_id = lab.submit_job("alice", "-w", "gpu01", "--gres=gpu:1")
    wait_until(lab.read_task_records, 60)
    processors = lab.make_slurm_config(cache_duration="500ms") | {"gpu": {}, "usage": {}, "health": {}}
    service = make_lab_service(make_remote_write_config(prometheus), processors).start()
    for utilization in range(3):
        service.send(encode_request(make_cluster_readings(utilization)))
        time.sleep(0.6)
    service.wait_until_drained()
    for query in list_code_blocks("promql"):
        assert prometheus.run_query(query), query

    client_config = tmp_path / "client.yaml"
    client_config.write_text(f"endpoint: 127.0.0.1:{service.status_port}")
    _, nvml_environment = servers.build_nvml_stub(tmp_path, "count = 8")
    environment = {
        **lab.environment,
        **nvml_environment,
        "PATH": f"{Path(OTELPROC_EXECUTABLE).parent}:{os.environ['PATH']}",
        "OTELPROC_CLIENT_CONFIG": str(client_config),
        "XDG_STATE_HOME": str(tmp_path),
    }
    # The first five arguments enter the node; the others would drop root privileges.
    root_prefix = lab.make_node_options("gpu01")["prefix"][:5]
    for command in list_commands():
        script = (
            # The fixed ports of the examples may be in use on the test host.
            command.replace("otelproc run", "otelproc validate")
            .replace("1234", str(job_id))
            # The disk of the test host may be full, which must not drain the node.
            .replace("--drain ||", "--drain --dry-run ||")
            .replace("http://localhost:9090", prometheus.url)
            .replace("config/", f"{REPOSITORY_ROOT}/config/")
            .replace("/var/lib/otelproc", str(service.state_directory))
        )
        result = subprocess.run(
            [*root_prefix, "bash", "-o", "pipefail", "-c", f"cd {tmp_path}; {script}"],
            env=environment,
            capture_output=True,
            text=True,
        )
        allowed_exit_statuses = (0, 1, 2) if "--local" in command else (0,)
        if "--reconcile" in command:  # The jobs of earlier tests precede the history.
            allowed_exit_statuses = (0, 3)
        details = (command, result.stdout, result.stderr)
        assert result.returncode in allowed_exit_statuses, details
        assert "Error" not in result.stderr, details
    assert "RUNNING" in lab.run_as_user("root", "squeue", "-j", job_id, "-O", "State")
