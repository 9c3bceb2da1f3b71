import sys

import numpy as np
import pytest
from PIL import Image

from pda_fast.cli import main

COLORS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch, request):
    """Uses a private cache, and outside the GPU tests the CPU, where runs are bitwise reproducible."""
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "cache"))
    if "gpu" not in request.node.nodeid:
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def cli(monkeypatch, capsys):
    def run_command(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pda-fast", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == code, output.err
        return output.err if code else output.out

    return run_command


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr("pda_fast.training.results.write_report", lambda path, data: None)


@pytest.fixture
def feature_paths(tmp_path):
    """Six noisy classes, and a shifted target with the first three."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(6, 32))
    shift = 0.5 * rng.normal(size=32)
    for name, classes, offset in (("source", 6, 0), ("target", 3, shift)):
        labels = np.arange(classes).repeat(30)
        features = centers[labels] + offset + rng.normal(size=(len(labels), 32))
        np.savez(tmp_path / f"{name}.npz", features=features, labels=labels, classes=list("abcdef"))
    return tmp_path / "source.npz", tmp_path / "target.npz"


@pytest.fixture
def image_directories(tmp_path):
    """Class directories of noisy colors: three in the source, and two, darker, in the target."""
    rng = np.random.default_rng(0)
    for domain, names, brightness in (("source", COLORS, 1), ("target", ["green", "red"], 0.9)):
        for name in names:
            (tmp_path / domain / name).mkdir(parents=True)
            for index in range(4):
                pixels = brightness * np.array(COLORS[name]) + rng.uniform(0, 50, (20, 24, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / domain / name / f"no {index}.png")
    return tmp_path / "source", tmp_path / "target"
