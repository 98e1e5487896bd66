"""`zch.freeze`: a copy of a model that needs neither its store nor, once exported, zch."""

import copy
from typing import Any, Literal, TypeVar

import torch

from zch import checks
from zch.engine.host import SERVE_DTYPES
from zch.errors import InvalidInput
from zch.nn.frozen.freezer import Freezer
from zch.nn.module import Freezable, StoreModule, anchors_by_store
from zch.nn.pending import PendingGradients
from zch.nn.torch_internals import has_forward_hooks
from zch.tensors import sharded_among

M = TypeVar("M", bound=torch.nn.Module)


def freeze(
    model: M,
    *,
    dtype: Literal["float32", "float16", "bfloat16", "int8"] = "float32",
    missing: Literal["initial", "zeros"] = "initial",
) -> M:
    """A copy for inference, whose zch modules are plain tensor operations over buffers.

    It passes `torch.export`, `torch.compile(fullgraph=True)`, AOTInductor and ONNX. On a process
    group it is collective, and every rank gets all rows.

    Args:
        dtype: How the copy keeps its rows. It reads what a replica with that dtype serves.
        missing: What an ID without a row reads.
    """
    checks.one_of("dtype", dtype, SERVE_DTYPES)
    checks.one_of("missing", missing, ("initial", "zeros"))
    if not isinstance(model, torch.nn.Module):
        raise InvalidInput(f"freeze takes a torch.nn.Module, not {checks.show(model)}")
    if any(sharded_among(parameters := list(model.parameters()))):
        raise InvalidInput(
            "the model is sharded by fully_shard; load its full state_dict into a plain model on "
            "the same store, and freeze that"
        )
    modules = {name: m for name, m in model.named_modules() if isinstance(m, Freezable)}
    for name, module in modules.items():
        _check_is_ours(name or "the model", module)

    anchors = anchors_by_store(model)
    freezer, device = Freezer(anchors, dtype, missing), parameters[0].device if parameters else None
    # A deep copy takes what its memo has for an object. What serves only training becomes None.
    held = (value for module in model.modules() for value in vars(module).values())
    optimizers = [value for value in held if isinstance(value, torch.optim.Optimizer)]
    optimizers += [o for store in anchors for o in PendingGradients.of(store).listeners]
    memo: dict[int, Any] = dict.fromkeys(map(id, [*anchors, *optimizers]))
    for module in modules.values():
        frozen = module._frozen(freezer)
        memo[id(module)] = frozen if isinstance(module, StoreModule) else frozen.to(device)
    return copy.deepcopy(model, memo).eval().requires_grad_(False)


def _check_is_ours(name: str, module: Any) -> None:
    """The module that takes its place would lack whatever the user has added to it."""
    is_own = module.forward.__module__.startswith("zch.")
    if not is_own or has_forward_hooks(module):
        raise InvalidInput(
            f"{name} is a zch module with a forward or a forward hook of your own, which a frozen "
            "one would lose; move that into a module that holds it"
        )
