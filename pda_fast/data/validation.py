"""Shape and size limits of feature arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pda_fast.exceptions import InputError

MAX_UNPACKED_BYTES = 8 * 2**30  # The size limit of one array or file that cannot be memory-mapped.
MAX_VALUES_PER_ROW = 2**20


def check_unpacked_size(name: str, shape: Sequence[int], item_bytes: int = 4) -> None:
    """Raises `InputError` if the array `name` exceeds `MAX_UNPACKED_BYTES`.

    Call it before allocating: a small compressed or sparse file can declare a huge `shape`.
    """
    if (byte_count := math.prod(shape) * item_bytes) > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{name} unpacks to {byte_count / 2**30:,.0f} GiB, over the limit of "
            f"{MAX_UNPACKED_BYTES // 2**30}. "
            "Use fewer rows or columns. A file from numpy.savez, not savez_compressed, has no limit."
        )


def densify(name: str, matrix: Any) -> np.ndarray:
    """Converts a scipy sparse `matrix` to float32, and returns an ndarray unchanged. `name` is for errors."""
    if isinstance(matrix, np.ndarray):
        return matrix
    check_unpacked_size(name, matrix.shape)
    return matrix.astype(np.float32).toarray()


def check_shape(name: str, shape: Sequence[int]) -> None:
    """Raises `ValueError` unless the array `name` has the `shape` of features, signals or images."""
    if not 2 <= len(shape) <= 4 or 0 in shape:
        raise ValueError(
            f"{name} must have the shape [rows, columns], [rows, channels, length] or "
            f"[rows, channels, height, width], not {list(shape)}."
        )
    if len(shape) == 4 and shape[1] == shape[2] > 4 and shape[3] in (1, 3):
        raise ValueError(
            f"{name} has shape {list(shape)}, with the channels last; use .transpose(0, 3, 1, 2)."
        )
    if (values_per_row := math.prod(shape[1:])) > MAX_VALUES_PER_ROW:
        raise ValueError(
            f"A row of {name} has {values_per_row:,} values; the limit is {MAX_VALUES_PER_ROW:,}."
        )


def describe_shape(row_shape: Sequence[int]) -> str:
    """Formats the shape of one row for a message."""
    return f"{row_shape[0]} columns" if len(row_shape) == 1 else f"rows of shape {list(row_shape)}"
