"""The criterion's mutable state. Its update runs eagerly, outside autograd and compiled graphs."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from pda_fast.criterion.collapse_monitor import CollapseMonitor
from pda_fast.criterion.discriminators import INPUT_NORM, Discriminators
from pda_fast.criterion.running_statistics import (
    RunningStatistics,
    compute_class_count,
    compute_shared_mask,
    compute_update_rate,
)
from pda_fast.criterion.source_memory import SourceMemory
from pda_fast.criterion.target_queue import QUEUE_SIZE, TargetQueue
from pda_fast.criterion.terms import compute_ramp, sharpen_probs

MAX_STORED_ROWS = QUEUE_SIZE // 2  # Rows stored per domain per call. Larger batches are subsampled.
MIN_LOG_PROB = -30.0  # This clamp keeps a masked or extreme logit from dominating the running mean.
MEAN_ALIGNMENT_WEIGHT = 5.0  # Loss weight at the first step. It decays to 0 over the warm-up.
MEAN_ALIGNMENT_TEMPERATURE = 2.0
GATE_STEPS = 8
GATE_WIDTH = 0.35  # Width of the gate's ramp, in units of `compute_variance_ratio`.
CHANCE_ACCURACY = 0.5
# Progress at which the diversity weight reaches 0, so that rows it assigned to absent classes are relabeled.
DIVERSITY_END = 0.7

_states_by_key: "weakref.WeakValueDictionary[int, AdaptationState]" = weakref.WeakValueDictionary()
_key_counter = itertools.count()


class AdaptationState(nn.Module):
    """The memories, running statistics, discriminators and step count of one `PartialAdaptationLoss`."""

    min_class_count: Tensor
    mean_alignment_gate: Tensor

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        total_steps: int,
        warmup_steps: int,
        class_wise_fraction: float,
        backend: str,
    ) -> None:
        super().__init__()
        self.total_steps = total_steps
        self.warmup_steps = warmup_steps
        self.step = 0
        self.seed = int(torch.randint(2**31, ()))
        self.source_memory = SourceMemory(in_features, num_classes)
        self.target_queue = TargetQueue(in_features, num_classes)
        self.statistics = RunningStatistics(in_features, num_classes)
        self.discriminators = Discriminators(in_features, num_classes, class_wise_fraction, backend)
        self.collapse_monitor = CollapseMonitor()
        self.register_buffer("min_class_count", torch.zeros((), dtype=torch.float32))
        self.register_buffer("mean_alignment_gate", torch.zeros((), dtype=torch.float32))
        self._register_key()

    def _register_key(self) -> None:
        key = next(_key_counter)
        _states_by_key[key] = self
        self.key = torch.tensor(key, device="cpu")  # An op can only declare a tensor as mutated.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register_key()

    @property
    def device(self) -> torch.device:
        return self.min_class_count.device

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.to(device)
            self.discriminators.move_to(device)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Returns aliases of all state tensors, except `step` and `seed`."""
        return dict(self.named_buffers()) | self.discriminators.get_stored_tensors()

    def update(
        self, source: Tensor, labels: Tensor, target: Tensor, target_logits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Takes one step on detached, normalized float32 features [rows, D], `labels` and `target_logits`.

        Returns the pseudo-labels [target rows, K], the adversary's ramped gradient of `target`, and the
        vector [agreement's ramp, diversity's ramp, adversary's ramped loss, accuracy]. A non-finite batch
        only advances `step`, and gets ramps of NaN.
        """
        self.move_to(target.device)
        self.step += 1
        if not (len(source) and len(target)):
            return _build_inactive_outputs(target, target_logits)
        # `generator` is seeded by the step, so resuming needs no RNG state and the global RNG is unused.
        generator = torch.Generator(target.device).manual_seed(self.seed + self.step)
        log_probs = target_logits.log_softmax(1).clamp(min=MIN_LOG_PROB)
        nan_if_invalid = 0 * (source.sum() + target.sum() + log_probs.sum())
        is_valid = nan_if_invalid == 0
        source = source.nan_to_num(0, 0, 0)
        target = target.nan_to_num(0, 0, 0)
        log_probs = log_probs.nan_to_num(0)

        source_rows = _select_stored_rows(len(source), generator)
        self.source_memory.store(source[source_rows], labels[source_rows].where(is_valid, -1))
        rate = is_valid * target.new_full((), compute_update_rate(len(target), self.step))
        self.statistics.update_means(source, target, log_probs, rate)
        probs = log_probs.exp()
        if self.step <= self.warmup_steps:
            self.statistics.update_class_weights(sharpen_probs(probs), rate)
            loss, target_grad = self._align_means(target, log_probs, is_valid, generator)
            scalars = torch.stack(
                [nan_if_invalid, nan_if_invalid, loss, torch.full_like(loss, CHANCE_ACCURACY)]
            )
            return torch.zeros_like(probs), target_grad, scalars

        progress = (self.step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        ramp = compute_ramp(progress)
        diversity_ramp = ramp * max(0.0, 1 - progress / DIVERSITY_END)
        class_count = compute_class_count(self.statistics.class_weights)
        target_rows = _select_stored_rows(len(target), generator)
        predicted_probs = self.statistics.predict_probs(
            target[target_rows], log_probs[target_rows], self.source_memory, ramp
        )
        pseudo_labels = sharpen_probs(
            self.target_queue.propagate_labels(target, target_rows, predicted_probs, class_count, is_valid)
        )
        self.statistics.update_class_weights(pseudo_labels, rate)
        self._monitor_collapse()

        # Mixing in the classifier's `probs` lets the adversary correct a pseudo-label.
        matched_source, classes, has_match = self.source_memory.sample_matching_rows(
            pseudo_labels + probs, generator
        )
        target_grad, (loss, accuracy) = self.discriminators.train_step(
            matched_source, target + nan_if_invalid, classes, has_match, class_count
        )
        scalars = torch.stack([ramp + nan_if_invalid, diversity_ramp + nan_if_invalid, ramp * loss, accuracy])
        return pseudo_labels, ramp * target_grad, scalars

    def _align_means(
        self, target: Tensor, log_probs: Tensor, is_valid: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The warm-up's adversary: the optimal linear one, whose loss is the distance of the domains' means.

        Returns that loss and its gradient. Without it, source training increases the shift,
        especially under BatchNorm.
        """
        if self.step <= GATE_STEPS:
            # An untrained classifier matches all classes, which would disperse a single-class target. The
            # gate is fixed early, since alignment itself raises the target's variance.
            gate = ((self.statistics.compute_variance_ratio() - 1) / GATE_WIDTH).clamp(0, 1)
            self.mean_alignment_gate.copy_(gate.where(is_valid, self.mean_alignment_gate))
        probs = (log_probs / MEAN_ALIGNMENT_TEMPERATURE).softmax(1)
        matched_source, _, has_match = self.source_memory.sample_matching_rows(probs, generator)
        mean_difference = ((target - matched_source) * has_match[:, None]).mean(0) / INPUT_NORM
        weight = MEAN_ALIGNMENT_WEIGHT * (1 - (self.step - 1) / self.warmup_steps) * self.mean_alignment_gate
        target_grad = (2 / (len(target) * INPUT_NORM) * weight * mean_difference).repeat(len(target), 1)
        return weight * mean_difference.square().sum(), target_grad

    def _monitor_collapse(self) -> None:
        if self.step == self.warmup_steps + 1:
            # Before adapting, a shift spreads the predictions over several times too many classes.
            initial_count = compute_class_count(self.statistics.class_weights)
            expected_count = initial_count.sqrt().minimum(initial_count / 3).round()
            has_several_classes = self.statistics.compute_variance_ratio() >= 1
            self.min_class_count.copy_(expected_count.maximum(1 + has_several_classes))
        if self.collapse_monitor.is_check_due(self.step):
            predicted_count = compute_shared_mask(self.statistics.mean_probs).sum()
            self.collapse_monitor.start_check(predicted_count, self.min_class_count)
        self.collapse_monitor.poll_check()


def _select_stored_rows(row_count: int, generator: torch.Generator) -> Tensor | slice:
    if row_count <= MAX_STORED_ROWS:
        return slice(None)
    return torch.randint(row_count, (MAX_STORED_ROWS,), generator=generator, device=generator.device)


def _build_inactive_outputs(target: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scalars = torch.cat([target.new_zeros(3), target.new_full((1,), CHANCE_ACCURACY)])
    return logits.new_zeros(logits.shape), target.new_zeros(target.shape), scalars


@torch.library.custom_op(
    "pda_fast::update_adaptation_state", mutates_args=("key",), tags=(torch.Tag.cudagraph_unsafe,)
)
def update_state_op(
    key: Tensor, source: Tensor, labels: Tensor, target: Tensor, target_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`AdaptationState.update` for `torch.compile`. As it mutates `key`, it is never dropped or repeated."""
    with torch.autocast(target.device.type, enabled=False):
        outputs = _states_by_key[int(key)].update(source, labels, target, target_logits)
    return outputs[0].contiguous(), outputs[1].contiguous(), outputs[2]


@update_state_op.register_fake
def _infer_update_outputs(
    key: Tensor, source: Tensor, labels: Tensor, target: Tensor, target_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _build_inactive_outputs(target, target_logits)
