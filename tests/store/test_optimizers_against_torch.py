"""Each optimizer follows torch.optim on the rows that a step touches."""

import pytest
import torch

import zch

ROWS, DIM = 12, 19
IDS = torch.arange(ROWS) * 10**15 - 3
CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("Adagrad", {"lr": 0.1, "eps": 1e-3}),
    ("Adam", {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-3}),
    ("AdamW", {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-3}),
]


def store_and_rows(optimizer, dim=DIM):
    table = zch.Table("t", dim, optimizer=optimizer, init=zch.init.Normal(std=1.0))
    store = zch.Store([table], world_size=3)
    return store, store.lookup({"t": IDS})["t"]


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_touched_rows_follow_torch_and_others_rest(name, options, weight_decay):
    torch.manual_seed(0)
    options = {**options, "weight_decay": weight_decay}
    store, rows = store_and_rows(getattr(zch.optim, name)(**options))
    # A parameter per row, as torch passes over one that has no gradient.
    parameters = [torch.nn.Parameter(row.clone()) for row in rows]
    optimizer = getattr(torch.optim, name)(parameters, **options)
    for step in range(25):
        touched = torch.randperm(ROWS)[: ROWS if step == 0 else 5]
        gradients, lr = torch.randn(len(touched), DIM), options["lr"] / (1 + step % 3)
        store.update({"t": (IDS[touched], gradients)}, lr={"t": lr})
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = lr
        for row, gradient in zip(touched, gradients, strict=True):
            parameters[row].grad = gradient
            if name.startswith("Adam") and step:  # Bias correction uses the store's step.
                optimizer.state[parameters[row]]["step"].fill_(step)
        optimizer.step()
    expected = torch.stack(parameters).detach()
    torch.testing.assert_close(store.lookup({"t": IDS})["t"], expected)


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_rowwise_adagrad_of_one_column_is_adagrad(weight_decay):
    torch.manual_seed(1)
    store, rows = store_and_rows(zch.optim.RowwiseAdagrad(0.1, weight_decay=weight_decay), dim=1)
    parameter = torch.nn.Parameter(rows)
    optimizer = torch.optim.Adagrad([parameter], lr=0.1, weight_decay=weight_decay)
    for _ in range(10):
        parameter.grad = torch.randn(ROWS, 1)
        store.update({"t": (IDS, parameter.grad)})
        optimizer.step()
    torch.testing.assert_close(store.lookup({"t": IDS})["t"], parameter.detach())


def test_initialisers_have_their_distributions():
    inits = {"u": zch.init.Uniform(2, 6), "n": zch.init.Normal(3, 2), "z": zch.init.Zeros()}
    store = zch.Store([zch.Table(name, 20, init=init) for name, init in inits.items()])
    rows = store.lookup(dict.fromkeys(inits, range(10_000)))
    levels = torch.tensor([0.01, 0.2, 0.5, 0.8, 0.99])
    close = {"atol": 0.05, "rtol": 0}
    torch.testing.assert_close(rows["u"].quantile(levels), 2 + 4 * levels, **close)
    torch.testing.assert_close(
        rows["n"].quantile(levels), 3 + 2 * torch.special.ndtri(levels), **close
    )
    assert not rows["z"].any()
