"""Runs on two ranks. Each check compares with plain torch on the joined batch."""

import contextlib
import copy
import json
import math
import sys
import traceback
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import zch

LR, IDS = 0.5, torch.arange(20)
TABLES = [zch.Table(name, 4, optimizer=zch.optim.SGD(lr=LR)) for name in ("a", "b")]


class Model(torch.nn.Module):
    reads_unused_tables = False  # On a group, every rank must make the same lookups.

    def __init__(self, embedding, head):
        super().__init__()
        self.tables = torch.nn.ModuleDict({table.name: embedding(table.name) for table in TABLES})
        self.head = head

    def forward(self, ids, names):
        rows = {n: self.tables[n](ids) for n in ("ab" if self.reads_unused_tables else names)}
        return (self.head(sum(rows[name] for name in names)) - 1).square().mean()


def follows_torch(
    store, *, head=True, passes=1, names=("ab", "ab"), max_norm=None, overflow=None, **ddp_options
):
    """`names` are the tables that each rank reads. Rank 1 overflows in step `overflow`."""
    rank, first_step = dist.get_rank(), store.step
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 1) if head else torch.nn.Identity()
    rows = store.lookup({"a": IDS, "b": IDS})
    plain = Model(
        lambda name: torch.nn.Embedding.from_pretrained(rows[name], freeze=False),
        copy.deepcopy(layer),
    )
    model = DistributedDataParallel(Model(partial(zch.Embedding, store), layer), **ddp_options)
    optimizers = [torch.optim.SGD(model.parameters(), lr=LR / 4), zch.StoreOptimizer(store)]
    groups = [{"params": plain.tables.parameters(), "lr": LR}, {"params": plain.head.parameters()}]
    reference = torch.optim.SGD(groups, lr=LR / 4)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=overflow is not None)

    for step, batches in enumerate(torch.randint(len(IDS), (4, passes, 2, 8))):
        model.zero_grad(set_to_none=step % 2 == 0)
        reference.zero_grad()
        for number, ids in enumerate(batches, start=1):
            with model.no_sync() if number < passes else contextlib.nullcontext():
                loss = model(ids[rank], names[rank])
                scaler.scale(loss * (math.inf if (step, rank) == (overflow, 1) else 1)).backward()
            ((plain(ids[0], names[0]) + plain(ids[1], names[1])) / 2).backward()
        if max_norm:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norm = optimizers[1].clip_grad_norm_(model.parameters(), max_norm)
            expected = torch.nn.utils.clip_grad_norm_(plain.parameters(), max_norm)
            if step != overflow:
                norms = [None, None]
                dist.all_gather_object(norms, norm.item())
                assert norms[0] == norms[1] > max_norm
                assert_close(norm, expected)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        if step != overflow:
            reference.step()
        for name, found in store.lookup({"a": IDS, "b": IDS}).items():
            assert_close(found, plain.tables[name].weight.detach())
        assert_close(layer.state_dict(), plain.head.state_dict())
    assert store.step - first_step == (4 if overflow is None else 3)
    assert overflow is None or scaler.get_scale() == 512


def refuses_an_embedded_store(store):
    with pytest.raises(zch.InvalidInput, match="would diverge"):
        zch.Store(TABLES)
    with pytest.raises(zch.InvalidInput, match="would diverge"):
        made_before_the_group.update({})
    with pytest.raises(zch.InvalidInput, match="would diverge"):
        zch.StoreOptimizer(made_before_the_group)
    own = zch.Store(TABLES, trainers=1)
    own.update({})
    assert own.step == 1


UNUSED = {"names": ("a", "ab"), "find_unused_parameters": True}
CHECKS = {
    "embedded store": refuses_an_embedded_store,
    "plain": follows_torch,
    "embedding-only tower": partial(follows_torch, head=False),
    "no_sync": partial(follows_torch, passes=3),
    "unused on one rank": partial(follows_torch, **UNUSED),
    "unused on all ranks": partial(follows_torch, names="aa", find_unused_parameters=True),
    "bucket view": partial(follows_torch, gradient_as_bucket_view=True),
    "all DDP options": partial(follows_torch, passes=2, gradient_as_bucket_view=True, **UNUSED),
    "clipping": partial(follows_torch, max_norm=0.05, passes=2),
    "overflow": partial(follows_torch, overflow=1),
    "overflow, embedding-only": partial(follows_torch, overflow=1, head=False),
    "overflow, bucket view": partial(
        follows_torch, overflow=1, head=False, gradient_as_bucket_view=True
    ),
    "overflow, clipping": partial(follows_torch, overflow=1, max_norm=0.05),
    "overflow, unused": partial(follows_torch, overflow=1, head=False, **UNUSED),
}

if __name__ == "__main__":
    made_before_the_group = zch.Store(TABLES)
    dist.init_process_group("gloo")
    results = {}
    for name, check in CHECKS.items():
        try:
            with zch.connect(sys.argv[1], TABLES) as connected:
                check(connected)
            results[name] = "passed"
        except Exception:
            results[name] = traceback.format_exc()
        Path(sys.argv[2], f"{dist.get_rank()}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()
