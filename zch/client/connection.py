"""`connect`: a Store whose shards are workers."""

from collections.abc import Iterable
from typing import Literal

from zch import checks, limits
from zch.client.fleet import Fleet
from zch.core import native
from zch.core.records import check_seed
from zch.errors import InvalidInput
from zch.shard.interface import TrainerRank
from zch.store import DEFAULT_TIMEOUT, Store, distributed_seat
from zch.tables import Table, by_name
from zch.transport.grpc.array_codec import WIRE_DTYPES
from zch.transport.grpc.credentials import Credentials, FilePath

_MAX_TIMEOUT = 10**6


def connect(
    addresses: str | Iterable[str],
    tables: Iterable[Table] | None = None,
    *,
    seed: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    rank: int | None = None,
    trainers: int | None = None,
    wire_dtype: Literal["float32", "bfloat16"] = "float32",
    token: str | None = None,
    token_file: FilePath | None = None,
    tls_ca: FilePath | bool | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
) -> Store:
    """The store that some workers hold.

    Args:
        addresses: `host:port` of every worker, in any order, as a list or with commas.
        tables: Created where the workers lack them, and checked otherwise. The store also has
            the workers' other tables.
        seed: By default the workers', or 0 for empty ones.
        timeout: The seconds for which a call waits for a worker or for other trainers.
        rank, trainers: This trainer's place among those that take each step together. They
            default to those of `torch.distributed`, and else to a lone trainer.
        wire_dtype: "bfloat16" halves the traffic, by rounding the rows of a lookup and each ID's
            summed gradient. Stored rows stay float32, as do `assign`, `export` and `save`.
        token, token_file: The workers' bearer token. By default `ZCH_TOKEN`; empty means none.
        tls_ca: Turns TLS on. The PEM file of the CA that signed the workers' certificates, or
            True for the system's roots.
        tls_cert, tls_key: This client's PEM files, for workers that require mutual TLS.
    """
    seat = _seat(rank, trainers)
    timeout = checks.real("timeout", timeout, low=0.001, below=_MAX_TIMEOUT)
    checks.one_of("wire_dtype", wire_dtype, tuple(WIRE_DTYPES))
    credentials = Credentials.load(token, token_file, tls_ca, tls_cert, tls_key)
    return connect_with(addresses, tables, seed, timeout, seat, credentials, wire_dtype)


def connect_with(
    addresses: str | Iterable[str],
    tables: Iterable[Table] | None,
    seed: int | None,
    timeout: float,
    seat: TrainerRank,
    credentials: Credentials | None,
    wire_dtype: str = "float32",
) -> Store:
    native.configure()
    native.core.keep_freed_memory()
    declared = by_name(() if tables is None else tables)
    fleet = Fleet.dial(addresses, timeout, credentials, wire_dtype)
    try:
        fleet.open(declared, None if seed is None else check_seed(seed))
    except BaseException:
        fleet.close()
        raise
    store = Store.__new__(Store)
    store._attach(fleet, seat)
    return store


def _seat(rank: int | None, trainers: int | None) -> TrainerRank:
    default = distributed_seat()
    count = default.trainers if trainers is None else trainers
    count = checks.integer("trainers", count, 1, limits.MAX_TRAINERS)
    if rank is None and count not in (1, default.trainers):
        raise InvalidInput(f"with trainers={count}, also pass this trainer's rank=")
    if rank is None:
        rank = default.rank if count > 1 else 0
    return TrainerRank(checks.integer(f"with trainers={count}, rank", rank, 0, count - 1), count)
