"""Validates a call and selects its implementation, once per combination of shapes, dtypes and options."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from pda_fast.loss import validation
from pda_fast.ops.autograd_function import compute_fused_loss
from pda_fast.ops.backend_selection import choose_backend, get_compute_dtype
from pda_fast.ops.backends import BACKENDS
from pda_fast.ops.custom_ops import compute_traced_loss
from pda_fast.ops.execution_plan import ExecutionPlan, PlanOptions, add_to_plan_cache, plan_cache
from pda_fast.ops.kernel_args import KERNEL_DTYPES, Dropout, Weighting, compute_dropout_cutoff
from pda_fast.ops.loss_args import LossArgs
from pda_fast.ops.reference import compute_reference_loss
from pda_fast.utils.torch_internals import has_torch_dispatch, is_in_dispatch_mode

LossFunction = Callable[[LossArgs], tuple[Tensor, Tensor]]  # Returns the loss and `loss_stats`.


class LossConfig(NamedTuple):
    """The module's settings for one call."""

    backend: str
    num_classes: int
    first_class: int  # The first class index of this rank's shard.
    local_class_count: int
    dropout: float  # 0 in evaluation mode or without hidden layers.
    pairs_per_sample: int  # 0 for exact mode.
    balance_domains: bool
    skip_negligible: bool


_get_metadata = attrgetter("__class__", "shape", "dtype", "device", "layout", "requires_grad")
_get_requires_grad = attrgetter("requires_grad")


def get_loss_function(config: LossConfig, args: LossArgs) -> LossFunction:
    """Returns the function that computes the loss of `args`. Invalid arguments raise."""
    if is_tracing():
        return _build_loss_function(config, args, use_custom_op=True)
    features, probs, is_source, class_weights, labels, _, _, _, parameters, lazy_state = args
    try:
        key = (
            config,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
            torch.are_deterministic_algorithms_enabled(),
            _get_metadata(features),
            _get_metadata(probs),
            _get_metadata(is_source),
            class_weights is not None and _get_metadata(class_weights),
            labels is not None and _get_metadata(labels),
            # SelectiveSGD intercepts any other change to a parameter, and updates `signature`.
            lazy_state is not None and lazy_state.signature,
            *map(_get_metadata if lazy_state is None else _get_requires_grad, parameters),
        )
        return plan_cache[key]
    except KeyError:
        pass
    # An argument is not a tensor, which the validation reports, or has a symbolic shape.
    except (AttributeError, TypeError):
        return _build_loss_function(config, args, use_custom_op=True)
    tensors = (features, probs, is_source, class_weights, labels, *parameters)
    return add_to_plan_cache(key, _build_loss_function(config, args, any(map(has_torch_dispatch, tensors))))


def is_tracing() -> bool:
    """Returns whether operators are being recorded, so that a direct call to the kernels would be missed."""
    return torch.compiler.is_compiling() or is_in_dispatch_mode() or torch.jit.is_tracing()


def _build_loss_function(config: LossConfig, args: LossArgs, use_custom_op: bool) -> LossFunction:
    validation.check_loss_args(args, config.local_class_count, config.num_classes)
    features = args.features
    parameters = args.parameters
    backend = choose_backend(config.backend, parameters, config.pairs_per_sample, features.shape[0])
    if backend == "reference":
        return partial(_run_reference_backend, config)
    needs_grad = [torch.is_grad_enabled() and parameter.requires_grad for parameter in parameters]
    options = PlanOptions(
        backend_index=BACKENDS.index(backend),
        dtype_index=KERNEL_DTYPES.index(get_compute_dtype(backend, features, parameters[0])),
        feature_dtype_index=KERNEL_DTYPES.index(features.dtype),
        total_class_count=config.num_classes,
        first_class=config.first_class,
        dropout_cutoff=compute_dropout_cutoff(config.dropout),
        pairs_per_sample=config.pairs_per_sample,
        balance_domains=int(config.balance_domains),
        skip_negligible=int(config.skip_negligible),
        need_feature_grad=int(torch.is_grad_enabled() and features.requires_grad),
        need_parameter_grads=int(any(needs_grad)),
        can_defer_gradients=int(args.lazy_state is not None and all(needs_grad)),
    )
    # Eager calls bypass the custom op: dispatcher overhead would double a small step's time.
    if use_custom_op:
        return partial(compute_traced_loss, options)
    return partial(compute_fused_loss, ExecutionPlan(options, features.shape[0], parameters))


def _run_reference_backend(config: LossConfig, args: LossArgs) -> tuple[Tensor, Tensor]:
    if args.lazy_state is not None:
        args.lazy_state.flush()
    weighting = Weighting(
        args.probs,
        args.class_weights,
        args.labels,
        args.seed,
        config.balance_domains,
        config.skip_negligible,
        config.pairs_per_sample,
    )
    dropout = Dropout(args.seed, config.first_class, compute_dropout_cutoff(config.dropout))
    return compute_reference_loss(args, weighting, dropout)
