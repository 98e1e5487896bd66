"""Opens a shard's cache of rows that spill to a directory. csrc/host/spill_cache.hpp runs it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

from zch import checks
from zch.core.native import core
from zch.errors import CheckpointError, InvalidInput

# In place of a directory: a GPU's rows spill to pinned memory.
HOST = "host"


class SpillFailed(CheckpointError):
    """What the core raises when the disk is full, fails, or gives back a damaged row."""


core.set_spill_error(SpillFailed)


def open_cache(directory: str, max_memory: int) -> core.SpillCache:
    """Its file has no name, so no one else can open it, and it goes with the process."""
    with _preparing(directory), tempfile.TemporaryFile(dir=directory) as file:
        return core.SpillCache(file.fileno(), checks.show(directory), max_memory)


@contextlib.contextmanager
def claimed(directory: str, buckets: range) -> Iterator[None]:
    """For a worker. Those of one store may share a directory, as they own different buckets."""
    with contextlib.ExitStack() as stack:
        with _preparing(directory):
            stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
        if not core.claim_buckets(descriptor, buckets.start, len(buckets)):
            raise InvalidInput(
                f"another worker with some of these buckets spills to {checks.show(directory)}; "
                "stop it, or give this one another --spill directory"
            )
        yield


@contextlib.contextmanager
def _preparing(directory: str) -> Iterator[None]:
    try:
        os.makedirs(directory, exist_ok=True)
        yield
    except OSError as error:
        raise InvalidInput(
            f"cannot spill to {checks.show(directory)}: {error.strerror}. Give a directory on a "
            "local SSD that this process may write to"
        ) from None
