"""Merges accumulated batches into one, so that a step reads and writes each class once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pda_fast.ops import buffers
from pda_fast.ops.kernel_args import BatchInputs, Factors, Layout, Pairs, PassArgs


def merge_batches(batches: Sequence[PassArgs], scales: Sequence[Tensor], layout: Layout) -> PassArgs:
    """Returns arguments whose gradient is the sum of those of `batches`, each times its 0-d scale.

    The result is valid only for computing gradients, not for `Backend.run_pass`.
    """
    batch_offsets = torch.stack([batch.pairs.offsets - batch.pairs.offsets[0] for batch in batches])
    offsets = batch_offsets.sum(0)  # [K + 1]
    pair_counts = batch_offsets.diff(dim=1)  # [batches, K]
    # `destinations[b, k]` is the merged index of batch b's first pair of class k.
    destinations = offsets[:-1] + pair_counts.cumsum(0) - pair_counts
    device = offsets.device
    merged_inputs = BatchInputs(*map(torch.cat, zip(*(batch.batch for batch in batches), strict=True)))
    # Reading the pair counts would synchronize with a GPU, so there the padding is copied too, to one row.
    if device.type == "cpu":
        copy_counts = batch_offsets[:, -1].tolist()
    else:
        copy_counts = [len(batch.factors.logit_grads) for batch in batches]
    padding_index = sum(copy_counts)
    merged_rows = buffers.allocate((padding_index + 1,), torch.int32, device)
    merged_factors = Factors(
        buffers.allocate((padding_index + 1, layout.row_stride), merged_inputs.features.dtype, device),
        buffers.allocate((padding_index + 1,), torch.float32, device),
    )

    first_row = 0
    for batch, scale, local_offsets, destination, copy_count in zip(
        batches, scales, batch_offsets, destinations, copy_counts, strict=True
    ):
        pair_index = torch.arange(copy_count, device=device)
        class_index = torch.searchsorted(local_offsets[1:-1], pair_index, right=True)
        merged_index = destination[class_index] + pair_index - local_offsets[class_index]
        merged_index = merged_index.where(pair_index < local_offsets[-1], padding_index)
        source_index = (pair_index + batch.pairs.offsets[0]).clamp(max=len(batch.pairs.rows) - 1)
        merged_rows[merged_index] = batch.pairs.rows[source_index] + first_row
        logit_grads = batch.factors.logit_grads[:copy_count]
        merged_factors.logit_grads[merged_index] = logit_grads * scale
        matrix = batch.factors.matrix[:copy_count]
        if batch.factors.preactivation_grads_are_scaled and layout.preactivation_grads:
            matrix = matrix.to(merged_factors.matrix.dtype, copy=True)
            preactivation_grads = matrix[:, layout.preactivation_grads[0] :]
            if merged_factors.preactivation_grads_are_scaled:
                preactivation_grads.copy_(preactivation_grads.float() * scale)
            else:  # `batch` is merged with a batch of another dtype.
                preactivation_grads /= logit_grads.where(logit_grads != 0, 1)[:, None]
        merged_factors.matrix.index_copy_(0, merged_index, matrix.to(merged_factors.matrix.dtype))
        first_row += len(batch.batch.features)
    return PassArgs(
        merged_inputs,
        Pairs(offsets, merged_rows, merged_factors.logit_grads),
        merged_factors,
        batches[0].dropout,
    )
