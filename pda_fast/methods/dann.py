"""Domain-adversarial training, or RevGrad (Ganin and Lempitsky, 2015)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from pda_fast.methods.adversaries import DomainAdversary
from pda_fast.methods.base import Batch, Method, Setup
from pda_fast.methods.terms import warm_up


class DANN(Method):
    def __init__(
        self, setup: Setup, *, adversary_weight: float = 0.1, hidden: tuple[int, ...] = (128,)
    ) -> None:
        super().__init__(setup)
        self.adversary_weight = adversary_weight
        self.adversary = DomainAdversary(self.network.width, hidden)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        features, logits = self.network(batch.inputs)
        return self.compute_objective(features, logits, batch, warm_up(progress))

    def compute_objective(self, features: Tensor, logits: Tensor, batch: Batch, ramp: float) -> Tensor:
        source, _ = batch.split(logits)
        return cross_entropy(source, batch.labels) + self.adversary(
            features, batch, self.adversary_weight * ramp
        )
