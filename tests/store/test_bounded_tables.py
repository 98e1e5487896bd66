"""Capacity, the clock and changed limits, as a user meets them. The model tests hold the rules."""

import dataclasses

import pytest
import torch

import zch

SECONDS = 1_700_000_000


def touch(store, ids, **options):
    ids = torch.as_tensor(ids)
    store.update({"t": (ids, ids[:, None].float() + 1)}, **options)


def table(**options):
    return zch.Table("t", 1, optimizer=zch.optim.SGD(lr=1), init=zch.init.Zeros(), **options)


@pytest.fixture(params=["load", "restore", "remote restore"])
def reopen(request, start_workers, tmp_path):
    """Saves a store, and opens it at another world size."""

    def run(store, **options):
        store.save(tmp_path)
        if request.param == "load":
            return zch.Store.load(tmp_path, world_size=2, **options)
        if request.param == "restore":
            target = zch.Store([], world_size=2)
        else:
            target = zch.connect(start_workers(2).addresses)
            request.addfinalizer(target.close)
        before = target.digest()
        try:
            target.restore(tmp_path, **options)
        except zch.InvalidInput:
            assert target.digest() == before
            raise
        return target

    return run


@pytest.mark.parametrize("eviction", ["lru", "lfu", None])
def test_twice_the_capacity_in_one_batch(eviction):
    store, ids = zch.Store([table(capacity=100_000, eviction=eviction)]), torch.arange(200_000)
    with pytest.warns(RuntimeWarning, match="'t' is full") as caught:
        touch(store, ids)
        stats, held = store.stats()["t"], store.contains("t", ids)
        rows = store.lookup({"t": ids})["t"][:, 0]
        touch(store, ids)
    assert [warning.filename for warning in caught] == [__file__]
    assert stats.rows == held.sum() == stats.max_rows == 156_672
    assert (stats.rejected, stats.evicted) == (200_000 - stats.rows, 0)
    assert torch.equal(rows, torch.where(held, -(ids + 1.0), 0))


def test_a_clock_in_the_wrong_unit_is_refused():
    store = zch.Store([table(ttl=86_400)], world_size=2)
    touch(store, range(100), clock=SECONDS)
    digest = store.digest()
    for clock, message in (
        (SECONDS * 1000, "1700000000000 leaps .* all 100 rows of table 't'"),
        (SECONDS - 1, "1699999999 is before"),
        (SECONDS + 0.5, "integer"),
    ):
        with pytest.raises(zch.InvalidInput, match=message):
            touch(store, [1], clock=clock)
    assert store.digest() == digest
    touch(store, [1], clock=SECONDS + 365 * 86_400)  # A year's pause is no wrong unit.
    touch(store, [2], clock=SECONDS * 1000, allow_clock_leap=True)
    assert (store.export("t")[0].tolist(), store.stats()["t"].expired) == ([2], 101)


def test_a_first_clock_does_not_wipe_rows_that_were_timed_by_the_step():
    store = zch.Store([table(ttl=365 * 86_400)])
    store.assign("t", [1], [[1.0]])
    with pytest.raises(zch.InvalidInput, match="leaps"):
        touch(store, [2], clock=SECONDS)


def test_limits_may_change_and_tables_be_added(reopen):
    store = zch.Store([table(capacity=5000, min_count=2)])
    touch(store, [*range(1000), *range(1001)])
    changed = dataclasses.replace(table(capacity=2000, ttl=9), optimizer=zch.optim.SGD(lr=0.5))
    opened = reopen(store, tables=[changed, zch.Table("new", 3)])
    assert dict(opened.tables) == {"t": changed, "new": zch.Table("new", 3)}
    assert all(map(torch.equal, opened.export("t"), store.export("t")))
    touch(opened, [1000, 5000])
    assert opened.lookup({"t": [1000, 5000]})["t"].tolist() == [[-500.5], [-2500.5]]


@pytest.mark.parametrize("limit", [{"capacity": 10}, {"ttl": 1}])
def test_dropping_records_needs_consent(limit, reopen):
    store = zch.Store([table()])
    for ids in (range(20_000), [0], range(-50, 0)):
        touch(store, ids)
    with pytest.raises(zch.InvalidInput, match=r"'t' would drop records .* allow_drop=True"):
        reopen(store, tables=[table(**limit)])
    opened = reopen(store, tables=[table(**limit)], allow_drop=True)
    stats = opened.stats()["t"]
    assert stats.rows == (stats.max_rows or 51) == 20_050 - stats.evicted - stats.expired
    assert opened.contains("t", range(-50, 1)).all()


def test_a_change_to_what_a_record_holds_is_announced(reopen):
    with pytest.warns(RuntimeWarning, match="dim is 2 here and 1 there"):
        reopen(zch.Store([table()]), tables=[dataclasses.replace(table(), dim=2)])
