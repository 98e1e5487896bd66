"""From all ranks' gradients for a shard to their mean, where they have arrived."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zch.core.change import Change
from zch.core.gradients import Gradients, merged_batch
from zch.core.schema import Schema
from zch.shard.interface import Step
from zch.shard.merge import agree_on_rates, overflowed_together
from zch.transport.collective.lane import Lane


class AllAtOnce(NamedTuple):
    """It has the bits of a worker's `Merge`, which takes the parts one by one as they come."""

    lane: Lane

    def averaged(self, parts: Sequence[Step], schema: Schema) -> Change:
        changes: list[Any] = [part.change for part in parts]
        per_table = [(change.share.tables, change.lr, change.momentum) for change in changes]
        numbers, lr, momentum = map(np.concatenate, zip(*per_table, strict=True))
        distinct, firsts, inverse = np.unique(numbers, return_index=True, return_inverse=True)
        disputed = (lr != lr[firsts[inverse]]) | (momentum != momentum[firsts[inverse]])
        if disputed.any():
            agree_on_rates(parts, int(numbers[disputed][0]), schema)

        tables, shares = schema.select_numbers(distinct), [[c.share] for c in changes]
        batch, counts, where = merged_batch(shares, [c.counts for c in changes], tables, 1)
        sums = self.lane.sum_parts(batch, [c.values for c in changes], where).divided(len(parts))
        for name in Gradients(batch, counts, sums).not_finite():
            raise overflowed_together(name)
        own = firsts[distinct.searchsorted(tables.numbers)]
        return Change(batch.shares[0], sums.part(0), counts, lr[own], momentum[own])
