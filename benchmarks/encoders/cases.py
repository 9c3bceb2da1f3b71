"""The benchmark's tasks. Each builder returns the trainer's inputs, and separately the target's labels."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.encoders.amplitude import CLASS_COUNT, CUES, generate_signals
from benchmarks.encoders.corruptions import CORRUPTIONS
from pda_fast.cli.demo_data import LINE_INTENSITY, build_demo_domains
from pda_fast.data.feature_cache import get_cache_directory
from pda_fast.data.images import open_image
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.training.config import TrainingConfig
from pda_fast.training.task import Task, build_task, build_task_from_datasets

PAIRS = [
    ("digits_raw", "mnist", "usps"),
    ("digits_raw", "usps", "mnist"),
    ("fsdd_raw", "jackson", "george"),
    ("fsdd_raw", "nicolas", "lucas"),
    ("cwru_raw", "load3", "load0"),
    ("cwru_raw", "load0", "load0_fan_sensor"),
]
OTHER_CLASS_FRACTIONS = {"one": 1e-9, "quarter": 0.25, "all": 1.0}
MAX_TARGET_ROWS = 800
# The backbone and image size are small enough to train on a CPU.
PHOTOGRAPH_SETTINGS = {"backbone": "resnet18.tv_in1k", "image_size": 64, "precision": "bfloat16"}


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[TrainingConfig], tuple[Task, np.ndarray]]
    settings: dict[str, Any] = field(default_factory=dict)


def iter_cases(data: Path) -> Iterator[Case]:
    for target in ("photo", "marker"):
        yield Case(
            f"omniglot/{target}",
            partial(_build_array_task, data / "shifts/omniglot", "source", target, None, ""),
        )
    for family, source, target in PAIRS:
        for subset_name, class_fraction in {"half": 0.5, **OTHER_CLASS_FRACTIONS}.items():
            salt = "" if subset_name == "half" else subset_name
            build = partial(_build_array_task, data / "shifts" / family, source, target, class_fraction, salt)
            yield Case(f"{subset_name}/{family}/{source}-{target}", build)
    for cue in CUES:
        yield Case(f"cue/{cue}", partial(_build_cue_task, cue))
    yield Case("grid/numbers", _build_grid_task)
    yield Case(
        "office/amazon-webcam", partial(_build_photograph_task, data / "office31", None), PHOTOGRAPH_SETTINGS
    )
    for name in CORRUPTIONS:
        yield Case(
            f"corrupted/amazon/{name}",
            partial(_build_photograph_task, data / "office31", name),
            PHOTOGRAPH_SETTINGS,
        )


def _build_array_task(
    directory: Path,
    source_name: str,
    target_name: str,
    class_fraction: float | None,
    salt: str,
    settings: TrainingConfig,
) -> tuple[Task, np.ndarray]:
    source, target = (dict(np.load(directory / f"{name}.npz")) for name in (source_name, target_name))
    rows = np.arange(len(target["labels"]))
    if class_fraction:
        rng = np.random.default_rng(zlib.crc32((source_name + target_name + salt).encode()))
        present_classes = np.unique(target["labels"])
        target_classes = rng.choice(
            present_classes, math.ceil(class_fraction * len(present_classes)), replace=False
        )
        rows = rng.permutation(rows[np.isin(target["labels"], target_classes)])[:MAX_TARGET_ROWS]
    classes = source["classes"].tolist()
    labels = source["labels"].astype(np.int64)
    task = build_task(classes, source["features"], labels, target["features"][rows], settings)
    return task, target["labels"][rows]


def _build_cue_task(cue: str, settings: TrainingConfig) -> tuple[Task, np.ndarray]:
    rng = np.random.default_rng(0)
    labels = np.arange(CLASS_COUNT).repeat(80)
    target_labels = np.repeat([2, 5, 6, 7], 80)
    source = generate_signals(cue, labels, 0.0, rng)
    target = generate_signals(cue, target_labels, 0.06, rng)
    return build_task(list(map(str, range(CLASS_COUNT))), source, labels, target, settings), target_labels


def _build_grid_task(settings: TrainingConfig) -> tuple[Task, np.ndarray]:
    """Returns the demo's task, with horizontal and vertical lines on the target images."""
    source, target = build_demo_domains()
    target.images[..., 1::4] += LINE_INTENSITY
    return build_task(list(map(str, range(100))), *source, target.images, settings), target.labels


def _build_photograph_task(
    office_directory: Path, corruption: str | None, settings: TrainingConfig
) -> tuple[Task, np.ndarray]:
    """Returns the Office-31 task from Amazon to Webcam's ten standard classes."""
    lines = [line.split() for line in (office_directory / "webcam_10.txt").read_text().splitlines()]
    list_file = office_directory / "webcam_10.txt"
    if corruption:
        list_file = get_cache_directory() / "suite" / f"webcam-{corruption}" / "list.txt"
        rng = np.random.default_rng(0)
        if not list_file.exists():
            list_file.parent.mkdir(parents=True, exist_ok=True)
            for index, (file, _) in enumerate(lines):
                image = CORRUPTIONS[corruption](open_image(office_directory / file).resize((256, 256)), rng)
                image.save(list_file.with_name(f"{index}.bmp"))
            list_file.write_text("".join(f"{index}.bmp {label}\n" for index, (_, label) in enumerate(lines)))
    target = read_dataset(list_file)
    task = build_task_from_datasets(read_dataset(office_directory / "amazon_31.txt"), target.inputs, settings)
    return task, np.array([task.classes.index(label) for label in target.labels])
