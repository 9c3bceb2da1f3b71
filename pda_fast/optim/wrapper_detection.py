"""Rejects optimizer wrappers, such as Lookahead, that read `.grad` after `SelectiveSGD.step` has cleared it.

They skip every parameter whose `.grad` is None, and so would silently do nothing. Other code may rely on that
None, so the reader is identified from the call stack.
"""

import weakref
from types import FrameType

from torch import nn
from torch.optim import Optimizer

Consumer = weakref.ref[Optimizer]


def check_grad_reader(frame: FrameType | None, consumer: Consumer) -> Consumer | None:
    """Raises if the innermost method that is running in `frame` belongs to a wrapper of `consumer`.

    `consumer` is the optimizer that cleared the gradient. Returns it, or None after a `zero_grad`, when
    `.grad` would be None under any optimizer.
    """
    while frame is not None and frame.f_code.co_varnames[:1] != ("self",):
        frame = frame.f_back
    if frame is None or (optimizer := consumer()) is None:
        return consumer
    if frame.f_code.co_name == "zero_grad":
        return None
    reader = frame.f_locals.get("self")
    if _is_wrapper(reader, optimizer):
        raise RuntimeError(
            f"{type(reader).__name__} reads .grad after SelectiveSGD.step(), which sets it to None, so it "
            "would skip the discriminators; use SelectiveSGD unwrapped, or wrap torch.optim.SGD."
        )
    return consumer


def _is_wrapper(candidate: object, optimizer: Optimizer) -> bool:
    if candidate is optimizer or isinstance(candidate, nn.Module) or not hasattr(candidate, "step"):
        return False
    if getattr(candidate, "param_groups", None) is optimizer.param_groups:
        return True
    attributes = getattr(candidate, "__dict__", {}).values()
    return hasattr(candidate, "zero_grad") and any(value is optimizer for value in attributes)
