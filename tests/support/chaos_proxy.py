"""A loopback proxy for one worker. It forwards any gRPC call as raw bytes, and mistreats some."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)


class Proxy(grpc.GenericRpcHandler):
    def __init__(self, worker, board, faults):
        self._board, self._faults = board, faults
        self._channel = grpc.insecure_channel(worker, _OPTIONS)
        self._lock = threading.Lock()
        self._late = {}  # By fault: the calls to let pass, and the call to repeat after them.
        self._copies = []
        self._server = grpc.server(ThreadPoolExecutor(32), handlers=[self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def close(self):
        self._server.stop(0).wait()
        self._channel.close()

    def worker_died(self):
        """What was on its way died with the connection."""
        with self._lock:
            self._late.clear()

    def service(self, details):
        # On the wire, a call with one message is a stream like any other.
        return grpc.stream_stream_rpc_method_handler(
            lambda requests, context: self._relay(details.method, requests, context)
        )

    def _relay(self, method, requests, context):
        def strikes(action):
            return self._take(f"{action} {method.rpartition('/')[2]}")

        def send():
            if not context.is_active():
                raise ConnectionError
            call = self._call(method, requests)
            if not context.add_callback(call.cancel):
                call.cancel()
            return call, next(call)

        try:
            requests = list(requests)
            self._send_late_copies()
            if strikes("drop request"):
                raise ConnectionError
            if fault := strikes("delay request"):
                time.sleep(fault.seconds)
            call, first = send()
            if strikes("duplicate"):  # The worker answers twice, and the second answer arrives.
                call.cancel()
                call, first = send()
            self._keep_late_copy(method, requests)
            if strikes("drop reply"):
                raise ConnectionError
            if fault := strikes("delay reply"):
                time.sleep(fault.seconds)
            yield first
            if strikes("cut reply"):
                raise ConnectionError
            yield from call
        except ConnectionError:
            context.abort(grpc.StatusCode.UNAVAILABLE, "lost in the proxy")
        except grpc.RpcError as error:
            with contextlib.suppress(AttributeError):  # The caller has hung up.
                context.abort(error.code(), error.details())

    def _call(self, method, requests):
        if len(requests) == 1:  # It saves a thread.
            return self._channel.unary_stream(method)(requests[0])
        return self._channel.stream_stream(method)(iter(requests))

    def _take(self, name):
        with self._lock:
            for number, fault in self._faults:
                if fault.name == name and self._board.is_due(number):
                    self._board.fired[number] = True
                    return fault
        return None

    def _keep_late_copy(self, method, requests):
        with self._lock:
            for number, fault in self._faults:
                named = fault.name == f"duplicate late {method.rpartition('/')[2]}"
                if named and number not in self._late and self._board.is_due(number):
                    self._late[number] = [fault.overtaken_by, method, requests]

    def _send_late_copies(self):
        with self._lock:
            for number, late in list(self._late.items()):
                late[0] -= 1
                if late[0] < 0:
                    _, method, requests = self._late.pop(number)
                    # Kept, since gRPC cancels a call that no one refers to.
                    self._copies.append(self._call(method, requests))
                    self._board.fired[number] = True
