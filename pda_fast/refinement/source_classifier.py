"""The unadapted classifier: logistic regressions, extra trees and class means, stacked on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, one_hot

from pda_fast.refinement.config import MAX_SAMPLE_ROWS, RefinementConfig
from pda_fast.refinement.feature_transforms import (
    FeatureTransform,
    compute_lift,
    compute_log_distance,
    project_to_sphere,
)
from pda_fast.refinement.forest import Forest, compute_vote_logits, fit_forest
from pda_fast.refinement.source_statistics import (
    compute_class_means,
    compute_whitening,
    fit_regression,
    sample_rows_per_class,
    select_validation_rows,
)

# Time and memory grow with rows × classes. Above this, the regressions subsample and no forest is fitted.
MAX_LOGITS = 2**22


class FeatureSpace(nn.Module):
    """A feature transform, with the source's class means, metric and regression in its d columns."""

    means: Tensor
    covariance: Tensor
    metric: Tensor
    lift: Tensor
    coefficients: Tensor

    def __init__(self, kind: str, in_features: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.transform = FeatureTransform(kind, in_features, width)
        self.register_buffer("means", torch.zeros(num_classes, width))
        self.register_buffer("covariance", torch.zeros(width, width))  # within-class covariance
        self.register_buffer("metric", torch.zeros(width, width))
        self.register_buffer("lift", torch.ones(()))
        self.register_buffer("coefficients", torch.zeros(num_classes, width + 1))

    def fit(self, points: Tensor, labels: Tensor, weights: Tensor, config: RefinementConfig) -> None:
        """Fits to transformed rows [n, d] and their `labels` [n]. `weights` [n] apply to the regression."""
        num_classes = len(self.means)
        self.means = compute_class_means(points, labels, num_classes)
        residuals = points - self.means[labels]
        self.covariance = residuals.T @ residuals / len(points)
        self.metric = compute_whitening(self.covariance, config.ridge).contiguous()
        self.lift = compute_lift(points @ self.metric)
        if config.regression_weight:
            rng = np.random.default_rng(0)
            rows = sample_rows_per_class(labels.numpy(), MAX_LOGITS // num_classes, rng)
            self.coefficients = fit_regression(points[rows], labels[rows], weights[rows], num_classes)

    def compute_directions(self, points: Tensor) -> Tensor:
        """Returns unit rows [n, d + 1] of the whitened `points` [n, d]."""
        return project_to_sphere(points @ self.metric, self.lift)

    def compute_regression_logits(self, points: Tensor) -> Tensor:
        """Returns the logits [n, K] of `points` [n, d]."""
        return linear(points, self.coefficients[:, :-1], self.coefficients[:, -1])

    def compute_class_distances(self, points: Tensor) -> Tensor:
        """Returns the log distances [n, K] from `points` [n, d] to the class means."""
        return compute_log_distance(self.compute_directions(points) @ self.compute_directions(self.means).T)


@dataclass(frozen=True)
class MemberLogits:
    """Logits [n, K] of the three classifiers."""

    regression: Tensor
    forest: Tensor
    prototypes: Tensor

    @classmethod
    def from_points(
        cls, spaces: Sequence[FeatureSpace], points: Sequence[Tensor], votes: Tensor
    ) -> "MemberLogits":
        """`points` holds the rows [n, d] in each of `spaces`, and `votes` [n, trees] are the forest's."""
        forest = compute_vote_logits(votes, len(spaces[0].means))
        regression = torch.zeros_like(forest)
        prototypes = torch.zeros_like(forest)
        for space, space_points in zip(spaces, points, strict=True):
            regression = regression + space.compute_regression_logits(space_points) / len(spaces)
            prototypes = prototypes - space.compute_class_distances(space_points) / len(spaces)
        return cls(regression, forest, prototypes)

    def combine(self, weights: Tensor) -> Tensor:
        """Returns the sum [n, K] of the logits under `weights` [3]."""
        return weights[0] * self.regression + weights[1] * self.forest + weights[2] * self.prototypes


@dataclass(frozen=True)
class SourceFit:
    forest: Forest
    member_weights: Tensor  # [3], for `MemberLogits.combine`
    prototype_accuracy: float  # the validation accuracy of the nearest-class-mean classifier


def fit_source_classifier(
    spaces: Sequence[FeatureSpace],
    points: Sequence[Tensor],
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    config: RefinementConfig,
) -> SourceFit:
    """Fits `spaces` in place, the forest, and the weights that combine their logits.

    `points` holds the transformed `features` [n, D] in each space. `labels` and the row `weights` are [n].
    """
    num_classes = len(spaces[0].means)
    validation_rows = select_validation_rows(labels, MAX_SAMPLE_ROWS if config.regression_weight else 0)
    is_training = torch.ones(len(labels), dtype=torch.bool).index_fill_(0, validation_rows, False)
    forest = Forest(0, 0, 0)
    if config.num_trees and len(labels) * num_classes <= MAX_LOGITS:
        # Every third tree excludes the validation rows, so that no tree is fitted for validation alone.
        tree_weights = [weights if index % 3 else weights * is_training for index in range(config.num_trees)]
        forest = fit_forest(features, labels, tree_weights)
    # The prior mean of `member_weights`. The prototype logits are largely redundant with the regressions'.
    member_weights = torch.tensor(
        [config.regression_weight, config.forest_weight, config.prototype_weight / 7]
    )
    prototype_accuracy = 1.0
    if len(validation_rows):
        for space, space_points in zip(spaces, points, strict=True):
            space.fit(space_points[is_training], labels[is_training], weights[is_training], config)
        validation_points = [space_points[validation_rows] for space_points in points]
        votes = forest(features[validation_rows])[:, ::3]
        member_logits = MemberLogits.from_points(spaces, validation_points, votes)
        member_weights = _fit_member_weights(member_logits, labels[validation_rows], member_weights, config)
        is_correct = member_logits.prototypes.argmax(1) == labels[validation_rows]
        prototype_accuracy = float((is_correct.sum() + 1) / (len(is_correct) + 1))
    for space, space_points in zip(spaces, points, strict=True):
        space.fit(space_points, labels, weights, config)
    return SourceFit(forest, member_weights, prototype_accuracy)


def _fit_member_weights(
    member_logits: MemberLogits, labels: Tensor, prior_mean: Tensor, config: RefinementConfig
) -> Tensor:
    """Returns the non-negative weights [3] of maximum posterior probability, which also calibrate the sum."""
    from scipy.optimize import minimize

    # The prior has a variance of 0.5 in units of `weight_scales`.
    weight_scales = torch.tensor([1, 1, config.prototype_weight or 1.0])
    logits = (
        torch.stack([member_logits.regression, member_logits.forest, member_logits.prototypes], 2)
        * weight_scales
    )
    targets = one_hot(labels, logits.shape[1])
    prior_mean = prior_mean / weight_scales

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(parameters).float()
        log_probs = (logits @ weights).log_softmax(1)
        loss = (weights - prior_mean).square().sum() - (log_probs * targets).sum()
        gradient = 2 * (weights - prior_mean) + (log_probs.exp() - targets).flatten() @ logits.flatten(0, 1)
        return float(loss), gradient.double().numpy()

    solution = minimize(compute_loss_and_gradient, prior_mean.numpy(), jac=True, bounds=[(0, None)] * 3).x
    return torch.from_numpy(solution).float() * weight_scales
