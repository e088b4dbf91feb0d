"""The gRPC health service of the OTLP receiver, called with the library's client and no credentials."""

import os
import time

import grpc
import pytest
import requests
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from support import otlp
from support.process import GRPC_EXPORT_METHOD, make_otlp_http_config, make_slurm_config


def get_error_code(call):
    with pytest.raises(grpc.RpcError) as error_info:
        call()
    return error_info.value.code()


def test_status_follows_readiness_and_shutdown(make_service, backend, slurm):
    # Requests stay in the ingest queue until Slurm responds.
    slurm.failure_response = (500, b"")
    service = make_service(
        make_otlp_http_config(backend),
        make_slurm_config(slurm),
        service={"inbox_size": 20_000},
        extensions={"bearertokenauth": {"token": "token"}},
    )
    service.protocols["grpc"]["auth"] = {"authenticator": "bearertokenauth"}
    service.start()

    def fill_ingest_queue():
        gauges = otlp.make_gpu_gauges(time.time(), indices=[0], note=os.urandom(5000).hex())
        return not service.post_http(otlp.encode_request(gauges)).ok

    with grpc.insecure_channel(f"127.0.0.1:{service.grpc_port}") as channel:
        stub = HealthStub(channel)

        def check_status(name=""):
            return stub.Check(HealthCheckRequest(service=name), timeout=30).status

        assert check_status() == check_status(GRPC_EXPORT_METHOD.split("/")[1]) == HealthCheckResponse.SERVING
        assert get_error_code(lambda: check_status("other")) == grpc.StatusCode.NOT_FOUND
        assert get_error_code(lambda: service.call_grpc(b"")) == grpc.StatusCode.UNAUTHENTICATED
        error_code = get_error_code(lambda: service.call_grpc(b"\xff", "/grpc.health.v1.Health/Check"))
        assert error_code == grpc.StatusCode.INVALID_ARGUMENT
        unknown_updates = stub.Watch(HealthCheckRequest(service="other"), timeout=30)
        assert next(unknown_updates).status == HealthCheckResponse.SERVICE_UNKNOWN
        unknown_updates.cancel()

        service.wait_until(fill_ingest_queue)
        assert requests.get(f"{service.status_url}/readyz", timeout=10).status_code == 503
        assert check_status() == HealthCheckResponse.NOT_SERVING
        updates = stub.Watch(HealthCheckRequest(), timeout=60)
        assert next(updates).status == HealthCheckResponse.NOT_SERVING

        slurm.failure_response = None
        assert next(updates).status == HealthCheckResponse.SERVING
        assert service.stop() == 0
        assert [update.status for update in updates] == [HealthCheckResponse.NOT_SERVING]
    assert "Traceback" not in service.read_log()
