"""Streams a log as events."""

from collections.abc import Callable, Iterator

from zch import optional
from zch.errors import InvalidInput
from zch.tools.logs.events import Events, LogSpec


def require_readers() -> None:
    """Call it before importing this package's other modules, as an install may lack these."""
    for package in ("pyarrow", "xopen", "chardet", "dateutil"):
        optional.require(package, "reading a log", optional.TRAIN_EXTRA)


def read_log(spec: LogSpec, progress: Callable[[int, int], None] | None = None) -> Iterator[Events]:
    """Every row in file order, in blocks that are never empty. `progress` gets (bytes, total)."""
    require_readers()
    from zch.tools.logs.parsing import BlockParser
    from zch.tools.logs.parts import blocks_of, files_of, size_of

    parse, files = None, files_of(spec)
    size = sum(map(size_of, files))
    for file, block in blocks_of(spec, files):
        parse = parse or BlockParser(spec, files, block.separator)
        yield parse(file, block)
        if progress:
            progress(min(block.bytes_done, size), size)
    if parse is None:
        raise InvalidInput(f"{spec.path} has no rows; check the export")
    parse.warn_of_unseen_labels()
    if progress:
        progress(size, size)
