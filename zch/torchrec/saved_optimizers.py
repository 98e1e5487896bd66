"""Translates a table's saved optimizer, FBGEMM's or torch.optim's, into zch's."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from zch import optim
from zch.tables import Optimizer
from zch.torchrec.saved_parameters import Parameter, SavedParameters
from zch.torchrec.sources import Source

_FBGEMM_EPS = 1e-8
_ADAM_STATE = ["exp_avg", "exp_avg_sq"]
_DECOUPLED = "decoupled_weight_decay"
# Settings of a param group that do not change a step, or that choose the kind of optimizer.
_NO_LOSS = [
    "capturable",
    _DECOUPLED,
    "differentiable",
    "foreach",
    "fused",
    "initial_lr",
    "name",
]
_GIVE_NAMES = "give the optimizer named_parameters()"


class SavedOptimizer(NamedTuple):
    optimizer: Optimizer | None = None
    keys: tuple[str, ...] = ()  # Of the columns of zch's state, in order.
    step: int = 0
    note: str = "no optimizer state was found"


def find_optimizer(source: Source, parameters: SavedParameters, weight: str) -> SavedOptimizer:
    matches, by_order = parameters.named(weight), False
    if not matches:
        matches, by_order = parameters.numbered(weight)
    if len(matches) > 1:
        return SavedOptimizer(
            note=f"its optimizer state was left out, as several could be its own; {_GIVE_NAMES}"
        )
    if matches:
        return _translated(source, matches[0], weight, by_order)
    if groups := dict.fromkeys(parameter.group for parameter in parameters.unnamed_sgd):
        rates = " or ".join(dict.fromkeys(str(group.settings().get("lr")) for group in groups))
        return SavedOptimizer(
            note="an SGD was saved with neither state nor parameter names; if it trained this "
            f"table, pass --optimizer sgd --lr {rates}"
        )
    return SavedOptimizer()


def _translated(source: Source, saved: Parameter, weight: str, by_order: bool) -> SavedOptimizer:
    state, group = saved.state, saved.group.settings()
    shape = source.shapes[weight] or ()
    shapes = {name: source.shapes[key] for name, key in state.items()}
    whole = sorted(name for name, found in shapes.items() if found == shape)
    by_row = sorted(name for name, found in shapes.items() if found in (shape[:1], (shape[0], 1)))
    by_row = [name for name in by_row if name not in whole]

    def settings(*names: str, **defaults: Any) -> dict[str, Any]:
        return defaults | {
            name: group[name] for name in ("lr", "weight_decay", *names) if name in group
        }

    optimizer: Optimizer
    if whole and (other := _lookalike(whole, group)):
        return SavedOptimizer(
            note=f"its optimizer is {other}, which zch lacks; its state was left out"
        )
    if not whole and by_row in (["momentum1"], ["sum"]):
        optimizer, names = optim.RowwiseAdagrad(**settings("eps", eps=_FBGEMM_EPS)), by_row
    elif not by_row and whole in (["momentum1"], ["sum"]):
        optimizer, names = optim.Adagrad(**settings("eps", eps=_FBGEMM_EPS)), whole
    elif not by_row and whole == ["momentum_buffer"]:
        optimizer, names = optim.SGD(**settings("momentum", momentum=0.9)), whole
    elif not by_row and whole in (
        _ADAM_STATE,
        ["exp_avg_sq", "momentum1"],
        ["momentum1", "momentum2"],
    ):
        decoupled = "momentum1" in whole or group.get(_DECOUPLED)
        kind = optim.AdamW if decoupled else optim.Adam
        optimizer = kind(**settings("eps", "betas", weight_decay=0.0))
        names = sorted(whole, key=lambda name: name in ("exp_avg_sq", "momentum2"))
    elif whole or by_row:
        return SavedOptimizer(
            note=f"its optimizer state {whole + by_row} has no match in zch, and was left out"
        )
    elif saved.group.is_plain_sgd():
        optimizer, names = optim.SGD(**settings()), []
    else:
        return SavedOptimizer()
    steps = [source.read(state[name]) for name in ("step", "iter") if name in state]
    step = int(steps[0].max() if hasattr(steps[0], "max") else steps[0]) if steps else 0
    keys = tuple(state[name] for name in names)
    note = f"{type(optimizer).__name__} state from {keys[0]}" if keys else "its SGD kept no state"
    if by_order:
        note += " (paired by the model's order, which the optimizer's parameters must have had)"
    if whole == _ADAM_STATE and not group:
        note += " (no settings were saved; RAdam's state looks the same, and would train otherwise)"
    elif (
        isinstance(optimizer, optim.Adam) and group.get("weight_decay") and _DECOUPLED not in group
    ):
        note += " (an older torch saved AdamW just like this, and that would decay otherwise)"
    if lost := _lost_settings(group, optimizer):
        note += f"; zch has no {' or '.join(lost)}, so training may go on differently"
    return SavedOptimizer(optimizer, keys, step, note)


def _lookalike(state: list[str], group: Mapping[str, Any]) -> str | None:
    """The optimizer of torch's, if any, that only its settings tell from Adam or SGD."""
    if state == _ADAM_STATE and "momentum_decay" in group:
        return "NAdam"
    # Adam always saves "amsgrad". SparseAdam, which is imported as Adam, saves neither key.
    if state == _ADAM_STATE and "foreach" in group and "amsgrad" not in group:
        return "RAdam"
    return "Muon" if "ns_steps" in group else None


def _lost_settings(group: Mapping[str, Any], optimizer: Optimizer) -> list[str]:
    kept = {*_NO_LOSS, *(field.name for field in dataclasses.fields(optimizer))}
    return [
        f"{name}={value}"
        for name, value in group.items()
        if name not in kept and isinstance(value, int | float) and value
    ]
