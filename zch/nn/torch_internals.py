"""Every private torch API that the modules use, and every global hook that they register."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from zch.core import tracing
from zch.tensors import sharded_among

F = TypeVar("F", bound=Callable[..., Any])


def eager(function: F) -> F:
    """torch.compile breaks its graph here. Where it may not, its error gives our reason."""
    reason = f"zch looks IDs up outside torch's operations. {tracing.REMEDY}"
    return cast(F, torch.compiler.disable(function, reason=reason))


def refuse_transforms(ids: Any) -> None:
    """For modules on a store. torch.func cannot take their backward, which has side effects."""
    tracing.refuse_tracing(ids)
    if torch._C._are_functorch_transforms_active():
        raise tracing.untraceable("torch.vmap, like all of torch.func,")


def current_pass() -> int:
    """Tells one `backward` call from another. It is 0 outside any."""
    return torch._C._current_graph_task_id() + 1


def after_this_pass(callback: Callable[[], None]) -> None:
    """DDP rewrites gradients in a callback of its own. One queued from a callback runs last."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def accumulating_inputs(ctx: Any, wanted: Sequence[bool]) -> list[bool]:
    """For those of the node's last inputs that are `wanted`, whether this pass fills their `.grad`.

    It does not under `autograd.grad` and `backward(inputs=...)`, which must not touch the rows.
    """
    found = list(wanted)
    for at, (node, _) in enumerate(ctx.next_functions[-len(wanted) :]):
        try:
            found[at] = found[at] and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # It refuses to say for a leaf whose gradient `autograd.grad` returns.
            found[at] = False
    return found


def parameters_of(module: torch.nn.Module, names: Iterable[str]) -> list[torch.Tensor]:
    """`getattr` takes a microsecond each. FSDP may put plain attributes in their place."""
    own = module._parameters
    return [getattr(module, name) if (held := own.get(name)) is None else held for name in names]


def local_parts(tensors: Sequence[Any]) -> list[torch.Tensor | None]:
    """Each DTensor gives this rank's part, or None if that is empty. The others stay."""
    parts = list(tensors)
    for at in itertools.compress(itertools.count(), sharded_among(tensors)):
        part = parts[at]._local_tensor
        parts[at] = part if part.numel() else None
    return parts


def allow_sharding_again(parameter: torch.Tensor) -> None:
    """`fully_shard` refuses one parameter in two of its groups, as the copies would drift apart."""
    vars(parameter).pop("_fsdp_orig_uid", None)


def copy_all(tensors: list[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """They have one device, dtype and shape. Autograd does not see it."""
    torch._foreach_copy_([tensor.data for tensor in tensors], list(values))


def have_hooks(tensors: Sequence[torch.Tensor]) -> list[bool]:
    """For each, whether anything but its `.grad` waits for what autograd brings it."""
    return [
        bool(not t.is_leaf or t._backward_hooks or t._post_accumulate_grad_hooks) for t in tensors
    ]


class KeepsDtypes(torch.nn.Module):
    """`model.to(device)` moves its buffers, and `model.half()` leaves them as they are."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def without_cast(tensor: torch.Tensor) -> torch.Tensor:
            tried = fn(tensor.new_empty(0))
            return fn(tensor) if tried.dtype == tensor.dtype else tensor.to(tried.device)

        return super()._apply(without_cast, recurse)  # type: ignore[no-untyped-call]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each operation in place, also one that changes no value."""
    return tensor._version


@functools.cache
def watch_optimizers(
    before_step: Callable[[Any], None],
    after_step: Callable[[Any], None],
    load_hook_for: Callable[[Any], Callable[[Any, Any], Any] | None],
) -> None:
    """From now on, they are told of every optimizer in the process.

    What `load_hook_for` returns, if anything, is a pre-hook of that one `load_state_dict`.
    """
    register_optimizer_step_pre_hook(torch.compiler.disable(lambda o, *_: before_step(o)))
    register_optimizer_step_post_hook(torch.compiler.disable(lambda o, *_: after_step(o)))
    # torch has no global hook for this, and a load comes before an optimizer's first step.
    load = torch.optim.Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: Any) -> None:
        if (hook := load_hook_for(self)) is None:
            return load(self, state_dict)
        # As the last of its hooks, since the user's own may be there to adapt an old state.
        with self.register_load_state_dict_pre_hook(hook):
            return load(self, state_dict)

    torch.optim.Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign]


def surround_zero_grad(
    optimizer: Any, before: Callable[[Any], None], after: Callable[[Any], None]
) -> None:
    """As LR schedulers wrap `step`."""
    # Held weakly, so that the optimizer and its state do not end up in a cycle.
    reference, of_class = weakref.ref(optimizer), type(optimizer).zero_grad
    replaced = vars(optimizer).get("zero_grad")  # By someone else, in the same way.

    @functools.wraps(of_class)
    def surrounded(*args: Any, **kwargs: Any) -> None:
        alive = reference()
        before(alive)
        (replaced or functools.partial(of_class, alive))(*args, **kwargs)
        after(alive)

    optimizer.zero_grad = surrounded
