"""The gradient of all the stacked parameters, represented by the factors that forward saved."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pda_fast.ops import passes
from pda_fast.ops.execution_plan import ExecutionPlan
from pda_fast.ops.kernel_args import PassArgs
from pda_fast.optim.batch_merging import merge_batches
from pda_fast.utils.torch_internals import get_tensor_version


class GradientTerm(NamedTuple):
    """The contribution of one backward pass."""

    plan: ExecutionPlan
    memory: Tensor  # Backing storage of the `SavedBuffers`.
    scale: Tensor  # 0-d float32

    @property
    def pass_args(self) -> PassArgs:
        return passes.build_pass_args(self.plan, self.plan.unpack_buffers(self.memory))


class FactoredGradient:
    """An immutable sum of terms.

    torch scales or adds to each parameter's gradient in turn. The last operation is memoized, so that all the
    parameters share one result object, which the optimizer checks by identity.
    """

    _last_operation: tuple[Hashable, Any, "FactoredGradient"] | None = None
    _dense: dict[int, Tensor] | None = None
    _merged: tuple[PassArgs, Tensor] | None = None
    _square_sums: Tensor | None = None

    def __init__(self, plan: ExecutionPlan, terms: tuple[GradientTerm, ...]) -> None:
        self.plan = plan
        self.terms = terms

    def __add__(self, other: "FactoredGradient") -> "FactoredGradient":
        return self._apply_operation(id(other), other, lambda: self.terms + other.terms)

    def __mul__(self, factor: Tensor | float) -> "FactoredGradient":
        key = (id(factor), get_tensor_version(factor)) if isinstance(factor, Tensor) else (factor,)
        return self._apply_operation(
            key,
            factor,
            lambda: tuple(term._replace(scale=(term.scale * factor).float()) for term in self.terms),
        )

    def to_zero(self) -> "FactoredGradient":
        """Returns a gradient of the same shapes with no terms."""
        return self._apply_operation(None, None, tuple)

    def clone_scales(self) -> "FactoredGradient":
        """Returns a copy whose scales an operator may modify in place, before it is shared."""
        terms = tuple(term._replace(scale=term.scale.clone()) for term in self.terms)
        return FactoredGradient(self.plan, terms)

    def _apply_operation(
        self, key: Hashable, operand: Any, compute_terms: Callable[[], tuple[GradientTerm, ...]]
    ) -> "FactoredGradient":
        if self._last_operation is None or self._last_operation[0] != key:
            # `operand` is kept alive so that its id, which is in `key`, is not reused.
            self._last_operation = (key, operand, FactoredGradient(self.plan, compute_terms()))
        return self._last_operation[2]

    def merge_terms(self) -> tuple[PassArgs, Tensor]:
        """Returns all terms as one batch, and its 0-d scale. There must be at least one term."""
        if self._merged is None:
            first_term = self.terms[0]
            if len(self.terms) == 1:
                self._merged = (first_term.pass_args, first_term.scale)
            else:
                batches = [term.pass_args for term in self.terms]
                scales = [term.scale for term in self.terms]
                self._merged = (
                    merge_batches(batches, scales, self.plan.layout),
                    torch.ones_like(first_term.scale),
                )
        return self._merged

    def compute_square_sums(self) -> Tensor:
        """Returns the squared norm of each parameter's gradient, in float64."""
        plan = self.plan
        if not self.terms:
            return torch.zeros(len(plan.parameter_shapes), dtype=torch.float64, device=plan.device)
        if self._square_sums is None:
            pass_args, scale = self.merge_terms()
            self._square_sums = plan.backend.compute_square_sums(plan.layout, pass_args) * scale.double() ** 2
        return self._square_sums

    def pop_dense(self, index: int) -> Tensor:
        """Returns the dense gradient of parameter `index`, which the caller then owns."""
        if not self._dense or index not in self._dense:  # The kernels write all gradients at once.
            gradients = passes.allocate_gradients(self.plan)
            if self.terms:
                self.plan.backend.store_gradients(
                    self.plan.build_discriminators(gradients), *self.merge_terms()
                )
            self._dense = dict(enumerate(gradients if self.terms else map(Tensor.zero_, gradients)))
        return self._dense.pop(index)
