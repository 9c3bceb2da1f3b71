"""Tables with missing values and categories, from alignment through training to every form of the model."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder
from typer.testing import CliRunner

import pda_fast
from pda_fast.cli.app import app
from pda_fast.data import table_encoding
from pda_fast.data.data_frames import read_data_frame
from pda_fast.data.pairing import select_columns
from pda_fast.data.readers.options import ExpectedFeatures, ReadOptions
from pda_fast.data.run_data import RunPaths, read_run_data
from pda_fast.exceptions import InputError
from pda_fast.inference.export import export_onnx
from pda_fast.inference.predict import PredictOptions, predict


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_frame(class_count, seed):
    """`Dose` separates class c from a and b, and only `Blood Type` separates those two."""
    rng = np.random.default_rng(seed)
    labels = np.arange(90) % class_count
    frame = pd.DataFrame({"Sample_ID": [f"s{seed}-{row}" for row in range(90)]})
    frame["Blood Type"] = np.where(labels == 0, "A", rng.choice(["B", "AB"], 90))
    frame["Dose"] = (20 + 10 * (labels == 2) + rng.normal(size=90)).round(2)
    frame["Weight"] = np.where(rng.random(90) < 0.2, np.nan, rng.normal(70, 5, 90).round(1))
    frame["Notes"] = [f"visit {row} " + "went well " * 5 for row in range(90)]
    frame["Outcome"] = np.array(["x", "y", "z"])[labels]
    return frame.assign(label=np.array(["a", "b", "c"])[labels])


def read_frames(*frames, **options):
    """Saves `frames`, the sources followed by the target, and reads them as a run does."""
    paths = [Path(f"{index}.csv") for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        frame.to_csv(path, index=False, header=options.get("header", True))
    return read_run_data(RunPaths(paths[:-1], paths[-1]), ReadOptions(**options))


def test_encoding_equals_scikit_learn_transform():
    source = make_frame(3, 0)
    target = make_frame(2, 1)
    target.loc[:3, "Blood Type"] = ["O", None, "B", "A"]
    target.loc[0, "Dose"] = np.nan
    reference = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["Blood Type"]),
        (SimpleImputer(strategy="median"), ["Dose", "Weight"]),
    ).fit(source)
    data = read_frames(source, target)
    np.testing.assert_allclose(data.source.inputs.features, reference.transform(source), 1e-6)
    np.testing.assert_allclose(data.target.inputs.features, reference.transform(target), 1e-6)


def test_sources_with_different_categories_are_merged(monkeypatch):
    monkeypatch.setattr(table_encoding, "MAX_CATEGORIES", 3)
    first = pd.DataFrame({"color": ["red"] * 5 + ["teal"], "x": 0.5, "label": list("aabbab")})
    second = pd.DataFrame({"x": 1.5, "COLOR": ["blue"] * 3 + ["tan"] * 2 + ["gray"], "label": "a"})
    data = read_frames(first, second, pd.DataFrame({"x": 2.5, "color": ["Red", "tan", "teal"]}))
    assert data.table_encoding.categories == [["blue", "red", "tan"], None]
    assert data.source.inputs.features[[0, 5, 6]].tolist() == [[0, 1, 0, 0.5], [0, 0, 0, 0.5], [1, 0, 0, 1.5]]
    assert data.target.inputs.features[:, :3].tolist() == [[0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_target_with_subset_of_columns_uses_common_ones_and_needs_half(caplog):
    genes = ["CD3E", "NKG7", "HLA-DPA1", "MS4A1"]
    source = pd.DataFrame(np.random.default_rng(0).random((12, 4)), columns=genes).assign(
        label=list("ab") * 6
    )
    data = read_frames(source, source[["NKG7", "CD3E"]].assign(MS4A1=np.nan))
    assert data.columns == ["CD3E", "NKG7"]
    np.testing.assert_equal(data.source.inputs.features, data.target.inputs.features)
    assert data.get_excluded_columns() == {"HLA-DPA1": "not in 1.csv", "MS4A1": "empty in 1.csv"}
    assert "2 of the 4 feature columns" in caplog.text
    with pytest.raises(InputError, match=r"(?s)only 1 of the 4.*HLA-DPA1"):
        read_frames(source, source[["NKG7"]])


def test_column_that_identifies_domain_is_excluded():
    data = read_frames(make_frame(3, 0).assign(Site=["u", "v"] * 45), make_frame(2, 1).assign(Site="w"))
    assert "categories are not in the source" in data.get_excluded_columns()["Site"]


def test_text_column_is_excluded_only_if_constant_over_all_sources():
    frames = [make_frame(3, seed).assign(Split="train", Rash="no") for seed in range(3)]
    frames[1].loc[:9, "Rash"] = "yes"
    data = read_frames(*frames)
    assert "Rash" in data.columns
    assert "constant" in data.get_excluded_columns()["Split"]


@pytest.mark.parametrize("target_has_labels", [True, False])
def test_headerless_tables_match_categories_by_position(target_has_labels):
    columns = ["Dose", "Weight", "Blood Type", "label"]
    source = make_frame(3, 0)[columns]
    data = read_frames(source, source[columns[: 3 + target_has_labels]], header=False, label_column="-1")
    assert data.source.inputs.row_shape == (5,)
    np.testing.assert_equal(data.source.inputs.features, data.target.inputs.features)


def test_array_target_matches_numeric_columns_of_source():
    make_frame(3, 0).to_csv("source.csv", index=False)
    np.savez("target.npz", features=[[20.0, 70.0]])
    data = read_run_data(RunPaths([Path("source.csv")], Path("target.npz")), ReadOptions())
    assert (data.columns, data.target.inputs.features.tolist()) == (["Dose", "Weight"], [[20, 70]])


def test_saved_model_predict_and_onnx_apply_encoding():
    target = make_frame(2, 1)
    target.loc[0, "Blood Type"] = "O"
    make_frame(3, 0).to_csv("source.csv.gz", index=False)
    target.to_parquet("target.parquet")
    command = "train --source source.csv.gz --target target.parquet --out run --steps 100"
    assert CliRunner().invoke(app, command.split()).exit_code == 0
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["accuracy"] > 0.95
    assert list(summary["excluded_columns"]) == ["Sample_ID", "Notes", "Outcome"]
    assert "Sample_ID" in Path("run/report.html").read_text()

    _, *expected = (row[:2] for row in csv.reader(Path("run/predictions.csv").read_text().splitlines()))
    for rows in (slice(None), slice(1, 2)):  # In a single row, a category is as unique as an id.
        target[rows].iloc[:, ::-1].to_csv("new.csv", index=False)
        _, *actual = predict(Path("run"), Path("new.csv"), PredictOptions())
        assert [list(row[:2]) for row in actual] == expected[rows]

    model = pickle.loads(pickle.dumps(pda_fast.load("run")))
    assert (model.columns, model.categories) == (
        ["Blood Type", "Dose", "Weight"],
        [["A", "AB", "B"], None, None],
    )
    inputs = model.encode_frame(target)
    assert inputs[0, 0].isnan()
    with torch.no_grad():
        probabilities = model(inputs).numpy()
    assert [model.classes[index] for index in probabilities.argmax(1)] == [label for _, label in expected]

    export_onnx(Path("run"), Path("model.onnx"))
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["categories"]) == model.categories
    np.testing.assert_allclose(session.run(None, {"inputs": inputs.numpy()})[0], probabilities, atol=1e-3)


@pytest.mark.parametrize("uses_sample_domain", [False, True])
def test_estimator_encodes_data_frames(uses_sample_domain):
    source = make_frame(3, 0).astype({"Blood Type": "category", "Weight": "Float64"})
    target = make_frame(2, 1)
    y = source.pop("label")
    expected = target.pop("label")
    adapter = pda_fast.PartialAdapter(steps=100)
    arguments = {"X": source, "y": y, "X_target": target.drop(columns=["Outcome", "Weight"])}
    if uses_sample_domain:
        arguments = {"X": pd.concat([source, target]), "y": [*y, *y], "sample_domain": np.repeat([1, -1], 90)}
    with pytest.warns(UserWarning, match="(?s)not used.*Sample_ID: id.*Outcome: copy of the label"):
        adapter.fit(**arguments)
    assert ("Weight" in adapter.excluded_columns_) != uses_sample_domain
    adapter = pickle.loads(pickle.dumps(adapter))
    assert adapter.score(target.iloc[:, ::-1], expected) > 0.95
    np.testing.assert_equal(adapter.predict_proba(target.to_numpy()), adapter.predict_proba(target))
    with pytest.raises(ValueError, match=r"(?s)X lacks 1 columns.*Dose"):
        adapter.predict(target.drop(columns="Dose"))
    with pytest.raises(ValueError, match="row 1, column 'Dose': \"5'11\""):
        adapter.predict(target[:2].assign(Dose=[20.5, "5'11"]))


def test_data_frame_dtypes_are_converted_or_excluded():
    frame = pd.DataFrame(
        {
            "mixed": [1, "a", None, pd.NA] * 3,
            "flag": pd.array([True, None, False] * 4),
            "wait": pd.to_timedelta([0, 90] * 6, "s"),
            "band": pd.cut([1, 5, np.nan] * 4, [0, 2, 6]),
            "counts": pd.arrays.SparseArray([0, 1.5] * 6),
            "day": pd.period_range("2024-01-01", periods=12, freq="D"),
        }
    )
    inputs = read_data_frame("X", frame).inputs
    assert inputs.excluded_columns == {"day": "dates"}
    np.testing.assert_equal(inputs.features[:2, 1:], [[1, 0, 0, 0], [np.nan, 90, 1, 1.5]])


def test_numeric_data_frame_is_read_identically_in_any_column_order():
    frame = pd.DataFrame({"u": [0.5, np.nan], "v": [1, 2]})
    expected = ExpectedFeatures(["u", "v"], [2])
    for columns in (["u", "v"], ["v", "u"]):
        dataset = select_columns(read_data_frame("X", frame[columns], expected=expected), ["u", "v"], "")
        np.testing.assert_equal(dataset.inputs.features, [[0.5, 1], [np.nan, 2]])
        with pytest.raises(InputError, match="row 0, column 'v': 'inf'"):
            read_data_frame("X", frame[columns].assign(v=np.inf), expected=expected)
