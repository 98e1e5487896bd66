"""`create`, `alter` and `drop` are each one step, and keep every bit that they do not change."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from golden_runs import Run
from life_cycle import ITEM, TABLES, USER, life_cycle, train

import zch
from zch.checkpoint.manifest import read_manifest
from zch.optim import SGD, Adagrad, Adam


def trained(**options):
    train(store := zch.Store(TABLES, **options), Run(0, "cpu"), 3)
    return store


def same(a, b):
    return all(map(torch.equal, a, b))


def test_the_same_bits_at_every_world_size_and_on_workers(start_workers, tmp_path):
    with zch.connect(
        start_workers(2, [f"--checkpoint-root={tmp_path}"]).addresses, TABLES
    ) as served:
        stores = [zch.Store(TABLES), zch.Store(TABLES, world_size=3), served]
        assert len({life_cycle(s, tmp_path / str(n)) for n, s in enumerate(stores)}) == 1


def on_a_group(path):
    with zch.Store(TABLES, group=torch.distributed.group.WORLD, timeout=30) as store:
        with pytest.raises(zch.InvalidInput, match="other arguments"):
            store.drop(TABLES[torch.distributed.get_rank()].name)
        with pytest.raises(zch.InvalidInput, match="'usr'"):
            store.drop(("user", "usr")[torch.distributed.get_rank()])
        return life_cycle(store, path, torch.distributed.get_rank())


@pytest.mark.slow
def test_a_group_and_trainers_on_workers(on_ranks, start_workers, tmp_path):
    addresses = start_workers(3).addresses

    def trainer(rank):
        with zch.connect(addresses, TABLES, rank=rank, trainers=2) as store:
            return life_cycle(store, tmp_path / "workers", rank)

    with ThreadPoolExecutor(2) as pool:
        assert on_ranks(2, on_a_group, tmp_path / "group") == list(pool.map(trainer, range(2)))


@pytest.mark.parametrize("through", ["alter", "load", "restore"])
@pytest.mark.parametrize(
    "changes",
    [{"dim": 7}, {"dim": 2}, {"optimizer": Adagrad()}, {"optimizer": Adam(0.5, (0.5, 0.6))}],
    ids=str,
)
def test_what_a_change_keeps(changes, through, tmp_path):
    store, table = trained(world_size=2), replace(USER, **changes)
    old, others = store.records("user"), store.records("item")
    store.save(tmp_path)
    if through == "alter":
        store.alter(table, allow_drop=True)
    else:
        with pytest.warns(RuntimeWarning, match="differs from the checkpoint's"):
            options = {"tables": [table], "allow_drop": True}
            store = getattr(store, through)(tmp_path, **options) or store
    new, kept = store.records("user"), min(4, table.dim)
    assert (store.step, store.tables["user"]) == (3 + (through == "alter"), table)
    assert same(store.records("item"), others) and store.stats()["item"].pending > 0
    assert same((new.ids, new.count, new.last_step), (old.ids, old.count, old.last_step))

    weights = zch.Store([table]).lookup({"user": old.ids})["user"]
    weights[:, :kept] = old.weights[:, :kept]
    state = torch.zeros_like(new.state)
    if isinstance(table.optimizer, Adam):
        state.view(-1, 2, table.dim)[..., :kept] = old.state.view(-1, 2, 4)[..., :kept]
    assert same((new.weights, new.state), (weights, state))


def test_an_altered_table_is_as_one_that_was_loaded_so(tmp_path):
    store, smaller = trained(), replace(ITEM, ttl=1, capacity=10, eviction="lfu")
    store.save(tmp_path)
    loaded = zch.Store.load(tmp_path, tables=[smaller], allow_drop=True)
    store.alter(smaller, allow_drop=True)
    loaded.update({})
    assert store.digest() == loaded.digest()


def test_a_ttl_that_ends_at_the_step_of_the_alter_needs_allow_drop():
    store = zch.Store([table := zch.Table("t", 2)])
    for gradients in ({"t": ([1], np.ones((1, 2), "f4"))}, {}, {}):
        store.update(gradients)
    with pytest.raises(zch.InvalidInput, match=r"drop records.*allow_drop"):
        store.alter(replace(table, ttl=2))
    store.alter(replace(table, ttl=3))
    assert store.contains("t", [1]).all()


def test_a_store_that_was_loaded_with_another_dim_saves_over_its_source(tmp_path):
    trained().save(tmp_path)
    with pytest.warns(RuntimeWarning, match="converted"):
        store = zch.Store.load(tmp_path, tables=[replace(USER, dim=7)])
    store.update({})
    with pytest.warns(RuntimeWarning, match="saved in full"):
        store.save(tmp_path, delta=True)
    assert zch.Store.load(tmp_path).digest() == store.digest()


def test_refusals_change_nothing():
    store = trained()
    digest = store.digest()
    for call, message in [
        (lambda: store.alter(replace(USER, dim=3)), "drop columns.*allow_drop"),
        (lambda: store.alter(replace(USER, ttl=1)), "drop records.*allow_drop"),
        (lambda: store.alter(zch.Table("usr", 4)), "'usr'"),
        (lambda: store.alter("user"), "Table"),
        (lambda: store.create(USER), "already; alter it"),
        (lambda: store.drop("usr"), "'usr'"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            call()
        assert store.digest() == digest
    train(store, Run(1, "cpu"))


def test_a_table_that_comes_back_is_empty_in_the_next_save(tmp_path):
    (store := trained()).save(tmp_path)
    store.drop("user")
    store.create(USER)
    store.save(tmp_path, delta=True)
    assert not read_manifest(tmp_path).deltas and store.step == 5
    assert zch.Store.load(tmp_path).digest() == store.digest() and not store.stats()["user"].rows


def test_the_optimizer_follows_an_altered_table():
    store = zch.Store([zch.Table("t", 1, optimizer=SGD(1.0, 0.9), init=zch.init.Zeros())])
    module, optimizer = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    for _ in range(2):
        module(torch.tensor([5])).sum().backward()
        optimizer.step()
        store.alter(replace(store.tables["t"], optimizer=SGD(0.25, 0.5)))
    assert store.export("t")[1].item() == -1 - 0.25 * (0.5 + 1)


def test_journals_replicas_and_other_clients_follow(start_workers, tmp_path):
    flags, ids = [f"--journal={tmp_path / 'journal'}"], {"user": np.arange(9)}
    workers = start_workers(1, flags)
    with zch.connect(workers.addresses, TABLES) as store, zch.connect(workers.addresses) as other:
        train(store, Run(0, "cpu"))
        store.save(tmp_path / "ckpt", keep=1)
        replica = zch.connect(start_workers(1, [f"--follow={tmp_path / 'ckpt'}"]).addresses)
        store.alter(replace(USER, dim=5))
        store.drop("item")
        store.create(zch.Table("tag", 2))
        store.save(tmp_path / "ckpt", keep=1, delta=True)
        rows, digest = store.lookup(ids)["user"], store.digest()
        assert other.lookup(ids)["user"].equal(rows) and set(other.tables) == {"user", "tag"}
    with replica:
        while replica.step < 5:
            time.sleep(0.05)
        assert replica.lookup(ids)["user"].equal(rows)
    workers.processes[0].kill()
    workers.processes[0].wait()
    with zch.connect(start_workers(1, flags).addresses) as recovered:
        assert recovered.digest() == digest
