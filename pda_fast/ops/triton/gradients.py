"""Computes each layer's gradient from the factors, tile by tile, and stores, squares or applies it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from pda_fast.ops.kernel_args import Discriminators, Layout, Pairs, PassArgs
from pda_fast.ops.triton import hardware, launching
from pda_fast.ops.triton.launching import StackedParameter, cdiv, launch_kernel
from pda_fast.ops.triton.tile_ops import (
    compute_max_logit_grad,
    load_input_rows,
    load_scaled_grads,
    load_slot_range,
    load_tile,
    make_bounds_mask,
    make_range,
)
from pda_fast.ops.triton.tiles import TileConfig, choose_tiles

BLOCK = constexpr(256)


class GradientSink(NamedTuple):
    """The gradient's consumer. With neither field, each class's sum of squares is added to a float64 [K]."""

    scale: Tensor | None = None  # If set, the gradient times `scale` is stored.
    step: Tensor | None = None  # If set, the SGD coefficients in `step` are applied.


def store_gradients(gradients: Discriminators, pass_args: PassArgs, scale: Tensor) -> None:
    """Implements `Backend.store_gradients`."""
    _launch_gradient_kernels(gradients, pass_args, GradientSink(scale=scale), every_class=True)


def compute_square_sums(layout: Layout, pass_args: PassArgs) -> Tensor:
    """Implements `Backend.compute_square_sums`."""
    class_count = len(pass_args.pairs.offsets) - 1
    # Pad each row, so that all have the 16-byte alignment that the kernel is specialized for.
    square_sums = pass_args.factors.logit_grads.new_zeros(
        2 * len(layout.widths) - 2, cdiv(class_count, 16) * 16, dtype=torch.float64
    )
    _launch_gradient_kernels(
        Discriminators(square_sums[:, :class_count].unbind(), (), None, layout),
        pass_args,
        GradientSink(),
        every_class=False,
    )
    return square_sums.sum(1)


def apply_update(
    discriminators: Discriminators, pass_args: PassArgs, step: Tensor, every_class: bool
) -> None:
    """Implements `Backend.apply_update`."""
    _launch_gradient_kernels(discriminators, pass_args, GradientSink(step=step), every_class)
    arguments = (pass_args.pairs.offsets, discriminators.pending, step, discriminators.class_count)
    launch_kernel(
        _advance_pending,
        cdiv(discriminators.class_count, BLOCK.value),
        step.device,
        arguments,
        EVERY_CLASS=every_class,
    )


def _launch_gradient_kernels(
    discriminators: Discriminators, pass_args: PassArgs, sink: GradientSink, every_class: bool
) -> None:
    # A class's squares are added with atomics, so a fixed order requires one program per class.
    is_deterministic = (
        sink.scale is None and sink.step is None and torch.are_deterministic_algorithms_enabled()
    )
    for layer, out_features in enumerate(discriminators.layout.widths[1:]):
        inputs, input_layout = launching.get_layer_inputs(discriminators, pass_args, layer)
        preactivation_grads = launching.get_preactivation_grads(discriminators, pass_args, layer)
        kernel_name = "head" if preactivation_grads is None else "gradient" if sink.step is None else "update"
        tiles = choose_tiles(
            kernel_name, pass_args, out_features, input_layout["IN"], pass_args.batch.features.shape[0]
        )
        # A float32 update needs twice as many registers as a 16-bit update.
        if kernel_name == "update" and discriminators.parameters[0].dtype == torch.float32:
            tiles = tiles._replace(block_n=min(tiles.block_n, 64))
        split_count = (
            1
            if is_deterministic
            else _count_tile_splits(
                tiles, discriminators.class_count, out_features, inputs.device, input_layout["IN"]
            )
        )
        arguments = (
            pass_args.pairs,
            pass_args.factors.logit_grads,
            inputs,
            *launching.get_layer(discriminators, layer),
            sink,
        )
        constants = {"SPLITS": split_count, "EVERY_CLASS": every_class, **input_layout, **tiles.options}
        if preactivation_grads is None:
            launch_kernel(
                _compute_head_gradient,
                discriminators.class_count * split_count,
                inputs.device,
                arguments,
                STAGES=tiles.num_stages,
                **constants,
            )
        else:
            constants |= {
                "OUT": out_features,
                "ROW_STRIDE": discriminators.layout.row_stride,
                "PRECISION": launching.get_dot_precision(pass_args),
            }
            launch_kernel(
                _compute_layer_gradient,
                discriminators.class_count * split_count,
                inputs.device,
                (*arguments, preactivation_grads),
                **constants,
            )


def _count_tile_splits(
    tiles: TileConfig, class_count: int, out_features: int, device: torch.device, width: int
) -> int:
    """Returns the programs per class. A program computes several tiles only if the grid stays large."""
    tile_count = cdiv(out_features, tiles.block_m) * cdiv(width, tiles.block_n)
    min_programs = 16 * hardware.get_device_limits(device).multiprocessor_count
    tiles_per_program = min(tiles.tiles_per_program, class_count * tile_count // min_programs)
    return cdiv(tile_count, max(1, tiles_per_program))


@triton.jit
def _uses_gradient(step: tensor) -> tensor:
    """Returns False for an overflowed `step`, whose gains are 0: multiplying them by inf would give NaN."""
    return (tl.load(step + 4) != 0) | (tl.load(step + 5) != 0)


@triton.jit
def _load_used_slot_range(
    pairs: Pairs, class_index: tensor, sink: GradientSink
) -> tuple[tensor, tensor, tensor]:
    slot_begin, slot_end, first_pair = load_slot_range(pairs, class_index)
    if sink.step is not None:
        slot_end = tl.where(_uses_gradient(sink.step), slot_end, slot_begin)
    return slot_begin, slot_end, first_pair


@triton.jit
def _compose_with_pending(step: tensor, pending: tensor, row: tensor, column: tensor, mask: tensor) -> tensor:
    """Returns entry [row, column] of the step's 2×2 map times a pending map."""
    first_row_entry = tl.load(pending + column, mask)
    second_row_entry = tl.load(pending + 2 + column, mask)
    return tl.load(step + 2 * row) * first_row_entry + tl.load(step + 2 * row + 1) * second_row_entry


@triton.jit
def _write_gradient(
    sink: GradientSink,
    parameter: StackedParameter,
    class_index: tensor,
    index: tensor,
    mask: tensor,
    gradient: tensor,
) -> None:
    """Passes a gradient tile to `sink`. The update mirrors csrc/common/lazy_sgd.h."""
    if sink.scale is not None:
        tl.store(parameter.data + index, gradient * tl.load(sink.scale), mask)
    if sink.scale is None and sink.step is None:
        gradient_float64 = gradient.to(tl.float64)
        tl.atomic_add(
            parameter.data + class_index, tl.sum(gradient_float64 * gradient_float64), sem="relaxed"
        )
    if sink.step is not None:
        step = sink.step
        pending = parameter.pending + 4 * class_index
        load_mask = class_index >= 0
        weight = tl.load(parameter.data + index, mask, other=0.0).to(tl.float32)
        weight_scale = _compose_with_pending(step, pending, 0, 0, load_mask)
        weight_delta = (weight_scale - weight_scale.to(tl.float32)).to(tl.float32) * weight + tl.load(
            step + 4
        ).to(tl.float32) * gradient
        if parameter.momentum is not None:
            momentum = tl.load(parameter.momentum + index, mask, other=0.0).to(tl.float32)
            weight_delta += _compose_with_pending(step, pending, 0, 1, load_mask).to(tl.float32) * momentum
            momentum *= _compose_with_pending(step, pending, 1, 1, load_mask).to(tl.float32)
            momentum += _compose_with_pending(step, pending, 1, 0, load_mask).to(tl.float32) * weight
            momentum += tl.load(step + 5).to(tl.float32) * gradient
        # Threads that hold the same element must all have read it before one writes it.
        tl.debug_barrier()
        if parameter.momentum is not None:
            tl.store(parameter.momentum + index, momentum, mask)
        tl.store(parameter.data + index, weight_scale.to(tl.float32) * weight + weight_delta, mask)


@triton.jit
def _add_row_sums(sums: tensor, tile: tensor) -> tensor:
    """Adds row sums to all 16 columns. A dot with ones keeps a 16-bit tile in shared memory."""
    if tile.dtype == tl.float32:
        sums += tl.sum(tile, 1)[:, None]
    else:
        sums = tl.dot(tile, tl.full((tile.shape[1], 16), 1, tl.float32).to(tile.dtype), sums)
    return sums


@triton.jit
def _compute_layer_gradient(
    pairs: Pairs,
    logit_grads: tensor,
    inputs: tensor,
    weight: StackedParameter,
    bias: StackedParameter,
    sink: GradientSink,
    preactivation_grads: tensor,
    IN: constexpr,
    IN_STRIDE: constexpr,
    GATHER: constexpr,
    OUT: constexpr,
    ROW_STRIDE: constexpr,
    SPLITS: constexpr,
    EVERY_CLASS: constexpr,
    PRECISION: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
) -> None:
    """A hidden layer's weight and bias gradients: preactivation gradientsᵀ · inputs over a class's pairs."""
    COLUMN_TILES: constexpr = (IN + BLOCK_N - 1) // BLOCK_N
    class_index = (tl.program_id(0) // SPLITS).to(tl.int64)
    slot_begin, slot_end, first_pair = _load_used_slot_range(pairs, class_index, sink)
    if (slot_begin < slot_end) | EVERY_CLASS:
        max_grad = compute_max_logit_grad(logit_grads, slot_begin, slot_end, inputs.dtype.element_ty)
        for tile in tl.range(
            tl.program_id(0) % SPLITS,
            (OUT + BLOCK_M - 1) // BLOCK_M * COLUMN_TILES,
            SPLITS,
            disable_licm=True,
        ):
            units = make_range(tile // COLUMN_TILES * BLOCK_M, BLOCK_M)
            columns = make_range(tile % COLUMN_TILES * BLOCK_N, BLOCK_N)
            unit_mask = make_bounds_mask(units, OUT)
            accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            # Only the first column tile sums the bias gradient; the loop is specialized on BIAS.
            for BIAS in tl.static_range(1 if COLUMN_TILES == 1 else 0, 2):
                if COLUMN_TILES == 1 or (tile % COLUMN_TILES == 0) == BIAS:
                    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
                    bias_accumulator = tl.zeros((BLOCK_M, 16), tl.float32)
                    rows = load_input_rows(
                        pairs, first_pair, make_range(slot_begin, BLOCK_K), slot_end, GATHER
                    )
                    for block_start in range(slot_begin, slot_end, BLOCK_K):
                        slots = make_range(block_start, BLOCK_K)
                        valid_mask = slots < slot_end
                        input_tile = load_tile(
                            inputs, rows.to(tl.int64) if GATHER else slots, valid_mask, columns, IN, IN_STRIDE
                        )
                        rows = load_input_rows(
                            pairs, first_pair, slots + BLOCK_K, slot_end, GATHER
                        )  # Prefetch the row indices.
                        grad_tile = load_scaled_grads(
                            preactivation_grads,
                            logit_grads,
                            max_grad,
                            slots,
                            valid_mask,
                            units,
                            OUT,
                            ROW_STRIDE,
                        )
                        grad_tile = tl.trans(grad_tile.to(input_tile.dtype))
                        accumulator = tl.dot(grad_tile, input_tile, accumulator, input_precision=PRECISION)
                        if BIAS:
                            bias_accumulator = _add_row_sums(bias_accumulator, grad_tile)
                    if BIAS:
                        bias_grad = tl.sum(tl.where(tl.arange(0, 16)[None, :] == 0, bias_accumulator, 0.0), 1)
                        _write_gradient(
                            sink,
                            bias,
                            class_index,
                            class_index * OUT + units,
                            unit_mask,
                            bias_grad * max_grad,
                        )
            index = (class_index * OUT + units[:, None]) * IN + columns[None, :]
            _write_gradient(
                sink,
                weight,
                class_index,
                index,
                unit_mask[:, None] & make_bounds_mask(columns, IN)[None, :],
                accumulator * max_grad,
            )


@triton.jit
def _compute_head_gradient(
    pairs: Pairs,
    logit_grads: tensor,
    inputs: tensor,
    weight: StackedParameter,
    bias: StackedParameter,
    sink: GradientSink,
    IN: constexpr,
    IN_STRIDE: constexpr,
    GATHER: constexpr,
    SPLITS: constexpr,
    EVERY_CLASS: constexpr,
    STAGES: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
) -> None:
    """Computes the head's gradients. Its single unit's preactivation gradient is the logit gradient."""
    class_index = (tl.program_id(0) // SPLITS).to(tl.int64)
    slot_begin, slot_end, first_pair = _load_used_slot_range(pairs, class_index, sink)
    if (slot_begin < slot_end) | EVERY_CLASS:
        for tile in range(tl.program_id(0) % SPLITS, (IN + BLOCK_N - 1) // BLOCK_N, SPLITS):
            columns = make_range(tile * BLOCK_N, BLOCK_N)
            weight_terms = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
            bias_terms = tl.zeros((BLOCK_K, 1), tl.float32)
            for block_start in tl.range(slot_begin, slot_end, BLOCK_K, num_stages=STAGES):
                slots = make_range(block_start, BLOCK_K)
                valid_mask = slots < slot_end
                rows = load_input_rows(pairs, first_pair, slots, slot_end, GATHER).to(tl.int64)
                logit_grad = tl.load(logit_grads + slots, valid_mask, other=0.0)[:, None]
                weight_terms += logit_grad * load_tile(inputs, rows, valid_mask, columns, IN, IN_STRIDE).to(
                    tl.float32
                )
                bias_terms += logit_grad
            _write_gradient(
                sink,
                weight,
                class_index,
                class_index * IN + columns,
                make_bounds_mask(columns, IN),
                tl.sum(weight_terms, 0),
            )
            if tile == 0:
                _write_gradient(
                    sink,
                    bias,
                    class_index,
                    make_range(class_index, 1),
                    make_range(class_index, 1) >= 0,
                    tl.sum(bias_terms, 0),
                )


@triton.jit
def _advance_pending(
    offsets: tensor, pending: tensor, step: tensor, class_count: tensor, EVERY_CLASS: constexpr
) -> None:
    """Resets an updated class's pending map to the identity, and appends `step` to an idle class's."""
    class_index = make_range(tl.program_id(0) * BLOCK, BLOCK)[:, None]
    index = tl.arange(0, 4)[None, :]
    valid_mask = class_index < class_count
    pair_count = tl.load(offsets + class_index + 1, valid_mask) - tl.load(offsets + class_index, valid_mask)
    is_updated = (tl.where(_uses_gradient(step), pair_count, 0) > 0) | EVERY_CLASS
    composed_map = _compose_with_pending(step, pending + 4 * class_index, index // 2, index % 2, valid_mask)
    tl.debug_barrier()  # Each entry is computed from two others.
    tl.store(
        pending + 4 * class_index + index,
        tl.where(is_updated, (index % 3 == 0).to(tl.float64), composed_map),
        valid_mask,
    )
