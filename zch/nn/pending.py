"""Rows' gradients, from `backward` until the optimizer's step."""

import collections
import copy
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from zch.core.batch import Bags
from zch.core.gradients import Gradients, merged, tables_in
from zch.core.pooling import DeferredSums
from zch.errors import warn
from zch.nn import anchors as marks
from zch.nn import torch_internals
from zch.store import Store, client_of

_PASSES_BEFORE_WARNING = 100
_MOST_UNMERGED = 16
_MERGED = -1  # Its order: before any lookup's.
# The key of all tables' settings in a StoreOptimizer's state_dict.
SETTINGS_KEY = "zch_tables"

_all_pending: "weakref.WeakSet[PendingGradients]" = weakref.WeakSet()


class _Listener(NamedTuple):
    """Each is called with the optimizer first, so that it need not be kept alive."""

    anchors_changed: Callable[[Any], None]
    pass_began: Callable[[Any, torch.device], None]


class _Entry(NamedTuple):
    order: int
    gradients: Gradients


class PendingGradients:
    """One store's, for all modules on it."""

    def __init__(self, store: Store) -> None:
        self.store, self.client = store, client_of(store)
        self.anchors: dict[str, torch.Tensor] = {}
        self.listeners = weakref.WeakKeyDictionary[torch.optim.Optimizer, _Listener]()
        self._orders = itertools.count()
        self._recording = threading.RLock()  # Autograd has a thread per device.
        self._entries: list[_Entry] = []
        self._total: Gradients | None = None  # Of all entries, until they change.
        self._waiting: collections.Counter[str] = collections.Counter()  # Each table's entries.
        self._last_pass = self._passes = 0
        _all_pending.add(self)
        torch_internals.watch_optimizers(_before_step, _after_step)

    @staticmethod
    def of(store: Store) -> "PendingGradients":
        """The store keeps it alive, as its modules may come and go."""
        extensions = client_of(store).extensions
        if PendingGradients not in extensions:
            extensions[PendingGradients] = PendingGradients(store)
        pending: PendingGradients = extensions[PendingGradients]
        return pending

    def __deepcopy__(self, memo: dict[int, Any]) -> "PendingGradients":
        pending = PendingGradients.of(copy.deepcopy(self.store, memo))
        pending.anchors = copy.deepcopy(self.anchors, memo)
        return pending

    def __reduce__(self) -> Any:
        return self.store.__reduce__()

    def listen(
        self,
        optimizer: torch.optim.Optimizer,
        anchors_changed: Callable[[Any], None],
        pass_began: Callable[[Any, torch.device], None],
    ) -> None:
        self.listeners[optimizer] = _Listener(anchors_changed, pass_began)

    def anchor(self, table: str) -> Any:
        self.client.session.table(table)
        if table not in self.anchors:
            self._adopt({table: torch.nn.Parameter(torch.zeros(1))})
        return self.anchors[table]

    def _adopt(self, anchors: dict[str, torch.Tensor]) -> None:
        """`load_state_dict(assign=True)` and `to_empty` replace a module's parameters."""
        self.drop_zeroed()
        self.anchors.update(anchors)
        self.mark_waiting()
        for optimizer, listener in list(self.listeners.items()):
            listener.anchors_changed(optimizer)

    def next_order(self) -> int:
        """Gradients add up in the order of their lookups, whatever order autograd takes."""
        return next(self._orders)

    def record(
        self,
        order: int,
        gradients: Gradients,
        anchors: Sequence[torch.Tensor],
        device: torch.device,
    ) -> None:
        """Called within `backward`. `anchors` go by the gradients' tables."""
        names = gradients.batch.tables.names
        with self._recording:
            if any(map(operator.is_not, map(self.anchors.get, names), anchors)):
                self._adopt(dict(zip(names, anchors, strict=True)))
            if (this_pass := torch_internals.current_pass()) != self._last_pass:
                self._last_pass = this_pass
                self._begin_pass(device)
            self._entries.append(_Entry(order, gradients))
            self._total = None
            self._waiting.update(names)
            marks.mark_waiting(anchors)
            self._mark_overflow(gradients)

    def _begin_pass(self, device: torch.device) -> None:
        self.drop_zeroed()
        for optimizer, listener in list(self.listeners.items()):
            listener.pass_began(optimizer, device)
        # A step used up the gradients, so their overflow must not outlive them.
        marks.forget_overflow([a for name, a in self.anchors.items() if name not in self._waiting])
        if crowded := {name for name, count in self._waiting.items() if count > _MOST_UNMERGED}:
            self._merge(crowded)
        self._passes = self._passes + 1 if self._entries else 1
        if self._passes == _PASSES_BEFORE_WARNING:
            warn(
                f"the gradients of {self._passes} backward passes are waiting, and no one steps. "
                "Call step() on a zch.StoreOptimizer(store), or freeze the module with "
                "requires_grad_(False)",
            )
        torch_internals.after_this_pass(self.mark_waiting)

    def _waiting_anchors(self) -> list[torch.Tensor]:
        return list(map(self.anchors.__getitem__, self._waiting))

    def mark_waiting(self) -> None:
        marks.mark_waiting(self._waiting_anchors())
        for _, gradients in self._entries:
            self._mark_overflow(gradients)

    def _mark_overflow(self, gradients: Gradients) -> None:
        if not gradients.sums.finite:
            marks.mark_overflow([self.anchors[name] for name in gradients.not_finite()])

    def drop_zeroed(self) -> None:
        if self._waiting and any(zeroed := marks.zeroed(self._waiting_anchors())):
            self._keep_only(self._waiting.keys() - itertools.compress(self._waiting, zeroed))

    def _keep_only(self, names: Collection[str]) -> None:
        entries = []
        for order, gradients in self._entries:
            batch = gradients.batch
            tables = [table for table in batch.tables.tables if table.name in names]
            if len(tables) == len(batch.tables.tables):
                entries.append(_Entry(order, gradients))
            elif tables:
                entries.append(_Entry(order, merged([gradients], tables, batch.world_size)))
        self._entries, self._total = entries, None
        self._waiting = collections.Counter({name: self._waiting[name] for name in names})

    def _merge(self, names: Collection[str]) -> None:
        """Makes one entry of those tables' gradients."""
        parts = [entry.gradients for entry in sorted(self._entries, key=lambda e: e.order)]
        tables = [table for table in tables_in(parts) if table.name in names]
        total = merged(parts, tables, self.client.world_size)
        self._keep_only(self._waiting.keys() - names)
        self._entries.append(_Entry(_MERGED, total))
        self._waiting.update(total.batch.tables.names)

    def gradients(self) -> Gradients:
        """One sum per table and ID. They go on waiting."""
        self.drop_zeroed()
        if not self._entries:
            batch = self.client.batch((), Bags.unpooled([]))
            return Gradients(batch, batch.native.counts, DeferredSums(batch, []))
        # A table's only entry keeps its order, as an earlier lookup's gradients may yet come.
        if len(self._entries) > 1 and (several := {n for n, c in self._waiting.items() if c > 1}):
            self._merge(several)
        if len(self._entries) == 1:
            return self._entries[0].gradients
        if self._total is None:
            parts = [entry.gradients for entry in self._entries]
            self._total = merged(parts, tables_in(parts), self.client.world_size)
        return self._total

    def divide(self, divisor: float) -> None:
        if divisor != 1:
            total = self.gradients()
            divided = _Entry(_MERGED, total._replace(sums=total.sums.divided(divisor)))
            self._entries, self._total = [divided] if self._entries else [], None

    def clear(self) -> None:
        self._entries, self._total, self._waiting = [], None, collections.Counter()


def _before_step(optimizer: Any) -> None:
    """An optimizer over `model.parameters()` holds the anchors, but does not own the rows.

    Its `zero_grad` would look like the model's, and drop gradients that `StoreOptimizer` has yet
    to apply. Nothing else tells the two apart, so we surround it.
    """
    if "_zch_holds_anchors" not in vars(optimizer):
        anchors = {id(anchor) for pending in _all_pending for anchor in pending.anchors.values()}
        optimizer._zch_holds_anchors = any(
            id(p) in anchors for group in optimizer.param_groups for p in group["params"]
        ) and not any(optimizer in pending.listeners for pending in _all_pending)
        if optimizer._zch_holds_anchors:
            torch_internals.surround_zero_grad(optimizer, _drop_all_zeroed, _mark_all_waiting)
    if optimizer._zch_holds_anchors:
        _drop_all_zeroed()
        for group in optimizer.param_groups:  # torch.distributed.checkpoint leaves a copy here.
            group.pop(SETTINGS_KEY, None)


def _after_step(optimizer: Any) -> None:
    """Some optimizers work in their gradients, as Nesterov's does, and all move the anchors."""
    if vars(optimizer).get("_zch_holds_anchors"):
        for pending in _all_pending:
            marks.reset(list(pending.anchors.values()))
        _mark_all_waiting()


def _drop_all_zeroed() -> None:
    for pending in _all_pending:
        pending.drop_zeroed()


def _mark_all_waiting() -> None:
    for pending in _all_pending:
        pending.mark_waiting()
