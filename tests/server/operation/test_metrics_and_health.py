"""What an operator sees of a running worker."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from operation_helpers import TABLE, health_of, scrape, worker
from processes import PATIENCE, free_ports, served_address, wait_until

import zch

ODD = 'clicks "é" \\ {1}'
# A worker whose load waits for a line on its input.
SLOW_LOAD = """
from zch_server import main
from zch_server import startup
opener = startup.open_checkpoint
startup.open_checkpoint = lambda *where: (input(), opener(*where))[1]
main.main()
"""


def test_the_metrics_of_zch_serve_agree_with_the_store(tmp_path):
    port = free_ports(2)
    tables = [zch.Table(ODD, dim=2, capacity=10), zch.Table("full", 2, capacity=10, eviction=None)]
    serve = ("-c", "from zch.cli.main import main; main()", "serve")
    flags = ("--world-size=2", f"--metrics-port={port}", "--max-memory=1GiB")

    def total(*key):
        return scrape(port)[key] + scrape(port + 1)[key]

    with worker(*flags, program=serve) as launcher:
        addresses = served_address(launcher)
        with zch.connect(addresses, tables) as store:
            store.lookup({ODD: [1, 2, 3]})
            store.update({ODD: ([1], torch.ones(1, 2))})
            store.lookup({ODD: [1, 2]})
            assert (total("zch_lookup_ids_total", ODD), total("zch_misses_total", ODD)) == (5, 4)

            step = (torch.arange(30_000), torch.ones(30_000, 2))
            with pytest.warns(Warning, match="full"):
                store.update({"full": step, ODD: (step[0] + 30_000, step[1])})
            stats = store.stats()
            assert total("zch_rows", ODD) == stats[ODD].rows
            assert total("zch_bytes", ODD) == stats[ODD].bytes
            assert total("zch_evictions_total", ODD) == stats[ODD].evicted > 0
            assert total("zch_rejections_total", "full") == stats["full"].rejected > 0
            assert (total("zch_step"), total("zch_max_memory_bytes")) == (4, 2**31)
            assert total("zch_call_latency_seconds_count", "Prepare") == 4
            assert total("zch_calls_total", "OK", "Prepare") == 4

            store.export(ODD)
            store.digest()
            assert math.isnan(total("zch_checkpoint_age_seconds"))
            store.save(tmp_path)
            wait_until(lambda: total("zch_checkpoint_age_seconds") >= 0)

        def train(rank):
            with zch.connect(addresses, rank=rank, trainers=2) as store:
                store.update({ODD: ([1], torch.ones(1, 2))})

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(train, range(2)))
        assert all(total("zch_trainer_wait_seconds_sum", rank) > 0 for rank in "01")
        wait_until(lambda: total("zch_calls_in_flight", "writes") == 0)
        assert total("zch_bytes_in_flight", "writes") == 0


def test_it_is_live_but_not_ready_while_it_loads(tmp_path, monkeypatch):
    saved = zch.Store([TABLE])
    saved.update({"t": ([1, 2, 3], torch.ones(3, 4))})
    saved.save(tmp_path)
    port = free_ports(4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    address = f"127.0.0.1:{port + 1}"
    flags = (f"--port={port}", f"--metrics-port={port + 2}", f"--checkpoint={tmp_path}")
    with worker(*flags, program=("-c", SLOW_LOAD)) as process:
        assert health_of(address, "liveness") == "SERVING"
        assert health_of(address) == health_of(address, "zch.v1.Shard") == "NOT_SERVING"
        with pytest.raises(zch.Unavailable, match="still loading"):
            zch.connect(address, timeout=1)
        print(file=process.stdin, flush=True)
        assert served_address(process) == address
        assert health_of(address) == health_of(address, "zch.v1.Shard") == "SERVING"
        metrics = scrape(port + 3)  # No client has connected yet.
        assert (metrics["zch_rows", "t"], metrics["zch_step",]) == (3, 1)
        assert metrics["zch_checkpoint_age_seconds",] >= 0


def test_a_metrics_port_in_use():
    port = free_ports(1)
    with worker(f"--port={port}", f"--metrics-port={port}") as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output, len(errors.splitlines())) == (1, "", 1)
    assert "--metrics-port" in errors
