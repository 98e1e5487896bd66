"""`StoreOptimizer`: the rows' side of a training loop."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import torch

from zch import checks
from zch.client.client import Client
from zch.client.clock import checked_clock
from zch.client.writer import StepOptions
from zch.core.declarations import momentum_of
from zch.engine.tensor.copies import Download
from zch.errors import InvalidInput, OutOfMemory, warn
from zch.nn.dense_optimizers import SETTINGS_KEY
from zch.nn.expiry import ExpiryWatch
from zch.nn.pending import Listener, PendingGradients
from zch.shard.interface import Version
from zch.store import Store
from zch.tensors import sharded_among

# Too small to show in a norm, and a power of two, so that scaling it is exact.
_PROBE_VALUE = 2.0**-40


class StoreOptimizer(torch.optim.Optimizer):
    """Applies the gradients of a store's modules, each table with its own optimizer.

    It has one param group per table, with the keys "table", "lr" and "momentum" (Adam's first
    beta; without effect on optimizers that were declared with none). Schedulers may change them.
    The optimizer's state is in the store, and is saved with it.
    """

    # GradScaler then always calls `step`, so that trainers can agree to skip it.
    _step_supports_amp_scaling = True

    def __init__(self, store: Store) -> None:
        self._pending = PendingGradients.of(store)
        self._pending.client.check_may_write()
        groups = [
            {
                "params": [],
                "table": name,
                "lr": t.optimizer.lr,
                "momentum": momentum_of(t.optimizer),
            }
            for name, t in sorted(store.tables.items())
        ]
        if not groups:
            raise InvalidInput("the store has no tables; pass them to zch.Store or zch.connect")
        super().__init__(groups, {"lr": groups[0]["lr"], "momentum": 0.0})
        # While gradients wait, this stands among our parameters with a known gradient. Whatever
        # `GradScaler.unscale_` does to it, we do to the rows' gradients. An anchor would not
        # serve: the dense optimizer may hold it too, and unscale it a second time. Its second
        # float is infinite if the rows' gradients have overflowed.
        self._probe: torch.Tensor | None = None
        # A step that may have applied the gradients that are still pending.
        self._in_doubt: Version | None = None
        self._unscaled = False  # So that a step that is tried again does not unscale twice.
        self._declared_rates = {name: t.optimizer.lr for name, t in store.tables.items()}
        self._declared_momenta = {group["table"]: group["momentum"] for group in groups}
        self._expiry = ExpiryWatch()
        self._listen()
        self._attach_anchors()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        clock: int | None = None,
        allow_clock_leap: bool = False,
    ) -> Any:
        """Sends one update, even an empty one, and uses up the gradients. See `Store.update`.

        After `Unavailable` or Ctrl-C, calling it again finishes that step, and never repeats it.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        try:
            self._read_probe()
            if not self._settle_doubt() and self._unscale():
                self._send(clock, allow_clock_leap)
        except BaseException:
            # GradScaler removes these only if we return, and would multiply by the old scale.
            for attribute in ("grad_scale", "found_inf"):
                vars(self).pop(attribute, None)
            raise
        self._clear()
        return loss

    def _send(self, clock: int | None, allow_clock_leap: bool) -> None:
        client, tables = self._pending.client, self._pending.client.tables
        groups = [g for g in self.param_groups if g["params"] and g["table"] in tables]
        for group in groups if client.restored_rates else ():
            self._follow_restored_rate(group)
        lr, momentum = ({g["table"]: g[key] for g in groups} for key in ("lr", "momentum"))
        sent_before = client.last_sent
        try:
            with client.checking_input():
                gradients, tick = self._pending.gradients(), checked_clock(clock)
            frozen, read = self._pending.frozen_tables(), self._pending.take_read_tables()
            self._expiry.before_step(tables, tick, frozen, read, gradients.batch.tables.names)
            client.update(gradients, StepOptions(lr, momentum, clock, allow_clock_leap))
        except (InvalidInput, OutOfMemory):
            raise
        except BaseException:
            if client.last_sent != sent_before:
                self._in_doubt = client.last_sent
            raise

    def _follow_restored_rate(self, group: dict[str, Any]) -> None:
        """`alter` and `restore(tables=...)` may change a table after we have copied its rates."""
        name = group["table"]
        momentum = momentum_of(self._pending.client.tables[name].optimizer)
        if momentum != self._declared_momenta[name]:
            group["momentum"] = self._declared_momenta[name] = momentum
        old, new = self._declared_rates[name], self._pending.client.restored_rates.get(name)
        if new is None or new == old:
            return
        self._declared_rates[name] = new
        if group["lr"] == old and "initial_lr" not in group:
            group["lr"] = new
        else:
            warn(
                f"table {name!r} was restored with lr={new}, but its param group has been set to "
                f"{group['lr']}, which stays; make the StoreOptimizer after a restore or alter"
            )

    def _settle_doubt(self) -> bool:
        """After a `step` that was cut short, whether the store took it all the same."""
        if self._in_doubt is None:
            return False
        return self._pending.client.has_happened(self._in_doubt)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._clear()
        super().zero_grad(set_to_none)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def clip_grad_norm_(
        self, dense_parameters: torch.Tensor | Iterable[torch.Tensor], max_norm: float
    ) -> torch.Tensor:
        """`torch.nn.utils.clip_grad_norm_` over the dense parameters and the rows together.

        With several trainers it is collective, and all get the 2-norm of the averaged gradients.
        Under a `GradScaler`, call `unscale_` on both optimizers first. If the norm is not finite,
        nothing is clipped.
        """
        client = self._pending.client
        with client.transport.sharing_errors("clip"):
            if isinstance(dense_parameters, torch.Tensor):
                dense_parameters = [dense_parameters]
            grads = [p.grad for p in dense_parameters if p.grad is not None]
            with self._without_probe():
                gradients = self._pending.gradients()
        own = _dense_norm(grads)
        if not gradients.sums.finite:
            own = math.inf
        dense_norms, max_norm = _exchange_norms(client, own, max_norm)
        if not all(map(math.isfinite, dense_norms)):
            return torch.tensor(sum(dense_norms))
        norm = math.hypot(max(dense_norms), client.gradient_norm(gradients))
        if (divisor := (norm + 1e-6) / max_norm) > 1:
            self._pending.divide(divisor)
            for grad in grads:
                grad.detach().div_(divisor)
        return torch.tensor(norm)

    def state_dict(self) -> dict[str, Any]:
        """One group, which lists every table's settings under "zch_tables".

        torch.distributed.checkpoint merges all groups and states that name the same parameter, and
        the dense optimizer holds our anchors too. So no key here may be one of its keys.
        """
        held = (p for group in self.param_groups for p in group["params"] if p is not self._probe)
        numbers = sorted({anchor: number for number, anchor in enumerate(held)}.values())
        settings = [{k: v for k, v in g.items() if k != "params"} for g in self.param_groups]
        return {
            "state": {number: {} for number in numbers},
            "param_groups": [{"params": numbers, SETTINGS_KEY: settings}],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the param groups' settings, by table. Other tables keep theirs."""
        ours = {group["table"]: group for group in self.param_groups}
        settings = [s for g in state_dict.get("param_groups", ()) for s in g.get(SETTINGS_KEY, ())]
        if not settings:
            raise InvalidInput("the state_dict names no table; pass that of a zch.StoreOptimizer")
        for saved in settings:
            if saved["table"] not in ours:
                raise InvalidInput(
                    f"the state_dict has a group for table {saved['table']!r}, which this "
                    "optimizer lacks; restore the store first, then make the StoreOptimizer"
                )
        for saved in settings:
            ours[saved["table"]].update(saved)

    def __getstate__(self) -> dict[str, Any]:
        """For `deepcopy`, which copies the store too."""
        with self._without_probe():
            groups = [{**group, "params": list(group["params"])} for group in self.param_groups]
        return {
            **super().__getstate__(),
            "param_groups": groups,
            "_pending": self._pending,
            "_probe": None,
            "_in_doubt": None,
            "_unscaled": False,
            "_declared_rates": self._declared_rates,
            "_declared_momenta": self._declared_momenta,
            "_expiry": self._expiry,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._listen()

    def _listen(self) -> None:
        kind = type(self)
        listener = Listener(kind._attach_anchors, kind._begin_pass, kind._show_overflow)
        self._pending.listeners[self] = listener

    def _attach_anchors(self) -> None:
        # Sharded ones or plain ones, as a GradScaler cannot take both from one optimizer.
        sharded = {table: anchors[-1] for table, anchors in self._pending.sharded.items()}
        anchors = sharded or self._pending.anchors
        # torch.distributed.checkpoint would take a dummy step to fill an empty state, and refuses
        # empty groups. So a table that no module reads borrows another's anchor.
        self.state.clear()
        self.state.update({anchor: {} for anchor in anchors.values()})
        with self._without_probe():
            for group in self.param_groups:
                own = anchors.get(group["table"])
                group["params"] = list(anchors.values())[:1] if own is None else [own]

    @contextlib.contextmanager
    def _without_probe(self) -> Iterator[None]:
        """Puts it back afterwards, as an `unscale_` may be yet to come."""
        probe = self._probe
        self._read_probe()
        try:
            yield
        finally:
            if probe is not None:
                self._attach_probe(probe.device)

    def _attach_probe(self, device: torch.device) -> None:
        self._read_probe()
        # A GradScaler takes each dtype apart, which keeps the probe away from DTensors.
        dtype = torch.float64 if self._pending.sharded else torch.float32
        self._probe = torch.zeros(2, dtype=dtype, device=device)
        self._probe.grad = torch.full_like(self._probe, _PROBE_VALUE)
        self.param_groups[-1]["params"].append(self._probe)
        for flags in self._pending.overflows():
            self._show_overflow(flags)

    def _show_overflow(self, flags: torch.Tensor) -> None:
        """The anchors show it too, but a CUDA scaler can miss it in those that are on the host."""
        if self._probe is not None and (grad := self._probe.grad) is not None:
            grad[1:].masked_fill_(flags.any().to(grad.device), math.inf)

    def _read_probe(self) -> None:
        """Takes the probe out, if it is in, and does to the rows' gradients what was done to it.

        It also drops those that the user has zeroed. On a GPU, the two share one wait.
        """
        probe, self._probe = self._probe, None
        if probe is not None:
            self.param_groups[-1]["params"].pop()
        if self._pending.is_empty:
            return
        copy = None if probe is None or probe.grad is None else Download(probe.grad)
        self._pending.drop_zeroed()
        if probe is None:
            return
        if copy is None or (value := copy.tensors()[0].tolist()[0]) == 0:
            self._pending.clear()
        else:
            self._pending.divide(_PROBE_VALUE / value)

    def _unscale(self) -> bool:
        """False if a `GradScaler` found an overflow, on this trainer or another."""
        if not hasattr(self, "found_inf"):  # It sets both attributes for the length of its call.
            return True
        if (scale := getattr(self, "grad_scale", None)) is not None and not self._unscaled:
            self._pending.divide(float(scale))
        self._unscaled = True
        overflow = bool(self.found_inf) or not self._pending.gradients().sums.finite
        return not any(self._pending.client.team.exchange("overflow", overflow))

    def _begin_pass(self, device: torch.device) -> None:
        if self._in_doubt is not None:  # The loop has moved on from a step that was cut short.
            self._clear()
        self._unscaled = False
        # A CUDA scaler copies its scale to a CPU probe without waiting, so that would race.
        if device.type == "cpu" and torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())
        self._attach_probe(device)

    def _clear(self) -> None:
        self._in_doubt, self._unscaled = None, False
        self._pending.clear()
        self._read_probe()


def _dense_norm(grads: list[torch.Tensor]) -> float:
    """With DTensors among them it is collective, as each rank has only a part of those."""
    by_mesh: dict[object, list[Any]] = {}
    for grad, sharded in zip(grads, sharded_among(grads), strict=True):
        by_mesh.setdefault(cast(Any, grad).device_mesh if sharded else None, []).append(grad)
    norms: list[Any] = [torch.nn.utils.get_total_norm(part) for part in by_mesh.values()]
    whole = [n if mesh is None else n.full_tensor() for mesh, n in zip(by_mesh, norms, strict=True)]
    return math.hypot(*map(float, whole))


def _exchange_norms(client: Client, own: float, max_norm: Any) -> tuple[list[float], float]:
    """Every trainer's dense norm, and their common limit. A bad limit on one raises on all."""
    try:
        limit: float | str = (
            math.inf if max_norm == math.inf else checks.real("max_norm", max_norm, low=1e-30)
        )
    except InvalidInput as error:
        limit = str(error)
    norms, limits = zip(*client.team.exchange("clip", [own, limit]), strict=True)
    for rank, other in enumerate(limits):
        if isinstance(other, str):
            raise InvalidInput(other if len(limits) == 1 else f"on trainer {rank}: {other}")
        if other != limits[0]:
            raise InvalidInput(
                f"trainers disagree on max_norm: rank 0 has {limits[0]} and rank {rank} has "
                f"{other}; give all the same"
            )
    return list(norms), limits[0]
