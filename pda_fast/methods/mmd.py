"""Multi-kernel maximum mean discrepancy."""

import torch
from torch import Tensor

BANDWIDTH_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)


def compute_squared_mmd(gram: Tensor, source_count: int) -> Tensor:
    """The unbiased estimate between the first `source_count` rows and the rest, from `gram` [n, n].

    The kernel is a sum of Gaussians, with bandwidths around the median squared distance.
    """
    norms = gram.diagonal()
    distances = (norms[:, None] + norms - 2 * gram).clamp(min=0)
    # Exclude duplicate rows from the median: the kernel divides by it, so it must exceed rounding noise.
    is_distinct = distances > 1e-5 * (norms[:, None] + norms)
    median = distances.detach().where(is_distinct, torch.nan).nanmedian().nan_to_num(1.0)
    kernel = torch.stack([(-distances / (factor * median)).exp() for factor in BANDWIDTH_FACTORS]).sum(0)
    source = slice(source_count)
    target = slice(source_count, None)
    return (
        _compute_off_diagonal_mean(kernel[source, source])
        + _compute_off_diagonal_mean(kernel[target, target])
        - 2 * kernel[source, target].mean()
    )


def _compute_off_diagonal_mean(block: Tensor) -> Tensor:
    if len(block) == 1:  # One row has no pair, so use the biased estimate k(x, x).
        return block[0, 0]
    # `trace()` is avoided because its backward synchronizes with the GPU.
    return (block.sum() - block.diagonal().sum()) / (len(block) * (len(block) - 1))
