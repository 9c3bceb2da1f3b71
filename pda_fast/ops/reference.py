"""The loss in plain PyTorch, for any device and for float64: the reference implementation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pda_fast.ops import kernel_args
from pda_fast.ops.hashing import compute_dropout_mask
from pda_fast.ops.kernel_args import Dropout, Weighting
from pda_fast.ops.loss_args import LossArgs
from pda_fast.ops.pair_weights import compute_pair_weights, sample_pairs


def compute_dense_logits(
    features: Tensor, parameters: Sequence[Tensor], apply_dropout: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Returns every discriminator's logit [n, K] for `features` [n, D].

    `parameters` are the stacked weights, then the biases. `apply_dropout(activations, layer)` receives each
    hidden layer's activations, [K, n, width].
    """
    layer_count = len(parameters) // 2
    weights = parameters[:layer_count]
    biases = parameters[layer_count:]
    preactivations = functional.linear(
        features.to(weights[0].dtype), weights[0].flatten(0, 1), biases[0].flatten()
    )
    preactivations = preactivations.unflatten(1, biases[0].shape).transpose(0, 1)  # [K, n, width]
    for layer in range(1, layer_count):
        activations = apply_dropout(preactivations.relu(), layer - 1)
        preactivations = torch.baddbmm(biases[layer][:, None], activations, weights[layer].mT)
    return preactivations.squeeze(2).T


def compute_reference_loss(args: LossArgs, weighting: Weighting, dropout: Dropout) -> tuple[Tensor, Tensor]:
    """Returns the 0-d loss and `loss_stats` of `args.parameters`, whose classes start at `first_class`."""
    dtype = torch.promote_types(args.parameters[0].dtype, torch.float32)
    # Sampling needs float64 to select the same pairs as the kernels.
    weight_dtype = kernel_args.get_widest_float(args.features.device) if weighting.pairs_per_sample else dtype
    weights, (target_total, source_total) = compute_pair_weights(weighting, args.is_source, weight_dtype)
    if weighting.pairs_per_sample:
        weights = sample_pairs(weights, weighting.pairs_per_sample, weighting.seed)

    def apply_dropout(activations: Tensor, layer: int) -> Tensor:
        if not dropout.cutoff:
            return activations
        return activations * compute_dropout_mask(dropout, layer, activations.shape) * dropout.scale

    parameters = args.parameters
    if isinstance(args.gain, Tensor) or args.gain != 1:
        parameters = [scale_gradient(parameter, args.gain) for parameter in parameters]
    logits = compute_dense_logits(scale_gradient(args.features, -args.reverse), parameters, apply_dropout)
    weights = weights.narrow(1, dropout.first_class, logits.shape[1]).to(dtype)
    margins = logits * (2 * args.is_source[:, None].to(dtype) - 1)
    loss = -(weights * functional.logsigmoid(margins)).sum()

    stats = (loss.detach(), (weights * (margins > 0)).sum(), weights.sum(), source_total, target_total)
    return loss, torch.stack([value.float() for value in stats])


def scale_gradient(values: Tensor, factor: Tensor | float) -> Tensor:
    """Returns `values` unchanged, and multiplies their gradient by the scalar `factor`."""
    detached_values = values.detach()
    return detached_values + factor * (values - detached_values)
