"""Parameters and momentum buffers that apply their pending updates before anything reads them.

A tensor's class is changed in place, so this also covers existing references. A read that
bypasses `__torch_function__`, such as TorchScript's, gets the NaN placeholder of `LazyState`.
"""

import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pda_fast.optim.wrapper_detection import check_grad_reader
from pda_fast.utils.torch_internals import (
    assume_constant_result,
    call_eagerly,
    disable_torch_function,
    is_compiler_thread,
    restart_tracing,
    tree_leaves,
)

# Attributes and methods that neither read nor write values, and return no view.
_METADATA_ACCESSORS = frozenset(
    """shape dtype device layout ndim itemsize nbytes size dim numel nelement element_size get_device
    is_floating_point is_complex is_cpu is_cuda is_meta is_sparse is_nested is_quantized is_mkldnn is_leaf
    grad_fn grad_dtype requires_grad requires_grad_ register_hook register_post_accumulate_grad_hook
    __len__ __hash__""".split()  # noqa: SIM905
)

# These accessors bypass the `grad` property below. Call them inside `disable_torch_function`.
get_raw_grad = Tensor.grad.__get__  # type: ignore[union-attr]
set_raw_grad = Tensor.grad.__set__  # type: ignore[union-attr]

# The `LazyState` of each lazy tensor, by the tensor's id.
_owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _uses_values(func: Any) -> bool:
    is_property = func.__name__ in ("__get__", "__set__")
    name = getattr(func.__self__, "__name__", "") if is_property else func.__name__
    if name in _METADATA_ACCESSORS:
        return False
    return not (getattr(func, "namespace", None) == "pda_fast" and name.startswith("lazy_"))


@assume_constant_result
def _prepare_traced_use(tensor_id: int, func: Any = None) -> None:
    """Runs once, while torch.compile traces `func`, by default a read of values, on a lazy tensor.

    A graph cannot flush before it reads values, so the optimizer stops deferring permanently, and the
    function is traced again with plain tensors.
    """
    if (func is None or _uses_values(func)) and (owner := _owners.get(tensor_id)) is not None:
        owner.stop_deferring()
        restart_tracing()


def _get_grad(tensor: Tensor) -> Tensor | None:
    if is_dynamo_compiling():
        return call_eagerly(_get_grad, tensor)
    with disable_torch_function():
        gradient = get_raw_grad(tensor)
    if gradient is None and (owner := _owners.get(id(tensor))) is not None and owner.consumer is not None:
        owner.consumer = check_grad_reader(sys._getframe(1), owner.consumer)
    return gradient


def _set_grad(tensor: Tensor, gradient: Tensor | None = None) -> None:
    if is_dynamo_compiling():
        return call_eagerly(_set_grad, tensor, gradient)
    with disable_torch_function():
        set_raw_grad(tensor, gradient)


class _LazyTensorMixin:
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_torch_function():
            if is_dynamo_compiling():
                expose_tensors(tree_leaves((args, kwargs)), func)
            # The compiler inspects its inputs, and must read the placeholder, as its guards do.
            elif _uses_values(func) and not is_compiler_thread():
                return _call_with_current_values(func, args, kwargs)
            return func(*args, **kwargs)

    # Training loops access `grad` on every step, and a property is faster than `__torch_function__`.
    grad = property(_get_grad, _set_grad, _set_grad)


def _call_with_current_values(func: Any, args: Any, kwargs: Any) -> Any:
    # The locks prevent a step on another thread from swapping the storage while `func` runs.
    with ExitStack() as lock_stack:
        for owner in find_owners(tree_leaves((args, kwargs))):
            lock_stack.enter_context(owner.lock)
            owner.expose_tensors()
        if func is torch.autograd.grad:  # Autograd's worker threads may need the locks.
            lock_stack.close()
        return func(*args, **kwargs)


class LazyParameter(_LazyTensorMixin, nn.Parameter):  # type: ignore[misc]
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.detach(), self.requires_grad))


class LazyBuffer(_LazyTensorMixin, nn.Parameter):  # type: ignore[misc]
    """Derives from `nn.Parameter` only because torch.compile passes no other subclass through unchanged."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


_LAZY_TYPES: dict[type, Any] = {nn.Parameter: LazyParameter, Tensor: LazyBuffer}
_PLAIN_TYPES = {lazy_type: plain_type for plain_type, lazy_type in _LAZY_TYPES.items()}


def can_make_lazy(tensor: Tensor) -> bool:
    """Returns False for tensor subclasses, such as DTensor, whose class cannot be replaced."""
    return type(tensor) in _LAZY_TYPES or type(tensor) in _PLAIN_TYPES


def make_lazy(tensor: Tensor, owner: Any) -> None:
    """Calls `owner.expose_tensors()` before each use of `tensor`. `owner` must keep it until `make_plain`."""
    tensor.__class__ = _LAZY_TYPES.get(type(tensor), type(tensor))
    _owners[id(tensor)] = owner


def make_plain(tensor: Tensor) -> None:
    """Undoes `make_lazy`."""
    tensor.__class__ = _PLAIN_TYPES.get(type(tensor), type(tensor))
    _owners.pop(id(tensor), None)


def get_stored_value(tensor: Tensor) -> Tensor:
    """Returns a detached alias of the stored value of `tensor`, without applying any pending updates."""
    owner = _owners.get(id(tensor))
    return tensor.detach() if owner is None else owner.get_stored_value(tensor)


def expose_tensors(values: Sequence[Any], func: Any = None) -> None:
    """Makes the lazy tensors among `values` hold their current values, for use without interception.

    During tracing, nothing happens if `func`, the function that will use them, reads only metadata.
    """
    for value in values:
        if type(value) in _PLAIN_TYPES:
            if is_dynamo_compiling():
                _prepare_traced_use(id(value), func)
            elif (owner := _owners.get(id(value))) is not None:
                owner.expose_tensors()


def find_owners(values: Sequence[Any]) -> list[Any]:
    """Returns the distinct `LazyState` objects of the lazy tensors among `values`, ordered by key."""
    owners = [_owners.get(id(value)) for value in values if type(value) in _PLAIN_TYPES]
    owners_by_key = {owner.key: owner for owner in owners if owner is not None}
    return [owners_by_key[key] for key in sorted(owners_by_key)]
