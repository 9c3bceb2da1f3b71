"""Which pairs are computed: skipping, sampling, and dropout's masks."""

import math

import pytest
import torch

from pda_fast import SelectiveAdversarialLoss
from pda_fast.ops import hashing
from pda_fast.ops.backends import load_backend
from pda_fast.ops.kernel_args import (
    LOSS_STATS_SIZE,
    BatchInputs,
    Dropout,
    Pairs,
    Weighting,
    compute_dropout_cutoff,
)
from pda_fast.ops.pair_weights import compute_pair_weights, sample_pairs
from tests.oracle import (
    CPU_VARIANTS,
    assert_close,
    compute_loss_and_grads,
    compute_relative_error,
    create_oracle,
    parametrize_backends,
)


def compute_plan(backend, sharpness, skip=True, pairs_per_sample=0, rows=70, classes=45, seed=5):
    """Returns the backend's plan as a dense [n, K] matrix, the exact weights, and the `Weighting`."""
    features, probs, is_source = backend.create_inputs(
        backend.create_module(3, classes), rows, sharpness=sharpness
    )
    weighting = Weighting(
        probs, None, None, torch.tensor(seed, device=backend.device), False, skip, pairs_per_sample
    )
    capacity = rows * (pairs_per_sample or classes)
    sizes = ((classes + 1, torch.int64), (capacity, torch.int32), (capacity, torch.float32))
    pairs = Pairs(*(torch.zeros(size, dtype=dtype, device=backend.device) for size, dtype in sizes))
    load_backend(backend.name).plan_pairs(
        BatchInputs(features.detach(), is_source), weighting, pairs, probs.new_zeros(LOSS_STATS_SIZE)
    )
    count = pairs.offsets[-1]
    dense = torch.zeros_like(probs)
    dense[pairs.rows[:count], torch.repeat_interleave(pairs.offsets.diff())] = pairs.weights[:count]
    return dense, compute_pair_weights(weighting, is_source)[0], weighting


@parametrize_backends(*CPU_VARIANTS, "triton")
@pytest.mark.parametrize("sharpness", [4.0, 10.0])
def test_exact_mode_skips_only_weights_below_rounding_error(backend, sharpness):
    dense, exact, _ = compute_plan(backend, sharpness)
    skipped, budget = dense == 0, exact.sum() * 2**-24
    assert skipped.float().mean() > 0.03
    assert exact[skipped].sum() <= budget
    assert exact[exact < 2 * exact[~skipped].min()].sum() > budget
    assert torch.equal(dense[~skipped], exact[~skipped].float())


@parametrize_backends("cpu", "triton")
def test_negligible_class_gets_gradient_when_skipping_is_disabled(backend):
    module = backend.create_module(skip_negligible=False)
    inputs = backend.create_inputs(module)
    gamma = torch.tensor([1, 1, 1, 1e-15], device=backend.device)
    actual, expected = (
        compute_loss_and_grads(m, inputs, class_weights=gamma)[2:] for m in (module, create_oracle(module))
    )
    assert_close([grad[3] for grad in actual], [grad[3] for grad in expected])


@parametrize_backends(*CPU_VARIANTS, "triton")
@pytest.mark.parametrize(("sharpness", "pairs_per_sample"), [(0.0, 1), (0.0, 9), (3.0, 2), (9.0, 16)])
def test_every_backend_draws_the_same_bounded_sample(backend, sharpness, pairs_per_sample):
    dense, exact, weighting = compute_plan(
        backend, sharpness, pairs_per_sample=pairs_per_sample, seed=2**61 + 3
    )
    expected = sample_pairs(exact, pairs_per_sample, weighting.seed)
    assert 0 < expected.count_nonzero() <= pairs_per_sample * len(exact)
    assert torch.equal(dense != 0, expected != 0)
    assert compute_relative_error(dense, expected) < 1e-7


@parametrize_backends("cpu")
def test_sampling_is_unbiased_in_the_loss_and_all_gradients(backend):
    module = backend.create_module(6, 12, (5,), dropout=0)
    inputs = backend.create_inputs(module, rows=10, sharpness=1.0)
    exact = torch.cat([value.flatten() for value in compute_loss_and_grads(create_oracle(module), inputs)])
    module.pairs_per_sample = 2
    draws = []
    for _ in range(4000):
        loss = module(*inputs)
        values = [loss.detach(), *torch.autograd.grad(loss, [inputs.features, *module.parameters()])]
        draws.append(torch.cat([value.flatten() for value in values]))
    draws = torch.stack(draws).double()
    standard_error = draws.std(0) / math.sqrt(len(draws))
    assert compute_relative_error(draws[0], exact) > 0.05
    assert ((draws.mean(0) - exact).abs() <= 5 * standard_error + 1e-9).all()


def test_default_mode_is_exact():
    assert SelectiveAdversarialLoss(3, 2000).pairs_per_sample is None


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_masks_are_independent_bernoulli_samples(rate):
    def compute_standardized_mask(seed, layer):
        dropout = Dropout(torch.tensor(seed), 0, compute_dropout_cutoff(rate))
        kept = hashing.compute_dropout_mask(dropout, layer, torch.Size((60, 70, 80))).double()
        return (kept - (1 - rate)) / math.sqrt(rate * (1 - rate))

    first = compute_standardized_mask(7, 0)
    neighbors = [first.roll(1, axis) for axis in range(3)] + [
        compute_standardized_mask(8, 0),
        compute_standardized_mask(7 + 2**32, 0),
        compute_standardized_mask(7, 1),
    ]
    for values in (first, *(first * other for other in neighbors)):
        assert values.mean().abs() < 4.5 / math.sqrt(values.numel())
    for axis in range(3):
        assert first.sum(axis).var() / first.shape[axis] == pytest.approx(1, abs=0.1)


@parametrize_backends("cpu")
def test_dropout_statistics_match_torch(backend):
    module = backend.create_module(6, 1, (40, 30), dropout=0.3, balance_domains=False)
    with torch.no_grad():
        module.weights[2].mul_(20)
    features = backend.create_inputs(module, rows=1).features.detach().expand(20000, 6)
    ones = torch.ones(20000, 1)
    expected = torch.nn.functional.softplus(module.logits(features))
    actual = module(features, ones, torch.zeros(20000, dtype=torch.bool))
    assert (actual - expected.mean()).abs() < 5 * math.sqrt(2 / 20000) * expected.std()
    no_dropout = module.eval()(features, ones, torch.zeros(20000, dtype=torch.bool))
    assert (no_dropout - expected.mean()).abs() > 10 * math.sqrt(2 / 20000) * expected.std()
