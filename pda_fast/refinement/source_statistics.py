"""Sampling, class means, whitening and logistic regression for labeled rows."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

REGRESSION_PENALTY = 5e-5
REGRESSION_STEPS = 15


def sample_rows_per_class(
    labels: np.ndarray, total: int, rng: np.random.Generator, min_per_class: int = 4
) -> np.ndarray:
    """Returns about `total` sorted indices into `labels` [n]. Large classes are subsampled first."""
    sorted_rows, ranks = _shuffle_within_classes(labels, rng)
    sample_count = max(total, int((ranks < min_per_class).sum()))
    return np.sort(sorted_rows[ranks.argsort(kind="stable")[:sample_count]])


def select_validation_rows(labels: Tensor, max_count: int) -> Tensor:
    """Returns up to `max_count` indices into `labels` [n]: at most a quarter of each class, rounded down."""
    rng = np.random.default_rng(0)
    sorted_rows, ranks = _shuffle_within_classes(labels.numpy(), rng)
    return torch.from_numpy(rng.permutation(sorted_rows[ranks % 4 == 3])[:max_count])


def _shuffle_within_classes(labels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row indices, sorted by class and otherwise shuffled, and the rank of each in its class."""
    shuffled_rows = rng.permutation(len(labels))
    sorted_rows = shuffled_rows[labels[shuffled_rows].argsort(kind="stable")]
    return sorted_rows, np.arange(len(labels)) - labels[sorted_rows].searchsorted(labels[sorted_rows])


def compute_class_means(points: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Returns the mean [K, d] of `points` [n, d] for each of `labels` [n], or zeros for an empty class."""
    sums = points.new_zeros(num_classes, points.shape[1]).index_add_(0, labels, points)
    return sums / torch.bincount(labels, minlength=num_classes).clamp(min=1)[:, None]


def compute_whitening(covariance: Tensor, ridge: float) -> Tensor:
    """Returns a matrix [d, d] that whitens `covariance` plus `ridge` times its mean variance."""
    identity = torch.eye(len(covariance), dtype=torch.float64)
    covariance = covariance.double()
    regularized_covariance = covariance / covariance.diagonal().mean().clamp(min=1e-6) + ridge * identity
    return torch.linalg.solve_triangular(
        torch.linalg.cholesky(regularized_covariance), identity, upper=False
    ).T.float()


def fit_regression(points: Tensor, labels: Tensor, weights: Tensor, num_classes: int) -> Tensor:
    """Returns the coefficients [K, d + 1] of an L2-penalized logistic regression, with the biases last.

    `points` [n, d] have a norm of about 1, and their losses are weighted by `weights` [n].
    """
    from scipy.optimize import minimize  # torch.optim would import the compiler, which takes seconds.

    weights = weights / weights.sum()
    inputs = pad(points, (0, 1), value=1)
    # Precondition by the Hessian at zero, with which L-BFGS needs a third of the steps.
    hessian = (inputs.T * weights).double() @ inputs.double() / num_classes
    hessian.diagonal().add_(4 * REGRESSION_PENALTY)
    basis = torch.linalg.inv(torch.linalg.cholesky(hessian)).T.float()
    inputs = inputs @ basis
    penalty = REGRESSION_PENALTY * basis.T @ basis
    rows = torch.arange(len(labels))

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        coefficients = torch.from_numpy(parameters).float().view(num_classes, -1)
        log_probs = (coefficients @ inputs.T).log_softmax(0)
        penalty_gradient = coefficients @ penalty
        loss = (penalty_gradient * coefficients).sum() / 2 - log_probs[labels, rows] @ weights
        logit_grads = log_probs.clamp_(min=-30).exp_()  # Subnormal numbers would slow the product.
        logit_grads[labels, rows] -= 1
        gradient = logit_grads.mul_(weights) @ inputs + penalty_gradient
        return float(loss), gradient.double().flatten().numpy()

    initial_parameters = np.zeros(num_classes * len(basis))
    options = {"maxiter": REGRESSION_STEPS, "maxcor": 5}
    solution = minimize(
        compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", options=options
    ).x
    return torch.from_numpy(solution).float().view(num_classes, -1) @ basis.T
