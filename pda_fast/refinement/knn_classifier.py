"""The fitted refinement: a module of plain tensors that labels each row independently."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pda_fast.model_output import ModelOutput
from pda_fast.refinement.feature_transforms import MIN_DISTANCE, compute_log_distance, concatenate_directions
from pda_fast.refinement.forest import Forest
from pda_fast.refinement.source_classifier import FeatureSpace, MemberLogits


@dataclass(frozen=True)
class KnnClassifierConfig:
    """A classifier's sizes, and the constants that its outputs depend on. Stored in the model file."""

    transforms: Sequence[str]
    in_features: int
    width: int
    num_classes: int  # includes the classes that occur only in the annotations
    num_nodes: int
    forest_shape: Sequence[int]  # the arguments of `Forest`
    uses_network: bool  # whether the network's logits are the unadapted prediction
    strength: float  # from 0 to 1: the weight of the nodes' labels for a new row
    shift_weight: float  # from 0 to 1: how far the shift invalidates the unadapted classifier's calibration
    max_excess: float  # the log distance beyond the nearest node's radius at which a row is unfamiliar
    max_ood_confidence: float
    neighbors: int = 4  # nodes that vote, and classes stored for each, so the size is not rows × classes
    ood_log_ratio: float = 0.2  # the log distance beyond a node's radius over which its weight falls to 0


class KnnClassifier(nn.Module):
    """Stores the refined labels of the target's rows (nodes), and the unadapted classifier.

    A node's own row gets its label. Another row gets a mixture of its nearest nodes' labels and the
    classifier's under the target's prior. An out-of-distribution row, such as one of a class that appears
    later, gets the classifier's alone, under the source's prior.
    """

    member_weights: Tensor
    sampling_logits: Tensor
    prior_logits: Tensor
    directions: Tensor
    knn_radius: Tensor
    node_classes: Tensor
    node_probs: Tensor
    node_confidence: Tensor
    node_support: Tensor
    node_unknown: Tensor

    def __init__(self, config: KnnClassifierConfig) -> None:
        super().__init__()
        self.config = config
        self.spaces = nn.ModuleList(
            FeatureSpace(kind, config.in_features, config.width, config.num_classes)
            for kind in config.transforms
        )
        self.forest = Forest(*config.forest_shape)
        top_k = min(config.neighbors, config.num_classes)
        for name, shape in {
            "member_weights": (3,),
            "sampling_logits": (config.num_classes,),  # undoes the class balancing of the source sample
            "prior_logits": (config.num_classes,),
            "directions": (config.num_nodes, len(config.transforms) * (config.width + 1)),
            "knn_radius": (config.num_nodes,),  # the log distance to the node's farthest neighbor
            "node_probs": (config.num_nodes, top_k),
            "node_confidence": (config.num_nodes,),
            "node_support": (config.num_nodes,),  # the unadapted probability of the node's label
            "node_unknown": (config.num_nodes,),
        }.items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("node_classes", torch.zeros(config.num_nodes, top_k, dtype=torch.int64))

    def forward(
        self, features: Tensor, embedding: Tensor, logits: Tensor, output: ModelOutput
    ) -> ModelOutput:
        """Revises `output`, from features [n, D] and the network's embedding [n, D] and logits of them."""
        config = self.config
        spaces = self._get_spaces()
        points = [space.transform(features, embedding) for space in spaces]
        directions = concatenate_directions(
            [space.compute_directions(rows) for space, rows in zip(spaces, points, strict=True)]
        )
        cosines, nodes = (directions @ self.directions.T).topk(min(config.neighbors, config.num_nodes))
        distances = compute_log_distance(cosines)
        is_node = 1 - cosines[:, :1] <= MIN_DISTANCE
        is_nearest = torch.arange(nodes.shape[1], device=nodes.device) == 0
        weights = torch.where(is_node, is_nearest.to(cosines.dtype), (-4 * distances).softmax(1))
        classes = self.node_classes[nodes]
        votes = weights[:, :, None] * self.node_probs[nodes]
        unadapted_logits = self._compute_unadapted_logits(features, points, logits)
        knn_probs = torch.zeros_like(unadapted_logits).scatter_add(1, classes.flatten(1), votes.flatten(1))

        # A row is out of distribution if it is far from the nodes, or if the classifier supports their label
        # much less for it than for them: the weight falls from 1 at a ratio of e to 0 at a ratio of e².
        distance_excess = distances[:, :1] - self.knn_radius[nodes[:, :1]]
        label_probability = unadapted_logits.softmax(1).gather(1, knn_probs.argmax(1, keepdim=True))
        node_label_probability = (weights * self.node_support[nodes]).sum(1, keepdim=True)
        support_drop = ((node_label_probability + 0.01) / (label_probability + 0.01)).log()
        in_distribution_weight = 1 - (distance_excess / config.ood_log_ratio).maximum(support_drop - 1).clamp(
            0, 1
        )
        # A row that differs from a node by little more than rounding, as on another device, gets its label.
        node_match_weight = torch.where(is_node, 1, (2 - 20 * distance_excess.exp()).clamp(0, 1))
        classifier_probs = (unadapted_logits + in_distribution_weight * self.prior_logits).softmax(1)
        probs = torch.lerp(
            classifier_probs, knn_probs, node_match_weight.maximum(in_distribution_weight * config.strength)
        )

        top_probs, labels = probs.max(1, keepdim=True)
        votes_for_label = weights * (classes[:, :, 0] == labels)
        knn_confidence = (votes_for_label * self.node_confidence[nodes]).sum(1, keepdim=True)
        is_unfamiliar = distance_excess > config.max_excess
        classifier_confidence = top_probs * torch.where(
            is_unfamiliar,
            config.max_ood_confidence,
            1 - config.shift_weight * (1 - config.max_ood_confidence),
        )
        knn_weight = node_match_weight.maximum(in_distribution_weight * config.shift_weight)
        return output._replace(
            probs=apply_confidence(
                probs, labels, torch.lerp(classifier_confidence, knn_confidence, knn_weight)
            ),
            unknown=((weights * self.node_unknown[nodes]).sum(1) > 0.5)
            | (output.unknown & is_unfamiliar[:, 0]),
            unfamiliar=is_unfamiliar[:, 0],
        )

    def predict_unadapted(self, features: Tensor, embedding: Tensor, logits: Tensor) -> Tensor:
        """Returns the probabilities [n, K] without adaptation. The arguments are those of `forward`."""
        points = [space.transform(features, embedding) for space in self._get_spaces()]
        return self._compute_unadapted_logits(features, points, logits).softmax(1)

    def _compute_unadapted_logits(self, features: Tensor, points: list[Tensor], logits: Tensor) -> Tensor:
        if self.config.uses_network:
            return pad_logits(logits, self.config.num_classes)
        member_logits = MemberLogits.from_points(self._get_spaces(), points, self.forest(features))
        return member_logits.combine(self.member_weights) + self.sampling_logits

    def _get_spaces(self) -> list[FeatureSpace]:
        return cast(list[FeatureSpace], list(self.spaces))


def pad_logits(logits: Tensor, num_classes: int) -> Tensor:
    """Returns centered `logits` [n, K], padded to `num_classes`: a new class gets the mean logit."""
    return pad(logits - logits.mean(1, keepdim=True), (0, num_classes - logits.shape[1]))


def apply_confidence(probs: Tensor, labels: Tensor, confidence: Tensor) -> Tensor:
    """Gives `labels` [n, 1] the probability `confidence`, raised if needed to keep them the argmax."""
    if probs.shape[1] == 1:
        return probs
    # Use `clamp`, since the ONNX optimizer would remove an addition of 1e-20 as a no-op.
    other_probs = probs.clamp(min=1e-20).scatter(1, labels, 0.0)
    other_probs = other_probs / other_probs.sum(1, keepdim=True)
    second_probability = (
        other_probs.amax(1, keepdim=True) + 1e-3
    )  # The margin keeps the argmax under rounding.
    confidence = torch.maximum(confidence, second_probability / (1 + second_probability))
    return (other_probs * (1 - confidence)).scatter(1, labels, confidence)
