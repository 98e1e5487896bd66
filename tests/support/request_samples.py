"""A worker's service in this process, and valid requests for each of its RPCs."""

import asyncio
import contextlib
import dataclasses
import inspect

import numpy as np
from fuzz_support import IDS, TABLES
from zch_server.admission import Bounds, Call
from zch_server.transfers import WorkerService

from zch.checkpoint.commit import drafting
from zch.checkpoint.root import CheckpointRoot
from zch.core.declarations import momentum_of, state_dim
from zch.shard.interface import (
    Change,
    Header,
    Kind,
    Missing,
    Redirect,
    ResizeMessage,
    Selection,
    Step,
    Version,
)
from zch.shard.served import ServedShard
from zch.transport.grpc import codec
from zch.transport.grpc import shard_pb2 as pb

METHODS = pb.DESCRIPTOR.services_by_name["Shard"].methods_by_name
IDENTITY = "the store"


def loaded_shard(state, chunks):
    shard = ServedShard(0, 2)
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


def step_of(kind, version, tables):
    changes = {}
    for table in tables:
        ids = IDS[:1] if kind == Kind.ASSIGN and table.capacity else IDS
        values = np.full((ids.size, table.dim), 0.25, np.float32)
        if kind == Kind.UPDATE:
            counts = np.ones(ids.size, np.uint32)
            changes[table.name] = Change(
                ids, values, counts, None, 0.1, momentum_of(table.optimizer)
            )
        elif kind == Kind.REMOVE:
            changes[table.name] = Change(ids)
        elif not table.capacity:
            state = np.ones((ids.size, state_dim(table)), np.float32)
            changes[table.name] = Change(ids, values, state=state)
    return Step(kind, version, None, changes)


class Worker:
    """Rank 0 of 2, opened and claimed by a writer; or else empty, for a resize to fill."""

    def __init__(self, checkpoint, chunks, empty=False):
        self.checkpoint, self.state, self.chunks = checkpoint, checkpoint.state, chunks
        self.shard = ServedShard(0, 2) if empty else loaded_shard(self.state, chunks)
        root = CheckpointRoot(str(checkpoint.directory))
        self.service = WorkerService(self.shard, Bounds.of(2**30), root=root)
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
                ids, missing = {t.name: IDS for t in TABLES}, random.choice(list(Missing))
                return [codec.encode_lookup_request(header, ids, missing)]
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
            case "BeginMove":
                return [pb.BeginMoveRequest(header=header)]
            case "Hold":
                return [pb.HoldRequest(header=header, pause_seconds=1, seconds=0.001)]
            case "Receive":
                return self._parcels()
            case "Move":
                notice = Redirect(("127.0.0.1:1",), "the new store", self.header.version, 1)
                where, ticket = codec.encode_notice(notice), self.shard.begin_move(self.header)
                return [pb.MoveRequest(header=header, notice=where, ticket=ticket, tables=3)]
            case "Digest":
                return [pb.DigestRequest(header=header)]
            case "Claim":
                header.epoch += 1
                return [pb.ClaimRequest(header=header, writer="the next")]
            case "Prepare":
                return list(codec.encode_step(header, step, 0, 2**20))
            case "PrepareBulk" | "Measure":
                if name == "Measure":
                    step = step_of(Kind.UPDATE, step.version, TABLES)
                return list(codec.encode_step(header, step, 0, 400))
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

    def _parcels(self):
        """A first round, a second that sends one bucket again, and the version."""
        again = [
            dataclasses.replace(chunk.within(range(1)), whole=np.arange(1))
            for chunk in self.chunks[-1:]
        ]
        items = [self.state, *self.chunks, self.state, *again, Version(2, 0, self.state.step)]
        names = self.shard.standing.incarnation, IDENTITY, "the old store", "the writer"
        return [codec.encode_parcel(ResizeMessage(*names, 1, *pair)) for pair in enumerate(items)]

    def call(self, name, requests):
        """Several requests are one stream, or for a unary RPC one call each."""
        call = Call(self.service.lanes.writes, may_write=True)
        call.lane.enter(call)
        try:
            asyncio.run(self._call(METHODS[name], iter(requests), call))
        finally:
            call.lane.leave(call)

    async def _call(self, method, requests, call):
        async def receive():
            return next(requests, None)

        for request in [receive] if method.client_streaming else requests:
            reply = getattr(self.service, method.name)(request, call)
            if method.server_streaming:
                async for part in reply:
                    part.SerializeToString()
            else:
                (await reply if inspect.isawaitable(reply) else reply).SerializeToString()
