"""Whether some workers are one store, and what they hold together."""

from collections.abc import Sequence

from zch.checks import show
from zch.core.records import StoreState
from zch.errors import InvalidInput, OutOfStep
from zch.shard.interface import REPLICA, ShardHandle, ShardInfo, Version
from zch.shard.tables import declared


def decided(states: Sequence[tuple[Version, Version | None]]) -> Version:
    """Of all shards' (committed, staged): one that all have staged, or else the newest committed.

    No writer takes back a step that every shard has prepared.
    """
    staged = {version for _, version in states}
    if len(staged) == 1 and (version := staged.pop()) is not None:
        return version
    return max(committed for committed, _ in states)


def agreed_state(
    shards: Sequence[ShardHandle], infos: list[ShardInfo], identity: str
) -> StoreState | None:
    state: StoreState | None = None
    newest_epoch = max(info.version.epoch for info in infos)
    for shard, info in zip(shards, infos, strict=True):
        if info.identity not in ("", identity) and not info.provisional:
            others = [
                other.name
                for other, theirs in zip(shards, infos, strict=True)
                if theirs.identity != info.identity
            ]
            raise OutOfStep(
                f"{', '.join(others[:8]) or 'a worker'} restarted, or belongs to another store "
                f"than {shard.name}. Check the addresses, or start all workers again from one "
                "checkpoint"
            )
        if info.origin != infos[0].origin:
            raise OutOfStep(
                f"{shard.name} and {shards[0].name} did not start from the same "
                "checkpoint; start all workers with the same --checkpoint"
            )
        # Shards with no tables, or that a restore has not reached yet, have no say.
        if info.state and info.state.tables and info.version.epoch == newest_epoch:
            state = declared(state or info.state, info.state.seed, info.state.tables)
    return state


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
