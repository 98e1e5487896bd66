"""The estimates hold against real workers, their files and their connections."""

import contextlib
import re
import select
import socket
import sys
import threading
from pathlib import Path

import pytest
import torch

import zch


def stream(store, name, ids, per_step):
    gradients = torch.ones(per_step, store.tables[name].dim)
    for batch in torch.arange(ids).split(per_step):
        store.lookup({name: batch})
        store.update({name: (batch, gradients)})


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("table", "settings", "ids", "per_step"),
    [
        (zch.Table("t", 64, optimizer=zch.optim.Adam()), 'optimizer = "adam"', 400_000, 4000),
        # Over half of this table is its index, queues and removal log.
        (zch.Table("t", 4, capacity=2_000_000), "capacity = 2_000_000", 3_000_000, 20_000),
    ],
    ids=["wide", "evicting"],
)
def test_memory_is_within_15_percent(start_workers, planned, table, settings, ids, per_step):
    toml = f"[tables.t]\ndim = {table.dim}\nids = {ids}\n{settings}"
    estimate = planned(toml, "--batch-size", per_step)["at"][1]["host_memory"]
    workers = start_workers(1)
    with zch.connect(workers.addresses, [table]) as store:
        stream(store, "t", ids, per_step)
        of_tables = estimate["total"] - estimate["buffers"] - estimate["process"]
        assert of_tables == pytest.approx(store.stats()["t"].bytes, rel=0.06)
    assert estimate["total"] == pytest.approx(peak_memory(workers.processes[0]), rel=0.15)


@pytest.mark.parametrize("world_size", [1, 16])
def test_the_checkpoint_has_the_planned_size(tmp_path, planned, world_size):
    tables = [zch.Table("a", 8, optimizer=zch.optim.Adam()), zch.Table("b", 3, min_count=2)]
    with zch.Store(tables, world_size=world_size) as store:
        stream(store, "a", 30_000, 10_000)
        stream(store, "b", 20_000, 10_000)
        stream(store, "b", 5_000, 5_000)
        store.save(tmp_path / "ckpt")
    toml = """
        tables.a = { dim = 8, optimizer = "adam", ids = 30_000 }
        tables.b = { dim = 3, min_count = 2, ids = 5_000, pending = 15_000 }
    """
    on_disk = sum(file.stat().st_size for file in (tmp_path / "ckpt").glob("*.safetensors"))
    assert planned(toml)["at"][world_size]["checkpoint"] == pytest.approx(on_disk, rel=0.001)


@contextlib.contextmanager
def counting_relay(address, sizes):
    """Passes one connection on to `address`, and notes the size of all that goes either way."""

    def relay():
        host, port = address.rsplit(":", 1)
        with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            while True:
                ready = select.select([near, far], [], [])[0][0]
                try:
                    if not (data := ready.recv(2**20)):
                        return
                    sizes.append(len(data))
                    (far if ready is near else near).sendall(data)
                except ConnectionError:
                    return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(("per_step", "tolerance"), [(5000, 0.01), (20, 0.15)])
def test_traffic_is_what_crosses_the_sockets(
    start_workers, planned, per_step, tolerance, monkeypatch
):
    monkeypatch.setenv("ZCH_SHARED_MEMORY", "0")
    sizes, steps = [], 10
    with contextlib.ExitStack() as stack:
        relays = [stack.enter_context(counting_relay(a, sizes)) for a in start_workers(2).addresses]
        store = stack.enter_context(zch.connect(relays, [zch.Table("t", 16)]))
        stream(store, "t", per_step, per_step)
        sizes.clear()
        stream(store, "t", steps * per_step, per_step)
        measured = sum(sizes) / steps
    report = planned(f"tables.t = {{ dim = 16, ids = 1e6, ids_per_step = {per_step} }}")
    assert report["at"][2]["traffic_per_step"] == pytest.approx(measured, rel=tolerance)
