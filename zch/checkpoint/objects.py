"""`Files` in an object store, through fsspec. It has no locks and no rename.

A new file is written at many offsets, so it is put together in a temporary one, and then uploaded.
"""

import contextlib
import errno
import functools
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn

from zch import optional
from zch.checkpoint.local import LOCAL
from zch.checkpoint.storage import Handle, Mode
from zch.errors import CheckpointError

# Each with its package and zch's extra.
PROTOCOLS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}

_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 16 * 2**20, 9000, 4
_RANGE_BYTES = 2 * 2**20


class Overtaken(OSError):
    """A conditional put has found another object than it expected."""


@contextlib.contextmanager
def _as_os_error(path: Path) -> Iterator[None]:
    """The libraries have errors of their own, whose URLs may hold a password or a signature."""
    try:
        yield
    except (Overtaken, MemoryError):
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "No such object or bucket", str(path)) from None
    except Exception as error:
        text = re.sub(r"(?<=//)[^/\s]*@|\?[^\s\"']+", "", f"{type(error).__name__}: {error}")
        raise OSError(errno.EIO, text, str(path)) from None


class _Download:
    def __init__(self, files: "ObjectFiles", path: Path) -> None:
        self._files, self._path = files, path

    def read_into(self, buffer: memoryview, offset: int) -> int:
        starts = list(range(offset, end := offset + buffer.nbytes, _RANGE_BYTES))
        if not starts:
            return 0
        with _as_os_error(self._path):
            paths, stops = [str(self._path)] * len(starts), [*starts[1:], end]
            parts = self._files.system.cat_ranges(paths, starts, stops, batch_size=_PARTS_AT_ONCE)
            for failure in (part for part in parts if isinstance(part, Exception)):
                raise failure
        done = 0
        for part in parts:
            buffer[done : done + len(part)], done = part, done + len(part)
        return done

    def size(self) -> int:
        return self._files.size(self._path) or 0

    def _refuse(self, *_: object) -> NoReturn:
        raise OSError(errno.EBADF, "It is open for reading", str(self._path))

    write = resize = sync = _refuse

    def close(self) -> None:
        pass


class _Upload:
    """The object appears, whole, at `sync`. The temporary file has no name for a kill to leave."""

    def __init__(self, files: "ObjectFiles", path: Path) -> None:
        self._files, self._path = files, path
        self._temporary = tempfile.TemporaryFile()  # noqa: SIM115
        self._name = f"/dev/fd/{self._temporary.fileno()}"
        self._local = local = LOCAL.open(Path(self._name), Mode.UPDATE)
        self.read_into, self.write = local.read_into, local.write
        self.size, self.resize = local.size, local.resize

    def sync(self) -> None:
        part_bytes = _PART_BYTES * (1 + self.size() // (_PART_BYTES * _MOST_PARTS))
        with _as_os_error(self._path):
            self._files.system.put_file(self._name, str(self._path), chunksize=part_bytes)

    def close(self) -> None:
        with self._temporary:
            self._local.close()


class ObjectFiles:
    """The libraries retry throttling and 5xx replies, page listings and find the credentials."""

    options: Any = {}  # noqa: RUF012

    def __init__(self, protocol: str) -> None:
        package, extra = PROTOCOLS[protocol]
        optional.require(package, f"a {protocol}:// path", f"run pip install 'zch[{extra}]'")
        fsspec = optional.require("fsspec", "an object store", "run pip install fsspec")
        with _as_os_error(Path(protocol)):
            self.system: Any = fsspec.filesystem(
                protocol, use_listings_cache=False, skip_instance_cache=True, **self.options
            )

    def put_if(self, path: Path, data: bytes, stamp: object | None) -> None:
        """Raises Overtaken unless the object still has that `stamp`, or with None, is missing."""
        raise NotImplementedError

    def abort_uploads(self, directory: Path, names: Collection[str]) -> None:
        """Those that a killed process began, and whose parts would be paid for."""

    def open(self, path: Path, mode: Mode) -> Handle:
        handle: Any = (_Download if mode is Mode.READ else _Upload)(self, path)
        return handle  # type: ignore[no-any-return]

    def read(self, path: Path) -> bytes:
        with _as_os_error(path):
            return bytes(self.system.cat_file(str(path)))

    def put(self, path: Path, data: bytes) -> None:
        with _as_os_error(path):
            self.system.pipe_file(str(path), data)

    def _info(self, path: Path) -> dict[str, Any] | None:
        with contextlib.suppress(FileNotFoundError), _as_os_error(path):
            info: dict[str, Any] = self.system.info(str(path))
            return info if info["type"] == "file" else None
        return None

    def size(self, path: Path) -> int | None:
        return None if (info := self._info(path)) is None else int(info["size"])

    def stamp(self, path: Path) -> object:
        if (info := self._info(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object", str(path))
        return info.get("generation") or info["ETag"]

    def exists(self, path: Path) -> bool:
        return self._info(path) is not None

    has_one_name = exists

    def delete(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_error(path):
            self.system.rm_file(str(path))

    def names(self, directory: Path) -> list[str]:
        with contextlib.suppress(FileNotFoundError), _as_os_error(directory):
            listed = self.system.ls(str(directory), detail=False)
            return [name.rstrip("/").rpartition("/")[2] for name in listed]
        return []

    def is_directory(self, path: Path) -> bool:
        return bool(self.names(path))

    def is_same_directory(self, a: Path, b: Path) -> bool:
        return a == b

    def make_directory(self, path: Path) -> None:
        """A prefix exists while it has objects."""

    remove_directory = sync_directory = make_directory

    def rename(self, source: Path, target: Path) -> None:
        raise OSError(errno.ENOTSUP, "An object store has no rename", str(source))

    def lock(self, path: Path) -> Handle | None:
        raise OSError(errno.ENOTSUP, "An object store has no locks", str(path))

    def reading(self, path: Path) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def has_readers(self, path: Path) -> bool:
        return False


class _S3(ObjectFiles):
    options: Any = {"max_concurrency": _PARTS_AT_ONCE}  # noqa: RUF012

    def put_if(self, path: Path, data: bytes, stamp: object | None) -> None:
        condition = {"IfNoneMatch": "*"} if stamp is None else {"IfMatch": stamp}
        with _as_os_error(path):
            try:
                self.system.call_s3("put_object", Body=data, **_address(path), **condition)
            except OSError as error:
                reply = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
                if isinstance(error, FileExistsError) or reply.get("HTTPStatusCode") in (409, 412):
                    raise Overtaken from None
                raise

    def abort_uploads(self, directory: Path, names: Collection[str]) -> None:
        for name in names:
            with _as_os_error(directory):
                bucket, key = _address(directory / name).values()
                found = self.system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key)
                for upload in found.get("Uploads", ()):
                    self.system.abort_mpu(bucket, upload["Key"], upload["UploadId"])


class _Gcs(ObjectFiles):
    def put_if(self, path: Path, data: bytes, stamp: object | None) -> None:
        bucket, key = _address(path).values()
        url = self.system.base.replace("/storage/v1/", f"/upload/storage/v1/b/{bucket}/o")
        query = {"uploadType": "media", "name": key, "ifGenerationMatch": str(stamp or 0)}
        with _as_os_error(path):
            try:
                self.system.call("POST", url, data=data, **query)
            except FileExistsError:  # That is gcsfs's word for the status 412.
                raise Overtaken from None


def _address(path: Path) -> dict[str, str]:
    return {"Bucket": path.parts[1], "Key": "/".join(path.parts[2:])}


def object_files(protocol: str) -> ObjectFiles:
    return _of_process(protocol, os.getpid())


@functools.cache
def _of_process(protocol: str, process: int) -> ObjectFiles:
    """A forked child cannot use its parent's connections."""
    try:
        return {"s3": _S3, "gs": _Gcs}[protocol](protocol)
    except OSError as error:
        raise CheckpointError(f"cannot reach {protocol}://: {error.strerror}") from None
