"""Whole runs on files of features."""

import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pda_fast.exceptions import InputError
from pda_fast.methods import METHODS
from pda_fast.models.serialization import load_model
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import RunOptions, run_training


def update_npz(path, **changes):
    arrays = dict(np.load(path)) | changes
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def read_predictions(run_directory):
    with (run_directory / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "sspda"])
def test_every_method_learns_and_ignores_target_labels(feature_paths, tmp_path, method):
    config = TrainingConfig(method=method, steps=80)
    assert run_training(*feature_paths, tmp_path / "labelled", config)["accuracy"] > 0.9
    update_npz(feature_paths[1], labels=None, classes=None)
    assert run_training(*feature_paths, tmp_path / "unlabelled", config)["accuracy"] is None
    assert read_predictions(tmp_path / "labelled") == read_predictions(tmp_path / "unlabelled")
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in ("labelled", "unlabelled"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_model_predictions_and_summary_agree(feature_paths, tmp_path):
    ids = [f"item {90 - row}" for row in range(90)]
    update_npz(feature_paths[1], ids=ids)
    run_training(
        *feature_paths, tmp_path / "out", TrainingConfig(method="san", refine=True, steps=80, seed=7)
    )
    rows, summary = (
        read_predictions(tmp_path / "out"),
        json.loads((tmp_path / "out/summary.json").read_text()),
    )
    model = load_model(tmp_path / "out/model.safetensors")
    probs, novelty = model(torch.tensor(np.load(feature_paths[1])["features"]).float())

    assert list(rows[0]) == ["item", "label", "confidence", "novelty", "unknown"]
    assert [row["item"] for row in rows] == ids
    assert [row["label"] for row in rows] == [model.classes[index] for index in probs.argmax(1)]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(probs.amax(1).tolist(), abs=1e-4)
    assert [float(row["novelty"]) for row in rows] == pytest.approx(novelty.tolist(), abs=1e-4)
    assert summary["shared_classes"] == ["a", "b", "c"]
    assert list(summary["class_weights"].values()) == pytest.approx(probs.mean(0).tolist(), abs=1e-5)
    assert summary["accuracy"] == np.mean([row["label"] == "abc"[n // 30] for n, row in enumerate(rows)])
    assert (summary["seed"], summary["options"]["method_options"]["entropy_weight"]) == (7, 0.2)


def test_rows_of_no_source_class_have_highest_novelty(feature_paths, tmp_path):
    features = np.load(feature_paths[1])["features"]
    features[:5] = 3 * np.random.default_rng(1).normal(size=(5, 32))
    update_npz(feature_paths[1], features=features)
    run_training(*feature_paths, tmp_path / "out", TrainingConfig(steps=1))
    novelty = np.array([float(row["novelty"]) for row in read_predictions(tmp_path / "out")])
    assert novelty[:5].min() > np.quantile(novelty[5:], 0.9)


def test_sampled_method_learns_from_mixed_units(feature_paths, tmp_path):
    for path in feature_paths:
        update_npz(path, features=np.load(path)["features"] * np.logspace(-4, 6, 32))
    assert (
        run_training(
            *feature_paths, tmp_path / "out", TrainingConfig(method="san", steps=150, pairs_per_sample=1)
        )["accuracy"]
        > 0.85
    )


def test_single_row_target_trains(feature_paths, tmp_path):
    update_npz(feature_paths[1], features=np.load(feature_paths[1])["features"][:1], labels=None)
    assert run_training(*feature_paths, tmp_path / "out", TrainingConfig(steps=40))["shared_classes"] == ["a"]


def test_finished_run_is_replaced_only_with_overwrite(feature_paths, tmp_path):
    run_training(*feature_paths, tmp_path / "out", TrainingConfig(steps=2))
    first = read_predictions(tmp_path / "out")
    with pytest.raises(InputError, match="`overwrite=True`"):
        run_training(*feature_paths, tmp_path / "out", TrainingConfig(steps=2, seed=1))
    with pytest.raises(InputError, match="diverged"):
        run_training(
            *feature_paths,
            tmp_path / "out",
            TrainingConfig(steps=20, learning_rate=1e12),
            RunOptions(overwrite=True),
        )
    assert read_predictions(tmp_path / "out") == first
    run_training(
        *feature_paths, tmp_path / "out", TrainingConfig("source_only", steps=2), RunOptions(overwrite=True)
    )
    assert read_predictions(tmp_path / "out") != first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sspda"}, "needs pixels"),
        ({"finetune": True}, "holds features"),
        ({"method": "nope"}, "Choose from default, source_only"),
        ({"method": "no_such_module:Method"}, "PYTHONPATH"),
        ({"method": "json:loads"}, "not a subclass"),
        ({"method": "san", "method_options": {"entropy": 1}}, "It has: adversary_weight"),
        ({"method": "san", "method_options": {"hidden": "wide"}}, r"like \(128,\)"),
        ({"method": "san", "method_options": {"entropy_weight": "0,2"}}, "like 0.2"),
        ({"method": "srl", "method_options": {"selection": "hard"}}, "otsu, cautious, soft or none"),
        ({"device": "cuda:99"}, "no device"),
        ({"steps": 0}, "`steps` must be at least 1"),
    ],
)
def test_invalid_option_raises_input_error(feature_paths, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        run_training(*feature_paths, tmp_path / "out", TrainingConfig(**options))


def test_oversized_image_batch_is_rejected(image_directories, tmp_path):
    config = TrainingConfig(backbone="test_resnet", pretrained=False, finetune=True, batch_size=60_000)
    with pytest.raises(InputError, match="over the limit of 4; lower `batch_size`"):
        run_training(*image_directories, tmp_path / "out", config)


def test_incompatible_domains_are_rejected(feature_paths, image_directories, tmp_path):
    with pytest.raises(InputError, match="both be images"):
        run_training(feature_paths[0], image_directories[1], tmp_path / "out", TrainingConfig())
    update_npz(feature_paths[1], features=np.ones((90, 5)))
    with pytest.raises(InputError, match=r"32 columns.*has 5"):
        run_training(*feature_paths, tmp_path / "out", TrainingConfig())


def test_default_refines_source_only_network(feature_paths, tmp_path):
    runs = {
        "default": TrainingConfig(steps=60),
        "source_only": TrainingConfig(method="source_only", steps=60),
    }
    refined, plain = (run_training(*feature_paths, tmp_path / name, config) for name, config in runs.items())
    assert (refined["options"]["refine"], plain["options"]["refine"], refined["warnings"]) == (
        True,
        False,
        {},
    )
    refined, plain = (load_model(tmp_path / name / "model.safetensors") for name in runs)
    rows = torch.tensor(np.load(feature_paths[1])["features"]).float()
    assert not torch.equal(refined(rows)[0], plain(rows)[0])
    assert torch.equal(refined.network(rows)[1], plain.network(rows)[1])


def test_noise_target_warns_low_confidence(feature_paths, tmp_path):
    update_npz(feature_paths[1], features=0.2 * np.random.default_rng(0).normal(size=(90, 32)))
    assert (
        "low_confidence"
        in run_training(*feature_paths, tmp_path / "out", TrainingConfig(steps=60))["warnings"]
    )
