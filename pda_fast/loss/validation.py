"""Validates arguments before they reach the kernels. No check reads values or synchronizes."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from pda_fast.ops.kernel_args import KERNEL_DTYPES, to_kernel_scalar
from pda_fast.ops.loss_args import LossArgs
from pda_fast.utils.torch_internals import has_torch_dispatch


def check_loss_args(args: LossArgs, local_class_count: int, num_classes: int) -> None:
    """Raises unless `args` are valid for a module with `local_class_count` of `num_classes` classes."""
    check_parameters(args.parameters, local_class_count)
    check_features(args.features, args.parameters[0])
    _check_weighting(args, num_classes)


def check_features(features: Tensor, first_weight: Tensor) -> None:
    """Raises unless `features` [n, D] is a valid input for the layer with `first_weight` [..., D]."""
    check_tensor("features", features, first_weight)
    if features.ndim != 2:
        raise ValueError(
            f"features has shape {list(features.shape)} but must be [rows, in_features, ...]; "
            "add the batch dimension with features[None]."
        )
    if features.shape[1] != first_weight.shape[-1]:
        raise ValueError(
            f"features has {features.shape[1]} columns but in_features is {first_weight.shape[-1]}; "
            f"build the loss with in_features={features.shape[1]}."
        )
    if features.dtype not in (*KERNEL_DTYPES, first_weight.dtype):
        raise TypeError(
            f"features is {features.dtype} but the parameters are {first_weight.dtype}; "
            "pass features.float(), or call .double() on the module."
        )


def check_parameters(parameters: Sequence[Tensor], class_count: int) -> None:
    """Raises unless the stacked weights and biases are consistent. A caller may have replaced any of them."""
    layer_count = len(parameters) // 2
    dtype = parameters[0].dtype
    device = parameters[0].device
    if any(map(is_dtensor, parameters)):
        raise TypeError(
            "The discriminators' parameters are DTensors. Under FSDP2 only calling the module gathers them; "
            "to split the discriminators over ranks in any other way, build the loss with process_group=."
        )
    in_width = parameters[0].shape[-1]
    for layer in range(layer_count):
        weight = parameters[layer]
        bias = parameters[layer_count + layer]
        out_width = weight.shape[1] if layer + 1 < layer_count and weight.ndim == 3 else 1
        expected_shape = [class_count, out_width, in_width]
        if list(weight.shape) != expected_shape or list(bias.shape) != expected_shape[:2]:
            raise ValueError(
                f"weights[{layer}] and biases[{layer}] have shapes {list(weight.shape)} and "
                f"{list(bias.shape)}; give them shapes {expected_shape} and {expected_shape[:2]}."
            )
        if weight.dtype != dtype or bias.dtype != dtype or weight.device != device or bias.device != device:
            raise TypeError(
                f"Layer {layer}'s parameters are not all {dtype} on {device}, as weights[0] is; "
                "convert the whole module with .to()."
            )
        in_width = out_width


def _check_weighting(args: LossArgs, num_classes: int) -> None:
    features, probs, is_source, class_weights, labels, *_ = args
    row_count = features.shape[0]
    check_tensor("probs", probs, features)
    if probs.ndim != 2 or probs.shape[0] != row_count:
        raise ValueError(
            f"probs has shape {list(probs.shape)} but features has {row_count} rows; "
            "pass [rows, num_classes] probabilities, for the source and the target rows alike."
        )
    if probs.shape[1] != num_classes:
        raise ValueError(
            f"probs has {probs.shape[1]} columns but num_classes is {num_classes}; "
            "pass the softmax over all source classes."
        )
    check_tensor("is_source", is_source, features, require_float=False)
    if is_source.dtype != torch.bool:
        raise TypeError(f"is_source is {is_source.dtype} but must be torch.bool; pass is_source.bool().")
    if is_source.shape != (row_count,):
        raise ValueError(
            f"is_source has shape {list(is_source.shape)} but features has {row_count} rows; "
            "pass one flag per row."
        )
    if class_weights is not None:
        check_tensor("class_weights", class_weights, features)
        if class_weights.shape != (num_classes,):
            raise ValueError(
                f"class_weights has shape {list(class_weights.shape)} but num_classes is {num_classes}; "
                "pass one weight for each source class."
            )
    if labels is not None:
        check_tensor("labels", labels, features, require_float=False)
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"labels is {labels.dtype} but must hold class indices; pass labels.long().")


def validate_scalar(name: str, value: Tensor | float, features: Tensor) -> Tensor | float:
    """Returns the argument `name` as `LossArgs` holds it: a float, or a detached 0-d tensor."""
    if not isinstance(value, Tensor):
        if not isinstance(value, int | float):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a float or a 0-d tensor.")
        return value if torch.compiler.is_compiling() else float(value)
    if value.ndim != 0:
        raise ValueError(f"{name} has shape {list(value.shape)}; pass a float or a 0-d tensor.")
    check_tensor(name, value, value if value.is_cpu else features, require_float=False)
    value = value.detach()
    return value if torch.compiler.is_compiling() or has_torch_dispatch(value) else to_kernel_scalar(value)


def validate_seed(seed: Tensor | int, reference: Tensor) -> Tensor:
    """Returns `seed` as a 0-d int64 tensor on the device of `reference`."""
    if isinstance(seed, int):
        return reference.new_full((), seed, dtype=torch.int64)
    check_tensor("seed", seed, reference, require_float=False)
    if seed.ndim != 0 or seed.dtype != torch.int64:
        raise ValueError(
            f"seed is {seed.dtype} with shape {list(seed.shape)}; pass an int or a 0-d int64 tensor."
        )
    return seed


def check_saved_classes(saved: range, expected: range) -> None:
    """Raises if a state that holds the classes `saved` is loaded into a module that holds `expected`."""
    if saved != expected:
        raise ValueError(
            f"This state holds classes {saved.start} to {saved.stop - 1}, but this module has "
            f"{expected.start} to {expected.stop - 1}; load each rank's own state, or save full_state_dict()."
        )


def is_dtensor(value: Tensor) -> bool:
    """Returns whether `value` is a DTensor, without the slow import of that class."""
    if not has_torch_dispatch(value) or (module := sys.modules.get("torch.distributed.tensor")) is None:
        return False
    return isinstance(value, module.DTensor)


def check_tensor(name: str, value: Tensor, reference: Tensor, require_float: bool = True) -> None:
    """Raises unless the argument `name` is a dense, local tensor on the device of `reference`."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{name} is a {type(value).__name__} but must be a tensor; use torch.as_tensor({name})."
        )
    if is_dtensor(value):
        raise TypeError(
            f"{name} is a DTensor; pass {name}.full_tensor(), or this rank's rows as {name}.to_local() "
            "to a loss built with process_group=."
        )
    if value.device != reference.device:
        raise ValueError(
            f"{name} is on {value.device} but the module is on {reference.device}; "
            "move one of them with .to()."
        )
    if value.layout != torch.strided:
        raise TypeError(f"{name} is sparse; pass {name}.to_dense().")
    if require_float and not value.is_floating_point():
        raise TypeError(f"{name} is {value.dtype} but must be floating point; pass {name}.float().")
