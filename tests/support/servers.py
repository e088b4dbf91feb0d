"""Launchers for real Prometheus, VictoriaMetrics, Collector and Slurm servers on loopback."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import requests

from support.environment import (
    REPOSITORY_ROOT,
    find_free_port,
    is_listening,
    require_executable,
    skip_or_fail,
    wait_until,
)
from support.process import OTELPROC_EXECUTABLE


class ServerProcess:
    process = None

    def _start_process(self, arguments, is_ready, **options):
        self.directory.mkdir(exist_ok=True)
        with (self.directory / "log").open("ab") as log_file:
            self.process = subprocess.Popen(arguments, stdout=log_file, stderr=log_file, **options)
        wait_until(lambda: self.process.poll() is not None or is_ready(), 60, self.read_log)
        assert self.process.poll() is None, self.read_log()
        return self

    def read_log(self):
        return (self.directory / "log").read_text()

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait(60)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class Prometheus(ServerProcess):
    executable_name = "prometheus"

    def __init__(self, directory, *flags, receiver=True, config=None):
        self.directory = directory
        self.port = find_free_port()
        self._config = config or {}
        self.url = f"http://127.0.0.1:{self.port}"
        self.flags = [*flags, *(["--web.enable-remote-write-receiver"] if receiver else [])]

    def _is_responding(self, path):
        return is_listening(self.port) and requests.get(self.url + path, timeout=10).ok

    def start(self):
        self.directory.mkdir(exist_ok=True)
        (self.directory / "config.yml").write_text(json.dumps(self._config))
        arguments = [
            require_executable(self.executable_name),
            f"--config.file={self.directory}/config.yml",
            f"--storage.tsdb.path={self.directory}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]
        return self._start_process([*arguments, *self.flags], lambda: self._is_responding("/-/ready"))

    def run_query(self, expression, time_seconds=None):
        response = requests.post(
            f"{self.url}/api/v1/query", {"query": expression, "time": time_seconds}, timeout=30
        ).json()
        assert response["status"] == "success", response
        return response["data"]["result"]

    def query_values(self, expression, time_seconds=None):
        return [float(series["value"][1]) for series in self.run_query(expression, time_seconds)]

    def flush_storage(self):
        pass

    def fetch_stored_samples(self, name):
        """Return the last hour's samples of the metric `name` as (labels, time in seconds, value)."""
        return [
            (series["metric"], time_seconds, float(value))
            for series in self.run_query(f"{name}[1h]")
            for time_seconds, value in series["values"]
        ]


class Prometheus3(Prometheus):
    executable_name = "prometheus3"

    def __init__(self, directory, *flags, **options):
        super().__init__(directory, "--web.enable-otlp-receiver", *flags, **options)


class VictoriaMetrics(Prometheus):
    def start(self):
        arguments = [
            require_executable("victoria-metrics"),
            f"-storageDataPath={self.directory}/data",
            f"-httpListenAddr=127.0.0.1:{self.port}",
            "-search.latencyOffset=1ms",
            "-search.disableCache",
        ]
        return self._start_process(arguments, lambda: self._is_responding("/health"))

    def flush_storage(self):
        """Force a flush: for up to 2 s, accepted samples are neither queryable nor durable."""
        for _ in range(3):
            time.sleep(1)
            requests.get(f"{self.url}/internal/force_flush", timeout=30)

    def fetch_stored_samples(self, name):
        lines = requests.get(f"{self.url}/api/v1/export", {"match[]": name}, timeout=30).text.splitlines()
        samples = []
        for line in lines:
            series = json.loads(line.replace("NaN", "null"))
            for time_ms, value in zip(series["timestamps"], series["values"], strict=True):
                if value is not None:
                    samples.append((series["metric"], time_ms / 1000, value))
        return samples


class Collector(ServerProcess):
    def __init__(self, directory, config, port=None, **environment):
        self.directory = directory
        self._config = config
        self._port = port
        self._environment = environment

    def start(self):
        self.directory.mkdir(exist_ok=True)
        if isinstance(self._config, Path):
            config_path = self._config
        else:
            config_path = self.directory / "config.yaml"
            config_path.write_text(json.dumps(self._config))
        arguments = [require_executable("otelcol", "otelcol-contrib"), "--config", config_path]
        return self._start_process(
            arguments, lambda: not self._port or is_listening(self._port), env=os.environ | self._environment
        )


class SlurmTestCluster:
    """A real Slurm cluster of four nodes. The header of tests/lab/slurm-lab describes it."""

    def __init__(self, *options):
        require_executable("slurmctld")
        if os.geteuid():
            skip_or_fail("root, to start Slurm")
        self.directory = Path(tempfile.mkdtemp(prefix="otelproc-lab-", dir="/tmp"))
        self.run_lab_script("up", *options)
        lines = (self.directory / "env").read_text().splitlines()
        self.exported_variables = dict(line.removeprefix("export ").split("=", 1) for line in lines)
        self.url = self.exported_variables["SLURM_LAB_REST_URL"]
        self.work_directory = self.directory / "work"
        self.environment = os.environ | {"SLURM_CONF": self.exported_variables["SLURM_CONF"]}
        self._config_paths = [self.directory / "etc/slurm.conf", self.directory / "etc/gres.conf"]
        self._original_configs = [path.read_text() for path in self._config_paths]
        self.munge_socket = re.search(r"AuthInfo=socket=(\S+)", self._original_configs[0])[1]
        self.token_file = self.directory / "token"
        self.token_file.write_text(
            self.run_as_user("root", "scontrol", "token", "username=slurmlab", "lifespan=7200")
        )

    def run_lab_script(self, action, *arguments):
        script = [
            "bash",
            REPOSITORY_ROOT / "tests/lab/slurm-lab",
            action,
            self.directory,
            *map(str, arguments),
        ]
        result = subprocess.run(script, capture_output=True, text=True, errors="replace", timeout=180)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def run_as_user(self, user, *command):
        return self.run_lab_script("as", user, *command)

    def make_slurm_config(self, source="slurmrestd", **options):
        rest_options = {"endpoint": self.url, "user": "slurmlab", "token_file": str(self.token_file)}
        return {
            "slurm": {
                "metadata_source": source,
                **(rest_options if source == "slurmrestd" else {}),
                **options,
            }
        }

    def submit_job(self, user, *options, duration_seconds=600):
        """Submit a job whose tasks record their GPU indices and their start and end times."""
        task = (
            "f=saw.$0.$SLURMD_NODENAME.${SLURM_RESTART_COUNT:-0}; "
            'echo "$CUDA_VISIBLE_DEVICES" $(date +%s.%N) >$f; '
            f"sleep {duration_seconds}; date +%s.%N >>$f"
        )
        script = f"srun --ntasks-per-node=1 sh -c '{task}' $SLURM_JOB_ID"
        return int(self.run_as_user(user, "sbatch", "--parsable", *options, "--wrap", script))

    def read_task_records(self):
        """Return (job ID, node, GPU indices, start seconds, end seconds or None) for each task."""
        records = []
        for path in self.work_directory.glob("saw.*"):
            fields = path.read_text().split()
            if len(fields) < 2:
                continue
            _, job_id, node, _ = path.name.split(".")
            gpu_indices = [int(index) for index in fields[0].split(",")]
            end_seconds = float(fields[2]) if len(fields) > 2 else None
            records.append((job_id, node, gpu_indices, float(fields[1]), end_seconds))
        return records

    def apply_config(self, extra_lines="", gres=None, node_gres=None):
        """Change the Slurm configuration, and restart the daemons if it differs from the current one.

        `extra_lines` is appended to slurm.conf, `gres` replaces gres.conf, and `node_gres` replaces
        Gres= on every node. A call without arguments restores the original configuration.
        """
        slurm_conf = self._original_configs[0]
        if node_gres is not None:
            slurm_conf = re.sub(r" Gres=\S+", node_gres and f" Gres={node_gres}", slurm_conf)
        expected_configs = [slurm_conf + extra_lines, gres or self._original_configs[1]]
        if expected_configs != [path.read_text() for path in self._config_paths]:
            for path, text in zip(self._config_paths, expected_configs, strict=True):
                path.write_text(text)
            self.restart_daemons()

    def restart_daemons(self):
        """Restart slurmd too; otherwise slurmctld would not use the nodes for several minutes."""
        for action in ("stop", "start"):
            for daemon in ("slurmctld", "gpu01", "gpu02", "gpu03", "gpu04"):
                self.run_lab_script(action, daemon)

    def make_node_options(self, node, user="slurmlab"):
        """Return the `OtelprocProcess` options that run otelproc on `node` as `user`."""
        return {
            "prefix": [
                "bash",
                str(REPOSITORY_ROOT / "tests/lab/slurm-lab"),
                "on",
                self.directory,
                node,
                *make_user_options(user)["prefix"],
            ]
        }

    def cancel_all_jobs(self):
        if jobs := self.run_as_user("root", "squeue", "-aho", "%A").split():
            self.run_as_user("root", "scancel", *jobs)
        wait_until(lambda: not self.run_as_user("root", "squeue", "-ah").strip(), 60)
        for path in self.work_directory.glob("saw.*"):
            path.unlink()

    def close(self):
        self.run_lab_script("down")
        shutil.rmtree(self.directory)


def make_user_options(name):
    """Return the `OtelprocProcess` options that run otelproc as the user `name`."""
    prefix = ["setpriv", f"--reuid={name}", f"--regid={name}", "--clear-groups"]
    if subprocess.run([*prefix, OTELPROC_EXECUTABLE, "--version"], capture_output=True).returncode:
        # The checkout or Python is in a directory that the user cannot read, such as /root.
        prefix += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return {"prefix": prefix}


def build_nvml_stub(directory, settings_text):
    """Compile the NVML stub. Return its settings file and the environment variables that load it."""
    compiler = require_executable("cc")
    probe = subprocess.run(
        [compiler, "-std=c23", "-fsyntax-only", "-xc", "-"], input=b"void *p = nullptr;", capture_output=True
    )
    if probe.returncode:
        skip_or_fail("a C compiler that supports C23")
    source = REPOSITORY_ROOT / "tests/lab/nvml-standin.c"
    subprocess.run(
        [
            compiler,
            "-std=c23",
            "-shared",
            "-fPIC",
            "-O1",
            "-o",
            directory / "libnvidia-ml.so.1",
            source,
        ],
        check=True,
    )
    settings_path = directory / "gpus.txt"
    settings_path.write_text(settings_text)
    return settings_path, {"LD_LIBRARY_PATH": str(directory), "NVML_STANDIN_FILE": str(settings_path)}
