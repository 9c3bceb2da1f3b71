"""Inference for the refiner of format 2. Stored models fix its arithmetic, buffers and configuration keys."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from pda_fast.model_output import ModelOutput


class BufferModule(nn.Module):
    """A module with a zeroed float32 buffer for each name in `shapes`."""

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        super().__init__()
        self.add_buffers(**shapes)

    def add_buffers(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class RefinerV2(BufferModule):
    """Labels a row by its nearest stored target rows (nodes), or by the source's classifiers if none is near.

    `config` holds the stored sizes and hyperparameters.
    """

    kind = "format_2"

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.options = SimpleNamespace(**config)
        view_count = len(config["views"])
        width = config["width"]
        node_count = config["nodes"]
        node_shape = (node_count, min(config["classes_per_node"], config["num_classes"]))
        column_shapes = dict.fromkeys(("unit", "shift", "scale", "centre"), (config["in_width"],))
        self.views = nn.ModuleList(
            BufferModule(**column_shapes, lift=(), axes=(config["in_width"], width), longest=())
            for _ in range(view_count)
        )
        self.add_buffers(
            largest=(),
            blank_is_wild=(),
            weight=(view_count, config["source_classes"], width),
            bias=(view_count, config["source_classes"]),
            shifts=(view_count, width),
            metrics=(view_count, width, width),
            lifts=(view_count,),
            directions=(node_count, view_count * (width + 1)),
            node_probs=node_shape,
            **dict.fromkeys(("reach", "node_confidence", "node_support", "node_unknown"), (node_count,)),
        )
        self.register_buffer("node_classes", torch.zeros(node_shape, dtype=torch.int64))

    def forward(
        self, features: Tensor, embedding: Tensor, logits: Tensor, output: ModelOutput
    ) -> ModelOutput:
        """Revises `output` from `features` [n, D], their standardized `embedding` and `logits` [n, K]."""
        options = self.options
        is_zero = (features.abs().amax(1) == 0) & (self.blank_is_wild > 0)
        is_outlier = (~(embedding.norm(dim=1) <= self.largest) | is_zero)[:, None]
        features, embedding, logits = (torch.where(is_outlier, 0, x) for x in (features, embedding, logits))
        view_points = [
            _project(view, kind, features, embedding)
            for view, kind in zip(self.views, options.views, strict=True)
        ]
        classifier_probs = self._classify(view_points, logits)
        view_directions = [
            _lift_to_sphere((points - self.shifts[index]) @ self.metrics[index], self.lifts[index])
            for index, points in enumerate(view_points)
        ]
        directions = torch.cat(view_directions, 1) / len(view_directions) ** 0.5
        cosines, nodes = (directions @ self.directions.T).topk(min(options.neighbours, options.nodes))
        distances = (1 - cosines).clamp(min=1e-5).log()
        weights = (-options.nearness_power * distances).softmax(1)
        classes = self.node_classes[nodes]  # [n, neighbors, classes per node]
        votes = weights[:, :, None] * self.node_probs[nodes]
        knn_probs = torch.zeros_like(classifier_probs).scatter_add(1, classes.flatten(1), votes.flatten(1))

        def average_neighbors(values: Tensor) -> Tensor:
            return (weights * values).sum(1, keepdim=True)

        excess_distance = distances[:, :1] - self.reach[nodes[:, :1]]
        support = classifier_probs.gather(1, knn_probs.argmax(1, keepdim=True)) + options.least_support
        support_drop = ((average_neighbors(self.node_support[nodes]) + options.least_support) / support).log()
        ood_weight = torch.maximum(
            excess_distance / options.strange_log_ratio, support_drop / options.tolerated_drop - 1
        ).clamp(0, 1)
        probs = torch.lerp(knn_probs, classifier_probs, ood_weight)
        top_probs, labels = probs.max(1, keepdim=True)
        knn_confidence = average_neighbors(self.node_confidence[nodes] * (classes[:, :, 0] == labels))
        confidence = torch.lerp(knn_confidence, options.stranger_confidence * top_probs, ood_weight)
        probs = apply_confidence(probs, labels, confidence, options.least_lead)
        unfamiliar = ((excess_distance > 0) | is_outlier)[:, 0]
        unknown = ((average_neighbors(self.node_unknown[nodes]) > 0.5) | is_outlier)[:, 0]
        return output._replace(
            probs=torch.where(is_outlier, 1 / options.num_classes, probs),
            unknown=unknown | (output.unknown & unfamiliar),
            unfamiliar=unfamiliar,
        )

    def _classify(self, view_points: list[Tensor], logits: Tensor) -> Tensor:
        """Returns the mean probabilities [n, K] of the network and of each view's logistic regression."""
        probs = logits.softmax(1)
        if self.options.regressions:
            for index, points in enumerate(view_points):
                probs = probs + (points @ self.weight[index].T + self.bias[index]).softmax(1)
            probs = probs / (len(view_points) + 1)
        return pad(probs, (0, self.options.num_classes - self.options.source_classes))


def apply_confidence(probs: Tensor, labels: Tensor, confidence: Tensor, min_margin: float) -> Tensor:
    """Sets `probs` [n, K] to `confidence` [n, 1] at `labels` [n, 1], clamped to keep the same argmax."""
    if probs.shape[1] == 1:
        return probs
    other_class_probs = (probs + 1e-20).scatter(1, labels, 0.0)
    other_class_probs = other_class_probs / other_class_probs.sum(1, keepdim=True)
    runner_up = other_class_probs.amax(1, keepdim=True) + min_margin
    confidence = torch.maximum(confidence, runner_up / (1 + runner_up))
    return (other_class_probs * (1 - confidence)).scatter(1, labels, confidence)


def _project(view: Any, kind: str, features: Tensor, embedding: Tensor) -> Tensor:
    """Returns the points [n, width] of the feature transform `kind`, whose buffers `view` holds."""
    values = embedding if kind == "network" else features / view.unit
    if kind in ("asinh", "logarithm"):
        values = values.asinh()
    elif kind == "root":
        values = values.sign() * values.abs().sqrt()
    values = (values - view.shift) * view.scale
    if kind in ("root", "direction"):
        values = _lift_to_sphere(values, view.lift)[:, :-1]
    points = (values - view.centre) @ view.axes
    return points * (view.longest / points.norm(dim=1, keepdim=True).clamp(min=1e-12)).clamp(max=1)


def _lift_to_sphere(rows: Tensor, lift: Tensor) -> Tensor:
    return normalize(torch.cat([rows, lift.expand_as(rows[:, :1])], 1))
