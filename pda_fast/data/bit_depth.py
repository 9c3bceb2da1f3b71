"""Convert images of more than 8 bits per channel to 8 bits."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image

# The white levels that cameras and programs use: 1 in floating point, and the maxima of 8 to 16 bits.
WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
MIN_SPAN = 1 / 8  # A fraction of the white level. An image with a smaller range is contrast-stretched.
OUTLIER_FRACTION = 0.001  # The fraction of values trimmed from each tail, to ignore hot and dead pixels.
MAX_SAMPLED_VALUES = 2**18


def find_levels(values: np.ndarray) -> tuple[float, float]:
    """Returns the black and white levels of float `values` [height, width, channels], ignoring outliers."""

    def trim_outliers(sorted_values: np.ndarray) -> np.ndarray:
        # `trim_count` covers all channels of at least one pixel.
        trim_count = max(values.shape[2], math.ceil(OUTLIER_FRACTION * len(sorted_values)))
        return sorted_values[trim_count:-trim_count]

    sample = np.sort(sample_finite_values(values))
    if not len(sample):
        return 0, 1
    inliers = trim_outliers(sample) if len(sample) > 2 * values.shape[2] else sample
    if inliers[0] == inliers[-1]:  # A sparse image: a constant background with a few foreground pixels.
        inliers = np.sort(np.append(trim_outliers(sample[sample != inliers[0]]), inliers[0]))
    # The lowest and highest values are often nodata markers.
    interior_values = trim_outliers(inliers[(inliers > inliers[0]) & (inliers < inliers[-1])])
    low, high = (
        interior_values if len(interior_values) and interior_values[0] < interior_values[-1] else inliers
    )[[0, -1]].tolist()
    return select_levels(low, high, float(inliers[-1]))


def sample_finite_values(values: np.ndarray) -> np.ndarray:
    """Returns an evenly strided, flat sample of `values` without NaN and infinity."""
    sample = values.ravel()[:: values.size // MAX_SAMPLED_VALUES | 1]
    return sample[np.isfinite(sample)]


def select_levels(low: float, high: float, maximum: float) -> tuple[float, float]:
    """Returns (0, the white level of `maximum`), or (low, high) if that spans under `MIN_SPAN` of it."""
    white_level = _find_white_level(maximum) if low >= 0 else None
    if white_level and (high - low >= MIN_SPAN * white_level or low == high):
        return 0, white_level
    return (low, high) if high > low else (low - 1, high + 1)


def convert_to_8_bits(
    values: np.ndarray, find_levels: Callable[[np.ndarray], tuple[float, float]] = find_levels
) -> Image.Image:
    """Converts [height, width], or [height, width, channels] whose second or fourth channel is alpha."""
    values = values.reshape(*values.shape[:2], -1)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"its pixel type is {values.dtype}; save it as grayscale or RGB")
    color_count = 1 if values.shape[2] < 3 else 3
    with np.errstate(over="ignore", invalid="ignore"):
        color = values[..., :color_count].astype(np.float32)
        alpha = values[..., color_count:].astype(np.float32)
        max_alpha = _find_white_level(alpha.max(initial=0)) or 1
        pixels = np.dstack(
            [_quantize_values(color, *find_levels(color)), _quantize_values(alpha, 0, max_alpha)]
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _find_white_level(maximum: float) -> int | None:
    return next((white_level for white_level in WHITE_LEVELS if maximum <= white_level), None)


def _quantize_values(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Uses 256 equal bins, so that full-range 16-bit values keep their high byte."""
    value_range = white - black + (white in WHITE_LEVELS[1:] and black == 0)
    return np.nan_to_num((values - black) / value_range * 256).clip(0, 255).astype(np.uint8)
