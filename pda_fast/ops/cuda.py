"""The CUDA C++ backend: the few-row pass and the fused update. Triton does the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pda_fast.ops.extensions import import_extension
from pda_fast.ops.kernel_args import Discriminators, PassArgs
from pda_fast.ops.launch_recorder import extension_call
from pda_fast.ops.triton import (
    compute_square_sums,
    copy_inputs,
    copy_loss,
    get_replay_key,
    plan_pairs,
    prepare_step,
    start_backward,
    store_gradients,
)
from pda_fast.ops.triton.launching import make_stream_getter

__all__ = [
    "apply_update",
    "compute_square_sums",
    "copy_inputs",
    "copy_loss",
    "get_replay_key",
    "plan_pairs",
    "prepare_step",
    "run_pass",
    "start_backward",
    "store_gradients",
]

_cuda = import_extension("_cuda")


def _launch(launcher: Callable[..., None], device: torch.device, *arguments: Any) -> None:
    """Calls a launcher of the extension on `device`'s current stream."""
    with torch.cuda.device(device.index):
        launcher((device.index, make_stream_getter(device)()), *arguments)


@extension_call
def run_pass(
    discriminators: Discriminators,
    pass_args: PassArgs,
    need_preactivation_grads: bool,
    feature_grad: Tensor | None,
    loss_stats: Tensor,
) -> None:
    """Implements `Backend.run_pass`."""
    _launch(
        _cuda.run_pass,
        loss_stats.device,
        discriminators,
        pass_args,
        need_preactivation_grads,
        feature_grad,
        loss_stats,
    )


@extension_call
def apply_update(
    discriminators: Discriminators, pass_args: PassArgs, step: Tensor, every_class: bool
) -> None:
    """Implements `Backend.apply_update`."""
    _launch(_cuda.apply_update, step.device, discriminators, pass_args, step, every_class)
