"""The layers that all classes share, as in SAN++. They run once per row, as dense GEMMs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pda_fast.ops.hashing import compute_dropout_mask
from pda_fast.ops.kernel_args import Dropout, compute_dropout_cutoff

# The dropout hash takes a class index. The trunk uses one that no discriminator has.
_TRUNK_CLASS_INDEX = 2**31 - 1


def apply_trunk(
    layers: Iterable[Any], features: Tensor, dropout: float, seed: Tensor | None = None
) -> Tensor:
    """Returns the activations [n, width] of Linear `layers`, each followed by ReLU and dropout.

    The dropout masks come from the 0-d `seed` or, without one, from torch's generator, which is faster.
    """
    activations = features
    for index, layer in enumerate(layers):
        activations = torch.relu(layer(activations.to(layer.weight.dtype)))
        if dropout and seed is None:
            activations = functional.dropout(activations, dropout)
        elif dropout and seed is not None:
            dropout_args = Dropout(seed, _TRUNK_CLASS_INDEX, compute_dropout_cutoff(dropout))
            mask = compute_dropout_mask(dropout_args, index, torch.Size((1, *activations.shape)))
            activations = activations * mask[0] * dropout_args.scale
    return activations
