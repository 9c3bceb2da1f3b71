"""`to_label.csv`, from one round to the next."""

import csv
from pathlib import Path

import numpy as np
import pytest

from pda_fast import PartialAdapter
from pda_fast.data.annotation_csv import TargetIndex, build_csv_rows
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.run_data import RunPaths, read_run_data
from pda_fast.exceptions import InputError
from pda_fast.storage.atomic_write import write_csv
from pda_fast.storage.output_directory import PREDICTIONS_FILE, TO_LABEL_FILE
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import RunOptions, run_training

FEW_STEPS = TrainingConfig(steps=20)
IDS = ["007", "=A1", "café", "duplicate", "duplicate"]

pytestmark = pytest.mark.usefixtures("skip_report")


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def enter_labels(csv_path, labels):
    """Enters `labels` into the first rows, and returns them by item."""
    rows = read_csv(csv_path)
    for row, label in zip(rows[1:], labels, strict=False):
        assert not row[2]
        row[2] = label
    with csv_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return {item: label for item, _, label, *_ in rows[1 : len(labels) + 1]}


def read_labels(csv_path):
    return {row[0]: row[2] for row in read_csv(csv_path)[1:] if row[2]}


def parse_annotations(text, feature_paths):
    np.savez(feature_paths[1], features=np.load(feature_paths[1])["features"][:5], ids=IDS)
    (csv_path := feature_paths[1].with_name("annotations.csv")).write_bytes(text.encode())
    data = read_run_data(RunPaths(feature_paths[:1], feature_paths[1], [csv_path]), ReadOptions())
    return dict(zip(data.annotations.target_rows.tolist(), data.get_annotated_dataset().labels, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "item,guess,label\n007,a,b\n'=A1,a,c\ncafé,a,\nduplicate (row 4),a,f\n",
        "\ufeffitem;guess;label\r\nduplicate (row 4);a;F\r\n7;a; B \r\n;;\r\n=A1;a;c\r\ncafe\u0301;a;?\r\n",
        'Round one,,,\n\nLabel,Item,Notes,Guess\nb,7.0,"blurred, dark",a\nc,\'=A1\nf,duplicate (row 4),,a\n',
        '"","item","guess","label"\n"1",7,"a","b"\n"2","café","a",NA\n'
        '"3","=A1","a","c"\n"4","duplicate (row 4)","a","f"',
        "item\tlabel\n007\tb\n007\tb\n'=A1\tc\nduplicate (row 4)\tf",
    ],
)
def test_annotation_csv_is_read_as_spreadsheets_save_it(feature_paths, text):
    assert parse_annotations(text, feature_paths) == {0: "b", 1: "c", 4: "f"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("duplicate,a,b", "line 2: 'duplicate'"),
        ("2-Jan,a,b", "turned them into dates"),
        ("007,a,", "has no labels"),
        ("007,a,b\n7,a,c", "both 'b' and 'c'"),
        ("007,a,fan, blade", "line 2 has a cell under no heading"),
    ],
)
def test_unmatchable_annotation_csv_is_rejected(feature_paths, lines, message):
    with pytest.raises(InputError, match=message):
        parse_annotations(f"item,guess,label\n{lines}\n", feature_paths)


def test_annotated_items_are_matched_among_similar_rows(feature_paths, tmp_path):
    features = 1e4 + np.load(feature_paths[1])["features"]
    np.savez(feature_paths[1], features=features[:80])
    np.savez(annotations := tmp_path / "known.npz", features=features[[7, 85]].round(3), labels=["a", "c"])
    data = read_run_data(RunPaths(feature_paths[:1], feature_paths[1], [annotations]), ReadOptions())
    assert (data.annotations.target_rows.tolist(), np.flatnonzero(data.get_annotated_mask()).tolist()) == (
        [7, -1],
        [7],
    )


def test_annotations_accumulate_over_rounds(feature_paths, tmp_path):
    run_directory, entered = tmp_path / "run", {}
    run_training(*feature_paths, run_directory, FEW_STEPS)
    assert read_csv(run_directory / TO_LABEL_FILE)[0] == ["item", "guess", "label", "checksum"]
    for labels in (["a", "f", "b"], ["c", "new class"]):
        entered |= enter_labels(run_directory / TO_LABEL_FILE, labels)
        summary = run_training(
            *feature_paths,
            run_directory,
            FEW_STEPS,
            RunOptions(overwrite=True, target_annotations=run_directory / TO_LABEL_FILE),
        )
        assert (summary["trained_on_rows"], read_labels(run_directory / TO_LABEL_FILE)) == (
            len(entered),
            entered,
        )
        assert (
            entered.items() <= {row[0]: row[1] for row in read_csv(run_directory / PREDICTIONS_FILE)}.items()
        )
    assert not list(run_directory.glob("kept*"))


def test_image_annotation_csv_uses_item_names_of_predictions(image_directories, tmp_path):
    run_directory, config = (
        tmp_path / "run",
        TrainingConfig(backbone="test_resnet", pretrained=False, image_size=32, steps=20),
    )
    run_training(*image_directories, run_directory, config)
    predicted = {row[0]: row[1] for row in read_csv(run_directory / PREDICTIONS_FILE)}
    assert all(predicted[item] == guess for item, guess, *_ in read_csv(run_directory / TO_LABEL_FILE)[1:])
    entered = enter_labels(run_directory / TO_LABEL_FILE, ["blue"])
    run_training(
        *image_directories,
        tmp_path / "next",
        config,
        RunOptions(target_annotations=run_directory / TO_LABEL_FILE),
    )
    assert read_labels(tmp_path / "next" / TO_LABEL_FILE) == entered
    assert (
        entered.items() <= {row[0]: row[1] for row in read_csv(tmp_path / "next" / PREDICTIONS_FILE)}.items()
    )


def test_overwrite_preserves_entered_labels(feature_paths, tmp_path):
    run_directory, overwrite = tmp_path / "run", RunOptions(overwrite=True)
    run_training(*feature_paths, run_directory, FEW_STEPS)
    entered = enter_labels(csv_path := run_directory / TO_LABEL_FILE, ["a", "f"])
    assert run_training(*feature_paths, run_directory, FEW_STEPS, overwrite)["trained_on_rows"] == 0
    assert read_labels(csv_path) == entered

    run_training(
        feature_paths[0], feature_paths[0], run_directory, FEW_STEPS, overwrite
    )  # The same row numbers now name other items.
    assert (read_labels(csv_path), read_labels(run_directory / "kept_labels_1.csv")) == ({}, entered)
    for index, content in enumerate(
        [
            b"item,guess,label,note\n1,a,,odd\n",
            b"item,guess,label\n1,corrected,\n",
            "item,guess,label\n1,a,é".encode("cp1252"),
        ],
        2,
    ):
        csv_path.write_bytes(content)
        run_training(feature_paths[0], feature_paths[0], run_directory, FEW_STEPS, overwrite)
        assert Path(run_directory, f"kept_labels_{index}.csv").read_bytes() == content


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_estimator_keeps_known_labels_including_new_class(feature_paths):
    source, target = (np.load(path) for path in feature_paths)
    X, y, X_target = source["features"], source["classes"][source["labels"]], target["features"]
    adapter = PartialAdapter(steps=20).fit(X, y, X_target)
    annotations = dict(zip(adapter.to_label_, ["f", "another", "a"], strict=False))
    adapter.fit(X, y, X_target, known_labels=annotations)
    assert adapter.classes_.tolist() == ["a", "another", *"bcdef"]
    assert adapter.predict(X_target)[list(annotations)].tolist() == list(annotations.values())
    assert np.array_equal(
        adapter.classes_[adapter.predict_proba(X_target).argmax(1)], adapter.predict(X_target)
    )
    assert not set(annotations) & set(adapter.to_label_)
    for invalid, message in (({90: "a"}, "has the row 90"), ({0: 1}, "has the label 1"), ([0], "must map")):
        with pytest.raises(ValueError, match=message):
            adapter.fit(X, y, X_target, known_labels=invalid)


def test_rows_predicted_as_new_class_are_scored(feature_paths, tmp_path):
    path = tmp_path / "annotations.csv"
    path.write_text("item,label\n" + "".join(f"{row},new\n" for row in range(60, 75)))
    options = RunOptions(target_annotations=path)
    summary = run_training(*feature_paths, tmp_path / "run", FEW_STEPS, options)
    predicted = [row[1] for row in read_csv(tmp_path / "run" / PREDICTIONS_FILE)[1:]]
    assert "new" in predicted[75:]
    is_correct = np.array(predicted) == np.repeat(list("abc"), 30)
    assert summary["accuracy"] == pytest.approx(np.delete(is_correct, range(60, 75)).mean())


def write_table(path, rows, **columns):
    """Writes four features, a categorical column and free text for each of `rows`, and then `columns`."""
    features = np.random.default_rng(0).normal(size=(100, 4)).round(3) + 5 * np.eye(4)[np.arange(100) % 4]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow([*"wxyz", "Color", "Comment", *columns])
        for row, *cells in zip(rows, *columns.values(), strict=False):
            numbers = ["" if row == 5 else features[row, 0], *features[row, 1:]]
            writer.writerow(
                [*numbers, ("red", "blue", "gray")[row % 3], f"=this is; row {row}\nof many", *cells]
            )
    return path


def write_annotated_csv(directory, labels, **columns):
    """Returns a `to_label.csv` of a table's rows 0 to 29, with `labels` entered for some."""
    source = write_table(directory / "source.csv", range(40, 100), label=list("abcd") * 15)
    target = write_table(directory / "target.csv", range(30), **columns)
    data = read_run_data(RunPaths([source], target), ReadOptions())
    index = TargetIndex(data.raw_target, data.input_order)
    write_csv(
        directory / TO_LABEL_FILE, build_csv_rows(index, dict.fromkeys(range(30), "a"), range(30), labels, {})
    )
    return directory / TO_LABEL_FILE


def match_changed_target(csv_path, rows, **columns):
    """Returns the labels by original row, for a target that now holds `rows`."""
    target = write_table(csv_path.with_name("target.csv"), rows, **columns)
    data = read_run_data(RunPaths([csv_path.with_name("source.csv")], target, [csv_path]), ReadOptions())
    annotated_rows = [rows[row] for row in data.annotations.target_rows]
    return dict(zip(annotated_rows, data.get_annotated_dataset().labels, strict=True))


def test_table_annotation_csv_shows_cells_as_text(tmp_path):
    header, first, *_ = read_csv(write_annotated_csv(tmp_path, {}, label=["a"] * 30))
    assert header == ["item", "guess", "label", "Color", "Comment", *"wxyz", "checksum"]
    assert first[:5] == ["0", "a", "", "red", "'=this is; row 0 of many"]


@pytest.mark.parametrize("has_counter_ids", [False, True])
@pytest.mark.parametrize(
    "rows", [range(1, 30), range(29, -1, -1), [35, *range(30)], [*range(7), 35, *range(8, 30)]], ids=str
)
def test_labels_follow_their_rows_after_target_changes(tmp_path, caplog, rows, has_counter_ids):
    labels = {2: "c", 5: "b", 7: "d"}
    columns = {"id": [f"sample_{row}" for row in range(31)]} if has_counter_ids else {}
    csv_path = write_annotated_csv(tmp_path, labels, **columns)
    assert match_changed_target(csv_path, rows, **columns) == {
        row: labels[row] for row in labels if row in rows
    }
    assert ("target has changed" in caplog.text) == (7 not in rows)


def test_annotation_csv_of_another_target_is_rejected(tmp_path):
    with pytest.raises(InputError, match="target has changed"):
        match_changed_target(write_annotated_csv(tmp_path, {2: "c"}), range(30, 40))


def test_labels_follow_stable_ids_when_features_change(tmp_path):
    ids = [f"patient {7 * row}" for row in range(30)]
    csv_path = write_annotated_csv(tmp_path, {2: "c"}, id=ids)
    assert match_changed_target(csv_path, range(30, 60), id=ids) == {32: "c"}


def test_copied_line_matches_by_name_only_while_target_is_unchanged(tmp_path):
    csv_path = write_annotated_csv(tmp_path, {2: "c"})
    rows = read_csv(csv_path)
    with csv_path.open("a", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(["9", "a", "b", *rows[-1][3:]])
    assert match_changed_target(csv_path, range(30)) == {2: "c", 9: "b"}
    assert match_changed_target(csv_path, range(1, 30)) == {2: "c"}
