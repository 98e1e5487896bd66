"""zch's collections beside TorchRec's own, from the same weights."""

import copy
import functools

import pytest
import torch
from torchrec_imports import WEIGHT, imported, refusal, small_state
from torchrec_models import seeded, torchrec

import zch

from torchrec.models.deepfm import SimpleDeepFMNN  # isort: skip
from torchrec.models.dlrm import DLRM  # isort: skip

Bag, Sequence, Keyed = (
    torchrec.EmbeddingBagConfig,
    torchrec.EmbeddingConfig,
    torchrec.KeyedJaggedTensor,
)
ROWS, KEYS = 40, ["unused", "viewer", "bought", "seen", "shop"]
SGD = zch.optim.SGD(lr=0.1)


def configs(kind=Bag, shared=False, dims=(8, 3, 16), mean=False):
    names = {"user": ["viewer", *["seen"] * shared], "item": ["seen", "bought"], "shop": []}
    made = [
        kind(ROWS, dim, n, feature_names=f) for (n, f), dim in zip(names.items(), dims, strict=True)
    ]
    if mean:
        made[1].pooling = torchrec.PoolingType.MEAN
    return made


def batch(seed, samples=12, weighted=False, longest=4, shortest=0):
    lengths = torch.randint(shortest, longest + 1, (len(KEYS) * samples,), generator=seeded(seed))
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=seeded(seed))
    weights = torch.rand(len(ids), generator=seeded(seed)) if weighted else None
    return Keyed(KEYS, ids, weights, lengths.int())


def variable_batch(seed, weighted=False):
    """Also the full batch that it stands for."""
    strides, generator = [2, 1, 5, 3, 12], seeded(seed)
    lengths = torch.randint(4, (sum(strides),), generator=generator)
    ids = torch.randint(ROWS, (int(lengths.sum()),), generator=generator)
    weights = torch.rand(len(ids), generator=generator)
    inverse = torch.stack([torch.randint(n, (12,), generator=generator) for n in strides])
    per_rank, backwards = [[n] for n in strides], (KEYS[::-1], inverse.flip(0))
    options = {"stride_per_key_per_rank": per_rank, "inverse_indices": backwards}
    variable = Keyed(KEYS, ids, weights if weighted else None, lengths, **options)
    bags = (inverse + torch.tensor([0, *strides[:-1]]).cumsum(0)[:, None]).flatten()
    ids, weights = (torch.cat([v.split(lengths.tolist())[b] for b in bags]) for v in (ids, weights))
    return variable, Keyed(KEYS, ids, weights if weighted else None, lengths[bags])


def loss_of(values):
    return (
        (values.flatten() - torch.arange(values.numel(), device=values.device).sin())
        .square()
        .mean()
    )


def assert_same_weights(ours, tables):
    for name, table in tables.items():
        torch.testing.assert_close(ours.store.export(name)[1], table.weight.detach())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", ["plain", "mean", "weighted", "learned", "variable"])
def test_bags_train_as_torchrecs(kind, shared):
    weighted = kind in ("weighted", "learned")
    theirs = torchrec.EmbeddingBagCollection(configs(shared=shared, mean=kind == "mean"), weighted)
    ours = zch.torchrec.EmbeddingBagCollection.from_torchrec(theirs, optimizer=SGD)
    optimizers = zch.StoreOptimizer(ours.store), torch.optim.SGD(theirs.parameters(), lr=0.1)
    for seed in range(3):
        results = []
        for module, optimizer in zip((ours, theirs), optimizers, strict=True):
            given = variable_batch(seed)[0] if kind == "variable" else batch(seed, weighted=True)
            scales = given.weights().requires_grad_() if kind == "learned" else torch.ones(1)
            optimizer.zero_grad()
            loss_of((pooled := module(given)).values()).backward()
            optimizer.step()
            results.append((pooled.keys(), pooled.length_per_key(), pooled.values(), scales.grad))
        assert results[0][:2] == results[1][:2]
        torch.testing.assert_close(results[0][2:], results[1][2:])
    assert_same_weights(ours, theirs.embedding_bags)
    torch.testing.assert_close(zch.freeze(ours)(given).values(), theirs(given).values())


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("need_indices", [False, True])
def test_sequences_train_as_torchrecs(need_indices, shared):
    theirs = torchrec.EmbeddingCollection(configs(Sequence, shared, (4,) * 3), None, need_indices)
    ours = zch.torchrec.EmbeddingCollection.from_torchrec(theirs, optimizer=SGD)
    for name in ("embedding_dim", "need_indices", "embedding_names_by_table", "embedding_configs"):
        assert getattr(ours, name)() == getattr(theirs, name)()
    optimizers = zch.StoreOptimizer(ours.store), torch.optim.SGD(theirs.parameters(), lr=0.1)
    for given in (batch(0, weighted=True), variable_batch(1)[0]):
        results = [module(given) for module in (ours, theirs, zch.freeze(ours))]
        assert list(results[0]) == list(results[1]) == list(results[2])
        for own in zip(*(result.values() for result in results), strict=True):
            first, *others = [(j.values(), j.lengths(), j.weights_or_none()) for j in own]
            torch.testing.assert_close(others, [first, first])
        for result, optimizer in zip(results, optimizers, strict=False):
            optimizer.zero_grad()
            sum(loss_of(rows.values()) for rows in result.values()).backward()
            optimizer.step()
    assert_same_weights(ours, theirs.embeddings)


@pytest.mark.parametrize(
    "build", [lambda t: DLRM(t, 3, [6, 8], [5, 1]), lambda t: SimpleDeepFMNN(3, t, 6, 4)]
)
def test_a_stock_model_with_one_class_swapped(build):
    tables = torchrec.EmbeddingBagCollection(configs(dims=(8,) * 3))
    swapped = zch.torchrec.EmbeddingBagCollection.from_torchrec(
        tables, optimizer=zch.optim.Adagrad(0.05)
    )
    assert isinstance(swapped, torchrec.modules.embedding_modules.EmbeddingBagCollectionInterface)
    theirs = build(tables)
    ours = build(swapped)
    ours.load_state_dict(theirs.state_dict(), strict=False)
    dense = functools.partial(torch.optim.Adagrad, lr=0.05)
    optimizers = zch.Optimizer(dense(ours.parameters()), swapped.store), dense(theirs.parameters())
    for seed in range(5):
        values, logits = torch.randn(12, 3, generator=seeded(seed)), []
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            logits.append(model(values, batch(seed)))
            loss_of(logits[-1]).backward()
            optimizer.step()
        torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def digest_after(module, batches, device="cpu"):
    optimizer = zch.StoreOptimizer(module.store)
    for given in batches:
        values = module(given.to(torch.device(device))).values()
        values.backward(torch.randn(values.shape, generator=seeded(0)).to(values.device))
        optimizer.step()
    return module.store.digest()


def on_own_store(store=None, **options):
    return zch.torchrec.EmbeddingBagCollection(configs(shared=True), store, True, **options)


def test_a_variable_batch_has_the_bits_of_the_full_one():
    variable, full = zip(*(variable_batch(seed, True) for seed in range(3)), strict=True)
    assert digest_after(on_own_store(), variable) == digest_after(on_own_store(), full)


@pytest.mark.cuda
def test_the_same_bits_on_a_gpu():
    def module(**options):
        tables = on_own_store().store.tables.values()
        made = zch.torchrec.EmbeddingBagCollection(configs(mean=True), zch.Store(tables, **options))
        return made.to(options.get("device", "cpu"))

    batches = [batch(0), variable_batch(1)[0], batch(2, samples=0)]
    on_gpu = module(device="cuda:0", backend="native")
    assert digest_after(on_gpu, batches, "cuda:0") == digest_after(module(), batches)


def test_rows_from_workers_go_straight_to_their_columns(start_workers):
    tables = [zch.Table(name, dim) for name, dim in (("user", 48), ("item", 3), ("shop", 64))]
    given = Keyed(KEYS, torch.arange(5 * 6000), lengths=torch.ones(5 * 6000, dtype=torch.int32))
    with zch.connect(start_workers(2).addresses, tables) as store:
        module = zch.torchrec.EmbeddingBagCollection(configs(dims=(48, 3, 64)), store)
        features = {"viewer": "user", "seen": "item", "bought": "item", "shop": "shop"}
        expected = torch.cat(list(zch.EmbeddingCollection(store, features)(given).values()), 1)
        for pooled in (module(given), module(module.prefetch(given))):
            assert torch.equal(pooled.values(), expected)


def test_the_pooling_writes_the_result_itself():
    module = zch.torchrec.EmbeddingBagCollection(configs())
    assert "Lookup" in module(batch(0)).values().grad_fn.name()
    assert module(batch(0, samples=0)).values().shape == (0, 30)
    assert module.half()(batch(0)).values().dtype == torch.float16


def test_a_frozen_table_takes_no_step_and_a_copy_has_its_own_store():
    module = on_own_store()
    twin = copy.deepcopy(module)
    module.anchor0.requires_grad_(False)
    digest_after(module, [batch(0, weighted=True)])
    assert [bool(s.rows) for _, s in sorted(module.store.stats().items())] == [True, True, False]
    assert twin.store.step == 0


def test_the_configs_choose_the_initial_vectors():
    normal = functools.partial(torch.nn.init.normal_, std=0.5)
    tables = [Bag(100, 2, "a"), Bag(9, 2, "b", init_fn=normal), Bag(4, 2, "c", init_fn=print)]
    with pytest.warns(RuntimeWarning, match="'c' has an init_fn"):
        module = zch.torchrec.EmbeddingBagCollection(tables, device="meta")
    expected = zch.init.Uniform(-0.1, 0.1), zch.init.Normal(0, 0.5), zch.init.Uniform(-0.5, 0.5)
    assert tuple(module.store.tables[name].init for name in "abc") == expected


def under_ddp():
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    theirs = torchrec.EmbeddingBagCollection(configs())
    module = zch.torchrec.EmbeddingBagCollection.from_torchrec(theirs)
    with module.store as store:
        start, optimizer = store.export("item")[1], zch.StoreOptimizer(store)
        loss_of(torch.nn.parallel.DistributedDataParallel(module)(batch(rank)).values()).backward()
        optimizer.step()
        is_own = torch.equal(start, theirs.embedding_bags["item"].weight)
        return store.world_size, is_own, torch.equal(start, store.export("item")[1])


def test_with_a_process_group_it_is_sharded_and_has_the_first_ranks_weights(on_ranks):
    assert on_ranks(2, under_ddp) == [(2, True, False), (2, False, False)]


def test_what_is_refused():
    make, module = zch.torchrec.EmbeddingBagCollection, on_own_store()
    variable, uneven = variable_batch(0, True)[0], variable_batch(0, True)[0]
    variable.inverse_indices()[1][0, 0], uneven._inverse_indices = 12, None
    short = Keyed(KEYS, torch.arange(3), torch.ones(3), torch.ones(5, dtype=torch.int32))
    meta = torchrec.EmbeddingBagCollection(configs(), device=torch.device("meta"))
    for call, message in [
        (lambda: make(configs(), True), "other arguments by name"),
        (lambda: make(configs(Sequence)), "list of EmbeddingBagConfig"),
        (lambda: make(configs() * 2), "two tables are named"),
        (lambda: make(configs(mean=True), is_weighted=True), "use SUM"),
        (lambda: make(configs(dims=(8, 4, 16)), module.store), "dim 3 in the store"),
        (lambda: make(configs(), module.store, optimizer=SGD), "leave optimizer out"),
        (lambda: make([Bag(1, 8, "usr")], module.store), "did you mean 'user'"),
        (lambda: make.from_torchrec(meta), "meta device"),
        (lambda: make.from_torchrec(module), "zch import-torchrec"),
        (lambda: zch.torchrec.EmbeddingCollection(configs(Sequence)), "a collection for each"),
        (lambda: module({"seen": [1]}), "must be a KeyedJaggedTensor"),
        (lambda: module(batch(0)), "has no weights"),
        (lambda: module(batch(0, weighted=True).split([4, 1])[0]), r"keys lack \['shop'\]"),
        (lambda: module(variable), "lacks 1 bags"),
        (lambda: module(uneven), "pass its inverse_indices"),
        (lambda: module(short), "add up to 5"),
    ]:
        with pytest.raises(zch.InvalidInput, match=message):
            call()


def test_an_import_of_rows_that_are_ids(tmp_path):
    theirs = torchrec.EmbeddingBagCollection(configs())
    optimizer = torch.optim.Adagrad(theirs.named_parameters(), lr=0.1)
    loss_of(theirs(batch(0)).values()).backward()
    optimizer.step()
    state = {"model": theirs.state_dict(), "optimizer": optimizer.state_dict()}
    assert "--rows-are-ids" in refusal(state, tmp_path)
    store, report = imported(state, tmp_path, "--rows-are-ids", "--world-size=2")
    assert "item (row n is ID n, dim 3): 40 IDs" in report
    ours = zch.torchrec.EmbeddingBagCollection(configs(), store)
    for module, each in ((ours, zch.StoreOptimizer(store)), (theirs, optimizer)):
        each.zero_grad()
        loss_of(module(batch(1)).values()).backward()
        each.step()
    assert_same_weights(ours, theirs.embedding_bags)


def test_plain_tables_beside_a_managed_one_and_its_second_name(tmp_path):
    state = small_state() | {"other.embedding_bags.shop.weight": torch.ones(3, 2)}
    state["plain.embedding_bags.item.weight"] = state[WEIGHT.format("item")]
    store, _ = imported(state, tmp_path, "--rows-are-ids")
    exported = {name: store.export(name)[0].tolist() for name in store.tables}
    assert exported == {"item": [-1, 0, 7], "shop": [0, 1, 2]}
