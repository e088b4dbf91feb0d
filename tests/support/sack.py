"""A fake of the SACK socket of auth/slurm, after Slurm's src/plugins/auth/slurm/sack.c and internal.c."""

import base64
import hmac
import json
import socket
import socketserver
import struct
import threading
import time

import requests

CHALLENGE_HEADER = "Otelproc-Slurm-Challenge"
ANY_UID = 2**32 - 1
_CREATE_RPC = 64001
_VERIFY_RPC = 64002


def encode_segment(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class FakeSackDaemon:
    """If `client_uid` is set, a created token names it instead of the uid of the socket's peer."""

    def __init__(self, path, key=b"cluster key"):
        self.path = str(path)
        self.key = key
        self.client_uid = None
        self.sends_error_code = True
        """Slurm 23.11 answers an invalid token with -1. Later releases only close the connection."""
        daemon = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                credentials = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                _version, length, rpc = struct.unpack("!HII", self.rfile.read(10))
                peer_uid = struct.unpack("iIi", credentials)[1]
                self.wfile.write(daemon.handle_rpc(rpc, self.rfile.read(length - 8), peer_uid))

        self._server = socketserver.ThreadingUnixStreamServer(self.path, Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _compute_signature(self, text):
        return encode_segment(hmac.digest(self.key, text.encode(), "sha256"))

    def create_token(self, uid, recipient_uid, payload, lifetime_seconds=60):
        now_seconds = int(time.time())
        claims = {
            "cluster": "lab",
            "context": "sack",
            "exp": now_seconds + lifetime_seconds,
            "gid": uid,
            "host": "login",
            "iat": now_seconds,
            **({"payload": base64.b64encode(payload).decode()} if payload else {}),
            "ruid": recipient_uid,
            "uid": uid,
            "ver": 10752,
        }
        segments = ({"alg": "HS256", "typ": "JWT"}, claims)
        text = ".".join(encode_segment(json.dumps(segment).encode()) for segment in segments)
        return f"{text}.{self._compute_signature(text)}"

    def _is_token_valid(self, token, peer_uid):
        text, _, signature = token.rpartition(".")
        if signature != self._compute_signature(text):
            return False
        claims = json.loads(base64.urlsafe_b64decode(text.split(".")[1] + "=="))
        return claims["exp"] >= time.time() and claims["ruid"] in (ANY_UID, peer_uid)

    def handle_rpc(self, rpc, arguments, peer_uid):
        if rpc == _CREATE_RPC:
            recipient_uid, length = struct.unpack("!II", arguments[:8])
            uid = peer_uid if self.client_uid is None else self.client_uid
            token = self.create_token(uid, recipient_uid, arguments[8 : 8 + length]).encode() + b"\0"
            return struct.pack("!I", len(token)) + token
        assert rpc == _VERIFY_RPC
        assert struct.unpack("!I", arguments[:4]) == (len(arguments) - 4,)
        assert arguments.endswith(b"\0")
        if self._is_token_valid(arguments[4:].partition(b"\0")[0].decode(), peer_uid):
            return struct.pack("!i", 0)
        return struct.pack("!i", -1) if self.sends_error_code else b""

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def send_remote_request(service, name, token=None, method="GET", **options):
    """The Forwarded header simulates another host, where the socket's owner does not identify the caller."""
    headers = {"Forwarded": "for=login", **({"Authorization": f"Slurm {token}"} if token else {})}
    return requests.request(
        method, f"{service.status_url}/api/v1/{name}", headers=headers, timeout=30, **options
    )


def fetch_challenge(service):
    """Return the recipient uid and the payload that `service` expects in the next token."""
    uid, nonce = send_remote_request(service, "doctor").headers[CHALLENGE_HEADER].split()
    return int(uid), f"otelproc report {nonce}".encode()


def send_request_as_uid(service, daemon, uid, name, method="GET", **options):
    token = daemon.create_token(uid, *fetch_challenge(service))
    return send_remote_request(service, name, token, method, **options)
