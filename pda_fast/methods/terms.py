"""Loss terms and schedules that several methods share."""

import math

from torch import Tensor
from torch.nn.functional import cross_entropy


def warm_up(progress: float) -> float:
    """Ganin and Lempitsky's ramp from 0 to 1, for p = `progress`: 2 / (1 + e^(−10p)) − 1."""
    return math.tanh(5 * progress)


def entropy(logits: Tensor) -> Tensor:
    """The mean over the rows of `logits` [n, K] of −Σ ŷ log ŷ."""
    log_probs = logits.log_softmax(1)
    return -(log_probs.exp() * log_probs).sum(1).mean()


def weighted_cross_entropy(logits: Tensor, labels: Tensor, row_weights: Tensor) -> Tensor:
    """Divides by the number of rows, as the papers do; torch's `weight=` divides by the total weight."""
    return (row_weights * cross_entropy(logits, labels, reduction="none")).mean()
