"""Online label propagation over recent target rows, which need no index in a dataset."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pda_fast.criterion.terms import CLASSES_PER_ROW, RESTART_WEIGHT

QUEUE_SIZE = 512
MAX_NEIGHBORS = 12


class TargetQueue(nn.Module):
    """A ring buffer of target features and their soft labels. An empty slot has zero probabilities."""

    features: Tensor
    classes: Tensor
    probs: Tensor
    write_index: Tensor

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        label_shape = (QUEUE_SIZE, min(CLASSES_PER_ROW, num_classes))
        self.register_buffer("features", torch.zeros(QUEUE_SIZE, in_features, dtype=torch.float32))
        self.register_buffer("classes", torch.zeros(label_shape, dtype=torch.int64))
        self.register_buffer("probs", torch.zeros(label_shape, dtype=torch.float32))
        self.register_buffer("write_index", torch.zeros((), dtype=torch.int64))

    def propagate_labels(
        self,
        features: Tensor,
        stored_rows: Tensor | slice,
        predicted_probs: Tensor,
        class_count: Tensor,
        is_valid: Tensor,
    ) -> Tensor:
        """Returns each row's mean label [n, K] over its nearest neighbors, and enqueues `stored_rows`.

        Stored labels are themselves such means, so each call is one more iteration of label propagation.

        Parameters
        ----------
        features
            [n, D] rows of equal norm.
        stored_rows, predicted_probs
            The indices of m ≤ `QUEUE_SIZE` rows, and their predictions [m, K].
        class_count
            0-d, the target's effective number of classes.
        is_valid
            0-d. If false, the queue is not changed.
        """
        slots = (self.write_index + torch.arange(len(predicted_probs), device=features.device)) % QUEUE_SIZE
        self.write_index.add_(is_valid * len(slots))
        self.features[slots] = features[stored_rows].where(is_valid, self.features[slots])
        self._store_labels(slots, predicted_probs, is_valid)

        neighbors = (features @ self.features.T).topk(MAX_NEIGHBORS).indices  # [n, k], nearest first
        # With many classes, the farther neighbors would belong to other classes.
        is_used = torch.arange(MAX_NEIGHBORS, device=features.device) < QUEUE_SIZE / (2 * class_count)
        votes = self.probs[neighbors] * is_used[:, None]
        vote_totals = predicted_probs.new_zeros(len(features), predicted_probs.shape[1])
        vote_totals.scatter_add_(1, self.classes[neighbors].flatten(1), votes.flatten(1))
        labels = normalize(vote_totals, p=1)
        self._store_labels(slots, labels[stored_rows].lerp(predicted_probs, RESTART_WEIGHT), is_valid)
        return labels

    def _store_labels(self, slots: Tensor, probs: Tensor, is_valid: Tensor) -> None:
        top_classes = probs.topk(self.probs.shape[1], sorted=False)
        self.probs[slots] = top_classes.values.where(is_valid, self.probs[slots])
        self.classes[slots] = top_classes.indices.where(is_valid, self.classes[slots])
