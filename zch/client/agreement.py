"""Whether some workers are one store, and what they hold together."""

import collections
from collections.abc import Callable, Hashable, Sequence

from zch.checks import show
from zch.core.history import History, continues
from zch.core.records import StoreState
from zch.errors import InvalidInput, OutOfStep
from zch.shard.interface import REPLICA, ShardHandle, ShardInfo, Status, Version
from zch.shard.ownership import START_AFRESH
from zch.shard.tables import declared

_MOST_NAMED = 8


def prepared_everywhere(found: Sequence[ShardInfo | Status]) -> Version | None:
    """The version that every shard has staged, if there is one. No writer takes that back."""
    staged = {shard.staged for shard in found}
    return staged.pop() if len(staged) == 1 else None


def agreed_state(
    shards: Sequence[ShardHandle], infos: list[ShardInfo], identity: str
) -> StoreState | None:
    state: StoreState | None = None
    newest_epoch = max(info.version.epoch for info in infos)
    firm = [info for info in infos if info.identity and not info.provisional]
    if foreign := [info for info in firm if info.identity != identity]:
        usual = _most_usual(foreign, lambda info: info.identity)
        strays = [info for info in infos if info.identity != usual.identity]
        raise OutOfStep(
            f"{_named(shards, strays) or 'a worker'} restarted, or belongs to another store than "
            f"{_named(shards, [usual])}. Check the addresses, or {START_AFRESH}"
        )
    for info in infos:
        if info.origin != infos[0].origin:
            raise OutOfStep(
                f"{_named(shards, [info])} and {_named(shards, infos[:1])} did not start from the "
                f"same checkpoint. To go on, {START_AFRESH}"
            )
        # Shards with no tables, or that a restore has not reached yet, have no say.
        if info.state and info.state.tables and info.version.epoch == newest_epoch:
            state = declared(state or info.state, info.state.seed, info.state.tables)
    return state


def check_one_run(shards: Sequence[ShardHandle], infos: list[ShardInfo]) -> None:
    """Runs that began from copies of the same journals share their identity and their versions."""
    usual = _most_usual(infos, lambda info: (info.claim, _history(info)))
    strays = [info for info in infos if _have_parted(info, usual)]
    if not strays and (behind := _left_behind(shards, infos)):
        usual = _most_usual(infos, lambda info: info in behind)
        strays = [info for info in infos if (info in behind) != (usual in behind)]
    if strays:
        raise OutOfStep(
            f"the journal of {_named(shards, strays)} is from another run than that of "
            f"{_named(shards, [usual])}. Give all workers the journals of one run, or "
            + START_AFRESH
        )


def _have_parted(a: ShardInfo, b: ShardInfo) -> bool:
    """Training may go on while the shards answer, so each may be at any version of a run."""
    if a.identity != b.identity:  # That has its own error.
        return False
    if a.claim and b.claim and a.epoch == b.epoch and a.claim != b.claim:
        return True
    earlier, later = sorted((a, b), key=lambda info: info.version)
    # Between two epochs there may have been a restore.
    return a.version.epoch == b.version.epoch > 0 and not continues(
        _history(later), _history(earlier)
    )


def _left_behind(shards: Sequence[ShardHandle], infos: list[ShardInfo]) -> list[ShardInfo]:
    """Those of an earlier epoch that lack the newest version, which all must have prepared."""
    newest = max(infos, key=lambda info: info.version)

    def lacks_it(info: ShardInfo) -> bool:
        return max(info.version, info.staged or info.version) < newest.version

    # One may have answered before that version was made, so it is asked again.
    return [
        info
        for info in infos
        if info.identity == newest.identity
        and info.version.epoch < newest.version.epoch
        and lacks_it(info)
        and lacks_it(shards[info.rank].describe())
    ]


def _history(info: ShardInfo) -> History:
    return info.state.history if info.state else ()


def _most_usual(infos: list[ShardInfo], key: Callable[[ShardInfo], Hashable]) -> ShardInfo:
    """So that a message blames the few, and not the many."""
    counts = collections.Counter(map(key, infos))
    return max(infos, key=lambda info: counts[key(info)])


def _named(shards: Sequence[ShardHandle], infos: list[ShardInfo]) -> str:
    return ", ".join(f"rank {info.rank}'s {shards[info.rank].name}" for info in infos[:_MOST_NAMED])


def check_ranks(pairs: Sequence[tuple[ShardInfo, ShardHandle]]) -> None:
    first_info, first = pairs[0]
    holders: dict[int, ShardHandle] = {}
    for info, shard in pairs:
        if info.world_size != first_info.world_size:
            raise InvalidInput(
                f"{first.name} has world size {first_info.world_size}, but {shard.name} has "
                f"{info.world_size}; list the workers of one store"
            )
        if (info.incarnation == REPLICA) != (first_info.incarnation == REPLICA):
            raise InvalidInput(
                f"only one of {first.name} and {shard.name} is a replica; list replicas or workers"
            )
        if holders.setdefault(info.rank, shard) is not shard:
            raise InvalidInput(
                f"rank {info.rank} is duplicated, by {holders[info.rank].name} and {shard.name}; "
                "list one worker per rank"
            )
    if missing := [rank for rank in range(first_info.world_size) if rank not in holders]:
        raise InvalidInput(
            f"the world size is {first_info.world_size}, but the workers of ranks "
            f"{show(missing)} are missing; list every worker's address"
        )
