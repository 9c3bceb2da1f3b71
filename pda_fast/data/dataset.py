"""The dataset type that every reader returns."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pda_fast.data.column_names import normalize_column_name
from pda_fast.data.mapped_array import iter_chunks
from pda_fast.utils.threads import map_files

# Reading every file of a larger dataset would delay the first step by minutes.
MAX_EAGER_FILES = 10_000
METADATA_FINGERPRINT_PREFIX = "metadata:"


@dataclass(frozen=True)
class DatasetInputs:
    """A dataset without its labels: the only part of a target that training can access."""

    path: Path
    kind: Literal["directory", "list", "features"]
    items: Sequence[str]  # Each row's `item` in predictions.csv.
    files: Sequence[str] = ()  # Paths are strings, since building a million Path objects is slow.
    features: np.ndarray | None = None  # [n, D], [n, channels, length] or [n, channels, height, width]
    columns: Sequence[str] = ()  # The feature names, if the input is a table with a header.
    force_eager: bool = False  # Hash and decode every file at startup, ignoring `MAX_EAGER_FILES`.
    # `categories` holds each table column's category names, which its values index, or None if numeric.
    # Until `encode_table` has been applied, NaN is a missing value.
    categories: Sequence[Sequence[str] | None] = ()
    excluded_columns: Mapping[str, str] = field(default_factory=dict)  # Maps a title to the reason.
    preview: Any = None  # A `pyarrow.Table` of the target table's cells that an annotator needs.

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of `features`. Empty for images."""
        return () if self.features is None else self.features.shape[1:]

    @property
    def is_lazy(self) -> bool:
        """Whether files are identified by metadata and opened on demand, as above `MAX_EAGER_FILES`."""
        return len(self.files) > MAX_EAGER_FILES and not self.force_eager

    @cached_property
    def file_stats(self) -> np.ndarray:
        """int64 [n, 2]: each file's size in bytes and modification time in nanoseconds, or -1 if missing."""
        return np.fromiter(map(_stat_file, self.files), (np.int64, 2), len(self.files))

    @cached_property
    def digests(self) -> list[bytes]:
        """The SHA-256 digest of each image file's content."""
        return map_files(hash_file, self.files, "Hashing images")


@dataclass(frozen=True)
class Dataset:
    """Inputs and their labels."""

    inputs: DatasetInputs
    labels: Sequence[str | None]  # Class names; None for an unlabeled row.
    declared_classes: Sequence[str] = ()  # Class directories or the `classes` array, including empty classes.

    def select(self, rows: Sequence[int]) -> "Dataset":
        """Returns the subset with the row indices `rows`, in that order, without `declared_classes`."""
        inputs = self.inputs
        subset = replace(
            inputs,
            items=[inputs.items[row] for row in rows],
            files=[inputs.files[row] for row in rows] if inputs.files else (),
            features=None if inputs.features is None else inputs.features[list(rows)],
            preview=None if inputs.preview is None else inputs.preview.take(np.array(rows, np.int64)),
        )
        if "digests" in vars(inputs):  # Hashing every file again could take minutes.
            vars(subset)["digests"] = [inputs.digests[row] for row in rows]
        if "file_stats" in vars(inputs):
            vars(subset)["file_stats"] = inputs.file_stats[list(rows)]
        return Dataset(subset, [self.labels[row] for row in rows])

    def with_labels(self, labels: Sequence[str | None]) -> "Dataset":
        """Returns a copy with `labels`, one for each row."""
        return replace(self, labels=labels)

    def compute_fingerprint(self) -> str:
        """Returns a digest of the content, labels and column names. It does not depend on any path.

        For a lazy dataset, each file's size and modification time are hashed instead of its content.
        """
        columns = list(map(normalize_column_name, self.inputs.columns))
        digest = hashlib.sha256(json.dumps([self.labels, columns]).encode())
        if self.inputs.is_lazy:
            digest.update(self.inputs.file_stats.astype("<i8").tobytes())
            return METADATA_FINGERPRINT_PREFIX + digest.hexdigest()
        if self.inputs.features is None:
            digest.update(b"".join(self.inputs.digests))
        else:
            if self.inputs.features.ndim > 2:  # The same values in another shape train a different encoder.
                digest.update(json.dumps(self.inputs.features.shape).encode())
            for _, chunk in iter_chunks(self.inputs.features):
                digest.update(chunk.data)
        return digest.hexdigest()


def hash_file(file: str) -> bytes:
    """Returns the SHA-256 digest of `file`, or b"" if it is unreadable, which decoding reports later."""
    try:
        if not os.path.isfile(file):  # Opening a FIFO would block.
            return b""
        with open(file, "rb", buffering=0) as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    except OSError:
        return b""


def _stat_file(file: str) -> tuple[int, int]:
    try:
        status = os.stat(file)
    except OSError:
        return -1, -1
    return status.st_size, status.st_mtime_ns
