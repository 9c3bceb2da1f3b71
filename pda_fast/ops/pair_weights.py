"""The weight of each (row, class) pair as a dense matrix: the definition that `plan_pairs` implements."""

import torch
from torch import Tensor

from pda_fast.ops import kernel_args
from pda_fast.ops.hashing import derive_key
from pda_fast.ops.kernel_args import Weighting
from pda_fast.utils.torch_internals import assert_tensor

_FIXED_POINT_ONE = 2**32


def apply_labels(probs: Tensor, is_source: Tensor, labels: Tensor | None) -> Tensor:
    """Returns `probs` [n, K] with a one-hot row for each source row whose entry in `labels` [n] is ≥ 0."""
    if labels is None:
        return probs
    assert_tensor(~(is_source & (labels >= probs.shape[1])).any(), kernel_args.UNKNOWN_LABEL)
    one_hot = labels[:, None] == torch.arange(probs.shape[1], device=probs.device)
    return torch.where((is_source & (labels >= 0))[:, None], one_hot, probs)


def validate_probs(weighting: Weighting, is_source: Tensor) -> Tensor:
    """Returns the detached `probs` [n, K] with the labels applied. Negative weights raise."""
    probs = apply_labels(weighting.probs.detach(), is_source, weighting.labels)
    assert_tensor(~(probs < 0).any(), kernel_args.NEGATIVE_PROBS)
    if weighting.class_weights is not None:
        assert_tensor(~(weighting.class_weights < 0).any(), kernel_args.NEGATIVE_CLASS_WEIGHTS)
    return probs


def compute_class_damping(class_sums: Tensor) -> Tensor:
    """Returns the factor [K] on the default γ, from the target's and the source's sums of probs, [2, K].

    The factor is 1 unless the source batch has the target's class distribution (`ClassWeights.draw`). Such a
    batch is already weighted by γ, so the factor equalizes the class weights, to prevent the target's
    predictions from collapsing to the largest class.
    """
    target_probs, source_probs = class_sums / class_sums.sum(1, keepdim=True)
    # `overlap` is about 0 for a uniform source batch, and 1 if it has the target's class distribution.
    overlap = ((target_probs * source_probs).sum() - 1 / len(target_probs)) / target_probs.square().sum()
    damping_strength = kernel_args.DAMPING_SLOPE * (overlap - kernel_args.MIN_DAMPED_OVERLAP)
    return torch.where(damping_strength > 0, (1 + damping_strength * (target_probs + source_probs)) ** -2, 1)


def compute_pair_weights(
    weighting: Weighting, is_source: Tensor, dtype: torch.dtype = torch.float64
) -> tuple[Tensor, Tensor]:
    """Returns the weights [n, K] in `dtype`, and their totals [2] over the target and the source rows.

    A weight is γ_k · probs[i, k], divided by n or, with `balance_domains`, by twice its domain's total.
    """
    probs = validate_probs(weighting, is_source).to(dtype)
    target_count = (~is_source).sum()
    source_mask = is_source[:, None].to(dtype)
    class_sums = torch.stack([(probs * (1 - source_mask)).sum(0), (probs * source_mask).sum(0)])  # [2, K]
    if weighting.class_weights is not None:
        gamma = weighting.class_weights.detach().to(dtype)
    else:
        gamma = class_sums[0] / target_count.clamp(min=1)
        if weighting.balance_domains:
            gamma = torch.where(target_count == 0, 1 / len(gamma), gamma) * compute_class_damping(class_sums)
    domain_totals = (class_sums * gamma).sum(1, keepdim=True)
    if weighting.balance_domains:
        divisors = 2 * domain_totals.where(domain_totals != 0, 1)
    else:
        divisors = torch.full_like(domain_totals, max(len(probs), 1))
    return probs * (gamma / divisors)[is_source.long()], (domain_totals / divisors)[:, 0]


def sample_pairs(weights: Tensor, pairs_per_sample: int, seed: Tensor) -> Tensor:
    """Returns an unbiased estimate of `weights` [n, K] with at most pairs_per_sample · n nonzero entries.

    A pair of weight w ≥ τ is always kept, and any other with probability w/τ at weight τ. This is systematic
    sampling in class order, in 32-bit fixed point so that all backends select the same pairs.
    """
    threshold = weights.sum() / (pairs_per_sample * len(weights))
    fixed_point_probs = (weights.T / threshold * _FIXED_POINT_ONE).nan_to_num(0)
    inclusion_probability = fixed_point_probs.clamp(max=_FIXED_POINT_ONE).long().flatten()
    cumulative_probability = derive_key(seed) + inclusion_probability.cumsum(0)
    is_selected = (cumulative_probability >> 32) > ((cumulative_probability - inclusion_probability) >> 32)
    return is_selected.view(fixed_point_probs.shape).T * torch.maximum(weights, threshold)
