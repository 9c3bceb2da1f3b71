"""Label the target in each feature space, by alternating between class statistics and labels."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import threshold

from pda_fast.refinement.annotations import AnnotatedNodes
from pda_fast.refinement.config import RefinementConfig
from pda_fast.refinement.feature_transforms import (
    compute_lift,
    compute_log_distance,
    concatenate_directions,
    project_to_sphere,
)
from pda_fast.refinement.label_propagation import KnnGraph
from pda_fast.refinement.source_classifier import FeatureSpace
from pda_fast.refinement.source_statistics import compute_whitening

# The prior's pseudocounts sum to at most this, or a thousand absent classes would outweigh the present ones.
MAX_TOTAL_PSEUDOCOUNT = 22.0


@dataclass
class Alignment:
    """One feature space's estimate of the target's classes. No field has shape [n, K]."""

    space: FeatureSpace
    points: Tensor  # [n, d]: the transformed target rows
    counts: Tensor = field(init=False)  # [K]: soft counts of target rows
    sums: Tensor = field(init=False)  # [K, d]: probability-weighted sums of target rows
    labels: Tensor = field(init=False)  # [n]

    def update_statistics(self, probs: Tensor) -> None:
        """Computes the class statistics from the probabilities `probs` [n, K]."""
        self.counts = probs.sum(0)
        self.sums = probs.T @ self.points
        self.labels = probs.argmax(1)

    @property
    def effective_class_count(self) -> Tensor:
        """The inverse Simpson index of the target's class frequencies."""
        return 1 / (self.counts / len(self.points)).square().sum()

    def estimate_shift(self) -> Tensor:
        """Returns the offset [d] of the target rows from their classes' source means."""
        mean_offset = (self.sums.sum(0) - self.counts @ self.space.means) / len(self.points)
        # Shrink the estimate: with few classes, more of the mean offset is class-specific.
        return mean_offset * self.effective_class_count / (self.effective_class_count + 1)

    def compute_directions(self, ridge: float, uses_target_scatter: bool) -> tuple[Tensor, Tensor]:
        """Returns unit rows of the target [n, d + 1] and of the class means, with the shift removed."""
        row_count, width = self.points.shape
        shift = self.estimate_shift()
        centers = self.sums / self.counts.clamp(min=1e-6)[:, None]
        offsets = centers - shift - self.space.means
        # Shrink the directions in which the rows of a class vary, and those in which classes have moved.
        scatter = offsets.T @ (self.counts[:, None] * offsets)
        if uses_target_scatter:
            scatter += self.points.T @ self.points - centers.T @ self.sums
        metric = compute_whitening(self.space.covariance + scatter / (row_count + width), ridge)
        whitened_points = (self.points - shift) @ metric
        homogeneous_coordinate = compute_lift(whitened_points)
        return project_to_sphere(whitened_points, homogeneous_coordinate), project_to_sphere(
            self.space.means @ metric, homogeneous_coordinate
        )

    def compute_logits(self, config: RefinementConfig, uses_target_scatter: bool) -> Tensor:
        """Returns logits [n, K] from the regression and the prototypes, with the shift removed."""
        directions, prototypes = self.compute_directions(config.ridge, uses_target_scatter)
        cosines = directions @ prototypes.T
        # In few dimensions, large ratios of distances occur by chance.
        width_factor = min(1, 2 * self.points.shape[1] / config.max_components) ** 0.5
        # A power of the distance has heavy tails: far from every prototype, the classifiers dominate.
        logits = compute_log_distance(cosines).mul_(-config.prototype_weight * width_factor)
        return logits.add_(
            self.space.compute_regression_logits(self.points - self.estimate_shift()),
            alpha=config.regression_weight,
        )


@dataclass(frozen=True)
class ClassPrior:
    """Penalizes the classes that are much rarer in the target than in the source."""

    expected_counts: Tensor  # [K]: the target's rows, if it had the source's class frequencies
    knee: float

    def compute_logits(self, counts: Tensor, labels: Tensor | None = None) -> Tensor:
        """Returns logit offsets [K] for the target's class `counts` [K], or [n, K] given `labels` [n]."""
        pseudocount = min(1, MAX_TOTAL_PSEUDOCOUNT / len(counts))
        expected_counts = self.expected_counts + pseudocount
        ratios = (counts + pseudocount) / expected_counts
        # The offset saturates above the knee, so that large classes do not absorb the medium ones.
        knee = self.knee * (counts @ ratios.log() / counts.sum()).exp()
        logits = -(knee / ratios).log1p()
        if labels is None:
            return logits
        # Leave-one-out prior: exclude each row from the count of its own class.
        loo_logits = -(knee * expected_counts / ((counts - 1).clamp(min=0) + pseudocount)).log1p()
        return logits.repeat(len(labels), 1).scatter_(1, labels[:, None], loo_logits[labels, None])


def align_classes(
    alignments: list[Alignment],
    fixed_logits: Tensor,
    strength: float,
    prior: ClassPrior,
    graph: KnnGraph,
    annotations: AnnotatedNodes | None,
    config: RefinementConfig,
) -> Tensor:
    """Returns the class probabilities [n, K], as the mean over `alignments`, which it updates in place.

    `fixed_logits` [n, K] do not change between iterations. `strength`, from 0 to 1, scales the adapted logits
    and the label propagation: at 0, only the class prior adapts.
    """

    def compute_probabilities(logits: Tensor) -> Tensor:
        # Smaller probabilities would decay into subnormal numbers, which are slow.
        probs = threshold(logits.softmax(1), 1e-12, 0, inplace=True)
        return annotations.clamp_labels_(probs) if annotations else probs

    def propagate_labels(logits: Tensor) -> Tensor:
        probs = compute_probabilities(logits)
        if not strength:
            return probs
        propagated_logits = graph.propagate(probs).add_(1e-12).log_()
        propagated_probs = compute_probabilities(propagated_logits.add_(logits, alpha=config.residual_weight))
        return probs.lerp_(propagated_probs, strength)

    for alignment in alignments:
        logits = alignment.space.compute_regression_logits(alignment.points)
        logits = fixed_logits.add(logits, alpha=strength * config.regression_weight)
        alignment.update_statistics(propagate_labels(logits))
    # With the initial labels, the target's scatter would whiten directions that separate merged classes.
    first_scatter_iteration = config.iterations // 3
    mean_probs = torch.zeros_like(fixed_logits)
    for iteration in range(config.iterations):
        # If annotations show that two classes have swapped, the adapted metric would merge them.
        if iteration == first_scatter_iteration and strength * config.prototype_weight and not annotations:
            directions = [alignment.compute_directions(config.ridge, True)[0] for alignment in alignments]
            graph = KnnGraph.from_directions(
                concatenate_directions(directions), graph.neighbors.shape[1], graph.steps
            )
        mean_probs.zero_()
        for alignment in alignments:
            logits = prior.compute_logits(alignment.counts, alignment.labels)
            logits.mul_(1 + strength / 2).add_(fixed_logits)  # The adapted logits are sharper.
            if strength:
                logits.add_(
                    alignment.compute_logits(config, iteration >= first_scatter_iteration), alpha=strength
                )
            probs = propagate_labels(logits)
            alignment.update_statistics(probs)
            mean_probs.add_(probs, alpha=1 / len(alignments))
    return mean_probs
