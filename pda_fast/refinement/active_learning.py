"""Select the rows to annotate by greedy k-medoids, weighted toward low-confidence rows."""

import torch
from torch import Tensor

from pda_fast.refinement.config import MAX_SAMPLE_ROWS
from pda_fast.refinement.fit import use_fixed_seed

MAX_RANKED_ROWS = 100
CONFIDENT_ROW_WEIGHT = 0.2  # the weight of a row with probability 1; probability 0 gives weight 1


@use_fixed_seed()
def rank_rows_to_annotate(points: Tensor, probs: Tensor, is_annotated: Tensor) -> Tensor:
    """Returns up to `MAX_RANKED_ROWS` row indices, the most useful first, so that any prefix is a good set.

    `points` [n, d] and `probs` [n, K] describe the rows. Rows in the mask `is_annotated` [n] are excluded.
    """
    candidates = (~is_annotated).nonzero()[:, 0]
    if not len(candidates):
        return candidates
    candidates = candidates[torch.randperm(len(candidates))[:MAX_SAMPLE_ROWS]]
    points = points - points.mean(0)
    coordinates = torch.cat([points / points.square().sum(1).mean().sqrt().clamp(min=1e-12), probs], 1)
    distances = torch.cdist(coordinates[candidates], coordinates[candidates])
    weights = 1 - (1 - CONFIDENT_ROW_WEIGHT) * probs[candidates].amax(1)
    if is_annotated.any():
        medoid_distances = torch.cdist(coordinates[candidates], coordinates[is_annotated]).amin(1)
    else:
        medoid_distances = distances.amax(1)
    selected_indices: list[int] = []
    for _ in range(min(MAX_RANKED_ROWS, len(candidates))):
        # Minimize the weighted distance from each candidate to its nearest annotated or selected row.
        costs = distances.minimum(medoid_distances) @ weights
        costs[selected_indices] = torch.inf
        selected_indices.append(int(costs.argmin()))
        medoid_distances = medoid_distances.minimum(distances[selected_indices[-1]])
    return candidates[selected_indices]
