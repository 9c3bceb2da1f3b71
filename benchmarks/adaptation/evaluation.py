"""Run one problem through the trainer, which never sees the target's labels, and score the result."""

from collections.abc import Collection
from typing import Any

import numpy as np

from benchmarks.adaptation.baselines import SKADA_METHODS, fit_extra_trees, fit_regression, predict_with_skada
from benchmarks.adaptation.photographs import NEAR_SYNONYMS
from benchmarks.adaptation.problem import UNKNOWN, LabeledRows, Problem
from benchmarks.adaptation.suite import build_domains
from pda_fast.data.annotations import TargetAnnotations
from pda_fast.refinement.annotations import SUGGESTED_ANNOTATION_COUNT
from pda_fast.training.config import TrainingConfig
from pda_fast.training.finalization import DomainSamples, TrainingResult, draw_samples
from pda_fast.training.task import Task, build_task
from pda_fast.training.trainer import train_model, train_network

HIGH_CONFIDENCE = 0.9
CLASSIFIERS = {"regression": fit_regression, "trees": fit_extra_trees}


def create_task(
    source: LabeledRows, target: LabeledRows, config: TrainingConfig, annotated_rows: np.ndarray | None = None
) -> Task:
    """Returns the task, which holds the target's labels only for `annotated_rows`."""
    classes = [str(label) for label in range(source.labels.max() + 1)]
    annotations = None
    if annotated_rows is not None:
        annotated_target = target.select_rows(annotated_rows)
        annotations = TargetAnnotations(annotated_target.features, annotated_target.labels, annotated_rows)
    return build_task(classes, source.features, source.labels, target.features, config, annotations)


def create_config(problem: Problem) -> TrainingConfig:
    backbone = problem.pretrained_backbone
    return TrainingConfig(device="cpu", backbone=backbone, pretrained_head=bool(backbone))


def compute_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """Returns the percentage correct, over the rows of source classes."""
    return round(100 * float(np.mean((predicted == labels)[labels != UNKNOWN])), 2)


def compute_balanced_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean recall, in percent, over the source classes in `labels`."""
    recalls = [np.mean(predicted[labels == label] == label) for label in np.setdiff1d(labels, [UNKNOWN])]
    return round(100 * float(np.mean(recalls)), 2)


def draw_problem_samples(problem: Problem) -> tuple[DomainSamples, np.ndarray]:
    """Returns the inputs of the refinement, and the true labels of their target rows."""
    source, target = build_domains(problem)
    config = create_config(problem)
    task = create_task(source, target, config)
    samples = draw_samples(train_network(task, config).network, task).drop_outliers()
    return samples, target.labels[samples.target_rows]


def evaluate_problem(problem: Problem, baselines: Collection[str], with_annotations: bool) -> dict[str, Any]:
    """Returns the problem's record. `baselines` are keys of `CLASSIFIERS` or of `SKADA_METHODS`."""
    source, target = build_domains(problem)
    config = create_config(problem)
    result = train_model(create_task(source, target, config), config)
    predictions = result.predictions
    predicted = {"default": predictions.predicted, "unadapted": result.unrefined_labels}
    confidence = {"default": predictions.confidence}
    for name in baselines:
        if name in SKADA_METHODS:
            predicted[name] = predict_with_skada(name, source, target.features)
        else:
            probs = CLASSIFIERS[name](source).predict_proba(target.features)
            predicted[name] = probs.argmax(1)
            confidence[name] = probs.max(1)
    if problem.pretrained_backbone:
        predicted["with synonyms"] = np.array(
            [NEAR_SYNONYMS.get(label, label) for label in predictions.predicted]
        )
    shared_classes = set(map(int, predictions.get_shared_classes()))
    present_classes = set(target.labels.tolist()) - {UNKNOWN}
    uncertain_classes = set(map(int, predictions.get_uncertain_classes()))
    is_confident = {name: values > HIGH_CONFIDENCE for name, values in confidence.items()}
    record = {
        "family": problem.family,
        "name": problem.name,
        "rows": len(target.labels),
        "accuracy": {name: compute_accuracy(labels, target.labels) for name, labels in predicted.items()},
        "balanced_accuracy": {
            name: compute_balanced_accuracy(predicted[name], target.labels) for name in confidence
        },
        "confident_and_wrong": {
            name: [int(mask.sum()), int((predicted[name] != target.labels)[mask].sum())]
            for name, mask in is_confident.items()
        },
        "confidence": round(float(predictions.confidence.mean()), 4),
        "warnings": list(result.warnings),
        "shared_f1": round(
            2 * len(shared_classes & present_classes) / (len(shared_classes) + len(present_classes)), 4
        ),
        # [uncertain count, class count] of the incorrect, then the correct, `shared_classes` entries.
        "uncertain": [
            [len(classes & uncertain_classes), len(classes)]
            for classes in (shared_classes ^ present_classes, shared_classes & present_classes)
        ],
        "flagged": [
            [int(predictions.unknown[mask].sum()), int(mask.sum())]
            for mask in (target.labels != UNKNOWN, target.labels == UNKNOWN)
        ],
    }
    if with_annotations and problem.name.endswith("/half"):
        record["with_annotations"] = _evaluate_with_annotations(source, target, result)
    return record


def _evaluate_with_annotations(
    source: LabeledRows, target: LabeledRows, result: TrainingResult
) -> dict[str, float]:
    """Returns the accuracy on the unannotated rows, after annotating the suggested rows."""
    rows = result.rows_to_annotate[:SUGGESTED_ANNOTATION_COUNT]
    config = TrainingConfig(device="cpu")
    predicted = {
        "default": train_model(create_task(source, target, config, rows), config).predictions.predicted,
        "regression": fit_regression(source, target.select_rows(rows)).predict(target.features),
    }
    return {
        name: compute_accuracy(np.delete(labels, rows), np.delete(target.labels, rows))
        for name, labels in predicted.items()
    }
