"""Score a finished run and write its outputs. No other training module reads the target's labels."""

import platform
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pda_fast.data.annotation_csv import get_header
from pda_fast.data.loaders import BatchLoader
from pda_fast.data.run_data import RunData
from pda_fast.models.network import Network
from pda_fast.models.serialization import save_model
from pda_fast.refinement.annotations import SUGGESTED_ANNOTATION_COUNT
from pda_fast.report.page import ReportData, write_report
from pda_fast.report.plots import FeatureSample
from pda_fast.report.scores import compute_score
from pda_fast.storage.atomic_write import write_csv, write_json
from pda_fast.storage.output_directory import MODEL_FILE, PREDICTIONS_FILE, REPORT_FILE, SUMMARY_FILE
from pda_fast.training.finalization import TrainingResult
from pda_fast.training.task import Task

MAX_PLOTTED_CLASSES = 10  # The number of distinguishable colors.
MIN_PLOTTED_SHARED_CLASSES = 7
PLOTTED_ROWS_PER_CLASS = 20


def write_results(
    directory: Path,
    data: RunData,
    task: Task,
    result: TrainingResult,
    fingerprint: dict[str, Any],
    format_message: Callable[[str], str],
) -> dict[str, Any]:
    """Writes the model, the predictions, the report and the summary into `directory`. Returns the summary.

    `format_message` rewrites the parameter names in warnings for the front end.
    """
    predictions = result.predictions
    target = data.target.inputs
    is_annotated = data.get_annotated_mask()
    annotated_count = int(is_annotated.sum())
    true_labels = [
        None if annotated else label
        for label, annotated in zip(data.get_target_labels(), is_annotated, strict=True)
    ]
    score = compute_score(predictions.predicted, true_labels, task.classes)
    diagnostics = result.diagnostics
    rows_to_annotate = result.rows_to_annotate[:SUGGESTED_ANNOTATION_COUNT].tolist()
    summary = {
        "shared_classes": predictions.get_shared_classes(),
        "uncertain_classes": predictions.get_uncertain_classes(),
        "class_weights": predictions.get_class_weights(),
        "class_names": dict(zip(predictions.classes, predictions.class_descriptions, strict=False)),
        **asdict(replace(score, unlabelled_rows=score.unlabelled_rows - annotated_count)),
        "unrefined_accuracy": compute_score(result.unrefined_labels, true_labels, task.classes).accuracy,
        "trained_on_rows": annotated_count,
        "warnings": {name: format_message(message) for name, message in result.warnings.items()},
        "trust": diagnostics and {"verdict": diagnostics.verdict, **asdict(diagnostics)},
        "unknown_items": int(predictions.unknown.sum()),
        "to_label": [target.items[row] for row in rows_to_annotate],
        "to_label_columns": get_header(data.raw_target, bool(predictions.class_descriptions)),
        "excluded_columns": data.get_excluded_columns(),
        "seed": result.config.seed,
        "options": data.paths.to_json() | asdict(result.config),
        "versions": get_versions(),
        "identity": fingerprint,
    }
    save_model(result.model, directory / MODEL_FILE)
    header, *rows = predictions.iter_csv_rows(target.items)
    write_csv(directory / PREDICTIONS_FILE, [header, *(rows[row] for row in data.input_order)])
    predicted_labels = [task.classes[index] for index in predictions.predicted.tolist()]
    report = ReportData(
        summary,
        target,
        predictions,
        result.unrefined_labels,
        true_labels,
        [snapshot.step for snapshot in result.snapshots],
        _compute_curves(result, true_labels),
        sample_features(result.model.network, task, predicted_labels, summary["shared_classes"]),
        rows_to_annotate,
    )
    write_report(directory / REPORT_FILE, report)
    write_json(directory / SUMMARY_FILE, summary)
    return summary


def get_versions() -> dict[str, str]:
    """Returns the versions of Python and of the installed packages that affect results."""
    packages = ("pda-fast", "torch", "torchvision", "timm", "numpy", "pillow")
    installed_versions = {
        name: package.version for name in packages for package in islice(distributions(name=name), 1)
    }
    return {"python": platform.python_version()} | installed_versions


@torch.no_grad()
def sample_features(
    network: Network, task: Task, target_labels: Sequence[str | None], shared_classes: Collection[str]
) -> FeatureSample:
    """Returns learned features to plot, from the largest `shared_classes` and from some absent classes.

    `target_labels` holds each target row's class name.
    """
    rng = np.random.default_rng(0)
    row_counts = Counter(target_labels)
    classes_by_size = sorted(shared_classes, key=lambda name: (-row_counts[name], name))
    absent_classes = rng.permutation([name for name in task.classes if not row_counts[name]]).tolist()
    plotted_classes = classes_by_size[
        : max(MIN_PLOTTED_SHARED_CLASSES, MAX_PLOTTED_CLASSES - len(absent_classes))
    ]
    plotted_classes += absent_classes[: MAX_PLOTTED_CLASSES - len(plotted_classes)]

    def encode_sample(loader: BatchLoader, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows_by_class = (rng.permutation(np.flatnonzero(labels == name)) for name in plotted_classes)
        rows = np.concatenate([class_rows[:PLOTTED_ROWS_PER_CLASS] for class_rows in rows_by_class])
        features = torch.cat([network.encode(inputs) for inputs in loader.load_rows(rows)])
        return features.cpu().numpy(), labels[rows]

    source = encode_sample(task.source, np.array(task.classes)[task.source_labels])
    target = encode_sample(task.target, np.array([name or "" for name in target_labels]))
    return FeatureSample(*source, *target)


def _compute_curves(result: TrainingResult, true_labels: Sequence[str | None]) -> dict[str, list[float]]:
    snapshots = result.snapshots
    curves = {
        "Loss": [snapshot.loss for snapshot in snapshots],
        "Mean confidence on the target": [snapshot.confidence for snapshot in snapshots],
    }
    scores = (compute_score(snapshot.predicted, true_labels, result.model.classes) for snapshot in snapshots)
    if accuracies := [score.accuracy for score in scores if score.accuracy is not None]:
        curves["Accuracy on the target"] = accuracies
    return curves
