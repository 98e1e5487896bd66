"""Every private torch API that the modules use, and every global hook that they register."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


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


def fill_all(tensors: list[torch.Tensor], value: float) -> None:
    """They have one device, dtype and shape. Autograd does not see it."""
    plain = [tensor.data for tensor in tensors]
    torch._foreach_copy_(plain, [torch.full_like(plain[0], value)] * len(plain))


@functools.cache
def watch_optimizers(before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """From now on, they are told of every step of every optimizer in the process."""
    register_optimizer_step_pre_hook(torch.compiler.disable(lambda o, args, kwargs: before(o)))
    register_optimizer_step_post_hook(torch.compiler.disable(lambda o, args, kwargs: after(o)))


def surround_zero_grad(
    optimizer: Any, before: Callable[[], None], after: Callable[[], None]
) -> None:
    """As LR schedulers wrap `step`."""
    # Held weakly, so that the optimizer and its state do not end up in a cycle.
    reference, zero_grad = weakref.ref(optimizer), type(optimizer).zero_grad

    @functools.wraps(zero_grad)
    def surrounded(*args: Any, **kwargs: Any) -> None:
        before()
        zero_grad(reference(), *args, **kwargs)
        after()

    optimizer.zero_grad = surrounded
