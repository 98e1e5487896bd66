"""`EmbeddingCollection`: many features over shared tables, in one call per worker."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from zch.checks import show
from zch.core.native import Int64s
from zch.engine.tensor.streams import StreamFuture
from zch.errors import InvalidInput
from zch.nn.bags import Feature, Features, Inputs, names_among
from zch.nn.frozen.freezer import Freezer
from zch.nn.frozen.modules import FrozenCollection
from zch.nn.keyed_jagged import check_is_full_batch, read_keyed_jagged
from zch.nn.lookup import Fetched, Request
from zch.nn.module import StoreModule
from zch.nn.one_by_one import Given, given_of, is_jagged, read_features
from zch.nn.torch_internals import eager, refuse_transforms
from zch.store import Store

_MOST_LAYOUTS_KEPT = 64

R = TypeVar("R")


class Prefetched:
    """No tuple and no dataclass, so that DDP and FSDP pass it on untouched."""

    def __init__(
        self, features: Mapping[str, Feature], inputs: Any, request: Request, rows: Future[Fetched]
    ) -> None:
        self.features, self.inputs, self.request = features, inputs, request
        self.rows: Future[Fetched] | None = rows


class Collection(StoreModule, Generic[R]):
    """Reads all features of a batch at once. Each kind has its own form of input and result."""

    def __init__(self, store: Store, features: Mapping[str, Feature]) -> None:
        super().__init__(store, (feature.table for feature in features.values()))
        self._features = features

    def _read(self, inputs: Any) -> Inputs:
        raise NotImplementedError

    def _result(self, inputs: Any, read: Inputs, outputs: list[torch.Tensor]) -> R:
        raise NotImplementedError

    @eager
    def forward(self, inputs: Any, count: bool = True) -> R:
        """`inputs` is a batch, or what `prefetch` returned for one.

        With `count=False`, all its features are as if they were declared so.
        """
        refuse_transforms(inputs)
        if isinstance(inputs, Prefetched):
            request, fetched, inputs = inputs.request, self._take_rows(inputs), inputs.inputs
        else:
            request = self._request(lambda: self._read(inputs))
            fetched = request.fetch()
        return self._result(inputs, request.inputs, self._outputs(request, fetched, count))

    def _take_rows(self, ahead: Prefetched) -> Fetched:
        if ahead.features != self._features or ahead.request.pending is not self._pending:
            raise InvalidInput(
                "the batch was prefetched for other features or another store; pass it to the "
                "collection whose prefetch() returned it"
            )
        rows, ahead.rows = ahead.rows, None
        if rows is None:  # The outputs are those very rows, which the caller may have changed.
            raise InvalidInput("this prefetched batch has been used; prefetch or pass it again")
        return rows.result()

    @eager
    def prefetch(self, inputs: Any) -> object:
        """Starts a batch's lookup on another thread. Pass the result to `forward` in its place.

        The rows are those of this moment, as with `Store.prefetch`.
        """
        refuse_transforms(inputs)
        request = self._request(lambda: self._read(inputs))
        rows: StreamFuture[Fetched] = StreamFuture([request.device])
        self._pending.client.in_background(lambda: rows.run(request.fetch, Fetched.tensors), rows)
        return Prefetched(self._features, inputs, request, rows)

    def extra_repr(self) -> str:
        return "\n".join(f"{name}: {feature}" for name, feature in self._features.items())


class EmbeddingCollection(Collection[dict[str, torch.Tensor]]):
    """Reads all features of a batch at once, and returns a tensor for each.

    A batch is a `KeyedJaggedTensor`, or a dict by feature. A dict's value is `ids`,
    `(ids, offsets)`, `(ids, offsets, per_sample_weights)` or a `JaggedTensor`. As for
    `torch.nn.EmbeddingBag`, offsets say where each bag starts, and are None for 2-D or nested IDs.
    A pooled feature gives a row per bag, any other a row per ID.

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
        super().__init__(store, declared)
        # By the keys of an input: the features that it has, and which key each is.
        self._layouts: dict[tuple[str, ...], tuple[Features, Int64s]] = {}

    def _result(
        self, inputs: Any, read: Inputs, outputs: list[torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        return dict(zip(read.features.names, outputs, strict=True))

    def _frozen(self, freezer: Freezer) -> torch.nn.Module:
        features = freezer.features(self._pending.store, list(self._features.values()))
        return FrozenCollection(list(self._features), features)

    def _read(self, inputs: Any) -> Inputs:
        if isinstance(inputs, Mapping):
            features, _ = self._layout(inputs)
            parts = zip(features.labels, features.declared, features.names, strict=True)
            return read_features(
                features, [_given(what, f, inputs[name]) for what, f, name in parts]
            )
        check_is_full_batch(inputs)
        return read_keyed_jagged(*self._layout(inputs.keys()), inputs)

    def _layout(self, keys: Iterable[str]) -> tuple[Features, Int64s]:
        if (layout := self._layouts.get(keys := tuple(keys))) is not None:
            return layout
        place = {key: at for at, key in enumerate(keys)}
        names = names_among(place, self._features)
        if len(self._layouts) >= _MOST_LAYOUTS_KEPT:
            self._layouts.clear()
        features = Features({name: self._features[name] for name in names})
        layout = self._layouts[keys] = (
            features,
            np.array([place[n] for n in features.names], np.int64),
        )
        return layout


def _given(what: str, feature: Feature, value: Any) -> Given:
    if not is_jagged(value):
        return given_of(what, feature, value)
    refuse_transforms(value)  # torch.fx's stand-ins have every attribute.
    given = given_of(what, feature, value)
    # A KeyedJaggedTensor has weights for all its features or for none.
    if given.weights is not None and feature.pooling != "sum" and bool((given.weights == 1).all()):
        return given._replace(weights=None)
    return given
