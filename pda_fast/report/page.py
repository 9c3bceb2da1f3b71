"""Render report.html, a self-contained page with no scripts and no external resources."""

import base64
import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from pda_fast.data.dataset import DatasetInputs
from pda_fast.data.images import open_image
from pda_fast.inference.predictions import Predictions
from pda_fast.report.plots import FeatureSample, render_curves, render_tsne

MAX_LISTED_CLASSES = 40  # the row limit of an uncollapsed table, and of the confusion matrix
MAX_EXTRA_CONFUSION_COLUMNS = 10  # the limit on predicted classes that have no row in the matrix
MAX_EXAMPLES = 1200  # the limit on examples over all classes, but every shared class gets at least two
MAX_UNKNOWN_EXAMPLES = 18
MIN_TSNE_ROWS = 8  # the minimum count of distinct rows for a t-SNE plot
THUMBNAIL_SIZE = (96, 96)


@dataclass(frozen=True)
class ReportData:
    """The inputs of `write_report`."""

    summary: Mapping[str, Any]  # the contents of summary.json
    target: DatasetInputs
    predictions: Predictions
    unadapted: np.ndarray  # [target rows]: the class indices that the unadapted classifier gives
    true_labels: Sequence[str | None]  # [target rows]: None where a row is not scored
    steps: Sequence[int]
    curves: Mapping[str, Sequence[float]]  # by title: one value for each of `steps`
    sample: FeatureSample
    to_label: Sequence[int]  # indices of the target rows to annotate


def write_report(path: Path, data: ReportData) -> None:
    """Writes the HTML report of `data` to `path`."""
    predictions = data.predictions
    sample = data.sample
    shared_classes = set(data.summary["shared_classes"])
    predicted_counts = np.bincount(predictions.predicted, minlength=len(predictions.classes))
    unadapted_counts = np.bincount(data.unadapted, minlength=len(predictions.classes))
    uncertain_classes = set(data.summary["uncertain_classes"])
    class_entries = [
        {
            "index": index,
            "name": name,
            "weight": weight,
            "count": predicted_counts[index],
            "unadapted_count": unadapted_counts[index],
            "shared": name in shared_classes,
            "uncertain": name in uncertain_classes,
        }
        for index, (name, weight) in enumerate(data.summary["class_weights"].items())
    ]
    class_entries.sort(key=lambda entry: -entry["weight"])
    shared_entries = [entry for entry in class_entries if entry["shared"]]
    group_size = int(np.clip(MAX_EXAMPLES // (2 * len(shared_entries)), 1, 4))
    unknown_rows = np.flatnonzero(predictions.unknown)
    unknown_rows = unknown_rows[np.argsort(-predictions.novelty[unknown_rows], kind="stable")]
    has_tsne = len(np.unique(np.concatenate([sample.source, sample.target]), axis=0)) >= MIN_TSNE_ROWS
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pda_fast.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("report.html").render(
        summary=data.summary,
        descriptions=data.summary["class_names"],
        row_count=len(data.true_labels),
        shared=shared_entries,
        borderline=[entry for entry in class_entries if entry["uncertain"] and not entry["shared"]],
        absent=[entry for entry in class_entries if not entry["uncertain"] and not entry["shared"]],
        recalls=_compute_recalls(data),
        max_weight=class_entries[0]["weight"],
        max_listed=MAX_LISTED_CLASSES,
        curves=_encode_data_uri("svg+xml", render_curves(data.steps, data.curves).encode()),
        tsne=has_tsne and _encode_data_uri("svg+xml", render_tsne(sample).encode()),
        omitted_classes=sorted(shared_classes - set(sample.target_classes.tolist())),
        plotted_class_count=len({*sample.source_classes.tolist(), *sample.target_classes.tolist()}),
        confident_fraction=np.mean(predictions.confidence > 0.9),
        to_label=[_build_example(data, row) for row in data.to_label],
        unknown=[_build_example(data, row) for row in unknown_rows[:MAX_UNKNOWN_EXAMPLES]],
        confusion=_build_confusion_matrix(data),
        examples=[
            (entry["name"], _build_example_groups(data, entry["index"], group_size))
            for entry in shared_entries
        ],
    )
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _encode_data_uri(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _build_example_groups(
    data: ReportData, class_index: int, group_size: int
) -> list[tuple[str, list[dict[str, Any]]]]:
    """Returns the class's most and least confident rows, as two titled groups."""
    predictions = data.predictions
    rows = np.flatnonzero(predictions.predicted == class_index)
    rows = rows[np.argsort(-predictions.confidence[rows], kind="stable")].tolist()
    top_rows = rows[: min(group_size, (len(rows) + 1) // 2)]
    groups = {"Most certain": top_rows, "Least certain": rows[len(top_rows) :][::-1][:group_size]}
    return [(title, [_build_example(data, row) for row in group]) for title, group in groups.items()]


def _build_example(data: ReportData, row: int) -> dict[str, Any]:
    predictions = data.predictions
    return {
        "item": data.target.items[row],
        "label": predictions.classes[predictions.predicted[row]],
        "unadapted_label": predictions.classes[data.unadapted[row]],
        "confidence": predictions.confidence[row],
        "image": _encode_thumbnail(data.target.files[row]) if data.target.files else None,
    }


def _encode_thumbnail(path: str) -> str | None:
    try:
        image = open_image(path, max(THUMBNAIL_SIZE))
    except (OSError, ValueError):  # A file that was changed during training must not fail the run.
        return None
    image.thumbnail(THUMBNAIL_SIZE)
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=70)
    return _encode_data_uri("jpeg", jpeg.getvalue())


def _compute_recalls(data: ReportData) -> list[dict[str, Any]]:
    """Returns the recall of each class that has true labels, refined and unrefined, the lowest first."""
    classes = data.predictions.classes
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices.get(label or "", -1) for label in data.true_labels])
    label_counts = np.bincount(labels[labels >= 0], minlength=len(classes))
    correct_counts, unadapted_correct_counts = (
        np.bincount(labels[labels == predicted], minlength=len(classes))
        for predicted in (data.predictions.predicted, data.unadapted)
    )
    recalls = [
        {
            "name": classes[index],
            "count": label_counts[index],
            "recall": correct_counts[index] / label_counts[index],
            "unadapted_recall": unadapted_correct_counts[index] / label_counts[index],
        }
        for index in np.flatnonzero(label_counts).tolist()
    ]
    return sorted(recalls, key=lambda entry: entry["recall"])


def _build_confusion_matrix(data: ReportData) -> dict[str, Any] | None:
    """Returns the counts for the most frequent true labels, or None if no row has a label."""
    predicted_labels = (data.predictions.classes[index] for index in data.predictions.predicted.tolist())
    cell_counts = Counter(
        pair for pair in zip(data.true_labels, predicted_labels, strict=True) if pair[0] is not None
    )
    if not cell_counts:
        return None
    label_totals = Counter(filter(None, data.true_labels))
    labels = sorted(name for name, _ in label_totals.most_common(MAX_LISTED_CLASSES))
    extra_counts: Counter[str] = Counter()
    for (label, predicted), cell_count in cell_counts.items():
        extra_counts[predicted] += cell_count * (label in labels and predicted not in labels)
    columns = labels + [
        name for name, cell_count in extra_counts.most_common(MAX_EXTRA_CONFUSION_COLUMNS) if cell_count
    ]
    rows = [(label, [cell_counts[label, predicted] for predicted in columns]) for label in labels]
    if any(sum(row_counts) < label_totals[label] for label, row_counts in rows):
        columns = [*columns, "(others)"]
        rows = [(label, [*row_counts, label_totals[label] - sum(row_counts)]) for label, row_counts in rows]
    return {"columns": columns, "rows": rows}
