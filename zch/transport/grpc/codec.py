"""Between the shard interface's values and the wire's messages. Decoders trust nothing."""

import functools
import json
from collections.abc import Sized
from typing import Any

from zch import checks, limits
from zch.core.change import Change, Kind
from zch.core.declarations import from_json, to_json
from zch.core.history import read_history
from zch.core.records import Chunk, Size, StoreState
from zch.core.routing import check_world_size
from zch.core.rows import Missing
from zch.engine.records import TableStats
from zch.errors import InvalidInput
from zch.shard.interface import (
    Claim,
    Header,
    Query,
    Redirect,
    ResizeMessage,
    ShardInfo,
    Status,
    Step,
    Stream,
    TrainerRank,
    Version,
)
from zch.tables import Tables, by_name
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.addresses import parse_addresses
from zch.transport.grpc.array_codec import (
    BFLOAT16,
    FLOAT32,
    INT64,
    get_arrays,
    put_array,
)

# Each array's dtype and number of axes.
_CHUNK_ARRAYS = {
    "ids": (INT64, 1),
    "usage": (INT64, 2),
    "weights": (FLOAT32, 2),
    "state": (FLOAT32, 2),
    "pending": (INT64, 2),
    "counters": (INT64, 2),
    "whole": (INT64, 1),
}
_MAX_NAME_BYTES = 64
_STATS_FIELDS = tuple(pb.StatusReply.Table.DESCRIPTOR.fields_by_name)


def encode_version(version: Version) -> pb.Version:
    return pb.Version(epoch=version.epoch, attempt=version.attempt, step=version.step)


def put_version(target: pb.Version, version: Version) -> None:
    target.epoch, target.attempt, target.step = version


def decode_version(message: pb.Version) -> Version:
    if message.step >= limits.MAX_CLOCK - 1:
        raise InvalidInput(f"step {message.step} is out of range")
    return Version(message.epoch, message.attempt, message.step)


def decode_since(request: pb.DumpRequest | pb.SaveRequest) -> int | None:
    if not request.HasField("since"):
        return None
    return checks.integer("since", request.since, 0, limits.MAX_CLOCK - 1)


def encode_buckets(buckets: range) -> pb.BucketRange:
    return pb.BucketRange(start=buckets.start, stop=buckets.stop)


def decode_buckets(message: pb.BucketRange) -> range:
    return range(message.start, message.stop)


def _encode_claim(claim: Claim | None) -> pb.WriterClaim | None:
    return None if claim is None else pb.WriterClaim(epoch=claim.epoch, author=claim.author)


def _decode_claim(message: pb.Header | pb.ShardInfo) -> Claim | None:
    return Claim(message.claim.epoch, message.claim.author) if message.HasField("claim") else None


def encode_header(header: Header, buckets: range) -> pb.Header:
    return pb.Header(
        identity=header.identity,
        epoch=header.epoch,
        version=encode_version(header.version),
        buckets=encode_buckets(buckets),
        claim=_encode_claim(header.claim),
    )


def decode_header(message: pb.Header) -> Header:
    version = decode_version(message.version)
    return Header(message.identity, message.epoch, version, _decode_claim(message))


def encode_tables(tables: Tables) -> str:
    return json.dumps([to_json(table) for table in tables.values()])


@functools.lru_cache(maxsize=2)  # Every worker of a store sends the same text.
def decode_tables(text: str) -> Tables:
    if len(text) > limits.MAX_TABLES * 4096:
        raise InvalidInput(f"tables_json is too long for {limits.MAX_TABLES:,} tables")
    try:
        forms = json.loads(text or "[]")
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"tables_json is not JSON: {error}") from None
    if not isinstance(forms, list):
        raise InvalidInput("tables_json must be a JSON list of tables")
    return by_name(from_json(form) for form in forms)


def encode_state(state: StoreState) -> pb.StoreState:
    return pb.StoreState(
        seed=state.seed,
        tables_json=encode_tables(state.tables),
        step=state.step,
        clock=state.clock,
        own_clock=state.own_clock,
        history=[pb.Stretch(**stretch._asdict()) for stretch in state.history],
        own_steps=state.own_steps,
    )


def decode_state(message: pb.StoreState) -> StoreState:
    tables = decode_tables(message.tables_json)
    clock = checks.integer("the clock", message.clock, 0, limits.MAX_CLOCK)
    history = read_history((stretch.author, stretch.last_step) for stretch in message.history)
    progress = message.step, clock, message.own_clock, history, message.own_steps
    return StoreState(message.seed, tables, *progress)


def encode_redirect(redirect: Redirect) -> pb.Notice:
    addresses, identity, version, epoch = redirect
    return pb.Notice(
        addresses=addresses, identity=identity, version=encode_version(version), epoch=epoch
    )


def decode_redirect(message: pb.Notice) -> Redirect:
    addresses = tuple(parse_addresses(message.addresses))
    check_world_size(len(addresses))
    epoch = checks.integer("the epoch", message.epoch, 0, limits.MAX_CLOCK)
    identity = checked_name("identity", message.identity)
    return Redirect(addresses, identity, decode_version(message.version), epoch)


def checked_name(what: str, text: str) -> str:
    if not 0 < len(text.encode()) <= _MAX_NAME_BYTES:
        raise InvalidInput(f"{what} must have 1 to {_MAX_NAME_BYTES} bytes")
    return text


def encode_resize_message(message: ResizeMessage) -> pb.ReceiveRequest:
    *_, item = message
    request = pb.ReceiveRequest(**{k: v for k, v in message._asdict().items() if k != "item"})
    if isinstance(item, Chunk):
        put_chunk(request.chunk, item)
    elif isinstance(item, StoreState):
        request.state.CopyFrom(encode_state(item))
    else:
        request.version.CopyFrom(encode_version(item))
    return request


def decode_resize_message(request: pb.ReceiveRequest) -> ResizeMessage:
    decoders: dict[str, Any] = {
        "chunk": get_chunk,
        "state": decode_state,
        "version": decode_version,
    }
    if (kind := request.WhichOneof("item")) is None:
        raise InvalidInput("the request has no state, chunk or version")
    incarnation, identity, source, writer = (
        checked_name(field, getattr(request, field)) for field in ResizeMessage._fields[:4]
    )
    item = decoders[kind](getattr(request, kind))
    return ResizeMessage(
        incarnation, identity, source, writer, request.ticket, request.number, item
    )


def encode_info(info: ShardInfo) -> pb.ShardInfo:
    return pb.ShardInfo(
        rank=info.rank,
        world_size=info.world_size,
        incarnation=info.incarnation,
        origin=info.origin,
        identity=info.identity,
        state=encode_state(info.state) if info.state else None,
        epoch=info.epoch,
        version=encode_version(info.version),
        staged=encode_version(info.staged) if info.staged else None,
        provisional=info.provisional,
        moved=encode_redirect(info.moved) if info.moved else None,
        takes_batches=info.takes_batches,
        claim=_encode_claim(info.claim),
    )


def decode_info(message: pb.ShardInfo) -> ShardInfo:
    return ShardInfo(
        message.rank,
        message.world_size,
        message.incarnation,
        message.origin,
        message.identity,
        decode_state(message.state) if message.HasField("state") else None,
        message.epoch,
        decode_version(message.version),
        decode_version(message.staged) if message.HasField("staged") else None,
        message.provisional,
        decode_redirect(message.moved) if message.HasField("moved") else None,
        message.takes_batches,
        _decode_claim(message),
    )


def encode_status(status: Status) -> pb.StatusReply:
    tables = {
        name: pb.StatusReply.Table(**{field: getattr(stats, field) for field in _STATS_FIELDS})
        for name, stats in status.tables.items()
    }
    version = encode_version(status.version)
    return pb.StatusReply(
        version=version,
        clock=status.clock,
        own_clock=status.own_clock,
        tables=tables,
        device=status.device,
        memory=status.memory,
        max_memory=status.max_memory,
        staged=encode_version(status.staged) if status.staged else None,
    )


def decode_status(message: pb.StatusReply) -> Status:
    tables = {
        name: TableStats(**{field: getattr(stats, field) for field in _STATS_FIELDS})
        for name, stats in message.tables.items()
    }
    return Status(
        decode_version(message.version),
        message.clock,
        message.own_clock,
        tables,
        message.device,
        message.memory,
        message.max_memory or None,
        decode_version(message.staged) if message.HasField("staged") else None,
    )


@functools.cache
def decode_missing(missing: int) -> Missing:
    return Missing(checks.integer("missing", missing, 0, max(Missing)))


def check_table_count(tables: Sized) -> None:
    if len(tables) > limits.MAX_TABLES:
        raise InvalidInput(f"a request names more than {limits.MAX_TABLES:,} tables")


def put_chunk(target: pb.Chunk, chunk: Chunk) -> None:
    target.table = chunk.table
    for field in _CHUNK_ARRAYS:
        if len(array := getattr(chunk, field)):
            put_array(getattr(target, field), array)


def get_chunk(message: pb.Chunk) -> Chunk:
    narrowed = {"weights": (BFLOAT16, 2)} if message.weights.dtype == BFLOAT16 else {}
    return Chunk(message.table, **get_arrays(message, _CHUNK_ARRAYS | narrowed))


def encode_query(header: pb.Header, query: Query) -> pb.RecordsRequest:
    request = pb.RecordsRequest(header=header, table=query.table)
    if query.ids is not None:
        put_array(request.ids, query.ids)
    elif query.top:
        request.top = query.top
    elif query.counts:
        request.counts = True
    elif query.buckets is not None:
        request.buckets.CopyFrom(encode_buckets(query.buckets))
    return request


def decode_query(request: pb.RecordsRequest) -> Query:
    top = checks.integer("top", request.top, 0, limits.MAX_RECORD_IDS)
    buckets = decode_buckets(request.buckets) if request.HasField("buckets") else None
    ids = get_arrays(request, {"ids": _CHUNK_ARRAYS["ids"]}).get("ids")
    if ids is not None:
        checks.integer("the number of IDs", ids.size, 0, limits.MAX_RECORD_IDS)
    return Query(request.table, ids, top, buckets, request.counts)


def encode_stream_head(stream: Stream[Any]) -> pb.DumpReply:
    sizes = {name: pb.DumpReply.Size(**size._asdict()) for name, size in stream.sizes.items()}
    version, state = encode_version(stream.version), encode_state(stream.state)
    return pb.DumpReply(head=pb.DumpReply.Head(version=version, state=state, sizes=sizes))


def decode_stream_head(head: pb.DumpReply.Head) -> tuple[Version, StoreState, dict[str, Size]]:
    sizes = {name: Size(size.rows, size.pending) for name, size in head.sizes.items()}
    return decode_version(head.version), decode_state(head.state), sizes


def encode_seat(trainer: TrainerRank, wait_seconds: float) -> pb.Seat:
    return pb.Seat(rank=trainer.rank, trainers=trainer.trainers, wait_seconds=wait_seconds)


def decode_seat(message: pb.Seat) -> tuple[TrainerRank, float]:
    return _checked_seat(message.rank, message.trainers, message.wait_seconds)


@functools.lru_cache(maxsize=2 * limits.MAX_TRAINERS)
def _checked_seat(rank: int, trainers: int, wait_seconds: float) -> tuple[TrainerRank, float]:
    trainers = checks.integer("trainers", trainers or 1, 1, limits.MAX_TRAINERS)
    trainer = TrainerRank(checks.integer("the trainer's rank", rank, 0, trainers - 1), trainers)
    return trainer, checks.real("wait_seconds", wait_seconds, low=0)


@functools.cache
def decode_kind(kind: int) -> Kind:
    return Kind(checks.integer("kind", kind, min(Kind), max(Kind)))


def decode_step(first: pb.StepRequest | pb.PrepareRequest, change: Change) -> Step:
    clock = first.clock if first.HasField("clock") else None
    kind, trainer = decode_kind(first.kind), decode_seat(first.seat)[0]
    return Step(kind, decode_version(first.version), clock, change, trainer, first.refusal)
