"""One suite for every backend and device."""

import os

import pytest
import torch

from zch import tensors

CUDA = pytest.mark.cuda


def need_cuda():
    if not torch.cuda.is_available():
        (pytest.fail if os.environ.get("ZCH_REQUIRE_CUDA") else pytest.skip)("no GPU")


@pytest.fixture(
    params=[
        "native",
        "torch",
        "fbgemm",
        "fbgemm unpooled",
        pytest.param("torch cuda", marks=CUDA),
        pytest.param("fbgemm cuda", marks=CUDA),
    ]
)
def where(request, monkeypatch):
    """Options for `zch.Store`."""
    backend, _, variant = request.param.partition(" ")
    if variant == "cuda":
        need_cuda()
    if backend == "fbgemm":
        pytest.importorskip("fbgemm_gpu")
    if variant == "unpooled":  # The mode that a GPU uses.
        from zch.engine.tensor.fbgemm_segment import POOLING_MODES

        monkeypatch.setitem(POOLING_MODES, "cpu", POOLING_MODES["cuda"])
    return {"backend": backend, "device": "cuda:0" if variant == "cuda" else "cpu"}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=CUDA)])
def device(request):
    if request.param != "cpu":
        need_cuda()
    return request.param


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Call it to send CPU tensors down the path of a GPU's, from then on."""
    return lambda: monkeypatch.setattr(tensors, "is_host", lambda device: False)
