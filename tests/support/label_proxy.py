"""Runs the query filter and prom-label-proxy with the arguments of the shipped units."""

import re
import shlex
from contextlib import closing, contextmanager

from support.environment import REPOSITORY_ROOT, find_free_port, is_listening, require_executable
from support.process import OTELPROC_EXECUTABLE
from support.servers import ServerProcess


def read_unit_arguments(name):
    unit_text = (REPOSITORY_ROOT / f"config/systemd/otelproc-{name}.service").read_text()
    (command,) = re.findall(r"^ExecStart=(.*)", unit_text.replace("\\\n", " "), re.MULTILINE)
    return shlex.split(command)[1:]


class UnitProcess(ServerProcess):
    """Only the two port numbers differ from those of the unit."""

    def __init__(self, directory, upstream_port):
        self.directory = directory / self.unit_name
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._test_ports = {self.unit_port: self.port, self.unit_upstream_port: upstream_port}

    def start(self):
        arguments = [
            re.sub(r"(?<=:)\d+$", lambda match: str(self._test_ports[int(match[0])]), argument)
            for argument in read_unit_arguments(self.unit_name)
        ]
        return self._start_process([*self.get_command(), *arguments], lambda: is_listening(self.port))


class LabelProxy(UnitProcess):
    unit_name, unit_port, unit_upstream_port = "label-proxy", 9467, 9090

    def get_command(self):
        return [require_executable("prom-label-proxy")]


class QueryFilter(UnitProcess):
    unit_name, unit_port, unit_upstream_port = "query-filter", 9466, 9467

    def get_command(self):
        return [OTELPROC_EXECUTABLE]


@contextmanager
def run_proxy_chain(directory, prometheus_port):
    with (
        closing(LabelProxy(directory, prometheus_port)) as label_proxy,
        closing(QueryFilter(directory, label_proxy.start().port)) as query_filter,
    ):
        yield query_filter.start(), label_proxy
