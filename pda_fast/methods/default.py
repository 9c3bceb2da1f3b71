"""The default method: adapt the encoder, if one is trained, and then refine.

docs/methods.md describes each term.
"""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pda_fast.class_weights import ClassWeights
from pda_fast.criterion.terms import compute_agreement, compute_diversity, compute_ramp
from pda_fast.data.augmentation import AUGMENTATIONS, apply_augmentations
from pda_fast.methods.adversaries import ClassAdversary
from pda_fast.methods.augmentation_probe import select_augmentations
from pda_fast.methods.base import Batch, Method, Setup, TargetBlock
from pda_fast.methods.pseudo_labels import PseudoLabelTable
from pda_fast.methods.terms import warm_up

LABEL_SMOOTHING = 0.1


class Default(Method):
    """On frozen features it trains on the source alone, if at all, and its options have no effect."""

    refines = True
    source_loss_needs_target = True  # Restyling reads the target rows.
    # The refinement fits its own classifiers, and a pretrained head would overfit to the source.
    trains_on_frozen_features = False

    def __init__(
        self,
        setup: Setup,
        *,
        adversary_weight: float = 1.0,
        agreement_weight: float = 1.0,
        diversity_weight: float = 0.3,
    ) -> None:
        super().__init__(setup)
        self.adversary_weight = adversary_weight
        self.agreement_weight = agreement_weight
        self.diversity_weight = diversity_weight
        self.adapts_network = self.network.backbone is not None
        self.augmentations = _choose_augmentations(setup)
        if self.adapts_network:
            self.pseudo_labels = PseudoLabelTable(setup.target_size, self.network.num_classes)
            self.class_weights = ClassWeights(self.network.num_classes)
            self.adversary = ClassAdversary(setup, hidden=(64,), dropout=0.0)

    def source_loss(self, batch: Batch) -> Tensor:
        _, logits = self.network(self._augment_inputs(batch, include_target=False))
        return cross_entropy(logits, batch.labels, label_smoothing=LABEL_SMOOTHING)

    def loss(self, batch: Batch, progress: float) -> Tensor:
        if self.network.backbone is None:
            return super().source_loss(batch)
        # Batch statistics would depend on the target's classes, and erase a single-class target's mean.
        self.network.backbone.freeze_batch_norm()
        features, logits = self.network(self._augment_inputs(batch, include_target=True))
        source, target = batch.split(logits)
        pseudo_labels = self.pseudo_labels(batch.target_rows)  # [target rows, K]
        target_probs = target.softmax(1)
        agreement = compute_agreement(target, pseudo_labels)
        reward = self.agreement_weight * agreement + self.diversity_weight * compute_diversity(target)
        # Source rows use their labels. Mixing in `target_probs` lets the adversary correct a pseudo-label.
        probs = torch.cat([torch.zeros_like(source), (pseudo_labels + target_probs.detach()) / 2])
        return (
            cross_entropy(source, batch.labels, label_smoothing=LABEL_SMOOTHING)
            - compute_ramp(progress) * reward
            + self.compute_domain_loss(features, probs, batch, self.adversary_weight * warm_up(2 * progress))
        )

    def compute_domain_loss(self, features: Tensor, probs: Tensor, batch: Batch, reverse: float) -> Tensor:
        return self.adversary.compute_balanced_loss(
            features, probs, batch, self.class_weights, sampled_by_gamma=True, reverse=reverse
        )

    def source_weights(self) -> ClassWeights | None:
        return self.class_weights if self.adapts_network else None

    def observe_block(self, block: TargetBlock) -> None:
        if self.adapts_network:
            self.pseudo_labels.update(block)

    def observe_target(self, probs: Tensor, progress: float) -> None:
        if self.adapts_network:
            self.class_weights.refresh(self.pseudo_labels.iter_batches())

    def _augment_inputs(self, batch: Batch, include_target: bool) -> Tensor:
        source, target = batch.split(batch.inputs)
        if not self.augmentations:
            return batch.inputs if include_target else source
        return apply_augmentations(source, target, self.augmentations, include_target)


def _choose_augmentations(setup: Setup) -> tuple[str, ...]:
    encoder = setup.network.backbone
    if not (encoder and encoder.has_spatial_inputs):
        return ()
    # A photograph's class is invariant to exposure, and the probe cannot classify photographs.
    if encoder.preprocessing or setup.source is None or setup.source_labels is None:
        return AUGMENTATIONS
    return select_augmentations(setup.source, setup.source_labels)
