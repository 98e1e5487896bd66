"""`ManagedCollisionHash`: collision-free slots for a table that the caller owns."""

import threading
from typing import Any, NoReturn

import numpy as np
import torch

from zch import checks, tensors
from zch.core.ids import as_ids
from zch.core.locks import ReadWriteLock
from zch.core.native import Int32s, Int64s
from zch.core.routing import ALL_BUCKETS, BUCKETS
from zch.core.tracing import untraceable
from zch.engine.tensor.copies import upload
from zch.errors import InvalidInput, warn
from zch.nn.frozen.freezer import Freezer
from zch.nn.frozen.modules import FrozenHash
from zch.nn.module import Freezable
from zch.nn.nested import is_nested, unnested
from zch.nn.slot_map import EvictedSlots, SlotMap, slots_for
from zch.nn.torch_internals import eager
from zch.tables import EVICTIONS, Eviction

_STATE = ("ids", "counts", "last_steps", "to_reset")
# Readers run side by side, so their additions to `unknown` take turns here.
_COUNTING = threading.Lock()


class ManagedCollisionHash(torch.nn.Module, Freezable):
    """Maps raw IDs to slots in `range(num_slots)`, and no two to the same one.

    Bucket `b` owns the `b`-th 768th of the slots. In training mode, an ID takes its bucket's
    lowest free slot on first sight, or else a victim's. An unknown ID in eval mode, or one with no
    room, gets its bucket's last slot, which no ID owns.

    Args:
        capacity: So many distinct IDs are sure to fit. Size the table by `num_slots`.
        eviction: "lru", "lfu", or None to keep the first IDs for good.

    Attributes:
        unknown: How often an ID got a last slot in eval mode.
        rejected: How often a distinct ID of a batch got one in training mode.
    """

    def __init__(self, capacity: int, eviction: Eviction = "lru") -> None:
        super().__init__()
        self.num_slots, self.capacity = slots_for(capacity), int(capacity)
        self.eviction = checks.one_of("eviction", eviction, EVICTIONS)
        self._index = self._new_index()
        self.unknown = self.rejected = 0
        self._evicted = EvictedSlots()
        self._lock = ReadWriteLock()

    @eager
    def forward(self, ids: Any) -> torch.Tensor:
        """Int64 slots, in the shape and on the device of `ids`."""
        if is_nested(ids):
            values, nesting = unnested("IDs", ids)
            return nesting.around(self._slots(values))
        return self._slots(ids)

    def __prepare_scriptable__(self) -> NoReturn:
        raise untraceable("torch.jit.script")

    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        state = self._state()
        slots = state["counts"].nonzero().flatten()
        return FrozenHash(state["ids"][slots], slots, self.num_slots)

    @property
    def unknown(self) -> int:
        """A GPU counts its own, so to read this waits for it."""
        return self._add_unknown(self._index.take_unknown_on_gpu())

    @unknown.setter
    def unknown(self, count: int) -> None:
        self._index.take_unknown_on_gpu()
        vars(self)["unknown"] = count  # Pickles have it under that name.

    def _add_unknown(self, count: int) -> int:
        with _COUNTING:
            total: int = vars(self)["unknown"] + count
            vars(self)["unknown"] = total
        return total

    def _slots(self, ids: Any) -> torch.Tensor:
        if self.training:
            with self._lock.writing():
                array, found = self._index.bring_to_host(ids)
                slots = np.empty(array.shape, np.int64)
                self._admit(array.reshape(-1), slots.reshape(-1), found)
        else:
            with self._lock.reading():
                if (on_gpu := self._index.find_on_gpu(ids, counting=True)) is not None:
                    return on_gpu
                slots = np.empty((array := as_ids(ids)).shape, np.int64)
                if unknown := self._index.find(array, slots):
                    self._add_unknown(unknown)
        device = tensors.device_of(ids)
        return torch.from_numpy(slots) if device.type == "cpu" else upload(slots, device)

    def evicted(self) -> torch.Tensor:
        """The slots that changed owner since the last call, ascending. Reset their rows."""
        with self._lock.writing():
            slots, self._evicted = self._evicted.ascending(), EvictedSlots()
        return torch.from_numpy(slots)

    def _admit(self, ids: Int64s, slots: Int64s, found: Int32s | None) -> None:
        evicted, rejected = self._index.admit(ids, slots, found)
        self._evicted.add(evicted, self.num_slots)
        if rejected:
            first, self.rejected = not self.rejected, self.rejected + rejected
            if first:
                warn(
                    f"ManagedCollisionHash is full: {self.rejected:,} new IDs share their buckets' "
                    f"last slots. Raise its capacity of {self.capacity:,}",
                )

    def _new_index(self) -> SlotMap:
        return SlotMap(ALL_BUCKETS, self.num_slots // BUCKETS, self.eviction)

    def _state(self) -> dict[str, torch.Tensor]:
        """Each has a value per slot. A count of zero marks a free one."""
        with self._lock.reading():
            records = self._index.read(np.arange(self.num_slots))
            to_reset = np.zeros(self.num_slots, bool)
            to_reset[self._evicted.ascending()] = True
        columns = (*records, to_reset)
        return dict(zip(_STATE, map(torch.from_numpy, columns), strict=True))

    def _load(self, state: dict[str, torch.Tensor]) -> None:
        ids, counts, steps = (as_ids(state[key], key) for key in _STATE[:3])
        to_reset = torch.as_tensor(state["to_reset"]).numpy(force=True)
        for key, column in zip(_STATE, (ids, counts, steps, to_reset), strict=True):
            if column.shape != (self.num_slots,):
                raise InvalidInput(
                    f"{key} has shape {column.shape}, but capacity={self.capacity} gives "
                    f"{self.num_slots:,} slots; use the capacity that it was saved with"
                )
        index = self._new_index()
        index.load(ids, counts, steps)
        with self._lock.writing():
            self._index, self._evicted = index, EvictedSlots()
            self._evicted.add(np.flatnonzero(to_reset), self.num_slots)

    # The index lives on the host whatever the module's device, and DDP must not overwrite it
    # with another rank's. So its state is no buffer, and passes through these.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._state().items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        ours = [prefix + key for key in _STATE]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in ours]
        if lacking := [key for key in ours if key not in state_dict]:
            missing_keys += lacking
            return
        self._add_unknown(self._index.take_unknown_on_gpu())  # Its counter goes with the index.
        try:
            self._load({key: state_dict[prefix + key] for key in _STATE})
        except ValueError as error:
            raise InvalidInput(
                f"cannot load {prefix}ids into ManagedCollisionHash: {error}"
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        attributes: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**attributes, "unknown": self.unknown, "_index": self._state(), "_lock": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._lock = ReadWriteLock()
        self._load(attributes["_index"])

    def __getattr__(self, name: str) -> Any:
        # torch.distributed.checkpoint looks up each key of a state_dict as an attribute.
        return self._state()[name] if name in _STATE else super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"capacity={self.capacity}, eviction={self.eviction!r}, num_slots={self.num_slots}"
