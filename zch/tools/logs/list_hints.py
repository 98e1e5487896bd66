"""Notices a column whose cells look like lists, but with another separator than the log's."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from zch.tools.logs.cells import Cells, is_text, matches

_SEPARATORS = " ,;|^"
_SAMPLE = 500
_SHORTEST_HASH = 6


def likely_list(cells: Cells, list_separator: str) -> tuple[str, str] | None:
    """A separator, and a cell that has it. Names and phrases, such as `BANK CHARGES`, give None."""
    if not is_text(cells):
        return None
    values = pc.utf8_trim_whitespace(pc.unique(cells).drop_null())
    suspects = values.filter(matches(values, rf"[^\[({{].*[{_SEPARATORS}].*"))
    texts = [
        t for t in suspects[:_SAMPLE].to_pylist() if not (list_separator and list_separator in t)
    ]
    for separator in _SEPARATORS:
        lists = {t: [item.strip() for item in t.split(separator)] for t in texts if separator in t}
        if len(lists) > 1 and (
            _are_codes(list(lists.values())) or _recur(lists, separator, values)
        ):
            return separator, next(iter(lists))
    return None


def _are_codes(lists: list[list[str]]) -> bool:
    return sum(_are_alike([item for item in items if item]) for items in lists) > len(lists) / 2


def _are_alike(items: list[str]) -> bool:
    """All have digits, and one shape as in `N1 N22`, or one length as hashes and UUIDs do."""
    shapes = {re.sub(r"[^\W\d]+", "a", re.sub(r"\d+", "9", item)) for item in items}
    are_hashes = len(set(map(len, items))) == 1 and len(items[0]) >= _SHORTEST_HASH
    return all("9" in shape for shape in shapes) and (len(shapes) == 1 or are_hashes)


def _recur(lists: dict[str, list[str]], separator: str, values: Cells) -> bool:
    """Words, as in `Action,Drama`: most are cells on their own too, or few make many lists."""
    items = {item for each in lists.values() for item in each if item}
    alone = pc.sum(pc.is_in(values, pa.array(list(items), values.type))).as_py() or 0
    # In prose a mark has a space after it.
    is_tight = separator != " " and not any(f"{separator} " in text for text in lists)
    has_any_length = len({len(each) for each in lists.values()}) > 1
    return alone > len(items) / 2 or (is_tight and has_any_length and len(items) <= 2 * len(lists))
