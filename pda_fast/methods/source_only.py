"""No adaptation: the baseline."""

from torch import Tensor

from pda_fast.methods.base import Batch, Method


class SourceOnly(Method):
    adapts_network = False

    def loss(self, batch: Batch, progress: float) -> Tensor:
        return self.source_loss(batch)
