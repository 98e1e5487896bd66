"""Parquet, a batch at a time."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from zch.errors import InvalidInput
from zch.tools.logs.cells import BLOCK_ROWS, Block, items_of
from zch.tools.logs.events import LogSpec
from zch.tools.logs.names import position_of
from zch.tools.logs.source import Source


def parquet_blocks(spec: LogSpec, source: Source) -> Iterator[Block]:
    with contextlib.ExitStack() as stack:
        stream = source.stream
        if source.is_packed:  # Parquet is read by seeking, which would unpack from the start.
            stream = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source.stream, stream)
        try:
            # Without these two settings it would hold a whole row group in memory.
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            header = file.schema_arrow.names
            names = {n: header[position_of(n, header, str(spec.path))] for n in spec.wanted}
            columns, done = list(set(names.values())), 0
            for batch in file.iter_batches(BLOCK_ROWS, columns=columns, use_threads=False):
                places = range(done + 1, done + 1 + len(batch))
                done += len(batch)
                if places:
                    cells = {name: _plain(batch[actual]) for name, actual in names.items()}
                    yield Block(cells, places, source.size * done // file.metadata.num_rows, "row")
        except (pa.ArrowException, OSError) as error:
            raise InvalidInput(
                f"{spec.path} is a cut-off or damaged Parquet file ({str(error).strip()}); "
                "copy or write it again"
            ) from None


def _plain(array: Any) -> Any:
    """The same values, in a type for which Arrow has every function that the parsers use."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array.type, pa.BaseExtensionType):
        return items_of(array)
    if pa.types.is_string_view(array.type) or pa.types.is_date(array.type):
        return array.cast(pa.large_string())
    if pa.types.is_decimal(array.type) and array.type.bit_width < 128:
        return array.cast(pa.decimal128(array.type.precision, array.type.scale))
    if pa.types.is_binary_view(array.type):
        return array.cast(pa.large_binary())
    array.validate(full=True)  # Text that is not UTF-8 would fail later, and obscurely.
    return array
