"""The passes as custom ops, for `torch.compile` and anything else that traces or intercepts operators."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from pda_fast.ops import passes
from pda_fast.ops.autograd_function import build_double_backward_error
from pda_fast.ops.execution_plan import ExecutionPlan, PlanOptions, get_execution_plan
from pda_fast.ops.kernel_args import LOSS_STATS_SIZE, UpstreamGrads, to_kernel_scalar
from pda_fast.ops.loss_args import LazyUpdates, LossArgs
from pda_fast.utils.torch_internals import disable_torch_function

# An op takes only tensors and numbers, so it finds the optimizer's state here by `LazyUpdates.key`.
lazy_states: "weakref.WeakValueDictionary[int, LazyUpdates]" = weakref.WeakValueDictionary()
_NO_LAZY_STATE = 0


def compute_traced_loss(options: PlanOptions, args: LossArgs) -> tuple[Tensor, Tensor]:
    """Returns the differentiable 0-d loss and `loss_stats`, through the dispatcher."""
    lazy_state = args.lazy_state
    unit_scalar = args.seed.new_ones((), dtype=torch.float32)
    loss, loss_stats, _ = (_forward_op if lazy_state is None else _lazy_forward_op)(
        args.features,
        args.probs.detach(),
        args.is_source,
        None if args.class_weights is None else args.class_weights.detach(),
        args.labels,
        args.seed,
        # `reverse` and `gain` are passed as tensors, so that a new value causes no recompilation.
        unit_scalar * args.reverse,
        unit_scalar * args.gain,
        args.parameters,
        lazy_state.anchor if lazy_state is not None and options.can_defer_gradients else None,
        _NO_LAZY_STATE if lazy_state is None else lazy_state.key,
        list(options),
    )
    return loss, loss_stats.detach()


def _get_plan(options: Sequence[int], row_count: int, parameters: Sequence[Tensor]) -> ExecutionPlan:
    return get_execution_plan(PlanOptions(*map(int, options)), row_count, parameters)


def _find_lazy_state(key: int, parameters: Sequence[Tensor]) -> LazyUpdates | None:
    """Returns None if a traced graph has outlived the optimizer, or runs on other parameters."""
    lazy_state = lazy_states.get(key)
    if lazy_state is None or lazy_state.parameters[0].data_ptr() != parameters[0].data_ptr():
        return None
    lazy_state.synchronize()
    return lazy_state


def _get_backward_parameters(key: int, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns `parameters` or, if the lazy backward op was given none, those of the optimizer."""
    if parameters:
        return parameters
    if (lazy_state := lazy_states.get(key)) is None:
        raise RuntimeError(
            "The SelectiveSGD under which this loss was computed was deleted or replaced before "
            "backward; create the optimizer before the forward pass, and keep a reference to it."
        )
    return lazy_state.stored[: len(lazy_state.parameters)]


def _run_forward(
    features: Tensor,
    probs: Tensor,
    is_source: Tensor,
    class_weights: Tensor | None,
    labels: Tensor | None,
    seed: Tensor,
    reverse: Tensor,
    gain: Tensor,
    parameters: list[Tensor],
    anchor: Tensor | None,
    lazy_key: int,
    options: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss, `loss_stats`, and the backing storage of the `SavedBuffers`."""
    with disable_torch_function():
        lazy_state = _find_lazy_state(lazy_key, parameters)
        gradient_multipliers = (to_kernel_scalar(reverse), to_kernel_scalar(gain))
        args = LossArgs(
            features,
            probs,
            is_source,
            class_weights,
            labels,
            seed,
            *gradient_multipliers,
            parameters,
            lazy_state,
        )
        loss_stats = seed.new_empty(LOSS_STATS_SIZE, dtype=torch.float32)
        with nullcontext() if lazy_state is None else lazy_state.lock:
            loss, saved_storage = passes.run_forward(
                _get_plan(options, len(features), parameters), args, loss_stats
            )
    return loss, loss_stats, saved_storage


def _infer_forward_outputs(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    features, *_, gain, parameters, _, _, options = arguments
    plan = _get_plan(options, features.shape[0], parameters)
    saved_storage = gain.new_empty(plan.saved_bytes, dtype=torch.uint8)
    return gain.new_empty(()), gain.new_empty(LOSS_STATS_SIZE), saved_storage


def _run_backward(
    loss_grad: Tensor,
    reverse: Tensor,
    gain: Tensor,
    loss_stats: Tensor,
    memory: Tensor,
    parameters: list[Tensor],
    row_count: int,
    lazy_key: int,
    options: list[int],
) -> list[Tensor]:
    """Returns the feature gradient, then the parameter gradients or, if those are deferred, the anchor's."""
    with disable_torch_function():
        plan = _get_plan(options, row_count, _get_backward_parameters(lazy_key, parameters))
        lazy_state = lazy_states.get(lazy_key)
        upstream_grads = UpstreamGrads(loss_grad, to_kernel_scalar(reverse), to_kernel_scalar(gain))
        feature_grad, scale, gradients = passes.run_backward(
            plan, upstream_grads, loss_stats, memory, parameters, lazy_state
        )
        if lazy_state is None or not plan.defers_gradients:
            return [feature_grad, *gradients]
        # `memory` is cloned, since a compiled graph may reuse any buffer before the optimizer step.
        lazy_state.register_gradients(lazy_state.defer_gradients(plan, memory.clone(), scale))
        return [feature_grad, torch.zeros_like(scale)]


def _infer_backward_outputs(*arguments: Any) -> list[Tensor]:
    loss_grad, *_, parameters, row_count, lazy_key, options = arguments
    plan = _get_plan(options, row_count, _get_backward_parameters(lazy_key, parameters))
    feature_grad = loss_grad.new_empty(plan.feature_grad_shape, dtype=plan.feature_dtype)
    if plan.defers_gradients:
        return [feature_grad, loss_grad.new_empty(())]
    gradient_shapes = plan.parameter_shapes if plan.stores_gradients else []
    return [
        feature_grad,
        *(loss_grad.new_empty(shape, dtype=plan.parameter_dtype) for shape in gradient_shapes),
    ]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    features, *_, reverse, gain, parameters, _, ctx.lazy_key, ctx.options = inputs
    _, loss_stats, saved_storage = output
    ctx.row_count = features.shape[0]
    ctx.save_for_backward(reverse, gain, loss_stats, saved_storage, *parameters)
    ctx.mark_non_differentiable(loss_stats, saved_storage)
    ctx.set_materialize_grads(False)


def _compute_input_grads(ctx: Any, loss_grad: Tensor, *_: None) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise build_double_backward_error()
    reverse, gain, loss_stats, saved_storage, *parameters = ctx.saved_tensors
    backward_op = _backward_op if ctx.lazy_key == _NO_LAZY_STATE else _lazy_backward_op
    with disable_torch_function():
        plan = _get_plan(ctx.options, ctx.row_count, parameters)
        # A flush changes the strides of lazy parameters, which a compiled backward graph would reject.
        is_recomputed = plan.stores_gradients and not plan.saves_factors
        backward_parameters = parameters if ctx.lazy_key == _NO_LAZY_STATE or is_recomputed else []
        feature_grad, *gradients = backward_op(
            loss_grad,
            reverse,
            gain,
            loss_stats,
            saved_storage,
            backward_parameters,
            ctx.row_count,
            ctx.lazy_key,
            ctx.options,
        )
    anchor_grad = gradients.pop() if plan.defers_gradients else None
    return (
        feature_grad if plan.options.need_feature_grad else None,
        *[None] * 7,  # The inputs from `probs` to `gain` have no gradient.
        gradients or [None] * len(parameters),
        anchor_grad,
        None,
        None,
    )


def _define_ops(name: str, function: Callable[..., Any], infer_outputs: Callable[..., Any]) -> list[Any]:
    """Returns the plain op, and the one that reads `lazy_states` in Python, which a CUDA graph would skip."""
    ops = [
        torch.library.custom_op(f"pda_fast::{prefix}{name}", function, mutates_args=(), tags=tags)
        for prefix, tags in (("", ()), ("lazy_", (torch.Tag.cudagraph_unsafe,)))
    ]
    for op in ops:
        op.register_fake(infer_outputs)
    return ops


_forward_op, _lazy_forward_op = _define_ops("selective_loss", _run_forward, _infer_forward_outputs)
_backward_op, _lazy_backward_op = _define_ops(
    "selective_loss_backward", _run_backward, _infer_backward_outputs
)
_forward_op.register_autograd(_compute_input_grads, setup_context=_setup_context)
_lazy_forward_op.register_autograd(_compute_input_grads, setup_context=_setup_context)
