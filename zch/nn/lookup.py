"""A module's lookup, as one autograd node for all its features and tables."""

import collections
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from zch import tensor_pooling, tensors
from zch.core.batch import Bags, Batch, check_lookup_size
from zch.core.gradients import Gradients, merged
from zch.core.native import Bools
from zch.errors import InvalidInput
from zch.limits import MAX_IDS_PER_CALL
from zch.nn import anchors as marks
from zch.nn.bags import Inputs
from zch.nn.learned_weights import with_learned_weights
from zch.nn.pending import PendingGradients
from zch.nn.torch_internals import accumulating_inputs

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Fetched(NamedTuple):
    batch: Batch  # The handle that the update takes.
    outputs: list[torch.Tensor]  # By feature, or one for all that are side by side.
    pooled: tensor_pooling.Pooled

    def tensors(self) -> list[torch.Tensor]:
        return self.outputs


class Request:
    """All features of a batch, checked and copied. One call per worker gets their rows."""

    def __init__(self, pending: PendingGradients, inputs: Inputs) -> None:
        self.pending, self.inputs, client, bags = pending, inputs, pending.client, inputs.bags
        if isinstance(bags, Bags) and bags.ids.size > MAX_IDS_PER_CALL:
            _check_table_sizes(inputs.features.tables, bags)
        tables = client.session.select(inputs.features.tables)
        self._batch = tensors.batch_of(tables, bags, client.world_size)
        self.device = torch.device(self._batch.device)
        check_lookup_size(self._batch.lookup_floats)

    def fetch(self) -> Fetched:
        inputs = self.inputs
        with self.pending.client.lookup(self._batch, placing=inputs.weights is None) as found:
            outputs, pooled = tensor_pooling.pool(
                found, inputs.shapes, inputs.weights, inputs.learned
            )
        return Fetched(found.batch, outputs, pooled)

    def embed(
        self,
        fetched: Fetched,
        anchors: Sequence[torch.Tensor],
        to_mark: Sequence[torch.Tensor],
        count: bool,
    ) -> list[torch.Tensor]:
        """An ID's gradients add up in the features' order.

        `anchors` are for autograd, and `to_mark` are those that the user sees between passes. Both
        go by the batch's tables, and they differ only under `fully_shard`.
        """
        counted = self.inputs.features.counted(count)
        outputs = _Lookup.apply(self, (fetched, to_mark, counted), *anchors) if anchors else ()  # type: ignore[no-untyped-call]
        fetched.batch.after_lookup(any(map(_REQUIRES_GRAD, outputs)), counted)
        if self.inputs.learned:
            outputs = with_learned_weights(
                outputs, self.inputs.learned, fetched.batch, fetched.pooled.learned
            )
        outputs = list(outputs)
        for feature, nesting in self.inputs.nested.items():
            outputs[feature] = nesting.around(outputs[feature])
        return outputs


def _check_table_sizes(tables: Sequence[str], bags: Bags) -> None:
    sizes = collections.Counter[str]()
    for table, size in zip(tables, (bags.stops - bags.starts).tolist(), strict=True):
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
        found: tuple[Fetched, Sequence[torch.Tensor], Bools | None],
        *anchors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        fetched, ctx.to_mark, ctx.counted = found
        outputs, inputs = fetched.outputs, request.inputs
        ctx.pending, ctx.device, ctx.anchors = request.pending, request.device, anchors
        ctx.batch, ctx.pooled = fetched.batch, fetched.pooled
        ctx.order = request.pending.next_order()
        ctx.set_materialize_grads(False)  # A table whose outputs go unused takes no step.
        table_of = fetched.batch.tables.of_feature.tolist()
        # The dtype follows `model.to(dtype)`, for the next layer's sake. The rows stay float32.
        is_in_place = tensors.are_all_on(request.device, inputs.devices)
        ctx.converts = {a.dtype for a in anchors} != {torch.float32} or not is_in_place
        ctx.side_by_side = inputs.bags.side_by_side
        if ctx.converts:
            places = zip(outputs, inputs.devices, table_of, strict=not ctx.side_by_side)
            outputs = [out.to(device, anchors[table].dtype) for out, device, table in places]
        if not ctx.side_by_side and not all(trained := ctx.needs_input_grad[2:]):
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
        if ctx.side_by_side:
            dims = tables.feature_dims
            given = (None,) * len(dims) if given[0] is None else given[0].split(dims, 1)
        used = {
            t for t, grad in zip(tables.of_feature.tolist(), given, strict=True) if grad is not None
        }
        wanted = [t in used and needed for t, needed in enumerate(ctx.needs_input_grad[2:])]
        trained = [t for t, yes in enumerate(accumulating_inputs(ctx, wanted)) if yes]
        marked, overflows = {t: ctx.to_mark[t] for t in trained}, None
        if trained:
            grads = _float32_gradients(given, batch, device, ctx.converts)
            sums = pooled.sums(grads).lasting()
            gradients = Gradients(batch, batch.counts_in(ctx.counted), sums)
            if len(trained) < len(anchors):
                gradients = merged(
                    [gradients], [tables.tables[t] for t in trained], batch.world_size
                )
            overflows = ctx.pending.record(ctx.order, gradients, list(marked.values()), device)
            ctx.pending.client.transport.find_ahead(gradients.batch)
        else:  # Or the gradients below would hide that the user has dropped the last ones.
            ctx.pending.drop_zeroed()
        return None, None, *marks.for_autograd(anchors, marked, overflows)


def _float32_gradients(
    given: Sequence[torch.Tensor | None], batch: Batch, device: torch.device, converts: bool
) -> list[torch.Tensor]:
    """On the working device, with zeros for the outputs that went unused."""
    grads = [grad for grad in given if grad is not None]
    if len(grads) < len(given):
        zero = torch.zeros((), dtype=torch.float32, device=device)
        grads = [
            zero.expand(bags, dim) if grad is None else grad
            for grad, (bags, dim) in zip(given, batch.outputs(), strict=True)
        ]
    return [grad.to(device, torch.float32) for grad in grads] if converts else grads
