"""Reads every checkpoint under a directory with a zch that has no torch. See check_install.py."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

import zch


def main(directory: Path) -> None:
    assert importlib.util.find_spec("torch") is None and importlib.util.find_spec("grpc") is None
    assert zch.bucket_of(zch.ids_of([1], numpy=True), numpy=True).tolist() == [229]
    rows_read = 0
    for manifest in directory.rglob("manifest.json"):
        with zch.open(manifest.parent) as saved:
            for table in saved.tables:
                ids, rows = saved.export(table)
                assert np.array_equal(saved.lookup({table: ids})[table], rows)
                assert saved.contains(table, ids).all()
                rows_read += len(ids)
    assert rows_read


if __name__ == "__main__":
    main(Path(sys.argv[1]))
