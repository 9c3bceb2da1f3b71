"""Fit the refinement: the source classifier, the shift estimate, and the class alignment."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pda_fast.refinement.annotations import AnnotatedNodes
from pda_fast.refinement.confidence import (
    MAX_OOD_CONFIDENCE,
    compute_cluster_distances,
    compute_confidence,
    compute_confidence_features,
    compute_relative_shift,
    flag_misfits,
)
from pda_fast.refinement.config import MAX_SAMPLE_ROWS, RefinementConfig
from pda_fast.refinement.diagnostics import MAX_CHANGED_FRACTION
from pda_fast.refinement.feature_transforms import concatenate_directions
from pda_fast.refinement.forest import MAX_SPLIT_CANDIDATES
from pda_fast.refinement.knn_classifier import KnnClassifier, KnnClassifierConfig, pad_logits
from pda_fast.refinement.label_propagation import KnnGraph
from pda_fast.refinement.prototype_alignment import Alignment, ClassPrior, align_classes
from pda_fast.refinement.shift import FALSE_ALARM_RATE, SOURCE_NEIGHBORS, AnomalyScores
from pda_fast.refinement.source_classifier import FeatureSpace, MemberLogits, fit_source_classifier
from pda_fast.refinement.source_statistics import compute_class_means

UNLABELED = -1


@dataclass(frozen=True)
class DomainSample:
    """Rows of one domain, on the CPU."""

    features: Tensor  # [n, D]
    embedding: Tensor  # [n, D]: the features as the network has standardized them
    labels: Tensor  # [n]; in the target, the annotation or UNLABELED

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> "DomainSample":
        return DomainSample(self.features[rows], self.embedding[rows], self.labels[rows])

    def apply_transform(self, transform: nn.Module) -> Tensor:
        """Returns the transformed rows [n, d], computed in blocks to bound memory."""
        blocks = zip(self.features.split(MAX_SAMPLE_ROWS), self.embedding.split(MAX_SAMPLE_ROWS), strict=True)
        return torch.cat([transform(*block) for block in blocks])


@dataclass(frozen=True)
class RefinementResult:
    classifier: KnnClassifier
    probs: Tensor  # [target rows, K], before calibration
    confidence_features: Tensor  # [target rows, 3]
    shift: float  # a typical class's displacement, over its distance to the nearest other class
    views_agree: float  # fraction of the per-transform and unadapted labels that equal the final label
    changed_share: float  # fraction of the unadapted labels that changed


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Seeds torch's CPU generator with 0, and restores its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@torch.no_grad()
@use_fixed_seed()
def fit_refinement(
    source: DomainSample,
    target: DomainSample,
    logits: Tensor | None,
    num_classes: int,
    config: RefinementConfig,
    class_counts: Tensor | None = None,
) -> RefinementResult:
    """Fits the refinement to samples of both domains, from which outliers have been removed.

    `logits` [target rows, source classes] are the network's, if they add information to a classifier fitted
    to `source`. `num_classes` also counts the classes that occur only in `target.labels`.
    `class_counts` [K] are the class sizes of the whole source, if `source` is a sample of it.
    """
    uses_network = logits is not None and not config.regression_weight
    # Classes of a few rows have unreliable means, and their neighbors are of other classes.
    small_class_fraction = float((source.labels.bincount()[source.labels] <= SOURCE_NEIGHBORS).float().mean())
    if uses_network:
        config = config.with_network_for_prototypes(small_class_fraction)
    spaces = _fit_transforms(source, target, num_classes, config)
    source_points = [source.apply_transform(space.transform) for space in spaces]
    target_points = [target.apply_transform(space.transform) for space in spaces]
    annotated_rows = (target.labels != UNLABELED).nonzero()[:, 0]
    annotations = (
        AnnotatedNodes(annotated_rows, target.labels[annotated_rows]) if len(annotated_rows) else None
    )

    training_rows, row_weight = _select_training_rows(
        source, source_points[0], target_points[0], annotations, config
    )
    labels = torch.cat([source.labels, target.labels[training_rows]])
    source_fit = fit_source_classifier(
        spaces,
        [
            torch.cat([space_source_points, space_target_points[training_rows]])
            for space_source_points, space_target_points in zip(source_points, target_points, strict=True)
        ],
        torch.cat([source.features, target.features[training_rows]]),
        labels,
        torch.cat([torch.ones(len(source)), torch.full([len(training_rows)], row_weight)]),
        config,
    )
    member_logits = MemberLogits.from_points(spaces, target_points, source_fit.forest(target.features))
    sample_counts = source.labels.bincount(minlength=num_classes)
    class_counts = sample_counts if class_counts is None else class_counts
    sampling_logits = (class_counts.clamp(min=1) / sample_counts.clamp(min=1)).log()
    unadapted_logits = member_logits.combine(source_fit.member_weights) + sampling_logits
    # Down-weight the forest on wide features: a split samples at most MAX_SPLIT_CANDIDATES columns.
    column_coverage = min(1, MAX_SPLIT_CANDIDATES / source.features.shape[1] ** 0.5)
    adapted_logits = config.forest_weight * column_coverage * member_logits.forest
    if logits is not None:
        logits = pad_logits(logits, num_classes)
        adapted_logits.add_(logits, alpha=config.network_weight)
        unadapted_logits = logits if uses_network else unadapted_logits
    del member_logits

    directions = _compute_joint_directions(spaces, target_points)
    graph = _build_graph(directions, unadapted_logits.argmax(1), config)
    anomaly_scores = AnomalyScores.from_directions(
        _compute_joint_directions(spaces, source_points), directions
    )
    shift_weight = max(_compute_shift_weight(anomaly_scores, config), small_class_fraction)
    # Prototypes and propagation assume compact classes, so weight them by the source's prototype accuracy.
    adaptation_strength = shift_weight * source_fit.prototype_accuracy

    evidence = (
        annotations.compute_evidence(graph, num_classes) if annotations else torch.zeros_like(adapted_logits)
    )
    fixed_logits = unadapted_logits.lerp(adapted_logits, adaptation_strength).add_(
        evidence, alpha=config.annotation_weight
    )
    prior = ClassPrior(len(target) * class_counts / class_counts.sum(), config.prior_knee)
    alignments = [Alignment(*pair) for pair in zip(spaces, target_points, strict=True)]
    probs = align_classes(alignments, fixed_logits, adaptation_strength, prior, graph, annotations, config)

    predicted = probs.argmax(1)
    unadapted_probs = unadapted_logits.softmax(1)
    distances = compute_cluster_distances(alignments, graph)
    features = compute_confidence_features(predicted, distances, unadapted_probs, evidence, graph)
    # Rows whose label the annotations determine are excluded from `is_unknown` and `changed_fraction`.
    is_supported = config.annotation_weight * features[:, -1] > 1
    is_unknown = anomaly_scores.flag_unknown(graph, flag_misfits(predicted, distances, graph)) & ~is_supported
    is_unknown &= len(target) > config.neighbors  # Fewer rows have no clusters to compare.
    unadapted_labels = unadapted_logits.argmax(1)
    changed_fraction = float(((unadapted_labels != predicted) & ~is_supported).float().mean())
    confidence = compute_confidence(features, probs, shift_weight)
    # A target that has collapsed onto one class scores well on every other confidence feature.
    confidence *= min(1, (1 - changed_fraction) / (1 - MAX_CHANGED_FRACTION))

    # Each node's nearest other node gives a leave-one-out sample of the statistic behind `unfamiliar`.
    distance_excess = graph.distances[:, 0] - graph.distances[graph.neighbors[:, 0], -1]
    forest = source_fit.forest
    classifier = KnnClassifier(
        KnnClassifierConfig(
            transforms=config.transforms,
            in_features=source.features.shape[1],
            width=source_points[0].shape[1],
            num_classes=num_classes,
            num_nodes=len(target),
            forest_shape=(len(forest.roots), len(forest.labels), forest.depth),
            uses_network=uses_network,
            strength=adaptation_strength,
            shift_weight=shift_weight,
            max_excess=max(0.0, float(distance_excess.quantile(1 - FALSE_ALARM_RATE))),
            max_ood_confidence=MAX_OOD_CONFIDENCE,
        )
    )
    classifier.spaces = nn.ModuleList(spaces)
    classifier.forest = forest
    classifier.member_weights = source_fit.member_weights
    classifier.sampling_logits = sampling_logits
    classifier.prior_logits = prior.compute_logits(probs.sum(0))
    classifier.directions = directions
    classifier.knn_radius = graph.distances[:, -1].clone()
    node_probs, classifier.node_classes = probs.topk(classifier.node_probs.shape[1])
    classifier.node_probs = normalize(node_probs, p=1)
    classifier.node_confidence = confidence.clamp(max=torch.where(is_unknown, MAX_OOD_CONFIDENCE, 1))
    classifier.node_support = unadapted_probs.gather(1, predicted[:, None])[:, 0]
    classifier.node_unknown = is_unknown.float()
    member_labels = torch.stack([unadapted_labels, *(alignment.labels for alignment in alignments)])
    return RefinementResult(
        classifier,
        probs,
        features,
        shift=sum(map(compute_relative_shift, alignments)) / len(alignments),
        views_agree=float((member_labels == predicted).float().mean()),
        changed_share=changed_fraction,
    )


def _fit_transforms(
    source: DomainSample, target: DomainSample, num_classes: int, config: RefinementConfig
) -> list[FeatureSpace]:
    """Returns the feature spaces, of which only the transforms are fitted."""
    source, target = (
        sample[torch.randperm(len(sample))[: MAX_SAMPLE_ROWS // 2]] for sample in (source, target)
    )
    features = torch.cat([source.features, target.features])
    embedding = torch.cat([source.embedding, target.embedding])
    # No more components than rows, which bounds the model size for a wide input.
    width = min(*features.shape, config.max_components)
    spaces = [FeatureSpace(kind, features.shape[1], width, num_classes) for kind in config.transforms]
    for space in spaces:
        space.transform.fit(features, embedding, torch.arange(len(features)) < len(source))
    return spaces


def _select_training_rows(
    source: DomainSample,
    source_points: Tensor,
    target_points: Tensor,
    annotations: AnnotatedNodes | None,
    config: RefinementConfig,
) -> tuple[Tensor, float]:
    """Returns the annotated target rows that the source classifier is also fitted to, and their weight.

    From annotations of only some classes, it would learn to give those classes to every target row. Then only
    the rows of classes that the source lacks are used.
    """
    if annotations is None:
        return torch.zeros(0, dtype=torch.int64), 1.0
    means = compute_class_means(source_points, source.labels, int(source.labels.max()) + 1)
    if annotations.is_representative(torch.cdist(target_points, means).argmin(1)):
        return annotations.rows, config.annotation_weight
    return annotations.rows[~torch.isin(annotations.labels, source.labels)], 1.0


def _compute_joint_directions(spaces: list[FeatureSpace], points: list[Tensor]) -> Tensor:
    return concatenate_directions(
        [space.compute_directions(rows) for space, rows in zip(spaces, points, strict=True)]
    )


def _build_graph(directions: Tensor, labels: Tensor, config: RefinementConfig) -> KnnGraph:
    # Fewer neighbors than a typical class has rows, or the classes of a small target would merge.
    typical_class_size = float(labels.bincount()[labels].float().mean())
    neighbor_count = min(config.neighbors, max(1, int(0.8 * typical_class_size)))
    return KnnGraph.from_directions(directions, neighbor_count, config.iterations)


def _compute_shift_weight(anomaly_scores: AnomalyScores, config: RefinementConfig) -> float:
    """Returns 0 if the target is like the source, rising to 1 for a clear shift."""
    auc_excess = anomaly_scores.compute_shift_excess()
    return 1.0 if auc_excess >= config.full_shift_excess else auc_excess / config.full_shift_excess
