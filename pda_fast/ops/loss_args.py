"""One call of the loss, packed once by the module and passed unchanged down to the kernels."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from pda_fast.ops.execution_plan import ExecutionPlan


class LazyUpdates(Protocol):
    """The interface of an optimizer that defers updates. `optim.lazy_state.LazyState` implements it."""

    lock: AbstractContextManager[Any]  # Hold `lock` while a kernel reads `stored` and `pending`.
    key: int  # Identifies this state in a compiled graph.
    parameters: list[Tensor]
    stored: list[Tensor]  # The stored values of the parameters, then of any momentum buffers.
    pending: Tensor  # See `Discriminators.pending`.
    anchor: Tensor  # A scalar leaf whose gradient keeps the backward op in a compiled graph.
    signature: str  # The shapes, dtype and device of the parameters.

    def synchronize(self) -> None:
        """Updates `stored` and `signature`, if other code may have modified the tensors."""

    def flush(self) -> None:
        """Writes the current values to the parameters."""

    def defer_gradients(self, plan: ExecutionPlan, memory: Tensor, scale: Tensor) -> list[Tensor]:
        """Returns the parameter gradients, unmaterialized, from the `SavedBuffers` in `memory`."""

    def try_assign_gradients(self, gradients: Sequence[Tensor], accumulators: Iterable[Any]) -> bool:
        """Sets each `.grad` and returns True, if autograd's `accumulators` would do nothing else."""

    def register_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Accumulates each gradient if the running backward pass reaches its parameter."""


class LossArgs(NamedTuple):
    """The arguments of `SelectiveAdversarialLoss.forward`, and the module's tensors."""

    features: Tensor  # [n, D]
    probs: Tensor  # [n, K]
    is_source: Tensor  # [n] bool
    class_weights: Tensor | None  # [K]
    labels: Tensor | None  # [n]
    seed: Tensor  # 0-d int64
    reverse: Any  # A float or a 0-d tensor.
    gain: Any
    parameters: list[Tensor]  # The weights [K, out, in], then the biases [K, out].
    lazy_state: LazyUpdates | None = None  # If set, the kernels read its tensors instead of `parameters`.
