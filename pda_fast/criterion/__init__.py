"""The whole objective of partial domain adaptation as one call, and the parts that the trainer shares."""

from pda_fast.criterion.module import CriterionStats, PartialAdaptationLoss

__all__ = ["CriterionStats", "PartialAdaptationLoss"]
