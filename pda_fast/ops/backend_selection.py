"""Selects the backend and the compute dtype of a call."""

import os
import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from pda_fast.ops.backends import BACKENDS
from pda_fast.ops.extensions import import_extension
from pda_fast.ops.kernel_args import KERNEL_DTYPES
from pda_fast.utils.torch_internals import assume_constant_result


def choose_backend(
    requested: str, parameters: Sequence[Tensor], pairs_per_sample: int, row_count: int
) -> str:
    """Resolves `requested` to a name in `BACKENDS`. A backend that cannot run `parameters` raises."""
    if requested == "auto":
        requested = _choose_fastest_backend(parameters, pairs_per_sample, row_count)
    elif requested != "reference":
        _check_backend_support(requested, parameters[0])
    # The CUDA kernels are tuned for few rows per class, and their atomic sums are not deterministic.
    if requested == "cuda" and (not pairs_per_sample or torch.are_deterministic_algorithms_enabled()):
        return "triton"
    return requested


def get_compute_dtype(backend: str, features: Tensor, parameter: Tensor) -> torch.dtype:
    """Returns the input dtype of the matrix products on `backend`. Accumulation is always float32."""
    if backend != "triton":
        return torch.float32
    return _get_autocast_dtype(features) or torch.promote_types(features.dtype, parameter.dtype)


def get_logit_dtype(parameter: Tensor) -> torch.dtype:
    """Returns the dtype that plain PyTorch would give the logits."""
    return _get_autocast_dtype(parameter) or parameter.dtype


def _get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def _choose_fastest_backend(parameters: Sequence[Tensor], pairs_per_sample: int, row_count: int) -> str:
    first_weight = parameters[0]
    device = first_weight.device
    if first_weight.dtype not in KERNEL_DTYPES or device.type == "meta":
        return "reference"
    if device.type == "cpu":
        return "cpu"
    if not pairs_per_sample and len(parameters) == 2:  # Exact linear heads are a plain GEMM.
        return "reference"
    if _warn_if_unsupported(device):
        return "reference"
    # The CUDA kernels reload a class's weights for each pair, so they are faster only at low pair counts.
    has_few_pairs = (
        not torch.compiler.is_compiling()
        and row_count <= 128
        and 0 < 4 * pairs_per_sample <= first_weight.shape[0]
    )
    return "cuda" if has_few_pairs and _can_run_cuda_kernels(device) else "triton"


def _check_backend_support(requested: str, parameter: Tensor) -> None:
    if requested not in BACKENDS:
        raise ValueError(f"backend is {requested!r}; choose 'auto' or one of {BACKENDS}.")
    if parameter.dtype not in KERNEL_DTYPES:
        raise TypeError(
            f"backend={requested!r} takes float32, bfloat16 or float16 parameters, not {parameter.dtype}; "
            'call .float() on the module, or use backend="reference".'
        )
    required_device = "cpu" if requested == "cpu" or _is_interpreted() else "cuda"
    if parameter.device.type != required_device:
        raise ValueError(
            f"backend={requested!r} runs on {required_device}, but the module is on {parameter.device}; "
            f'move it with .to("{required_device}"), or use backend="auto".'
        )
    if required_device == "cuda" and (reason := _get_constant_unsupported_reason(parameter.device)):
        raise RuntimeError(f'backend={requested!r} cannot run here: {reason}. Use backend="auto".')


@assume_constant_result
def _warn_if_unsupported(device: torch.device) -> bool:
    """Returns whether the GPU kernels cannot run on `device`."""
    if reason := _get_unsupported_reason(device):
        _warn_once(f"pda_fast computes its loss in plain PyTorch here, which is slower: {reason}.")
    return bool(reason)


@assume_constant_result
def _get_constant_unsupported_reason(device: torch.device) -> str:
    return _get_unsupported_reason(device)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


@cache
def _get_unsupported_reason(device: torch.device) -> str:
    """Returns why the GPU kernels cannot run on `device`, or an empty string if they can."""
    if device.type != "cuda":
        return f"it has no kernels for {device.type} devices"
    if torch.version.hip:
        return "its GPU kernels are for NVIDIA's GPUs, and this torch is built for ROCm"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "its GPU kernels need compute capability 8.0, and this GPU has {}.{}".format(*capability)
    try:
        from pda_fast.ops.triton import launch_test_kernel

        launch_test_kernel(device)
    except Exception as error:  # Triton, its C compiler and its assembler each raise their own types.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"its GPU kernels need Triton and a C compiler, and a test launch failed ({cause})"
    return ""


@cache
def _can_run_cuda_kernels(device: torch.device) -> bool:
    """Returns False if the extension is missing, or was built for another GPU or a newer driver."""
    if find_spec("pda_fast._cuda") is None:
        return False
    with torch.cuda.device(device):
        return bool(import_extension("_cuda").runs_on(device.index))


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
