"""Inference for the refiner of format 1. Stored models fix its arithmetic, buffers and configuration keys."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pda_fast.model_output import ModelOutput
from pda_fast.storage.migrations.refiner_v2 import BufferModule, apply_confidence

CLASSES_PER_NODE = 4
MAX_PRIOR_CLASSES = 32
FULL_SHARPNESS_WIDTH = 128
OOD_LOG_RATIO = 0.2
ROW_TEMPERATURE = 0.03
CLASS_TEMPERATURE = 0.15
MIN_MARGIN = 1e-3
# Coefficients of the logistic model of a label's correctness.
REFINED_WEIGHT = 0.51
CLASSIFIER_WEIGHT = 0.16
NEIGHBOR_WEIGHT = 0.08
SEPARATION_WEIGHT = 2.07
WIDTH_WEIGHT = -1.42
INTERCEPT = -1.37


class RefinerV1(BufferModule):
    """Blends a prototype classifier and nearest-neighbor votes with the network's probabilities.

    `config` holds the stored sizes under "shape", and the stored hyperparameters under "recipe".
    """

    kind = "format_1"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.options = SimpleNamespace(**config["recipe"])
        in_width, width, class_count, node_count = (
            config["shape"][name] for name in ("in_width", "width", "num_classes", "nodes")
        )
        node_shape = (node_count, min(CLASSES_PER_NODE, class_count))
        class_shape = (class_count, width)
        square_shape = (width, width)
        self.prototypes = BufferModule(
            shift=(width,),
            metric=square_shape,
            directions=class_shape,
            counts=(class_count,),
            temperature=(),
        )
        self.nodes = BufferModule(
            directions=(node_count, width), reach=(node_count,), class_distance=(node_count,)
        )
        self.dissent = BufferModule(
            source_means=class_shape, target_means=class_shape, spread=square_shape, clarity=(class_count,)
        )
        self.add_buffers(
            centre=(in_width,),
            axes=(in_width, width),
            longest=(),
            first_metric=square_shape,
            source_directions=class_shape,
            node_probs=node_shape,
        )
        self.register_buffer("node_classes", torch.zeros(node_shape, dtype=torch.int64))
        self.node_count = node_count
        self.width_factor = min(1, width / FULL_SHARPNESS_WIDTH) ** 0.5
        self.prior_count = self.options.prior_rows * min(1, MAX_PRIOR_CLASSES / class_count)
        small_target_weight = 1 / (1 + (node_count / self.options.small_target_rows) ** 3)
        self.refined_weight = (1 - self.options.classifier_share) * (1 - small_target_weight)

    def forward(
        self, features: Tensor, embedding: Tensor, logits: Tensor, output: ModelOutput
    ) -> ModelOutput:
        """Replaces `probs` and `novelty` in `output`, from `embedding` [n, D] and `logits` [n, K]."""
        points = (embedding - self.centre) @ self.axes
        points = points * (self.longest / points.norm(dim=1, keepdim=True).clamp(min=1e-12)).clamp(max=1)
        network_probs = logits.softmax(1)
        whitened = (points - self.prototypes.shift) @ self.prototypes.metric
        directions = normalize(whitened)
        class_cosines = normalize(points @ self.first_metric) @ self.source_directions.T
        class_distance = _compute_log_distance(class_cosines.amax(1))
        neighbors, weights, self_weight, ood_weight = self._find_neighbors(directions, class_distance)
        neighbor_classes = self.node_classes[neighbors]  # [n, neighbors, classes per node]
        votes = weights[:, :, None] * self.node_probs[neighbors]
        refined_probs = self_weight * self._classify_by_prototypes(directions, logits)
        refined_probs = refined_probs.scatter_add(1, neighbor_classes.flatten(1), votes.flatten(1))

        veto = self._compute_veto(whitened, refined_probs.argmax(1), logits.argmax(1))
        reliability = 1 - torch.maximum(veto, ood_weight)[:, None]
        probs = torch.lerp(network_probs, refined_probs, reliability * self.refined_weight)
        if self.node_count > self.options.neighbours:
            top_probs, labels = probs.max(1, keepdim=True)
            confidence = self._estimate_confidence(
                labels, refined_probs, network_probs, neighbor_classes[:, :, 0]
            )
            probs = apply_confidence(
                probs, labels, torch.lerp(top_probs, confidence, reliability), MIN_MARGIN
            )
        return output._replace(probs=probs, novelty=class_distance.exp())

    def _classify_by_prototypes(self, directions: Tensor, logits: Tensor) -> Tensor:
        options = self.options
        class_counts = self.prototypes.counts
        typical_count = class_counts.square().sum() / class_counts.sum()
        log_prior = -(options.prior_knee * typical_count / (class_counts + self.prior_count)).log1p()
        distances = _compute_log_distance(directions @ self.prototypes.directions.T)
        scores = (
            options.logit_weight * logits
            + options.prior_weight * log_prior
            - options.sharpness * self.width_factor * distances
        )
        return (scores / self.prototypes.temperature).softmax(1)

    def _find_neighbors(self, directions: Tensor, class_distance: Tensor) -> tuple[Tensor, ...]:
        """Returns the nearest nodes, their weights, each row's self-weight, and its novelty weight."""
        options = self.options
        neighbor_count = min(options.neighbours + 1, self.node_count)
        cosines, neighbors = (directions @ self.nodes.directions.T).topk(neighbor_count)
        min_cosines = self.nodes.reach[neighbors]
        excess_distance = _compute_log_distance(cosines[:, 0]) - _compute_log_distance(min_cosines[:, 0])
        # A neighbor votes only if it is nearer than every source class.
        max_distance = torch.minimum(class_distance[:, None], self.nodes.class_distance[neighbors])
        gate = torch.sigmoid((max_distance - _compute_log_distance(cosines)) / options.gate_width)
        weights = torch.where(cosines > min_cosines, 1, options.one_sided_weight) * gate
        total_weight = weights.sum(1, keepdim=True) + options.own_weight
        ood_weight = (excess_distance / OOD_LOG_RATIO).clamp(0, 1)
        return neighbors, weights / total_weight, options.own_weight / total_weight, ood_weight

    def _compute_veto(self, whitened: Tensor, refined_labels: Tensor, network_labels: Tensor) -> Tensor:
        """Returns the weight [n], from 0 to 1, with which the network's label overrides the refined one."""
        options = self.options
        refined_means = self.dissent.source_means[refined_labels]
        network_means = self.dissent.source_means[network_labels]
        target_means = self.dissent.target_means[refined_labels]
        # Class test: the target cluster must be nearer to the refined class than the network's by a margin.
        refined_distance, network_distance = (
            _compute_log_distance((normalize(target_means) * normalize(means)).sum(1))
            for means in (refined_means, network_means)
        )
        margin = network_distance - refined_distance
        class_veto = torch.sigmoid((options.clear_lead - margin) / CLASS_TEMPERATURE)
        # Row test: the row must not lie far from its cluster along the axis between the two source means.
        axis = network_means - refined_means
        axis = axis / axis.square().sum(1, keepdim=True).clamp(min=1e-12)
        offset = ((whitened - target_means) * axis).sum(1)
        deviation = (axis @ self.dissent.spread * axis).sum(1).clamp(min=0).sqrt()
        threshold = (options.clear_deviations * deviation).clamp(min=options.clear_progress)
        row_veto = torch.sigmoid((offset - threshold) / ROW_TEMPERATURE)
        return torch.maximum(class_veto, row_veto) * (refined_labels != network_labels)

    def _estimate_confidence(
        self, labels: Tensor, refined_probs: Tensor, network_probs: Tensor, neighbor_labels: Tensor
    ) -> Tensor:
        """Returns the probability [n, 1] that each of `labels` [n, 1] is correct."""
        agreement = (neighbor_labels == labels).float().mean(1, keepdim=True)
        return torch.sigmoid(
            REFINED_WEIGHT * _compute_log_odds(refined_probs, labels)
            + CLASSIFIER_WEIGHT * _compute_log_odds(network_probs, labels)
            + NEIGHBOR_WEIGHT * ((agreement + 0.05) / (1.05 - agreement)).log()
            + SEPARATION_WEIGHT * agreement * self.dissent.clarity[labels]
            + (WIDTH_WEIGHT * math.log(self.width_factor) + INTERCEPT)
        )


def _compute_log_odds(probs: Tensor, labels: Tensor) -> Tensor:
    runner_up = probs.scatter(1, labels, 0.0).amax(1, keepdim=True)
    return ((probs.gather(1, labels) + 1e-3) / (runner_up + 1e-3)).log()


def _compute_log_distance(cosines: Tensor) -> Tensor:
    return (1 - cosines).clamp(min=1e-4).log()
