"""Measure the shift, and find rows of no source class, from the distances to the nearest source rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pda_fast.refinement.config import MAX_SAMPLE_ROWS
from pda_fast.refinement.label_propagation import KnnGraph, find_neighbors, find_other_neighbors

SOURCE_NEIGHBORS = 5
FALSE_ALARM_RATE = 0.02  # the false positive rate of `unknown` and `unfamiliar` on in-distribution rows


@dataclass(frozen=True)
class AnomalyScores:
    """Log ratios of a row's distance to its nearest source rows, to those rows' distance to theirs.

    The ratio cancels each class's density, so it is invariant to classes absent from the target.
    """

    source: Tensor  # [m], sorted; each row is excluded from its own neighbors
    target: Tensor  # [n]

    @classmethod
    def from_directions(cls, source: Tensor, target: Tensor) -> "AnomalyScores":
        """`source` and `target` are unit rows of the same width."""
        reference_rows = torch.randperm(len(source))[:MAX_SAMPLE_ROWS]
        source_neighbors = find_other_neighbors(source, reference_rows, SOURCE_NEIGHBORS)
        target_neighbors = find_neighbors(target, source, source_neighbors[1].shape[1])
        radii = torch.full([len(source)], torch.nan)
        radii[reference_rows] = source_neighbors[0].mean(1)
        rows = torch.cat([source_neighbors[1], target_neighbors[1]]).unique()
        rows = rows[radii[rows].isnan()]
        radii[rows] = find_other_neighbors(source, rows, SOURCE_NEIGHBORS)[0].mean(1)
        source_scores, target_scores = (
            (distances - radii[neighbors]).mean(1)
            for distances, neighbors in (source_neighbors, target_neighbors)
        )
        return cls(source_scores.sort().values, target_scores)

    def compute_shift_excess(self) -> float:
        """Returns by how much the AUC of target against source scores exceeds 0.5 plus its standard error."""
        auc = torch.searchsorted(self.source, self.target).float().mean() / len(self.source)
        return max(0.0, float(auc) - 0.5 - (12 * len(self.target)) ** -0.5)

    def flag_unknown(self, graph: KnnGraph, is_misfit: Tensor) -> Tensor:
        """Returns the mask [n] of target rows that appear to be of no source class.

        A row and its neighbors must exceed the source's quantile for `FALSE_ALARM_RATE`, which bounds the
        false alarms without a shift. Under a shift most rows do, so it must also be in `is_misfit` [n], or as
        far above the target's median as the lowest scores are below it.
        """
        scores = graph.propagate(self.target[:, None])[:, 0]
        threshold = self.source.quantile(1 - FALSE_ALARM_RATE, interpolation="higher")
        median = scores.median()
        margin = (threshold - self.source.median()).maximum(median - scores.quantile(FALSE_ALARM_RATE))
        return (scores > threshold) & (is_misfit | (scores > median + margin))
