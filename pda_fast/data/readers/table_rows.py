"""Splits delimited text into rows, and detects its delimiter and header."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from pda_fast.data.column_names import LABEL_NAMES, PATH_NAMES, normalize_column_name, normalize_words
from pda_fast.data.numbers import is_missing, is_number, parse_any_number
from pda_fast.data.readers.image_directory import is_image_name
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.readers.text import open_lines, read_utf8
from pda_fast.exceptions import InputError

DELIMITERS = "\t;,|"
SAMPLED_ROWS = 200
MAX_TITLE_ROWS = 20
MIN_AXIS_LENGTH = 6  # Fewer numbers are often monotonic by chance.
R_MISSING_VALUE = "NA"
QUOTED_HEADER = re.compile(r'"[^"]*"( "[^"]*")+')  # The default of R's write.table.


class Row(NamedTuple):
    """One record of a delimited file."""

    line: int  # The number of its first line, from 1.
    fields: Sequence[str | None]  # The stripped fields. None is R's missing value, an unquoted NA.

    @property
    def cells(self) -> list[str]:
        """The fields as text, without trailing blanks."""
        cells = [R_MISSING_VALUE if field is None else field for field in self.fields]
        while cells and not cells[-1]:
            cells.pop()
        return cells


def read_rows(path: Path) -> Iterator[Row]:
    """Yields the non-blank rows of the delimited file at `path`."""
    content = read_utf8(path)
    try:
        yield from iter_rows(content, detect_delimiter(content))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


def iter_rows(content: bytes, delimiter: str) -> Iterator[Row]:
    """Yields the non-blank rows of the UTF-8 `content`. The `delimiter` " " matches any run of spaces.

    The `csv` module is unsuitable: it parses "NA" and NA alike, and its field size limit is process-wide.
    """
    pattern = _compile_field_pattern(delimiter)
    lines = enumerate(open_lines(content), 1)
    for line_number, line in lines:
        if delimiter == " ":
            line = line.lstrip().removeprefix("# ")  # numpy.savetxt writes its header as a comment.
        fields: list[str | None] | None
        if '"' not in line:
            texts = map(str.strip, line.split(None if delimiter == " " else delimiter))
            fields = [None if text == R_MISSING_VALUE else text for text in texts]
        else:
            while (fields := _split_fields(line.removesuffix("\n"), pattern)) is None:
                line += _read_through_quote(lines, line_number)
        if any(field != "" for field in fields):
            yield Row(line_number, fields)


def _compile_field_pattern(delimiter: str) -> re.Pattern[str]:
    """A quote inside quotes is doubled, or escaped with a backslash as by R's write.table."""
    separator = r" +(?=\S)" if delimiter == " " else re.escape(delimiter)
    end_lookahead = rf"(?= *(?:{separator}|\Z))"
    return re.compile(
        rf' *(?:"(?P<doubled>(?:[^"]++|"")*+)"{end_lookahead}'
        rf'|"(?P<escaped>(?:[^"\\]++|\\.)*+)"{end_lookahead}'
        rf'|(?P<unclosed>"(?:[^"]++|"")*+\Z)|(?P<unquoted>[^{re.escape(delimiter)}]*))'
        rf"(?: *?(?P<separator>{separator}))?",
        re.DOTALL,
    )


def _split_fields(record: str, pattern: re.Pattern[str]) -> list[str | None] | None:
    """Returns None if `record` ends inside quotes."""
    fields: list[str | None] = []
    for match in pattern.finditer(record):
        if match["unclosed"]:
            return None
        if match["doubled"] is not None:
            fields.append(match["doubled"].replace('""', '"').strip())
        elif match["escaped"] is not None:
            fields.append(match["escaped"].replace('\\"', '"').strip())
        else:
            text = match["unquoted"].strip()
            fields.append(None if text == R_MISSING_VALUE else text)
        if not match["separator"]:
            break
    return fields


def _read_through_quote(lines: Iterator[tuple[int, str]], first_line: int) -> str:
    continuation = []
    for _, line in lines:
        continuation.append(line)
        if '"' in line.replace('""', ""):
            return "".join(continuation)
    raise ValueError(f"a quote on line {first_line} is not closed; close or remove it.")


def detect_delimiter(content: bytes) -> str:
    """Returns the delimiter of the UTF-8 table `content`: one of `DELIMITERS`, or " "."""
    leading_text = "".join(islice(open_lines(content), SAMPLED_ROWS))
    if QUOTED_HEADER.fullmatch(leading_text.lstrip().partition("\n")[0].rstrip()):
        return " "
    # Ignore delimiters inside a quoted cell or a vector.
    masked_text = re.sub(r'(?<![^\s;,|])"[^"]*"|\[[^\[\]\n]*\]', "x", leading_text)
    lines = [line.strip(" ") for line in masked_text.split("\n") if line.strip()]
    line_counts = {delimiter: sum(delimiter in line for line in lines) for delimiter in DELIMITERS}
    if max_count := max(line_counts.values()):
        candidates = [delimiter for delimiter in DELIMITERS if line_counts[delimiter] >= 0.8 * max_count]
        if len(candidates) == 1:
            return candidates[0]
        return max(candidates, key=lambda delimiter: _score_delimiter(lines, delimiter, candidates))
    last_cells = lines[-1].split() if lines and " " in lines[0] else []
    return " " if any(map(_is_numeric_cell, last_cells)) and not is_image_name(lines[-1]) else ","


def _score_delimiter(lines: Sequence[str], delimiter: str, candidates: Sequence[str]) -> tuple[float, ...]:
    """Ranks a `delimiter` that occurs in most `lines`, as the other `candidates` also do."""
    column_count, row_count = Counter(line.count(delimiter) + 1 for line in lines).most_common(1)[0]
    # Decimal commas and the punctuation of a text column are absent from the header.
    has_header = any(
        [candidate for candidate in candidates if candidate in line] == [delimiter]
        and column_count - line.count(delimiter) in (1, 2)
        and delimiter in next_line
        for line, next_line in pairwise(lines[:MAX_TITLE_ROWS])
    )
    cells = [cell.strip() for line in lines[-MAX_TITLE_ROWS:] for cell in line.split(delimiter)]
    numeric_fraction = sum(map(is_number, cells)) / len(cells)
    return has_header, delimiter == "\t", row_count >= 0.8 * len(lines), numeric_fraction


def detect_header(rows: Sequence[Row], options: ReadOptions) -> tuple[list[str] | None, int]:
    """Returns the header, or None, and the index in `rows` of the first data row. Title rows are skipped."""
    if not rows:
        raise ValueError("the file contains no rows.")
    table = [row.cells for row in rows]
    expected_columns = options.expected.columns if options.expected else ()
    selected_names = (options.label_column, options.id_column, *expected_columns)
    header_names = {*LABEL_NAMES, *PATH_NAMES, "id", "item"}
    header_names.update(normalize_words(name) for name in selected_names if name and not is_number(name))
    if _has_row_names(rows, header_names):
        return ["", *table[0]], 1
    width_counts = Counter(map(len, table[len(table) // 2 :]))
    column_count = max(width_counts, key=lambda count: (width_counts[count], -count))

    def is_data(cells: list[str]) -> bool:
        return any(map(is_image_name, cells)) or (
            len(cells) >= min(column_count, 2) and _is_mostly_numeric(cells)
        )

    follows_text_row = False
    for index, cells in enumerate(table):
        # Below a possible header, a cell such as "id" or "image" in a row of data is only a category.
        is_full = len(cells) >= column_count
        if (
            is_full
            and follows_text_row
            and (any(map(is_number, cells)) or _has_recurring_cells(table[index:]))
        ):
            break
        follows_text_row |= is_full and not any(map(is_number, cells))
        header_columns = (
            column for column, cell in enumerate(cells) if normalize_words(cell) in header_names
        )
        # Accept a header with `column_count - 1` cells. The parser then reports the longer rows.
        is_wide = len(cells) >= max(column_count - 1, min(column_count, 2)) and not any(
            map(is_image_name, cells)
        )
        if is_wide and any(
            cells[column] not in _get_cells_below(table[index:], column) for column in header_columns
        ):
            return cells, index + 1
        if is_data(cells):
            break
    wide_rows = [index for index, cells in enumerate(table) if len(cells) >= column_count]
    data_rows = (
        index
        for index in wide_rows
        if any(map(_is_numeric_cell, table[index])) or _has_recurring_cells(table[index:])
    )
    first_data_index = min([*islice(data_rows, 1), *([index] if is_data(table[index]) else [])], default=None)
    if first_data_index is None:
        return (None, wide_rows[0]) if options.header is False else (table[wide_rows[0]], wide_rows[0] + 1)
    if preceding_rows := [index for index in wide_rows if index < first_data_index]:
        # In a table of text, data rows can precede the first that is recognized as data.
        complete_rows = [index for index in preceding_rows if all(table[index][1:])] or preceding_rows
        index = complete_rows[-1] if any(map(is_number, table[first_data_index])) else complete_rows[0]
        return table[index], index + 1
    if _is_header(table[first_data_index:], rows[first_data_index].line, options):
        return table[first_data_index], first_data_index + 1
    # Include preceding data rows that are shorter than `column_count` because of trailing missing values.
    while first_data_index and len(rows[first_data_index - 1].fields) >= column_count:
        if not _is_mostly_numeric(table[first_data_index - 1]) and not _has_recurring_cells(
            table[first_data_index - 1 :]
        ):
            break
        first_data_index -= 1
    return None, first_data_index


def _has_row_names(rows: Sequence[Row], header_names: set[str]) -> bool:
    """Whether the header has no field for the first column, as R's write.table writes it."""
    header, *body = rows
    column_count = len(header.fields) + 1
    if not body or column_count < 3 or any(len(row.fields) != column_count for row in body):
        return False
    row_names = [row.cells[0] for row in body]
    first_cells = body[0].cells
    # A title can have one field fewer than the header below it.
    is_title = not any(map(_is_numeric_cell, first_cells)) and (
        any(is_number(cell) for cell in body[-1].cells)
        or header_names & set(map(normalize_words, first_cells))
    )
    return (
        not is_title
        and not any(map(is_number, header.cells))
        and any(len(row.cells) == column_count for row in body)
        and len(set(row_names)) == len(row_names)
        and not all(is_number(name) and not name.isdecimal() for name in row_names)
    )


def _has_recurring_cells(table: Sequence[list[str]]) -> bool:
    """Whether at least half of the first row's cells recur in their columns, as categories do."""
    cells = table[0]
    return 2 * sum(cell in _get_cells_below(table, column) for column, cell in enumerate(cells)) >= len(cells)


def _is_header(table: Sequence[list[str]], line: int, options: ReadOptions) -> bool:
    """Classifies a first row that contains numbers, as both data and a header of wavelengths do."""
    cells = table[0]
    if any(map(is_image_name, cells)):
        return False
    expected_keys = set(map(normalize_column_name, options.expected.columns if options.expected else ()))
    if expected_keys and expected_keys <= set(map(normalize_column_name, cells)):
        return True
    text_columns = [column for column, cell in enumerate(cells) if cell and not _is_numeric_cell(cell)]
    titled_columns = [
        column
        for column in text_columns
        if _is_mostly_numeric(cells_below := _get_cells_below(table, column))
        and cells[column] not in cells_below
    ]
    if 2 * len(titled_columns) > len(cells):
        return True
    if options.header is not None:
        return options.header
    if not titled_columns and any(
        cells[column] in _get_cells_below(table, column) for column in text_columns
    ):
        return False
    numbers, *other_rows = (_extract_numbers(row) for row in table[:MAX_TITLE_ROWS])
    has_fractions = any(not number.is_integer() for row in other_rows for number in row)
    differs_from_data = 2 * sum(map(_is_coordinate_axis, other_rows)) < len(other_rows)
    is_range = {right_value - left_value for left_value, right_value in pairwise(numbers)} == {1} and numbers[
        0
    ] in (0, 1)
    if is_range and differs_from_data and (has_fractions or len(numbers) >= MIN_AXIS_LENGTH):
        return True  # pandas numbers unnamed columns.
    is_axis = _is_coordinate_axis(numbers) and differs_from_data
    if is_axis and (text_columns or not cells[0]):
        return True
    if is_axis or titled_columns:
        raise ValueError(
            f"line {line} could be a header or data ({', '.join(cells):.60}); "
            "pass `header=True` or `header=False`."
        )
    return False


def _is_coordinate_axis(numbers: Sequence[float]) -> bool:
    steps = [round(right_value - left_value, 9) for left_value, right_value in pairwise(numbers)]
    is_monotonic = all(step > 0 for step in steps) or all(step < 0 for step in steps)
    return is_monotonic and (len(numbers) >= MIN_AXIS_LENGTH or (len(steps) > 2 and len(set(steps)) == 1))


def _extract_numbers(cells: Sequence[str]) -> list[float]:
    return [number for cell in cells if (number := parse_any_number(cell)) is not None]


def _get_cells_below(table: Sequence[list[str]], column: int) -> list[str]:
    return [cells[column] for cells in table[1:] if column < len(cells) and cells[column]]


def _is_numeric_cell(cell: str) -> bool:
    return is_number(cell) or (bool(cell) and is_missing(cell))


def _is_mostly_numeric(cells: Sequence[str]) -> bool:
    return 2 * sum(map(_is_numeric_cell, cells)) > len(cells)
