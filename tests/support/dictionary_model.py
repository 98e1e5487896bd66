"""The store's rules, on dictionaries and sorting."""

import collections
import dataclasses

import formula_reference as ref
import numpy as np
import pytest

import zch


@dataclasses.dataclass
class Record:
    count: int
    step: int
    clock: int
    weights: np.ndarray | None = None
    state: np.ndarray | None = None


def victim(records, eviction, step):
    keys = [
        (r.count if eviction == "lfu" else 0, r.step, id_)
        for id_, r in records.items()
        if r.step < step
    ]
    return min(keys)[2] if keys and eviction else None


class NoRoom(Exception):
    pass


class TableModel:
    def __init__(self, table, seed):
        self.table, self.seed = table, seed
        self.quota = table.capacity and ref.quota(table.capacity)
        self.live, self.pending = collections.defaultdict(dict), collections.defaultdict(dict)
        self.counters = collections.Counter(evicted=0, expired=0, rejected=0)

    def get(self, id_):
        return self.live[ref.bucket(id_)].get(id_)

    def row(self, id_):
        record = self.get(id_)
        return record.weights if record else ref.initial(self.table, self.seed, id_)

    def is_gone(self, record, clock):
        return self.table.ttl is not None and clock - record.clock > self.table.ttl

    def expire(self, clock):
        for buckets in (self.live, self.pending):
            for records in buckets.values():
                for id_ in [id_ for id_, r in records.items() if self.is_gone(r, clock)]:
                    del records[id_]
                    self.counters["expired"] += buckets is self.live

    def admit(self, counts, step, clock, min_count):
        newcomers = collections.defaultdict(list)
        for id_, count in sorted(counts.items()):
            if record := self.get(id_):
                record.count, record.step, record.clock = record.count + count, step, clock
            else:
                newcomers[ref.bucket(id_)].append((id_, Record(count, step, clock)))
        for number, arrivals in newcomers.items():
            live, pending, waiting = self.live[number], self.pending[number], []
            for id_, record in arrivals:
                record.count += pending.pop(id_).count if id_ in pending else 0
                if record.count >= min_count and self._make_room(live, step):
                    record.weights = ref.initial(self.table, self.seed, id_)
                    record.state = np.zeros(ref.state_width(self.table), np.float32)
                    live[id_] = record
                elif min_count > 1:
                    waiting.append((id_, record))
            limit = 4096 + 4 * (self.quota or len(live))
            oldest = sorted(pending, key=lambda id_: (pending[id_].step, id_), reverse=True)
            for id_, record in waiting:
                if len(pending) >= limit:
                    if not oldest:
                        break
                    del pending[oldest.pop()]
                pending[id_] = record

    def _make_room(self, live, step):
        if self.quota is None or len(live) < self.quota:
            return True
        loser = victim(live, self.table.eviction, step)
        self.counters["rejected" if loser is None else "evicted"] += 1
        return live.pop(loser, None) is not None

    def stats(self):
        return {
            "rows": sum(map(len, self.live.values())),
            "pending": sum(map(len, self.pending.values())),
            "max_rows": self.quota and 768 * self.quota,
            **self.counters,
        }


class StoreModel:
    def __init__(self, tables, seed=0):
        self.tables = {table.name: TableModel(table, seed) for table in tables}
        self.seed, self.step, self.clock, self.own_clock = seed, 0, 0, False

    def _next_clock(self, clock):
        return clock if clock is not None else self.clock if self.own_clock else self.step + 1

    def _tick(self, clock):
        self.clock = self._next_clock(clock)
        self.step, self.own_clock = self.step + 1, self.own_clock or clock is not None
        for model in self.tables.values():
            model.expire(self.clock)

    def update(self, gradients, lr=None, clock=None, count=None):
        """By table, `count` is a flag, or the IDs that count if only some do."""
        self._tick(clock)
        for name, (ids, rows) in gradients.items():
            model, sums = self.tables[name], ref.sum_gradients(ids, rows)
            counted = (count or {}).get(name, True)
            counts = collections.Counter(map(int, ids if counted is True else counted or ()))
            model.admit(counts, self.step, self.clock, model.table.min_count)
            optimizer = model.table.optimizer
            rate = (lr or {}).get(name, optimizer.lr)
            for id_, (g, _) in sums.items():
                if r := model.get(id_):
                    new = ref.optimize(optimizer, r.weights, r.state, g, rate, self.step)
                    r.weights = ref.dithered(model.table, self.seed, self.step, id_, new[0])
                    r.state = new[1]

    def assign(self, name, ids, weights, state=None, clock=None):
        model, then = self.tables[name], self._next_clock(clock)
        kept = {i for b in model.live.values() for i, r in b.items() if not model.is_gone(r, then)}
        sizes = collections.Counter(map(ref.bucket, kept | set(ids)))
        if model.quota and max(sizes.values(), default=0) > model.quota:
            raise NoRoom
        self._tick(clock)
        model.admit(dict.fromkeys(ids, 1), self.step, self.clock, 1)
        for at, record in enumerate(map(model.get, ids)):
            record.weights = ref.nearest(model.table, weights[at])
            record.state = np.zeros_like(record.state) if state is None else state[at]

    def remove(self, name, ids):
        self._tick(None)
        for id_ in ids:
            for buckets in (self.tables[name].live, self.tables[name].pending):
                buckets[ref.bucket(id_)].pop(id_, None)

    def checksums(self):
        return {
            (name, number): ref.checksums(
                model.live[number], model.pending[number], model.table.dtype
            )
            for name, model in self.tables.items()
            for number in {*model.live, *model.pending}
            if model.live[number] or model.pending[number]
        }

    def head(self):
        tables = [model.table for model in self.tables.values()]
        return ref.head(tables, self.seed, self.step, self.clock, self.own_clock)

    def digest(self):
        return ref.digest(self.head(), self.checksums())


def assert_same_bits(actual, expected):
    expected = np.asarray(expected, np.float32).reshape(actual.shape)
    np.testing.assert_array_equal(np.asarray(actual).view(np.uint32), expected.view(np.uint32))


def assert_agrees(store, model, probes):
    assert store.step == model.step
    for name, table in model.tables.items():
        stats = store.stats()[name]
        assert {key: getattr(stats, key) for key in table.stats()} == table.stats()
        ids, weights = store.export(name)
        assert ids.tolist() == sorted(id_ for records in table.live.values() for id_ in records)
        assert_same_bits(weights, [table.row(id_) for id_ in ids.tolist()])
        assert store.contains(name, probes).tolist() == [bool(table.get(i)) for i in probes]
        assert_same_bits(store.lookup({name: probes})[name], [table.row(i) for i in probes])
        rows = [table.row(i) if table.get(i) else np.zeros(table.table.dim) for i in probes]
        assert_same_bits(store.lookup({name: probes}, missing="zeros")[name], rows)
    assert store.digest() == model.digest()


def random_run(tables, universe, steps, seed, path, own_clock=False, served=None, **where):
    rng = np.random.default_rng(seed)
    store, model = (
        served or zch.Store(tables, world_size=2, seed=seed, **where),
        StoreModel(tables, seed),
    )

    def draw(most):  # Skewed, so that counts differ.
        return [universe[int(len(universe) * x**2)] for x in rng.random(rng.integers(most))]

    def floats(ids, width):
        return rng.standard_normal((len(ids), width), np.float32)

    for step in range(1, steps + 11):  # Most of the last ten do not count their IDs.
        table, dice = tables[rng.integers(len(tables))], rng.random()
        clock = None
        if own_clock and step > 3 and rng.random() < 0.8:
            clock = model.clock + int(rng.integers(4))
        if dice < 0.08:
            ids = draw(12)
            store.remove(table.name, ids)
            model.remove(table.name, ids)
        elif dice < 0.2:
            ids = list(dict.fromkeys(draw(6)))
            state = abs(floats(ids, ref.state_width(table))) if dice < 0.14 else None
            arguments = table.name, ids, floats(ids, table.dim)
            try:
                model.assign(*arguments, state=state, clock=clock)
            except NoRoom:
                with pytest.raises(zch.InvalidInput, match="no room"):
                    store.assign(*arguments, state=state, clock=clock)
            else:
                store.assign(*arguments, state=state, clock=clock)
        else:
            batches = {t: draw(400 if dice > 0.96 else 50) for t in tables if rng.random() < 0.9}
            gradients = {t.name: (ids, floats(ids, t.dim)) for t, ids in batches.items()}
            lr = {table.name: rng.random()} if dice < 0.5 else None
            count = {table.name: step <= steps or step % 3 == 0}
            store.update(gradients, lr=lr, clock=clock, count=count)
            model.update(gradients, lr=lr, clock=clock, count=count)
        if step == steps // 3 and not served:
            store.save(path)
            store = zch.Store.load(path, world_size=int(rng.choice([1, 3, 4])), **where)
        if step % 10 == 0:
            assert_agrees(store, model, draw(20))
    return store.stats()
