"""`--export-items`: each item's vector beside its own text or number, as Parquet."""

import dataclasses
import os
import tempfile
from pathlib import Path

from zch.checkpoint.files import naming
from zch.errors import InvalidInput, warn
from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import require_readers
from zch.tools.train.retrieval import Catalogue


def check_can_export(path: Path, log: LogSpec) -> None:
    """Before the training, rather than after it."""
    require_readers()
    from zch.tools.logs.parts import files_of

    if path.is_dir() or not path.parent.is_dir():
        raise InvalidInput(
            f"--export-items must name a file in a directory that exists, not {path}"
        )
    if path.exists() and any(file.exists() and path.samefile(file) for file in files_of(log)):
        raise InvalidInput(f"--export-items would overwrite the log {path}; name another file")
    if any(
        path.resolve().is_relative_to(Path(part).resolve()) for part in (log.path, *log.more_paths)
    ):
        raise InvalidInput(f"{path} would be read as a part of the log; export to another folder")
    with naming(path, "write"):
        tempfile.TemporaryFile(dir=path.parent).close()


def export_items(path: Path, log: LogSpec, catalogue: Catalogue, rows: int) -> None:
    """`rows` are those of the items' table."""
    import pyarrow as pa  # Reading the log has checked that it is there.
    import pyarrow.parquet as pq

    from zch.tools.logs.spellings import spellings_of

    ids, events, has_row, vectors = catalogue
    if others := rows - int(has_row.sum()):
        warn(
            f"{others:,} trained items are not in this log, and only a log has their names, "
            f"so {path} lacks them. Store.export gives all rows by ID"
        )
    spellings = spellings_of(dataclasses.replace(log, dense=(), time=None))
    columns = {
        "item": [spellings.get(id_, str(id_)) for id_ in ids.tolist()] if spellings else ids,
        "id": ids,
        "events": events,
        "trained": has_row.numpy(),
        "vector": pa.FixedSizeListArray.from_arrays(vectors.numpy().ravel(), vectors.shape[1]),
    }
    # An index may be reading the last export.
    with naming(path, "write"), tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        with open(draft := Path(folder, "items"), "wb") as file:
            pq.write_table(pa.table(columns), file)
        os.replace(draft, path)
