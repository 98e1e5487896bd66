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
import operator
from collections.abc import Sequence

import torch

from zch.nn.torch_internals import fill_all

_WAITING = -(2.0**-70)
_GRAD, _DTYPE = operator.attrgetter("grad"), operator.attrgetter("dtype")


def zeroed(anchors: Sequence[torch.Tensor]) -> list[bool]:
    """For each, whether the user has dropped its gradient."""
    return [
        value is None or (value == 0 and math.copysign(1, value) > 0) for value in _values(anchors)
    ]


def mark_waiting(anchors: Sequence[torch.Tensor]) -> None:
    """An overflow that is marked already stays."""
    values = _values(anchors)
    if values.count(_WAITING) == len(values):
        return
    pairs = list(zip(anchors, values, strict=True))
    for bare in _alike([anchor for anchor, value in pairs if value is None]):
        marks = bare[0].new_full((len(bare), 1), _WAITING).unbind()
        for anchor, mark in zip(bare, marks, strict=True):
            anchor.grad = mark
    stale = [a for a, v in pairs if v is not None and v != _WAITING and math.isfinite(v)]
    _fill_gradients(stale, _WAITING)


def mark_overflow(anchors: Sequence[torch.Tensor]) -> None:
    _fill_gradients(anchors, -math.inf)


def forget_overflow(anchors: Sequence[torch.Tensor]) -> None:
    pairs = zip(anchors, _values(anchors), strict=True)
    _fill_gradients([a for a, value in pairs if value is not None and not math.isfinite(value)], 0)


def neutral_gradients(anchors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What autograd can add to the anchors' gradients without changing them."""
    zeros: dict[int, torch.Tensor] = {}
    for group in _alike(anchors):
        zeros |= dict.fromkeys(map(id, group), group[0].new_full((1,), -0.0))
    return list(map(zeros.__getitem__, map(id, anchors)))


def reset(anchors: Sequence[torch.Tensor]) -> None:
    """After a dense optimizer has moved them."""
    for group in _alike(anchors):
        fill_all(group, 0)


def _values(anchors: Sequence[torch.Tensor]) -> list[float | None]:
    grads = list(map(_GRAD, anchors))
    values: dict[int, float] = {}
    for group in _alike([grad for grad in grads if grad is not None]):
        values.update(zip(map(id, group), torch.cat(group).tolist(), strict=True))
    return list(map(values.get, map(id, grads)))


def _fill_gradients(anchors: Sequence[torch.Tensor], value: float) -> None:
    for group in _alike([grad for grad in map(_GRAD, anchors) if grad is not None]):
        fill_all(group, value)


def _alike(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """In groups of one device and dtype. There is seldom more than one."""
    kinds = list(zip(map(torch.Tensor.get_device, tensors), map(_DTYPE, tensors), strict=True))
    if len(distinct := dict.fromkeys(kinds)) == 1:
        return [list(tensors)]
    return [[t for t, kind in zip(tensors, kinds, strict=True) if kind == own] for own in distinct]
