"""The target's k-nearest-neighbor graph, and label propagation over it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pda_fast.refinement.config import MAX_SAMPLE_ROWS
from pda_fast.refinement.feature_transforms import compute_log_distance

# Edge weights, relative to the weight 1 of an edge between mutual neighbors.
NON_MUTUAL_WEIGHT = 0.1
SELF_WEIGHT = 0.6


def find_neighbors(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the log distances and indices [n, count] of the `keys` [m, d] nearest to `queries` [n, d].

    Rows have unit length. The [n, m] cosines are computed in blocks, to bound memory.
    """
    blocks = [(block @ keys.T).topk(min(count, len(keys))) for block in queries.split(MAX_SAMPLE_ROWS)]
    cosines, indices = (torch.cat(block_results) for block_results in zip(*blocks, strict=True))
    return compute_log_distance(cosines), indices


def find_other_neighbors(directions: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns `find_neighbors` of `directions[rows]` among the other rows of `directions` [m, d], if any."""
    distances, indices = find_neighbors(directions[rows], directions, count + 1)
    start_column = min(1, len(directions) - 1)  # Column 0 is the row itself, or a duplicate of it.
    return distances[:, start_column:], indices[:, start_column:].contiguous()


@dataclass(frozen=True)
class KnnGraph:
    neighbors: Tensor  # [n, k], row indices, the nearest first
    distances: Tensor  # [n, k], log distances
    weights: Tensor  # [n, k]
    steps: int  # the iteration count of `propagate`

    @classmethod
    def from_directions(cls, directions: Tensor, count: int, steps: int) -> "KnnGraph":
        """Links each unit row of `directions` [n, d] to its `count` nearest other rows."""
        distances, neighbors = find_other_neighbors(directions, torch.arange(len(directions)), count)
        is_mutual = distances < distances[:, -1][neighbors] + 1e-3
        return cls(neighbors, distances, torch.where(is_mutual, 1, NON_MUTUAL_WEIGHT), steps)

    def propagate(self, values: Tensor) -> Tensor:
        """Replaces each row of `values` [n, c] by a weighted mean of itself and its neighbors' results."""
        degrees = self.weights.sum(1, keepdim=True) + SELF_WEIGHT
        weights = self.weights / degrees
        self_term = values * (SELF_WEIGHT / degrees)
        propagated_values = values.contiguous()
        for _ in range(self.steps):
            propagated_values = embedding_bag(
                self.neighbors, propagated_values, mode="sum", per_sample_weights=weights
            )
            propagated_values += self_term
        return propagated_values
