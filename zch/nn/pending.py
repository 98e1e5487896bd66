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

from zch import tensor_pooling
from zch.core.batch import Bags
from zch.core.gradients import Gradients, merged, tables_in
from zch.core.pooling import DeferredSums
from zch.errors import warn
from zch.nn import anchors as marks
from zch.nn import dense_optimizers, torch_internals
from zch.store import Store, client_of

_PASSES_BEFORE_WARNING = 100
_MOST_UNMERGED = 16
_MERGED = -1  # Its order: before any lookup's.


class Listener(NamedTuple):
    """Each is called with the optimizer first, so that it need not be kept alive."""

    anchors_changed: Callable[[Any], None]
    pass_began: Callable[[Any, torch.device], None]
    overflowed: Callable[[Any, torch.Tensor], None]  # If any of these flags is set.


class _Entry(NamedTuple):
    order: int
    gradients: Gradients


class PendingGradients:
    """One store's, for all modules on it."""

    def __init__(self, store: Store) -> None:
        self.store, self.client = store, client_of(store)
        self.anchors: dict[str, torch.Tensor] = {}
        self.sharded: dict[str, list[torch.Tensor]] = {}  # What `fully_shard` has made of them.
        self.read_tables: set[str] = set()
        self.listeners = weakref.WeakKeyDictionary[torch.optim.Optimizer, Listener]()
        self._orders = itertools.count()
        self._recording = threading.RLock()  # Autograd has a thread per device.
        self._entries: list[_Entry] = []
        self._total: Gradients | None = None  # Of all entries, until they change.
        self._waiting: collections.Counter[str] = collections.Counter()  # Each table's entries.
        # By id, the anchors through which the entries came, each with its table.
        self._marked: dict[int, tuple[str, torch.Tensor]] = {}
        # What the anchors' gradients were when last noted, with their tables, until that is read.
        self._noted: list[tuple[list[str], marks.Zeroed]] = []
        self._last_pass = self._passes = 0
        dense_optimizers.watch_for(self)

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
        pending.anchors, pending.sharded = copy.deepcopy((self.anchors, self.sharded), memo)
        return pending

    def __reduce__(self) -> Any:
        return self.store.__reduce__()

    def anchor(self, table: str) -> Any:
        """For a new module."""
        self.client.session.table(table)
        if table not in self.anchors:
            self.adopt({table: torch.nn.Parameter(torch.zeros(1))})
        return self.anchors[table]

    def all_anchors(self) -> list[torch.Tensor]:
        return [*self.anchors.values(), *itertools.chain.from_iterable(self.sharded.values())]

    def frozen_tables(self) -> set[str]:
        frozen = {name for name, anchor in self.anchors.items() if not anchor.requires_grad}
        sharded = {n for n, own in self.sharded.items() if not any(a.requires_grad for a in own)}
        return frozen.difference(self.sharded) | sharded

    def take_read_tables(self) -> set[str]:
        """Those that modules have read since the last call."""
        read, self.read_tables = self.read_tables, set()
        return read

    def adopt(self, anchors: dict[str, torch.Tensor]) -> None:
        """`load_state_dict(assign=True)` and `to_empty` replace a module's parameters."""
        if any(map(operator.is_not, map(self.anchors.get, anchors), anchors.values())):
            self.anchors.update(anchors)
            self._announce(anchors)

    def adopt_sharded(
        self, table: str, anchor: torch.Tensor, replaced: torch.Tensor | None
    ) -> None:
        """`fully_shard` gives each part of a model an anchor of its own."""
        others = [other for other in self.sharded.get(table, ()) if other is not replaced]
        self.sharded[table] = [*others, anchor]
        if not any(other is anchor for other in others):
            torch_internals.allow_sharding_again(self.anchors[table])
            self._announce({table: anchor})

    def _announce(self, anchors: dict[str, torch.Tensor]) -> None:
        self.drop_zeroed()
        self._marked.update(
            {id(a): (name, a) for name, a in anchors.items() if name in self._waiting}
        )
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
    ) -> torch.Tensor | None:
        """Called within `backward`. `anchors` go by the gradients' tables, as do the overflows."""
        names = gradients.batch.tables.names
        with self._recording:
            pairs = list(zip(names, anchors, strict=True))
            self.adopt({name: anchor for name, anchor in pairs if name not in self.sharded})
            if (this_pass := torch_internals.current_pass()) != self._last_pass:
                self._last_pass = this_pass
                self._begin_pass(device)
            self._entries.append(_Entry(order, gradients))
            self._total = None
            self._waiting.update(names)
            self._marked.update(zip(map(id, anchors), pairs, strict=True))
            marks.mark_waiting(anchors)
            return self._mark_overflow(gradients)

    def _begin_pass(self, device: torch.device) -> None:
        self.drop_zeroed()
        for optimizer, listener in list(self.listeners.items()):
            listener.pass_began(optimizer, device)
        # A step used up the gradients, so their overflow must not outlive them.
        marks.forget_overflow([a for a in self.all_anchors() if id(a) not in self._marked])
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
        return [anchor for _, anchor in self._marked.values()]

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def overflows(self) -> list[torch.Tensor]:
        """Flags, of which one is set if any gradient is not finite."""
        found = [tensor_pooling.overflows(gradients) for _, gradients in self._entries]
        return [flags for flags in found if flags is not None]

    def mark_waiting(self) -> None:
        marks.mark_waiting(self._waiting_anchors())
        for _, gradients in self._entries:
            self._mark_overflow(gradients)

    def _mark_overflow(self, gradients: Gradients) -> torch.Tensor | None:
        """Sums on a GPU are marked there, whether or not they overflowed."""
        # Anchors on the host would wait for the flags each time, so they wait once.
        if self._marked and next(iter(self._marked.values()))[1].is_cpu and gradients.sums.finite:
            return None
        if (overflows := tensor_pooling.overflows(gradients)) is not None:
            flag_of = dict(zip(gradients.batch.tables.names, overflows.split(1), strict=True))
            pairs = [(name, anchor) for name, anchor in self._marked.values() if name in flag_of]
            marks.mark_overflow([anchor for _, anchor in pairs], [flag_of[n] for n, _ in pairs])
            for optimizer, listener in list(self.listeners.items()):
                listener.overflowed(optimizer, overflows)
        return overflows

    def note_zeroed(self) -> None:
        """Before the marks are overwritten. What a GPU has of them is left to `drop_zeroed`."""
        if self._waiting:
            names = [name for name, _ in self._marked.values()]
            self._noted.append((names, zeroed := marks.Zeroed(self._waiting_anchors())))
            if zeroed.is_on_host:
                self._drop_noted()

    def drop_zeroed(self) -> None:
        self.note_zeroed()
        self._drop_noted()

    def _drop_noted(self) -> None:
        dropped: set[str] = set()
        while self._noted:  # The last first, as that one wait serves for all.
            names, zeroed = self._noted.pop()
            dropped.update(itertools.compress(names, zeroed.read()))
        if dropped:
            self._keep_only(self._waiting.keys() - dropped)
            self._marked = {at: pair for at, pair in self._marked.items() if pair[0] not in dropped}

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
        """One sum per table and ID, after `drop_zeroed`. They go on waiting."""
        if not self._entries:
            batch = self.client.batch((), Bags.unpooled([]))
            return Gradients(batch, batch.counts, DeferredSums(batch, []))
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
        self._marked, self._noted = {}, []
