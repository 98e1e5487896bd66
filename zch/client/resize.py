"""Moves a running store to other workers: copy, catch up, switch. shard.proto has the protocol.

The old rank 0 decides the switch, in one step, and only if it has committed nothing that the copy
lacks. Until then the old workers are the store, whatever happens to us or to the new ones.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from zch.client import reads
from zch.client.session import Session
from zch.core.records import Chunk, StoreState, record_bytes
from zch.core.routing import overlap
from zch.errors import CheckpointError, InvalidInput, Moved, OutOfStep, Unavailable
from zch.shard.interface import (
    Header,
    Redirect,
    ResizeMessage,
    Selection,
    ShardInfo,
    Stream,
    Version,
    identity_of,
)
from zch.shard.ownership import START_AFRESH
from zch.transport.grpc.remote import RemoteShard
from zch.transport.grpc.transport import GrpcTransport
from zch.transport.retry import restarting

# Training is paused for the last round once a round takes no longer than this.
_SHORT_ROUND_SECONDS = 0.25
_FIRST_PAUSE_SECONDS = 0.05
_MOST_PAUSE_SECONDS = 0.5
_MOST_ROUNDS = 20
_SWITCH_ATTEMPTS = 3
_SLOWDOWN_SECONDS = 86_400.0

# Told the bytes sent so far in this round, and about how many it has.
Progress = Callable[[int, int], None]


class Outcome(NamedTuple):
    redirect: Redirect
    rounds: int  # 0 if an earlier run had switched already.
    pause: float  # The seconds for which training was held at the switch.


def resize(old: GrpcTransport, new: GrpcTransport, max_pause: float, progress: Progress) -> Outcome:
    """To run it again finishes what was begun."""
    session = Session(old)
    sources, targets = session.ranked(), Session(new).ranked()
    if {info.incarnation for info in sources} & {info.incarnation for info in targets}:
        raise InvalidInput("--from and --to share a worker; start a whole set of new ones")
    if old.position.on_replicas or new.position.on_replicas:
        raise InvalidInput("replicas cannot be resized; start new ones with --follow")
    identity = identity_of(info.incarnation for info in targets)
    if (redirect := sources[0].moved) is not None:
        outcome = Outcome(redirect, 0, 0.0)
        if redirect.identity != identity:
            raise OutOfStep(
                f"the store has already moved to {','.join(redirect.addresses)}, and --to are "
                "other workers, or some have restarted without their journal. To move it on, give "
                f"those as --from; if they have lost it, {START_AFRESH}"
            )
    else:
        if not any(info.state and info.state.tables for info in sources):
            raise InvalidInput("the --from workers hold no tables; are --from and --to swapped?")
        _check_empty(new, targets)
        session.open({}, None, follow=False)
        with old.staying():
            outcome = _Move(session, old, new, targets, progress).run(max_pause)
    _finish(old, new, sources[0].identity or old.position.identity, outcome.redirect)
    return outcome


def _check_empty(new: GrpcTransport, infos: list[ShardInfo]) -> None:
    """Each checks for itself too, but by then the others would be taken."""
    for shard, info in zip(new.shards, infos, strict=True):
        if info.state and info.state.tables:
            raise InvalidInput(
                f"{shard.name} is not empty: it holds a store. Start new workers without "
                "--checkpoint, and with an empty --journal"
            )


def _finish(old: GrpcTransport, new: GrpcTransport, old_identity: str, redirect: Redirect) -> None:
    def commit(shard: RemoteShard) -> None:
        with contextlib.suppress(Moved):  # It has moved on since.
            shard.commit(Header(redirect.identity, 0, redirect.arrival))

    try:
        old.each(lambda shard: shard.move(Header(old_identity, 0, redirect.version), redirect))
        new.each(commit)
    except (Unavailable, CheckpointError) as error:
        raise type(error)(
            f"the store has switched to the new workers, but {error}. Keep the old workers, and "
            "then run this command again"
        ) from None


class _Target:
    """A new worker takes its messages one at a time, in order."""

    def __init__(self, shard: RemoteShard, first: ResizeMessage) -> None:
        self.shard, self._next, self._turn = shard, first, threading.Lock()

    def send(self, item: StoreState | Chunk | Version) -> None:
        with self._turn:
            self.shard.receive(self._next._replace(item=item))
            self._next = self._next._replace(number=self._next.number + 1)


class _Move:
    def __init__(
        self,
        session: Session,
        old: GrpcTransport,
        new: GrpcTransport,
        infos: list[ShardInfo],
        progress: Progress,
    ) -> None:
        self._old, self._new, self._infos, self._progress = old, new, infos, progress
        self._session, self._first = session, old.workers[0]
        self._identity = identity_of(info.incarnation for info in infos)
        self._targets: list[_Target] = []
        self._ticket = self._rounds = 0
        self._copied: tuple[StoreState, Version] | None = None

    def run(self, max_pause: float) -> Outcome:
        try:
            return self._run(max_pause)
        except Moved as error:  # Not to be followed, or we would move the store a second time.
            raise OutOfStep(f"another zch resize finished first: {error}") from None

    def _run(self, max_pause: float) -> Outcome:
        for _ in range(_SWITCH_ATTEMPTS):
            with contextlib.ExitStack() as holds:
                self._catch_up(holds, min(max_pause, _MOST_PAUSE_SECONDS))
                began = time.monotonic()
                holds.enter_context(
                    self._first.holding(self._old.position.header(), max_pause, max_pause)
                )
                # A step that was already under way may spoil the first try.
                while True:
                    if redirect := self._switch():
                        return Outcome(redirect, self._rounds, time.monotonic() - began)
                    if time.monotonic() - began > max_pause:
                        break
        raise Unavailable(
            f"the last changes could not be copied within {max_pause:g} s, so the store stays "
            "where it was. Raise --max-pause, to below the trainers' timeout"
        )

    def _catch_up(self, holds: contextlib.ExitStack, most_pause: float) -> None:
        """Slows training, if it changes rows nearly as fast as they are copied."""
        pause, before = 0.0, float("inf")
        for _ in range(_MOST_ROUNDS):
            began = time.monotonic()
            self._copy()
            if (seconds := time.monotonic() - began) <= _SHORT_ROUND_SECONDS:
                return
            if seconds > before / 2:
                if pause >= most_pause and seconds > 0.9 * before:
                    return
                pause = min(most_pause, max(_FIRST_PAUSE_SECONDS, 2 * pause))
                holds.enter_context(
                    self._first.holding(self._old.position.header(), pause, _SLOWDOWN_SECONDS)
                )
            before = seconds

    def _switch(self) -> Redirect | None:
        state, version = self._copy()
        addresses = tuple(target.shard.address for target in self._targets)
        redirect = Redirect(addresses, self._identity, version, self._first.describe().epoch)
        self._new.each(lambda target: target.send(redirect.arrival), self._targets)
        try:
            switched = self._first.move(
                self._old.position.header(), redirect, self._ticket, len(state.tables)
            )
        except Unavailable as error:
            raise Unavailable(
                f"it is not known whether the store has switched, as {error}. Keep the new "
                "workers, and run this command again"
            ) from None
        return redirect if switched else None

    def _copy(self) -> tuple[StoreState, Version]:
        self._rounds += 1
        return restarting(self._copy_once, self._old.timeout)

    def _copy_once(self) -> tuple[StoreState, Version]:
        # A round that broke off has left some buckets ahead of others, so the next starts afresh.
        copied, self._copied = self._copied, None
        selection = Selection(since=copied[0].step if copied else None)
        with reads.streams(
            self._session, lambda shard, header: shard.dump(header, selection)
        ) as opened:
            state = reads.state_of(self._session, opened)
            if copied == (state, opened[0].version):
                self._copied = copied
            elif copied is None or state.descends_from(copied[0]):  # Else it was restored.
                if copied is None:
                    self._take_ticket()
                self._send(state, opened)
                self._copied = state, opened[0].version
        return self._copied or self._copy_once()

    def _take_ticket(self) -> None:
        self._ticket, writer = (
            self._first.begin_move(self._old.position.header()),
            secrets.token_hex(16),
        )
        ours = (
            self._identity,
            self._old.position.identity,
            writer,
            self._ticket,
            0,
            Version(0, 0, 0),
        )
        self._targets = [
            _Target(shard, ResizeMessage(info.incarnation, *ours))
            for shard, info in zip(self._new.workers, self._infos, strict=True)
        ]

    def _send(self, state: StoreState, opened: list[Stream[Chunk]]) -> None:
        self._new.each(lambda target: target.send(state), self._targets)
        sizes = [(state.tables[name], size) for s in opened for name, size in s.sizes.items()]
        total, sent = sum(size.rows * record_bytes(table) for table, size in sizes), 0

        def relay(rank: int) -> None:
            nonlocal sent
            buckets = self._old.shards[rank].buckets
            targets = [t for t in self._targets if overlap(t.shard.buckets, buckets)]
            try:
                for chunk in opened[rank].items:
                    for target in targets:
                        if (share := chunk.within(target.shard.buckets)).nbytes:
                            target.send(share)
                    sent += chunk.nbytes
                    self._progress(min(sent, total), total)
            except Exception as error:
                failures.append(error)
                for stream in opened:  # The round is lost, so the others need not go on.
                    stream.close()

        failures: list[Exception] = []
        self._old.each(relay, range(len(opened)))
        if failures:
            raise failures[0]
