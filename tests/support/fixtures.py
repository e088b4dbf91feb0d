"""The pytest fixtures that all tests share."""

import itertools
import shutil
import tempfile
from pathlib import Path

import pytest

from support import fakes, servers
from support.harness import ProcessorHarness
from support.process import OtelprocProcess


@pytest.fixture
def make_directory(tmp_path):
    directory_numbers = itertools.count()

    def create_directory():
        directory = tmp_path / str(next(directory_numbers))
        directory.mkdir()
        return directory

    return create_directory


@pytest.fixture
def register_cleanup(request):
    def register_resource(resource):
        request.addfinalizer(resource.close)
        return resource

    return register_resource


@pytest.fixture
def slurm(register_cleanup):
    return register_cleanup(fakes.FakeSlurm())


@pytest.fixture
def backend(register_cleanup):
    return register_cleanup(fakes.FakeBackend())


@pytest.fixture
def make_harness(make_directory, register_cleanup):
    return lambda **options: register_cleanup(ProcessorHarness(make_directory(), **options))


@pytest.fixture
def harness(make_harness):
    return make_harness()


@pytest.fixture
def make_service(make_directory, request):
    def create_service(*arguments, directory=None, **options):
        service = OtelprocProcess(directory or make_directory(), *arguments, **options)
        request.addfinalizer(service.kill_process)
        return service

    return create_service


@pytest.fixture
def prometheus(make_directory, register_cleanup):
    return register_cleanup(servers.Prometheus(make_directory())).start()


@pytest.fixture(scope="session")
def running_lab():
    lab = servers.SlurmTestCluster("--accounting", "--cgroup")
    yield lab
    lab.close()


@pytest.fixture
def lab(running_lab):
    yield running_lab
    running_lab.cancel_all_jobs()
    running_lab.apply_config()


@pytest.fixture
def make_lab_service(lab, make_service):
    """Like `make_service`, but otelproc runs as the unprivileged user of the Slurm test cluster."""

    def create_service(*arguments, **options):
        directory = Path(tempfile.mkdtemp(dir=lab.work_directory))
        shutil.chown(directory, "slurmlab")
        options = {
            "directory": directory,
            "env": lab.environment,
            **servers.make_user_options("slurmlab"),
            **options,
        }
        return make_service(*arguments, **options)

    return create_service
