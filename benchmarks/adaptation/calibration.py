"""Fit the coefficients of `confidence`, and test them on held-out families.

python -m benchmarks.adaptation.calibration DATA
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import typer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from benchmarks.adaptation.evaluation import HIGH_CONFIDENCE, draw_problem_samples
from benchmarks.adaptation.problem import Problem
from benchmarks.adaptation.suite import PARTS
from pda_fast.refinement.active_learning import rank_rows_to_annotate
from pda_fast.refinement.annotations import SUGGESTED_ANNOTATION_COUNT
from pda_fast.refinement.config import RefinementConfig
from pda_fast.refinement.fit import UNLABELED, fit_refinement

ROWS_PER_TASK = 100


def sample_outcomes(problem: Problem) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields sampled rows' confidence features and correctness mask, without and then with annotations."""
    samples, labels = draw_problem_samples(problem)
    labels = torch.from_numpy(labels)
    target = samples.target
    for _ in range(2 if problem.name.endswith("/half") else 1):
        result = fit_refinement(samples.source, target, None, samples.logits.shape[1], RefinementConfig())
        is_annotated = target.labels != UNLABELED
        if result.classifier.config.shift_weight > 0.5 and not is_annotated.all():
            rows = np.random.default_rng(0).choice(np.flatnonzero(~is_annotated), ROWS_PER_TASK)
            yield result.confidence_features[rows].numpy(), (result.probs.argmax(1) == labels)[rows].numpy()
        ranking = rank_rows_to_annotate(result.classifier.directions, result.probs, is_annotated)
        rows = ranking[:SUGGESTED_ANNOTATION_COUNT]
        target = replace(target, labels=target.labels.index_put((rows,), labels[rows]))


def main(data: Path) -> None:
    outcomes = [
        (features, is_correct, np.full(len(is_correct), problem.family))
        for problem in PARTS["shifts"](data)
        for features, is_correct in sample_outcomes(problem)
    ]
    features, is_correct, families = map(np.concatenate, zip(*outcomes, strict=True))
    model = LogisticRegression().fit(features, is_correct)
    print("Coefficients:", np.append(model.coef_, model.intercept_).round(2))
    folds = LeaveOneGroupOut().split(features, groups=families)
    confidence = cross_val_predict(model, features, is_correct, cv=folds, method="predict_proba")[:, 1]
    is_unannotated = features[:, -1] == 0
    is_confident = confidence[is_unannotated] > HIGH_CONFIDENCE
    error_rate = 1 - is_correct[is_unannotated][is_confident].mean()
    print(f"Families left out: {is_confident.mean():.1%} confident, and {error_rate:.1%} of those wrong")


if __name__ == "__main__":
    typer.run(main)
