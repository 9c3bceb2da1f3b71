"""Converts pandas and polars data frames as the readers convert table files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pda_fast.data.column_names import normalize_column_name
from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.mapped_array import take_rows
from pda_fast.data.readers.options import ExpectedFeatures, ReadOptions
from pda_fast.data.validation import densify


def is_data_frame(value: Any) -> bool:
    """Whether `value` is a data frame whose columns can be matched by name, ignoring case."""
    if not hasattr(value, "columns") or not hasattr(value, "dtypes"):
        return False
    return len({normalize_column_name(str(name)) for name in value.columns}) == len(value.columns)


def read_data_frame(
    name: str,
    frame: Any,
    *,
    labels: Sequence[str] | None = None,
    expected: ExpectedFeatures | None = None,
    column_names: Sequence[str] = (),
) -> Dataset:
    """Returns the features of `frame`. `name` identifies it in error messages.

    For a source, pass its `labels`, to detect columns that duplicate the label. For any other input, pass the
    `expected` features; it may then also be a 2-D array, whose columns are `column_names`.
    """
    path = Path(name)
    if expected and (features := _extract_numeric_features(frame, expected, column_names)) is not None:
        items = list(map(str, range(len(features))))
        inputs = DatasetInputs(path, "features", items, features=features, columns=expected.columns)
        return Dataset(replace(inputs, categories=[None] * len(expected.columns)), [None] * len(items))
    # Imported here, so that fitting on arrays does not import pyarrow.
    from pda_fast.data.readers.table_dataset import build_table_dataset, report_errors
    from pda_fast.data.readers.typed_tables import convert_array, convert_data_frame

    with report_errors(path):
        if hasattr(frame, "columns"):
            table = convert_data_frame(frame)
        else:
            array = densify(name, frame) if hasattr(frame, "toarray") else frame
            table = convert_array(np.asarray(array, getattr(array, "dtype", object)), column_names)
        return build_table_dataset(path, table, ReadOptions(expected=expected, is_features_only=True), labels)


def _extract_numeric_features(
    frame: Any, expected: ExpectedFeatures, column_names: Sequence[str]
) -> np.ndarray | None:
    """Returns float32 [n, D] if `frame` is numeric with exactly the `expected` columns, and otherwise None.

    Converting column by column would add 0.25 s to every prediction on 2,048 columns.
    """
    names = list(map(str, getattr(frame, "columns", column_names)))
    if expected.categorical or names != list(expected.columns):
        return None
    values = np.asarray(frame)
    if values.dtype.kind not in "biuf" or values.shape[1:] != (len(names),) or not values.size:
        return None
    features = take_rows(values, slice(None))
    return None if np.isinf(features).any() else features
