"""From cells to IDs. What a cell means depends on that cell and the flags alone."""

import re
import uuid
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zch.core.ids import hash_text
from zch.tools.logs.cells import (
    MISSING,
    BadCell,
    Cells,
    JsonFloat,
    Unreadable,
    distinct,
    matches,
    parse_each,
)
from zch.tools.logs.events import IdLists, LogSpec

_WHOLE = r"[-+]?(?:0|[1-9][0-9]*)"
_INTEGER = re.compile(rf"({_WHOLE})(?:([.,])(0+))?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,'\u2019\xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*")
_ADDRESS = re.compile(r"(?:(?:25[0-5]|2[0-4][0-9]|1?[0-9]{1,2})(?:\.|$)){4}")
# `12E4` and `85123E` are codes: programs write a float with a point or a signed exponent.
_SCIENTIFIC = re.compile(r"[-+]?(?:[0-9]+[.,][0-9]+[eE][-+]?|[0-9]+[eE]\+|[0-9][eE]-)[0-9]+")
_FRACTION = re.compile(rf"{_WHOLE}\.[0-9]+")
_NUMBERS = re.compile(r"-?[0-9]+(?:\.[0-9]+)?(?:([,; ]) *-?[0-9]+(?:\.[0-9]+)?)+")
_SHEET_ERROR = re.compile(r"#(?:REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|##+)")
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # How exports keep Excel from dropping zeros.
_QUOTED = r""""((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'"""
_ITEM = re.compile(rf"""\s*(?:(?:{_QUOTED})\s*,?|([^,"'\[\]][^,\[\]]*)(?:,|$))""")
# As PostgreSQL writes an array, and Python a tuple. With text inside, it may be one name or GUID.
_ENTRY = r" *(?:-?[0-9]{1,20}|NULL|None) *"
_SET_OR_TUPLE = re.compile(
    rf"\{{(?:{_ENTRY}(?:,{_ENTRY})*)?\}}|\((?:(?:{_ENTRY},)+(?:{_ENTRY})?)?\)"
)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")
_AS_TEXT = "if the column holds codes, name it in --text-ids"
_EXPORT = "write the column as integers or text, from the original data"


class IdParser:
    def __init__(
        self, spec: LogSpec, as_text: bool, spellings: dict[int, str] | None = None
    ) -> None:
        """`spellings` is told the text of each ID that is a hash, or a number past int64."""
        self._spellings = spellings
        self._separator, self._decimal, self._as_text = spec.list_separator, spec.decimal, as_text

    def __call__(self, cells: Cells) -> IdLists:
        exact_bits = 53
        if isinstance(cells, pa.Array):
            if pa.types.is_integer(cells.type) and not self._as_text:
                present = cells.is_valid().to_numpy(zero_copy_only=False)
                values = cells.drop_null().to_numpy().astype(np.int64)
                if self._spellings is not None and cells.type == pa.uint64():
                    self._spellings |= {i: str(i + 2**64) for i in values[values < 0].tolist()}
                return IdLists(values, present.astype(np.int64))
            item_type = getattr(cells.type, "value_type", cells.type)
            if pa.types.is_nested(cells.type) and pa.types.is_integer(item_type):
                return self._of_integer_lists(cells)
            exact_bits = {pa.float16(): 11, pa.float32(): 24}.get(item_type, 53)
        values, codes = distinct(cells)
        plain = matches(values, r"0|-?[1-9][0-9]{0,17}") & (not self._as_text)
        lists = parse_each(lambda cell: self._ids(cell, exact_bits), values, codes, ~plain)
        lengths = np.ones(len(values), np.int64)
        lengths[~plain] = [len(ids) for ids in lists]
        flat = np.empty(lengths.sum(), np.int64)
        from_plain = np.repeat(plain, lengths)
        unsigned = np.array([each % 2**64 for ids in lists for each in ids], np.uint64)
        flat[~from_plain] = unsigned.view(np.int64)
        if plain.any():
            flat[from_plain] = values.filter(plain).cast(pa.int64()).to_numpy()
        return IdLists(flat, lengths).take(codes)

    def _of_integer_lists(self, cells: Cells) -> IdLists:
        """A long history in each row would be slow to parse item by item."""
        items = self(cells.flatten())
        sizes = pc.list_value_length(cells).fill_null(0).to_numpy()
        rows = np.repeat(np.arange(len(cells)), sizes)[items.lengths > 0]
        return IdLists(items.values, np.bincount(rows, minlength=len(cells)))

    def _ids(self, cell: Any, exact_bits: int) -> list[int]:
        items = cell if isinstance(cell, list) else [cell]
        if isinstance(cell, bytes):  # Some writers of Parquet do not mark text as such.
            try:
                cell = cell.decode()
            except UnicodeDecodeError:
                return [self._hashed(cell)]
        if isinstance(cell, str):
            items = self._split(cell.strip())
        ids = (self._id(item, exact_bits) for item in items)
        return [each for each in ids if each is not None]

    def _split(self, text: str) -> list[str]:
        if formula := _TEXT_FORMULA.fullmatch(text):
            text = formula[1]
        if self._as_text or text in MISSING:
            return [text]
        if text.startswith("[") and text.endswith("]"):
            return self._bracketed(text)
        if _SET_OR_TUPLE.fullmatch(text):
            return text[1:-1].split(",")
        return text.split(self._separator) if self._separator else [text]

    def _bracketed(self, text: str) -> list[str]:
        """A list as JSON, Python or NumPy prints it."""
        inside, items, position = text[1:-1].strip(), [], 0
        if "..." in inside.replace(",", " ").split():
            raise BadCell(text, "is a list that was shortened for display; write it in full")
        if re.fullmatch(r"[-+0-9.eE\s]*", inside):
            return [item.removesuffix(".") for item in inside.split()]
        while position < len(inside):
            if not (item := _ITEM.match(inside, position)):
                raise BadCell(text, f"is not a flat list such as [1, 2]; {_AS_TEXT}")
            if item[3] is None:
                items.append(_unescaped(item[1] or item[2] or ""))
            else:
                items += item[3].split(self._separator) if self._separator else [item[3]]
            position = item.end()
        return items

    def _id(self, value: Any, exact_bits: int) -> int | None:
        if isinstance(value, str):
            return self._id_of_text(value.strip())
        if value is None or value != value:
            return None
        if isinstance(value, bytes):
            try:
                return self._id_of_text(value.decode().strip())
            except UnicodeDecodeError:
                return self._hashed(value)
        if isinstance(value, float | Decimal):
            if (
                isinstance(value, float | JsonFloat)
                and not -(2**exact_bits) < value < 2**exact_bits
            ):
                raise BadCell(value, f"is a float too large to hold an ID exactly; {_EXPORT}")
            if value != int(value):
                raise BadCell(value, f"is not a whole number; {_EXPORT}")
            value = int(value)
        if isinstance(value, bool):
            return self._hashed(str(value).lower())
        if isinstance(value, int | uuid.UUID):
            return self._id_of_text(str(value))
        kind = "an object" if isinstance(value, tuple | dict) else f"a {type(value).__name__}"
        kind = "a time" if isinstance(value, Unreadable) else kind
        raise BadCell(value, f"is no ID but {kind}; write an integer, text or a flat list of them")

    def _id_of_text(self, text: str) -> int | None:
        if self._as_text:
            return self._hashed(text) if text else None
        if text in MISSING:
            return None
        if text[0] not in "0123456789+-#":
            return self._hashed(text)
        digits = self._digits(text)
        if digits is None:
            return self._hashed(text)
        if len(digits) <= 21 and -(2**63) <= int(digits) < 2**64:
            return int(digits) if int(digits) < 2**63 else self._spelled(int(digits), digits)
        return self._hashed(digits)

    def _hashed(self, text: str | bytes) -> int:
        return self._spelled(hash_text(text), text)

    def _spelled(self, id_: int, text: str | bytes) -> int:
        if self._spellings is not None:
            # Bytes that are not UTF-8, and half a surrogate pair, are no text to Parquet.
            shown = (
                text.hex()
                if isinstance(text, bytes)
                else text.encode(errors="backslashreplace").decode()
            )
            self._spellings[(id_ + 2**63) % 2**64 - 2**63] = shown
        return id_

    def _digits(self, text: str) -> str | None:
        """The integer that `text` spells, or None if it is a code."""
        if text.isdigit() and text.isascii():
            return text if text[0] != "0" or text == "0" else None
        grouped = _GROUPED.fullmatch(text)
        if grouped and not _ADDRESS.fullmatch(text):
            if grouped[1] in ".," and self._decimal is None:
                raise BadCell(
                    text,
                    f"is ambiguous as an ID; if {grouped[1]!r} groups thousands, pass --decimal "
                    f"{',' if grouped[1] == '.' else '.'!r}; if it separates IDs, "
                    f"--list-separator {grouped[1]!r}; {_AS_TEXT}",
                )
            if grouped[1] != self._decimal:
                return text.replace(grouped[1], "")
        if integer := _INTEGER.fullmatch(text):
            if integer[2] and _may_be_rounded(integer[1]):
                raise BadCell(text, f"is a float too large to hold an ID exactly; {_EXPORT}")
            return integer[1]
        if _SCIENTIFIC.fullmatch(text):
            raise BadCell(text, f"is a float that may have lost digits; {_EXPORT}; {_AS_TEXT}")
        if _FRACTION.fullmatch(text):
            raise BadCell(text, f"is not a whole number; {_AS_TEXT}")
        if several := _NUMBERS.fullmatch(text):
            raise BadCell(
                text, f"may be several IDs; if so, pass --list-separator {several[1]!r}; {_AS_TEXT}"
            )
        if _SHEET_ERROR.fullmatch(text):
            raise BadCell(text, "is a spreadsheet's error; mend the cell, or empty it")
        return None


def _may_be_rounded(digits: str) -> bool:
    """Whether this is how a float prints that stands for several integers."""
    number = float(digits)
    return abs(number) >= 2**53 and Decimal(digits) in (Decimal(number), Decimal(repr(number)))


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        if escape[1]:
            return chr(int(escape[1], 16))
        return {"n": "\n", "t": "\t", "r": "\r"}.get(escape[2], escape[2])

    # Going through UTF-16 joins the halves in which JSON writes a character past U+FFFF.
    units = _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass")
    return units.decode("utf-16", "surrogatepass")
