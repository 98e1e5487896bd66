"""Protobuf's bytes, written and read around the rows, which the library would copy twice each way.

What we write is an ordinary message. What we read need not be ours: whatever is laid out in
another way is left to the library.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from zch.transport.grpc import shard_pb2 as pb

# Below this, a copy costs less than our way around it.
LEAST_SPARED_BYTES = 2**16

# A message's repeated field, and the Array of rows in each of its items.
_ROWS = {pb.LookupReply: ("tables", "rows"), pb.PrepareRequest: ("changes", "values")}
_DATA, _PADDING = pb.Array.DATA_FIELD_NUMBER, pb.Array.PADDING_FIELD_NUMBER
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_HEAD_BYTES, _ALIGNMENT = 6, 16
# Our loop is slow beside the library's, so a stranger must not keep it busy.
_MOST_FIELDS, _MOST_ITEM_FIELDS = 1024, 16


class Apart:
    """A message, and by item number the data that its rows lack. It reads like the message."""

    def __init__(self, message: Any, spared: Mapping[int, memoryview]) -> None:
        self.message, self.spared = message, spared

    def __getattr__(self, name: str) -> Any:
        return getattr(self.message, name)

    def SerializeToString(self) -> bytes:
        kind = type(self.message)
        items, (items_number, rows_number) = _ROWS[kind][0], _numbers(kind)
        others = kind()
        others.CopyFrom(self.message)
        others.ClearField(items)
        pieces: list[bytes | memoryview] = [others.SerializeToString()]
        offset = len(pieces[0])
        for number, item in enumerate(getattr(self.message, items)):
            fields, data = item.SerializeToString(), self.spared.get(number, b"")
            if len(data):  # A second occurrence of a message field merges with the first.
                padding = -(offset + len(fields) + 4 * _HEAD_BYTES) % _ALIGNMENT
                array = _head(_PADDING, padding) + bytes(padding) + _head(_DATA, len(data))
                fields += _head(rows_number, len(array) + len(data)) + array
            pieces += _head(items_number, len(fields) + len(data)), fields, data
            offset += _HEAD_BYTES + len(fields) + len(data)
        return b"".join(pieces)


def together(message: Any, spared: Mapping[int, memoryview]) -> Any:
    return Apart(message, spared) if spared else message


def spared_of(message: Any) -> Mapping[int, memoryview]:
    return message.spared if isinstance(message, Apart) else {}


def parsed(kind: Any, wire: bytes) -> Any:
    """`kind.FromString`, but large rows stay where they are."""
    if kind not in _ROWS or len(wire) < LEAST_SPARED_BYTES:
        return kind.FromString(wire)
    try:
        rest, spared = _without_rows(memoryview(wire), *_numbers(kind))
    except LookupError:
        return kind.FromString(wire)
    return together(kind.FromString(rest if spared else wire), spared)


def _numbers(kind: Any) -> tuple[int, int]:
    items = kind.DESCRIPTOR.fields_by_name[_ROWS[kind][0]]
    return items.number, items.message_type.fields_by_name[_ROWS[kind][1]].number


def _head(number: int, size: int) -> bytes:
    """The length takes five bytes whatever it is, so that offsets are known beforehand."""
    length = (size >> shift & 0x7F | 0x80 * (shift < 28) for shift in range(0, 35, 7))
    return bytes((number << 3 | _WITH_LENGTH, *length))


class _Field(NamedTuple):
    number: int  # 0 unless it has a length.
    whole: memoryview
    value: memoryview


def _without_rows(wire: memoryview, items: int, rows: int) -> tuple[bytes, dict[int, memoryview]]:
    kept: list[bytes | memoryview] = []
    spared, count = {}, 0
    for field in _fields(wire, _MOST_FIELDS):
        count += field.number == items
        if field.number == items and len(field.value) >= LEAST_SPARED_BYTES:
            *_, last = _fields(field.value, _MOST_ITEM_FIELDS)
            array = list(_fields(last.value, _MOST_ITEM_FIELDS)) if last.number == rows else []
            if [part.number for part in array] == [_PADDING, _DATA]:
                spared[count - 1], others = array[1].value, field.value[: -len(last.whole)]
                kept += _head(items, len(others) + _HEAD_BYTES), others, _head(rows, 0)
                continue
        kept.append(field.whole)
    return b"".join(kept) if spared else b"", spared


def _fields(view: memoryview, most: int) -> Iterator[_Field]:
    """Raises LookupError if they are malformed, groups, or too many."""
    at = 0
    for _ in range(most):
        if at == len(view):
            return
        tag, start = _varint(view, at)
        if (form := tag & 7) == _WITH_LENGTH:
            size, start = _varint(view, start)
        else:
            size = _varint(view, start, 64)[1] - start if form == _VARINT else _FIXED_BYTES[form]
        if (end := start + size) > len(view):
            break
        yield _Field(tag >> 3 if form == _WITH_LENGTH else 0, view[at:end], view[start:end])
        at = end
    raise IndexError


def _varint(view: memoryview, at: int, bits: int = 32) -> tuple[int, int]:
    value = 0
    for shift in range(0, bits, 7):
        value |= (view[at] & 0x7F) << shift
        at += 1
        if view[at - 1] < 0x80:
            return value, at
    raise IndexError
