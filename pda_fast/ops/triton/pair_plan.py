"""Selects the pairs on the device, as pair_weights.py defines them, without sorting or synchronizing.

Each program handles a block of classes over all rows. The next kernel reduces its partial sums.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from pda_fast.ops import kernel_args
from pda_fast.ops.kernel_args import BatchInputs, Pairs, Weighting
from pda_fast.ops.launch_recorder import allocate_scratch
from pda_fast.ops.pair_weights import validate_probs
from pda_fast.ops.triton.launching import INTERPRETED, cdiv, launch_kernel
from pda_fast.ops.triton.tile_ops import derive_seed_key, load_tile, make_range

BLOCK = constexpr(512)
FEATURE_BLOCK = constexpr(8192)
BIN_COUNT = constexpr(128)  # Four bins per power of two, for the weights below 2⁻²⁴ of the total.
LOSS = constexpr(kernel_args.LOSS)
SOURCE_WEIGHT = constexpr(kernel_args.SOURCE_WEIGHT)
TARGET_WEIGHT = constexpr(kernel_args.TARGET_WEIGHT)
LOSS_STATS_SIZE = constexpr(kernel_args.LOSS_STATS_SIZE)
NEGATIVE_PROBS = constexpr(kernel_args.NEGATIVE_PROBS)
NEGATIVE_CLASS_WEIGHTS = constexpr(kernel_args.NEGATIVE_CLASS_WEIGHTS)
UNKNOWN_LABEL = constexpr(kernel_args.UNKNOWN_LABEL)
MIN_DAMPED_OVERLAP = constexpr(kernel_args.MIN_DAMPED_OVERLAP)
DAMPING_SLOPE = constexpr(kernel_args.DAMPING_SLOPE)
_MAX_PROGRAMS = 256
_TILE_ELEMENTS = 2048
_ASSERT_OPTIONS = {"debug": True, "sanitize_overflow": False}  # Other kernels compile without asserts.


class WeightTable(NamedTuple):
    """A pair's weight is its domain's scale · γ[class] · probs[row, class]."""

    probs: Tensor
    is_source: Tensor
    labels: Tensor | None
    class_count: int
    gamma: Tensor  # [K] float64
    # [programs, 4] float64: Σ γ · probs for the target and the source, then negative probs and negative γ.
    partial_sums: Tensor


class Selection(NamedTuple):
    """The output of `_sum_inclusion`, from which `_write_pairs` recomputes identical probabilities."""

    inclusion: Tensor  # [K] int64: each class's sum of inclusion probabilities, in units of 2⁻³².
    scalars: Tensor  # [3] float64: target scale, source scale, and the minimum weight that is always kept.


def plan_pairs(batch: BatchInputs, weighting: Weighting, pairs: Pairs, loss_stats: Tensor) -> None:
    """Implements `Backend.plan_pairs`."""
    if INTERPRETED:  # The interpreter skips `tl.device_assert`.
        validate_probs(weighting, batch.is_source)
    row_count, class_count = weighting.probs.shape
    device = loss_stats.device
    element_count = batch.features.numel()
    block_classes = min(1 << (cdiv(class_count, _MAX_PROGRAMS) - 1).bit_length(), 32)
    block_count = cdiv(class_count, block_classes)
    partial_count = block_count + min(cdiv(element_count, FEATURE_BLOCK.value), _MAX_PROGRAMS)
    options = {
        "BLOCK_ROWS": 128 if row_count <= 128 else _TILE_ELEMENTS // max(block_classes, 4),
        "BLOCK_CLASSES": block_classes,
        "num_warps": 8,
        "maxnreg": 255,  # Otherwise ptxas spills to stay within 40 registers on sm_86 and sm_89.
    }
    balance_option = {"BALANCE": weighting.balance_domains}

    def allocate_vector(size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return allocate_scratch((size,), dtype, device)

    gamma = allocate_vector(class_count)
    partial_sums = allocate_vector(4 * partial_count)
    table = WeightTable(weighting.probs, batch.is_source, weighting.labels, class_count, gamma, partial_sums)
    skips_pairs = weighting.skip_negligible and not weighting.pairs_per_sample
    histogram = allocate_vector(BIN_COUNT.value, torch.int64) if skips_pairs else None
    selection = Selection(allocate_vector(class_count, torch.int64), allocate_vector(3))
    is_damped = weighting.balance_domains and weighting.class_weights is None
    class_sums = allocate_vector(2 * class_count) if is_damped else None

    arguments: tuple[Any, ...] = (
        table,
        row_count,
        weighting.class_weights,
        batch.features,
        element_count,
        histogram,
        class_sums,
    )
    launch_kernel(_sum_columns, partial_count, device, arguments, **balance_option, **options)
    if is_damped:
        launch_kernel(
            _damp_class_weights, 1, device, (table, class_sums, block_count), num_warps=8, maxnreg=255
        )
    arguments = (table, row_count, partial_count, histogram)
    if skips_pairs:
        launch_kernel(_build_histogram, block_count, device, arguments, **balance_option, **options)
    options["PAIRS_PER_SAMPLE"] = weighting.pairs_per_sample
    arguments = (*arguments, selection, loss_stats)
    launch_kernel(
        _sum_inclusion, block_count, device, arguments, **balance_option, **options, **_ASSERT_OPTIONS
    )
    arguments = (table, row_count, selection, weighting.seed, pairs, len(pairs.rows))
    launch_kernel(_write_pairs, block_count, device, arguments, **options)


@triton.jit
def _load_probs(
    table: WeightTable, row_count: tensor, row: tensor, class_index: tensor
) -> tuple[tensor, tensor]:
    """Returns a float64 [rows, classes] tile of `probs`, and the [rows, 1] mask of target rows."""
    row = row[:, None]
    class_index = class_index[None, :]
    mask = (row < row_count) & (class_index < table.class_count)
    probs = tl.load(table.probs + row * table.class_count + class_index, mask, other=0.0)
    is_target = tl.load(table.is_source + row, row < row_count, other=1) == 0
    if table.labels is not None:
        labels = tl.where(is_target, -1, tl.load(table.labels + row, row < row_count, other=-1))
        tl.device_assert(labels < table.class_count, UNKNOWN_LABEL)
        probs = tl.where(labels < 0, probs, (labels == class_index).to(tl.float32))
    return probs.to(tl.float64), is_target


@triton.jit
def _load_weights(
    table: WeightTable,
    row_count: tensor,
    row: tensor,
    class_index: tensor,
    target_scale: tensor,
    source_scale: tensor,
) -> tensor:
    """Returns a tile of pair weights. NaN becomes zero, so that invalid inputs select no pairs."""
    probs, is_target = _load_probs(table, row_count, row, class_index)
    gamma = tl.load(table.gamma + class_index, class_index < table.class_count, other=0.0)[None, :]
    weights = tl.where(is_target, target_scale, source_scale) * gamma * probs
    return tl.where(weights > 0, weights, 0.0)


@triton.jit(do_not_specialize=["row_count"])
def _sum_columns(
    table: WeightTable,
    row_count: tensor,
    class_weights: tensor,
    features: tensor,
    element_count: tensor,
    histogram: tensor,
    class_sums: tensor,
    BALANCE: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_CLASSES: constexpr,
) -> None:
    """Computes γ and the partial sums. Programs past the last class scan for non-finite features."""
    program_id = tl.program_id(0)
    block_count = tl.cdiv(table.class_count, BLOCK_CLASSES)
    index = tl.arange(0, 4)
    if program_id < block_count:
        class_index = make_range(program_id * BLOCK_CLASSES, BLOCK_CLASSES)
        target_mass = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float64)
        source_mass = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float64)
        negative_flags = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.int32)
        target_counts = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.int32)
        for block_start in range(0, row_count, BLOCK_ROWS):
            probs, is_target = _load_probs(table, row_count, make_range(block_start, BLOCK_ROWS), class_index)
            target_mass += tl.where(is_target, probs, 0.0)
            source_mass += tl.where(is_target, 0.0, probs)
            negative_flags |= (probs < 0).to(tl.int32)
            target_counts += is_target.to(tl.int32)
        target_sums = tl.sum(target_mass, 0)
        source_sums = tl.sum(source_mass, 0)
        if class_sums is not None:  # [K, 2]
            tl.store(class_sums + 2 * class_index, target_sums, class_index < table.class_count)
            tl.store(class_sums + 2 * class_index + 1, source_sums, class_index < table.class_count)
        if class_weights is None:
            gamma = target_sums / tl.maximum(tl.sum(target_counts, 0), 1).to(tl.float64)
            if BALANCE:
                gamma += (tl.sum(target_counts, 0) == 0).to(tl.float64) / table.class_count
        else:
            gamma = tl.load(class_weights + class_index, class_index < table.class_count, other=0.0).to(
                tl.float64
            )
        tl.store(table.gamma + class_index, gamma, class_index < table.class_count)
        domain_totals = (
            tl.where(index[None, :] == 0, target_sums[:, None], source_sums[:, None]) * gamma[:, None]
        )
        violations = tl.where(index[None, :] == 2, tl.max(negative_flags, 0)[:, None] > 0, gamma[:, None] < 0)
        partial_sum = tl.sum(tl.where(index[None, :] < 2, domain_totals, violations.to(tl.float64)), 0)
    else:
        nan_flags = tl.zeros((FEATURE_BLOCK,), tl.float32)
        scan_programs = tl.num_programs(0) - block_count
        for start in range(
            (program_id - block_count).to(tl.int64) * FEATURE_BLOCK,
            element_count,
            scan_programs * FEATURE_BLOCK,
        ):
            offsets = make_range(start, FEATURE_BLOCK)
            nan_flags += tl.load(features + offsets, offsets < element_count, other=0.0).to(tl.float32) * 0.0
        partial_sum = tl.where(index == 0, tl.sum(nan_flags), 0.0).to(tl.float64)
    tl.store(table.partial_sums + program_id * 4 + index, partial_sum)
    if histogram is not None:
        tl.store(histogram + tl.arange(0, BIN_COUNT), 0, program_id == 0)


@triton.jit
def _load_class_sums(table: WeightTable, class_sums: tensor, class_index: tensor) -> tuple[tensor, tensor]:
    mask = class_index < table.class_count
    target_mass = tl.load(class_sums + 2 * class_index, mask, other=0.0)
    return target_mass, tl.load(class_sums + 2 * class_index + 1, mask, other=0.0)


@triton.jit(do_not_specialize=["block_count"])
def _damp_class_weights(table: WeightTable, class_sums: tensor, block_count: tensor) -> None:
    """One program applies `pair_weights.compute_class_damping` to γ and to the partial sums."""
    target_accumulator = tl.zeros((BLOCK,), tl.float64)
    source_accumulator = tl.zeros((BLOCK,), tl.float64)
    products = tl.zeros((BLOCK,), tl.float64)
    squares = tl.zeros((BLOCK,), tl.float64)
    for block_start in range(0, table.class_count, BLOCK):
        target_mass, source_mass = _load_class_sums(table, class_sums, make_range(block_start, BLOCK))
        target_accumulator += target_mass
        source_accumulator += source_mass
        products += target_mass * source_mass
        squares += target_mass * target_mass
    target_total = tl.sum(target_accumulator)
    source_total = tl.sum(source_accumulator)
    if target_total * source_total > 0:
        # `tl.full` keeps the constants in float64, where a literal would be rounded to float32.
        uniform_probability = tl.full((), 1.0, tl.float64) / table.class_count
        overlap = tl.sum(products) / (target_total * source_total) - uniform_probability
        overlap *= target_total * target_total / tl.sum(squares)
        damping_strength = DAMPING_SLOPE * (overlap - tl.full((), MIN_DAMPED_OVERLAP, tl.float64))
        if damping_strength > 0:
            weighted_targets = tl.zeros((BLOCK,), tl.float64)
            weighted_sources = tl.zeros((BLOCK,), tl.float64)
            for block_start in range(0, table.class_count, BLOCK):
                class_index = make_range(block_start, BLOCK)
                target_mass, source_mass = _load_class_sums(table, class_sums, class_index)
                divisor = 1 + damping_strength * (target_mass / target_total + source_mass / source_total)
                gamma = target_mass / (divisor * divisor)  # The balancing cancels any common factor.
                tl.store(table.gamma + class_index, gamma, class_index < table.class_count)
                weighted_targets += gamma * target_mass
                weighted_sources += gamma * source_mass
            for block_start in range(0, block_count, BLOCK):  # The first row gets the totals.
                block = make_range(block_start, BLOCK)
                target_sums = tl.where(block == 0, tl.sum(weighted_targets), 0.0)
                source_sums = tl.where(block == 0, tl.sum(weighted_sources), 0.0)
                tl.store(table.partial_sums + 4 * block, target_sums, block < block_count)
                tl.store(table.partial_sums + 4 * block + 1, source_sums, block < block_count)


@triton.jit
def _reduce_partial_sums(table: WeightTable, partial_count: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    index = tl.arange(0, 4)
    partial_sums = tl.zeros((BLOCK, 4), tl.float64)
    for block_start in range(0, partial_count, BLOCK):
        partial_sums += load_tile(
            table.partial_sums,
            make_range(block_start, BLOCK),
            make_range(block_start, BLOCK) < partial_count,
            index,
            4,
            4,
        )
    even_columns, odd_columns = tl.split(tl.reshape(tl.sum(partial_sums, 0), (2, 2)))
    target_mass, negative_probs = tl.split(even_columns)
    source_mass, negative_gamma = tl.split(odd_columns)
    return target_mass, source_mass, negative_probs, negative_gamma


@triton.jit
def _compute_domain_scales(
    row_count: tensor, target: tensor, source: tensor, violations: tensor, BALANCE: constexpr
) -> tuple[tensor, tensor]:
    """Returns the target and source scales, or NaN if an input is negative or not finite."""
    one_or_nan = tl.where((violations == 0) & (target + source < float("inf")), 1.0, float("nan")).to(
        tl.float64
    )
    if BALANCE:
        target_scale = 0.5 * one_or_nan / tl.where(target == 0, 1.0, target)
        source_scale = 0.5 * one_or_nan / tl.where(source == 0, 1.0, source)
    else:
        target_scale = one_or_nan / tl.maximum(tl.zeros((), tl.float64) + row_count, 1.0)
        source_scale = target_scale
    return target_scale, source_scale


@triton.jit(do_not_specialize=["row_count", "partial_count"])
def _build_histogram(
    table: WeightTable,
    row_count: tensor,
    partial_count: tensor,
    histogram: tensor,
    BALANCE: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_CLASSES: constexpr,
) -> None:
    """Bins weight / skip budget by its leading bits. Zeros and larger weights go to the last bin."""
    target_mass, source_mass, negative_probs, negative_gamma = _reduce_partial_sums(table, partial_count)
    target_scale, source_scale = _compute_domain_scales(
        row_count, target_mass, source_mass, negative_probs + negative_gamma, BALANCE
    )
    total_weight = target_mass * target_scale + source_mass * source_scale
    inverse_budget = 16777216.0 / tl.where(total_weight > 0, total_weight, 1.0)
    class_index = make_range(tl.program_id(0) * BLOCK_CLASSES, BLOCK_CLASSES)
    bin_counts = tl.zeros((BIN_COUNT,), tl.int32)
    for block_start in range(0, row_count, BLOCK_ROWS):
        weights = _load_weights(
            table, row_count, make_range(block_start, BLOCK_ROWS), class_index, target_scale, source_scale
        )
        leading_bits = ((weights * inverse_budget).to(tl.int64, bitcast=True) >> 50).to(tl.int32)
        bins = tl.where(
            weights > 0,
            tl.minimum(tl.maximum(leading_bits - (4 * 1023 - BIN_COUNT + 1), 0), BIN_COUNT - 1),
            BIN_COUNT - 1,
        )
        bin_counts += tl.histogram(
            tl.reshape(bins, (BLOCK_ROWS * BLOCK_CLASSES,), can_reorder=True), BIN_COUNT
        )
    tl.atomic_add(histogram + tl.arange(0, BIN_COUNT), bin_counts.to(tl.int64), bin_counts > 0, sem="relaxed")


@triton.jit
def _compute_skip_threshold(histogram: tensor) -> tensor:
    """Returns the highest bin edge below which the weights, rounded up to bin edges, fit the budget."""
    bins = tl.arange(0, BIN_COUNT)
    upper_edges = ((bins + (4 * 1023 - BIN_COUNT + 2)).to(tl.int64) << 50).to(tl.float64, bitcast=True)
    cumulative_weight = tl.cumsum(tl.load(histogram + bins).to(tl.float64) * upper_edges, 0)
    return tl.max(tl.where((cumulative_weight <= 1) & (bins < BIN_COUNT - 1), upper_edges, 0.0))


@triton.jit
def _compute_inclusion(weights: tensor, threshold: tensor, PAIRS_PER_SAMPLE: constexpr) -> tensor:
    if PAIRS_PER_SAMPLE:
        inclusion = tl.minimum(weights * (4294967296.0 / threshold), 4294967296.0).to(tl.int64)
    else:
        inclusion = ((weights > 0) & (weights >= threshold)).to(tl.int64) << 32
    return inclusion


@triton.jit(do_not_specialize=["row_count", "partial_count"])
def _sum_inclusion(
    table: WeightTable,
    row_count: tensor,
    partial_count: tensor,
    histogram: tensor,
    selection: Selection,
    loss_stats: tensor,
    BALANCE: constexpr,
    PAIRS_PER_SAMPLE: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_CLASSES: constexpr,
) -> None:
    """Sums each class's inclusion probabilities, and initializes `loss_stats`."""
    target_mass, source_mass, negative_probs, negative_gamma = _reduce_partial_sums(table, partial_count)
    target_scale, source_scale = _compute_domain_scales(
        row_count, target_mass, source_mass, negative_probs + negative_gamma, BALANCE
    )
    total_weight = target_mass * target_scale + source_mass * source_scale
    if PAIRS_PER_SAMPLE:
        threshold = (
            tl.where(total_weight > 0, total_weight, 1.0) / PAIRS_PER_SAMPLE / tl.maximum(row_count, 1)
        )
    else:
        threshold = total_weight * (
            0.0 if histogram is None else _compute_skip_threshold(histogram) / 16777216.0
        )

    class_index = make_range(tl.program_id(0) * BLOCK_CLASSES, BLOCK_CLASSES)
    inclusion = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.int64)
    for block_start in range(0, row_count, BLOCK_ROWS):
        weights = _load_weights(
            table, row_count, make_range(block_start, BLOCK_ROWS), class_index, target_scale, source_scale
        )
        inclusion += _compute_inclusion(weights, threshold, PAIRS_PER_SAMPLE)
    tl.store(selection.inclusion + class_index, tl.sum(inclusion, 0), class_index < table.class_count)

    if tl.program_id(0) == 0:
        tl.store(selection.scalars, target_scale)
        tl.store(selection.scalars + 1, source_scale)
        tl.store(selection.scalars + 2, threshold)
        tl.device_assert(negative_probs == 0, NEGATIVE_PROBS)
        tl.device_assert(negative_gamma == 0, NEGATIVE_CLASS_WEIGHTS)
        index = tl.arange(0, 8)
        initial_stats = tl.where(
            index == SOURCE_WEIGHT,
            source_mass * source_scale,
            tl.where(index == LOSS, total_weight * 0.0, 0.0),
        )
        initial_stats = tl.where(index == TARGET_WEIGHT, target_mass * target_scale, initial_stats)
        tl.store(loss_stats + index, initial_stats.to(tl.float32), index < LOSS_STATS_SIZE)


@triton.jit(do_not_specialize=["row_count", "capacity"])
def _write_pairs(
    table: WeightTable,
    row_count: tensor,
    selection: Selection,
    seed: tensor,
    pairs: Pairs,
    capacity: tensor,
    PAIRS_PER_SAMPLE: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_CLASSES: constexpr,
) -> None:
    """Systematic sampling: a pair is selected where the cumulative probability crosses an integer."""
    first_class = tl.program_id(0) * BLOCK_CLASSES
    class_index = make_range(first_class, BLOCK_CLASSES)
    preceding_inclusion = tl.zeros((2 * BLOCK,), tl.int64)
    target_scale = tl.load(selection.scalars)
    source_scale = tl.load(selection.scalars + 1)
    threshold = tl.load(selection.scalars + 2)
    class_inclusion = tl.load(selection.inclusion + class_index, class_index < table.class_count, other=0)
    for block_start in range(0, first_class, 2 * BLOCK):
        preceding_inclusion += tl.load(
            selection.inclusion + make_range(block_start, 2 * BLOCK),
            make_range(block_start, 2 * BLOCK) < first_class,
            other=0,
        )
    cumulative_inclusion = tl.sum(preceding_inclusion) + tl.cumsum(class_inclusion, 0) - class_inclusion
    if PAIRS_PER_SAMPLE:
        cumulative_inclusion += derive_seed_key(seed).to(tl.int64)
    tl.store(
        pairs.offsets + class_index,
        tl.minimum(cumulative_inclusion >> 32, capacity),
        class_index < table.class_count,
    )
    tl.store(
        pairs.offsets + class_index + 1,
        tl.minimum((cumulative_inclusion + class_inclusion) >> 32, capacity),
        class_index == table.class_count - 1,
    )

    for block_start in range(0, row_count, BLOCK_ROWS):
        row = make_range(block_start, BLOCK_ROWS)
        weights = _load_weights(table, row_count, row, class_index, target_scale, source_scale)
        inclusion = _compute_inclusion(weights, threshold, PAIRS_PER_SAMPLE)
        interval_ends = cumulative_inclusion[None, :] + tl.cumsum(inclusion, 0)
        slot = (interval_ends - inclusion) >> 32
        is_selected = ((interval_ends >> 32) > slot) & (slot < capacity)
        tl.store(
            pairs.rows + slot,
            tl.broadcast_to(row[:, None], (BLOCK_ROWS, BLOCK_CLASSES)).to(tl.int32),
            is_selected,
        )
        tl.store(pairs.weights + slot, tl.maximum(weights, threshold).to(tl.float32), is_selected)
        cumulative_inclusion += tl.sum(inclusion, 0)
