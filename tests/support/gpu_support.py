"""What the tests of the native GPU engine share."""

import contextlib
import gc

import pytest
import torch

import zch

GPU = torch.device("cuda:0")
NATIVE = {"device": "cuda:0", "backend": "native"}
WORKER_FLAGS = ["--device=cuda:0", "--backend=native"]


def bits(tensor):
    return tuple(tensor.shape), tensor.detach().cpu().numpy().tobytes()


def on_both(tables, **options):
    """A store on the CPU and one on the GPU, each with the device for its input."""
    return [(zch.Store(tables), "cpu"), (zch.Store(tables, **NATIVE, **options), GPU)]


def keyed_jagged(keys, **tensors):
    module = pytest.importorskip("torchrec.sparse.jagged_tensor")
    return module.KeyedJaggedTensor(keys=list(keys), **tensors)


@contextlib.contextmanager
def counting():
    """The emulator's counts of what happens within, once it has ended."""
    from emulator.device import counts

    torch.cuda.synchronize()
    before, within = counts.copy(), type(counts)()
    gc.disable()  # To free an earlier test's store is a wait.
    try:
        yield within
    finally:
        gc.enable()
    within.update(counts - before)
