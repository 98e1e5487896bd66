"""Workers, replicas and ranks whose rows spill."""

import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
import torch
from processes import free_ports
from spill_support import LIMIT, ROWS, TABLES, fill, spill_files, train

import zch
from zch.serving.launch import local_workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it finds the file in /proc")


def flags(directory):
    return [f"--max-memory={LIMIT}", f"--spill={directory}"]


def test_recovery_after_a_kill_and_a_resize(start_workers, tmp_path):
    plain = fill(zch.Store(TABLES))
    first = [
        *flags(tmp_path / "spill"),
        f"--journal={tmp_path}/journal",
        "--journal-compact-at=4MB",
    ]
    workers = start_workers(2, first)
    with zch.connect(workers.addresses, TABLES) as store:
        assert train(fill(store), range(12)) == train(plain, range(12))
        assert 0 < store.stats()["large"].hit_rate < 1
    for process in workers.processes:
        assert spill_files(tmp_path / "spill", process.pid)
        process.kill()
        process.wait()
    assert not list((tmp_path / "spill").iterdir())

    old, new = start_workers(2, first), start_workers(3, flags(tmp_path / "new"))
    with zch.connect(old.addresses) as store:
        assert train(store, range(12, 16)) == train(plain, range(12, 16))
        addresses = ["--from", ",".join(old.addresses), "--to", ",".join(new.addresses)]
        subprocess.run([sys.executable, "-m", "zch", "resize", *addresses], check=True)
        assert train(store, range(16, 20)) == train(plain, range(16, 20))
        assert store.world_size == 3 and store.digest() == plain.digest()


def test_a_replica_follows_a_checkpoint_ten_times_its_limit(start_workers, tmp_path):
    plain, ids = fill(zch.Store(TABLES)), {"large": np.arange(0, ROWS, 9)}
    plain.save(tmp_path / "saved")
    replica = start_workers(1, [*flags(tmp_path / "spill"), f"--follow={tmp_path}/saved"])
    with zch.connect(replica.addresses) as store:
        for delta in (True, False):
            train(plain, range(plain.step, plain.step + 3))
            plain.save(tmp_path / "saved", delta=delta)
            deadline = time.monotonic() + 60
            while store.step != plain.step and time.monotonic() < deadline:
                time.sleep(0.05)
            assert store.lookup(ids)["large"].equal(plain.lookup(ids)["large"])
            assert store.export("small")[1].equal(plain.export("small")[1])
        assert store.stats()["large"].spilled_bytes > 6_000_000


def test_damage_on_one_worker_stops_the_step_on_all(start_workers, tmp_path):
    workers = start_workers(2, flags(tmp_path))
    with zch.connect(workers.addresses, TABLES) as store:
        digest = fill(store).digest()
        (file,) = spill_files(tmp_path, workers.processes[1].pid)
        file.write_bytes(bytes(len(sound := file.read_bytes())))
        with pytest.raises(zch.CheckpointError, match=f"{workers.addresses[1]}.*is damaged"):
            store.update({"large": (np.arange(500, 700), np.ones((200, 200), np.float32))})
        file.write_bytes(sound)
        assert store.digest() == digest


def test_a_journal_whose_step_does_not_fit_names_the_limit(start_workers, tmp_path):
    journal = f"--journal={tmp_path}/journal"
    with (
        local_workers(1, flags=[journal]) as workers,
        zch.connect(workers.addresses, TABLES) as store,
    ):
        store.update({"large": (np.arange(ROWS), np.ones((ROWS, 200), np.float32))})
    with pytest.raises(zch.ZchError, match="bytes of rows; raise --max-memory"):
        start_workers(1, [journal, *flags(tmp_path)])


def test_two_workers_on_one_directory(start_workers, tmp_path):
    start_workers(2, flags(tmp_path))
    with pytest.raises(zch.ZchError, match=r"another worker .* spills to"):
        start_workers(1, flags(tmp_path))


def test_the_metrics(tmp_path):
    port = free_ports(1)
    with (
        local_workers(1, flags=flags(tmp_path), metrics_port=port) as workers,
        zch.connect(workers.addresses, TABLES) as store,
    ):
        train(fill(store), range(3))
        stats = store.stats()["large"]
        lines = (
            urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode().splitlines()
        )
    values = {
        line.split()[0]: float(line.split()[-1])
        for line in lines
        if line.startswith("zch_") and line.count(" ") == 1
    }
    assert values['zch_cache_hits_total{table="large"}'] == stats.cache_hits > 0
    assert values['zch_cache_misses_total{table="large"}'] == stats.cache_misses > 0
    assert values['zch_spilled_bytes{table="large"}'] == stats.spilled_bytes > 0
    assert 0.9 * LIMIT < values["zch_memory_bytes"] <= LIMIT


def _on_a_rank(directory, dtype):
    rank = torch.distributed.get_rank()
    tables = [zch.Table("t", 200, dtype=dtype)]
    group, ids = torch.distributed.group.WORLD, np.arange(6000).reshape(-1, 2, 100)[:, rank]
    with zch.Store(tables, group=group, max_memory="400kB", spill=directory) as store:
        for part in [*ids, *ids]:
            store.update({"t": (part, store.lookup({"t": part})["t"])})
        return store.digest(), store.stats()["t"].cache_misses


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_process_group(on_ranks, tmp_path, dtype):
    plain, ids = zch.Store([zch.Table("t", 200, dtype=dtype)]), np.arange(6000).reshape(-1, 200)
    for part in [*ids, *ids]:
        plain.update({"t": (part, plain.lookup({"t": part})["t"] / 2)})
    for digest, misses in on_ranks(2, _on_a_rank, tmp_path, dtype):
        assert digest == plain.digest() and misses > 3000
