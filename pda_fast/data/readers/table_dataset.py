"""Builds a dataset of images or features from a table, whichever format it was loaded from."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import compute

from pda_fast.data.column_names import is_class_name, normalize_column_name
from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import encode_file_name
from pda_fast.data.numbers import VECTOR_SYMBOLS, detect_decimal_mark
from pda_fast.data.readers.feature_arrays import decode_labels, validate_features
from pda_fast.data.readers.image_directory import IMAGE_SUFFIXES, is_image_name
from pda_fast.data.readers.image_paths import (
    PathResolver,
    can_skip_missing,
    describe_search_path,
    select_resolver,
)
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.readers.table import SAMPLE_SIZE, Column, ColumnType, Table
from pda_fast.data.readers.table_layout import (
    IGNORED,
    SECOND_LABEL,
    TableLayout,
    infer_layout,
    is_row_counter,
)
from pda_fast.data.validation import check_shape
from pda_fast.exceptions import MAX_LISTED, InputError, format_list

MIN_ROWS_PER_CLASS = 3  # With fewer rows, any column of measurements maps one to one onto the labels.
MAX_PREVIEW_COLUMNS = 30
LABEL_COPY = "copy of the label"
BLOCK_CELLS = 2**20  # Bounds the strings held at once for a column of vectors.

logger = logging.getLogger(__name__)


def read_table(path: Path, options: ReadOptions, load_table: Callable[[Path, ReadOptions], Table]) -> Dataset:
    """Reads the file at `path` with `load_table`, and reports any failure as an `InputError`."""
    with report_errors(path):
        dataset = build_table_dataset(path, load_table(path, options), options)
    excluded_columns = dataset.inputs.excluded_columns if dataset.inputs.features is not None else {}
    # Do not warn about id columns, `ignored_columns`, or columns already reported for the source.
    reported_titles = options.expected.excluded_columns if options.expected else ()
    suppressed_keys = set(
        map(normalize_column_name, ("id", "item", options.id_column or "", *reported_titles))
    )
    warning_lines = [
        f"{title}: {reason}"
        for title, reason in excluded_columns.items()
        if reason != IGNORED and normalize_column_name(title) not in suppressed_keys
    ]
    if warning_lines:
        logger.warning(
            "%s: these columns are not used (`feature_columns` NAME uses one):%s",
            path,
            format_list(warning_lines),
        )
    return dataset


@contextmanager
def report_errors(path: Path) -> Iterator[None]:
    """Converts errors from parsing the table at `path` to `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except (ValueError, OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: {error}") from error


def build_table_dataset(
    path: Path, table: Table, options: ReadOptions, labels: Sequence[str | None] | None = None
) -> Dataset:
    """Converts `table`, which was loaded from `path`. `labels`, one per row, replace its label column.

    Scalar features are float32 [n, columns], with NaN for a missing value, and an index into
    `inputs.categories` in a categorical column.
    """

    def contains_image_names(column: Column) -> bool:
        resolver = select_resolver(path, options, column.sample, _find_image)
        return any(_find_image(name, resolver) for name in column.sample)

    layout = infer_layout(table, options, contains_image_names)
    classes = list(table.class_names.get(layout.label.title or "", ())) if layout.label else []
    if labels is None:
        labels = _read_labels(table, layout.label, classes) if layout.label else [None] * table.row_count
    item_column = layout.id or layout.path
    items = item_column.format_cells() if item_column else list(map(str, range(table.row_count)))
    inputs = DatasetInputs(path, "features", items)
    if layout.path:
        inputs = replace(inputs, kind="list", files=_resolve_images(path, table, layout.path, options))
    elif layout.vector:
        inputs = replace(inputs, features=_read_vectors(table, layout.vector))
    else:
        _check_no_footer(table, layout, labels[-1])
        if options.expected is None:
            layout = _exclude_label_copies(layout, labels)
            _warn_consecutive_features(path, layout)
        features, categories = _read_features(table, layout)
        names = [column.title for column in layout.features if column.title is not None]
        inputs = replace(inputs, features=features, columns=names, categories=categories)
    if not options.is_source and not layout.path:
        inputs = replace(inputs, preview=_build_preview(table, layout))
    excluded_columns = sorted(layout.excluded.items(), key=lambda entry: entry[0].index)
    exclusion_reasons = {column.title or str(column): reason for column, reason in excluded_columns}
    return Dataset(
        replace(inputs, excluded_columns=exclusion_reasons), labels, classes if not layout.path else ()
    )


def _build_preview(table: Table, layout: TableLayout) -> pa.Table | None:
    """Returns up to `MAX_PREVIEW_COLUMNS` columns for annotation, with the text columns first."""
    columns = [
        column
        for column in table.columns
        if column not in (layout.label, layout.id, layout.vector)
        and layout.excluded.get(column) not in (IGNORED, SECOND_LABEL)
        and not pa.types.is_nested(column.values.type)
        and column.type is not ColumnType.BINARY
    ]
    columns.sort(key=lambda column: column.type is not ColumnType.TEXT)
    arrays = {column.title or str(column): column.values for column in columns[:MAX_PREVIEW_COLUMNS]}
    return pa.table(arrays) if arrays else None


def _read_labels(table: Table, column: Column, classes: Sequence[str]) -> list[str | None]:
    texts = column.format_labels()
    for text in dict.fromkeys(texts):
        if column.is_list or (text.startswith("[") and text.endswith("]") and "," in text):
            raise ValueError(f"the label {text!r:.60} in {column} is a list; each item takes one label.")
        if "\n" in text:
            raise ValueError(
                f"the label on {table.locate_row(texts.index(text))} contains a line break; remove it, "
                "or close the quote that precedes it."
            )
    return decode_labels(texts, classes)


def _resolve_images(path: Path, table: Table, column: Column, options: ReadOptions) -> list[str]:
    names = column.format_cells()
    resolver = select_resolver(path, options, names, _find_image)
    files = [_find_image(name, resolver) for name in names]
    missing_rows = [row for row, file in enumerate(files) if not file]
    search_path = describe_search_path(path, options)
    if len(missing_rows) == len(names) and not any(map(is_image_name, names)):
        raise ValueError(f"there are no numeric features, and {column} names no images. {search_path}")
    if missing_rows and not can_skip_missing(len(missing_rows), len(names), options):
        error_lines = [f"{table.locate_row(row)}: {names[row]!r:.200}" for row in missing_rows[:MAX_LISTED]]
        raise ValueError(
            f"{len(missing_rows)} listed files do not exist:{format_list(error_lines)}\n{search_path}"
        )
    return [
        file or os.path.join(resolver.directory, encode_file_name(name))
        for file, name in zip(files, names, strict=True)
    ]


def _find_image(name: str, resolver: PathResolver) -> str | None:
    if (file := resolver.find_file(name)) or is_image_name(name):
        return file
    # Tables often omit the suffix. Each attempt is a system call, so the common suffixes come first.
    for suffixes in ((".jpg", ".png", ".jpeg"), IMAGE_SUFFIXES, map(str.upper, IMAGE_SUFFIXES)):
        if files := [file for suffix in suffixes if (file := resolver.find_file(name + suffix))]:
            return files[0] if len(files) == 1 else None
    return None


def _read_vectors(table: Table, column: Column) -> np.ndarray:
    """Returns float32 [n, length], or [n, *shape] for nested lists."""
    if not column.is_list:
        return validate_features(np.concatenate(list(_parse_vectors(table, column))), str(column))
    values = column.values
    shape = [table.row_count]
    while hasattr(values.type, "value_type"):
        lengths = compute.unique(compute.list_value_length(values)).to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            raise ValueError(f"the vectors in {column} differ in length, or some are missing.")
        values = compute.list_flatten(values)
        shape += lengths
    return validate_features(values.cast(pa.float32(), safe=False).to_numpy().reshape(shape), str(column))


def _parse_vectors(table: Table, column: Column) -> Iterator[np.ndarray]:
    vector_length = column.vector_length
    block_rows = max(1, BLOCK_CELLS // vector_length)
    for start_row in range(0, table.row_count, block_rows):
        cells = texts = column.values[start_row : start_row + block_rows]
        for symbol in VECTOR_SYMBOLS:
            texts = compute.replace_substring(texts, symbol, " ")
        vectors = compute.ascii_split_whitespace(compute.ascii_trim_whitespace(texts.fill_null("")))
        if len(
            invalid_rows := np.flatnonzero(compute.list_value_length(vectors).to_numpy() != vector_length)
        ):
            row = int(invalid_rows[0])
            raise ValueError(
                f"{table.locate_row(start_row + row)}, {column}: expected a vector of {vector_length} "
                f"numbers, got {cells[row].as_py()!r:.60}."
            )
        yield Column(None, 0, compute.list_flatten(vectors)).parse_numbers(".").reshape(-1, vector_length)


def _read_features(table: Table, layout: TableLayout) -> tuple[np.ndarray, list[list[str] | None]]:
    """Returns the features [n, columns], and each column's categories, or None if it is numeric."""
    numeric_columns = [column for column in layout.features if column not in layout.categorical]
    decimal_mark = _detect_table_decimal_mark(numeric_columns, table.delimiter)
    vectors = []
    categories: list[list[str] | None] = []
    invalid_cells = []
    for column in layout.features:
        names = None
        if column in layout.categorical:
            values, names = column.encode_categories()
        elif column.decimal_mark == decimal_mark:
            values = column.numbers
        else:
            values = column.parse_numbers(decimal_mark)
        invalid_cells += [(row, column) for row in np.flatnonzero(np.isinf(values))[:MAX_LISTED].tolist()]
        vectors.append(values)
        categories.append(names)
    if invalid_cells:
        cells = [
            f"{table.locate_row(row)}, {column}: {str(column.values[row].as_py())!r:.60}"
            for row, column in invalid_cells[:MAX_LISTED]
        ]
        raise ValueError(
            f"these cells are not finite numbers with {decimal_mark!r} as the decimal mark; "
            f"correct or clear them, or exclude the column with `ignored_columns`:{format_list(cells)}"
        )
    check_shape("the table", (table.row_count, len(vectors)))
    return np.ascontiguousarray(np.stack(vectors).T), categories


def _detect_table_decimal_mark(columns: Sequence[Column], delimiter: str) -> str:
    columns = [column for column in columns if column.is_string]
    # Without commas, only a semicolon-delimited file can have a point that is a thousands separator.
    pattern = "[.,]" if delimiter == ";" else ","
    if not any(
        _filter_cells(column, pattern) for column in columns if delimiter == ";" or _has_comma(column)
    ):
        return "."
    cells = (cell.as_py().strip() for column in columns for cell in _filter_cells(column, "[.,]"))
    return detect_decimal_mark(cells, delimiter)


def _filter_cells(column: Column, pattern: str) -> pa.ChunkedArray:
    return column.values.filter(compute.match_substring_regex(column.values, pattern))


def _has_comma(column: Column) -> bool:
    return bool(compute.any(compute.match_substring(column.values, ",")).as_py())


def _check_no_footer(table: Table, layout: TableLayout, last_label: str | None) -> None:
    """Raises `ValueError` if the last row is an unlabeled total or footer instead of data."""
    if last_label is not None or table.row_count < 2:
        return
    first_cell, *other_cells = (
        Column(None, 0, column.values[-1:], column.null_text).format_cells()[0] for column in table.columns
    )
    id_cell = [first_cell, *other_cells][layout.id.index] if layout.id else ""
    names = {cell.casefold().removeprefix("grand ").rstrip(":") for cell in (first_cell, id_cell)}
    is_note = " " in first_cell and len(other_cells) > 1 and not any(other_cells)
    if is_note or names & {"total", "totals", "sum", "mean", "average"}:
        raise ValueError(
            f"the last row, {id_cell or first_cell!r:.60}, looks like a spreadsheet's sum or a footer; "
            "remove or rename it."
        )


def _warn_consecutive_features(path: Path, layout: TableLayout) -> None:
    for column in layout.features:
        if column not in layout.forced and is_row_counter(column):
            logger.warning(
                "%s: %s contains consecutive integers, and is used as a feature. If it is an id, "
                "pass `id_column` %s.",
                *(path, column, column.selector),
            )


def _exclude_label_copies(layout: TableLayout, labels: Sequence[str | None]) -> TableLayout:
    """Excludes features that map one to one onto the classes, unless no other varies within a class."""
    is_labeled = np.array([label is not None for label in labels])
    encoded_labels = pa.array(labels, pa.string()).drop_null().dictionary_encode()
    class_count = len(encoded_labels.dictionary)
    if class_count < 2 or len(encoded_labels) < MIN_ROWS_PER_CLASS * class_count:
        return layout
    classes = np.asarray(encoded_labels.indices)
    label_copies = []
    has_within_class_variation = False
    for column in layout.features:
        is_categorical = column in layout.categorical
        values = (column.encode_categories()[0] if is_categorical else column.numbers)[is_labeled]
        is_present = np.isfinite(values)
        values = values[is_present]
        column_classes = classes[is_present]
        is_constant_per_class = _has_functional_dependency(column_classes, values)
        has_within_class_variation |= not is_constant_per_class
        # A text column named like `superclass` is also a label if it only merges or splits the classes.
        has_class_title = is_categorical and is_class_name(column.title or "")
        if column in layout.forced or not (is_constant_per_class or has_class_title):
            continue
        determines_class = _has_functional_dependency(
            np.unique(values, return_inverse=True)[1], column_classes
        )
        is_one_to_one = is_constant_per_class and determines_class and len(set(values)) == class_count
        if is_one_to_one or (has_class_title and (is_constant_per_class or determines_class)):
            label_copies.append(column)
    if not label_copies or not has_within_class_variation or len(label_copies) == len(layout.features):
        return layout
    if label_copies[0].title is None:  # The target has no name by which to omit the same column.
        raise ValueError(
            f"{label_copies[0]} repeats the label. Pass `ignored_columns` {label_copies[0].selector}, "
            f"or `feature_columns` {label_copies[0].selector} if it is a measurement."
        )
    features = [column for column in layout.features if column not in label_copies]
    return replace(
        layout, features=features, excluded=layout.excluded | dict.fromkeys(label_copies, LABEL_COPY)
    )


def _has_functional_dependency(indices: np.ndarray, values: np.ndarray) -> bool:
    """Whether equal `indices` [n] always have equal `values` [n]."""
    if len(indices) > SAMPLE_SIZE and not _has_functional_dependency(
        indices[:SAMPLE_SIZE], values[:SAMPLE_SIZE]
    ):
        return False
    value_by_index = np.zeros(indices.max(initial=0) + 1, values.dtype)
    value_by_index[indices] = values
    return np.array_equal(value_by_index[indices], values)
