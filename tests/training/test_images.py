"""Whole runs on images, with small untrained backbones."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from pda_fast.data.images import open_image
from pda_fast.data.preprocessing import Preprocessing
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.data.readers.options import ReadOptions
from pda_fast.exceptions import InputError
from pda_fast.inference.predict import PredictOptions, predict
from pda_fast.methods import METHODS
from pda_fast.models.serialization import load_model, save_model, serialize_model
from pda_fast.storage.migrations.model import migrate_model
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import run_training
from pda_fast.training.task import build_task_from_datasets
from pda_fast.training.trainer import train_model
from pda_fast.utils.precision import Precision

FROZEN = TrainingConfig(
    backbone="test_vit", pretrained=False, image_size=32, steps=20, batch_size=6, workers=0
)
FINETUNED = replace(FROZEN, finetune=True)


def build_task(image_directories, settings):
    return build_task_from_datasets(
        read_dataset(image_directories[0]), read_dataset(image_directories[1]).inputs, settings
    )


def test_directory_and_list_give_equal_predictions_with_cold_or_warm_cache(image_directories, tmp_path):
    source, target = image_directories
    files = sorted(target.glob("*/*.png"))
    lines = [f"{file.relative_to(target)} {int(file.parent.name == 'red')}" for file in files]
    (target / "list.txt").write_text("\n".join(lines))
    for name, path in (("directory", target), ("list", target / "list.txt")):
        summary = run_training(source, path, tmp_path / name, FROZEN)
        assert (summary["accuracy"], summary["shared_classes"]) == (1, ["green", "red"])
    assert (tmp_path / "directory/predictions.csv").read_text() == (
        tmp_path / "list/predictions.csv"
    ).read_text()


@pytest.mark.parametrize("settings", [FROZEN, FINETUNED])
def test_saved_model_reproduces_prediction_for_single_image(image_directories, tmp_path, settings):
    run_training(*image_directories, tmp_path / "out", settings)
    item, label, confidence, *_ = (tmp_path / "out/predictions.csv").read_text().splitlines()[-1].split(",")
    model = load_model(tmp_path / "out/model.safetensors")
    backbone = model.frozen_backbone or model.network.backbone
    image = backbone.preprocessing.transform_image(open_image(image_directories[1] / item))[None]
    probs, _ = model(image if settings.finetune else backbone(image))
    assert probs[0, model.classes.index(label)].item() == pytest.approx(float(confidence), abs=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        *({"method": method} for method in METHODS),
        {"precision": Precision.BFLOAT16, "workers": 1, "steps": 8},
        {"precision": Precision.FLOAT16, "method": "san", "pairs_per_sample": 1},
        {"backbone": "test_resnet"},
    ],
    ids=str,
)
def test_finetuning_fits_target_and_updates_backbone(image_directories, changes):
    settings = replace(FINETUNED, **changes)
    task = build_task(image_directories, settings)
    adaptation = train_model(task, settings)
    assert adaptation.predictions.predicted.tolist() == [1] * 4 + [2] * 4
    before, after = (next(net.parameters()) for net in (task.backbone, adaptation.model.network.backbone))
    assert not torch.equal(before, after)


def test_alexnet_finetunes(image_directories):
    settings = replace(FINETUNED, backbone="alexnet", image_size=64, steps=2)
    task = build_task(image_directories, settings)
    adaptation = train_model(task, settings)
    assert np.isfinite(adaptation.predictions.confidence).all()
    before, after = (next(net.parameters()) for net in (task.backbone, adaptation.model.network.backbone))
    assert not torch.equal(before, after)


def test_pretrained_head_is_used_and_class_order_is_checked(image_directories):
    task = build_task(image_directories, FROZEN)
    means = torch.tensor(task.source.features).unflatten(0, (3, 4)).mean(1)
    head = torch.nn.Linear(task.width, 3)
    head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})  # the nearest mean
    task = replace(task, pretrained_head=head)
    adaptation = train_model(task, replace(FROZEN, steps=None, refine=False))
    expected = head(torch.tensor(task.target.features)).softmax(1)
    torch.testing.assert_close(torch.tensor(adaptation.predictions.confidence), expected.amax(1))
    with pytest.raises(InputError, match="in the head's order"):
        train_model(replace(task, source_labels=(task.source_labels + 1) % 3), FROZEN)


def test_pretrained_head_with_different_class_count_is_rejected(image_directories, monkeypatch):
    import timm

    untrained = timm.create_model("test_vit", img_size=32)
    monkeypatch.setattr(timm, "create_model", lambda *args, **kwargs: untrained)
    with pytest.raises(InputError, match="has 1000 classes but the source has 3"):
        build_task(image_directories, replace(FROZEN, pretrained=True, pretrained_head=True))


@pytest.mark.parametrize("settings", [FROZEN, FINETUNED])
def test_broken_images_of_both_domains_are_reported_before_training(image_directories, settings):
    for directory in image_directories:
        (directory / "red/broken.png").write_text(directory.name)
    with pytest.raises(InputError, match=r"(?s)source.red.broken.*target.red.broken"):
        build_task(image_directories, settings)


def test_unknown_backbone_raises_input_error(image_directories):
    with pytest.raises(InputError, match="Could not load the backbone 'resnet51x'"):
        build_task(image_directories, replace(FROZEN, backbone="resnet51x"))


def test_format_2_model_keeps_its_decoder_in_predict(image_directories, tmp_path):
    """Decoder 2 reads the first page of a TIFF stack, which the current decoder rejects."""
    model = train_model(build_task(image_directories, FROZEN), FROZEN).model
    tensors, description = serialize_model(model)
    del description["preprocessing"]["decoder_version"]
    migrated = migrate_model(tensors, description | {"refiner": None}, version=2)[1]
    assert migrated["preprocessing"]["decoder_version"] == 2
    page = Image.open(next(image_directories[1].glob("red/*")))
    page.save(stack := tmp_path / "stack.tif", save_all=True, append_images=[page])
    save_model(model, tmp_path / "new.safetensors")
    model.backbone.preprocessing = Preprocessing(**migrated["preprocessing"])
    save_model(model, tmp_path / "old.safetensors")
    options = PredictOptions(reading=ReadOptions(skip_broken=True))
    assert list(predict(tmp_path / "old.safetensors", stack, options))[1][1] == "red"
    with pytest.raises(InputError, match="2 pages"):
        predict(tmp_path / "new.safetensors", stack, options)
