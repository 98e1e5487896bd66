"""The trainers of one job. They talk through the transport, so they need no other channel."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zch import errors
from zch.shard.interface import Header, TrainerRank
from zch.transport import deadlines
from zch.transport.threads import Threads
from zch.transport.transport import Transport

# The topic with which a restore begins. Trainers that have been deposed may restore too.
OPEN_CHECKPOINT = "open"

_MAX_MESSAGE_LENGTH = 2000


class Team:
    def __init__(self, transport: Transport, trainer: TrainerRank) -> None:
        self.trainer, self.alone = trainer, trainer.trainers == 1
        self._transport = transport

    def exchange(self, topic: str, note: Any) -> Sequence[Any]:
        """Every trainer's note, in rank order. Notes are JSON values."""
        if self.alone:
            return [note]
        transport, text = self._transport, json.dumps(note).encode()
        transport.check_open()
        notes = transport.following(
            lambda: transport.exchange(self._header(topic), self.trainer, topic, text)
        )
        return [json.loads(other) for other in notes]

    def _header(self, topic: str) -> Header:
        """The epoch keeps a trainer of an earlier job from taking its successor's place."""
        header = self._transport.position.header()
        return header._replace(epoch=0) if topic == OPEN_CHECKPOINT else header

    def lead(self, topic: str, work: Callable[[], Any], refusal: Exception | None = None) -> Any:
        """Rank 0 works, once all have come. Each gets its JSON result, or its error.

        The work may outlast the timeout, as the leader shows signs of life meanwhile.
        If any trainer brings a `refusal` of its own input, all raise and no one works.
        Where each trainer reaches only its own shard, all work, and meet within the work.
        """
        if not self._transport.reaches_all:
            with self._transport.sharing_errors(topic):
                if refusal:
                    raise refusal
                return work()
        notes = self.exchange(topic, {"refusal": brief(refusal)} if refusal else None)
        if refusal:
            raise refusal
        if self.alone:
            return work()
        for rank, note in enumerate(notes):
            if note and "refusal" in note:
                raise errors.InvalidInput(
                    f"trainer {rank} was refused, so all are: {note['refusal']}"
                )
        if self.trainer.rank > 0:
            while (outcome := self.exchange(topic, None)[0]) is None:
                pass
            if "error" in outcome:
                kind = getattr(errors, outcome["error"], errors.ZchError)
                raise kind(f"on trainer 0: {outcome['message']}")
            return outcome["result"]
        return self._work_for_all(topic, work)

    def _work_for_all(self, topic: str, work: Callable[[], Any]) -> Any:
        failure = None
        with self._showing_life(topic):
            try:
                outcome = {"result": work()}
            except Exception as error:
                kinds = [kind.__name__ for kind in type(error).__mro__]
                name = next((name for name in kinds if name in vars(errors)), "")
                failure, outcome = error, {"error": name, "message": brief(error)}
        # The others must hear of it even if the work has used up the time.
        deadlines.current(self._transport.timeout).renew()
        self.exchange(topic, outcome)
        if failure is not None:
            raise failure
        return outcome["result"]

    @contextlib.contextmanager
    def _showing_life(self, topic: str) -> Iterator[None]:
        """From another thread, so that Ctrl-C reaches the work itself."""
        timeout, done = self._transport.timeout, threading.Event()
        # Its own, as each meeting renews it. The work's would else never pass.
        deadline = deadlines.Deadline(timeout)

        def show() -> None:
            while not done.wait(timeout / 4):
                deadline.renew()
                self.exchange(topic, None)

        with contextlib.closing(Threads()) as threads, threads.running([show], deadline) as shown:
            try:
                yield
            finally:
                done.set()
        if error := shown[0].error:
            raise error


def brief(error: BaseException) -> str:
    return str(error)[:_MAX_MESSAGE_LENGTH] or type(error).__name__
