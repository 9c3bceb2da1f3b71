"""Assigns each column of a table its role: label, id, image path, vector, feature, or excluded."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from pda_fast.data.column_names import (
    LABEL_NAMES,
    PATH_NAMES,
    is_class_name,
    is_counter_name,
    is_entity_name,
    is_id_name,
    is_image_id_name,
    is_label_name,
    normalize_column_name,
    normalize_words,
)
from pda_fast.data.numbers import get_vector_length, is_number
from pda_fast.data.readers.image_directory import is_image_name
from pda_fast.data.readers.options import ExpectedFeatures, ReadOptions
from pda_fast.data.readers.table import QUANTITY, SAMPLE_SIZE, Column, ColumnType, Table, is_measurement

MAX_METADATA_COLUMNS = 8  # Up to this many numeric columns may be metadata of a file.
MIN_ID_ROWS = 8  # Fewer integers are often unique by chance.
MAX_SERIES_ROWS = 200  # Up to this length, unique or consecutive integers can be years or measurements.
MIN_FREE_TEXT_LENGTH = 40
MAX_QUANTITY_CATEGORIES = 10  # Up to this many distinct quantities, such as "36 months", are categories.
_FILE_NAME = re.compile(r"[^@]*\w\.[A-Za-z][A-Za-z0-9]{1,4}")
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])(\d\d?|[A-Za-z]{3})\3(\d{4}|\d\d))([T ,].*)?")

# The reasons for excluding a column, as summary.json reports them.
IGNORED = "ignored on request"
ID = "id"
SECOND_LABEL = "named like a label"
NOT_IN_SOURCE = "not a feature of the source"
TYPE_REASONS = {
    ColumnType.EMPTY: "empty",
    ColumnType.DATE: "dates",
    ColumnType.BINARY: "binary or nested data",
}


@dataclass(frozen=True)
class TableLayout:
    """The roles of a table's columns. The data is in exactly one of `path`, `vector` and `features`."""

    label: Column | None
    id: Column | None
    path: Column | None = None
    vector: Column | None = None
    features: Sequence[Column] = ()
    categorical: frozenset[Column] = frozenset()  # A subset of `features`.
    # `forced` holds the columns in `feature_columns` or among the source's features.
    forced: frozenset[Column] = frozenset()
    excluded: dict[Column, str] = field(default_factory=dict)  # Maps a column to its exclusion reason.


def infer_layout(
    table: Table, options: ReadOptions, contains_image_names: Callable[[Column], bool]
) -> TableLayout:
    """Assigns the roles. `contains_image_names` detects a column of image paths without suffixes."""
    expected_features = options.expected
    is_positional = is_number(options.label_column or "")
    required_selectors = [options.id_column]
    if expected_features is None:  # The same options apply to later tables, which may lack these columns.
        required_selectors += [*options.ignored_columns, *options.feature_columns]
        required_selectors += [options.label_column] if is_positional else []
    for selector in filter(None, required_selectors):
        if table.find_column(selector) is None:
            raise ValueError(f"there is no column {selector!r}; {table.describe_columns()}.")
    ignored_columns = _find_columns(table, options.ignored_columns)
    expected_keys = set(map(normalize_column_name, expected_features.columns if expected_features else ()))
    forced_columns = _find_columns(table, options.feature_columns)
    forced_columns |= {column for column in table.columns if column.key in expected_keys}
    columns = [column for column in table.columns if column not in ignored_columns]
    label = _find_label(table, [column for column in columns if column not in forced_columns], options)
    base_layout = TableLayout(
        label,
        table.find_column(options.id_column),
        forced=forced_columns,
        excluded=dict.fromkeys(ignored_columns, IGNORED),
    )
    layout = _assign_roles(
        table,
        [column for column in columns if column is not label],
        base_layout,
        options,
        contains_image_names,
    )
    if label is None or not is_positional:
        return layout
    # In a target without labels, the index of the source's label column selects a feature.
    if expected_features and (label.type is ColumnType.NUMBER or expected_features.categorical):
        lacks_one_feature = layout.features and len(layout.features) + 1 == expected_features.width
        if label.key in expected_keys or (lacks_one_feature and not (expected_keys and label.title)):
            if label.title is None and _shifts_other_selectors(label, options):
                raise ValueError(
                    "the table has no header and no label column, so the source's column indices do not "
                    "apply to it; add a header to both tables."
                )
            return _assign_roles(
                table, columns, replace(base_layout, label=None), options, contains_image_names
            )
    if label.has_fractions and label.unique_fraction > 0.5:
        raise ValueError(
            f"{label} contains measurements such as {label.sample[0]}, not labels. "
            "`label_column` counts from 0, and -1 is the last column."
        )
    return layout


def is_row_counter(column: Column) -> bool:
    """Whether `column` contains a range of consecutive integers, in any order."""
    if not _has_unique_integers(column):
        return False
    numbers = column.numbers
    rounding_error = np.spacing(np.abs(numbers).max())  # float32 spacing exceeds 1 above 2**24.
    return bool(np.ptp(numbers) <= len(numbers) - 1 + rounding_error)


def _find_columns(table: Table, selectors: Iterable[str]) -> frozenset[Column]:
    return frozenset(filter(None, map(table.find_column, selectors)))


def _find_label(table: Table, candidates: Sequence[Column], options: ReadOptions) -> Column | None:
    if options.label_column:
        return table.find_column(options.label_column)
    if options.is_features_only:
        return None
    column_by_name = {
        normalize_words(column.title): column for column in reversed(candidates) if column.title
    }
    return next((column_by_name[name] for name in LABEL_NAMES if name in column_by_name), None)


def _shifts_other_selectors(label: Column, options: ReadOptions) -> bool:
    """Whether the absence of `label` changes the column that another option's index selects."""
    is_last = options.label_column == "-1"
    selectors = (options.id_column or "", *options.ignored_columns)
    indices = [int(selector) for selector in selectors if selector.removeprefix("-").isdecimal()]
    return any(index < 0 or (index > label.index and not is_last) for index in indices)


def _assign_roles(
    table: Table,
    columns: list[Column],
    layout: TableLayout,
    options: ReadOptions,
    contains_image_names: Callable[[Column], bool],
) -> TableLayout:
    """Completes `layout`, which has the label and the selected columns, with the roles of `columns`."""
    expected_features = options.expected
    selected_id = layout.id
    unforced_columns = [
        column for column in columns if column not in layout.forced and column is not selected_id
    ]
    has_x = any(column.key == "x" for column in columns)
    excluded_columns = {
        column: SECOND_LABEL for column in unforced_columns if _is_second_label(column, has_x)
    }
    id_columns = [column for column in unforced_columns if _is_id(column)]
    excluded_columns |= dict.fromkeys(filter(None, [*id_columns, selected_id]), ID)
    candidates = [column for column in columns if column not in excluded_columns]
    numeric_columns = [column for column in candidates if column.type is ColumnType.NUMBER]
    vector_columns = [column for column in candidates if column.type is ColumnType.VECTOR]
    value_count = len(numeric_columns) + sum(column.vector_length for column in vector_columns)
    image_columns = [
        column
        for column in columns
        if column.is_string and column.type is ColumnType.TEXT and any(map(is_image_name, column.sample))
    ]
    image_columns.sort(key=lambda column: (column not in layout.forced, not _has_path_name(column)))
    id_columns.sort(key=lambda column: (column.key not in ("id", "item"), column.is_index or not column.key))
    id_candidates = (
        column for column in (*id_columns, *image_columns) if column.type is not ColumnType.EMPTY
    )
    id_column = selected_id or next(id_candidates, None)

    expects_images = expected_features is not None and not expected_features.shape
    matched_columns = _match_by_name(candidates, expected_features) if expected_features else {}
    # With more than `MAX_METADATA_COLUMNS` numeric values per row, file names are treated as ids.
    if not matched_columns and not options.is_features_only:
        if image_columns and (
            value_count <= MAX_METADATA_COLUMNS or image_columns[0] in layout.forced or expects_images
        ):
            return _build_image_layout(columns, image_columns[0], layout)
        stem_column = None if value_count else next(filter(_has_path_name, candidates), id_column)
        if stem_column and (
            expects_images or is_image_id_name(stem_column.title or "") or contains_image_names(stem_column)
        ):
            return _build_image_layout(columns, stem_column, layout)

    candidates = [column for column in candidates if column is not id_column]
    layout = replace(layout, id=id_column)
    if matched_columns:
        layout = replace(
            layout,
            features=list(matched_columns),
            categorical=frozenset(filter(matched_columns.get, matched_columns)),
        )
    elif vector := _select_vector(vector_columns, numeric_columns, layout.forced):
        layout = replace(layout, vector=vector)
    elif expected_features:
        layout = _match_by_position(candidates, layout, expected_features)
    else:
        exclusion_reasons = {
            column: _get_exclusion_reason(column, layout.forced, value_count) for column in candidates
        }
        excluded_columns |= {column: reason for column, reason in exclusion_reasons.items() if reason}
        features = [column for column in candidates if column not in excluded_columns]
        categorical_columns = frozenset(column for column in features if column.type is ColumnType.TEXT)
        layout = replace(layout, features=features, categorical=categorical_columns)
        if not options.is_features_only:
            _check_unambiguous(layout, [] if selected_id in image_columns else image_columns)
    if not layout.features and not layout.vector:
        raise ValueError(f"there are neither image paths nor feature columns; {table.describe_columns()}.")
    used_columns = {*layout.features, layout.vector}
    default_reason = f"not part of the vectors in {layout.vector}" if layout.vector else NOT_IN_SOURCE
    unused_columns = {
        column: excluded_columns.get(column, ID if column is id_column else default_reason)
        for column in columns
        if column not in used_columns
    }
    return replace(layout, excluded=layout.excluded | unused_columns)


def _has_path_name(column: Column) -> bool:
    return normalize_words(column.title or "") in PATH_NAMES


def _has_unique_integers(column: Column) -> bool:
    return (
        column.type is ColumnType.NUMBER
        and len(column.values) >= MIN_ID_ROWS
        and not column.has_fractions
        and bool(np.isfinite(column.numbers).all())
        and len(column.values[:SAMPLE_SIZE].unique()) == min(len(column.values), SAMPLE_SIZE)  # Fails early.
        and column.unique_fraction == 1
    )


def _is_id(column: Column) -> bool:
    if column.title is None or column.is_index:
        return column.is_index
    if not column.title and column.has_fractions and column.index:
        raise ValueError(f"{column} has no title; add one, or exclude the column with `ignored_columns`.")
    if is_id_name(column.title):
        return column.key in ("id", "item", "") or not (
            column.has_fractions or column.type is ColumnType.VECTOR
        )
    if not _has_unique_integers(column):
        return False
    numbers = column.numbers
    is_long = len(numbers) > MAX_SERIES_ROWS
    if is_entity_name(column.title) or (is_row_counter(column) and (is_long or numbers.min() in (0, 1))):
        return True
    return is_counter_name(column.title) and (is_long or not np.diff(numbers, 2).any())


def _is_second_label(column: Column, has_x: bool) -> bool:
    """A text column named like `ticket_class` is a feature, unless it depends functionally on the label."""
    title = column.title or ""
    if column.type not in (ColumnType.NUMBER, ColumnType.TEXT) or column.has_fractions:
        return False
    if is_label_name(title) or (column.key == "y" and not has_x and column.unique_fraction <= 0.5):
        return True
    return is_class_name(title) and column.type is ColumnType.NUMBER


def _build_image_layout(columns: Sequence[Column], path: Column, layout: TableLayout) -> TableLayout:
    label = layout.label
    other_columns = [column for column in columns if column is not path and column is not layout.id]
    if path.title is None and label is None and other_columns:
        if len(other_columns) > 1:
            raise ValueError("there is no header; pass the label's column index, from 0, as `label_column`.")
        label = other_columns.pop()
    excluded_columns = layout.excluded | dict.fromkeys(other_columns, "beside a column of image paths")
    return replace(layout, label=label, path=path, excluded=excluded_columns)


def _match_by_name(candidates: Sequence[Column], expected: ExpectedFeatures) -> dict[Column, bool]:
    """Maps each of `candidates` that is in `expected` to whether it is categorical there."""
    indices = {normalize_column_name(name): index for index, name in enumerate(expected.columns)}
    categorical_indices = set(expected.categorical)
    return {
        column: indices[column.key] in categorical_indices for column in candidates if column.key in indices
    }


def _match_by_position(
    candidates: Sequence[Column], layout: TableLayout, expected: ExpectedFeatures
) -> TableLayout:
    """Selects the numeric columns, and as many text or empty ones as complete the expected width."""
    features = [column for column in candidates if column.type is ColumnType.NUMBER]
    optional_types = (ColumnType.TEXT, ColumnType.EMPTY) if expected.categorical else (ColumnType.EMPTY,)
    optional_columns = [
        column
        for column in candidates
        if column.type in optional_types and (column.unique_fraction < 1 or len(column.values) < MIN_ID_ROWS)
    ]
    optional_columns.sort(key=lambda column: (column.type is ColumnType.EMPTY, column.unique_fraction))
    features += optional_columns[: max(0, (expected.width or 0) - len(features))]
    features.sort(key=lambda column: column.index)
    if len(features) == expected.width:
        categorical_columns = frozenset(features[index] for index in expected.categorical)
    else:
        categorical_columns = frozenset(column for column in features if column.type is ColumnType.TEXT)
    return replace(layout, features=features, categorical=categorical_columns)


def _select_vector(
    vectors: Sequence[Column], numeric: Sequence[Column], forced: frozenset[Column]
) -> Column | None:
    """Returns the column that contains all features. Additional numeric columns are metadata."""
    selected_vectors = [column for column in vectors if column in forced]
    if not vectors or (not selected_vectors and not forced.isdisjoint(numeric)):
        return None
    vector, *alternatives = selected_vectors or vectors
    if alternatives or (not selected_vectors and len(numeric) >= vector.vector_length):
        raise ValueError(
            f"the features could be the vectors in {vector}, or "
            f"{alternatives[0] if alternatives else 'the numeric columns'}; "
            "select them with `feature_columns` or `ignored_columns`."
        )
    return vector


def _get_exclusion_reason(column: Column, forced: frozenset[Column], value_count: int) -> str | None:
    """Returns None for a feature. Raises `ValueError` if `column` contains data in an unsupported format."""
    if column.type is ColumnType.NUMBER or (column.type is ColumnType.TEXT and column in forced):
        return None
    if column.type is ColumnType.VECTOR:
        return "vectors, beside the selected features"
    if content := _describe_unreadable_data(column, value_count):
        raise ValueError(
            f"{column} contains {content}, such as {column.sample[0]!r:.60}, which cannot be features. "
            "Convert them to plain numbers, or exclude the column with `ignored_columns`."
        )
    if column.type is not ColumnType.TEXT:
        return TYPE_REASONS[column.type]
    if _is_majority(map(_DATE.fullmatch, column.sample)):
        return TYPE_REASONS[ColumnType.DATE]
    is_long = median(map(len, column.sample)) >= MIN_FREE_TEXT_LENGTH
    if column.unique_fraction > (0.1 if is_long else 0.5):
        return "free text" if is_long else "id or free text: most values are unique"
    return None


def _describe_unreadable_data(column: Column, value_count: int) -> str | None:
    if column.type in (ColumnType.EMPTY, ColumnType.DATE):
        return None
    cells = column.sample
    if (
        _is_majority(get_vector_length(cell.replace("...", "0")) for cell in cells)
        and column.vector_length == 0
    ):
        return "vectors that differ in length or are truncated"
    if column.type is ColumnType.BINARY:
        return "binary or nested data" if value_count <= MAX_METADATA_COLUMNS and not column.is_list else None
    is_unique = column.unique_fraction > 0.5
    suffixes = {cell.rpartition(".")[2] for cell in cells}
    are_file_names = _is_majority(map(_FILE_NAME.fullmatch, cells)) and len(suffixes) <= 3
    units = {re.sub(r"[\d.,\s+-]", "", cell) for cell in cells}
    has_units = (
        not are_file_names and _is_majority(map(QUANTITY.fullmatch, cells)) and any(units) and len(units) <= 3
    )
    if has_units and (
        is_unique or len(set(cells)) > MAX_QUANTITY_CATEGORIES or any(map(is_measurement, cells))
    ):
        return "numbers with units"
    if value_count > MAX_METADATA_COLUMNS or not is_unique or any(map(is_image_name, cells)):
        return None
    if are_file_names:
        return "names of files that are not images"
    return "encoded data" if _is_majority(len(cell) > 200 and " " not in cell for cell in cells) else None


def _is_majority(matches: Iterable[object]) -> bool:
    flags = list(map(bool, matches))
    return sum(flags) > 0.8 * len(flags)


def _check_unambiguous(layout: TableLayout, images: Sequence[Column]) -> None:
    """Raises `ValueError` if the features of a source could also be labels of `images`, or ids."""
    numeric_columns = [column for column in layout.features if column not in layout.categorical]
    if (
        images
        and numeric_columns
        and all(np.isin(column.numbers, (-1, 0, 1)).all() for column in numeric_columns[:50])
    ):
        raise ValueError(
            f"the numeric columns are all binary, so they could be features, or labels of the images in "
            f"{images[0]}. Pass `feature_columns` {images[0].selector} to use the images, "
            f"or `id_column` {images[0].selector} to use the numbers."
        )
    for column in numeric_columns:
        if len(layout.features) == 1:
            resembles_id = _has_unique_integers(column)
        else:
            resembles_id = column.title is None and is_row_counter(column)
        if resembles_id and column not in layout.forced:
            raise ValueError(
                f"{column} contains a different integer in each row, as an id does. "
                f"Pass `id_column` {column.selector} if it is one, or `feature_columns` {column.selector}."
            )
