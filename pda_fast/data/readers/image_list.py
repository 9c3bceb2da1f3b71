"""Read a text file of `path [label]` lines."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import encode_file_name, get_directory_name, normalize_spelling
from pda_fast.data.label_encoding import find_class_directories
from pda_fast.data.numbers import is_number
from pda_fast.data.readers.image_directory import IMAGE_SUFFIXES, is_split_name
from pda_fast.data.readers.image_paths import (
    PathResolver,
    can_skip_missing,
    describe_search_path,
    select_resolver,
)
from pda_fast.data.readers.options import ReadOptions, parse_column_index
from pda_fast.data.readers.text import SUPPORTED_FORMATS
from pda_fast.exceptions import InputError, format_list

SEPARATOR = re.compile(r"(?P<separator>\s+|$)")
SEPARATOR_AFTER_SUFFIX = re.compile(
    f'(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))})"?{SEPARATOR.pattern}', re.IGNORECASE
)
CELL = re.compile(r'"[^"]*"|\S+')
MAX_PATH_LENGTH = 4096


class _ParsedLine(NamedTuple):
    item: str  # The path as listed.
    file: str
    remainder: str  # The text after the path.


def read_image_list(path: Path, lines: Sequence[str], options: ReadOptions) -> Dataset:
    """Parses the stripped `lines` of the list at `path`. Checks that its files exist, but opens none."""
    numbered_lines = [
        (line_number, line) for line_number, line in enumerate(lines, 1) if line and line[0] != "#"
    ]
    if not numbered_lines:
        raise InputError(f"{path} lists no images.")
    resolver = select_resolver(path, options, [line for _, line in numbered_lines], _parse_line)
    rows = []
    errors = []
    missing_count = 0
    for line_number, line in numbered_lines:
        if len(candidates := _parse_line(line, resolver)) == 1:
            rows.append(candidates[0])
            continue
        cause = "could name more than one file" if candidates else "names no file"
        errors.append(f"line {line_number} {cause}: {line!r:.200}")
        if not candidates and (match := SEPARATOR_AFTER_SUFFIX.search(line)):
            item = line[: match.start("separator")].strip('"')
            file = os.path.join(resolver.directory, encode_file_name(item))
            rows.append(_ParsedLine(item, file, line[match.end() :]))
            missing_count += 1
    if len(errors) > missing_count or (
        missing_count and not can_skip_missing(missing_count, len(numbered_lines), options)
    ):
        hint = describe_search_path(path, options) if rows else SUPPORTED_FORMATS
        raise InputError(f"{path} must be lines of `path [label]`, but:{format_list(errors)}\n{hint}")
    items, files, remainders = zip(*rows, strict=True)
    inputs = DatasetInputs(path, "list", items, files)
    return Dataset(inputs, tuple(label or None for label in _extract_labels(inputs, remainders, options)))


def _parse_line(line: str, resolver: PathResolver) -> list[_ParsedLine]:
    """Returns every split of `line` whose path exists, since paths and labels may both contain spaces."""
    for pattern in (SEPARATOR_AFTER_SUFFIX, SEPARATOR):  # The likelier pattern is first, to save stat calls.
        candidates = []
        for match in pattern.finditer(line):
            if match.start() > MAX_PATH_LENGTH:
                break
            item = line[: match.start("separator")].strip('"')
            if file := resolver.find_file(item):
                candidates.append(_ParsedLine(item, file, line[match.end() :]))
        if candidates:
            return candidates
    return []


def _extract_labels(inputs: DatasetInputs, remainders: Sequence[str], options: ReadOptions) -> list[str]:
    """Returns the text after each path, or one of its columns if it has several."""
    full_labels = [text.strip('"') for text in remainders]
    is_tab_separated = any("\t" in text for text in remainders)
    cells = {
        text: text.split("\t") if is_tab_separated else CELL.findall(text) for text in set(remainders) if text
    }
    column_count = max(map(len, cells.values()), default=0)

    def get_column(index: int) -> list[str]:
        rows = (cells.get(text, []) for text in remainders)
        return [row[index].strip(' "') if index < len(row) else "" for row in rows]

    if column_count < 2:
        return full_labels
    if label_index := parse_column_index(options.label_column, column_count + 1):  # The path is column 0.
        return get_column(label_index - 1)
    if options.label_column == "all":
        return full_labels
    directories = [normalize_spelling(get_directory_name(file)) for file in inputs.files]
    if directories == list(map(normalize_spelling, full_labels)):
        return full_labels
    if is_tab_separated or _has_multiple_columns(list(cells.values())):
        is_rectangular = is_tab_separated or all(len(row) == column_count for row in cells.values())
        for labels in map(get_column, range(column_count if is_rectangular else 0)):
            if len(find_class_directories(inputs, labels)) > 1:
                return labels
    elif directories != list(map(normalize_spelling, get_column(0))) or min(map(len, cells.values())) < 2:
        return full_labels
    raise InputError(
        f"{inputs.path} seems to have several columns after each path, as in {max(cells, key=len)!r:.100}. "
        "Pass the label's index as `label_column` (the path is 0), "
        "or `label_column` all if together they are one class name."
    )


def _has_multiple_columns(rows: Sequence[list[str]]) -> bool:
    """Whether every row has a number or a split name at one end, and at least one other cell."""
    if all(is_number(cell) for row in rows for cell in row):
        return True
    if any(len(row) < 2 for row in rows):
        return False
    if all(is_number(row[0]) for row in rows) or all(is_split_name(row[-1]) for row in rows):
        return True
    # A constant prefix, as in "class 1" and "class 2", is part of the class name.
    return all(is_number(row[-1]) for row in rows) and len({tuple(row[:-1]) for row in rows}) > 1
