import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import save_file

from pda_fast.exceptions import InputError
from pda_fast.models.backbone import load_backbone
from pda_fast.models.network import Network
from pda_fast.models.serialization import deserialize_model, load_model, serialize_model
from pda_fast.models.trained_model import NoveltyThresholds, TrainedModel

SWIN = {"img_size": 32, "window_size": 4, "embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2]}
# Architecture, config.json's model_args, and additions to its pretrained_cfg.
LOCAL_MODELS = {
    "plain": ("test_vit", {"depth": 1, "img_size": 32}, {}),
    "pretrained_prefix": ("swinv2_tiny_window8_256", SWIN | {"pretrained_window_sizes": [16, 16]}, {}),
    "size_from_config": ("test_vit", {"depth": 1}, {"fixed_input_size": True}),
    "dynamic_size": ("test_vit", {"img_size": 32, "dynamic_img_size": True}, {"input_size": [3, 48, 48]}),
}


@pytest.mark.parametrize(("name", "arguments", "data_config"), LOCAL_MODELS.values(), ids=LOCAL_MODELS)
def test_local_backbone_is_rebuilt_exactly_without_its_directory(tmp_path, name, arguments, data_config):
    original = timm.create_model(name, **{"img_size": 32} | arguments)
    for parameter in original.parameters():  # Some initial weights are zero, which would hide a difference.
        torch.nn.init.normal_(parameter, std=0.3)
    directory = tmp_path / "weights"
    directory.mkdir()
    save_file(original.state_dict(), directory / "model.safetensors")
    data_config = {
        "input_size": [3, 32, 32],
        "mean": [0.1] * 3,
        "std": [0.2] * 3,
        "num_classes": 1000,
    } | data_config
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": data_config}
    (directory / "config.json").write_text(json.dumps(config))
    backbone, _ = load_backbone(f"local-dir:{directory}", pretrained=True, image_size=None)
    model = TrainedModel(
        Network(backbone.width, 2),
        ["a", "b"],
        torch.zeros(2, backbone.width),
        thresholds=NoveltyThresholds(1, 1),
        frozen_backbone=backbone,
    )
    tensors, description = serialize_model(model)
    description = json.loads(json.dumps(description))
    shutil.rmtree(directory)
    # A model file must not be able to make timm open another file.
    description["architecture"]["arguments"]["checkpoint_path"] = str(directory)
    rebuilt = deserialize_model(tensors, description).frozen_backbone
    assert rebuilt.preprocessing == backbone.preprocessing
    images = torch.randn(2, *backbone.input_shape)
    assert torch.equal(rebuilt(images), backbone(images))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"format_version": "0", "model": "{}"}, "format version 0"),
        ({"format_version": "1", "checkpoint": "{}"}, "not a pda-fast model"),
        (None, "not a pda-fast model"),
    ],
)
def test_file_of_other_format_is_rejected(tmp_path, metadata, message):
    save_file({}, tmp_path / "model", metadata)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model")
