"""Domain discriminators behind gradient reversal: one for each class, or one for all classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pda_fast.class_weights import ClassWeights
from pda_fast.loss import SelectiveAdversarialLoss
from pda_fast.methods.base import Batch, Setup
from pda_fast.utils.devices import autocast_to


class ClassAdversary(SelectiveAdversarialLoss):
    """The fused loss, configured from a `Setup`. It autocasts itself, as 16 bits are fastest on a GPU."""

    def __init__(
        self, setup: Setup, hidden: Sequence[int], dropout: float, balance_domains: bool = True
    ) -> None:
        super().__init__(
            setup.network.width,
            setup.network.num_classes,
            hidden=tuple(hidden),
            dropout=dropout,
            pairs_per_sample=setup.pairs_per_sample,
            balance_domains=balance_domains,
            process_group=setup.process_group,
        )
        self.autocast_dtype = setup.discriminator_dtype
        self.world_size = setup.world_size

    def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        with autocast_to(self.autocast_dtype, features.device):
            return super().forward(features, *args, **kwargs)

    def compute_balanced_loss(
        self,
        features: Tensor,
        probs: Tensor,
        batch: Batch,
        gamma: ClassWeights,
        sampled_by_gamma: bool,
        reverse: float,
    ) -> Tensor:
        """The loss with source rows at their labels, and each discriminator at a single one's learning rate.

        `features` is [n, D] and `probs` [n, K]. If the source rows were `sampled_by_gamma`, the classes get
        uniform weights: applying γ twice collapses the target onto one class.
        """
        class_weights = torch.ones_like(gamma.mean) if sampled_by_gamma else gamma()
        gain = gamma.gain(len(batch.labels) * self.world_size)
        return self(features, probs, batch.is_source, class_weights, reverse, labels=batch.labels, gain=gain)


class DomainAdversary(nn.Module):
    """One discriminator for all classes: the fused loss with `num_classes=1`."""

    def __init__(self, in_features: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.fused = SelectiveAdversarialLoss(
            in_features, 1, tuple(hidden), dropout=0.5, balance_domains=False
        )

    def forward(
        self, features: Tensor, batch: Batch, reverse: float, source_weights: Tensor | None = None
    ) -> Tensor:
        """The mean of weight · BCE over `features` [n, D]. Target rows have weight 1."""
        row_weights = features.new_ones(len(features), 1)
        if source_weights is not None:
            row_weights[: len(source_weights), 0] = source_weights.detach()
        return self.fused(features, row_weights, batch.is_source, features.new_ones(1), reverse=reverse)

    def compute_logits(self, features: Tensor) -> Tensor:
        """[n] log-odds that each row of `features` [n, D] is from the source."""
        return self.fused.logits(features)[:, 0]
