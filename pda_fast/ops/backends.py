"""The interface of a fused backend."""

from collections.abc import Hashable
from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from pda_fast.ops.kernel_args import (
    BatchInputs,
    Discriminators,
    Layout,
    Pairs,
    PassArgs,
    SavedBuffers,
    UpstreamGrads,
    Weighting,
)

BACKENDS = ("cpu", "triton", "cuda", "reference")


class Backend(Protocol):
    """Functions that return None must be recordable; see launch_recorder.py."""

    LOGIT_CHUNK_BYTES: int

    def get_replay_key(self, dtype: torch.dtype) -> Hashable:
        """Returns the global settings that select the kernels for `dtype`, or None to disable replay."""

    def copy_inputs(self, batch: BatchInputs, seed: Tensor, saved: SavedBuffers) -> None:
        """Copies `batch` and `seed` into `saved`, and zeroes `saved.feature_grad`."""

    def plan_pairs(self, batch: BatchInputs, weighting: Weighting, pairs: Pairs, loss_stats: Tensor) -> None:
        """Fills `pairs` and initializes `loss_stats`. A non-finite input gives no pairs and a NaN loss."""

    def run_pass(
        self,
        discriminators: Discriminators,
        pass_args: PassArgs,
        need_preactivation_grads: bool,
        feature_grad: Tensor | None,
        loss_stats: Tensor,
    ) -> None:
        """Writes `pass_args.factors`, and adds to `loss_stats` and to the float32 `feature_grad` [n, D]."""

    def copy_loss(
        self, loss_stats: Tensor, loss: Tensor, reverse: Tensor | float, gain: Tensor | float
    ) -> None:
        """Copies the loss from `loss_stats` into the 0-d `loss`. A non-finite scalar makes both NaN."""

    def start_backward(
        self,
        upstream: UpstreamGrads,
        loss_stats: Tensor,
        feature_grad: Tensor,
        reversed_grad: Tensor,
        scale: Tensor,
    ) -> None:
        """Writes the feature gradient `reversed_grad`, and the 0-d float32 `scale` of the other gradients.

        A non-finite loss makes both NaN, even if every pair was skipped.
        """

    def store_gradients(self, gradients: Discriminators, pass_args: PassArgs, scale: Tensor) -> None:
        """Writes every class's gradient, times `scale`, into `gradients.parameters`."""

    def compute_square_sums(self, layout: Layout, pass_args: PassArgs) -> Tensor:
        """Returns the squared norm of each parameter's gradient, in float64."""

    def prepare_step(
        self, table: Tensor, rate: Tensor | float, scale: Tensor, overflowed: Tensor | None, step: Tensor
    ) -> None:
        """Writes the six coefficients of `step` from the `table` of optim/step_table.py."""

    def apply_update(
        self, discriminators: Discriminators, pass_args: PassArgs, step: Tensor, every_class: bool
    ) -> None:
        """Applies `step` to the classes that have pairs, or to `every_class`. The others keep it pending."""

    def compute_logits(
        self, discriminators: Discriminators, pass_args: PassArgs, unused_loss_stats: Tensor
    ) -> Tensor:
        """Returns each pair's logit. `pass_args.pairs.weights` must be None.

        The CPU backend has `compute_logit_matrix` instead of this and of `LOGIT_CHUNK_BYTES`.
        """


@cache
def load_backend(name: str) -> Backend:
    """Imports the backend `name` on first use, since Triton is slow to import and a CPU does not need it."""
    return cast(Backend, import_module(f"pda_fast.ops.{name}"))
