"""torch's nested tensors of the jagged layout: lists of IDs of different lengths, end to end."""

from typing import Any, NamedTuple

import torch

from zch.errors import InvalidInput


class Nesting(NamedTuple):
    offsets: torch.Tensor  # Where each list starts, and where the last ends.

    def around(self, values: torch.Tensor) -> torch.Tensor:
        """With the input's very offsets, so that torch takes the two for one shape."""
        lengths = self.offsets.diff().tolist()
        return torch.nested.nested_tensor_from_jagged(
            values,
            self.offsets,
            min_seqlen=min(lengths, default=0),
            max_seqlen=max(lengths, default=0),
        )


def is_nested(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_nested


def unnested(what: str, nested: Any) -> tuple[torch.Tensor, Nesting]:
    """All lists' values, end to end."""
    if nested.layout != torch.jagged or not isinstance(nested.shape[1], torch.SymInt):
        raise InvalidInput(
            f"{what}: a nested tensor must be ragged in its second axis; make it with "
            "torch.nested.nested_tensor(lists, layout=torch.jagged)"
        )
    if nested.lengths() is not None:  # `narrow` leaves values between the lists, which are no IDs.
        nested = torch.nested.as_nested_tensor(list(nested.unbind()), layout=torch.jagged)
    return nested.values(), Nesting(nested.offsets())
