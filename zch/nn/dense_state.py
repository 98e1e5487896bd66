"""Fits a dense optimizer's saved state to a model that has gained or lost tables since.

torch pairs saved states with parameters by their place in a group, so one more anchor spoils the
pairing. An anchor's state is worth nothing. What has to be found is which of the saved states were
anchors'; the rest then go to the dense parameters in order. A state_dict does not say, but:

- An anchor's state is absent, or is of one float and shows the tiny gradient that an anchor gets.
- New anchors mostly stand beside old ones.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from zch.errors import InvalidInput
from zch.nn.torch_internals import local_parts

_TINY = 1e-15

# For each dense parameter of a group, the place of its saved state; None if it has no state.
Pairing = tuple[int | None, ...]


class _Saved(NamedTuple):
    """What one parameter's state tells of it."""

    absent: bool
    large: bool  # It is of more than one float.
    anchor_like: bool


def fitted(optimizer: Any, state_dict: Any, anchors: Collection[torch.Tensor]) -> Any:
    """A state_dict with a place for each of the optimizer's parameters.

    One that differs in more than anchors is returned as it is, for torch to refuse.
    """
    saved_groups = state_dict.get("param_groups", ()) if isinstance(state_dict, Mapping) else ()
    if len(saved_groups) != len(optimizer.param_groups) or "state" not in state_dict:
        return state_dict
    anchor_ids, state, groups = set(map(id, anchors)), dict(state_dict["state"]), []
    for number, (group, saved) in enumerate(zip(optimizer.param_groups, saved_groups, strict=True)):
        parameters, keys = group["params"], saved["params"]
        is_anchor = [id(parameter) in anchor_ids for parameter in parameters]
        start = saved.get("initial_accumulator_value", 0)
        states = [_read(state.get(key, {}), start) for key in keys]
        if not _fits_in_place(states, parameters, is_anchor):
            if (pairing := _only_pairing(states, parameters, is_anchor, number)) is None:
                return state_dict
            places = iter(pairing)
            kept = [None if anchor else next(places) for anchor in is_anchor]
            for at in set(range(len(keys))).difference(kept):
                state.pop(keys[at], None)
            keys = [("new", number, n) if at is None else keys[at] for n, at in enumerate(kept)]
            saved = {**saved, "params": keys}
            saved.pop("param_names", None)
        for key, anchor in itertools.compress(zip(keys, parameters, strict=True), is_anchor):
            # Adagrad makes its state when it is constructed, and cannot step without.
            if not state.get(key) and optimizer.state.get(anchor):
                state[key] = optimizer.state[anchor]
        groups.append(saved)
    return {**state_dict, "state": state, "param_groups": groups}


def _read(state: Any, start: float) -> _Saved:
    """An anchor's gradient leaves some float of the state at its `start`: 0, except in Adagrad."""
    values = state.values() if isinstance(state, Mapping) else ()
    tensors = [value for value in values if isinstance(value, torch.Tensor) and value.dim()]
    if any(tensor.numel() > 1 for tensor in tensors):
        return _Saved(absent=False, large=True, anchor_like=False)
    floats = [(part - start).item() for part in local_parts(tensors) if part is not None]
    tiny = not floats or any(abs(value) < _TINY or not math.isfinite(value) for value in floats)
    return _Saved(absent=not state, large=False, anchor_like=tiny)


def _fits_in_place(
    states: Sequence[_Saved], parameters: Sequence[torch.Tensor], is_anchor: Sequence[bool]
) -> bool:
    """Even with as many anchors as before, one may have moved: a new module can share a table.

    A large state at an anchor is no proof of that, as L-BFGS keeps all with its first parameter.
    """
    if len(states) != len(parameters):
        return False
    pairs = zip(states, parameters, strict=True)
    too_small = any(p.numel() > 1 and not (state.absent or state.large) for state, p in pairs)
    return not (too_small and any(state.large for state in itertools.compress(states, is_anchor)))


def _only_pairing(
    states: Sequence[_Saved], parameters: Sequence[torch.Tensor], is_anchor: list[bool], group: int
) -> Pairing | None:
    places = [at for at, anchor in enumerate(is_anchor) if not anchor]
    if len(states) >= len(places) and all(state.absent for state in states):  # As in plain SGD.
        return (None,) * len(places)
    large = [parameters[at].numel() > 1 for at in places]
    # How many anchors now stand before each dense parameter, and after the last.
    runs = [b - a - 1 for a, b in itertools.pairwise([-1, *places, len(parameters)])]
    ambiguous = False
    # First as if anchors had only been added; then as if some had gone or moved.
    for limits in (runs, [len(states)] * len(runs)):
        if len(pairings := _pairings(states, large, limits)) == 1:
            return pairings.pop()
        ambiguous |= bool(pairings)
    if ambiguous:
        raise InvalidInput(
            "the model's tables have changed since this optimizer's state was saved, and zch "
            f"cannot tell which of the {len(states)} parameters of its group {group} were the "
            f'tables\' anchors. Delete their numbers from state["param_groups"][{group}]["params"]'
            ", and load it again; they are the parameters that the old model named anchor0, "
            "anchor1 and so on"
        )
    return None


def _pairings(
    states: Sequence[_Saved], large: Sequence[bool], limits: Sequence[int]
) -> set[Pairing]:
    """Ways to give each dense parameter a state, in order: none, the only one, or a few of them.

    Before parameter `n`, and at the end, up to `limits[n]` states like an anchor's are left out.
    For the states [anchor, weight, anchor, bias] and two large parameters, the one way is (1, 3).
    """
    ways: dict[int, set[Pairing]] = {0: {()}}  # By the number of states that they have used up.
    spare = len(states) - len(large)
    for number, (is_large, limit) in enumerate(zip(large, limits, strict=False)):
        longer: dict[int, set[Pairing]] = {}
        for used, pairings in ways.items():
            for at in range(used, min(used + limit, number + spare) + 1):
                state = states[at]
                if (state.absent or state.large == is_large) and len(longer.get(at + 1, ())) < 2:
                    place = None if state.absent else at
                    longer.setdefault(at + 1, set()).update((*p, place) for p in pairings)
                if not state.anchor_like:
                    break
        ways = longer
    first_end = max((at + 1 for at, s in enumerate(states) if not s.anchor_like), default=0)
    ends = [used for used in ways if used >= max(first_end, len(states) - limits[-1])]
    return {pairing for used in ends for pairing in ways[used]}
