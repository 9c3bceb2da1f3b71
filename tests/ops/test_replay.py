"""Launch replay: results are checked on the real backends, and GPU launches over a stub driver."""

import os
import subprocess
import sys
from math import inf, nan
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from pda_fast.ops import execution_plan, launch_recorder
from pda_fast.ops.kernel_args import UpstreamGrads
from tests.oracle import (
    HAS_GPU,
    LossInputs,
    assert_close,
    assert_matches_oracle,
    compute_loss_and_grads,
    create_oracle,
    parametrize_backends,
)

REPLAY_BACKENDS = ("cpu", *(["triton", "cuda"] if HAS_GPU else []))


@pytest.mark.skipif(HAS_GPU, reason="the stub cannot be loaded beside a real driver")
def test_replay_on_stub_driver():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.ops.replay_with_stub_driver"]
    subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=Path(__file__).parents[2], check=True
    )


@parametrize_backends(*REPLAY_BACKENDS)
@pytest.mark.parametrize("hidden", [(), (6, 5)])
def test_replay_uses_new_argument_values(backend, hidden, monkeypatch):
    module = backend.create_module(hidden=hidden)
    compute_loss_and_grads(module, backend.create_inputs(module))
    monkeypatch.setattr(launch_recorder, "record", None)
    for seed in range(1, 4):
        module.reset_parameters()
        assert_matches_oracle(
            module, backend.create_inputs(module, seed=seed), reverse=seed, gain=1 / seed, upstream=-seed
        )


@parametrize_backends(*REPLAY_BACKENDS)
def test_aliased_arguments_are_not_recorded(backend):
    module = backend.create_module(4, 4)
    _, probs, is_source = inputs = backend.create_inputs(module)
    assert_matches_oracle(module, LossInputs(probs, probs, is_source))
    assert_matches_oracle(module, inputs)


@parametrize_backends("cpu")
def test_dispatch_cache_size_is_bounded(backend):
    module = backend.create_module()
    for rows in range(execution_plan.MAX_CACHED_PLANS + 9):
        module(*backend.create_inputs(module, rows))
    assert 0 < len(execution_plan.plan_cache) <= execution_plan.MAX_CACHED_PLANS


@parametrize_backends("cpu")
def test_wrapper_subclass_uses_dispatcher(backend):
    module = backend.create_module(dropout=0)
    features, *rest = backend.create_inputs(module)
    with torch.no_grad():
        module(features, *rest)
        losses = module(TwoTensor(1 * features, 2 * features), *rest)
        assert_close(
            [losses.a, losses.b],
            [create_oracle(module)(inputs, *rest) for inputs in (features, 2 * features)],
        )


@parametrize_backends("cpu")
def test_freed_parameter_storage_raises(backend):
    module = backend.create_module()
    module(*(inputs := backend.create_inputs(module)))
    module.biases[0].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        module(*inputs)


@parametrize_backends("triton")
def test_kernels_read_device_scalars(backend):
    from pda_fast.ops import triton as triton_backend

    upstream, reverse, gain, scale, overflowed = torch.tensor([2.0, 3, 5, 0, 0], device=backend.device)
    ones = torch.ones(5, device=backend.device)
    triton_backend.start_backward(
        UpstreamGrads(upstream, reverse, gain), ones, ones, gradient := 0 * ones, scale
    )
    assert (gradient.tolist(), scale.item()) == ([-6] * 5, 10)
    table = torch.ones(4, 6, dtype=torch.float64, device=backend.device)
    triton_backend.prepare_step(table, reverse, scale, overflowed, table[-1])
    assert table[-1].tolist() == [4, 4, 4, 4, 40, 40]


@parametrize_backends("triton")
@pytest.mark.parametrize(("reverse", "gain", "expected"), [(2, 3.0, 1), (nan, 3.0, nan), (2, inf, nan)])
def test_copy_loss_propagates_non_finite_multipliers(backend, reverse, gain, expected):
    from pda_fast.ops import triton as triton_backend

    loss_stats = torch.ones(5, device=backend.device)
    loss = loss_stats.new_empty(())
    triton_backend.copy_loss(loss_stats, loss, loss.new_tensor(reverse), gain)
    assert [loss.item(), loss_stats[0].item()] == pytest.approx([expected] * 2, nan_ok=True)
