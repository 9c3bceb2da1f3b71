"""A table in memory, and the type inference and conversions of its columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import compute

from pda_fast.data.column_names import normalize_column_name
from pda_fast.data.numbers import (
    MISSING_MARKERS,
    get_number_key,
    get_vector_length,
    is_missing,
    is_number,
    parse_number,
    strip_zero_decimals,
)
from pda_fast.data.readers.feature_arrays import format_values
from pda_fast.data.readers.options import parse_column_index

SAMPLE_SIZE = 200
MAX_MIXED_CATEGORIES = 30  # The limit for a column of integers and words, such as chromosome names.
QUANTITY = re.compile(r"[$€£¥<>~]? ?[+-]?\d[\d.,]*( ?[^\d\s.,:/-]{1,8}( ?\d{1,2}[^\d\s]{0,2})?(/\w{1,4})?)?")
_MEASUREMENT_SYMBOL = re.compile(r"\d['\u2019.,] ?\d|[$€£¥%]")
_KEYWORD_VALUES = {"true": 1.0, "false": 0.0, "none": np.nan}
_MAY_BE_NUMBER = r"(?i)^([-+−.,'\x{2019} \x{a0}\x{202f}e\d]+|true|false|none)$"
_MISSING_LABELS = ("#N/A", "<NA>", "<undefined>", "<missing>")  # Excel, pandas and MATLAB write these.


class ColumnType(Enum):
    EMPTY = auto()
    NUMBER = auto()  # Includes booleans, and numbers with a few malformed cells, which are reported later.
    TEXT = auto()
    VECTOR = auto()
    DATE = auto()
    BINARY = auto()  # Bytes and nested types.


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table. The columns of a delimited file contain strings, whose type is inferred."""

    title: str | None  # None in a table without a header.
    index: int
    values: pa.ChunkedArray
    null_text: str = ""  # The file's representation of null.
    is_index: bool = False  # Whether the column is part of a pandas index.
    is_declared_text: bool = False  # Whether the file's schema declares text, even for numeric values.

    def __str__(self) -> str:
        return f"column {self.title!r}" if self.title else f"column {self.index}"

    @cached_property
    def key(self) -> str:
        """The normalized title."""
        return normalize_column_name(self.title or "")

    @property
    def selector(self) -> str:
        """The value of an option that selects this column."""
        return repr(self.title) if self.title else str(self.index)

    @property
    def is_string(self) -> bool:
        return bool(pa.types.is_string(self.values.type) or pa.types.is_large_string(self.values.type))

    @property
    def is_list(self) -> bool:
        return hasattr(self.values.type, "value_type") and not pa.types.is_map(self.values.type)

    @cached_property
    def type(self) -> ColumnType:
        dtype = self.values.type
        if self.values.null_count == len(self.values):
            return ColumnType.EMPTY
        if self.is_declared_text:
            return ColumnType.TEXT
        if pa.types.is_temporal(dtype) and not pa.types.is_duration(dtype):
            return ColumnType.DATE
        if self.is_list:
            return ColumnType.VECTOR if self.vector_length else ColumnType.BINARY
        if not self.is_string and not _is_numeric_type(dtype):
            return ColumnType.BINARY
        if self.is_string and _cast_to_float(self.values[:1]) is None and self.vector_length:
            return ColumnType.VECTOR
        is_invalid = np.isinf(self.numbers)
        if self.is_string and is_invalid.any():
            return self._infer_mixed_type(is_invalid)
        return ColumnType.EMPTY if np.isnan(self.numbers).all() else ColumnType.NUMBER

    @cached_property
    def sample(self) -> list[str]:
        """The first non-missing values, as text."""
        for values in (self.values[: 2 * SAMPLE_SIZE], self.values):  # Only a sparse column needs all rows.
            non_null_values = (_clean_strings(values) if self.is_string else values).drop_null()
            if len(non_null_values) >= SAMPLE_SIZE:
                break
        return [str(value) for value in non_null_values[:SAMPLE_SIZE].to_pylist()]

    @cached_property
    def decimal_mark(self) -> str:
        """The decimal mark inferred from `sample`. Features are parsed with the table-wide mark."""
        if (
            not self.is_string
            or not compute.any(compute.match_substring(self.values[:SAMPLE_SIZE], ",")).as_py()
        ):
            return "."
        parsed_counts = {
            mark: sum(parse_number(cell, mark) is not None for cell in self.sample) for mark in ".,"
        }
        return max(parsed_counts, key=parsed_counts.__getitem__)

    @cached_property
    def numbers(self) -> np.ndarray:
        """The result of `parse_numbers` with this column's `decimal_mark`."""
        return self.parse_numbers(self.decimal_mark)

    @cached_property
    def has_fractions(self) -> bool:
        return self.type is ColumnType.NUMBER and bool((np.floor(self.numbers) < self.numbers).any())

    @cached_property
    def unique_fraction(self) -> float:
        """The number of distinct values, divided by the number of non-missing cells."""
        values = _clean_strings(self.values) if self.is_string else self.values
        return float(compute.count_distinct(values).as_py() / max(1, len(values) - values.null_count))

    @cached_property
    def vector_length(self) -> int:
        """The length of the first cells, if they are numeric vectors of one length, and otherwise 0."""
        if self.is_list:
            dtype = self.values.type
            while hasattr(dtype, "value_type"):
                dtype = dtype.value_type
            if not _is_numeric_type(dtype):
                return 0
            lengths = set(compute.list_value_length(self.values).drop_null()[:20].to_pylist())
        else:
            lengths = set(map(get_vector_length, self.sample[:20]))
        return int(lengths.pop()) if len(lengths) == 1 else 0

    def parse_numbers(self, decimal_mark: str) -> np.ndarray:
        """Returns float32 [n], with NaN for a missing cell, and infinity for an invalid one."""
        values = self.values
        if self.is_string:
            values = _parse_strings(values, decimal_mark)
        elif pa.types.is_duration(values.type):
            values = pa.array(values.to_numpy() / np.timedelta64(1, "s"))
        elif not _is_numeric_type(values.type):
            return np.where(values.is_null().to_numpy(), np.nan, np.inf).astype(np.float32)
        with np.errstate(over="ignore"):
            return np.asarray(values.cast(pa.float64(), safe=False)).astype(np.float32)

    def format_cells(self) -> list[str]:
        """Returns every cell as it is written, without surrounding whitespace."""
        if self.is_string:
            return list(compute.utf8_trim_whitespace(self.values).fill_null(self.null_text).to_pylist())
        if pa.types.is_floating(self.values.type):
            return format_values(self.values.to_numpy())
        return ["" if value is None else str(value) for value in self.values.to_pylist()]

    def format_labels(self) -> list[str]:
        """Returns every cell as a class name, or "" if it is missing."""
        cells = Column(self.title, self.index, self.values).format_cells()
        names = {cell: "" if cell in _MISSING_LABELS else strip_zero_decimals(cell) for cell in set(cells)}
        # MATLAB and numpy write NaN for a missing number. In a text column, it can be a class.
        if all(is_number(name) or name.lower() in ("", "nan") for name in names.values()):
            names = {cell: name if is_number(name) else "" for cell, name in names.items()}
        return [names[cell] for cell in cells]

    def encode_categories(self) -> tuple[np.ndarray, list[str]]:
        """Returns float32 category indices [n], with NaN for a missing cell, and the sorted categories."""
        dictionary_array = self.values.combine_chunks().dictionary_encode()
        texts = Column(self.title, self.index, pa.chunked_array([dictionary_array.dictionary])).format_cells()
        names = [get_number_key(unicodedata.normalize("NFC", text)) for text in texts]
        categories = sorted({name for name in names if not is_missing(name)})
        indices = {name: index for index, name in enumerate(categories)}
        codes = np.array([*(indices.get(name, np.nan) for name in names), np.nan], np.float32)
        return codes[np.asarray(dictionary_array.indices.fill_null(len(names)))], categories

    def _infer_mixed_type(self, is_text: np.ndarray) -> ColumnType:
        """Distinguishes text from malformed numbers. `is_text` [n] marks the cells that did not parse."""
        numbers = np.unique(self.numbers[np.isfinite(self.numbers)])
        texts = compute.unique(compute.utf8_trim_whitespace(self.values.filter(pa.array(is_text))))
        sample = texts[:SAMPLE_SIZE].to_pylist()
        if len(numbers) == 0 or len(texts) > len(numbers):
            return ColumnType.NUMBER if all(map(is_number, sample)) else ColumnType.TEXT
        if (numbers % 1).any() or any(is_number(text) or is_measurement(text) for text in sample):
            return ColumnType.NUMBER
        is_coded = len(numbers) + len(texts) <= MAX_MIXED_CATEGORIES and is_text.sum() >= max(
            3 * len(texts), 0.02 * len(is_text)
        )
        # Ticket and part numbers mix integers with many different codes.
        is_identifier = len(texts) >= max(10, 0.1 * len(is_text)) and not any(map(QUANTITY.fullmatch, sample))
        return ColumnType.TEXT if is_coded or is_identifier else ColumnType.NUMBER


@dataclass(frozen=True)
class Table:
    """Columns of equal length, with distinct keys."""

    columns: Sequence[Column]
    locate_row: Callable[[int], str]  # Formats a row index for a message, as "line 3" or "row 1".
    delimiter: str = ","
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # The keys are column titles.

    def __post_init__(self) -> None:
        key_counts = Counter(column.key for column in self.columns)
        if duplicate_titles := [
            column.title for column in self.columns if column.key and key_counts[column.key] > 1
        ]:
            raise ValueError(
                f"the header contains {duplicate_titles[0]!r} more than once; rename one of the columns."
            )

    @property
    def row_count(self) -> int:
        return len(self.columns[0].values)

    def find_column(self, selector: str | None) -> Column | None:
        """Returns the column with the name `selector`, or else with that index."""
        if not selector:
            return None
        key = normalize_column_name(selector)
        index = parse_column_index(selector, len(self.columns))
        column_at_index = None if index is None else self.columns[index]
        return next((column for column in self.columns if column.key == key), column_at_index)

    def describe_columns(self) -> str:
        """Lists the columns for an error message."""
        if self.columns[0].title is None:
            return f"there is no header, and the columns count from 0 to {len(self.columns) - 1}"
        return f"the columns are {[column.title for column in self.columns]!s:.500}"


def is_measurement(text: str) -> bool:
    """Whether `text` is a number with a unit, such as 5'11, $3 or 2.5 kg, that cannot be a category."""
    return bool(QUANTITY.fullmatch(text) and _MEASUREMENT_SYMBOL.search(text))


def _is_numeric_type(dtype: pa.DataType) -> bool:
    types = pa.types
    type_predicates = (
        types.is_integer,
        types.is_floating,
        types.is_boolean,
        types.is_decimal,
        types.is_duration,
    )
    return any(check(dtype) for check in type_predicates)


def _clean_strings(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strips whitespace, and replaces missing values with nulls."""
    values = compute.utf8_trim_whitespace(values)
    markers = pa.array(sorted(MISSING_MARKERS), values.type)
    return compute.if_else(compute.is_in(compute.ascii_lower(values), markers), None, values)


def _parse_strings(values: pa.ChunkedArray, decimal_mark: str) -> pa.Array | pa.ChunkedArray:
    """Returns float64 values, by the fastest of three methods that applies."""
    if decimal_mark == "." and (numbers := _cast_to_float(values)) is not None:
        return numbers
    values = normalized_values = _clean_strings(values)
    if decimal_mark == ",":  # A point is then a thousands separator, and must make the cast fail.
        normalized_values = compute.replace_substring(compute.replace_substring(values, ".", "'"), ",", ".")
    if (numbers := _cast_to_float(normalized_values)) is not None:
        return numbers
    dictionary_array = values.combine_chunks().dictionary_encode()
    candidates = np.flatnonzero(compute.match_substring_regex(dictionary_array.dictionary, _MAY_BE_NUMBER))
    parsed_values = np.full(len(dictionary_array.dictionary), np.inf)
    for index, text in zip(candidates, dictionary_array.dictionary.take(candidates).to_pylist(), strict=True):
        parsed_value = parse_number(text, decimal_mark)
        parsed_values[index] = (
            _KEYWORD_VALUES.get(text.lower(), np.inf) if parsed_value is None else parsed_value
        )
    return pa.array(parsed_values).take(dictionary_array.indices)


def _cast_to_float(values: pa.ChunkedArray) -> pa.ChunkedArray | None:
    with suppress(pa.ArrowInvalid):
        values[:SAMPLE_SIZE].cast(pa.float64())  # A failing cast scans all cells, so test a sample.
        return values.cast(pa.float64())
    return None
