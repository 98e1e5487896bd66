"""Where each tensor lies in a shard's file. See docs/checkpoints.md.

The layout is a pure function of the tables and their sizes, so equal records give equal bytes,
and a reader accepts just the header that it would have written. We write the safetensors header
ourselves, as the library neither streams nor fixes the order of its keys.
"""

import json
import math
from collections.abc import Mapping

from zch import checks
from zch.core.digest import SUMMARY_WIDTH, WHOLE
from zch.core.records import Size, columns_of
from zch.tables import Tables

SUMMARY = "buckets"
_DTYPE_NAMES = {8: "I64", 4: "F32"}


class Layout:
    """A delta's file has a `parent`, the checksum of the manifest that it follows."""

    def __init__(
        self, tables: Tables, buckets: range, sizes: Mapping[str, Size], parent: str | None = None
    ) -> None:
        self.buckets, self.is_delta = buckets, parent is not None
        self.summary_width = width = SUMMARY_WIDTH if self.is_delta else WHOLE
        self.sizes = dict(sorted(sizes.items()))
        tensors = [(name, SUMMARY, 8, [len(buckets), width]) for name in self.sizes]
        summary_bytes = len(tensors) * len(buckets) * width * 8
        columns = [
            (name, c.name, c.dtype.itemsize, [size.pending if c.of_pending else size.rows, *c.line])
            for name, size in self.sizes.items()
            for c in columns_of(tables[name])
        ]
        # Wider elements first keeps all aligned. The library cannot slice an empty tensor.
        tensors += sorted((t for t in columns if 0 not in t[3]), key=lambda t: -t[2])

        metadata = {"buckets": f"{buckets.start}:{buckets.stop}"}
        if parent is not None:
            metadata["parent"] = parent
        entries: dict[str, object] = {"__metadata__": metadata}
        starts, end = {}, 0
        for name, column, itemsize, shape in tensors:
            starts[name, column] = start = end
            end += itemsize * math.prod(shape)
            entries[f"{name}/{column}"] = {
                "dtype": _DTYPE_NAMES[itemsize],
                "shape": shape,
                "data_offsets": [start, end],
            }
        text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        self.header = len(text).to_bytes(8, "little") + text
        self.starts = {key: len(self.header) + start for key, start in starts.items()}
        self.head_bytes = len(self.header) + summary_bytes
        self.file_bytes = len(self.header) + end

    @classmethod
    def parse(cls, header: bytes, tables: Tables, buckets: range, parent: str | None) -> "Layout":
        """Raises ValueError, unless `header` is exactly that of some layout of these tables."""
        try:
            entries = json.loads(header[8:])

            def lines(key: str) -> int:
                count = entries[key]["shape"][0] if key in entries else 0
                return checks.integer("a tensor's length", count, 0, 2**48)

            sizes = {
                name: Size(lines(f"{name}/ids"), lines(f"{name}/pending"))
                for name in tables
                if f"{name}/{SUMMARY}" in entries
            }
        except (TypeError, LookupError, RecursionError):
            raise ValueError("its header is malformed") from None
        layout = cls(tables, buckets, sizes, parent)
        if layout.header != header:
            raise ValueError("its header does not fit the manifest")
        return layout
