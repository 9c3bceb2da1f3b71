"""Synthetic multichannel signals whose class is decided by amplitude, level or spectral tilt alone."""

import numpy as np
from scipy.signal import lfilter

CUES = ("channel_amplitudes", "amplitude", "level", "tilt")
CLASS_COUNT = 8
CHANNEL_COUNT = 4
LENGTH = 128


def generate_signals(cue: str, labels: np.ndarray, sensor_std: float, rng: np.random.Generator) -> np.ndarray:
    """Returns noise [rows, channels, length] with the `cue` of each label, from sensors with random gains.

    `channel_amplitudes` resembles muscle signals: each class activates the channels in its own pattern.
    """
    signals = rng.normal(size=(len(labels), CHANNEL_COUNT, LENGTH))
    log_gains = sensor_std * rng.normal(size=CHANNEL_COUNT) + 0.08 * rng.normal(size=signals.shape[:2])
    if cue == "channel_amplitudes":
        patterns = np.random.default_rng(0).normal(size=(CLASS_COUNT, CHANNEL_COUNT))
        log_gains += 0.25 * patterns[labels] + 0.25 * labels[:, None]
    elif cue == "amplitude":
        log_gains += 0.3 * labels[:, None]
    elif cue == "level":
        signals += 0.3 * labels[:, None, None]
    else:
        poles = np.linspace(-0.7, 0.7, CLASS_COUNT)[labels]
        signals = np.stack([lfilter([1], [1, -pole], row) for pole, row in zip(poles, signals, strict=True)])
        signals /= signals.std(2, keepdims=True)
    return (signals * np.exp(log_gains)[:, :, None]).astype(np.float32)
