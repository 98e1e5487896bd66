"""A snapshot that is read while steps go on gives what it would have given at once."""

import numpy as np
import pytest
from random_steps import CHURNING, random_step

import zch
from zch import limits
from zch.core.records import CHUNK_ARRAYS
from zch.shard.interface import Selection
from zch.store import client_of


def opened(store, selection):
    (stream,) = client_of(store).transport.read(lambda shard, header: shard.dump(header, selection))
    return stream


def plain(chunk):
    return chunk.table, [getattr(chunk, name).tobytes() for name in CHUNK_ARRAYS]


def random_selection(store, random):
    buckets = [None, range(1, 401), range(767, 768)][random.integers(3)]
    match random.integers(3):
        case 0:
            return Selection(buckets=buckets)
        case 1:
            return Selection(buckets=buckets, since=int(random.integers(store.step + 1)))
    return Selection(str(random.choice(sorted(store.tables))), buckets, weights_only=True)


@pytest.mark.parametrize(
    ("seed", "backend", "chunk_bytes"),
    # With the small chunks, a crowded bucket takes several.
    [(0, "native", 2**23), (1, "native", 2**13), (2, "native", 2**13), (3, "torch", 2**13)],
)
def test_several_at_once(monkeypatch, seed, backend, chunk_bytes):
    monkeypatch.setattr(limits, "CHUNK_BYTES", chunk_bytes)
    random = np.random.default_rng(seed)
    store = zch.Store(CHURNING, backend=backend)
    readers, compared = [], 0
    while store.step < 60 or readers:
        random_step(store, random)
        if random.random() < 0.3:  # Records move to other slots, too.
            engine = client_of(store).transport.local_shards[0].machine.tables.engine
            for records in engine.scan().values():
                records.compact()
        if store.step < 60 and len(readers) < 4:
            selection = random_selection(store, random)
            expected = [plain(chunk) for chunk in opened(store, selection).items]
            readers.append((expected, opened(store, selection).items))
        for expected, items in readers:
            for _ in range(min(len(expected), random.choice([0, 1, 1 + len(expected) // 4]))):
                assert plain(next(items)) == expected.pop(0)
                compared += 1
            assert expected or next(items, None) is None
        readers = [reader for reader in readers if reader[0]]
    assert compared > 100


def test_a_restore_and_a_new_table_do_not_show(tmp_path):
    random, store = np.random.default_rng(0), zch.Store(CHURNING)
    store.save(tmp_path)
    for _ in range(5):
        random_step(store, random)
    expected = [plain(chunk) for chunk in opened(store, Selection()).items]
    stream = opened(store, Selection())
    store.restore(tmp_path, tables=[zch.Table("added", 1)])
    for _ in range(5):
        random_step(store, random)
    assert [plain(chunk) for chunk in stream.items] == expected
