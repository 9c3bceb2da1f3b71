"""The result of training: a network with its class names, novelty detection and refinement."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from pda_fast.data.readers.options import ExpectedFeatures
from pda_fast.data.table_encoding import TableEncoder, TableEncoding
from pda_fast.model_output import ModelOutput
from pda_fast.models.backbone import Backbone
from pda_fast.models.encoder import Encoder
from pda_fast.models.network import Network
from pda_fast.refinement.knn_classifier import KnnClassifier
from pda_fast.refinement.outliers import OutlierDetector
from pda_fast.storage.migrations.model import migrate_state_dict

COSINE_LOGIT_SCALE = 20.0  # Stored models that are loaded with `all_classes` depend on this value.


@dataclass(frozen=True)
class NoveltyThresholds:
    """The novelty, from 0 to 2, above which a row is flagged as unknown or as unfamiliar."""

    unknown_above: float
    unfamiliar_above: float


class AnnotatedRows(nn.Module):
    """The `embeddings` [m, D] and class indices `labels` [m] of the target rows that the user labelled."""

    embeddings: Tensor
    labels: Tensor
    tolerance: Tensor

    def __init__(self, embeddings: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.register_buffer("embeddings", embeddings)
        self.register_buffer("labels", labels)
        # Relative to a row's norm: spreadsheets truncate digits, and devices round differently.
        self.register_buffer("tolerance", torch.tensor(1e-3))

    def forward(self, embedding: Tensor, output: ModelOutput) -> ModelOutput:
        """Overrides `output` with the label of the annotated row that a row of `embedding` [n, D] matches."""
        # In float32, this expansion cannot separate two close rows that are far from the origin.
        annotated_embeddings = self.embeddings.double()
        squared_norms = annotated_embeddings.square().sum(1)
        nearest_indices = (squared_norms - 2 * embedding.double() @ annotated_embeddings.T).argmin(1)
        distances = (embedding - self.embeddings[nearest_indices]).norm(dim=1)
        is_match = distances <= self.tolerance * squared_norms[nearest_indices].sqrt()
        one_hot = torch.zeros_like(output.probs).scatter(1, self.labels[nearest_indices, None], 1.0)
        return output._replace(
            probs=torch.where(is_match[:, None], one_hot, output.probs), unknown=output.unknown & ~is_match
        )


class TrainedModel(nn.Module):
    """Maps the network's inputs to class probabilities [n, K] and novelty [n].

    Parameters
    ----------
    network
        The trained classifier.
    classes
        The K class names: the source's, then those that only the user's annotations have.
    class_means
        Each source class's mean embedding, [network.num_classes, network.in_width].
    thresholds
        The novelty thresholds of the unrefined output.
    frozen_backbone
        Maps images to the network's inputs, if it was not trained.
    refiner
        A module called as `refiner(features, embedding, logits, output)`, which revises the output.
    outlier_detector
        Flags inputs such as missing-value codes, which the refiner was not fitted to.
    annotated_rows
        Rows whose labels override both the network and the refiner.
    table_encoding
        Maps a table's columns to the network's inputs.
    class_descriptions
        A readable name for each source class, if a pretrained head provides them.
    columns
        The feature names, if a table provided them.
    columns_reordered
        Whether `columns` are in another order than in the source file.
    adapted_network
        Whether the target influenced the network's weights.
    all_classes
        Whether to predict without the bias towards the classes found in the target.
    """

    class_means: Tensor

    def __init__(
        self,
        network: Network,
        classes: Sequence[str],
        class_means: Tensor,
        *,
        thresholds: NoveltyThresholds,
        frozen_backbone: Backbone | None = None,
        refiner: nn.Module | None = None,
        outlier_detector: OutlierDetector | None = None,
        annotated_rows: AnnotatedRows | None = None,
        table_encoding: TableEncoding | None = None,
        class_descriptions: Sequence[str] = (),
        columns: Sequence[str] = (),
        columns_reordered: bool = False,
        adapted_network: bool = False,
        all_classes: bool = False,
    ) -> None:
        super().__init__()
        self.network = network
        self.classes = list(classes)
        self.register_buffer("class_means", class_means)
        self.thresholds = thresholds
        self.frozen_backbone = frozen_backbone
        self.refiner = refiner
        self.outlier_detector = outlier_detector
        self.annotated_rows = annotated_rows
        self.table_encoder = TableEncoder(table_encoding) if table_encoding else None
        # A class that only the annotations have is described by its label.
        new_classes = self.classes[len(class_descriptions) :] if class_descriptions else []
        self.class_descriptions = [*class_descriptions, *new_classes]
        self.columns = list(columns)
        self.columns_reordered = columns_reordered
        self.adapted_network = adapted_network
        self.all_classes = all_classes
        self.register_load_state_dict_pre_hook(migrate_state_dict)

    @property
    def backbone(self) -> Encoder | None:
        """The trained or frozen encoder, if there is one."""
        return self.network.backbone or self.frozen_backbone

    @property
    def table_encoding(self) -> TableEncoding | None:
        return None if self.table_encoder is None else self.table_encoder.encoding

    @property
    def expected_features(self) -> ExpectedFeatures:
        """The features that a file or data frame must provide, before `table_encoding`."""
        if encoding := self.table_encoding:
            return ExpectedFeatures(self.columns, [len(encoding.categories)], encoding.categorical_indices)
        is_finetuned = isinstance(self.network.backbone, Backbone)
        return ExpectedFeatures(self.columns, () if is_finetuned else self.network.input_shape)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.compute_outputs(inputs)[:2]

    def compute_outputs(self, inputs: Tensor) -> ModelOutput:
        """Returns all outputs for `inputs` [n, *network.input_shape]. Rows do not affect each other."""
        features = self.network.extract(inputs)
        embedding = self.network.standardizer(features)
        if self.all_classes and self.adapted_network:  # The head is biased to the target's classes.
            logits = COSINE_LOGIT_SCALE * _compute_cosines(embedding, self.class_means)
        else:
            logits = self.network.classify(embedding)
        novelty = compute_novelty(embedding, self.class_means)
        output = ModelOutput(
            probs=pad(logits.softmax(1), (0, len(self.classes) - logits.shape[1])),
            novelty=novelty,
            unknown=novelty > self.thresholds.unknown_above,
            unfamiliar=novelty > self.thresholds.unfamiliar_above,
        )
        if self.all_classes:
            if isinstance(self.refiner, KnnClassifier):
                return output._replace(probs=self.refiner.predict_unadapted(features, embedding, logits))
            return output
        if self.refiner is not None:
            output = self.refiner(features, embedding, logits, output)
        if self.outlier_detector is not None:
            output = self.outlier_detector.flag_output(inputs, output)
        if self.annotated_rows is not None:
            output = self.annotated_rows(embedding, output)
        return output


def compute_novelty(embedding: Tensor, class_means: Tensor) -> Tensor:
    """Returns the cosine distance [n] from `embedding` [n, D] to the nearest of `class_means` [K, D]."""
    return (1 - _compute_cosines(embedding, class_means).amax(1)).clamp(min=0)


def _compute_cosines(embedding: Tensor, class_means: Tensor) -> Tensor:
    return normalize(embedding) @ normalize(class_means).T
