"""`zch.Optimizer`: the dense weights and the rows, for frameworks that expect one optimizer."""

from collections.abc import Callable
from typing import Any

import torch

from zch import checks
from zch.errors import InvalidInput, warn
from zch.nn.dense_optimizers import SETTINGS_KEY, holds_unstepped_tables
from zch.nn.optimizer import StoreOptimizer
from zch.nn.torch_internals import version_of
from zch.store import Store

_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


class _TablesOptimizer(StoreOptimizer):
    """It also tells what the dense half has to know."""

    overflowed = False  # Whether the last step was skipped for that, on all trainers.

    def _unscale(self) -> bool:
        self.overflowed = not super()._unscale()
        return not self.overflowed

    def _settle_doubt(self) -> bool:
        self.overflowed = False
        return super()._settle_doubt()

    def _show_overflow(self, flags: torch.Tensor) -> None:
        super()._show_overflow(flags)
        self._own_version = self._probe_version()

    def _attach_probe(self, device: torch.device) -> None:
        super()._attach_probe(device)
        self._own_version = self._probe_version()

    def _probe_version(self) -> int | None:
        grad = None if self._probe is None else self._probe.grad
        return None if grad is None else version_of(grad)

    @property
    def was_rescaled(self) -> bool:
        """Whether anyone has worked on the gradients of all param groups since `backward`."""
        version = self._probe_version()
        return version is not None and version != self._own_version

    def _send(self, clock: int | None, allow_clock_leap: bool) -> None:
        """Beside a dense optimizer with betas, schedulers set those in all groups."""
        for group in self.param_groups:
            if (betas := group.get("betas")) and betas[0] != group["last_beta"]:
                group["momentum"] = group["last_beta"] = betas[0]
        super()._send(clock, allow_clock_leap)


class Optimizer(torch.optim.Optimizer):
    """Steps `dense` and the store's tables together, or neither.

    Its param groups are those of `dense`, and then one per table, as a `StoreOptimizer` has.

    Attributes:
        dense: The optimizer that it was given.
        sparse: The `StoreOptimizer` of the tables.
    """

    # GradScaler then always calls `step`, so that trainers can agree to skip it.
    _step_supports_amp_scaling = True

    def __init__(self, dense: torch.optim.Optimizer, store: Store) -> None:
        if not isinstance(dense, torch.optim.Optimizer) or isinstance(
            dense, Optimizer | StoreOptimizer | torch.optim.LBFGS
        ):
            raise InvalidInput(
                "the first argument must be the dense weights' optimizer, and one that needs no "
                f"closure, such as torch.optim.Adam(model.parameters()); not {type(dense).__name__}"
            )
        if not isinstance(store, Store):
            raise InvalidInput(f"the second argument must be a zch.Store, not {checks.show(store)}")
        sparse = _TablesOptimizer(store)
        if holds_unstepped_tables(dense):
            warn(
                "the model also reads another store, whose rows this optimizer will not train; "
                "give all modules one store, or first make a zch.StoreOptimizer for the other"
            )
        for group in sparse.param_groups if "betas" in dense.defaults else ():
            group.update(betas=(group["momentum"],), last_beta=group["momentum"])
        # The base's constructor would make groups of its own. This sets up its hooks alone.
        self.__setstate__({"dense": dense, "sparse": sparse, "defaults": dense.defaults})

    dense: torch.optim.Optimizer
    sparse: _TablesOptimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """Asked for each time, as `dense.load_state_dict` replaces its own."""
        return [*self.dense.param_groups, *self.sparse.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.dense.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.dense.add_param_group(param_group)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        clock: int | None = None,
        allow_clock_leap: bool = False,
    ) -> Any:
        """The rows go first, as only they can refuse. See `StoreOptimizer.step`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if closure is not None and self.sparse.was_rescaled:
            raise InvalidInput(
                "the closure has clipped or scaled the param groups' gradients, among which the "
                "rows' are not. Call optimizer.clip_grad_norm_(max_norm) instead; under Lightning, "
                "add the callback zch.lightning.Checkpoint, which does so"
            )
        # GradScaler sets these for the length of its call, and removes them only if we return.
        scaler = {name: vars(self).pop(name) for name in _SCALER_ATTRIBUTES if name in vars(self)}
        vars(self.sparse).update(scaler)
        self.sparse.step(clock=clock, allow_clock_leap=allow_clock_leap)
        for name in scaler:
            delattr(self.sparse, name)
        if not self.sparse.overflowed:
            if (scale := scaler.get("grad_scale")) is not None:
                self._unscale_dense(scale)
            self.dense.step()
        vars(self).update(scaler)
        return loss

    def _unscale_dense(self, scale: torch.Tensor) -> None:
        inverse = float(scale.double().reciprocal().float())  # As `GradScaler.unscale_` has it.
        for parameter in self._dense_parameters():
            if parameter.grad is not None:
                parameter.grad.detach().mul_(inverse)

    def _dense_parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.dense.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.sparse.zero_grad(set_to_none)
        self.dense.zero_grad(set_to_none)

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """Clips the dense gradients and the rows' by their joint 2-norm, and returns that.

        With several trainers it is collective. Under a `GradScaler`, call `unscale_` first.
        """
        norm: torch.Tensor = self.sparse.clip_grad_norm_(self._dense_parameters(), max_norm)
        return norm

    def state_dict(self) -> dict[str, Any]:
        """That of `dense`, with the tables' settings. Their state is saved with the store."""
        return {**self.dense.state_dict(), SETTINGS_KEY: self.sparse.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It also takes a state that `dense` saved by itself."""
        of_dense = dict(state_dict)
        if (of_tables := of_dense.pop(SETTINGS_KEY, None)) is not None:
            self.sparse.load_state_dict(of_tables)
        self.dense.load_state_dict(of_dense)

    def __getstate__(self) -> dict[str, Any]:
        return {"dense": self.dense, "sparse": self.sparse, "defaults": self.defaults}
