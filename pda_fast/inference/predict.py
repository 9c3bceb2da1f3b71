"""Labels new data with a finished run's model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from pda_fast.data.broken_images import drop_broken_images
from pda_fast.data.dataset import DatasetInputs
from pda_fast.data.loaders import BatchLoader, FeatureLoader
from pda_fast.data.pairing import check_row_shape, select_columns
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.table_encoding import encode_table
from pda_fast.data.validation import describe_shape
from pda_fast.exceptions import InputError, format_list
from pda_fast.inference.classifier import load
from pda_fast.inference.embedding import build_prediction_loader
from pda_fast.inference.predictions import predict_rows
from pda_fast.models.backbone import Backbone
from pda_fast.models.trained_model import TrainedModel
from pda_fast.utils.devices import choose_device, resolve_dtype
from pda_fast.utils.precision import Precision

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictOptions:
    """The options of `predict`, which docs/cli.md describes."""

    all_classes: bool = False
    backbone: str | None = None
    reject_below: float = 0.0
    reading: ReadOptions = field(default_factory=ReadOptions)
    device: str | None = None
    precision: Precision = Precision.AUTO
    workers: int | None = None


def predict(run: Path, data: Path, options: PredictOptions) -> Iterator[Sequence[str]]:
    """Labels the input `data` with the model of `run`, and returns rows in the format of predictions.csv."""
    model = load(run, options.all_classes, options.backbone).model
    device = choose_device(options.device)
    inputs = _read_inputs(data, model, options.reading)
    predictions = predict_rows(model, _build_loader(model.to(device), inputs, device, options))
    if drift_warning := predictions.get_drift_warning():
        logger.warning("Warning: %s", drift_warning)
    return predictions.iter_csv_rows(inputs.items, options.reject_below)


def _read_inputs(path: Path, model: TrainedModel, reading: ReadOptions) -> DatasetInputs:
    expected_features = model.expected_features
    dataset = read_dataset(path, replace(reading, is_source=False, expected=expected_features))
    if reading.skip_broken and isinstance(model.backbone, Backbone):
        dataset, _ = drop_broken_images(dataset, model.backbone.preprocessing.decoder_version)
    if model.columns_reordered and dataset.inputs.row_shape and not dataset.inputs.columns:
        raise InputError(
            f"{path} has no column names, and the model matches its columns by name, in another order than "
            f"the source's file; give it a header:{format_list(model.columns)}"
        )
    if not dataset.inputs.row_shape or not expected_features.shape:
        return dataset.inputs
    dataset = select_columns(dataset, model.columns, "the model")
    check_row_shape(dataset.inputs, expected_features.shape)
    return encode_table(dataset, model.table_encoding).inputs


def _build_loader(
    model: TrainedModel, inputs: DatasetInputs, device: torch.device, options: PredictOptions
) -> BatchLoader:
    backbone = model.backbone
    shape = tuple(model.network.input_shape)
    if backbone is not None:
        backbone.compute_dtype = resolve_dtype(options.precision, device)
    if inputs.features is None:
        if not isinstance(backbone, Backbone):
            raise InputError(f"{inputs.path} holds image files, but the model takes {describe_shape(shape)}.")
        is_frozen = model.frozen_backbone is not None
        return build_prediction_loader(inputs, backbone, device, options.workers, is_frozen)
    if isinstance(model.network.backbone, Backbone):
        raise InputError(f"{inputs.path} holds features, but the model was fine-tuned and needs images.")
    return FeatureLoader(inputs.features, device)
