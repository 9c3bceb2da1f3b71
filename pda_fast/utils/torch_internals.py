"""Every private torch API that pda_fast uses.

The optional ones are looked up by name, so that a torch version that lacks one is slower, and still correct.
"""

import contextlib
import pkgutil
import sys
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["BatchNorm", "tree_leaves", "tree_map_only"]

F = TypeVar("F", bound=Callable[..., Any])


def _resolve_optional(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


_assert_async = _resolve_optional("torch:_assert_async")
_get_storage_use_count = _resolve_optional("torch._C:_storage_Use_Count")
_disable_subclass_overrides = _resolve_optional("torch._C:DisableTorchFunctionSubclass")
_foreach_types = _resolve_optional("torch.utils._foreach_utils:_foreach_supported_types")
_will_execute_node = _resolve_optional("torch._C:_will_engine_execute_node")
_is_profiling = _resolve_optional("torch._C:_autograd._profiler_enabled")
_get_compile_context = _resolve_optional("torch._guards:CompileContext.try_get")
_optimizer_module = sys.modules["torch.optim.optimizer"]
_get_tensor_hooks = attrgetter("_backward_hooks")
_get_global_step_hooks = attrgetter("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_get_step_hooks = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")

# Unlike `get_tensor_version`, this getter raises for an inference tensor.
get_version_counter = attrgetter("_version")
make_wrapper_subclass = _resolve_optional("torch:Tensor._make_wrapper_subclass")
disabled_torch_function = _resolve_optional("torch._C:_disabled_torch_function_impl")
# Registers a function that autograd calls when the running backward pass ends.
queue_backward_callback = _resolve_optional("torch.autograd:Variable._execution_engine.queue_callback")
is_in_dispatch_mode = _resolve_optional("torch.utils._python_dispatch:is_in_torch_dispatch_mode") or (
    lambda: True
)
# A context in which the `__torch_function__` of tensor subclasses is not called.
disable_torch_function = _disable_subclass_overrides or contextlib.nullcontext
# This equivalent of torch.compiler.disable defers the compiler import (one second) until the first call.
disable_compilation = _resolve_optional("torch:_disable_dynamo") or torch.compiler.disable
# Without these private APIs, SelectiveSGD steps with dense gradients.
CAN_DEFER = all(
    (make_wrapper_subclass, disabled_torch_function, _disable_subclass_overrides, queue_backward_callback)
)


def _get_overloads(op_name: str, *overload_names: str) -> list[Any]:
    packet = getattr(torch.ops.aten, op_name, None)
    return [getattr(packet, name) for name in overload_names if hasattr(packet, name)]


foreach_mul_ops = _get_overloads("_foreach_mul_", "Tensor", "Scalar")
foreach_zero_ops = _get_overloads("_foreach_zero_", "default")
foreach_norm_ops = _get_overloads("_foreach_norm", "Scalar")
unscale_op = _resolve_optional("torch:ops.aten._amp_foreach_non_finite_check_and_unscale_.default")


def assume_constant_result(function: F) -> F:
    """Marks `function` like torch.compiler.assume_constant_result, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@disable_compilation
def call_eagerly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with torch.compile disabled for it and its callees. Tracing this breaks the graph."""
    return function(*args, **kwargs)


def assert_tensor(condition: Tensor, message: str) -> None:
    """Raises `message` unless the 0-d `condition` holds. On a GPU it asserts without a synchronization."""
    if _assert_async and (condition.is_cuda or condition.is_meta or torch.compiler.is_compiling()):
        _assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def has_torch_dispatch(value: object) -> bool:
    """Returns whether `value` is a tensor subclass that intercepts operators, and so may have no storage."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_other_aliases(tensor: Tensor, known_count: int = 1) -> bool:
    """Returns whether anything but `known_count` tensors may use the storage of `tensor`.

    That includes arrays, a storage object that the program holds, and other processes.
    """
    try:  # The Python storage object counts as one more use, however many references it has.
        return (
            _get_storage_use_count(tensor.untyped_storage()._cdata) > known_count + 1
            or _count_storage_references(tensor) > _count_storage_references(tensor.new_empty(0))
            or (tensor.is_cpu and tensor.is_shared())
        )
    except (AttributeError, TypeError):
        return True


def is_held_by_native_code(leaf: Tensor) -> bool:
    """Returns whether C++ code other than autograd's accumulator holds `leaf`, as a DLPack capsule does."""
    with torch.inference_mode(False):
        accumulator = torch.autograd.graph.get_gradient_edge(leaf) if leaf.requires_grad else None
        return bool(leaf._use_count() > 1 + (accumulator is not None))  # type: ignore[attr-defined]


def _count_storage_references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


def is_compiler_thread() -> bool:
    """Returns whether this thread is inside torch.compile itself. `is_compiling` is true on all threads."""
    return (
        torch.compiler.is_compiling()
        and _get_compile_context is not None
        and _get_compile_context() is not None
    )


def restart_tracing() -> NoReturn:
    """Makes torch.compile trace its frame again. Call it from an `assume_constant_result` function."""
    from torch._dynamo.exc import UnspecializeRestartAnalysis  # The new trace may take another path.

    raise UnspecializeRestartAnalysis(restart_reason="SelectiveSGD made its parameters plain tensors.")


def get_tensor_version(tensor: Tensor) -> object:
    """Returns a value that changes when `tensor` is modified, or a unique one if that is not tracked."""
    try:
        return tensor._version
    except (AttributeError, RuntimeError):
        return object()


def will_only_assign_grad(accumulators: Iterable[Any], leaves: Iterable[Tensor]) -> bool:
    """Returns whether the running backward pass reaches all `accumulators`, and `leaves` have no hooks."""
    try:
        return all(map(_will_execute_node, accumulators)) and not any(map(_get_tensor_hooks, leaves))
    except (AttributeError, RuntimeError, TypeError):  # The query raises under torch.autograd.grad.
        return False


def skip_step_wrapper(step: F) -> F:
    """Keeps torch from wrapping an optimizer's `step` for hooks and profilers, which costs 10% of a step.

    `step` must use `Optimizer.profile_hook_step` itself if `has_step_hooks`.
    """
    step.hooked = True  # type: ignore[attr-defined]
    return step


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Returns whether a profiler is running, or a step hook applies to `optimizer`."""
    try:
        return (
            _is_profiling()
            or any(_get_global_step_hooks(_optimizer_module))
            or any(_get_step_hooks(optimizer))
        )
    except (AttributeError, TypeError):
        return True


def register_foreach_type(tensor_type: type[Tensor]) -> None:
    """Enables foreach ops for `tensor_type`. Otherwise, one in a list forces per-tensor clipping."""
    if _foreach_types is not None and tensor_type not in _foreach_types:
        _foreach_types.append(tensor_type)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Returns whether `fully_shard` was applied to `module` or to a parent."""
    return "_is_fsdp_managed_module" in module.__dict__


def get_list_parameters(
    module: nn.Module, list_names: tuple[str, ...], keys: tuple[str, ...]
) -> list[Tensor]:
    """Returns the entries `keys` of each named ParameterList. Indexing would cost 20% of a small step."""
    try:
        return [module._modules[name]._parameters[key] for name in list_names for key in keys]  # type: ignore
    except (AttributeError, KeyError):  # A parametrization replaces the entry with a property.
        return [getattr(getattr(module, name), key) for name in list_names for key in keys]


def unwrap_compiled_module(module: Any) -> Any:
    """Returns the module that `torch.compile` wrapped, or `module` itself."""
    return getattr(module, "_orig_mod", module)


@cache
def has_packed_linear() -> bool:
    """Returns whether this torch has oneDNN's linear operator for prepacked weights."""
    return all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise"))


def pack_linear_weight(weight: Tensor, expected_row_count: int) -> Tensor:
    """Returns `weight` [out, in] in oneDNN's layout. `expected_row_count` is only a tuning hint."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, expected_row_count)


def packed_linear(inputs: Tensor, packed: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Computes `functional.linear` with `packed` from `pack_linear_weight`, then oneDNN's `activation`."""
    return torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, activation, [], "none")
