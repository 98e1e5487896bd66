"""The modules give what torch's give, forward and through training."""

import pytest
import torch

import zch

ROWS, DIM = 50, 6
# Raw IDs that no dense table could index, standing for rows 0 to ROWS - 1.
RAW = torch.arange(ROWS) * (2**57 + 3) - 2**62

OPTIMIZERS = {
    "sgd": (zch.optim.SGD(lr=0.01), lambda p: torch.optim.SGD(p, lr=0.01)),
    "adagrad": (zch.optim.Adagrad(lr=0.1), lambda p: torch.optim.Adagrad(p, lr=0.1)),
}


def twins(optimizer=OPTIMIZERS["sgd"], world_size=3):
    store = zch.Store([zch.Table("t", DIM, optimizer=optimizer[0])], world_size=world_size)
    weight = torch.nn.Parameter(store.lookup({"t": RAW})["t"].clone())
    return store, zch.StoreOptimizer(store), weight, optimizer[1]([weight])


def step_both(ours, theirs, sparse, dense):
    torch.testing.assert_close(ours, theirs)
    target = torch.randn(ours.shape, generator=torch.Generator().manual_seed(ours.numel()))
    for out, optimizer in ((ours, sparse), (theirs, dense)):
        optimizer.zero_grad()
        ((out - target) ** 2).sum().backward()
        optimizer.step()


def assert_same_rows(store, weight):
    torch.testing.assert_close(store.lookup({"t": RAW})["t"], weight.detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_one_id_repeated_and_one_table_used_twice(optimizer):
    torch.manual_seed(0)
    store, sparse, weight, dense = twins(OPTIMIZERS[optimizer])
    first, second = zch.Embedding(store, "t"), zch.Embedding(store, "t")
    for _ in range(5):
        a = torch.cat([torch.full((1000,), 7), torch.randint(ROWS, (200,))]).reshape(40, 30)
        b = torch.randint(ROWS, (40, 30))
        step_both(first(RAW[a]) * second(RAW[b]), weight[a] * weight[b], sparse, dense)
    assert store.step == 5
    assert_same_rows(store, weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("form", ["2-D", "offsets", "last offset"])
@pytest.mark.parametrize("padding", [None, 3])
def test_bags(mode, form, padding):
    torch.manual_seed(1)
    store, sparse, weight, dense = twins()
    last = form == "last offset"
    raw_padding = None if padding is None else int(RAW[padding])
    bag = zch.EmbeddingBag(store, "t", mode=mode, include_last_offset=last, padding_idx=raw_padding)
    for _ in range(3):
        rows = torch.randint(8, (10, 3) if form == "2-D" else (30,))
        offsets = None if form == "2-D" else torch.tensor([0, 0, 1, 9, 9, 30])
        theirs = torch.nn.functional.embedding_bag(
            rows, weight, offsets, mode=mode, include_last_offset=last, padding_idx=padding
        )
        step_both(bag(RAW[rows], offsets), theirs, sparse, dense)
    assert_same_rows(store, weight)
    assert store.contains("t", RAW[3]) == (padding is None)


def test_per_sample_weights_get_gradients():
    torch.manual_seed(2)
    store, sparse, weight, dense = twins()
    rows, offsets = torch.randint(ROWS, (30,)), torch.tensor([0, 4, 4, 20])
    ours = torch.rand(30, requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    step_both(
        zch.EmbeddingBag(store, "t", mode="sum")(RAW[rows], offsets, ours),
        torch.nn.functional.embedding_bag(
            rows, weight, offsets, mode="sum", per_sample_weights=theirs
        ),
        sparse,
        dense,
    )
    torch.testing.assert_close(ours.grad, theirs.grad)
    assert_same_rows(store, weight)


def test_a_module_gives_the_bits_of_update_at_any_thread_count():
    ids = torch.randint(500, (50_000,), generator=torch.Generator().manual_seed(3))
    grads = torch.randn(50_000, DIM, generator=torch.Generator().manual_seed(4))
    direct = twins()[0]
    direct.update({"t": (ids, grads)})
    before = torch.get_num_threads()
    try:
        for threads in (1, 4):
            torch.set_num_threads(threads)
            store, sparse, *_ = twins(world_size=threads)
            zch.Embedding(store, "t")(ids).backward(grads)
            sparse.step()
            assert store.digest() == direct.digest()
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_empty_batches(mode):
    store, sparse, *_ = twins()
    none = torch.empty(0, dtype=torch.int64)
    bag = zch.EmbeddingBag(store, "t", mode=mode)
    outputs = [zch.Embedding(store, "t")(none), bag(none, none), bag(none, torch.tensor([0, 0]))]
    assert [tuple(out.shape) for out in outputs] == [(0, DIM), (0, DIM), (2, DIM)]
    assert not outputs[2].any()
    sum(out.sum() for out in outputs).backward()
    sparse.step()
    assert (store.step, store.stats()["t"].rows) == (1, 0)


def test_outputs_and_inputs_may_be_changed_in_place():
    store, sparse, weight, dense = twins()
    ids = RAW[:5].clone()
    ours = zch.Embedding(store, "t")(ids).relu_()
    ids.zero_()
    step_both(ours, weight[:5].relu(), sparse, dense)
    assert_same_rows(store, weight)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 2], "start at 1"),
        ([0, 3, 2], "fall from 3 to 2"),
        ([0, 9], "reach 9, but there are 4 IDs"),
        ([[0]], "1-D"),
        ([0.0, 1.0], "offsets"),
        (None, "without offsets"),
    ],
)
def test_bad_offsets(offsets, message):
    with pytest.raises(zch.InvalidInput, match=message):
        zch.EmbeddingBag(twins()[0], "t")(RAW[:4], offsets)


def test_a_non_finite_gradient_changes_nothing():
    store, sparse, *_ = twins()
    digest = store.digest()
    (zch.Embedding(store, "t")(RAW[:2]) / 0).sum().backward()
    with pytest.raises(zch.InvalidInput, match="not finite"):
        sparse.step()
    assert store.digest() == digest
