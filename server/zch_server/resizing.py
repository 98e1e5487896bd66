"""A shard's two parts in a live resize. shard.proto has the protocol."""

from zch.core.records import Chunk, StoreState
from zch.errors import InvalidInput, Moved, OutOfStep, Unavailable
from zch.shard.events import Expected, Received
from zch.shard.interface import Header, Redirect, ResizeMessage
from zch.shard.machine import StepMachine
from zch.shard.ownership import Ownership
from zch.shard.tables import allocating


class ResizeSource:
    """An old worker's part. Its rank 0 decides the switch."""

    def __init__(self, machine: StepMachine) -> None:
        self._machine = machine

    def begin(self, header: Header) -> int:
        """A ticket that voids those of earlier resizes."""
        machine = self._machine
        with machine.lock.writing():
            machine.check_caller(header)
            machine.change_ownership(ticket=machine.ownership.ticket + 1)
            return machine.ownership.ticket

    def move(self, header: Header, redirect: Redirect, ticket: int, tables: int) -> bool:
        """Rank 0 decides: it gives False if the copy is out of date. The others are only told."""
        machine = self._machine
        with machine.lock.writing():
            machine.ownership.check_identity(header.identity)
            if machine.ownership.moved == redirect:
                return True
            machine.ownership.check_not_moved()
            if machine.rank == 0:
                if ticket != machine.ownership.ticket:
                    raise _overtaken()
                ours = (
                    machine.version,
                    machine.ownership.epoch,
                    len(machine.check(header._replace(epoch=0)).state.tables),
                )
                if (redirect.version, redirect.epoch, tables) != ours:
                    return False
            machine.change_ownership(moved=redirect)
            machine.streams.end_all(Moved(redirect.message))
            return True


class ResizeTarget:
    """A new worker's part. It takes its messages one at a time, in order."""

    def __init__(self, machine: StepMachine) -> None:
        self._machine = machine
        self._taken = 0  # Under the current ticket.

    def receive(self, message: ResizeMessage) -> None:
        machine = self._machine
        with machine.lock.writing(), allocating(machine.name):
            if self._is_repeat(message):
                return
            if message.number == 0:
                self._make_ready(message)
            if isinstance(message.item, StoreState):
                event = Expected(message.item, amends=message.number > 0)
                machine.expect(*event)
                machine.record(event)
            elif machine.incoming is None:
                raise InvalidInput("a resize must send a state first")
            elif isinstance(message.item, Chunk):
                if machine.staged is not None:
                    raise InvalidInput("a resize must send a state before further changes")
                machine.incoming.amend(message.item)
                machine.record(Received(message.item))
            else:
                if message.item.step != machine.incoming.state.step or not message.item.epoch:
                    raise InvalidInput("a resize must end on an epoch, at the step of its state")
                machine.change_ownership(epoch=message.item.epoch, writer=message.writer)
                try:
                    machine.stage_tables(message.item, machine.incoming)
                except Unavailable as error:  # With no tables yet, it cannot write a snapshot.
                    raise _journal_lost() from error
            self._taken = message.number + 1

    def _is_repeat(self, message: ResizeMessage) -> bool:
        machine = self._machine
        ownership = machine.ownership
        ours = ownership.source == message.source and machine.is_being_filled
        if message.incarnation != ownership.incarnation:
            raise _restarted()
        if not ours:
            empty = machine.tables is None or not machine.tables.state.tables
            if ownership.source or ownership.epoch or not empty:
                raise InvalidInput(
                    "it is not empty: it holds a store, or part of a copy of another. Start new "
                    "workers without --checkpoint, and with an empty --journal"
                )
        elif message.ticket < ownership.ticket:
            raise _overtaken()
        elif message.ticket == ownership.ticket:
            if message.number < self._taken:
                return True
            if message.number > self._taken or not self._taken:
                raise _restarted()
            return False
        if message.number:
            raise _restarted()
        return False

    def _make_ready(self, message: ResizeMessage) -> None:
        machine = self._machine
        ownership = Ownership(
            machine.ownership.incarnation,
            identity=message.identity,
            ticket=message.ticket,
            source=message.source,
        )
        machine.record(ownership)
        machine.adopt(ownership)


def _restarted() -> OutOfStep:
    return OutOfStep("it was restarted in the middle of the copy; run zch resize again")


def _journal_lost() -> OutOfStep:
    return OutOfStep(
        "its journal was deleted, or it is stopping; start it again with an empty --journal, and "
        "run zch resize again"
    )


def _overtaken() -> OutOfStep:
    return OutOfStep("a later zch resize has taken over this store; let that one finish")
