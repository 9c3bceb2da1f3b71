"""The checkpoints, summaries and annotation files of earlier releases are still accepted."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pda_fast.exceptions import InputError
from pda_fast.storage.migrations.checkpoint import migrate_checkpoint_description, migrate_checkpoint_tensors
from pda_fast.storage.output_directory import CHECKPOINT_FILE, PREDICTIONS_FILE, REPORT_FILE, SUMMARY_FILE
from pda_fast.training.checkpoints import read_checkpoint_description
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import RunOptions, run_training
from tests.training.interruption import RESUME, interrupt_at_step

RELEASED = Path(__file__).parents[1] / "released"
STOPPED_CONFIG = TrainingConfig(method="san", steps=3000)

pytestmark = pytest.mark.usefixtures("skip_report")


def get_domains(commit):
    return RELEASED / commit / "source.npz", RELEASED / commit / "target.npz"


def copy_run(name, output_directory):
    shutil.copytree(RELEASED / name, output_directory, copy_function=shutil.copyfile)
    output_directory.chmod(0o700)
    return output_directory


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("commit", "saved_step"), [("599c3c7", 54), ("8e8954e", 204)])
def test_released_checkpoint_resumes_and_finishes(tmp_path, commit, saved_step):
    domains = get_domains(commit)
    run_directory = copy_run(f"{commit}/stopped", tmp_path / "run")
    with pytest.raises(InputError, match=r"other data or options \(steps\)"):
        run_training(*domains, run_directory, replace(STOPPED_CONFIG, steps=300), RESUME)
    interrupt_at_step(5, domains, run_directory, STOPPED_CONFIG)  # Rewrites it in the current format.
    assert read_checkpoint_description(run_directory / CHECKPOINT_FILE)["progress"]["step"] == saved_step + 5
    summary = run_training(*domains, run_directory, STOPPED_CONFIG, RESUME)
    assert summary["options"]["method_options"]["balance_domains"] == (commit != "599c3c7")
    assert not (run_directory / CHECKPOINT_FILE).exists()
    if commit == "599c3c7":
        actual = read_csv(run_directory / PREDICTIONS_FILE)
        expected = read_csv(RELEASED / "599c3c7-derived/stopped.csv")
        assert [row["label"] for row in actual] == [row["label"] for row in expected]
        # That release drew other dropout masks, so single rows differ by more than rounding.
        confidences = np.array([[float(row["confidence"]) for row in rows] for rows in (actual, expected)])
        errors = np.abs(confidences[0] - confidences[1])
        assert errors.max() < 0.05
        assert errors.mean() < 0.002


def test_finished_format_1_run_is_not_retrained(cli, tmp_path):
    run_directory = copy_run("599c3c7/san", tmp_path / "run")
    fingerprint = read_checkpoint_description(RELEASED / "599c3c7/stopped" / CHECKPOINT_FILE)["fingerprint"]
    summary = {"shared_classes": ["0"], "class_weights": {"0": 1}, "accuracy": None, "unknown_class_rows": 0}
    (run_directory / SUMMARY_FILE).write_text(json.dumps(summary | {"warnings": {}, "identity": fingerprint}))
    (run_directory / REPORT_FILE).write_text("report")
    expected = {path.name: path.read_bytes() for path in run_directory.iterdir()}
    source, target = get_domains("599c3c7")
    options = "--method=san", "--steps=3000", "--resume"
    assert "(1 of 1)" in cli(
        "train", "--source", source, "--target", target, "--out", run_directory, *options
    )
    assert {path.name: path.read_bytes() for path in run_directory.iterdir()} == expected


def test_format_1_finetuned_default_resumes_as_refined_source_only():
    fingerprint = {"method": "default", "method_options": {}, "finetune": True, "refine": None}
    description = {"format_version": 2, "first_release": True, "identity": fingerprint, "progress": {}}
    overrides = migrate_checkpoint_description(description)["config_overrides"]
    assert overrides.pop("preprocessing_overrides").items() >= {
        ("decoder_version", 2),
        ("keep_aspect", False),
    }
    assert overrides == {"method": "source_only", "refine": True}


def test_renamed_method_attributes_are_migrated():
    renamed = {
        "buffer.target_labels.shares": "buffer.pseudo_labels.probs",
        "buffer.target_shares.mean": "buffer.sampling_weights.mean",
        "momentum.weigher.layers.0.bias": "momentum.importance_discriminator.layers.0.bias",
        "buffer.branches.1.standardiser.scale": "buffer.branches.1.standardizer.scale",
    }
    tensors = {name: torch.zeros(1) for name in renamed}
    migrated = migrate_checkpoint_tensors(tensors, {"format_version": 2})
    assert all(migrated[new] is migrated[old] is tensors[old] for old, new in renamed.items())


def test_released_annotation_csv_keeps_its_labels(tmp_path):
    path = RELEASED / "8e8954e/labels.csv"
    expected = {row["item"]: row["label"] for row in read_csv(path) if row["label"]}
    options = RunOptions(target_annotations=path)
    summary = run_training(*get_domains("8e8954e"), tmp_path / "run", TrainingConfig(steps=20), options)
    actual = {row["item"]: row["label"] for row in read_csv(tmp_path / "run" / PREDICTIONS_FILE)}
    assert summary["trained_on_rows"] == len(expected) > 0
    assert expected.items() <= actual.items()
