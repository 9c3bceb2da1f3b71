"""Partial Adversarial Domain Adaptation (Cao, Ma, Long and Wang, 2018)."""

from torch import Tensor

from pda_fast.class_weights import ClassWeights
from pda_fast.methods.base import Batch, Setup
from pda_fast.methods.dann import DANN
from pda_fast.methods.terms import weighted_cross_entropy


class PADA(DANN):
    """DANN with each source row weighted by its class's γ / max γ, in both losses."""

    def __init__(
        self,
        setup: Setup,
        *,
        adversary_weight: float = 0.1,
        hidden: tuple[int, ...] = (128,),
        weights_from: float = 0.1,
    ) -> None:
        super().__init__(setup, adversary_weight=adversary_weight, hidden=hidden)
        self.weights_from = weights_from
        self.class_weights = ClassWeights(self.network.num_classes)

    def compute_objective(self, features: Tensor, logits: Tensor, batch: Batch, ramp: float) -> Tensor:
        source, _ = batch.split(logits)
        weights = self.class_weights()[batch.labels]
        adversarial_loss = self.adversary(features, batch, self.adversary_weight * ramp, weights)
        return weighted_cross_entropy(source, batch.labels, weights) + adversarial_loss

    def observe_target(self, probs: Tensor, progress: float) -> None:
        if progress >= self.weights_from:
            self.class_weights.refresh(probs)
