"""A fitted model's accuracy on later batches, and its drift warnings.

python -m benchmarks.adaptation.new_batches DATA
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer

from benchmarks.adaptation.evaluation import compute_accuracy, create_task
from benchmarks.adaptation.problem import LabeledRows
from benchmarks.adaptation.shifts import SUITE_PAIRS, generate_unshifted_problems, read_pair, sample_targets
from benchmarks.adaptation.suite import build_domains
from pda_fast.data.loaders import FeatureLoader
from pda_fast.inference.predictions import predict_rows
from pda_fast.training.config import TrainingConfig
from pda_fast.training.trainer import train_model


def split_target(target: LabeledRows) -> tuple[LabeledRows, LabeledRows]:
    """Returns two thirds of `target` to adapt to, and the other third."""
    is_later = np.arange(len(target.labels)) % 3 == 0
    return target.select_rows(~is_later), target.select_rows(is_later)


def generate_cases(data: Path) -> Iterator[tuple[LabeledRows, LabeledRows, dict[str, LabeledRows]]]:
    """Yields a source, a target, and later batches by name."""
    for family, pairs in SUITE_PAIRS.items():
        for pair in pairs:
            source, full_target = read_pair(data, family, pair)
            target, later_batch = split_target(dict(sample_targets(full_target, pair, 0))["half"])
            batches = {
                "The target": target,
                "Its other third": later_batch,
                "Other classes": full_target.select_classes(np.setdiff1d(full_target.labels, target.labels)),
                "The same classes in the source": source.select_classes(target.labels),
            }
            yield source, target, batches
    for problem in generate_unshifted_problems(data):
        source, full_target = build_domains(problem)
        target, later_batch = split_target(full_target)
        yield source, target, {"An unshifted target": target, "The other third of that": later_batch}


def main(data: Path) -> None:
    config = TrainingConfig(device="cpu")
    scores = defaultdict(list)
    for source, target, batches in generate_cases(data):
        task = create_task(source, target, config)
        model = train_model(task, config).model
        for name, batch in batches.items():
            predictions = predict_rows(model, FeatureLoader(batch.features, task.device))
            accuracy = compute_accuracy(predictions.predicted, batch.labels)
            has_drifted = bool(predictions.get_drift_warning())
            scores[name].append(
                (accuracy, has_drifted, predictions.unfamiliar.mean(), predictions.unknown.mean())
            )
    for name, rows in scores.items():
        accuracy, has_drifted, unfamiliar_fraction, unknown_fraction = np.transpose(rows)
        print(
            f"{name}: {accuracy.mean():.1f}% correct, {unfamiliar_fraction.mean():.1%} unfamiliar, "
            f"{unknown_fraction.mean():.1%} unknown; drift warnings on {has_drifted.sum():.0f} of {len(rows)}"
        )


if __name__ == "__main__":
    typer.run(main)
