"""A batch whose IDs are on a GPU. They come to the host only once someone asks for its shares."""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from zch.core.batch import Batch, HostBatch, Share
from zch.core.native import Counts
from zch.core.schema import TableSet
from zch.engine.cuda import structs
from zch.engine.cuda.bags import GpuBags, Listing
from zch.engine.cuda.dedupe import Deduplicated, deduplicate
from zch.engine.cuda.gpu import Gpu
from zch.engine.tensor.copies import Download
from zch.errors import InvalidInput, warn

# Of lookups that no step will follow: whether their input was invalid, and how to tell why.
_Unchecked: TypeAlias = collections.deque[tuple[Download, Callable[[], object]]]
_unchecked = collections.defaultdict[Gpu, _Unchecked](collections.deque)


class _OnHost(NamedTuple):
    shares: list[Share]
    counts: Counts


class GpuBatch(Batch):
    def __init__(self, tables: TableSet, bags: GpuBags, world_size: int) -> None:
        super().__init__(tables, world_size, str(bags.gpu.device))
        self.bags, self.gpu = bags, bags.gpu
        self.listing = Listing(bags, tables.of_feature, tables.dims)
        self._copy: Download | None = None

    @staticmethod
    def like(batch: HostBatch, gpu: Gpu) -> "GpuBatch":
        """Of the same unpooled IDs. Its order is the host's, so it need copy nothing back."""
        ids, starts, stops, *_ = batch.bags
        with gpu.turn():
            bags = GpuBags.unpooled(gpu, gpu.upload(ids), starts, stops - starts)
        twin = GpuBatch(batch.tables, bags, batch.world_size)
        twin._on_host = _OnHost(batch.shares, batch.counts)
        return twin

    def remade(self, tables: TableSet, world_size: int) -> Self:
        return type(self)(tables, self.bags, world_size)

    @property
    def shares(self) -> list[Share]:
        return self._on_host.shares

    @property
    def counts(self) -> Counts:
        return self._on_host.counts

    @property
    def lookup_floats(self) -> int:
        return int(self.listing.floats.sum())

    def outputs(self) -> list[list[int]]:
        features = self.listing.features
        lines: list[list[int]] = np.column_stack([features["bags"], features["dim"]]).tolist()
        return lines

    @functools.cached_property
    def deduplicated(self) -> Deduplicated:
        return deduplicate(self.listing, len(self.tables.tables), self.world_size)

    def upload_layout(self) -> structs.Layout:
        """Of the distinct IDs' rows."""
        sizes = np.concatenate([share.sizes for share in self.shares])
        return self.gpu.upload_layout(sizes, self.tables.dims)

    def after_lookup(self, for_step: bool) -> None:
        """A step's IDs set out for the host now, beside the dense model."""
        if for_step:
            self._begin_copy()
        elif self.bags.may_be_invalid and self._copy is None:
            with self.gpu.turn():
                _warn_of_invalid_input(unchecked := _unchecked[self.gpu])
                unchecked.append((Download(self.listing.bags.invalid), self.bags.check_on_host))

    def _begin_copy(self) -> Download:
        if self._copy is None:
            distinct, _, bounds = self.deduplicated
            with self.gpu.turn():
                invalid = self.listing.bags.invalid
                self._copy = Download(invalid, bounds, distinct.ids, distinct.starts)
        return self._copy

    @functools.cached_property
    def _on_host(self) -> _OnHost:
        """The host's one wait for this batch."""
        invalid, bounds, ids, starts = self._begin_copy().arrays()
        if invalid[0]:
            _refuse(self.bags.check_on_host)
        tables, sizes = self.tables, np.diff(bounds).reshape(self.world_size, -1)
        ranges = itertools.pairwise(bounds[:: sizes.shape[1]].tolist())
        shares = [
            Share(tables.numbers, tables.dims, own, ids[start:stop])
            for own, (start, stop) in zip(sizes, ranges, strict=True)
        ]
        return _OnHost(shares, np.diff(starts[: bounds[-1] + 1]).view(np.uint32))


def _refuse(check_on_host: Callable[[], object]) -> NoReturn:
    check_on_host()
    raise InvalidInput(
        "a lookup's offsets, lengths or weights did not fit its IDs, and have changed since; or a "
        "KeyedJaggedTensor's length_per_key does not fit its lengths"
    )


def _warn_of_invalid_input(unchecked: _Unchecked) -> None:
    """To raise would fail a later lookup, whose own input may be sound."""
    while unchecked and unchecked[0][0].is_done():
        copy, check_on_host = unchecked.popleft()
        try:
            if copy.arrays()[0][0]:
                _refuse(check_on_host)
        except InvalidInput as error:
            warn(f"an earlier lookup on a GPU gave NaN, as its input was invalid: {error}")
