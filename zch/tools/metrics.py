"""How good a model's scores are, in memory that does not grow with the rows."""

import torch

from zch.core.native import Int64s
from zch.errors import InvalidInput

# Logits that share a float32's top 20 bits, so to within 1 part in 2,048, count as tied.
_BITS = 20
_LISTED = 10


def _check_finite(scores: torch.Tensor) -> None:
    if not scores.isfinite().all():
        raise InvalidInput("the model's scores are not finite; lower the learning rates")


class Scores:
    """Tallies of several processes add up."""

    def __init__(self) -> None:
        self.counts = torch.zeros(2, 2**_BITS, dtype=torch.int64)  # By label, then by rank.
        self.loss = torch.zeros((), dtype=torch.float64)

    def add(self, logits: torch.Tensor, labels: torch.Tensor) -> None:
        _check_finite(logits)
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


class Ranks:
    """Where the items that users chose stand among all. Tallies of several processes add up."""

    def __init__(self) -> None:
        self.counts = torch.zeros(_LISTED + 1, dtype=torch.int64)  # The last is of all lower ranks.

    def add(self, scores: torch.Tensor, chosen: torch.Tensor, seen: tuple[Int64s, Int64s]) -> None:
        """`scores` has a line per user, and is overwritten.

        The (line, item) pairs that are `seen` come last, even if they are chosen. A tie goes to the
        earlier item.
        """
        _check_finite(scores.sum(1))
        scores[seen] = -torch.inf
        own = scores.gather(1, chosen[:, None])
        ranks = (scores > own).sum(1)
        close = (ranks < _LISTED).nonzero().flatten()
        is_earlier = torch.arange(scores.shape[1]) < chosen[close, None]
        ranks[close] += ((scores[close] == own[close]) & is_earlier).sum(1)
        self.counts += ranks.clamp(max=_LISTED).bincount(minlength=_LISTED + 1)

    def hit_rate(self) -> float:
        return int(self.counts[:_LISTED].sum()) / int(self.counts.sum())

    def ndcg(self) -> float:
        gains = 1 / torch.arange(2, _LISTED + 2, dtype=torch.float64).log2()
        return float((self.counts[:_LISTED] * gains).sum() / self.counts.sum())
