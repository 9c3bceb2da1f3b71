"""Resolve the `device` and `precision` options."""

import torch

from pda_fast.exceptions import InputError
from pda_fast.utils.distributed import Group
from pda_fast.utils.precision import Precision


def choose_device(name: str | None, group: Group = None) -> torch.device:
    """Returns the device `name`, by default a GPU if any. In a `group`, each rank uses its own GPU."""
    if name == "cpu" or (name is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    name = name or "cuda"
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in gpu_names and f"{name}:0" not in gpu_names:
        raise InputError(
            f"There is no device {name!r}; set `device` to one of {', '.join(['cpu', *gpu_names])}."
        )
    return torch.device(name if group is None else "cuda")


def resolve_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Returns the dtype that an encoder computes in."""
    if precision != Precision.AUTO:
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32  # bfloat16 is slow on most CPUs, and features should not depend on the CPU.
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def resolve_discriminator_dtype(precision: Precision, device: torch.device, scales_loss: bool) -> torch.dtype:
    """Returns float32 on a CPU, and for float16 unless `scales_loss`: its gradients would underflow."""
    dtype = resolve_dtype(precision, device)
    return dtype if device.type == "cuda" and (scales_loss or dtype != torch.float16) else torch.float32


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Returns an autocast context for `dtype`, which is disabled for float32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
