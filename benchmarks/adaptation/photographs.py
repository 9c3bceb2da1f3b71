"""Problems on features of photographs: Office-31, and ImageNet to Caltech."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import permutations, product
from pathlib import Path

import numpy as np

from benchmarks.adaptation.problem import (
    Domains,
    LabeledRows,
    Problem,
    add_unknown_rows,
    sample_classes,
    sample_long_tail,
    sample_rows,
)

BACKBONES = {"resnet50": "resnet50.tv_in1k", "dinov2_small": "vit_small_patch14_dinov2.lvd142m"}
PAIRS = list(permutations(("amazon", "dslr", "webcam"), 2))
STANDARD_CLASSES = (0, 1, 5, 10, 11, 12, 15, 16, 17, 22)
# Leopard and cheetah, keyboard and space bar, laptop and notebook, monitor and screen.
NEAR_SYNONYMS = {293: 288, 810: 508, 681: 620, 782: 664}


@cache
def read_features(path: Path) -> LabeledRows:
    with np.load(path) as file:
        return LabeledRows(file["features"].astype(np.float32), file["labels"].astype(np.int64))


def read_office(data: Path, backbone: str, domain: str) -> LabeledRows:
    return read_features(data / "features" / f"office31_{backbone}" / f"{domain}.npz")


def generate_office_problems(data: Path, standard: bool) -> Iterator[Problem]:
    """Yields the six standard tasks on each backbone, or long-tailed, small and open-set targets."""
    for index, (backbone, pair) in enumerate(product(BACKBONES, PAIRS)):
        class_count = (5, 10, 20, 31)[index % 4]
        row_count = (24, 36, 60)[index % 3]
        unknown_fraction = (0.1, 0.2, 0.3)[index % 3]
        samplers: list[tuple[str, str, Callable[..., Domains]]] = [
            ("long_tailed", str(class_count), partial(_sample_long_tailed_target, class_count)),
            ("small", f"{row_count}rows", partial(_sample_small_target, row_count)),
            ("unknown_rows", f"{unknown_fraction:.0%}", partial(_sample_open_set_target, unknown_fraction)),
        ]
        if standard:
            samplers = [
                (f"office31_{backbone}", "10", lambda s, t, _: (s, t.select_classes(STANDARD_CLASSES)))
            ]
        for family, name_suffix, sampler in samplers:
            name = f"{backbone}/{'-'.join(pair)}/{name_suffix}"
            yield Problem(family, name, partial(_sample_pair, sampler, data, backbone, pair))


def _sample_pair(
    sampler: Callable[..., Domains],
    data: Path,
    backbone: str,
    pair: tuple[str, str],
    rng: np.random.Generator,
) -> Domains:
    return sampler(*(read_office(data, backbone, domain) for domain in pair), rng)


def _sample_long_tailed_target(
    size: int, source: LabeledRows, target: LabeledRows, rng: np.random.Generator
) -> Domains:
    return source, sample_long_tail(sample_classes(target, size, rng), rng)


def _sample_small_target(
    rows: int, source: LabeledRows, target: LabeledRows, rng: np.random.Generator
) -> Domains:
    return source, sample_rows(sample_classes(target, int(rng.integers(3, 16)), rng), rows, rng)


def _sample_open_set_target(
    fraction: float, source: LabeledRows, target: LabeledRows, rng: np.random.Generator
) -> Domains:
    return add_unknown_rows(source, target, fraction, rng)


def create_imagenet_problem(data: Path) -> Problem:
    directory = data / "features" / "imagenet_caltech17_resnet50"

    def build_domains(_: np.random.Generator) -> Domains:
        source = read_features(directory / "imagenet.npz")
        target = read_features(directory / "caltech.npz")
        with np.load(directory / "imagenet.npz") as imagenet, np.load(directory / "caltech.npz") as caltech:
            source_class_indices = imagenet["classes"].searchsorted(caltech["classes"])
        return source, LabeledRows(target.features, source_class_indices[target.labels])

    return Problem("imagenet_caltech", "resnet50/imagenet-caltech/17", build_domains, BACKBONES["resnet50"])
