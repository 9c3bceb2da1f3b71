"""Builds the kernels' operands, and launches every kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from pda_fast.ops.kernel_args import Discriminators, PassArgs
from pda_fast.ops.launch_recorder import get_active_recorder
from pda_fast.ops.triton.replay import record_launch

INTERPRETED = triton.knobs.runtime.interpret
MAX_SPLIT_PROGRAMS = 2**14  # Beyond this many programs over all classes, most would have no pairs.


class StackedParameter(NamedTuple):
    """One parameter of all classes, with the state needed to apply its pending updates."""

    data: Tensor
    momentum: Tensor | None
    pending: Tensor | None


def get_layer(discriminators: Discriminators, layer: int) -> tuple[StackedParameter, StackedParameter]:
    """Returns the weight [K, out, in] and the bias [K, out] of `layer`."""
    parameters, momenta, pending, _ = discriminators
    weight, bias = (
        StackedParameter(parameters[index], momenta[index] if momenta else None, pending)
        for index in (layer, len(parameters) // 2 + layer)
    )
    return weight, bias


def get_layer_inputs(
    discriminators: Discriminators, pass_args: PassArgs, layer: int
) -> tuple[Tensor, dict[str, Any]]:
    """Returns the matrix that `layer` reads, and the kernel constants that describe its layout."""
    layout = discriminators.layout
    width = layout.widths[layer]
    if layer == 0:
        return pass_args.batch.features, {"IN": width, "IN_STRIDE": width, "GATHER": True}
    activations = pass_args.factors.matrix[:, layout.activations[layer - 1] :]
    return activations, {"IN": width, "IN_STRIDE": layout.row_stride, "GATHER": False}


def get_preactivation_grads(discriminators: Discriminators, pass_args: PassArgs, layer: int) -> Tensor | None:
    """Returns `layer`'s columns of the factor matrix, or None for the head, whose gradient is 1."""
    first_columns = discriminators.layout.preactivation_grads
    return pass_args.factors.matrix[:, first_columns[layer] :] if layer < len(first_columns) else None


def get_dot_precision(pass_args: PassArgs) -> str:
    """Returns the `input_precision` for `tl.dot`."""
    if _allows_rounding(pass_args.batch.features.dtype):
        return "tf32"
    # Three bfloat16 terms represent a float32 exactly. The interpreter does not implement bf16x6.
    return "ieee" if INTERPRETED else "bf16x6"


def count_splits(pass_args: PassArgs, rows_per_program: int) -> int:
    """Returns the number of programs among which each class's pairs are divided."""
    class_count = len(pass_args.pairs.offsets) - 1
    return min(cdiv(len(pass_args.batch.features), rows_per_program), cdiv(MAX_SPLIT_PROGRAMS, class_count))


def cdiv(dividend: int, divisor: int) -> int:
    """Ceiling division. `triton.cdiv` takes a microsecond, and an unrecorded step needs dozens."""
    return -(-dividend // divisor)


def launch_kernel(
    kernel: Any, program_count: int, device: torch.device, arguments: tuple[Any, ...], **constants: Any
) -> None:
    """Launches on `device`'s current stream. The grid is 1-D, as the other axes allow only 65,535 blocks."""
    if not program_count:
        return
    with torch.cuda.device(-1 if device.index is None else device.index):
        compiled_kernel = kernel[(program_count,)](*arguments, **constants)
        if recorder := get_active_recorder():
            record_launch(recorder, compiled_kernel, program_count, arguments, make_stream_getter(device))


def make_stream_getter(device: torch.device) -> Callable[[], int]:
    """Returns a function that returns the handle of `device`'s current stream."""
    return partial(triton.runtime.driver.active.get_current_stream, device.index)


def get_replay_key(dtype: torch.dtype) -> bool | None:
    """Returns None if replay is impossible: deterministic mode uses torch ops, the interpreter no driver."""
    if torch.are_deterministic_algorithms_enabled() or INTERPRETED:
        return None
    return _allows_rounding(dtype)


def _allows_rounding(dtype: torch.dtype) -> bool:
    return dtype is not torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"
