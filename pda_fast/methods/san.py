"""Selective Adversarial Networks (Cao, Long, Wang and Jordan, 2018), and the paper's two ablations."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from pda_fast.class_weights import ClassWeights
from pda_fast.methods.adversaries import ClassAdversary
from pda_fast.methods.base import Batch, Method, Setup
from pda_fast.methods.dann import DANN
from pda_fast.methods.terms import entropy, warm_up

# Balanced weights sum to 1, far more than equation 4's. Unscaled, they degrade pretrained features.
PRETRAINED_REVERSAL_SCALE = 0.1


class SAN(Method):
    def __init__(
        self,
        setup: Setup,
        *,
        adversary_weight: float = 1.0,
        entropy_weight: float = 0.2,
        hidden: tuple[int, ...] = (128,),
        balance_domains: bool = True,
    ) -> None:
        super().__init__(setup)
        self.adversary_weight = adversary_weight
        self.entropy_weight = entropy_weight
        self.class_weights = ClassWeights(self.network.num_classes)
        self.adversary = ClassAdversary(setup, hidden, 0.5, balance_domains)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        """Returns the objective of equation 6 in the SAN paper."""
        features, logits = self.network(batch.inputs)  # [n, D], [n, K]
        source, target = batch.split(logits)
        ramp = warm_up(progress)
        return (
            cross_entropy(source, batch.labels)
            + self.entropy_weight * ramp * entropy(target)
            + self.compute_domain_loss(features, logits.softmax(1), batch, self.adversary_weight * ramp)
        )

    def compute_domain_loss(self, features: Tensor, probs: Tensor, batch: Batch, reverse: float) -> Tensor:
        """Returns the domain loss of the SAN paper's equation 4, as printed or with balanced weights."""
        if self.adversary.balance_domains:
            reverse *= 1 if self.network.learns_from_scratch else PRETRAINED_REVERSAL_SCALE
            sampled_by_gamma = self.source_weights() is not None
            return self.adversary.compute_balanced_loss(
                features, probs, batch, self.class_weights, sampled_by_gamma, reverse
            )
        return self.adversary(features, probs, batch.is_source, self.class_weights(), reverse=reverse)

    def source_weights(self) -> ClassWeights | None:
        # On frozen features, sampling by γ only reinforces early misclassifications.
        return self.class_weights if self.adversary.balance_domains and self.network.backbone else None

    def observe_target(self, probs: Tensor, progress: float) -> None:
        self.class_weights.refresh(probs)


class SANNoEntropy(SAN):
    def __init__(
        self,
        setup: Setup,
        *,
        adversary_weight: float = 1.0,
        hidden: tuple[int, ...] = (128,),
        balance_domains: bool = True,
    ) -> None:
        super().__init__(
            setup,
            adversary_weight=adversary_weight,
            entropy_weight=0,
            hidden=hidden,
            balance_domains=balance_domains,
        )


class SANNoSelection(DANN):
    """One discriminator for all classes, with SAN's entropy term."""

    def __init__(
        self,
        setup: Setup,
        *,
        adversary_weight: float = 0.1,
        entropy_weight: float = 0.2,
        hidden: tuple[int, ...] = (128,),
    ) -> None:
        super().__init__(setup, adversary_weight=adversary_weight, hidden=hidden)
        self.entropy_weight = entropy_weight

    def compute_objective(self, features: Tensor, logits: Tensor, batch: Batch, ramp: float) -> Tensor:
        _, target = batch.split(logits)
        return super().compute_objective(
            features, logits, batch, ramp
        ) + self.entropy_weight * ramp * entropy(target)
