"""The interface that loads a dataset's rows as batches of tensors, and its implementation for arrays."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pda_fast.data.mapped_array import take_rows

MAX_INFERENCE_BATCH_SIZE = 1024
# This limit keeps the activations of an inference batch of signals or small images in the CPU cache.
MAX_VALUES_PER_BATCH = 2**17


class BatchLoader(Protocol):
    """Yields float32 batches [batch size, *row shape] on the training device."""

    def __len__(self) -> int: ...

    def load_batches(
        self, indices: Iterable[np.ndarray], seeds: Iterable[np.ndarray] | None = None
    ) -> Iterator[Tensor]:
        """Yields one batch for each array of row `indices`.

        Images are augmented if `seeds` has a matching array, with one seed for each row.
        """

    def load_rows(self, indices: np.ndarray) -> Iterator[Tensor]:
        """Yields the rows `indices` in order, without augmentation, in batches sized for inference."""


@dataclass(frozen=True)
class FeatureLoader:
    """The `BatchLoader` of an array."""

    features: np.ndarray  # [n, D], [n, channels, length] or [n, channels, height, width]
    device: torch.device

    def __len__(self) -> int:
        return len(self.features)

    def load_batches(
        self, indices: Iterable[np.ndarray], seeds: Iterable[np.ndarray] | None = None
    ) -> Iterator[Tensor]:
        for rows in indices:
            yield move_to_device(take_rows(self.features, rows), self.device)

    def load_rows(self, indices: np.ndarray) -> Iterator[Tensor]:
        batch_size = MAX_INFERENCE_BATCH_SIZE
        if self.features.ndim > 2:
            max_values = MAX_VALUES_PER_BATCH * (16 if self.device.type == "cuda" else 1)
            batch_size = min(batch_size, max(8, max_values // math.prod(self.features.shape[1:])))
        return self.load_batches(split_indices(indices, batch_size))


def move_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies `array` through pinned memory, since a copy from pageable memory synchronizes with the GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def split_indices(indices: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Splits `indices` [n] into consecutive batches. Only the last may be shorter than `batch_size`."""
    return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
