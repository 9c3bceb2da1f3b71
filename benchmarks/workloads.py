"""The shapes and inputs that are timed."""

import os
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pda_fast.loss.feature_maps import flatten_positions

DROPOUT = 0.5
SHARED_CLASSES = 17
LOGITS_FILE = Path(os.environ.get("PDA_FAST_LOGITS", "../shared/data/features/imagenet_caltech17_logits.npz"))


@dataclass(frozen=True)
class Shape:
    name: str
    classes: int
    in_features: int
    hidden: tuple[int, ...]
    rows: int = 72
    side: int = 1  # If `side` > 1, each `side`² rows are the pixels of one feature map.

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.in_features, *self.hidden, 1)

    @property
    def weights_per_class(self) -> int:
        return sum(fan_in * fan_out for fan_in, fan_out in pairwise(self.widths))

    def __str__(self) -> str:
        unit = "rows" if self.side == 1 else "pixels"
        return f"{self.classes} × {'→'.join(map(str, self.widths))}, {self.rows:,} {unit}"


OFFICE = Shape("office", 31, 256, (1024, 1024))
CALTECH = Shape("caltech", 256, 256, (256,))
IMAGENET = Shape("imagenet", 1000, 2048, (128,))
PIXELS = Shape("segmentation", 19, 256, (64,), rows=65536, side=128)
STANDARD = (OFFICE, CALTECH, IMAGENET)


class WorkloadInputs(NamedTuple):
    features: Tensor
    probs: Tensor
    is_source: Tensor

    def to_rows(self) -> "WorkloadInputs":
        """Flattens feature maps to one row per pixel."""
        if self.features.ndim == 2:
            return self
        pixel_count = self.features.shape[2:].numel()
        return WorkloadInputs(
            flatten_positions(self.features),
            flatten_positions(self.probs),
            self.is_source.repeat_interleave(pixel_count),
        )


def get_logits_origin() -> str:
    return "real" if LOGITS_FILE.exists() else "synthetic"


@cache
def _load_logits() -> tuple[Tensor, Tensor]:
    """Returns a 1,000-class head's logits on one source row per class, and on target rows of 17 classes."""
    if LOGITS_FILE.exists():
        with np.load(LOGITS_FILE) as arrays:
            return torch.from_numpy(arrays["source"]).float(), torch.from_numpy(arrays["target"]).float()
    generator = torch.Generator().manual_seed(0)

    def synthesize_logits(labels: Tensor, margin: float) -> Tensor:
        logits = 2.5 * torch.randn(len(labels), 1000, generator=generator)
        logits[range(len(labels)), labels] = margin + 3 * torch.randn(len(labels), generator=generator)
        return logits

    return synthesize_logits(torch.arange(1000), 14.0), synthesize_logits(
        torch.arange(1000) % SHARED_CLASSES * 58, 12.0
    )


def make_inputs(shape: Shape, uniform: bool = False, seed: int = 0) -> WorkloadInputs:
    """Returns a batch of half source rows and half target rows.

    Below 1,000 classes the softmax is over the target's main classes and a random choice of the others.
    Above 1,000, the added classes get the minimum logit.
    """
    generator = torch.Generator().manual_seed(0)
    source, target = _load_logits()
    ranked_classes = target.softmax(1).mean(0).argsort(descending=True)
    other_classes = ranked_classes[SHARED_CLASSES:][
        torch.randperm(1000 - SHARED_CLASSES, generator=generator)
    ]
    classes = torch.cat([ranked_classes[:SHARED_CLASSES], other_classes])[: shape.classes].sort().values
    source_count = shape.rows // 2
    generator.manual_seed(seed)  # The rows depend on `seed`; the classes do not.
    source_rows = classes[torch.randint(len(classes), (source_count,), generator=generator)]
    target_rows = torch.randint(len(target), (shape.rows - source_count,), generator=generator)
    logits = torch.cat([source[source_rows], target[target_rows]])[:, classes]
    logits = torch.nn.functional.pad(logits, (0, shape.classes - len(classes)), value=logits.min().item())
    probs = (torch.zeros_like(logits) if uniform else logits).softmax(1)
    features = torch.randn(shape.rows, shape.in_features, generator=generator).relu()
    is_source = torch.arange(shape.rows) < source_count
    if shape.side > 1:
        feature_maps = (
            x.view(-1, shape.side, shape.side, x.shape[1]).movedim(-1, 1) for x in (features, probs)
        )
        features, probs = (x.contiguous() for x in feature_maps)
        is_source = is_source[:: shape.side**2]
    return WorkloadInputs(features.requires_grad_(), probs, is_source)
