"""The images' health check: exits with 0 if the worker in this container is serving."""

import os
import socket
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

SECONDS = 5


def is_serving() -> bool:
    health_port = os.environ.get("ZCH_HEALTH_PORT")
    port = int(health_port or os.environ["ZCH_PORT"])
    if os.environ.get("ZCH_TLS_CERT") and not health_port:
        # The certificate need not name this address, and mutual TLS would need a client's key.
        socket.create_connection(("127.0.0.1", port), SECONDS).close()
        return True
    options = [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        request = health_pb2.HealthCheckRequest()
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=SECONDS)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


if __name__ == "__main__":
    try:
        sys.exit(0 if is_serving() else "the worker is not ready")
    except (OSError, grpc.RpcError) as error:
        sys.exit(f"the worker does not answer: {error}")
