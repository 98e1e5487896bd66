"""JSON Lines. The standard library parses them: Arrow's reader takes big integers as floats."""

import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from zch.checks import show
from zch.errors import InvalidInput
from zch.tools.logs.cells import BLOCK_CHARACTERS, BLOCK_ROWS, Block, Cells, JsonFloat
from zch.tools.logs.events import LogSpec
from zch.tools.logs.names import position_of, positions_of
from zch.tools.logs.source import Source, open_source

# An object becomes a tuple of pairs, which keeps a repeated key in sight.
_decode = json.JSONDecoder(parse_float=JsonFloat, object_pairs_hook=tuple).decode
_Object = tuple[int, tuple[str, ...], tuple[Any, ...]]  # The line, the keys and the values.


def json_blocks(spec: LogSpec, source: Source, lines: Iterable[str]) -> Iterator[Block]:
    _check_keys_occur(spec)
    wanted, line = spec.wanted, 0

    @functools.lru_cache(1024)
    def positions(keys: tuple[str, ...]) -> list[int | None]:
        where = f"{spec.path}, line {line}"
        return [position_of(n, keys, where) if positions_of(n, keys) else None for n in wanted]

    objects = _objects(spec, lines)
    while True:
        flat: list[Any] = []
        places = []
        limit = source.characters_read + BLOCK_CHARACTERS
        for line, keys, values in objects:
            flat += [None if at is None else values[at] for at in positions(keys)]
            places.append(line)
            if len(places) == BLOCK_ROWS or source.characters_read > limit:
                break
        if not places:
            return
        cells = {name: _packed(flat[at :: len(wanted)]) for at, name in enumerate(wanted)}
        yield Block(cells, places, source.bytes_read())


def _objects(spec: LogSpec, lines: Iterable[str]) -> Iterator[_Object]:
    for line, text in enumerate(lines, 1):
        if not (text := text.strip()):
            continue
        try:
            pairs, fault = _decode(text), ""
        except json.JSONDecodeError as error:
            pairs, fault = None, f" ({error.msg}: column {error.colno})"
        except (ValueError, ArithmeticError, RecursionError):
            pairs, fault = None, " (a number is too large, or the nesting too deep)"
        if not isinstance(pairs, tuple):
            fix = "JSON Lines has one whole object on each line"
            if text[0] == "[" or text == "{":
                fix += f"; `jq -c '{'.[]' if text[0] == '[' else '.'}'` converts other JSON"
            raise InvalidInput(
                f"{spec.path}, line {line}: {show(text)} is not a JSON object{fault}; {fix}"
            )
        keys, values = zip(*pairs, strict=True) if pairs else ((), ())
        yield line, keys, values


def _check_keys_occur(spec: LogSpec) -> None:
    """A row may lack a key, so only the whole file shows that a name is mistyped."""
    unseen, seen, previous = list(spec.wanted), dict[str, None](), None
    with open_source(spec.path) as source:
        for _, keys, _ in _objects(spec, source.lines(spec.encoding)):
            if keys != previous:
                previous = keys
                unseen = [name for name in unseen if not positions_of(name, keys)]
                if not unseen:
                    return
                if len(seen) < 1000:
                    seen.update(dict.fromkeys(keys))
    position_of(unseen[0], list(seen), str(spec.path))


def _packed(values: list[Any]) -> Cells:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {list}:
        kinds = {type(item) for items in values if items for item in items} - {type(None)}
    try:
        return pa.array(values) if kinds in ({int}, {str}, {bool}) else values
    except (OverflowError, UnicodeError):
        return values
