"""The launches that deduplicate and route. csrc/cuda/dedupe.cu gives the method."""

from typing import NamedTuple

import torch

from zch.core.native import Bools
from zch.core.routing import BUCKETS
from zch.engine.cuda import structs
from zch.engine.cuda.bags import Listing
from zch.engine.cuda.gpu import Gpu

# Enough for a million IDs of 10,000 tables. Fewer bits take as many passes, with shorter digits.
_LEAST_PASSES = 4


class Deduplicated(NamedTuple):
    """The host does not know how many IDs are distinct, so there is room for all."""

    distinct: structs.Distinct
    positions: torch.Tensor  # ID by ID.
    bounds: torch.Tensor  # Per shard and table, and once more: the distinct IDs before.


def deduplicate(listing: Listing, tables: int, world_size: int) -> Deduplicated:
    gpu, positions = listing.gpu, listing.positions
    routing = structs.Routing(tables, world_size, positions.size.bit_length())
    with gpu.turn():
        bits = routing.position_bits + (tables * BUCKETS).bit_length()
        entries = _sorted(gpu, _keyed(listing, routing), bits)

        size, tiles = entries.size, _tiles(entries)
        distinct = structs.Distinct(
            gpu.empty(size, torch.int64), gpu.empty(size, torch.int32), gpu.empty(size, torch.int32)
        )
        counts = gpu.empty(tiles, torch.int32)
        gpu.run_warps("count_distinct", tiles, entries, counts)
        gpu.run_warps("scan_lines", 1, counts, tiles, gpu.empty(1, torch.int32))
        gpu.run_warps("list_distinct", tiles, entries, counts, positions, distinct)
        bounds = gpu.empty(tables * world_size + 1, torch.int64)
        gpu.run("bound_segments", len(bounds), entries, routing, distinct, bounds)
    return Deduplicated(distinct, entries.positions, bounds)


def count_in_features(listing: Listing, distinct: structs.Distinct, chosen: Bools) -> torch.Tensor:
    """How often each distinct ID occurs in the chosen features. Use it within the GPU's turn."""
    gpu, positions = listing.gpu, listing.positions
    counts = gpu.full(positions.size, 0, torch.int32)
    flags = gpu.upload(chosen.view("u1"))
    gpu.run("count_in_features", positions.size, positions, distinct, flags, counts)
    return counts


def _keyed(listing: Listing, routing: structs.Routing) -> structs.Entries:
    gpu, bags, positions = listing.gpu, listing.bags, listing.positions
    count = min(2 * positions.size + 1, structs.NO_POSITION)
    cells = gpu.full(count, structs.NO_POSITION, torch.int32)
    sights = structs.FirstSights(cells, count, gpu.secret, gpu.empty(positions.size, torch.int32))
    gpu.run("find_first_sights", positions.size, bags, positions, sights)
    entries = _entries(gpu, positions.size + 1)
    gpu.run("make_keys", entries.size, bags, positions, sights, routing, entries)
    return entries


def _sorted(gpu: Gpu, entries: structs.Entries, bits: int) -> structs.Entries:
    passes = max(_LEAST_PASSES, -(-bits // structs.MOST_DIGIT_BITS))
    digit_bits, tiles = -(-bits // passes), _tiles(entries)
    totals = gpu.empty(2**digit_bits, torch.int32)
    counts, moved = gpu.empty(len(totals) * tiles, torch.int32), _entries(gpu, entries.size)
    for number in range(passes):
        digit = structs.Digit(number * digit_bits, digit_bits)
        gpu.run_warps("count_digits", tiles, entries, digit, counts)
        gpu.run_warps("scan_lines", len(totals), counts, tiles, totals)
        gpu.run_warps("move_by_digit", tiles, entries, digit, counts, totals, moved)
        entries, moved = moved, entries
    return entries


def _entries(gpu: Gpu, size: int) -> structs.Entries:
    return structs.Entries(size, gpu.empty(size, torch.int64), gpu.empty(size, torch.int32))


def _tiles(entries: structs.Entries) -> int:
    return -(-entries.size // structs.TILE)
