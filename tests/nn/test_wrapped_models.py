"""Models train the same inside DDP and torch.compile, and in other dtypes."""

import shutil

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from twin_models import assert_agree, batch, loss_of, twins


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_as_bucket_view": True},
        {"find_unused_parameters": True},
        {"static_graph": True},
    ],
    ids=str,
)
def test_ddp_around_a_tower_of_embeddings_alone(lone_rank, options):
    ours, theirs = twins()
    ours.train(range(4), DistributedDataParallel(ours.model.item, **options))
    theirs.train(range(4), theirs.model.item)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("view", [False, True])
def test_ddp_accumulates_under_no_sync(lone_rank, view):
    ours, theirs = twins()
    wrapped = DistributedDataParallel(ours.model, gradient_as_bucket_view=view)
    for step in range(3):
        for run in (ours, theirs):
            run.model.zero_grad(set_to_none=False)
        with wrapped.no_sync():
            loss_of(wrapped, step).backward()
        loss_of(wrapped, step + 1).backward()
        (loss_of(theirs.model, step) + loss_of(theirs.model, step + 1)).backward()
        ours.step()
        theirs.step()
    assert_agree(ours, theirs)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_models_keep_their_gradients(backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("inductor needs g++")
    torch.compiler.reset()
    ours, theirs = twins()
    # Without vector code, inductor skips its slow trials of the compiler.
    options = {"cpp.vec_isa_ok": False, "compile_threads": 1} if backend == "inductor" else None
    ours.train(range(3), torch.compile(ours.model, backend=backend, options=options))
    theirs.train(range(3))
    assert_agree(ours, theirs)


def test_a_compiled_training_step():
    torch.compiler.reset()
    ours, theirs = twins(dense=lambda p: torch.optim.Adam(p, lr=0.01))
    step = torch.compile(ours.step, backend="aot_eager")
    for seed in range(3):
        ours.zero_grad()
        loss_of(ours.model, seed).backward()
        step()
    theirs.train(range(3))
    assert_agree(ours, theirs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 2e-5), (torch.bfloat16, 2e-2)])
def test_outputs_follow_the_models_dtype(dtype, tolerance):
    ours, theirs = twins()
    for run in (ours, theirs):
        run.model.to(dtype)
        run.train(range(3))
    assert ours.model.item(batch(0)).dtype == dtype
    assert ours.store.export("item")[1].dtype == torch.float32
    assert_agree(ours, theirs, tolerance)
