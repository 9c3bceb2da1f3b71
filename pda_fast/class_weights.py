"""The class weights γ: the estimated fraction of the target in each source class."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Sampler

from pda_fast.storage.versioning import add_version, validate_state
from pda_fast.utils.torch_internals import assert_tensor, get_tensor_version

PICKLE_VERSION = 2
# The uniform component of the sampling distribution: a class whose γ is underestimated is still sampled.
UNIFORM_FRACTION = 0.3


class ClassWeights(nn.Module):
    """Tracks γ, the mean of the classifier's probabilities over the whole target, in `mean`.

    It starts uniform, skips batches that are not finite, and rejects negative input.

    Parameters
    ----------
    num_classes, device
        K, and the device that holds γ.
    momentum
        The factor by which each `update` decays the weight of earlier rows.
    process_group
        Under `torch.distributed`, the ranks whose rows are pooled: by default, all. Each must call `update`
        and `refresh`.
    """

    mean: Tensor
    effective_rows: Tensor
    pools_ranks = True  # If False, skip the all-reduce even when torch.distributed is initialized.

    def __init__(
        self,
        num_classes: int,
        momentum: float = 0.95,
        process_group: "dist.ProcessGroup | None" = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if num_classes < 1:
            raise ValueError(f"`num_classes` is {num_classes}; pass at least 1.")
        if not 0 <= momentum <= 1:
            raise ValueError(f"`momentum` is {momentum}; pass a value from 0 to 1.")
        self.momentum = momentum
        self.process_group = process_group
        self.register_buffer("mean", torch.empty(num_classes, dtype=torch.float32, device=device))
        self.register_buffer("effective_rows", self.mean.new_empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Resets γ to uniform."""
        self.mean.fill_(1 / len(self.mean))
        self.effective_rows.zero_()

    def update(self, target_probs: Tensor) -> None:
        """Adds a batch [n, K, ...] to the running mean."""
        self._update_mean([target_probs], self.momentum)

    def refresh(self, target_probs: Tensor | Iterable[Tensor]) -> None:
        """Replaces γ by the mean over the whole target, given as one [n, K, ...] tensor or in batches."""
        self._update_mean([target_probs] if isinstance(target_probs, Tensor) else target_probs, 0.0)

    def forward(self) -> Tensor:
        """γ / max γ."""
        return self.mean / self.mean.max()

    def binary(self) -> Tensor:
        """γ binarized at Otsu's threshold, [K]. It drops classes even if the target holds all of them."""
        sorted_mean = self.mean.float().sort().values
        class_count = len(sorted_mean)
        # `lower_counts` is the number of classes below each candidate threshold.
        lower_counts = torch.arange(class_count, device=sorted_mean.device)
        centered_mean = sorted_mean - sorted_mean.mean()
        pair_counts = (lower_counts * (class_count - lower_counts)).clamp(min=1)
        between_variance = (centered_mean.cumsum(0) - centered_mean).square() / pair_counts
        threshold = sorted_mean.gather(0, between_variance.argmax(0, keepdim=True))
        return (self.mean >= threshold).to(self.mean.dtype)

    def gain(self, source_rows: int) -> Tensor:
        """The loss's `gain` at which each discriminator learns as fast as a single one would.

        This is 1 / Σ γ², the number of classes that share the gradient, up to a batch's `source_rows`.
        """
        return (self.mean.sum().square() / self.mean.square().sum()).clamp(max=source_rows)

    def draw(self, labels: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Samples `count` indices into the source's `labels`. A class has probability 0.7 γ + 0.3 / K."""
        labels = torch.as_tensor(labels)
        return self._sample_indices(
            _get_cached_class_index(labels, get_tensor_version(labels), len(self.mean)), count, generator
        )

    def sampler(
        self, labels: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Sampler[list[int]]:
        """A DataLoader's `batch_sampler` that calls `draw`. An epoch holds as many rows as the source."""
        if batch_size < 1:
            raise ValueError(f"`batch_size` is {batch_size}; pass at least 1.")
        class_index = _ClassIndex(labels, len(self.mean))
        return _CallbackBatchSampler(
            lambda: self._sample_indices(class_index, batch_size, generator), -(-len(labels) // batch_size)
        )

    def _sample_indices(
        self, class_index: "_ClassIndex", count: int, generator: torch.Generator | None
    ) -> Tensor:
        class_probs = torch.lerp(
            self.mean / self.mean.sum(), self.mean.new_tensor(1 / len(self.mean)), UNIFORM_FRACTION
        )
        return class_index.sample_indices(class_probs, count, generator)

    @torch.no_grad()
    def _update_mean(self, batches: Iterable[Tensor], momentum: float) -> None:
        num_classes = len(self.mean)
        # `sums_and_count` holds the column sums, followed by the row count.
        sums_and_count = self.mean.new_zeros(num_classes + 1, dtype=torch.float32)
        for probs in batches:
            if probs.ndim < 2 or probs.shape[1] != num_classes:
                raise ValueError(
                    f"target_probs has shape {tuple(probs.shape)} but num_classes is {num_classes}; "
                    "pass the target rows' softmax over all source classes."
                )
            if probs.numel():
                assert_tensor(probs.nan_to_num(neginf=0).amin() >= 0, _NEGATIVE_PROBS_MESSAGE)
            class_sums = probs.sum([0, *range(2, probs.ndim)], dtype=torch.float32)
            batch_totals = nn.functional.pad(class_sums, (0, 1), value=probs.numel() // num_classes)
            sums_and_count += batch_totals.where(class_sums.sum().isfinite(), 0)
        if self.pools_ranks and dist.is_available() and dist.is_initialized():
            dist.all_reduce(sums_and_count, group=self.process_group)
        decayed_row_count = momentum * self.effective_rows
        row_count = decayed_row_count + sums_and_count[-1]
        has_valid_rows = sums_and_count[:-1].any()
        previous_mean = self.mean.nan_to_num()  # A loaded state may hold NaN.
        self.mean.copy_(
            torch.where(
                has_valid_rows,
                (decayed_row_count * previous_mean + sums_and_count[:-1]) / row_count,
                self.mean,
            )
        )
        self.effective_rows.copy_(row_count.where(has_valid_rows, self.effective_rows))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts as `nn.Module` does, except to 16 bits, where the running mean's updates round to zero."""
        was_meta = self.mean.is_meta

        def convert_buffer(buffer: Tensor) -> Tensor:
            converted_buffer = fn(buffer)
            return (
                converted_buffer
                if converted_buffer.dtype.itemsize >= 4
                else buffer.to(converted_buffer.device, torch.float32)
            )

        super()._apply(convert_buffer, recurse)
        if was_meta:
            self.reset_parameters()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return add_version(super().__getstate__(), PICKLE_VERSION)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(validate_state(self, state, PICKLE_VERSION))


_NEGATIVE_PROBS_MESSAGE = (
    "target_probs has negative entries; pass logits.softmax(1), not logits or log-probabilities."
)


class _ClassIndex:
    """The source's row indices, grouped by class."""

    def __init__(self, labels: Tensor, num_classes: int) -> None:
        labels = torch.as_tensor(labels)
        if labels.ndim != 1 or labels.is_floating_point() or not len(labels):
            raise ValueError(
                f"`labels` has shape {tuple(labels.shape)} and dtype {labels.dtype}; "
                "pass a non-empty integer vector with each source row's class index."
            )
        assert_tensor(
            ((labels >= 0) & (labels < num_classes)).all(),
            f"labels must lie between 0 and {num_classes - 1}.",
        )
        self.order = labels.argsort(stable=True)
        self.counts = labels.bincount(minlength=num_classes)
        self.starts = self.counts.cumsum(0) - self.counts

    def sample_indices(self, class_probs: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
        class_probs = class_probs.to(self.counts.device) * (self.counts > 0)
        sampled_classes = class_probs.multinomial(count, replacement=True, generator=generator)
        offsets = (
            torch.randint(2**62, (count,), generator=generator, device=sampled_classes.device)
            % self.counts[sampled_classes]
        )
        return self.order[self.starts[sampled_classes] + offsets]


@lru_cache(1)
def _get_cached_class_index(labels: Tensor, _version: object, num_classes: int) -> _ClassIndex:
    """Caches the index: every step passes the same `labels`, and sorting 10⁶ labels is slower than a step."""
    return _ClassIndex(labels, num_classes)


class _CallbackBatchSampler(Sampler[list[int]]):
    def __init__(self, sample_batch: Callable[[], Tensor], batch_count: int) -> None:
        self.sample_batch = sample_batch
        self.batch_count = batch_count

    def __iter__(self) -> Iterator[list[int]]:
        return (self.sample_batch().tolist() for _ in range(self.batch_count))

    def __len__(self) -> int:
        return self.batch_count
