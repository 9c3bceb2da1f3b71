"""Baselines: logistic regression, extra trees, and skada's adaptations in front of the regression."""

import warnings
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import skada
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.adaptation.problem import LabeledRows

ANNOTATION_WEIGHT = 10
# The methods use skada's defaults, except `n_components`, whose default keeps all components.
SKADA_METHODS: dict[str, Callable] = {
    "CORAL": skada.CORAL,
    "SubspaceAlignment": lambda classifier: skada.SubspaceAlignment(classifier, n_components=16),
    "OTMapping": skada.OTMapping,
}


@lru_cache(maxsize=2)  # Consecutive problems share a source.
def fit_regression(source: LabeledRows, annotated: LabeledRows | None = None) -> Pipeline:
    """Returns a logistic regression on standardized columns, also fitted to any `annotated` target rows."""
    scaler = StandardScaler().fit(source.features)
    training_sets = [source, annotated] if annotated else [source]
    features = np.concatenate([training_set.features for training_set in training_sets])
    labels = np.concatenate([training_set.labels for training_set in training_sets])
    weights = np.where(np.arange(len(labels)) < len(source.labels), 1, ANNOTATION_WEIGHT)
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(max_iter=300).fit(scaler.transform(features), labels, weights)
    return make_pipeline(scaler, model)


@lru_cache(maxsize=1)
def fit_extra_trees(source: LabeledRows) -> ExtraTreesClassifier:
    return ExtraTreesClassifier(150, random_state=0).fit(source.features, source.labels)


def predict_with_skada(method: str, source: LabeledRows, target: np.ndarray) -> np.ndarray:
    rows = StandardScaler().fit(source.features).transform(np.concatenate([source.features, target]))
    labels = np.concatenate([source.labels, np.full(len(target), -1)])
    domains = np.where(labels < 0, -1, 1)
    with warnings.catch_warnings(action="ignore"):
        model = SKADA_METHODS[method](LogisticRegression(max_iter=300))
        model.fit(rows, labels, sample_domain=domains)
        return model.predict(rows[domains < 0], sample_domain=domains[domains < 0])
