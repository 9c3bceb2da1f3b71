"""Shared by the loss's tests: backends, inputs, and a comparison with the reference backend in float64."""

import copy
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from pda_fast import SelectiveAdversarialLoss

HAS_GPU = torch.cuda.is_available()
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="requires a GPU")
_CUDA_RUNTIME = ("Stream", "stream", "current_stream", "synchronize", "set_sync_debug_mode", "_sleep")


def rehearse_without_gpu(test):
    """Without a GPU, mocks torch.cuda's stream functions, so that CI still executes the code of `test`."""
    return (
        test
        if HAS_GPU
        else mock.patch.multiple(torch.cuda, **dict.fromkeys(_CUDA_RUNTIME, mock.MagicMock()))(test)
    )


CPU_VARIANTS = ("cpu:avx512", "cpu:avx2", "cpu:baseline")
FUSED_BACKENDS = ("cpu", "triton", "cuda")
ALL_BACKENDS = (*FUSED_BACKENDS, "reference")


def parametrize_backends(*names):
    """Runs a test once per name, through the `backend` fixture."""
    return pytest.mark.parametrize("backend", names, indirect=True)


class LossInputs(NamedTuple):
    features: torch.Tensor
    probs: torch.Tensor
    is_source: torch.Tensor


class BackendUnderTest(NamedTuple):
    name: str
    device: str

    @property
    def is_emulated(self):
        return self.name in ("triton", "cuda") and not HAS_GPU

    def create_module(self, in_features=9, num_classes=4, hidden=(6,), **options):
        torch.manual_seed(0)
        if self.name == "cuda":  # The CUDA kernels support only sampled mode.
            options["pairs_per_sample"] = options.get("pairs_per_sample") or 3
        module = SelectiveAdversarialLoss(in_features, num_classes, hidden, backend=self.name, **options)
        return module.to(self.device)

    def create_inputs(self, module, rows=8, seed=0, sharpness=2.0):
        generator = torch.Generator().manual_seed(seed)
        features = torch.randn(rows, module.in_features, generator=generator)
        probs = (sharpness * torch.randn(rows, module.num_classes, generator=generator)).softmax(1)
        is_source = torch.randperm(rows, generator=generator) < rows // 2
        return LossInputs(
            features.to(self.device).requires_grad_(), probs.to(self.device), is_source.to(self.device)
        )


def create_oracle(module):
    """Returns a float64 copy of `module` that uses the reference backend."""
    oracle = copy.deepcopy(module).double()
    oracle.backend = "reference"
    return oracle


def compute_loss_and_grads(module, inputs, upstream=1.0, **options):
    """Returns the loss, then the gradients of the features and of each parameter."""
    torch.manual_seed(1)
    features = inputs.features.detach()
    features = (features.double() if module.weights[0].dtype == torch.float64 else features).requires_grad_()
    loss = module(features, *inputs[1:], **options)
    return [loss.detach(), *torch.autograd.grad(loss * upstream, [features, *module.parameters()])]


def compute_relative_error(actual, expected):
    expected = expected.detach().double()
    return ((actual.detach().double() - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def assert_close(actual, expected, tolerance=1e-5):
    errors = [compute_relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert (
        torch.tensor(errors, dtype=torch.float64) <= torch.tensor(tolerance, dtype=torch.float64)
    ).all(), errors


def assert_matches_oracle(module, inputs, **options):
    assert_close(
        compute_loss_and_grads(module, inputs, **options),
        compute_loss_and_grads(create_oracle(module), inputs, **options),
    )
