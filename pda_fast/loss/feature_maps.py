"""Converts feature maps, sequences and source labels to the kernels' input layout: one row per position."""

import torch
from torch import Tensor

from pda_fast.loss.dispatch import is_tracing
from pda_fast.loss.validation import check_tensor
from pda_fast.ops.loss_args import LossArgs
from pda_fast.utils.torch_internals import assert_tensor

_MIN_KERNEL_ELEMENTS = 2**16


def flatten_positions(values: Tensor) -> Tensor:
    """Reshapes [n, C, ...] to [n · positions, C]."""
    return values.movedim(1, -1).flatten(0, -2)


def _flatten_with_kernel(values: Tensor) -> Tensor:
    """Computes `flatten_positions(values)`, with the CPU transposition kernel for large float32 tensors."""
    is_plain_cpu_tensor = (
        not is_tracing() and type(values) is Tensor and values.is_cpu and values.dtype == torch.float32
    )
    if not (is_plain_cpu_tensor and values.numel() >= _MIN_KERNEL_ELEMENTS and values.is_contiguous()):
        return flatten_positions(values)
    from pda_fast.ops.cpu import TransposeMatrices

    return TransposeMatrices.apply(values.flatten(2)).flatten(0, 1)


def flatten_inputs(args: LossArgs, use_kernels: bool = False) -> LossArgs:
    """Returns `args` with one row per position, and with any `labels` expanded to all rows.

    With `use_kernels`, large CPU feature maps are transposed by the C++ extension.
    """
    features, probs, is_source, _, labels, *_ = args
    for name, value in (("features", features), ("probs", probs), ("is_source", is_source)):
        check_tensor(name, value, args.parameters[0], require_float=False)
    if features.ndim < 2:
        return args  # `check_features` reports the invalid shape.
    position_shape = (features.shape[0], *features.shape[2:])
    if labels is not None:
        labels = _expand_labels(labels, is_source, position_shape)
    if features.ndim == 2:
        return args._replace(labels=labels)
    if probs.ndim < 2 or (probs.shape[0], *probs.shape[2:]) != position_shape:
        raise ValueError(
            f"features has shape {list(features.shape)} but probs has {list(probs.shape)}. Pass both as "
            "cross_entropy takes them, [n, in_features, ...] and [n, num_classes, ...] with the same last "
            "axes; or pool the features first, for instance with features.flatten(1)."
        )
    if is_source.shape not in (position_shape[:1], position_shape):
        raise ValueError(
            f"is_source has shape {list(is_source.shape)}; pass one flag per row, with shape "
            f"{list(position_shape[:1])}."
        )
    is_source = is_source.reshape(*is_source.shape, *[1] * (len(position_shape) - is_source.ndim))
    flatten_function = _flatten_with_kernel if use_kernels else flatten_positions
    return args._replace(
        features=flatten_function(features),
        probs=flatten_function(probs),
        is_source=is_source.expand(position_shape).flatten(),
        labels=None if labels is None else labels.flatten(),
    )


def _expand_labels(labels: Tensor, is_source: Tensor, position_shape: tuple[int, ...]) -> Tensor:
    """Returns `labels` in `position_shape`, given one entry per row or one per source row in order."""
    check_tensor("labels", labels, is_source, require_float=False)
    if labels.shape == position_shape:
        return labels
    message = "labels must have an entry for every row, or one for each source row."
    if (
        labels.ndim != len(position_shape)
        or labels.shape[1:] != position_shape[1:]
        or is_source.shape != position_shape[:1]
    ):
        raise ValueError(
            f"{message} Its shape is {list(labels.shape)}, and that for every row is {list(position_shape)}."
        )
    assert_tensor(is_source.sum() == labels.shape[0], message)
    unlabeled_row = labels.new_full((1, *position_shape[1:]), -1, dtype=torch.int64)
    return torch.cat([unlabeled_row, labels])[is_source.cumsum(0)]
