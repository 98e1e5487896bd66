"""Writes a small log, and reads it back as plain lists."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from xopen import xopen

from zch.tools.logs.events import LogSpec
from zch.tools.logs.reading import read_log

PACKINGS = ["gz", "bz2", "xz", "zst"]


def packed(content, packing):
    if packing is None:
        return content
    sink = io.BytesIO()
    with xopen(sink, "wb", format=packing, threads=0) as file:
        file.write(content)
    return sink.getvalue()


def signed(number):
    return number - 2**64 if number >= 2**63 else number


def text_id(text):
    return signed(xxhash.xxh64_intdigest(text.encode()))


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def read(folder, content, ids=("id",), **flags):
    """The file has no extension, so its format can be told only from its content."""
    path = folder / "log"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    result = {name: [] for name in (*ids, "labels", "dense", "times")}
    for events in read_log(LogSpec(path, ids, **flags)):
        for name, (values, lengths) in events.ids.items():
            assert values.dtype == lengths.dtype == np.int64
            result[name] += [each.tolist() for each in np.split(values, lengths.cumsum()[:-1])]
        assert events.labels.dtype == events.dense.dtype == np.float32
        for name in "labels", "dense", "times":
            result[name] += getattr(events, name).tolist()
    return result


def ids_in(folder, content, **flags):
    return read(folder, content, **flags)["id"]
