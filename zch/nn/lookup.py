"""A module's lookup, as one autograd node for all its features and tables."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from zch import tensors
from zch.client.client import check_lookup_size
from zch.core.batch import Batch
from zch.core.gradients import Gradients, merged
from zch.engine.tensor.copies import tensor_of
from zch.errors import InvalidInput
from zch.limits import MAX_IDS_PER_CALL
from zch.nn import anchors as marks
from zch.nn.bags import Inputs
from zch.nn.learned_weights import with_learned_weights
from zch.nn.pending import PendingGradients
from zch.nn.torch_internals import accumulating_inputs


class Fetched(NamedTuple):
    batch: Batch  # The handle that the update takes.
    outputs: list[torch.Tensor]  # By feature.
    pooled: tensors.Pooled
    rows: list[torch.Tensor]  # By rank: the distinct IDs', if the weights need gradients.

    def tensors(self) -> list[torch.Tensor]:
        return [*self.outputs, *self.rows, *self.pooled.kept()]


class Request:
    """All features of a batch, checked and copied. One call per worker gets their rows."""

    def __init__(self, pending: PendingGradients, inputs: Inputs) -> None:
        self.pending, self.inputs = pending, inputs
        self.device = tensors.working_device(inputs.devices)
        if inputs.bags.ids.size > MAX_IDS_PER_CALL:
            _check_table_sizes(inputs)
        self._batch = pending.client.batch(inputs.features.tables, inputs.bags)
        check_lookup_size(max(self._batch.native.bag_floats, self._batch.native.floats))

    def fetch(self) -> Fetched:
        inputs = self.inputs
        placing = tensors.is_host(self.device) and inputs.weights is None and not inputs.learned
        with self.pending.client.lookup(self._batch, placing=placing) as found:
            outputs, pooled = tensors.pool(found, inputs.weights, inputs.shapes, self.device)
            rows = [tensor_of(part, self.device) for part in found.rows()] if inputs.learned else []
        return Fetched(found.batch, outputs, pooled, rows)

    def embed(
        self, fetched: Fetched, anchors: Sequence[torch.Tensor], to_mark: Sequence[torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """An ID's gradients add up in the features' order.

        `anchors` are for autograd, and `to_mark` are those that the user sees between passes. Both
        go by the batch's tables, and they differ only under `fully_shard`.
        """
        outputs = _Lookup.apply(self, (fetched, to_mark), *anchors) if anchors else ()  # type: ignore[no-untyped-call]
        if self.inputs.learned:
            outputs = with_learned_weights(
                outputs, self.inputs.learned, fetched.batch, fetched.rows
            )
        outputs = list(outputs)
        for feature, nesting in self.inputs.nested.items():
            outputs[feature] = nesting.around(outputs[feature])
        return dict(zip(self.inputs.features.names, outputs, strict=True))


def _check_table_sizes(inputs: Inputs) -> None:
    sizes = collections.Counter[str]()
    bags = inputs.bags
    for table, size in zip(
        inputs.features.tables, (bags.stops - bags.starts).tolist(), strict=True
    ):
        sizes[table] += size
        if sizes[table] > MAX_IDS_PER_CALL:
            raise InvalidInput(
                f"{sizes[table]:,} IDs for table {table!r} exceed the limit of "
                f"{MAX_IDS_PER_CALL:,}; split the batch"
            )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        request: Request,
        found: tuple[Fetched, Sequence[torch.Tensor]],
        *anchors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        fetched, ctx.to_mark = found
        outputs, inputs = fetched.outputs, request.inputs
        ctx.pending, ctx.device, ctx.anchors = request.pending, request.device, anchors
        ctx.batch, ctx.pooled = fetched.batch, fetched.pooled
        ctx.order = request.pending.next_order()
        ctx.set_materialize_grads(False)  # A table whose outputs go unused takes no step.
        table_of = fetched.batch.tables.of_feature.tolist()
        # The dtype follows `model.to(dtype)`, for the next layer's sake. The rows stay float32.
        ctx.converts = {a.dtype for a in anchors} != {torch.float32} or not tensors.are_one(
            inputs.devices
        )
        if ctx.converts:
            places = zip(outputs, inputs.devices, table_of, strict=True)
            outputs = [out.to(device, anchors[table].dtype) for out, device, table in places]
        if not all(trained := ctx.needs_input_grad[2:]):
            frozen = [
                out for out, table in zip(outputs, table_of, strict=True) if not trained[table]
            ]
            ctx.mark_non_differentiable(*frozen)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        batch, pooled = ctx.batch, ctx.pooled
        tables, anchors, device = batch.tables, ctx.anchors, ctx.device
        used = {
            t for t, grad in zip(tables.of_feature.tolist(), given, strict=True) if grad is not None
        }
        wanted = [t in used and needed for t, needed in enumerate(ctx.needs_input_grad[2:])]
        trained = [t for t, yes in enumerate(accumulating_inputs(ctx, wanted)) if yes]
        overflows = []
        if trained:
            grads = _float32_gradients(given, batch, device, ctx.converts)
            sums = pooled.sums(grads).lasting()
            gradients = Gradients(batch, batch.native.counts, sums)
            if len(trained) < len(anchors):
                gradients = merged(
                    [gradients], [tables.tables[t] for t in trained], batch.world_size
                )
            ctx.pending.record(ctx.order, gradients, [ctx.to_mark[t] for t in trained], device)
            if not gradients.sums.finite:
                overflows = [tables.names.index(name) for name in gradients.not_finite()]
        else:  # Or the gradients below would hide that the user has dropped the last ones.
            ctx.pending.drop_zeroed()
        # An unused table's anchor gets one too, as autograd calls its hooks either way.
        return None, None, *marks.for_autograd(anchors, overflows)


def _float32_gradients(
    given: Sequence[torch.Tensor | None], batch: Batch, device: torch.device, converts: bool
) -> list[torch.Tensor]:
    """On the working device, with zeros for the outputs that went unused."""
    grads = [grad for grad in given if grad is not None]
    if len(grads) < len(given):
        grads = [
            torch.zeros(bags, dim, dtype=torch.float32, device=device) if grad is None else grad
            for grad, (bags, dim) in zip(given, batch.outputs(), strict=True)
        ]
    return [grad.to(device, torch.float32) for grad in grads] if converts else grads
