"""How good a model's scores are."""

import torch

from zch.errors import InvalidInput


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a positive outscores a negative, with ties counting half."""
    positives = int(labels.sum())
    if positives in (0, len(labels)):
        raise InvalidInput("the AUC needs both positive and negative labels; use more rows")
    _, inverse, counts = scores.unique(return_inverse=True, return_counts=True)
    mean_ranks = counts.cumsum(0).double() - (counts - 1) / 2
    rank_sum = float(mean_ranks[inverse][labels.bool()].sum())
    return (rank_sum - positives * (positives + 1) / 2) / (positives * (len(labels) - positives))
