"""Validates the criterion's arguments, and reshapes feature maps to rows."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor
from torch.nn import functional

from pda_fast.criterion.discriminators import INPUT_NORM
from pda_fast.loss.feature_maps import flatten_positions

MIN_CENTERED_WIDTH = 8  # Centering reduces the rank by 1, so it is skipped below this width.


def validate_count(name: str, value: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"`{name}` is {value!r}; pass an integer of at least 1.")
    return int(value)


def validate_weight(name: str, value: float, max_value: float = math.inf) -> float:
    if not (isinstance(value, Real) and math.isfinite(value) and 0 <= value <= max_value):
        bounds = "of at least 0" if math.isinf(max_value) else f"from 0 to {max_value:g}"
        raise ValueError(f"`{name}` is {value!r}; pass a finite number {bounds}.")
    return float(value)


def flatten_domain(
    domain: str, features: Tensor, logits: Tensor, in_features: int, num_classes: int
) -> tuple[Tensor, Tensor]:
    """Returns one domain's `features` as [rows, D] and its `logits` as [rows, K], in at least float32.

    With logits [n, K], a feature map is averaged over its positions. Otherwise each position is a row.
    """
    _check_columns(f"{domain}_features", features, "in_features", in_features)
    _check_columns(f"{domain}_logits", logits, "num_classes", num_classes)
    if len(features) != len(logits) or (logits.ndim > 2 and features.shape[2:] != logits.shape[2:]):
        raise ValueError(
            f"`{domain}_features` has shape {tuple(features.shape)}, but `{domain}_logits` has shape "
            f"{tuple(logits.shape)}; pass the same rows, and for dense predictions the same positions."
        )
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.ndim > 2:
        return flatten_positions(features), flatten_positions(logits)
    return (features.flatten(2).mean(2) if features.ndim > 2 else features), logits


def flatten_labels(labels: Tensor, logits: Tensor) -> Tensor:
    """Returns the int64 vector of `labels`, which must have the shape of `logits` without its class axis."""
    if not isinstance(labels, Tensor):
        raise TypeError(f"`source_labels` is a {type(labels).__name__}; pass a tensor of class indices.")
    expected_shape = (logits.shape[0], *logits.shape[2:])
    if labels.is_floating_point() or labels.shape != expected_shape:
        raise ValueError(
            f"`source_labels` has shape {tuple(labels.shape)} and dtype {labels.dtype}; "
            f"pass integer class indices of shape {expected_shape}."
        )
    return labels.flatten().long()


def normalize_features(features: Tensor) -> Tensor:
    """Scales each row of [n, D] to `INPUT_NORM`, so that the adversarial loss is invariant to its norm."""
    width = features.shape[1]
    normalize = functional.layer_norm if width >= MIN_CENTERED_WIDTH else functional.rms_norm
    return normalize(features, [width], eps=1e-8).float() * (INPUT_NORM / math.sqrt(width))


def _check_columns(name: str, value: Tensor, size_name: str, size: int) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` is a {type(value).__name__}; pass a tensor.")
    if value.ndim < 2 or value.shape[1] != size or not value.is_floating_point():
        raise ValueError(
            f"`{name}` has shape {tuple(value.shape)} and dtype {value.dtype}, but `{size_name}` is {size}; "
            f"pass a floating-point tensor of shape [rows, {size}, ...]."
        )
