"""An offline task: handwritten numbers 00 to 99 on plain paper, and five of them on ruled paper.

The digits are scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits data (Alpaydin and
Kaynak). The ruled lines are synthetic.
"""

from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits

TARGET_NUMBERS = (26, 35, 47, 60, 72)
SOURCE_DIGIT_COUNT = 1200  # The target is built from the remaining digits.
LINE_INTENSITY = 0.35


class NumberImages(NamedTuple):
    images: np.ndarray  # [rows, 1, 8, 16], from 0 to 1
    labels: np.ndarray  # [rows]


def build_demo_domains() -> tuple[NumberImages, NumberImages]:
    """Returns the source and the target, which share no digit image."""
    digits = load_digits()
    rng = np.random.default_rng(0)

    def render_numbers(numbers: np.ndarray, indices: np.ndarray) -> NumberImages:
        indices_by_digit = [indices[digits.target[indices] == digit] for digit in range(10)]
        digit_pairs = [
            [digits.images[rng.choice(indices_by_digit[d])] for d in divmod(number, 10)] for number in numbers
        ]
        return NumberImages(np.array([[np.hstack(pair) / 16] for pair in digit_pairs], np.float32), numbers)

    source_indices, target_indices = np.split(np.arange(len(digits.target)), [SOURCE_DIGIT_COUNT])
    source = render_numbers(np.arange(100).repeat(30), source_indices)
    target = render_numbers(np.repeat(TARGET_NUMBERS, 60), target_indices)
    target.images[:] *= 1 - LINE_INTENSITY
    target.images[:, :, 1::3] += LINE_INTENSITY
    return source, target
