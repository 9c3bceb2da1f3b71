"""Deep Adaptation Networks (Long, Cao, Wang and Jordan, 2015)."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from pda_fast.methods.base import Batch, Method, Setup
from pda_fast.methods.mmd import compute_squared_mmd


class DAN(Method):
    def __init__(self, setup: Setup, *, mmd_weight: float = 0.1) -> None:
        super().__init__(setup)
        self.mmd_weight = mmd_weight

    def loss(self, batch: Batch, progress: float) -> Tensor:
        features, logits = self.network(batch.inputs)
        source, _ = batch.split(logits)
        discrepancy = sum(compute_squared_mmd(layer @ layer.T, len(source)) for layer in (features, logits))
        return cross_entropy(source, batch.labels) + self.mmd_weight * discrepancy
