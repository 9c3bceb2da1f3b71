"""The benchmark's tasks, by `suite/name`. Target labels are used only to score the last step."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.encoders.cases import PAIRS as RAW_PAIRS

OFFICE_CLASSES = (0, 1, 5, 10, 11, 12, 15, 16, 17, 22)
OFFICE = "features/office31_resnet50"
# No constant of the criterion was chosen on these pairs.
HELD_OUT_PAIRS = [
    (OFFICE, "webcam", "amazon"),
    ("features/office31_dinov2_small", "amazon", "dslr"),
    ("shifts/covertype", "comanche_peak", "rawah"),
    ("shifts/cwru", "load3", "load1"),
    ("shifts/dsads_people", "person3", "person4"),
    ("shifts/fsdd", "george", "lucas"),
    ("shifts/gas", "batch6", "batch9"),
    ("shifts/intents", "clinc", "hwu"),
    ("shifts/pancreas", "wang", "xin"),
    ("shifts/uji_wifi", "month15", "month25_other_phone"),
]
UNSHIFTED_DOMAINS = [
    ("shifts/covertype", "comanche_peak"),
    ("shifts/digits", "mnist"),
    ("shifts/intents", "clinc"),
    ("shifts/nsl_kdd", "train"),
    ("shifts/uji_wifi", "month02"),
]


class Task(NamedTuple):
    source: Tensor
    source_labels: Tensor
    target: Tensor
    target_labels: Tensor


def get_task_builders(data: Path) -> dict[str, Callable[[int], Task]]:
    """Maps each task's name to a function from the seed to the task."""

    def bind_pair(directory: str, source: str, target: str, classes: Sequence[int] | float) -> Callable:
        return partial(load_pair, data / directory, source, target, classes)

    builders = {
        "tuning/office": bind_pair(OFFICE, "amazon", "webcam", OFFICE_CLASSES),
        "tuning/digits": bind_pair("shifts/digits", "mnist", "usps", range(5)),
        "tuning/fsdd": bind_pair("shifts/fsdd", "jackson", "theo", range(5)),
        "tuning/dsads": bind_pair("shifts/dsads_people", "person1", "person2", range(0, 19, 2)),
        "tuning/thousand": generate_common_shift,
        "class_shift/offsets": partial(generate_class_shifts, common_std=0.0, class_std=1.2),
        "class_shift/mixed": partial(generate_class_shifts, common_std=1.0, class_std=0.8),
    }
    for directory, source, target in HELD_OUT_PAIRS:
        for suite, fraction in {"held_out": 0.5, "all_classes": 1.0, "one_class": 1e-9}.items():
            builders[f"{suite}/{Path(directory).name}"] = bind_pair(directory, source, target, fraction)
    for directory, domain in UNSHIFTED_DOMAINS:
        for name, fraction in {"half": 0.5, "all": 1.0}.items():
            builders[f"no_shift/{Path(directory).name}-{name}"] = bind_pair(
                directory, domain, domain, fraction
            )
    for family, source, target in RAW_PAIRS:
        builders[f"raw/{source}-{target}"] = bind_pair(f"shifts/{family}", source, target, 0.5)
    for target in ("photo", "marker"):
        builders[f"omniglot/{target}"] = bind_pair("shifts/omniglot", "source", target, 1.0)
    return builders


def load_pair(
    directory: Path, source_name: str, target_name: str, classes: Sequence[int] | float, seed: int
) -> Task:
    """`classes` lists the target's classes, or is the fraction to sample. Equal names split one domain."""
    source, source_labels, class_names = _load_domain(directory / f"{source_name}.npz")
    target, target_labels, target_class_names = _load_domain(directory / f"{target_name}.npz")
    target_labels = torch.tensor([class_names.index(name) for name in target_class_names])[target_labels]
    rng = np.random.default_rng([zlib.crc32((source_name + target_name).encode()), seed])
    if source_name == target_name:
        source_rows, target_rows = torch.from_numpy(rng.permutation(len(source))).chunk(2)
        source, source_labels = source[source_rows], source_labels[source_rows]
        target, target_labels = target[target_rows], target_labels[target_rows]
    if isinstance(classes, float):
        present_classes = np.intersect1d(target_labels, source_labels)
        classes = rng.choice(
            present_classes, math.ceil(classes * len(present_classes)), replace=False
        ).tolist()
    is_selected = torch.isin(target_labels, torch.tensor(classes))
    if source.ndim == 2:
        mean = source.mean(0)
        scale = source.std(0) + 0.1 * source.std(0).mean()
    else:
        scale, mean = torch.std_mean(source)
    return Task(
        (source - mean) / scale,
        source_labels,
        (target[is_selected] - mean) / scale,
        target_labels[is_selected],
    )


def _load_domain(path: Path) -> tuple[Tensor, Tensor, list[str]]:
    with np.load(path) as arrays:
        features = torch.from_numpy(arrays["features"]).float()
        return features, torch.from_numpy(arrays["labels"]).long(), arrays["classes"].tolist()


def generate_common_shift(seed: int) -> Task:
    """Returns a task of 1,000 Gaussian classes. The target holds 40 of them, all shifted by one offset."""
    sample_normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    centers = sample_normal(1000, 24)
    source_labels = torch.arange(1000).repeat(10)
    target_labels = torch.arange(40).repeat(25)
    source = centers[source_labels] + 0.3 * sample_normal(len(source_labels), 24)
    target = centers[target_labels] + 0.3 * sample_normal(len(target_labels), 24) + sample_normal(24)
    return Task(source, source_labels, target, target_labels)


def generate_class_shifts(seed: int, common_std: float, class_std: float) -> Task:
    """Returns a task of 60 Gaussian classes. The target holds 20, each shifted by an independent offset."""
    sample_normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    centers = sample_normal(60, 24)
    shifted_centers = centers + common_std * sample_normal(24) + class_std * sample_normal(60, 24)
    source_labels = torch.arange(60).repeat(40)
    target_labels = torch.arange(20).repeat(40)
    source = centers[source_labels] + 0.6 * sample_normal(len(source_labels), 24)
    target = shifted_centers[target_labels] + 0.6 * sample_normal(len(target_labels), 24)
    return Task(source, source_labels, target, target_labels)
