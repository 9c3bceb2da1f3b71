"""Write a run's `to_label.csv` and preserve the user's edits to the previous one."""

import logging
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from pda_fast.data.annotation_csv import (
    TargetIndex,
    build_csv_rows,
    has_only_label_edits,
    match_entries,
    read_entries,
)
from pda_fast.data.label_encoding import resolve_annotation_labels
from pda_fast.data.run_data import RunData
from pda_fast.exceptions import InputError
from pda_fast.storage.atomic_write import write_csv
from pda_fast.storage.migrations.checkpoint import migrate_summary
from pda_fast.storage.output_directory import PREDICTIONS_FILE, TO_LABEL_FILE, read_summary
from pda_fast.training.finalization import TrainingResult
from pda_fast.training.run_fingerprint import ITEMS_KEY

logger = logging.getLogger(__name__)


def write_annotation_csv(
    staging: Path, output_directory: Path, data: RunData, result: TrainingResult, fingerprint: dict[str, Any]
) -> None:
    """Writes `to_label.csv` into `staging`, with a backup of the one in `output_directory` if it has edits.

    Unused labels are carried over if the previous run had the target in `fingerprint`.
    """
    target_index = TargetIndex(data.raw_target, data.input_order)
    input_rows = data.input_order.argsort()
    labels: dict[int, str] = {}
    if data.annotations:
        row_label_pairs = zip(
            data.annotations.target_rows.tolist(), data.annotations.labels.tolist(), strict=True
        )
        labels = {int(input_rows[row]): data.classes[label] for row, label in row_label_pairs if row >= 0}
    if (previous_path := output_directory / TO_LABEL_FILE).exists():
        summary = _read_previous_summary(output_directory)
        is_same_target = all(
            summary["identity"].get(key) == fingerprint[key] for key in ("target", ITEMS_KEY)
        )
        previous_labels, is_complete = _read_previous_labels(
            previous_path, target_index, data.classes, summary["to_label_columns"]
        )
        if is_same_target and (unused_rows := previous_labels.keys() - labels.keys()):
            logger.warning(
                "%s contains %d labels that are not in `target_annotations`. They are preserved as its last "
                "rows; pass it as `target_annotations` to use them.",
                previous_path,
                len(unused_rows),
            )
            labels = previous_labels | labels
        if not (is_complete and previous_labels.items() <= labels.items()):
            _back_up_file(previous_path, staging)
    suggested_rows = input_rows[result.rows_to_annotate].tolist()
    predicted_indices = result.predictions.predicted[data.input_order]
    predicted_labels = {row: data.classes[predicted_indices[row]] for row in (*suggested_rows, *labels)}
    descriptions = dict(zip(data.classes, result.predictions.class_descriptions, strict=False))
    rows = build_csv_rows(target_index, predicted_labels, suggested_rows, labels, descriptions)
    write_csv(staging / TO_LABEL_FILE, rows)


def _read_previous_summary(output_directory: Path) -> dict[str, Any]:
    try:
        summary = read_summary(output_directory)
    except InputError:
        summary = None
    return migrate_summary(summary or {"identity": {}})


def _read_previous_labels(
    path: Path, index: TargetIndex, classes: Sequence[str], header: Sequence[str]
) -> tuple[dict[int, str], bool]:
    """Returns the file's labels by row index, and whether they are all of the user's edits."""
    try:
        entries = read_entries(path, classes) or []
        matched_entries, _ = match_entries(path, entries, index)
        names = resolve_annotation_labels([name for _, name in matched_entries], classes)
        labels = dict(zip((row for row, _ in matched_entries), names, strict=True))
        has_all_labels = len(labels) == sum(bool(entry.label) for entry in entries)
        return labels, has_all_labels and has_only_label_edits(path, path.with_name(PREDICTIONS_FILE), header)
    except InputError:
        return {}, False


def _back_up_file(path: Path, staging: Path) -> None:
    names = (f"kept_labels_{index}.csv" for index in count(1))
    name = next(name for name in names if not (path.parent / name).exists())
    shutil.copyfile(path, staging / name)
    logger.warning("%s has edits that cannot be merged; a backup is saved as %s.", path, name)
