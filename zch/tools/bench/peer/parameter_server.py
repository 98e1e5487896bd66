"""`nn.Embedding` behind `torch.distributed.rpc`. Server s of W has the rows s, s + W, and so on."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import rpc

from zch.tools.bench.peer.torch_tables import sparse_optimizer
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Side
from zch.tools.bench.stores import Batch
from zch.tools.bench.traffic import Positions, known_rows

_TIMEOUT = 120.0
_server: "Server"  # RPC calls functions, which find this process's server here.


def _join(options: Options, rank: int, meeting_place: Path) -> None:
    """The servers are the first ranks, and the client is the last. All listen on loopback."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(TP_SOCKET_IFNAME=loopback, GLOO_SOCKET_IFNAME=loopback)
    settings = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=2, rpc_timeout=_TIMEOUT, init_method=meeting_place.as_uri()
    )
    rpc.init_rpc(
        f"rank{rank}", rank=rank, world_size=options.world_size + 1, rpc_backend_options=settings
    )


class Server:
    def __init__(self, options: Options, rank: int, meeting_place: Path) -> None:
        global _server
        rows = known_rows(torch.arange(rank, options.rows, options.world_size), options.dim)
        self.table = nn.Embedding.from_pretrained(rows, freeze=False, sparse=True)
        self.optimizer = sparse_optimizer(options, [self.table.weight])
        _server = self
        _join(options, rank, meeting_place)

    def close(self) -> None:
        rpc.shutdown(graceful=False)


def _lookup(numbers: Tensor) -> Tensor:
    with torch.no_grad():
        rows: Tensor = _server.table(numbers)
    return rows


def _update(numbers: Tensor, gradients: Tensor) -> None:
    """The gradient is set rather than derived, which spares the server a second lookup."""
    weight = _server.table.weight
    weight.grad = torch.sparse_coo_tensor(numbers[None], gradients, weight.shape)
    _server.optimizer.step()


class Client(Side):
    def __init__(self, options: Options, meeting_place: Path) -> None:
        super().__init__(options)
        _join(options, options.world_size, meeting_place)

    def work(self, batch: Batch) -> list[Tensor]:
        ((ids, gradients),) = batch.values()
        rows = self._read(ids)
        self._ask(_update, ids, gradients)
        return [rows]

    def rows(self, positions: Positions) -> list[Tensor]:
        return [self._read(self.ids[positions[0]])]

    def _read(self, ids: Tensor) -> Tensor:
        replies, places = self._ask(_lookup, ids)
        if not places:
            whole: Tensor = replies[0]
            return whole
        rows = torch.empty(len(ids), self.options.dim)
        for place, reply in zip(places, replies, strict=True):
            rows.index_copy_(0, place, reply)
        return rows

    def _ask(
        self, function: Callable[..., Any], ids: Tensor, *per_id: Tensor
    ) -> tuple[list[Any], list[Tensor]]:
        """Each server's reply and, if there are several, the places of its IDs in the batch."""
        numbers, servers = ids % self.options.rows, self.options.world_size
        if servers == 1:
            # RPC would send the whole storage of a view.
            whole = [t if t.untyped_storage().nbytes() == t.nbytes else t.clone() for t in per_id]
            return [rpc.rpc_sync(0, function, (numbers, *whole))], []
        owners = numbers % servers
        places = [(owners == server).nonzero()[:, 0] for server in range(servers)]
        futures = [
            rpc.rpc_async(server, function, (numbers[at] // servers, *(t[at] for t in per_id)))
            for server, at in enumerate(places)
        ]
        return [future.wait() for future in futures], places

    def close(self) -> None:
        rpc.shutdown(graceful=False)
