import csv
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from pda_fast.cli.app import app
from pda_fast.report.scores import Score, compute_score
from pda_fast.reproduce.tables import ResultsTable
from pda_fast.storage.atomic_write import stage_files, write_csv


def test_score_excludes_unlabeled_and_unknown_class_rows():
    true_labels = ["a", "b", "b", "b", None, "zebra"]
    assert compute_score(np.array([0, 1, 1, 0, 0, 0]), true_labels, ["a", "b"]) == Score(0.75, 4, 1, 1)
    assert compute_score(np.array([0]), [None], ["a", "b"]).accuracy is None


def test_write_csv_escapes_spreadsheet_formulas(tmp_path):
    write_csv(tmp_path / "a.csv", [["=1+1", "@x", "-a", "+1+1", "-1", 'a,"é"\nb']])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [["'=1+1", "'@x", "'-a", "'+1+1", "-1", 'a,"é"\nb']]


def test_failed_write_preserves_existing_files(tmp_path):
    def write_and_fail():
        with stage_files(tmp_path) as staging:
            (staging / "result").write_text("half")
            raise OSError("disk full")

    (tmp_path / "result").write_text("whole")
    with pytest.raises(OSError, match="disk full"):
        write_and_fail()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"result": "whole"}


def test_mean_column_standard_deviation_is_over_seeds():
    table = ResultsTable(
        ["A→W", "D→A"],
        {"san": np.array([[90.0, 92, 94], [70, 70, 70]]), "mine": np.full((2, 3), 50.0)},
        {"Paper": {"san": np.array([80.0, 61])}},
    )
    assert table.to_markdown().splitlines()[2:] == [
        "| `san` | 92.0 ± 2.0 | 70.0 ± 0.0 | 81.0 ± 1.0 | 70.5 |",
        "| `mine` | 50.0 ± 0.0 | 50.0 ± 0.0 | 50.0 ± 0.0 |  |",
    ]
    assert list(table.iter_csv_rows())[1] == ("san", "A-W", "92.00", "2.00", "3", "80.00")


def test_report_shows_uncertain_classes_unrefined_labels_and_recall(tmp_path):
    labels = np.arange(300) % 3
    source, target = np.random.default_rng(0).normal(size=(2, 300, 3)) + 0.8 * np.eye(3)[labels]
    np.savez(tmp_path / "source.npz", features=source, labels=labels)
    np.savez(tmp_path / "target.npz", features=target, labels=labels)
    arguments = [f"--{name}={tmp_path / name}.npz" for name in ("source", "target")]
    assert CliRunner().invoke(app, ["train", *arguments, f"--out={tmp_path / 'run'}"]).exit_code == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text("utf-8"))
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert summary["uncertain_classes"] == ["0", "1", "2"]
    assert page.count("<mark>uncertain</mark></td>") == 3
    assert f"{summary['unrefined_accuracy']:.1%}</b>right without the refinement" in page
    with (tmp_path / "run/predictions.csv").open(encoding="utf-8") as file:
        predicted = np.array([int(row["label"]) for row in csv.DictReader(file)])
    recall = np.mean(predicted[labels == 2] == 2)
    assert f'<td>2</td><td class="number">100</td><td class="number">{recall:.0%}</td>' in page
