"""Writes result files atomically."""

import csv
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TextIO

from pda_fast.exceptions import InputError

STAGING_PREFIX = ".partial-"
FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


@contextmanager
def stage_files(directory: Path, outdated: Iterable[Path] = (), last: str | None = None) -> Iterator[Path]:
    """Yields a staging directory whose files move into `directory` only if the block succeeds.

    Parameters
    ----------
    directory
        The destination, which is created if necessary.
    outdated
        Files to remove just before the move.
    last
        The name of a file that is removed first and moved last, so that it marks a complete set.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory, prefix=STAGING_PREFIX) as name:
        staging_directory = Path(name)
        yield staging_directory
        paths = sorted(staging_directory.iterdir(), key=lambda path: (path.name == last, path.name))
        for path in paths:  # Without fsync, a power failure could leave an empty file under the new name.
            with path.open("rb") as file:
                os.fsync(file.fileno())
        if last:
            (directory / last).unlink(missing_ok=True)
        for path in outdated:
            path.unlink(missing_ok=True)
        for path in paths:
            path.replace(directory / path.name)


def check_writable(directory: Path) -> None:
    """Raises `InputError` if `stage_files` could not write to `directory`. Creates nothing."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
        raise InputError(f"{ancestor} is not a writable directory; choose another `output_directory`.")


def remove_partial_files(directory: Path) -> None:
    """Removes the staging directories that a killed process left in `directory`."""
    for staging_directory in directory.glob(f"{STAGING_PREFIX}*"):
        shutil.rmtree(staging_directory, ignore_errors=True)


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Writes `rows` to `path` as UTF-8, with the escaping of `print_csv`."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        print_csv(file, rows)


def print_csv(file: TextIO, rows: Iterable[Sequence[str]]) -> None:
    """Writes `rows` to `file`, and escapes each cell that a spreadsheet would evaluate as a formula."""
    csv.writer(file).writerows([_escape_cell(cell) for cell in row] for row in rows)


def write_json(path: Path, content: object) -> None:
    """Writes `content` to `path` as indented UTF-8 JSON."""
    text = json.dumps(content, indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")


def unescape_cell(cell: str) -> str:
    """Returns `cell` without the leading apostrophe that `print_csv` added, if any."""
    return cell[1:] if cell.startswith("'") and _escape_cell(cell[1:]) == cell else cell


def _escape_cell(cell: str) -> str:
    """A leading apostrophe makes a spreadsheet treat a cell such as `=A1` as text."""
    return f"'{cell}" if FORMULA_START.match(cell) and not SIGNED_NUMBER.fullmatch(cell) else cell
