"""Feature transforms. No single scaling suits all data, so the refinement is an ensemble over several."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

# Before L2 normalization, rows get a homogeneous coordinate of LIFT times their RMS value. In few
# dimensions this preserves a row's norm, which may be the only discriminative feature.
LIFT = 2.0
MIN_DISTANCE = 1e-5  # A smaller cosine distance is rounding error.


class FeatureTransform(nn.Module):
    """Maps features [n, D], and the network's embedding of them, to points [n, d] of a length of about 1.

    | `kind`    | Columns                                        | Rows        |
    | network   | The network's embedding                        |             |
    | asinh     | asinh over the median size, then standardized  |             |
    | root      | Signed square root over the mean size          | Unit length |
    | direction | Standardized                                   | Unit length |
    """

    unit: Tensor
    shift: Tensor
    scale: Tensor
    lift: Tensor
    center: Tensor
    axes: Tensor
    max_norm: Tensor

    def __init__(self, kind: str, in_features: int, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("unit", torch.ones(in_features))
        self.register_buffer("shift", torch.zeros(in_features))
        self.register_buffer("scale", torch.ones(in_features))
        self.register_buffer("lift", torch.ones(()))
        self.register_buffer("center", torch.zeros(in_features))
        self.register_buffer("axes", torch.eye(in_features, width))
        self.register_buffer("max_norm", torch.ones(()))

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        points = (self._normalize_rows(self._scale_columns(features, embedding)) - self.center) @ self.axes
        return points * (self.max_norm / points.norm(dim=1, keepdim=True).clamp(min=1e-12)).clamp(max=1)

    def _scale_columns(self, features: Tensor, embedding: Tensor) -> Tensor:
        values = embedding if self.kind == "network" else features / self.unit
        if self.kind == "asinh":
            values = values.asinh()
        elif self.kind == "root":
            values = values.sign() * values.abs().sqrt()
        return (values - self.shift) * self.scale

    def _normalize_rows(self, values: Tensor) -> Tensor:
        return project_to_sphere(values, self.lift)[:, :-1] if self.kind in ("root", "direction") else values

    def fit(self, features: Tensor, embedding: Tensor, is_source: Tensor) -> None:
        """Fits to rows of both domains, weighted equally. Only rows in `is_source` [n] set the centers.

        There must be at least as many rows as output columns.
        """
        weights = torch.where(is_source, 0.5 / is_source.sum(), 0.5 / (~is_source).sum())
        if self.kind == "asinh":
            magnitudes = features.T.contiguous().abs_()
            magnitudes[magnitudes == 0] = torch.nan
            self.unit = magnitudes.nanmedian(1).values.nan_to_num(1.0)
        elif self.kind != "network":
            magnitude = weights @ features.abs()
            self.unit = magnitude.where(magnitude > 0, 1)
        values = self._scale_columns(features, embedding)
        if self.kind in ("asinh", "direction"):
            self.shift = values[is_source].mean(0, dtype=torch.float64).float()
            values = values - self.shift
            standard_deviation = (weights @ values.square()).sqrt()
            self.scale = torch.where(standard_deviation > 1e-6, 1 / standard_deviation, 0)
            values *= self.scale
        self.lift = compute_lift(values)
        values = self._normalize_rows(values)
        self.center = values[is_source].mean(0)
        values = values - self.center
        width = self.axes.shape[1]
        if width < values.shape[1]:
            self.axes = torch.svd_lowrank(values * weights.sqrt()[:, None], width)[2].contiguous()
        norms = (values @ self.axes).norm(dim=1)
        rms_norm = float(norms[is_source].square().mean().sqrt()) or 1.0
        self.axes = self.axes / rms_norm
        # Clip row norms, so that one extreme row cannot dominate a class's mean and scatter.
        self.max_norm = 2 * norms[is_source].quantile(0.99).maximum(norms[~is_source].median()) / rms_norm


def compute_lift(rows: Tensor) -> Tensor:
    """Returns the constant coordinate that `project_to_sphere` appends to `rows` [n, d]."""
    return (LIFT * rows.square().mean().sqrt()).clamp(min=1e-6)


def project_to_sphere(rows: Tensor, lift: Tensor) -> Tensor:
    """Appends the coordinate `lift` to `rows` [n, d], and returns unit rows [n, d + 1]."""
    return normalize(torch.cat([rows, lift.expand_as(rows[:, :1])], 1))


def concatenate_directions(directions: list[Tensor]) -> Tensor:
    """Returns unit rows whose cosines are the mean of the cosines in each of `directions`."""
    return torch.cat(directions, 1) / len(directions) ** 0.5


def compute_log_distance(cosine: Tensor) -> Tensor:
    """Returns log(1 - cosine). Its differences are distance ratios, so they do not depend on the scale."""
    return (1 - cosine).clamp_(min=MIN_DISTANCE).log_()
