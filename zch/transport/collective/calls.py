"""The three collectives of a lookup, and the three of a step.

    lookup:  a meeting  ->  the IDs, to their owners         ->  their rows, back
    step:    a meeting  ->  IDs and gradients, to the owners  ->  a meeting, once all have prepared

A rank's own share stays where it is, unless it must be rounded like the others.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from zch.core.batch import Share
from zch.core.change import Change, Kind
from zch.core.rows import NO_ROWS, NOTHING_FOUND, Found, Missing
from zch.shard.interface import Header, Step, TrainerRank
from zch.shard.machine import StepMachine
from zch.shard.merge import merge_parts
from zch.transport.collective.averaging import AllAtOnce
from zch.transport.collective.channel import Channel
from zch.transport.collective.lane import Bundle, Lane, Layout, Size

LOOKUP = "a lookup"
# Each of a lookup's last two collectives begins with whether its sender has failed since.
_SOUND, _FAILED = b"\0", b"\1"
_NOTHING = Size(0, 0)


class Calls:
    """The caller has the channel's turn, and shares what these raise."""

    def __init__(self, channel: Channel, lane: Lane, machine: StepMachine, rounds: bool) -> None:
        self._channel, self._lane, self._machine, self._rounds = channel, lane, machine, rounds

    def _travelling(self, as_bfloat16: bool) -> list[int]:
        return [r for r in range(self._channel.size) if as_bfloat16 or r != self._channel.rank]

    def lookup(self, header: Header, shares: Sequence[Share], missing: Missing) -> list[Found]:
        channel, lane, peers = self._channel, self._lane, self._travelling(self._rounds)
        # The ranks may name different tables, but must agree on the width before they have met.
        narrows = self._rounds or self._machine.check(header).engine.schema.is_all_bfloat16
        found = [NOTHING_FOUND] * channel.size
        if not self._rounds:
            found[channel.rank] = self._read(header, shares[channel.rank], missing)
        questions, replies = [b""] * channel.size, [_NOTHING] * channel.size
        for rank in peers:
            questions[rank] = _encoded(shares[rank], missing)
            floats = 0 if missing == Missing.NO_ROWS else shares[rank].floats
            replies[rank] = Size(1 + shares[rank].size, floats)
        inbox = lane.new_bundle(Layout(replies, narrows))
        # The room that this makes is enough for a step on the same IDs.
        largest = max([_most_step_bytes(shares[rank]) for rank in peers], default=0)
        lines = [(1 + len(q), *reply, largest) for q, reply in zip(questions, replies, strict=True)]
        heard = channel.meet(LOOKUP, lines)

        asked, outbox = self._ask(questions, heard, narrows)
        failure = None
        with channel.in_lockstep(LOOKUP):
            try:
                for rank in peers:
                    self._answer(header, asked[rank], outbox, rank)
            except Exception as error:
                failure = error
                for rank in peers:
                    lane.put_note(outbox, rank, _FAILED.ljust(outbox.layout.sizes[rank].note))
            notes = lane.exchange(LOOKUP, outbox, inbox)
        self._raise_any(failure, notes)
        for rank in peers:
            found[rank] = Found(lane.rows(inbox, rank), np.frombuffer(notes[rank][1:], np.bool_))
        return found

    def _ask(
        self, questions: list[bytes], heard: Any, narrows: bool
    ) -> tuple[list[memoryview], Bundle]:
        """Returns the others' questions, and the bundle for their answers."""
        channel, lane, failure = self._channel, self._lane, None
        layout = Layout([Size(*line) for line in heard[:, 1:3].tolist()], narrows)
        with channel.in_lockstep(LOOKUP):
            grows = lane.lacks_room(largest := int(heard[:, 3].max()))
            try:
                if grows:
                    lane.make_room(largest)
                outbox = lane.owners_bundle(layout)
            except Exception as error:
                failure = error
            mark = _SOUND if failure is None else _FAILED
            asked = channel.swap(LOOKUP, [mark + q for q in questions], heard[:, 0].tolist())
        self._raise_any(failure, asked)
        if grows:
            lane.note_room()
        return [question[1:] for question in asked], outbox

    def _answer(self, header: Header, question: memoryview, outbox: Bundle, rank: int) -> None:
        share, missing = _decoded(question)
        rows, flags = self._read(header, share, missing)
        self._lane.put_note(outbox, rank, _SOUND + flags.tobytes())
        if outbox.layout.sizes[rank].floats:
            self._lane.put_rows(outbox, rank, rows, share)

    def _read(self, header: Header, share: Share, missing: Missing) -> Found:
        return self._machine.lookup(header, share, missing) if share.size else NOTHING_FOUND

    def _raise_any(self, failure: Exception | None, notes: list[memoryview]) -> None:
        """Whoever has failed brings its error to one more meeting."""
        if failure is not None:
            raise failure
        if any(note[:1] == _FAILED for note in notes):
            self._channel.meet(LOOKUP)

    def deliver(self, topic: str, header: Header, parts: Sequence[Step]) -> Step:
        """Takes each of this rank's parts to its shard. Returns all ranks' for ours, as one."""
        channel, lane = self._channel, self._lane
        as_bfloat16 = self._rounds and parts[0].kind == Kind.UPDATE
        outbox = self._packed(parts, as_bfloat16)
        largest = max(outbox.layout.lengths)
        heard = channel.meet(topic, [(*size, largest, 0) for size in outbox.layout.sizes])
        if lane.lacks_room(largest := int(heard[:, 2].max())):
            lane.make_room(largest)
            channel.meet(topic)
            lane.note_room()
        with channel.in_lockstep(topic):
            sizes = [Size(*line) for line in heard[:, :2].tolist()]
            inbox = lane.owners_bundle(Layout(sizes, as_bfloat16))
            notes = lane.exchange(topic, outbox, inbox)

        arrived = [own := parts[channel.rank]] * channel.size
        for rank in self._travelling(as_bfloat16):
            share, clock, *rest = _decoded(notes[rank])
            values = lane.rows(inbox, rank) if share.floats else NO_ROWS
            change = Change(share, None if own.kind == Kind.REMOVE else values, *rest)
            arrived[rank] = Step(
                own.kind, own.version, clock, change, TrainerRank(rank, len(parts))
            )
        schema = self._machine.check(header).engine.schema
        return merge_parts(arrived, schema, AllAtOnce(lane))

    def _packed(self, parts: Sequence[Step], as_bfloat16: bool) -> Bundle:
        notes, sizes = {}, [_NOTHING] * len(parts)
        for rank in self._travelling(as_bfloat16):
            share, values, *rest = parts[rank].change
            notes[rank] = _encoded(share, parts[rank].clock, *rest)
            sizes[rank] = Size(len(notes[rank]), 0 if values is None else share.floats)
        outbox = self._lane.new_bundle(Layout(sizes, as_bfloat16))
        for rank, note in notes.items():
            share, values, *_ = parts[rank].change
            self._lane.put_note(outbox, rank, note)
            if values is not None and share.floats:
                self._lane.put_rows(outbox, rank, values, share)
        return outbox


def _encoded(share: Share, *rest: Any) -> bytes:
    fields = share.tables, share.dims, share.sizes, share.ids
    return pickle.dumps((fields, *rest), pickle.HIGHEST_PROTOCOL)


def _decoded(note: memoryview) -> tuple[Any, ...]:
    fields, *rest = pickle.loads(note)
    return Share(*fields), *rest


def _most_step_bytes(share: Share) -> int:
    """Its gradients, IDs and counts, five numbers per table, and what pickle and padding add."""
    return 4 * share.floats + 12 * share.size + 40 * len(share.tables) + 2048
