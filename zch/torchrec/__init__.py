"""zch inside TorchRec. docs/migration.md shows the way."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zch.torchrec.mixing import mix_ids
    from zch.torchrec.module import ZchManagedCollisionModule, zch_size_for

__all__ = ["ZchManagedCollisionModule", "mix_ids", "zch_size_for"]

if not TYPE_CHECKING:
    # On first use, as the importer of checkpoints must work without TorchRec.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'zch.torchrec' has no attribute {name!r}")
        try:
            importlib.import_module("torchrec")
        except ImportError as error:
            raise ImportError(
                f"zch.torchrec needs TorchRec 1.8 and its FBGEMM ({error}). Install zch[torchrec]; "
                "or for a CPU, fbgemm-gpu-cpu and then torchrec with --no-deps"
            ) from error
        home = "mixing" if name == "mix_ids" else "module"
        return getattr(importlib.import_module(f"zch.torchrec.{home}"), name)
