"""The only protobuf framing that we write ourselves, to spare the library's copies of large arrays.

What we write is an ordinary message, with its rows first. What we read need not be ours: whatever
is laid out in another way is left to the library.
"""

import functools
from typing import Any, NamedTuple

from google.protobuf.message import Message

from zch.core.rows import RowReader

_WITH_LENGTH = 2
_HEAD_BYTES = 6
# Messages with rows have them in field 1. Field 2 pads, so that they start at byte 16.
_ROWS, _PADDING, _ROWS_START = 1, 2, 16


@functools.lru_cache(maxsize=256)
def field_head(number: int, size: int) -> bytes:
    """What precedes the bytes of a field below 16. The length always takes five bytes."""
    length = [size >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7)]
    return bytes([number << 3 | _WITH_LENGTH, *length])


_PAD = _ROWS_START - 2 * _HEAD_BYTES
_LEAD = field_head(_PADDING, _PAD) + bytes(_PAD)


class Framed(NamedTuple):
    """A message that is serialized already."""

    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


def framed(message: Message, rows: RowReader, size: int) -> Framed:
    """The message, with the reader's next `size` bytes as its `rows`, written in place."""
    head = _LEAD + field_head(_ROWS, size)
    return Framed(rows.read_between(head, size, message.SerializeToString()))


class WithRows(NamedTuple):
    """A message that has come, and apart from it the bytes of its `rows` field."""

    message: Any
    rows: memoryview | bytes


def parsed(kind: type[Message], data: bytes) -> Any:
    """`kind.FromString`; or, if it has a `rows` field, a `WithRows` that leaves them in place."""
    if "rows" not in kind.DESCRIPTOR.fields_by_name:
        return kind.FromString(data)
    size = _size_of_rows(data[:_ROWS_START])
    if size is not None and _ROWS_START + size <= len(data):
        rest: Any = kind.FromString(data[_ROWS_START + size :])
        if not rest.HasField("rows"):  # Or its rows, as the later ones, would be the message's.
            return WithRows(rest, memoryview(data)[_ROWS_START : _ROWS_START + size])
    message: Any = kind.FromString(data)
    rows = message.rows
    message.ClearField("rows")  # Or they would count twice against a worker's bounds.
    return WithRows(message, rows)


@functools.lru_cache(maxsize=256)
def _size_of_rows(start: bytes) -> int | None:
    """From a message's first bytes, if they are as we write them."""
    size = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(start[len(_LEAD) + 1 :]))
    return size if start == _LEAD + field_head(_ROWS, size) else None
