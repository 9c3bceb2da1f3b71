"""The user's target annotations, and the evidence that they give for neighboring rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pda_fast.refinement.label_propagation import KnnGraph

SUGGESTED_ANNOTATION_COUNT = 20  # This count is also the minimum divisor of the mass per annotation.
MIN_REPRESENTATIVE_COUNT = 8


@dataclass(frozen=True)
class AnnotatedNodes:
    rows: Tensor  # [g], indices of graph nodes
    labels: Tensor  # [g]

    def compute_evidence(self, graph: KnnGraph, num_classes: int) -> Tensor:
        """Returns logit offsets [n, K]. They are 0 for rows with no path of mutual edges to an annotation."""
        mutual_graph = replace(graph, weights=graph.weights.floor(), steps=2 * graph.steps)
        mass_per_annotation = len(graph.weights) / max(len(self.rows), SUGGESTED_ANNOTATION_COUNT)
        # Column j is the density of annotation j. The last K columns are the class densities.
        probe_indices = torch.randperm(len(self.rows))[: 3 * SUGGESTED_ANNOTATION_COUNT]
        columns = torch.arange(len(probe_indices))
        density = torch.zeros(len(graph.weights), len(probe_indices) + num_classes)
        density[self.rows[probe_indices], columns] = mass_per_annotation
        density[self.rows, len(probe_indices) + self.labels] = mass_per_annotation
        density = 5 * mutual_graph.propagate(density)
        # If connected annotations disagree, edges cross class boundaries, so discount the evidence.
        affinity = density[self.rows, : len(probe_indices)]
        affinity[probe_indices, columns] = 0
        is_same_class = self.labels[:, None] == self.labels[probe_indices]
        agreement = ((affinity * is_same_class).sum() + 1) / (affinity.sum() + 1)
        return agreement**2 * density[:, len(probe_indices) :].log1p()

    def is_representative(self, predicted: Tensor) -> bool:
        """Returns whether the annotations cover most of a target with the `predicted` labels [n]."""
        coverage = float(torch.isin(predicted, predicted[self.rows]).float().mean())
        class_count = len(self.labels.unique())
        is_large = class_count > 1 and len(self.rows) >= MIN_REPRESENTATIVE_COUNT
        return (is_large and coverage > 0.5) or class_count >= MIN_REPRESENTATIVE_COUNT

    def clamp_labels_(self, probs: Tensor) -> Tensor:
        """Sets the annotated rows of `probs` [n, K] to one-hot vectors, and returns `probs`."""
        probs[self.rows] = 0
        probs[self.rows, self.labels] = 1
        return probs
