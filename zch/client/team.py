"""The trainers of one job. They talk through the transport, so they need no other channel."""

import concurrent.futures
import json
from collections.abc import Callable, Sequence
from typing import Any

from zch import errors
from zch.shard.interface import TrainerRank
from zch.transport.transport import Transport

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
        notes = transport.following(lambda: transport.exchange(self.trainer, topic, text))
        return [json.loads(other) for other in notes]

    def lead(self, topic: str, work: Callable[[], Any], refusal: Exception | None = None) -> Any:
        """Rank 0 works, once all have come. Each gets its JSON result, or its error.

        The work may outlast the timeout, as the leader shows signs of life meanwhile.
        If any trainer brings a `refusal` of its own input, all raise and no one works.
        """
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
        with concurrent.futures.ThreadPoolExecutor(1, "zch-lead") as pool:
            future = pool.submit(work)
            while not concurrent.futures.wait([future], self._transport.timeout / 4).done:
                self.exchange(topic, None)
        if (error := future.exception()) is None:
            self.exchange(topic, {"result": future.result()})
        else:
            name = next((k.__name__ for k in type(error).__mro__ if k.__name__ in vars(errors)), "")
            self.exchange(topic, {"error": name, "message": brief(error)})
        return future.result()


def brief(error: BaseException) -> str:
    return str(error)[:_MAX_MESSAGE_LENGTH] or type(error).__name__
