"""The hidden layers, the weighted BCE, and the last hidden layer's preactivation gradients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from pda_fast.ops.kernel_args import Discriminators, Pairs, PassArgs
from pda_fast.ops.launch_recorder import allocate_scratch
from pda_fast.ops.triton import hardware, launching
from pda_fast.ops.triton.launching import StackedParameter, cdiv, launch_kernel
from pda_fast.ops.triton.tile_ops import (
    compute_keep_mask,
    decode_program_id,
    derive_seed_key,
    hash_combine,
    is_prescaled,
    load_current,
    load_input_rows,
    load_slot_range,
    load_tile,
    make_bounds_mask,
    make_range,
)
from pda_fast.ops.triton.tiles import choose_tiles, get_regime

SCORE_ROWS = constexpr(16)
SCORE_COLUMNS = constexpr(256)
BLOCK = constexpr(2048)


class Head(NamedTuple):
    """The last layer's parameters, and its output buffers."""

    weight: StackedParameter
    bias: StackedParameter
    is_source: Tensor | None
    logit_grads: Tensor  # For pairs without weights, [pairs, tiles]: each tile's partial logit.
    preactivation_grads: Tensor | None  # The last hidden layer's gradients, or None if not needed.
    sums: Tensor | None  # [programs, 4]: partial loss statistics. Atomics would not be deterministic.


def run_forward(
    discriminators: Discriminators,
    pass_args: PassArgs,
    weights: Sequence[StackedParameter],
    need_preactivation_grads: bool,
    loss_stats: Tensor,
) -> None:
    """Runs the hidden layers, whose `weights` are given, and the head. Adds to `loss_stats`."""
    dropout = pass_args.dropout
    device = loss_stats.device
    hidden_count = len(discriminators.layout.preactivation_grads)
    preactivation_grads = (
        launching.get_preactivation_grads(discriminators, pass_args, hidden_count - 1)
        if hidden_count and need_preactivation_grads
        else None
    )

    def make_head(splits: int) -> Head:
        partial_stats = allocate_scratch((discriminators.class_count * splits, 4), torch.float32, device)
        return Head(
            *launching.get_layer(discriminators, hidden_count),
            pass_args.batch.is_source,
            pass_args.factors.logit_grads,
            preactivation_grads,
            partial_stats,
        )

    # A wide tile leaves no registers for the BCE, except in 16 bits on Hopper.
    has_spare_registers = (
        pass_args.batch.features.dtype != torch.float32 and hardware.get_device_limits(device).is_hopper
    )
    can_fuse_head = has_spare_registers or discriminators.layout.widths[-2] <= 64
    head = _run_hidden_layers(
        discriminators,
        pass_args,
        weights,
        lambda splits, tiles: make_head(splits) if tiles == 1 and can_fuse_head else None,
    )
    inputs, input_layout = launching.get_layer_inputs(discriminators, pass_args, hidden_count)
    if head is None:
        splits = launching.count_splits(
            pass_args, SCORE_ROWS.value * (8 if get_regime(pass_args) == "sparse" else 1)
        )
        arguments = (pass_args.pairs, splits, inputs, head := make_head(splits))
        launch_kernel(
            _compute_head_loss,
            discriminators.class_count * splits,
            device,
            arguments,
            SCALE=dropout.scale,
            maxnreg=168,
            **input_layout,
        )
    assert head.sums is not None
    launch_kernel(_reduce_loss_stats, 1, device, (head.sums, len(head.sums), loss_stats), num_warps=8)


def compute_logits(
    discriminators: Discriminators, pass_args: PassArgs, weights: Sequence[StackedParameter]
) -> Tensor:
    """Returns each pair's logit, summed over the column tiles of the last hidden layer."""

    def make_head(splits: int, tiles: int) -> Head:
        partial_terms = allocate_scratch(
            (len(pass_args.factors.logit_grads), tiles), torch.float32, pass_args.factors.logit_grads.device
        )
        return Head(*launching.get_layer(discriminators, len(weights)), None, partial_terms, None, None)

    head = _run_hidden_layers(discriminators, pass_args, weights, make_head)
    assert head is not None
    return head.logit_grads if head.logit_grads.shape[1] == 1 else head.logit_grads.sum(1)


def _run_hidden_layers(
    discriminators: Discriminators,
    pass_args: PassArgs,
    weights: Sequence[StackedParameter],
    make_head: Callable[[int, int], Head | None],
) -> Head | None:
    """`make_head(splits, tiles)` returns the head to fuse into the last hidden layer's kernel, if any."""
    layout = discriminators.layout
    dropout = pass_args.dropout
    head = None
    for layer, out_features in enumerate(layout.widths[1:-1]):
        inputs, input_layout = launching.get_layer_inputs(discriminators, pass_args, layer)
        tile_width = max(out_features, 32)  # A tile holds whole words of the dropout mask.
        tiles = choose_tiles(
            "forward", pass_args, len(pass_args.batch.features), tile_width, input_layout["IN"]
        )
        split_count = launching.count_splits(pass_args, tiles.block_m * tiles.tiles_per_program)
        column_tiles = cdiv(out_features, tiles.block_n)
        head = make_head(split_count, column_tiles) if layer + 1 == len(layout.preactivation_grads) else None
        _, bias = launching.get_layer(discriminators, layer)
        activations, _ = launching.get_layer_inputs(discriminators, pass_args, layer + 1)
        launch_kernel(
            _compute_hidden_layer,
            discriminators.class_count * split_count * column_tiles,
            inputs.device,
            (
                pass_args.pairs,
                split_count,
                inputs,
                weights[layer],
                bias,
                activations,
                head,
                dropout.seed,
                dropout.first_class,
            ),
            OUT=out_features,
            ROW_STRIDE=layout.row_stride,
            LAYER=layer,
            CUTOFF=dropout.cutoff,
            SCALE=dropout.scale,
            SCORE=head is not None,
            PRECISION=launching.get_dot_precision(pass_args),
            **input_layout,
            **tiles.options,
        )
    return head


@triton.jit
def _compute_weighted_bce(
    head: Head,
    pairs: Pairs,
    class_index: tensor,
    base: tensor,
    slots: tensor,
    valid_mask: tensor,
    products: tensor,
) -> tuple[tensor, tensor]:
    """Stores and returns the logit gradients, with the sums of loss, correct weight and weight."""
    rows = tl.load(pairs.rows + base + slots, valid_mask, other=0)
    weights = tl.load(pairs.weights + base + slots, valid_mask, other=0.0)
    sign = tl.where(tl.load(head.is_source + rows, valid_mask, other=0) != 0, 1.0, -1.0)
    margin = sign * (
        products + load_current(head.bias, class_index, class_index, class_index >= 0).to(tl.float32)
    )
    odds = tl.exp(-tl.abs(margin))
    # log(1 + odds), by a Taylor series for small `odds`, where the sum would lose precision.
    taylor_series = odds * (1 - odds * (1 / 2 - odds * (1 / 3 - odds * (1 / 4 - odds * (1 / 5 - odds / 6)))))
    loss = tl.where(odds < 0.0625, taylor_series, tl.log(1 + odds)) - tl.where(margin > 0, 0.0, margin)
    logit_grads = -sign * weights * tl.where(margin > 0, odds, 1.0) / (1 + odds)
    tl.store(head.logit_grads + slots, logit_grads, valid_mask)
    index = tl.arange(0, 4)[None, :]
    partial_terms = tl.where(
        index == 0, loss[:, None], tl.where((index == 2) | (margin > 0)[:, None], 1.0, 0.0)
    )
    return logit_grads, tl.sum(tl.where(valid_mask[:, None], weights[:, None] * partial_terms, 0.0), 0)


@triton.jit
def _store_preactivation_grads(
    preactivation_grads: tensor,
    offsets: tensor,
    mask: tensor,
    is_active: tensor,
    head_weights: tensor,
    logit_grads: tensor,
) -> None:
    grad_tile = (
        head_weights[None, :] * logit_grads[:, None]
        if is_prescaled(preactivation_grads.dtype)
        else head_weights[None, :]
    )
    tl.store(preactivation_grads + offsets, tl.where(is_active, grad_tile, 0.0), mask)


@triton.jit
def _store_sums(head: Head, sums: tensor) -> None:
    tl.store(head.sums + make_range(tl.program_id(0).to(tl.int64) * 4, 4), sums)


@triton.jit
def _compute_hidden_layer(
    pairs: Pairs,
    splits: tensor,
    inputs: tensor,
    weight: StackedParameter,
    bias: StackedParameter,
    activations: tensor,
    head: Head,
    seed: tensor,
    first_class: tensor,
    IN: constexpr,
    IN_STRIDE: constexpr,
    GATHER: constexpr,
    OUT: constexpr,
    ROW_STRIDE: constexpr,
    LAYER: constexpr,
    CUTOFF: constexpr,
    SCALE: constexpr,
    SCORE: constexpr,
    PRECISION: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
) -> None:
    """Computes one hidden layer. With SCORE, it also computes the head and the BCE, or partial logits."""
    COLUMN_TILES: constexpr = (OUT + BLOCK_N - 1) // BLOCK_N
    class_index, split_index, tile_index = decode_program_id(splits, COLUMN_TILES)
    slot_begin, slot_end, first_pair = load_slot_range(pairs, class_index)
    units = make_range(tile_index * BLOCK_N, BLOCK_N)
    unit_mask = make_bounds_mask(units, OUT)
    partial_stats = tl.zeros((4,), tl.float32)
    for block_start in tl.range(
        slot_begin + split_index * BLOCK_M, slot_end, splits * BLOCK_M, disable_licm=True
    ):
        slots = make_range(block_start, BLOCK_M)
        valid_mask = slots < slot_end
        rows = tl.load(pairs.rows + first_pair + slots, valid_mask, other=0).to(tl.int64)
        output_tile = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for column in range(0, IN, BLOCK_K):
            columns = make_range(column, BLOCK_K)
            input_tile = load_tile(inputs, rows if GATHER else slots, valid_mask, columns, IN, IN_STRIDE)
            index = (class_index * OUT + units[None, :]) * IN + columns[:, None]
            weight_tile = load_current(
                weight, class_index, index, unit_mask[None, :] & make_bounds_mask(columns, IN)[:, None]
            )
            output_tile = tl.dot(
                input_tile, weight_tile.to(input_tile.dtype), output_tile, input_precision=PRECISION
            )
        output_tile += load_current(bias, class_index, class_index * OUT + units, unit_mask).to(tl.float32)[
            None, :
        ]
        output_tile = tl.maximum(output_tile, 0.0, propagate_nan=tl.PropagateNan.ALL)
        if CUTOFF:
            key = hash_combine(
                hash_combine(derive_seed_key(seed), tl.full((), LAYER + 1, tl.int32)),
                class_index + first_class,
            )
            keep_mask = compute_keep_mask(hash_combine(key, rows), tile_index * BLOCK_N, CUTOFF, BLOCK_N)
            output_tile = tl.where(keep_mask, output_tile * SCALE, 0.0)
        offsets = slots[:, None] * ROW_STRIDE + units[None, :]
        mask = valid_mask[:, None] & unit_mask[None, :]
        # The head product precedes the store, to shorten the live range of the float32 tile.
        if SCORE:
            head_weights = load_current(head.weight, class_index, class_index * OUT + units, unit_mask).to(
                tl.float32
            )
            products = tl.sum(output_tile * head_weights[None, :], 1)
        if SCORE and pairs.weights is None:
            products += tl.where(
                tile_index == 0,
                load_current(head.bias, class_index, class_index, class_index >= 0).to(tl.float32),
                0.0,
            )
            tl.store(head.logit_grads + slots * COLUMN_TILES + tile_index, products, valid_mask)
        else:
            rounded_activations = output_tile.to(activations.dtype.element_ty)
            tl.store(activations + offsets, rounded_activations, mask)
            if SCORE:
                logit_grads, partial_terms = _compute_weighted_bce(
                    head, pairs, class_index, first_pair, slots, valid_mask, products
                )
                partial_stats += partial_terms
                if head.preactivation_grads is not None:
                    _store_preactivation_grads(
                        head.preactivation_grads,
                        offsets,
                        mask,
                        rounded_activations > 0,
                        SCALE * head_weights,
                        logit_grads,
                    )
    if SCORE and pairs.weights is not None:
        _store_sums(head, partial_stats)


@triton.jit
def _compute_head_loss(
    pairs: Pairs,
    splits: tensor,
    inputs: tensor,
    head: Head,
    IN: constexpr,
    IN_STRIDE: constexpr,
    GATHER: constexpr,
    SCALE: constexpr,
) -> None:
    """Computes the head and the BCE, where `_compute_hidden_layer` did not fuse them."""
    class_index, split_index, _ = decode_program_id(splits, 1)
    slot_begin, slot_end, first_pair = load_slot_range(pairs, class_index)
    partial_stats = tl.zeros((4,), tl.float32)
    for block_start in range(slot_begin + split_index * SCORE_ROWS, slot_end, splits * SCORE_ROWS):
        slots = make_range(block_start, SCORE_ROWS)
        valid_mask = slots < slot_end
        rows = load_input_rows(pairs, first_pair, slots, slot_end, GATHER).to(tl.int64)
        products = tl.zeros((SCORE_ROWS, SCORE_COLUMNS), tl.float32)
        for column in range(0, IN, SCORE_COLUMNS):
            columns = make_range(column, SCORE_COLUMNS)
            head_weights = load_current(
                head.weight, class_index, class_index * IN + columns, make_bounds_mask(columns, IN)
            ).to(tl.float32)
            products += (
                load_tile(inputs, rows, valid_mask, columns, IN, IN_STRIDE).to(tl.float32)
                * head_weights[None, :]
            )
        logit_grads, partial_terms = _compute_weighted_bce(
            head, pairs, class_index, first_pair, slots, valid_mask, tl.sum(products, 1)
        )
        partial_stats += partial_terms
        if head.preactivation_grads is not None:
            for column in range(0, IN, SCORE_COLUMNS):
                columns = make_range(column, SCORE_COLUMNS)
                mask = make_bounds_mask(columns, IN)
                head_weights = load_current(head.weight, class_index, class_index * IN + columns, mask).to(
                    tl.float32
                )
                is_active = load_tile(inputs, slots, valid_mask, columns, IN, IN_STRIDE) > 0
                offsets = slots[:, None] * IN_STRIDE + columns[None, :]
                _store_preactivation_grads(
                    head.preactivation_grads,
                    offsets,
                    valid_mask[:, None] & mask[None, :],
                    is_active,
                    SCALE * head_weights,
                    logit_grads,
                )
    _store_sums(head, partial_stats)


@triton.jit(do_not_specialize=["count"])
def _reduce_loss_stats(sums: tensor, count: tensor, loss_stats: tensor) -> None:
    index = tl.arange(0, 4)
    stats_accumulator = tl.zeros((BLOCK, 4), tl.float32)
    for block_start in range(0, count, BLOCK):
        stats_accumulator += load_tile(
            sums, make_range(block_start, BLOCK), make_range(block_start, BLOCK) < count, index, 4, 4
        )
    updated_stats = tl.load(loss_stats + index) + tl.sum(stats_accumulator, 0)
    tl.store(loss_stats + index, updated_stats, index < 3)
