"""A fixed training run. As a script, it prints its settings and its fingerprint."""

import hashlib
import warnings

import formula_reference as ref
import numpy as np

import zch
from zch import optim
from zch.core.native import core

TABLES = [
    zch.Table("sgd", 5, optimizer=optim.SGD(0.1), init=zch.init.Zeros()),
    zch.Table("momentum", 16, optimizer=optim.SGD(0.1, 0.9, 0.01), ttl=2),
    zch.Table("adagrad", 19, optimizer=optim.Adagrad(0.1), min_count=2),
    zch.Table("rowwise", 37, init=zch.init.Normal(), capacity=20, eviction="lfu"),
    zch.Table("adam", 3, optimizer=optim.Adam(), capacity=20),
    zch.Table("adamw", 8, optimizer=optim.AdamW(), init=zch.init.Uniform(-1e-39, 1e-39)),
    zch.Table("rowwise adam", 18, optimizer=optim.RowwiseAdam(weight_decay=0.01)),
    zch.Table("ftrl", 7, optimizer=optim.FTRL(l1=0.3, l2=0.1)),
    zch.Table("narrow", 21, optimizer=optim.Adagrad(0.1), dtype="bfloat16"),
]
CROWD = np.array(ref.ids_in_bucket(383, 30))


def batches(steps, size):
    """Made ahead of the run, so that a change of float mode cannot alter them."""
    result = []
    for step in steps:
        rng = np.random.default_rng(step)
        ids = np.concatenate([rng.integers(-size, size, size), rng.choice(CROWD, 6)])
        # Some gradients are denormal, and some have denormal squares.
        scale = np.array([1, 1e-20, 1e-40], np.float32)[ids % 3, None]
        noise = rng.standard_normal((ids.size, 37), np.float32) * scale
        result.append({table.name: (ids, noise[:, : table.dim]) for table in TABLES})
    return result


def train(store, steps):
    """A hash of each step's lookups."""
    seen = []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Tables fill up.
        for gradients in steps:
            rows = store.lookup({name: ids for name, (ids, _) in gradients.items()})
            seen.append(hashlib.sha256(b"".join(r.numpy().tobytes() for r in rows.values())))
            store.update(gradients, count=store.step % 4 != 2)
    return [each.hexdigest() for each in seen]


def fingerprint(steps, world_size=1, **where):
    with zch.Store(TABLES, world_size=world_size, seed=3, **where) as store:
        return [*train(store, steps), store.digest()]


if __name__ == "__main__":
    result = fingerprint(batches(range(3), 300))
    print(core.simd_name(), core.thread_count(), *result)
