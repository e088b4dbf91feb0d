"""A gRPC server that discards its requests, to measure the cost of grpcio alone."""

import asyncio
import sys

import grpc


async def _handle_export(body: bytes, _: object) -> bytes:
    return b""


class DiscardingHandler(grpc.GenericRpcHandler):
    def service(self, handler_call_details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        return grpc.unary_unary_rpc_method_handler(_handle_export)


async def run_server(port: str) -> None:
    server = grpc.aio.server(handlers=[DiscardingHandler()])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(run_server(sys.argv[1]))
