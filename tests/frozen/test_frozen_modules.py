"""A frozen model gives its store's bits, with no store."""

import io

import numpy as np
import pytest
import torch
from formula_reference import quantile
from frozen_models import (
    DYNAMIC,
    FEATURES,
    KNOWN,
    POOL,
    TABLES,
    Model,
    assert_same,
    inputs,
    random_ids,
    trained_store,
)

import zch
from zch.nn.frozen.formulas import mix, normal_quantile


@pytest.fixture(scope="module")
def model():
    return Model(trained_store(world_size=3))


def bits(tensor):
    return tensor.detach().numpy().tobytes()


@pytest.mark.parametrize(("samples", "length"), [(50, 7), (1, 1), (3, 0), (0, 4)])
def test_every_module(model, samples, length):
    assert_same(zch.freeze(model)(*inputs(samples, length)), model(*inputs(samples, length)))


@pytest.mark.parametrize("missing", ["initial", "zeros"])
@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.name)
def test_rows_bit_for_bit(model, table, missing):
    ids = torch.cat([POOL, KNOWN, KNOWN + 1, KNOWN ^ -(2**63), random_ids(20_000, 5)])
    frozen = zch.freeze(zch.Embedding(model.store, table.name), missing=missing)
    assert bits(frozen(ids)) == bits(
        model.store.lookup({table.name: ids}, missing=missing)[table.name]
    )


def test_the_tails_of_the_normal_distribution():
    odd = torch.cat([torch.arange(1, 2**23, 2 * 61), torch.arange(2**23 - 20_001, 2**23, 2)])
    draws = torch.cat([odd, -odd]).float() * 2.0**-23
    assert bits(normal_quantile(draws)) == quantile(draws.numpy()).tobytes()


def test_ids_that_crowd_one_cell():
    ids = torch.arange(400_000)
    crowded = ids[(mix(ids) >> 55) == 3]
    store = zch.Store([zch.Table("t", 2)])
    store.assign("t", crowded, torch.randn(len(crowded), 2))
    assert len(crowded) > 512
    assert bits(zch.freeze(zch.Embedding(store, "t"))(ids)) == bits(store.lookup({"t": ids})["t"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_a_dtype_reads_what_its_replica_serves(dtype, start_workers, tmp_path):
    store = zch.Store([zch.Table("t", 6)])
    scales = 10.0 ** np.linspace(-46, 38.5, len(KNOWN))[:, None]
    rows = np.random.default_rng(0).uniform(-1, 1, (len(KNOWN), 6)) * scales
    rows[:2] = (
        [np.finfo("f4").max, -65519.9, 65520, 1.00390625, 0, -0.0],
        [127, 0.5, 1.5, -0.5, 0, 0],
    )
    store.assign("t", KNOWN, rows)
    store.save(tmp_path)
    flags, ids = [f"--follow={tmp_path}", f"--serve-dtype={dtype}"], torch.cat([KNOWN, POOL])
    frozen = zch.freeze(zch.Embedding(store, "t"), dtype=dtype)
    with zch.connect(start_workers(1, flags).addresses) as replica:
        assert bits(frozen(ids)) == bits(replica.lookup({"t": ids})["t"])
    assert getattr(torch, dtype) in {buffer.dtype for buffer in frozen.buffers()}


def test_it_is_a_copy_that_needs_no_store():
    model = Model(trained_store()).train()
    model.optimizer = zch.Optimizer(torch.optim.SGD(model.parameters()), model.store)
    model.in_a_list = [zch.StoreOptimizer(model.store)]
    frozen, given = zch.freeze(model), inputs(9, 3)
    expected = model.eval()(*given)
    assert model.head.weight.requires_grad and not frozen.head.weight.requires_grad
    assert frozen.store is None and not frozen.training and not frozen.hash.evicted().numel()
    model.store.close()
    torch.save(frozen, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(*given), expected)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_cast_changes_only_the_outputs(model, dtype):
    frozen = zch.freeze(zch.Embedding(model.store, "item"), dtype=dtype)
    expected = frozen(POOL).bfloat16()
    assert torch.equal(frozen.bfloat16()(POOL), expected)


def test_modules_on_one_table_share_its_rows(model):
    rows = [b for name, b in zch.freeze(model).named_buffers() if name.endswith(".rows")]
    assert sum(map(len, rows)) == 4 * len(KNOWN) + len(rows)


def test_the_graph_does_not_grow_with_the_tables():
    def gathers(count):
        store = zch.Store([zch.Table(f"t{n}", 4) for n in range(count)])
        frozen = zch.freeze(zch.EmbeddingCollection(store, {name: name for name in store.tables}))
        program = torch.export.export(frozen, ({n: KNOWN[:5].clone() for n in store.tables},))
        return sum("index" in str(node.target) for node in program.graph.nodes)

    assert gathers(30) == gathers(1) > 0


def test_other_forms_of_input(model):
    frozen = zch.freeze(model)
    nested = torch.nested.nested_tensor([POOL[:3], POOL[:0], POOL[300:305]], layout=torch.jagged)
    assert torch.equal(frozen.bag(nested), model.bag(nested))
    for name in ("bias", "hash"):
        assert torch.equal(
            getattr(frozen, name)(nested).values(), getattr(model, name)(nested).values()
        )
    assert frozen.bias([[0, 5]]).shape == (1, 2, 1) and frozen.bias(torch.tensor(0)).shape == (1,)
    assert list(frozen.features({"user": POOL.int()})) == ["user"]
    ends = zch.EmbeddingBag(trained_store(), "item", include_last_offset=True).half()
    given = POOL[:9], torch.tensor([0, 4, 9, 9])
    assert zch.freeze(ends)(*given).dtype == torch.float16
    assert torch.equal(zch.freeze(ends)(*given), ends(*given))


@pytest.mark.parametrize("strides", [None, [2, 0, 5, 1, 3, 4, 1, 2]])
def test_a_keyed_jagged_tensor(model, strides):
    torchrec = pytest.importorskip("torchrec")
    keys = ["unused", *reversed(FEATURES)]
    lengths = torch.arange(sum(strides or [6] * 8)) * 7 % 5
    values, options = POOL[250:][: lengths.sum()], {}
    if strides:
        options["stride_per_key_per_rank"] = [[stride] for stride in strides]
    batch = torchrec.KeyedJaggedTensor(keys, values, torch.ones(len(values)), lengths, **options)
    batch["weighted"].weights().uniform_()
    frozen = zch.freeze(model.features)
    for given in (batch, batch.to_dict()):
        torch.testing.assert_close(frozen(given), model.features(given), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_dynamic_sizes(model, strict):
    program = torch.export.export(
        zch.freeze(model), inputs(6, 4), dynamic_shapes=DYNAMIC, strict=strict
    )
    for sizes in ((31, 9), (1, 1), (2, 0)):
        assert_same(program.module()(*inputs(*sizes)), model(*inputs(*sizes)))


class Scaled(zch.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def test_what_is_refused(model):
    frozen, hooked = zch.freeze(model), zch.Embedding(model.store, "user")
    hooked.register_forward_hook(lambda *_: None)
    for call, message in [
        (lambda: zch.freeze(model, dtype="int4"), "dtype.*int8"),
        (lambda: zch.freeze(model, missing=None), "missing"),
        (lambda: zch.freeze(model.store), "takes a torch.nn.Module"),
        (lambda: zch.freeze(Scaled(model.store, "user")), "forward hook of your own"),
        (lambda: zch.freeze(torch.nn.Sequential(hooked)), "0 is a zch module with"),
        (lambda: frozen.bias(torch.ones(2)), "must hold integers"),
        (lambda: frozen.bag(POOL), "came without offsets"),
        (lambda: frozen.bag(POOL, torch.tensor([0, 5, 2])), "offsets fall"),
        (lambda: frozen.bag(POOL[None], None, POOL[None].float()), 'need "sum"'),
        (lambda: frozen.features({"usr": POOL}), "check their spelling"),
        (lambda: frozen.features(POOL), "a dict or a KeyedJaggedTensor"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            call()


def on_a_group():
    with zch.Store(TABLES, seed=-3, group=torch.distributed.group.WORLD) as store:
        store.assign("user", KNOWN, torch.ones(len(KNOWN), 5))
        frozen, expected = zch.freeze(zch.Embedding(store, "user")), store.lookup({"user": POOL})
    return torch.equal(frozen(POOL), expected["user"])


def test_every_rank_of_a_group_gets_all_rows(on_ranks):
    assert on_ranks(2, on_a_group) == [True, True]
