"""gRPC calls that never send their message."""

import threading
import time

import grpc

from support import otlp
from support.process import GRPC_EXPORT_METHOD, make_otlp_http_config

STALLED_CALL_COUNT = 8
"""This exceeds the number of messages that the server reads at once."""


def test_stalled_calls_do_not_block_others_and_are_counted_when_cancelled(make_service, backend):
    service = make_service(make_otlp_http_config(backend)).start()
    test_finished = threading.Event()

    def iter_no_messages():
        test_finished.wait(60)
        yield from ()

    def fetch_refused_count(reason):
        return service.fetch_metric("refused_requests_total", reason=reason)

    with grpc.insecure_channel(f"127.0.0.1:{service.grpc_port}") as channel:
        grpc.channel_ready_future(channel).result(10)
        start_call = channel.stream_unary(GRPC_EXPORT_METHOD).future
        stalled_calls = [start_call(iter_no_messages()) for _ in range(STALLED_CALL_COUNT)]
        request = otlp.encode_request([otlp.make_gauge(time.time(), 1, gpu=0)])
        assert channel.unary_unary(GRPC_EXPORT_METHOD)(request) == b""
        assert not any(call.done() for call in stalled_calls)
    test_finished.set()
    # gRPC reports a cancellation as such, or as the end of a stream without a message.
    service.wait_until(
        lambda: fetch_refused_count("unreadable") + fetch_refused_count("too_large") == STALLED_CALL_COUNT, 10
    )
