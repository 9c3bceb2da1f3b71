"""The models and pickles of earlier releases load, and predict as they did."""

import copy
import csv
import lzma
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.base import clone

import pda_fast
from pda_fast.inference.predict import PredictOptions, predict
from pda_fast.models.serialization import save_model

RELEASED = Path(__file__).parent / "released/599c3c7"
DERIVED = RELEASED.with_name("599c3c7-derived")
TARGET = np.load(RELEASED / "target.npz")["features"]

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def assert_same_predictions(rows, expected):
    """Compares the columns that `expected` has: format 1 lacks `unknown`."""
    expected = np.array(expected)
    actual = np.array(list(rows))[:, : expected.shape[1]]
    assert actual[:, :2].tolist() == expected[:, :2].tolist()
    np.testing.assert_allclose(actual[1:, 2:].astype(float), expected[1:, 2:].astype(float), atol=2e-4)


def list_package_names(pickled):
    strings = {argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)}
    return {text for text in strings if text.startswith(("pda_fast", "timm"))}


@pytest.mark.parametrize(
    "run",
    [
        "599c3c7/default",
        "599c3c7/san",
        "8e8954e/default",
        "8e8954e/san",
        "8e8954e/labelled",
        "8e8954e/signals",
    ],
)
def test_released_model_reproduces_its_predictions(tmp_path, run):
    directory = RELEASED.parent / run
    target = directory.parent / ("signal_target.npz" if directory.name == "signals" else "target.npz")
    expected = read_csv(directory / "predictions.csv")
    save_model(pda_fast.load(directory).model, tmp_path / "model.safetensors")  # In the current format.
    for path in (directory, tmp_path):
        assert_same_predictions(predict(path, target, PredictOptions(device="cpu")), expected)


@pytest.mark.parametrize("commit", ["599c3c7", "8e8954e"])
def test_released_estimator_pickle_predicts_and_repickles_without_classes(commit):
    directory = RELEASED.with_name(commit)
    target = np.load(directory / "target.npz")["features"]
    stored = pickle.loads((directory / "objects.pkl").read_bytes())
    repickled = pickle.dumps(stored["estimator"])
    assert list_package_names(repickled) == {"pda_fast.estimator"}
    for adapter in (stored["estimator"], pickle.loads(repickled)):
        np.testing.assert_allclose(adapter.predict_proba(target), stored["probabilities"], atol=1e-5)
        assert adapter.predict_unknown(target).shape == (len(target),)
        assert clone(adapter).get_params() == adapter.get_params()


def test_format_2_classifier_state_dict_loads():
    directory = RELEASED.with_name("8e8954e") / "labelled"
    stored = {f"model.{name}": tensor for name, tensor in load_file(directory / "model.safetensors").items()}
    classifier = pda_fast.load(directory)
    expected = copy.deepcopy(classifier.state_dict())
    for tensor in classifier.state_dict().values():
        tensor.zero_()
    classifier.load_state_dict(stored)
    torch.testing.assert_close(classifier.state_dict(), expected, rtol=0, atol=0)


def test_format_1_classifier_pickle_predicts_and_repickles_without_classes():
    stored = pickle.loads((DERIVED / "loaded_default.pkl").read_bytes())
    repickled = pickle.dumps(stored)
    assert list_package_names(repickled) == {"pda_fast.inference.classifier"}
    expected = [float(row[2]) for row in read_csv(RELEASED / "default/predictions.csv")[1:]]
    for classifier in (stored, pickle.loads(repickled), copy.deepcopy(stored)):
        assert classifier(torch.tensor(TARGET).float()).amax(1).tolist() == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("kind", ["frozen", "tuned"])
def test_format_1_image_model_opens_from_file_and_pickle(tmp_path, kind):
    stored = pickle.loads(lzma.decompress((DERIVED / "images.pkl.xz").read_bytes()))[kind]
    (tmp_path / "model.safetensors").write_bytes(stored["file"])
    repickled = pickle.loads(pickle.dumps(stored["classifier"]))
    for classifier in (stored["classifier"], repickled, pda_fast.load(tmp_path)):
        outputs = classifier.answer(stored["inputs"])[:2]
        torch.testing.assert_close(tuple(outputs), stored["outputs"], atol=1e-4, rtol=0)
        assert classifier.model.backbone.preprocessing.side == 37
        assert classifier.model.backbone.preprocessing.decoder_version == 1


def test_pickle_preserves_dtype_and_options():
    classifier = pda_fast.load(RELEASED / "san", all_classes=True).double().requires_grad_(False)
    repickled = pickle.loads(pickle.dumps(classifier))
    rows = torch.tensor(TARGET).double()
    assert torch.equal(repickled(rows), classifier(rows))
    assert not repickled(rows).requires_grad


def test_load_imports_neither_trainer_nor_kernels():
    code = f"import sys, pda_fast; pda_fast.load({str(RELEASED / 'default')!r}); print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=RELEASED.parents[2], capture_output=True, check=True
    )
    packages = {
        name.split(".")[1] for name in process.stdout.decode().split() if name.startswith("pda_fast.")
    }
    assert "inference" in packages
    assert not packages & {"training", "methods", "loss", "ops", "selective_sgd", "_cpu", "_cuda"}
