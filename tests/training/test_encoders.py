"""End-to-end runs that train an encoder on signals and small images."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pda_fast
from pda_fast.data.annotations import TargetAnnotations
from pda_fast.exceptions import InputError
from pda_fast.methods import METHODS
from pda_fast.storage.output_directory import MODEL_FILE
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import run_training
from pda_fast.training.task import build_task
from pda_fast.training.trainer import train_model
from tests.training.interruption import RESUME, interrupt_at_step

SHORT_CONFIG = TrainingConfig(steps=80, batch_size=12)
CLASSES = list("abcd")


class CustomEncoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv1d(2, 16, 9), nn.ReLU(), nn.AdaptiveMaxPool1d(1), nn.Flatten())


def make_tones(classes, gain=1.0, shape=(2, 48)):
    """A frequency for each class, along the last axis and at any phase."""
    rng = np.random.default_rng(len(classes))
    labels = np.repeat(classes, 20)
    phases = rng.uniform(0, 7, len(labels))
    waves = np.sin(0.6 * (1 + labels[:, None]) * np.arange(shape[-1]) + phases[:, None])
    rows = waves.reshape(len(labels), *[1] * (len(shape) - 1), -1) + rng.normal(0, 0.1, (len(labels), *shape))
    return gain * rows, labels


def measure_accuracy(config, target_classes=(0, 2), shape=(2, 48), modify_task=lambda task: task):
    source, labels = make_tones(range(4), shape=shape)
    target, target_labels = make_tones(target_classes, 1.3, shape)
    adaptation = train_model(modify_task(build_task(CLASSES, source, labels, target, config)), config)
    return np.mean(adaptation.predictions.predicted == target_labels)


@pytest.fixture
def files(tmp_path):
    for name, (features, labels) in {
        "source": make_tones(range(4)),
        "target": make_tones((0, 2), 1.3),
    }.items():
        np.savez(tmp_path / f"{name}.npz", features=features, labels=labels)
    return tmp_path / "source.npz", tmp_path / "target.npz"


@pytest.mark.parametrize("target_classes", [(1,), (0, 2), (0, 1, 2, 3)], ids=str)
def test_default_is_accurate_for_any_target_class_count(target_classes):
    assert measure_accuracy(SHORT_CONFIG, target_classes) > 0.95


@pytest.mark.parametrize("seed", [2, 3, 5])
def test_default_is_robust_to_strong_periodic_interference(seed):
    def add_interference(task):
        task.target.features[:] += 3 * np.sin(3 * np.arange(48))
        return task

    assert measure_accuracy(replace(SHORT_CONFIG, seed=seed), modify_task=add_interference) > 0.95


@pytest.mark.parametrize("shape", [(1, 5, 12), (3, 1, 33)], ids=str)
def test_images_of_any_shape_train(shape):
    assert measure_accuracy(SHORT_CONFIG, shape=shape) > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_on_signals(method):
    assert measure_accuracy(replace(SHORT_CONFIG, method=method, finetune=True, steps=50)) > 0.9


def test_outlier_row_and_new_class_annotation_preserve_accuracy():
    def add_outliers_and_annotations(task):
        task.source.features[0] = task.target.features[0] = -9999
        annotations = TargetAnnotations(task.target.features[1:3], np.array([0, 4]), np.array([1, 2]))
        annotated = replace(task.target, features=annotations.inputs)
        return replace(task, classes=[*task.classes, "e"], annotations=annotations, annotated=annotated)

    assert measure_accuracy(SHORT_CONFIG, modify_task=add_outliers_and_annotations) > 0.8


@pytest.mark.parametrize(("step", "pairs"), [(13, 0), (53, 2)], ids=["source stage", "between target passes"])
def test_resumed_run_is_bitwise_equal_to_uninterrupted_run(files, tmp_path, skip_report, step, pairs):
    config = replace(SHORT_CONFIG, pairs_per_sample=pairs)
    run_training(*files, tmp_path / "uninterrupted", config)
    interrupt_at_step(step, files, tmp_path / "resumed", config)
    run_training(*files, tmp_path / "resumed", config, RESUME)
    uninterrupted, resumed = (load_file(tmp_path / out / MODEL_FILE) for out in ("uninterrupted", "resumed"))
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_custom_encoder_trains_and_is_imported_only_on_request(files, tmp_path, skip_report, monkeypatch):
    (tmp_path / "mine.py").write_text(f"from {__name__} import CustomEncoder\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        run_training(*files, tmp_path / "out", replace(SHORT_CONFIG, backbone="mine:CustomEncoder"))[
            "accuracy"
        ]
        > 0.9
    )
    del sys.modules["mine"]
    with pytest.raises(InputError, match="pass its module:Class"):
        pda_fast.load(tmp_path / "out")
    assert "mine" not in sys.modules
    target, target_labels = make_tones((0, 2), 1.3)
    probs = pda_fast.load(tmp_path / "out", backbone="mine:CustomEncoder")(torch.tensor(target).float())
    assert np.mean(probs.argmax(1).numpy() == target_labels) > 0.9
    del sys.modules["mine"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone": "nowhere:Encoder"}, "Could not import"),
        ({"backbone": "torch.nn:Linear"}, "without arguments"),
        ({"backbone": "builtins:dict"}, "must be a torch.nn.Module"),
        ({"backbone": "torch.nn:Identity"}, r"must return \[n, width\]"),
        ({"backbone": "resnet18"}, "needs image files"),
        ({"finetune_blocks": 1}, "needs a pretrained backbone"),
    ],
    ids=str,
)
def test_invalid_encoder_raises_input_error(changes, message):
    with pytest.raises(InputError, match=message):
        measure_accuracy(replace(SHORT_CONFIG, **changes))
