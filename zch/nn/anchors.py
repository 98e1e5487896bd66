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
sharded ones take a few each, as they do in FSDP itself. And none waits for a GPU but `Zeroed.read`.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.cuda import is_initialized as cuda_in_use

from zch.engine.tensor.copies import Download
from zch.nn.torch_internals import copy_all, have_hooks, local_parts
from zch.tensors import sharded_among

_WAITING = -(2.0**-70)
_TAG, _ZEROED = "zero_", "_zch_zeroed"
_GRAD, _DTYPE = operator.attrgetter("grad"), operator.attrgetter("dtype")


class Zeroed:
    """For each anchor, whether the user had dropped its gradient when this was made.

    All ranks get the same answer.
    """

    def __init__(self, anchors: Sequence[torch.Tensor]) -> None:
        grads = list(map(_GRAD, anchors))
        facts = list(zip(grads, sharded_among(anchors), strict=True))
        self._known = [g is None or (sharded and _ZEROED in vars(g)) for g, sharded in facts]
        by_number = [
            g for g, sharded in facts if g is not None and not sharded and _TAG not in vars(g)
        ]
        self._keys, groups = list(map(id, grads)), _alike(by_number)
        self._copies = [(list(map(id, g)), Download(torch.cat(g).detach())) for g in groups]
        self.is_on_host = all([group[0].is_cpu for group in groups])

    def read(self) -> list[bool]:
        zeros: set[int] = set()
        for keys, copy in self._copies:
            pairs = zip(keys, copy.tensors()[0].tolist(), strict=True)
            zeros.update(
                [key for key, value in pairs if value == 0 and math.copysign(1, value) > 0]
            )
        return [known or key in zeros for known, key in zip(self._known, self._keys, strict=True)]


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
    grads = list(map(_GRAD, anchors))
    _rewrite(grads, lambda values, _: values.masked_fill(values.isfinite(), _WAITING))
    for bare in _alike([anchor for anchor, g in zip(anchors, grads, strict=True) if g is None]):
        marks = bare[0].new_full((len(bare), 1), _WAITING).unbind()
        for anchor, mark in zip(bare, marks, strict=True):
            anchor.grad = mark


def _zero_and_untag(anchor: torch.Tensor) -> torch.Tensor | None:
    if (grad := anchor.grad) is None:
        return None
    vars(grad).pop(_TAG, None)
    vars(grad)[_ZEROED] = True
    return grad.zero_()


def mark_overflow(anchors: Sequence[torch.Tensor], overflows: Sequence[torch.Tensor]) -> None:
    """`overflows` has a tensor of one flag for each."""
    grads = local_parts(list(map(_GRAD, anchors)))
    flag_of = dict(zip(map(id, grads), overflows, strict=True))

    def marked(values: torch.Tensor, group: list[torch.Tensor]) -> torch.Tensor:
        flags = torch.cat(list(map(flag_of.__getitem__, map(id, group))))
        return values.masked_fill(flags.to(values.device), -math.inf)

    _rewrite(grads, marked)


def forget_overflow(anchors: Sequence[torch.Tensor]) -> None:
    grads = local_parts(list(map(_GRAD, anchors)))
    _rewrite(grads, lambda values, _: values.masked_fill(~values.isfinite(), 0))


def for_autograd(
    anchors: Sequence[torch.Tensor],
    marked: Mapping[int, torch.Tensor],
    overflows: torch.Tensor | None,
) -> list[torch.Tensor | None]:
    """What it can add to the anchors' gradients without changing their marks.

    `marked` has the anchors that this pass has marked, by their places, and `overflows` a flag for
    each of those. They get nothing, which spares autograd an operation each, unless a hook waits
    for it. Or FSDP does, which reduces these and not the marks; so an overflow is -inf here too.
    """
    hooked = have_hooks(anchors)
    wanted = [at for at, a in enumerate(anchors) if marked.get(at) is not a or hooked[at]]
    zeros: dict[int, torch.Tensor] = {}
    for group in _alike([anchors[at] for at in wanted]):
        zeros |= dict.fromkeys(map(id, group), group[0].new_full((1,), -0.0))
    gradients = list(map(zeros.get, map(id, anchors)))
    if wanted and overflows is not None:
        for at, flag in zip(marked, overflows.split(1), strict=True):
            if (zero := gradients[at]) is not None:
                gradients[at] = zero.masked_fill(flag.to(zero.device), -math.inf)
    return gradients


def reset(anchors: Sequence[torch.Tensor]) -> None:
    """After a dense optimizer has moved them."""
    _rewrite(local_parts(anchors), lambda values, _: torch.zeros_like(values))


def _rewrite(
    tensors: Sequence[torch.Tensor | None],
    change: Callable[[torch.Tensor, list[torch.Tensor]], torch.Tensor],
) -> None:
    """`change` is given the values of a group of them, and the group. Autograd does not see it."""
    for group in _alike([tensor for tensor in tensors if tensor is not None]):
        new = change(old := torch.cat(group).detach(), group)
        # On the host it is quicker to look than to write.
        if not (old.is_cpu and torch.equal(old.view(torch.uint8), new.view(torch.uint8))):
            copy_all(group, new.split(1))


def _alike(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """In groups of one device and dtype. There is seldom more than one."""
    kinds = list(zip(map(torch.Tensor.get_device, tensors), map(_DTYPE, tensors), strict=True))
    if len(distinct := dict.fromkeys(kinds)) == 1:
        return [list(tensors)]
    return [[t for t, kind in zip(tensors, kinds, strict=True) if kind == own] for own in distinct]
