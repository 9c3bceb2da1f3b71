"""The refinement's components, against reference implementations."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.tree import ExtraTreeClassifier
from torch.nn.functional import linear, normalize

from pda_fast.refinement.forest import MAX_DEPTH, fit_forest
from pda_fast.refinement.outliers import OutlierDetector
from pda_fast.refinement.shift import AnomalyScores
from pda_fast.refinement.source_statistics import REGRESSION_PENALTY, fit_regression, select_validation_rows


def make_rows(row_count, seed, width=6):
    labels = torch.arange(row_count) % 3
    noise = torch.randn(row_count, width, generator=torch.Generator().manual_seed(seed))
    return noise + 2 * torch.eye(3, width)[labels], labels


def test_forest_votes_match_scikit_learn():
    features, labels = make_rows(200, 0)
    queries = torch.cat([features, make_rows(200, 1)[0]])
    votes = fit_forest(features, labels, [torch.ones(200)] * 3)(queries)
    for index in range(3):
        tree = ExtraTreeClassifier(max_depth=MAX_DEPTH, random_state=index).fit(features, labels)
        assert votes[:, index].tolist() == tree.predict(queries).tolist()


def test_votes_of_impure_leaf_match_class_frequencies():
    forest = fit_forest(torch.zeros(4, 2), torch.tensor([0, 1, 1, 1]), [torch.ones(4)] * 8)
    assert forest(torch.zeros(1, 2))[0].bincount().tolist() == [2, 6]


def test_regression_matches_scikit_learn():
    points, labels = make_rows(600, 0)
    points = points / 3
    coefficients = fit_regression(points, labels, torch.ones(600), 3)
    expected = LogisticRegression(C=1 / (600 * REGRESSION_PENALTY)).fit(points, labels).predict_proba(points)
    actual = linear(points, coefficients[:, :-1], coefficients[:, -1]).softmax(1)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_validation_rows_leave_three_quarters_of_each_class():
    labels = torch.tensor([0] * 3 + [1] * 4 + [2] * 17)
    assert labels[select_validation_rows(labels, 100)].bincount().tolist() == [0, 1, 4]


@pytest.mark.parametrize(("offset", "is_shifted"), [(0, False), (3, True)])
def test_shift_excess_ignores_missing_classes(offset, is_shifted):
    source, _ = make_rows(900, 0, width=20)
    target, labels = make_rows(900, 1, width=20)
    target[:, -1] += 2 * offset
    scores = AnomalyScores.from_directions(normalize(source), normalize(target[labels == 0]))
    assert (scores.compute_shift_excess() > 0.05) == is_shifted


def test_outlier_detector_flags_signals_but_not_a_large_class():
    signals = torch.randn(90, 2, 16, generator=torch.Generator().manual_seed(0))
    labels = (torch.arange(90) < 5).long()
    signals[labels == 1] *= 100
    detector = OutlierDetector.from_rows(signals, labels)
    assert not detector(signals).any()
    assert detector(torch.tensor([-9999.0, 0, torch.nan])[:, None, None].expand(3, 2, 16)).all()
