"""From bags of IDs to output tensors, and their gradients back to the ledger.

Both directions are our own sums, whose order is fixed; torch's vary with its threads.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from zch.client import reads
from zch.core.arrays import Rows, gather, join_rows, sum_segments
from zch.core.batch import Batch, BatchOfBags, Gradients
from zch.core.native import Int32s
from zch.errors import InvalidInput
from zch.limits import MAX_IDS_PER_CALL
from zch.nn.bags import Bags
from zch.nn.ledger import PendingGradients
from zch.tensors import as_tensor, is_host, placed, upload


class _TableInput:
    """The bags of all features on one table, end to end, as segments to sum."""

    def __init__(self, bags: Sequence[Bags]) -> None:
        self.bags = bags
        self.device = bags[0].device  # Only distinct rows travel there.
        # A maximum is no sum: there each ID is a segment, and `_finish` compares them.
        starts = [
            np.arange(b.ids.size + 1) if b.feature.pooling == "max" else b.starts for b in bags
        ]
        self.segment_counts = [s.size - 1 for s in starts]
        size = sum(b.ids.size for b in bags)
        if size > MAX_IDS_PER_CALL:
            raise InvalidInput(
                f"{size:,} IDs exceed the limit of {MAX_IDS_PER_CALL:,}; split the batch"
            )
        self.lengths = np.concatenate([np.diff(s) for s in starts])
        self.starts: Int32s = np.concatenate([[0], self.lengths.cumsum()]).astype(np.int32)
        self.batch = Batch(np.concatenate([b.ids for b in bags]))

    def weights(self) -> torch.Tensor | None:
        if all(b.weights is None for b in self.bags):
            return None
        return torch.cat(
            [
                upload(
                    np.ones(b.ids.size, np.float32) if b.weights is None else b.weights, self.device
                )
                for b in self.bags
            ]
        )

    def segment_of_position(self) -> Int32s:
        return np.arange(self.lengths.size, dtype=np.int32).repeat(self.lengths)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchor: torch.Tensor,
        weights: torch.Tensor | None,
        table_input: _TableInput,
        rows: Rows,
        summed: bool,
        ledger: PendingGradients,
    ) -> tuple[torch.Tensor, ...]:
        ctx.table_input, ctx.ledger, ctx.ticket = table_input, ledger, ledger.ticket()
        rows = placed(rows, table_input.device)
        ctx.weights = None if weights is None else placed(weights, table_input.device)
        ctx.rows = rows if ctx.needs_input_grad[1] else None
        ctx.anchor = anchor
        inverse, starts = table_input.batch.inverse, table_input.starts
        out = rows if summed else sum_segments(rows, inverse, starts, ctx.weights)[0]
        # To torch these are separate tensors, not views, so users may change them in place.
        ends = np.cumsum(table_input.segment_counts)
        parts = [out[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]
        return tuple(as_tensor(part).data for part in parts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        table_input: _TableInput = ctx.table_input
        batch, segments = table_input.batch, table_input.segment_of_position()
        grads = join_rows([placed(grad, table_input.device) for grad in grad_outs])
        grad_anchor = grad_weights = None
        if ctx.needs_input_grad[0] and _accumulates(ctx):
            # A copy of the bags' gradients, if it is small, stands in for the sums until the step.
            defer = isinstance(grads, np.ndarray) and 4 * len(grads) <= batch.ids.size
            terms = grads.copy() if defer else grads
            gradients = Gradients.summed(batch, terms, segments, ctx.weights, defer)
            ctx.ledger.record(table_input.bags[0].feature.table, ctx.anchor, ctx.ticket, gradients)
        if ctx.needs_input_grad[0]:
            grad_anchor = torch.full_like(ctx.anchor, -0.0)
        if ctx.needs_input_grad[1]:
            products = gather(grads, segments) * batch.expand(ctx.rows)
            grad_weights = as_tensor(products.sum(1))
        return grad_anchor, grad_weights, None, None, None, None


def _accumulates(ctx: Any) -> bool:
    """False under `autograd.grad` and `backward(inputs=...)`, which must not touch the rows."""
    try:
        return bool(torch._C._will_engine_execute_node(ctx.next_functions[0][0]))
    except RuntimeError:  # It refuses to say for a leaf whose gradient `autograd.grad` returns.
        return False


class Request:
    """All features of a batch, checked and copied. One call per worker gets their rows."""

    def __init__(self, ledger: PendingGradients, bags: Mapping[str, Bags]) -> None:
        self.ledger, self._bags = ledger, bags
        self._names: dict[str, list[str]] = {}
        for name, one in bags.items():
            self._names.setdefault(one.feature.table, []).append(name)
        self._inputs = {
            table: _TableInput([bags[name] for name in names])
            for table, names in self._names.items()
        }
        reads.check_lookup_size(
            ledger.store._fleet,
            {table: max(i.lengths.size, i.batch.ids.size) for table, i in self._inputs.items()},
        )
        self._summed = reads.sums_bags(ledger.store._fleet) and all(
            one.weights is None and is_host(one.device) for one in bags.values()
        )

    def fetch(self) -> dict[str, Rows]:
        """A row per distinct ID or, where the store can make them, the segments' sums."""
        if self._summed:
            bags = {table: BatchOfBags(i.batch, i.starts) for table, i in self._inputs.items()}
            return reads.lookup_bags(self.ledger.store._fleet, bags)
        batches = {table: one.batch for table, one in self._inputs.items()}
        return reads.lookup_distinct(self.ledger.store._fleet, batches)

    @property
    def devices(self) -> list[torch.device]:
        return [one.device for one in self._inputs.values()]

    def embed(
        self, anchors: Mapping[str, torch.Tensor], rows: Mapping[str, Rows]
    ) -> dict[str, torch.Tensor]:
        """An ID's gradients add up in the order of the features."""
        outputs = {}
        for table, one in self._inputs.items():
            parts = _Pool.apply(
                anchors[table], one.weights(), one, rows[table], self._summed, self.ledger
            )  # type: ignore[no-untyped-call]
            for name, part in zip(self._names[table], parts, strict=True):
                outputs[name] = _finish(self._bags[name], part, anchors[table].dtype)
        return {name: outputs[name] for name in self._bags}


def _finish(bags: Bags, sums: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`dtype` follows `model.to(dtype)`, for the next layer's sake. The rows stay float32."""
    if bags.feature.pooling == "mean":
        sums = (
            sums
            / upload(np.maximum(np.diff(bags.starts), 1).astype(np.float32), sums.device)[:, None]
        )
    elif bags.feature.pooling == "max":
        sums = _maximum(sums, bags)
    return sums.reshape(*bags.shape, sums.shape[1]).to(bags.device, dtype)


def _maximum(rows: torch.Tensor, bags: Bags) -> torch.Tensor:
    """Each row is read once, so no sum's order is at stake."""
    if not len(rows):  # The sum of no rows is zeros, and keeps the graph whole for DDP.
        return rows.sum(0, keepdim=True).repeat(bags.starts.size - 1, 1)
    index, offsets = (
        torch.arange(len(rows), device=rows.device),
        upload(bags.starts[:-1], rows.device),
    )
    return torch.nn.functional.embedding_bag(index, rows, offsets, mode="max")
