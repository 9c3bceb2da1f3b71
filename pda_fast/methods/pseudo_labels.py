"""Soft pseudo-labels for the whole target: predictions propagated over a k-nearest-neighbor graph."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize

from pda_fast.criterion.terms import CLASSES_PER_ROW, RESTART_WEIGHT, sharpen_probs
from pda_fast.methods.base import TargetBlock

CENTERING_FRACTION = 0.5
MAX_NEIGHBORS = 8
NON_MUTUAL_EDGE_WEIGHT = 0.1
PROPAGATION_ITERATIONS = 10
LABEL_MOMENTUM = 0.6  # Weight of a row's previous label, so that a transient error relabels no class.


class PseudoLabelTable(nn.Module):
    """The top classes of each target row, and their probabilities. A row is zero before its first update."""

    classes: Tensor
    probs: Tensor

    def __init__(self, row_count: int, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        shape = (row_count, min(CLASSES_PER_ROW, num_classes))
        self.register_buffer("classes", torch.zeros(shape, dtype=torch.int64))
        self.register_buffer("probs", torch.zeros(shape))

    def forward(self, indices: Tensor | slice) -> Tensor:
        """Returns the sharpened labels [rows, K] of the target rows at `indices`."""
        return self._to_dense(indices, sharpen_probs(self.probs[indices]))

    def iter_batches(self) -> Iterator[Tensor]:
        """Yields all rows' sharpened labels, in batches [rows, K]."""
        return (self(slice(start, start + 4096)) for start in range(0, len(self.probs), 4096))

    def update(self, block: TargetBlock) -> None:
        """Blends the block's propagated predictions into its rows' moving averages."""
        previous_labels = self._to_dense(block.rows, self.probs[block.rows])
        current_labels = propagate_labels(block.features, center_predictions(block.probs))
        blended_labels = torch.where(
            previous_labels.any(1, keepdim=True),
            current_labels.lerp(previous_labels, LABEL_MOMENTUM),
            current_labels,
        )
        self.probs[block.rows], self.classes[block.rows] = blended_labels.topk(self.probs.shape[1])

    def _to_dense(self, indices: Tensor | slice, top_probs: Tensor) -> Tensor:
        dense_probs = top_probs.new_zeros(len(top_probs), self.num_classes)
        return dense_probs.scatter_(1, self.classes[indices], top_probs)


def center_predictions(probs: Tensor) -> Tensor:
    """Subtracts part of each class's mean logit from `probs` [n, K].

    A shift biases every row towards some classes. Full centering would also erase a single-class target.
    """
    logits = probs.clamp(min=torch.finfo().tiny).log()
    return (logits - CENTERING_FRACTION * logits.mean(0)).softmax(1)


def propagate_labels(features: Tensor, probs: Tensor) -> Tensor:
    """Propagates `probs` [n, K] over the cosine k-nearest-neighbor graph of `features` [n, D]."""
    class_sizes = probs.argmax(1).bincount()
    # In a small class, the farther neighbors would belong to other classes.
    neighbor_count = min(MAX_NEIGHBORS, int(class_sizes.square().sum()) // len(probs) // 3)
    if not neighbor_count:
        return probs
    directions = normalize(features)
    neighbors = torch.cat(
        [(chunk @ directions.T).topk(neighbor_count + 1).indices[:, 1:] for chunk in directions.split(1024)]
    )
    is_mutual = (neighbors[neighbors] == torch.arange(len(probs), device=probs.device)[:, None, None]).any(2)
    edge_weights = normalize(torch.where(is_mutual, 1.0, NON_MUTUAL_EDGE_WEIGHT), p=1)
    propagated_probs = probs
    for _ in range(PROPAGATION_ITERATIONS):
        neighbor_mean = embedding_bag(
            neighbors, propagated_probs, mode="sum", per_sample_weights=edge_weights
        )
        propagated_probs = neighbor_mean.lerp(probs, RESTART_WEIGHT)
    return propagated_probs
