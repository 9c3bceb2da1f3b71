"""Sample the training batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np
import torch
from torch import Tensor

from pda_fast.class_weights import ClassWeights
from pda_fast.data.loaders import BatchLoader, move_to_device
from pda_fast.methods.base import Batch
from pda_fast.training.task import Task
from pda_fast.utils.distributed import get_rank_slice, get_world_size

# Annotated rows per batch, as a fraction of `batch_size`, so that a large source does not dominate the loss.
ANNOTATED_FRACTION = 1 / 6


@dataclass(frozen=True)
class BatchConfig:
    batch_size: int  # Rows per domain, summed over all ranks.
    seed: int
    includes_target: bool = True
    source_weights: ClassWeights | None = None  # γ, if the source's rows are sampled by it.


def iter_batches(task: Task, config: BatchConfig, step_range: range, first_step: int) -> Iterator[Batch]:
    """Yields this rank's shard of each batch of `step_range`, from `first_step` on.

    Rows and augmentations depend only on the seed, the step and γ, and not on `first_step`.
    """
    steps = range(first_step, step_range.stop)

    def sample_stream(
        loader: BatchLoader,
        candidates: np.ndarray,
        row_count: int,
        rng: np.random.Generator,
        weights: ClassWeights | None = None,
    ) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yields each step's inputs and their row indices, sampled from `candidates`."""
        # With equal shards, the mean of the ranks' means is the global mean.
        row_count += -row_count % get_world_size(task.group)
        shard = get_rank_slice(row_count, task.group)
        stream_seed = int(rng.spawn(1)[0].integers(2**32))
        sampled_indices: Iterable[np.ndarray]
        if weights is None:
            sampled_indices = islice(
                iter_shuffled_indices(len(candidates), row_count, rng), steps.start, steps.stop
            )
        else:
            generator = torch.Generator().manual_seed((stream_seed + step_range.start) % 2**32)
            flat_indices = weights.draw(
                torch.as_tensor(task.source_labels), len(step_range) * row_count, generator
            )
            sampled_indices = (
                flat_indices.cpu().numpy().reshape(-1, row_count)[first_step - step_range.start :]
            )
        rows_to_load, rows_to_yield = tee(candidates[indices[shard]] for indices in sampled_indices)
        augmentation_seeds = (
            np.random.default_rng([stream_seed, step]).integers(2**32, size=row_count)[shard]
            for step in steps
        )
        return zip(loader.load_batches(rows_to_load, augmentation_seeds), rows_to_yield, strict=True)

    source_rng, target_rng, annotated_rng = np.random.default_rng(config.seed).spawn(3)
    source_rows = np.arange(len(task.source))
    streams = [sample_stream(task.source, source_rows, config.batch_size, source_rng, config.source_weights)]
    stream_labels = [task.source_labels]
    if task.annotations and task.annotated:
        trainable_rows = np.flatnonzero(task.annotations.labels < task.source_class_count)
        if len(trainable_rows):
            row_count = min(len(trainable_rows), max(1, round(ANNOTATED_FRACTION * config.batch_size)))
            streams.append(sample_stream(task.annotated, trainable_rows, row_count, annotated_rng))
            stream_labels.append(task.annotations.labels)
    if config.includes_target:
        streams.append(sample_stream(task.target, np.arange(len(task.target)), config.batch_size, target_rng))
    for stream_batches in zip(*streams, strict=True):
        inputs, stream_rows = zip(*stream_batches, strict=True)
        labels = np.concatenate(
            [labels[rows] for labels, rows in zip(stream_labels, stream_rows, strict=False)]
        )
        target_rows = move_to_device(stream_rows[-1], task.device) if config.includes_target else None
        yield Batch(torch.cat(inputs), move_to_device(labels, task.device), target_rows)


def iter_shuffled_indices(row_count: int, batch_size: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yields full batches of indices into `row_count` rows indefinitely, from consecutive shuffled epochs."""
    queue = np.empty(0, dtype=np.int64)
    while True:
        while len(queue) < batch_size:
            queue = np.concatenate([queue, rng.permutation(row_count)])
        yield queue[:batch_size]
        queue = queue[batch_size:]
