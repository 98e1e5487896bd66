"""Tracers record only tensor operations, so they would take zch's results for constants."""

import sys
from typing import Any

from zch.errors import InvalidInput

REMEDY = (
    "Call zch outside, and pass the rows or slots that it returns to the dense part of the model; "
    "or, for inference, use zch.freeze(model)"
)


def refuse_tracing(ids: Any = None) -> None:
    """Raises if this thread is being traced, or if `ids` only stand for some."""
    torch = sys.modules.get("torch")
    if torch is not None and (tracer := _tracer(torch, ids)) is not None:
        raise untraceable(tracer)


def untraceable(tracer: str) -> InvalidInput:
    return InvalidInput(
        f"{tracer} cannot follow zch, which looks IDs up outside torch's operations. {REMEDY}"
    )


def _tracer(torch: Any, ids: Any) -> str | None:
    native = torch._C
    if native._is_tracing():
        return "torch.onnx.export" if _exports_onnx() else "torch.jit.trace"
    if native._len_torch_dispatch_stack():
        keys = native._TorchDispatchModeKey
        if any(native._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)):
            return "torch.export" if torch.compiler.is_exporting() else "make_fx or FakeTensorMode"
    if isinstance(ids, torch.Tensor):
        return "torch.vmap" if native._functorch.is_batchedtensor(ids) else None
    return "torch.fx" if isinstance(ids, torch.fx.Proxy) else None


def _exports_onnx() -> bool:
    return "torch.onnx" in sys.modules and bool(sys.modules["torch.onnx"].is_in_onnx_export())
