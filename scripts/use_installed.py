"""Uses an installed zch as a newcomer would. check_install.py runs it outside the checkout.

The arguments are the extras that were installed.
"""

import contextlib
import json
import os
import pty
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import grpc
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import zch

BIN = Path(sys.executable).parent
TABLES = [zch.Table("item", dim=3, optimizer=zch.optim.SGD(lr=0.5))]


def run(command: str, *arguments: str) -> str:
    return subprocess.check_output([BIN / command, *arguments], text=True, timeout=120)


@contextlib.contextmanager
def serving(command: str, *arguments: str) -> Iterator[list[str]]:
    call = [BIN / command, *arguments, "--port=0"]
    with subprocess.Popen(call, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert "serving on " in line, f"{command} did not start: {line!r}"
            yield line.split()[-1].split(",")
        finally:
            process.terminate()
    assert process.returncode == 0, f"{command} ended with status {process.returncode}"


def train(store: zch.Store) -> str:
    ids = torch.cat([torch.tensor([-1, 0, 2**63 - 1]), torch.tensor(zch.ids_of(["a"]).tolist())])
    before = store.lookup({"item": ids})["item"]
    store.update({"item": (ids, torch.ones(4, 3))})
    assert torch.equal(store.lookup({"item": ids})["item"], before - 0.5)
    return store.digest()


def check_health_and_reflection(address: str) -> None:
    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=30
        )
        assert reply.status == health_pb2.HealthCheckResponse.SERVING
        assert "zch.v1.Shard" in ProtoReflectionDescriptorDatabase(channel).get_services()


def verify_on_a_terminal(checkpoint: str) -> None:
    """With a name that is not UTF-8, and a setting of the progress bar: each decides a floor."""
    name = os.fsdecode(b"caf\xe9") if sys.platform == "linux" else "cafe"
    os.symlink(checkpoint, name)
    environment = {**os.environ, "PYTHONIOENCODING": "utf-8:strict", "TQDM_MINITERS": "1"}
    ours, theirs = pty.openpty()
    command = [BIN / "zch", "verify", name]
    status = subprocess.call(command, stdout=theirs, stderr=theirs, env=environment, timeout=120)
    shown = os.read(ours, 2**16)
    assert status == 0 and b"is whole" in shown, shown


def train_on_a_log() -> None:
    events = (f"{n % 17},{n % 5},{n % 2}\n" for n in range(400))
    Path("log.csv").write_text("user,item,clicked\n" + "".join(events))
    run("zch", "train", "log.csv", "--ids=user,item", "--label=clicked", "--plot=curves.png")
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")


def main(extras: list[str]) -> None:
    assert Path(zch.__file__).is_relative_to(sys.prefix), f"zch came from {zch.__file__}"
    with zch.Store(TABLES) as store:
        digest = train(store)

    with serving("zch-server", "--rank=0", "--world-size=1") as addresses:
        check_health_and_reflection(addresses[0])
        with zch.connect(addresses, TABLES) as store:
            assert train(store) == digest
            store.save("ckpt", extra={"bias": torch.ones(2)})

    run("zch-reshard", "ckpt", "--to-world-size=2")
    verify_on_a_terminal("ckpt")
    assert torch.equal(zch.load_extra("ckpt")["bias"], torch.ones(2))
    with serving("zch", "serve", "--world-size=2", "--checkpoint=ckpt") as addresses:
        report = json.loads(run("zch", "inspect", ",".join(addresses), "--json"))
    assert (report["world_size"], report["digest"]) == (2, digest), report
    if "train" in extras:
        train_on_a_log()


if __name__ == "__main__":
    main(sys.argv[1:])
