"""Fake exporters that listen on the same port of different loopback addresses, as those of a cluster do."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

UNRELATED_TEXT = 'training_loss{gpu="0"} 0.5\ngpu_utilization{gpu_index="0"} 99\ngpu_usage{gpu_id="0"} 99\n'
"""The metrics of a training job, whose names and labels resemble those of GPU exporters."""


def build_nvidia_text(node, host_label, utilization_percent=80):
    return "".join(
        f'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}",UUID="GPU-{node}-{gpu}",Hostname="{host_label}"}} {utilization_percent}\n'
        for gpu in range(8)
    )


def build_amd_text(node, host_label, utilization_percent=40):
    return "".join(
        f'amd_gpu_gfx_activity{{gpu_id="{gpu}",serial_number="{node}-{gpu}",hostname="{host_label}"}} {utilization_percent}\n'
        for gpu in range(8)
    )


class NodeExporter:
    def __init__(self, host, port, text):
        self.request_count = 0
        exporter = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                exporter.request_count += 1
                self.send_response(200)
                self.send_header("Content-Length", str(len(text)))
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer((host, port), Handler)
        self._server.handle_error = lambda *_: None
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def reserve_closed_port(host, port):
    """Return a socket that refuses connections. This fails if another program listens on the address."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, port))
    return reservation
