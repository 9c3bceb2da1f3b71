"""The feature gradient as one dense GEMM over the classes that have pairs."""

from functools import cache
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
    compute_max_logit_grad,
    load_scaled_grads,
    load_slot_range,
    load_weights,
    make_bounds_mask,
    make_range,
)
from pda_fast.ops.triton.tiles import choose_tiles

BLOCK = constexpr(1024)


class ActiveClasses(NamedTuple):
    """The classes that have pairs, in order."""

    classes: Tensor  # [K + 1]; the last entry is their count.
    slots: Tensor  # [K, n]: each row's index in the factors, or -1.


def add_dense_feature_grad(
    discriminators: Discriminators, pass_args: PassArgs, weight: StackedParameter, feature_grad: Tensor
) -> None:
    """Adds to the float32 `feature_grad` [n, D]. `weight` is the first layer's."""
    row_count, in_features = feature_grad.shape
    out_features = discriminators.layout.widths[1]
    class_count = discriminators.class_count
    device = feature_grad.device
    active_classes = ActiveClasses(
        *(
            allocate_scratch((size,), torch.int32, device)
            for size in (class_count + 1, class_count * row_count)
        )
    )
    launch_kernel(_index_active_classes, class_count, device, (pass_args.pairs, active_classes, row_count))

    tiles = choose_tiles("features", pass_args, row_count, in_features, out_features)
    tile_count = cdiv(row_count, tiles.block_m) * cdiv(in_features, tiles.block_n)
    split_count = _choose_split_count(
        tile_count,
        hardware.get_device_limits(device).multiprocessor_count * tiles.programs_per_multiprocessor,
        class_count * cdiv(out_features, 4 * tiles.block_k),
    )
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    split_sums = (
        feature_grad.new_zeros(split_count, row_count, in_features) if is_deterministic else feature_grad
    )
    preactivation_grads = launching.get_preactivation_grads(discriminators, pass_args, 0)
    split_stride = row_count * in_features * is_deterministic
    launch_kernel(
        _sum_over_classes,
        tile_count * split_count,
        device,
        (
            pass_args.pairs,
            active_classes,
            class_count,
            pass_args.factors.logit_grads,
            preactivation_grads,
            weight,
            pass_args.batch.features,
            row_count,
            split_sums,
            split_stride,
        ),
        IN=in_features,
        OUT=out_features,
        ROW_STRIDE=discriminators.layout.row_stride,
        PRECISION=launching.get_dot_precision(pass_args),
        **tiles.options,
    )
    if is_deterministic:
        feature_grad += split_sums.sum(0)


@cache
def _choose_split_count(tiles: int, resident_programs: int, max_splits: int) -> int:
    """Returns the split-K factor that leaves the fewest multiprocessors idle in the last wave."""

    def estimate_time(splits: int) -> float:
        return cdiv(tiles * splits, resident_programs) * (1 / splits + 2 / max_splits)

    return min(range(1, min(max_splits, resident_programs) + 1), key=estimate_time)


@triton.jit(do_not_specialize=["row_count"])
def _index_active_classes(pairs: Pairs, active: ActiveClasses, row_count: tensor) -> None:
    """Fills `active`, with one program per class."""
    class_index = tl.program_id(0).to(tl.int64)
    begin, end, first_pair = load_slot_range(pairs, class_index)
    is_last_class = class_index + 1 == tl.num_programs(0)
    if (begin < end) | is_last_class:
        active_counts = tl.zeros((BLOCK,), tl.int32)
        for block_start in range(0, class_index, BLOCK):
            other_classes = make_range(block_start, BLOCK)
            pair_counts = tl.load(
                pairs.offsets + other_classes + 1, other_classes < class_index, 0
            ) - tl.load(pairs.offsets + other_classes, other_classes < class_index, 0)
            active_counts += (pair_counts > 0).to(tl.int32)
        active_index = tl.sum(active_counts)
        tl.store(active.classes + class_index + 1, active_index + (begin < end).to(tl.int32), is_last_class)
        tl.store(active.classes + active_index, class_index)
        class_slots = active.slots + active_index.to(tl.int64) * row_count
        for block_start in range(0, row_count, BLOCK):
            tl.store(
                class_slots + make_range(block_start, BLOCK), -1, make_range(block_start, BLOCK) < row_count
            )
        tl.debug_barrier()
        for block_start in range(begin, end, BLOCK):
            slots = make_range(block_start, BLOCK)
            tl.store(class_slots + tl.load(pairs.rows + first_pair + slots, slots < end), slots, slots < end)


@triton.jit
def _load_class_slots(
    active: ActiveClasses, rank: tensor, exists: tensor, row: tensor, row_count: tensor
) -> tuple[tensor, tensor]:
    slots = tl.load(
        active.slots + tl.cast(rank, tl.int64) * row_count + row, (row < row_count) & exists, other=-1
    )
    return tl.load(active.classes + rank, exists, other=0), slots


@triton.jit
def _sum_over_classes(
    pairs: Pairs,
    active: ActiveClasses,
    class_count: tensor,
    logit_grads: tensor,
    preactivation_grads: tensor,
    weight: StackedParameter,
    features: tensor,
    row_count: tensor,
    sums: tensor,
    split_stride: tensor,
    IN: constexpr,
    OUT: constexpr,
    ROW_STRIDE: constexpr,
    PRECISION: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
) -> None:
    """A split-K GEMM over (class, unit), in which a pair that was not selected contributes zeros."""
    COLUMN_TILES: constexpr = (IN + BLOCK_N - 1) // BLOCK_N
    UNIT_BLOCKS: constexpr = (OUT + BLOCK_K - 1) // BLOCK_K
    DTYPE: constexpr = features.dtype.element_ty
    program_id = tl.program_id(0).to(tl.int64)
    row_tiles = tl.cdiv(row_count, BLOCK_M)
    columns = make_range(program_id % COLUMN_TILES * BLOCK_N, BLOCK_N)
    row = make_range(program_id // COLUMN_TILES % row_tiles * BLOCK_M, BLOCK_M)
    split_index = program_id // COLUMN_TILES // row_tiles
    split_count = tl.num_programs(0) // COLUMN_TILES // row_tiles
    # The loop over classes and unit blocks is flattened, so that Triton pipelines its loads.
    step_count = tl.load(active.classes + class_count).to(tl.int64) * UNIT_BLOCKS
    begin = (step_count * split_index // split_count).to(tl.int32)
    end = (step_count * (split_index + 1) // split_count).to(tl.int32)
    max_grad = compute_max_logit_grad(
        logit_grads, 0, tl.load(pairs.offsets + class_count) - tl.load(pairs.offsets), DTYPE
    )
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    class_index, slots = _load_class_slots(active, begin // UNIT_BLOCKS, begin < end, row, row_count)
    for step in range(begin, end):
        units = make_range(step % UNIT_BLOCKS * BLOCK_K, BLOCK_K)
        grad_tile = load_scaled_grads(
            preactivation_grads, logit_grads, max_grad, slots.to(tl.int64), slots >= 0, units, OUT, ROW_STRIDE
        ).to(DTYPE)
        weight_tile = load_weights(weight, class_index.to(tl.int64), units, columns, OUT, IN)
        # Prefetch the next iteration's indices, so that its loads do not stall on them.
        class_index, slots = _load_class_slots(
            active, (step + 1) // UNIT_BLOCKS, step + 1 < end, row, row_count
        )
        accumulator = tl.dot(grad_tile, weight_tile.to(DTYPE), accumulator, input_precision=PRECISION)
    offsets = split_index * split_stride + row[:, None] * IN + columns[None, :]
    tl.atomic_add(
        sums + offsets,
        accumulator * max_grad,
        (row < row_count)[:, None] & make_bounds_mask(columns, IN)[None, :],
        sem="relaxed",
    )
