"""Label-preserving random transforms of a batch of signals [n, C, L] or images [n, C, H, W].

Each row samples its own strength, so some rows stay nearly unchanged. Magnitudes are relative to the row's
standard deviation, so the transforms do not depend on the data's unit.
"""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

AUGMENTATIONS = ("restyle", "shading", "offset", "noise", "gain", "filter")
MAX_AFFINE_OFFSET = 0.2  # The maximum deviation of an affine matrix entry from the identity matrix.
# The maximum shift, relative to the signal length. It is small because position identifies spectral peaks.
MAX_SHIFT_FRACTION = 0.02
BLUR_TAP_STD = 1 / 3  # The center tap is 1.
EQUALIZER_LOG_GAIN_STD = 2.0
EQUALIZER_BAND_COUNT = 9
SHADING_STD = 0.5
# Signals have larger limits, since their sensors vary more than cameras.
MAX_IMAGE_NOISE_STD = 0.3
MAX_IMAGE_LOG_GAIN = 0.7
MAX_SIGNAL_NOISE_STD = 1.0
MAX_SIGNAL_LOG_GAIN = 1.5
# The noise floor, relative to the mean amplitude. Ratios of amplitudes below it are dominated by noise.
NOISE_FLOOR_FRACTION = 0.03


def apply_random_warp(rows: Tensor) -> Tensor:
    """Applies a random affine map to each image, or a small shift to each signal. Preserves the shape."""
    images = _view_as_images(rows)
    if min(images.shape[2:]) == 1:
        signal_length = images[0, 0].numel()
        shifts = (
            MAX_SHIFT_FRACTION * signal_length * _sample_strengths(images) * _sample_symmetric_uniform(images)
        )
        indices = (torch.arange(signal_length, device=rows.device) + shifts.round().long()[:, 0]).clamp(
            0, signal_length - 1
        )
        return rows.flatten(2).gather(2, indices.expand(-1, rows.shape[1], -1)).view_as(rows)
    max_offsets = MAX_AFFINE_OFFSET * _sample_strengths(images)[:, 0]
    offsets = max_offsets * (2 * torch.rand(len(rows), 2, 3, device=rows.device) - 1)
    grid = functional.affine_grid(torch.eye(2, 3, device=rows.device) + offsets, list(rows.shape), False)
    return functional.grid_sample(rows, grid, padding_mode="border", align_corners=False)


def apply_augmentations(
    source: Tensor, target: Tensor, names: Collection[str], include_target: bool
) -> Tensor:
    """Returns the `source` rows, then the `target` rows if included, under those `AUGMENTATIONS` in `names`.

    Only the source is restyled. Without that, a strong target artifact corrupts the first pseudo-labels.
    """
    if "restyle" in names:
        source = match_spectrum(source, target)
    return apply_sensor_distortion(torch.cat([source, target]) if include_target else source, names)


def apply_sensor_distortion(rows: Tensor, names: Collection[str] = AUGMENTATIONS) -> Tensor:
    """Applies those of a random filter, shading, noise, gain and offset in `names`. Preserves the shape."""
    images = _view_as_images(rows)
    row_count, channel_count, height, width = images.shape
    row_strength = _sample_strengths(images)
    strength = {name: row_strength * (name in names) for name in AUGMENTATIONS}
    std, mean = torch.std_mean(images, (2, 3), correction=0, keepdim=True)
    is_signal = min(height, width) == 1
    if is_signal:
        taps = _sample_equalizer_taps(strength["filter"])
        taps = taps if height == 1 else taps.mT
    else:
        taps = _sample_blur_taps(strength["filter"])
    max_noise_std = MAX_SIGNAL_NOISE_STD if is_signal else MAX_IMAGE_NOISE_STD
    max_log_gain = MAX_SIGNAL_LOG_GAIN if is_signal else MAX_IMAGE_LOG_GAIN
    standardized = _filter_rows((images - mean) / std.clamp(min=1e-30), taps)
    standardized = standardized / standardized.std((2, 3), correction=0, keepdim=True).clamp(min=1e-6)
    shading = torch.randn(row_count, channel_count, min(height, 4), min(width, 4), device=rows.device)
    shading = functional.interpolate(shading, (height, width), mode="bilinear")
    standardized += strength["shading"] * SHADING_STD * shading
    noise_std = strength["noise"] * max_noise_std * torch.rand_like(row_strength)
    standardized += noise_std * torch.randn_like(standardized)
    log_gain = strength["gain"] * max_log_gain * _sample_symmetric_uniform(images)
    offset = strength["offset"] * max_log_gain * _sample_symmetric_uniform(images)
    return (mean + std * (standardized * log_gain.exp() + offset)).reshape(rows.shape)


def match_spectrum(rows: Tensor, reference_rows: Tensor) -> Tensor:
    """Moves `rows` towards the mean level and amplitude spectrum of `reference_rows`. Preserves the shape.

    Frequencies that are weaker in the reference are attenuated, and stronger ones are added as noise. Phases
    encode a row's content, so they are never copied. Medians make the statistics robust to outliers.
    """
    images = _view_as_images(rows)
    references = _view_as_images(reference_rows)
    mean_level = images.mean((2, 3), keepdim=True)
    reference_level = references.mean((2, 3), keepdim=True)
    spectra = torch.fft.rfft2(images - mean_level, norm="ortho")
    amplitude = spectra.abs().median(0).values
    reference_amplitude = torch.fft.rfft2(references - reference_level, norm="ortho").abs().median(0).values
    noise_floor = NOISE_FLOOR_FRACTION * amplitude.mean() + 1e-30
    amplitude_ratio = reference_amplitude.hypot(noise_floor) / amplitude.hypot(noise_floor)
    excess_amplitude = reference_amplitude * (1 - amplitude_ratio.clamp(min=1) ** -2).sqrt()
    strength = (1.5 * torch.rand_like(mean_level[:, :1])).clamp(max=1)  # A third of the rows get strength 1.
    spectra = spectra * amplitude_ratio.clamp(
        max=1
    ) ** strength + strength * excess_amplitude * torch.randn_like(spectra)
    mean_level = mean_level + strength * (reference_level.median(0).values - mean_level.median(0).values)
    return (mean_level + torch.fft.irfft2(spectra, images.shape[2:], norm="ortho")).reshape(rows.shape)


def _sample_blur_taps(strength: Tensor) -> Tensor:
    taps = BLUR_TAP_STD * strength * torch.randn(len(strength), 1, 3, 3, device=strength.device).abs()
    taps[:, :, 1, 1] += 1
    return taps


def _sample_equalizer_taps(strength: Tensor) -> Tensor:
    """Returns symmetric taps with a positive frequency response, so that no peak moves or changes sign."""
    noise = torch.randn(len(strength), 1, 1, EQUALIZER_BAND_COUNT, device=strength.device)
    gains = (EQUALIZER_LOG_GAIN_STD * strength * noise).exp()
    taps = torch.fft.irfft(gains).roll(EQUALIZER_BAND_COUNT - 1, 3)
    return (taps * torch.hann_window(taps.shape[3], device=strength.device))[..., 1:]


def _filter_rows(images: Tensor, taps: Tensor) -> Tensor:
    """Convolves all channels of row i with `taps[i]`."""
    pad_height, pad_width = (size // 2 for size in taps.shape[2:])
    padded = functional.pad(images, (pad_width, pad_width, pad_height, pad_height), mode="replicate")
    return functional.conv2d(padded.transpose(0, 1), taps, groups=len(images)).transpose(0, 1)


def _view_as_images(rows: Tensor) -> Tensor:
    return rows[:, :, None] if rows.ndim == 3 else rows


def _sample_strengths(images: Tensor) -> Tensor:
    return torch.rand(len(images), 1, 1, 1, device=images.device).sqrt()


def _sample_symmetric_uniform(images: Tensor) -> Tensor:
    return 2 * torch.rand(len(images), 1, 1, 1, device=images.device) - 1
