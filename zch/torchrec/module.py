"""`ZchManagedCollisionModule`: zch's index behind TorchRec's interface.

The three buffers are the state, and the index on the host follows them. Training writes through
to them. A loader may write them with no hook, so each call first looks whether anyone has.
"""

import logging
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torchrec.modules.mc_modules import ManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor

from zch import checks, limits
from zch.core.batch import batch_of_ids
from zch.core.ids import as_ids
from zch.core.native import Int64s
from zch.core.routing import ALL_BUCKETS, BUCKETS, buckets_of, check_world_size
from zch.engine.tensor.copies import upload
from zch.errors import InvalidInput, warn
from zch.nn.module import Freezable
from zch.nn.slot_map import EvictedSlots, SlotMap, slots_for
from zch.tables import EVICTIONS, Eviction
from zch.torchrec import surroundings
from zch.torchrec.mixing import mix, unmix
from zch.torchrec.settings import refuse_options
from zch.torchrec.stamps import Stamp

Features = dict[str, Any]

_BUFFERS = ("_zch_ids", "_zch_counts", "_zch_last_steps")
_TORCHRECS_BUFFERS = ("_mch_", "_hash_zch_")


def zch_size_for(capacity: int) -> int:
    """The `zch_size`, and `num_embeddings`, at which `capacity` distinct IDs are sure to fit."""
    return slots_for(capacity)


class ZchManagedCollisionModule(ManagedCollisionModule, Freezable):  # type: ignore[misc]
    """Gives each ID a slot of its own on first sight, on any device and at any world size.

    An unknown ID in eval mode, or one with no room, gets its bucket's last slot, which no ID owns.

    Args:
        zch_size: The table's `num_embeddings`, a multiple of 768. See `zch_size_for`.
        device: Where the state lives; "meta" until TorchRec shards it.
        eviction: "lru", "lfu", or None to keep the first IDs for good.
        name: For messages.
    """

    def __init__(
        self,
        zch_size: int,
        device: torch.device | str,
        *others: Any,
        eviction: Eviction = "lru",
        name: str | None = None,
        **unsupported: Any,
    ) -> None:
        refuse_options(others, unsupported)
        size = _checked_size(zch_size)
        # The base warns that a module without its check may not reshard. Ours does.
        logger = logging.getLogger(ManagedCollisionModule.__module__)
        logger.addFilter(_mute)
        try:
            super().__init__(torch.device(device), [0, size], skip_state_validation=True)
        finally:
            logger.removeFilter(_mute)
        self._eviction = checks.one_of("eviction", eviction, EVICTIONS)
        self._name, self._slots_per_bucket = name, size // BUCKETS
        self._sharded = self._replicated = self._reset_by_shard = False
        self._warned: set[str] = set()
        self._evicted = EvictedSlots()
        self._turn = threading.RLock()
        self._own(ALL_BUCKETS, self._device)
        self.register_load_state_dict_post_hook(_check_loaded)
        surroundings.watch(type(self))

    def _own(self, buckets: range, device: torch.device) -> None:
        self._own_buckets, self._offset = buckets, buckets.start * self._slots_per_bucket
        for name in _BUFFERS:
            with torch.inference_mode(False):
                zeros = torch.zeros(self.output_size(), dtype=torch.int64, device=device)
            self.register_buffer(name, zeros)
        self._map: SlotMap | None = None
        self._stamp: Stamp | None = None

    @property
    def device(self) -> torch.device:
        return self._state()[0].device

    def output_size(self) -> int:
        return len(self._own_buckets) * self._slots_per_bucket

    def input_size(self) -> int:
        return 0  # Unbounded, which makes TorchRec route by the remainder.

    def buckets(self) -> int:
        return BUCKETS

    def open_slots(self) -> torch.Tensor:
        with self._turn:
            return torch.tensor([self._current_map().free], device=self.device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _frozen(self, freezer: object) -> NoReturn:
        raise InvalidInput(
            "ZchManagedCollisionModule cannot be frozen; bring its tables into a store with zch "
            "import-torchrec, and read them with zch.torchrec.EmbeddingBagCollection"
        )

    def forward(self, features: Features, mutate_miss_lengths: bool = True) -> Features:
        # Unsharded, TorchRec ignores need_preprocess. An ID must get the same slot either way.
        place = surroundings.place_of(self, self._label)
        premixed = place is not None and not place.collection.need_preprocess
        slots: Features = self.remap(features if premixed else _with_values(features, mix))
        return slots

    def preprocess(self, features: Features) -> Features:
        if self._sharded and any(f.weights_or_none() is not None for f in features.values()):
            raise InvalidInput(
                f"{self._label}: TorchRec's sharded preprocessing would drop the features' "
                "weights. Build the ManagedCollisionCollection with need_preprocess=False, and "
                "pass it zch.torchrec.mix_ids(features)"
            )
        return _with_values(features, mix)

    def profile(self, features: Features) -> Features:
        return features  # `remap` admits, so that no ID waits for its slot.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def remap(
        self,
        features: Features,
        mutate_miss_lengths: bool = True,
        write_weights: torch.Tensor | None = None,
    ) -> Features:
        """Mixed IDs to slots of the whole table. No ID of one call evicts another."""
        if not features:
            return {}
        mixed = [feature.values() for feature in features.values()]
        ids = unmix(mixed[0] if len(mixed) == 1 else torch.cat(mixed))
        with self._turn:
            slots = self._admit(ids) if self.training else self._find(ids)
        parts = iter(slots.add_(self._offset).split([len(m) for m in mixed]))
        return _with_values(features, lambda _: next(parts))

    def _find(self, ids: torch.Tensor) -> torch.Tensor:
        slot_map = self._current_map()
        if (on_gpu := slot_map.find_on_gpu(ids)) is not None:
            is_whole = self._own_buckets == ALL_BUCKETS
            if not is_whole and ((on_gpu < 0) | (on_gpu >= slot_map.size)).any():
                self._check_routing(as_ids(ids))
            return on_gpu
        self._check_routing(array := as_ids(ids))
        slot_map.find(array, slots := np.empty(array.size, np.int64))
        return upload(slots, ids.device)

    def evict(self) -> torch.Tensor | None:
        """The slots of the whole table that changed owner since the last call."""
        with self._turn:
            evicted, self._evicted = self._evicted.ascending(), EvictedSlots()
        return torch.from_numpy(evicted + self._offset).to(self.device) if evicted.size else None

    def validate_state(self) -> None:
        """Rebuilds the index. Call it after a write to the buffers by `.data` or a collective."""
        with self._turn:
            self._map = None
            if not self._state()[0].is_meta:
                self._current_map()

    def reset_parameters(self) -> None:
        for buffer in self._state():
            buffer.zero_()
        self._map = None

    def rebuild_with_output_id_range(
        self,
        output_id_range: tuple[int, int],
        output_segments: list[int] | None = None,
        device: torch.device | None = None,
    ) -> Self:
        size, (start, stop) = BUCKETS * self._slots_per_bucket, output_id_range
        if output_segments is not None:
            try:
                world_size = check_world_size(len(output_segments) - 1)
            except InvalidInput as error:
                raise InvalidInput(f"{self._label}: {error}") from None
            even = list(output_segments) == list(range(0, size + 1, size // world_size))
        else:
            even = 0 <= start < stop <= size
        if not even or start % self._slots_per_bucket or stop % self._slots_per_bucket:
            raise InvalidInput(
                f"{self._label}: its {size:,} slots must be split evenly, in rank order, and not "
                f"at {checks.show(output_segments or output_id_range)}; shard it with row_wise()"
            )
        part = type(self)(size, "meta", eviction=self._eviction, name=self._name)
        buckets = range(start // self._slots_per_bucket, stop // self._slots_per_bucket)
        part._own(buckets, self.device if device is None else torch.device(device))
        part._sharded = True
        if self._own_buckets == ALL_BUCKETS and not self._state()[0].is_meta:
            for ours, theirs in zip(self._state(), part._state(), strict=True):
                theirs.copy_(ours[start:stop])
        part.train(self.training)
        return part

    @property
    def _label(self) -> str:
        return "ZchManagedCollisionModule" + (f" {self._name!r}" if self._name else "")

    def _state(self) -> list[torch.Tensor]:
        return [self._buffers[name] for name in _BUFFERS]

    def _counting_state(self) -> list[torch.Tensor]:
        for name, buffer in zip(_BUFFERS, self._state(), strict=True):
            if buffer.is_inference():  # It counts no writes, so we would miss a loader's.
                with torch.inference_mode(False):
                    self._buffers[name] = buffer.clone()
        return self._state()

    def _trust(self, slot_map: SlotMap, newest: int) -> None:
        self._map, self._stamp = slot_map, Stamp(self._state(), self._slots_per_bucket, newest)

    def _current_map(self) -> SlotMap:
        if self._state()[0].is_meta:
            raise InvalidInput(
                f"{self._label} is on the meta device; shard the model with "
                "DistributedModelParallel, or call to_empty(device=...) on it"
            )
        state = self._counting_state()
        if self._map is None or self._stamp is None or not self._stamp.fits(state):
            self._map, self._evicted = None, EvictedSlots()
            rebuilt = SlotMap(self._own_buckets, self._slots_per_bucket, self._eviction)
            try:
                rebuilt.load(*map(as_ids, state))
            except ValueError as error:
                raise InvalidInput(
                    f"{self._label} cannot use its loaded state: {error}. Load a whole checkpoint "
                    "of a module with the same zch_size"
                ) from None
            self._trust(rebuilt, newest=int(state[-1].argmax()))
            return rebuilt
        return self._map

    def _check_routing(self, ids: Int64s) -> None:
        own = self._own_buckets
        if own == ALL_BUCKETS or not ids.size:
            return
        found = buckets_of(ids)
        if found.min() < own.start or found.max() >= own.stop:
            raise InvalidInput(
                f"{self._label} owns buckets {own.start} to {own.stop - 1}, but was sent an ID of "
                f"bucket {found[(found < own.start) | (found >= own.stop)][0]}. Mix IDs exactly "
                "once, in preprocess, and shard it with TorchRec's row-wise sharders"
            )

    def _admit(self, given: torch.Tensor) -> torch.Tensor:
        if self._replicated:
            raise InvalidInput(
                f"{self._label}: under DDP each rank would give one slot to another ID. Shard its "
                "collection with DistributedModelParallel, or keep the module in eval mode"
            )
        place, slot_map = surroundings.place_of(self, self._label), self._current_map()
        ids, found = slot_map.bring_to_host(given)
        self._check_routing(ids)
        self._map = None  # If we are interrupted, the buffers decide.
        each = np.empty(ids.size, np.int64)
        evicted, rejected = slot_map.admit(ids, each, found)
        slots = batch_of_ids(each).native.ids.copy()
        where = upload(slots, self.device)
        _, _, last_steps = columns = slot_map.read(slots)
        for buffer, column in zip(self._state(), columns, strict=True):
            buffer.index_put_((where,), upload(column, buffer.device))
        if last_steps.any():
            self._trust(slot_map, newest=int(slots[last_steps.argmax()]))
        else:  # No ID had or got a slot.
            self._trust(slot_map, self._stamp.newest if self._stamp else 0)
        if evicted.size:
            self._evicted.add(evicted, slot_map.size)
            reset = place is not None and place.reset(torch.from_numpy(np.sort(evicted)))
            if not reset and not self._reset_by_shard:
                self._warn_once(
                    "unbound",
                    "evicted IDs and cannot reset their rows, so newcomers inherit them. Put its "
                    "collection in a ManagedCollisionEmbeddingCollection or the bag version, or "
                    "reset the slots that evict() returns yourself",
                )
        if rejected:
            self._warn_once(
                "full",
                f"is full: {rejected:,} new IDs share their buckets' last slots. Raise its "
                "zch_size; zch.torchrec.zch_size_for gives one for a number of IDs",
            )
        return upload(each, given.device)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(f"{self._label} {message}")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Without `strict`, torch would load the old rows, and we would give them to other IDs."""
        theirs = tuple(prefix + start for start in _TORCHRECS_BUFFERS)
        for key in (key for key in state if key.startswith(theirs)):
            raise InvalidInput(
                f"{self._label} cannot load {key!r}: TorchRec's own module saved it, and gave the "
                "IDs other rows. Convert the checkpoint with `zch import-torchrec`; or to start "
                "the table empty, leave out its collision module's keys and its weight"
            )
        super()._load_from_state_dict(state, prefix, *others)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        was_meta = self._state()[0].is_meta
        super()._apply(fn, recurse)
        if was_meta:  # `to_empty` leaves whatever was in the memory.
            self.reset_parameters()
        return self

    def __getstate__(self) -> dict[str, Any]:
        local = {"_map": None, "_stamp": None, "_turn": None, "_replicated": False}
        return {**super().__getstate__(), **local}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._turn = threading.RLock()
        surroundings.watch(type(self))

    def extra_repr(self) -> str:
        return f"zch_size={self.output_size()}, eviction={self._eviction!r}"


def _checked_size(zch_size: object) -> int:
    size = checks.integer("zch_size", zch_size, 1, limits.MAX_SLOTS * BUCKETS)
    if size % BUCKETS or size == BUCKETS:
        raise InvalidInput(
            f"zch_size must be a multiple of {BUCKETS}, and at least {2 * BUCKETS}, not {size}. "
            f"Use {max(2, -(-size // BUCKETS)) * BUCKETS}, or zch.torchrec.zch_size_for({size}) "
            "to be sure that so many IDs fit; and give the table the same num_embeddings"
        )
    return size


def _with_values(features: Features, change: Callable[[torch.Tensor], torch.Tensor]) -> Features:
    return {
        name: JaggedTensor(
            values=change(feature.values()),
            weights=feature.weights_or_none(),
            lengths=feature.lengths_or_none(),
            offsets=feature.offsets_or_none(),
        )
        for name, feature in features.items()
    }


def _check_loaded(module: ZchManagedCollisionModule, incompatible_keys: object) -> None:
    module.validate_state()


def _mute(record: logging.LogRecord) -> bool:
    return False
