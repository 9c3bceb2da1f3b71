"""The trainer on a GPU.

Without one, each test runs its last case on the CPU, and with PDA_FAST_TEST_DEVICE=cpu every case.
"""

import csv
import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pda_fast
from pda_fast.data.annotations import TargetAnnotations
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.inference.predict import PredictOptions, predict
from pda_fast.methods import METHODS
from pda_fast.storage.output_directory import MODEL_FILE, PREDICTIONS_FILE, REPORT_FILE
from pda_fast.training import loop, trainer
from pda_fast.training.config import TrainingConfig
from pda_fast.training.model_init import initialize_network
from pda_fast.training.pipeline import run_training
from pda_fast.training.task import build_task, build_task_from_datasets
from pda_fast.utils.precision import Precision
from tests.training.interruption import RESUME, interrupt_at_step

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RUNS_ALL_CASES = DEVICE == "cuda" or os.environ.get("PDA_FAST_TEST_DEVICE") == "cpu"

FEATURES = TrainingConfig(steps=60, device=DEVICE, precision=Precision.FLOAT32)
FROZEN = TrainingConfig(
    backbone="test_vit", pretrained=False, image_size=32, steps=20, batch_size=6, workers=0, device=DEVICE
)
FINETUNED = replace(FROZEN, finetune=True)
EXACT = [{"method": name} for name in METHODS if name != "sspda"]
SAMPLED = {"method": "san", "pairs_per_sample": 1}


def select_cases(cases):
    return cases if RUNS_ALL_CASES else cases[-1:]


def parametrize_config(*changes):
    return pytest.mark.parametrize(
        "changes", select_cases(changes), ids=lambda change: "-".join(map(str, change.values()))
    )


def read_task(domains, config):
    return build_task_from_datasets(read_dataset(domains[0]), read_dataset(domains[1]).inputs, config)


def assert_predict_agrees(run_directory, target, config, tolerance):
    with (run_directory / PREDICTIONS_FILE).open(newline="") as file:
        expected = np.array(list(csv.reader(file))[1:])
    options = PredictOptions(device=config.device, precision=config.precision, workers=config.workers)
    rows = np.array(list(predict(run_directory, target, options))[1:])
    assert rows[:, :2].tolist() == expected[:, :2].tolist()
    assert rows[:, 2:].astype(float) == pytest.approx(expected[:, 2:].astype(float), abs=tolerance)


def test_gpu_is_default_device_and_report_is_written(image_directories, tmp_path):
    summary = run_training(*image_directories, tmp_path / "out", replace(FROZEN, device=None, workers=None))
    assert (summary["options"]["device"], summary["accuracy"]) == (DEVICE, 1)
    assert "Confusion matrix" in (tmp_path / "out" / REPORT_FILE).read_text("utf-8")


@parametrize_config(*EXACT, SAMPLED)
def test_features_train_resume_and_predict(feature_paths, tmp_path, skip_report, changes):
    config = replace(FEATURES, **changes)
    uninterrupted = tmp_path / "uninterrupted"
    interrupted = tmp_path / "interrupted"
    assert run_training(*feature_paths, uninterrupted, config)["accuracy"] > 0.85
    interrupt_at_step(40, feature_paths, interrupted, config)
    run_training(*feature_paths, interrupted, config, RESUME)
    # Atomic sums reorder from run to run. Other dropout masks would move the weights a hundred times as far.
    resumed, expected = (
        load_file(run_directory / MODEL_FILE)["network.head.1.weight"]
        for run_directory in (interrupted, uninterrupted)
    )
    torch.testing.assert_close(resumed, expected, rtol=0, atol=1e-4)
    for device in (DEVICE, "cpu"):
        assert_predict_agrees(uninterrupted, feature_paths[1], TrainingConfig(device=device), 2e-3)


@parametrize_config(*EXACT)
def test_training_without_dropout_matches_cpu(feature_paths, monkeypatch, changes):
    def train_without_dropout(method, *arguments):
        for module in method.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
            elif isinstance(module, pda_fast.SelectiveAdversarialLoss):
                module.dropout = 0.0
        return loop.train_method(method, *arguments)

    monkeypatch.setattr(trainer, "train_method", train_without_dropout)
    runs = (replace(FEATURES, steps=20, device=device, **changes) for device in (DEVICE, "cpu"))
    actual, expected = (
        trainer.train_model(read_task(feature_paths, config), config).predictions for config in runs
    )
    assert actual.confidence == pytest.approx(expected.confidence, abs=2e-3)
    assert actual.novelty == pytest.approx(expected.novelty, abs=2e-3)


@pytest.mark.parametrize("devices", select_cases([(DEVICE, "cpu"), ("cpu", DEVICE)]), ids="-".join)
def test_checkpoint_moves_between_devices(feature_paths, tmp_path, skip_report, devices):
    first, second = (replace(FEATURES, device=device, **SAMPLED) for device in devices)
    interrupt_at_step(50, feature_paths, tmp_path / "out", first)
    assert run_training(*feature_paths, tmp_path / "out", second, RESUME)["accuracy"] > 0.85


@parametrize_config(*EXACT, SAMPLED, {"precision": Precision.AUTO, **SAMPLED})
def test_step_does_not_synchronize(feature_paths, changes):
    """Excludes the target's evaluation, and the first step of a stage, which compiles and allocates."""
    config = replace(FEATURES, steps=4, **changes)
    task = read_task(feature_paths, config)
    config = trainer.resolve_config(task, config)
    method = trainer.build_method(initialize_network(task, config), task, config)
    loop.train_method(method, task, config, loop.Callbacks())
    state = loop.TrainingLoop(method, task, replace(config, steps=10))
    state.step = 5
    batches = state.iter_batches(range(5, 10))
    state.run_step(next(batches))
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE != "cpu" else lambda mode: None
    set_mode("error")
    try:
        for batch in batches:
            state.run_step(batch)
    finally:
        set_mode("default")
    assert state.step == 10
    assert state.loss_sum.isfinite()


@parametrize_config(
    {"precision": Precision.AUTO},
    {"precision": Precision.FLOAT32},
    {"precision": Precision.FLOAT16},
    {"backbone": "test_resnet", "method": "san"},
)
def test_frozen_images_train_and_predict(image_directories, tmp_path, skip_report, changes):
    config = replace(FROZEN, **changes)
    assert run_training(*image_directories, tmp_path / "out", config)["accuracy"] == 1
    assert_predict_agrees(tmp_path / "out", image_directories[1], config, 2e-3)


@pytest.mark.parametrize("backbone", select_cases(["test_vit", "test_resnet"]))
@pytest.mark.parametrize(
    ("precision", "tolerance"), select_cases([(Precision.FLOAT32, 3e-3), (Precision.AUTO, 3e-2)])
)
def test_embeddings_match_cpu(image_directories, tmp_path, monkeypatch, backbone, precision, tolerance):
    """cuDNN's float32 convolutions round their inputs to ten bits."""
    config = replace(FROZEN, backbone=backbone, precision=precision)
    actual = read_task(image_directories, config).target.features
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "another cache"))
    expected = read_task(
        image_directories, replace(config, device="cpu", precision=Precision.FLOAT32)
    ).target.features
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@parametrize_config(
    *({"method": name} for name in METHODS),
    {"precision": Precision.FLOAT16, **SAMPLED},
    {"backbone": "test_resnet", "precision": Precision.FLOAT32},
)
def test_finetuning_trains_resumes_and_predicts(image_directories, tmp_path, skip_report, changes):
    config = replace(FINETUNED, **changes)
    interrupt_at_step(12, image_directories, tmp_path / "out", config)
    assert run_training(*image_directories, tmp_path / "out", config, RESUME)["accuracy"] == 1
    assert_predict_agrees(tmp_path / "out", image_directories[1], config, 2e-2)


def test_finetuning_is_independent_of_workers(image_directories):
    runs = (replace(FINETUNED, steps=2, workers=count, precision=Precision.FLOAT32) for count in (0, 1))
    expected, actual = (
        trainer.train_model(read_task(image_directories, config), config).predictions for config in runs
    )
    assert actual.confidence == pytest.approx(expected.confidence, abs=2e-3)


def test_annotations_and_pretrained_head_train(feature_paths):
    config = replace(FEATURES, method="san", refine=True)
    source, target = map(read_dataset, feature_paths)
    rows = np.array([0, 30, 60])
    annotations = TargetAnnotations(target.inputs.features[rows], np.arange(3), rows)
    task = build_task(
        list("abcdef"), source.inputs, np.arange(6).repeat(30), target.inputs, config, annotations
    )
    means = torch.tensor(source.inputs.features).unflatten(0, (6, 30)).mean(1)
    head = torch.nn.Linear(32, 6)
    head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})  # the nearest mean
    predictions = trainer.train_model(replace(task, pretrained_head=head), config).predictions
    assert predictions.get_shared_classes() == ["a", "b", "c"]


def test_estimator_trains_on_device_and_predicts_on_cpu(feature_paths):
    source, target = map(np.load, feature_paths)
    adapter = pda_fast.PartialAdapter(steps=60, device=DEVICE)
    adapter.fit(source["features"], source["labels"], X_target=target["features"])
    assert {tensor.device.type for tensor in adapter.model_.state_dict().values()} == {"cpu"}
    assert pickle.loads(pickle.dumps(adapter)).score(target["features"], target["labels"]) > 0.9
