"""Users' own optimizers. Workers take them with --plugin plugin_optimizers."""

import dataclasses
import os
from pathlib import Path

import zch

_PATHS = os.environ.get("PYTHONPATH"), str(Path(__file__).parent)  # The emulator has one too.
VARIABLES = {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))}
FLAG = "--plugin=plugin_optimizers"


@dataclasses.dataclass(frozen=True)
class Lion(zch.optim.Custom):
    lr: float = 0.1
    betas: tuple[float, float] = (0.9, 0.99)

    def state_size(self, dim):
        return dim + 1

    def update(self, weights, state, grads, *, step, lr):
        """Its last float of state is the step at which the row was first trained."""
        mean, born = state[:, :-1], state[:, -1]
        weights -= (mean * self.betas[0] + grads * (1 - self.betas[0])).sign() * lr
        mean.mul_(self.betas[1]).add_(grads.mul_(1 - self.betas[1]))
        born[born == 0] = step


@dataclasses.dataclass(frozen=True)
class Touchy(zch.optim.Custom):
    """Plain descent, until a gradient is 7."""

    lr: float = 0.5
    fault: str = "raise"

    def update(self, weights, state, grads, *, step, lr):
        weights -= grads * lr
        if not (grads == 7).any():
            return None
        if self.fault == "raise":
            raise KeyError("seven")
        if self.fault == "return":
            return weights - 1
        weights.data = weights.data - 1 if self.fault == "rebind" else weights.data.div_(0)
        return None
