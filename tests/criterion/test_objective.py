"""The criterion's value, gradient, inputs and diagnostics."""

import warnings

import pytest
import torch
from torch.nn.functional import cross_entropy

from pda_fast import PartialAdaptationLoss
from pda_fast.criterion.discriminators import Discriminators
from pda_fast.criterion.inputs import normalize_features
from pda_fast.criterion.source_memory import SLOTS_PER_CLASS, SourceMemory
from tests.criterion.helpers import (
    IN_FEATURES,
    NUM_CLASSES,
    Model,
    assert_bitwise_equal,
    create_arguments,
    create_batch,
    create_criterion,
    run_steps,
    train_model,
)


def measure_accuracy(compute_loss, target_class_count=3, shift=1.0):
    options = {"target_class_count": target_class_count, "shift": shift}
    model = train_model(Model(), compute_loss, 100, source_count=24, target_count=24, **options)
    logits = model(*create_batch(1000, target_count=300, **options))[4]
    return (logits.argmax(1) == torch.arange(300) % target_class_count).float().mean()


@pytest.mark.filterwarnings("error")
def test_adaptation_beats_cross_entropy_and_finds_shared_classes():
    criterion = create_criterion(100)
    assert measure_accuracy(lambda _, logits, labels, *target: cross_entropy(logits, labels)) < 0.85
    assert measure_accuracy(criterion) > 0.97
    assert criterion.shared_classes == [0, 1, 2]
    assert criterion.class_weights.tolist() == pytest.approx([1 / 3] * 3 + [0] * 3, abs=0.05)
    assert not list(criterion.parameters())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target_class_count", [1, NUM_CLASSES])
def test_unshifted_target_keeps_its_accuracy(target_class_count):
    criterion = create_criterion(100)
    assert measure_accuracy(criterion, target_class_count, shift=0.0) > 0.99
    assert criterion.shared_classes == list(range(target_class_count))


def test_collapse_warns_once():
    criterion = create_criterion(100)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(100):
            *source, features, logits = create_arguments(step, target_count=48, target_class_count=6)
            criterion(*source, features, logits + (step > 40) * 100 * torch.eye(NUM_CLASSES)[0])
    assert ["collapsed onto 1 class" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(("target_std", "is_aligned"), [(1.0, True), (0.1, False)])
def test_warmup_aligns_means_unless_target_varies_like_one_class(target_std, is_aligned):
    criterion = create_criterion(100)
    source, source_logits, labels, _, logits = create_arguments(0, target_count=64)
    target = (target_std * torch.randn(64, IN_FEATURES) + torch.eye(IN_FEATURES)[0] * 2).requires_grad_()
    loss = criterion(torch.randn_like(source), source_logits, labels, target, logits)
    target_grad, logit_grad = torch.autograd.grad(loss, [target, logits])
    torch.testing.assert_close(loss - criterion.last_stats.adversary, cross_entropy(source_logits, labels))
    assert (target_grad[:, 0].sum() > 0) == is_aligned
    assert not logit_grad.any()


def test_terms_add_up_to_loss_and_cross_entropy_can_be_omitted():
    criterion = create_criterion()
    loss = run_steps(criterion, range(5))[-1][0]
    loss_without_cross_entropy = run_steps(create_criterion(cross_entropy_weight=0), range(5))[-1][0]
    *terms, accuracy = criterion.last_stats
    assert min(terms) > 0
    assert 0 <= accuracy <= 1
    torch.testing.assert_close(sum(terms), loss)
    torch.testing.assert_close(sum(terms[1:]), loss_without_cross_entropy)


def test_discriminators_return_reversed_gradient_of_their_equation():
    torch.manual_seed(0)
    discriminators = Discriminators(IN_FEATURES, NUM_CLASSES, 0.25, "auto")
    source, target = normalize_features(torch.randn(10, IN_FEATURES)).chunk(2)
    batch = (
        source,
        target,
        torch.tensor([0, 3, 3, 5, 1]),
        torch.ones(5, dtype=torch.bool),
        torch.tensor(3.0),
    )
    discriminators.train_step(*batch)  # After it, the classes' weights differ.
    leaf = target.clone().requires_grad_()
    expected_loss = 0
    expected_gradient = 0
    for name, fraction, classes in (("shared", 0.75, 0), ("class_wise", 0.25, batch[2].repeat(2))):
        logits = discriminators.optimizers[name].adversary.logits(torch.cat([source, leaf]))[
            range(10), classes
        ]
        loss = -torch.cat([logits[:5], -logits[5:]]).sigmoid().log().mean()
        correct_prob = (-loss.detach()).exp()
        expected_loss += fraction * loss
        expected_gradient -= fraction * correct_prob / (1 - correct_prob) * torch.autograd.grad(loss, leaf)[0]
    actual_gradient, stats = discriminators.train_step(*batch)
    torch.testing.assert_close((stats[0], actual_gradient), (expected_loss, expected_gradient))


def test_gradient_scales_with_upstream_gradient_and_backward_can_be_delayed():
    expected = run_steps(create_criterion(), range(6))
    criterion = create_criterion()
    calls = [create_arguments(step) for step in range(6)]
    (sum(criterion(*arguments) for arguments in calls) / 4).backward()
    for arguments, (_, *gradients) in zip(calls, expected, strict=True):
        torch.testing.assert_close([4 * tensor.grad for tensor in arguments[3:]], gradients)


def test_loss_is_invariant_to_feature_scale():
    criterion = create_criterion()
    for step, (expected, *_) in enumerate(run_steps(create_criterion(), range(6))):
        source, source_logits, labels, target, logits = create_arguments(step)
        torch.testing.assert_close(
            criterion(64 * source, source_logits, labels, 64 * target, logits), expected
        )


@pytest.mark.parametrize("is_dense", [False, True], ids=["pooled", "dense"])
def test_feature_maps_match_rows(is_dense):
    def to_map(rows):
        return rows.unflatten(0, (-1, 3, 1)).movedim(3, 1) if rows.ndim == 2 else rows.view(-1, 3, 1)

    criterion = create_criterion()
    for step, (expected, *_) in enumerate(run_steps(create_criterion(), range(6))):
        arguments = create_arguments(step)
        if is_dense:
            arguments = map(to_map, arguments)
        else:
            for index in (0, 3):
                arguments[index] = arguments[index][:, :, None] * torch.tensor([0.0, 2.0])
        torch.testing.assert_close(criterion(*arguments), expected)


@pytest.mark.parametrize(("source_count", "target_count"), [(1, 1), (0, 5), (5, 0), (3, 700), (700, 3)])
def test_any_batch_sizes_give_finite_gradients(source_count, target_count):
    criterion = create_criterion(4)
    for step in range(4):
        arguments = create_arguments(step, source_count=source_count, target_count=target_count)
        loss = criterion(*arguments)
        gradients = torch.autograd.grad(loss, arguments[3:])
        assert all(tensor.isfinite().all() for tensor in (loss, *gradients))
    assert criterion.step_count == 4


@pytest.mark.parametrize(("in_features", "num_classes"), [(1, 1), (2, 2), (9, 40)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_any_width_and_dtype_give_finite_gradients(in_features, num_classes, dtype):
    criterion = PartialAdaptationLoss(in_features, num_classes, 2, warmup_fraction=0)
    features = torch.randn(4, in_features, dtype=dtype, requires_grad=True)
    logits = torch.randn(4, num_classes, dtype=dtype)
    logits[:, 1:2] = -torch.inf  # A masked class.
    for _ in range(3):
        criterion(features, logits, torch.zeros(4, dtype=torch.int32), features, logits).backward()
    assert features.grad.isfinite().all()


def test_negative_labels_are_ignored():
    arguments = create_arguments(0)
    arguments[2][:5] = torch.tensor([-100, -1, -1, -7, -100])
    criterion = create_criterion(adversary_weight=0)
    torch.testing.assert_close(criterion(*arguments), cross_entropy(arguments[1][5:], arguments[2][5:]))
    assert criterion.state_dict()["source_memory.counts"].sum() == 7


def test_memory_samples_only_stored_rows_of_the_drawn_class():
    memory = SourceMemory(1, 4)
    labels = torch.tensor([2, 0, 2, 2, 2, 2, -1])
    memory.store(torch.arange(1.0, 8)[:, None], labels)
    probs = torch.tensor([[0.1, 0.5, 0.4, 0.0]] * 2000 + [[0.0, 1.0, 0.0, 0.0]])
    features, classes, has_match = memory.sample_matching_rows(probs, torch.Generator().manual_seed(0))
    assert has_match.tolist() == [True] * 2000 + [False]
    assert_bitwise_equal(labels[features[:-1, 0].long() - 1], classes[:-1])
    assert len(features[:-1].unique()) == 1 + SLOTS_PER_CLASS
    assert (classes == 2).float().mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(12, 5), "`in_features` is 16"),
        (1, torch.zeros(12, 5), "`num_classes` is 6"),
        (2, torch.zeros(12), "integer class indices"),
        (2, torch.zeros(11, dtype=torch.int64), r"of shape \(12,\)"),
        (2, torch.full((12,), 6), "below `num_classes`"),
        (2, [0] * 12, "`source_labels` is a list"),
        (3, torch.zeros(8, 16), "the same rows"),
        (4, None, "`target_logits` is a NoneType"),
    ],
)
def test_invalid_argument_raises_before_state_changes(index, value, message):
    arguments = create_arguments(0)
    arguments[index] = value
    criterion = create_criterion()
    with pytest.raises((ValueError, TypeError), match=message):
        criterion(*arguments)
    assert criterion.step_count == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("total_steps", 0), ("total_steps", 2.5), ("warmup_fraction", 30), ("adversary_weight", torch.nan)],
)
def test_invalid_option_raises(name, value):
    with pytest.raises(ValueError, match=f"`{name}` is {value}"):
        create_criterion(**{name: value})
