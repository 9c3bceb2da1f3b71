"""A parameter's `.grad` under SelectiveSGD: a tensor subclass that is materialized only on demand.

Addition, scaling, zeroing and the Euclidean norm work on the factors. Other operators get the dense tensor.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from pda_fast.ops.execution_plan import ExecutionPlan
from pda_fast.optim.factored_gradient import FactoredGradient, GradientTerm
from pda_fast.utils import torch_internals
from pda_fast.utils.torch_internals import disable_compilation, make_wrapper_subclass, tree_map_only

aten = torch.ops.aten
_DETACH = aten.detach.default
_NORM_OPS = {aten.linalg_vector_norm.default, *torch_internals.foreach_norm_ops}
_SCALING_OPS = {aten.mul_.Tensor, aten.div_.Tensor, *torch_internals.foreach_mul_ops}
_get_signature = attrgetter("parameter_shapes", "parameter_dtype", "device")


class DeferredGradient(Tensor):
    """Aliases share one `__dict__`, so that an in-place operation on one is visible in all."""

    factored: FactoredGradient | None  # None after the gradient is materialized into `dense`.
    parameter_index: int
    dense: Tensor
    is_sharded = False  # If True, the gradient covers only this rank's classes.
    norm_was_read = False

    __torch_function__ = torch_internals.disabled_torch_function

    @classmethod
    @disable_compilation
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DETACH:
            return _wrap_like(args[0], args[0].__dict__)
        kwargs = kwargs or {}
        if op in _NORM_OPS or op in _SCALING_OPS:
            _check_sharded_clipping(op, args[0] if isinstance(args[0], list) else args[:1])
        if (handler := _HANDLERS.get(op)) and (result := handler(*args, **kwargs)) is not NotImplemented:
            return result
        dense_args, dense_kwargs = tree_map_only(cls, cls.materialize, (args, kwargs))
        result = op(*dense_args, **dense_kwargs)
        return args[0] if isinstance(result, Tensor) and result is dense_args[0] else result

    def materialize(self) -> Tensor:
        """Returns the dense tensor, which replaces the factors from now on."""
        if self.factored is not None:
            with torch.inference_mode(False):  # `dense` may be modified later, outside inference mode.
                self.dense = self.factored.pop_dense(self.parameter_index)
            self.factored = None
        return self.dense

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Replaces the gradient with `value`. torch's setter copies only the shape, dtype and device."""
        if type(value) is not DeferredGradient:
            value = _wrap_like(value, self.__dict__ | {"factored": None, "dense": value.detach()})
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.__dict__ = value.__dict__

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone().materialize() if self.factored else self.dense)  # type: ignore[attr-defined]


def _forward_to_dense(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.materialize(), name)(*args, **kwargs)


# These methods access the storage without dispatching an operator.
for _name in ("numpy", "tolist", "data_ptr", "__dlpack__", "__deepcopy__", "__reduce_ex__"):
    setattr(DeferredGradient, _name, _forward_to_dense(_name))


def create_deferred_gradients(plan: ExecutionPlan, memory: Tensor, scale: Tensor) -> list[Tensor]:
    """Returns one gradient per parameter, for the `SavedBuffers` in `memory` times the 0-d `scale`."""
    factored = FactoredGradient(plan, (GradientTerm(plan, memory, scale),))
    dtype = plan.parameter_dtype
    device = plan.device
    is_sharded = plan.class_count < plan.options.total_class_count
    gradients = []
    for index, shape in enumerate(plan.parameter_shapes):
        # The None arguments are strides, storage offset and memory format. Keyword arguments would be slower.
        gradient = make_wrapper_subclass(
            DeferredGradient, shape, None, None, None, dtype, torch.strided, device
        )
        gradient.__dict__ = {"factored": factored, "parameter_index": index, "is_sharded": is_sharded}
        gradients.append(gradient)
    return gradients


@disable_compilation
def mark_sharded_gradient(parameter: Tensor) -> None:
    """A post-accumulate hook. It wraps a dense `.grad` too, so that any optimizer's clipping is checked."""
    gradient = parameter.grad
    if type(gradient) is DeferredGradient:
        gradient.norm_was_read = False
    elif gradient is not None:
        parameter.grad = _wrap_like(gradient, {"factored": None, "dense": gradient, "is_sharded": True})


def _check_sharded_clipping(op: Any, tensors: Sequence[Any]) -> None:
    """Raises if scaling follows a norm. The norm is not all-reduced, since only one rank may compute it."""
    for tensor in tensors:
        if type(tensor) is not DeferredGradient or not tensor.is_sharded:
            continue
        if op in _NORM_OPS:
            tensor.norm_was_read = True
        elif tensor.norm_was_read:
            raise RuntimeError(
                "This clips a loss built with process_group= by the gradient norm of one rank's classes. "
                "Clip the other parameters alone, and the loss with SelectiveSGD(max_grad_norm=) or with "
                "its own clip_grad_norm_(max_norm)."
            )


def get_common_factors(gradients: Sequence[Tensor | None]) -> FactoredGradient | None:
    """Returns the factored gradient that all `gradients` share, or None if any was modified separately."""
    factored = _get_factors(gradients[0])
    for index, gradient in enumerate(gradients):
        if type(gradient) is not DeferredGradient:
            return None
        if gradient.factored is not factored or gradient.parameter_index != index:
            return None
    return factored


def to_dense(gradient: Tensor) -> Tensor:
    """Materializes a `DeferredGradient`, and returns any other tensor unchanged."""
    return gradient.materialize() if type(gradient) is DeferredGradient else gradient


def _wrap_like(tensor: Tensor, attributes: dict[str, Any]) -> DeferredGradient:
    gradient = make_wrapper_subclass(DeferredGradient, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    gradient.__dict__ = attributes
    return gradient


def _get_factors(value: Any) -> FactoredGradient | None:
    return value.factored if type(value) is DeferredGradient else None


# Each of the following functions returns the result in factored form, or None if it has no such form.


def _clone_factors(gradient: Any, memory_format: Any = None) -> FactoredGradient | None:
    return _get_factors(gradient)


def _add_factors(gradient: Any, other: Any, alpha: float = 1) -> FactoredGradient | None:
    left_factors = _get_factors(gradient)
    right_factors = _get_factors(other)
    if not (
        left_factors and right_factors and alpha == 1 and gradient.parameter_index == other.parameter_index
    ):
        return None
    return (
        left_factors + right_factors
        if _get_signature(left_factors.plan) == _get_signature(right_factors.plan)
        else None
    )


def _multiply_factors(gradient: Any, multiplier: Any) -> FactoredGradient | None:
    factored = _get_factors(gradient)
    is_scalar = isinstance(multiplier, int | float) or (type(multiplier) is Tensor and multiplier.ndim == 0)
    return factored * multiplier if factored and is_scalar else None


def _divide_factors(gradient: Any, divisor: Any) -> FactoredGradient | None:
    return _multiply_factors(gradient, 1 / divisor) if isinstance(divisor, int | float) and divisor else None


def _zero_factors(gradient: Any) -> FactoredGradient | None:
    factored = _get_factors(gradient)
    return factored and factored.to_zero()


def _make_handler(
    compute_factors: Callable[..., FactoredGradient | None], in_place: bool
) -> Callable[..., Any]:
    def handle_op(gradient: Any, *args: Any, **kwargs: Any) -> Any:
        if (factored := compute_factors(gradient, *args, **kwargs)) is None:
            return NotImplemented
        if not in_place:
            return _wrap_like(gradient, gradient.__dict__ | {"factored": factored})
        gradient.factored = factored
        return gradient

    return handle_op


def _compute_norm(
    gradient: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if not (factored := _get_factors(gradient)) or ord != 2 or dim is not None or keepdim:
        return NotImplemented
    return factored.compute_square_sums()[gradient.parameter_index].sqrt().to(dtype or gradient.dtype)


def _compute_foreach_norm(gradient: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    """Has the signature of the foreach operator, whose third argument is `dtype`, not `dim`."""
    return torch.linalg.vector_norm(gradient, ord, dtype=dtype)


def _make_foreach_handler(
    foreach_op: Any, single_op: Callable[..., Tensor], has_result: bool = False
) -> Callable[..., Any]:
    """The handler applies `single_op` to each deferred gradient, and `foreach_op` to the other tensors."""

    def handle_op(tensors: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        plain_tensors = [tensor for tensor in tensors if type(tensor) is not DeferredGradient]
        if len(plain_tensors) == len(tensors):
            return NotImplemented
        plain_results = iter((plain_tensors and foreach_op(plain_tensors, *args, **kwargs)) or plain_tensors)
        results = [
            single_op(tensor, *args, **kwargs) if type(tensor) is DeferredGradient else next(plain_results)
            for tensor in tensors
        ]
        return results if has_result else None

    return handle_op


def _unscale_gradients(tensors: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Handles GradScaler's operator. A factored gradient is finite if its scales are."""
    deferred_gradients = [tensor for tensor in tensors if _get_factors(tensor)]
    cloned_factors = {
        factored: factored.clone_scales() for factored in {tensor.factored for tensor in deferred_gradients}
    }
    scales = [term.scale for factored in cloned_factors.values() for term in factored.terms]
    for tensor_group in (scales, [to_dense(tensor) for tensor in tensors if not _get_factors(tensor)]):
        if tensor_group:
            torch_internals.unscale_op(tensor_group, found_inf, inverse_scale)
    for gradient in deferred_gradients:
        gradient.factored = cloned_factors.get(gradient.factored, gradient.factored)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _make_handler(_clone_factors, in_place=False),
    aten.add.Tensor: _make_handler(_add_factors, in_place=False),
    aten.add_.Tensor: _make_handler(_add_factors, in_place=True),
    aten.mul.Tensor: _make_handler(_multiply_factors, in_place=False),
    aten.mul_.Tensor: _make_handler(_multiply_factors, in_place=True),
    aten.div.Tensor: _make_handler(_divide_factors, in_place=False),
    aten.div_.Tensor: _make_handler(_divide_factors, in_place=True),
    aten.zero_.default: _make_handler(_zero_factors, in_place=True),
    aten.linalg_vector_norm.default: _compute_norm,
    **{op: _make_foreach_handler(op, Tensor.mul_) for op in torch_internals.foreach_mul_ops},
    **{op: _make_foreach_handler(op, Tensor.zero_) for op in torch_internals.foreach_zero_ops},
    **{
        op: _make_foreach_handler(op, _compute_foreach_norm, has_result=True)
        for op in torch_internals.foreach_norm_ops
    },
    torch_internals.unscale_op: _unscale_gradients,
}
