"""Label-free estimates of whether a refined label is correct, and of whether its cluster fits the class."""

import torch
from torch import Tensor

from pda_fast.refinement.label_propagation import KnnGraph
from pda_fast.refinement.prototype_alignment import Alignment

# A logistic regression on `compute_confidence_features`, with the intercept last.
# `python -m benchmarks.adaptation.calibration` fits it.
CALIBRATION_COEFFICIENTS = (2.92, 0.27, 2.18, -0.28)
MAX_OOD_CONFIDENCE = 0.8  # the maximum confidence of an unknown or unfamiliar row
MISFIT_THRESHOLD = 1.6


def compute_cluster_distances(alignments: list[Alignment], graph: KnnGraph) -> Tensor:
    """Returns the log distances [n, K] from each row's neighborhood to the source's class means."""
    distances = torch.zeros(len(graph.neighbors), len(alignments[0].counts))
    for alignment in alignments:
        # A shift estimated from one class moves any target toward that class, and would confirm its label.
        shift = alignment.estimate_shift() * (alignment.effective_class_count - 1).clamp(0, 1)
        # Smooth over neighbors, since per-row noise hides a cluster's displacement.
        centers = graph.propagate(alignment.points) - shift
        distances += alignment.space.compute_class_distances(centers) / len(alignments)
    return distances


def compute_confidence_features(
    labels: Tensor, distances: Tensor, unadapted_probs: Tensor, evidence: Tensor, graph: KnnGraph
) -> Tensor:
    """Returns three features [n, 3] of the refined `labels` [n].

    The features are the label's margin in `distances` [n, K], its log odds in `unadapted_probs` [n, K], and
    its margin in the annotations' `evidence` [n, K].
    """
    labels = labels[:, None]
    features = [
        _compute_margin(-distances, labels).tanh(),
        graph.propagate(unadapted_probs.gather(1, labels).logit(0.01)),
        _compute_margin(evidence, labels),
    ]
    return torch.cat(features, 1)


def flag_misfits(labels: Tensor, distances: Tensor, graph: KnnGraph) -> Tensor:
    """Returns the mask [n] of rows whose cluster fits its class in `labels` [n] much worse than others do.

    Such a cluster has a small margin in `distances` [n, K], and often shares its label with a nearer one.
    """
    margins = _compute_margin(-distances, labels[:, None]).tanh()
    distance, margin = graph.propagate(torch.cat([distances.gather(1, labels[:, None]), margins], 1)).T
    # `distance_excess` is relative to the 1/7 quantile of each class's distances, an assumed inlier.
    class_counts = labels.bincount()
    sorted_rows = distance.argsort()
    sorted_rows = sorted_rows[labels[sorted_rows].argsort(stable=True)]
    distance_excess = (
        distance - distance[sorted_rows[(class_counts.cumsum(0) - class_counts + class_counts // 7)[labels]]]
    )
    margin_deficit = 2 * (margin.quantile(0.7) - margin)
    # Scale each score by the range of its lower half, which unknown rows do not widen.
    scores = torch.stack([distance_excess, margin_deficit])
    scales = scores.median(1).values - scores.quantile(0.05, dim=1) + 0.2
    return ((scores / scales[:, None]).sum(0) > MISFIT_THRESHOLD) & (margin < 0.5)


def compute_confidence(features: Tensor, probs: Tensor, shift_weight: float) -> Tensor:
    """Returns the probability [n] that each label is correct.

    Without a shift, the refined probabilities `probs` [n, K] are calibrated already. `shift_weight`, from 0
    to 1, interpolates toward the regression on `features` [n, 3].
    """
    coefficients = torch.tensor(CALIBRATION_COEFFICIENTS)
    return probs.amax(1).lerp((features @ coefficients[:-1] + coefficients[-1]).sigmoid(), shift_weight)


def compute_relative_shift(alignment: Alignment) -> float:
    """Returns the median row's class displacement, over that class's distance to the nearest other."""
    classes, class_indices = alignment.labels.unique(return_inverse=True)
    means = alignment.space.means
    displacements = (alignment.sums[classes] / alignment.counts[classes, None] - means[classes]).norm(dim=1)
    separations = torch.cdist(means[classes], means).topk(min(2, len(means)), largest=False).values[:, -1]
    return float((displacements / separations.clamp(min=1e-3))[class_indices].median())


def _compute_margin(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.gather(1, labels) - scores.scatter(1, labels, -1e9).amax(1, keepdim=True)
