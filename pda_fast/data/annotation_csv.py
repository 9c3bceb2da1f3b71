"""The format of `to_label.csv`, in which a user enters labels for some of the target's items.

Its columns are `item`, `guess`, `label`, `guess_name` if the classes have descriptions, some of a target
table's own columns, and `checksum`.
"""

import hashlib
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pda_fast.data.column_names import normalize_column_name
from pda_fast.data.dataset import DatasetInputs
from pda_fast.data.numbers import get_number_key, strip_zero_decimals
from pda_fast.data.readers.table_rows import R_MISSING_VALUE, read_rows
from pda_fast.data.readers.text import is_binary, read_utf8
from pda_fast.exceptions import InputError, format_list
from pda_fast.storage.atomic_write import unescape_cell

BASE_COLUMNS = ("item", "guess", "label")
CHECKSUM_COLUMN = "checksum"
MAX_TITLE_ROWS = 20
MAX_PREVIEW_CHARACTERS = 500
UNCERTAIN_LABEL = "?"


class Entry(NamedTuple):
    """A line of the file."""

    line_number: int
    item: str
    label: str  # `label` is empty if the user entered no label.
    content_digest: str | None  # None if the line has no checksum, or one that was written for another item.


class TargetIndex:
    """Finds the rows of `target` by name or by content. Rows are counted in `input_order`."""

    def __init__(self, target: DatasetInputs, input_order: np.ndarray) -> None:
        self.target = target
        self.input_order = input_order
        self.items = [target.items[row] for row in input_order]
        self.names = _disambiguate_items(self.items)
        self.rows_by_key = {_get_match_key(name): row for row, name in enumerate(self.names)}

    def compute_digest(self, row: int) -> str:
        """Returns a digest of the row's image file or features, which no other row affects."""
        row = int(self.input_order[row])
        if self.target.features is None:
            return self.target.digests[row].hex()[:12]
        values = self.target.features[row].astype("<f4") + 0  # Adding 0 turns -0.0 into 0.0.
        category_names = []
        for column, names in enumerate(self.target.categories):
            if names is not None and not np.isnan(values[column]):
                category_names.append(names[int(values[column])])
                values[column] = 0
        values[np.isnan(values)] = np.nan  # NaN has several bit patterns.
        return hashlib.sha256(values.tobytes() + json.dumps(category_names).encode()).hexdigest()[:12]

    @cached_property
    def rows_by_digest(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row in range(len(self.items)):
            rows[self.compute_digest(row)].append(row)
        return dict(rows)

    @cached_property
    def has_positional_names(self) -> bool:
        """Whether the items are numbered consecutively, so that a name may refer to another row later."""
        matches = [re.search(r"(\d{1,18})\D*$", name) for name in self.names]
        item_numbers = {int(match[1]) for match in matches if match}
        is_counter = (
            bool(item_numbers)
            and len(item_numbers) == len(self.names) == max(item_numbers) - min(item_numbers) + 1
        )
        return is_counter or self.names != self.items


def get_header(target: DatasetInputs, has_descriptions: bool) -> list[str]:
    """Returns the column titles for `target`."""
    titles = [] if target.preview is None else target.preview.column_names
    reserved_names = {*BASE_COLUMNS, CHECKSUM_COLUMN}
    titles = [
        f"{title} in target" if normalize_column_name(title) in reserved_names else title for title in titles
    ]
    return [*BASE_COLUMNS, *(["guess_name"] if has_descriptions else []), *titles, CHECKSUM_COLUMN]


def build_csv_rows(
    index: TargetIndex,
    predicted_labels: Mapping[int, str],
    suggested_rows: Sequence[int],
    labels: Mapping[int, str],
    descriptions: Mapping[str, str],
) -> Iterator[Sequence[str]]:
    """Yields the header, the `suggested_rows`, and the rows that have `labels`, so that rounds accumulate.

    Rows are those of `index`. `descriptions` is empty, or has an entry for each class name.
    """
    yield get_header(index.target, bool(descriptions))
    rows = [*(row for row in suggested_rows if row not in labels), *sorted(labels)]
    preview = index.target.preview
    columns = [] if preview is None else list(preview.take(index.input_order[rows]).to_pydict().values())
    for offset, row in enumerate(rows):
        name = index.names[row]
        cells = ("" if column[offset] is None else str(column[offset]) for column in columns)
        yield (
            name,
            predicted_labels[row],
            labels.get(row, ""),
            *([descriptions[predicted_labels[row]]] if descriptions else []),
            *(" ".join(cell.split())[:MAX_PREVIEW_CHARACTERS] for cell in cells),
            _format_checksum(name, index.compute_digest(row)),
        )


def read_entries(path: Path, classes: Collection[str]) -> list[Entry] | None:
    """Returns the lines that have a label or a checksum, or None if `path` is not an annotation CSV.

    An unquoted NA is a missing label, unless it is one of `classes` in a file that does not quote its text.
    """
    if path.suffix.lower() not in (".csv", ".tsv", ".txt") or not path.is_file() or is_binary(path):
        return None
    rows = read_rows(path)
    headers = (list(map(normalize_column_name, row.cells)) for row in islice(rows, MAX_TITLE_ROWS))
    if not (header := next(filter(_is_header, headers), None)):
        return None
    item_column = header.index("item" if "item" in header else "id")
    label_column = header.index("label")
    is_na_class = R_MISSING_VALUE in classes and not read_utf8(path).startswith(b'"')
    entries = []
    for row in rows:
        cells = row.cells + [""] * (len(header) - len(row.cells))
        if len(cells) > len(header) or "\n" in cells[label_column]:
            raise InputError(
                f"{path}: line {row.line} has a cell under no heading, or a quote that is not closed. "
                "Give every column a heading, and quote a label that contains the delimiter."
            )
        item = unescape_cell(cells[item_column])
        label = cells[label_column]
        if label and row.fields[label_column] is None and not is_na_class:
            label = ""
        digest = _parse_checksum(
            item, cells[header.index(CHECKSUM_COLUMN)] if CHECKSUM_COLUMN in header else ""
        )
        if label or digest:
            entries.append(Entry(row.line, item, unescape_cell(label), digest))
    return entries


def has_only_label_edits(path: Path, predictions_path: Path, header: Sequence[str]) -> bool:
    """Returns whether the file still has the `header` and the predictions of the run that wrote it."""
    if not predictions_path.is_file():
        return False
    predictions = [[*map(unescape_cell, row.cells), ""][:2] for row in read_rows(predictions_path)][1:]
    keys = map(_get_match_key, _disambiguate_items([item for item, _ in predictions]))
    expected_labels = {key: _get_match_key(label) for key, (_, label) in zip(keys, predictions, strict=True)}
    titles, *body = [[*map(unescape_cell, row.cells), ""] for row in read_rows(path)] or [[]]
    return titles[:-1] == list(header) and all(
        expected_labels.get(_get_match_key(row[0])) == _get_match_key(row[1]) for row in body
    )


def match_entries(
    path: Path, entries: Sequence[Entry], index: TargetIndex
) -> tuple[list[tuple[int, str]], list[Entry]]:
    """Returns the row and label of each labeled entry, and the labeled entries whose row no longer exists.

    An entry matches by content digest first. Otherwise it matches by name, unless names were or may have
    been reassigned to other rows.
    """
    rows_by_line, stale_entries = _match_by_content(entries, index)
    named_rows = {entry.line_number: index.rows_by_key.get(_get_match_key(entry.item)) for entry in entries}
    has_moved_rows = any(row != named_rows[line] for line, row in rows_by_line.items())
    can_match_by_name = not (has_moved_rows or (stale_entries and index.has_positional_names))
    matched_labels = []
    missing_entries = []
    unmatched_entries = []
    for entry in entries:
        if entry.label in ("", UNCERTAIN_LABEL):
            continue
        row = rows_by_line.get(
            entry.line_number, named_rows[entry.line_number] if can_match_by_name else None
        )
        if row is not None:
            matched_labels.append((row, strip_zero_decimals(entry.label)))
        elif entry.content_digest or not can_match_by_name:
            missing_entries.append(entry)
        else:
            unmatched_entries.append(entry)
    if unmatched_entries:
        raise InputError(
            f"{path}: these name no item of the target, or more than one. If a spreadsheet has turned them "
            f"into dates or rounded them, open the file with that column as text:"
            f"{format_entries(unmatched_entries)}"
        )
    return matched_labels, missing_entries


def format_entries(entries: Sequence[Entry]) -> str:
    """Returns each entry's line number and item, for a message."""
    return format_list([f"line {entry.line_number}: {entry.item!r:.200}" for entry in entries])


def _match_by_content(entries: Sequence[Entry], index: TargetIndex) -> tuple[dict[int, int], list[Entry]]:
    """Returns the row of each entry's content by line number, and the entries with a stale digest."""
    rows_by_line = {}
    stale_entries = []
    for entry in entries:
        if entry.content_digest:
            row = index.rows_by_key.get(_get_match_key(entry.item))
            if row is not None and index.compute_digest(row) == entry.content_digest:
                rows_by_line[entry.line_number] = row
            else:
                stale_entries.append(entry)
    # Duplicate rows are interchangeable, but each is assigned to one item. Labeled entries have priority.
    labeled_lines = {entry.line_number for entry in entries if entry.label}
    assigned_rows = {row for line, row in rows_by_line.items() if line in labeled_lines}
    rows_by_item: dict[str, int] = {}
    for entry in sorted(stale_entries, key=lambda entry: not entry.label):
        unassigned_rows = (
            row
            for row in index.rows_by_digest.get(entry.content_digest or "", ())
            if row not in assigned_rows
        )
        if (row := rows_by_item.get(entry.item, next(unassigned_rows, None))) is not None:
            rows_by_line[entry.line_number] = rows_by_item[entry.item] = row
            assigned_rows.add(row)
    return rows_by_line, stale_entries


def _format_checksum(name: str, content_digest: str) -> str:
    """Hashes `name` too, to detect a copied line. The prefix h prevents parsing as a number."""
    name_digest = hashlib.sha256(_get_match_key(name).encode(errors="backslashreplace")).hexdigest()
    return f"h{content_digest}{name_digest[:4]}"


def _parse_checksum(name: str, checksum: str) -> str | None:
    content_digest = checksum[1:-4]
    return content_digest if checksum == _format_checksum(name, content_digest) else None


def _disambiguate_items(items: Sequence[str]) -> list[str]:
    """Appends the row index to each item whose match key is empty or not unique."""
    keys = list(map(_get_match_key, items))
    key_counts = Counter(keys)
    return [
        item if key and key_counts[key] == 1 else f"{item} (row {row})".lstrip()
        for row, (item, key) in enumerate(zip(items, keys, strict=True))
    ]


def _is_header(names: Sequence[str]) -> bool:
    """Whether `names` is an annotation header. Extra columns and a missing `guess` are accepted."""
    columns = set(names)
    return (
        set(BASE_COLUMNS) <= columns
        or {"item", "label", CHECKSUM_COLUMN} <= columns
        or columns in ({"item", "label"}, {"id", "label"})
    )


def _get_match_key(item: str) -> str:
    return get_number_key(unicodedata.normalize("NFC", item).strip().replace("\\", "/"))
