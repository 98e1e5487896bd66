"""Connections of our own among the ranks of a user's process group.

They are no part of that group, so no collective of DDP's or FSDP's can come between two of ours.
`new_group` would not do: every process of the job must call it, also those outside the group.
"""

import contextlib
import datetime
import secrets
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from zch import checks
from zch.core.routing import BUCKETS, check_world_size
from zch.errors import InvalidInput, Unavailable

_c10d: Any = dist  # Its stubs lack these classes, or their other constructors.


class Backends:
    """To make it is collective."""

    def __init__(self, group: Any, timeout: float, device: object) -> None:
        _check_group(group)
        self.rank, self.size, self.timeout = int(group.rank()), int(group.size()), timeout
        by_device = dist.get_backend_config(group)  # Such as "cpu:gloo,cuda:nccl".
        self.has_nccl = "nccl" in by_device
        with self._connecting():
            # A job that restarts may find the keys of its last run in the store.
            token = _common_token(group, "cpu" if "cpu:" in by_device else _gpu(device), timeout)
            self._store = _c10d.PrefixStore(f"zch/{token}", group.get_group_store())

    def new_gloo(self, name: str) -> Any:
        with self._connecting():
            return _c10d.ProcessGroupGloo(*self._arguments(name, self.timeout))

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise Unavailable(
                f"the {self.size} ranks did not all connect within {self.timeout:g} s "
                f"({first_line(error)}). Every rank of the group must make the store. If they "
                "cannot reach each other, name their network interface in GLOO_SOCKET_IFNAME"
            ) from None

    def new_nccl(self, device: torch.device) -> Any:
        """Its watchdog ends the process, so its timeout lets ours come first."""
        nccl = _c10d.ProcessGroupNCCL(*self._arguments("nccl", 2 * self.timeout + 60))
        nccl.eager_connect_single_device(device)
        return nccl

    def _arguments(self, name: str, timeout: float) -> tuple[Any, int, int, datetime.timedelta]:
        store = _c10d.PrefixStore(name, self._store)
        return store, self.rank, self.size, datetime.timedelta(seconds=timeout)


def first_line(error: BaseException) -> str:
    """Gloo's messages begin with a place in its source."""
    return str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0][:200]


def _check_group(group: Any) -> None:
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise InvalidInput(
            "group must be a process group that this rank belongs to, such as "
            f"torch.distributed.group.WORLD, not {checks.show(group)}"
        )
    try:
        check_world_size(group.size())
    except InvalidInput as error:
        raise InvalidInput(
            f"the group's size of {group.size()} does not divide {BUCKETS};"
            f"{str(error).partition(';')[2]} ranks. Or start workers with `zch serve` and use "
            "zch.connect, as those take any number of trainers"
        ) from None


def _gpu(given: object) -> str:
    """Whether the store can have that device is checked once the ranks can tell each other."""
    gpus = {f"cuda:{number}" for number in range(torch.cuda.device_count())}
    return str(given) if str(given) in gpus else "cuda"


def _common_token(group: Any, device: str, timeout: float) -> int:
    token = torch.tensor([secrets.randbits(63)], device=device)
    work: Any = dist.broadcast(token, group=group, group_src=0, async_op=True)
    work.wait(datetime.timedelta(seconds=timeout))
    return int(token)
