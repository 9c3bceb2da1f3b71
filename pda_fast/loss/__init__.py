"""The selective adversarial loss: the module, with its input validation, conversion and sharding."""

from pda_fast.loss.module import DomainStats, SelectiveAdversarialLoss

__all__ = ["DomainStats", "SelectiveAdversarialLoss"]
