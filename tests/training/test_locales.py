"""File and class names are decoded independently of the locale."""

import csv
import json
import os
import subprocess
import sys

import pytest

from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import run_training

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_non_ascii_names_work_under_ascii_locale(image_directories, tmp_path):
    for directory in image_directories:
        (directory / "red").rename(directory / "rosé")
        (directory / "green").rename(directory / "緑")
    source, target, run_directory = (
        image_directories[0].rename(tmp_path / "modèles"),
        image_directories[1],
        tmp_path / "résultats",
    )
    items = sorted(file.relative_to(target).as_posix() for file in target.glob("*/*"))
    lines = ["path,Variété", *(f"{item},{item.split('/')[0]}" for item in items)]
    (target / "à voir.csv").write_text("\n".join(lines), "utf-8")
    (target / "known.txt").write_text(f"{items[0]} 0", "utf-8")
    arguments = [
        *(
            "--source",
            source,
            "--target",
            target / "à voir.csv",
            "--out",
            run_directory,
            "--label-column",
            "variété",
        ),
        *("--labelled-target", target / "known.txt", "--steps", "60"),
        *("--backbone", "test_resnet", "--no-pretrained", "--image-size", "32"),
    ]
    command = [sys.executable, "-m", "pda_fast", "train", *arguments]
    result = subprocess.run(command, env=os.environ | ASCII, capture_output=True, encoding="utf-8")

    assert "rosé, 緑\nAccuracy: 100.0% on 7" in result.stdout, result.stderr
    assert str(run_directory) in result.stdout
    rows = csv.DictReader((run_directory / "predictions.csv").read_text("utf-8").splitlines())
    assert [f"{row['item']},{row['label']}" for row in rows] == lines[1:]
    assert json.loads((run_directory / "summary.json").read_bytes())["options"]["source"] == str(source)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS allows no such name")
def test_non_utf8_name_is_escaped(image_directories, tmp_path):
    for directory in image_directories:
        (directory / "red").rename(directory / os.fsdecode(b"ros\xe9"))
    config = TrainingConfig(backbone="test_resnet", pretrained=False, image_size=32, steps=60)
    assert run_training(*image_directories, tmp_path / "out", config)["shared_classes"] == [
        "green",
        r"ros\xe9",
    ]
