"""Rows' gradients, from `backward` until the optimizer's step.

Rows are no parameters, so each table has a stand-in, its *anchor*: one float that every module
on the table registers. It gives DDP a parameter, makes autograd call us, and shows us what the
user does to gradients:

- Its gradient is a tiny negative number while rows' gradients wait: too small for any norm, but
  not lost when zeros are added. In float16 it is -0.0. `model.zero_grad()` makes it None or +0.0,
  and then we drop them.
- Its gradient is -inf if theirs are not finite. DDP spreads that, so the `GradScaler`s of all
  ranks see an overflow together.
"""

import copy
import functools
import itertools
import math
import threading
import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zch.checks import show
from zch.core import arrays
from zch.core.batch import Gradients
from zch.errors import InvalidInput, warn
from zch.store import Store

_PASSES_BEFORE_WARNING = 100
_MOST_UNMERGED = 16
_WAITING = -(2.0**-70)
# The key of all tables' settings in a StoreOptimizer's state_dict.
SETTINGS_KEY = "zch_tables"

_ledgers: "weakref.WeakSet[PendingGradients]" = weakref.WeakSet()


class PendingGradients:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.anchors: dict[str, torch.nn.Parameter] = {}
        # The StoreOptimizer's, if there is one; each is told of a new anchor or of new gradients.
        self.listeners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._tickets = itertools.count()
        self._recording = threading.RLock()  # Autograd has a thread per device.
        self._waiting: dict[str, list[tuple[int, Gradients]]] = {}
        self._last_pass = self._passes = 0
        _ledgers.add(self)
        _watch_optimizers()

    @staticmethod
    def of(store: Store) -> "PendingGradients":
        if not isinstance(store, Store):
            raise InvalidInput(f"the first argument must be a zch.Store, not {show(store)}")
        if "_ledger" not in vars(store):
            vars(store)["_ledger"] = PendingGradients(store)
        ledger: PendingGradients = vars(store)["_ledger"]
        return ledger

    def __deepcopy__(self, memo: dict[int, Any]) -> "PendingGradients":
        ledger = PendingGradients.of(copy.deepcopy(self.store, memo))
        ledger.anchors = copy.deepcopy(self.anchors, memo)
        return ledger

    def __reduce__(self) -> Any:
        return self.store.__reduce__()

    def anchor(self, table: str) -> torch.nn.Parameter:
        self.store._fleet.table(table)
        if table not in self.anchors:
            self.adopt(table, torch.nn.Parameter(torch.zeros(1)))
        return self.anchors[table]

    def adopt(self, table: str, anchor: torch.nn.Parameter) -> None:
        """`load_state_dict(assign=True)` and `to_empty` replace a module's parameters."""
        if self.anchors.get(table) is anchor:
            return
        self.drop_zeroed()
        self.anchors[table] = anchor
        self._mark_waiting()
        for listener in self.listeners:
            listener._attach_anchors()

    def ticket(self) -> int:
        """Gradients add up in the order of their lookups, whatever order autograd takes."""
        return next(self._tickets)

    def record(
        self, table: str, anchor: torch.nn.Parameter, ticket: int, gradients: Gradients
    ) -> None:
        """Called within `backward`."""
        with self._recording:
            self.adopt(table, anchor)
            if (this_pass := torch._C._current_graph_task_id() + 1) != self._last_pass:
                self._last_pass = this_pass
                self._begin_pass()
            self._waiting.setdefault(table, []).append((ticket, gradients))
            _mark(self.anchors[table], gradients.finite)

    def _begin_pass(self) -> None:
        self.drop_zeroed()
        for listener in self.listeners:
            listener._begin_pass()
        for table, anchor in self.anchors.items():
            # A step used up the gradients, so their overflow must not outlive them.
            if table not in self._waiting and anchor.grad is not None:
                anchor.grad.detach().nan_to_num_(0, 0, 0)
        for table, entries in self._waiting.items():
            if len(entries) > _MOST_UNMERGED:
                self._merge(table)
        self._passes = self._passes + 1 if self._waiting else 1
        if self._passes == _PASSES_BEFORE_WARNING:
            warn(
                f"the gradients of {self._passes} backward passes are waiting, and no one steps. "
                "Call step() on a zch.StoreOptimizer(store), or freeze the module with "
                "requires_grad_(False)",
            )
        # DDP rewrites gradients in a callback of its own. One queued from a callback runs last.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(lambda: queue(self._mark_waiting))

    def _mark_waiting(self) -> None:
        for table, entries in self._waiting.items():
            _mark(self.anchors[table], all(gradients.finite for _, gradients in entries))

    def drop_zeroed(self) -> None:
        for table in list(self._waiting):
            if _is_zeroed(self.anchors[table]):
                del self._waiting[table]

    def gradients(self) -> dict[str, Gradients]:
        """One sum per table and ID. They stay in the ledger."""
        self.drop_zeroed()
        return {table: self._merge(table) for table in self._waiting}

    def divide(self, divisor: float) -> None:
        if divisor == 1:
            return
        for table, gradients in self.gradients().items():
            values = arrays.divided(gradients.values, divisor)
            finite = arrays.all_finite(values) if divisor < 1 else gradients.finite
            self._waiting[table] = [(-1, gradients._replace(values=values, finite=finite))]

    def clear(self) -> None:
        self._waiting.clear()

    def _merge(self, table: str) -> Gradients:
        entries = self._waiting[table]
        if len(entries) > 1:
            parts = [g for _, g in sorted(entries, key=lambda entry: entry[0])]
            entries[:] = [(-1, Gradients.merged([(g.ids, g.counts, g.values) for g in parts]))]
        return entries[0][1]


def _is_zeroed(anchor: torch.Tensor) -> bool:
    if anchor.grad is None:
        return True
    value = anchor.grad.item()
    return value == 0 and math.copysign(1, value) > 0


def _mark(anchor: torch.Tensor, finite: bool) -> None:
    if anchor.grad is None:
        anchor.grad = torch.zeros_like(anchor)
    if math.isfinite(anchor.grad.item()):
        anchor.grad.detach().fill_(_WAITING if finite else -math.inf)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if "_zch_holds_anchors" not in vars(optimizer):
        anchors = {id(anchor) for ledger in _ledgers for anchor in ledger.anchors.values()}
        optimizer._zch_holds_anchors = any(
            id(p) in anchors for group in optimizer.param_groups for p in group["params"]
        ) and not any(optimizer in ledger.listeners for ledger in _ledgers)
        if optimizer._zch_holds_anchors:
            _spare_rows(optimizer)
    if optimizer._zch_holds_anchors:
        for ledger in _ledgers:
            ledger.drop_zeroed()
        for group in optimizer.param_groups:  # torch.distributed.checkpoint leaves a copy here.
            group.pop(SETTINGS_KEY, None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    """Some optimizers work in their gradients, as Nesterov's does, and all move the anchors."""
    if vars(optimizer).get("_zch_holds_anchors"):
        for ledger in _ledgers:
            for anchor in ledger.anchors.values():
                anchor.data.zero_()
            ledger._mark_waiting()


def _spare_rows(optimizer: Any) -> None:
    """An optimizer over `model.parameters()` holds the anchors, but does not own the rows.

    Its `zero_grad` would look like the model's, and drop gradients that `StoreOptimizer` has yet
    to apply. Nothing else tells the two apart, so we wrap it, as LR schedulers wrap `step`.
    """
    # Held weakly, so that the optimizer and its state do not end up in a cycle.
    reference, zero_grad = weakref.ref(optimizer), type(optimizer).zero_grad

    @functools.wraps(zero_grad)
    def zero_dense_grad(*args: Any, **kwargs: Any) -> None:
        for ledger in _ledgers:
            ledger.drop_zeroed()
        zero_grad(reference(), *args, **kwargs)
        for ledger in _ledgers:
            ledger._mark_waiting()

    optimizer.zero_grad = zero_dense_grad
