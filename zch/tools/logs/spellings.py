"""The way back from IDs to what a log has in their place."""

from zch.tools.logs.events import LogSpec
from zch.tools.logs.id_cells import IdParser
from zch.tools.logs.names import positions_of
from zch.tools.logs.parts import blocks_of, files_of


def spellings_of(spec: LogSpec) -> dict[int, str]:
    """For the IDs of the last column that are not written as themselves. The log has been read."""
    spellings, column = dict[int, str](), spec.ids[-1]
    parse = IdParser(spec, bool(positions_of(column, spec.text_ids)), spellings)
    for _, block in blocks_of(spec, files_of(spec)):
        parse(block.cells[column])
    return spellings
