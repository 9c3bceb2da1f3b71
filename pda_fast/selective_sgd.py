"""SGD for the discriminators that updates only the classes in the batch."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from pda_fast.loss import SelectiveAdversarialLoss, validation, wrapper_guard
from pda_fast.ops.backend_selection import choose_backend
from pda_fast.ops.backends import load_backend
from pda_fast.ops.kernel_args import get_widest_float, to_kernel_scalar
from pda_fast.optim.deferred_gradient import get_common_factors, to_dense
from pda_fast.optim.factored_gradient import FactoredGradient
from pda_fast.optim.lazy_parameter import can_make_lazy, get_raw_grad, get_stored_value, set_raw_grad
from pda_fast.optim.lazy_state import is_same_sequence
from pda_fast.optim.step_table import build_step_table
from pda_fast.optim.wrapper_detection import Consumer
from pda_fast.storage.migrations.optimizer import upgrade_optimizer_pickle, upgrade_optimizer_state
from pda_fast.storage.shard_keys import format_shard_key, parse_shard_key
from pda_fast.storage.versioning import add_version, validate_state
from pda_fast.utils.torch_internals import (
    disable_compilation,
    disable_torch_function,
    has_step_hooks,
    skip_step_wrapper,
    unwrap_compiled_module,
)

FORMAT_VERSION = 3  # The format version of state_dict() and of pickles.
_MOMENTUM_KEY = "momentum_buffer"
_EMPTY_STATE: dict[str, Tensor] = {}


class SelectiveSGD(torch.optim.Optimizer):
    """`torch.optim.SGD` for the discriminators, which updates only the classes in the batch.

    Parameters
    ----------
    adversary
        The loss itself, not its parameters.
    lr, momentum, weight_decay, nesterov
        As in SGD.
    max_grad_norm
        Clips the discriminators' whole gradient, over all ranks if the loss is sharded.
    """

    # With this flag, GradScaler never synchronizes, and also calls step() on overflow to clear the gradient.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        adversary: SelectiveAdversarialLoss,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        adversary = unwrap_compiled_module(adversary)
        if isinstance(adversary, nn.parallel.DistributedDataParallel):
            raise wrapper_guard.build_wrapper_error("DistributedDataParallel")
        if not isinstance(adversary, SelectiveAdversarialLoss):
            raise TypeError(
                f"SelectiveSGD got a {type(adversary).__name__}; pass the SelectiveAdversarialLoss itself, "
                "not its parameters."
            )
        for name, value in (("lr", lr), ("momentum", momentum), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{name} is {value}; pass a number of at least 0.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm is {max_grad_norm}; pass a positive number, or None.")
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs momentum; pass a momentum above 0.")
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        parameters = [*adversary.get_stacked_parameters(), *adversary.get_trunk_parameters()]
        super().__init__(parameters, defaults | {"max_grad_norm": max_grad_norm})
        self.adversary = adversary
        self._attach_to_loss()

    def _attach_to_loss(self) -> None:
        parameters = self.param_groups[0]["params"]
        wrapper_guard.check_not_in_fsdp(self.adversary)
        if not all(map(can_make_lazy, parameters)):
            raise TypeError(
                "SelectiveSGD steps plain parameters, not DTensors or other subclasses. To shard the "
                "discriminators over ranks, build the loss with process_group=."
            )
        with disable_torch_function():
            self._lazy_state = self.adversary.start_lazy_updates()
            self._finalizer = weakref.finalize(self, self.adversary.stop_lazy_updates, self._lazy_state)
            self._finalizer.atexit = False
            self._parameters = list(parameters)
            self._trunk_parameters = parameters[len(self._lazy_state.parameters) :]
            self._weak_self: Consumer = weakref.ref(self)
            self._table_key: tuple[Any, ...] = ()
            self._synchronize_state()

    def _synchronize_state(self) -> None:
        """Reads any changes to the hyperparameters, `state` or the parameters since the last step."""
        param_group = self.param_groups[0]
        lazy_state = self._lazy_state
        state = self.state
        momentum_buffers = [
            state.get(parameter, _EMPTY_STATE).get(_MOMENTUM_KEY) for parameter in lazy_state.parameters
        ]
        if lazy_state.momenta:
            has_new_buffers = not is_same_sequence(momentum_buffers, lazy_state.momenta)
        else:
            has_new_buffers = param_group["momentum"] or any(
                buffer is not None for buffer in momentum_buffers
            )
        if has_new_buffers:
            for parameter, buffer in zip(lazy_state.parameters, momentum_buffers, strict=True):
                # SGD initializes a missing buffer with the next gradient, which equals starting from zeros.
                state[parameter][_MOMENTUM_KEY] = (
                    parameter.new_zeros(parameter.shape) if buffer is None else _validate_buffer(buffer)
                )
            lazy_state.replace_momenta(
                [state[parameter][_MOMENTUM_KEY] for parameter in lazy_state.parameters]
            )
        lazy_state.synchronize()
        if self._trunk_parameters and param_group["momentum"]:
            for parameter in self._trunk_parameters:
                buffer = state[parameter].get(_MOMENTUM_KEY)
                buffer = torch.zeros_like(parameter) if buffer is None else buffer.to(parameter)
                state[parameter][_MOMENTUM_KEY] = buffer
        # `table_key` stores values, since a hyperparameter may be a tensor that is modified in place.
        table_key = (
            float(param_group["momentum"]),
            float(param_group["weight_decay"]),
            bool(param_group["nesterov"]),
            lazy_state.device,
        )
        if table_key != self._table_key:
            self._table_key = table_key
            self._table = build_step_table(*table_key)

    def flush(self) -> None:
        """Writes the pending updates, as any use of a parameter does by itself."""
        self._lazy_state.flush()

    def get_pending_maps(self) -> Tensor:
        """Internal. Returns the [K, 2, 2] maps from stored to current (weight, momentum).

        Restoring them in place with the stored tensors resumes a run without the rounding error of a flush.
        """
        name = choose_backend(
            self.adversary.backend,
            self._lazy_state.parameters,
            self.adversary.pairs_per_sample or 0,
            row_count=0,
        )
        # The caller may modify the returned maps in place.
        self._lazy_state.mark_pending(None if name == "reference" else load_backend(name))
        return self._lazy_state.pending

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Internal. Returns the stored parameters, momentum buffers and pending maps by name, unflushed.

        Read them or `copy_` into them immediately: they are aliases, and a later flush would change them.
        """
        with disable_torch_function():
            self._synchronize_state()
        tensors = {}
        for name, parameter in self.adversary.named_parameters():
            tensors[name] = get_stored_value(parameter)
            if (buffer := self.state.get(parameter, _EMPTY_STATE).get(_MOMENTUM_KEY)) is not None:
                tensors[f"momentum.{name}"] = get_stored_value(buffer)
        return tensors | {"pending": self.get_pending_maps()}

    def minimize(self, features: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Calls the loss, its backward and `step`, whatever the caller's autograd mode.

        It takes the arguments of the loss, and returns the detached loss and the reversed gradient of
        `features`. A loss that is not finite skips the step, without a device synchronization.
        """
        # Unlike `enable_grad`, this also enables autograd inside a custom op.
        with torch.inference_mode(False):
            features = (features.clone() if features.is_inference() else features).detach().requires_grad_()
            loss = self.adversary(features, *args, **kwargs)
            loss.backward()
            loss = loss.detach()
            # `found_inf` is NaN, and so nonzero, unless the loss is finite.
            self.found_inf = loss * 0
            try:
                self.step()
            finally:
                del self.found_inf
        return loss, cast(Tensor, features.grad)

    def release(self) -> None:
        """Flushes and detaches from the loss, as deleting the optimizer does."""
        self._finalizer()

    @skip_step_wrapper
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Applies the gradient, and sets it to None."""
        # The call names `torch`: Dynamo skips a frame without that name or a tensor, but traces its callees.
        if torch.compiler.is_dynamo_compiling() or has_step_hooks(self):
            return self._step_with_hooks(**({} if closure is None else {"closure": closure}))
        return self._update_parameters(closure, clears_gradients=True)

    @disable_compilation
    def _step_with_hooks(self, **kwargs: Any) -> Any:
        loss = self.profile_hook_step(SelectiveSGD._update_parameters)(self, **kwargs)
        with disable_torch_function():
            # The gradients are cleared after the post hooks, which may read them.
            self._clear_gradients(self._weak_self)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none and not torch.compiler.is_dynamo_compiling():
            with disable_torch_function():
                self._clear_gradients(None)  # This is several times faster than `Optimizer.zero_grad`.
        else:
            super().zero_grad(set_to_none)

    def _clear_gradients(self, consumer: Consumer | None) -> None:
        self._lazy_state.consumer = consumer
        for parameter in self.param_groups[0]["params"]:
            set_raw_grad(parameter, None)

    def _update_parameters(
        self, closure: Callable[[], Any] | None = None, clears_gradients: bool = False
    ) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        lazy_state = self._lazy_state
        param_group = self.param_groups[0]
        parameters = param_group["params"]
        module_parameters = self.adversary.get_stacked_parameters()
        if self._trunk_parameters:
            module_parameters += self.adversary.get_trunk_parameters()
        # One comparison covers both the module's parameters and the group's.
        if lazy_state.is_released or not is_same_sequence(
            module_parameters + parameters, self._parameters * 2
        ):
            raise RuntimeError(
                "This SelectiveSGD no longer owns the module's parameters: it was released, another one was "
                "created, or they were replaced. Step one optimizer, created after any such change."
            )
        if param_group.get("dampening") or param_group.get("maximize"):
            raise ValueError("SelectiveSGD has no dampening or maximize; use torch.optim.SGD for those.")
        with disable_torch_function(), lazy_state.lock:
            self._synchronize_state()
            self._apply_gradients(parameters, list(map(get_raw_grad, parameters)))
            if clears_gradients:
                self._clear_gradients(self._weak_self)
        return loss

    def _apply_gradients(self, parameters: list[Tensor], gradients: list[Tensor | None]) -> None:
        """Steps lazily if the stacked gradients are still factored, and densely for all the others."""
        lazy_state = self._lazy_state
        stacked_count = len(lazy_state.parameters)
        factored = get_common_factors(gradients[:stacked_count])
        if factored is not None and not lazy_state.can_apply(factored):
            factored = None
        dense_gradients = {}
        for index in range(0 if factored is None else stacked_count, len(gradients)):
            if (gradient := gradients[index]) is not None:
                dense_gradients[index] = to_dense(gradient)
        if factored is None and not dense_gradients:
            return
        gradient_factor = None
        if hasattr(self, "grad_scale") or self.param_groups[0]["max_grad_norm"] is not None:
            gradient_factor = self._compute_gradient_factor(factored, dense_gradients.values())
        overflowed = getattr(self, "found_inf", None)
        if overflowed is not None:
            overflowed = overflowed.to(self._table.device, torch.float32)
        if factored is not None:
            lr = self.param_groups[0]["lr"]
            lr = (
                to_kernel_scalar(lr)
                if isinstance(lr, Tensor) and lr.device == self._table.device
                else float(lr)
            )
            momentum, weight_decay, *_ = self._table_key
            lazy_state.apply_step(
                factored, self._table, lr, gradient_factor, overflowed, bool(momentum or weight_decay)
            )
        elif min(dense_gradients) < stacked_count:
            lazy_state.flush()
        if dense_gradients:
            self._apply_dense_step(
                [parameters[index] for index in dense_gradients],
                dense_gradients.values(),
                gradient_factor,
                overflowed,
            )

    @torch.no_grad()
    def _apply_dense_step(
        self,
        parameters: list[Tensor],
        gradients: Iterable[Tensor],
        factor: Tensor | None,
        overflowed: Tensor | None,
    ) -> None:
        param_group = self.param_groups[0]
        # Only the fused kernel can skip a step without a device synchronization.
        is_fused = parameters[0].is_cuda and all(parameter.is_contiguous() for parameter in parameters)
        if not is_fused and overflowed is not None and overflowed != 0:
            return
        sgd(
            parameters,
            [(gradient if factor is None else gradient * factor).contiguous() for gradient in gradients],
            [
                self.state[parameter][_MOMENTUM_KEY] if param_group["momentum"] else None
                for parameter in parameters
            ],
            foreach=False,  # With Nesterov momentum, foreach=True modifies the gradients.
            fused=is_fused,
            found_inf=(overflowed != 0).float() if is_fused and overflowed is not None else None,
            lr=param_group["lr"],
            momentum=float(param_group["momentum"]),
            weight_decay=float(param_group["weight_decay"]),
            nesterov=bool(param_group["nesterov"]),
            dampening=0.0,
            maximize=False,
        )

    def _compute_gradient_factor(
        self, factored: FactoredGradient | None, dense: Iterable[Tensor]
    ) -> Tensor | None:
        """Returns the 0-d multiplier that unscales (GradScaler) and clips, or None if neither applies."""
        grad_scale = getattr(self, "grad_scale", None)
        inverse_scale = None if grad_scale is None else 1 / grad_scale.reshape(()).to(self._table.device)
        max_norm = self.param_groups[0]["max_grad_norm"]
        if max_norm is None:
            return inverse_scale
        square_sums = [_compute_square_sum(gradient) for gradient in dense]
        if factored is not None:
            square_sums.append(factored.compute_square_sums().sum())
        square_sum = sum(square_sums[1:], square_sums[0])
        if self.adversary.shard is not None:
            square_sum = self.adversary.shard.sum_over_ranks(square_sum)
        gradient_factor = 1 if inverse_scale is None else inverse_scale
        # The clipping formula matches `clip_grad_norm_`.
        return gradient_factor * (max_norm / (gradient_factor * square_sum.sqrt() + 1e-6)).clamp(max=1)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(
                "SelectiveSGD steps only its loss module; give other parameters their own optimizer."
            )
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        shard = self.adversary.shard
        key = _MOMENTUM_KEY if shard is None else format_shard_key(_MOMENTUM_KEY, shard.classes)
        state = _map_momenta(super().state_dict(), lambda buffer, _: buffer.detach(), key)
        return add_version(state, FORMAT_VERSION)

    def full_state_dict(self) -> dict[str, Any]:
        """All classes' state, which loads on any number of ranks. If sharded, all ranks must call it."""
        state = self.state_dict()
        shard = self.adversary.shard
        return state if shard is None else _map_momenta(state, lambda buffer, _: shard.gather_classes(buffer))

    def _select_local_classes(self, buffer: Tensor, saved_classes: range | None) -> Tensor:
        if saved_classes is not None:
            validation.check_saved_classes(saved_classes, self.adversary.classes)
            return buffer
        return buffer if self.adversary.shard is None else self.adversary.shard.select_local_classes(buffer)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = upgrade_optimizer_state(state_dict, self.adversary.num_classes)
        state_dict = _map_momenta(
            validate_state(self, state_dict, FORMAT_VERSION), self._select_local_classes
        )
        groups = state_dict["param_groups"]
        if not all("momentum" in param_group and "nesterov" in param_group for param_group in groups):
            raise ValueError(
                f"state_dict has the hyperparameters {sorted(groups[0])}; pass the state of a SelectiveSGD "
                "or of torch.optim.SGD."
            )
        state_dict["param_groups"] = [self.defaults | param_group for param_group in groups]
        lazy_state = self._lazy_state
        # The saved parameters are indices or, from torch.distributed.checkpoint, names.
        saved_parameters = zip(groups[0]["params"], self.param_groups[0]["params"], strict=False)
        param_shapes = {index: list(parameter.shape) for index, parameter in saved_parameters}
        for index, parameter_state in state_dict["state"].items():
            if (saved_shape := list(parameter_state[_MOMENTUM_KEY].shape)) != param_shapes.get(index):
                raise ValueError(
                    f"momentum_buffer {index} has shape {saved_shape}, but the parameter has shape "
                    f"{param_shapes.get(index)}; build the loss with the arguments that it was saved with."
                )
        self.flush()
        super().load_state_dict(state_dict)
        for index, parameter in enumerate(lazy_state.parameters):
            if parameter_state := self.state.get(parameter):
                # Copy into `buffer`, since the kernels write to it and a CUDA graph holds its address.
                buffer = lazy_state.momenta[index] if lazy_state.momenta else torch.empty_like(parameter)
                parameter_state[_MOMENTUM_KEY] = buffer.copy_(parameter_state[_MOMENTUM_KEY])
        for parameter in self._trunk_parameters:
            if parameter_state := self.state.get(parameter):
                parameter_state[_MOMENTUM_KEY] = parameter_state[_MOMENTUM_KEY].clone()
        with disable_torch_function():
            self._synchronize_state()

    def __getstate__(self) -> dict[str, Any]:
        return add_version(super().__getstate__() | {"adversary": self.adversary}, FORMAT_VERSION)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "adversary" not in state:  # `load_state_dict` passes a `state` without "adversary".
            return super().__setstate__(state)
        super().__setstate__(validate_state(self, upgrade_optimizer_pickle(state), FORMAT_VERSION))
        self._attach_to_loss()


def _validate_buffer(buffer: Tensor) -> Tensor:
    if not can_make_lazy(buffer := to_dense(buffer)):
        raise TypeError(f"A momentum buffer is a {type(buffer).__name__}; SelectiveSGD needs a plain tensor.")
    return buffer


def _compute_square_sum(gradient: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
    return norm.to(get_widest_float(gradient.device)).square()


def _map_momenta(
    state: dict[str, Any], function: Callable[[Tensor, range | None], Tensor], new_key: str = _MOMENTUM_KEY
) -> dict[str, Any]:
    """Returns `state` with `function(buffer, shard's classes)` of each momentum buffer, under `new_key`."""
    momenta = {}
    for index, parameter_state in state["state"].items():
        for key, buffer in parameter_state.items():
            name, classes = parse_shard_key(key)
            if name == _MOMENTUM_KEY and buffer is not None:
                momenta[index] = {new_key: function(buffer, classes)}
    return state | {"state": momenta}
