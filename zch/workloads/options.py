"""Settings as users write them, in flags and TOML files."""

import codecs
import difflib
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from zch.checks import show
from zch.errors import InvalidInput
from zch.optim import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad
from zch.tables import Optimizer

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": SGD,
    "adagrad": Adagrad,
    "rowwise-adagrad": RowwiseAdagrad,
    "adam": Adam,
    "adamw": AdamW,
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
    try:
        return tomllib.loads(_text_of(data).replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}") from None


def _text_of(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def check_keys(where: str, given: Any, allowed: Collection[str]) -> None:
    if not isinstance(given, Mapping):
        raise InvalidInput(f"{where} must be a table of settings, not {show(given)}")
    for key in given:
        if key not in allowed:
            close = difflib.get_close_matches(str(key)[:100].lower(), allowed, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(allowed)}"
            raise InvalidInput(f"{where} has no setting {show(key)}; {hint}")
