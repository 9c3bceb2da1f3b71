"""Image backbones: any timm model, torchvision's AlexNet, or a custom module."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pda_fast.data.preprocessing import Preprocessing
from pda_fast.exceptions import InputError
from pda_fast.models.encoder import TIMM_SOURCES, Encoder, build_custom_module, is_custom_name
from pda_fast.models.packed_linear import can_pack_linears, pack_linears

# DINOv2 was trained at this size. timm lists it at 518 pixels, which needs over five times the FLOPs.
DINOV2_IMAGE_SIZE = 224
IMAGENET = Preprocessing(224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# Arguments of timm's loader, not of a model. They would let a model file specify other files to load.
LOADER_ARGUMENTS = frozenset(
    {"cache_dir", "checkpoint_path", "model_name", "pretrained", "pretrained_cfg", "pretrained_cfg_overlay"}
)
# The entries of a pretrained configuration from which timm derives a model's constructor arguments.
INPUT_CONFIG_KEYS = ("input_size", "fixed_input_size")


class Backbone(Encoder):
    """An encoder of images [n, 3, size, size], with the `preprocessing` that makes them from files."""

    preprocessing: Preprocessing

    def __init__(
        self,
        name: str,
        body: nn.Module,
        preprocessing: Preprocessing,
        pretrained: bool = False,
        from_scratch: bool = False,
    ) -> None:
        super().__init__(name, body, (3, preprocessing.size, preprocessing.size), pretrained, from_scratch)
        self.preprocessing = preprocessing
        if not is_custom_name(name):  # Custom code may call `view`, which needs the default layout.
            body.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(
            images if is_custom_name(self.name) else images.contiguous(memory_format=torch.channels_last)
        )

    def optimize_for_inference(self) -> nn.Module:
        """Returns an equivalent module that is faster but has no gradient."""
        if self.device.type == "cpu" and can_pack_linears(self.compute_dtype):
            return pack_linears(self, self.compute_dtype)
        return self

    def compute_fingerprint(self) -> str:
        """Returns a cache key. It hashes the weights, since a hub can change them under the same name."""
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy())
        # A GPU's float32 convolutions use TF32, with a 10-bit mantissa.
        return f"{self.name} {self.device.type} {self.compute_dtype} {digest.hexdigest()}"


def load_backbone(
    name: str, pretrained: bool, image_size: int | None, architecture: Mapping[str, Any] | None = None
) -> tuple[Backbone, nn.Module]:
    """Returns the backbone `name`, and the classifier that was removed from it.

    `image_size` is the crop's side in pixels, or None for the model's own. A stored `architecture` rebuilds
    the same layers without accessing `name`.
    """
    try:
        if name == "alexnet":
            return _load_alexnet(pretrained, image_size)
        return _load_timm(name, pretrained, image_size, architecture)
    except Exception as error:  # The hub, its HTTP client and each model raise their own types.
        raise InputError(
            f"Could not load the backbone {name!r}: {error}\n"
            "Check its name against timm.list_models(pretrained=True), and the `image_size`. Without a "
            "network, copy ~/.cache/huggingface from a machine that has used this backbone."
        ) from error


def build_custom_backbone(name: str, pretrained: bool, image_size: int | None) -> Backbone:
    """Returns a backbone around the "module:Class" `name`, with ImageNet's preprocessing at `image_size`."""
    preprocessing = replace(IMAGENET, size=image_size or IMAGENET.size)
    return Backbone(name, build_custom_module(name), preprocessing, pretrained, from_scratch=not pretrained)


def _load_timm(
    name: str, pretrained: bool, image_size: int | None, architecture: Mapping[str, Any] | None
) -> tuple[Backbone, nn.Module]:
    import timm  # timm takes a second to import, and runs on features do not need it.

    model_source = name
    if architecture:
        model_source = architecture["name"]
        if not timm.is_model(model_source) or ":" in model_source:
            raise ValueError(f"timm has no architecture {model_source!r}")
    elif name.startswith(TIMM_SOURCES):
        architecture = _read_architecture(name)
    architecture = architecture or {"name": name, "arguments": {}}
    if image_size is None and "dinov2" in architecture["name"]:
        image_size = DINOV2_IMAGE_SIZE
    arguments = {
        key: value for key, value in architecture["arguments"].items() if key not in LOADER_ARGUMENTS
    }
    input_config = None
    if "input_config" in architecture:  # A stored architecture's `arguments` are final.
        input_config = {key: architecture["input_config"][key] for key in INPUT_CONFIG_KEYS}
    elif image_size and (config := timm.get_pretrained_cfg(architecture["name"])) and config.fixed_input_size:
        arguments["img_size"] = image_size
    model: Any = timm.create_model(model_source, pretrained, pretrained_cfg_overlay=input_config, **arguments)
    classifier = model.get_classifier()
    model.reset_classifier(0)
    data_config = timm.data.resolve_model_data_config(model)
    crop_size = image_size or data_config["input_size"][-1]
    keep_aspect = data_config["crop_mode"] != "squash"
    preprocessing = Preprocessing(
        crop_size,
        data_config["mean"],
        data_config["std"],
        data_config["crop_pct"],
        data_config["interpolation"],
        keep_aspect,
    )
    backbone = Backbone(name, model, preprocessing, pretrained)
    backbone.architecture = {
        "name": architecture["name"],
        "arguments": arguments,
        "input_config": {key: model.pretrained_cfg[key] for key in INPUT_CONFIG_KEYS},
    }
    return backbone, classifier


def _read_architecture(name: str) -> dict[str, Any]:
    """Returns timm's model name and arguments, from config.json on the hub or in the directory."""
    from huggingface_hub import hf_hub_download

    model_source, _, location = name.partition(":")
    repository, _, revision = location.partition("@")
    path = (
        Path(location, "config.json")
        if model_source == "local-dir"
        else Path(hf_hub_download(repository, "config.json", revision=revision or None))
    )
    config = json.loads(path.read_bytes())
    return {"name": config["architecture"], "arguments": config.get("model_args") or {}}


def _load_alexnet(pretrained: bool, image_size: int | None) -> tuple[Backbone, nn.Module]:
    from torchvision.models import AlexNet_Weights, alexnet

    model = alexnet(weights=AlexNet_Weights.IMAGENET1K_V1 if pretrained else None)
    classifier = model.classifier.pop(-1)
    return Backbone(
        "alexnet", model, replace(IMAGENET, size=image_size or IMAGENET.size), pretrained
    ), classifier
