"""The trainer under torchrun, with two gloo ranks on the loopback interface."""

import json
import os
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pda_fast import PartialAdapter
from pda_fast.methods.san import SAN
from pda_fast.storage.output_directory import CHECKPOINT_FILE, MODEL_FILE, SUMMARY_FILE
from pda_fast.training.config import TrainingConfig
from pda_fast.training.loop import TrainingLoop
from pda_fast.training.pipeline import RunOptions, run_training
from pda_fast.utils.distributed import init_distributed
from tests.gloo import LOOPBACK

FEATURES = TrainingConfig("tests.training.test_distributed:SANWithoutDropout", steps=12, batch_size=8)
IMAGES = replace(FEATURES, backbone="test_resnet", pretrained=False, image_size=32)


class SANWithoutDropout(SAN):
    """Dropout masks depend on the rank and on a row's index, so they would differ between world sizes."""

    def __init__(self, setup):
        super().__init__(setup)
        self.network.head[0].p = 0.0
        self.adversary.dropout = 0.0


def crash_at_step(step, paths, output_directory, group=None):
    """Leaves the checkpoint of `step`."""

    def run_step(self, batch, run_step=TrainingLoop.run_step):
        if self.step == step:
            raise KeyboardInterrupt
        run_step(self, batch)

    options = RunOptions(resume=True, checkpoint_every=4, group=group)
    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(TrainingLoop, "run_step", run_step)
        run_training(*paths, output_directory, FEATURES, options)


def load_network(output_directory):
    tensors = load_file(output_directory / MODEL_FILE)
    return {name: tensor for name, tensor in tensors.items() if name.startswith("network.")}


def test_two_ranks_match_one_process_and_share_checkpoints(feature_paths, image_directories, tmp_path):
    run_training(*feature_paths, tmp_path / "one rank", FEATURES)
    crash_at_step(4, feature_paths, tmp_path / "resumed")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    subprocess.run([*launcher, "--nproc-per-node=2", "-m", __name__, tmp_path], check=True, env=environment)
    assert (tmp_path / "resumed" / CHECKPOINT_FILE).exists()
    run_training(*feature_paths, tmp_path / "resumed", FEATURES, RunOptions(resume=True))
    expected = load_network(tmp_path / "one rank")
    for name in ("two ranks", "resumed"):
        torch.testing.assert_close(load_network(tmp_path / name), expected, rtol=1e-4, atol=1e-6)

    run_training(*image_directories, tmp_path / "images, one rank", IMAGES)
    expected = load_network(tmp_path / "images, one rank")
    torch.testing.assert_close(load_network(tmp_path / "images, two ranks"), expected, rtol=1e-3, atol=1e-4)
    assert np.isfinite(json.loads((tmp_path / "finetuned" / SUMMARY_FILE).read_text())["accuracy"])
    np.testing.assert_allclose(np.load(tmp_path / "estimator.npy"), fit_estimator(feature_paths), atol=1e-4)


def fit_estimator(paths):
    source, target = map(np.load, paths)
    adapter = PartialAdapter("san", steps=10, device="cpu")
    return adapter.fit(source["features"], source["labels"], target["features"]).predict_proba(
        target["features"]
    )


def run_on_rank(directory, group):
    feature_paths = directory / "source.npz", directory / "target.npz"
    image_directories = directory / "source", directory / "target"
    if group.rank() == 1:  # The estimator must not wait for the other rank.
        np.save(directory / "estimator.npy", fit_estimator(feature_paths))
    run = partial(run_training, options=RunOptions(checkpoint_every=2, group=group))
    run(*feature_paths, directory / "two ranks", FEATURES)
    crash_at_step(8, feature_paths, directory / "resumed", group)
    run(*image_directories, directory / "images, two ranks", IMAGES)
    finetuning = replace(IMAGES, method="san", finetune=True, steps=3, pairs_per_sample=2)
    run(*image_directories, directory / "finetuned", finetuning)


if __name__ == "__main__":
    with init_distributed() as world:
        run_on_rank(Path(sys.argv[1]), world)
    group_reference = weakref.ref(world)
    del world
    assert group_reference() is None, (
        "The group's threads are still alive, and may abort the process on exit."
    )
