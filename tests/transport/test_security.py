"""TLS, authentication and Unix sockets, with one otelproc process sending to another."""

import os
import ssl
import tempfile
import time
from pathlib import Path

import bcrypt
import grpc
import pytest
import requests
import trustme

from otelproc.exporters.prometheus.pull_exporter import PrometheusExporterConfig
from otelproc.receivers.otlp.receiver import OtlpReceiverConfig
from otelproc.service.config import StatusConfig
from support import fakes, otlp
from support.environment import find_free_port
from support.process import (
    FAST_RETRY_CONFIG,
    GRPC_EXPORT_METHOD,
    make_otlp_http_config,
    make_remote_write_config,
    make_slurm_config,
)

SECRET = "s3cr3t-s3cr3t"
EXPORTER_TYPES = {"grpc": "otlp", "http": "otlphttp"}
CONNECTION_FAILED = "connection failed"


def write_certificates(directory):
    """Replace the CA and the certificate in `directory`. Return the server's and the client's TLS config."""
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    blobs = {
        "ca": authority.cert_pem,
        "cert": certificate.cert_chain_pems[0],
        "key": certificate.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(directory / f"{name}.new")
        os.replace(directory / f"{name}.new", directory / name)
    key_pair = {"cert_file": str(directory / "cert"), "key_file": str(directory / "key")}
    ca_file = str(directory / "ca")
    return key_pair | {"client_ca_file": ca_file}, key_pair | {"ca_file": ca_file}


def make_request():
    return otlp.encode_request(otlp.make_gpu_gauges(time.time(), indices=[0]))


def write_credentials(auth_type, directory, password):
    """Replace the credential files in `directory`. Return the server's and the client's extensions."""
    secret_path = directory / "secret"
    secret_path.write_text(password + "\r\n")
    if auth_type == "bearertokenauth":
        extensions = {auth_type: {"filename": str(secret_path)}}
        return extensions, extensions
    htpasswd_path = directory / "htpasswd"
    htpasswd_path.write_bytes(b"me:" + bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)) + b"\r\n\r\n")
    server_extensions = {auth_type: {"htpasswd": {"file": str(htpasswd_path)}}}
    client_extensions = {auth_type: {"client_auth": {"username": "me", "password_file": str(secret_path)}}}
    return server_extensions, client_extensions


def format_authorization(auth_type, password):
    if auth_type == "bearertokenauth":
        return f"Bearer {password}"
    return requests.auth._basic_auth_str("me", password)


def export_over_http(address, directory, authorization, has_certificate):
    try:
        return requests.post(
            f"https://{address}/v1/metrics",
            make_request(),
            headers={"authorization": authorization, "content-type": "application/x-protobuf"},
            verify=directory / "ca",
            cert=(directory / "cert", directory / "key") if has_certificate else None,
            timeout=10,
        ).status_code
    except requests.ConnectionError:
        return CONNECTION_FAILED


def export_over_grpc(address, directory, authorization, has_certificate):
    """Return the HTTP equivalent of the call's status code."""
    file_names = ("ca", "key", "cert") if has_certificate else ("ca",)
    credentials = grpc.ssl_channel_credentials(*((directory / name).read_bytes() for name in file_names))
    with grpc.secure_channel(address, credentials) as channel:
        export = channel.unary_unary(GRPC_EXPORT_METHOD)
        code = export.future(make_request(), 10, [("authorization", authorization)]).code()
    return {"OK": 200, "UNAUTHENTICATED": 401, "UNAVAILABLE": CONNECTION_FAILED}[code.name]


@pytest.mark.parametrize("auth_type", ["bearertokenauth", "basicauth"])
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_mutual_tls_and_authentication_are_enforced_across_file_rotation(
    make_service, backend, make_directory, protocol, auth_type
):
    directory = make_directory()
    auth = {"authenticator": auth_type}
    server_tls, client_tls = write_certificates(directory)
    server_extensions, client_extensions = write_credentials(auth_type, directory, SECRET)
    gateway = make_service(make_otlp_http_config(backend), extensions=server_extensions)
    gateway.protocols[protocol] |= {"tls": server_tls, "auth": auth}
    address = gateway.protocols[protocol]["endpoint"]
    exporter_config = {"endpoint": f"https://{address}", "tls": client_tls, "auth": auth, **FAST_RETRY_CONFIG}
    node = make_service({EXPORTER_TYPES[protocol]: exporter_config}, extensions=client_extensions)
    gateway.start()
    node.start().send(make_request())
    node.wait_until(lambda: len(backend.points) == 1)

    def export_request(authorization, has_certificate=True):
        export = export_over_grpc if protocol == "grpc" else export_over_http
        return export(address, directory, authorization, has_certificate)

    assert export_request(format_authorization(auth_type, SECRET), has_certificate=False) == CONNECTION_FAILED
    assert export_request(format_authorization(auth_type, "wrong")) == 401
    assert export_request("") == 401

    write_certificates(directory)
    write_credentials(auth_type, directory, "another-one")
    assert export_request(format_authorization(auth_type, SECRET)) == 401
    assert export_request(format_authorization(auth_type, "another-one")) == 200
    node.send(make_request())
    node.wait_until(lambda: len(backend.points) == 3)
    assert SECRET not in node.read_log() + gateway.read_log()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_unix_socket_is_rebound_after_sigkill(make_service, backend, protocol):
    # The path of a Unix socket is limited to 107 bytes, which `tmp_path` can exceed.
    with tempfile.TemporaryDirectory() as socket_directory:
        socket_path = Path(socket_directory, "otlp")
        endpoint_config = {"endpoint": f"unix:{socket_path}"}
        receivers = {"otlp": {"protocols": {protocol: endpoint_config}}}
        gateway = make_service(make_otlp_http_config(backend), receivers=receivers).start()
        gateway.kill_process()
        gateway.start()
        assert socket_path.stat().st_mode & 0o777 == 0o660
        node = make_service({EXPORTER_TYPES[protocol]: endpoint_config}).start()
        node.send(make_request())
        node.wait_until(lambda: backend.points)


def test_status_and_metrics_servers_require_credentials_except_for_health_checks(make_service, tmp_path):
    server_tls, _ = write_certificates(tmp_path)
    del server_tls["client_ca_file"]
    security_config = {"tls": server_tls, "auth": {"authenticator": "bearertokenauth"}}
    metrics_port = find_free_port()
    exporters = {"prometheus": {"endpoint": f"127.0.0.1:{metrics_port}", **security_config}}
    service = make_service(exporters, extensions={"bearertokenauth": {"token": SECRET}})
    service.config["service"]["status"] |= security_config
    service.start()

    def fetch_status_code(port, path, token=""):
        headers = {"Authorization": f"Bearer {token}".strip()}
        return requests.get(
            f"https://127.0.0.1:{port}{path}", headers=headers, verify=tmp_path / "ca", timeout=10
        ).status_code

    for port in (metrics_port, service.status_port):
        assert fetch_status_code(port, "/metrics") == 401
        assert fetch_status_code(port, "/metrics", SECRET) == 200
    assert fetch_status_code(service.status_port, "/healthz") == 200


def test_clients_verify_server_certificates(make_service, register_cleanup, tmp_path):
    _, client_tls = write_certificates(tmp_path)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    slurm = register_cleanup(fakes.FakeSlurm(ssl_context))
    backend = register_cleanup(fakes.FakeBackend(ssl_context))
    # The OTLP exporter has no `ca_file`, so it must reject the backend's certificate.
    service = make_service(
        make_remote_write_config(backend, tls=client_tls) | make_otlp_http_config(backend),
        make_slurm_config(slurm, tls=client_tls),
    ).start()
    service.send(make_request())
    service.wait_until(lambda: backend.points)
    service.wait_until(lambda: "certificate verification failed" in service.read_log())
    assert [point.labels["gpu_state"] for point in backend.points] == ["free"]


def test_client_without_ca_file_trusts_the_system_ca_bundle(make_service, register_cleanup, tmp_path):
    _, client_tls = write_certificates(tmp_path)
    ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ssl_context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    backend = register_cleanup(fakes.FakeBackend(ssl_context))
    environment = os.environ | {"SSL_CERT_FILE": str(client_tls["ca_file"])}
    service = make_service(make_remote_write_config(backend), env=environment).start()
    service.send(make_request())
    service.wait_until(lambda: backend.points)


def test_secrets_are_not_logged_even_if_the_backend_echoes_them(make_service, backend):
    backend.response_override = lambda points: (
        401,
        f"{backend.last_headers['Authorization']} {backend.last_headers['X-Key']} key={SECRET}".encode(),
    )
    url = backend.url.replace("//", f"//me:{SECRET}@") + f"/write?key={SECRET}"
    exporters = make_remote_write_config(backend, endpoint=url, headers={"X-Key": SECRET})
    exporters |= {"otlphttp": {"endpoint": f"http://me:{SECRET}@127.0.0.1:{find_free_port()}?key={SECRET}"}}
    service = make_service(exporters).start()
    service.send(make_request())
    service.wait_until(lambda: "returned status 401" in service.read_log())
    service.wait_until(lambda: "Connection refused" in service.read_log())
    log_and_metrics = service.read_log() + requests.get(f"{service.status_url}/metrics", timeout=10).text
    authorization = backend.last_headers["Authorization"]
    assert authorization == format_authorization("basicauth", SECRET)
    assert SECRET not in log_and_metrics
    assert authorization.removeprefix("Basic ") not in log_and_metrics


def test_servers_bind_loopback_by_default():
    protocols = OtlpReceiverConfig().protocols
    assert protocols.grpc.endpoint == "localhost:4317"
    assert protocols.http.endpoint == "localhost:4318"
    assert PrometheusExporterConfig().endpoint == "localhost:9464"
    assert StatusConfig().endpoint == "localhost:9465"
