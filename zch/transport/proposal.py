"""A whole step, as one trainer proposes it to all shards."""

from typing import NamedTuple

import numpy as np

from zch.core.batch import Batch
from zch.core.change import Change, Kind
from zch.core.gradients import Gradients, merged
from zch.core.native import Counts, Float64s, Floats, Int32s
from zch.core.pooling import Sums
from zch.shard.interface import Step, TrainerRank, Version


class Proposal(NamedTuple):
    """Its arrays are those of a `Change`, for the whole batch."""

    kind: Kind
    batch: Batch
    values: Sums | None = None
    counts: Counts | None = None
    lr: Float64s | None = None
    momentum: Float64s | None = None
    state: Floats | None = None  # A line per ID. An assignment names one table.
    clock: int | None = None
    refusal: str = ""

    def routed(self, world_size: int) -> "Proposal":
        """After a resize, the same IDs belong to other shards."""
        batch = self.batch
        if world_size == batch.world_size:
            return self
        if self.values is None:
            return self._replace(batch=batch.routed(world_size))
        # One table's IDs go by bucket at every world size, so `state` keeps its order.
        whole = Gradients(batch, batch.counts if self.counts is None else self.counts, self.values)
        batch, counts, sums = merged([whole], batch.tables.tables, world_size)
        return self._replace(
            batch=batch, values=sums, counts=None if self.counts is None else counts
        )

    def parts(self, version: Version, trainer: TrainerRank) -> list[Step]:
        """By rank. Every shard gets one, even if it has no IDs."""
        kind, batch, values, counts, lr, momentum, state, clock, refusal = self
        state_dims: Int32s | None = None if state is None else np.array(state.shape[1:], np.int32)
        bounds, steps = batch.id_bounds(), []
        for rank, share in enumerate(batch.shares):
            own = slice(bounds[rank], bounds[rank + 1])
            change = Change(
                share,
                None if values is None else values.part(rank),
                None if counts is None else counts[own],
                lr,
                momentum,
                None if state is None else state[own].reshape(-1),
                state_dims,
            )
            steps.append(Step(kind, version, clock, change, trainer, refusal))
        return steps
