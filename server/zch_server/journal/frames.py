"""Checksummed entries, one after another. An entry is a JSON head and some arrays.

A file may be written over an old one. Its first entry then names a *salt*, which goes into the
checksums of all later frames, so none of the old ones can pass for its own. An *end mark* follows
such a log's last entry, and the next entry is written over that.
"""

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
_NO_ENTRY = (0, 0, 0)
_DTYPES = ("<i8", "<f4", "<u4", "<u2")
_JOINED_BELOW = 2**16


class Entry(NamedTuple):
    head: dict[str, Any]
    arrays: Sequence[Any] = ()


def damaged(path: Path, reason: object) -> CheckpointError:
    return CheckpointError(
        f"the journal {path} is damaged: {reason}. Nothing in it was changed. Put back a copy "
        f"of its folder that has its last step; or {START_AFRESH}"
    )


def write_entry(file: File, offset: int, entry: Entry, salt: int = 0) -> int:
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
    small = bytearray(fields + _checksum(fields, salt))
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


def end_mark(salt: int) -> bytes:
    """A frame with no entry."""
    fields = _FIELDS.pack(_MAGIC, 0, 0, 0)
    return fields + _checksum(fields, salt)


def salt_of(path: Path, first: Entry) -> int:
    if type(salt := first.head.get("salt", 0)) is not int or not 0 <= salt < 2**64:
        raise damaged(path, "its salt is malformed")
    return salt


def read_entries(file: File, may_be_torn: bool) -> Iterator[tuple[Entry, int]]:
    """Each entry, and where it ends. With `may_be_torn`, a bad one is dropped if it is the last."""
    size, offset, salt = file.size(), 0, 0
    while offset < size:
        fields = _fields_at(file, offset, size, salt)
        end = offset + 1 if fields is None else offset + _FRAME_BYTES + fields[1]
        if fields is not None and end <= size:
            payload = np.empty(fields[1], np.uint8)
            file.read_into(payload.data, offset + _FRAME_BYTES)
            if xxhash.xxh3_64_intdigest(payload.data) == fields[2]:
                entry = _parse(file.path, payload, fields[0])
                salt = salt if offset else salt_of(file.path, entry)
                yield entry, end
                offset = end
                continue
        may_end = may_be_torn or (salt and fields == _NO_ENTRY)
        if not may_end or _has_entry_from(file, end, size, salt):
            raise damaged(file.path, f"the entry at byte {offset:,} is cut or fails its checksum")
        return


def _checksum(fields: bytes | bytearray, salt: int) -> bytes:
    return xxhash.xxh3_64_intdigest(fields, salt).to_bytes(8, "little")


def _fields_at(file: File, offset: int, size: int, salt: int) -> tuple[int, int, int] | None:
    if offset + _FRAME_BYTES > size:
        return None
    frame = file.read(offset, _FRAME_BYTES)
    magic, head_bytes, payload_bytes, checksum = _FIELDS.unpack_from(frame)
    sound = magic == _MAGIC and frame[_FIELDS.size :] == _checksum(frame[: _FIELDS.size], salt)
    return (head_bytes, payload_bytes, checksum) if sound else None


def _has_entry_from(file: File, start: int, size: int, salt: int) -> bool:
    for offset in range(start, size, CHUNK_BYTES):
        block, at = file.read(offset, min(CHUNK_BYTES + len(_MAGIC), size - offset)), -1
        while (at := block.find(_MAGIC, at + 1)) >= 0:
            if _fields_at(file, offset + at, size, salt) not in (None, _NO_ENTRY):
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
