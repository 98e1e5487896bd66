"""The NCCL path, with the emulated GPU on every rank, and Gloo in NCCL's place."""

import types

import pytest
import torch
import torch.distributed as dist
from gpu_support import GPU, NATIVE, counting
from group_support import counting_collectives, group_store, team_run

import zch
from zch.transport.collective import backends

pytestmark = pytest.mark.emulated


class StandIn:
    """Like NCCL, it takes nothing but the GPU's memory."""

    calls = 0

    def __init__(self, *arguments):
        self._gloo = dist.ProcessGroupGloo(*arguments)

    def alltoall_base(self, taken, sent, *lengths):
        assert taken.is_cuda and sent.is_cuda
        StandIn.calls += 1
        with torch._C._DisableTorchDispatch():
            self._gloo.alltoall_base(taken.detach(), sent.detach(), *lengths).wait()
        return types.SimpleNamespace(is_completed=lambda: True, wait=lambda: None)

    def eager_connect_single_device(self, device):
        assert device == GPU

    def abort(self):
        self._gloo = None


def pose_as_gpus():
    import emulator

    emulator.install()
    dist.ProcessGroupNCCL = StandIn
    backends.dist.get_backend_config = lambda group: "cpu:gloo,cuda:nccl"


def run_on(device, options):
    if device != "cpu":
        pose_as_gpus()
    with group_store(seed=11, **options) as store:
        return team_run(store, dist.get_rank(), device), StandIn.calls > 0


@pytest.mark.parametrize(("size", "wire_dtype"), [(1, "float32"), (2, "bfloat16"), (3, "float32")])
def test_the_bits_of_ranks_on_cpus(size, wire_dtype, on_ranks):
    on_cpus = on_ranks(size, run_on, "cpu", {"wire_dtype": wire_dtype})
    on_gpus = on_ranks(size, run_on, "cuda:0", {"wire_dtype": wire_dtype, **NATIVE})
    assert on_gpus == [(result, True) for result, _ in on_cpus]


def test_rows_on_the_host_stay_on_gloo(on_ranks):
    assert on_ranks(2, run_on, "cuda:0", {}) == on_ranks(2, run_on, "cpu", {})


def counted_step(tables, backend):
    pose_as_gpus()
    from emulator import device

    declared = [zch.Table(f"t{n}", 512) for n in range(tables)]
    store = group_store(declared, device="cuda:0", backend=backend)
    module = zch.EmbeddingCollection(store, {name: name for name in store.tables}).to(GPU)
    optimizer, crossed, count_copy = zch.StoreOptimizer(store), [], device._count_copy
    inputs, collectives = dict.fromkeys(store.tables, torch.arange(40, device=GPU)), []
    device._count_copy = lambda *a: crossed.append(a[0].nbytes) or count_copy(*a)
    for _ in range(2):
        crossed.clear()
        StandIn.calls = 0
        with counting() as counts, counting_collectives() as over_gloo:
            outputs = list(module(inputs).values())
            torch.autograd.backward(outputs, [out.detach() for out in outputs])
            optimizer.step()
        collectives.append((len(over_gloo), StandIn.calls))
    assert sum(crossed) + sum(over_gloo) < 40 * tables * 512 * 4 / 4  # No row, and no gradient.
    return collectives, counts["waits"], counts["launches"]


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_rows_and_gradients_stay_on_the_gpus(backend, on_ranks):
    one, many = (on_ranks(2, counted_step, tables, backend) for tables in (1, 50))
    assert one == many and one[0][0] == [(4, 2)] * 2


def fill_the_device():
    """Rank 1's allocations fail, one after the other."""
    pose_as_gpus()
    from emulator.device import Memory

    store, take, refused = group_store([zch.Table("t", 4)], **NATIVE), Memory.take, 0
    ids, ones = torch.arange(300, device=GPU), torch.ones(300, 4, device=GPU)
    while store.step == 0:
        left = iter(range(refused))

        def take_or_fail(memory, tensor, left=left):
            if dist.get_rank() == 1 and next(left, None) is None and tensor.numel():
                raise torch.OutOfMemoryError("CUDA out of memory")
            take(memory, tensor)

        Memory.take = take_or_fail
        try:
            store.update({"t": (ids, ones)})
        except zch.OutOfMemory:
            refused += 1
        Memory.take = take
    return refused, store.digest()


def test_a_full_device_on_one_rank_refuses_the_step_on_all(on_ranks):
    expected = zch.Store([zch.Table("t", 4)])
    expected.update({"t": (torch.arange(300).repeat(2), torch.ones(600, 4) / 2)})
    (refused, digest), other = on_ranks(2, fill_the_device)
    assert refused > 20 and other == (refused, digest) and digest == expected.digest()


def bad_input():
    pose_as_gpus()
    store, rank = group_store([zch.Table("t", 4)], **NATIVE), dist.get_rank()
    ids, ones = torch.arange(8, device=GPU), torch.ones(8, 4, device=GPU)
    with pytest.raises(zch.InvalidInput, match="offsets reach 99"):
        zch.EmbeddingBag(store, "t")(ids, torch.tensor([0, (4, 99)[rank]], device=GPU))
    with pytest.raises(zch.InvalidInput, match="the lr of table 't'"):
        store.update({"t": (ids, ones)}, lr=0.1 + rank)
    with pytest.raises(zch.InvalidInput, match="overflow when summed"):
        store.update({"t": (ids, ones * 3e38)})
    return store.step


def test_bad_input(on_ranks):
    assert on_ranks(2, bad_input) == [0, 0]
