"""What all modules over a store share."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from zch.core.tracing import untraceable
from zch.errors import InvalidInput
from zch.nn.bags import Inputs
from zch.nn.frozen.freezer import Freezer
from zch.nn.lookup import Fetched, Request
from zch.nn.pending import PendingGradients
from zch.nn.torch_internals import parameters_of
from zch.store import Store
from zch.tensors import sharded_among

_ANCHOR_NAME = re.compile(r"anchor\d+")


class Freezable:
    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        """What stands in its place after `zch.freeze`."""
        raise NotImplementedError


class StoreModule(torch.nn.Module, Freezable):
    """The rows stay in the store. A `state_dict` holds the step that it belongs with instead."""

    def __init__(self, store: Store, tables: Iterable[str]) -> None:
        super().__init__()
        self._pending = PendingGradients.of(store)
        anchors = {table: self._pending.anchor(table) for table in tables}
        # Numbered, as a table's name may hold a dot.
        self._anchor_names = {table: f"anchor{number}" for number, table in enumerate(anchors)}
        self._anchor_tables = {name: table for table, name in self._anchor_names.items()}
        self._sharded: dict[str, torch.Tensor] = {}  # By table.
        for table, anchor in anchors.items():
            self.register_parameter(self._anchor_names[table], anchor)

    def __setattr__(self, name: str, value: Any) -> None:
        """This is how we hear of `fully_shard`.

        It replaces each anchor with a DTensor, which optimizers and `zero_grad` then act on. For
        the length of a pass it swaps in a plain copy, whose memory it frees afterwards.
        """
        super().__setattr__(name, value)
        if sharded_among([value])[0] and (table := self._anchor_tables.get(name)):
            known = self._sharded.get(table)
            # With `reshard_after_forward=N`, a DTensor on another mesh stands in between passes.
            if known is None or (value is not known and value.device_mesh == known.device_mesh):  # type: ignore[attr-defined]
                self._sharded[table] = value
                self._pending.adopt_sharded(table, value, known)

    def __prepare_scriptable__(self) -> NoReturn:
        raise untraceable("torch.jit.script")

    def _store_and_anchors(self) -> tuple[Store, dict[str, torch.Tensor]]:
        anchors = parameters_of(self, self._anchor_tables)
        return self._pending.store, dict(zip(self._anchor_names, anchors, strict=True))

    def _request(self, read: Callable[[], Inputs]) -> Request:
        with self._pending.client.checking_lookup():
            return Request(self._pending, read())

    def _outputs(self, request: Request, fetched: Fetched, count: bool) -> list[torch.Tensor]:
        tables = fetched.batch.tables.names
        self._pending.read_tables.update(tables)
        anchors = parameters_of(self, map(self._anchor_names.__getitem__, tables))
        return request.embed(fetched, anchors, list(map(self._sharded.get, tables, anchors)), count)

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
        """Anchors hold nothing, so a state from before a feature came or went still loads."""
        missing: list[str] = []
        unexpected: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected, error_msgs
        )
        if f"{prefix}anchor0" in missing:  # The whole module is new, so it has no step either.
            missing = [key for key in missing if key != f"{prefix}_extra_state"]
        for keys, own in ((missing_keys, missing), (unexpected_keys, unexpected)):
            keys += [key for key in own if not _ANCHOR_NAME.fullmatch(key, len(prefix))]
        if not self._sharded:
            self._pending.adopt(self._store_and_anchors()[1])

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self._pending.store.step, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if (saved := int(state)) != (step := self._pending.store.step):
            raise InvalidInput(
                f"this state_dict belongs with the store's step {saved}, but the store is at step "
                f"{step}. A state_dict holds no rows: keep both with store.save(path, extra="
                '{"model": model.state_dict()}), and call store.restore(path) first. To load only '
                'the dense weights, leave out the "_extra_state" keys and pass strict=False'
            )


def anchors_by_store(model: torch.nn.Module) -> dict[Store, dict[str, torch.Tensor]]:
    """The stores that a model reads, each with the anchors of the tables that it reads there."""
    found: dict[Store, dict[str, torch.Tensor]] = {}
    for module in model.modules():
        if isinstance(module, StoreModule):
            store, anchors = module._store_and_anchors()
            found.setdefault(store, {}).update(anchors)
    return found
