"""Runs through the public interface, whose every bit a release has fixed.

Each gives one hash of its stores' digests and of all that its calls returned. The inputs come from
integers alone, so they are the same on every machine. To record the hashes of a release, run this
file with that release installed: `python golden_runs.py > digests.json`.
"""

import contextlib
import functools
import hashlib
import json
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import zch
from zch.optim import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad

TABLES = [
    zch.Table("user", 16),
    zch.Table("item", 64, optimizer=Adam(0.05, weight_decay=0.01), init=zch.init.Normal()),
    zch.Table("bias", 1, optimizer=SGD(0.1), init=zch.init.Zeros()),
    zch.Table("lru", 8, optimizer=SGD(0.1, 0.9, 0.01), capacity=300),
    zch.Table("lfu", 19, optimizer=Adagrad(0.1), capacity=300, eviction="lfu"),
    zch.Table("full", 8, optimizer=AdamW(0.1), capacity=10, eviction=None),
    zch.Table("ttl", 32, optimizer=RowwiseAdagrad(0.1, weight_decay=0.1), ttl=3),
    zch.Table("rare", 16, capacity=2000, ttl=5, min_count=3),
]
FEATURES = {
    "history": zch.Feature("item", "mean"),
    "viewer": zch.Feature("user"),
    "target": zch.Feature("item", padding_idx=7),
    "tags": zch.Feature("lfu", "max", padding_idx=7),
    "basket": zch.Feature("item", "sum", padding_idx=7),
    "offset": zch.Feature("bias", "sum"),
    "recent": zch.Feature("ttl", "max"),
    "seldom": zch.Feature("rare", "mean", padding_idx=7),
}


class Run:
    def __init__(self, seed, device):
        self.random, self.device = np.random.RandomState(seed), device
        self._hash = hashlib.sha256()

    def ids(self, *shape, among=6000):
        """Skewed, so that some repeat often."""
        draws = self.random.randint(among, size=(2, *shape), dtype=np.int64)
        return torch.from_numpy(draws[0] % (draws[1] + 1) - 5).to(self.device)

    def floats(self, *shape):
        """Of many sizes, so that the order of a sum shows."""
        whole = self.random.randint(-(2**20), 2**20, size=shape)
        scaled = np.ldexp(whole, -self.random.randint(18, 30, size=shape))
        return torch.from_numpy(scaled.astype(np.float32)).to(self.device)

    def offsets(self, bags, size):
        cuts = np.sort(self.random.randint(size + 1, size=bags - 1))
        return torch.tensor([0, *cuts], device=self.device)

    def note(self, *values):
        for value in values:
            if isinstance(value, torch.Tensor):
                value = tuple(value.shape), value.detach().cpu().double().numpy().tobytes()
            self._hash.update(repr(value).encode())

    def note_store(self, store):
        self.note(store.digest(), store.step)
        for name, s in sorted(store.stats().items()):
            self.note(name, s.rows, s.pending, s.evicted, s.expired, s.rejected)

    def result(self):
        return self._hash.hexdigest()[:32]


def take_steps(run, store, steps, clock=None):
    for step in steps:
        tables = [t for n, t in enumerate(store.tables.values()) if (n + step) % 5]
        ids = {t.name: run.ids(run.random.randint(1500)) for t in tables}
        found = store.lookup(ids, missing="zeros" if step % 3 == 2 else "initial")
        run.note(*(found[name] for name in sorted(found)))
        gradients = {t.name: (ids[t.name], run.floats(len(ids[t.name]), t.dim)) for t in tables}
        lr = [None, 0.03, {"user": 0.5}][step % 3]
        store.update(gradients, lr=lr, clock=clock and clock(step))


class InOrder:
    """A store whose tables are listed as declared, wherever it was loaded from."""

    def __init__(self, store):
        self._store, self.tables = store, {table.name: table for table in TABLES}

    def __getattr__(self, name):
        return getattr(self._store, name)


def steps(run, store):
    take_steps(run, InOrder(store), range(12))


def own_clock(run, store):
    take_steps(run, InOrder(store), range(10), clock=lambda step: 10 + step * step // 4)
    store.update({}, clock=40)


def assign_and_remove(run, store):
    for number in range(3):
        take_steps(run, InOrder(store), range(2 * number, 2 * number + 2))
        ids = run.ids(300).unique()
        state = run.floats(len(ids), 128).abs() if number % 2 else None
        store.assign("item", ids, run.floats(len(ids), 64), state=state)
        store.assign("rare", ids[:50], run.floats(50, 16))
        store.remove("rare", run.ids(400))
        store.remove("user", run.ids(20, 20))
        run.note(store.contains("user", run.ids(10, 30)), *store.export("rare"))


def saves(run, store):
    with tempfile.TemporaryDirectory() as path:
        for number in range(4):
            take_steps(run, InOrder(store), range(2 * number, 2 * number + 2))
            store.save(path, delta=number > 0)
        take_steps(run, InOrder(store), range(2))
        store.restore(path)
        run.note(zch.Store.load(path, world_size=6).digest())
    take_steps(run, InOrder(store), range(3))


def large_batches(run, store):
    for _ in range(2):
        ids = {"user": run.ids(70_000, among=10**6), "item": run.ids(30_000)}
        run.note(*store.lookup(ids).values())
        store.update({n: (i, run.floats(len(i), store.tables[n].dim)) for n, i in ids.items()})


def huge_gradients(run, store):
    ids = run.ids(500, among=50)
    store.update({"bias": (ids, run.floats(500, 1) * 2.0**60)}, lr=2.0**-60)


def inputs_of(run, weights=None):
    return {
        "viewer": run.ids(4, 8),
        "target": run.ids(32, among=30),
        "history": (run.ids(400), run.offsets(32, 400)),
        "basket": (run.ids(200, among=30), run.offsets(32, 200), weights),
        "tags": (run.ids(90, among=30), run.offsets(32, 90)),
        "offset": run.ids(2, 16, 3),
        "recent": run.ids(32, 4),
        "seldom": run.ids(32, 5, among=30),
    }


def backward(run, outputs):
    run.note(*outputs)
    torch.autograd.backward(outputs, [run.floats(*out.shape).to(out.dtype) for out in outputs])


def collection(run, store, passes=1, clip=None, dtype=torch.float32, frozen=()):
    module = zch.EmbeddingCollection(store, FEATURES).to(run.device, dtype)
    for number in frozen:
        getattr(module, f"anchor{number}").requires_grad_(False)
    optimizer = zch.StoreOptimizer(store)
    for step in range(4):
        for _ in range(passes):
            weights = run.floats(200).requires_grad_() if step % 2 else None
            outputs = module(inputs_of(run, weights)).values()
            backward(run, [out for out in outputs if out.requires_grad])
            run.note(None if weights is None else weights.grad)
        if clip:
            run.note(optimizer.clip_grad_norm_([], clip))
        optimizer.param_groups[step]["lr"] *= 0.5
        optimizer.param_groups[2]["momentum"] *= 0.9
        optimizer.step()
        module.zero_grad(set_to_none=step % 2 == 0)


def separate_modules(run, store):
    modules = [
        zch.EmbeddingBag(store, "item", mode="sum"),
        zch.Embedding(store, "item"),
        zch.EmbeddingBag(store, "user", mode="mean", padding_idx=-5),
        zch.EmbeddingBag(store, "lru", mode="max"),
    ]
    optimizer = zch.StoreOptimizer(store)
    for step in range(4):
        outputs = [module.to(run.device)(run.ids(16, 40)) for module in modules]
        for out in reversed(outputs):
            backward(run, [out])
        if step == 2:
            modules[2].zero_grad()
        optimizer.step()


def prefetching(run, store):
    module, optimizer = zch.EmbeddingCollection(store, FEATURES), zch.StoreOptimizer(store)
    coming = module.prefetch(inputs_of(run))
    for _ in range(4):
        outputs, coming = module(coming), module.prefetch(inputs_of(run, run.floats(200)))
        backward(run, list(outputs.values()))
        optimizer.step()


RUNS = {
    "steps": steps,
    "own clock": own_clock,
    "assign and remove": assign_and_remove,
    "saves": saves,
    "large batches": large_batches,
    "huge gradients": huge_gradients,
    "collection": collection,
    "accumulated": functools.partial(collection, passes=3),
    "long accumulation": functools.partial(collection, passes=20),
    "clipped": functools.partial(collection, passes=2, clip=1.0),
    "bfloat16 model": functools.partial(collection, dtype=torch.bfloat16),
    "partly frozen": functools.partial(collection, frozen=(1, 3)),
    "separate modules": separate_modules,
    "prefetching": prefetching,
}


def hash_of(name, store, device="cpu", seed=0):
    run = Run(seed, device)
    with warnings.catch_warnings(action="ignore"):  # Table "full" rejects IDs.
        RUNS[name](run, store)
    run.note_store(store)
    return run.result()


def hash_of_team(addresses, trainers=3):
    def train(rank):
        run = Run(rank, "cpu")
        with zch.connect(addresses, TABLES, seed=11, rank=rank, trainers=trainers) as store:
            take_steps(run, InOrder(store), range(4))
            collection(run, store, passes=2, clip=1.0)
            store.assign("user", [rank, 99], torch.ones(2, 16))
            store.remove("item", run.ids(100))
            store.update({})  # So that no trainer reads while another is a step behind.
            run.note_store(store)
        return run.result()

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(trainers) as pool:
        return hashlib.sha256("".join(pool.map(train, range(trainers))).encode()).hexdigest()[:32]


def hash_of_slots(eviction):
    run, module = Run(0, "cpu"), zch.ManagedCollisionHash(2000, eviction)
    with warnings.catch_warnings(action="ignore"):
        for step in range(12):
            run.note(module.train(step % 4 < 3)(run.ids(5000, among=30_000)), module.evicted())
    run.note(*module.state_dict().values(), module.unknown, module.rejected)
    return run.result()


@contextlib.contextmanager
def _served():
    command = [sys.executable, "-P", "-m", "zch_server", "--world-size=1", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        try:
            yield worker.stdout.readline().split()[-1]
        finally:
            worker.terminate()


def record():
    hashes = {name: hash_of(name, zch.Store(TABLES, seed=11)) for name in RUNS}
    # The torch backend has none, as torch's square root on a CPU differs by machine.
    for name in ("steps", "clipped"):
        with _served() as address:
            store = zch.connect(address, TABLES, seed=11, wire_dtype="bfloat16")
            hashes[f"bfloat16 wire: {name}"] = hash_of(name, store)
    with _served() as address:
        hashes["team"] = hash_of_team(address)
    return hashes | {f"slots: {kind}": hash_of_slots(kind) for kind in ("lru", "lfu", None)}


if __name__ == "__main__":
    print(json.dumps(record(), indent=1))
