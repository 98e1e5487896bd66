"""What we do to the user's dense optimizer, which holds anchors if it has `model.parameters()`.

torch can only tell us of all optimizers in the process. So each hook here first asks which anchors
the optimizer holds, and changes nothing if there are none.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from zch.nn import anchors as marks
from zch.nn import torch_internals
from zch.nn.dense_state import fitted

# The key of all tables' settings in a StoreOptimizer's state_dict.
SETTINGS_KEY = "zch_tables"


class AnchorOwner(Protocol):
    """A store's `PendingGradients`."""

    @property
    def listeners(self) -> Mapping[torch.optim.Optimizer, Any]: ...
    def all_anchors(self) -> list[torch.Tensor]: ...
    def note_zeroed(self) -> None: ...
    def mark_waiting(self) -> None: ...


class _Held(NamedTuple):
    groups: int  # So many param groups were searched.
    anchors: list[torch.Tensor]
    owners: "weakref.WeakSet[AnchorOwner]"  # Weak, so that an optimizer keeps no store alive.


_owners: "weakref.WeakSet[AnchorOwner]" = weakref.WeakSet()
_searched: dict[int, _Held] = {}  # By the optimizer's id, for as long as it lives.


def watch_for(owner: AnchorOwner) -> None:
    _owners.add(owner)
    torch_internals.watch_optimizers(_before_step, _after_step, _load_hook_for)


def holds_unstepped_tables(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it has trainable anchors of a store for which there is no `StoreOptimizer`."""
    held = _search(optimizer)
    idle = {id(a) for owner in held.owners if not owner.listeners for a in owner.all_anchors()}
    return any(anchor.requires_grad and id(anchor) in idle for anchor in held.anchors)


def _search(optimizer: Any) -> _Held:
    held = _Held(len(optimizer.param_groups), [], weakref.WeakSet())
    ids = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for owner in list(_owners):
        anchors = [anchor for anchor in owner.all_anchors() if id(anchor) in ids]
        if anchors and optimizer not in owner.listeners:  # Else it is the StoreOptimizer.
            held.anchors.extend(anchors)
            held.owners.add(owner)
    return held


def _before_step(optimizer: Any) -> None:
    """The optimizer holds the anchors, but does not own the rows.

    Its `zero_grad` would look like the model's, and drop gradients that `StoreOptimizer` has yet
    to apply. Nothing else tells the two apart, so we surround it.
    """
    held = known = _searched.get(id(optimizer))
    if held is None or held.groups != len(optimizer.param_groups):
        held = _searched[id(optimizer)] = _search(optimizer)
        if known is None:
            weakref.finalize(optimizer, _searched.pop, id(optimizer), None)
        if held.anchors and not (known and known.anchors):
            torch_internals.surround_zero_grad(optimizer, _note_zeroed, _mark_waiting)
    if held.anchors:
        _note_zeroed(optimizer)
        for group in optimizer.param_groups:  # torch.distributed.checkpoint leaves a copy here.
            group.pop(SETTINGS_KEY, None)


def _after_step(optimizer: Any) -> None:
    """Some optimizers work in their gradients, as Nesterov's does, and all move the anchors."""
    if (held := _searched.get(id(optimizer))) and held.anchors:
        marks.reset(held.anchors)
        _mark_waiting(optimizer)


def _load_hook_for(optimizer: Any) -> Callable[[Any, Any], Any] | None:
    anchors = _search(optimizer).anchors
    return functools.partial(fitted, anchors=anchors) if anchors else None


def _note_zeroed(optimizer: Any) -> None:
    for owner in _searched[id(optimizer)].owners:
        owner.note_zeroed()


def _mark_waiting(optimizer: Any) -> None:
    for owner in _searched[id(optimizer)].owners:
        owner.mark_waiting()
