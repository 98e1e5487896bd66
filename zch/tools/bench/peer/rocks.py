"""Rows in RocksDB, read and written in batches, and updated by NumPy."""

import numpy as np
import rocksdict
import torch
from torch import Tensor

from zch.core.native import Floats, Int64s
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Side
from zch.tools.bench.traffic import Positions, known_rows

_FILL_ROWS = 2**16
# Of its memory, as in RocksDB's guide to tuning. The rest is its block cache.
_SHARE_FOR_WRITES = 0.25


class RocksTable(Side):
    """One table with row-wise Adagrad. A value is a row's weights, and then its state."""

    def __init__(self, options: Options, directory: str, cache_bytes: int) -> None:
        super().__init__(options)
        self._settings = vars(options.table().optimizer)
        self._db = rocksdict.Rdict(directory, _settings(cache_bytes))
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True  # A spill file is scratch too.
        # In the order of their keys, which leaves RocksDB nothing to compact.
        for positions in self.ids.argsort().split(_FILL_ROWS):
            rows = torch.nn.functional.pad(known_rows(positions, options.dim), (0, 1))
            self._write(_keys(self.ids[positions].numpy()), rows.numpy())
        self._db.flush()

    def _read(self, keys: list[bytes]) -> Floats:
        values = bytearray().join(self._db.get(keys))
        return np.frombuffer(values, np.float32).reshape(len(keys), -1)

    def _write(self, keys: list[bytes], rows: Floats) -> None:
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in zip(keys, rows.view(f"V{rows[0].nbytes}").ravel().tolist(), strict=True):
            batch.put(key, value)
        self._db.write(batch, self._unlogged)

    def work(self, batch: dict[str, tuple[Tensor, Tensor]]) -> list[Tensor]:
        ((ids, gradients),) = batch.values()
        distinct, inverse = np.unique(ids.numpy(), return_inverse=True)
        rows = self._read(keys := _keys(distinct))
        weights, state = rows[:, :-1], rows[:, -1:]
        output = torch.from_numpy(weights[inverse])
        # torch's sum by index is several times as fast as NumPy's.
        summed = torch.zeros(weights.shape).index_add_(0, torch.from_numpy(inverse), gradients)
        state += np.square(summed.numpy()).mean(axis=1, keepdims=True)
        weights -= self._settings["lr"] / (np.sqrt(state) + self._settings["eps"]) * summed.numpy()
        self._write(keys, rows)
        return [output]

    def rows(self, positions: Positions) -> list[Tensor]:
        return [torch.from_numpy(self._read(_keys(self.ids[positions[0]].numpy()))[:, :-1])]

    def close(self) -> None:
        self._db.close()


def _keys(ids: Int64s) -> list[bytes]:
    keys: list[bytes] = ids.astype(">i8").view("V8").tolist()
    return keys


def _settings(cache_bytes: int) -> rocksdict.Options:
    blocks = rocksdict.BlockBasedOptions()
    blocks.set_block_cache(rocksdict.Cache(int(cache_bytes * (1 - _SHARE_FOR_WRITES))))
    blocks.set_bloom_filter(10, False)  # Filters and indexes are outside the cache, as ours is.
    settings = rocksdict.Options(raw_mode=True)
    settings.set_block_based_table_factory(blocks)
    settings.set_write_buffer_size(int(cache_bytes * _SHARE_FOR_WRITES / 2))
    settings.set_max_write_buffer_number(2)
    settings.set_compression_type(rocksdict.DBCompressionType.none())
    settings.set_use_direct_reads(True)
    settings.set_use_direct_io_for_flush_and_compaction(True)
    return settings
