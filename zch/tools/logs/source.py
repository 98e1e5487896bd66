"""A log's bytes and text: compression, encodings and line ends."""

import contextlib
import io
import itertools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, BinaryIO

import chardet
from xopen import xopen

from zch.errors import InvalidInput

MAX_LINE = 2**24  # In characters. It bounds the memory that a file without line ends takes.
_CHUNK = 2**18
_HEAD_BYTES = 512
_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class EmptyFile(InvalidInput):
    """It has not even a header."""


class Source:
    """One pass over a file, unpacked if need be."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = os.fstat(file.fileno()).st_size
        self.characters_read = 0
        self._file = file
        self.head = self._from_start().read(_HEAD_BYTES)
        self.stream = self._from_start()
        self.is_packed = self.stream is not file

    def _from_start(self) -> IO[bytes]:
        self._file.seek(0)
        return xopen(self._file, "rb", threads=0)

    def bytes_read(self) -> int:
        return self.size if self._file.closed else self._file.tell()

    def lines(self, encoding: str | None) -> Iterator[str]:
        """The physical lines, each ending in a line feed."""
        return itertools.chain.from_iterable(map(io.StringIO, self._chunks(encoding)))

    def _chunks(self, named: str | None) -> Iterator[str]:
        found = chardet.detect(self.head, include_encodings=_UNICODE, no_match_encoding="utf-8")
        encoding = named or (found["encoding"] or "utf-8").lower()
        may_be_windows = named is None and encoding == "utf-8"
        try:
            text = io.TextIOWrapper(
                self.stream, encoding, "surrogateescape" if may_be_windows else "strict"
            )
        except LookupError:
            raise InvalidInput(f"--encoding {encoding} is unknown; write it as in cp1251") from None
        line = 1
        with text:
            while chunk := self._next_chunk(text, line):
                if may_be_windows and not chunk.isascii() and _ESCAPED_BYTE.search(chunk):
                    chunk = "".join(
                        map(self._as_windows, io.StringIO(chunk), itertools.count(line))
                    )
                self.characters_read += len(chunk)
                line += chunk.count("\n")
                # Files that were joined have a byte-order mark at each seam.
                yield chunk.removeprefix("\ufeff").replace("\n\ufeff", "\n")
            # Python takes a damaged one among joined bzip2 or xz streams for the end of the file.
            if self.is_packed and self._file.tell() < self.size:
                raise EOFError(f"it cannot be unpacked beyond line {line - 1}")

    def _next_chunk(self, text: io.TextIOWrapper, line: int) -> str:
        """Whole lines, of which the first has that number."""
        try:
            chunk, rest = text.read(_CHUNK), text.readline(MAX_LINE)
        except UnicodeDecodeError:  # It does not tell the line, so a second pass looks for it.
            again = io.TextIOWrapper(self._from_start(), text.encoding, "replace")
            line = next((at for at, each in enumerate(again, 1) if "\ufffd" in each), line)
            raise self._not_text(line, text.encoding) from None
        if len(rest) == MAX_LINE:
            line += chunk.count("\n")
            raise InvalidInput(
                f"{self.path}, line {line}: it is longer than {MAX_LINE:,} characters; "
                "a log has one row to a line"
            )
        chunk += rest
        if "\0" in chunk:
            line += chunk.count("\n", 0, chunk.index("\0"))
            raise InvalidInput(
                f"{self.path}, line {line}: it has a NUL byte, so it is not text; delete the byte, "
                "name the encoding with --encoding, or export the log as CSV, JSON Lines or Parquet"
            )
        if chunk and not chunk.endswith("\n"):
            chunk = chunk.removesuffix("\x1a") + "\n"  # DOS's end-of-file mark.
        return chunk

    def _as_windows(self, text: str, line: int) -> str:
        """A line that is not UTF-8 is Windows-1252.

        This is a rule and no guess, as an ID is the hash of its text: what a line means must not
        depend on the other lines, nor on a library's version.
        """
        if not _ESCAPED_BYTE.search(text):
            return text
        try:
            return text.encode("utf-8", "surrogateescape").decode("cp1252")
        except UnicodeDecodeError:
            raise self._not_text(line, "UTF-8 or Windows-1252") from None

    def _not_text(self, line: int, encoding: str) -> InvalidInput:
        return InvalidInput(
            f"{self.path}, line {line}: it is not text in {encoding}; if this is a CSV or JSON "
            "Lines file, name its encoding with --encoding"
        )


@contextlib.contextmanager
def open_source(path: Path) -> Iterator[Source]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InvalidInput(
                f"{path} is a pipe or a device; name a file, as a log is read more than once"
            )
        # A file without a name makes xopen go by its content, as browsers unpack without renaming.
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            yield Source(path, file)
    except UnicodeError as error:
        raise InvalidInput(f"cannot decode {path}: {error}; check --encoding") from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from None
        if not _is_of_unpacking(error):
            raise
        raise InvalidInput(
            f"{path} is a cut-off or damaged compressed file ({error}); copy or download it again"
        ) from None


def _is_of_unpacking(error: Exception) -> bool:
    """The libraries behind xopen have no class of errors in common."""
    own = ("IsalError", "LZMAError", "ZstdError", "error")
    return isinstance(error, EOFError | OSError) or type(error).__name__ in own
