"""Identification of remote callers through auth/slurm, on the server and in the report commands."""

import json
import os
import random

import pytest
import requests

from otelproc.transport import sack
from support import fakes
from support.process import make_otlp_http_config, run_cli
from support.sack import (
    ANY_UID,
    CHALLENGE_HEADER,
    FakeSackDaemon,
    encode_segment,
    fetch_challenge,
    send_remote_request,
)

REGULAR_UID = 54321


class ForwardingProxy(fakes.FakeHttpServer):
    """Makes a client on this host appear to be on another one."""

    def __init__(self, service):
        self._service = service
        super().__init__()

    def handle_request(self, path, headers, body):
        headers = {"Forwarded": "for=login", "Authorization": headers.get("Authorization", "")}
        response = requests.get(self._service.status_url + path, headers=headers, timeout=30)
        names = {"WWW-Authenticate", CHALLENGE_HEADER}
        return (
            response.status_code,
            response.content,
            {n: v for n, v in response.headers.items() if n in names},
        )


@pytest.fixture
def daemon(tmp_path, register_cleanup):
    return register_cleanup(FakeSackDaemon(tmp_path / "sack"))


@pytest.fixture
def service(make_service, backend, daemon, tmp_path):
    service = make_service(make_otlp_http_config(backend))
    service.config["service"]["status"] |= {
        "sack_socket": daemon.path,
        "munge_socket": str(tmp_path / "no-munged"),
    }
    return service.start()


@pytest.fixture
def run_remote_doctor(service, tmp_path, register_cleanup):
    proxy = register_cleanup(ForwardingProxy(service))

    def run_doctor(sack_socket):
        settings = {"sack_socket": str(sack_socket), "munge_socket": str(tmp_path / "no-munged")}
        (tmp_path / "client.yaml").write_text(json.dumps(settings))
        environment = os.environ | {"OTELPROC_CLIENT_CONFIG": str(tmp_path / "client.yaml")}
        return run_cli("doctor", "--endpoint", proxy.url, "--format", "json", env=environment)

    return run_doctor


def test_remote_command_is_identified_without_munge(run_remote_doctor, daemon):
    daemon.client_uid = REGULAR_UID
    assert json.loads(run_remote_doctor(daemon.path).stdout)["restricted_to_user"] == str(REGULAR_UID)
    daemon.client_uid = 0
    assert "restricted_to_user" not in json.loads(run_remote_doctor(daemon.path).stdout)


def test_error_names_the_cause_for_each_mechanism(run_remote_doctor, tmp_path, register_cleanup):
    result = run_remote_doctor(tmp_path / "no-sackd")
    assert result.returncode == 1
    assert f"auth/slurm: no response from {tmp_path}/no-sackd: No such file or directory" in result.stderr
    assert "MUNGE: `munge` failed; is munged running?" in result.stderr

    other_daemon = register_cleanup(FakeSackDaemon(tmp_path / "other", b"another key"))
    assert "both hosts need the same slurm.key" in run_remote_doctor(other_daemon.path).stderr


def test_token_is_accepted_once(service, daemon):
    token = daemon.create_token(REGULAR_UID, *fetch_challenge(service))
    assert send_remote_request(service, "doctor", token).status_code == 200
    response = send_remote_request(service, "doctor", token)
    assert response.status_code == 401
    assert "already been used" in response.text
    # Released clients compare this header with exactly this value.
    assert response.headers["WWW-Authenticate"] == "Munge"


@pytest.mark.parametrize("sends_error_code", [True, False])
def test_invalid_tokens_are_refused(service, daemon, sends_error_code):
    daemon.sends_error_code = sends_error_code
    service_uid, payload = fetch_challenge(service)
    valid_token = daemon.create_token(REGULAR_UID, service_uid, payload)
    header, _, signature = valid_token.split(".")
    root_claims = daemon.create_token(0, service_uid, payload).split(".")[1]
    unsigned_header = encode_segment(b'{"alg":"none"}')
    tokens = {
        "changed uid": f"{header}.{root_claims}.{signature}",
        "unsigned": f"{unsigned_header}.{root_claims}.",
        "expired": daemon.create_token(REGULAR_UID, service_uid, payload, lifetime_seconds=-5),
        "other recipient": daemon.create_token(REGULAR_UID, service_uid + 1, payload),
        "any recipient": daemon.create_token(REGULAR_UID, ANY_UID, payload),
        "payload of a Slurm RPC": daemon.create_token(REGULAR_UID, service_uid, b"\x02" + bytes(32)),
        "no payload": daemon.create_token(REGULAR_UID, service_uid, b""),
        "bare nonce": daemon.create_token(REGULAR_UID, service_uid, payload.split()[-1]),
        "unknown nonce": daemon.create_token(REGULAR_UID, service_uid, b"otelproc report " + b"0" * 32),
        "not a JWT": "é",
    }
    statuses = {
        name: send_remote_request(service, "doctor", token).status_code for name, token in tokens.items()
    }
    assert statuses == dict.fromkeys(tokens, 401)
    assert send_remote_request(service, "doctor", valid_token).status_code == 200


def test_token_is_refused_while_the_daemon_is_down(service, daemon):
    token = daemon.create_token(0, *fetch_challenge(service))
    daemon.close()
    response = send_remote_request(service, "doctor", token)
    assert response.status_code == 401
    assert f"no response from {daemon.path}" in response.text


def test_any_changed_character_invalidates_a_token(daemon):
    generator = random.Random(17)
    daemon.client_uid = REGULAR_UID
    token = sack.create_token(daemon.path, sack.format_challenge("a" * 32))
    assert sack.verify_token(daemon.path, token) == (REGULAR_UID, "a" * 32)
    for _ in range(200):
        index = generator.randrange(len(token) + 1)
        changed_token = token[:index] + generator.choice("A0.=\0\n é") + token[index + 1 :]
        if changed_token != token:
            with pytest.raises(sack.SackError):
                sack.verify_token(daemon.path, changed_token)


@pytest.mark.parametrize("challenge", [f"{ANY_UID} {'a' * 32}", "0 \x02" + "a" * 31, "-1 " + "a" * 32, "0"])
def test_client_signs_only_a_nonce_for_a_single_recipient(daemon, challenge):
    with pytest.raises(sack.SackError, match="header is invalid"):
        sack.create_token(daemon.path, challenge)
