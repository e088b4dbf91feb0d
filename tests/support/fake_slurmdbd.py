"""Fakes `sacct` and `sacctmgr` for histories that a real Slurm cannot produce in a test, such as a year's.

The commands run this file as a script. tests/integration/test_real_billing.py covers the real ones.
"""

import os
import sqlite3
import sys
import time
from pathlib import Path

_DEFAULT_FIELDS = {
    "JobIDRaw": "",
    "JobID": "",
    "JobName": "train",
    "Cluster": "lab",
    "User": "alice",
    "Account": "vision",
    "Partition": "batch",
    "QOS": "normal",
    "NNodes": "1",
    "State": "COMPLETED",
    "ExitCode": "0:0",
    "TimelimitRaw": "60",
    "NodeList": "n1",
    "AllocTRES": "cpu=1,gres/gpu=1,mem=100M,node=1",
    "Submit": 0,
    "Start": 0,
    "End": 0,
    "TotalCPU": "00:00:00",
    "TRESUsageInTot": "",
}


def make_sacct_row(job_id, start_seconds, end_seconds, **fields):
    times = {"Submit": int(start_seconds), "Start": int(start_seconds), "End": int(end_seconds)}
    return _DEFAULT_FIELDS | {"JobIDRaw": str(job_id), "JobID": str(job_id)} | times | fields


class FakeSlurmdbd:
    def __init__(self, directory):
        self.directory = directory / "slurmdbd"
        self.directory.mkdir()
        self.environment = os.environ | {"PATH": f"{self.directory}:{os.environ['PATH']}"}
        for command in ("sacct", "sacctmgr"):
            script = (
                f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{self.directory}" {command} "$@"\n'
            )
            (self.directory / command).write_text(script)
            (self.directory / command).chmod(0o755)
        self._database = sqlite3.connect(self.directory / "jobs.db")
        columns = ", ".join(f'"{name}"' for name in _DEFAULT_FIELDS)
        self._database.executescript(f'CREATE TABLE jobs ({columns}); CREATE INDEX ends ON jobs ("End");')

    def add_rows(self, rows):
        with self._database:
            placeholders = ", ".join(f":{name}" for name in _DEFAULT_FIELDS)
            self._database.executemany(f"INSERT INTO jobs VALUES ({placeholders})", rows)

    def fail_after(self, time_seconds):
        """Make the queries fail whose window ends after `time_seconds`."""
        (self.directory / "fail_after").write_text(str(time_seconds))

    def list_windows(self):
        lines = (self.directory / "windows").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    def close(self):
        self._database.close()


def _run_sacct(directory, options):
    since_seconds, until_seconds = (
        int(time.time()) - int(options[name].removeprefix("now-")) for name in ("--starttime", "--endtime")
    )
    failure_path = directory / "fail_after"
    if failure_path.exists() and until_seconds > float(failure_path.read_text()):
        sys.exit("sacct: error: Problem talking to the database: Connection refused")
    with (directory / "windows").open("a") as file:
        print(since_seconds, until_seconds, file=file)
    columns = ", ".join(f'"{name}"' for name in options["--format"].split(","))
    sql = f'SELECT {columns} FROM jobs WHERE "End" BETWEEN ? AND ?'
    for row in sqlite3.connect(directory / "jobs.db").execute(sql, (since_seconds, until_seconds)):
        print(options["--delimiter"].join([*map(str, row), ""]))


if __name__ == "__main__":
    _, directory_name, command_name, *arguments = sys.argv
    if command_name == "sacct":
        _run_sacct(Path(directory_name), dict(argument.partition("=")[::2] for argument in arguments))
    else:
        outputs = {"cluster": "lab\n", "configuration": "PrivateData = none\n", "tres": "cpu|\ngres|gpu\n"}
        print(outputs.get(arguments[arguments.index("show") + 1], ""), end="")
