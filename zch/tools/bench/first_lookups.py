"""`zch.open` in a process of its own, which has no torch, so that all its memory counts."""

import time
from pathlib import Path

import zch
from zch.core.native import Int64s
from zch.tools.bench.machine import memory_status
from zch.tools.bench.timing import seconds_of


class FirstLookups:
    def measure(self, path: Path, ids: dict[str, Int64s], few: int) -> tuple[float, float, int]:
        """The seconds until a few IDs have rows and until all have, and the private bytes."""
        first_table, open_checkpoint = next(iter(ids)), zch.open
        began = time.perf_counter()
        with open_checkpoint(path) as opened:
            opened.lookup({first_table: ids[first_table][:few]})
            first = time.perf_counter() - began
            return first, first + seconds_of(opened.lookup, ids), memory_status()["RssAnon"]
