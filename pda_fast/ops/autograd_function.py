"""The fused loss as an autograd function, for eager calls. custom_ops.py is the traceable equivalent."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pda_fast.ops import passes
from pda_fast.ops.execution_plan import ExecutionPlan
from pda_fast.ops.kernel_args import LOSS_STATS_SIZE, UpstreamGrads
from pda_fast.ops.loss_args import LossArgs
from pda_fast.utils.torch_internals import call_eagerly, disable_torch_function, get_version_counter

_get_node = itemgetter(0)


def compute_fused_loss(plan: ExecutionPlan, args: LossArgs) -> tuple[Tensor, Tensor]:
    """Returns the differentiable 0-d loss, and `loss_stats`."""
    loss_stats = args.seed.new_empty(LOSS_STATS_SIZE, dtype=torch.float32)
    call_args = (plan, args, loss_stats)
    if args.lazy_state is None:
        return _FusedLoss.apply(call_args, args.features, *args.parameters), loss_stats
    # The lock also covers `apply`, which acquires each parameter's mutex with the GIL held
    # and so could deadlock with a thread that reads them.
    with args.lazy_state.lock:
        return _FusedLoss.apply(call_args, args.features, *args.parameters), loss_stats


def build_double_backward_error() -> RuntimeError:
    """Returns the error for a backward pass that was started with `create_graph=True`."""
    return RuntimeError(
        "The fused backends have no second derivative, so create_graph=True would lose terms; "
        'build the loss with backend="reference".'
    )


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[ExecutionPlan, LossArgs, Tensor], *differentiable: Tensor) -> Tensor:
        plan, args, loss_stats = call
        loss, saved_storage = passes.run_forward(plan, args, loss_stats)
        # Storing `args` itself would keep the inputs alive for as long as the loss.
        ctx.constants = (plan, loss_stats, args.reverse, args.gain, args.lazy_state)
        if args.lazy_state is None:  # Saving the parameters makes autograd raise if they are modified.
            ctx.save_for_backward(saved_storage, *args.parameters)
        else:  # A saved parameter would count as an alias, which makes the optimizer flush.
            ctx.save_for_backward(saved_storage)
            ctx.versions = list(map(get_version_counter, args.parameters))
        return loss

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # A compiled function called backward on an eager loss.
            return call_eagerly(_FusedLoss.backward, ctx, loss_grad)
        if torch.is_grad_enabled():
            raise build_double_backward_error()
        plan, loss_stats, reverse, gain, lazy_state = ctx.constants
        # `ctx.saved_tensors` holds copies under checkpointing or other saved-tensor hooks.
        saved_storage, *parameters = ctx.saved_tensors
        parameters = parameters or lazy_state.parameters
        if type(loss_grad) is not Tensor:  # A subclass may have no storage for the kernels to read.
            loss_grad = loss_stats.new_tensor(loss_grad.item())
        with disable_torch_function():
            if lazy_state is not None and ctx.versions != list(map(get_version_counter, parameters)):
                raise RuntimeError(
                    "The discriminators' parameters were modified by an inplace operation, such as "
                    "SelectiveSGD.step(), between this loss's forward and backward; step after backward."
                )
            upstream_grads = UpstreamGrads(loss_grad, reverse, gain)
            feature_grad, scale, gradients = passes.run_backward(
                plan, upstream_grads, loss_stats, saved_storage, parameters, lazy_state
            )
            if plan.defers_gradients:
                gradients = lazy_state.defer_gradients(plan, saved_storage, scale)
                if lazy_state.try_assign_gradients(gradients, map(_get_node, ctx.next_functions[1:])):
                    gradients = []
        parameter_grads: list[Any] = gradients or [None] * len(parameters)
        return None, feature_grad if plan.options.need_feature_grad else None, *parameter_grads
