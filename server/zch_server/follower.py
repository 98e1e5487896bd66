"""Keeps a replica at the newest save of a checkpoint."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import xxhash

from zch.checkpoint import series
from zch.checkpoint.local import LOCAL
from zch.checkpoint.manifest import MANIFEST, Manifest
from zch.checkpoint.places import files_for, is_url, location
from zch.checkpoint.reader import Checkpoint, open_checkpoint
from zch.checkpoint.storage import Files
from zch.core.declarations import without_lr
from zch.core.digest import canonical_json
from zch.core.records import Chunk
from zch.errors import ZchError
from zch.serving import logs
from zch.shard.interface import Version
from zch_server.replica import Replica

_POLL_SECONDS = 0.125
_PAID_POLL_SECONDS = 8.0  # An object store charges for each request.
# How long the other replicas have to follow suit, before lookups wait for them.
_GRACE_SECONDS = 10.0
_MOST_RETRY_SECONDS = 30.0
# Lookups wait while changes are applied, so larger ones are loaded beside the rows in use.
_MOST_AMENDED_BYTES = 256 * 2**20


class Follower:
    """`guard` wraps each stream of chunks, and may raise to end a load."""

    def __init__(
        self,
        replica: Replica,
        path: str,
        guard: Callable[[Iterable[Chunk]], Iterator[Chunk]],
        files: Files = LOCAL,
    ) -> None:
        self._replica, self._directory, self._guard = replica, location(path), guard
        self._files = files_for(self._directory, files)
        self._loaded: Manifest | None = None
        self._seen: object = None
        self._outpaced, self._load_seconds = False, 0.0
        self._retry_at, self._retry_seconds = float("inf"), _POLL_SECONDS

    def pause(self) -> float:
        """The seconds until the next poll.

        Saves may come faster than they load, and replicas must then skip the same ones. So all
        look at the same ticks of the wall clock, which lie further apart the longer a load takes.
        """
        period = _PAID_POLL_SECONDS if is_url(self._directory) else _POLL_SECONDS
        while self._outpaced and period < 2 * self._load_seconds:
            period *= 2
        return period - time.time() % period

    def poll(self) -> bool:
        """Whether it took a new save. One that cannot be read leaves the replica as it was."""
        self._replica.forget_overdue()
        if self._stamp() == self._seen and time.monotonic() < self._retry_at:
            self._outpaced = False
            return False
        try:
            return self.load()
        except (ZchError, MemoryError) as error:
            # A copy into the directory may still be under way.
            self._retry_seconds = min(2 * self._retry_seconds, _MOST_RETRY_SECONDS)
            self._retry_at = time.monotonic() + self._retry_seconds
            logs.event(logging.ERROR, "cannot follow the checkpoint", reason=str(error))
            return False

    def load(self) -> bool:
        self._seen, began = self._stamp(), time.monotonic()
        with open_checkpoint(self._directory, self._files) as checkpoint:
            manifest, whole = checkpoint.manifest, self._replica.is_whole
            news = not (whole and self._loaded and self._loaded.checksum == manifest.checksum)
            if news and not (whole and self._amend(checkpoint)):
                chunks = self._guard(checkpoint.chunks(self._replica.buckets))
                self._replica.replace(_label(manifest), manifest.state, chunks, _GRACE_SECONDS)
        self._loaded = manifest
        self._retry_at, self._retry_seconds = float("inf"), _POLL_SECONDS
        self._outpaced = self._stamp() != self._seen
        if news:
            seconds = self._load_seconds = round(time.monotonic() - began, 3)
            logs.event(logging.INFO, "checkpoint loaded", step=manifest.state.step, seconds=seconds)
        return news

    def _amend(self, checkpoint: Checkpoint) -> bool:
        assert self._loaded is not None
        manifest, replica = checkpoint.manifest, self._replica
        deltas = manifest.deltas_after(self._loaded.checksum)
        share = sum(entry.size for delta in deltas for entry in delta.shards) / replica.world_size
        fits = manifest.state.descends_from(self._loaded.state)
        if not (deltas and fits) or share > _MOST_AMENDED_BYTES:
            return False
        chunks = [
            dataclasses.replace(chunk, state=np.empty((0, 0), np.float32))
            for chunk in self._guard(checkpoint.changes(deltas, replica.buckets))
        ]
        replica.amend(_label(manifest), manifest.state, chunks, _GRACE_SECONDS)
        return True

    def _stamp(self) -> object:
        try:
            newest = series.newest(self._directory, self._files)
            return newest, self._files.stamp(newest / MANIFEST)
        except OSError as error:
            return error.errno


def _label(manifest: Manifest) -> Version:
    """The same on every replica. Its epoch changes with the tables, which clients then fetch."""
    state = manifest.state
    tables = [without_lr(state.tables[name]) for name in sorted(state.tables)]
    epoch = xxhash.xxh3_64_intdigest(canonical_json([state.seed, tables])) | 1
    return Version(epoch, int(manifest.checksum, 16), state.step)
