"""A client that follows the comments in shard.proto, and uses nothing of zch but the stubs.

Its calls are single moves of the protocol, so a test can stop where a writer might die.
"""

import hashlib
import secrets

import grpc
import numpy as np
import xxhash

from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.shard_pb2_grpc import ShardStub

_DTYPES = {"INT64": "<i8", "FLOAT32": "<f4", "UINT32": "<u4", "BOOL": "?"}
_TIMEOUT = 60


def bucket(value):
    x = value % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) % 768


def pack(values, dtype):
    array = np.asarray(values, _DTYPES[dtype])
    return pb.Array(dtype=dtype, shape=array.shape, data=array.tobytes())


def unpack(array):
    dtype = _DTYPES[pb.Array.DType.Name(array.dtype)]
    return np.frombuffer(array.data, dtype).reshape(tuple(array.shape))


def flat(values, dtype):
    return np.asarray(values, dtype).tobytes()


def cut(data, number, count, unit=1):
    """One of `count` pieces, which begins at a multiple of `unit`."""
    start, stop = (len(data) * n // count // unit * unit for n in (number, number + 1))
    return data[start : stop if number + 1 < count else None]


def batch_of(*tables):
    """Each table is its name, its dim and its IDs."""
    return pb.Batch(
        tables=flat([xxhash.xxh64_intdigest(name.encode()) for name, _, _ in tables], "<u8"),
        dims=flat([dim for _, dim, _ in tables], "<u4"),
        sizes=flat([len(ids) for _, _, ids in tables], "<u4"),
        ids=b"".join(flat(ids, "<i8") for _, _, ids in tables),
    )


def spoiled(request, path, value):
    """A copy with one field changed, or cleared by None."""
    target = copy = type(request).FromString(request.SerializeToString())
    *parents, field = path.split(".")
    for parent in parents:
        target = getattr(target, parent)
        target = target[0] if parent in ("changes", "tables") else target
    if value is None:
        target.ClearField(field)
    elif isinstance(value, pb.Array | pb.Batch):
        getattr(target, field).CopyFrom(value)
    else:
        setattr(target, field, value)
    return copy


def code_of(call, *arguments):
    try:
        call(*arguments)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


class RawClient:
    def __init__(self, addresses):
        """`addresses` are in rank order."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 2**30)]
        self.channels = [grpc.insecure_channel(address, options) for address in addresses]
        self.stubs = [ShardStub(channel) for channel in self.channels]
        self.ranks = range(len(addresses))
        infos = self.describe()
        self.identity = hashlib.sha256(",".join(i.incarnation for i in infos).encode()).hexdigest()
        self.epoch, self.attempt, self.version = 0, 0, infos[0].version

    def close(self):
        for channel in self.channels:
            channel.close()

    def call(self, rank, method, request):
        reply = getattr(self.stubs[rank], method)(request, timeout=_TIMEOUT)
        return list(reply) if method in ("Dump", "Digest", "LookupPieces") else reply

    def describe(self):
        return [self.call(rank, "Describe", pb.DescribeRequest()) for rank in self.ranks]

    def header(self, rank):
        share = 768 // len(self.ranks)
        buckets = pb.BucketRange(start=rank * share, stop=(rank + 1) * share)
        return pb.Header(
            identity=self.identity, epoch=self.epoch, version=self.version, buckets=buckets
        )

    def owned(self, rank, ids):
        return [i for i in map(int, ids) if bucket(i) * len(self.ranks) // 768 == rank]

    def claim(self):
        self.epoch, writer = 1 + max(info.epoch for info in self.describe()), secrets.token_hex()
        for rank in self.ranks:
            self.call(rank, "Claim", pb.ClaimRequest(header=self.header(rank), writer=writer))

    def next_step(self, ids):
        """Each worker's request for a step that adds 1 to the rows of `ids` in table "tally"."""
        self.attempt += 1
        version = pb.Version(epoch=self.epoch, attempt=self.attempt, step=self.version.step + 1)
        requests = []
        for rank in self.ranks:
            own = self.owned(rank, ids)
            request = pb.PrepareRequest(header=self.header(rank), version=version, kind="UPDATE")
            request.changes.add(
                table="tally",
                ids=pack(own, "INT64"),
                values=pack(-np.ones((len(own), 2)), "FLOAT32"),
                counts=pack([1] * len(own), "UINT32"),
                lr=1.0,
            )
            requests.append(request)
        return requests

    def prepare(self, requests, ranks=None):
        for rank in self.ranks if ranks is None else ranks:
            self.call(rank, "Prepare", requests[rank])

    def commit(self, requests, ranks=None):
        self.version = requests[0].version
        for rank in self.ranks if ranks is None else ranks:
            self.call(rank, "Commit", pb.CommitRequest(header=self.header(rank)))

    def lookup_request(self, rank, ids):
        request = pb.LookupRequest(header=self.header(rank))
        request.tables.add(name="tally", ids=pack(self.owned(rank, ids), "INT64"))
        return request


class RawBatchClient(RawClient):
    """The same moves, with the calls that take a Batch."""

    def next_version(self):
        self.attempt += 1
        return pb.Version(epoch=self.epoch, attempt=self.attempt, step=self.version.step + 1)

    def next_step(self, ids):
        version, requests = self.next_version(), []
        for rank in self.ranks:
            own = self.owned(rank, ids)
            request = pb.StepRequest(
                header=self.header(rank),
                version=version,
                kind="UPDATE",
                batch=batch_of(("tally", 2, own)),
                rows=flat(-np.ones((len(own), 2)), "<f4"),
                counts=flat([1] * len(own), "<u4"),
                lr=flat([1], "<f8"),
                momentum=flat([0], "<f8"),
            )
            requests.append(request)
        return requests

    def prepare(self, requests, ranks=None):
        for rank in self.ranks if ranks is None else ranks:
            self.call(rank, "PrepareBatch", iter([requests[rank]]))

    def lookup_request(self, rank, ids):
        batch = batch_of(("tally", 2, self.owned(rank, ids)))
        return pb.BatchLookupRequest(header=self.header(rank), batch=batch)
