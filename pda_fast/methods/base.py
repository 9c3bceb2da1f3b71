"""The interface between a method and the training loop."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pda_fast.class_weights import ClassWeights
from pda_fast.data.loaders import BatchLoader
from pda_fast.models.network import Network

MAX_LAYER_WIDTH = 65_536


@dataclass(frozen=True)
class Batch:
    """Source rows followed by target rows. It holds no target labels."""

    inputs: Tensor  # [n, ...]
    labels: Tensor  # [source rows]
    target_rows: Tensor | None = None  # [target rows], their indices in the target dataset

    @property
    def is_source(self) -> Tensor:
        """A boolean mask [n] that is True for the source rows."""
        return torch.arange(len(self.inputs), device=self.inputs.device) < len(self.labels)

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Splits a tensor [n, ...] into its source rows and its target rows."""
        return rows[: len(self.labels)], rows[len(self.labels) :]


@dataclass(frozen=True)
class TargetBlock:
    """The network's current outputs for a contiguous range of target rows, without augmentation."""

    rows: slice
    features: Tensor  # [rows, D]
    probs: Tensor  # [rows, K]


@dataclass(frozen=True)
class Setup:
    """The first argument of a method's constructor."""

    network: Network
    pairs_per_sample: int | None = None  # Class-wise discriminators sampled per row. None is exact.
    process_group: "torch.distributed.ProcessGroup | None" = None  # Shards class-wise discriminators.
    target_size: int = 0  # The number of target rows.
    discriminator_dtype: torch.dtype = torch.float32
    world_size: int = 1  # The number of ranks that each batch is split over.
    # A method may inspect `source` and `source_labels` in its constructor, but must not train on them.
    source: BatchLoader | None = None
    source_labels: np.ndarray | None = None


class Method(nn.Module):
    """A loss for training `self.network`, and the extra modules that the loss needs.

    The keyword-only arguments of a subclass's constructor are its options, and must have defaults.
    Checkpoints hold its parameters and buffers, so keep any other state in a buffer.
    """

    needs_pixels: ClassVar[bool] = False  # The method cannot run on frozen features.
    source_loss_needs_target: ClassVar[bool] = False  # If False, `source_loss` may get no target rows.
    adapts_network: bool = True  # Training uses the target, which biases the head towards its classes.
    refines: ClassVar[bool] = False  # The default of the `refine` setting.
    # If False, frozen features train a network only if `steps` is set, or if nothing else would classify.
    trains_on_frozen_features: ClassVar[bool] = True

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.network = setup.network

    def loss(self, batch: Batch, progress: float) -> Tensor:
        """The objective of one step. `progress` runs from 0 to 1 over training."""
        raise NotImplementedError

    def source_loss(self, batch: Batch) -> Tensor:
        """The objective before `progress` 0, while an untrained encoder learns the source's classes."""
        source, _ = batch.split(batch.inputs)
        return cross_entropy(self.network(source)[1], batch.labels)

    def source_weights(self) -> ClassWeights | None:
        """γ to sample source rows by, or None for uniform sampling. Only `observe_target` may change it."""
        return None

    def observe_block(self, block: TargetBlock) -> None:
        """Called at intervals with each block of the target in turn, just before `observe_target`."""

    def observe_target(self, probs: Tensor, progress: float) -> None:
        """Called at intervals with the probabilities [rows, K] of the target, subsampled if it is large."""
