"""A run whose rows are many times its limit, and a way to the file that they spill to."""

import contextlib
import os
import warnings
from pathlib import Path

import numpy as np
from plugin_optimizers import Lion

import zch

TABLES = [
    zch.Table("large", 200, optimizer=zch.optim.Adam(0.1)),
    zch.Table("small", 9, dtype="bfloat16", ttl=12),  # Its rows share sectors.
    zch.Table("full", 100, capacity=600, min_count=2),
]
WITH_CUSTOM = [*TABLES, zch.Table("own", 64, optimizer=Lion())]
ROWS, LIMIT = 8000, 2_000_000  # The first table alone comes to 19 MB.


def fill(store):
    for ids in np.array_split(np.arange(ROWS), 40):
        store.assign("large", ids, np.outer(ids, np.ones(200)).astype(np.float32))
    return store


def train(store, steps):
    """Returns all that its lookups read."""
    seen = []
    for step in steps:
        random = np.random.default_rng(step)
        ids = (ROWS * random.random(150) ** 3).astype(np.int64)
        tables = sorted(store.tables.values(), key=lambda table: table.name)
        if step % 5 == 4:
            store.remove(tables[step % len(tables)].name, ids[:40])
        if step % 3:
            seen += [
                r.cpu().numpy().tobytes()
                for r in store.lookup({t.name: ids for t in tables}).values()
            ]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            store.update(
                {t.name: (ids, random.standard_normal((150, t.dim), np.float32)) for t in tables},
                count=step % 4 != 3,
            )
    return seen


def spill_files(directory, pid="self"):
    """They have no names, so only the process's descriptors lead to them."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(f"{directory}/"):
                found.append(link)
    return found
