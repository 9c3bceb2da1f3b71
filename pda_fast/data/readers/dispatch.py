"""Selects the reader for a directory, an image, an image list, a table or a file of arrays."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import decode_file_name
from pda_fast.data.numbers import is_number
from pda_fast.data.readers import svmlight_file
from pda_fast.data.readers.array_files import open_npy, open_npz, open_safetensors, read_arrays
from pda_fast.data.readers.image_directory import METADATA_FILE, is_image_name, read_image_directory
from pda_fast.data.readers.image_list import SEPARATOR_AFTER_SUFFIX, read_image_list
from pda_fast.data.readers.matlab_file import open_mat
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.readers.table_rows import MAX_TITLE_ROWS, QUOTED_HEADER
from pda_fast.data.readers.text import (
    build_format_error,
    get_format_suffix,
    is_binary,
    open_lines,
    read_lines,
    read_utf8,
)
from pda_fast.exceptions import InputError

Reader = Callable[[Path, ReadOptions], Dataset]


def _read_table(path: Path, options: ReadOptions, file_format: str = "delimited") -> Dataset:
    # Imported here, so that runs on images and arrays do not import pyarrow.
    from pda_fast.data.readers.delimited_file import load_delimited
    from pda_fast.data.readers.table_dataset import read_table
    from pda_fast.data.readers.typed_tables import load_json_lines, load_parquet

    loaders = {"delimited": load_delimited, "jsonl": load_json_lines, "parquet": load_parquet}
    return read_table(path, options, loaders[file_format])


BINARY_READERS: dict[str, Reader] = {
    ".npz": partial(read_arrays, opener=open_npz),
    ".npy": partial(read_arrays, opener=open_npy),
    ".safetensors": partial(read_arrays, opener=open_safetensors),
    ".mat": partial(read_arrays, opener=open_mat),
    ".parquet": partial(_read_table, file_format="parquet"),
    ".pq": partial(_read_table, file_format="parquet"),
}
TEXT_READERS: dict[str, Reader] = {
    ".csv": _read_table,
    ".tsv": _read_table,
    ".jsonl": partial(_read_table, file_format="jsonl"),
    ".ndjson": partial(_read_table, file_format="jsonl"),
}
LIST_SUFFIXES = (".txt", ".lst", ".list")
# `is_binary` may not detect these formats. Loading a pickle would execute code.
UNSUPPORTED_SUFFIXES = (
    *(".pkl", ".pickle", ".pt", ".pth"),
    *(".json", ".xml", ".yaml", ".yml", ".arff", ".xls", ".xlsx"),
)


def read_dataset(path: Path, options: ReadOptions | None = None) -> Dataset:
    """Reads the file or directory at `path`, in any supported format, or raises `InputError`."""
    options = options or ReadOptions()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if options.root and not options.root.is_dir():
        raise InputError(f"`root` {options.root} is not a directory.")
    if path.is_dir():
        return _apply_metadata(read_image_directory(path, options.is_source), options)
    if is_image_name(path.name):
        return Dataset(DatasetInputs(path, "list", [decode_file_name(path.name)], [str(path)]), [None])
    if reader := BINARY_READERS.get(path.suffix.lower()):
        return reader(path, options)
    suffix = get_format_suffix(path)
    if suffix in UNSUPPORTED_SUFFIXES or path.is_char_device() or is_binary(path):
        raise build_format_error(path)
    return TEXT_READERS.get(suffix, _read_by_detected_format)(path, options)


def _read_by_detected_format(path: Path, options: ReadOptions) -> Dataset:
    """Detects an image list, svmlight file or table by content, since all can have the suffix .txt."""
    if not path.is_file():  # A pipe can be read only once.
        return read_image_list(path, read_lines(path), options)
    try:
        lines = map(str.strip, open_lines(read_utf8(path)))
    except InputError as error:
        if get_format_suffix(path) in LIST_SUFFIXES or not isinstance(error.__cause__, UnicodeError):
            raise
        raise build_format_error(path) from None
    leading_lines = list(
        islice((line for line in lines if line and not line.startswith("#")), MAX_TITLE_ROWS)
    )
    del lines
    if any(map(svmlight_file.LINE_PATTERN.match, leading_lines)):
        return svmlight_file.read_svmlight(path, options)
    if (
        leading_lines
        and QUOTED_HEADER.fullmatch(leading_lines[0])
        and not SEPARATOR_AFTER_SUFFIX.search(leading_lines[0])
    ):
        return _read_table(path, options)
    if not leading_lines or SEPARATOR_AFTER_SUFFIX.search(leading_lines[-1]):
        return read_image_list(path, read_lines(path), options)
    cells = re.split(r"[\s,;|]+", leading_lines[-1])
    if any(map(is_image_name, cells)) or (len(cells) > 2 and 2 * sum(map(is_number, cells)) > len(cells)):
        return _read_table(path, options)
    try:
        return read_image_list(path, read_lines(path), options)
    except InputError:
        # If the suffixless paths do not exist, the file may be a table of categorical columns.
        if len(leading_lines) < 3 or len(cells) < 3 or not re.search(r"[\t,;|]| \d", leading_lines[-1]):
            raise
    return _read_table(path, options)


def _apply_metadata(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Reads labels from a Hugging Face metadata.jsonl, if `dataset` has no class subdirectories."""
    metadata_path = dataset.inputs.path / METADATA_FILE
    if any(dataset.labels) or not metadata_path.is_file():
        return dataset
    metadata = _read_table(metadata_path, replace(options, root=None, id_column=None), "jsonl")
    labels = dict(zip(map(os.path.normpath, metadata.inputs.files), metadata.labels, strict=False))
    return Dataset(dataset.inputs, [labels.get(os.path.normpath(file)) for file in dataset.inputs.files])
