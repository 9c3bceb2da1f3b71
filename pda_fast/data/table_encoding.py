"""Imputation and one-hot encoding of a table's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.mapped_array import CHUNK_BYTES, create_scratch_matrix, iter_chunks
from pda_fast.data.pairing import recode_categories
from pda_fast.data.validation import check_shape
from pda_fast.exceptions import InputError

MAX_CATEGORIES = 100  # The limit per column. Less frequent categories are encoded as unknown.
MEDIAN_SAMPLE_CELLS = 2**20  # Columns without missing values in the source are sampled to about this size.
MIN_MEDIAN_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class TableEncoding:
    """The fitted parameters, with one entry per column. They are stored as JSON."""

    categories: Sequence[Sequence[str] | None]  # None for a numeric column.
    fill_values: Sequence[float | None]  # The source's median; None for a categorical column.

    @property
    def categorical_indices(self) -> list[int]:
        return [index for index, names in enumerate(self.categories) if names is not None]


class TableEncoder(nn.Module):
    """Applies a `TableEncoding` as scikit-learn's `SimpleImputer` and `OneHotEncoder` do, in torch.

    A missing, unknown or infrequent category gives zero in all of its column's indicators.
    """

    input_indices: Tensor
    category_codes: Tensor
    fill_values: Tensor

    def __init__(self, encoding: TableEncoding) -> None:
        super().__init__()
        self.encoding = encoding
        outputs = [
            (index, code)
            for index, names in enumerate(encoding.categories)
            for code in ([-1] if names is None else range(len(names)))
        ]
        # The buffers hold each output's input column, category code (-1 if numeric) and imputed value.
        buffers = {
            "input_indices": torch.tensor([index for index, _ in outputs]),
            "category_codes": torch.tensor([code for _, code in outputs], dtype=torch.float32),
            "fill_values": torch.tensor(
                [encoding.fill_values[index] or 0.0 for index, _ in outputs], dtype=torch.float32
            ),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Maps `inputs` [n, columns] of numbers, category indices and NaN to features [n, D]."""
        values = inputs.index_select(1, self.input_indices)
        imputed_values = torch.where(values.isnan(), self.fill_values, values)
        return torch.where(
            self.category_codes < 0, imputed_values, (values == self.category_codes).to(imputed_values.dtype)
        )


def fit_table_encoding(source: DatasetInputs) -> TableEncoding:
    """Computes the medians of the numeric columns of `source`, and the categories of the others."""
    from sklearn.impute import SimpleImputer  # scikit-learn is slow to import.
    from sklearn.preprocessing import OneHotEncoder

    features = source.features
    assert features is not None
    source_categories = source.categories or [None] * features.shape[1]
    is_numeric = np.array([names is None for names in source_categories])
    is_incomplete = np.any([np.isnan(chunk).any(0) for _, chunk in iter_chunks(features)], 0)
    medians = np.zeros(len(is_numeric))
    stride = max(1, min(features.size // MEDIAN_SAMPLE_CELLS, len(features) // MIN_MEDIAN_SAMPLE_ROWS))
    for mask, rows in ((is_incomplete, features), (~is_incomplete, features[::stride])):
        if (mask := mask & is_numeric).any():
            imputer = SimpleImputer(strategy="median", keep_empty_features=True, copy=False)
            medians[mask] = imputer.fit(rows[:, mask].astype(np.float64)).statistics_
    categories: list[list[str] | None] = [None] * len(is_numeric)
    for index, names in enumerate(source_categories):
        if names is not None:
            codes = features[:, index]
            # `max_categories` includes the one that pools the infrequent categories.
            encoder = OneHotEncoder(max_categories=MAX_CATEGORIES + 1).fit(codes[~np.isnan(codes), None])
            (infrequent_codes,) = encoder.infrequent_categories_
            frequent_codes = np.setdiff1d(
                encoder.categories_[0], () if infrequent_codes is None else infrequent_codes
            )
            categories[index] = [names[int(code)] for code in frequent_codes]
    fill_values = [
        None if names else median for names, median in zip(categories, medians.tolist(), strict=True)
    ]
    return TableEncoding(categories, fill_values)


def encode_table(dataset: Dataset, encoding: TableEncoding | None) -> Dataset:
    """Returns `dataset` with the features [n, D] of the network input.

    An indicator is named column=category. Without an `encoding`, missing values raise `InputError`.
    """
    inputs = dataset.inputs
    if encoding is None:
        if inputs.categories and inputs.features is not None and np.isnan(inputs.features).any():
            raise InputError(
                f"{inputs.path} has missing values, and the model stores no values to impute. "
                "Fill them in, or train the model again on a table."
            )
        return dataset
    features = recode_categories(inputs, encoding.categories)
    if not encoding.categorical_indices and not any(
        np.isnan(chunk).any() for _, chunk in iter_chunks(features)
    ):
        return replace(dataset, inputs=replace(inputs, categories=()))
    encoder = TableEncoder(encoding)
    shape = (len(features), len(encoder.input_indices))
    check_shape(f"the encoded {inputs.path}", shape)
    encoded_features = create_scratch_matrix(*shape)
    chunk_rows = max(1, CHUNK_BYTES // (4 * shape[1]))
    for start_row in range(0, len(features), chunk_rows):
        rows = slice(start_row, start_row + chunk_rows)
        encoded_features[rows] = encoder(torch.tensor(features[rows], dtype=torch.float32)).numpy()
    columns = [
        name
        for column, names in zip(inputs.columns, encoding.categories, strict=False)
        for name in ([column] if names is None else [f"{column}={category}" for category in names])
    ]
    return replace(dataset, inputs=replace(inputs, features=encoded_features, columns=columns, categories=()))
