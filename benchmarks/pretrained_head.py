"""Accuracy of runs without a source, compared with the pretrained head alone.

python -m benchmarks.pretrained_head TARGET --backbone NAME [--source PATH]

TARGET holds images in directories named by WordNet id, or the backbone's features with such labels.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from pda_fast.data.loaders import FeatureLoader
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.run_data import RunPaths, read_run_data
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pretrained_head import estimate_class_means, read_head_classes
from pda_fast.training.task import Task, build_task
from pda_fast.training.trainer import train_model

# ImageNet indices of cheetah and leopard, space bar and keyboard, notebook and laptop, screen and monitor.
NEAR_SYNONYMS = {293: 288, 810: 508, 681: 620, 782: 664}
SUBSET_SIZES = (1, 2, 4, 8)
DRAWS_PER_SIZE = 3


def measure_accuracy(task: Task, config: TrainingConfig, labels: np.ndarray) -> np.ndarray:
    """Returns the accuracy in percent of the head, of the run, and of the run with near-synonyms merged."""
    assert task.pretrained_head is not None
    batches = task.target.load_rows(np.arange(len(labels)))
    head_labels = np.concatenate([task.pretrained_head(batch).argmax(1).cpu().numpy() for batch in batches])
    predicted = train_model(task, config).predictions.predicted
    merged_classes = np.array([NEAR_SYNONYMS.get(index, index) for index in range(len(task.classes))])
    is_correct = [
        head_labels == labels,
        predicted == labels,
        merged_classes[predicted] == merged_classes[labels],
    ]
    return 100 * np.mean(is_correct, 1)


def measure_subsets(task: Task, config: TrainingConfig, labels: np.ndarray) -> np.ndarray:
    """Returns the mean of `measure_accuracy` over targets that hold a few random classes of `labels`."""
    assert task.pretrained_head is not None
    features = np.concatenate([batch.cpu() for batch in task.target.load_rows(np.arange(len(labels)))])
    rng = np.random.default_rng(0)
    accuracies = []
    for class_count in np.repeat(SUBSET_SIZES, DRAWS_PER_SIZE):
        is_selected = np.isin(labels, rng.choice(np.unique(labels), class_count, replace=False))
        subset = replace(task, target=FeatureLoader(features[is_selected], task.device))
        if task.is_source_free:
            class_means = estimate_class_means(task.pretrained_head, subset.target)
            subset = replace(subset, source=FeatureLoader(class_means, task.device))
        accuracies.append(measure_accuracy(subset, config, labels[is_selected]))
    return np.mean(accuracies, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument("--backbone")
    parser.add_argument("--source", type=Path, action="append", default=[])
    arguments = parser.parse_args()
    config = TrainingConfig(backbone=arguments.backbone, pretrained_head=True)
    data = read_run_data(
        RunPaths(arguments.source, arguments.target), ReadOptions(), read_head_classes(config)
    )
    source = data.source.inputs if arguments.source else None
    task = build_task(data.classes, source, data.source_labels, data.target.inputs, config)
    labels = np.array([data.classes.index(label) for label in data.get_target_labels()])
    for name, measure in {"all classes": measure_accuracy, "subsets": measure_subsets}.items():
        head_accuracy, run_accuracy, merged_accuracy = measure(task, config, labels)
        print(
            f"{name}: head {head_accuracy:.1f}, run {run_accuracy:.1f}, "
            f"with near-synonyms merged {merged_accuracy:.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
