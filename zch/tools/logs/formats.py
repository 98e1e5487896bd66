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
from zch.tools.logs.source import EmptyFile, open_source

_HEAD_LINES = 100  # The header is looked for in this many lines that are not blank.
_HEAD_CHARACTERS = 2**22
_JSON = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*(\{|$))""")
_SHEET = "save the sheet as CSV"
_CONVERT = "write it again as Parquet or CSV, after reading it with"
# By how a file begins.
_UNREADABLE = {
    rb"PK\x03\x04": f"is an Excel workbook or a zip archive; {_SHEET}, or unpack the archive",
    rb"\xd0\xcf\x11\xe0": f"is an Excel workbook; {_SHEET}",
    rb"\x1f\x8b": "is compressed twice; unpack it once",
    rb"(?s).{257}ustar[\0 ]": "is a tar archive; unpack it",
    rb"ARROW1\0|FEA1.*\0": f"is an Arrow or Feather file; {_CONVERT} `pandas.read_feather`",
    rb"(?s)ORC[^ -~].*\0": f"is an ORC file; {_CONVERT} `pandas.read_orc`",
    rb"Obj\x01": f"is an Avro file; {_CONVERT} `polars.read_avro`",
    rb"SQLite format 3\0": f"is an SQLite database; {_CONVERT} `pandas.read_sql`",
    rb"\x89HDF": f"is an HDF5 file; {_CONVERT} `pandas.read_hdf`",
    rb"\x93NUMPY": f"is a NumPy array; {_CONVERT} `numpy.load`",
    rb"\x80[\x02-\x05]": f"is a pickle; if you trust it, {_CONVERT} `pandas.read_pickle`",
    rb"(?s)...\0{5}....\n": f"is a TFRecord file; {_CONVERT} `tf.data.TFRecordDataset`",
}
# Each line is a label, and then features. By name: a line's pattern, and what to make a column of.
_LABEL = r"[-+]?[0-9.]+"
_SPARSE_FORMATS = {
    "libffm": (rf"{_LABEL}(\s+\w+:\w+:[-+.e0-9]+)+", "field"),
    "LIBSVM": (rf"{_LABEL}(\s+(qid|\d+):[-+.e0-9]+)+(\s+#.*)?", "kind of feature"),
    "Vowpal Wabbit's": (rf"{_LABEL}( [0-9.]+)?( '\w+)? \|\w* [^|]+(\|\w* [^|]+)*", "namespace"),
}


def read_blocks(spec: LogSpec) -> Iterator[Block]:
    with open_source(spec.path) as source:
        for beginning, complaint in _UNREADABLE.items():
            if re.match(beginning, source.head):
                raise InvalidInput(f"{spec.path} {complaint}")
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
            raise EmptyFile(f"{spec.path} is empty; check the path")
        if spec.separator is None:
            _refuse_sparse_formats(spec, filled)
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


def _refuse_sparse_formats(spec: LogSpec, lines: list[str]) -> None:
    for name, (pattern, column) in _SPARSE_FORMATS.items():
        # With --columns, `1 | a` is a row whose separator is a bar, and likewise with a tab.
        if (spec.columns is None or not re.search("[|\t]", lines[0])) and all(
            re.fullmatch(pattern, line.strip()) for line in lines
        ):
            raise InvalidInput(
                f"{spec.path} is in {name} format, and zch reads CSV, TSV, JSON Lines and Parquet; "
                f"write it again with a header, a column for the label, and one for each {column}"
            )
