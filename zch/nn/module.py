"""What all modules over a store share."""

from collections.abc import Iterable
from typing import Any

import torch

from zch.errors import InvalidInput
from zch.nn.bags import Inputs
from zch.nn.lookup import Fetched, Request
from zch.nn.pending import PendingGradients
from zch.nn.torch_internals import parameters_of
from zch.store import Store


class StoreModule(torch.nn.Module):
    """The rows stay in the store. A `state_dict` holds the step that it belongs with instead."""

    def __init__(self, store: Store, tables: Iterable[str]) -> None:
        super().__init__()
        self._pending = PendingGradients.of(store)
        anchors = {table: self._pending.anchor(table) for table in tables}
        # Numbered, as a table's name may hold a dot.
        self._anchor_names = {table: f"anchor{number}" for number, table in enumerate(anchors)}
        for table, anchor in anchors.items():
            self.register_parameter(self._anchor_names[table], anchor)

    def _embed(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        request = Request(self._pending, inputs)
        return self._outputs(request, request.fetch())

    def _outputs(self, request: Request, fetched: Fetched) -> dict[str, torch.Tensor]:
        names = map(self._anchor_names.__getitem__, fetched.batch.tables.names)
        return request.embed(fetched, parameters_of(self, names))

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
