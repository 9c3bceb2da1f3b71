"""Every discriminator's logit for every row, on the kernels. Only a chunk's activations exist at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pda_fast.ops import buffers
from pda_fast.ops.backend_selection import get_compute_dtype, get_logit_dtype
from pda_fast.ops.backends import Backend, load_backend
from pda_fast.ops.execution_plan import split_range
from pda_fast.ops.kernel_args import (
    LOSS_STATS_SIZE,
    BatchInputs,
    Discriminators,
    Dropout,
    Factors,
    Pairs,
    PassArgs,
    compute_forward_layout,
    draw_seed,
    get_widths,
)
from pda_fast.ops.reference import compute_dense_logits

_MAX_CHUNK_PAIRS = 2**26
_LIBRARY_CHUNK_ELEMENTS = 2**21


def is_library_faster(backend_name: str, parameter: Tensor) -> bool:
    """Returns whether to use `compute_library_logits` for parameters like `parameter`."""
    if backend_name != "cpu" or get_logit_dtype(parameter) != torch.bfloat16:
        return backend_name == "reference"
    from pda_fast.ops.cpu import is_library_bfloat16_faster

    return is_library_bfloat16_faster()


def compute_library_logits(features: Tensor, parameters: Sequence[Tensor], dropout: float) -> Tensor:
    """Returns the [n, K] logits of [n, D] `features` in plain PyTorch, a chunk of classes at a time."""
    classes_per_chunk = _LIBRARY_CHUNK_ELEMENTS // max(1, len(features) * max(get_widths(parameters)[1:]))
    class_chunks = zip(*(parameter.split(max(classes_per_chunk, 1)) for parameter in parameters), strict=True)
    return torch.cat(
        [
            compute_dense_logits(features, chunk, lambda x, _: functional.dropout(x, dropout))
            for chunk in class_chunks
        ],
        1,
    )


def compute_all_logits(
    backend_name: str,
    features: Tensor,
    parameters: Sequence[Tensor],
    momenta: Sequence[Tensor],
    pending: Tensor | None,
    dropout_cutoff: int,
) -> Tensor:
    """Returns the [n, K] logits of [n, D] `features`, in the dtype that plain PyTorch would give.

    `parameters`, `momenta` and `pending` are as in `Discriminators`, and `dropout_cutoff` as in `Dropout`.
    """
    features = features.to(get_compute_dtype(backend_name, features, parameters[0])).contiguous()
    layout = compute_forward_layout(get_widths(parameters), features.is_cpu)
    discriminators = Discriminators(list(map(Tensor.contiguous, parameters)), momenta, pending, layout)
    shape = (features.shape[0], discriminators.class_count)
    logits = features.new_empty(size=shape, dtype=get_logit_dtype(parameters[0]))
    backend: Any = load_backend(backend_name)
    if backend_name == "cpu":
        dropout = Dropout(draw_seed(features, bool(dropout_cutoff)), 0, dropout_cutoff)
        backend.compute_logit_matrix(discriminators, features, dropout, logits)
    else:
        _compute_in_chunks(backend, discriminators, features, dropout_cutoff, logits)
    return logits


def _compute_in_chunks(
    backend: Backend, discriminators: Discriminators, features: Tensor, dropout_cutoff: int, logits: Tensor
) -> None:
    device = features.device
    layout = discriminators.layout
    pair_bytes = max(1, layout.row_stride * features.itemsize)
    max_pairs = min(_MAX_CHUNK_PAIRS, backend.LOGIT_CHUNK_BYTES // pair_bytes)
    unused_loss_stats = logits.new_empty(LOSS_STATS_SIZE, dtype=torch.float32)
    for rows in split_range(len(features), max_pairs):
        row_count = len(rows)
        row_slice = slice(rows.start, rows.stop)
        class_chunks = split_range(discriminators.class_count, max_pairs // row_count)
        pair_capacity = len(class_chunks[0]) * row_count
        offsets = torch.arange(0, pair_capacity + 1, row_count, device=device)
        pair_rows = torch.arange(row_count, dtype=torch.int32, device=device).repeat(len(class_chunks[0]))
        factor_matrix = buffers.allocate((pair_capacity, layout.row_stride), features.dtype, device)
        logit_grads = buffers.allocate((pair_capacity,), torch.float32, device)
        batch = BatchInputs(features[row_slice], pair_rows.view(torch.bool))  # `is_source` is not read.
        seed = draw_seed(features, bool(dropout_cutoff))
        for classes in class_chunks:
            pass_args = PassArgs(
                batch,
                Pairs(offsets[: len(classes) + 1], pair_rows, None),
                Factors(factor_matrix, logit_grads[: len(classes) * row_count]),
                Dropout(seed, classes.start, dropout_cutoff),
            )
            chunk_logits = backend.compute_logits(
                discriminators.select_classes(classes), pass_args, unused_loss_stats
            )
            logits[row_slice, classes.start : classes.stop] = chunk_logits.view(len(classes), row_count).T
