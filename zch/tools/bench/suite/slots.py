"""`ManagedCollisionHash` beside TorchRec's collision modules."""

from collections.abc import Iterator

from torch import Tensor

import zch
from zch.tools.bench.results import Comparison
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import HostedSide, Remapping, Rival, compared, require, timed
from zch.tools.bench.traffic import STRANGER_BIT


class ManagedHash(Remapping):
    def __init__(self, options: Options, training: bool) -> None:
        super().__init__(options)
        self.module = zch.ManagedCollisionHash(options.rows)
        for batch in self.ids.split(max(options.batch_sizes)):
            self.module(batch)
        self.module.train(training)

    def slots(self, ids: Tensor) -> Tensor:
        slots: Tensor = self.module(ids)
        return slots


def hash_in_eval(options: Options) -> Iterator[Comparison]:
    work, beside = "ManagedCollisionHash, eval", "TorchRec hash module"
    with HostedSide("peer.collision_modules:HashModule", options) as theirs:
        ours = ManagedHash(options, training=False)
        yield from compared(f"{work}, hits", ours, {beside: Rival(theirs, tolerance=0)})
        require(not ours.module.unknown, "some of the hits were misses")
        ours.mark_ids(STRANGER_BIT)
        theirs.call("mark_ids", STRANGER_BIT)
        ours.slots(ours.ids | STRANGER_BIT)
        require(ours.module.unknown == options.rows, "some of the misses were hits")
        yield from timed(f"{work}, misses", options, ours, {beside: Rival(theirs)})


def hash_in_training(options: Options) -> Iterator[Comparison]:
    with HostedSide("peer.collision_modules:Mch", options) as theirs:
        ours, rival = ManagedHash(options, training=True), Rival(theirs, tolerance=0)
        yield from compared("ManagedCollisionHash, training", ours, {"TorchRec MCH": rival})
