"""`PartialAdapter` among scikit-learn's and skada's tools."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.utils.estimator_checks import check_estimator

from pda_fast import PartialAdapter
from pda_fast.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_blobs(classes, seed):
    y = np.arange(classes).repeat(15)
    centers = 3 * np.random.default_rng(1).normal(size=(8, 12))
    return centers[y] + np.random.default_rng(seed).normal(size=(len(y), 12)), y


(X, Y), (X_TARGET, Y_TARGET) = make_blobs(4, 2), make_blobs(2, 3)


def test_passes_scikit_learn_estimator_checks():
    results = check_estimator(PartialAdapter(steps=30, learning_rate=0.1), on_fail=None, on_skip=None)
    assert {
        result["check_name"]: result["exception"] for result in results if result["status"] == "failed"
    } == {}
    assert len(results) > 40


@pytest.mark.parametrize("make_state", [np.random.RandomState, np.random.default_rng, np.int64])
def test_random_state_determines_result(make_state):
    def fit_and_predict(state):
        return PartialAdapter(steps=5, refine=False, random_state=state).fit(X, Y, X_TARGET).predict_proba(X)

    assert np.array_equal(fit_and_predict(make_state(3)), fit_and_predict(make_state(3)))
    assert not np.array_equal(fit_and_predict(make_state(3)), fit_and_predict(make_state(4)))
    assert not np.array_equal(fit_and_predict(None), fit_and_predict(None))


def test_sparse_input_matches_dense():
    dense = PartialAdapter(steps=20).fit(X, Y, X_TARGET).predict_proba(X_TARGET)
    adapter = PartialAdapter(steps=20).fit(sparse.csc_matrix(X), Y, sparse.coo_array(X_TARGET))
    assert np.array_equal(adapter.predict_proba(sparse.csr_array(X_TARGET)), dense)
    with pytest.raises(ValueError, match="X unpacks to 373 GiB"):
        adapter.fit(sparse.csr_array((10**5, 10**6)), np.arange(10**5) % 2)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"batch_size": 1}, "^`batch_size` must be at least 2"),
        ({"random_state": -1}, "^`random_state` must be at least 0"),
        ({"steps": 2.5}, "^`steps` must be a whole number"),
        ({"steps": 20, "learning_rate": 1e12}, "lower `learning_rate`"),
    ],
)
def test_errors_name_estimator_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        PartialAdapter(**parameters).fit(X, Y, X_TARGET)


def test_fit_without_target_is_plain_classifier():
    plain, labelled = (
        PartialAdapter(steps=50).fit(X, Y, **keywords) for keywords in ({}, {"sample_domain": np.ones(60)})
    )
    assert np.array_equal(plain.predict_proba(X), labelled.predict_proba(X))
    assert (plain.score(X, Y), plain.warnings_, len(plain.to_label_)) == (1, {}, 0)
    with pytest.raises(ValueError, match="must be negative"):
        plain.fit(X, Y, sample_domain=Y % 2)


def test_warnings_are_raised_and_stored_with_estimator_names():
    rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="to_label_") as raised:
        adapter = PartialAdapter(steps=20).fit(rng.normal(size=X.shape), Y, rng.normal(size=X.shape))
    assert [str(warning.message) for warning in raised] == list(adapter.warnings_.values())
    assert not any("--" in message or ".csv" in message for message in adapter.warnings_.values())


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_grid_search_works_with_skada_scorers(in_pipeline):
    with sklearn.config_context(enable_metadata_routing=True):
        skada = pytest.importorskip("skada")
        from skada import metrics

        names = "PredictionEntropyScorer SoftNeighborhoodDensity ImportanceWeightedScorer CircularValidation"
        scorers = {name: getattr(metrics, name)() for name in names.split()}
        scorers |= {"mix": metrics.MixValScorer(ice_type="intra"), "supervised": metrics.SupervisedScorer()}
        adapter, prefix = PartialAdapter("san", steps=10), ""
        if in_pipeline:
            adapter, prefix = skada.make_da_pipeline(adapter), "partialadapter__"
        grid = {f"{prefix}method_options": [{"entropy_weight": weight} for weight in np.array([0.1, 0.2])]}
        split = ShuffleSplit(1, test_size=0.4, random_state=0)
        search = GridSearchCV(
            adapter, grid, scoring=scorers, refit="supervised", cv=split, error_score="raise"
        )
        search.fit(
            np.vstack([X, X_TARGET]),
            np.append(Y, [-1] * len(Y_TARGET)),
            sample_domain=np.repeat([1, -2], [len(Y), len(Y_TARGET)]),
            target_labels=np.append(Y, Y_TARGET),
        )
        assert np.isfinite([search.cv_results_[f"mean_test_{name}"] for name in scorers]).all()
        assert np.mean(search.predict(X_TARGET) == Y_TARGET) > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_every_method_fits_image_arrays(method):
    source, target = (rows.repeat(3, axis=1).reshape(-1, 1, 6, 6) for rows in (X, X_TARGET))
    adapter = PartialAdapter(method, steps=3, batch_size=4, refine=False).fit(source, Y, target)
    assert adapter.predict_proba(target).sum(1) == pytest.approx(np.ones(len(target)), abs=1e-5)


@pytest.mark.parametrize("index", [np.arange(30)[::-1], [f"item {row}" for row in range(30)]])
def test_known_labels_series_aligns_on_index(index):
    source = pd.DataFrame(X)
    target = pd.DataFrame(X_TARGET, index=index)
    column = pd.Series(np.nan, index=index)
    column.iloc[[2, 20]] = 3, 7
    adapter = PartialAdapter(steps=5, refine=False)
    stacked = {"X": pd.concat([source, target]), "y": np.append(Y, Y_TARGET)}
    stacked["sample_domain"] = np.repeat([1, -1], [len(X), len(target)])
    for domains in ({"X": source, "y": Y, "X_target": target}, stacked):
        for known_labels in (column, column.dropna().iloc[::-1]):
            adapter.fit(**domains, known_labels=known_labels)
            assert adapter.predict(target)[[2, 20]].tolist() == [3, 7]
            assert adapter.classes_.dtype == Y.dtype


@pytest.mark.parametrize(
    ("index", "message"), [([99], "which 0 rows"), ([1], "which 2 rows"), ([0, 0], "0 more than once")]
)
def test_known_labels_series_with_ambiguous_index_is_rejected(index, message):
    target = pd.DataFrame(X_TARGET, index=[0, 1, *range(1, 29)])
    with pytest.raises(ValueError, match=message):
        PartialAdapter().fit(pd.DataFrame(X), Y, target, known_labels=pd.Series(1, index=index))
