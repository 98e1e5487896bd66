"""manifest.json: the one file that says what a checkpoint is."""

import contextlib
import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from zch import checks
from zch.checkpoint.local import LOCAL
from zch.checkpoint.storage import Files, Mode
from zch.core.declarations import from_json, is_bfloat16, to_json
from zch.core.digest import canonical_json
from zch.core.history import read_history
from zch.core.records import StoreState
from zch.core.routing import check_world_size
from zch.errors import CheckpointError
from zch.tables import by_name

MANIFEST = "manifest.json"
FORMAT_VERSION = 2  # Only a checkpoint with a bfloat16 table needs it. The others stay at 1.
DATA_FILE_NAME = re.compile(
    r"((shard|delta)-\d{3}-of-\d{3}|extra)-[0-9a-f]{16}\.safetensors", re.ASCII
)
# Each one slows every load.
MAX_DELTAS = 200

_FORMAT = "zch-checkpoint"
_DTYPES = {
    1: {"ids": "int64", "weights": "float32", "state": "float32"},
    2: {"ids": "int64", "weights": "by table", "state": "float32"},
}
_MAX_MANIFEST_BYTES = 64 * 2**20


@dataclass(frozen=True)
class FileEntry:
    """`checksum` covers the first `checked_bytes`; in a shard, those checksum the rest."""

    name: str
    size: int
    checked_bytes: int
    checksum: str

    def __post_init__(self) -> None:
        # This also keeps a manifest from naming a file outside its directory.
        if not DATA_FILE_NAME.fullmatch(self.name):
            raise ValueError(f"{checks.show(self.name)} is no name of a checkpoint's file")
        checks.integer("a file's size", self.size, 8, 2**63 - 1)
        checks.integer("checked_bytes", self.checked_bytes, 8, self.size)


@dataclass(frozen=True)
class Layer:
    """One save's files, by rank. A delta's hold the changes since the `parent` manifest."""

    shards: tuple[FileEntry, ...]
    parent: str | None = None

    def __post_init__(self) -> None:
        check_world_size(len(self.shards))


@dataclass(frozen=True)
class Manifest:
    state: StoreState
    shards: tuple[FileEntry, ...]
    extra: FileEntry | None = None
    deltas: tuple[Layer, ...] = ()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return Layer(self.shards), *self.deltas

    @property
    def world_size(self) -> int:
        return len(self.layers[-1].shards)

    @property
    def format_version(self) -> int:
        return 2 if any(map(is_bfloat16, self.state.tables.values())) else 1

    @property
    def files(self) -> list[FileEntry]:
        shards = [entry for layer in self.layers for entry in layer.shards]
        return shards + ([self.extra] if self.extra else [])

    @property
    def file_names(self) -> set[str]:
        return {entry.name for entry in self.files}

    @functools.cached_property
    def checksum(self) -> str:
        return _checksum(self._body())

    def deltas_after(self, checksum: str) -> tuple[Layer, ...]:
        """Empty unless the manifest with that checksum is one that this has grown from."""
        parents = [delta.parent for delta in self.deltas]
        return self.deltas[parents.index(checksum) :] if checksum in parents else ()

    def encode(self) -> bytes:
        body = self._body()
        return (json.dumps({**body, "checksum": _checksum(body)}, indent=1) + "\n").encode()

    def _body(self) -> dict[str, Any]:
        state = self.state
        optional = {
            "history": state.history,
            "deltas": [{"shards": _forms(d.shards), "parent": d.parent} for d in self.deltas],
        }
        return {
            "format": _FORMAT,
            "format_version": self.format_version,
            "step": state.step,
            "clock": state.clock,
            "own_clock": state.own_clock,
            "seed": state.seed,
            "world_size": self.world_size,
            "dtypes": _DTYPES[self.format_version],
            "tables": [to_json(state.tables[name]) for name in sorted(state.tables)],
            "shards": _forms(self.shards),
            "extra": vars(self.extra) if self.extra else None,
            **{key: value for key, value in optional.items() if value},
        }


def _forms(entries: tuple[FileEntry, ...]) -> list[dict[str, Any]]:
    return [vars(entry) for entry in entries]


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(canonical_json(body))


def damaged(path: Path, reason: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: {reason}. Copy it again from its source, or use another checkpoint"
    )


def read_manifest(directory: Path, files: Files = LOCAL) -> Manifest:
    path = directory / MANIFEST
    if files.size(path) is None:
        raise CheckpointError(
            f"{path} is missing, so {directory} is no checkpoint; "
            "give the directory that was passed to save()"
        )
    with contextlib.closing(files.open(path, Mode.READ)) as file:
        if (size := file.size()) > _MAX_MANIFEST_BYTES:
            raise damaged(path, "it is too large for a manifest")
        data = bytearray(size)
        file.read_into(memoryview(data), 0)
    try:
        # The checksum is over the values, so an editor's line ends or encoding do no harm.
        body = json.loads(data)
        if not isinstance(body, dict) or body.get("format") != _FORMAT:
            raise CheckpointError(f"{path} is damaged, or is not from zch; use another directory")
        version = checks.integer("format_version", body["format_version"], 1, 2**31)
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this "
                "release reads; upgrade zch"
            )
        if body.pop("checksum") != _checksum(body):
            raise CheckpointError(
                f"{path} is damaged or was edited: its checksum does not match. Copy it again from "
                "its source; change the world size with zch-reshard, and tables with tables="
            )
        return _decode(body)
    except KeyError as error:
        raise damaged(path, f"it lacks {error}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged(path, error) from None


def _decode(body: dict[str, Any]) -> Manifest:
    tables = by_name(from_json(form) for form in body["tables"])
    history = read_history(body.get("history", ()))
    state = StoreState(
        body["seed"], tables, body["step"], body["clock"], body["own_clock"], history
    )
    deltas = tuple(Layer(_entries(d["shards"]), d["parent"]) for d in body.get("deltas", ()))
    if len(deltas) > MAX_DELTAS or not all(isinstance(delta.parent, str) for delta in deltas):
        raise ValueError("it has too many deltas, or one with no parent")
    extra = FileEntry(**body["extra"]) if body["extra"] else None
    manifest = Manifest(state, _entries(body["shards"]), extra, deltas)
    said = check_world_size(body["world_size"]), body["format_version"], body["dtypes"]
    if said != (manifest.world_size, manifest.format_version, _DTYPES[manifest.format_version]):
        raise ValueError("its world size or dtypes do not fit its files")
    return manifest


def _entries(forms: Any) -> tuple[FileEntry, ...]:
    return tuple(FileEntry(**form) for form in forms)
