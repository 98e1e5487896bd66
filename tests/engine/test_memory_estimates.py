"""What `Placement` expects an engine to take is near what the engine then counts."""

import numpy as np
import pytest

import zch
from zch.core.change import Kind, TableChange, join_tables
from zch.core.records import Size
from zch.core.routing import buckets_of
from zch.core.schema import Schema
from zch.engine.memory import EngineMemory, ExpectedTable
from zch.engine.placement import Placement

TABLE = zch.Table("t", 6)


def estimate(table, size, buckets=768, **placement):
    expected = ExpectedTable(table, size, overflows=False, pending_overflows=False)
    return Placement(**placement).estimate_memory([expected], buckets, 0, 2**30)


def counted(table, count, buckets):
    engine, schema = Placement().new_engine(range(buckets), None), Schema({"t": table}, 0)
    engine.declare(schema)
    ids = np.arange(2 * (count + 10) * 768 // buckets)
    ids = ids[buckets_of(ids) < buckets][:count]
    for step, part in enumerate(np.array_split(ids, 20), 1):
        gradients, counts = np.ones((part.size, 6), np.float32), np.ones(part.size, np.uint32)
        change = join_tables(Kind.UPDATE, {"t": TableChange(part, gradients, counts, lr=1)}, schema)
        engine.commit(engine.prepare(Kind.UPDATE, change, step, step))
    return engine.memory


@pytest.mark.parametrize(
    ("count", "buckets"), [(0, 768), (1, 768), (1, 8), (500, 768), (500, 8), (50_000, 768)]
)
@pytest.mark.parametrize("min_count", [1, 2])
def test_small_and_large_tables(count, buckets, min_count):
    table = zch.Table("t", 6, min_count=min_count)
    size = Size(count, 0) if min_count == 1 else Size(0, count)
    assert sum(estimate(table, size, buckets)) == pytest.approx(
        counted(table, count, buckets), rel=0.06
    )


@pytest.mark.parametrize(
    ("serve_dtype", "row_bytes"), [(None, 28), ("float32", 24), ("bfloat16", 12), ("int8", 12)]
)
def test_a_replica_keeps_weights_alone(serve_dtype, row_bytes):
    assert (
        estimate(TABLE, Size(100, 0), serve_dtype=serve_dtype).rows == 125 * row_bytes
    )  # With the quarter that a small array has beside its rows.


def test_a_tensor_engine_takes_whole_pages_and_room_to_grow():
    native, on_gpu = (
        estimate(TABLE, Size(100, 0), **placement)
        for placement in ({}, {"device": "cuda", "backend": "auto"})
    )
    assert on_gpu == EngineMemory(rows=128 * 28, index=native.index, workspace=144 * 28)
