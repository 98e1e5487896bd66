"""A log's bytes and text: compression, encodings and line ends."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import re
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from zch.errors import InvalidInput

MAX_LINE = 2**24  # In characters. It bounds the memory that a file without line ends takes.
_CHUNK = 2**18
_SHEET = "save the sheet as CSV"
_UNREADABLE = {
    rb"PK\x03\x04": f"is an Excel workbook or a zip archive; {_SHEET}, or unpack the archive",
    rb"\xd0\xcf\x11\xe0": f"is an Excel workbook; {_SHEET}",
    rb"BZh\d1AY": "is compressed with bzip2; unpack it, or use gzip",
    rb"\xfd7zXZ": "is compressed with xz; unpack it, or use gzip",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it, or use gzip",
    rb"\x1f\x8b": "is gzipped twice; unpack it once",
    rb"(?s).{257}ustar[\0 ]": "is a tar archive; unpack it",
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")

# A decoder's own error would not tell the line, so bad bytes are marked and found afterwards.
codecs.register_error("zch.mark", lambda error: ("\0", cast(UnicodeDecodeError, error).end))


class Source:
    """One pass over a file, unzipped if need be."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self.size = os.fstat(file.fileno()).st_size
        self.characters_read = 0
        self._file = file
        self.zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        self.stream = cast(IO[bytes], gzip.GzipFile(fileobj=file)) if self.zipped else file
        self.head = self.stream.read(512)
        self.stream.seek(0)
        for magic, complaint in _UNREADABLE.items():
            if re.match(magic, self.head):
                raise InvalidInput(f"{path} {complaint}")

    def bytes_read(self) -> int:
        return self.size if self._file.closed else self._file.tell()

    def lines(self, encoding: str | None) -> Iterator[str]:
        """The physical lines, each ending in a line feed."""
        return itertools.chain.from_iterable(map(io.StringIO, self._chunks(encoding)))

    def _chunks(self, encoding: str | None) -> Iterator[str]:
        encoding = encoding or self._evident_encoding()
        errors = "zch.mark" if encoding else "surrogateescape"
        try:
            text = io.TextIOWrapper(self.stream, encoding or "utf-8", errors)
        except LookupError:
            raise InvalidInput(f"--encoding {encoding} is unknown; write it as in cp1251") from None
        line = 1
        with text:
            while chunk := text.read(_CHUNK):
                rest = text.readline(MAX_LINE)
                if len(rest) == MAX_LINE:
                    line += chunk.count("\n")
                    raise InvalidInput(
                        f"{self.path}, line {line}: it is longer than {MAX_LINE:,} characters; "
                        "a log has one row to a line"
                    )
                chunk += rest
                if not chunk.endswith("\n"):
                    chunk = chunk.removesuffix("\x1a") + "\n"  # DOS's end-of-file mark.
                if "\0" in chunk or (not chunk.isascii() and _NOT_TEXT.search(chunk)):
                    chunk = self._mended(chunk, line, encoding)
                self.characters_read += len(chunk)
                line += chunk.count("\n")
                # Files that were joined have a byte-order mark at each seam.
                yield chunk.removeprefix("\ufeff").replace("\n\ufeff", "\n")

    def _evident_encoding(self) -> str | None:
        for mark, encoding in _MARKS.items():
            if self.head.startswith(mark):
                return encoding
        for half, encoding in (self.head[1::2], "utf-16-le"), (self.head[::2], "utf-16-be"):
            if half.count(0) > len(half) / 2:
                return encoding
        return None

    def _mended(self, chunk: str, first_line: int, encoding: str | None) -> str:
        """Reads as Windows-1252 each line that is not UTF-8, so no line depends on another."""
        lines = chunk.split("\n")
        for index, line in enumerate(lines):
            if encoding is None and "\0" in line:
                raise InvalidInput(
                    f"{self.path}, line {first_line + index}: it has a NUL byte, so it is not "
                    "text; delete the byte, or export the log as CSV, JSON Lines or Parquet"
                )
            if _NOT_TEXT.search(line):
                if encoding is None:
                    line = line.encode("utf-8", "surrogateescape").decode("cp1252", "zch.mark")
                if "\0" in line:
                    raise InvalidInput(
                        f"{self.path}, line {first_line + index}: it is not text in "
                        f"{encoding or 'UTF-8 or Windows-1252'}; if this is a CSV or JSON Lines "
                        "file, name its encoding with --encoding"
                    )
                lines[index] = line
        return "\n".join(lines)


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InvalidInput(
                f"{path} is a directory or a pipe; name one file, as a log is read more than once"
            )
        with open(path, "rb") as file:
            yield Source(path, file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidInput(
            f"{path} is a cut-off or damaged gzip file ({error}); copy or download it again"
        ) from None
    except UnicodeError as error:
        raise InvalidInput(f"cannot decode {path}: {error}; check --encoding") from None
    except OSError as error:
        raise InvalidInput(
            f"cannot read {path}: {error.strerror or error}; check the path"
        ) from None
