"""The scikit-learn estimator, alone and in a Pipeline. The target holds 3 of 8 classes, and is shifted."""

import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pda_fast import PartialAdapter

rng = np.random.default_rng(0)
centers = rng.normal(size=(8, 20))
units = 10.0 ** rng.integers(-3, 4, 20)
y = rng.integers(8, size=800)
y_target = rng.integers(3, size=300)
X = (centers[y] + 0.6 * rng.normal(size=(800, 20))) * units
X_target = (centers[y_target] + 0.6 * rng.normal(size=(300, 20)) + 0.4 * rng.normal(size=20)) * units

adapter = PartialAdapter(steps=300).fit(X, y, X_target=X_target)
print("Classes found:", adapter.shared_classes_, "Accuracy:", adapter.score(X_target, y_target))

# A scaler would skip X_target, so a Pipeline takes both domains stacked. The target's y is ignored.
pipeline = make_pipeline(StandardScaler(), PartialAdapter(steps=300))
sample_domain = np.repeat([1, -1], [len(X), len(X_target)])
pipeline.fit(
    np.vstack([X, X_target]), np.append(y, [-1] * len(X_target)), partialadapter__sample_domain=sample_domain
)
print("In a Pipeline:", pipeline[-1].shared_classes_)
