"""The training loop, which is the same for every method."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pda_fast.exceptions import InputError
from pda_fast.methods.base import Batch, Method, TargetBlock
from pda_fast.models.network import Network
from pda_fast.training.batches import BatchConfig, iter_batches
from pda_fast.training.checkpoints import Checkpointer
from pda_fast.training.config import TrainingConfig
from pda_fast.training.optimizers import build_optimizers, compute_lr_factor
from pda_fast.training.schedule import Schedule
from pda_fast.training.task import Task
from pda_fast.training.training_state import TrainingState
from pda_fast.utils.distributed import all_gather, average_gradients, broadcast, get_rank, get_rank_slice
from pda_fast.utils.progress import track_progress

# These limits bound the memory of a pass over the target, which would otherwise grow with rows × classes.
ROWS_PER_BLOCK = 8192
MAX_OBSERVED_PROBABILITIES = 2**25


@dataclass(frozen=True)
class Snapshot:
    """The network's predictions on the target at one step. Curves are scored from these after training."""

    step: int
    predicted: np.ndarray  # [target rows]
    loss: float  # The mean loss since the previous snapshot.
    confidence: float  # The mean confidence over the target rows.


@dataclass(frozen=True)
class Callbacks:
    """Hooks that do not affect the result. `on_snapshot` also receives a resumed run's earlier snapshots."""

    checkpointer: Checkpointer | None = None
    on_snapshot: Callable[[Snapshot], None] = lambda snapshot: None


def train_method(method: Method, task: Task, config: TrainingConfig, callbacks: Callbacks) -> list[Snapshot]:
    """Trains `method` in place up to `config.steps`, and returns at least one snapshot. Collective."""
    loop = TrainingLoop(method, task, config)
    checkpointer = callbacks.checkpointer
    if rank := get_rank(task.group):  # The ranks built the same model, but need different dropout masks.
        torch.manual_seed(int(np.random.default_rng([config.seed, rank]).integers(2**32)))
    if checkpointer and config.steps and (checkpoint := checkpointer.load()):
        loop.load_state(*checkpoint)
        for snapshot in loop.snapshots:
            callbacks.on_snapshot(snapshot)
    elif method.network.backbone and loop.is_adapting:
        loop.observe_target()  # The head is already fitted to the source.
    step_ranges = [steps for steps in loop.schedule.get_step_ranges() if steps.stop > loop.step]
    evaluation_steps = {steps.stop for steps in step_ranges}
    batches = (batch for steps in step_ranges for batch in loop.iter_batches(steps))
    method.train()
    with checkpointer.defer_signals() if checkpointer else nullcontext():
        for batch in track_progress(batches, "Training", loop.schedule.steps - loop.step):
            loop.run_step(batch)
            if loop.step in evaluation_steps:
                callbacks.on_snapshot(loop.evaluate_target())
            if checkpointer and checkpointer.is_due(loop.step, force=loop.needs_checkpoint):
                checkpointer.save(*loop.gather_state())
            if task.broken_images:
                task.broken_images.check_errors()
    return loop.snapshots or [loop.evaluate_target()]


class TrainingLoop:
    """The state and the operations of `train_method`."""

    def __init__(self, method: Method, task: Task, config: TrainingConfig) -> None:
        self.method = method
        self.task = task
        self.config = config
        self.step = 0
        self.schedule = Schedule.from_steps(config.steps or 0, method.network.learns_from_scratch)
        # The first optimizer imports torch's compiler, which takes over a second.
        self.optimizers = build_optimizers(method, config.learning_rate) if config.steps else []
        self.initial_lrs = [
            (optimizer, group, group["lr"])
            for optimizer in self.optimizers
            for group in optimizer.param_groups
        ]
        backbone = method.network.backbone
        uses_float16 = bool(backbone and backbone.compute_dtype == torch.float16)
        self.scaler = torch.GradScaler(task.device.type, enabled=uses_float16)
        self.state = TrainingState(method, self.optimizers, task.device, task.group)
        self.replicated_parameters = self.state.get_replicated_parameters()
        self.snapshots: list[Snapshot] = []
        self.loss_sum = torch.zeros((), device=task.device)

    @property
    def is_adapting(self) -> bool:
        return self.step >= self.schedule.source_steps

    @property
    def needs_checkpoint(self) -> bool:
        """Whether an unreadable image stops the run now, or could after the last step."""
        broken_images = self.task.broken_images
        return broken_images is not None and (broken_images.must_stop or self.step == self.schedule.steps)

    def iter_batches(self, step_range: range) -> Iterator[Batch]:
        """Yields a batch for each remaining step of `step_range`."""
        batch_config = BatchConfig(
            self.config.batch_size,
            self.config.seed,
            includes_target=self.is_adapting or self.method.source_loss_needs_target,
            source_weights=self.method.source_weights() if self.is_adapting else None,
        )
        return iter_batches(self.task, batch_config, step_range, max(self.step, step_range.start))

    def run_step(self, batch: Batch) -> None:
        for optimizer, group, initial_lr in self.initial_lrs:
            group["lr"] = initial_lr * compute_lr_factor(optimizer, self.schedule, self.step)
        if encoder := self.method.network.backbone:
            batch = replace(batch, inputs=encoder.augment(batch.inputs))
        if self.is_adapting:
            loss = self.method.loss(batch, self.schedule.get_progress(self.step))
        else:
            loss = self.method.source_loss(batch)
        self.scaler.scale(loss).backward()
        average_gradients(self.replicated_parameters, self.task.group)
        for optimizer in self.optimizers if self.is_adapting else self.optimizers[:1]:
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        self.loss_sum += loss.detach()
        self.step += 1

    def observe_target(self) -> tuple[Tensor, Tensor]:
        """Returns each target row's confidence and class. While adapting, also calls the method's hooks."""
        broadcast(self.state.get_buffers().values(), self.task.group)  # BatchNorm statistics differ by rank.
        block_maxima = []
        sampled_probs = []
        for block in _iter_target_blocks(self.method.network, self.task):
            if not block.probs.isfinite().all():
                raise InputError(
                    f"Training diverged by step {self.step}; lower `learning_rate` from "
                    f"{self.config.learning_rate:g}."
                )
            if self.is_adapting:
                self.method.observe_block(block)
            block_maxima.append(block.probs.max(1))
            stride = math.ceil(len(self.task.target) * block.probs.shape[1] / MAX_OBSERVED_PROBABILITIES)
            sampled_probs.append(block.probs[::stride].clone())
        if self.is_adapting:
            self.method.observe_target(torch.cat(sampled_probs), self.schedule.get_progress(self.step))
        return torch.cat([block_maximum.values for block_maximum in block_maxima]), torch.cat(
            [block_maximum.indices for block_maximum in block_maxima]
        )

    def evaluate_target(self) -> Snapshot:
        """Calls `observe_target`, and records a snapshot."""
        confidence, predicted = self.observe_target()
        step_count = max(1, self.step - (self.snapshots[-1].step if self.snapshots else 0))
        mean_loss = self.loss_sum.item() / step_count
        self.snapshots.append(
            Snapshot(self.step, predicted.cpu().numpy(), mean_loss, confidence.mean().item())
        )
        self.loss_sum.zero_()
        return self.snapshots[-1]

    def gather_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Returns a checkpoint's `tensors` and `progress`. Collective."""
        tensors = self.state.gather_tensors() | {"loss_sum": self.loss_sum}
        for snapshot in self.snapshots:
            tensors[f"predicted.{snapshot.step}"] = torch.from_numpy(snapshot.predicted)
        progress = {
            "step": self.step,
            "scaler": self.scaler.state_dict(),
            "snapshots": [(snapshot.step, snapshot.loss, snapshot.confidence) for snapshot in self.snapshots],
        }
        if broken_images := self.task.broken_images:
            for errors in all_gather(dict(broken_images.errors), self.task.group):
                broken_images.errors |= errors
            progress["broken_images"] = list(broken_images.errors.items())
        return tensors, progress

    def load_state(self, tensors: dict[str, Tensor], progress: dict[str, Any]) -> None:
        self.state.load_tensors(tensors)
        self.loss_sum.copy_(tensors["loss_sum"])
        self.step = progress["step"]
        if self.task.broken_images:
            self.task.broken_images.errors.update(progress["broken_images"])
        if progress["scaler"]:
            self.scaler.load_state_dict(progress["scaler"])
        self.snapshots = [
            Snapshot(step, tensors[f"predicted.{step}"].numpy().copy(), loss, confidence)
            for step, loss, confidence in progress["snapshots"]
        ]


def _iter_target_blocks(network: Network, task: Task) -> Iterator[TargetBlock]:
    """Each rank computes a shard of each block, and receives the whole block."""
    row_count = len(task.target)
    for rows in np.array_split(np.arange(row_count), math.ceil(row_count / ROWS_PER_BLOCK)):
        local_rows = rows[get_rank_slice(len(rows), task.group)]
        network.eval()
        with torch.no_grad():
            outputs = [network(inputs) for inputs in task.target.load_rows(local_rows)]
        network.train()
        if task.group is not None:
            shards = all_gather([[tensor.cpu() for tensor in output] for output in outputs], task.group)
            outputs = [output for shard in shards for output in shard]
        features, logits = (
            torch.cat(output_batches).to(task.device) for output_batches in zip(*outputs, strict=True)
        )
        yield TargetBlock(slice(int(rows[0]), int(rows[-1]) + 1), features, logits.softmax(1))
