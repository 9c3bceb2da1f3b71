"""Parses a delimited text file, such as a CSV, into a table of strings."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
from pyarrow import compute, csv

from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.readers.table import Column, Table
from pda_fast.data.readers.table_rows import (
    R_MISSING_VALUE,
    SAMPLED_ROWS,
    Row,
    detect_delimiter,
    detect_header,
    iter_rows,
    read_rows,
)
from pda_fast.data.readers.text import read_utf8

BLOCK_BYTES = 2**26  # Each block adds a chunk to every column, so small blocks are slow for wide tables.
BLOCK_CELLS = 2**20  # Bounds the Python strings held at once by the fallback parser.


def load_delimited(path: Path, options: ReadOptions) -> Table:
    """Detects the delimiter, title rows and header of the file at `path`, and parses its body."""
    content = read_utf8(path)
    delimiter = detect_delimiter(content)
    sampled_rows = list(islice(iter_rows(content, delimiter), SAMPLED_ROWS))
    header, first_data_index = detect_header(sampled_rows, options)
    if first_data_index == len(sampled_rows):
        raise ValueError("the file has a header but no rows.")
    column_count = len(header) if header else max(len(row.cells) for row in sampled_rows[first_data_index:])
    arrays = _parse_rectangular(
        content, delimiter, sampled_rows[first_data_index].line, column_count
    ) or _parse_irregular(islice(iter_rows(content, delimiter), first_data_index, None), column_count)
    line_numbers: list[int] = []

    def locate_row(row: int) -> str:
        if not line_numbers:  # `line_numbers` is computed lazily, since only error messages use it.
            line_numbers.extend(record.line for record in islice(read_rows(path), first_data_index, None))
        return f"line {line_numbers[row]}"

    columns = [
        Column(header[index] if header else None, index, array, null_text=R_MISSING_VALUE)
        for index, array in enumerate(arrays)
    ]
    return Table(columns, locate_row if path.is_file() else "row {}".format, delimiter)


def _parse_rectangular(content: bytes, delimiter: str, first_line: int, width: int) -> list[pa.ChunkedArray]:
    """Parses the body with pyarrow. Returns [] if its result could differ from that of `iter_rows`."""
    preamble = re.match(rb"(?:[^\r\n]*+(?:\r\n?+|\n)){%d}" % (first_line - 1), content)
    assert preamble is not None
    # pyarrow does not skip spaces before a field, and closes an open quote at the end of the file.
    unsupported_sequences = (
        [b"  ", b"\n ", b" \n", b" \r"] if delimiter == " " else [f"{delimiter} ".encode() + b"NA"]
    )
    if b'"' in content:
        unsupported_sequences += [b'\\"', b'\n "', f'{delimiter} "'.encode()]
        if content.count(b'"') % 2:
            return []
    if any(text in content for text in unsupported_sequences):
        return []
    column_names = list(map(str, range(width)))
    with suppress(pa.ArrowInvalid):
        table = csv.read_csv(
            pa.BufferReader(pa.py_buffer(content).slice(preamble.end())),
            csv.ReadOptions(column_names=column_names, block_size=BLOCK_BYTES, use_threads=False),
            csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            csv.ConvertOptions(
                column_types=dict.fromkeys(column_names, pa.string()),
                null_values=[R_MISSING_VALUE],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                check_utf8=False,
            ),
        )
        return _drop_blank_rows(table).columns
    return []


def _drop_blank_rows(table: pa.Table) -> pa.Table:
    is_blank = None
    for column in table.columns:
        is_empty = compute.equal(compute.utf8_trim_whitespace(column), "").fill_null(False)
        is_blank = is_empty if is_blank is None else compute.and_(is_blank, is_empty)
        if not compute.any(is_blank).as_py():
            return table
    return table.filter(compute.invert(is_blank))


def _parse_irregular(rows: Iterator[Row], width: int) -> list[pa.ChunkedArray]:
    """Pads short rows, since some programs omit trailing blank cells."""
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    short_lines = []  # Line numbers of rows that lack several cells. One missing cell may be a blank label.
    while row_block := list(islice(rows, max(SAMPLED_ROWS, BLOCK_CELLS // width))):
        for row in row_block:
            if len(row.fields) > width and len(row.cells) > width:
                raise ValueError(
                    f"line {row.line} has {len(row.cells)} cells but the table has {width} columns; "
                    "quote any cell that contains the delimiter."
                )
            if len(row.fields) < width - 1:
                short_lines.append(row.line)
        last_row = row_block[-1]
        padded_rows = ([*row.fields, *[""] * (width - len(row.fields))] for row in row_block)
        for column_chunks, fields in zip(chunks, zip(*padded_rows, strict=False), strict=False):
            column_chunks.append(pa.array(fields, pa.string()))
    if short_lines == [last_row.line]:
        raise ValueError(
            f"the last row, on line {last_row.line}, has {len(last_row.fields)} cells but the table has "
            f"{width} columns. If it is a footer, remove it; if the file is truncated, copy it again."
        )
    return [pa.chunked_array(column_chunks) for column_chunks in chunks]
