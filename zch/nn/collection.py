"""`EmbeddingCollection`: many features over shared tables, in one call per worker."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from zch.checks import show
from zch.core.native import Int64s
from zch.engine.tensor.streams import StreamFuture
from zch.errors import InvalidInput
from zch.nn.bags import Feature, Features, Inputs
from zch.nn.keyed_jagged import is_keyed_jagged, read_keyed_jagged
from zch.nn.lookup import Fetched, Request
from zch.nn.module import StoreModule
from zch.nn.one_by_one import Given, read_features
from zch.nn.torch_internals import eager, refuse_transforms
from zch.store import Store

_MOST_LAYOUTS_KEPT = 64


class Prefetched:
    """No tuple and no dataclass, so that DDP and FSDP pass it on untouched."""

    def __init__(
        self, features: Mapping[str, Feature], request: Request, rows: Future[Fetched]
    ) -> None:
        self.features, self.request = features, request
        self.rows: Future[Fetched] | None = rows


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
        # By the keys of an input: the features that it has, and which key each is.
        self._layouts: dict[tuple[str, ...], tuple[Features, Int64s]] = {}

    @eager
    def forward(self, inputs: Any) -> dict[str, torch.Tensor]:
        """`inputs` is a `KeyedJaggedTensor`, or a dict by feature.

        A dict's value is `ids`, `(ids, offsets)`, `(ids, offsets, per_sample_weights)` or a
        `JaggedTensor`. As for `torch.nn.EmbeddingBag`, offsets say where each bag starts, and are
        None for 2-D or nested IDs. A pooled feature gives a row per bag, any other a row per ID.

        `inputs` may also be what `prefetch` returned.
        """
        refuse_transforms(inputs)
        if not isinstance(inputs, Prefetched):
            return self._embed(lambda: self._read(inputs))
        if inputs.features != self._features or inputs.request.pending is not self._pending:
            raise InvalidInput(
                "the batch was prefetched for other features or another store; pass it to the "
                "collection whose prefetch() returned it"
            )
        rows, inputs.rows = inputs.rows, None
        if rows is None:  # The outputs are those very rows, which the caller may have changed.
            raise InvalidInput("this prefetched batch has been used; prefetch or pass it again")
        return self._outputs(inputs.request, rows.result())

    @eager
    def prefetch(self, inputs: Any) -> object:
        """Starts a batch's lookup on another thread. Pass the result to `forward` in its place.

        The rows are those of this moment, as with `Store.prefetch`.
        """
        refuse_transforms(inputs)
        request = self._request(lambda: self._read(inputs))
        rows: StreamFuture[Fetched] = StreamFuture([request.device])
        self._pending.client.in_background(lambda: rows.run(request.fetch, Fetched.tensors), rows)
        return Prefetched(self._features, request, rows)

    def _read(self, inputs: Any) -> Inputs:
        if isinstance(inputs, Mapping):
            features, _ = self._layout(inputs)
            parts = zip(features.labels, features.declared, features.names, strict=True)
            return read_features(
                features, [_given(what, f, inputs[name]) for what, f, name in parts]
            )
        if not is_keyed_jagged(inputs):
            raise InvalidInput(
                f"the input must be a dict or a KeyedJaggedTensor, not {type(inputs).__name__}"
            )
        return read_keyed_jagged(*self._layout(inputs.keys()), inputs)

    def _layout(self, keys: Iterable[str]) -> tuple[Features, Int64s]:
        if (layout := self._layouts.get(keys := tuple(keys))) is not None:
            return layout
        place = {key: at for at, key in enumerate(keys)}
        missing = [name for name in self._features if name not in place]
        # A batch may hold other keys, or only some features; both at once looks like a slip.
        if missing and (unknown := [name for name in place if name not in self._features]):
            raise InvalidInput(
                f"the input has {show(unknown)}, which are no features, and lacks {show(missing)}; "
                "check their spelling"
            )
        if len(self._layouts) >= _MOST_LAYOUTS_KEPT:
            self._layouts.clear()
        features = Features({n: f for n, f in self._features.items() if n in place})
        layout = self._layouts[keys] = (
            features,
            np.array([place[n] for n in features.names], np.int64),
        )
        return layout

    def extra_repr(self) -> str:
        return "\n".join(f"{name}: {feature}" for name, feature in self._features.items())


def _given(what: str, feature: Feature, value: Any) -> Given:
    if hasattr(value, "weights_or_none"):  # A JaggedTensor. TorchRec stays optional.
        refuse_transforms(value)  # torch.fx's stand-ins have every attribute.
        weights = value.weights_or_none() if feature.weighted else None
        # A KeyedJaggedTensor has weights for all its features or for none.
        if weights is not None and feature.pooling != "sum" and bool((weights == 1).all()):
            weights = None
        return Given(value.values(), value.offsets(), weights, True)
    if not isinstance(value, tuple):
        return Given(value)
    if not 1 <= len(value) <= 3:
        raise InvalidInput(
            f"{what}: a tuple is (ids, offsets, per_sample_weights); put IDs in a list"
        )
    return Given(*value)
