"""Forward, weighted BCE and backward to the features: one grouped GEMM for each layer and direction."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from pda_fast.ops.kernel_args import Discriminators, Pairs, PassArgs
from pda_fast.ops.launch_recorder import allocate_scratch
from pda_fast.ops.triton import backward, feature_gradient, forward, launching
from pda_fast.ops.triton.launching import StackedParameter, cdiv, launch_kernel
from pda_fast.ops.triton.tile_ops import load_current, load_slot_range, make_range
from pda_fast.ops.triton.tiles import get_regime

BLOCK = constexpr(4096)


def run_pass(
    discriminators: Discriminators,
    pass_args: PassArgs,
    need_preactivation_grads: bool,
    feature_grad: Tensor | None,
    loss_stats: Tensor,
) -> None:
    """Implements `Backend.run_pass`."""
    hidden_count = len(discriminators.layout.preactivation_grads)
    weights = [_prepare_weight(discriminators, pass_args, layer) for layer in range(max(hidden_count, 1))]
    forward.run_forward(discriminators, pass_args, weights, need_preactivation_grads, loss_stats)
    for layer in range(hidden_count - 1 if need_preactivation_grads else 0, 0, -1):
        backward.propagate_to_hidden(discriminators, pass_args, layer, weights[layer])
    if feature_grad is None:
        return
    # On tensor cores, multiplying the skipped pairs' zeros costs less than an atomic add for each pair.
    uses_dense_gemm = (
        hidden_count and get_regime(pass_args) != "sparse" and pass_args.batch.features.dtype != torch.float32
    )
    if uses_dense_gemm or torch.are_deterministic_algorithms_enabled():
        feature_gradient.add_dense_feature_grad(discriminators, pass_args, weights[0], feature_grad)
    else:
        backward.propagate_to_features(discriminators, pass_args, weights[0], feature_grad)


def compute_logits(discriminators: Discriminators, pass_args: PassArgs, unused_loss_stats: Tensor) -> Tensor:
    """Implements `Backend.compute_logits`."""
    return forward.compute_logits(
        discriminators,
        pass_args,
        [
            _prepare_weight(discriminators, pass_args, layer)
            for layer in range(len(discriminators.layout.preactivation_grads))
        ],
    )


def _prepare_weight(discriminators: Discriminators, pass_args: PassArgs, layer: int) -> StackedParameter:
    """Returns the weight, converted first if needed: tensor cores are fastest on tiles loaded unchanged."""
    weight, _ = launching.get_layer(discriminators, layer)
    dtype = pass_args.batch.features.dtype
    is_converted = weight.pending is None and weight.data.dtype == dtype
    if (
        is_converted
        or dtype == torch.float32
        or get_regime(pass_args) == "sparse"
        or not discriminators.layout.preactivation_grads
    ):
        return weight
    rounded_weight = allocate_scratch(weight.data.shape, dtype, weight.data.device)
    elements_per_class = weight.data.shape[1:].numel()
    split_count = cdiv(elements_per_class, 4 * BLOCK.value)
    arguments = (pass_args.pairs, weight, rounded_weight)
    launch_kernel(
        _round_weights,
        discriminators.class_count * split_count,
        rounded_weight.device,
        arguments,
        SIZE=elements_per_class,
        SPLITS=split_count,
    )
    return StackedParameter(rounded_weight, None, None)


@triton.jit
def _round_weights(
    pairs: Pairs, weight: StackedParameter, rounded_weight: tensor, SIZE: constexpr, SPLITS: constexpr
) -> None:
    """Writes the current weights in the compute dtype, for the classes that have pairs."""
    class_index = tl.program_id(0).to(tl.int64) // SPLITS
    slot_begin, slot_end, _ = load_slot_range(pairs, class_index)
    if slot_begin < slot_end:
        for block_index in range(tl.program_id(0) % SPLITS, (SIZE + BLOCK - 1) // BLOCK, SPLITS):
            offsets = make_range(tl.cast(block_index, tl.int64) * BLOCK, BLOCK)
            tl.store(
                rounded_weight + class_index * SIZE + offsets,
                load_current(weight, class_index, class_index * SIZE + offsets, offsets < SIZE),
                offsets < SIZE,
            )
