"""How good a model's scores are, in memory that does not grow with the rows."""

import torch

from zch.errors import InvalidInput

# Logits that share a float32's top 20 bits, so to within 1 part in 2,048, count as tied.
_BITS = 20


class Scores:
    """Tallies of several processes add up."""

    def __init__(self) -> None:
        self.counts = torch.zeros(2, 2**_BITS, dtype=torch.int64)  # By label, then by rank.
        self.loss = torch.zeros((), dtype=torch.float64)

    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        if not logits.isfinite().all():
            raise InvalidInput("the model's scores are not finite; lower the learning rates")
        bits = (logits.float() + 0.0).view(torch.int32).long()
        ranks = (torch.where(bits < 0, bits ^ 0x7FFF_FFFF, bits) + 2**31) >> (32 - _BITS)
        self.counts.index_put_((labels.long(), ranks), torch.ones_like(ranks), accumulate=True)
        self.loss += torch.nn.functional.binary_cross_entropy_with_logits(
            logits.double(), labels.double(), reduction="sum"
        )

    def log_loss(self) -> float:
        return float(self.loss / self.counts.sum())

    def auc(self) -> float:
        """The chance that a positive outscores a negative, with ties counting half."""
        negatives, positives = self.counts[:, self.counts.any(0)].double()
        wins = (positives * (negatives.cumsum(0) - negatives / 2)).sum()
        return float(wins / (positives.sum() * negatives.sum()))
