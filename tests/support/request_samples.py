"""A worker's service in this process, and valid requests for each of its RPCs."""

import asyncio
import contextlib
import dataclasses
import inspect

import numpy as np
from fuzz_support import IDS, TABLES
from raw_client import cut
from wire_samples import as_messages
from zch_server.admission import Bounds, Call
from zch_server.resizing import ResizeSource
from zch_server.service import Service

from zch.checkpoint.commit import drafting
from zch.checkpoint.root import CheckpointRoot
from zch.core.change import TABLE_ARRAYS, Kind, TableChange, join_tables, share_of
from zch.core.declarations import momentum_of, state_dim
from zch.core.rows import Missing
from zch.core.schema import Schema
from zch.engine.placement import place
from zch.serving.requests import parse_request
from zch.shard.interface import Header, Query, Redirect, ResizeMessage, Selection, Step, Version
from zch.shard.machine import StepMachine
from zch.shard.shard import Shard
from zch.tables import by_name
from zch.transport.grpc import codec, lookup_codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16, FLOAT32, put_array

METHODS = pb.DESCRIPTOR.services_by_name["Shard"].methods_by_name
IDENTITY = "the store"


def empty_shard():
    return Shard(StepMachine(0, 2, place("cpu", None)))


def loaded_shard(state, chunks):
    shard = empty_shard()
    shard.start_from("", state, chunks)
    shard.open(IDENTITY, state.seed, {})
    return shard


def reader_header(version=None):
    return Header(IDENTITY, 0, version or Version(0, 0, 0))


def digest_of(shard):
    stream = shard.digest(reader_header())
    return stream.version, stream.state, b"".join(stream.items)


def dump_of(shard):
    stream = shard.dump(reader_header(), Selection())
    return stream.state, list(stream.items)


def changes_of(kind, tables):
    changes = {}
    for table in tables:
        ids = IDS[:1] if kind == Kind.ASSIGN and table.capacity else IDS
        values = np.full((ids.size, table.dim), 0.25, np.float32)
        if kind == Kind.UPDATE:
            counts = np.ones(ids.size, np.uint32)
            changes[table.name] = TableChange(
                ids, values, counts, None, 0.1, momentum_of(table.optimizer)
            )
        elif kind == Kind.REMOVE:
            changes[table.name] = TableChange(ids)
        elif not table.capacity:
            state = np.ones((ids.size, state_dim(table)), np.float32)
            changes[table.name] = TableChange(ids, values, state=state)
    return changes


def step_of(kind, version, tables):
    schema = Schema(by_name(tables), 0)
    return Step(kind, version, None, join_tables(kind, changes_of(kind, tables), schema))


def step_by_name(header, kind, version, streamed):
    """In a stream, each table's arrays continue in a second message."""
    seat = pb.Seat(trainers=1)
    requests = [pb.PrepareRequest(header=header, version=version, kind=kind.name, seat=seat)]
    for name, change in changes_of(kind, TABLES).items():
        for lines in (slice(5), slice(5, None)) if streamed else [slice(None)]:
            if lines.start:
                requests[-1].more = True
                requests.append(pb.PrepareRequest())
            target = requests[-1].changes.add(table=name, lr=change.lr, momentum=change.momentum)
            for field in TABLE_ARRAYS:
                if (array := getattr(change, field)) is not None:
                    put_array(getattr(target, field), array[lines])
    return requests


def step_as_batch(header, step, dtype, count):
    """A stream of `count` messages, which cuts the rows between values, and the rest anywhere."""
    (whole,) = as_messages(header, step, dtype)
    first = pb.StepRequest.FromString(whole.SerializeToString())
    arrays = first.batch.ids, first.rows, first.counts, first.state
    requests = [first, *(pb.StepRequest() for _ in range(count - 1))]
    for n, request in enumerate(requests):
        pieces = (cut(a, n, count, unit) for a, unit in zip(arrays, (1, 4, 1, 1), strict=True))
        request.batch.ids, request.rows, request.counts, request.state = pieces
        request.more = n + 1 < count
    return requests


class Worker:
    """Rank 0 of 2, opened and claimed by a writer; or else empty, for a resize to fill."""

    def __init__(self, checkpoint, chunks, empty=False):
        self.checkpoint, self.state, self.chunks = checkpoint, checkpoint.state, chunks
        self.shard = empty_shard() if empty else loaded_shard(self.state, chunks)
        root = CheckpointRoot(str(checkpoint.directory))
        self.service = Service.of_shard(self.shard, Bounds.of(2**30), root=root)
        self.header = Header(IDENTITY, 1, Version(0, 0, self.state.step))
        self._saves = contextlib.ExitStack()
        if not empty:
            self.shard.claim(self.header, "the writer")

    def close(self):
        self.service.close()
        self.shard.close()
        self._saves.close()

    def valid_requests(self, name, random):
        """The messages of one call. It stages a step for the calls that need one."""
        header = codec.encode_header(self.header, self.shard.buckets)
        step = step_of(random.choice(list(Kind)), Version(1, 1, self.state.step + 1), TABLES)
        version = codec.encode_version(step.version)
        match name:
            case "Describe":
                return [pb.DescribeRequest()]
            case "Open":
                text = codec.encode_tables(self.state.tables)
                text = text.replace('"name": "', '"name": "' + random.choice(["", "new ", "new "]))
                return [pb.OpenRequest(identity=IDENTITY, seed=self.state.seed, tables_json=text)]
            case "Status":
                return [pb.StatusRequest(header=header, with_tables=True)]
            case "Lookup":
                request = pb.LookupRequest(header=header, missing=random.choice(list(Missing)).name)
                for table in TABLES:
                    put_array(request.tables.add(name=table.name).ids, IDS)
                return [request]
            case "LookupBatch" | "LookupPieces":
                share = share_of({t.name: IDS for t in TABLES}, self.shard.schema(self.header))
                missing, dtype = random.choice(list(Missing)), random.choice([FLOAT32, BFLOAT16])
                return [
                    lookup_codec.encode_request(
                        lookup_codec.Question(header, share, missing), dtype
                    )
                ]
            case "OpenRegion":  # No one listens there.
                return [pb.OpenRegionRequest(socket="zch-" + "0" * 32, size=2**16)]
            case "Dump":
                table, buckets = random.choice([None, "adam"]), codec.encode_buckets(range(2))
                since = None if table else random.choice([None, 1, self.state.step])
                return [pb.DumpRequest(header=header, table=table, buckets=buckets, since=since)]
            case "Save":
                draft = self._saves.enter_context(drafting(self.checkpoint.directory / "saved"))
                path, since = draft.shard_paths(2)[0], random.choice([None, 1, self.state.step])
                return [pb.SaveRequest(header=header, path=str(path), since=since, parent="0" * 16)]
            case "PrepareLoad":
                head, source = self._restore(header, random)[0].head, self.checkpoint
                path, checksum = str(source.directory), source.manifest.checksum
                return [pb.LoadRequest(head=head, path=path, checksum=checksum)]
            case "PrepareTables":
                table = dataclasses.replace(self.state.tables["adam"], dim=random.choice([1, 9]))
                text = codec.encode_tables({table.name: table})
                return [
                    pb.TablesRequest(
                        header=header, version=version, tables_json=text, allow_drop=True
                    )
                ]
            case "Purge":
                return [pb.PurgeRequest(header=header)]
            case "Records":
                which = random.choice([{"ids": IDS}, {"top": 3}, {"buckets": range(2)}])
                return [codec.encode_query(header, Query("adam", **which))]
            case "BeginMove":
                return [pb.BeginMoveRequest(header=header)]
            case "Hold":
                return [pb.HoldRequest(header=header, pause_seconds=1, seconds=0.001)]
            case "Receive":
                return self._resize_messages()
            case "Move":
                redirect = Redirect(("127.0.0.1:1",), "the new store", self.header.version, 1)
                where = codec.encode_redirect(redirect)
                ticket = ResizeSource(self.shard.machine).begin(self.header)
                return [pb.MoveRequest(header=header, notice=where, ticket=ticket, tables=3)]
            case "Digest":
                return [pb.DigestRequest(header=header)]
            case "Claim":
                header.epoch += 1
                return [pb.ClaimRequest(header=header, writer="the next")]
            case "Prepare" | "PrepareBulk":
                return step_by_name(header, step.kind, version, streamed=name == "PrepareBulk")
            case "Measure":
                return step_by_name(header, Kind.UPDATE, version, streamed=True)
            case "PrepareBatch" | "MeasureBatch":
                if name == "MeasureBatch":
                    step = step_of(Kind.UPDATE, step.version, TABLES)
                dtype, count = random.choice([FLOAT32, BFLOAT16]), random.choice([1, 1, 3])
                return step_as_batch(header, step, dtype, count)
            case "PrepareRestore":
                return self._restore(header, random)
            case "Commit":
                self.shard.prepare(self.header, step)
                header.version.CopyFrom(version)
                return [pb.CommitRequest(header=header)]
            case "Abort":
                self.shard.prepare(self.header, step)
                return [pb.AbortRequest(header=header, version=version)]
            case "Exchange":
                seat = pb.Seat(trainers=1)
                return [
                    pb.ExchangeRequest(header=header, seat=seat, topic="t", nonce="n", note=b"x")
                ]
        raise NotImplementedError(f"add a valid request for the RPC {name}")

    def _restore(self, header, random):
        head = pb.RestoreRequest.Head(
            header=header,
            version=codec.encode_version(Version(1, 1, self.state.step)),
            state=codec.encode_state(self.state),
            allow_drop=random.random() < 0.5,
        )
        requests = [pb.RestoreRequest(head=head)]
        for chunk in self.chunks:
            requests.append(pb.RestoreRequest())
            codec.put_chunk(requests[-1].chunk, chunk)
        return [*requests, pb.RestoreRequest(end=pb.Done())]

    def _resize_messages(self):
        """A first round, a second that sends one bucket again, and the version."""
        again = [
            dataclasses.replace(chunk.within(range(1)), whole=np.arange(1))
            for chunk in self.chunks[-1:]
        ]
        items = [self.state, *self.chunks, self.state, *again, Version(2, 0, self.state.step)]
        names = self.shard.machine.ownership.incarnation, IDENTITY, "the old store", "the writer"
        return [
            codec.encode_resize_message(ResizeMessage(*names, 1, *pair))
            for pair in enumerate(items)
        ]

    def call(self, name, requests):
        """Several requests are one stream, or for a unary RPC one call each."""
        call = Call(self.service.lanes.writes, may_write=True)
        call.lane.enter(call)
        parsed = (parse_request(type(r), r.SerializeToString()) for r in requests)
        try:
            asyncio.run(self._call(METHODS[name], parsed, call))
        finally:
            call.lane.leave(call)

    async def _call(self, method, requests, call):
        async def receive():
            return next(requests, None)

        for request in [receive] if method.client_streaming else requests:
            reply = self.service.answers[method.name](request, call)
            if method.server_streaming:
                async for part in reply:
                    part.SerializeToString()
            else:
                (await reply if inspect.isawaitable(reply) else reply).SerializeToString()
