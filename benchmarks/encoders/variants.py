"""The compared variants, as overrides of the default settings."""

from typing import Any

import torch
from torch import Tensor

from pda_fast.data.augmentation import AUGMENTATIONS
from pda_fast.loss import SelectiveAdversarialLoss
from pda_fast.methods.base import Batch, Setup
from pda_fast.methods.default import Default


class OneDiscriminator(Default):
    """The default method, with a single discriminator. Sampling by γ still matches the domains' classes."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        with torch.random.fork_rng(devices=[]):  # Keeps the source stage identical to the default's.
            self.adversary = SelectiveAdversarialLoss(self.network.width, 1, (64,), dropout=0.0)

    def compute_domain_loss(self, features: Tensor, probs: Tensor, batch: Batch, reverse: float) -> Tensor:
        weights = features.new_ones(len(features), 1)
        return self.adversary(features, weights, batch.is_source, weights[0], reverse)


class NoRestyling(Default):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.augmentations = tuple(name for name in self.augmentations if name != "restyle")


class AllAugmentations(Default):
    """The default method, without the probe that drops class-erasing augmentations."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.augmentations = AUGMENTATIONS


def _select_method(name: str, **options: Any) -> dict[str, Any]:
    return {"method": name, "method_options": options}


VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no_adversary": _select_method("default", adversary_weight=0.0),
    "one_discriminator": _select_method(f"{__name__}:OneDiscriminator"),
    "no_restyling": _select_method(f"{__name__}:NoRestyling"),
    "all_augmentations": _select_method(f"{__name__}:AllAugmentations"),
    "no_agreement": _select_method("default", agreement_weight=0.0),
    "no_diversity": _select_method("default", diversity_weight=0.0),
    "source_only": _select_method("source_only"),
    "san": _select_method("san"),
    "san_literal": _select_method("san", balance_domains=False),
    "san_no_entropy": _select_method("san_no_entropy"),
    "san_no_entropy_no_adversary": _select_method("san_no_entropy", adversary_weight=0.0),
    "san_no_entropy_literal": _select_method("san_no_entropy", balance_domains=False),
    "srl": _select_method("srl"),
    "sspda": _select_method("sspda"),
}
