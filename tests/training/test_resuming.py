import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from pda_fast.exceptions import InputError, Interrupted
from pda_fast.methods import METHODS
from pda_fast.storage.output_directory import CHECKPOINT_FILE, MODEL_FILE, PREDICTIONS_FILE
from pda_fast.training.config import TrainingConfig
from pda_fast.training.loop import TrainingLoop
from pda_fast.training.pipeline import RunOptions, run_training
from tests.training.interruption import RESUME, interrupt_at_step

SHORT = TrainingConfig(method="san", refine=True, steps=24, batch_size=8, pairs_per_sample=1)

pytestmark = pytest.mark.usefixtures("skip_report")


def assert_same_results(expected, actual):
    assert (expected / PREDICTIONS_FILE).read_bytes() == (actual / PREDICTIONS_FILE).read_bytes()
    np.testing.assert_equal(load_file(expected / MODEL_FILE), load_file(actual / MODEL_FILE))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "sspda"])
def test_twice_interrupted_run_is_bitwise_identical(feature_paths, tmp_path, method):
    config = replace(SHORT, method=method)
    run_training(*feature_paths, tmp_path / "uninterrupted", config)
    interrupt_at_step(7, feature_paths, tmp_path / "resumed", config)
    interrupt_at_step(10, feature_paths, tmp_path / "resumed", config, signal.SIGTERM)
    run_training(*feature_paths, tmp_path / "resumed", config, RESUME)
    assert_same_results(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert not (tmp_path / "resumed" / CHECKPOINT_FILE).exists()


def test_finetuning_resumes_identically_with_other_worker_count(image_directories, tmp_path):
    config = TrainingConfig(
        backbone="test_resnet", pretrained=False, finetune=True, image_size=32, steps=4, batch_size=4
    )
    run_training(*image_directories, tmp_path / "uninterrupted", replace(config, workers=0))
    interrupt_at_step(2, image_directories, tmp_path / "resumed", replace(config, workers=1))
    run_training(*image_directories, tmp_path / "resumed", replace(config, workers=0), RESUME)
    assert_same_results(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_run_resumes_after_sigkill_during_save(feature_paths, tmp_path):
    run_directory, config = tmp_path / "killed", replace(SHORT, steps=400)
    options = [
        "--method=san",
        "--refine",
        "--steps=400",
        "--batch-size=8",
        "--pairs-per-sample=1",
        "--checkpoint-every=1",
    ]
    command = [
        "train",
        "--source",
        feature_paths[0],
        "--target",
        feature_paths[1],
        "--out",
        run_directory,
        *options,
    ]
    with subprocess.Popen([sys.executable, "-m", "pda_fast", *command]) as process:
        while not ((run_directory / CHECKPOINT_FILE).exists() and any(run_directory.glob(".partial-*"))):
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    run_training(*feature_paths, run_directory, config, RESUME)
    run_training(*feature_paths, tmp_path / "uninterrupted", config)
    assert_same_results(tmp_path / "uninterrupted", run_directory)
    assert not any(run_directory.glob(".partial-*"))


def test_resume_rejects_changed_data_or_options(feature_paths, tmp_path):
    run_directory = tmp_path / "run"
    interrupt_at_step(3, feature_paths, run_directory, SHORT)
    with pytest.raises(InputError, match="unfinished run; pass `resume=True`"):
        run_training(*feature_paths, run_directory, SHORT)
    for _ in ("from the checkpoint", "from the finished run"):
        with pytest.raises(InputError, match=r"other data or options \(seed\)"):
            run_training(*feature_paths, run_directory, replace(SHORT, seed=1), RESUME)
        with pytest.raises(InputError, match=r"other data or options \((item_names, )?target\)"):
            run_training(feature_paths[0], feature_paths[0], run_directory, SHORT, RESUME)
        assert run_training(*feature_paths, run_directory, SHORT, RESUME)["scored_rows"] == 90


def test_fingerprint_covers_class_order_and_item_names(feature_paths, tmp_path):
    run_directory, (source, target) = tmp_path / "run", (dict(np.load(path)) for path in feature_paths)
    interrupt_at_step(3, feature_paths, run_directory, SHORT)
    np.savez(
        tmp_path / "reversed.npz",
        **source | {"labels": 5 - source["labels"], "classes": source["classes"][::-1]},
    )
    with pytest.raises(InputError, match=r"\(classes\)"):
        run_training(tmp_path / "reversed.npz", feature_paths[1], run_directory, SHORT, RESUME)
    np.savez(tmp_path / "renamed.npz", **target, ids=np.arange(90) + 1)
    run_training(
        feature_paths[0], tmp_path / "renamed.npz", run_directory, SHORT, RESUME
    )  # No name had been written yet.
    with pytest.raises(InputError, match=r"\(item_names\)"):
        run_training(*feature_paths, run_directory, SHORT, RESUME)


def test_fingerprint_covers_custom_code_and_backbone_weights(image_directories, tmp_path, monkeypatch):
    code = "from pda_fast.methods.source_only import SourceOnly\nclass Own(SourceOnly): pass\n"
    (tmp_path / "resumed_method.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    config = TrainingConfig(
        "resumed_method:Own", backbone="test_resnet", pretrained=False, image_size=32, steps=4
    )
    interrupt_at_step(2, image_directories, tmp_path / "run", config)
    monkeypatch.setattr("torch.manual_seed", lambda seed: None)  # The untrained backbone then differs.
    with pytest.raises(InputError, match=r"\(backbone_weights\)"):
        run_training(*image_directories, tmp_path / "run", config, RESUME)
    (tmp_path / "resumed_method.py").write_text(code + "Own.refines = True")
    with pytest.raises(InputError, match=r"\(own_code\)"):
        run_training(*image_directories, tmp_path / "run", config, RESUME)


def test_resume_regenerates_missing_or_corrupt_results(feature_paths, tmp_path, monkeypatch):
    monkeypatch.setattr("pda_fast.training.results.write_report", lambda path, *_: path.write_text("page"))
    run_training(*feature_paths, run_directory := tmp_path / "run", SHORT)
    run_training(*feature_paths, tmp_path / "uninterrupted", SHORT)
    written = (run_directory / MODEL_FILE).stat().st_mtime_ns
    run_training(*feature_paths, run_directory, SHORT, RESUME)
    assert (run_directory / MODEL_FILE).stat().st_mtime_ns == written
    for corrupt_results in (
        (run_directory / PREDICTIONS_FILE).unlink,
        lambda: (run_directory / MODEL_FILE).write_bytes(
            (run_directory / MODEL_FILE).read_bytes()[:-1] + b"x"
        ),
    ):
        corrupt_results()
        run_training(*feature_paths, run_directory, SHORT, RESUME)
        assert_same_results(tmp_path / "uninterrupted", run_directory)


def test_full_disk_leaves_previous_checkpoint_intact(feature_paths, tmp_path):
    run_directory = tmp_path / "run"
    interrupt_at_step(3, feature_paths, run_directory, SHORT)
    saved, limits = (run_directory / CHECKPOINT_FILE).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2, limits[1]))  # Writes then fail half way.
    try:
        with pytest.raises(OSError, match="Could not write checkpoint"):
            run_training(*feature_paths, run_directory, SHORT, RunOptions(resume=True, checkpoint_every=5))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.name for file in run_directory.iterdir()] == [CHECKPOINT_FILE]
    assert (run_directory / CHECKPOINT_FILE).read_bytes() == saved


def test_compiled_run_resumes_eagerly_and_compiles_only_training_passes(
    image_directories, tmp_path, monkeypatch
):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    config = TrainingConfig(
        "san", backbone="test_resnet", pretrained=False, finetune=True, image_size=32, steps=4, batch_size=4
    )
    run_training(*image_directories, tmp_path / "eager", config)
    assert not graphs
    interrupt_at_step(2, image_directories, tmp_path / "compiled", replace(config, compile=True))
    assert len(graphs) == 1
    run_training(*image_directories, tmp_path / "compiled", config, RESUME)
    assert_same_results(tmp_path / "eager", tmp_path / "compiled")


def test_repeated_sigterm_still_saves_checkpoint(feature_paths, tmp_path, monkeypatch):
    def run_step(self, batch, run_step=TrainingLoop.run_step):
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        run_step(self, batch)

    monkeypatch.setattr(TrainingLoop, "run_step", run_step)
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("SIGTERM was not deferred."))
    try:
        with pytest.raises(Interrupted, match="Saved step 1 "):
            run_training(*feature_paths, tmp_path / "run", SHORT)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
