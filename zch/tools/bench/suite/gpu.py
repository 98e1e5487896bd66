"""A step on a GPU: beside tables that do no hashing, and beside the card's own bandwidth."""

import statistics
from collections.abc import Iterator

import torch

from zch.core.declarations import row_bytes
from zch.engine import fbgemm_versions
from zch.tools.bench.results import Comparison, Figure, Result
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Rival, Side, compared
from zch.tools.bench.suite.modules import StoreTables
from zch.tools.bench.timing import BATCHES_PER_ROUND, seconds_of


def step(options: Options) -> Iterator[Result]:
    beside, peer = _peer(options)
    with peer, StoreTables(options, None) as ours:
        work = f"EmbeddingCollection step, {options.tables:,} tables, on {options.device}"
        for comparison in compared(work, ours, {beside: Rival(peer)}):
            yield comparison
            yield _beside_a_copy(ours, comparison)


def _peer(options: Options) -> tuple[str, Side]:
    """In this process, or the GPU would switch between two."""
    if fbgemm_versions.CUDA_BUILD in fbgemm_versions.installed_builds():
        from zch.tools.bench.peer.fused import FusedOpOnBags

        return "FBGEMM on ready row numbers", FusedOpOnBags(options)
    from zch.tools.bench.peer.fused_adam import EmbeddingThenFusedAdam

    return "F.embedding and fused Adam, on ready row numbers", EmbeddingThenFusedAdam(options)


def _beside_a_copy(ours: Side, comparison: Comparison) -> Figure:
    """A step must write each output, read each gradient, and read and write each distinct row."""
    assert comparison.traffic is not None
    options, positions = ours.options, torch.cat(ours.draw(comparison.traffic, seed=0))
    least = 8 * options.dim * len(positions) + 2 * row_bytes(options.table()) * len(
        positions.unique()
    )
    source, target = torch.zeros(2, least // 2, dtype=torch.uint8, device=ours.device)

    def copy() -> None:
        target.copy_(source)
        torch.cuda.synchronize(ours.device)

    seconds = statistics.median(seconds_of(copy) for _ in range(BATCHES_PER_ROUND))
    detail = f"{least / 1e6:,.0f} MB read and written, at {least / seconds / 1e9:,.0f} GB/s"
    work = "That step's time over a copy of the bytes that it must move"
    return Figure(work, comparison.ours.median / seconds, "x", detail, comparison.traffic)
