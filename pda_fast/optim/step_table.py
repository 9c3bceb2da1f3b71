"""One SGD step as six float64 coefficients: a 2×2 map on (weight, momentum), then two gradient gains."""

import torch
from torch import Tensor

from pda_fast.ops.kernel_args import get_widest_float

IDENTITY_STEP = (1, 0, 0, 1, 0, 0)


def build_step_table(momentum: float, weight_decay: float, nesterov: bool, device: torch.device) -> Tensor:
    """Returns [4, 6]: the step after an overflow, the constant and linear terms in `lr`, and an output row.

    `Backend.prepare_step` evaluates it on the device, so `lr` may be a tensor that a CUDA graph reads.
    """
    # As in torch.optim.SGD, a momentum of zero leaves the buffer unchanged.
    constant_term = (1, 0, weight_decay, momentum, 0, 1) if momentum else IDENTITY_STEP
    gradient_factor = 1 + momentum if nesterov else 1
    momentum_factor = momentum**2 if nesterov else momentum
    linear_term = (-weight_decay * gradient_factor, -momentum_factor, 0, 0, -gradient_factor, 0)
    rows = [IDENTITY_STEP, constant_term, linear_term, IDENTITY_STEP]
    return torch.tensor(rows, dtype=get_widest_float(device), device="cpu").to(device, non_blocking=True)
