"""Recent source features of each class, so that the discriminators need no class-aware sampler."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

SLOTS_PER_CLASS = 4


class SourceMemory(nn.Module):
    """A ring buffer of `SLOTS_PER_CLASS` feature rows for each class."""

    features: Tensor
    counts: Tensor

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        # Skipped rows are written to one extra row, since removing them would synchronize with the GPU.
        row_count = num_classes * SLOTS_PER_CLASS + 1
        self.register_buffer("features", torch.zeros(row_count, in_features, dtype=torch.float32))
        self.register_buffer("counts", torch.zeros(num_classes, dtype=torch.int64))

    def store(self, features: Tensor, labels: Tensor) -> None:
        """Stores `features` [n, D] under their `labels` [n], and skips rows whose label is negative."""
        # Rows of one class get consecutive slots: duplicate indices would be a write race.
        occurrence_index = (labels[:, None] == labels).tril(-1).sum(1)
        is_stored = (labels >= 0) & (occurrence_index < SLOTS_PER_CLASS)
        classes = labels.clamp(min=0)
        indices = classes * SLOTS_PER_CLASS + (self.counts[classes] + occurrence_index) % SLOTS_PER_CLASS
        self.features[indices.where(is_stored, -1)] = features.where(is_stored[:, None], 0)
        self.counts.index_add_(0, classes, is_stored.long())

    def compute_centered_sums(self, classes: Tensor, center: Tensor) -> Tensor:
        """Returns the sum [..., D] of (row − `center` [D]) over the stored rows of each of `classes`."""
        slots = classes.reshape(-1, 1) * SLOTS_PER_CLASS + torch.arange(
            SLOTS_PER_CLASS, device=classes.device
        )
        sums = embedding_bag(slots, self.features, mode="sum").unflatten(0, classes.shape)
        stored_counts = self.counts[classes].clamp(max=SLOTS_PER_CLASS)[..., None]
        return sums.addcmul_(stored_counts.to(sums.dtype), center, value=-1)

    def sample_matching_rows(
        self, probs: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Samples a stored class from each row of `probs` [n, K], and a stored row of that class.

        Returns the features [n, D], the classes [n], and a mask [n] of the rows that had such a class.
        """
        uniform_samples = torch.rand(
            2, len(probs), generator=generator, device=probs.device, dtype=probs.dtype
        )
        cumulative_probs = (probs * (self.counts > 0)).cumsum(1)
        total_probs = cumulative_probs[:, -1]
        thresholds = ((1 - uniform_samples[0]) * total_probs)[:, None]
        classes = torch.searchsorted(cumulative_probs, thresholds)[:, 0].clamp(max=len(self.counts) - 1)
        stored_counts = self.counts[classes]
        slots = (uniform_samples[1] * stored_counts.clamp(max=SLOTS_PER_CLASS)).long()
        return (
            self.features[classes * SLOTS_PER_CLASS + slots],
            classes,
            (total_probs > 0) & (stored_counts > 0),
        )
