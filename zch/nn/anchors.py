"""Rows are no parameters, so each table has a stand-in, its *anchor*.

It is one float that every module on the table registers. It gives DDP a parameter, makes autograd
call us, and shows us what the user does to gradients:

- Its gradient is a tiny negative number while rows' gradients wait: too small for any norm, but
  not lost when zeros are added. In float16 it is -0.0. `model.zero_grad()` makes it None or +0.0,
  and then we drop them.
- Its gradient is -inf if theirs are not finite. DDP and FSDP spread that, so the `GradScaler`s of
  all ranks see an overflow together.

In two cases the number cannot say that gradients wait. `fully_shard` leaves the one float on rank
0, and nothing on the others. And a CUDA `GradScaler` multiplies a gradient on the host by a scale
whose copy it has not waited for, which may be anything. There the gradient carries a *tag*: a
`zero_` method of its own, which notes that it was called. A sharded gradient that the user has
replaced has no tag, and counts as waiting.

Each function here takes a fixed number of tensor operations, however many anchors there are. Only
sharded ones take a few each, as they do in FSDP itself.
"""

import functools
import math
import operator
from collections.abc import Collection, Sequence

import torch
from torch.cuda import is_initialized as cuda_in_use

from zch.nn.torch_internals import fill_all, local_parts
from zch.tensors import sharded_among

_WAITING = -(2.0**-70)
_TAG, _ZEROED = "zero_", "_zch_zeroed"
_GRAD, _DTYPE = operator.attrgetter("grad"), operator.attrgetter("dtype")


def zeroed(anchors: Sequence[torch.Tensor]) -> list[bool]:
    """For each, whether the user has dropped its gradient. All ranks get the same answer."""
    facts = zip(map(_GRAD, anchors), _values(anchors), sharded_among(anchors), strict=True)
    return [
        grad is None
        or (sharded and _ZEROED in vars(grad))
        or (not sharded and _TAG not in vars(grad) and value == 0 and math.copysign(1, value) > 0)
        for grad, value, sharded in facts
    ]


def mark_waiting(anchors: Sequence[torch.Tensor]) -> None:
    """An overflow that is marked already stays."""
    plain, tagged = anchors, []
    if any(sharded := sharded_among(anchors)):
        plain = [anchor for anchor, yes in zip(anchors, sharded, strict=True) if not yes]
        tagged = [anchor for anchor, yes in zip(anchors, sharded, strict=True) if yes]
    _mark_by_number(plain)
    if cuda_in_use():
        tagged += [anchor for anchor in plain if anchor.is_cpu]
    for anchor in tagged:
        if anchor.grad is None:
            anchor.grad = torch.zeros_like(anchor)
        vars(anchor.grad).pop(_ZEROED, None)
        vars(anchor.grad)[_TAG] = functools.partial(_zero_and_untag, anchor)


def _mark_by_number(anchors: Sequence[torch.Tensor]) -> None:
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


def _zero_and_untag(anchor: torch.Tensor) -> torch.Tensor | None:
    if (grad := anchor.grad) is None:
        return None
    vars(grad).pop(_TAG, None)
    vars(grad)[_ZEROED] = True
    return grad.zero_()


def mark_overflow(anchors: Sequence[torch.Tensor]) -> None:
    _fill_gradients(anchors, -math.inf)


def forget_overflow(anchors: Sequence[torch.Tensor]) -> None:
    pairs = zip(anchors, _values(anchors), strict=True)
    _fill_gradients([a for a, value in pairs if value is not None and not math.isfinite(value)], 0)


def for_autograd(anchors: Sequence[torch.Tensor], overflows: Collection[int]) -> list[torch.Tensor]:
    """What it can add to the anchors' gradients without changing their marks.

    FSDP reduces these and not the marks, so those at the places in `overflows` are -inf too.
    """
    zeros: dict[int, torch.Tensor] = {}
    for group in _alike(anchors):
        zeros |= dict.fromkeys(map(id, group), group[0].new_full((1,), -0.0))
    gradients = list(map(zeros.__getitem__, map(id, anchors)))
    for at in overflows:
        gradients[at] = gradients[at] - math.inf
    return gradients


def reset(anchors: Sequence[torch.Tensor]) -> None:
    """After a dense optimizer has moved them."""
    _fill(anchors, 0)


def _values(anchors: Sequence[torch.Tensor]) -> list[float | None]:
    """Of their gradients. None where there is none, or where another rank holds it."""
    grads = local_parts(list(map(_GRAD, anchors)))
    values: dict[int, float] = {}
    for group in _alike([grad for grad in grads if grad is not None]):
        values.update(zip(map(id, group), torch.cat(group).tolist(), strict=True))
    return list(map(values.get, map(id, grads)))


def _fill_gradients(anchors: Sequence[torch.Tensor], value: float) -> None:
    _fill(list(map(_GRAD, anchors)), value)


def _fill(tensors: Sequence[torch.Tensor | None], value: float) -> None:
    for group in _alike([part for part in local_parts(tensors) if part is not None]):
        fill_all(group, value)


def _alike(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """In groups of one device and dtype. There is seldom more than one."""
    kinds = list(zip(map(torch.Tensor.get_device, tensors), map(_DTYPE, tensors), strict=True))
    if len(distinct := dict.fromkeys(kinds)) == 1:
        return [list(tensors)]
    return [[t for t, kind in zip(tensors, kinds, strict=True) if kind == own] for own in distinct]
