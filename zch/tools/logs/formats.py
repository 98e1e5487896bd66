"""Tells a log's format from its content."""

import itertools
import re
from collections.abc import Iterator

from zch.errors import InvalidInput
from zch.tools.logs.cells import Block
from zch.tools.logs.delimited import delimited_blocks
from zch.tools.logs.events import LogSpec
from zch.tools.logs.json_lines import json_blocks
from zch.tools.logs.parquet import parquet_blocks
from zch.tools.logs.source import open_source

_HEAD_LINES = 100  # The header is looked for in this many lines that are not blank.
_HEAD_CHARACTERS = 2**22
_JSON = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*(\{|$))""")


def read_blocks(spec: LogSpec) -> Iterator[Block]:
    with open_source(spec.path) as source:
        if re.match(rb"PAR1[\0-\x08\x15]", source.head):
            _refuse_columns(spec, "Parquet")
            yield from parquet_blocks(spec, source)
            return
        lines, head, filled = source.lines(spec.encoding), [], []
        for line in lines:
            head.append(line)
            if line.strip():
                filled.append(line)
            if len(filled) == _HEAD_LINES or source.characters_read > _HEAD_CHARACTERS:
                break
        if not filled:
            raise InvalidInput(f"{spec.path} is empty; check the path")
        objects = sum(line.lstrip().startswith('{"') and "}" in line[-4:] for line in filled[1:])
        # JSON below a comment gets JSON's error, not a list of strange columns.
        if _JSON.match(filled[0]) or (objects > len(filled) / 2 and filled[0][0] in "#/`"):
            _refuse_columns(spec, "JSON Lines")
            yield from json_blocks(spec, source, itertools.chain(head, lines))
        else:
            yield from delimited_blocks(spec, source, head, lines)


def _refuse_columns(spec: LogSpec, kind: str) -> None:
    if spec.columns is not None:
        raise InvalidInput(f"{spec.path} is {kind}, which names its columns; leave --columns out")
