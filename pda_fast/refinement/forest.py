"""Extremely randomized trees, fitted by scikit-learn and evaluated with tensor operations."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

MAX_DEPTH = 32  # Evaluation takes one step per level, and ONNX unrolls them.
MAX_SPLIT_CANDIDATES = 24  # the column count tried for each split; fitting time is proportional to it


class Forest(nn.Module):
    """Maps features [n, D] to the class index [n, trees] that each tree votes for.

    The nodes of all trees are in flat arrays. A leaf is its own child, so every path can take `depth` steps.
    """

    roots: Tensor
    columns: Tensor
    thresholds: Tensor
    branches: Tensor
    labels: Tensor

    def __init__(self, num_trees: int, num_nodes: int, depth: int) -> None:
        super().__init__()
        self.depth = depth
        self.register_buffer("roots", torch.zeros(num_trees, dtype=torch.int64))
        self.register_buffer("columns", torch.zeros(num_nodes, dtype=torch.int32))
        self.register_buffer("thresholds", torch.zeros(num_nodes))
        self.register_buffer("branches", torch.zeros(2 * num_nodes, dtype=torch.int32))  # left, right
        self.register_buffer("labels", torch.zeros(num_nodes, dtype=torch.int32))

    def forward(self, features: Tensor) -> Tensor:
        nodes = self.roots.expand(features.shape[0], -1)
        for _ in range(self.depth):
            is_right = features.gather(1, self.columns[nodes].long()) > self.thresholds[nodes]
            nodes = self.branches[2 * nodes + is_right.long()].long()
        return self.labels[nodes].long()


def fit_forest(features: Tensor, labels: Tensor, row_weights: Sequence[Tensor]) -> Forest:
    """Fits one tree to `features` [n, D] and `labels` [n] for each of `row_weights`, which are [n]."""
    from sklearn.tree import ExtraTreeClassifier  # A slow import, which prediction does not need.

    # Splits read single columns. float32 is also the type in which scikit-learn compares values.
    inputs = np.asfortranarray(features.numpy(), np.float32)
    candidate_count = min(math.isqrt(inputs.shape[1]), MAX_SPLIT_CANDIDATES)

    def fit_tree(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
        model = ExtraTreeClassifier(max_depth=MAX_DEPTH, max_features=candidate_count, random_state=index)
        tree = model.fit(inputs, labels.numpy(), row_weights[index].numpy(), check_input=False).tree_
        branches = np.stack([tree.children_left, tree.children_right], 1)
        branches = np.where(branches < 0, np.arange(tree.node_count)[:, None], branches)
        # Each tree takes another quantile of an impure leaf's classes, so the votes match their frequencies.
        quantile = (index + 0.5) / len(row_weights)
        votes = model.classes_[(tree.value[:, 0].cumsum(1) > quantile).argmax(1)]
        # Round down: a threshold that rounded up to a float32 value would send that value left.
        thresholds = tree.threshold.astype(np.float32)
        thresholds = np.where(thresholds > tree.threshold, np.nextafter(thresholds, -np.inf), thresholds)
        return tree.feature.clip(min=0), thresholds, branches, votes, tree.max_depth

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        columns, thresholds, branches, votes, depths = zip(
            *executor.map(fit_tree, range(len(row_weights))), strict=True
        )
    *roots, num_nodes = np.cumsum([0, *map(len, columns)]).tolist()
    branches = tuple(tree.ravel() + root for tree, root in zip(branches, roots, strict=True))
    forest = Forest(len(roots), num_nodes, int(max(depths)))
    forest.roots = torch.tensor(roots)
    arrays = {"columns": columns, "thresholds": thresholds, "branches": branches, "labels": votes}
    for name, tree_arrays in arrays.items():
        forest.get_buffer(name).copy_(torch.from_numpy(np.concatenate(tree_arrays)))
    return forest


def compute_vote_logits(votes: Tensor, num_classes: int) -> Tensor:
    """Returns the log vote fractions [n, K] of `votes` [n, trees], with add-one smoothing."""
    vote_counts = torch.ones(votes.shape[0], num_classes, device=votes.device)
    vote_counts = vote_counts.scatter_add(1, votes, torch.ones_like(votes, dtype=vote_counts.dtype))
    return (vote_counts / (votes.shape[1] + 1)).log()
