"""Counter-based random numbers: nothing is stored, and every backend draws the same ones."""

import torch
from torch import Tensor

from pda_fast.ops.kernel_args import Dropout

_WORD_MASK = 0xFFFFFFFF


def _mix_bits(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int64 tensors."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD_MASK
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD_MASK
    return x ^ (x >> 16)


def _hash_combine(key: Tensor, counter: Tensor | int) -> Tensor:
    return _mix_bits(key ^ (counter * 0x9E3779B9 & _WORD_MASK))


def derive_key(seed: Tensor) -> Tensor:
    """Hashes the 0-d int64 `seed` to a uniform 32-bit integer."""
    return _hash_combine(_mix_bits(seed & _WORD_MASK), seed >> 32)


def compute_dropout_mask(dropout: Dropout, layer: int, shape: torch.Size) -> Tensor:
    """Returns True where dropout keeps a unit of hidden layer `layer`. `shape` is [K, n, units]."""
    class_indices, row_indices, unit_indices = (
        torch.arange(size, device=dropout.seed.device) for size in shape
    )
    word_indices = torch.arange((shape[2] + 31) // 32, device=unit_indices.device)
    key = _hash_combine(derive_key(dropout.seed), layer + 1)
    for counter in (dropout.first_class + class_indices[:, None, None], row_indices[:, None]):
        key = _hash_combine(key, counter)
    # Bit i of a word's j-th hash is bit j of a random 16-bit number for the word's i-th unit, which is kept
    # if that number is at least the threshold. Bits below the threshold's lowest set bit have no effect.
    threshold = dropout.cutoff >> 16
    keep_bits = torch.full((*shape[:2], word_indices.shape[0]), _WORD_MASK, device=unit_indices.device)
    for bit_plane in range(16):
        if threshold % (2 << bit_plane):
            random_bits = _hash_combine(key, 16 * word_indices + bit_plane)
            keep_bits = keep_bits & random_bits if threshold >> bit_plane & 1 else keep_bits | random_bits
    return (keep_bits[..., unit_indices // 32] >> unit_indices % 32 & 1).bool()
