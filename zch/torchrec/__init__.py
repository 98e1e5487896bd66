"""zch inside TorchRec. docs/migration.md shows the way."""

import importlib
import re
from typing import TYPE_CHECKING, Any

from zch import optional
from zch.engine import fbgemm_versions
from zch.errors import warn

if TYPE_CHECKING:
    from zch.torchrec.collections import EmbeddingBagCollection, EmbeddingCollection
    from zch.torchrec.mixing import mix_ids
    from zch.torchrec.module import ZchManagedCollisionModule, zch_size_for

__all__ = [
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "ZchManagedCollisionModule",
    "mix_ids",
    "zch_size_for",
]

_HOMES = {
    "EmbeddingBagCollection": "collections",
    "EmbeddingCollection": "collections",
    "ZchManagedCollisionModule": "module",
    "mix_ids": "mixing",
    "zch_size_for": "module",
}


def _import_torchrec() -> None:
    try:
        version = getattr(importlib.import_module("torchrec"), "__version__", "")
    except (ImportError, OSError) as error:  # The second is from FBGEMM's libraries.
        import torch

        builds, cuda = fbgemm_versions.installed_builds(), torch.cuda.is_available()
        remedy = "Install zch[torchrec]; docs/getting-started.md has the commands for a CPU"
        if isinstance(error, OSError):
            reason = fbgemm_versions.mismatch(torch.__version__, builds, cuda)
            command = fbgemm_versions.repair_command(torch.__version__, builds, cuda)
            remedy = f"{reason or 'FBGEMM does not load'}. Run `{command}`"
        raise ImportError(
            f"zch.torchrec cannot import TorchRec ({optional.causes(error)}). {remedy}"
        ) from error
    if re.match(r"0\.|1\.[0-7]\.", version):
        warn(
            f"zch.torchrec needs TorchRec 1.8 or 1.9, not {version}. With this one, a sharded "
            "model may drop its features' weights unnoticed; install zch[torchrec]"
        )


if not TYPE_CHECKING:
    # On first use, as the importer of checkpoints must work without TorchRec.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'zch.torchrec' has no attribute {name!r}")
        _import_torchrec()
        return getattr(importlib.import_module(f"zch.torchrec.{_HOMES[name]}"), name)
