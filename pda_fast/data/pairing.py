"""Aligns the rows and columns of datasets, so that results do not depend on their order in a file."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pda_fast.data.column_names import normalize_column_name
from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.mapped_array import iter_chunks, take_rows
from pda_fast.data.validation import describe_shape
from pda_fast.exceptions import InputError, format_list

logger = logging.getLogger(__name__)


def sort_by_content(dataset: Dataset, use_labels: bool) -> tuple[Dataset, np.ndarray]:
    """Sorts images by digest, so that a directory and a shuffled list of it train identically.

    A lazy dataset is sorted by file name and size instead. With `use_labels`, ties are ordered by label.
    Features keep their order. Also returns the row indices [n] into the result that restore the input's.
    """
    inputs = dataset.inputs
    if inputs.features is not None:
        return dataset, np.arange(len(inputs.items))
    row_order = list(range(len(inputs.items)))
    # Stable sorts, least significant key first, need no tuple for each of a million files.
    if use_labels:
        row_order.sort(key=lambda row: dataset.labels[row] or "")
    if inputs.is_lazy:
        row_order.sort(key=inputs.file_stats[:, 0].tolist().__getitem__)
        row_order.sort(key=lambda row: inputs.files[row].rpartition(os.sep)[2])
    else:
        row_order.sort(key=inputs.digests.__getitem__)
    return replace(dataset.select(row_order), declared_classes=dataset.declared_classes), np.argsort(
        row_order
    )


def sort_naturally(columns: Sequence[str]) -> list[str]:
    """Sorts column names, ignoring case and comparing digits by value, so that f2 precedes f10."""

    def get_sort_key(name: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), normalize_column_name(name))

    return sorted(columns, key=get_sort_key)


def select_columns(dataset: Dataset, columns: Sequence[str], owner: str) -> Dataset:
    """Returns `dataset` with the features `columns`, in that order. Errors cite `owner` as their origin.

    If either side has no names, columns match by position.
    """
    inputs = dataset.inputs
    if not columns or not inputs.columns:
        return dataset
    indices = {normalize_column_name(name): index for index, name in enumerate(inputs.columns)}
    if missing_columns := [name for name in columns if normalize_column_name(name) not in indices]:
        raise InputError(
            f"{inputs.path} lacks {len(missing_columns)} columns that {owner} has:"
            f"{format_list(missing_columns)}"
        )
    selected_inputs = _select_column_indices(
        inputs, [indices[normalize_column_name(name)] for name in columns]
    )
    return replace(dataset, inputs=replace(selected_inputs, columns=list(columns)))


def select_common_columns(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Restricts `datasets`, the sources followed by the target, to the features that are usable in all.

    The columns take the order and spelling of the first dataset that names them. The omitted ones are
    added to its `excluded_columns`. Raises `InputError` if a dataset has fewer than half of them.
    """
    all_inputs = [dataset.inputs for dataset in datasets]
    reference = next((inputs for inputs in all_inputs if inputs.columns), all_inputs[0])
    if any(len(inputs.row_shape) != 1 for inputs in all_inputs):
        for inputs in all_inputs:
            check_same_row_shape(inputs, all_inputs[0])
        return list(datasets)
    column_count = reference.row_shape[0]
    are_named = all(inputs.columns for inputs in all_inputs)
    mappings = [_map_columns(inputs, reference, all_inputs[0]) for inputs in all_inputs]
    exclusion_reasons: dict[int, str] = {}
    for inputs, mapping in zip(all_inputs, mappings, strict=True):
        missing_reasons = {
            index: f"not in {inputs.path.name}" for index in range(column_count) if index not in mapping
        }
        if are_named and inputs is not reference and inputs.categories and inputs.features is not None:
            is_empty = np.isnan(inputs.features).all(0)
            missing_reasons |= {
                index: f"empty in {inputs.path.name}" for index in mapping if is_empty[mapping[index]]
            }
        exclusion_reasons = missing_reasons | exclusion_reasons
        if 2 * len(exclusion_reasons) > column_count and inputs.columns:
            raise InputError(
                f"{inputs.path} has only {column_count - len(exclusion_reasons)} of the {column_count} "
                f"feature columns of {reference.path}, and at least half are required. Rename the columns, "
                f"or exclude these with `ignored_columns`:{_format_reasons(reference, exclusion_reasons)}"
            )
    if are_named:
        unusable_reasons = {
            index: reason
            for index in range(column_count)
            if index not in exclusion_reasons
            and (reason := _get_unusable_reason(all_inputs, [mapping[index] for mapping in mappings]))
        }
        exclusion_reasons |= (
            unusable_reasons if len(exclusion_reasons) + len(unusable_reasons) < column_count else {}
        )
    common_indices = [index for index in range(column_count) if index not in exclusion_reasons]
    if exclusion_reasons:
        logger.warning(
            "Using %d of the %d feature columns. These are not usable in both the source and the target:%s",
            *(len(common_indices), column_count, _format_reasons(reference, exclusion_reasons)),
        )
    names = [reference.columns[index] for index in common_indices] if reference.columns else ()
    excluded_columns = {
        _get_title(reference, index): exclusion_reasons[index] for index in sorted(exclusion_reasons)
    }
    aligned_datasets = []
    for dataset, mapping in zip(datasets, mappings, strict=True):
        inputs = _select_column_indices(dataset.inputs, [mapping[index] for index in common_indices])
        inputs = replace(inputs, columns=names if inputs.columns else ())
        if dataset.inputs is reference:
            inputs = replace(inputs, excluded_columns={**inputs.excluded_columns, **excluded_columns})
        aligned_datasets.append(replace(dataset, inputs=inputs))
    return aligned_datasets


def recode_categories(inputs: DatasetInputs, categories: Sequence[Sequence[str] | None]) -> np.ndarray:
    """Returns the features of `inputs`, with each categorical column as indices into its `categories` entry.

    A category that is not listed there, even in another case, becomes NaN.
    """
    features = inputs.features
    assert features is not None
    input_categories = inputs.categories or [None] * len(categories)
    if all(names is None for names in (*input_categories, *categories)):
        return features
    features = features.astype(np.float32)
    for index, (old_names, new_names) in enumerate(zip(input_categories, categories, strict=True)):
        if (old_names is None) != (new_names is None):
            raise InputError(
                f"{inputs.path}: {_get_title(inputs, index)} is categorical in only one of this input and "
                "the source; save both as tables with a header."
            )
        if old_names is not None and new_names is not None:
            codes = np.array([*_match_categories(old_names, new_names), np.nan], np.float32)
            features[:, index] = codes[np.nan_to_num(features[:, index], nan=-1).astype(np.int64)]
    return features


def check_same_row_shape(inputs: DatasetInputs, source: DatasetInputs) -> None:
    """Raises `InputError` unless `inputs` and `source` are both images, or features of one row shape."""
    if bool(inputs.row_shape) != bool(source.row_shape):
        raise InputError(f"{source.path} and {inputs.path} must both be images, or both be features.")
    if inputs.row_shape != source.row_shape:
        raise InputError(
            f"{source.path} has {describe_shape(source.row_shape)} but {inputs.path} has "
            f"{describe_shape(inputs.row_shape)}; compute both with the same preprocessing. "
            "If one column contains labels or ids, name it with `label_column` or `id_column`."
        )


def check_row_shape(inputs: DatasetInputs, expected: Sequence[int]) -> None:
    """Raises `InputError` unless the features of `inputs` have the row shape `expected` by a model."""
    if inputs.row_shape != tuple(expected):
        raise InputError(
            f"{inputs.path} has {describe_shape(inputs.row_shape)} but the model takes "
            f"{describe_shape(expected)}; compute the features in the same way as the source's."
        )


def find_matching_rows(inputs: DatasetInputs, queries: DatasetInputs) -> np.ndarray:
    """Returns, for each row of `queries`, the index of the same image or features in `inputs`, or -1."""
    if inputs.features is None or queries.features is None:
        row_by_digest = {digest: row for row, digest in enumerate(inputs.digests)}
        return np.array([row_by_digest.get(digest, -1) for digest in queries.digests])
    from scipy.spatial import KDTree  # scipy is slow to import, and rarely needed.

    # The tolerance covers spreadsheet rounding, and is at most 1% of each column's standard deviation.
    query_points = _flatten_rows(queries.features.astype(np.float32))
    std = _flatten_rows(next(iter_chunks(inputs.features))[1]).std(0)
    tolerance = np.minimum(1e-4 * np.abs(query_points).max(0), np.where(std > 0, std / 100, np.inf)) + 1e-34
    nearest_rows = np.full(len(query_points), -1)
    min_distances = np.full(len(query_points), np.inf)
    for start, chunk in iter_chunks(inputs.features):
        tree = KDTree(_flatten_rows(chunk) / tolerance)
        distances, rows = tree.query(query_points / tolerance, p=np.inf, distance_upper_bound=1)
        is_nearer = distances < min_distances
        nearest_rows[is_nearer] = start + rows[is_nearer]
        min_distances[is_nearer] = distances[is_nearer]
    return nearest_rows


def find_duplicates(inputs: DatasetInputs, rows: np.ndarray) -> np.ndarray:
    """Returns a mask [n] of the rows of `inputs` whose content equals that of a row indexed by `rows`."""
    if inputs.features is None:
        digests = {inputs.digests[row] for row in rows.tolist()}
        return np.array([digest in digests for digest in inputs.digests])
    row_bytes = {row.tobytes() for row in take_rows(inputs.features, rows)}
    return np.array(
        [row.tobytes() in row_bytes for _, chunk in iter_chunks(inputs.features) for row in chunk]
    )


def _flatten_rows(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1).astype(np.float64)


def _match_categories(names: Sequence[str], reference_names: Sequence[str]) -> list[float]:
    """Returns the index of each of `names` in `reference_names`, or NaN. An exact match takes precedence."""
    index_by_name = {name: index for index, name in enumerate(reference_names)}
    index_by_casefolded_name = {name.casefold(): index for name, index in index_by_name.items()}
    return [index_by_name.get(name, index_by_casefolded_name.get(name.casefold(), np.nan)) for name in names]


def _get_unusable_reason(all_inputs: Sequence[DatasetInputs], indices: Sequence[int]) -> str | None:
    """Returns why a categorical column cannot transfer to the target. `indices` locate it in each input."""
    columns = []
    for inputs, index in zip(all_inputs, indices, strict=True):
        if inputs.features is None or not inputs.categories or (names := inputs.categories[index]) is None:
            return None
        columns.append((names, inputs.features[:, index]))
    *sources, (target_names, target_codes) = columns
    source_names = sorted({name for names, _ in sources for name in names})
    if len(source_names) == 1 and not any(np.isnan(codes).any() for _, codes in sources):
        return "constant text in the source"
    # A column of mostly unseen categories identifies the domain, as a site or subject column does.
    is_unseen = np.isnan(_match_categories(target_names, source_names))
    if is_unseen[target_codes[~np.isnan(target_codes)].astype(np.int64)].mean() > 0.5:
        return "most of the target's categories are not in the source"
    return None


def _map_columns(inputs: DatasetInputs, reference: DatasetInputs, source: DatasetInputs) -> dict[int, int]:
    """Maps column indices of `reference` to column indices of `inputs`, for the shared columns."""
    if inputs.columns:
        indices = {normalize_column_name(name): index for index, name in enumerate(inputs.columns)}
        keys = enumerate(map(normalize_column_name, reference.columns))
        return {index: indices[key] for index, key in keys if key in indices}
    # An array can contain only the numeric columns of a table.
    numeric_indices = [index for index, names in enumerate(reference.categories) if names is None]
    if len(numeric_indices) == inputs.row_shape[0] and not any(inputs.categories):
        return {index: position for position, index in enumerate(numeric_indices)}
    check_same_row_shape(reference if inputs is source else inputs, source)
    check_same_row_shape(inputs, reference)
    return {index: index for index in range(inputs.row_shape[0])}


def _select_column_indices(inputs: DatasetInputs, indices: list[int]) -> DatasetInputs:
    assert inputs.features is not None
    if indices == list(range(inputs.row_shape[0])):
        return inputs
    return replace(
        inputs,
        features=inputs.features.take(indices, 1),
        columns=[inputs.columns[index] for index in indices] if inputs.columns else (),
        categories=[inputs.categories[index] for index in indices] if inputs.categories else (),
    )


def _get_title(inputs: DatasetInputs, index: int) -> str:
    return inputs.columns[index] if inputs.columns else f"feature {index}"


def _format_reasons(inputs: DatasetInputs, reasons: dict[int, str]) -> str:
    return format_list([f"{_get_title(inputs, index)}: {reasons[index]}" for index in sorted(reasons)])
