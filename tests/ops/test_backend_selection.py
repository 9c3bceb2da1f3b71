"""`auto` on devices that the kernels do not support. Each device is a mock."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from pda_fast import SelectiveSGD
from pda_fast.ops import backend_selection, kernel_args
from pda_fast.optim import lazy_state, step_table
from tests.oracle import HAS_GPU, BackendUnderTest, assert_close, compute_loss_and_grads, create_oracle


def create_fake_parameters(device):
    return [SimpleNamespace(device=torch.device(device), dtype=torch.float32, shape=(40, 6, 9))] * 4


@pytest.fixture
def fake_gpu(monkeypatch):
    """Mocks an A100 with a working Triton."""
    backend = pytest.importorskip("pda_fast.ops.triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(backend, "launch_test_kernel", lambda _: None)
    monkeypatch.setattr(backend_selection, "_is_interpreted", lambda: False)
    for cached_function in (backend_selection._get_unsupported_reason, backend_selection._warn_once):
        cached_function.cache_clear()
    yield backend
    backend_selection._get_unsupported_reason.cache_clear()


def raise_missing_compiler(device):
    raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


@pytest.mark.filterwarnings("error")
def test_auto_selects_triton_on_supported_gpu(fake_gpu):
    assert backend_selection.choose_backend("auto", create_fake_parameters("cuda:0"), 0, 72) == "triton"


@pytest.mark.parametrize(
    ("rows", "pairs_per_sample", "expected"), [(72, 2, "cuda"), (512, 2, "triton"), (72, 0, "triton")]
)
def test_auto_selects_cuda_kernels_only_for_few_sampled_pairs(
    fake_gpu, monkeypatch, rows, pairs_per_sample, expected
):
    if HAS_GPU:
        pytest.importorskip("pda_fast._cuda", reason="built without nvcc")
    else:
        monkeypatch.setattr(backend_selection, "_can_run_cuda_kernels", lambda _: True)
    parameters = create_fake_parameters("cuda:0")
    assert backend_selection.choose_backend("auto", parameters, pairs_per_sample, rows) == expected


@pytest.mark.parametrize("reason", ["ROCm", "has 7.5", "mps", "Failed to find C compiler"])
def test_auto_falls_back_to_reference_with_one_warning(fake_gpu, reason, monkeypatch):
    monkeypatch.setattr(
        *{
            "ROCm": (torch.version, "hip", "6.4"),
            "has 7.5": (torch.cuda, "get_device_capability", lambda _: (7, 5)),
        }.get(reason, (fake_gpu, "launch_test_kernel", raise_missing_compiler))
    )
    parameters = create_fake_parameters("mps" if reason == "mps" else "cuda:0")
    with pytest.warns(UserWarning, match=reason):
        assert backend_selection.choose_backend("auto", parameters, 0, 72) == "reference"
    with warnings.catch_warnings(action="error"):
        assert backend_selection.choose_backend("auto", parameters, 2, 8) == "reference"
    with pytest.raises((RuntimeError, ValueError), match=f'{reason}.*backend="auto"'):
        backend_selection.choose_backend("triton", parameters, 0, 72)


def test_missing_triton_is_reported_as_unsupported():
    code = (
        "import sys, torch; sys.modules['triton'] = None; from pda_fast.ops import backend_selection as b; "
        "torch.cuda.get_device_capability = lambda _: (9, 0); print("
        "b._get_unsupported_reason(torch.device('cuda')))"
    )
    assert "need Triton" in subprocess.check_output([sys.executable, "-c", code], text=True)


class NoFloat64(torch.overrides.TorchFunctionMode):
    """Fails on any float64 result, as MPS does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) is not torch.float64, func
        return result


@pytest.mark.parametrize("pairs_per_sample", [None, 2])
def test_reference_backend_and_optimizer_run_without_float64(pairs_per_sample, monkeypatch):
    backend = BackendUnderTest("reference", "cpu")
    module = backend.create_module(pairs_per_sample=pairs_per_sample)
    inputs = backend.create_inputs(module)
    oracle = create_oracle(module)

    def run_step(variant):
        optimizer = SelectiveSGD(variant, 0.5, 0.9, max_grad_norm=0.01)
        result = compute_loss_and_grads(variant, inputs)
        variant(*inputs).backward()
        optimizer.step()
        return [*result, *variant.parameters()]

    expected = run_step(oracle)
    assert kernel_args.get_widest_float(torch.device("mps")) == torch.float32
    for owner in (kernel_args, lazy_state, step_table, sys.modules["pda_fast.selective_sgd"]):
        monkeypatch.setattr(owner, "get_widest_float", lambda _: torch.float32)
    with NoFloat64():
        actual = run_step(module)
    assert_close(actual, expected)
