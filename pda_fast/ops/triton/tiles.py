"""Tile sizes, tuned on Hopper.

The table is fixed, because an autotuner would rerun kernels that accumulate or update in place.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from pda_fast.ops.kernel_args import PassArgs
from pda_fast.ops.triton import hardware
from pda_fast.ops.triton.hardware import DeviceLimits
from pda_fast.ops.triton.launching import cdiv, get_dot_precision


class TileConfig(NamedTuple):
    """A GEMM's [block_m, block_n] output tile, accumulated over block_k elements per iteration."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    tiles_per_program: int = 1
    max_registers: int | None = None  # A per-thread register limit, which increases occupancy.
    programs_per_multiprocessor: int = 1  # The expected occupancy, for kernels that size their grid by it.

    @property
    def options(self) -> dict[str, Any]:
        block_sizes = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        return block_sizes | {
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "maxnreg": self.max_registers,
        }


# "sparse" is a sampled plan; "short" and "tall" are exact plans with few and many rows. Two tall programs per
# multiprocessor overlap one's epilogue with the other's main loop, which outweighs a few spilled registers.
SIXTEEN_BIT = {
    "forward": {  # [pairs, units]
        "sparse": TileConfig(32, 32, 128, 4, 3, 32),
        "short": TileConfig(64, 128, 64, 4, 4),
        "tall": TileConfig(128, 128, 64, 8, 3, max_registers=128),
    },
    "backward": {  # [pairs, inputs]
        "sparse": TileConfig(16, 128, 32, 4, 3, 256),
        "short": TileConfig(64, 128, 64, 4, 4),
        "tall": TileConfig(128, 128, 64, 8, 3, max_registers=128),
    },
    "features": {  # [rows, inputs], summed over classes and units
        "sparse": TileConfig(64, 64, 32, 4, 2, programs_per_multiprocessor=4),
        "short": TileConfig(128, 128, 32, 4, 4, max_registers=168, programs_per_multiprocessor=3),
        "tall": TileConfig(128, 256, 64, 8, 3),
    },
    "gradient": {  # [units, inputs], summed over pairs
        "sparse": TileConfig(64, 128, 32, 4, 1, 8),
        "short": TileConfig(64, 128, 32, 4, 1, 8),
        "tall": TileConfig(128, 128, 64, 8, 3, 4, max_registers=128),
    },
    "update": {  # The axes match "gradient", but the weights and the momentum need registers too.
        "sparse": TileConfig(32, 128, 16, 4, 1, 8),
        "short": TileConfig(32, 128, 32, 4, 1, 8),
        "tall": TileConfig(64, 128, 64, 8, 3, 4),
    },
    "head": {  # The gradient of the last layer, which has one unit.
        "sparse": TileConfig(16, 128, 16, 4, 1, 4),
        "short": TileConfig(16, 256, 32, 4, 1),
        "tall": TileConfig(16, 64, 64, 4, 5),
    },
}
FLOAT32 = {
    "forward": {"sparse": TileConfig(32, 32, 64, 4, 3, 32), "tall": TileConfig(64, 128, 32, 4, 3)},
    "backward": {"sparse": TileConfig(16, 64, 32, 4, 3, 256), "tall": TileConfig(64, 64, 32, 4, 3)},
    "features": dict.fromkeys(
        ("sparse", "tall"), TileConfig(64, 64, 32, 4, 2, programs_per_multiprocessor=2)
    ),
    "gradient": {"sparse": TileConfig(32, 64, 16, 4, 1, 8), "tall": TileConfig(64, 128, 32, 4, 2, 2)},
    "update": {"sparse": TileConfig(32, 64, 16, 8, 1, 8), "tall": TileConfig(64, 64, 32, 8, 2, 2)},
    "head": {"sparse": TileConfig(16, 64, 16, 4, 1, 8), "tall": TileConfig(16, 64, 32, 4, 3)},
}
# Hopper's wgmma cannot transpose TF32 operands. With two warps Triton emits mma.sync, which can.
TF32 = FLOAT32 | {
    kernel: FLOAT32[kernel] | {"tall": TileConfig(64, 128, 16, 2, 3)} for kernel in ("backward", "gradient")
}


def get_regime(pass_args: PassArgs) -> str:
    """Returns "sparse", "short" or "tall", from the pair capacity: the pair count stays on the device."""
    features = pass_args.batch.features
    class_count = len(pass_args.pairs.offsets) - 1
    if len(features) <= 16 or 4 * len(pass_args.factors.logit_grads) <= len(features) * class_count:
        return "sparse"
    return "short" if len(features) <= 128 and features.dtype != torch.float32 else "tall"


def choose_tiles(kernel: str, pass_args: PassArgs, m: int, n: int, k: int) -> TileConfig:
    """Returns the configuration of `kernel`, a key of the tables, for an [m, k] by [k, n] product."""
    features = pass_args.batch.features
    tile_table = SIXTEEN_BIT
    if features.dtype == torch.float32:
        tile_table = TF32 if get_dot_precision(pass_args) == "tf32" else FLOAT32
    config = tile_table[kernel][get_regime(pass_args)]
    sums_over_pairs = kernel in ("gradient", "update")
    device_limits = hardware.get_device_limits(features.device)
    # With tensor memory, Triton 3.6 and 3.7 compile a loop of several dots to a trap, or fail. Tiles of
    # fewer than 64 rows do not use tensor memory.
    if device_limits.has_tensor_memory and (sums_over_pairs or tile_table is FLOAT32):
        config = config._replace(block_m=min(config.block_m, 32))
    layer_widths = (m, n) if sums_over_pairs else (n, k)
    return _fit_tiles(config, (m, n, k), layer_widths, features.dtype.itemsize, device_limits)


@lru_cache(maxsize=1024)
def _fit_tiles(
    config: TileConfig,
    sizes: tuple[int, int, int],
    layer_widths: tuple[int, int],
    itemsize: int,
    limits: DeviceLimits,
) -> TileConfig:
    """Shrinks the blocks to `sizes` and to the shared memory, but not below `tl.dot`'s minimum of 16."""
    block_m, block_n, block_k = (
        max(16, min(block, 1 << (size - 1).bit_length()))
        for block, size in zip(config[:3], sizes, strict=True)
    )
    if (block_m, block_n, config.num_warps) == (128, 128, 8):  # A half tile is 10% slower, but may pad less.
        halve_m, halve_n = (5 * cdiv(size, 64) <= 8 * cdiv(size, 128) for size in sizes[:2])
        if halve_m or halve_n:
            block_m, block_n = (128, 64) if halve_n else (64, 128)
            config = config._replace(num_warps=4)
    # Other GPUs hold the operands in registers, and odd widths need an address register per element.
    if not limits.is_hopper or any(width % 2 for width in layer_widths):
        num_warps = min(8, max(config.num_warps, block_m * block_n * itemsize // 2**12))
        config = config._replace(num_warps=num_warps, max_registers=None)
    if not limits.is_hopper and itemsize == 4 and block_m >= 64:  # Leaves shared memory for the momentum.
        block_k = 16
    while (
        block_k > 16
        and config.num_stages * (block_m + block_n) * block_k * itemsize > limits.shared_bytes - 2**12
    ):
        block_k //= 2
    return config._replace(block_m=block_m, block_n=block_n, block_k=block_k)
