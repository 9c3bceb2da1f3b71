import numpy as np
import pytest
import torch
import torch.distributed as dist

from pda_fast import ClassWeights
from tests.gloo import run_on_ranks

PROBS = torch.tensor([[0.7, 0.2, 0.1], [0.5, 0.5, 0.0], [0.6, 0.2, 0.2], [0.2, 0.7, 0.1]])


def test_weights_are_uniform_before_first_row():
    weights = ClassWeights(3)
    weights.update(PROBS[:0])
    assert weights().tolist() == weights.binary().tolist() == [1, 1, 1]


def test_refresh_replaces_mean_with_row_average():
    weights = ClassWeights(3)
    weights.update(torch.eye(3)[2:])
    weights.refresh(iter([PROBS[:1], PROBS[1:]]))
    assert weights.mean.tolist() == pytest.approx([0.5, 0.4, 0.1])
    assert weights().tolist() == pytest.approx([1, 0.8, 0.2])


def test_update_decays_earlier_rows_without_initialization_bias():
    weights = ClassWeights(2, momentum=0.5)
    weights.update(torch.tensor([[1.0, 0.0], [1.0, 0.0]]))
    assert weights.mean.tolist() == [1, 0]
    weights.update(torch.tensor([[0.0, 1.0]] * 3, requires_grad=True))
    assert weights.mean.tolist() == [0.25, 0.75]
    assert not weights().requires_grad


def test_loaded_state_resumes_exactly():
    first = ClassWeights(3)
    second = ClassWeights(3)
    first.update(PROBS[:3])
    second.load_state_dict(first.state_dict())
    first.update(PROBS[3:])
    second.update(PROBS[3:])
    assert torch.equal(first.mean, second.mean)


@pytest.mark.parametrize("seed", range(20))
def test_binary_uses_otsu_threshold(seed):
    gamma = np.random.default_rng(seed).dirichlet(np.full(2 + 3 * seed, 0.5))

    def compute_between_variance(threshold):
        sides = gamma[gamma < threshold], gamma[gamma >= threshold]
        return sum(len(side) / len(gamma) * (side.mean() - gamma.mean()) ** 2 for side in sides)

    weights = ClassWeights(len(gamma))
    weights.refresh(torch.tensor(gamma)[None])
    assert (
        weights.binary().tolist() == (gamma >= max(np.sort(gamma)[1:], key=compute_between_variance)).tolist()
    )


def test_wrong_column_count_raises():
    with pytest.raises(ValueError, match="num_classes is 5"):
        ClassWeights(5).update(PROBS)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_batch_leaves_state_unchanged(value):
    actual = ClassWeights(3)
    expected = ClassWeights(3)
    non_finite = PROBS.clone()
    non_finite[1, 2] = value
    for weights, extra in ((actual, [non_finite]), (expected, [])):
        weights.refresh([PROBS[:1], *extra, PROBS[3:]])
        for batch in extra:
            weights.update(batch)
            weights.refresh(batch)
        weights.update(PROBS[1:3])
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_log_probabilities_raise_and_leave_state_unchanged():
    weights = ClassWeights(3)
    for update_method in (weights.update, weights.refresh):
        with pytest.raises(ValueError, match="log-probabilities"):
            update_method(PROBS.log())
    assert weights().tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_parent_dtype_conversion_preserves_precision(dtype):
    converted = ClassWeights(3, momentum=0.999)
    baseline = ClassWeights(3, momentum=0.999)
    for step in range(600):
        for weights in (converted, baseline):
            weights.update(PROBS[step // 200 :])
        if step == 0:
            torch.nn.Sequential(converted).to(dtype)
    assert converted.mean.tolist() == pytest.approx(baseline.mean.tolist(), rel=1e-4)


def test_construction_on_meta_device():
    with torch.device("meta"):
        from_context = ClassWeights(3)
    for weights in (from_context, ClassWeights(3, device="meta")):
        assert weights.to_empty(device="cpu")().tolist() == [1, 1, 1]
        weights.update(PROBS)
        assert weights.mean.tolist() == pytest.approx([0.5, 0.4, 0.1])


def test_feature_map_positions_count_as_rows():
    weights = ClassWeights(3)
    weights.update(PROBS.view(2, 2, 3).mT)
    assert [*weights.mean.tolist(), weights.effective_rows] == pytest.approx([0.5, 0.4, 0.1, 4])


def test_gain_equals_effective_class_count():
    weights = ClassWeights(1000)
    assert weights.gain(36) == 36
    weights.refresh(torch.eye(1000)[:7])
    assert weights.gain(36).item() == pytest.approx(7)


def test_draw_follows_class_weights_regardless_of_class_size():
    weights = ClassWeights(4)
    labels = torch.tensor([2, 0, 1, 1, 1, 1, 2])  # The last class has no row.
    weights.refresh(torch.tensor([[0.8, 0.2, 0, 0]]))
    class_probs = 0.7 * weights.mean[:3] + 0.3 / 4
    expected = (class_probs / class_probs.sum() / labels.bincount())[labels]
    drawn = weights.draw(labels, 200_000, torch.Generator().manual_seed(0))
    assert (drawn.bincount() / 200_000).tolist() == pytest.approx(expected.tolist(), rel=0.04)
    with pytest.raises(ValueError, match="between 0 and 3"):
        weights.draw(labels + 2, 1)


def test_sampler_follows_updated_gamma():
    weights = ClassWeights(100)
    labels = torch.arange(1000) % 100
    loader = torch.utils.data.DataLoader(labels, batch_sampler=weights.sampler(labels, 300))
    assert len(loader) == 4
    for step, batch in enumerate(loader):
        assert step == 0 or (batch == step).float().mean() > 0.5
        weights.refresh(torch.eye(100)[step + 1, None])


def refresh_on_each_rank():
    weights = ClassWeights(3)
    weights.refresh([PROBS[:1], PROBS[1:], PROBS[:0]][dist.get_rank()])
    assert weights.mean.tolist() == pytest.approx([0.5, 0.4, 0.1])


def test_refresh_reduces_over_ranks_with_empty_batch(tmp_path):
    run_on_ranks(refresh_on_each_rank, 3, tmp_path)


def test_draw_detects_in_place_label_changes():
    gamma = ClassWeights(2)
    labels = torch.tensor([0] * 99 + [1])
    assert (gamma.draw(labels, 1000) == 99).sum() > 400
    labels[[0, 99]] = torch.tensor([1, 0])
    assert (gamma.draw(labels, 1000) == 0).sum() > 400
