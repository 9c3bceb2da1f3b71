"""Shared classes and the drift warning of `Predictions`."""

from dataclasses import replace

import numpy as np

from pda_fast.inference.predictions import Predictions


def make_predictions(*groups, calibrated=True):
    """Each group is the row count and the confidence of one class."""
    counts, confidences = zip(*groups, strict=True)
    predicted = np.arange(len(groups)).repeat(counts)
    all_false = np.zeros(sum(counts), bool)
    columns = predicted, np.repeat(confidences, counts), np.zeros(len(all_false)), all_false, all_false
    return Predictions(
        "abcd"[: len(groups)], *columns, np.array(counts) / len(all_false), calibrated=calibrated
    )


def test_rare_class_is_shared_only_with_high_confidence():
    predictions = make_predictions((100, 0.55), (90, 0.55), (8, 0.55), (2, 0.95))
    assert predictions.get_shared_classes() == ["a", "b", "d"]
    assert predictions.get_uncertain_classes() == ["a", "b", "c"]
    assert make_predictions((1000, 0.9), (3, 0.9), (9, 0.4)).get_shared_classes() == ["a", "b"]


def test_frequent_class_of_low_confidence_is_shared_but_uncertain():
    predictions = make_predictions((100, 0.95), (30, 0.3), (1, 0.9))
    assert predictions.get_shared_classes() == ["a", "b"]
    assert predictions.get_uncertain_classes() == ["b"]


def test_outliers_add_no_shared_class():
    predictions = make_predictions((50, 0.9), (50, 0.502))
    assert replace(predictions, unknown=predictions.predicted == 1).get_shared_classes() == ["a"]


def test_largest_class_is_always_shared():
    assert make_predictions((0, 0.2), (5, 0.2)).get_shared_classes() == ["b"]


def test_uncalibrated_shared_classes_depend_on_counts_only():
    assert make_predictions((50, 1), (3, 1), (20, 1), (0, 1), calibrated=False).get_shared_classes() == [
        "a",
        "c",
    ]
    assert make_predictions((0, 1), (1, 1), calibrated=False).get_shared_classes() == ["b"]


def test_drift_warning_requires_many_unfamiliar_rows():
    batch = make_predictions((100, 0.9))
    assert replace(batch, unfamiliar=np.arange(100) < 10).get_drift_warning() is None
    assert "Adapt again" in replace(batch, unfamiliar=np.arange(100) < 80).get_drift_warning()
    assert replace(batch, unfamiliar=np.ones(1, bool)).get_drift_warning() is None
