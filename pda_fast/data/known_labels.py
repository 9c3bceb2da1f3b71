"""Convert the estimator's `known_labels` to `TargetAnnotations`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from pda_fast.data.annotations import TargetAnnotations


def align_series(series: Any, target_index: Any) -> dict[int, Any]:
    """Returns the labels in `series` by row number. Without a `target_index`, its index holds row numbers."""
    if series.ndim != 1:
        raise ValueError("known_labels is a DataFrame; pass its column of labels.")
    if target_index is not None and series.index.equals(target_index):
        return dict(series.reset_index(drop=True).dropna().items())
    series = series.dropna()
    if series.index.has_duplicates:
        duplicate_key = series.index[series.index.duplicated()].tolist()[0]
        raise ValueError(f"known_labels has the index value {duplicate_key!r} more than once; keep one.")
    if target_index is None:
        return dict(series.items())
    labels_by_row = {}
    for key, label in series.items():
        rows, _ = target_index.get_indexer_non_unique([key])
        if len(rows) > 1 or rows[0] < 0:
            raise ValueError(
                f"known_labels has the index value {key!r}, which {np.sum(rows >= 0)} rows of the target "
                "have. Give both a unique index, or pass a dict by row number."
            )
        labels_by_row[int(rows[0])] = label
    return labels_by_row


def encode_known_labels(
    known_labels: Mapping[int, Any] | None, source_classes: np.ndarray, target: np.ndarray | None
) -> tuple[TargetAnnotations | None, np.ndarray]:
    """Returns the annotations, and the classes that their labels index: the source's, then any new ones."""
    if known_labels is not None and not hasattr(known_labels, "items"):
        raise ValueError("known_labels must map row numbers of the target to labels, as in {3: 'mug'}.")
    if known_labels is None or not (labels_by_row := dict(known_labels.items())):
        return None, source_classes
    row_count = 0 if target is None else len(target)
    for row, label in labels_by_row.items():
        if not (isinstance(row, Integral) and 0 <= int(row) < row_count):
            raise ValueError(
                f"known_labels has the row {row!r}, but the target's {row_count} rows count from 0."
            )
        is_missing = label is None or label != label or label == ""
        # Concatenating text and numbers would convert every class to text.
        if is_missing or isinstance(label, str | bytes) != (source_classes.dtype.kind in "US"):
            raise ValueError(
                f"known_labels has the label {label!r}, but y has labels like {source_classes[0].item()!r}."
            )
    assert target is not None
    rows = np.array(sorted(labels_by_row), np.int64)
    labels = np.array([labels_by_row[row] for row in rows])
    if labels.dtype.kind == "f" and (labels == labels.astype(source_classes.dtype)).all():
        labels = labels.astype(source_classes.dtype)  # pandas stores integers with missing values as floats.
    classes = np.concatenate([source_classes, np.setdiff1d(labels, source_classes)])
    sort_order = classes.argsort()
    return TargetAnnotations(
        target[rows], sort_order[np.searchsorted(classes, labels, sorter=sort_order)], rows
    ), classes
