"""The default method's documented behavior, tested through the estimator."""

import json
import warnings

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pda_fast import PartialAdapter
from pda_fast.models.network import Network
from pda_fast.models.serialization import deserialize_model, serialize_model
from pda_fast.refinement.label_propagation import SELF_WEIGHT, KnnGraph, find_neighbors
from pda_fast.training.config import TrainingConfig
from pda_fast.training.finalization import draw_samples
from pda_fast.training.task import build_task

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CENTERS = np.random.default_rng(0).normal(size=(12, 32))
SHIFT = 0.6 * np.random.default_rng(1).normal(size=32)


def make_rows(classes, seed, rows_per_class=40, noise=0.8):
    y = np.repeat(classes, rows_per_class)
    return CENTERS[y] + noise * np.random.default_rng(seed).normal(size=(len(y), 32)), y


def make_shifted_rows(classes, seed=3, **options):
    X, y = make_rows(classes, seed, **options)
    return X + SHIFT, y


X, Y = make_rows(range(10), 2)
TARGET, TARGET_LABELS = make_shifted_rows(range(4))


def fit_adapter(target=TARGET, source=X, y=Y, **options):
    return PartialAdapter(device="cpu").fit(source, y, target, **options)


@pytest.fixture(scope="module")
def adapter():
    return fit_adapter()


def test_easy_target_has_high_confidence_and_no_warnings(adapter):
    assert adapter.score(TARGET, TARGET_LABELS) == 1
    assert adapter.predict_proba(TARGET).max(1).mean() > 0.9
    assert adapter.shared_classes_.tolist() == [0, 1, 2, 3]
    assert adapter.warnings_ == {}
    assert not adapter.predict_unknown(TARGET).any()


def test_refinement_outperforms_source_only_under_large_shift():
    target, target_labels = make_shifted_rows(range(5), noise=1.3)
    target += 1.5 * SHIFT
    network = PartialAdapter("source_only", steps=100, device="cpu").fit(X, Y, target)
    assert fit_adapter(target).score(target, target_labels) > network.score(target, target_labels) + 0.05


@pytest.mark.parametrize(("seed", "warning"), [(4, "disagreement"), (5, "low_confidence")])
def test_noise_target_raises_warning(seed, warning):
    noise = np.random.default_rng(seed).normal(size=TARGET.shape)
    adapter = fit_adapter(noise)
    assert warning in adapter.warnings_
    assert np.mean(adapter.predict_proba(noise).max(1) > 0.9) < 0.05


@pytest.mark.parametrize("distort", [lambda x: x * np.geomspace(1e-6, 1e6, 32), lambda x: np.exp(3 * x)])
def test_accuracy_is_robust_to_column_scale_and_skew(distort):
    assert fit_adapter(distort(TARGET), distort(X)).score(distort(TARGET), TARGET_LABELS) > 0.9


@pytest.mark.parametrize("value", [-9999, 0, 1e30])
@pytest.mark.parametrize("domain", ["source", "target"])
def test_outlier_rows_are_flagged_and_do_not_affect_other_rows(adapter, value, domain):
    outliers = np.full((5, 32), value)
    if domain == "source":
        contaminated = fit_adapter(TARGET, np.r_[X, outliers], np.r_[Y, range(5)])
    else:
        contaminated = fit_adapter(np.r_[TARGET, outliers])
        assert "wild_rows" in contaminated.warnings_
        assert contaminated.to_label_.max() < len(TARGET)
    assert contaminated.score(TARGET, TARGET_LABELS) == 1
    assert (
        contaminated.predict_proba(TARGET).max(1).mean() > adapter.predict_proba(TARGET).max(1).mean() - 0.02
    )
    assert contaminated.predict_proba(outliers).max() < 0.2
    assert contaminated.predict_unknown(outliers).all()


def test_all_zero_class_is_not_outlier():
    source, target = np.r_[X, np.zeros((40, 32))], np.r_[TARGET, np.zeros((40, 32))]
    adapter = fit_adapter(target, source, np.r_[Y, [10] * 40])
    assert set(adapter.predict(target[-40:])) == {10}
    assert "wild_rows" not in adapter.warnings_


def test_new_class_is_flagged_unknown_until_annotated():
    target, target_labels = make_shifted_rows([0, 1, 2, 11])
    adapter = fit_adapter(target)
    flags = adapter.predict_unknown(target)
    assert flags.dtype == bool
    assert flags[target_labels == 11].mean() > 0.9
    assert flags[target_labels != 11].mean() < 0.05
    assert adapter.predict_proba(target[flags]).max() < 0.9
    adapter = fit_adapter(target, known_labels={row: target_labels[row] for row in adapter.to_label_[:8]})
    assert adapter.score(target, target_labels) > 0.98
    assert adapter.predict_unknown(target).mean() < 0.05


def test_first_rows_to_annotate_cover_every_class(adapter):
    assert set(TARGET_LABELS[adapter.to_label_[:5]]) == set(TARGET_LABELS)
    assert len(set(adapter.to_label_)) == len(adapter.to_label_) == 100


def test_annotations_correct_swapped_classes(adapter):
    target_labels = np.array([1, 0, 2, 7])[TARGET_LABELS]
    assert (
        fit_adapter(known_labels={row: target_labels[row] for row in adapter.to_label_[:12]}).score(
            TARGET, target_labels
        )
        > 0.95
    )


def test_single_class_annotations_preserve_accuracy_on_noisy_target():
    assert fit_adapter(known_labels=dict.fromkeys(range(10), 0)).score(TARGET, TARGET_LABELS) == 1


@pytest.mark.parametrize(("rows_per_class", "annotation_count"), [(4, 1), (4, 2), (10, 5), (40, 1), (40, 10)])
def test_single_class_annotations_preserve_accuracy(rows_per_class, annotation_count):
    target, target_labels = make_shifted_rows(range(3), rows_per_class=rows_per_class, noise=0.5)
    assert (
        fit_adapter(target, known_labels=dict.fromkeys(range(annotation_count), 0)).score(
            target, target_labels
        )
        == 1
    )


def test_wrong_annotation_is_kept_but_does_not_propagate(adapter):
    annotations = {row: TARGET_LABELS[row] for row in adapter.to_label_[:20]} | {adapter.to_label_[19]: 9}
    labels = fit_adapter(known_labels=annotations).predict(TARGET)
    assert labels[list(annotations)].tolist() == list(annotations.values())
    assert np.mean(labels == TARGET_LABELS) > 0.9


def test_prediction_is_independent_of_batch(adapter):
    batch = np.r_[TARGET[::40], X[::40]]
    single_row_probs = np.concatenate([adapter.predict_proba(row[None]) for row in batch])
    np.testing.assert_allclose(single_row_probs, adapter.predict_proba(batch), atol=1e-3)


def test_class_absent_from_target_is_predicted_later(adapter):
    assert adapter.score(*make_shifted_rows([7, 8])) > 0.9


def test_predict_warns_only_on_drifted_batch(adapter):
    with warnings.catch_warnings(action="error"):
        adapter.predict(make_shifted_rows(range(4), seed=5)[0])
    with pytest.warns(UserWarning, match="Adapt again"):
        adapter.predict(TARGET - 3 * SHIFT)


@pytest.mark.parametrize("target", [TARGET[:1], TARGET[:2], TARGET[[0] * 50], np.zeros((9, 32))])
def test_degenerate_targets_give_probabilities(target):
    np.testing.assert_allclose(fit_adapter(target).predict_proba(target).sum(1), 1, atol=1e-5)


def test_serialized_model_stores_inference_constants(adapter):
    tensors, description = serialize_model(adapter.model_)
    description, batch = json.loads(json.dumps(description)), torch.tensor(np.r_[TARGET, X]).float()
    expected = adapter.model_(batch)[0]
    assert torch.equal(deserialize_model(tensors, description)(batch)[0], expected)
    description["refiner"]["config"]["max_ood_confidence"] /= 2
    assert not torch.equal(deserialize_model(tensors, description)(batch)[0], expected)


def test_no_tensor_has_shape_all_rows_by_classes(monkeypatch):
    class MaxRowsRecorder(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.ndim == 2 and tensor.shape[1] == 10:
                    self.rows = max(self.rows, len(tensor))
            return result

    monkeypatch.setattr("pda_fast.training.finalization.MAX_TARGET_ROWS", 200)
    monkeypatch.setattr("pda_fast.training.loop.ROWS_PER_BLOCK", 512)
    monkeypatch.setattr("pda_fast.training.loop.MAX_OBSERVED_PROBABILITIES", 5000)
    target, target_labels = make_shifted_rows(range(4), rows_per_class=1000)
    with MaxRowsRecorder() as recorder:
        adapter = PartialAdapter(device="cpu").fit(X, Y, target)
    assert 200 <= recorder.rows <= 1024
    assert adapter.score(target, target_labels) > 0.99


def test_blockwise_neighbors_match_dense_topk():
    points = torch.nn.functional.normalize(torch.randn(2100, 8, generator=torch.Generator().manual_seed(0)))
    torch.testing.assert_close(find_neighbors(points, points, 5)[1], (points @ points.T).topk(5).indices)


def test_propagation_converges_to_linear_solution():
    generator = torch.Generator().manual_seed(0)
    graph = KnnGraph.from_directions(
        torch.nn.functional.normalize(torch.randn(50, 4, generator=generator)), 5, 200
    )
    values = torch.rand(50, 70, generator=generator)
    adjacency = torch.zeros(50, 50).scatter(1, graph.neighbors, graph.weights)
    expected = torch.linalg.solve((adjacency.sum(1) + SELF_WEIGHT).diag() - adjacency, SELF_WEIGHT * values)
    torch.testing.assert_close(graph.propagate(values), expected)


def test_source_sample_has_enough_rows_per_class():
    y = np.arange(1000).repeat(70)
    source = np.random.default_rng(0).standard_normal((len(y), 4), np.float32)
    task = build_task(list(map(str, range(1000))), source, y, source[:9], TrainingConfig())
    assert draw_samples(Network(4, 1000).eval(), task).source.labels.bincount().min() == 64


def test_outlier_signals_raise_warning_and_add_no_shared_class():
    rng = np.random.default_rng(0)
    labels = np.arange(120) % 4
    phases = rng.uniform(0, 2 * np.pi, (2, 120, 1, 1))
    source, target = np.sin(np.arange(32) * (0.2 + 0.4 * labels[:, None, None]) + phases)
    target = target[labels < 2]
    target[:6] = -9999
    adapter = PartialAdapter(steps=40, device="cpu").fit(source, labels, target)
    assert "wild_rows" in adapter.warnings_
    assert adapter.predict_unknown(target[:6]).all()
    assert adapter.shared_classes_.tolist() == [0, 1]
