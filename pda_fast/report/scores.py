"""Compare predictions with target labels. Runs only after training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Score:
    """The field names are keys of `summary.json`."""

    accuracy: float | None  # from 0 to 1, over `scored_rows`
    scored_rows: int
    unlabelled_rows: int
    unknown_class_rows: int  # labeled with a class that the source lacks


def compute_score(predicted: np.ndarray, true_labels: Sequence[str | None], classes: Sequence[str]) -> Score:
    """Returns the accuracy over the rows whose true label is in `classes`.

    `predicted` [rows] holds indices into `classes`. `true_labels` holds class names, or None if unlabeled.
    """
    class_set = set(classes)
    is_correct = [
        classes[index] == label
        for index, label in zip(predicted, true_labels, strict=True)
        if label in class_set
    ]
    unlabeled_count = true_labels.count(None)
    return Score(
        accuracy=sum(is_correct) / len(is_correct) if is_correct else None,
        scored_rows=len(is_correct),
        unlabelled_rows=unlabeled_count,
        unknown_class_rows=len(true_labels) - len(is_correct) - unlabeled_count,
    )
