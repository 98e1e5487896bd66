"""On the host: from distinct IDs' rows to a row per bag, and the bags' gradients back to IDs.

Both directions are our own sums, whose order is fixed; torch's vary with its threads.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from zch.core.batch import HostBatch
from zch.core.native import Floats, Int32s, Int64s, core
from zch.core.rows import HostRows, Rows

_NO_WINNERS: Int32s = np.empty(0, np.int32)


class Pooled(NamedTuple):
    floats: list[Floats]  # Flat. By feature, or one for all that are side by side.
    # For the gradients of max pooling: the position that gave each float.
    winners: Int32s = _NO_WINNERS


def pool(batch: HostBatch, rows: list[Rows], weights: Floats | None = None) -> Pooled:
    """`rows` go by rank. `weights` has one for each of the caller's IDs."""
    size = batch.native.max_floats
    winners = np.empty(size, np.int32) if size else _NO_WINNERS
    return Pooled(batch.native.pool(rows, weights, winners), winners)


class SummedRows(NamedTuple):
    """What the gradients of one summed feature's per-sample weights need."""

    batch: HostBatch
    feature: int
    rows: Floats  # Of all the batch's distinct IDs.

    def weight_gradients(self, gradients: Floats) -> Floats:
        """For each of its IDs, that ID's row times its bag's gradient."""
        bags, feature = self.batch.bags, self.feature
        first, stop = int(bags.starts[feature]), int(bags.stops[feature])
        return self.batch.native.weight_gradients(feature, first, stop, self.rows, gradients)


def summed_rows(
    batch: HostBatch, rows: list[Rows], features: Iterable[int]
) -> dict[int, SummedRows]:
    """Of those features. `rows` go by rank, and are copied."""
    flat = np.concatenate([part.flat() for part in rows])
    return {feature: SummedRows(batch, feature, flat) for feature in features}


class Sums(Rows, Protocol):
    """A row for each distinct ID of a batch."""

    on_device: bool

    @property
    def finite(self) -> bool: ...

    def part(self, rank: int) -> Rows: ...

    def added_up(self) -> "Sums":
        """The same, with nothing left to compute."""

    def lasting(self) -> "Sums":
        """The same, apart from the arrays that they came from."""

    def divided(self, divisor: float) -> "Sums":
        """It may change these in place."""

    def sum_here(self, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> "Sums":
        """Other sums, made where these are. `where` has a (part, first float) per feature."""


class HostSums:
    on_device = False

    def __init__(self, batch: HostBatch, values: Floats, finite: bool) -> None:
        self.finite, self._batch, self._values = finite, batch, values
        self._bounds = batch.float_bounds()

    def flat(self) -> Floats:
        return self._values

    def part(self, rank: int) -> Rows:
        return HostRows(self._values[self._bounds[rank] : self._bounds[rank + 1]])

    def added_up(self) -> Sums:
        return self

    lasting = added_up

    def divided(self, divisor: float) -> Sums:
        core.divide(self._values, divisor)
        finite = core.all_finite(self._values) if divisor < 1 else self.finite
        return HostSums(self._batch, self._values, finite)

    def sum_here(self, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> Sums:
        return sum_parts(batch, parts, where).added_up()


class DeferredSums:
    """Sums that are not yet added up. The native optimizer adds each as it applies it.

    `gradients` has an array per feature, with a row per bag. They must not change while the sums
    are in use, unless those are `lasting`.
    """

    on_device = False

    def __init__(
        self,
        batch: HostBatch,
        gradients: Sequence[Floats],
        weights: Floats | None = None,
        winners: Int32s = _NO_WINNERS,
        where: Int64s | None = None,
    ) -> None:
        self._batch = batch
        self._terms: tuple[Any, ...] = gradients, where, weights, winners
        self._in_core: core.GradientSums | None = None
        self._added_up: HostSums | None = None
        self._is_divided = False

    def _native(self, copy: bool = False) -> core.GradientSums:
        """Made at first use, as only then is it known whether the gradients must be copied."""
        if self._in_core is None:
            gradients, where, weights, winners = self._terms
            batch = self._batch.native
            self._in_core = core.GradientSums(batch, gradients, where, weights, winners, copy)
            self._terms = ()  # After a copy, the caller's arrays can be freed.
        return self._in_core

    def lasting(self) -> Sums:
        """A copy in order is over twice as fast as a sum, which reads its terms at random."""
        batch = self._batch.native
        if self._in_core is not None or batch.bag_floats > 2 * batch.floats:
            return self.added_up()
        self._native(copy=True)
        return self

    @functools.cached_property
    def finite(self) -> bool:
        """Terms below 2⁴⁰ prove that no sum overflows. Larger ones are added up to see."""
        return self._native().are_moderate() or self.added_up().finite

    def flat(self) -> Floats:
        return self.added_up().flat()

    def part(self, rank: int) -> Rows:
        return (self._added_up or self._native()).part(rank)

    def added_up(self) -> HostSums:
        if self._added_up is None:
            self._added_up = HostSums(self._batch, *self._native().add_up())
        return self._added_up

    def divided(self, divisor: float) -> Sums:
        """One division can wait too, unless it could overflow."""
        if self._added_up or self._is_divided or divisor < 1:
            return self.added_up().divided(divisor)
        self._native().divide(divisor)
        self._is_divided = True
        return self

    def sum_here(self, batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> Sums:
        return sum_parts(batch, parts, where).added_up()


def sum_parts(batch: HostBatch, parts: Sequence[Rows], where: Int64s) -> Sums:
    return DeferredSums(batch, [part.flat() for part in parts], where=where)
