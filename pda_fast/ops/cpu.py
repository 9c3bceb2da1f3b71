"""The C++ backend. It accumulates in float32, whatever the parameters' dtype.

The functions implement `backends.Backend`, which documents their arguments.
"""

import os
from typing import Any

import torch
from torch import Tensor

from pda_fast.ops import buffers
from pda_fast.ops.extensions import import_extension
from pda_fast.ops.kernel_args import (
    KERNEL_DTYPES,
    BatchInputs,
    Discriminators,
    Dropout,
    Layout,
    Pairs,
    PassArgs,
    SavedBuffers,
    UpstreamGrads,
    Weighting,
)
from pda_fast.ops.launch_recorder import extension_call

_cpu = import_extension("_cpu")

INSTRUCTION_SETS: list[str] = _cpu.instruction_sets
HAS_BFLOAT16: bool = _cpu.has_bfloat16


def use_instruction_set(name: str) -> None:
    """Selects the kernels for `name`, one of INSTRUCTION_SETS. The default is the first, and fastest."""
    global _instruction_set_index, _use_bfloat16_dot
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"This processor has no instruction set {name!r}; choose from {INSTRUCTION_SETS}.")
    _instruction_set_index = INSTRUCTION_SETS.index(name)
    _use_bfloat16_dot = name == "avx512" and _cpu.has_fast_bfloat16_dot


_instruction_set_index = 0
_use_bfloat16_dot = False
use_instruction_set(os.environ.get("PDA_FAST_CPU", INSTRUCTION_SETS[0]))


def _get_context() -> tuple[int, int, bool]:
    return _instruction_set_index, torch.get_num_threads(), _use_bfloat16_dot


def is_library_bfloat16_faster() -> bool:
    """Returns whether the processor has bfloat16 instructions that torch uses and these kernels do not."""
    return HAS_BFLOAT16 and not _use_bfloat16_dot


def get_replay_key(dtype: torch.dtype) -> bool:
    return True


@extension_call
def copy_inputs(batch: BatchInputs, seed: Tensor, saved: SavedBuffers) -> None:
    _cpu.copy_inputs(_get_context(), batch, KERNEL_DTYPES.index(batch.features.dtype), seed, saved)


@extension_call
def plan_pairs(batch: BatchInputs, weighting: Weighting, pairs: Pairs, loss_stats: Tensor) -> None:
    _cpu.plan_pairs(_get_context(), batch, weighting, pairs, loss_stats)


@extension_call
def run_pass(
    discriminators: Discriminators,
    pass_args: PassArgs,
    need_preactivation_grads: bool,
    feature_grad: Tensor | None,
    loss_stats: Tensor,
) -> None:
    _cpu.run_pass(
        _get_context(), discriminators, pass_args, need_preactivation_grads, feature_grad, loss_stats
    )


@extension_call
def copy_loss(loss_stats: Tensor, loss: Tensor, reverse: float = 0.0, gain: float = 0.0) -> None:
    _cpu.copy_loss(loss_stats, loss, reverse, gain)


prepare_step = extension_call(_cpu.prepare_step)


@extension_call
def start_backward(
    upstream: UpstreamGrads, loss_stats: Tensor, feature_grad: Tensor, reversed_grad: Tensor, scale: Tensor
) -> None:
    dtype_index = KERNEL_DTYPES.index(reversed_grad.dtype)
    _cpu.start_backward(
        _get_context(), *upstream, loss_stats, feature_grad, reversed_grad, dtype_index, scale
    )


@extension_call
def store_gradients(gradients: Discriminators, pass_args: PassArgs, scale: Tensor) -> None:
    # Without a bit mask, only the shapes of the second `Discriminators` are read.
    _cpu.store_gradients(_get_context(), gradients, pass_args.discriminators or gradients, pass_args, scale)


def compute_square_sums(layout: Layout, pass_args: PassArgs) -> Tensor:
    square_sums = pass_args.factors.logit_grads.new_zeros(2 * len(layout.widths) - 2, dtype=torch.float64)
    no_parameters = Discriminators([pass_args.factors.logit_grads[:0]] * len(square_sums), (), None, layout)
    _cpu.compute_square_sums(_get_context(), no_parameters, pass_args, square_sums)
    return square_sums


@extension_call
def apply_update(
    discriminators: Discriminators, pass_args: PassArgs, step: Tensor, every_class: bool
) -> None:
    _cpu.apply_update(_get_context(), discriminators, pass_args, step, every_class)


def compute_logit_matrix(
    discriminators: Discriminators, features: Tensor, dropout: Dropout, out: Tensor
) -> None:
    """Writes the logits of contiguous float32 `features` [n, D] into contiguous `out` [n, K]."""
    _cpu.compute_logits(
        _get_context(), discriminators, features, dropout, out, KERNEL_DTYPES.index(out.dtype)
    )


class TransposeMatrices(torch.autograd.Function):
    """Copies float32 [n, rows, columns] to contiguous [n, columns, rows], several times faster than torch."""

    @staticmethod
    def forward(matrices: Tensor) -> Tensor:
        matrix_count, row_count, column_count = matrices.shape
        transposed_matrices = buffers.allocate(
            (matrix_count, column_count, row_count), matrices.dtype, matrices.device
        )
        _cpu.transpose_matrices(_get_context(), matrices.contiguous(), transposed_matrices)
        return transposed_matrices

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return TransposeMatrices.apply(gradient) if type(gradient) is Tensor else gradient.mT
