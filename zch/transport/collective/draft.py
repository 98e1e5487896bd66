"""A checkpoint that all ranks write: rank 0 has the lock and commits, and each adds its file."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from zch.checkpoint.commit import drafting
from zch.checkpoint.draft import Draft
from zch.checkpoint.listing import is_announced
from zch.checkpoint.manifest import FileEntry, Manifest
from zch.checkpoint.places import files_for
from zch.checkpoint.storage import Files
from zch.errors import CheckpointError
from zch.transport.collective.channel import Channel

T = TypeVar("T")


class GroupDraft:
    """As a `Draft`, but each method is collective."""

    def __init__(self, channel: Channel, directory: Path, stack: contextlib.ExitStack) -> None:
        self.directory, self._channel = directory, channel
        self.files: Files = files_for(directory)

        def begin() -> str:
            if not self.files.exists(directory):
                stack.callback(_remove_if_empty, directory, self.files)
            self._draft: Draft = stack.enter_context(drafting(directory))
            return self._draft.extra_path().name  # A name that only this save has listed.

        probe = directory / self._on_first(begin)
        seen = channel.gather("save", lambda: is_announced(probe, self.files))
        if blind := [rank for rank, sees in enumerate(seen) if not sees]:
            raise CheckpointError(
                f"rank {blind[0]} does not see the directory that rank 0 saves to, so nothing was "
                f"written. Give every rank the same path ({directory} here), on a file system that "
                "all share"
            )

    def current(self) -> Manifest | None:
        return self._on_first(lambda: self._draft.current())

    def write_extra(self, data: bytes | None) -> FileEntry | None:
        return self._on_first(lambda: self._draft.write_extra(data))

    def shard_paths(
        self, world_size: int, ranks: Iterable[int] | None = None, delta: bool = False
    ) -> list[Path]:
        """This rank's alone."""
        paths = self._on_first(lambda: self._draft.shard_paths(world_size, delta=delta))
        return [self.directory / paths[self._channel.rank].name]

    def publish(self, manifest: Manifest) -> None:
        self._on_first(lambda: self._draft.publish(manifest))

    def _on_first(self, work: Callable[[], T]) -> T:
        return self._channel.on_first("save", work)


@contextlib.contextmanager
def drafting_together(channel: Channel, directory: Path) -> Iterator[GroupDraft]:
    # The others hear of an error, and so have stopped writing, before rank 0 tidies up.
    with contextlib.ExitStack() as stack, channel.sharing_errors("save"):
        yield GroupDraft(channel, directory, stack)


def _remove_if_empty(directory: Path, files: Files) -> None:
    with contextlib.suppress(OSError):
        files.remove_directory(directory)
