"""Offsets on a GPU are checked there. Bad ones give NaN, the host's own message, and no step."""

import re

import pytest
import torch
from gpu_support import GPU, NATIVE, bits, keyed_jagged, on_both

import zch

pytestmark = pytest.mark.cuda

TABLES = [zch.Table("t", 6)]
FEATURES = {"sum": zch.Feature("t", "sum"), "mean": zch.Feature("t", "mean"), "each": "t"}


def with_offsets(offsets, name="sum"):
    return lambda device: {
        "mean": torch.arange(6, device=device).view(2, 3),
        name: (torch.arange(5, device=device), torch.tensor(offsets, device=device)),
    }


def with_lengths(lengths, weights=None):
    return lambda device: keyed_jagged(
        ["sum", "mean"],
        values=torch.arange(5, device=device),
        lengths=torch.tensor(lengths, device=device),
        weights=weights and torch.tensor(weights, device=device),
    )


BAD = [
    *map(with_offsets, ([1, 2], [0, 6], [0, 3, 2], [0, -1], [0, 2**62], [-(2**63), 0])),
    with_offsets([0, 4, 3], "each"),
    *map(with_lengths, ([1, 1, 1, 1], [9, 9, 0, 0], [3, -1, 2, 1], [2**63 - 1, 2**63 - 1, 7, 0])),
    with_lengths([1, 1, 1, 2], weights=[2.0, 2, 1, 1, 2]),
]


def message_of(inputs):
    with pytest.raises(zch.InvalidInput) as caught:
        zch.EmbeddingCollection(zch.Store(TABLES), FEATURES)(inputs("cpu"))
    return re.escape(str(caught.value))


@pytest.mark.parametrize("inputs", BAD)
def test_the_native_backend_gives_nan_and_refuses_the_backward_pass(inputs):
    store = zch.Store(TABLES, **NATIVE)
    module, optimizer = zch.EmbeddingCollection(store, FEATURES).to(GPU), zch.StoreOptimizer(store)
    outputs = list(module(inputs(GPU)).values())
    assert all(rows.isnan().all() for rows in outputs)
    with pytest.raises(zch.InvalidInput, match=message_of(inputs)):
        outputs[0].sum().backward()
    optimizer.step()
    assert store.stats()["t"].rows == 0


@pytest.mark.parametrize("inputs", BAD)
def test_other_stores_refuse_the_lookup(inputs):
    with pytest.raises(zch.InvalidInput, match=message_of(inputs)):
        zch.EmbeddingCollection(zch.Store(TABLES), FEATURES)(inputs(GPU))


@torch.no_grad()
def test_with_no_step_a_later_lookup_warns():
    module = zch.EmbeddingCollection(zch.Store(TABLES, **NATIVE), FEATURES)
    module(BAD[2](GPU))
    torch.cuda.synchronize()
    with pytest.warns(RuntimeWarning, match=f"gave NaN.*{message_of(BAD[2])}"):
        assert module(with_offsets([0, 2])(GPU))["sum"].isfinite().all()


@pytest.mark.parametrize(
    "inputs",
    [
        lambda device: {"sum": torch.arange(4, device=device)},
        lambda device: {"sum": (torch.arange(4, device=device), torch.arange(0, device=device))},
        lambda device: {"sum": (torch.arange(4).to(device), torch.zeros(1, 1).long().to(device))},
        lambda device: {"each": torch.ones(4, device=device)},
        lambda device: keyed_jagged(
            ["each"], values=torch.arange(5).to(device), lengths=torch.tensor([9, -1]).to(device)
        ),
    ],
)
def test_what_the_shapes_show_is_refused_at_once(inputs):
    with pytest.raises(zch.InvalidInput, match=message_of(inputs)):
        zch.EmbeddingCollection(zch.Store(TABLES, **NATIVE), FEATURES)(inputs(GPU))


def test_a_length_per_key_that_the_lengths_belie():
    values, lengths = torch.arange(5, device=GPU), torch.tensor([1, 1, 1, 2], device=GPU)
    inputs = keyed_jagged(["each", "sum"], values=values, lengths=lengths, length_per_key=[4, 1])
    rows = zch.EmbeddingCollection(zch.Store(TABLES, **NATIVE), FEATURES)(inputs)["each"]
    with pytest.raises(zch.InvalidInput, match="length_per_key does not fit"):
        rows.sum().backward()


@pytest.mark.parametrize(
    "inputs",
    [
        lambda to: {"each": to(torch.tensor(3)), "mean": to(torch.zeros(2, 0, dtype=torch.int64))},
        lambda to: {"each": to(torch.arange(0)), "sum": (to(torch.arange(0)), to(torch.arange(0)))},
        lambda to: {"sum": (to(torch.arange(9).int())[::2], to(torch.tensor([0, 0, 5]).int()))},
        lambda to: {"each": to(torch.arange(24).view(2, 3, 4)).transpose(0, 2)},
        lambda to: {"mean": to(torch.arange(24).view(2, 3, 4)), "each": to(torch.arange(3).int())},
        lambda to: {"each": to(torch.arange(3, dtype=torch.uint8))},
        lambda to: {"sum": (to(torch.arange(4)), [0, 1])},
    ],
)
def test_unusual_input_gives_the_cpus_bits(inputs):
    results = []
    for store, device in on_both(TABLES):
        module = zch.EmbeddingCollection(store, FEATURES).to(device)
        outputs = module(inputs(lambda tensor, device=device: tensor.to(device))).values()
        assert {rows.device for rows in outputs} == {torch.device(device)}
        sum(rows.sum() for rows in outputs).backward()
        zch.StoreOptimizer(store).step()
        results.append((list(map(bits, outputs)), store.digest()))
    assert results[0] == results[1]


def test_input_may_change_once_the_call_has_returned():
    digests = set()
    for store, device in on_both(TABLES):
        module = zch.EmbeddingCollection(store, FEATURES).to(device)
        given = torch.arange(5), torch.tensor([0, 2]), torch.arange(5.0)
        coming = module.prefetch({"sum": (given := tuple(part.to(device) for part in given))})
        for part in given:
            part.fill_(99)
        module(coming)["sum"].sum().backward()
        zch.StoreOptimizer(store).step()
        digests.add(store.digest())
    assert len(digests) == 1


@pytest.mark.parametrize("count", [2, 400])
@pytest.mark.parametrize("value", [torch.inf, torch.nan, 3e38])
def test_a_gradient_that_is_not_finite_is_refused(count, value):
    store, ids = zch.Store(TABLES, **NATIVE), torch.tensor([4] + [9] * count, device=GPU)
    gradients = torch.ones(count + 1, 6)
    gradients[-2:, 5] = value
    with pytest.raises(zch.InvalidInput, match="ID 9 is not finite"):
        store.update({"t": (ids, gradients.to(GPU))})
    assert store.step == 0


@pytest.mark.parametrize("first", [torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("later", [torch.no_grad, torch.enable_grad])
def test_bad_offsets_that_no_backward_pass_refuses_give_one_warning(first, later):
    module = zch.EmbeddingBag(zch.Store([zch.Table("t", 4)], **NATIVE), "t").to(GPU)
    ids, (bad, sound) = torch.arange(4, device=GPU), torch.tensor([[0, 9], [0, 2]], device=GPU)
    with first():
        module(ids, bad)
    with later(), pytest.warns(RuntimeWarning, match="gave NaN") as caught:
        for _ in range(3):
            torch.cuda.synchronize()
            module(ids, sound)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "loss", [lambda rows: (torch.complex(rows.detach(), rows).conj() * 2j).real, torch.sgn]
)
def test_gradients_whose_memory_is_not_their_value(loss):
    """The first is negated lazily, and the second is zeros with no memory."""
    results = []
    for store, device in on_both([zch.Table("t", 4)]):
        module = zch.EmbeddingBag(store, "t", mode="sum").to(device)
        ids, weights = torch.arange(6, device=device), torch.ones(3, 2, device=device)
        for own in (None, weights.requires_grad_()):
            loss(module(ids.view(3, 2), per_sample_weights=own)).sum().backward()
            zch.StoreOptimizer(store).step()
        results.append((store.digest(), bits(weights.grad)))
    assert results[0] == results[1]


def test_prefetches_beside_a_step_that_merges_gradients():
    digests = set()
    for store, device in [*on_both([zch.Table("t", 4)]), (zch.Store([zch.Table("t", 4)]), GPU)]:
        module, optimizer = zch.EmbeddingCollection(store, {"t": "t"}), zch.StoreOptimizer(store)
        inputs = {"t": torch.arange(500, device=device)}
        coming = [module.to(device).prefetch(inputs) for _ in range(2)]
        for _ in range(10):
            for batch in coming:
                module(batch)["t"].sum().backward()
            coming = [module.prefetch(inputs) for _ in range(2)]
            optimizer.step()
        digests.add(store.digest())
    assert len(digests) == 1
