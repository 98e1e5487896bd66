"""A batch whose IDs are on a GPU. They come to the host only once someone asks for its shares."""

import collections
import itertools
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from zch.core.batch import Batch, HostBatch, Share
from zch.core.native import Bools, Counts
from zch.core.schema import TableSet
from zch.engine.cuda import structs
from zch.engine.cuda.bags import GpuBags, Listing
from zch.engine.cuda.dedupe import Deduplicated, count_in_features, deduplicate
from zch.engine.cuda.gpu import Gpu
from zch.engine.tensor.copies import Download
from zch.errors import InvalidInput, warn

# Of lookups whose input no one has refused: a copy that begins with whether it was invalid, and how
# to tell why. Use it within the GPU's turn.
_Unchecked: TypeAlias = dict[Download, Callable[[], object]]
_unchecked = collections.defaultdict[Gpu, _Unchecked](dict)


class _OnHost(NamedTuple):
    shares: list[Share]
    counts: Counts


class GpuBatch(Batch):
    def __init__(self, tables: TableSet, bags: GpuBags, world_size: int) -> None:
        super().__init__(tables, world_size, str(bags.gpu.device))
        self.bags, self.gpu = bags, bags.gpu
        self.listing = Listing(bags, tables.of_feature, tables.dims)
        # No `cached_property`: on Python 3.11 all instances share its lock, and it would be taken
        # both before and within a turn.
        self._deduplicated: Deduplicated | None = None
        self._copy: Download | None = None
        self._arrived: _OnHost | None = None
        self._partial_counts: dict[bytes, Download] = {}  # By the features that they count.

    @staticmethod
    def like(batch: HostBatch, gpu: Gpu) -> "GpuBatch":
        """Of the same unpooled IDs. Its order is the host's, so it need copy nothing back."""
        ids, starts, stops, *_ = batch.bags
        with gpu.turn():
            bags = GpuBags.unpooled(gpu, gpu.upload(ids), starts, stops - starts)
        twin = GpuBatch(batch.tables, bags, batch.world_size)
        twin._arrived = _OnHost(batch.shares, batch.counts)
        return twin

    def remade(self, tables: TableSet, world_size: int) -> Self:
        return type(self)(tables, self.bags, world_size)

    @property
    def shares(self) -> list[Share]:
        return (self._arrived or self._wait_for_copy()).shares

    @property
    def counts(self) -> Counts:
        return (self._arrived or self._wait_for_copy()).counts

    def counts_in(self, features: Bools | None) -> Counts:
        if features is None:
            return self.counts
        (counts,) = self._begin_counting(features).arrays()
        return counts[: self.counts.size].view(np.uint32)

    def _begin_counting(self, features: Bools) -> Download:
        if (key := features.tobytes()) not in self._partial_counts:
            with self.gpu.turn():
                counts = count_in_features(self.listing, self.deduplicated.distinct, features)
                self._partial_counts[key] = Download(counts)
        return self._partial_counts[key]

    @property
    def lookup_floats(self) -> int:
        return int(self.listing.floats.sum())

    def outputs(self) -> list[list[int]]:
        features = self.listing.features
        lines: list[list[int]] = np.column_stack([features["bags"], features["dim"]]).tolist()
        return lines

    @property
    def deduplicated(self) -> Deduplicated:
        if self._deduplicated is None:
            self._deduplicated = deduplicate(self.listing, len(self.tables.tables), self.world_size)
        return self._deduplicated

    def upload_layout(self) -> structs.Layout:
        """Of the distinct IDs' rows."""
        sizes = np.concatenate([share.sizes for share in self.shares])
        return self.gpu.upload_layout(sizes, self.tables.dims)

    def after_lookup(self, for_step: bool, counted: Bools | None = None) -> None:
        """A step's IDs set out for the host now, beside the dense model."""
        if for_step and counted is not None:
            self._begin_counting(counted)
        if self._arrived is not None:
            return
        with self.gpu.turn():
            _warn_of_invalid_input(unchecked := _unchecked[self.gpu])
            copy = self._begin_copy() if for_step else None
            if self.bags.may_be_invalid:
                unchecked[copy or Download(self.listing.bags.invalid)] = self.bags.check_on_host

    def _begin_copy(self) -> Download:
        if self._copy is None:
            distinct, _, bounds = self.deduplicated
            with self.gpu.turn():
                invalid = self.listing.bags.invalid
                self._copy = Download(invalid, bounds, distinct.ids, distinct.starts)
        return self._copy

    def _wait_for_copy(self) -> _OnHost:
        """The host's one wait for this batch."""
        invalid, bounds, ids, starts = (copy := self._begin_copy()).arrays()
        with self.gpu.turn():
            _unchecked[self.gpu].pop(copy, None)
        if invalid[0]:
            _refuse(self.bags.check_on_host)
        tables, sizes = self.tables, np.diff(bounds).reshape(self.world_size, -1)
        ranges = itertools.pairwise(bounds[:: sizes.shape[1]].tolist())
        shares = [
            Share(tables.numbers, tables.dims, own, ids[start:stop])
            for own, (start, stop) in zip(sizes, ranges, strict=True)
        ]
        self._arrived = _OnHost(shares, np.diff(starts[: bounds[-1] + 1]).view(np.uint32))
        return self._arrived


def _refuse(check_on_host: Callable[[], object]) -> NoReturn:
    check_on_host()
    raise InvalidInput(
        "a lookup's offsets, lengths or weights did not fit its IDs, and have changed since; or a "
        "KeyedJaggedTensor's length_per_key does not fit its lengths"
    )


def _warn_of_invalid_input(unchecked: _Unchecked) -> None:
    """To raise would fail a later lookup, whose own input may be sound."""
    for copy in list(itertools.takewhile(Download.is_done, unchecked)):
        check_on_host = unchecked.pop(copy)
        try:
            if copy.arrays()[0][0]:
                _refuse(check_on_host)
        except InvalidInput as error:
            warn(f"an earlier lookup on a GPU gave NaN, as its input was invalid: {error}")
