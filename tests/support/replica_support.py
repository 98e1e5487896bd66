"""Replicas in this process, which load a save only when a test polls them."""

from churn import store_over
from zch_server.follower import Follower
from zch_server.replica import Replica

from zch.checkpoint.local import LOCAL
from zch.engine.placement import Placement


def following(path, world_size, dtype="float32", max_memory=None, files=LOCAL, spill=None):
    """A store over replicas, and their followers."""
    replicas = [
        Replica(rank, world_size, Placement(serve_dtype=dtype, spill=spill), max_memory)
        for rank in range(world_size)
    ]
    followers = [Follower(replica, str(path), iter, files) for replica in replicas]
    for follower in followers:
        follower.load()
    return store_over(replicas, timeout=5), followers


def same_exports(ours, theirs):
    return all(
        a.equal(b)
        for name in theirs.tables
        for a, b in zip(ours.export(name), theirs.export(name), strict=True)
    )
