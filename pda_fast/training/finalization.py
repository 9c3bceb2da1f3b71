"""Convert a trained network to a `TrainedModel` and the target's predictions."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pda_fast.data.annotations import TargetAnnotations
from pda_fast.data.image_loader import ImageLoader
from pda_fast.data.loaders import BatchLoader
from pda_fast.inference.predictions import Predictions, predict_rows
from pda_fast.models.network import Network
from pda_fast.models.trained_model import AnnotatedRows, NoveltyThresholds, TrainedModel, compute_novelty
from pda_fast.refinement.active_learning import rank_rows_to_annotate
from pda_fast.refinement.config import RefinementConfig
from pda_fast.refinement.diagnostics import Diagnostics
from pda_fast.refinement.fit import UNLABELED, DomainSample, RefinementResult, fit_refinement
from pda_fast.refinement.outliers import OutlierDetector
from pda_fast.refinement.source_statistics import compute_class_means, sample_rows_per_class
from pda_fast.training.config import TrainingConfig
from pda_fast.training.loop import Snapshot
from pda_fast.training.task import Task

# The refinement is fitted to samples of bounded size, since its graph is quadratic in the target's rows.
# The target rows outside the sample are predicted as new rows are.
SOURCE_ROWS_PER_CLASS = 64
MIN_SOURCE_ROWS = 16_384
MAX_SOURCE_ROWS = 65_536
MAX_TARGET_ROWS = 8192
MAX_TARGET_LOGITS = 2**25
MAX_ANNOTATED_ROWS = 2048
OUTLIER_SAMPLE_ROWS = 512

NOVELTY_QUANTILE = 0.95
UNKNOWN_NOVELTY_FACTOR = 1.5  # Multiplies the target's median novelty to give the unknown threshold.


@dataclass(frozen=True)
class TrainedNetwork:
    network: Network  # The network is in evaluation mode.
    is_adapted: bool  # Whether the target has influenced its weights.
    snapshots: list[Snapshot]


@dataclass(frozen=True)
class TrainingResult:
    config: TrainingConfig  # Every automatic value in `config` is resolved.
    model: TrainedModel
    predictions: Predictions  # The target predictions after the last step.
    snapshots: list[Snapshot]  # The last snapshot holds `predictions`.
    unrefined_labels: np.ndarray  # [target rows]: the predictions of the classifier that was refined
    rows_to_annotate: np.ndarray  # Target row indices, the most informative first.
    diagnostics: Diagnostics | None  # None without refinement, whose confidence alone is calibrated.

    @property
    def warnings(self) -> dict[str, str]:
        return self.diagnostics.get_warnings() if self.diagnostics else {}


@dataclass(frozen=True)
class DomainSamples:
    """The inputs of the refinement."""

    source: DomainSample
    target: DomainSample  # The `target_rows`, and then a sample of the annotated rows.
    target_rows: np.ndarray  # Indices into the task's target.
    logits: Tensor  # [len(target), source classes]
    annotated: DomainSample | None  # This sample holds every annotated row.
    outlier_detector: OutlierDetector | None  # None for images, whose pixels are bounded.
    is_source_outlier: Tensor  # [len(source)]
    is_target_outlier: Tensor  # [len(target)]

    def drop_outliers(self) -> "DomainSamples":
        """Returns the samples without their outliers. A target with only outliers is not filtered."""
        is_retained = ~self.is_target_outlier | self.is_target_outlier.all()
        return replace(
            self,
            source=self.source[~self.is_source_outlier] if self.is_source_outlier.any() else self.source,
            target=self.target[is_retained],
            target_rows=self.target_rows[is_retained[: len(self.target_rows)].numpy()],
            logits=self.logits[is_retained],
            is_source_outlier=self.is_source_outlier[~self.is_source_outlier],
            is_target_outlier=self.is_target_outlier[is_retained],
        )


@torch.no_grad()
def finalize_model(trained: TrainedNetwork, task: Task, config: TrainingConfig) -> TrainingResult:
    """Fits the refinement if `config.refine`, builds the model, and predicts the whole target."""
    samples = draw_samples(trained.network, task)
    refinement = None
    detector = None
    outlier_fraction = 0.0
    if config.refine:
        detector = samples.outlier_detector
        outlier_fraction = float(samples.is_target_outlier.float().mean())
        samples = samples.drop_outliers()
        refinement = fit_refinement(
            samples.source,
            samples.target,
            # A network trained only on frozen source features duplicates the refinement's classifiers.
            samples.logits if trained.is_adapted or _has_encoder_or_pretrained_head(task) else None,
            len(task.classes),
            get_refinement_config(task),
            torch.from_numpy(np.bincount(task.source_labels, minlength=len(task.classes))),
        )
    model = _build_model(trained, task, samples, refinement, detector)
    predictions = _apply_annotations(predict_rows(model, task.target), task.annotations)
    predictions = replace(predictions, calibrated=bool(config.refine))
    confidence = float(predictions.confidence.mean())
    diagnostics = None
    if refinement:
        diagnostics = Diagnostics(
            confidence, refinement.views_agree, refinement.changed_share, refinement.shift, outlier_fraction
        )
    *earlier_snapshots, last_snapshot = trained.snapshots
    snapshots = [
        *earlier_snapshots,
        replace(last_snapshot, predicted=predictions.predicted, confidence=confidence),
    ]
    rows_to_annotate = _select_rows_to_annotate(samples, refinement)
    unrefined_labels = last_snapshot.predicted
    if refinement and not (trained.is_adapted or _has_encoder_or_pretrained_head(task)):
        unrefined_labels = _predict_unadapted(model, task)
    return TrainingResult(
        config, model, predictions, snapshots, unrefined_labels, rows_to_annotate, diagnostics
    )


@torch.no_grad()
def draw_samples(network: Network, task: Task) -> DomainSamples:
    """Embeds a class-balanced sample of the source, a uniform one of the target, and the annotated rows."""
    rng = np.random.default_rng(0)
    detector = _fit_outlier_detector(task) if not isinstance(task.source, ImageLoader) else None

    def embed_rows(loader: BatchLoader, rows: np.ndarray, labels: np.ndarray) -> tuple[DomainSample, Tensor]:
        feature_blocks = []
        outlier_blocks = []
        for inputs in loader.load_rows(rows):
            feature_blocks.append(network.extract(inputs))
            outlier_blocks.append(detector(inputs).cpu() if detector else torch.zeros(len(inputs)).bool())
        features = torch.cat(feature_blocks)
        embedding = network.standardizer(features)
        sample = DomainSample(features.cpu(), embedding.cpu(), torch.as_tensor(labels, dtype=torch.int64))
        return sample, torch.cat(outlier_blocks)

    source_row_count = int(
        np.clip(SOURCE_ROWS_PER_CLASS * task.source_class_count, MIN_SOURCE_ROWS, MAX_SOURCE_ROWS)
    )
    source_rows = sample_rows_per_class(task.source_labels, source_row_count, rng)
    source, is_source_outlier = embed_rows(task.source, source_rows, task.source_labels[source_rows])
    target_row_count = min(MAX_TARGET_ROWS, MAX_TARGET_LOGITS // task.source_class_count)
    target_rows = rng.permutation(len(task.target))[:target_row_count]
    target_rows = np.setdiff1d(target_rows, task.annotations.target_rows if task.annotations else [])
    target_samples = []
    outlier_masks = []
    if len(target_rows):
        unlabeled_sample, is_outlier = embed_rows(
            task.target, target_rows, np.full(len(target_rows), UNLABELED)
        )
        target_samples.append(unlabeled_sample)
        outlier_masks.append(is_outlier)
    annotated_sample = None
    if task.annotations and task.annotated:
        labels = task.annotations.labels
        annotated_sample, is_outlier = embed_rows(task.annotated, np.arange(len(labels)), labels)
        rows = torch.from_numpy(sample_rows_per_class(labels, MAX_ANNOTATED_ROWS, rng, 1))
        target_samples.append(annotated_sample[rows])
        outlier_masks.append(is_outlier[rows])
    target = DomainSample(
        *map(torch.cat, zip(*(vars(target_sample).values() for target_sample in target_samples), strict=True))
    )
    logits = network.classify(target.embedding.to(task.device)).cpu()
    return DomainSamples(
        source,
        target,
        target_rows,
        logits,
        annotated_sample,
        detector,
        is_source_outlier,
        torch.cat(outlier_masks),
    )


def get_refinement_config(task: Task) -> RefinementConfig:
    """Returns constants that weight the network's logits more if it has an encoder or a pretrained head."""
    config = RefinementConfig()
    return config.for_expert_network() if _has_encoder_or_pretrained_head(task) else config


def _has_encoder_or_pretrained_head(task: Task) -> bool:
    return task.trains_encoder or task.pretrained_head is not None


def _fit_outlier_detector(task: Task) -> OutlierDetector:
    """Fits to the inputs, since an encoder may map an outlier to ordinary features."""
    rng = np.random.default_rng(0)
    source_rows = sample_rows_per_class(task.source_labels, OUTLIER_SAMPLE_ROWS, rng)
    target_rows = np.sort(rng.permutation(len(task.target))[:OUTLIER_SAMPLE_ROWS])
    source = torch.cat([inputs.cpu() for inputs in task.source.load_rows(source_rows)])
    target = torch.cat([inputs.cpu() for inputs in task.target.load_rows(target_rows)])
    labels = torch.as_tensor(task.source_labels[source_rows], dtype=torch.int64)
    return OutlierDetector.from_rows(source, labels, target).to(task.device)


def _predict_unadapted(model: TrainedModel, task: Task) -> np.ndarray:
    unadapted_model = copy(model)
    unadapted_model.all_classes = True
    return predict_rows(unadapted_model, task.target).predicted


def _build_model(
    trained: TrainedNetwork,
    task: Task,
    samples: DomainSamples,
    refinement: RefinementResult | None,
    outlier_detector: OutlierDetector | None,
) -> TrainedModel:
    source = samples.source
    annotated_sample = samples.annotated
    class_means = compute_class_means(normalize(source.embedding), source.labels, task.source_class_count)
    source_novelty = compute_novelty(source.embedding, class_means).nan_to_num(1)
    target_novelty = compute_novelty(samples.target.embedding, class_means).nan_to_num(1)
    thresholds = NoveltyThresholds(
        unknown_above=float(
            max(source_novelty.quantile(NOVELTY_QUANTILE), UNKNOWN_NOVELTY_FACTOR * target_novelty.median())
        ),
        unfamiliar_above=float(target_novelty.quantile(NOVELTY_QUANTILE, interpolation="higher")) + 1e-4,
    )
    model = TrainedModel(
        trained.network,
        task.classes,
        class_means,
        frozen_backbone=task.frozen_backbone,
        thresholds=thresholds,
        refiner=refinement.classifier if refinement else None,
        outlier_detector=outlier_detector,
        annotated_rows=AnnotatedRows(annotated_sample.embedding, annotated_sample.labels)
        if annotated_sample
        else None,
        table_encoding=task.table_encoding,
        class_descriptions=task.class_descriptions,
        columns=task.columns,
        columns_reordered=task.columns_reordered,
        adapted_network=trained.is_adapted,
    )
    return model.to(task.device).eval()


def _apply_annotations(predictions: Predictions, annotations: TargetAnnotations | None) -> Predictions:
    """The model matches annotated rows by content, but identical rows may have different annotations."""
    if annotations is None:
        return predictions
    in_target = annotations.target_rows >= 0
    rows = annotations.target_rows[in_target]
    predictions.predicted[rows] = annotations.labels[in_target]
    predictions.confidence[rows] = 1
    predictions.unknown[rows] = False
    return replace(predictions, annotated_classes=annotations.labels.tolist())


def _select_rows_to_annotate(samples: DomainSamples, refinement: RefinementResult | None) -> np.ndarray:
    if refinement:
        directions = refinement.classifier.directions
        probs = refinement.probs
    else:
        directions = normalize(samples.target.embedding)
        probs = samples.logits.softmax(1)
    is_annotated = samples.target.labels != UNLABELED
    return samples.target_rows[rank_rows_to_annotate(directions, probs, is_annotated).numpy()]
