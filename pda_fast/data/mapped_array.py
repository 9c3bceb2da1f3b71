"""Memory-mapped feature arrays."""

import math
import mmap
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO
from zipfile import ZIP_STORED, ZipFile

import numpy as np

MIN_MAPPED_BYTES = 2**28  # Smaller arrays are kept in memory.
CHUNK_BYTES = 2**26


def read_array_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Reads a .npy header from `file`, and returns its shape, `fortran_order` and dtype."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def map_from_archive(path: Path, member: str) -> np.ndarray | None:
    """Maps `member` of the .npz at `path`. Returns None if it is compressed or under `MIN_MAPPED_BYTES`."""
    with ZipFile(path) as archive, path.open("rb") as file:
        entry = archive.getinfo(member)
        if entry.compress_type != ZIP_STORED or entry.file_size < MIN_MAPPED_BYTES:
            return None
        # ZIP's local header ends with the lengths of the file name and extra field that precede the data.
        file.seek(entry.header_offset + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        shape, fortran_order, dtype = read_array_header(file)
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran_order else "C")


def create_scratch_matrix(row_count: int, column_count: int, directory: Path | None = None) -> np.ndarray:
    """Returns an uninitialized float32 matrix [row_count, column_count].

    A large one is backed by a temporary file: in `directory` if it fits, otherwise in the system's.
    """
    shape = (row_count, column_count)
    byte_count = 4 * row_count * column_count
    for candidate_directory in (directory, None) if byte_count >= MIN_MAPPED_BYTES else ():
        with suppress(OSError), tempfile.TemporaryFile(dir=candidate_directory) as file:
            # Reserve the space: on a full disk, a write to a mapped page raises SIGBUS.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, byte_count)
            return np.memmap(file, np.float32, "w+", shape=shape)
    return np.empty(shape, np.float32)


def release_pages(matrix: np.ndarray) -> None:
    """Removes a mapped `matrix` from the process's resident set. Its pages stay in the page cache."""
    if isinstance(mapping := getattr(matrix, "_mmap", None), mmap.mmap):
        mapping.madvise(mmap.MADV_DONTNEED)


def take_rows(matrix: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """Returns a contiguous float32 copy of `matrix[rows]`."""
    with np.errstate(over="ignore"):  # Overflow gives infinity, which the readers report.
        selected_rows = np.array(matrix[rows], np.float32, order="C")
    release_pages(matrix)
    return selected_rows


def iter_chunks(matrix: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the index of the first row and a float32 copy for each `CHUNK_BYTES` of rows in `matrix`."""
    chunk_rows = max(1, CHUNK_BYTES // (4 * math.prod(matrix.shape[1:])))
    for start_row in range(0, len(matrix), chunk_rows):
        yield start_row, take_rows(matrix, slice(start_row, start_row + chunk_rows))
