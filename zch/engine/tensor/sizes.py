"""The sizes that the tensor engine works in. They stand apart, as `zch plan` imports no torch."""

from zch.core.native import core

PAGE_ROWS = core.PAGE_ROWS
SEGMENT_BYTES = 2**31
# A commit must not fail, so it works in slices whose temporaries the prepare has held for it.
SLICE_BYTES = 32 * 2**20
COPIES_PER_SLICE = 16


def segment_bytes(max_memory: int | None) -> int:
    """The copy of a segment that grows is not counted against the limit, so it is kept small."""
    return min(SEGMENT_BYTES, max_memory // 8) if max_memory else SEGMENT_BYTES


def workspace_bytes(step_bytes: int) -> int:
    return COPIES_PER_SLICE * min(step_bytes, SLICE_BYTES)
