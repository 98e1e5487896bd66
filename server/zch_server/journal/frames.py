"""Checksummed entries in a file that only grows. An entry is a JSON head and some arrays."""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from zch.checkpoint.files import File
from zch.core.digest import bytes_of
from zch.errors import CheckpointError
from zch.limits import CHUNK_BYTES
from zch.shard.ownership import START_AFRESH

_MAGIC = b"zchJ"
# The magic, the lengths of the head and of the whole payload, and the payload's checksum.
_FIELDS = struct.Struct("<4sIQQ")
# Those fields have a checksum of their own, or a damaged length would pass for a torn end.
_FRAME_BYTES = _FIELDS.size + 8
_DTYPES = ("<i8", "<f4", "<u4")
_JOINED_BELOW = 2**16


class Entry(NamedTuple):
    head: dict[str, Any]
    arrays: Sequence[Any] = ()


def damaged(path: Path, reason: object) -> CheckpointError:
    return CheckpointError(
        f"the journal {path} is damaged: {reason}. Nothing in it was changed. Put back a copy "
        f"of its folder that has its last step; or {START_AFRESH}"
    )


def write_entry(file: File, offset: int, entry: Entry) -> int:
    """Returns where it ends."""
    forms = [(array.dtype.str, array.shape) for array in entry.arrays]
    head = json.dumps({**entry.head, "arrays": forms}, separators=(",", ":")).encode()
    head += b" " * (-len(head) % 8)
    pieces = [memoryview(head)]
    for data in map(bytes_of, entry.arrays):
        pieces += data, memoryview(bytes(-data.nbytes % 8))
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(piece)
    fields = _FIELDS.pack(_MAGIC, len(head), sum(map(len, pieces)), hasher.intdigest())
    small = bytearray(fields + _checksum(fields))
    for piece in pieces:
        if len(piece) < _JOINED_BELOW:
            small += piece
            continue
        for data in (memoryview(small), piece):
            file.write(data, offset)
            offset += len(data)
        small = bytearray()
    file.write(small, offset)
    return offset + len(small)


def read_entries(file: File, may_be_torn: bool) -> Iterator[tuple[Entry, int]]:
    """Each entry, and where it ends. With `may_be_torn`, a bad one is dropped if it is the last."""
    size, offset = file.size(), 0
    while offset < size:
        fields = _fields_at(file, offset, size)
        end = offset + 1 if fields is None else offset + _FRAME_BYTES + fields[1]
        if fields is not None and end <= size:
            payload = np.empty(fields[1], np.uint8)
            file.read_into(payload.data, offset + _FRAME_BYTES)
            if xxhash.xxh3_64_intdigest(payload.data) == fields[2]:
                yield _parse(file.path, payload, fields[0]), end
                offset = end
                continue
        if not may_be_torn or _has_frame_from(file, end, size):
            raise damaged(file.path, f"the entry at byte {offset:,} is cut or fails its checksum")
        return


def _checksum(fields: bytes | bytearray) -> bytes:
    return xxhash.xxh3_64_intdigest(fields).to_bytes(8, "little")


def _fields_at(file: File, offset: int, size: int) -> tuple[int, int, int] | None:
    if offset + _FRAME_BYTES > size:
        return None
    frame = file.read(offset, _FRAME_BYTES)
    magic, head_bytes, payload_bytes, checksum = _FIELDS.unpack_from(frame)
    sound = magic == _MAGIC and frame[_FIELDS.size :] == _checksum(frame[: _FIELDS.size])
    return (head_bytes, payload_bytes, checksum) if sound else None


def _has_frame_from(file: File, start: int, size: int) -> bool:
    for offset in range(start, size, CHUNK_BYTES):
        block, at = file.read(offset, min(CHUNK_BYTES + len(_MAGIC), size - offset)), -1
        while (at := block.find(_MAGIC, at + 1)) >= 0:
            if _fields_at(file, offset + at, size) is not None:
                return True
    return False


def _parse(path: Path, payload: Any, head_bytes: int) -> Entry:
    try:
        head, arrays, at = json.loads(payload[:head_bytes].tobytes()), [], head_bytes
        for name, shape in head.pop("arrays"):
            dtype = np.dtype(_DTYPES[_DTYPES.index(name)])
            size = math.prod(shape) * dtype.itemsize
            arrays.append(payload[at : at + size].view(dtype).reshape(shape))
            at += size + -size % 8
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise damaged(path, f"an entry is malformed ({error!r})") from None
    return Entry(head, arrays)
