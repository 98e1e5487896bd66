"""Where each tensor lies in a shard's file. See docs/formats.md.

The layout is a pure function of the tables and their sizes, so equal records give equal bytes,
and a reader accepts just the header that it would have written. We write the safetensors header
ourselves, as the library neither streams nor fixes the order of its keys.
"""

import json
from collections.abc import Mapping
from json.encoder import encode_basestring

from zch import checks
from zch.core.declarations import is_bfloat16
from zch.core.digest import SUMMARY_WIDTH, WHOLE
from zch.core.native import core
from zch.core.records import Size, columns_of
from zch.tables import Tables

# A table's tensors are its columns, in their order, and then its summary.
SUMMARY, _TENSORS = 5, 6


class Layout:
    """A delta's file has a `parent`, the checksum of the manifest that it follows.

    `starts` and `stops` have each tensor's offsets in the file, in the line `numbers[table]`.
    """

    def __init__(
        self, tables: Tables, buckets: range, sizes: Mapping[str, Size], parent: str | None = None
    ) -> None:
        self.buckets, self.is_delta = buckets, parent is not None
        self.summary_width = SUMMARY_WIDTH if self.is_delta else WHOLE
        self.sizes = dict(sorted(sizes.items()))
        metadata = {"buckets": f"{buckets.start}:{buckets.stop}"}
        if parent is not None:
            metadata["parent"] = parent
        self.numbers = {name: number for number, name in enumerate(self.sizes)}
        lines = []
        for name, (rows, pending) in self.sizes.items():
            _, _, weights, state, _ = columns_of(tables[name])
            key = encode_basestring(name)[1:-1]
            lines.append(
                (key, rows, pending, weights.line[0], state.line[0], is_bfloat16(tables[name]))
            )
        text = json.dumps(metadata, separators=(",", ":"), ensure_ascii=False)
        made = core.lay_out(text, lines, len(buckets), self.summary_width)
        self.header, starts, stops, self.head_bytes, self.file_bytes = made
        self.starts, self.stops = starts.reshape(-1, _TENSORS), stops.reshape(-1, _TENSORS)

    @classmethod
    def parse(cls, header: bytes, tables: Tables, buckets: range, parent: str | None) -> "Layout":
        """Raises ValueError, unless `header` is exactly that of some layout of these tables."""
        try:
            entries, suffix = json.loads(header[8:]), "/buckets"

            def lines(key: str) -> int:
                count = entries[key]["shape"][0] if key in entries else 0
                return checks.integer("a tensor's length", count, 0, 2**48)

            # By the file's keys, so that a table that it lacks costs nothing.
            names = (key.removesuffix(suffix) for key in entries if key.endswith(suffix))
            sizes = {
                name: Size(lines(f"{name}/ids"), lines(f"{name}/pending"))
                for name in names
                if name in tables
            }
        except (TypeError, AttributeError, LookupError, RecursionError):
            raise ValueError("its header is malformed") from None
        layout = cls(tables, buckets, sizes, parent)
        if layout.header != header:
            raise ValueError("its header does not fit the manifest")
        return layout
