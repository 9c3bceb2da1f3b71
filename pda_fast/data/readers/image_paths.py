"""Resolve the image paths that a list or a table contains."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize

from pda_fast.data.file_names import decode_file_name, encode_file_name, normalize_spelling
from pda_fast.data.readers.image_directory import IMAGES_DIRECTORY
from pda_fast.data.readers.options import ReadOptions

T = TypeVar("T")
PROBED_ENTRY_COUNT = 50


class PathResolver:
    """Resolves listed paths against `directory`. With `strip_prefix`, leading components may be dropped."""

    def __init__(self, directory: Path, strip_prefix: bool = False) -> None:
        self.directory = str(directory)
        self.strip_prefix = strip_prefix
        self._directories_by_parent: dict[str, list[str]] = {}
        self._parent_by_file: dict[str, str] = {}

    def find_file(self, listed_path: str) -> str | None:
        """Returns the existing file, or None. Accepts Windows separators and macOS's decomposed accents."""
        if "\0" in listed_path:
            return None
        parent_path, separator, name = listed_path.replace("\\", "/").rpartition("/")
        if (parent := parent_path + separator) not in self._directories_by_parent:
            self._directories_by_parent[parent] = self._find_directories(parent)
        spellings = [name] if name.isascii() else [name, normalize("NFC", name), normalize("NFD", name)]
        for directory in self._directories_by_parent[parent]:
            for spelling in spellings:
                if os.path.isfile(file := os.path.join(directory, encode_file_name(spelling))):
                    # Two listed paths that differ only in a stripped prefix must not resolve to one file.
                    is_unique = (
                        not self.strip_prefix or self._parent_by_file.setdefault(file, parent) == parent
                    )
                    return file if is_unique else None
        return None

    def _find_directories(self, parent: str) -> list[str]:
        components = [component for component in parent.split("/") if component not in ("", ".")]
        if not self.strip_prefix:
            directory = _resolve_directory("/" if parent.startswith("/") else self.directory, components)
        else:  # Use the longest existing suffix, so that a missing file cannot match another of its name.
            suffixes = (
                _resolve_directory(self.directory, components[start:]) for start in range(len(components) + 1)
            )
            directory = next(filter(None, suffixes), None)
        return [directory, os.path.join(directory, IMAGES_DIRECTORY)] if directory else []


def find_subdirectory(directory: str, name: str) -> str | None:
    """Returns the subdirectory `name`, or else the only one that equals it under `normalize_spelling`."""
    if os.path.isdir(exact_path := os.path.join(directory, encode_file_name(name))):
        return exact_path
    key = normalize_spelling(name)
    try:
        with os.scandir(directory) as entries:
            matches = [
                entry.path
                for entry in entries
                if entry.is_dir() and normalize_spelling(decode_file_name(entry.name)) == key
            ]
    except OSError:
        return None
    return matches[0] if len(matches) == 1 else None


def _resolve_directory(directory: str, parts: Sequence[str]) -> str | None:
    """Treats an `images` level as optional, since copies of a dataset differ in whether they have one."""
    for component in parts:
        subdirectory = find_subdirectory(directory, component) or find_subdirectory(
            os.path.join(directory, IMAGES_DIRECTORY), component
        )
        if not subdirectory and component != IMAGES_DIRECTORY:
            return None
        directory = subdirectory or directory
    return directory


def select_resolver(
    path: Path, options: ReadOptions, entries: Sequence[T], resolve: Callable[[T, PathResolver], object]
) -> PathResolver:
    """Returns one resolver for all `entries` of the list or table at `path`.

    The candidates are `options.root`, the directory of `path`, and its parent. The first for which `resolve`
    is true on the most sampled entries is selected.
    """
    resolvers = [PathResolver(options.root, strip_prefix=True)] if options.root else []
    resolvers += [PathResolver(path.parent), PathResolver(path.parent / os.pardir)]
    sample = entries[:: max(1, len(entries) // PROBED_ENTRY_COUNT)]
    return max(resolvers, key=lambda resolver: sum(bool(resolve(entry, resolver)) for entry in sample))


def describe_search_path(path: Path, options: ReadOptions) -> str:
    """Returns a sentence for error messages that names the directories `select_resolver` searched."""
    if options.root:
        return f"Searched `root` {options.root}, {path.parent.resolve()} and its parent."
    return (
        f"Searched {path.parent.resolve()} and its parent; "
        "if the files are elsewhere, pass their directory as `root`."
    )


def can_skip_missing(missing_count: int, total_count: int, options: ReadOptions) -> bool:
    """Whether `skip_broken` applies. If most files are missing, the search directory is wrong instead."""
    return options.skip_broken and 2 * missing_count < total_count
