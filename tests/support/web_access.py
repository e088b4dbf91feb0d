"""A service with the jobs of several users, and HTTP requests to it from processes of other local users."""

import json
import os
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

from support import fakes
from support.environment import skip_or_fail
from support.process import OtelprocProcess, make_slurm_config
from support.run_records import store_records

_CLIENT_SCRIPT = """
import http.client, encodings.idna, json, os, sys
uid, port, method, path, headers = json.loads(sys.argv[1])
os.setgroups([]), os.setgid(uid), os.setuid(uid)
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
connection.putrequest(method, path, skip_host=any(name == "Host" for name, _ in headers))
for name, value in headers:
    connection.putheader(name, value)
connection.endheaders()
response = connection.getresponse()
print(json.dumps({"status_code": response.status, "text": response.read().decode(errors="replace")}))
"""


@contextmanager
def run_history_service(directory, records, exporters=None, extensions=None, **status_options):
    with closing(fakes.FakeSlurm()) as slurm:
        processors = make_slurm_config(slurm) | {"usage": {"retention": "9000d"}}
        service = OtelprocProcess(directory, exporters or {"debug": {}}, processors, extensions=extensions)
        service.config["service"]["status"] |= {"coordinator_clusters": [], **status_options}
        store_records(service.state_directory, records)
        try:
            yield service.start()
        finally:
            service.kill_process()


def send_request_as_user(uid, port, path, headers=(), method="GET"):
    """`headers` is a dict, or a list of pairs, in which a name can repeat."""
    if os.geteuid():
        skip_or_fail("root, to act as another user")
    pairs = list(headers.items() if isinstance(headers, dict) else headers)
    command = [sys.executable, "-IS", "-c", _CLIENT_SCRIPT, json.dumps([uid, port, method, path, pairs])]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60).stdout
    return SimpleNamespace(**json.loads(output))
