"""What torch alone offers for Adam on a GPU: `F.embedding`, and its fused step on the used rows."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

from zch import optim
from zch.tools.bench.settings import Options
from zch.tools.bench.sides import Side
from zch.tools.bench.stores import fill_steps
from zch.tools.bench.traffic import Positions, known_rows

_ROWS_PER_COPY = 2**16


class EmbeddingThenFusedAdam(Side):
    """All tables are one tensor, in which a position is a row number."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # The weights, and the two moments.
        self._parts = torch.zeros(3, len(self.ids), options.dim, device=self.device).unbind()
        for part in torch.arange(len(self.ids)).split(_ROWS_PER_COPY):
            self._parts[0][part] = known_rows(part, options.dim).to(self.device)
        self._step = torch.full((), float(fill_steps(options)), device=self.device)
        chosen = options.table().optimizer
        assert isinstance(chosen, optim.Adam)
        self._adam = chosen

    def batch(self, positions: Positions) -> Tensor:
        return torch.cat(positions).to(self.device)

    def work(self, batch: Tensor) -> tuple[Tensor, ...]:
        outputs = functional.embedding(batch, self._parts[0])
        distinct, inverse = batch.unique(return_inverse=True)
        sums = outputs.new_zeros(len(distinct), self.options.dim)
        sums.index_add_(0, inverse, self.gradients[: len(batch)])
        weights, first, second = rows = [part.index_select(0, distinct) for part in self._parts]
        adam(
            [weights],
            [sums],
            [first],
            [second],
            max_exp_avg_sqs=[],
            state_steps=[self._step],
            fused=True,
            amsgrad=False,
            beta1=self._adam.betas[0],
            beta2=self._adam.betas[1],
            lr=self._adam.lr,
            weight_decay=0.0,
            eps=self._adam.eps,
            maximize=False,
        )
        for part, new in zip(self._parts, rows, strict=True):
            part.index_copy_(0, distinct, new)
        return outputs.chunk(self.options.tables)

    def rows(self, positions: Positions) -> list[Tensor]:
        return [self._parts[0][part] for part in positions]
