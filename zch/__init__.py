"""A re-shardable zero-collision embedding service for PyTorch recommenders."""

import importlib
from typing import TYPE_CHECKING, Any

from zch import init, optim
from zch.core.ids import bucket_of, ids_of
from zch.errors import (
    CheckpointError,
    InvalidInput,
    OutOfMemory,
    OutOfStep,
    Unauthorized,
    Unavailable,
    ZchError,
)
from zch.tables import Table

if TYPE_CHECKING:
    from zch.checkpoint.extra import load_extra
    from zch.nn.bags import Feature
    from zch.nn.collection import EmbeddingCollection
    from zch.nn.embedding import Embedding, EmbeddingBag
    from zch.nn.managed_hash import ManagedCollisionHash
    from zch.nn.optimizer import StoreOptimizer
    from zch.store import Store, connect

__all__ = [
    "CheckpointError",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Feature",
    "InvalidInput",
    "ManagedCollisionHash",
    "OutOfMemory",
    "OutOfStep",
    "Store",
    "StoreOptimizer",
    "Table",
    "Unauthorized",
    "Unavailable",
    "ZchError",
    "bucket_of",
    "connect",
    "ids_of",
    "init",
    "load_extra",
    "optim",
]

# These need torch, which workers and the checkpoint commands must not import.
_LAZY = {
    "Embedding": "zch.nn.embedding",
    "EmbeddingBag": "zch.nn.embedding",
    "EmbeddingCollection": "zch.nn.collection",
    "Feature": "zch.nn.bags",
    "ManagedCollisionHash": "zch.nn.managed_hash",
    "Store": "zch.store",
    "StoreOptimizer": "zch.nn.optimizer",
    "connect": "zch.store",
    "load_extra": "zch.checkpoint.extra",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "torchrec":
            return importlib.import_module("zch.torchrec")
        if name not in _LAZY:
            raise AttributeError(f"module 'zch' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
