"""Finds the columns that a user named among those of a file."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

from zch.checks import show
from zch.errors import InvalidInput


class NoSuchColumn(InvalidInput):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def folded(name: str) -> str:
    """`Customer ID`, `customer_id` and `CustomerID` are one name. A header may be a comment."""
    return re.sub(r"^#(?=.)|[\s_\-\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def positions_of(name: str, header: Sequence[str]) -> list[int]:
    """The exact spelling wins, so that columns `a` and `A` can be told apart."""
    exact = [index for index, given in enumerate(header) if given.strip() == name]
    return exact or [index for index, given in enumerate(header) if folded(given) == folded(name)]


def position_of(name: str, header: Sequence[str], where: str) -> int:
    found = positions_of(name, header)
    if len(found) > 1:
        raise InvalidInput(
            f"{where}: columns {found[0] + 1} and {found[1] + 1} are both called {show(name)}; "
            "rename one"
        )
    if not found:
        spelling = {folded(given): given.strip() for given in header if given.strip()}
        close = difflib.get_close_matches(folded(name), spelling, n=1)
        hint = f"did you mean {show(spelling[close[0]])}? " if close else ""
        listed = ", ".join(map(show, list(spelling.values())[:30]))
        raise NoSuchColumn(
            f"{where}: there is no column {show(name)}; {hint}"
            f"{'The' if close else 'the'} columns are {listed}",
            name,
        )
    return found[0]
