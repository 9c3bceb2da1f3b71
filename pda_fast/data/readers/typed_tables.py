"""Loads tables whose columns have types: Parquet, JSON lines and data frames."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.readers.table import Column, Table
from pda_fast.data.readers.text import open_lines, read_utf8
from pda_fast.data.validation import check_unpacked_size

JSON_BLOCK_BYTES = 2**24  # A longer line is parsed by the `json` module.


def load_parquet(path: Path, options: ReadOptions) -> Table:
    """Loads the Parquet file at `path`, with pandas' index and categoricals, and Hugging Face classes."""
    from pyarrow import parquet

    with parquet.ParquetFile(path, page_checksum_verification=True) as file:
        metadata = file.metadata
        value_count = sum(
            metadata.row_group(group).column(column).num_values
            for group in range(metadata.num_row_groups)
            for column in range(metadata.num_columns)
        )
        check_unpacked_size(str(path), [value_count])
        arrow_table = file.read(use_threads=False)
    pandas_metadata = arrow_table.schema.pandas_metadata or {}
    index_names = [name for name in pandas_metadata.get("index_columns", ()) if isinstance(name, str)]
    categorical_names = [
        column.get("field_name")
        for column in pandas_metadata.get("columns", ())
        if column.get("pandas_type") == "categorical"
    ]
    table = _build_table(arrow_table.column_names, arrow_table.columns, categorical_names, index_names)
    return replace(table, class_names=_get_class_names(arrow_table.schema.metadata or {}))


def load_json_lines(path: Path, options: ReadOptions) -> Table:
    """Loads the JSON lines file at `path`. Each non-blank line is an object, and each key is a column."""
    from pyarrow import json as arrow_json

    content = read_utf8(path)

    def locate_row(row: int) -> str:
        line_numbers = (
            line_number for line_number, line in enumerate(open_lines(content), 1) if line.strip()
        )
        return f"line {next(islice(line_numbers, row, None), row + 1)}"

    # pyarrow rejects a column of mixed types, and its errors have no line number.
    if content.lstrip().startswith(b"{"):
        with suppress(pa.ArrowException):
            read_options = arrow_json.ReadOptions(use_threads=False, block_size=JSON_BLOCK_BYTES)
            arrow_table = arrow_json.read_json(pa.BufferReader(content), read_options)
            if not any(map(_may_have_coerced_ids, arrow_table.columns)):
                return replace(
                    _build_table(arrow_table.column_names, arrow_table.columns), locate_row=locate_row
                )
    records = [
        _parse_record(line, line_number)
        for line_number, line in enumerate(open_lines(content), 1)
        if line.strip()
    ]
    names = list(dict.fromkeys(key for record in records for key in record))
    arrays = [_convert_objects([record.get(name) for record in records]) for name in names]
    return replace(_build_table(names, arrays), locate_row=locate_row)


def convert_data_frame(frame: Any) -> Table:
    """Converts the columns of a pandas or polars data `frame`. A pandas index is not a column."""
    if not hasattr(frame, "iloc"):
        arrow_table = pa.table(frame)
        return _build_table(arrow_table.column_names, arrow_table.columns)
    arrays = [
        _convert_objects(series.sparse.to_dense() if hasattr(series, "sparse") else series)
        for _, series in frame.items()
    ]
    return _build_table(list(map(str, frame.columns)), arrays)


def convert_array(array: np.ndarray, column_names: Sequence[str]) -> Table:
    """Converts `array` [n, len(column_names)], of numbers or objects."""
    if array.shape[1:] != (len(column_names),):
        raise ValueError(f"expected the shape [rows, {len(column_names)}], got {list(array.shape)}.")
    return _build_table(column_names, list(map(_convert_objects, array.T)))


def _build_table(
    names: Sequence[str],
    arrays: Sequence[pa.ChunkedArray],
    categorical_names: Collection[str] = (),
    index_names: Collection[str] = (),
) -> Table:
    if not arrays or not len(arrays[0]):
        raise ValueError("the table contains no rows.")
    # Some programs write every value as a string. If numeric columns exist, digit strings are categorical.
    has_numeric_types = sum(pa.types.is_integer(array.type) for array in arrays) > 1 or any(
        pa.types.is_floating(array.type) for array in arrays
    )
    columns = []
    for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
        is_categorical = name in categorical_names or pa.types.is_dictionary(array.type)
        array = pa.chunked_array(list(map(_decode_array, array.chunks)))
        column = Column(name.strip(), index, array, is_index=name in index_names)
        if has_numeric_types and column.is_string:
            is_categorical |= bool(compute.all(compute.ascii_is_decimal(array)).as_py())
        columns.append(replace(column, is_declared_text=is_categorical))
    return Table(columns, "row {}".format)


def _decode_array(array: pa.Array) -> pa.Array:
    """Converts dictionaries and polars' string views to types that the compute functions accept."""
    if pa.types.is_dictionary(array.type):
        return _decode_array(array.dictionary).take(array.indices)
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def _may_have_coerced_ids(array: pa.ChunkedArray) -> bool:
    """pyarrow infers timestamps from strings, and floats from integers past int64. Either may be an id."""
    if pa.types.is_floating(array.type):
        return bool((np.abs(array.to_numpy()) >= 2.0**63).any())
    return bool(pa.types.is_timestamp(array.type))


def _parse_record(line: str, number: int) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"line {number} is not JSON ({error}); each line must contain one object."
        ) from error
    if not isinstance(record, dict):
        raise ValueError(f'line {number} is not an object such as {{"file_name": "a.jpg", "label": "mug"}}.')
    return record


def _convert_objects(values: Any) -> pa.ChunkedArray:
    """Converts a list or a pandas Series. Mixed values, intervals and periods become strings."""
    with suppress(pa.ArrowException, OverflowError, TypeError):
        array = pa.array(values, from_pandas=True)
        value_type = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if not isinstance(value_type, pa.BaseExtensionType):
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    return pa.chunked_array([[None if value is None else str(value) for value in values]], pa.string())


def _get_class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face's `datasets` stores labels as indices, and each column's class names in the metadata."""
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {name: list(map(str, info["names"])) for name, info in features.items() if "names" in info}
    except (KeyError, TypeError, AttributeError):
        return {}
