"""Read the user's annotations of target items."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pda_fast.data.annotation_csv import TargetIndex, format_entries, match_entries, read_entries
from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.joining import concatenate_datasets
from pda_fast.data.label_encoding import (
    index_annotation_labels,
    resolve_annotation_labels,
    resolve_target_labels,
)
from pda_fast.data.pairing import find_matching_rows
from pda_fast.data.readers.image_directory import is_image_name
from pda_fast.exceptions import InputError, format_list

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TargetAnnotations:
    """The target-domain rows that the user has labeled. Training uses them, and scoring excludes them."""

    inputs: DatasetInputs | np.ndarray  # n rows, in the form of the target's
    labels: np.ndarray  # [n]: indices into the run's classes
    target_rows: np.ndarray  # [n]: each row's index in the target, or -1 if the target lacks it


class AnnotationFile(NamedTuple):
    """One input's annotations, before `merge_annotations` encodes their class names."""

    dataset: Dataset
    target_rows: np.ndarray


def read_annotation_csv(
    path: Path, target: DatasetInputs, index: TargetIndex, classes: Sequence[str]
) -> AnnotationFile | None:
    """Returns the annotations in a file like `to_label.csv`, or None if `path` is another kind of input.

    `index` covers the rows of `target`, as they were before any table encoding.
    """
    if (entries := read_entries(path, classes)) is None:
        return None
    try:
        matched_labels, missing_entries = match_entries(path, entries, index)
    except InputError:
        if all(is_image_name(entry.item) and (path.parent / entry.item).is_file() for entry in entries):
            return None  # It lists images that are not in the target.
        raise
    if missing_entries:
        message = (
            f"{path}: the target has changed since this file was written, and no longer has these items' "
            "content. If the names still denote the same items, delete the column 'checksum'."
        )
        if not matched_labels:
            raise InputError(message + format_entries(missing_entries))
        logger.warning("%s Their labels are not used:%s", message, format_entries(missing_entries))
    input_order = index.input_order
    if not matched_labels:
        raise InputError(f"{path} has no labels; enter them in its column 'label', and save it as CSV.")
    # Sorting makes the result independent of line order.
    matched_labels.sort(key=lambda match: input_order[match[0]])
    rows = input_order[[row for row, _ in matched_labels]]
    labels = resolve_annotation_labels([label for _, label in matched_labels], classes)
    dataset = Dataset(target, [None] * len(input_order)).select(rows.tolist())
    return AnnotationFile(dataset.with_labels(labels), rows)


def match_annotated_dataset(
    dataset: Dataset, source: Dataset, target: DatasetInputs, classes: Sequence[str]
) -> AnnotationFile:
    """Resolves the labels of `dataset` against `classes`, and finds its rows in `target` by their content."""
    labels = list(filter(None, resolve_target_labels(dataset, source, classes)))
    labels = resolve_annotation_labels(labels, classes)
    if all(map(str.isdecimal, labels)) and not any(map(str.isdecimal, classes)):
        raise InputError(
            f"{dataset.inputs.path}: its labels are numbers, which are not classes of the source; "
            f"use names such as {classes[0]!r}."
        )
    return AnnotationFile(dataset.with_labels(labels), find_matching_rows(target, dataset.inputs))


def merge_annotations(
    files: Sequence[AnnotationFile], target: DatasetInputs, source_classes: Sequence[str]
) -> tuple[TargetAnnotations, list[str]]:
    """Returns the annotations with each target row once, and `source_classes` followed by any new classes."""
    dataset = concatenate_datasets([file.dataset for file in files])
    target_rows = np.concatenate([file.target_rows for file in files])
    class_names = resolve_annotation_labels(list(filter(None, dataset.labels)), source_classes)
    first_indices: dict[int, int] = {}
    unique_indices = []
    for index, row in enumerate(target_rows.tolist()):
        if row < 0 or first_indices.setdefault(row, index) == index:
            unique_indices.append(index)
        elif class_names[index] != class_names[first_indices[row]]:
            raise InputError(
                f"`target_annotations` labels {target.items[row]!r} as both "
                f"{class_names[first_indices[row]]!r} and {class_names[index]!r}; keep one."
            )
    labels, new_classes = index_annotation_labels(
        [class_names[index] for index in unique_indices], source_classes
    )
    if new_classes:
        logger.warning(
            "These labels are not classes of the source, and become new ones:%s", format_list(new_classes)
        )
    annotations = TargetAnnotations(
        dataset.select(unique_indices).inputs, np.array(labels), target_rows[unique_indices]
    )
    return annotations, [*source_classes, *new_classes]
