"""Makes rows of a plain parameter, and their optimizer state, keep nothing of a former owner."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

# For each weight, the rows whose state its optimizer must forget before its next step.
_stale: Any = WeakIdKeyDictionary()


def renew_rows(
    weight: torch.Tensor, slots: torch.Tensor, init: Callable[[torch.Tensor], Any]
) -> None:
    slots = slots.to(weight.device)
    rows = weight.data[slots]
    made = init(rows)
    # Through `data`, as an earlier forward pass may still need the weight for its backward.
    weight.data[slots] = rows if made is None else made


def forget_at_next_step(weight: torch.Tensor, slots: torch.Tensor) -> None:
    """We do not know the weight's optimizer until it steps."""
    slots = slots.to(weight.device)
    if weight.grad is not None and not weight.grad.is_sparse:
        weight.grad[slots] = 0
    if weight not in _stale:
        with torch.inference_mode(False):
            _stale[weight] = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
    _stale[weight][slots] = True
    _register()


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_forget)


def _forget(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not _stale:
        return
    for group in optimizer.param_groups:
        for weight in [w for w in group["params"] if w in _stale]:
            rows = _stale.pop(weight).to(weight.device)
            for name, state in optimizer.state.get(weight, {}).items():
                per_row = isinstance(state, torch.Tensor) and state.shape[:1] == rows.shape
                if per_row and not state.is_sparse:
                    state[rows] = group.get("initial_accumulator_value", 0) * (name == "sum")
