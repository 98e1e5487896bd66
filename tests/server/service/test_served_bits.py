"""A served store gives the bits of an embedded one."""

import dataclasses

import pytest
import torch
from service_helpers import IDS, SEED, TABLES, same_bits, train

import zch
from zch.limits import CHUNK_BYTES


def use_every_method(store):
    train(store, range(4))
    store.assign("one", IDS[:50], torch.arange(50.0)[:, None], state=torch.ones(50, 1))
    store.assign("wide", [5, 6], torch.ones(2, 2049))
    store.remove("three", IDS[::3])
    store.update({"one": ([9, 9], torch.ones(2, 1))}, lr={"one": 0.5}, clock=8)
    train(store, range(4, 6))


def assert_same(store, expected):
    assert (store.step, store.digest()) == (expected.step, expected.digest())
    ids = torch.cat([IDS, IDS + 1]).reshape(2, -1).T
    for name in expected.tables:
        for missing in ("initial", "zeros"):
            ours, theirs = (s.lookup({name: ids}, missing=missing)[name] for s in (store, expected))
            assert same_bits(ours, theirs)
        assert same_bits(store.contains(name, ids), expected.contains(name, ids))
        for buckets in (None, range(250, 520), range(5, 5)):
            ours, theirs = (s.export(name, buckets=buckets) for s in (store, expected))
            assert all(map(same_bits, ours, theirs))
        # Only the memory used depends on the world size.
        ours, theirs = (dataclasses.replace(s.stats()[name], bytes=0) for s in (store, expected))
        assert ours == theirs


@pytest.mark.parametrize("world_size", [1, 3, 16])
def test_every_method(world_size, start_workers, embedded, tmp_path):
    with zch.connect(start_workers(world_size).addresses, TABLES, seed=SEED) as store:
        use_every_method(store)
        use_every_method(embedded)
        assert all(stats.rows for stats in store.stats().values())
        assert_same(store, embedded)

        store.save(tmp_path / "served")
        assert zch.Store.load(tmp_path / "served").digest() == embedded.digest()
        train(store, [99])
        store.restore(tmp_path / "served")
        assert_same(store, embedded)


def test_empty_batches_are_steps(store, embedded):
    none = torch.empty(0, dtype=torch.int64)
    for each in (store, embedded):
        each.update({})
        each.update({"three": (none, torch.empty(0, 3))})
        each.assign("wide", none, torch.empty(0, 2049))
        each.remove("one", [])
    assert store.step == 4
    assert store.lookup({}) == {}
    assert store.lookup({"three": none.reshape(2, 0)})["three"].shape == (2, 0, 3)
    assert store.contains("one", none).shape == (0,)
    assert_same(store, embedded)


def test_calls_far_above_the_default_message_limit(store, embedded, tmp_path):
    # So many that every worker's share of a step goes as a stream.
    ids = torch.arange(14_000)
    values = torch.rand(len(ids), 2049, generator=torch.Generator().manual_seed(0))
    assert values.nbytes / store.world_size > 4.2 * CHUNK_BYTES
    for each in (store, embedded):
        each.assign("wide", ids, values)
    assert all(map(same_bits, store.export("wide"), (ids, values)))

    for each in (store, embedded):
        each.update({"wide": (ids, values), "one": (ids, values[:, :1])})
        each.update({"wide": (ids[:9000], values[:9000])})
    assert same_bits(store.lookup({"wide": ids})["wide"], embedded.lookup({"wide": ids})["wide"])
    store.save(tmp_path / "large")
    store.remove("wide", ids)
    store.restore(tmp_path / "large")
    assert store.digest() == embedded.digest()
