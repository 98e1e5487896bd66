"""Moves a worker's name to another address, and prints how long a client took to find it.

Run it in new network and mount namespaces, where it is alone with its own name server:

    unshare --map-root-user --net --mount python moving_worker.py CHECKPOINT SCRATCH
"""

import concurrent.futures
import contextlib
import json
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

from zch.client import reads
from zch.client.client import Client
from zch.transport.grpc.transport import GrpcTransport

PORT = 50051
_TYPE_A, _NO_SUCH_NAME = 1, 3
# By now gRPC's own pauses between resolutions, which grow, are over 2 s.
_UNRESOLVED_SECONDS = 6


class NameServer:
    def __init__(self):
        self.addresses = {}
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 53))
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            query, client = self._socket.recvfrom(512)
            end = query.index(0, 12) + 5
            question, kind = query[12:end], int.from_bytes(query[end - 4 : end - 2])
            address = self.addresses.get(question[1 : 1 + question[0]].decode())
            answer = b""
            if address and kind == _TYPE_A:
                answer = struct.pack("!3HIH", 0xC00C, _TYPE_A, 1, 0, 4) + socket.inet_aton(address)
            flags = 0x8580 | (0 if address else _NO_SUCH_NAME)
            head = query[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0)
            self._socket.sendto(head + question + answer, client)


def isolate(scratch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is no private network"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (settings := scratch / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--bind", settings, "/etc/resolv.conf"], check=True)


def start_replica(stack, host, checkpoint):
    """Replicas, as any of them can take another's place."""
    flags = f"--host={host}", f"--port={PORT}", f"--follow={checkpoint}"
    command = [sys.executable, "-m", "zch_server", *flags]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    assert b"serving" in process.stdout.readline()
    return process


def main(checkpoint, scratch):
    isolate(scratch)
    names, found = NameServer(), {}
    with contextlib.ExitStack() as stack:
        dying, vanishing, _ = (start_replica(stack, f"127.0.0.{n}", checkpoint) for n in (2, 3, 4))
        names.addresses = {"dead": "127.0.0.2", "gone": "127.0.0.2", "silent": "127.0.0.3"}
        clients = {
            name: Client(GrpcTransport(f"{name}.zch.test:{PORT}", 20))
            for name in (*names.addresses, "new")
        }
        for name in names.addresses:
            clients[name].session.open({}, None)

        def call(name):
            if name == "new":
                clients[name].session.open({}, None)
            reads.stats(clients[name].session)
            found[name] = time.monotonic()

        dying.kill()
        dying.wait()
        vanishing.send_signal(signal.SIGSTOP)
        del names.addresses["gone"]
        time.sleep(0.1)
        with concurrent.futures.ThreadPoolExecutor(len(clients)) as pool:
            calls = pool.map(call, clients)
            time.sleep(_UNRESOLVED_SECONDS)
            names.addresses, moved = dict.fromkeys(clients, "127.0.0.4"), time.monotonic()
            list(calls)
    print(json.dumps({name: at - moved for name, at in found.items()}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
