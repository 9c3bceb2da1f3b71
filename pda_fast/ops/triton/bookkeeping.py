"""Copies and scalar arithmetic around a pass, written as kernels because torch operators are not replayed."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from pda_fast.ops import kernel_args
from pda_fast.ops.kernel_args import BatchInputs, SavedBuffers, UpstreamGrads
from pda_fast.ops.triton.launching import cdiv, launch_kernel
from pda_fast.ops.triton.tile_ops import make_range

BLOCK = constexpr(2048)
LOSS = constexpr(kernel_args.LOSS)


class Scalar(NamedTuple):
    """A float passed by value or through a pointer. Exactly one field is set."""

    value: float | None
    pointer: Tensor | None


def _pack_scalar(value: Tensor | float) -> Scalar:
    return Scalar(None, value) if isinstance(value, Tensor) else Scalar(value, None)


def copy_inputs(batch: BatchInputs, seed: Tensor, saved: SavedBuffers) -> None:
    """Implements `Backend.copy_inputs`."""
    element_count = batch.features.numel()
    feature_grad = saved.feature_grad
    arguments = (
        batch,
        seed,
        saved.batch,
        saved.seed,
        feature_grad if len(feature_grad) else None,
        element_count,
        len(batch.features),
    )
    launch_kernel(_copy_inputs, max(1, cdiv(element_count, BLOCK.value)), seed.device, arguments)


def copy_loss(loss_stats: Tensor, loss: Tensor, reverse: Tensor | float, gain: Tensor | float) -> None:
    """Implements `Backend.copy_loss`. A non-finite `reverse` or `gain` makes the loss NaN."""
    arguments = (loss_stats, loss, _pack_scalar(reverse), _pack_scalar(gain))
    launch_kernel(_copy_loss, 1, loss.device, arguments, num_warps=1)


def launch_test_kernel(device: torch.device) -> None:
    """Compiles and launches a trivial kernel, which raises if Triton does not work on `device`."""
    loss_stats = torch.zeros(kernel_args.LOSS_STATS_SIZE, dtype=torch.float32, device=device)
    copy_loss(loss_stats, loss_stats.new_empty(()), 1.0, 1.0)


def start_backward(
    upstream: UpstreamGrads, loss_stats: Tensor, feature_grad: Tensor, reversed_grad: Tensor, scale: Tensor
) -> None:
    """Implements `Backend.start_backward`."""
    multipliers = (upstream.loss_grad, _pack_scalar(upstream.reverse), _pack_scalar(upstream.gain))
    element_count = feature_grad.numel()
    arguments = (*multipliers, loss_stats, feature_grad, reversed_grad, scale, element_count)
    launch_kernel(_start_backward, max(1, cdiv(element_count, BLOCK.value)), scale.device, arguments)


def prepare_step(
    table: Tensor, rate: Tensor | float, scale: Tensor, overflowed: Tensor | None, step: Tensor
) -> None:
    """Implements `Backend.prepare_step`."""
    launch_kernel(
        _prepare_step, 1, step.device, (table, _pack_scalar(rate), scale, overflowed, step), num_warps=1
    )


@triton.jit
def _load_scalar(scalar: Scalar) -> tensor:
    return scalar.value if scalar.pointer is None else tl.load(scalar.pointer)


@triton.jit(do_not_specialize=["row_count"])
def _copy_inputs(
    batch: BatchInputs,
    seed: tensor,
    saved_batch: BatchInputs,
    saved_seed: tensor,
    feature_grad: tensor,
    element_count: tensor,
    row_count: tensor,
) -> None:
    index = make_range(tl.program_id(0).to(tl.int64) * BLOCK, BLOCK)
    mask = index < element_count
    tl.store(saved_batch.features + index, tl.load(batch.features + index, mask).to(tl.float32), mask)
    if feature_grad is not None:
        tl.store(feature_grad + index, 0.0, mask)
    tl.store(
        saved_batch.is_source + index, tl.load(batch.is_source + index, index < row_count), index < row_count
    )
    tl.store(saved_seed, tl.load(seed), tl.program_id(0) == 0)


@triton.jit
def _copy_loss(loss_stats: tensor, loss: tensor, reverse: Scalar, gain: Scalar) -> None:
    loss_value = tl.load(loss_stats + LOSS) + 0.0 * _load_scalar(reverse) + 0.0 * _load_scalar(gain)
    tl.store(loss_stats + LOSS, loss_value)
    tl.store(loss, loss_value)


@triton.jit
def _start_backward(
    loss_grad: tensor,
    reverse: Scalar,
    gain: Scalar,
    loss_stats: tensor,
    feature_grad: tensor,
    reversed_grad: tensor,
    scale: tensor,
    element_count: tensor,
) -> None:
    upstream_scale = tl.load(loss_grad) + 0.0 * tl.load(loss_stats + LOSS)
    tl.store(scale, upstream_scale * _load_scalar(gain), tl.program_id(0) == 0)
    index = make_range(tl.program_id(0).to(tl.int64) * BLOCK, BLOCK)
    gradient = tl.load(feature_grad + index, index < element_count) * (
        -upstream_scale * _load_scalar(reverse)
    )
    tl.store(reversed_grad + index, gradient, index < element_count)


@triton.jit
def _prepare_step(table: tensor, rate: Scalar, scale: tensor, overflowed: tensor, step: tensor) -> None:
    index = tl.arange(0, 8)
    mask = index < 6
    coefficients = tl.load(table + 6 + index, mask) + _load_scalar(rate) * tl.load(table + 12 + index, mask)
    coefficients = tl.where(index < 4, coefficients, coefficients * tl.load(scale))
    if overflowed is not None:
        coefficients = tl.where(tl.load(overflowed) != 0, tl.load(table + index, mask), coefficients)
    tl.store(step + index, coefficients, mask)
