"""The outlier rule: rows of a sensor fault, or of a missing-value code such as -9999 or all zeros."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from pda_fast.model_output import ModelOutput

OUTLIER_FACTOR = 20.0  # An outlier's distance from the median exceeds this multiple of the typical distance.


class OutlierDetector(nn.Module):
    """Maps rows [n, ...] of `in_features` values each to the mask [n] of outliers."""

    center: Tensor
    scale: Tensor
    zero_is_outlier: Tensor

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(in_features))
        self.register_buffer("scale", torch.zeros(in_features))  # An outlier's scaled norm exceeds 1.
        self.register_buffer("zero_is_outlier", torch.zeros(()))

    @classmethod
    def from_rows(
        cls, rows: Tensor, labels: Tensor | None = None, target: Tensor | None = None
    ) -> "OutlierDetector":
        """Returns a detector on the CPU, fitted to `rows` [n, ...].

        The threshold scales with the largest median norm of a class in `labels` [n] or of `target` [m, ...].
        """
        rows = rows.detach().flatten(1).float().cpu()
        labels = torch.zeros(len(rows), dtype=torch.int64) if labels is None else labels
        sorted_rows = labels.argsort()
        class_sizes = labels.unique(return_counts=True)[1].tolist()
        detector = cls(rows.shape[1])

        columns = rows.T.contiguous()
        detector.center = _select_quantile(columns, 0.5)
        deviation = _select_quantile((columns - detector.center[:, None]).abs_(), 0.9)
        if deviation.any():
            # Bound `deviation` from below, so that the rare values of a sparse column are not outliers.
            detector.scale = 1 / deviation.clamp(min=deviation[deviation > 0].median())
            group_norms = list(detector._compute_norms(rows)[sorted_rows].split(class_sizes))
            if target is not None:
                group_norms.append(detector._compute_norms(target.flatten(1).float().cpu()))
            typical_norm = max(math.sqrt(len(columns)), *(float(norms.median()) for norms in group_norms))
            detector.scale /= OUTLIER_FACTOR * typical_norm

        # Rows of zeros are inliers in sparse data, and where they make up a quarter of a class.
        density = rows.count_nonzero(1) / len(columns)
        is_sparse = ((density > 0) & (density <= 0.5)).any()
        has_zero_class = any(group.quantile(0.25) == 0 for group in density[sorted_rows].split(class_sizes))
        detector.zero_is_outlier.fill_(not (is_sparse or has_zero_class))
        return detector

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        is_extreme = ~(self._compute_norms(rows) <= 1)  # True for NaN
        return is_extreme | ((rows.abs().amax(1) == 0) & (self.zero_is_outlier > 0))

    def flag_output(self, rows: Tensor, output: ModelOutput) -> ModelOutput:
        """Flags the outliers among `rows` in `output`, and makes their probabilities almost uniform.

        Outliers keep their label, which is usually correct for a row from the tail of a skewed column.
        """
        is_outlier = self(rows)
        finite_probs = torch.where(output.probs.isnan(), 0, output.probs)
        return output._replace(
            probs=torch.where(is_outlier[:, None], (0.01 * finite_probs).softmax(1), output.probs),
            unknown=output.unknown | is_outlier,
            unfamiliar=output.unfamiliar | is_outlier,
        )

    def _compute_norms(self, rows: Tensor) -> Tensor:
        return ((rows - self.center) * self.scale).norm(dim=1)


def drop_outliers(rows: Tensor) -> Tensor:
    """Returns the inliers among `rows` [n, ...]."""
    is_outlier = OutlierDetector.from_rows(rows).to(rows.device)(rows)
    return rows[~is_outlier] if is_outlier.any() else rows


def _select_quantile(values: Tensor, quantile: float) -> Tensor:
    # NumPy's selection is vectorized along a contiguous axis, and several times as fast as torch's.
    rank = int(quantile * (values.shape[1] - 1))
    return torch.from_numpy(np.partition(values.numpy(), rank)[:, rank].copy())
