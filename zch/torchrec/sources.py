"""A saved state_dict, or a distributed checkpoint, as flat keys. No code in either is run."""

import io
import itertools
import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from zch.checkpoint.files import File, naming
from zch.checks import show
from zch.errors import CheckpointError, ZchError

_METADATA = ".metadata"
_MOST_DEPTH = 32
# All that the pickle of a distributed checkpoint's metadata may name, beside dtypes.
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
        "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
    "collections": "OrderedDict",
}


class Source(Protocol):
    # Every key, nested ones joined by dots; its tensor's shape, or None for a plain value.
    shapes: Mapping[str, tuple[int, ...] | None]

    def read(self, key: str) -> Any: ...


def open_source(path: Path) -> Source:
    if path.name == _METADATA or path.suffix == ".distcp":
        path = path.parent
    with naming(path, "read"):
        if not path.is_dir():
            return _SavedFile(path)
        if not (path / _METADATA).is_file():
            raise CheckpointError(
                f"{path} has no {_METADATA}, so it is no distributed checkpoint. Copy that hidden "
                "file too; or name the file that torch.save wrote"
            )
        return _Distributed(path)


class _SavedFile:
    def __init__(self, path: Path) -> None:
        with open(path, "rb"):  # For the system's own reason, if it cannot be read.
            pass
        try:
            if path.suffix == ".safetensors":
                from safetensors.torch import load_file

                loaded = load_file(path)
            else:
                mapped = _check_archive(path)
                loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError:
            raise CheckpointError(
                f"{path} holds more than tensors and plain values, or is not from torch.save. Save "
                "model.state_dict() rather than the model; save a sharded model with "
                "torch.distributed.checkpoint"
            ) from None
        except Exception as error:  # Whatever its readers raise for a damaged file.
            raise _unreadable(path, error) from None
        self._values = dict(_flattened(loaded, ()))
        self.shapes: Mapping[str, tuple[int, ...] | None] = {
            key: tuple(value.shape) if isinstance(value, torch.Tensor) else None
            for key, value in self._values.items()
        }

    def read(self, key: str) -> Any:
        return self._values[key]


def _check_archive(file: Path | io.BytesIO) -> bool:
    """Whether it is in torch's zip format, whose checksums torch.load does not look at."""
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.CRC:  # torch can be told to write none.
                with archive.open(entry) as part:
                    while part.read(1 << 20):  # The last read compares it.
                        pass
    return True


def _flattened(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """As torch.distributed.checkpoint names them: a list of plain values stays one value."""
    nested = (Mapping, list, tuple, torch.Tensor)
    if isinstance(value, list | tuple) and any(isinstance(item, nested) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping) or len(path) >= _MOST_DEPTH:
        yield ".".join(path), value
        return
    for key, item in value.items():
        yield from _flattened(item, (*path, str(key)))


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # Where it was saved, perhaps on another system.
            return lambda *parts: "/".join(parts)
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_CLASSES.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no such metadata does")
        return super().find_class(module, name)


class _Distributed:
    """torch's own loader unpickles freely, and needs a process group for some checkpoints."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        try:
            with open(directory / _METADATA, "rb") as file:
                self._metadata: Metadata = _MetadataUnpickler(file).load()
            entries = self._metadata.state_dict_metadata
            # The entries go by the rank that wrote them; the planner kept the model's order.
            order = self._metadata.planner_data
            first = {key: entries[key] for key in order or () if key in entries}
            self.shapes: Mapping[str, tuple[int, ...] | None] = {
                key: tuple(entry.size) if isinstance(entry, TensorStorageMetadata) else None
                for key, entry in (first | entries).items()
            }
        except Exception as error:  # Whatever a damaged pickle raises.
            raise _unreadable(directory / _METADATA, error) from None

    def read(self, key: str) -> Any:
        entry = self._metadata.state_dict_metadata[key]
        try:
            if not isinstance(entry, TensorStorageMetadata):
                return self._piece(MetadataIndex(key))
            if sum(math.prod(chunk.sizes) for chunk in entry.chunks) != math.prod(entry.size):
                raise ValueError("its pieces do not fill it")
            whole = torch.empty(entry.size, dtype=entry.properties.dtype)
            for chunk in entry.chunks:
                ends = map(sum, zip(chunk.offsets, chunk.sizes, strict=True))
                place = tuple(itertools.starmap(slice, zip(chunk.offsets, ends, strict=True)))
                if math.prod(chunk.sizes):
                    piece = self._piece(MetadataIndex(key, chunk.offsets))
                    whole[place] = piece.detach().reshape(chunk.sizes)
            return whole
        except ZchError:
            raise
        except pickle.UnpicklingError:
            raise CheckpointError(
                f"{show(key)} in {self._directory} holds more than tensors and plain values; save "
                "the checkpoint without it"
            ) from None
        except Exception as error:  # Whatever its readers raise for a damaged file.
            raise _unreadable(f"{show(key)} in {self._directory}", error) from None

    def _piece(self, index: MetadataIndex) -> Any:
        where = self._metadata.storage_data[index]
        if Path(where.relative_path).name != where.relative_path:
            raise ValueError(
                f"it names the file {show(where.relative_path)}, outside the directory"
            )
        if getattr(where, "transform_descriptors", None):
            raise CheckpointError(
                f"{self._directory} is compressed or otherwise transformed; save it again without "
                "the writer's _extensions"
            )
        with File.open(self._directory / where.relative_path) as file:
            data = io.BytesIO(file.read(where.offset, where.length))
        _check_archive(data)
        data.seek(0)
        return torch.load(data, map_location="cpu", weights_only=True)


def _unreadable(what: object, error: Exception) -> CheckpointError:
    reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
    return CheckpointError(f"cannot read {what}: {reason}. Copy it again from its source")
