"""The trainers' parts are added in rank order, in whatever order they come."""

import itertools

import numpy as np
import pytest

import zch
from zch.core.change import Kind, TableChange, join_tables, split_tables
from zch.core.schema import Schema
from zch.shard.interface import Step, TrainerRank, Version
from zch.shard.merge import Merge, merge_parts

SCHEMA = Schema({"a": zch.Table("a", 3), "b": zch.Table("b", 32)}, 0)


def part_of(rank, seed=0, lr=0.1, scale=1.0):
    random, changes = np.random.default_rng([rank, seed]), {}
    for name in ["ab", "ba", "b", "ab"][rank]:
        ids = random.permutation(60)[:40]
        # Of very different sizes, so that another order gives other bits.
        shape = (40, SCHEMA.tables[name].dim)
        values = scale * random.standard_normal(shape) * 10.0 ** random.integers(-4, 1, shape)
        counts = random.choice(np.array([1, 2, 2**31], np.uint32), 40)
        changes[name] = TableChange(ids, values.astype(np.float32), counts, lr=lr)
    change = join_tables(Kind.UPDATE, changes, SCHEMA)
    return Step(Kind.UPDATE, Version(1, 1, 1), None, change, TrainerRank(rank, 4))


def by_id(*steps):
    """Each ID's mean gradient and total count."""
    sums = {}
    for step in steps:
        for name, change in split_tables(step.change, SCHEMA).items():
            for id_, row, count in zip(
                change.ids, change.values, change.counts.tolist(), strict=True
            ):
                before = sums.get((name, id_))
                sums[name, id_] = (before[0] + row, before[1] + count) if before else (row, count)
    parts = np.float32(len(steps))
    return {key: ((row / parts).tobytes(), min(n, 2**32 - 1)) for key, (row, n) in sums.items()}


def offer(merge, part):
    if merge.offer(part) is not None:
        merge.advance()


def test_every_order_of_arrival():
    parts = [part_of(rank) for rank in range(4)]
    assert by_id(*parts) != by_id(*reversed(parts))
    for order in itertools.permutations(parts):
        merge = Merge()
        for part in order[:3]:
            offer(merge, part)
        assert by_id(merge_parts(parts, SCHEMA, merge)) == by_id(*parts)


def test_it_begins_once_the_lower_ranks_have_come():
    merge, parts = Merge(), [part_of(rank) for rank in range(4)]
    floats = [part.change.share.floats for part in parts]
    assert [merge.offer(parts[rank]) for rank in (3, 1, 0)] == [None, None, sum(floats[:2])]
    merge.advance()
    assert merge.offer(parts[2]) == sum(floats[2:])


def test_a_part_that_was_replaced_leaves_no_trace():
    merge, parts = Merge(), [part_of(rank) for rank in range(4)]
    for part in (parts[0], part_of(1, seed=1, lr=0.5), *parts[1:]):
        offer(merge, part)
    assert by_id(merge_parts(parts, SCHEMA, merge)) == by_id(*parts)


def test_differing_rates_and_overflows_name_their_table():
    with pytest.raises(zch.InvalidInput, match=r"lr of table 'b': rank 0 has 0\.1 and rank 1 has"):
        merge_parts([part_of(0), part_of(2, lr=0.2)], SCHEMA)
    huge = part_of(2)
    huge.change.values.flat()[:] = 3e38
    with pytest.raises(zch.InvalidInput, match="table 'b': the trainers' gradients overflow"):
        merge_parts([part_of(0), huge, huge], SCHEMA)
