"""The gradients of per-sample weights.

Each table that has such weights gets a small autograd node after the lookup's. Within the lookup's
own node, a backward pass through any table would reach all weights, and free their graphs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from zch.core.batch import Batch
from zch.tensor_pooling import SummedRows


def with_learned_weights(
    outputs: Sequence[torch.Tensor],
    weights: Mapping[int, torch.Tensor],
    batch: Batch,
    summed: Mapping[int, SummedRows],
) -> list[torch.Tensor]:
    """The same values, which now depend on `weights`. Those and `summed` go by feature."""
    linked = list(outputs)
    by_table: dict[int, list[int]] = {}
    for feature, table in enumerate(batch.tables.of_feature.tolist()):
        by_table.setdefault(table, []).append(feature)
    for features in by_table.values():
        if learned := {at: f for at, f in enumerate(features) if f in weights}:
            parts = _Weighted.apply(  # type: ignore[no-untyped-call]
                {at: summed[f] for at, f in learned.items()},
                *[outputs[f] for f in features],
                *[weights[f] for f in learned.values()],
            )
            for feature, part in zip(features, parts, strict=True):
                linked[feature] = part
    return linked


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, summed: dict[int, SummedRows], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """`tensors` are one table's outputs, then the weights of the outputs in `summed`."""
        ctx.summed = summed
        # An input that is returned as it is becomes a view, which users could not change in place.
        return tuple(output.data for output in tensors[: -len(summed)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_weights = [rows.weight_gradients(grads[at]) for at, rows in ctx.summed.items()]
        return None, *grads, *of_weights
