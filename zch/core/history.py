"""Which writers made a store's steps, so that one state can be known for another's ancestor.

A step number alone does not do: after a restore, the same number names other records.
"""

from typing import Any, NamedTuple, TypeAlias

import xxhash

from zch import checks, limits

_MOST_STRETCHES = 64
# Begins the author of a step that alters or drops a table. No delta can span one.
RETABLING = "tables-"


class Stretch(NamedTuple):
    """Consecutive steps by one author, who never makes two states with one step."""

    author: str
    last_step: int


History: TypeAlias = tuple[Stretch, ...]


def author_from(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def extended(history: History, author: str, step: int) -> History:
    earlier = history[:-1] if history and history[-1].author == author else history
    return (*earlier[1 - _MOST_STRETCHES :], Stretch(author, step))


def passes_through(history: History, end: Stretch) -> bool:
    return any(s.author == end.author and s.last_step >= end.last_step for s in history)


def was_retabled_after(history: History, step: int) -> bool:
    return any(s.author.startswith(RETABLING) and s.last_step > step for s in history)


def last_shared_step(ours: History, theirs: History) -> int:
    """Where two histories part, or 0 if they have no author in common."""
    ends = dict(theirs)
    return max((min(last, ends[author]) for author, last in ours if author in ends), default=0)


def continues(later: History, earlier: History) -> bool:
    """Whether `later` is all of `earlier`, and then the steps of at most one more author."""
    ends = dict(later)
    return all(ends.get(author, -1) >= last for author, last in earlier[1 - _MOST_STRETCHES :])


def read_history(pairs: Any) -> History:
    """Raises ValueError or TypeError unless `pairs` is one."""
    history = tuple(Stretch(*pair) for pair in pairs)
    checks.integer("the length of the history", len(history), 0, _MOST_STRETCHES)
    for author, last_step in history:
        checks.integer("the length of an author", len(str.encode(author)), 1, 64)
        checks.integer("a step of the history", last_step, 0, limits.MAX_CLOCK)
    return history
