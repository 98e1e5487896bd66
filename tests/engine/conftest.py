"""One suite for every backend and device."""

import pytest

from zch import tensors

CUDA = pytest.mark.cuda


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
    if backend == "fbgemm":
        pytest.importorskip("fbgemm_gpu")
    if variant == "unpooled":  # The mode that a GPU uses.
        from zch.engine.tensor.fbgemm_segment import POOLING_MODES

        monkeypatch.setitem(POOLING_MODES, "cpu", POOLING_MODES["cuda"])
    return {"backend": backend, "device": "cuda:0" if variant == "cuda" else "cpu"}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=CUDA)])
def device(request):
    return request.param


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Call it to send CPU tensors down the path of a GPU's, from then on."""
    return lambda: monkeypatch.setattr(tensors, "is_host", lambda device: False)
