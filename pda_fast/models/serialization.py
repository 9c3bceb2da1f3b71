"""Converts a trained model to and from tensors and a JSON description, for model files and pickles."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pda_fast.data.preprocessing import Preprocessing
from pda_fast.data.table_encoding import TableEncoding
from pda_fast.exceptions import InputError
from pda_fast.models.array_encoder import ArrayEncoder
from pda_fast.models.backbone import Backbone, build_custom_backbone, load_backbone
from pda_fast.models.encoder import Encoder, is_custom_name
from pda_fast.models.network import Network, PretrainedHead
from pda_fast.models.trained_model import AnnotatedRows, NoveltyThresholds, TrainedModel
from pda_fast.refinement.knn_classifier import KnnClassifier, KnnClassifierConfig
from pda_fast.refinement.outliers import OutlierDetector
from pda_fast.storage.migrations.model import LEGACY_REFINERS, migrate_model
from pda_fast.storage.migrations.pickled_model import migrate_pickled_model, register_removed_classes
from pda_fast.storage.tensor_file import TensorFormat
from pda_fast.storage.versioning import VERSION_KEY, add_version, get_version

MODEL_FORMAT = TensorFormat("model", version=3, remedy="pass the `output_directory` of a finished run")
# The arguments of `TrainedModel` that are stored as they are.
_PLAIN_FIELDS = (
    "classes",
    "class_descriptions",
    "columns",
    "columns_reordered",
    "adapted_network",
    "all_classes",
)

register_removed_classes()


def save_model(model: TrainedModel, path: Path) -> None:
    """Writes `model` to the safetensors file `path`."""
    MODEL_FORMAT.save(path, *serialize_model(model))


def load_model(path: Path, backbone: str | None = None) -> TrainedModel:
    """Reads the model file `path`, of any format version. `backbone` is as for `deserialize_model`."""
    tensors, description = MODEL_FORMAT.load(path)
    return deserialize_model(*migrate_model(tensors, description, get_version(description)), backbone)


def pack_model(model: TrainedModel) -> dict[str, Any]:
    """Returns `model` as tensors and built-in values, so that a pickle of it names none of its classes."""
    tensors, description = serialize_model(model)
    state = {
        "description": description,
        "tensors": tensors,
        "training": model.training,
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
    }
    return add_version(state, MODEL_FORMAT.version)


def unpack_model(state: Any) -> TrainedModel:
    """Rebuilds a model from the unpickled `state` that `pack_model` returned, in any format version."""
    state = migrate_pickled_model(state)
    MODEL_FORMAT.check_version(state[VERSION_KEY], "The pickled model")
    tensors, description = migrate_model(state["tensors"], state["description"], get_version(state))
    # Unlike a model file, a pickle can import anything, so its encoder's name needs no confirmation.
    model = deserialize_model(tensors, description, description["backbone"])
    model.load_state_dict(tensors, assign=True)  # Each tensor keeps its stored dtype and device.
    for name in state["frozen"]:
        model.get_parameter(name).requires_grad_(False)
    return model.train(state["training"])


def serialize_model(model: TrainedModel) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors of `model`, and a JSON-serializable description of everything else."""
    network = model.network
    encoder = model.backbone
    preprocessing = encoder and encoder.preprocessing
    description = {name: getattr(model, name) for name in _PLAIN_FIELDS} | {
        "in_width": network.in_width,
        "pretrained_head": isinstance(network.head, PretrainedHead),
        "linear": network.linear,
        "finetuned": network.backbone is not None,
        "backbone": encoder and encoder.name,
        "architecture": encoder and encoder.architecture,
        "from_scratch": bool(encoder and encoder.from_scratch),
        "preprocessing": asdict(preprocessing) if preprocessing else None,
        "input_shape": list(encoder.input_shape) if encoder and not preprocessing else None,
        "table_encoding": model.table_encoding and asdict(model.table_encoding),
        "thresholds": asdict(model.thresholds),
        "refiner": model.refiner and _describe_refiner(model.refiner),
        "annotated_row_count": len(model.annotated_rows.labels) if model.annotated_rows else 0,
    }
    return dict(model.state_dict()), description


def deserialize_model(
    tensors: Mapping[str, Tensor], description: Mapping[str, Any], backbone: str | None = None
) -> TrainedModel:
    """Returns the model that `serialize_model` described, on the CPU and in evaluation mode.

    A custom encoder is imported by the "module:Class" in `backbone`, and never by the stored name.
    """
    class_count, width = tensors["class_means"].shape
    with torch.random.fork_rng(devices=[]):  # Initializing new layers must not advance the caller's RNG.
        encoder = _build_encoder(description, backbone)
        frozen_backbone = encoder if isinstance(encoder, Backbone) and not description["finetuned"] else None
        network = Network(
            description["in_width"],
            class_count,
            None if frozen_backbone else encoder,
            description["pretrained_head"],
            description["linear"],
        )
    outlier_center = tensors.get("outlier_detector.center")
    outlier_detector = None if outlier_center is None else OutlierDetector(len(outlier_center))
    annotated_rows = None
    if row_count := description["annotated_row_count"]:
        annotated_rows = AnnotatedRows(
            torch.zeros(row_count, width), torch.zeros(row_count, dtype=torch.int64)
        )
    model = TrainedModel(
        network,
        class_means=torch.zeros(class_count, width),
        thresholds=NoveltyThresholds(**description["thresholds"]),
        frozen_backbone=frozen_backbone,
        refiner=description["refiner"] and _build_refiner(**description["refiner"]),
        outlier_detector=outlier_detector,
        annotated_rows=annotated_rows,
        table_encoding=description["table_encoding"] and TableEncoding(**description["table_encoding"]),
        **{name: description[name] for name in _PLAIN_FIELDS},
    )
    model.load_state_dict(tensors)
    return model.eval()


def _describe_refiner(refiner: nn.Module) -> dict[str, Any]:
    if isinstance(refiner, KnnClassifier):
        return {"kind": "knn", "config": asdict(refiner.config)}
    return {"kind": refiner.kind, "config": refiner.config}


def _build_refiner(kind: str, config: dict[str, Any]) -> nn.Module:
    return KnnClassifier(KnnClassifierConfig(**config)) if kind == "knn" else LEGACY_REFINERS[kind](config)


def _build_encoder(description: Mapping[str, Any], backbone: str | None) -> Encoder | None:
    name = description["backbone"]
    if is_custom_name(name):
        if not is_custom_name(backbone):
            raise InputError(
                f"This model has the custom encoder {name!r}, and a model file never causes an import. If "
                "you trust that code, pass its module:Class as `backbone`."
            )
        name = backbone
    elif backbone not in (None, name):
        raise InputError(
            f"`backbone` is {backbone!r}, but this model has no custom encoder; drop `backbone`."
        )
    if not name:
        return None
    pretrained = not description["from_scratch"]
    if not description["preprocessing"]:
        return ArrayEncoder(name, description["input_shape"], pretrained)
    preprocessing = Preprocessing(**description["preprocessing"])
    if is_custom_name(name):
        encoder = build_custom_backbone(name, pretrained, preprocessing.size)
    else:
        encoder, _ = load_backbone(name, False, preprocessing.size, description["architecture"])
    encoder.preprocessing = preprocessing
    return encoder
