"""Residual Transfer Networks (Long, Zhu, Wang and Jordan, 2016)."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pda_fast.methods.base import Batch, Method, Setup
from pda_fast.methods.mmd import compute_squared_mmd
from pda_fast.methods.terms import entropy, warm_up


class RTN(Method):
    """The network is the target's classifier. The source's is that plus a residual."""

    def __init__(self, setup: Setup, *, mmd_weight: float = 0.1, entropy_weight: float = 0.1) -> None:
        super().__init__(setup)
        self.mmd_weight = mmd_weight
        self.entropy_weight = entropy_weight
        num_classes = self.network.num_classes
        output_layer = nn.Linear(num_classes, num_classes, bias=False)
        nn.init.zeros_(output_layer.weight)  # The two classifiers are equal at initialization.
        self.residual = nn.Sequential(nn.Linear(num_classes, num_classes), nn.ReLU(), output_layer)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        features, logits = self.network(batch.inputs)
        source, target = batch.split(logits)
        # ⟨f ⊗ l, f' ⊗ l'⟩ = ⟨f, f'⟩⟨l, l'⟩, so the [n, D·K] products are never built.
        gram = (features @ features.T) * (logits @ logits.T)
        return (
            cross_entropy(source + self.residual(source), batch.labels)
            + self.mmd_weight * compute_squared_mmd(gram, len(source))
            + self.entropy_weight * warm_up(progress) * entropy(target)
        )
