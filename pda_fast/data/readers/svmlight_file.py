"""Reads sparse features as lines of `label index:value ...`, the format of SVMlight and LIBSVM."""

import io
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.mapped_array import iter_chunks
from pda_fast.data.readers.feature_arrays import format_values, validate_features
from pda_fast.data.readers.options import ExpectedFeatures, ReadOptions
from pda_fast.data.readers.text import read_utf8
from pda_fast.data.validation import MAX_VALUES_PER_ROW, densify
from pda_fast.exceptions import InputError

LINE_PATTERN = re.compile(r"[+-]?[\d.][\d.,e+-]*\s+(qid:\d+\s+)?\d+:\S")
COLUMN_NAME = "index {}"
# A shift by one index is inferred if it reduces the L1 distance between two files' column densities to this
# fraction, and by at least this many entries per row. Sampling noise or label shift does neither.
MAX_SHIFTED_DISTANCE_RATIO = 0.8
MIN_DISTANCE_REDUCTION = 0.5
_BASE_MISMATCH = (
    "this file and the source seem to count their indices differently, one from 0 and one from 1; "
    "write both with the same base, as with sklearn.datasets.dump_svmlight_file(..., zero_based=True)."
)

logger = logging.getLogger(__name__)


def read_svmlight(path: Path, options: ReadOptions) -> Dataset:
    """Reads the file as a dense matrix with the columns of `options.expected`, if given."""
    from sklearn.datasets import load_svmlight_file  # scikit-learn is slow to import.

    content = read_utf8(path).replace(b"\r", b"\n")
    try:
        # With zero_based="auto", each file's base is inferred separately, which can shift one domain.
        matrix, labels = load_svmlight_file(io.BytesIO(content), dtype=np.float32, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} must be svmlight lines of `label index:value ...`, but: {error}") from error
    try:
        indices, column_names = _select_indices(path, matrix, options.expected)
        if unused_count := np.count_nonzero(~np.isin(np.unique(matrix.indices), indices)):
            logger.warning(
                "%s: %d of its indices are not in the source, and are not used.", path, unused_count
            )
        matrix.resize(len(labels), max(matrix.shape[1], max(indices) + 1))
        features = validate_features(densify("the matrix", matrix[:, indices]), "the features")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    items = list(map(str, range(len(labels))))
    inputs = DatasetInputs(path, "features", items, features=features, columns=column_names)
    return Dataset(inputs, [label or None for label in format_values(labels)])


def _select_indices(
    path: Path, matrix: Any, expected: ExpectedFeatures | None
) -> tuple[list[int], list[str]]:
    """Returns the indices to use as columns, and their names. The format states neither base nor width."""
    if not matrix.nnz:
        raise ValueError("no line contains an `index:value` pair.")
    min_index = min(1, int(matrix.indices.min()))
    max_index = int(matrix.indices.max())
    if max_index > MAX_VALUES_PER_ROW:
        raise ValueError(f"the largest index is {max_index:,}; the limit is {MAX_VALUES_PER_ROW:,}.")
    if expected is None or expected.width is None:
        indices = list(range(min_index, max_index + 1))
        return indices, list(map(COLUMN_NAME.format, indices))
    if expected.columns and all(re.fullmatch(COLUMN_NAME.format(r"\d+"), name) for name in expected.columns):
        indices = [int(name.split()[-1]) for name in expected.columns]
        _check_index_base(path, matrix, indices, expected.source_features)
        return indices, list(expected.columns)
    if max_index - min_index >= expected.width or (min_index == 1 and max_index < expected.width):
        raise ValueError(
            f"the indices run from {int(matrix.indices.min())} to {max_index}, which does not determine how "
            f"they match the source's {expected.width} columns; save both domains in one format."
        )
    return list(range(min_index, min_index + expected.width)), []


def _check_index_base(path: Path, matrix: Any, indices: list[int], source: np.ndarray | None) -> None:
    """Raises `ValueError` if `matrix` is shifted by one column from `source`, whose columns are `indices`."""
    # `base_difference` is 1 if only this file can be one-based, -1 if only the source can, and otherwise 0.
    base_difference = min(1, int(matrix.indices.min())) - min(indices)
    if base_difference and matrix.indices.max() - max(indices) == base_difference:
        raise ValueError(_BASE_MISMATCH)
    if source is not None:
        column_count = max(matrix.shape[1], max(indices) + 1) + 1
        densities = np.bincount(matrix.indices[matrix.data != 0], minlength=column_count) / matrix.shape[0]
        expected_densities = np.zeros(column_count)
        expected_densities[indices] = sum(
            np.count_nonzero(chunk, 0) for _, chunk in iter_chunks(source)
        ) / len(source)
        distance = np.abs(densities - expected_densities).sum()
        shifts = [
            shift
            for shift, shifted_densities in ((1, densities), (-1, expected_densities))
            if not shifted_densities[0]
        ]
        shifted_distance = min(
            (np.abs(densities - np.roll(expected_densities, shift)).sum() for shift in shifts), default=np.inf
        )
        if _is_significantly_smaller(shifted_distance, distance):
            raise ValueError(_BASE_MISMATCH)
        if _is_significantly_smaller(distance, shifted_distance):
            return
    if base_difference:
        logger.warning(
            "%s: only one of this file and the source uses index 0. Check that both count their indices "
            "from the same base.",
            path,
        )


def _is_significantly_smaller(distance: float, other_distance: float) -> bool:
    return distance <= min(
        MAX_SHIFTED_DISTANCE_RATIO * other_distance, other_distance - MIN_DISTANCE_REDUCTION
    )
