"""Runs on one rank or on two. Each check compares with plain torch on the joined batch."""

import json
import math
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing import assert_close

import zch

LR, IDS = 0.25, torch.arange(20)
TABLES = [zch.Table(name, 4, optimizer=zch.optim.SGD(lr=LR)) for name in ("item", "user")]


class Tower(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows, self.layer = torch.nn.ModuleList(rows), torch.nn.Linear(4, 3)

    def forward(self, ids):
        return self.layer(sum(rows(ids) for rows in self.rows)).tanh()


class TwoTowers(torch.nn.Module):
    """Both towers read the table "item"."""

    def __init__(self, embedding):
        super().__init__()
        torch.manual_seed(0)
        self.left = Tower([embedding("user"), embedding("item")])
        self.right = Tower([embedding("item")])

    def forward(self, ids):
        return ((self.left(ids) * self.right(ids.flip(0))).float() - 1).square().mean()


PARTS = {
    "root": lambda model: [model],
    "one tower": lambda model: [model.left],
    "the other tower": lambda model: [model.right],
    "towers and root": lambda model: [model.left, model.right, model],
    "each table": lambda model: [*model.left.rows, *model.right.rows, model],
    "dense layers": lambda model: [model.left.layer, model.right.layer],
}


def sharded_model(store, parts="root", **options):
    model = TwoTowers(partial(zch.Embedding, store))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in PARTS[parts](model):
        fully_shard(part, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def layers_of(model):
    return [*model.left.layer.parameters(), *model.right.layer.parameters()]


def follows_torch(
    store,
    folder,
    parts="root",
    *,
    passes=1,
    sync=True,
    max_norm=None,
    overflow=None,
    tolerance=1e-5,
    **options,
):
    """Each step begins with a batch that is discarded. The last rank overflows in `overflow`."""
    rank, ranks, first_step = dist.get_rank(), dist.get_world_size(), store.step
    sparse = zch.StoreOptimizer(store)  # Before the model, so it must follow the anchors.
    model = sharded_model(store, parts, **options)
    rows = store.lookup({"item": IDS, "user": IDS})
    tables = {n: torch.nn.Embedding.from_pretrained(r, freeze=False) for n, r in rows.items()}
    plain = TwoTowers(tables.get)
    dense = torch.optim.SGD(model.parameters(), LR)
    reference = torch.optim.SGD(plain.parameters(), LR)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=overflow is not None)

    for step, batches in enumerate(torch.randint(len(IDS), (3, passes, ranks, 8))):
        (model(IDS) * 100).backward()
        model.zero_grad(set_to_none=step % 2 == 1)
        reference.zero_grad()
        for number, ids in enumerate(batches, start=1):
            if not sync:
                model.set_requires_gradient_sync(number == passes)
            loss = (
                model(ids[rank]) if overflow is None else spoilt(model, ids[rank], step, overflow)
            )
            scaler.scale(loss).backward()
            (sum(map(plain, ids)) / ranks).backward()
        for parameter in layers_of(model):  # What is outside FSDP, the user averages.
            if not isinstance(parameter, DTensor):
                dist.all_reduce(parameter.grad.div_(ranks))
        if max_norm:
            scaler.unscale_(dense), scaler.unscale_(sparse)
            norm = sparse.clip_grad_norm_(model.parameters(), max_norm)
            expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_norm)
            if step != overflow:
                assert norm > max_norm
                assert_close(norm, expected)
        scaler.step(dense)
        dense.zero_grad(set_to_none=step % 2 == 0)  # It must leave the rows' gradients.
        scaler.step(sparse)
        scaler.update()
        if step != overflow:
            reference.step()
        found = [*store.lookup(dict.fromkeys(tables, IDS)).values(), *map(whole, layers_of(model))]
        expected = [*(table.weight for table in tables.values()), *layers_of(plain)]
        assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert store.step - first_step == (3 if overflow is None else 2)
    assert overflow is None or scaler.get_scale() == 512


def spoilt(model, ids, step, overflow):
    """A loss whose gradient overflows in the rows alone, and on the last rank alone."""

    def spoil(module, arguments, rows):
        rows.register_hook(lambda gradient: gradient * math.inf)

    if (step, dist.get_rank()) != (overflow, dist.get_world_size() - 1):
        return model(ids)
    with model.left.rows[0].register_forward_hook(spoil):
        return model(ids)


def a_frozen_table_stays(store, folder):
    model, sparse = sharded_model(store), zch.StoreOptimizer(store)
    model.left.rows[0].requires_grad_(False)
    before = store.lookup({"item": IDS, "user": IDS})
    model(IDS).backward()
    sparse.step()
    after = store.lookup({"item": IDS, "user": IDS})
    assert torch.equal(after["user"], before["user"])
    assert not torch.equal(after["item"], before["item"])


def replaced_gradients_keep_those_of_the_rows(store, folder):
    model, sparse = sharded_model(store), zch.StoreOptimizer(store)
    model(IDS).backward()
    for parameter in model.parameters():
        parameter.grad = torch.nan_to_num(parameter.grad)
    sparse.step()
    assert [table.rows for table in store.stats().values()] == [len(IDS.unique())] * len(TABLES)


def a_collection_from_the_meta_device(store, folder):
    """As large models are made: sharded before they have memory. It also prefetches."""
    with torch.device("meta"):
        model = zch.EmbeddingCollection(store, {"a": "item", "b": zch.Feature("user", "sum")})
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model.to_empty(device="cpu")
    sparse, before = zch.StoreOptimizer(store), store.lookup({"item": IDS, "user": IDS})
    for scale in (100, 1):
        model.zero_grad(set_to_none=False)
        rows = model(model.prefetch({"a": IDS, "b": IDS[None]}))
        (scale * sum(part.sum() for part in rows.values())).backward()
    sparse.step()
    assert_close(store.lookup({"item": IDS, "user": IDS}), {n: r - LR for n, r in before.items()})


def new_run(store, parts):
    model = sharded_model(store, parts) if parts else TwoTowers(partial(zch.Embedding, store))
    return model, [zch.StoreOptimizer(store), torch.optim.Adam(model.parameters(), 0.01)]


def train(model, optimizers, seeds):
    """All ranks get one batch, so that a model without FSDP goes the same way."""
    for seed in seeds:
        model.zero_grad()
        model(IDS[seed:]).backward()
        for optimizer in optimizers:
            optimizer.step()
    return [whole(parameter).detach().clone() for parameter in layers_of(model)]


def state_of(run):
    return dict(zip(("model", "optim"), get_state_dict(*run), strict=True))


def through_dcp(store, folder, run):
    dcp.save(state_of(run), checkpoint_id=folder / "dense")
    store.save(folder / "rows")

    def load(run):
        dcp.load(state := state_of(run), checkpoint_id=folder / "dense")
        set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optim"])

    return load


def through_extra(store, folder, run):
    model, (sparse, dense) = run
    store.save(folder / "rows", extra=[*get_state_dict(model, dense), sparse.state_dict()])

    def load(run):
        model, (sparse, dense) = run
        weights, moments, rates = zch.load_extra(folder / "rows")
        whole = StateDictOptions(full_state_dict=True)
        set_state_dict(
            model, dense, model_state_dict=weights, optim_state_dict=moments, options=whole
        )
        sparse.load_state_dict(rates)

    return load


def resumes(store, folder, parts, save):
    first = new_run(store, parts)
    first[1][0].param_groups[0]["lr"] = 0.125
    train(*first, range(2))
    step, load = store.step, save(store, folder, first)
    assert store.step == step
    expected = train(*first, range(2, 4)), store.lookup({"item": IDS, "user": IDS})
    first[0].zero_grad()  # The second model shares its unsharded anchors.
    store.restore(folder / "rows")
    load(second := new_run(store, parts))
    found = train(*second, range(2, 4)), store.lookup({"item": IDS, "user": IDS})
    assert_close(found, expected, atol=0, rtol=0)


def extra_loads_without_fsdp(store, folder):
    model, optimizers = new_run(store, "root")
    expected = train(model, optimizers, range(2))
    store.save(folder, extra=[model.state_dict(), optimizers[1].state_dict()])
    state, dense_state = zch.load_extra(folder)
    alone = zch.Store.load(folder, trainers=1)
    plain, (_, dense) = run = new_run(alone, None)
    plain.load_state_dict(state), dense.load_state_dict(dense_state)
    assert_close(layers_of(plain), expected, atol=0, rtol=0)
    assert_close(train(*run, [2]), train(model, optimizers, [2]))


def extra_that_would_hang_is_refused(store, folder):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    first, second = (distribute_tensor(torch.arange(n), mesh, [Shard(0)]) for n in (3, 5))
    alone = zch.Store(TABLES, trainers=1)
    if ranks > 1:
        with pytest.raises(zch.InvalidInput, match="full_tensor"):
            alone.save(folder / str(rank), extra=first)
        with pytest.raises(zch.InvalidInput, match="different DTensors"):
            store.save(folder, extra=[first, second][rank])
    alone.save(folder / str(rank), extra=first.full_tensor())
    store.save(folder / "all", extra={"tied": (first, first), "other": [second]})
    extra = zch.load_extra(folder / "all")
    assert extra["tied"][0] is extra["tied"][1]
    assert (extra["tied"][0].tolist(), extra["other"][0].tolist()) == ([0, 1, 2], [0, 1, 2, 3, 4])


BFLOAT16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
CHECKS = {
    **{parts: partial(follows_torch, parts=parts) for parts in PARTS},
    **{f"{parts}, clipping": partial(follows_torch, parts=parts, max_norm=0.05) for parts in PARTS},
    "resharding the root": partial(follows_torch, reshard_after_forward=True, passes=2),
    "accumulation": partial(follows_torch, parts="towers and root", passes=3),
    "accumulation without sync": partial(follows_torch, passes=3, sync=False),
    "mixed precision": partial(follows_torch, mp_policy=BFLOAT16, tolerance=1e-2),
    "overflow": partial(follows_torch, overflow=1),
    "overflow, clipping": partial(follows_torch, parts="each table", overflow=1, max_norm=0.05),
    "meta device": a_collection_from_the_meta_device,
    "replaced gradients": replaced_gradients_keep_those_of_the_rows,
    "freezing": a_frozen_table_stays,
    **{
        f"{parts}, resumed {save.__name__}": partial(resumes, parts=parts, save=save)
        for parts in ("root", "towers and root", "the other tower")
        for save in (through_dcp, through_extra)
    },
    "extra without FSDP": extra_loads_without_fsdp,
    "extra that would hang": extra_that_would_hang_is_refused,
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {}
    for number, (name, check) in enumerate(CHECKS.items()):
        try:
            with zch.connect(sys.argv[1], TABLES) as connected:
                check(connected, Path(sys.argv[2], str(number)))
            results[name] = "passed"
        except Exception:
            results[name] = traceback.format_exc()
        Path(sys.argv[2], f"{dist.get_rank()}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()
