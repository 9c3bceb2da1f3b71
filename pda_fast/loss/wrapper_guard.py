"""Rejects DistributedDataParallel and FSDP around a loss that is sharded or stepped by SelectiveSGD.

Those wrappers assume identical replicas with dense gradients. DistributedDataParallel does not mark the
module that it wraps, so an existing wrapper is searched for, and a later one is detected by a hook.
"""

import gc
from functools import cache
from weakref import WeakSet

from torch import distributed, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from pda_fast.utils.torch_internals import is_managed_by_fsdp

_guarded_losses: "WeakSet[nn.Module]" = WeakSet()


def set_guarded(loss: nn.Module, is_guarded: bool) -> None:
    """Sets whether wrapping `loss` in DistributedDataParallel raises."""
    if is_guarded:
        _install_registration_hook()
        _guarded_losses.add(loss)
    else:
        _guarded_losses.discard(loss)


def check_not_wrapped(loss: nn.Module) -> None:
    """Raises if `loss` is already inside FSDP or DistributedDataParallel."""
    check_not_in_fsdp(loss)
    if distributed.is_available() and distributed.is_initialized():
        for candidate in gc.get_objects():
            # `isinstance` would dereference weak proxies. A failed constructor leaves no `module` attribute.
            if issubclass(type(candidate), DistributedDataParallel) and hasattr(candidate, "module"):
                _check_disjoint(candidate.module, loss)


def check_not_in_fsdp(loss: nn.Module) -> None:
    """Raises if FSDP manages the parameters of `loss`."""
    if is_managed_by_fsdp(loss):
        raise build_wrapper_error("FSDP")


def build_wrapper_error(wrapper_name: str) -> RuntimeError:
    """Returns the error for a loss inside the wrapper `wrapper_name`."""
    return RuntimeError(
        f"{wrapper_name} averages dense gradients of identical replicas, which neither SelectiveSGD nor a "
        "sharded loss has. Keep the loss outside the wrapped module and build it with process_group=, or "
        "wrap an unsharded loss and use a torch.optim optimizer."
    )


def _check_disjoint(wrapped: nn.Module, loss: nn.Module) -> None:
    if set(map(id, wrapped.parameters())) & set(map(id, loss.parameters())):
        raise build_wrapper_error("DistributedDataParallel")


def _check_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Raises if `parent` wraps a guarded loss, before its broadcast overwrites the other ranks' classes."""
    if isinstance(parent, DistributedDataParallel) and child is not None:
        for loss in _guarded_losses:
            _check_disjoint(child, loss)


@cache
def _install_registration_hook() -> None:
    """Installs `_check_registration` permanently: a finalizer could remove it while torch iterates hooks."""
    register_module_module_registration_hook(_check_registration)
