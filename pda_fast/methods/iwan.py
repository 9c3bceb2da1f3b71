"""Importance Weighted Adversarial Nets (Zhang, Ding, Li and Ogunbona, 2018)."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from pda_fast.methods.adversaries import DomainAdversary
from pda_fast.methods.base import Batch, Method, Setup
from pda_fast.methods.terms import entropy, warm_up


class IWAN(Method):
    def __init__(
        self,
        setup: Setup,
        *,
        adversary_weight: float = 0.1,
        entropy_weight: float = 0.2,
        hidden: tuple[int, ...] = (128,),
    ) -> None:
        super().__init__(setup)
        self.adversary_weight = adversary_weight
        self.entropy_weight = entropy_weight
        self.importance_discriminator = DomainAdversary(self.network.width, hidden)
        self.adversary = DomainAdversary(self.network.width, hidden)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        features, logits = self.network(batch.inputs)
        source, target = batch.split(logits)
        ramp = warm_up(progress)
        importance = self.compute_importance(batch.split(features)[0])
        return (
            cross_entropy(source, batch.labels)
            + self.entropy_weight * ramp * entropy(target)
            + self.importance_discriminator(features.detach(), batch, reverse=0.0)
            + self.adversary(features, batch, self.adversary_weight * ramp, importance)
        )

    @torch.no_grad()
    def compute_importance(self, source_features: Tensor) -> Tensor:
        """Returns 1 − D scaled to mean 1. Uses log space, as 1 − D underflows for separable domains."""
        log_weights = logsigmoid(-self.importance_discriminator.compute_logits(source_features))
        return log_weights.softmax(0) * len(source_features)
