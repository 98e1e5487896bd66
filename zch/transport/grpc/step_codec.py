"""A trainer's part of a step on the wire: whole or in pieces, and perhaps through a region."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from zch.core.change import Change, Kind
from zch.core.rows import NO_ROWS, NewCollector, RowCollector
from zch.errors import InvalidInput
from zch.shard.interface import Step
from zch.transport.grpc import batch_codec, codec
from zch.transport.grpc import shard_pb2 as pb
from zch.transport.grpc.array_codec import BFLOAT16, FLOAT32
from zch.transport.grpc.batch_codec import (
    Arrays,
    RowReceiver,
    RowSender,
    array_in,
    bytes_of,
    value_bytes,
)
from zch.transport.grpc.regions import Lease
from zch.transport.grpc.wire import WithRows


class OutgoingStep:
    """Gradients that are yet to be added up are added straight into a message or a region."""

    def __init__(self, header: pb.Header, step: Step, dtype: int, commit: bool = False) -> None:
        """`dtype` is that of gradients. Assigned rows always travel exactly."""
        self._header, self._step, self._commit = header, step, commit
        self._dtype = dtype if step.kind == Kind.UPDATE else FLOAT32
        change = self._change = step.change
        self.ids, self.counts = bytes_of(change.share.ids), bytes_of(change.counts)
        self._state = bytes_of(change.state)
        floats = 0 if change.values is None else change.share.floats
        self.rows_bytes = floats * value_bytes(self._dtype)
        self.size = len(self.ids) + len(self.counts) + len(self._state) + self.rows_bytes

    def pieces(self, wait_seconds: float, lease: Lease | None, piece_bytes: int) -> Iterator[Any]:
        """Each is made as it is taken. The other arrays go beside the first rows."""
        message, shared = self._head(wait_seconds), None if lease is None else lease.arrays
        ids, counts, state = self.ids, self.counts, self._state
        if lease is not None:
            message.region.CopyFrom(lease.use)
            lease.arrays.ids[:], lease.arrays.counts[:] = ids, counts
            ids, counts = ids[:0], counts[:0]
        rows = RowSender(self._change.values, self._change.share, self._dtype, shared)
        for start in itertools.count(0, piece_bytes):
            stop, size = start + piece_bytes, rows.next_size(piece_bytes)
            message.batch.ids, message.counts = bytes(ids[start:stop]), bytes(counts[start:stop])
            message.state = bytes(state[start:stop])
            more = message.more = size < rows.left or stop < max(len(ids), len(state))
            yield rows.with_rows(message, size)
            if not more:
                return
            message = pb.StepRequest()

    def _head(self, wait_seconds: float) -> pb.StepRequest:
        step, change = self._step, self._change
        message = pb.StepRequest(
            header=self._header,
            kind=step.kind,  # type: ignore[arg-type]
            clock=step.clock,
            refusal=step.refusal,
            dtype=self._dtype,  # type: ignore[arg-type]
            commit=self._commit,
        )
        codec.put_version(message.version, step.version)
        if step.trainer.trainers > 1:
            message.seat.CopyFrom(codec.encode_seat(step.trainer, wait_seconds))
        if change.lr is not None and change.momentum is not None:
            message.lr, message.momentum = change.lr.tobytes(), change.momentum.tobytes()
        if change.state_dims is not None:
            message.state_dims = change.state_dims.tobytes()
        batch_codec.put_tables(message.batch, change.share)
        return message


class IncomingStep:
    """Takes a step's messages as they come, and copies their rows to their final place.

    Only `decoded` raises for what is wrong with them, as in a team all trainers must hear of it.
    """

    def __init__(
        self,
        head: pb.StepRequest,
        most_floats: int,
        shared: Arrays | None,
        new_collector: NewCollector,
    ) -> None:
        """If the head announces more floats, the rows are only counted."""
        self._head, self._shared, self._new_collector = head, shared, new_collector
        has_rows = head.kind != pb.PrepareRequest.REMOVE
        self.floats = batch_codec.floats_in(head.batch) if has_rows else 0
        self._ids: list[bytes] = []
        self._counts: list[bytes] = []
        self._state: list[bytes] = []
        self._receiver = RowReceiver(None if shared is None else shared.rows)
        self._rows: RowCollector | None = None
        self._rows_bytes, self._rows_fit = 0, self.floats <= most_floats

    def add(self, piece: WithRows) -> None:
        message, rows = piece.message, self._receiver.rows_of(piece)
        self._ids.append(message.batch.ids)
        self._counts.append(message.counts)
        self._state.append(message.state)
        self._rows_bytes += len(rows)
        if rows and self._rows_fit:
            self._rows = self._rows or self._new_collector(
                self.floats, self._head.dtype == BFLOAT16
            )
            try:
                self._rows.add(rows)
            except ValueError:
                self._rows_fit = False

    @property
    def are_rows_finite(self) -> bool:
        return self._rows is None or self._rows.are_finite

    def decoded(self) -> Step:
        """Its arrays have the right sizes, and none is in a region. Their values are unchecked."""
        head, shared, kind = self._head, self._shared, codec.decode_kind(self._head.kind)
        share = batch_codec.share_in(head.batch, shared.ids if shared else b"".join(self._ids))
        width = value_bytes(head.dtype)
        if not self._rows_fit or self._rows_bytes != width * self.floats:
            raise InvalidInput(
                f"rows must be {self.floats:,} items of {width} bytes, cut only between items, "
                f"not {self._rows_bytes:,} bytes"
            )
        tables, updates = len(head.batch.tables) // 8, kind == Kind.UPDATE
        data = bytes(shared.counts) if shared else b"".join(self._counts)
        counts = array_in("counts", data, "<u4", share.size * updates)
        lr = array_in("lr", head.lr, "<f8", tables * updates)
        momentum = array_in("momentum", head.momentum, "<f8", tables * updates)
        values = None if kind == Kind.REMOVE else self._rows or NO_ROWS
        change = Change(share, values, counts, lr, momentum) if updates else Change(share, values)
        has_state = kind == Kind.ASSIGN and bool(head.state_dims)
        if head.state_dims or any(self._state):
            dims = array_in("state_dims", head.state_dims, "<u4", tables * has_state)
            floats = int(share.sizes @ dims) if has_state else 0
            state = array_in("state", b"".join(self._state), "<f4", floats)
            change = change._replace(state=state, state_dims=dims.view(np.int32))
        return codec.decode_step(head, change)
