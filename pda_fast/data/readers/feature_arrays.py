"""Builds a dataset from named arrays: features, and optionally labels, classes and ids."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.mapped_array import iter_chunks
from pda_fast.data.readers.options import ReadOptions, parse_column_index
from pda_fast.data.validation import check_shape

LABEL_ALIASES = ("label", "y", "gnd", "targets", "target")
CLASS_ARRAYS = ("classes", "class_names")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ArrayFile:
    """An open file of named arrays, which are loaded on demand."""

    shapes: Mapping[str, Sequence[int]]
    load_array: Callable[[str], np.ndarray]
    is_matlab: bool = False  # MATLAB indexes from 1, and often stores one sample per column.
    minus_one_is_unlabeled: bool = False
    unreadable: Mapping[str, str] = field(default_factory=dict)  # Variables not in `shapes`, with the cause.

    def find_name(self, *candidates: str | None) -> str | None:
        """Returns the name of the first of `candidates` that is in the file, ignoring case."""
        names = [*self.shapes, *self.unreadable]
        name_by_key = {name.casefold(): name for name in reversed(names)}
        for candidate in filter(None, candidates):
            if name := candidate if candidate in names else name_by_key.get(candidate.casefold()):
                return name
        return None


def build_array_dataset(path: Path, file: ArrayFile, options: ReadOptions) -> Dataset:
    """Selects the arrays of `file` by name. `path` is the location of `file`."""
    label_aliases = [name for name in map(file.find_name, LABEL_ALIASES) if name]
    label_aliases.sort(key=lambda name: name in file.unreadable)
    label_name = file.find_name(
        options.label_column,
        "labels",
        *(name for name in label_aliases if not _is_matrix(file.shapes.get(name, ()))),
    )
    id_name = file.find_name(options.id_column) or _find_optional_array(path, file, "ids")
    class_name = _find_optional_array(path, file, *CLASS_ARRAYS)
    if len(selected_names := set(filter(None, map(file.find_name, options.feature_columns)))) > 1:
        raise ValueError(
            f"`feature_columns` names the arrays {sorted(selected_names)}; save one domain per file."
        )
    feature_name = file.find_name(*options.feature_columns, "features") or _find_feature_array(
        file, {label_name, id_name, class_name}
    )
    for name in filter(None, (feature_name, label_name, id_name)):
        if name in file.unreadable:
            raise ValueError(file.unreadable[name])
    features = file.load_array(feature_name)
    labels = file.load_array(label_name) if label_name else None
    if file.is_matlab and features.ndim == 2 and _is_transposed(features, labels, options):
        features = features.T
    features = validate_features(features, f"array {feature_name!r}")
    if labels is None:
        features, labels = _split_label_column(features, options)
    row_count = len(features)
    classes = format_values(_validate_vector(file.load_array(class_name), class_name)) if class_name else []
    ids = _validate_vector(file.load_array(id_name), id_name, row_count) if id_name else np.arange(row_count)
    inputs = DatasetInputs(path, "features", format_values(ids), features=features)
    if labels is None:
        return Dataset(inputs, [None] * row_count, classes)
    labels = _validate_vector(labels, label_name or "labels", row_count)
    are_indices = bool(classes) and labels.dtype.kind in "iuf"
    if are_indices and file.is_matlab:
        labels = _convert_to_zero_based(labels, len(classes))
    label_texts = [text.strip() for text in format_values(labels)]
    if file.minus_one_is_unlabeled:
        label_texts = ["" if text in ("-1", "-1.0") else text for text in label_texts]
    return Dataset(inputs, decode_labels(label_texts, classes if are_indices else []), classes)


def validate_features(features: np.ndarray, name: str) -> np.ndarray:
    """Checks the dtype, shape and finiteness of `features`. `name` is used in error messages.

    Returns them with a pooled feature map [n, D, 1, 1] squeezed to [n, D].
    """
    if features.ndim == 4 and features.shape[2:] == (1, 1):
        features = features[:, :, 0, 0]
    if features.dtype.kind not in "biuf":
        raise ValueError(f"{name} must contain real numbers, not {features.dtype}.")
    check_shape(name, features.shape)
    invalid_rows = np.concatenate(
        [
            start + np.flatnonzero(~np.isfinite(chunk).reshape(len(chunk), -1).all(1))
            for start, chunk in iter_chunks(features)
        ]
    )
    if len(invalid_rows):
        raise ValueError(
            f"{len(invalid_rows)} rows of {name} contain NaN or infinity, "
            f"first row {invalid_rows[0]} (counting from 0); impute or remove them."
        )
    return features


def decode_labels(texts: Sequence[str], classes: Sequence[str]) -> list[str | None]:
    """Returns a class name for each of `texts`, or None for "". If `classes` is given, `texts` index it."""
    if not classes:
        return [text or None for text in texts]
    names = {"": None, "-1": None} | {str(index): name for index, name in enumerate(classes)}
    if invalid_labels := sorted(set(texts) - names.keys()):
        raise ValueError(
            f"the labels include {invalid_labels[0]}, but must index the {len(classes)} classes from 0, "
            "or be -1 for an unlabeled row."
        )
    return [names[text] for text in texts]


def format_values(values: np.ndarray) -> list[str]:
    """Formats labels or ids [n]. pandas stores nullable integers as floats: 3.0 gives "3", and NaN ""."""
    if values.dtype.kind == "f":
        return ["" if np.isnan(value) else str(value).removesuffix(".0") for value in values]
    return [value.decode() if isinstance(value, bytes) else str(value) for value in values.tolist()]


def _is_matrix(shape: Sequence[int]) -> bool:
    return sum(dimension_size > 1 for dimension_size in shape) > 1


def _find_optional_array(path: Path, file: ArrayFile, *candidates: str) -> str | None:
    name = file.find_name(*candidates)
    if name and name in file.unreadable:
        logger.warning("%s: %s The file is read without it.", path, file.unreadable[name])
        return None
    return name


def _find_feature_array(file: ArrayFile, excluded: Collection[str | None]) -> str:
    shapes = {name: shape for name, shape in file.shapes.items() if name not in excluded}
    candidates = [name for name, shape in shapes.items() if _is_matrix(shape)] or list(shapes)
    if not candidates and file.unreadable:
        raise ValueError(next(iter(file.unreadable.values())))
    if len(candidates) != 1:
        raise ValueError(
            f"no array is named 'features'; the arrays are {list(file.shapes)!s:.500}. "
            "Select the features with `feature_columns`, and the labels with `label_column`."
        )
    return candidates[0]


def _is_transposed(features: np.ndarray, labels: np.ndarray | None, options: ReadOptions) -> bool:
    row_count, column_count = features.shape
    if labels is not None:
        return row_count != labels.size == column_count
    return options.expected is not None and column_count != options.expected.width == row_count


def _split_label_column(features: np.ndarray, options: ReadOptions) -> tuple[np.ndarray, np.ndarray | None]:
    """Removes the column `options.label_column`, unless `features` already has the expected width."""
    index = parse_column_index(options.label_column, features.shape[1]) if features.ndim == 2 else None
    if index is None or (options.expected and options.expected.width != features.shape[1] - 1):
        return features, None
    labels = np.array(features[:, index])
    if features.shape[1] == 1 or (labels.astype(float) % 1).any():
        raise ValueError(
            f"column {index} contains measurements, not labels. "
            "`label_column` counts from 0, and -1 is the last column."
        )
    return np.delete(features, index, 1), labels


def _convert_to_zero_based(labels: np.ndarray, class_count: int) -> np.ndarray:
    if not (labels > 0).any() or (labels == 0).any():
        return labels
    if (labels == class_count).any():
        return np.where(labels > 0, labels - 1, labels)
    raise ValueError(
        f"the labels could index the {class_count} classes from 0 or from 1; save class names as the labels."
    )


def _validate_vector(array: np.ndarray, name: str, length: int | None = None) -> np.ndarray:
    expected_length = array.size if length is None else length
    if array.shape not in {(expected_length,), (expected_length, 1), (1, expected_length)}:
        raise ValueError(
            f"array {name!r} has shape {list(array.shape)}; it must have shape [{expected_length}]."
        )
    return array.reshape(-1)
