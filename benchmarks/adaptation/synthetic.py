"""Synthetic problems: sensors in mixed units, thousands of rare classes, and a large, noisy source."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from benchmarks.adaptation.problem import Domains, LabeledRows, Problem

SENSOR_SHAPES = ((4, 10), (5, 16), (6, 24), (8, 32), (10, 20), (10, 50))  # classes, columns
SENSOR_TARGET_ROWS = 1000


def create_sensor_domains(classes: int, columns: int, mix: str, rng: np.random.Generator) -> Domains:
    """Class 0 is a healthy machine. Faults come in pairs, mild and severe, that differ in amplitude alone.

    The target is another machine: each sensor has its own gain and offset, and each fault's mean is
    perturbed. Half of the columns are skewed, and the units span six orders of magnitude.
    """
    directions = rng.normal(size=(classes, columns)) * (rng.random((classes, columns)) < 0.6)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-9)
    class_indices = np.arange(classes)
    means = (
        directions[(class_indices + 1) // 2]
        * np.where(class_indices % 2, 5.0, 10.0)[:, None]
        * (class_indices > 0)[:, None]
    )
    loadings = rng.normal(size=(2, columns)) * 0.6  # load and temperature affect many sensors at once
    units = 10 ** rng.uniform(-3, 3, columns)
    offsets = rng.uniform(0, 30, columns)
    is_skewed = rng.random(columns) < 0.5

    def sample_readings(labels: np.ndarray, centers: np.ndarray, gain: np.ndarray | float) -> LabeledRows:
        noise = rng.normal(size=(len(labels), columns)) + rng.normal(size=(len(labels), 2)) @ loadings
        values = gain * (centers[labels] + noise)
        values = np.where(is_skewed, 6 * np.exp(values / 6), values)
        return LabeledRows(((values + offsets) * units).astype(np.float32), labels)

    class_order = rng.permutation(classes)
    if mix == "one_class":
        labels = np.full(SENSOR_TARGET_ROWS, class_order[0])
    elif mix == "rare_faults":
        labels = np.concatenate([np.zeros(990, int), np.repeat(class_order[class_order > 0][:2], 5)])
    else:
        labels = rng.choice(class_order[: classes // 2 + 1], SENSOR_TARGET_ROWS)
    target_means = means + rng.normal(0, 0.7, columns) + rng.normal(0, 0.25, means.shape)
    source = sample_readings(np.repeat(class_indices, 200), means, 1.0)
    return source, sample_readings(labels, target_means, rng.lognormal(0, 0.15, columns))


def generate_sensor_problems() -> Iterator[Problem]:
    for mix, (classes, columns) in product(("one_class", "rare_faults", "half"), SENSOR_SHAPES):
        yield Problem(
            "sensors", f"{mix}/{classes}x{columns}", partial(create_sensor_domains, classes, columns, mix)
        )


def create_catalog_domains(classes: int, present: int, rows: int, rng: np.random.Generator) -> Domains:
    """Products in families of ten, with 1 to 5 studio rows each. The target's classes follow Zipf's law."""
    width = 384
    spectrum = np.arange(1, width + 1) ** -0.35

    def sample_noise(count: int, scale: float) -> np.ndarray:
        return (rng.standard_normal((count, width), np.float32) * spectrum * scale).astype(np.float32)

    means = sample_noise(classes // 10, 1.0).repeat(10, axis=0) + sample_noise(classes, 0.55)
    source_labels = np.repeat(np.arange(classes), rng.integers(1, 6, classes))
    frequencies = 1 / np.arange(1, present + 1)
    target_classes = rng.choice(classes, present, replace=False)
    target_labels = rng.choice(target_classes, rows, p=frequencies / frequencies.sum())
    target_means = means + sample_noise(1, 0.7) + sample_noise(classes, 0.35)
    return (
        LabeledRows(means[source_labels] + sample_noise(len(source_labels), 0.9), source_labels),
        LabeledRows(target_means[target_labels] + sample_noise(rows, 1.2), target_labels),
    )


def generate_catalog_problems() -> Iterator[Problem]:
    for shape in ((300, 50, 4000), (3000, 500, 40_000)):
        yield Problem(
            f"catalogue_{shape[0]}", "x".join(map(str, shape)), partial(create_catalog_domains, *shape)
        )


def create_large_source_problem() -> Problem:
    """Returns a problem with 1,000 classes whose means need many rows to estimate."""

    def build_domains(rng: np.random.Generator) -> Domains:
        means = 0.25 * rng.standard_normal((1000, 512), np.float32)

        def sample_rows(labels: np.ndarray) -> LabeledRows:
            return LabeledRows(means[labels] + rng.standard_normal((len(labels), 512), np.float32), labels)

        return sample_rows(np.arange(1000).repeat(100)), sample_rows(np.arange(50).repeat(60))

    return Problem("large_source", "1000x100", build_domains)
