"""What only a real GPU can show: the order of streams, and a device that is full."""

import pytest
import torch

import zch
from zch.client import reads

pytestmark = [pytest.mark.cuda, pytest.mark.hardware]
TABLE = zch.Table("t", 64, optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())


def stall():
    """Keeps the current stream busy for a few tenths of a second."""
    torch.cuda._sleep(500_000_000)


@pytest.fixture(params=[None, "native"])
def backend(request):
    return request.param


def filled_store(device, backend):
    store, ids = zch.Store([TABLE], device=device, backend=backend), torch.arange(4096)
    store.assign("t", ids, ids[:, None].expand(-1, 64).float())
    return store, ids.cuda()


@pytest.mark.parametrize("rows_on", ["cpu", "cuda:0"])
@pytest.mark.parametrize("through", ["store", "collection"])
def test_prefetched_rows_are_ready_on_another_stream(rows_on, through, backend, monkeypatch):
    store, ids = filled_store(rows_on, backend)
    collection = zch.EmbeddingCollection(store, {"t": "t"}).cuda()
    start = store.prefetch if through == "store" else collection.prefetch
    finish = (lambda future: future.result()) if through == "store" else collection
    side, lookup = torch.cuda.Stream(), reads.lookup
    # The prefetch's first work on its stream is to wait.
    monkeypatch.setattr(reads, "lookup", lambda *arguments: stall() or lookup(*arguments))
    for wanted in (ids, ids.flip(0)):  # The second round meets the first one's memory.
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            coming = start({"t": wanted})
        assert torch.equal(finish(coming)["t"][:, 0], wanted.float())


def test_a_step_on_one_stream_is_seen_from_another(backend):
    store, ids = filled_store("cuda:0", backend)
    gradients = torch.ones(4096, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        store.update({"t": (ids, gradients)})
    assert torch.equal(store.lookup({"t": ids})["t"][:, 0], ids.float() - 1)


@pytest.mark.parametrize("anchors_on", ["cpu", "cuda"])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_grad_scaler_loses_no_step_while_the_gpu_is_busy(anchors_on, unscale_first, backend):
    store = zch.Store([TABLE], device="cuda:0", backend=backend)
    module, optimizer = zch.Embedding(store, "t").to(anchors_on), zch.StoreOptimizer(store)
    scaler, ids = torch.amp.GradScaler("cuda", growth_interval=1), torch.arange(8, device="cuda")
    for _ in range(4):
        scaler.scale(module(ids).sum()).backward()
        stall()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert torch.equal(store.export("t")[1], torch.full((8, 64), -4.0))


def test_an_overflow_lowers_the_scale_with_anchors_on_the_host(backend):
    store = zch.Store([TABLE], device="cuda:0", backend=backend)
    module, optimizer = zch.Embedding(store, "t"), zch.StoreOptimizer(store)
    scaler, ids = torch.amp.GradScaler("cuda", 1024.0), torch.arange(8, device="cuda")
    scaler.scale(module(ids).sum() * torch.inf).backward()
    stall()
    scaler.step(optimizer)
    scaler.update()
    assert (store.step, scaler.get_scale()) == (0, 512)


def test_a_full_device_refuses_the_step_and_loses_nothing(backend):
    store, ids = filled_store("cuda:0", backend)
    digest, many = store.digest(), torch.arange(2**21)
    gradients = torch.ones(len(many), 64)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        with pytest.raises(zch.OutOfMemory):
            store.update({"t": (many, gradients)})
        assert store.digest() == digest
        store.update({"t": (ids, torch.ones(4096, 64))})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    store.update({"t": (many, gradients)})
    assert store.stats()["t"].rows == len(many)


def test_a_forward_pass_does_not_wait_for_the_gpu():
    store, ids = filled_store("cuda:0", "native")
    module = zch.EmbeddingBag(store, "t", mode="sum").cuda()
    offsets = torch.arange(4096, device="cuda")
    for _ in range(2):  # The first round allocates pinned memory, which may wait.
        torch.cuda.synchronize()
        stall()
        stalled = torch.cuda.current_stream().record_event()
        rows = module(ids, offsets)
        was_running = not stalled.query()
    assert was_running and torch.equal(rows[:, 0], ids.float())


def test_offsets_past_32_bits():
    """The output, the sums and the table each have more than 2^31 floats."""
    dim, count = 16_384, 2**17 + 2**12
    if torch.cuda.mem_get_info()[0] < 4.2 * 4 * dim * count:
        pytest.skip("it needs 37 GB of the GPU")
    table = zch.Table("t", dim, optimizer=zch.optim.SGD(1.0), init=zch.init.Zeros())
    ids = torch.arange(count, device="cuda")
    with zch.Store([table], device="cuda:0", backend="native") as store:
        store.update({"t": (ids, -ids.float()[:, None].expand(-1, dim))})
        rows = store.lookup({"t": ids})["t"]
    assert torch.equal(rows[:, 0], ids.float()) and torch.equal(rows[:, -1], ids.float())


def test_extra_keeps_tensors_that_were_on_the_gpu(backend, tmp_path):
    store, ids = filled_store("cuda:0", backend)
    store.save(tmp_path, extra={"ids": ids})
    assert torch.equal(zch.load_extra(tmp_path)["ids"].cpu(), ids.cpu())
