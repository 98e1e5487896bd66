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
    from zch.checkpoint.mapped import open as open
    from zch.nn.bags import Feature
    from zch.nn.collection import EmbeddingCollection
    from zch.nn.embedding import Embedding, EmbeddingBag
    from zch.nn.freezing import freeze
    from zch.nn.joint_optimizer import Optimizer
    from zch.nn.managed_hash import ManagedCollisionHash
    from zch.nn.negatives import Negatives
    from zch.nn.optimizer import StoreOptimizer
    from zch.store import Store, connect

# `open` is public too, but `from zch import *` must not hide Python's own.
__all__ = [
    "CheckpointError",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "Feature",
    "InvalidInput",
    "ManagedCollisionHash",
    "Negatives",
    "Optimizer",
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
    "freeze",
    "ids_of",
    "init",
    "load_extra",
    "optim",
]

# Most of these need torch, which workers and the checkpoint commands must not import.
_LAZY = {
    "Embedding": "zch.nn.embedding",
    "EmbeddingBag": "zch.nn.embedding",
    "EmbeddingCollection": "zch.nn.collection",
    "Feature": "zch.nn.bags",
    "ManagedCollisionHash": "zch.nn.managed_hash",
    "Negatives": "zch.nn.negatives",
    "Optimizer": "zch.nn.joint_optimizer",
    "Store": "zch.store",
    "StoreOptimizer": "zch.nn.optimizer",
    "connect": "zch.store",
    "freeze": "zch.nn.freezing",
    "load_extra": "zch.checkpoint.extra",
    "open": "zch.checkpoint.mapped",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("lightning", "torchrec"):
            return importlib.import_module(f"zch.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'zch' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted([*__all__, "open"])
