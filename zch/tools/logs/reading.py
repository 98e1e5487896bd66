"""Streams a log as events."""

import os
from collections.abc import Callable, Iterator

from zch import optional
from zch.errors import InvalidInput
from zch.tools.logs.events import Events, LogSpec


def read_log(spec: LogSpec, progress: Callable[[int, int], None] | None = None) -> Iterator[Events]:
    """Every row in file order, in blocks that are never empty. `progress` gets (bytes, total)."""
    optional.require("pyarrow", "reading a log", optional.TRAIN_EXTRA)
    from zch.tools.logs.formats import read_blocks
    from zch.tools.logs.parsing import BlockParser

    parse, size = None, 0
    for block in read_blocks(spec):
        if parse is None:
            parse, size = BlockParser(spec, block.separator), os.path.getsize(spec.path)
        yield parse(block)
        if progress:
            progress(min(block.bytes_done, size), size)
    if parse is None:
        raise InvalidInput(f"{spec.path} names its columns but has no rows; check the export")
    if progress:
        progress(size, size)
