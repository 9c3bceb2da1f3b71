"""The manual's shell commands run, page by page and in order, on small samples of the data that they name.

Every backbone is replaced by a tiny untrained one, and each run is cut short. Commands that install, build
or benchmark cannot run here, so only what they name is checked.
"""

import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image

from pda_fast.reproduce.benchmarks import OFFICE_DOMAINS, OFFICE_TO_CALTECH
from tests.gloo import LOOPBACK
from tests.test_docs import PAGES, REFERENCE_PAGES, ROOT, list_code_blocks

CLASSES = ["blue", "green", "red"]
OFFICE = [*OFFICE_TO_CALTECH, *(f"other_{number}" for number in range(21))]
SHORT_RUN_FLAGS = {"train": ["--steps=2", "--batch-size=4"], "reproduce": ["--steps=1", "--seeds=1"]}
SINGLE_NODE_VALUES = {
    "--nnodes": "1",
    "--nproc-per-node": "2",
    "--rdzv-endpoint": "127.0.0.1:0",
    "-m": __name__,
}


def create_tiny_backbone(name, pretrained, create_model=timm.create_model, **options):
    assert timm.get_pretrained_cfg(name), f"timm has no {name}"
    input_config = {"input_size": (3, 32, 32)}
    model = create_model("test_resnet", num_classes=len(CLASSES), pretrained_cfg_overlay=input_config)
    model.get_classifier().weight.data.zero_()  # A constant prediction passes the pretrained head's check.
    return model


@pytest.fixture
def sample_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(timm, "create_model", create_tiny_backbone)
    rng = np.random.default_rng(0)
    directories = dict.fromkeys(["catalogue", "photos", "new-photos", "imagenet/train", "caltech"], CLASSES)
    directories |= {f"data/office31/{domain}": OFFICE for domain in OFFICE_DOMAINS.values()}
    for directory, classes in directories.items():
        for name in classes:
            Path(directory, name).mkdir(parents=True)
            Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(
                f"{directory}/{name}/1.png"
            )
    lines = (f"webcam/{name}/1.png {OFFICE.index(name)}\n" for name in OFFICE_TO_CALTECH)
    Path("data/office31/webcam_10.txt").write_text("".join(lines))
    for directory in ("features/resnet50", "features/dinov2"):
        Path(directory).mkdir(parents=True)
        for domain in OFFICE_DOMAINS.values():
            np.savez(f"{directory}/{domain}.npz", features=rng.normal(size=(31, 8)), labels=OFFICE)


def list_commands(page):
    lines = "\n".join(list_code_blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [arguments for line in lines if (arguments := shlex.split(line, comments=True))]


def get_option_value(option, arguments):
    return arguments[arguments.index(option) + 1]


def run_pda_fast(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [*arguments, *SHORT_RUN_FLAGS.get(arguments[1], [])])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module("pda_fast", run_name="__main__")
    output = capsys.readouterr()
    assert exit_info.value.code == 0, output.err
    if arguments[1] == "predict":
        table = Path(get_option_value("--out", arguments)).read_text() if "--out" in arguments else output.out
        assert len(table.splitlines()) == 1 + len(CLASSES)
    elif arguments[1] == "export":
        assert Path(arguments[2], "model.onnx").is_file()
    elif arguments[1] != "demo":
        assert Path(
            get_option_value("--out", arguments), "summary.json" if arguments[1] == "train" else "results.md"
        ).is_file()


def run_torchrun_on_one_node(arguments):
    local_arguments = [SINGLE_NODE_VALUES.get(option, word) for option, word in pairwise(arguments)]
    environment = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = LOOPBACK
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, *local_arguments, *SHORT_RUN_FLAGS["train"]], check=True, env=os.environ | environment
    )
    assert Path(get_option_value("--out", arguments), "summary.json").is_file()


@pytest.mark.parametrize(
    "page", list(filter(list_commands, [PAGES[0], *REFERENCE_PAGES])), ids=lambda page: page.name
)
def test_commands_run(page, sample_data, monkeypatch, capsys):
    for code in list_code_blocks(page, "python"):
        if match := re.match(r"# (\w+\.py)\n", code):
            Path(match[1]).write_text(code, "utf-8")
    for arguments in list_commands(page):
        match arguments:
            case ["pda-fast", *_]:
                run_pda_fast(arguments, monkeypatch, capsys)
            case ["torchrun", *_] if get_option_value("-m", arguments) == "pda_fast":
                run_torchrun_on_one_node(arguments)
            case ["export", "PYTHONPATH=."]:
                monkeypatch.syspath_prepend(Path.cwd())
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["python", "-m", module, *_] if module.startswith("benchmarks."):
                assert importlib.util.find_spec(module)
            case _:
                assert arguments == ["pip", "install", "."], "unsupported command"


if __name__ == "__main__":
    timm.create_model = create_tiny_backbone
    runpy.run_module("pda_fast", run_name="__main__")
