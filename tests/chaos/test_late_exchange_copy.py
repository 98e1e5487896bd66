"""A copy of an exchange that the network held back must not take part in a later one."""

import asyncio

import pytest
from zch_server.rendezvous import Rendezvous

import zch
from zch.shard.interface import TrainerRank


async def share(notes):
    return notes


@pytest.mark.parametrize("rank_waiting", [0, 1])
def test_a_late_copy_neither_takes_the_rank_nor_gives_its_note(rank_waiting):
    async def run():
        rendezvous = Rendezvous()

        def attend(rank, number):
            note = f"{number} of rank {rank}"
            return asyncio.create_task(
                rendezvous.attend("t", TrainerRank(rank, 2), note, note, 5, share)
            )

        for number in range(3):
            await asyncio.gather(attend(0, number), attend(1, number))
        waiting = attend(rank_waiting, 3)
        with pytest.raises(zch.OutOfStep, match="late copy"):
            await attend(0, 0)
        return await asyncio.gather(waiting, attend(1 - rank_waiting, 3))

    assert asyncio.run(run()) == [["3 of rank 0", "3 of rank 1"]] * 2
