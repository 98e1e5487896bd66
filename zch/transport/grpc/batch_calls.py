"""Lookups and steps on one worker. Each begins at once, and chooses how its arrays travel.

All but small arrays go through a region, if the worker shares memory with this process. Large ones
go in pieces, so that both sides work at once. A call that is `alone` has no others to overlap, so
it takes gRPC's cheapest form, which begins only when it is waited for.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from zch.errors import InvalidInput
from zch.limits import MAX_REQUEST_BYTES
from zch.shard.interface import LookupReply, Step
from zch.transport.grpc import lookup_codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16, WIRE_DTYPES
from zch.transport.grpc.batch_codec import piece_bytes_for
from zch.transport.grpc.calls import Calls
from zch.transport.grpc.lookup_codec import Place, Question
from zch.transport.grpc.pending import Pending, Sent
from zch.transport.grpc.regions import Regions
from zch.transport.grpc.replies import Replies
from zch.transport.grpc.step_codec import OutgoingStep
from zch.transport.grpc.wire import WithRows

# gRPC starts two threads for a stream of requests, which a smaller step does not repay.
_WHOLE_UP_TO_PIECES = 3
# A larger step has its timeout for each piece, and not for all together.
_LONG_BYTES = 2**25


class BatchCalls:
    def __init__(self, worker: str, calls: Calls, wire_dtype: str) -> None:
        self._worker, self._calls, self._dtype = worker, calls, WIRE_DTYPES[wire_dtype]
        self._regions = Regions(calls)

    def lookup(
        self, question: Question, place: Place | None = None, alone: bool = True
    ) -> Pending[LookupReply]:
        share, missing = question.share, question.missing
        if share.size * 8 > MAX_REQUEST_BYTES:
            raise InvalidInput(
                f"{share.size:,} distinct IDs for {self._worker} exceed the limit of "
                f"{MAX_REQUEST_BYTES // 8:,} a call; split the batch"
            )
        calls, dtype = self._calls, BFLOAT16 if question.are_bfloat16 else self._dtype
        size = lookup_codec.reply_bytes(share, missing, dtype)
        unused = self._regions.lease(8 * share.size, 0, size)

        def attempt(stub: Any, left: float) -> Sent:
            nonlocal unused
            lease, unused = unused, None
            request = lookup_codec.encode_request(question, dtype, lease)

            def decode(pieces: Iterator[WithRows]) -> LookupReply:
                return lookup_codec.decode_reply(pieces, share, missing, dtype, lease, place)

            # Rows in a region can be used where they are, so pieces help only to place them.
            if size > piece_bytes_for(lease) and (lease is None or place is not None):
                pieces = Replies(stub.LookupPieces(request, timeout=left, metadata=calls.metadata))
                return Sent(lambda: decode(iter(pieces)), pieces.abandon)
            sent = calls.send(stub, left, "LookupBatch", request, alone)
            return sent.then(lambda reply: decode(iter([reply])))

        return calls.begin(attempt)

    def prepare(
        self, header: pb.Header, step: Step, alone: bool = False
    ) -> Pending[pb.PrepareReply]:
        """A worker that is `alone` in its store is asked to commit as well."""
        part = OutgoingStep(header, step, self._dtype, commit=alone)
        return self._send("PrepareBatch", part, step, alone, lambda reply: reply)

    def measure(self, header: pb.Header, step: Step) -> Pending[list[float]]:
        part = OutgoingStep(header, step, self._dtype)
        return self._send("MeasureBatch", part, step, False, lambda reply: list(reply.squares))

    def _send(
        self, method: str, part: OutgoingStep, step: Step, alone: bool, decode: Callable[[Any], Any]
    ) -> Pending[Any]:
        calls = self._calls
        unused = self._regions.lease(len(part.ids), len(part.counts), part.rows_bytes)

        def attempt(stub: Any, left: float) -> Sent:
            nonlocal unused
            lease, unused, wait = unused, None, calls.wait_for_trainers()
            piece_bytes = piece_bytes_for(lease)
            if part.size <= (whole_bytes := _WHOLE_UP_TO_PIECES * piece_bytes):
                (whole,) = part.pieces(wait, lease, whole_bytes)
                sent = calls.send(stub, left, method, whole, alone)
            else:
                pieces = part.pieces(wait, lease, piece_bytes)
                sent = calls.send_stream(
                    stub, left, method, pieces, step.trainer, part.size > _LONG_BYTES
                )
            return (sent if lease is None else sent.then(lease.give_back_after)).then(decode)

        return calls.begin(attempt, step.trainer)

    def commit(self, header: pb.Header, alone: bool = True) -> Pending[Mapping[str, int]]:
        calls, request = self._calls, pb.CommitRequest(header=header)

        def attempt(stub: Any, left: float) -> Sent:
            return calls.send(stub, left, "Commit", request, alone).then(lambda r: dict(r.rejected))

        return calls.begin(attempt)

    def close(self) -> None:
        self._regions.close()
