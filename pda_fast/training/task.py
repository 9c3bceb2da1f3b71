"""Convert arrays or datasets to a `Task`: loaders, integer labels and an encoder, on the training device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from pda_fast.data.annotations import TargetAnnotations
from pda_fast.data.broken_images import BrokenImageLog
from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.image_loader import ImageLoader
from pda_fast.data.label_encoding import index_source_labels
from pda_fast.data.loaders import BatchLoader, FeatureLoader
from pda_fast.data.mapped_array import take_rows
from pda_fast.data.pairing import check_same_row_shape
from pda_fast.data.table_encoding import TableEncoding
from pda_fast.exceptions import InputError
from pda_fast.inference.embedding import build_image_loaders
from pda_fast.models.array_encoder import SMALL_CNN, ArrayEncoder, SmallCNN
from pda_fast.models.backbone import Backbone, build_custom_backbone, load_backbone
from pda_fast.models.encoder import Encoder, is_custom_name
from pda_fast.refinement.outliers import drop_outliers
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pretrained_head import estimate_class_means, validate_head
from pda_fast.utils.devices import choose_device, resolve_dtype
from pda_fast.utils.distributed import Group

NORMALIZATION_SAMPLE_VALUES = 2**21
MAX_BATCH_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Task:
    """The inputs of training. The only target labels here are the user's `annotations`."""

    classes: Sequence[str]  # The source classes, then those that occur only in `annotations`.
    source: BatchLoader
    source_labels: np.ndarray  # [source rows]: indices into `classes`
    target: BatchLoader
    width: int  # The width of the features, or of the backbone's output.
    device: torch.device
    backbone: Encoder | None = None  # The encoder is trained, unless it is `frozen_backbone`.
    pretrained_head: nn.Linear | None = None
    annotations: TargetAnnotations | None = None
    annotated: BatchLoader | None = None  # Loads `annotations.inputs`.
    group: Group = None
    columns: Sequence[str] = ()  # The features' names, if a table provided them.
    columns_reordered: bool = False  # Whether `columns` differs from the order in the source's file.
    broken_images: BrokenImageLog | None = None  # The decode errors of a lazily decoded source.
    table_encoding: TableEncoding | None = None  # The features are already encoded with it.
    class_descriptions: Sequence[str] = ()  # One description per class, if a pretrained head has them.
    is_source_free: bool = False  # Whether `source` only holds class means, estimated from `pretrained_head`.

    @cached_property
    def source_class_count(self) -> int:
        """The number of the network's outputs. It has none for a class that only `annotations` has."""
        return int(self.source_labels.max()) + 1

    @property
    def trains_encoder(self) -> bool:
        return isinstance(self.source, ImageLoader) or isinstance(self.backbone, ArrayEncoder)

    @property
    def frozen_backbone(self) -> Backbone | None:
        return self.backbone if isinstance(self.backbone, Backbone) and not self.trains_encoder else None


def build_task(
    classes: Sequence[str],
    source: DatasetInputs | np.ndarray | None,
    source_labels: np.ndarray,
    target: DatasetInputs | np.ndarray,
    config: TrainingConfig,
    annotations: TargetAnnotations | None = None,
    group: Group = None,
    skip_broken: bool = False,
) -> Task:
    """Loads the backbone, if `config` and the inputs require one, and embeds the images if it is frozen.

    `source` and `target` are image files, or arrays [rows, ...] with one row shape. `source_labels` [rows]
    and `annotations.labels` index `classes`. Every rank of `group` must make the same call.
    If `source` is None, the pretrained head provides one row per class, in the order of `source_labels`.
    `skip_broken` lets training continue past unreadable images of a source that is decoded on demand.
    """
    device = choose_device(config.device, group)
    class_count = int(source_labels.max()) + 1
    inputs = [
        dataset_inputs
        for dataset_inputs in (source, target, annotations.inputs if annotations else None)
        if dataset_inputs is not None
    ]
    arrays = [
        dataset_inputs.features if isinstance(dataset_inputs, DatasetInputs) else dataset_inputs
        for dataset_inputs in inputs
    ]
    loaders: Sequence[BatchLoader]
    backbone: Encoder | None
    broken_images = None
    if arrays[0] is None:
        backbone, head = _load_image_backbone(config, class_count, device)
        is_frozen = not (config.finetune or is_custom_name(config.backbone))
        _check_batch_bytes(config.batch_size, (backbone.width,) if is_frozen else backbone.input_shape)
        images = [dataset_inputs for dataset_inputs in inputs if isinstance(dataset_inputs, DatasetInputs)]
        if source is not None and images[0].is_lazy:
            broken_images = BrokenImageLog(images[0], source_labels, skip_broken)
        loaders = build_image_loaders(
            images, backbone, device, config.workers, is_frozen, group, broken_images
        )
        width = backbone.width
    else:
        _check_batch_bytes(config.batch_size, arrays[0].shape[1:])
        backbone, head = _build_array_modules(arrays[0], config, class_count, device)
        loaders = [FeatureLoader(array, device) for array in arrays if array is not None]
        width = backbone.width if backbone else arrays[0].shape[1]
    if source is None:
        assert head is not None
        loaders = [FeatureLoader(estimate_class_means(head, loaders[0]), device), *loaders]
    return Task(
        classes,
        loaders[0],
        source_labels,
        loaders[1],
        width,
        device,
        backbone,
        head,
        annotations,
        annotated=loaders[2] if annotations else None,
        group=group,
        broken_images=broken_images,
        is_source_free=source is None,
    )


def build_task_from_datasets(source: Dataset, target: DatasetInputs, config: TrainingConfig) -> Task:
    """Calls `build_task` for a `source` whose labels are still class names."""
    check_same_row_shape(target, source.inputs)
    classes, labels = index_source_labels(source, target)
    return build_task(classes, source.inputs, np.array(labels), target, config)


def _check_batch_bytes(batch_size: int, row_shape: Sequence[int]) -> None:
    byte_count = 2 * batch_size * math.prod(row_shape) * torch.float32.itemsize
    if byte_count > MAX_BATCH_BYTES:
        raise InputError(
            f"One step's inputs would take {byte_count / 2**30:,.0f} GiB, over the limit of "
            f"{MAX_BATCH_BYTES // 2**30}; lower `batch_size` from {batch_size:,}."
        )


def _build_array_modules(
    source: np.ndarray, config: TrainingConfig, class_count: int, device: torch.device
) -> tuple[ArrayEncoder | None, nn.Linear | None]:
    """Returns the encoder, which flat features have only if the user names one, and the pretrained head."""
    if source.ndim > 2 or is_custom_name(config.backbone):
        encoder = _build_array_encoder(source, config).to(device)
        encoder.compute_dtype = resolve_dtype(config.precision, device)
        return encoder, None
    if config.finetune:
        raise InputError("`finetune=True` trains a backbone on images, but the source holds features.")
    if not config.pretrained_head:
        return None, None
    _, head = _load_image_backbone(config, class_count, device)
    if head is not None and source.shape[1] != head.in_features:
        raise InputError(
            f"{config.backbone_name}'s head takes {head.in_features} columns but the features have "
            f"{source.shape[1]}; pass the `backbone` that computed the features."
        )
    return None, head


def _build_array_encoder(source: np.ndarray, config: TrainingConfig) -> ArrayEncoder:
    name = config.backbone or SMALL_CNN
    if config.pretrained_head or not (name == SMALL_CNN or is_custom_name(name)):
        raise InputError(
            f"Rows of shape {list(source.shape[1:])} train the built-in CNN, or your own as `backbone` "
            "module:Class. A pretrained backbone or head needs image files."
        )
    torch.manual_seed(config.seed)
    encoder = ArrayEncoder(name, source.shape[1:], pretrained=config.finetune and config.pretrained)
    if isinstance(encoder.body, SmallCNN):
        row_count = max(32, NORMALIZATION_SAMPLE_VALUES // source[0].size)
        sample = take_rows(source, np.sort(np.random.default_rng(0).permutation(len(source))[:row_count]))
        encoder.body.fit_normalization(drop_outliers(torch.from_numpy(sample)))
    return encoder


def _load_image_backbone(
    config: TrainingConfig, class_count: int, device: torch.device
) -> tuple[Backbone, nn.Linear | None]:
    """Returns the backbone, and its classifier if `config.pretrained_head`."""
    name = config.backbone_name
    classifier = None
    if is_custom_name(name):
        torch.manual_seed(config.seed)
        backbone = build_custom_backbone(name, config.finetune and config.pretrained, config.image_size)
    else:
        # An untrained backbone is the same for every seed, so that its cached features can be reused.
        torch.manual_seed(0)
        backbone, classifier = load_backbone(name, config.pretrained, config.image_size)
    backbone.preprocessing = replace(backbone.preprocessing, **config.preprocessing_overrides)
    backbone.to(device).compute_dtype = resolve_dtype(config.precision, device)
    return backbone, validate_head(classifier, name, class_count) if config.pretrained_head else None
