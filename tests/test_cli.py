import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pda_fast.cli import main

TRAIN = "train --source domain.npz --target domain.npz --out run --steps 30"
ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("domain.npz", features=np.eye(2).repeat(3, axis=0), labels=["[red]"] * 3 + ["mug"] * 3)

    def run_main(command, *arguments):
        monkeypatch.setattr(sys, "argv", ["pda-fast", *command.split(), *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_main


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "pda_fast", "train", "--help"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--pretrained-head" in result.stdout
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def test_train_forwards_options_and_prints_result(run_command):
    code, output = run_command(
        f"{TRAIN} --method san --seed 3 --pairs-per-sample 1 "
        "--option hidden=8,4 --option balance_domains=true"
    )
    assert code == 0
    assert "Classes found (2 of 2): [red], mug\nAccuracy: 100.0% on 6" in output
    options = json.loads(Path("run/summary.json").read_text())["options"]
    assert (options["seed"], options["steps"], options["pairs_per_sample"]) == (3, 30, 1)
    assert options["method_options"].items() >= {"balance_domains": True}.items()
    assert options["method_options"]["hidden"] == [8, 4]


def test_integer_hidden_option_is_one_layer(run_command):
    assert run_command(f"{TRAIN} --method san --option hidden=8")[0] == 0
    assert json.loads(Path("run/summary.json").read_text())["options"]["method_options"]["hidden"] == [8]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --source missing", "missing does not exist"),
        (f"{TRAIN} --source missing --device tpu", "no device 'tpu'"),
        (f"{TRAIN} --source .", "taken for a class"),
        (f"{TRAIN} --source . --out .", "is the source"),
        (f"{TRAIN} --target domain.npz", "more than once"),
        (f"{TRAIN} --batch-size 100000000", "--batch-size must be at most"),
        (f"{TRAIN} --root missing", "missing is not a"),
        (f"{TRAIN} --finetune", "holds features"),
        (f"{TRAIN} --out domain.npz", "domain.npz"),
        (f"{TRAIN} --option entropy_weight", "NAME=VALUE"),
        ("reproduce office . --out run", "Choose from office31"),
        ("reproduce office31 . --out run --task A-X", "Choose from A-W"),
    ],
)
def test_invalid_input_prints_one_error_message(run_command, command, message):
    code, output = run_command(command)
    assert code == 1
    assert output.startswith("Error: ")
    assert message in output
    assert not Path("run").exists()


@pytest.mark.parametrize("allocate", [lambda: np.empty(2**57), lambda: torch.empty(2**57)])
@pytest.mark.parametrize(
    "function", ["numpy.lib.format.read_array", "pda_fast.training.pipeline.train_model"]
)
def test_out_of_memory_prints_memory_error(run_command, monkeypatch, allocate, function):
    monkeypatch.setattr(function, lambda *_, **__: allocate())
    code, output = run_command(TRAIN)
    assert (code, output[:34]) == (1, "Error: There is not enough memory.")


def test_documented_custom_method_trains(run_command, tmp_path, monkeypatch):
    manual = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    (tmp_path / "my_methods.py").write_text(
        re.search(r"```python\n(# my_methods.py.*?)```", manual, re.DOTALL)[1]
    )
    monkeypatch.syspath_prepend(tmp_path)
    code, output = run_command(f"{TRAIN} --method my_methods:MinimumEntropy --option weight=0.3")
    assert code == 0
    assert "Accuracy: 100.0%" in output


def test_demo_gains_from_adversary_and_finds_shared_classes(run_command):
    code, output = run_command("demo")
    source_only, without, with_adversary = map(float, re.findall(r"([\d.]+)%", output))
    assert code == 0
    assert source_only < without < with_adversary - 3
    assert "Classes found: 26, 35, 47, 60, 72\n" in output


def test_stored_warnings_name_flags(run_command):
    rng = np.random.default_rng(0)
    np.savez("domain.npz", features=rng.normal(size=(200, 12)), labels=np.arange(200) % 8)
    np.savez("noise.npz", features=rng.normal(size=(100, 12)))
    code, output = run_command("train --source domain.npz --target noise.npz --out run --steps 30")
    warning = json.loads(Path("run/summary.json").read_text())["warnings"]["low_confidence"]
    assert (code, "--labelled-target" in warning, warning in output) == (0, True, True)
    assert "target_annotations" not in Path("run/report.html").read_text("utf-8")
