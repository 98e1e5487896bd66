"""What all modules over a store share."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from zch.errors import InvalidInput
from zch.nn.bags import Bags
from zch.nn.ledger import PendingGradients
from zch.nn.pooling import Request
from zch.store import Store


class StoreModule(torch.nn.Module):
    """The rows stay in the store. A `state_dict` holds the step that it belongs with instead."""

    def __init__(self, store: Store, tables: Iterable[str]) -> None:
        super().__init__()
        self._ledger = PendingGradients.of(store)
        anchors = {table: self._ledger.anchor(table) for table in tables}
        self._tables = list(anchors)
        # Numbered, as a table's name may hold a dot.
        for number, anchor in enumerate(anchors.values()):
            self.register_parameter(f"anchor{number}", anchor)

    def _embed(self, bags: Mapping[str, Bags]) -> dict[str, torch.Tensor]:
        request = Request(self._ledger, bags)
        return request.embed(self._anchors(), request.fetch())

    def _anchors(self) -> dict[str, torch.Tensor]:
        return {table: getattr(self, f"anchor{n}") for n, table in enumerate(self._tables)}

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self._ledger.store.step, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if (saved := int(state)) != (step := self._ledger.store.step):
            raise InvalidInput(
                f"this state_dict belongs with the store's step {saved}, but the store is at step "
                f"{step}. A state_dict holds no rows: keep both with store.save(path, extra="
                '{"model": model.state_dict()}), and call store.restore(path) first. To load only '
                'the dense weights, leave out the "_extra_state" keys and pass strict=False'
            )
