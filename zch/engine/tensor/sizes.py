"""The sizes that the tensor engine works in. They stand apart, as `zch plan` imports no torch."""

PAGE_ROWS = 64
SEGMENT_BYTES = 2**31
# A commit must not fail, so it works in slices whose temporaries the prepare has held for it.
SLICE_BYTES = 32 * 2**20
COPIES_PER_SLICE = 16
