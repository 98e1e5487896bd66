"""One suite for every backend and device."""

import pytest

CUDA, HARDWARE = pytest.mark.cuda, pytest.mark.hardware


@pytest.fixture(
    params=[
        "native",
        "torch",
        "fbgemm",
        "fbgemm unpooled",
        pytest.param("native cuda", marks=CUDA),
        pytest.param("torch cuda", marks=CUDA),
        pytest.param("fbgemm cuda", marks=[CUDA, HARDWARE]),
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


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=[CUDA, HARDWARE])])
def device(request):
    """For FBGEMM."""
    return request.param
