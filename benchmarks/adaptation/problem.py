"""One adaptation problem, and functions that sample a target from a labeled dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

UNKNOWN = -1  # the label of a row that belongs to no source class


@dataclass(frozen=True, eq=False)
class LabeledRows:
    features: np.ndarray  # [n, D]
    labels: np.ndarray  # [n]

    def select_rows(self, rows: np.ndarray) -> "LabeledRows":
        return LabeledRows(self.features[rows], self.labels[rows])

    def select_classes(self, classes: Sequence[int] | np.ndarray) -> "LabeledRows":
        return self.select_rows(np.isin(self.labels, classes))


Domains = tuple[LabeledRows, LabeledRows]


@dataclass(frozen=True)
class Problem:
    family: str
    name: str
    build_domains: Callable[[np.random.Generator], Domains]
    pretrained_backbone: str | None = None  # the backbone whose pretrained head is used

    @classmethod
    def from_domains(cls, family: str, name: str, source: LabeledRows, target: LabeledRows) -> "Problem":
        return cls(family, name, lambda _: (source, target))


def sample_classes(rows: LabeledRows, count: int, rng: np.random.Generator) -> LabeledRows:
    return rows.select_classes(rng.choice(np.unique(rows.labels), count, replace=False))


def sample_long_tail(rows: LabeledRows, rng: np.random.Generator) -> LabeledRows:
    """Over a random order of the classes, the fraction of rows sampled falls geometrically from 1 to 0.05."""
    classes = rng.permutation(np.unique(rows.labels))
    selected_rows = []
    for label, fraction in zip(classes, np.geomspace(1, 0.05, len(classes)), strict=True):
        class_rows = rng.permutation(np.flatnonzero(rows.labels == label))
        selected_rows.append(class_rows[: max(1, round(fraction * len(class_rows)))])
    return rows.select_rows(np.concatenate(selected_rows))


def sample_rows(rows: LabeledRows, count: int, rng: np.random.Generator) -> LabeledRows:
    return rows.select_rows(rng.permutation(len(rows.labels))[:count])


def add_unknown_rows(
    source: LabeledRows, target: LabeledRows, fraction: float, rng: np.random.Generator
) -> Domains:
    """Removes six classes from `source`. Their rows are `fraction` of a target with ten shared classes."""
    classes = rng.permutation(np.unique(source.labels))
    source_classes = np.sort(classes[6:])
    source = source.select_classes(source_classes)
    shared_rows = sample_classes(target.select_classes(source_classes), 10, rng)
    unknown_count = round(len(shared_rows.labels) * fraction / (1 - fraction))
    unknown_rows = sample_rows(target.select_classes(classes[:6]), unknown_count, rng)
    return LabeledRows(source.features, source_classes.searchsorted(source.labels)), LabeledRows(
        np.concatenate([shared_rows.features, unknown_rows.features]),
        np.concatenate(
            [source_classes.searchsorted(shared_rows.labels), np.full(len(unknown_rows.labels), UNKNOWN)]
        ),
    )
