"""The options of the readers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pda_fast.data.dataset import DatasetInputs


@dataclass(frozen=True)
class ExpectedFeatures:
    """The features of the source or the model, which a later input must match. Empty for images."""

    columns: Sequence[str] = ()
    shape: Sequence[int] = ()  # The shape of one row.
    categorical: Sequence[int] = ()  # The indices of the categorical columns.
    source_features: np.ndarray | None = None  # [n, *shape]; None when only a model is available.
    excluded_columns: Collection[str] = ()  # The titles that were already reported for the source.

    @classmethod
    def from_source(cls, source: DatasetInputs) -> "ExpectedFeatures":
        """Returns the features of `source`, before encoding."""
        categorical = [index for index, names in enumerate(source.categories) if names is not None]
        return cls(source.columns, source.row_shape, categorical, source.features, source.excluded_columns)

    @property
    def width(self) -> int | None:
        """The column count, or None unless the features are a matrix."""
        return self.shape[0] if len(self.shape) == 1 else None


@dataclass(frozen=True)
class ReadOptions:
    """A column is selected by name or by index from 0. In a file of arrays, a name selects an array."""

    label_column: str | None = None
    id_column: str | None = None
    feature_columns: Sequence[str] = ()  # These columns are data, even if they resemble ids or labels.
    ignored_columns: Sequence[str] = ()
    header: bool | None = None  # Whether an ambiguous first row is a header.
    root: Path | None = None  # The base directory of listed image paths.
    skip_broken: bool = False
    force_eager: bool = False  # See `DatasetInputs.force_eager`.
    is_source: bool = True
    expected: ExpectedFeatures | None = None  # None when reading the first source.
    is_features_only: bool = False  # True for a data frame, whose labels are passed separately.


def parse_column_index(selector: str | None, column_count: int) -> int | None:
    """Returns the index parsed from `selector`, or None if it is out of range. -1 is the last column."""
    if selector and selector.removeprefix("-").isdecimal() and -column_count <= int(selector) < column_count:
        return int(selector) % column_count
    return None
