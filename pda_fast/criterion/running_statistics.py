"""Running means of both domains, and the shift-corrected predictions computed from them."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pda_fast.criterion.source_memory import SourceMemory

HORIZON_ROWS = 640  # Time constant in rows, so that the means' variance is independent of the batch size.
CANDIDATE_CLASSES = 16  # Classes compared with each row's features. The cost is then constant in K.
PROTOTYPE_LOGIT_SCALE = 10.0
PRIOR_WEIGHT = 0.3
MIN_PRIOR_FRACTION = 0.1  # Minimum prior as a fraction of 1 / K, so that a class whose γ is 0 can recover.
MULTI_CLASS_VARIANCE_RATIO = 0.4  # A single-class target rarely reaches this fraction of source variance.
# A class is shared if its γ reaches a fraction of a typical class's γ, or the absolute threshold.
SHARED_RELATIVE_THRESHOLD = 0.25
SHARED_ABSOLUTE_THRESHOLD = 0.03


class RunningStatistics(nn.Module):
    """Running means of γ, of the classifier's output on the target, and of each domain's moments."""

    class_weights: Tensor  # γ, the mean of the pseudo-labels
    mean_probs: Tensor
    mean_log_probs: Tensor
    feature_means: Tensor  # [2, D]: row 0 is the source mean, row 1 the target mean
    feature_mean_squares: Tensor  # [2]

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.register_buffer(
            "class_weights", torch.full((num_classes,), 1 / num_classes, dtype=torch.float32)
        )
        self.register_buffer("mean_probs", self.class_weights.clone())
        self.register_buffer("mean_log_probs", torch.zeros(num_classes, dtype=torch.float32))
        self.register_buffer("feature_means", torch.zeros(2, in_features, dtype=torch.float32))
        self.register_buffer("feature_mean_squares", torch.zeros(2, dtype=torch.float32))

    def update_means(self, source: Tensor, target: Tensor, log_probs: Tensor, rate: Tensor) -> None:
        """Blends in both domains' features [rows, D] and the target's `log_probs` [rows, K] at `rate`."""
        self.mean_probs.lerp_(log_probs.exp().mean(0), rate)
        self.mean_log_probs.lerp_(log_probs.mean(0), rate)
        self.feature_means.lerp_(torch.stack([source.mean(0), target.mean(0)]), rate)
        self.feature_mean_squares.lerp_(torch.stack([source.square().mean(), target.square().mean()]), rate)

    def update_class_weights(self, probs: Tensor, rate: Tensor) -> None:
        """Blends the mean of the target's `probs` [rows, K] into γ at `rate`."""
        self.class_weights.lerp_(probs.mean(0), rate)

    def compute_variance_ratio(self) -> Tensor:
        """The target's feature variance divided by `MULTI_CLASS_VARIANCE_RATIO` times the source's."""
        source_variance, target_variance = (
            self.feature_mean_squares - self.feature_means.square().mean(1)
        ).clamp(min=1e-12)
        return target_variance / (MULTI_CLASS_VARIANCE_RATIO * source_variance)

    def predict_probs(self, features: Tensor, log_probs: Tensor, memory: SourceMemory, ramp: float) -> Tensor:
        """Predictions [n, K] from the classifier's `log_probs` and the distances to the source's class means.

        A shift biases every row towards the same classes, so both scores are centered on the target's mean.
        Centering would erase a single-class target, so its weight decreases with the target's variance.
        """
        centering_weight = self.compute_variance_ratio().clamp(max=1).square()
        class_count = log_probs.shape[1]
        log_prior = ramp * PRIOR_WEIGHT * (self.class_weights + MIN_PRIOR_FRACTION / class_count).log()
        scores = log_probs + (2 * log_prior - centering_weight * self.mean_log_probs)
        candidates = scores.topk(min(CANDIDATE_CLASSES, class_count), sorted=False)
        source_mean, target_mean = self.feature_means
        prototypes = memory.compute_centered_sums(candidates.indices, source_mean)  # [n, candidates, D]
        centered_features = features - source_mean.lerp(target_mean, centering_weight)
        # `cosine_similarity` is avoided because it makes several passes over the prototypes.
        dot_products = normalize(centered_features)[:, None] @ prototypes.mT
        similarities = dot_products[:, 0] / prototypes.norm(dim=2).clamp(min=1e-8)
        probs = ((candidates.values + PROTOTYPE_LOGIT_SCALE * similarities) / 2).softmax(1)
        return torch.zeros_like(log_probs).scatter_(1, candidates.indices, probs)


def compute_class_count(class_probs: Tensor) -> Tensor:
    """Returns 1 / Σ p², the effective number of classes of the distribution `class_probs` [K]."""
    return class_probs.square().sum().reciprocal()


def compute_shared_mask(class_probs: Tensor) -> Tensor:
    """Returns a mask [K] of the classes that are not negligible in the distribution `class_probs` [K]."""
    threshold = SHARED_RELATIVE_THRESHOLD / compute_class_count(class_probs)
    return class_probs >= threshold.clamp(max=SHARED_ABSOLUTE_THRESHOLD)


def compute_update_rate(row_count: int, step: int) -> float:
    """The weight of a batch of `row_count` rows in the running means. Early calls use a cumulative mean."""
    return max(-math.expm1(-row_count / HORIZON_ROWS), 1 / step)
