"""Tables in 16 bits. The dictionary model has their every bit; here is what users rely on."""

import dataclasses
import json
import pickle

import formula_reference as ref
import numpy as np
import pytest
import safetensors.torch
import torch
from replica_support import following

import zch
from zch.checkpoint.reshard import reshard
from zch.nn.frozen.formulas import nearest_bfloat16
from zch.optim import SGD
from zch.transport.grpc import lookup_codec

NARROW = zch.Table("narrow", 7, dtype="bfloat16")
WIDE = zch.Table("wide", 7)
IDS = np.arange(-150, 150)


def train(store, steps=range(3)):
    for step in steps:
        random = np.random.default_rng(step)
        ids = random.choice(IDS, 200)
        rows = random.standard_normal((200, 7), np.float32)
        store.update(dict.fromkeys(store.tables, (ids, rows)))
    return store


def everything(source):
    found = source.lookup({name: np.arange(-200, 200) for name in sorted(source.tables)})
    exports = [source.export(name)[1] for name in sorted(source.tables)]
    return [np.asarray(rows).tobytes() for rows in (*found.values(), *exports)]


@pytest.mark.parametrize("start", [1.0, -3.0])
@pytest.mark.parametrize("fraction", [2**-10, 0.1, 0.5, 0.9])
def test_rounding_is_unbiased(start, fraction):
    store = zch.Store([zch.Table("t", 64, optimizer=SGD(1), dtype="bfloat16")])
    ids, unit = np.arange(4000), 2.0**-7 * (2 if start < 0 else 1)
    store.assign("t", ids, np.full((4000, 64), start, np.float32))
    store.update({"t": (ids, np.full((4000, 64), -fraction * unit, np.float32))})
    ups = (store.export("t")[1].double().numpy() - start) / unit
    assert set(np.unique(ups)) == {0, 1}
    spread = (fraction * (1 - fraction)) ** 0.5
    assert abs(ups.mean() - fraction) < 4 * spread / ups.size**0.5 + 2**-16
    assert abs(ups.mean(0) - fraction).max() < 5 * spread / len(ids) ** 0.5
    if fraction == 0.5:  # No two columns move together.
        assert abs(np.corrcoef(ups.T) - np.eye(64)).max() < 5 / len(ids) ** 0.5


def test_updates_below_the_last_bit_add_up():
    store, ids = zch.Store([zch.Table("t", 16, optimizer=SGD(1), dtype="bfloat16")]), np.arange(32)
    store.assign("t", ids, np.ones((32, 16), np.float32))
    for _ in range(200):
        store.update({"t": (ids, np.full((32, 16), -(2.0**-12), np.float32))})
    assert store.export("t")[1].mean() == pytest.approx(1 + 200 * 2.0**-12, abs=0.003)


def test_the_vector_in_the_formulas():
    table = zch.Table("user", 4, optimizer=SGD(1), init=zch.init.Zeros(), dtype="bfloat16")
    store, values = zch.Store([table]), np.full((1, 4), 0.1, np.float32)
    store.update({"user": ([42], -values)})
    bits = [f"{x:04x}" for x in store.export("user")[1].numpy().view("u2")[0, 1::2]]
    assert bits == [f"{x:04x}" for x in ref.dithered(table, 0, 1, 42, values[0]).view("u2")[1::2]]
    assert " ".join(bits) == "3dcc 3dcc 3dcc 3dcd"


def test_rows_take_half_the_bytes(tmp_path):
    def sizes(dtype):
        store = zch.Store([zch.Table("t", 256, dtype=dtype)])
        store.assign("t", np.arange(8000), np.ones((8000, 256), np.float32))
        store.save(tmp_path / dtype)
        return store.stats()["t"].bytes, sum(p.stat().st_size for p in (tmp_path / dtype).iterdir())

    assert np.divide(sizes("bfloat16"), sizes("float32")) == pytest.approx(0.55, abs=0.04)


def test_every_reader_of_a_checkpoint_agrees(tmp_path):
    store = train(zch.Store([NARROW, WIDE], world_size=3))
    store.save(tmp_path)
    train(store, [3]).remove("narrow", IDS[::7])
    store.save(tmp_path, delta=True)
    expected = everything(store)
    assert everything(zch.open(tmp_path)) == expected == everything(following(tmp_path, 2)[0])
    reshard(tmp_path, 1)
    loaded = zch.Store.load(tmp_path)
    assert everything(loaded) == expected and loaded.digest() == store.digest()
    assert loaded.records("narrow").weights.equal(store.export("narrow")[1])
    saved = safetensors.torch.load_file(next(tmp_path.glob("shard-*")))
    assert (
        saved["narrow/weights"]
        .float()[saved["narrow/ids"].argsort()]
        .equal(store.export("narrow")[1])
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("tables", [[NARROW], [NARROW, WIDE]], ids=["alone", "mixed"])
def test_a_frozen_model_reads_what_a_replica_serves(dtype, tables, tmp_path):
    store = train(zch.Store(tables))
    store.save(tmp_path)
    frozen = zch.freeze(
        torch.nn.ModuleList(zch.Embedding(store, t.name) for t in tables), dtype=dtype
    )
    replica, ids = following(tmp_path, 1, dtype)[0], torch.arange(-200, 200)
    for module, table in zip(frozen, tables, strict=True):
        assert module(ids).equal(replica.lookup({table.name: ids})[table.name])
    assert frozen[0](ids).equal(frozen[0](ids).bfloat16().float())


def test_a_frozen_model_rounds_like_the_core():
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | low).view(np.float32).ravel()
    values = values[np.isfinite(values)]
    assert (
        nearest_bfloat16(torch.from_numpy(values)).numpy().tobytes()
        == ref.nearest(NARROW, values).tobytes()
    )


def test_only_such_checkpoints_have_version_2(tmp_path):
    def version():
        store.save(tmp_path, delta=True)
        assert zch.Store.load(tmp_path).digest() == store.digest()
        return json.loads((tmp_path / "manifest.json").read_text())["format_version"]

    store = train(zch.Store([WIDE]))
    assert version() == 1
    store.create(NARROW)
    assert train(store) and version() == 2
    store.drop("narrow")
    assert version() == 1


def test_alter_converts_and_keeps_all_else():
    store = train(zch.Store([WIDE], world_size=2))
    before = store.records("wide")
    for dtype in ("bfloat16", "float32"):
        store.alter(dataclasses.replace(WIDE, dtype=dtype))
        after = store.records("wide")
        assert after.weights.equal(before.weights.bfloat16().float())
        assert after.state.equal(before.state) and after.count.equal(before.count)


@pytest.mark.parametrize("backend", ["torch", "fbgemm"])
def test_the_tensor_backends(backend):
    table = zch.Table("t", 8, optimizer=SGD(0.5), dtype="bfloat16")
    if backend == "fbgemm":
        pytest.importorskip("fbgemm_gpu")
        with pytest.raises(zch.InvalidInput, match="its dtype is bfloat16"):
            zch.Store([table], backend=backend)
        return
    tables = [dataclasses.replace(table, dim=7), dataclasses.replace(WIDE, optimizer=SGD(0.5))]
    stores = [train(zch.Store(tables, backend=name)) for name in ("torch", "native")]
    for store in stores:
        store.assign("t", [1], np.array([[3.4e38, -3.4e38, 0.1, -0.0, 1e-40, 1, 2]], np.float32))
    assert stores[0].digest() == stores[1].digest()


def test_rows_come_from_workers_in_16_bits(start_workers, monkeypatch, tmp_path):
    sizes, reply_bytes = [], lookup_codec.reply_bytes
    monkeypatch.setattr(
        lookup_codec, "reply_bytes", lambda *a: sizes.append(reply_bytes(*a)) or sizes[-1]
    )
    addresses, expected = start_workers(1).addresses, train(zch.Store([NARROW, WIDE]))
    with zch.connect(addresses, [NARROW, WIDE]) as store, zch.connect(addresses) as reader:
        assert everything(train(store)) == everything(expected)
        assert reader.lookup({"narrow": IDS})["narrow"].equal(
            expected.lookup({"narrow": IDS})["narrow"]
        )
        assert sizes[-1] == 2 * 7 * len(IDS)
        store.save(tmp_path)
        store.restore(tmp_path)
        # The reader has yet to hear that 16 bits are no longer enough.
        for each in (store, expected):
            each.alter(dataclasses.replace(NARROW, dtype="float32"))
            train(each, [4])
        assert reader.lookup({"narrow": IDS})["narrow"].equal(
            expected.lookup({"narrow": IDS})["narrow"]
        )
        assert store.digest() == expected.digest()


def test_a_bad_dtype_is_named_and_an_old_pickle_has_float32():
    with pytest.raises(zch.InvalidInput, match="dtype must be one of 'float32', 'bfloat16'"):
        zch.Table("t", 4, dtype=torch.bfloat16)
    old = zch.Table("t", 4)
    del vars(old)["dtype"]
    assert pickle.loads(pickle.dumps(old)) == zch.Table("t", 4)
