"""Rows are no parameters, so each table has a stand-in, its *anchor*.

It is one float that every module on the table registers. It gives DDP a parameter, makes autograd
call us, and shows us what the user does to gradients:

- Its gradient is a tiny negative number while rows' gradients wait: too small for any norm, but
  not lost when zeros are added. In float16 it is -0.0. `model.zero_grad()` makes it None or +0.0,
  and then we drop them.
- Its gradient is -inf if theirs are not finite. DDP spreads that, so the `GradScaler`s of all
  ranks see an overflow together.

Each function here takes a fixed number of tensor operations, however many anchors there are.
"""

import math
from collections.abc import Iterable, Sequence

import torch

from zch.nn.torch_internals import fill_all

_WAITING = -(2.0**-70)


def zeroed(anchors: Sequence[torch.Tensor]) -> list[bool]:
    """For each, whether the user has dropped its gradient."""
    return [
        value is None or (value == 0 and math.copysign(1, value) > 0) for value in _values(anchors)
    ]


def mark_waiting(anchors: Sequence[torch.Tensor]) -> None:
    """An overflow that is marked already stays."""
    pairs = list(zip(anchors, _values(anchors), strict=True))
    for bare in _alike(anchor for anchor, value in pairs if value is None):
        for anchor, mark in zip(bare, bare[0].new_full((len(bare), 1), _WAITING), strict=True):
            anchor.grad = mark
    stale = (a for a, v in pairs if v is not None and v != _WAITING and math.isfinite(v))
    _fill_gradients(stale, _WAITING)


def mark_overflow(anchors: Iterable[torch.Tensor]) -> None:
    _fill_gradients(anchors, -math.inf)


def forget_overflow(anchors: Sequence[torch.Tensor]) -> None:
    pairs = zip(anchors, _values(anchors), strict=True)
    _fill_gradients((a for a, value in pairs if value is not None and not math.isfinite(value)), 0)


def neutral_gradients(
    anchors: Sequence[torch.Tensor], wanted: Sequence[bool]
) -> list[torch.Tensor | None]:
    """What autograd can add to the anchors' gradients without changing them."""
    kinds = [(anchor.device, anchor.dtype) for anchor in anchors]
    zeros = {(d, t): torch.full((1,), -0.0, device=d, dtype=t) for d, t in set(kinds)}
    return [zeros[kind] if yes else None for kind, yes in zip(kinds, wanted, strict=True)]


def reset(anchors: Iterable[torch.Tensor]) -> None:
    """After a dense optimizer has moved them."""
    for group in _alike(anchors):
        fill_all(group, 0)


def _values(anchors: Sequence[torch.Tensor]) -> list[float | None]:
    grads = [anchor.grad for anchor in anchors]
    values: dict[int, float] = {}
    for group in _alike(grad for grad in grads if grad is not None):
        values.update(zip(map(id, group), torch.cat(group).tolist(), strict=True))
    return [values.get(id(grad)) for grad in grads]


def _fill_gradients(anchors: Iterable[torch.Tensor], value: float) -> None:
    for group in _alike(anchor.grad for anchor in anchors if anchor.grad is not None):
        fill_all(group, value)


def _alike(tensors: Iterable[torch.Tensor]) -> Iterable[list[torch.Tensor]]:
    groups: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return groups.values()
