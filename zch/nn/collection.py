"""`EmbeddingCollection`: many features over shared tables, in one call per worker."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import torch

from zch.checks import show
from zch.core.arrays import Rows
from zch.errors import InvalidInput
from zch.nn.bags import Bags, Feature, read_bags
from zch.nn.module import StoreModule
from zch.nn.pooling import Request
from zch.store import Store


class Prefetched:
    """No tuple and no dataclass, so that DDP and FSDP pass it on untouched."""

    def __init__(
        self, features: Mapping[str, Feature], request: Request, rows: Future[dict[str, Rows]]
    ) -> None:
        self.features, self.request = features, request
        self.rows: Future[dict[str, Rows]] | None = rows


class EmbeddingCollection(StoreModule):
    """Reads all features of a batch at once, and returns a tensor for each.

    Args:
        features: Each feature's `zch.Feature`, or its table's name for a row per ID.
    """

    def __init__(self, store: Store, features: Mapping[str, str | Feature]) -> None:
        if not isinstance(features, Mapping) or not features:
            raise InvalidInput(
                'features must be a dict such as {"history": zch.Feature("item", pooling="sum")}, '
                f"not {show(features)}"
            )
        declared = {n: f if isinstance(f, Feature) else Feature(f) for n, f in features.items()}
        super().__init__(store, (feature.table for feature in declared.values()))
        self._features = declared

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, inputs: Any) -> dict[str, torch.Tensor]:
        """`inputs` is a `KeyedJaggedTensor`, or a dict by feature.

        A dict's value is `ids`, `(ids, offsets)`, `(ids, offsets, per_sample_weights)` or a
        `JaggedTensor`. As for `torch.nn.EmbeddingBag`, offsets say where each bag starts, and are
        None for 2-D IDs. A pooled feature gives a row per bag, and any other a row per ID.

        `inputs` may also be what `prefetch` returned.
        """
        if not isinstance(inputs, Prefetched):
            return self._embed(self._bags(inputs))
        if inputs.features != self._features or inputs.request.ledger is not self._ledger:
            raise InvalidInput(
                "the batch was prefetched for other features or another store; pass it to the "
                "collection whose prefetch() returned it"
            )
        rows, inputs.rows = inputs.rows, None
        if rows is None:  # The outputs may be those very rows, which the caller may have changed.
            raise InvalidInput("this prefetched batch has been used; prefetch or pass it again")
        return inputs.request.embed(self._anchors(), rows.result())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, inputs: Any) -> object:
        """Starts a batch's lookup on another thread. Pass the result to `forward` in its place.

        The rows are those of this moment, as with `Store.prefetch`.
        """
        request = Request(self._ledger, self._bags(inputs))
        rows = self._ledger.store._in_background(request.fetch, request.devices)
        return Prefetched(self._features, request, rows)

    def _bags(self, inputs: Any) -> dict[str, Bags]:
        if not isinstance(inputs, Mapping):
            if not hasattr(inputs, "length_per_key"):
                raise InvalidInput(
                    f"the input must be a dict or a KeyedJaggedTensor, not {type(inputs).__name__}"
                )
            if inputs.inverse_indices_or_none() is not None:
                raise InvalidInput(
                    "a KeyedJaggedTensor with inverse_indices is not supported; pass the full batch"
                )
            inputs = inputs.to_dict()
        missing = [name for name in self._features if name not in inputs]
        # A batch may hold other keys, or only some features; both at once looks like a slip.
        if missing and (unknown := [name for name in inputs if name not in self._features]):
            raise InvalidInput(
                f"the input has {show(unknown)}, which are no features, and lacks {show(missing)}; "
                "check their spelling"
            )
        return {
            name: _bags_of(f"feature {name!r}", feature, inputs[name])
            for name, feature in self._features.items()
            if name in inputs
        }

    def extra_repr(self) -> str:
        return "\n".join(f"{name}: {feature}" for name, feature in self._features.items())


def _bags_of(what: str, feature: Feature, value: Any) -> Bags:
    if hasattr(value, "weights_or_none"):  # A JaggedTensor. TorchRec stays optional.
        weights = value.weights_or_none()
        # A KeyedJaggedTensor has weights for all its features or for none.
        if weights is not None and feature.pooling != "sum" and bool((weights == 1).all()):
            weights = None
        return read_bags(what, feature, value.values(), value.offsets(), weights, True)
    if not isinstance(value, tuple):
        return read_bags(what, feature, value)
    if not 1 <= len(value) <= 3:
        raise InvalidInput(
            f"{what}: a tuple is (ids, offsets, per_sample_weights); put IDs in a list"
        )
    return read_bags(what, feature, *value)
