"""Device functions that several kernels share. All indices are 64-bit."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pda_fast.ops.kernel_args import Pairs
from pda_fast.ops.triton.launching import StackedParameter


@triton.jit
def make_range(block_start: tensor, SIZE: constexpr) -> tensor:
    return block_start + tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def make_bounds_mask(indices: tensor, SIZE: constexpr) -> tensor:
    """Returns `indices < SIZE` for an aligned block. It is a constant if the block size divides SIZE."""
    IS_EXACT: constexpr = SIZE // indices.shape[0] * indices.shape[0] == SIZE
    return tl.full(indices.shape, True, tl.int1) if IS_EXACT else indices < SIZE


@triton.jit
def decode_program_id(splits: tensor, TILES: constexpr) -> tuple[tensor, tensor, tensor]:
    """Returns this program's class, its split of the class's pairs, and its column tile."""
    program_id = tl.program_id(0)
    return (program_id // TILES // splits).to(tl.int64), program_id // TILES % splits, program_id % TILES


@triton.jit
def mix_bits(x: tensor) -> tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def hash_combine(key: tensor, counter: tensor) -> tensor:
    """Mirrors `hashing.py`."""
    return mix_bits(key ^ (counter.to(tl.uint32) * 0x9E3779B9))


@triton.jit
def derive_seed_key(seed_pointer: tensor) -> tensor:
    seed = tl.load(seed_pointer)
    return hash_combine(mix_bits(seed.to(tl.uint32)), seed >> 32)


@triton.constexpr_function
def get_first_bit_plane(cutoff: int) -> int:
    return (cutoff & -cutoff).bit_length() - 17


@triton.jit
def compute_keep_mask(row_keys: tensor, first_unit: tensor, CUTOFF: constexpr, UNITS: constexpr) -> tensor:
    """Returns the [rows, UNITS] dropout mask of `hashing.py`. `first_unit` and UNITS are multiples of 32."""
    word_indices = first_unit // 32 + tl.arange(0, UNITS // 32)
    keep_bits = tl.full((row_keys.shape[0], UNITS // 32), 0xFFFFFFFF, tl.uint32)
    for bit_plane in range(get_first_bit_plane(CUTOFF), 16):
        random_bits = hash_combine(row_keys[:, None], 16 * word_indices[None, :] + bit_plane)
        keep_bits = tl.where(
            (tl.full((), CUTOFF >> 16, tl.int32) >> bit_plane & 1) != 0,
            keep_bits & random_bits,
            keep_bits | random_bits,
        )
    unit_bits = (
        keep_bits.to(tl.int32)[:, :, None] & (tl.full((32,), 1, tl.int32) << tl.arange(0, 32))[None, None, :]
    )
    return tl.reshape(unit_bits != 0, (row_keys.shape[0], UNITS))


@triton.jit
def load_slot_range(pairs: Pairs, class_index: tensor) -> tuple[tensor, tensor, tensor]:
    """Returns the class's [begin, end) rows in the factors, and the pair index of factor row 0."""
    first_pair = tl.load(pairs.offsets)
    return (
        tl.load(pairs.offsets + class_index) - first_pair,
        tl.load(pairs.offsets + class_index + 1) - first_pair,
        first_pair,
    )


@triton.jit
def load_input_rows(pairs: Pairs, base: tensor, slots: tensor, end: tensor, GATHER: constexpr) -> tensor:
    """Returns the input row of each slot: a row of the features if GATHER, otherwise of the factors."""
    return tl.load(pairs.rows + base + slots, slots < end, other=0) if GATHER else slots


@triton.jit
def load_current(parameter: StackedParameter, class_index: tensor, index: tensor, mask: tensor) -> tensor:
    """Loads a parameter's elements at `index`, with any pending updates applied."""
    values = tl.load(parameter.data + index, mask, other=0.0)
    if parameter.pending is not None:
        values = tl.load(parameter.pending + 4 * class_index).to(tl.float32) * values.to(tl.float32)
        if parameter.momentum is not None:
            momentum_factor = tl.load(parameter.pending + 4 * class_index + 1).to(tl.float32)
            # A class that the last step updated has no pending update, so its momentum is not loaded.
            values += momentum_factor * tl.load(
                parameter.momentum + index, tl.where(mask, momentum_factor, 0.0) != 0, other=0.0
            ).to(tl.float32)
    return values


@triton.jit
def load_weights(
    weight: StackedParameter,
    class_index: tensor,
    units: tensor,
    columns: tensor,
    OUT: constexpr,
    IN: constexpr,
) -> tensor:
    """Loads the [units, columns] tile of one class's weight."""
    index = (class_index * OUT + units[:, None]) * IN + columns[None, :]
    return load_current(
        weight,
        class_index,
        index,
        make_bounds_mask(units, OUT)[:, None] & make_bounds_mask(columns, IN)[None, :],
    )


@triton.jit
def load_tile(
    matrix: tensor, rows: tensor, valid_mask: tensor, columns: tensor, WIDTH: constexpr, ROW_STRIDE: constexpr
) -> tensor:
    """Loads matrix[rows, columns], with zeros outside `valid_mask` and beyond WIDTH."""
    mask = valid_mask[:, None] & make_bounds_mask(columns, WIDTH)[None, :]
    return tl.load(matrix + rows[:, None] * ROW_STRIDE + columns[None, :], mask, other=0.0)


@triton.jit
def load_preactivation_grads(
    preactivation_grads: tensor,
    slots: tensor,
    valid_mask: tensor,
    units: tensor,
    OUT: constexpr,
    ROW_STRIDE: constexpr,
) -> tensor:
    """Loads a [slots, units] tile. For the head, which stores none, unit 0 has gradient 1."""
    if preactivation_grads is None:
        tile = tl.where(valid_mask[:, None] & (units == 0)[None, :], 1.0, 0.0)
    else:
        tile = load_tile(preactivation_grads, slots, valid_mask, units, OUT, ROW_STRIDE)
    return tile


@triton.constexpr_function
def is_prescaled(preactivation_grads: tl.pointer_type) -> bool:
    """Mirrors `Factors.preactivation_grads_are_scaled`."""
    return bool(preactivation_grads.element_ty == tl.bfloat16)


@triton.jit
def compute_max_logit_grad(logit_grads: tensor, begin: tensor, end: tensor, DTYPE: constexpr) -> tensor:
    """Returns max |logit_grads| for float16, which would underflow without that divisor; otherwise 1."""
    max_grad = 1.0
    if DTYPE.is_fp16():
        running_maxima = tl.full((2048,), 1e-30, tl.float32)
        for block_start in range(begin, end, 2048):
            slots = make_range(block_start, 2048)
            running_maxima = tl.maximum(
                running_maxima, tl.abs(tl.load(logit_grads + slots, slots < end, other=0.0))
            )
        max_grad = tl.max(running_maxima)
    return max_grad


@triton.jit
def load_scaled_grads(
    preactivation_grads: tensor,
    logit_grads: tensor,
    max_grad: tensor,
    slots: tensor,
    valid_mask: tensor,
    units: tensor,
    OUT: constexpr,
    ROW_STRIDE: constexpr,
) -> tensor:
    """Loads d loss / d pre-activation, divided by `max_grad`."""
    tile = load_preactivation_grads(preactivation_grads, slots, valid_mask, units, OUT, ROW_STRIDE)
    if preactivation_grads is None or not is_prescaled(preactivation_grads.dtype):
        tile = (
            tile.to(tl.float32)
            * (tl.load(logit_grads + slots, valid_mask, other=0.0) * (1 / max_grad))[:, None]
        )
    return tile
