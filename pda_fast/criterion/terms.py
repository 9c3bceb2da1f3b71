"""The self-training terms and their schedule, shared by the criterion and the trainer's default method."""

from torch import Tensor
from torch.nn.functional import normalize

DIVERSITY_TEMPERATURE = 1.5
CLASSES_PER_ROW = 4  # Classes stored per pseudo-label, so that memory does not grow with rows × classes.
RESTART_WEIGHT = 0.2  # Weight of a row's own prediction in each iteration of label propagation.


def compute_ramp(progress: float) -> float:
    """The terms' weight, which rises from 0 to 1 as `progress` runs from 0 to 0.5."""
    return min(1.0, max(0.0, 2 * progress))


def sharpen_probs(probs: Tensor) -> Tensor:
    """Squares and renormalizes each row of `probs` [n, K]. A row of zeros stays zero."""
    return normalize(probs.square(), p=1)


def compute_agreement(logits: Tensor, pseudo_labels: Tensor) -> Tensor:
    """The mean probability that `logits` [n, K] give to their `pseudo_labels` [n, K].

    Unlike cross-entropy it is bounded, so a wrong pseudo-label cannot override a confident prediction.
    """
    return (logits.softmax(1) * pseudo_labels).sum(1).mean()


def compute_diversity(logits: Tensor) -> Tensor:
    """The soft count of classes with confident rows in `logits` [n, K], divided by min(n, K).

    A class contributes the same for one row as for many, so this penalizes the collapse that entropy rewards.
    """
    probs = (logits / DIVERSITY_TEMPERATURE).softmax(1)
    return (probs.square().sum(0) / (probs.sum(0) + 1e-6)).sum() / min(probs.shape)
