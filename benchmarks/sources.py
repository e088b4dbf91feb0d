"""Measures the cost of each job source on a real Slurm with 2,000 job records. Requires root."""

import importlib.util
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import click
import psutil
from loads import build_exposition
from programs import read_cpu_seconds

from otelproc.demo.cluster import SimulatedCluster

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import fakes, servers
from support.environment import wait_until
from support.process import OtelprocProcess, make_remote_write_config

CHANGING_JOBS_TITLE = "slurmrestd, a job changes before every poll"
NVML_TITLE = "slurmd, reading the NVML stand-in"


def update_job_repeatedly(lab: servers.SlurmTestCluster, duration_seconds: int) -> None:
    for iteration in range(duration_seconds // 4):
        lab.run_as_user("bob", "scontrol", "update", "job=10", f"comment={iteration}")
        time.sleep(4)


def find_slurm_daemons(lab: servers.SlurmTestCluster) -> list[psutil.Process]:
    slurm_conf = lab.exported_variables["SLURM_CONF"]
    return [
        process
        for process in psutil.process_iter(["name", "environ"])
        if process.info["name"] in ("slurmctld", "slurmrestd")
        and (process.info["environ"] or {}).get("SLURM_CONF") == slurm_conf
    ]


def measure_core_fractions(
    process_groups: list[list[psutil.Process]], duration_seconds: float
) -> list[float]:
    """Return the fraction of one CPU core that each group uses during the next `duration_seconds`."""

    def read_group_cpu_seconds() -> list[float]:
        return [sum(map(read_cpu_seconds, group)) for group in process_groups]

    initial_cpu_seconds = read_group_cpu_seconds()
    time.sleep(duration_seconds)
    return [
        (end - start) / duration_seconds
        for start, end in zip(initial_cpu_seconds, read_group_cpu_seconds(), strict=True)
    ]


@click.command()
@click.argument("sources", nargs=-1)
@click.option("--seconds", "duration_seconds", default=60, help="Duration of each measurement.")
@click.option(
    "--processors", default="gpu,usage,health", help="Processors to run with the node-local sources."
)
def main(sources: tuple[str, ...], duration_seconds: int, processors: str) -> None:
    optional_sources = ["pyslurm"] if importlib.util.find_spec("pyslurm") else []
    lab = servers.SlurmTestCluster("--cgroup")
    backend = fakes.FakeBackend()
    try:
        for user in ("alice", "bob"):
            lab.submit_job(user, "-w", "gpu01", "--gres=gpu:4", duration_seconds=3600)
        lab.run_as_user(
            "bob", "sh", "-c", "for i in $(seq 1998); do sbatch --hold --gres=gpu:1 --wrap true; done"
        )
        wait_until(lambda: len(lab.read_task_records()) == 2, 60)
        _, nvml_environment = servers.build_nvml_stub(lab.work_directory, "count = 8\n*.util = 80\n")
        cluster = SimulatedCluster.from_node_counts(1, 0, int(time.time()), (3600, 3600))
        exporter = fakes.FakeExporter(
            lambda: build_exposition(cluster, cluster.nodes[0], time.time()).decode().replace("nv01", "gpu01")
        )
        scrape_config = {
            "job_name": "gpus",
            "scrape_interval": "15s",
            "static_configs": [{"targets": [exporter.target]}],
        }
        scrape_receivers = {"prometheus": {"config": {"scrape_configs": [scrape_config]}}}
        nvml_receivers = {"nvml": {"collection_interval": "15s", "xid_events": False}}
        daemons = find_slurm_daemons(lab)
        print(
            "| Source | otelproc and its children | Peak MiB | slurmctld and slurmrestd |\n|---|---|---|---|"
        )
        print(f"| none | | | {measure_core_fractions([daemons], duration_seconds / 2)[0]:.2%} |", flush=True)
        for title in sources or (
            "slurmrestd",
            CHANGING_JOBS_TITLE,
            "slurmctld",
            *optional_sources,
            "slurmd",
            "files",
            NVML_TITLE,
        ):
            with tempfile.TemporaryDirectory(dir=lab.work_directory) as directory, ExitStack() as stack:
                source = title.partition(",")[0]
                processor_configs = lab.make_slurm_config(source)
                process_options = {"env": lab.environment | nvml_environment}
                if source in ("slurmd", "files"):
                    job_directory = Path(directory, "jobs")
                    job_directory.mkdir()
                    for gpu in range(8 if source == "files" else 0):
                        (job_directory / str(gpu)).write_text(f"{1 + gpu // 4}\n")
                    processor_configs["slurm"]["job_directory"] = str(job_directory)
                    processor_configs |= {name: {} for name in processors.split(",")}
                    process_options |= {
                        "receivers": nvml_receivers if title == NVML_TITLE else scrape_receivers,
                        **lab.make_node_options("gpu01", "root"),
                    }
                service = OtelprocProcess(
                    Path(directory), make_remote_write_config(backend), processor_configs, **process_options
                ).start()
                stack.callback(service.kill_process)
                time.sleep(20)  # Wait until Slurm's last change is older than any clock skew.
                if title == CHANGING_JOBS_TITLE:
                    threading.Thread(
                        target=update_job_repeatedly, args=(lab, duration_seconds), daemon=True
                    ).start()
                service_process = psutil.Process(service.process.pid)
                service_cores, slurm_cores = measure_core_fractions(
                    [[service_process], daemons], duration_seconds
                )
                assert service.fetch_metric("slurm_polls_total", result="failed") == 0, service.read_log()
                print(
                    f"| {title} | {service_cores:.2%} | {service.read_peak_rss_mib():.0f} | "
                    f"{slurm_cores:.2%} |",
                    flush=True,
                )
    finally:
        lab.close()


if __name__ == "__main__":
    main()
