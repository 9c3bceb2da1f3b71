"""A model's predictions for a dataset, and the statistics that need no labels: shared classes and drift."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pda_fast.data.loaders import BatchLoader
from pda_fast.model_output import ModelOutput
from pda_fast.models.trained_model import TrainedModel

# A shared class has this fraction of a typical class's expected correct rows, or else this mean confidence.
MIN_RELATIVE_SUPPORT = 0.1
MIN_CLASS_CONFIDENCE = 0.7
PSEUDOCOUNT = 0.5  # zero-confidence rows added to each class, since one confident row is often an error
MIN_RELATIVE_CLASS_SIZE = 0.2  # Minimum size of a shared class, relative to a typical one, if uncalibrated.
MAX_UNFAMILIAR_FRACTION = 0.2  # A large batch with a higher fraction of unfamiliar rows has drifted.


@dataclass(frozen=True)
class Predictions:
    """Per-row and per-class results. No field has shape [rows, K]."""

    classes: Sequence[str]
    predicted: np.ndarray  # [rows], indices into `classes`
    confidence: np.ndarray  # [rows], the probability of `predicted`
    novelty: np.ndarray  # [rows]
    unknown: np.ndarray  # [rows], boolean: in none of `classes`
    unfamiliar: np.ndarray  # [rows], boolean: outside the distribution of the target that was adapted to
    weights: np.ndarray  # [K], γ: each class's mean probability
    annotated_classes: Sequence[int] = ()  # indices of the classes in the user's target annotations
    class_descriptions: Sequence[str] = ()  # [K], if a pretrained head provides them
    calibrated: bool = False  # True after refinement; entropy minimization alone is overconfident

    def get_class_weights(self) -> dict[str, float]:
        """Returns each class's mean probability, by class name."""
        return dict(zip(self.classes, self.weights.round(6).tolist(), strict=True))

    def get_shared_classes(self) -> list[str]:
        """Returns the names of the classes that are present in the data.

        With calibrated confidences, a class needs enough rows that are expected to be correct, or a high mean
        confidence. Otherwise it needs enough rows.
        """
        return self._get_names(self._classify_presence()[0])

    def get_uncertain_classes(self) -> list[str]:
        """Returns the names of the shared classes of low confidence, and of those that are nearly shared."""
        return self._get_names(self._classify_presence()[1])

    def _classify_presence(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the masks [K] of the shared classes and of the uncertain ones."""
        class_count = len(self.classes)
        # Outliers have almost uniform probabilities, and are no evidence of a class.
        is_evidence = ~(self.unknown & (self.confidence < 1.02 / class_count)) | self.unknown.all()
        predicted = self.predicted[is_evidence]
        class_counts = np.bincount(predicted, minlength=class_count)
        if self.calibrated:
            support = np.bincount(predicted, self.confidence[is_evidence], class_count)
            threshold = MIN_RELATIVE_SUPPORT * support @ class_counts / class_counts.sum()
            is_certain = support / (class_counts + PSEUDOCOUNT) > MIN_CLASS_CONFIDENCE
        else:
            support = class_counts.astype(float)
            threshold = max(
                min(2, class_counts.max()),
                MIN_RELATIVE_CLASS_SIZE * support @ class_counts / class_counts.sum(),
            )
            is_certain = support >= min(2 * threshold, class_counts.max())
        is_certain[list(self.annotated_classes)] = True
        return is_certain | (support >= threshold), ~is_certain & (support >= threshold / 2)

    def _get_names(self, mask: np.ndarray) -> list[str]:
        return [self.classes[index] for index in np.flatnonzero(mask).tolist()]

    def get_drift_warning(self) -> str | None:
        """Returns a message if the fraction of `unfamiliar` rows exceeds its limit, and otherwise None."""
        sampling_margin = len(self.unfamiliar) ** -0.5  # This is at least 2 binomial standard deviations.
        if self.unfamiliar.mean() <= MAX_UNFAMILIAR_FRACTION + sampling_margin:
            return None
        return (
            f"These items have drifted: {self.unfamiliar.mean():.0%} lie outside the target that the model "
            "was adapted to, so their labels may be wrong. Adapt again, with them as the target."
        )

    def iter_csv_rows(self, items: Sequence[str], reject_below: float = 0.0) -> Iterator[Sequence[str]]:
        """Yields the header, and then one row for each of `items`.

        An item whose confidence is below `reject_below` gets a blank label. With
        `class_descriptions`, a last column `name` holds the label's description.
        """
        yield (
            "item",
            "label",
            "confidence",
            "novelty",
            "unknown",
            *(["name"] if self.class_descriptions else []),
        )
        for item, index, confidence, novelty, unknown in zip(
            items, self.predicted, self.confidence, self.novelty, self.unknown, strict=True
        ):
            label, *name = (
                names[index] if confidence >= reject_below else ""
                for names in (self.classes, self.class_descriptions)
                if names
            )
            yield item, label, f"{confidence:.4f}", f"{novelty:.4f}", f"{unknown:d}", *name


def predict_rows(model: TrainedModel, loader: BatchLoader) -> Predictions:
    """Runs `model` on all rows of `loader`, holding the probabilities of one batch at a time."""
    batch_results = []
    probability_sums = np.zeros(len(model.classes))
    for output in _iter_outputs(model, loader):
        top_class = output.probs.max(1)
        batch_results.append(
            (top_class.indices, top_class.values, output.novelty, output.unknown, output.unfamiliar)
        )
        probability_sums += output.probs.sum(0).cpu().numpy()
    predicted, confidence, novelty, unknown, unfamiliar = (
        torch.cat(column).cpu().numpy() for column in zip(*batch_results, strict=True)
    )
    weights = probability_sums / len(loader)
    return Predictions(
        model.classes,
        predicted,
        confidence,
        novelty,
        unknown,
        unfamiliar,
        weights,
        class_descriptions=model.class_descriptions,
    )


def predict_probabilities(model: TrainedModel, loader: BatchLoader) -> np.ndarray:
    """Returns the class probabilities [rows, K] of all rows of `loader`."""
    return np.concatenate([output.probs.cpu().numpy() for output in _iter_outputs(model, loader)])


@torch.no_grad()
def _iter_outputs(model: TrainedModel, loader: BatchLoader) -> Iterator[ModelOutput]:
    for inputs in loader.load_rows(np.arange(len(loader))):
        yield model.compute_outputs(inputs)
