"""Settings as users write them, in flags and TOML files."""

import codecs
import difflib
import re
import tomllib
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from zch.checks import show
from zch.errors import InvalidInput
from zch.optim import FTRL, SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, RowwiseAdam
from zch.tables import FusedOptimizer

OPTIMIZERS: dict[str, type[FusedOptimizer]] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "rowwise-adagrad": RowwiseAdagrad,
    "adam": Adam,
    "adamw": AdamW,
    "rowwise-adam": RowwiseAdam,
    "ftrl": FTRL,
}
_MAX_TOML_BYTES = 16 * 2**20


def read_toml(path: Path | str) -> dict[str, Any]:
    """Also as Windows editors save it: with a byte-order mark, in UTF-16 or in Windows-1252."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_TOML_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}; check the path") from None
    if len(data) > _MAX_TOML_BYTES:
        raise InvalidInput(f"{path} is too large for a file of settings; check the path")
    text = ""
    try:
        text = _text_of(data).replace("\r\n", "\n").replace("\r", "\n")
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}{_lookalike(text, error)}") from None


def _lookalike(text: str, error: Exception) -> str:
    """Web pages and word processors put in characters that look right, or cannot be seen."""
    if not (place := re.search(r"\(at line (\d+), column (\d+)\)$", str(error))):
        return ""
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if found.isascii():
        return ""
    if found in "\xa0\u2007\u202f":
        return "; that is a non-breaking space, so type a plain one"
    name = unicodedata.name(found, "character").lower()
    return f"; that is U+{ord(found):04X} ({name}), so retype the line in plain characters"


def _text_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def whole(value: Any) -> Any:
    """TOML reads 1e9 as a float."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if exact else value


def as_choice(given: Any) -> Any:
    """`Rowwise_Adagrad` is `rowwise-adagrad`."""
    return given.strip().lower().replace("_", "-") if isinstance(given, str) else given


def check_keys(where: str, given: Any, allowed: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{where} must be a table of settings, not {show(given)}")
    for key in given:
        if key not in allowed:
            close = difflib.get_close_matches(str(key)[:100].lower(), allowed, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(allowed)}"
            raise InvalidInput(f"{where} has no setting {show(key)}; {hint}")
