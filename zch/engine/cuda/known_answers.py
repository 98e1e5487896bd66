"""Runs every kernel on a small, fixed input, beside the CPU's core. Not one bit may differ."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

from zch import init, optim
from zch.core import pooling as host_pooling
from zch.core.batch import Bags, HostBatch, Pooling
from zch.core.change import Change, Kind
from zch.core.floats import to_bfloat16
from zch.core.native import Floats, core
from zch.core.routing import ALL_BUCKETS, BUCKETS
from zch.core.rows import Missing, Rows, reader_of
from zch.core.schema import Schema, TableSet
from zch.engine.cuda import pooling, structs, sums
from zch.engine.cuda.bags import GpuBags, Offsets, unpooled_features
from zch.engine.cuda.batch import GpuBatch
from zch.engine.cuda.engine import CudaEngine
from zch.engine.cuda.gpu import Gpu
from zch.engine.cuda.slot_finder import SlotFinder
from zch.engine.engine import Engine
from zch.engine.host import HostEngine
from zch.engine.tensor.copies import download
from zch.tables import Table

# What was computed, the CPU's result, and the GPU's.
Answers: TypeAlias = Iterator[tuple[str, Any, Any]]

_TABLES = TableSet(
    [
        Table("sgd", 3, optimizer=optim.SGD(0.1), init=init.Zeros()),
        Table("momentum", 8, optimizer=optim.SGD(0.1, 0.9, 0.01), min_count=2),
        Table("adagrad", 19, optimizer=optim.Adagrad(0.1), init=init.Normal()),
        Table("rowwise", 52, optimizer=optim.RowwiseAdagrad(0.1, weight_decay=0.01), ttl=1),
        Table("adam", 16, optimizer=optim.Adam(weight_decay=0.01), init=init.Normal()),
        Table("adamw", 5, optimizer=optim.AdamW(), init=init.Uniform(-1e-39, 1e-39)),
        Table("rowwise adam", 18, optimizer=optim.RowwiseAdam(weight_decay=0.01)),
        Table("ftrl", 6, optimizer=optim.FTRL(l1=0.5, l2=0.1)),
        Table("narrow", 10, optimizer=optim.Adagrad(0.1), dtype="bfloat16"),
    ]
)
_POOLINGS = [Pooling.SUM, Pooling.MAX, Pooling.MEAN, Pooling.SUM, *[Pooling.NONE] * 5]
_SUMMED, _PADDING, _BAGS = 3, 7, 40
_IDS = 400  # Of each feature. Together they fill several tiles, and half are one hot ID.
_COMPACTED = ("adam", "narrow")
_LIMIT_THAT_SPILLS = 60_000  # It has frames for about a third of the rows.


def first_difference(gpu: Gpu, spills: bool) -> str | None:
    cuda = CudaEngine(gpu, ALL_BUCKETS, _LIMIT_THAT_SPILLS if spills else None, spills)
    for what, expected, found in itertools.chain(_training(gpu, cuda), _aligned_slots(gpu)):
        array = download(found) if isinstance(found, torch.Tensor) else found
        if expected.tobytes() != array.tobytes():
            return f"{what} differ"
    return None


def _training(gpu: Gpu, cuda: CudaEngine) -> Answers:
    random = np.random.default_rng(0)
    host = HostEngine(ALL_BUCKETS)
    engines: list[Engine] = [host, cuda]
    for engine in engines:
        engine.declare(Schema({table.name: table for table in _TABLES.tables}, 1))
    for step in (1, 2, 3):  # In the third, records of the first have expired.
        on_host, on_gpu, weights = _batches(gpu, random)
        (share,), (gpu_share,) = on_host.shares, on_gpu.shares
        yield "the distinct IDs", share.ids, gpu_share.ids
        yield "the IDs' tables", share.sizes, gpu_share.sizes
        yield "the IDs' counts", on_host.counts, on_gpu.counts
        some = np.arange(len(on_host.outputs())) % 2 == 0
        yield "the counts in some features", on_host.counts_in(some), on_gpu.counts_in(some)

        rows, gpu_rows = (engine.read(share, Missing.INITIAL).rows for engine in engines)
        yield "the rows that were found", rows.flat(), gpu_rows.flat()
        expected = host_pooling.pool(on_host, [rows], weights)
        stored = cuda.read(_TABLES.empty_share, Missing.INITIAL).rows
        for source in (gpu_rows, stored):
            outputs, pooled, summed = _pool(on_gpu, source)
            yield "the pooled rows", np.concatenate(expected.floats), outputs

        gradients = [_floats(random, bags, dim) for bags, dim in on_host.outputs()]
        total = host_pooling.DeferredSums(on_host, gradients, weights, expected.winners).divided(3)
        with gpu.turn():
            uploaded = list(map(gpu.upload, gradients))
        gpu_total = sums.sum_gradients(on_gpu, uploaded, pooled).divided(3)
        of_weights = host_pooling.summed_rows(on_host, [rows], [_SUMMED])[_SUMMED]
        yield (
            "the gradients of per-sample weights",
            of_weights.weight_gradients(gradients[_SUMMED]),
            summed.weight_gradients(uploaded[_SUMMED]),
        )
        yield "the summed gradients", total.flat(), gpu_total.flat()
        yield "the rows in bfloat16", to_bfloat16(total.flat()), _sent(gpu_total.part(0), share)

        for engine, values in ((host, total), (cuda, gpu_total)):
            change = Change(share, values.part(0), on_host.counts, _TABLES.lr, _TABLES.momentum)
            engine.commit(engine.prepare(Kind.UPDATE, change, step, step))
        yield "the trained rows", _records(host), _records(cuda)

    for engine, name in itertools.product(engines, _COMPACTED):
        engine.load(name).remove(np.arange(60))
    rows, gpu_rows = (engine.read(share, Missing.INITIAL).rows for engine in engines)
    yield "the rows of removed IDs", rows.flat(), gpu_rows.flat()
    for engine, name in itertools.product(engines, _COMPACTED):
        engine.load(name).compact()
    yield "the rows that were moved", _records(host), _records(cuda)

    gradients[-1][-1] = np.inf
    with gpu.turn():
        uploaded[-1] = gpu.upload(gradients[-1])
    overflows = sums.sum_gradients(on_gpu, uploaded, pooled).overflows()
    yield (
        "the checks of the gradients",
        np.array(_TABLES.names) == _TABLES.by_feature[-1].name,
        overflows,
    )


def _floats(random: np.random.Generator, rows: int, dim: int) -> Floats:
    """Some are denormal, and some have denormal squares."""
    scales = random.choice([1, 1, 1e-20, 1e-40], (rows, 1))
    return np.asarray(random.standard_normal((rows, dim)) * scales, np.float32)


def _batches(gpu: Gpu, random: np.random.Generator) -> tuple[HostBatch, GpuBatch, Floats]:
    """The same input in both places, and its per-sample weights."""
    count, poolings = len(_POOLINGS), np.array(_POOLINGS)
    ids = random.integers(-120, 120, count * _IDS) * random.integers(0, 2, count * _IDS)
    ids[[0, -1]] = 2**63 - 1, -(2**63)
    weights = np.where((poolings == Pooling.SUM).repeat(_IDS), random.random(ids.size), 1)
    weights = weights.astype(np.float32)
    offsets = np.sort(random.integers(0, _IDS, (count, _BAGS)))
    offsets[:, :2] = 0  # Each feature's first bag is empty.
    starts, first_offsets = _IDS * np.arange(count), _BAGS * np.arange(count)
    paddings = np.column_stack([poolings, np.ones(count, np.int64), np.full(count, _PADDING)])
    bags = Bags(
        ids, starts, starts + _IDS, paddings, offsets.ravel(), first_offsets, first_offsets + _BAGS
    )

    features, pooled = unpooled_features(starts, np.full(count, _IDS)), poolings != Pooling.NONE
    features["pooling"], features["has_padding"], features["padding"] = paddings.T
    features["first_offset"], features["weighted"] = first_offsets, True
    features["bags"][pooled], features["length"][pooled] = _BAGS, structs.BY_OFFSETS
    runs = structs.lines(structs.OFFSET_RUN, count, first=first_offsets, count=_BAGS, ids=_IDS)
    with gpu.turn():
        on_gpu = Offsets(gpu.upload(offsets.ravel()), runs)
        gpu_bags = GpuBags(gpu, gpu.upload(ids), features, on_gpu, gpu.upload(weights))
    return HostBatch(_TABLES, bags, 1), GpuBatch(_TABLES, gpu_bags, 1), weights


def _pool(batch: GpuBatch, rows: Rows) -> tuple[torch.Tensor, pooling.Pooled, pooling.SummedRows]:
    listing = batch.listing
    with batch.gpu.turn():
        flat, located = (
            batch.gpu.empty(batch.lookup_floats, torch.float32),
            pooling.locate(batch, [rows]),
        )
        pooled = pooling.pool(
            listing, located, flat.data_ptr() + 4 * structs.firsts(listing.floats)
        )
        return flat, pooled, pooling.summed_rows(listing, located, [_SUMMED])[_SUMMED]


def _sent(rows: Rows, share: core.Share) -> Any:
    return np.frombuffer(
        reader_of(rows, share, True).read_between(b"", 2 * share.floats, b""), "u2"
    )


def _records(engine: Engine) -> Floats:
    """All weights and optimizer state, in an order that follows no slot."""
    tables = (records for _, records in sorted(engine.scan().items()))
    parts = (r.rows.copy_out(r.sorted_slots(False, ALL_BUCKETS), with_state=True) for r in tables)
    return np.concatenate([array for pair in parts for array in pair], axis=None)


def _aligned_slots(gpu: Gpu) -> Answers:
    index = core.TableIndex(0, BUCKETS, core.Policy(1, core.Eviction.lru, None, 1, True))
    finder, asked = SlotFinder(gpu, index, 0, 2), np.arange(900)
    for step in (1, 2):  # The second evicts, and patches the map that the first has built.
        ids, expected = asked[300 * (step - 1) :][:300], np.empty_like(asked)
        index.reserve(plan := index.plan(ids, step, step, False, None))
        index.commit(plan, None, np.empty(ids.size, np.int32), np.empty(ids.size, np.uint8))
        unknown = index.find_aligned(asked, expected)
        with gpu.turn():
            slots = finder.find(gpu.upload(asked), counting=True)
        yield "the slots that were found", expected, slots
        yield "the counts of unknown IDs", np.array(unknown), np.array(finder.take_unknown())
