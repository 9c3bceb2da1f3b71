"""Backpropagates each pair's preactivation gradients through one layer."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from pda_fast.ops.kernel_args import Discriminators, Pairs, PassArgs
from pda_fast.ops.triton import launching
from pda_fast.ops.triton.launching import StackedParameter, cdiv, launch_kernel
from pda_fast.ops.triton.tile_ops import (
    decode_program_id,
    is_prescaled,
    load_preactivation_grads,
    load_slot_range,
    load_tile,
    load_weights,
    make_bounds_mask,
    make_range,
)
from pda_fast.ops.triton.tiles import choose_tiles


def propagate_to_hidden(
    discriminators: Discriminators, pass_args: PassArgs, layer: int, weight: StackedParameter
) -> None:
    """Computes the preactivation gradients of `layer - 1` from those of `layer`, whose `weight` is given."""
    _launch_backward(
        discriminators,
        pass_args,
        layer,
        weight,
        launching.get_preactivation_grads(discriminators, pass_args, layer - 1),
    )


def propagate_to_features(
    discriminators: Discriminators, pass_args: PassArgs, weight: StackedParameter, feature_grad: Tensor
) -> None:
    """Adds to `feature_grad` with atomics, so its last bits vary between runs."""
    _launch_backward(discriminators, pass_args, 0, weight, feature_grad)


def _launch_backward(
    discriminators: Discriminators,
    pass_args: PassArgs,
    layer: int,
    weight: StackedParameter,
    input_grads: Tensor | None,
) -> None:
    in_features, out_features = discriminators.layout.widths[layer : layer + 2]
    inputs, _ = launching.get_layer_inputs(discriminators, pass_args, layer)
    tiles = choose_tiles("backward", pass_args, pass_args.batch.features.shape[0], in_features, out_features)
    split_count = launching.count_splits(pass_args, tiles.block_m * tiles.tiles_per_program)
    preactivation_grads = launching.get_preactivation_grads(discriminators, pass_args, layer)
    launch_kernel(
        _backpropagate_layer,
        discriminators.class_count * split_count * cdiv(in_features, tiles.block_n),
        inputs.device,
        (
            pass_args.pairs,
            split_count,
            preactivation_grads,
            weight,
            inputs,
            input_grads,
            None if layer else pass_args.factors.logit_grads,
        ),
        IN=in_features,
        OUT=out_features,
        ROW_STRIDE=discriminators.layout.row_stride,
        SCALE=pass_args.dropout.scale,
        PRECISION=launching.get_dot_precision(pass_args),
        **tiles.options,
    )


@triton.jit
def _backpropagate_layer(
    pairs: Pairs,
    splits: tensor,
    preactivation_grads: tensor,
    weight: StackedParameter,
    inputs: tensor,
    input_grads: tensor,
    logit_grads: tensor,
    IN: constexpr,
    OUT: constexpr,
    ROW_STRIDE: constexpr,
    SCALE: constexpr,
    PRECISION: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
) -> None:
    """Stores the previous layer's gradients or, given `logit_grads`, adds to the feature gradient."""
    class_index, split_index, tile_index = decode_program_id(splits, (IN + BLOCK_N - 1) // BLOCK_N)
    slot_begin, slot_end, first_pair = load_slot_range(pairs, class_index)
    columns = make_range(tile_index * BLOCK_N, BLOCK_N)
    for block_start in tl.range(
        slot_begin + split_index * BLOCK_M, slot_end, splits * BLOCK_M, disable_licm=True
    ):
        slots = make_range(block_start, BLOCK_M)
        valid_mask = slots < slot_end
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first_unit in range(0, OUT, BLOCK_K):
            units = make_range(first_unit, BLOCK_K)
            grad_tile = load_preactivation_grads(
                preactivation_grads, slots, valid_mask, units, OUT, ROW_STRIDE
            ).to(inputs.dtype.element_ty)
            weight_tile = load_weights(weight, class_index, units, columns, OUT, IN)
            accumulator = tl.dot(
                grad_tile, weight_tile.to(grad_tile.dtype), accumulator, input_precision=PRECISION
            )
        mask = valid_mask[:, None] & make_bounds_mask(columns, IN)[None, :]
        if logit_grads is None:
            rounded_grads = (SCALE * accumulator).to(input_grads.dtype.element_ty)
            is_active = load_tile(inputs, slots, valid_mask, columns, IN, ROW_STRIDE) > 0
            tl.store(
                input_grads + slots[:, None] * ROW_STRIDE + columns[None, :],
                tl.where(is_active, rounded_grads, 0.0),
                mask,
            )
        else:
            rows = tl.load(pairs.rows + first_pair + slots, valid_mask, other=0).to(tl.int64)
            if preactivation_grads is None or not is_prescaled(preactivation_grads.dtype):
                accumulator *= tl.load(logit_grads + slots, valid_mask, other=0.0)[:, None]
            tl.atomic_add(
                input_grads + rows[:, None] * IN + columns[None, :], accumulator, mask, sem="relaxed"
            )
