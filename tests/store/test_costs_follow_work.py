"""Tables cost what is done with them, and what they hold is counted."""

import subprocess
import sys

import pytest
import torch

import zch


def test_a_table_that_was_only_read_holds_nothing():
    store = zch.Store([zch.Table(f"t{n}", 4) for n in range(50)], world_size=3)
    store.lookup(dict.fromkeys(store.tables, range(100)))
    assert {stats.bytes for stats in store.stats().values()} == {0}


def test_tables_that_no_step_names_expire_on_time():
    ttls = [1, 2, 5, 9]
    store = zch.Store([zch.Table("busy", 1), *(zch.Table(f"t{t}", 1, ttl=t) for t in ttls)])
    for start in (0, 12):
        store.update({f"t{ttl}": ([1, 2], torch.ones(2, 1)) for ttl in ttls})
        for age in range(1, 12):
            store.update({"busy": ([start], [[1.0]])})
            assert [store.stats()[f"t{t}"].rows for t in ttls] == [2 * (age <= t) for t in ttls]


_TINY_TABLES = """
import psutil, torch, zch
store = zch.Store([zch.Table(f"t{n}", 8) for n in range(100)], world_size=96)
step = {name: (torch.arange(256), torch.ones(256, 8)) for name in store.tables}
store.lookup({"t0": [1]})
before = psutil.Process().memory_info().rss
store.update(step)
print(psutil.Process().memory_info().rss - before, sum(s.bytes for s in store.stats().values()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it follows glibc's heap")
def test_stats_count_most_of_what_tiny_tables_on_many_shards_take():
    done = subprocess.run([sys.executable, "-c", _TINY_TABLES], capture_output=True, check=True)
    resident, counted = map(int, done.stdout.split())
    assert counted < resident < 2.5 * counted < 80 * 2**20
