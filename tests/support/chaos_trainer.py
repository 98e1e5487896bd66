"""The training job. Each step follows from its number and the rows, so it can resume anywhere."""

import json
import warnings

import numpy as np
import torch
from chaos_board import ACTIVITIES, FULL_SAVES, SAVE_EVERY, STEPS

import zch
from zch.checkpoint.manifest import MANIFEST

TABLES = [
    zch.Table("lru", 4, capacity=3000, optimizer=zch.optim.Adam(lr=0.01)),
    zch.Table("lfu", 3, capacity=3000, eviction="lfu", min_count=2),
    zch.Table("ttl", 5, ttl=5, optimizer=zch.optim.SGD(lr=0.1, momentum=0.9)),
]
# Few buckets, so that their quotas overflow; and some for each of up to four workers.
_CANDIDATES = np.arange(-20_000, 20_000)
IDS = _CANDIDATES[np.asarray(zch.bucket_of(_CANDIDATES)) % 64 == 0]


def train(board, plan, rank, addresses, folder, restore):
    """The last digest goes to a file; in a round without faults, that of every save."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "table .* is full")
    checkpoint, digests = folder / "root" / "checkpoint", {}
    store = zch.connect(addresses, TABLES, seed=7, timeout=20, rank=rank, trainers=plan.trainers)

    def begin(activity):
        if rank == 0:
            board.activity.value = ACTIVITIES.index(activity)

    begin("restore" if restore else "step")
    if restore:
        assert (checkpoint / MANIFEST).exists()
        store.restore(checkpoint)
        board.acknowledged.value = zch.load_extra(checkpoint)["step"]
    acknowledged = board.acknowledged.value
    start = store.step
    assert acknowledged <= start, f"step {acknowledged} was taken, but the store is at {start}"
    rows = zch.EmbeddingCollection(store, {table.name: table.name for table in TABLES})
    optimizer = zch.StoreOptimizer(store)
    for step in range(start, STEPS + 1):
        assert store.step == step
        board.furthest.value = max(board.furthest.value, step)
        if rank == 0:
            board.acknowledged.value = step
        if step and step % SAVE_EVERY == 0:
            begin("full save" if step in FULL_SAVES else "delta save")
            store.save(checkpoint, extra={"step": step}, delta=step not in FULL_SAVES)
            if rank == 0 and not plan.faults:
                digests[step] = store.digest()
        begin("step")
        if step < STEPS:
            board.wait_for(lambda step=step: step < board.step_limit.value)
            _take_step(store, rows, optimizer, plan, rank, step)
    if rank == 0:
        if not plan.faults:
            stats = store.stats()
            assert stats["lru"].evicted and stats["lfu"].evicted and stats["ttl"].expired
            assert stats["lfu"].pending
        digests[STEPS] = store.digest()
        assert store.world_size == (plan.new_workers or plan.workers)
        (folder / "digests.json").write_text(json.dumps(digests))


def _take_step(store, rows, optimizer, plan, rank, step):
    rng = np.random.default_rng([plan.workload, rank, step])
    table = TABLES[step % len(TABLES)]
    if step % 7 == 6:
        store.remove(table.name, rng.choice(IDS, 100))
    elif step % 15 == 2:
        ids = rng.choice(IDS[rank :: plan.trainers], 20, replace=False)
        store.assign(table.name, ids, rng.normal(size=(20, table.dim)).astype(np.float32))
    else:
        optimizer.zero_grad()
        found = rows({t.name: torch.from_numpy(rng.choice(IDS, 150)) for t in TABLES})
        sum(((part - 1) ** 2).sum() for part in found.values()).backward()
        if step % 2:
            optimizer.clip_grad_norm_([], 1.0)
        optimizer.step()
