"""The forward and backward passes on a backend. Factors are saved between them or, if large, recomputed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pda_fast.ops import buffers
from pda_fast.ops.execution_plan import ExecutionPlan
from pda_fast.ops.kernel_args import (
    LOSS_STATS_SIZE,
    BatchInputs,
    Discriminators,
    Dropout,
    Factors,
    Pairs,
    PassArgs,
    SavedBuffers,
    UpstreamGrads,
    Weighting,
)
from pda_fast.ops.launch_recorder import allocate_scratch
from pda_fast.ops.loss_args import LazyUpdates, LossArgs


def run_forward(plan: ExecutionPlan, args: LossArgs, loss_stats: Tensor) -> tuple[Tensor, Tensor]:
    """Fills `loss_stats`. Returns the 0-d loss, and the memory that holds the call's `SavedBuffers`.

    The caller holds the lock of any `args.lazy_state`.
    """
    features, probs, is_source, class_weights, labels, seed, reverse, gain, parameters, lazy_state = args
    loss = loss_stats.new_empty(size=())  # torch parses a tuple faster as a keyword argument.
    saved_storage = buffers.allocate(plan.saved_bytes, torch.uint8, plan.device)
    arguments = (
        loss,
        loss_stats,
        saved_storage,
        features.contiguous(),
        (probs if probs.dtype is torch.float32 else probs.float()).contiguous(),
        is_source.contiguous(),
        None if class_weights is None else class_weights.float().contiguous(),
        None if labels is None else labels.long().contiguous(),
        seed,
        reverse,
        gain,
    )
    if lazy_state is None:
        plan.run_kernels(_launch_forward, *arguments, None, *map(Tensor.contiguous, parameters))
    else:
        plan.run_kernels(_launch_forward, *arguments, lazy_state.pending, *lazy_state.stored)
    return loss, saved_storage


def _launch_forward(
    plan: ExecutionPlan,
    loss: Tensor,
    loss_stats: Tensor,
    memory: Tensor,
    features: Tensor,
    probs: Tensor,
    is_source: Tensor,
    class_weights: Tensor | None,
    labels: Tensor | None,
    seed: Tensor,
    reverse: Tensor | float,
    gain: Tensor | float,
    pending: Tensor | None,
    *stacked: Tensor,
) -> None:
    backend = plan.backend
    options = plan.options
    saved_buffers = plan.unpack_buffers(memory)
    backend.copy_inputs(BatchInputs(features, is_source), seed, saved_buffers)
    weighting = Weighting(
        probs,
        class_weights,
        labels,
        saved_buffers.seed,
        bool(options.balance_domains),
        bool(options.skip_negligible),
        options.pairs_per_sample,
    )
    backend.plan_pairs(
        saved_buffers.batch,
        weighting,
        Pairs(saved_buffers.offsets, saved_buffers.rows, saved_buffers.weights),
        loss_stats,
    )
    discriminators = plan.build_discriminators(stacked, pending)
    feature_grad = saved_buffers.feature_grad if options.need_feature_grad else None
    need_preactivation_grads = plan.saves_factors or feature_grad is not None
    for classes in plan.split_classes():
        pass_args = build_pass_args(plan, saved_buffers, classes)
        chunk_discriminators = discriminators.select_classes(classes)
        backend.run_pass(chunk_discriminators, pass_args, need_preactivation_grads, feature_grad, loss_stats)
        del pass_args  # Frees the scratch buffers for the next chunk to reuse.
    backend.copy_loss(loss_stats, loss, reverse, gain)


def run_backward(
    plan: ExecutionPlan,
    upstream: UpstreamGrads,
    loss_stats: Tensor,
    memory: Tensor,
    parameters: Sequence[Tensor],
    lazy_state: LazyUpdates | None,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns the feature gradient, the 0-d scale of the factors, and the parameter gradients.

    The list is empty unless `plan.stores_gradients`. `loss_stats` and `memory` come from `run_forward`.
    `parameters` and `lazy_state` are read only to recompute factors, or to expand a bit mask.
    """
    feature_grad = buffers.allocate(plan.feature_grad_shape, plan.feature_dtype, plan.device)
    scale = torch.empty_like(upstream.loss_grad)
    gradients = allocate_gradients(plan) if plan.stores_gradients else []
    needs_parameters = plan.layout.has_bit_mask or not plan.saves_factors
    gradient_outputs = () if needs_parameters else gradients
    plan.run_kernels(_launch_backward, scale, feature_grad, loss_stats, memory, *upstream, *gradient_outputs)
    if not (needs_parameters and gradients):
        return feature_grad, scale, gradients
    if lazy_state is None:
        discriminators = plan.build_discriminators([parameter.contiguous() for parameter in parameters])
        _store_gradients_from_parameters(plan, memory, discriminators, scale, gradients)
    else:
        with lazy_state.lock:
            discriminators = plan.build_discriminators(lazy_state.stored, lazy_state.pending)
            _store_gradients_from_parameters(plan, memory, discriminators, scale, gradients)
    return feature_grad, scale, gradients


def _launch_backward(
    plan: ExecutionPlan,
    scale: Tensor,
    reversed_grad: Tensor,
    loss_stats: Tensor,
    memory: Tensor,
    loss_grad: Tensor,
    reverse: Tensor | float,
    gain: Tensor | float,
    *gradients: Tensor,
) -> None:
    saved_buffers = plan.unpack_buffers(memory)
    upstream_grads = UpstreamGrads(loss_grad, reverse, gain)
    plan.backend.start_backward(upstream_grads, loss_stats, saved_buffers.feature_grad, reversed_grad, scale)
    if gradients:
        plan.backend.store_gradients(
            plan.build_discriminators(gradients), build_pass_args(plan, saved_buffers), scale
        )


def _store_gradients_from_parameters(
    plan: ExecutionPlan,
    memory: Tensor,
    discriminators: Discriminators,
    scale: Tensor,
    gradients: list[Tensor],
) -> None:
    saved_buffers = plan.unpack_buffers(memory)
    gradient_outputs = plan.build_discriminators(gradients)
    unused_loss_stats = scale.new_zeros(LOSS_STATS_SIZE)
    for classes in plan.split_classes():
        pass_args = build_pass_args(plan, saved_buffers, classes)
        chunk_discriminators = discriminators.select_classes(classes)
        if not plan.saves_factors:
            plan.backend.run_pass(chunk_discriminators, pass_args, True, None, unused_loss_stats)
        pass_args = pass_args._replace(discriminators=chunk_discriminators)
        plan.backend.store_gradients(gradient_outputs.select_classes(classes), pass_args, scale)
        del pass_args  # Frees the scratch buffers for the next chunk to reuse.


def allocate_gradients(plan: ExecutionPlan) -> list[Tensor]:
    """Returns an uninitialized gradient for each parameter."""
    return [buffers.allocate(shape, plan.parameter_dtype, plan.device) for shape in plan.parameter_shapes]


def build_pass_args(plan: ExecutionPlan, saved: SavedBuffers, classes: range | None = None) -> PassArgs:
    """Returns the arguments of a pass over `classes`, by default all of this rank's.

    Unless `plan.saves_factors`, the factors are uninitialized scratch buffers.
    """
    classes = classes or range(plan.class_count)
    first_class = plan.options.first_class + classes.start
    if plan.saves_factors:
        factors = Factors(saved.matrix, saved.logit_grads)
    else:
        pair_capacity = min(len(saved.rows), plan.row_count * len(classes))
        factors = Factors(
            allocate_scratch((pair_capacity, plan.layout.row_stride), plan.dtype, plan.device),
            allocate_scratch((pair_capacity,), torch.float32, plan.device),
        )
    return PassArgs(
        saved.batch,
        Pairs(saved.offsets[first_class : first_class + len(classes) + 1], saved.rows, saved.weights),
        factors,
        Dropout(saved.seed, first_class, plan.options.dropout_cutoff),
    )
