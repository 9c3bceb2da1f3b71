"""Runs with a pretrained head: without a source, and with class descriptions."""

import csv
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import pda_fast
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pretrained_head import equalize_row_norms, read_head_classes

BACKPACK, KEYBOARD, LAPTOP = 414, 508, 620
WORDNET_IDS = {BACKPACK: "n02769748", KEYBOARD: "n03085013", LAPTOP: "n03642806"}


def write_backbone(directory, class_count=1000, **config):
    """Writes a small ViT with a random head, and returns its name and its head's weight."""
    torch.manual_seed(0)
    arguments = {"depth": 1, "img_size": 32}
    model = timm.create_model("test_vit", num_classes=class_count, **arguments)
    torch.nn.init.normal_(model.head.weight, std=0.2)
    directory.mkdir()
    save_file(model.state_dict(), directory / "model.safetensors")
    config |= {"architecture": "test_vit", "model_args": arguments, "num_classes": class_count}
    (directory / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": {"input_size": [3, 32, 32]}})
    )
    return f"local-dir:{directory}", model.head.weight.detach().numpy()


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def source_free_arguments(tmp_path):
    """The command for a target of three ImageNet classes, whose noisy features confuse the head."""
    backbone, weight = write_backbone(tmp_path / "weights")
    classes = np.repeat(list(WORDNET_IDS), 40)
    features = 5 * weight[classes] + 1.6 * np.random.default_rng(0).normal(
        size=(len(classes), weight.shape[1])
    )
    np.savez(tmp_path / "target.npz", features=features, labels=[WORDNET_IDS[index] for index in classes])
    assert np.mean((features @ weight.T).argmax(1) == classes) < 0.92
    paths = ["--target", tmp_path / "target.npz", "--out", tmp_path / "run"]
    return ["train", *paths, "--pretrained-head", "--backbone", backbone]


def test_run_without_source_beats_head_and_names_its_classes(cli, source_free_arguments, tmp_path):
    console = cli(*source_free_arguments)
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["shared_classes"] == list(WORDNET_IDS.values())
    assert summary["accuracy"] > 0.97
    rows = read_rows(tmp_path / "run/predictions.csv")
    assert list(rows[-1].items())[-1] == ("name", "laptop, laptop computer")
    assert rows[-1]["label"] == WORDNET_IDS[LAPTOP]
    for text in (console, (tmp_path / "run/report.html").read_text("utf-8")):
        assert "n03642806 (laptop, laptop computer)" in text
    cli("predict", tmp_path / "run", tmp_path / "target.npz", "--out", tmp_path / "again.csv")
    assert read_rows(tmp_path / "again.csv") == rows
    assert pda_fast.load(tmp_path / "run").names[LAPTOP] == "laptop, laptop computer"
    assert cli(*source_free_arguments, "--resume") == console


def test_annotations_may_use_descriptions(cli, source_free_arguments, tmp_path, skip_report):
    annotations = tmp_path / "labels.csv"
    annotations.write_text("item,guess,label\n0,,Rucksack\n40,,n03085013\n80,,gadget\n")
    cli(*source_free_arguments, "--labelled-target", annotations)
    rows = read_rows(tmp_path / "run/predictions.csv")
    assert [rows[index]["label"] for index in (0, 40, 80)] == ["n02769748", "n03085013", "gadget"]
    assert rows[80]["name"] == "gadget"
    annotations.write_text("item,guess,label\n0,,crane\n")
    error = cli(*source_free_arguments, "--labelled-target", annotations, "--overwrite", code=1)
    assert "n02012849 (crane) or n03126707 (crane)" in error


def test_images_without_source_get_labels_from_backbone_config(cli, tmp_path, skip_report):
    backbone, _ = write_backbone(tmp_path / "weights", 2, label_names=["cat", "dog"])
    (tmp_path / "photos").mkdir()
    for color in ("red", "green", "blue"):
        Image.new("RGB", (8, 8), color).save(tmp_path / f"photos/{color}.png")
    cli(
        "train",
        "--target",
        tmp_path / "photos",
        "--out",
        tmp_path / "run",
        "--pretrained-head",
        "--backbone",
        backbone,
    )
    rows = read_rows(tmp_path / "run/predictions.csv")
    assert [row["item"] for row in rows] == ["blue.png", "green.png", "red.png"]
    assert {row["label"] for row in rows} <= {"cat", "dog"}
    assert "name" not in rows[0]


def test_source_keeps_its_labels_and_gains_descriptions(cli, source_free_arguments, tmp_path, skip_report):
    weight = timm.create_model(source_free_arguments[-1], pretrained=True).head.weight.detach().numpy()
    np.savez(tmp_path / "source.npz", features=5 * weight, labels=np.arange(1000))
    cli(*source_free_arguments, "--source", tmp_path / "source.npz")
    last_row = read_rows(tmp_path / "run/predictions.csv")[-1]
    assert (last_row["label"], last_row["name"]) == (str(LAPTOP), "laptop, laptop computer")


@pytest.mark.parametrize(
    ("config", "labels", "descriptions"),
    [
        ({}, ["0", "1"], []),
        ({"label_names": {"1": "dog"}}, ["0", "dog"], []),
        ({"label_names": ["dog", "dog"]}, ["0", "1"], ["dog", "dog"]),
        ({"label_names": ["c", "d"], "label_descriptions": {"c": "cat"}}, ["c", "d"], ["cat", "d"]),
    ],
)
def test_head_classes_follow_timm_config(tmp_path, config, labels, descriptions):
    backbone, _ = write_backbone(tmp_path / "weights", 2, **config)
    head_classes = read_head_classes(TrainingConfig(backbone=backbone, pretrained_head=True))
    assert (list(head_classes.labels), list(head_classes.descriptions)) == (labels, descriptions)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--source is missing"),
        (["--pretrained-head", "--finetune"], "Fine-tuning needs labelled images"),
        (["--pretrained-head", "--method", "san"], "--method is san"),
    ],
)
def test_options_that_need_source_are_rejected(cli, tmp_path, flags, message):
    assert message in cli("train", "--target", tmp_path, "--out", tmp_path / "run", *flags, code=1)


def test_equalized_head_prefers_nearer_direction_to_larger_norm():
    head = torch.nn.Linear(2, 4)
    weight = torch.tensor([[1.0, 0], [-1, 0], [3, 3], [-3, -3]])
    head.load_state_dict({"weight": weight + 5, "bias": torch.ones(4)})
    features = torch.tensor([1.0, 0.1])
    assert head(features).argmax() == 2
    equalize_row_norms(head)
    assert head(features).argmax() == 0
    assert head.weight.norm(dim=1).tolist() == pytest.approx([weight.norm(dim=1).mean().item()] * 4)
