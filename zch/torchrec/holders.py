"""Lets a module find those that hold it, which torch does not record.

Upward references are weak, so a module neither keeps its model alive nor takes it into a copy.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

_ties: "weakref.WeakKeyDictionary[Any, weakref.WeakSet[_Tie]]" = weakref.WeakKeyDictionary()


class _Tie:
    """Kept by the holder, so that a copy of the holder is tied to its copy of the child."""

    def __init__(self, holder: torch.nn.Module | None, name: str, child: torch.nn.Module) -> None:
        self.holder: Callable[[], Any] = (lambda: None) if holder is None else weakref.ref(holder)
        self.name, self.child = name, child
        _ties.setdefault(child, weakref.WeakSet()).add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tie, (self.holder(), self.name, self.child)


def tie(holder: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    vars(holder).setdefault("_zch_ties", {})[name] = _Tie(holder, name, child)


def holders_of(child: torch.nn.Module) -> list[tuple[Any, str]]:
    """Each tied module that still holds it, and under which name."""
    found = [(each.holder(), each.name) for each in _ties.get(child, ())]
    return [(h, name) for h, name in found if h is not None and h._modules.get(name) is child]
