"""Without a shift, the default keeps what a plain classifier gets right, and raises no false alarms."""

import warnings

import numpy as np
import pytest
from sklearn.datasets import load_iris, make_moons

from pda_fast import PartialAdapter
from pda_fast.models.serialization import serialize_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def fit_adapter(source, labels, target):
    return PartialAdapter(device="cpu").fit(source, labels, target)


def test_rare_class_keeps_its_rows():
    labels = np.repeat([0, 1], [980, 20])
    source, target = np.random.default_rng(0).normal(size=(2, 1000, 50))
    source[labels == 1, 0] += 10
    target[labels == 1, 0] += 10
    adapter = fit_adapter(source, labels, target)
    assert adapter.predict(target).tolist() == labels.tolist()
    assert adapter.shared_classes_.tolist() == [0, 1]


def test_curved_classes_are_correct_in_the_target_and_in_later_rows():
    source, target, later = (make_moons(400, noise=0.1, random_state=seed) for seed in range(3))
    adapter = fit_adapter(*source, target[0])
    assert adapter.score(*target) > 0.98
    with warnings.catch_warnings(action="error"):
        assert adapter.score(*later) > 0.98
        adapter.predict(later[0])
    assert adapter.predict_unknown(later[0]).mean() <= 0.02


def test_multimodal_classes_are_correct():
    rng = np.random.default_rng(0)
    centers = 4 * np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]])
    modes = np.arange(400) % 4
    source, target = centers[modes] + rng.normal(size=(2, 400, 2))
    assert fit_adapter(source, modes % 2, target).score(target, modes % 2) > 0.98


def test_source_as_target_has_no_unknown_rows():
    features, labels = load_iris(return_X_y=True)
    assert not fit_adapter(features, labels, features).predict_unknown(features).any()


def test_overlapping_classes_are_shared_and_calibrated():
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 6
    source, target = 0.4 * rng.normal(size=(6, 10))[labels] + rng.normal(size=(2, 900, 10))
    adapter = fit_adapter(source, labels, target)
    assert adapter.shared_classes_.tolist() == list(range(6))
    assert adapter.predict_proba(target).max(1).mean() == pytest.approx(
        adapter.score(target, labels), abs=0.06
    )
    assert adapter.predict_unknown(target).mean() <= 0.02


def test_zero_rows_of_sparse_table_are_not_outliers():
    rates = np.full((3, 12), 0.15)
    rates[0, :6] = 0.9
    rates[1, 6:] = 0.9
    labels = np.arange(600) % 3
    source, target = np.random.default_rng(0).random((2, 600, 12)) < rates[labels]
    adapter = fit_adapter(source, labels, target)
    assert set(adapter.predict(target[~target.any(1)])) == {2}
    assert "wild_rows" not in adapter.warnings_


def test_class_balanced_source_sample_keeps_the_source_prior(monkeypatch):
    monkeypatch.setattr("pda_fast.training.finalization.MIN_SOURCE_ROWS", 400)
    labels = (np.arange(2000) % 10 == 0).astype(int)
    source, target = np.random.default_rng(0).normal(size=(2, 2000, 3)) + 0.5 * labels[:, None]
    assert fit_adapter(source, labels, target[:500]).score(target[:500], labels[:500]) > 0.88


def test_model_of_wide_rows_is_linear_in_the_input():
    rng = np.random.default_rng(0)
    labels = np.arange(24) % 3
    source = (rng.normal(size=(3, 5000))[labels] + rng.normal(size=(24, 5000))).astype(np.float32)
    tensors, _ = serialize_model(fit_adapter(source, labels, source[:10]).model_)
    assert sum(tensor.nbytes for tensor in tensors.values()) < 8 * source.nbytes
