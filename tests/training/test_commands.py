"""End-to-end tests of `train`, `predict` and `export`, and of the estimator on the same data."""

import csv
import json
import pickle
import random
import re
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pda_fast
from pda_fast.data.images import open_image

FEW_STEPS = ("--steps", 60)
TINY_BACKBONE = ("--backbone", "test_resnet", "--no-pretrained", "--image-size", 32)


def parse_csv(text):
    return list(csv.DictReader(text.splitlines()))


def run_train_command(cli, source, target, run_directory, *options):
    cli("train", "--source", source, "--target", target, "--out", run_directory, *FEW_STEPS, *options)
    return parse_csv((run_directory / "predictions.csv").read_text()), json.loads(
        (run_directory / "summary.json").read_text()
    )


def write_table(path, arrays, columns=range(32), rows=slice(None), names="abcdef"):
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerow(["Label", *(f"f{column}" for column in columns)])
        for label, values in zip(arrays["labels"][rows], arrays["features"][rows], strict=True):
            writer.writerow([names[label], *(str(values[column]).replace(".", ",") for column in columns)])
    return path


def test_directory_list_and_csv_give_same_predictions(cli, image_directories, tmp_path):
    results = [run_train_command(cli, *image_directories, tmp_path / "directory", *TINY_BACKBONE)[0]]
    for suffix, header, separator in ((".txt", [], " "), (".csv", ["Path;Label"], ";")):
        for directory in image_directories:
            files = sorted(directory.glob("*/*"))
            random.Random(0).shuffle(files)
            lines = [f"{file.relative_to(directory)}{separator}{file.parent.name}" for file in files]
            (directory / f"all{suffix}").write_text("\n".join(header + lines))
        rows, _ = run_train_command(
            cli,
            *(directory / f"all{suffix}" for directory in image_directories),
            tmp_path / suffix,
            *TINY_BACKBONE,
        )
        assert [row["item"] for row in rows] == [
            str(file.relative_to(image_directories[1])) for file in files
        ]
        results.append(sorted(rows, key=lambda row: row["item"]))
    assert results[0] == results[1] == results[2]


def test_tables_with_reordered_columns_match_npz_in_train_and_predict(cli, feature_paths, tmp_path):
    expected, _ = run_train_command(cli, *feature_paths, tmp_path / "npz")
    source = write_table(tmp_path / "source.csv", np.load(feature_paths[0]), columns=range(31, -1, -1))
    target = write_table(tmp_path / "target.csv", np.load(feature_paths[1]), columns=np.roll(range(32), 5))
    assert run_train_command(cli, source, target, tmp_path / "csv")[0] == expected
    assert parse_csv(cli("predict", tmp_path / "csv", target)) == expected

    threshold = np.quantile([float(row["confidence"]) for row in expected], 0.5, method="lower") + 5e-5
    cli("predict", tmp_path / "csv", target, "--reject-below", threshold, "--out", tmp_path / "new.csv")
    expected_labels = [row["label"] if float(row["confidence"]) > threshold else "" for row in expected]
    assert [row["label"] for row in parse_csv((tmp_path / "new.csv").read_text())] == expected_labels
    assert "already exists" in cli("predict", tmp_path / "csv", target, "--out", tmp_path / "new.csv", code=1)
    narrow = write_table(tmp_path / "narrow.csv", np.load(feature_paths[1]), columns=range(31))
    assert "f31" in cli("predict", tmp_path / "csv", narrow, code=1)
    assert "give it a header" in cli("predict", tmp_path / "csv", feature_paths[1], code=1)
    assert "finished" in cli("predict", tmp_path, target, code=1)


def test_predict_recovers_classes_absent_from_target(cli, feature_paths, tmp_path):
    _, summary = run_train_command(cli, *feature_paths, tmp_path / "run", "--steps", 400)
    assert summary["shared_classes"] == ["a", "b", "c"]
    true_labels = np.array(list("abcdef")).repeat(30)
    for flags, min_accuracy in (((), 0.85), (("--all-classes",), 0.95)):
        rows = parse_csv(cli("predict", tmp_path / "run", feature_paths[0], *flags))[90:]
        is_correct = np.array([row["label"] for row in rows]) == true_labels[90:]
        assert is_correct.mean() >= min_accuracy
        assert all(
            float(row["confidence"]) < 0.9
            for row, correct in zip(rows, is_correct, strict=True)
            if not correct
        )


def test_all_classes_recovers_classes_that_adaptation_suppressed(cli, feature_paths, tmp_path):
    run_train_command(cli, *feature_paths, tmp_path / "run", "--method", "srl", "--steps", 400)
    rows = parse_csv(cli("predict", tmp_path / "run", feature_paths[0], "--all-classes"))
    assert np.mean([row["label"] for row in rows] == np.array(list("abcdef")).repeat(30)) > 0.95


def test_annotations_are_trained_on_kept_and_not_scored(cli, feature_paths, tmp_path):
    source, target = (dict(np.load(path)) for path in feature_paths)
    # One row of a fourth class, too rare to count as shared without its annotation.
    target |= {name: np.concatenate([target[name], source[name][-1:]]) for name in ("features", "labels")}
    np.savez(feature_paths[1], **target)
    annotations = write_table(tmp_path / "known.csv", target, rows=[0, 31, 90])
    rows, summary = run_train_command(cli, *feature_paths, tmp_path / "run", "--labelled-target", annotations)
    assert summary["shared_classes"] == ["a", "b", "c", "f"]
    assert (summary["scored_rows"], summary["trained_on_rows"], summary["unlabelled_rows"]) == (88, 3, 0)
    assert [rows[row]["label"] for row in (0, 31, 90)] == ["a", "b", "f"]

    # Labels that contradict the source show that they are trained on.
    swapped = write_table(tmp_path / "swapped.csv", target, rows=slice(0, 30), names="dbcaef")
    rows, _ = run_train_command(
        cli, *feature_paths, tmp_path / "swapped", "--labelled-target", swapped, "--steps", 400
    )
    assert sum(row["label"] == "d" for row in rows[:30]) > 24
    numbered = write_table(tmp_path / "numbered.csv", target, rows=[0], names="0")
    arguments = "--source", feature_paths[0], "--target", feature_paths[1], "--out", tmp_path / "no"
    assert "not classes of the source" in cli("train", *arguments, "--labelled-target", numbered, code=1)


@pytest.mark.parametrize("kind", ["features", "frozen", "fine-tuned"])
def test_load_and_onnx_reproduce_predictions_csv(cli, feature_paths, image_directories, tmp_path, kind):
    import onnxruntime

    options = {"frozen": TINY_BACKBONE, "fine-tuned": (*TINY_BACKBONE, "--finetune", "--steps", 3)}.get(
        kind, ()
    )
    domains = feature_paths if kind == "features" else image_directories
    rows, _ = run_train_command(cli, *domains, tmp_path / "run", *options)
    labels, model = [row["label"] for row in rows], pda_fast.load(tmp_path / "run")
    if kind == "features":
        inputs = torch.from_numpy(np.load(feature_paths[1])["features"]).float()
    else:
        inputs = torch.stack(
            [model.transform(open_image(image_directories[1] / row["item"])) for row in rows]
        )
    assert [model.classes[index] for index in model(inputs).argmax(1)] == labels
    assert [row["label"] for row in parse_csv(cli("predict", tmp_path / "run", domains[1]))] == labels

    cli("export", tmp_path / "run")
    assert b"pda_fast/" not in (tmp_path / "run/model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "run/model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    for count in (1, len(rows)):
        probs, novelty, unknown = session.run(None, {"inputs": inputs[:count].numpy()})
        assert [classes[index] for index in probs.argmax(1)] == labels[:count]
        assert novelty == pytest.approx([float(row["novelty"]) for row in rows[:count]], abs=2e-3)
        assert unknown.tolist() == [row["unknown"] == "1" for row in rows[:count]]


CUSTOM_ENCODER = """
from torch import nn

def Encoder():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten())
"""


@pytest.mark.parametrize(
    ("shape", "is_custom"), [((1, 4, 8), False), ((2, 16), True)], ids=["images", "custom encoder"]
)
def test_array_model_predicts_exports_and_pickles(
    cli, feature_paths, tmp_path, monkeypatch, shape, is_custom
):
    import onnxruntime

    for path in feature_paths:
        arrays = dict(np.load(path))
        arrays["features"] = (128 + 20 * arrays["features"]).clip(0, 255).astype(np.uint8).reshape(-1, *shape)
        np.savez(path, **arrays)
    (tmp_path / "custom_encoder.py").write_text(CUSTOM_ENCODER)
    monkeypatch.syspath_prepend(tmp_path)
    name, run = "custom_encoder:Encoder" if is_custom else None, tmp_path / "run"
    backbone_flags = ("--backbone", name) if is_custom else ()
    rows, _ = run_train_command(cli, *feature_paths, run, "--steps", 10, *backbone_flags)
    if is_custom:
        monkeypatch.delitem(sys.modules, "custom_encoder")
        assert "pass its module:Class as --backbone" in cli("predict", run, feature_paths[1], code=1)
        assert "pass its module:Class as --backbone" in cli("export", run, code=1)
        assert "custom_encoder" not in sys.modules
    assert parse_csv(cli("predict", run, feature_paths[1], *backbone_flags)) == rows
    np.save(tmp_path / "flat.npy", arrays["features"].reshape(-1, 32))
    assert f"takes rows of shape {list(shape)}" in cli(
        "predict", run, tmp_path / "flat.npy", *backbone_flags, code=1
    )

    cli("export", run, *backbone_flags)
    inputs, model = (
        arrays["features"].astype(np.float32),
        pickle.loads(pickle.dumps(pda_fast.load(run, backbone=name))),
    )
    probs = onnxruntime.InferenceSession(run / "model.onnx").run(None, {"inputs": inputs})[0]
    np.testing.assert_allclose(probs, model(torch.from_numpy(inputs)).detach(), atol=5e-3)
    assert [model.classes[index] for index in probs.argmax(1)] == [row["label"] for row in rows]

    source = np.load(feature_paths[0])
    adapter = pda_fast.PartialAdapter(backbone=name, steps=10).fit(
        source["features"], source["labels"], arrays["features"]
    )
    assert ["abcdef"[k] for k in pickle.loads(pickle.dumps(adapter)).predict(inputs)] == [
        row["label"] for row in rows
    ]


def test_predict_reuses_cached_features_and_skips_broken_images(
    cli, image_directories, tmp_path, monkeypatch
):
    (image_directories[1] / "red/cut.png").write_text("not an image")
    assert "--skip-broken" in cli(
        "train",
        "--source",
        image_directories[0],
        "--target",
        image_directories[1],
        "--out",
        tmp_path / "run",
        *TINY_BACKBONE,
        code=1,
    )
    rows, _ = run_train_command(cli, *image_directories, tmp_path / "run", *TINY_BACKBONE, "--skip-broken")
    assert [row["item"] for row in parse_csv((tmp_path / "run/skipped_images.csv").read_text())] == [
        "red/cut.png"
    ]
    embed_rows = Mock(return_value=iter(()))
    monkeypatch.setattr("pda_fast.data.feature_cache._embed_rows", embed_rows)
    assert parse_csv(cli("predict", tmp_path / "run", image_directories[1], "--skip-broken")) == rows
    assert embed_rows.call_args.args[1] == []


def test_report_is_self_contained_and_escapes_names(cli, image_directories, tmp_path):
    name = '=<img src=x onerror="go()">$_$'
    for directory in image_directories:
        (directory / "red").rename(directory / name)
    rows, _ = run_train_command(cli, *image_directories, tmp_path / "run", *TINY_BACKBONE, "--tensorboard")
    page = (tmp_path / "run/report.html").read_text()
    assert "<img src=x" not in page
    assert "=&lt;img src=x" in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert page.count("data:image/jpeg") == 16
    assert "Confusion matrix" in page
    assert f"'{name}" in {row["label"] for row in rows}

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert events.Scalars("loss")[-1].step == 60


def test_predict_accepts_single_image(cli, image_directories, tmp_path):
    run_train_command(cli, *image_directories, tmp_path / "run", *TINY_BACKBONE)
    (row,) = parse_csv(cli("predict", tmp_path / "run", image_directories[1] / "red/no 0.png"))
    assert (row["item"], row["label"]) == ("no 0.png", "red")
    assert "not a file" in cli(
        "predict", tmp_path / "run", image_directories[1], "--out", tmp_path, "--overwrite", code=1
    )


@pytest.fixture
def arrays(feature_paths):
    source, target = (np.load(path) for path in feature_paths)
    units = 10.0 ** np.linspace(-6, 6, 32)
    names = source["classes"]
    return (
        source["features"] * units,
        names[source["labels"]],
        target["features"] * units,
        names[target["labels"]],
    )


def test_estimator_clones_pickles_and_preserves_torch_rng_state(arrays):
    X, y, X_target, y_target = arrays
    state = torch.get_rng_state()
    adapter = pda_fast.PartialAdapter(steps=200).fit(X, y, X_target=X_target)
    assert torch.equal(state, torch.get_rng_state())
    assert adapter.shared_classes_.tolist() == ["a", "b", "c"]
    assert adapter.score(X_target, y_target) > 0.95
    probs = adapter.predict_proba(X_target)
    assert probs.sum(1) == pytest.approx(1, abs=1e-5)
    for duplicate in (pickle.loads(pickle.dumps(adapter)), clone(adapter).fit(X, y, X_target=X_target)):
        assert np.array_equal(duplicate.predict_proba(X_target), probs)
    with pytest.raises(ValueError, match="either as X_target"):
        adapter.fit(X, y, X_target, sample_domain=np.ones(len(X)))
    with pytest.raises(ValueError, match="31 features"):
        adapter.fit(X, y, X_target=X_target[:, 1:])


def test_pipeline_with_sample_domain_ignores_target_labels(arrays):
    import sklearn

    X, y, X_target, y_target = arrays
    stacked, domains = np.vstack([X, X_target]), np.repeat([1, -2], [len(X), len(X_target)])

    def fit_pipeline(target_y):
        pipeline = make_pipeline(StandardScaler(), pda_fast.PartialAdapter(steps=200))
        return pipeline.fit(stacked, np.concatenate([y, target_y]), partialadapter__sample_domain=domains)

    with sklearn.config_context(enable_metadata_routing=False):
        with_labels, masked = fit_pipeline(y_target), fit_pipeline(np.full(len(X_target), None))
    assert with_labels.score(X_target, y_target) > 0.95
    assert np.array_equal(with_labels.predict_proba(X_target), masked.predict_proba(X_target))

    with sklearn.config_context(enable_metadata_routing=True):
        skada = pytest.importorskip("skada")
        labels = np.unique(np.concatenate([y, y_target]), return_inverse=True)[1]
        pipeline = skada.make_da_pipeline(StandardScaler(), pda_fast.PartialAdapter(steps=200))
        predicted = pipeline.fit(stacked, labels.copy(), sample_domain=domains).predict(X_target)
    assert np.mean(predicted == labels[len(X) :]) > 0.95


def test_predict_warns_about_drifted_batch(cli, feature_paths, tmp_path, caplog):
    run_train_command(cli, *feature_paths, tmp_path / "run")
    cli("predict", tmp_path / "run", feature_paths[1])
    assert "drifted" not in caplog.text
    np.save(tmp_path / "later.npy", np.load(feature_paths[1])["features"][:, ::-1] + 2)
    cli("predict", tmp_path / "run", tmp_path / "later.npy")
    assert "drifted" in caplog.text


def test_default_on_features_trains_no_network_and_discards_older_checkpoint(cli, feature_paths, tmp_path):
    arguments = "train", "--source", feature_paths[0], "--target", feature_paths[1], "--out", tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:  # As in the releases that trained one.
        patch.setattr("pda_fast.methods.default.Default.trains_on_frozen_features", True)
        patch.setattr("pda_fast.training.checkpoints.reduce_any", lambda *_: [True, True])
        assert "Saved step 1" in cli(*arguments, code=130)
    cli(*arguments, "--resume")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["options"]["steps"], summary["shared_classes"]) == (None, ["a", "b", "c"])
    assert summary["accuracy"] > 0.95
    assert "Training curves" not in (tmp_path / "run/report.html").read_text()
    rows = parse_csv(cli("predict", tmp_path / "run", feature_paths[0], "--all-classes"))
    assert np.mean([row["label"] for row in rows] == np.repeat(list("abcdef"), 30)) > 0.95
