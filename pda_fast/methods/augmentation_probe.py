"""Finds which augmentations preserve the source's classes, from the feature groups that a probe needs.

A random gain helps across sensors, but erases classes that differ only in amplitude, as muscle signals do.
"""

import math
import warnings
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pda_fast.data.augmentation import AUGMENTATIONS
from pda_fast.data.loaders import BatchLoader

# The augmentations that erase each feature group. No augmentation erases the "shape" group.
ERASING_AUGMENTATIONS = {
    "level": {"restyle", "offset", "shading"},
    "amplitude": {"restyle", "gain", "noise"},
    "tilt": {"restyle", "filter", "noise"},
    "channel_balance": {"restyle"},
}
MAX_ROWS = 512
MAX_CLASSES = 16
MAX_POSITIONS = 64  # Maximum length of one channel's pooled values, and of its pooled spectrum.
TREE_COUNT = 60
MAX_SHAPE_ONLY_DROP = 0.1  # Tolerated accuracy drop. An encoder is more accurate on shapes than the probe.
MAX_GROUP_ACCURACY_DROP = 0.02


def select_augmentations(source: BatchLoader, labels: np.ndarray) -> tuple[str, ...]:
    """Returns those of `AUGMENTATIONS` that erase no feature group which `labels` [rows] depend on.

    The result depends only on the data, so that all ranks and a resumed run agree.
    """
    rng = np.random.default_rng(0)
    candidates = np.flatnonzero(np.isin(labels, rng.permutation(np.unique(labels))[:MAX_CLASSES]))
    indices = np.sort(rng.permutation(candidates)[:MAX_ROWS])
    batches = [_compute_feature_groups(rows.cpu()) for rows in source.load_rows(indices)]
    feature_groups = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}

    def measure_accuracy(names: Iterable[str]) -> float:
        return _measure_probe_accuracy([feature_groups[name] for name in ("shape", *names)], labels[indices])

    required_groups = list(ERASING_AUGMENTATIONS)
    full_accuracy = measure_accuracy(required_groups)
    if measure_accuracy([]) >= full_accuracy - MAX_SHAPE_ONLY_DROP:
        return AUGMENTATIONS
    # Groups are removed one at a time, since two groups can each make the other redundant.
    for feature_group in ERASING_AUGMENTATIONS:
        remaining_groups = [name for name in required_groups if name != feature_group]
        if measure_accuracy(remaining_groups) >= full_accuracy - MAX_GROUP_ACCURACY_DROP:
            required_groups = remaining_groups
    return tuple(
        name
        for name in AUGMENTATIONS
        if not any(name in ERASING_AUGMENTATIONS[feature_group] for feature_group in required_groups)
    )


def _compute_feature_groups(rows: Tensor) -> dict[str, Tensor]:
    """Returns each group's features [n, width], for signals [n, C, L] or images [n, C, H, W]."""
    images = (rows[:, :, None] if rows.ndim == 3 else rows).double()
    std, mean = torch.std_mean(images, (2, 3), correction=0, keepdim=True)
    log_std = std.clamp(min=1e-30).log()
    standardized = (images - mean) / log_std.exp()
    power = torch.fft.rfft2(standardized, norm="ortho").abs().square()
    log_spectrum = (_pool_positions(power, MAX_POSITIONS) + 1e-9).log()
    peaks = log_spectrum - functional.avg_pool2d(log_spectrum, 3, 1, 1, count_include_pad=False)
    feature_groups = {
        "shape": [_pool_positions(standardized, MAX_POSITIONS), peaks],
        "level": [(mean / log_std.exp()).asinh()],  # Dividing by the std removes the amplitude.
        "amplitude": [log_std],
        "tilt": [(_pool_positions(power, 4) + 1e-9).log()],
        "channel_balance": [log_std - log_std.mean(1, keepdim=True)],
    }
    return {
        name: torch.cat([component.flatten(1) for component in components], 1)
        for name, components in feature_groups.items()
    }


def _pool_positions(images: Tensor, max_count: int) -> Tensor:
    side_length = max_count if min(images.shape[2:]) == 1 else math.isqrt(max_count)
    return functional.adaptive_avg_pool2d(
        images, (min(side_length, images.shape[2]), min(side_length, images.shape[3]))
    )


def _measure_probe_accuracy(feature_groups: list[Tensor], labels: np.ndarray) -> float:
    """The out-of-bag accuracy of extra trees on `feature_groups`, the first of which is the widest."""
    from sklearn.ensemble import ExtraTreesClassifier  # This import is lazy: it takes a second.

    # A split considers random features, so narrow groups are repeated, or they would rarely be considered.
    features = torch.cat(
        [
            feature_group.repeat(1, max(1, feature_groups[0].shape[1] // (4 * feature_group.shape[1])))
            for feature_group in feature_groups
        ],
        1,
    )
    forest = ExtraTreesClassifier(TREE_COUNT, bootstrap=True, oob_score=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Small classes cause it.
        return float(forest.fit(features.numpy(), labels).oob_score_)
