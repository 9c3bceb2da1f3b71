"""The updates that `SelectiveSGD` has deferred, and the stored tensors that they apply to."""

import itertools
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor

from pda_fast.ops import custom_ops, passes
from pda_fast.ops.backends import Backend
from pda_fast.ops.execution_plan import ExecutionPlan
from pda_fast.ops.kernel_args import (
    BatchInputs,
    Discriminators,
    Dropout,
    Factors,
    Pairs,
    PassArgs,
    compute_layout,
    get_widest_float,
    get_widths,
)
from pda_fast.optim.deferred_gradient import DeferredGradient, create_deferred_gradients, to_dense
from pda_fast.optim.factored_gradient import FactoredGradient
from pda_fast.optim.lazy_parameter import (
    LazyParameter,
    expose_tensors,
    find_owners,
    get_raw_grad,
    make_lazy,
    make_plain,
    set_raw_grad,
)
from pda_fast.optim.step_table import IDENTITY_STEP
from pda_fast.optim.wrapper_detection import Consumer
from pda_fast.utils.torch_internals import (
    CAN_DEFER,
    disable_compilation,
    disable_torch_function,
    has_other_aliases,
    is_held_by_native_code,
    queue_backward_callback,
    register_foreach_type,
    will_only_assign_grad,
)

_keys = itertools.count(1)


def is_same_sequence(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Compares element by element by identity, since `==` on tensors compares values."""
    return len(left) == len(right) and all(map(is_, left, right))


class LazyState:
    """Class k's current (weight, momentum) is `pending[k]` times its stored pair.

    While updates are pending, only `stored` refers to the stored values. The parameters and momentum buffers
    are hidden: each points to one NaN, expanded to its shape, so that no read can return a stale number.

    Implements `ops.loss_args.LazyUpdates`. `synchronize`, `replace_momenta`, `apply_step` and the gradient
    methods must be called inside `disable_torch_function`.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # Release the state of any other module's optimizer that shares `parameters`.
        for owner in find_owners(parameters):
            owner.release()
        device = parameters[0].device
        self.parameters = list(parameters)
        self.momenta: list[Tensor] = []
        self.stored: list[Tensor] = []
        identity = torch.eye(2, dtype=get_widest_float(device), device=device)
        self.pending = identity.repeat(len(parameters[0]), 1, 1)
        self.anchor = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        self.lock: AbstractContextManager[Any] = threading.RLock()
        self.key = next(_keys)
        self.is_released = False
        self.is_hidden = False
        self.can_defer = CAN_DEFER  # If False, the tensors are plain, and every step is dense.
        self.consumer: Consumer | None = None  # The optimizer, from a step until the next `zero_grad`.
        self._has_pending_updates = False
        self._backend: Backend | None = None  # The backend that `flush` uses; None for plain PyTorch.
        self._is_exposed = True  # Other code has used the tensors, and may have replaced their data.
        # A CUDA graph replays steps without calling into Python, and holds the addresses of these tensors.
        self._captured_tensors: list[Tensor] = []
        self.synchronize()
        custom_ops.lazy_states[self.key] = self
        register_foreach_type(LazyParameter)
        register_foreach_type(DeferredGradient)

    def owns_parameters(self, parameters: Sequence[Tensor]) -> bool:
        """Returns whether `parameters` are exactly the tensors that this state updates."""
        return not self.is_released and is_same_sequence(parameters, self.parameters)

    def synchronize(self) -> None:
        """Updates `stored` and `signature`, if other code may have modified the tensors."""
        if self._is_exposed and not self.is_released:
            with self.lock, torch.inference_mode(False):
                if self._is_exposed:
                    self._read_tensors()

    def _read_tensors(self) -> None:
        first_weight = self.parameters[0]
        tensors = [*self.parameters, *self.momenta]
        if self.pending.device != first_weight.device:
            self.pending = self.pending.cpu().to(first_weight.device, get_widest_float(first_weight.device))
            self.anchor = self.anchor.detach().to(first_weight.device).requires_grad_()
        for momentum in self.momenta:
            momentum.data = momentum.to(first_weight.device, first_weight.dtype).contiguous()
        for parameter in self.parameters:
            parameter.data = parameter.contiguous()
        _check_consistent(self.parameters, self.momenta, self.pending)
        self.stored = [tensor.data for tensor in tensors]
        self.device = first_weight.device  # Faster to read here than from a tensor.
        self._dtype = first_weight.dtype
        self._shapes = [tuple(parameter.shape) for parameter in self.parameters]
        # `signature` is a string, since a string caches its hash.
        self.signature = repr((self._shapes, first_weight.dtype, first_weight.device))
        for tensor in tensors if self.can_defer else ():
            make_lazy(tensor, self)
        self._placeholder = self.stored[0].new_full((), torch.nan)
        self._is_exposed = not self.can_defer  # Without interception, any step may follow a modification.

    def get_stored_value(self, tensor: Tensor) -> Tensor:
        """Returns the entry of `stored` for `tensor`, which is a parameter or a momentum buffer."""
        with disable_torch_function():
            self.synchronize()
        return self.stored[list(map(id, (*self.parameters, *self.momenta))).index(id(tensor))]

    def replace_momenta(self, momenta: Sequence[Tensor]) -> None:
        """Flushes, then replaces the momentum buffers with `momenta`, one per parameter."""
        self.expose_tensors()
        expose_tensors(momenta)
        for momentum in self.momenta:
            make_plain(momentum)
        self.momenta = list(momenta)
        self.synchronize()

    def stop_deferring(self) -> None:
        """Flushes, and makes the parameters, their gradients and the momentum buffers plain tensors."""
        with self.lock, disable_torch_function():
            if not self.can_defer:
                return
            self.expose_tensors()
            self.can_defer = False
            self._has_pending_updates = False
            for tensor in (*self.parameters, *self.momenta):
                make_plain(tensor)
                if tensor.grad is not None:
                    tensor.grad = to_dense(tensor.grad)

    def release(self) -> None:
        """Releases ownership of the parameters, after which `SelectiveSGD.step` raises."""
        self.stop_deferring()
        self.is_released = True

    def expose_tensors(self) -> None:
        """Flushes before other code uses the parameters or momentum buffers."""
        with self.lock:
            self.flush()
            self._is_exposed = True

    defer_gradients = staticmethod(create_deferred_gradients)

    def try_assign_gradients(self, gradients: Sequence[Tensor], accumulators: Iterable[Any]) -> bool:
        """Assigns each `.grad` directly if `accumulators` (20% of a step) would do nothing else."""
        for parameter in self.parameters:
            if get_raw_grad(parameter) is not None:
                return False
        if not will_only_assign_grad(accumulators, self.parameters):
            return False
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            set_raw_grad(parameter, gradient)
        return True

    def register_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Accumulates `gradients` from inside a compiled backward, which can return only dense tensors.

        A gradient is added only if autograd reaches its parameter; `autograd.grad(loss, features)` does not.
        """
        remaining_gradients = dict(enumerate(gradients))

        @disable_compilation
        def accumulate_gradient(index: int, parameter: Tensor) -> None:
            if (gradient := remaining_gradients.pop(index, None)) is not None:
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

        for index, parameter in enumerate(self.parameters):
            hook_handle = parameter.register_post_accumulate_grad_hook(partial(accumulate_gradient, index))
            queue_backward_callback(hook_handle.remove)

    def can_apply(self, gradient: FactoredGradient) -> bool:
        """Returns False if `gradient` is zero, or is for parameters of another shape, dtype or device."""
        plan = gradient.plan
        return (
            self.can_defer
            and bool(gradient.terms)
            and plan.parameter_dtype is self._dtype
            and plan.device == self.device
            and plan.parameter_shapes == self._shapes
        )

    def apply_step(
        self,
        gradient: FactoredGradient,
        table: Tensor,
        lr: Tensor | float,
        factor: Tensor | None,
        overflowed: Tensor | None,
        changes_idle_classes: bool,
    ) -> None:
        """Applies the step in `table` (see step_table.py) with `gradient`, times any 0-d `factor`.

        A nonzero 0-d `overflowed` skips the step, without a device synchronization. `changes_idle_classes` is
        False without momentum and weight decay, when nothing becomes pending. The caller holds `lock`.
        """
        if table.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured_tensors += [table, self.pending, *self.stored[len(self.parameters) :]]
        if len(gradient.terms) == 1:
            plan, saved_storage, scale = gradient.terms[0]
            scale = scale if factor is None else (scale * factor).float()
            plan.run_kernels(
                _launch_saved_update, table, lr, scale, overflowed, saved_storage, self.pending, *self.stored
            )
        else:
            pass_args, scale = gradient.merge_terms()
            scale = scale if factor is None else factor.float()
            discriminators = self._build_discriminators()
            _launch_update(gradient.plan.backend, discriminators, pass_args, table, lr, scale, overflowed)
        torch.autograd.graph.increment_version(self.parameters)
        if changes_idle_classes and not self.is_hidden:
            # Reads through an alias, such as `.data` or an entry of a state_dict, cannot be intercepted.
            has_aliases = any(has_other_aliases(tensor, known_count=2) for tensor in self.stored)
            has_aliases = has_aliases or any(map(is_held_by_native_code, (*self.parameters, *self.momenta)))
            self.mark_pending(gradient.plan.backend)
            if has_aliases:
                self.flush()

    def mark_pending(self, backend: Backend | None) -> None:
        """Hides the tensors until `backend`, or else plain PyTorch, has applied `pending` in a flush."""
        with self.lock, disable_torch_function():
            self.synchronize()
            self._backend = backend
            self._has_pending_updates = True
            if self.can_defer and not self.is_hidden:
                self.is_hidden = True
                for tensor in (*self.parameters, *self.momenta):
                    tensor.data = self._placeholder.expand(tensor.shape)

    def flush(self) -> None:
        """Writes the current values. They do not change logically, so autograd's version stays the same."""
        if self.can_defer and torch.compiler.is_dynamo_compiling():
            expose_tensors(self.parameters)
        elif self._has_pending_updates:
            self._write_pending()

    @disable_compilation
    def _write_pending(self) -> None:
        with self.lock, disable_torch_function():
            if not self._has_pending_updates:  # Another thread has flushed meanwhile.
                return
            if self._backend is None:
                self._apply_pending_densely()
            else:
                self._launch_flush(self._backend)
            if self.is_hidden:
                for tensor, stored_tensor in zip((*self.parameters, *self.momenta), self.stored, strict=True):
                    tensor.data = stored_tensor
                self.is_hidden = False
            self._has_pending_updates = bool(self._captured_tensors)

    def _apply_pending_densely(self) -> None:
        """Applies `pending` in plain PyTorch, for a fused backend's checkpoint on the reference backend."""
        parameter_count = len(self.parameters)
        for stored_pair in (self.stored[index::parameter_count] for index in range(parameter_count)):
            pending_maps = self.pending[:, : len(stored_pair), : len(stored_pair)].to(stored_pair[0].dtype)
            current_values = pending_maps @ torch.stack(
                [tensor.flatten(1) for tensor in stored_pair], dim=1
            )  # [K, 1 or 2, size]
            for tensor, values in zip(stored_pair, current_values.unbind(1), strict=True):
                tensor.copy_(values.view_as(tensor))
        self.pending.copy_(torch.eye(2, device=self.pending.device))

    def _launch_flush(self, backend: Backend) -> None:
        discriminators = self._build_discriminators()
        layout = discriminators.layout
        create_zeros = self.pending.new_zeros
        empty_batch = PassArgs(
            BatchInputs(create_zeros((0, layout.widths[0])).float(), create_zeros(0).bool()),
            Pairs(create_zeros(len(self.pending) + 1).long(), create_zeros(1).int(), create_zeros(1).float()),
            Factors(create_zeros((1, layout.row_stride)).float(), create_zeros(1).float()),
            Dropout(create_zeros(()).long(), 0, 0),
        )
        # `identity_step` is built on the device, since a copy from the host would synchronize.
        identity_step = create_zeros(len(IDENTITY_STEP))
        identity_step[0:4:3] = 1
        backend.apply_update(discriminators, empty_batch, identity_step, True)

    def _build_discriminators(self) -> Discriminators:
        parameters = self.stored[: len(self.parameters)]
        layout = compute_layout(get_widths(parameters), self.pending.device.type == "cpu")
        return Discriminators(parameters, self.stored[len(parameters) :], self.pending, layout)


def _launch_saved_update(
    plan: ExecutionPlan,
    table: Tensor,
    lr: Tensor | float,
    scale: Tensor,
    overflowed: Tensor | None,
    memory: Tensor,
    pending: Tensor,
    *stored: Tensor,
) -> None:
    pass_args = passes.build_pass_args(plan, plan.unpack_buffers(memory))
    _launch_update(
        plan.backend, plan.build_discriminators(stored, pending), pass_args, table, lr, scale, overflowed
    )


def _launch_update(
    backend: Backend,
    discriminators: Discriminators,
    pass_args: PassArgs,
    table: Tensor,
    lr: Tensor | float,
    scale: Tensor,
    overflowed: Tensor | None,
) -> None:
    backend.prepare_step(table, lr, scale, overflowed, table[-1])
    backend.apply_update(discriminators, pass_args, table[-1], False)


def _check_consistent(parameters: Sequence[Tensor], momenta: Sequence[Tensor], pending: Tensor) -> None:
    first_weight = parameters[0]
    for index, parameter in enumerate(parameters):
        if (parameter.dtype, parameter.device, len(parameter)) != (
            first_weight.dtype,
            first_weight.device,
            len(pending),
        ):
            raise RuntimeError(
                f"Parameter {index} has {len(parameter)} classes in {parameter.dtype} on {parameter.device}, "
                f"but SelectiveSGD needs {len(pending)} in {first_weight.dtype} on {first_weight.device}; "
                "convert the whole module with .to(), or create a new optimizer."
            )
        if momenta and momenta[index].shape != parameter.shape:
            raise RuntimeError(
                f"momentum_buffer {index} has shape {list(momenta[index].shape)}, but the parameter has "
                f"shape {list(parameter.shape)}; create a new SelectiveSGD."
            )
