"""Selective representation learning (Choudhuri et al.). docs/methods.md lists its misprints."""

import torch
from torch import Tensor, nn

from pda_fast.class_weights import ClassWeights
from pda_fast.methods.adversaries import DomainAdversary
from pda_fast.methods.base import Batch, Method, Setup
from pda_fast.methods.separation import PrivateBranch, compute_difference_loss, compute_reconstruction_error
from pda_fast.methods.terms import entropy, warm_up, weighted_cross_entropy

MIN_GAMMA_FRACTION = 0.01  # This value / K is added to γ, so that absent classes have a similar log γ.
MIN_PREDICTED_FRACTION = 0.25  # A class predicted for this fraction of rows / K is always selected.


class SRL(Method):
    """The network is the shared encoder and the label classifier. A weight of 0 disables its term."""

    def __init__(
        self,
        setup: Setup,
        *,
        adversary_weight: float = 0.1,
        entropy_weight: float = 0.2,
        reconstruction_weight: float = 1e-4,
        difference_weight: float = 1.0,
        scale_invariant: bool = True,
        selection: str = "auto",
        weights_from: float = 0.3,
        hidden: tuple[int, ...] = (128,),
    ) -> None:
        super().__init__(setup)
        if selection not in ("auto", "otsu", "cautious", "soft", "none"):
            raise ValueError(f"`selection` is {selection!r}; pass auto, otsu, cautious, soft or none.")
        if selection == "auto":
            selection = "cautious" if self.network.backbone else "otsu"
        self.adversary_weight = adversary_weight
        self.entropy_weight = entropy_weight
        self.reconstruction_weight = reconstruction_weight
        self.difference_weight = difference_weight
        self.scale_invariant = scale_invariant
        self.selection = selection
        self.weights_from = weights_from
        self.class_weights = ClassWeights(self.network.num_classes)
        # Cautious selection keeps low-γ classes, so sample by γ to give them less weight than the others.
        samples_by_gamma = selection == "cautious" and self.network.backbone
        self.sampling_weights = ClassWeights(self.network.num_classes) if samples_by_gamma else None
        self.adversary = DomainAdversary(self.network.width, hidden)
        branch_count = 2 if reconstruction_weight or difference_weight else 0
        self.branches = nn.ModuleList(PrivateBranch(self.network) for _ in range(branch_count))

    def loss(self, batch: Batch, progress: float) -> Tensor:
        """Returns λ·L_recon + L_class + L_adv + L_ent + L_diff."""
        shared_features, logits = self.network(batch.inputs)
        source, target = batch.split(logits)
        class_weights = self.class_weights.binary() if self.selection == "otsu" else self.class_weights()
        weights = class_weights[batch.labels]
        ramp = warm_up(progress)
        loss = (
            weighted_cross_entropy(source, batch.labels, weights)
            # L_adv adds the two domains' means, which is twice the mean over both.
            + 2 * self.adversary(shared_features, batch, self.adversary_weight * ramp, weights)
            + self.entropy_weight * ramp * entropy(target)
        )
        row_weights = weights, torch.ones_like(target[:, 0])
        domains = zip(
            self.branches, batch.split(batch.inputs), batch.split(shared_features), row_weights, strict=False
        )
        return loss + sum(self._compute_separation_loss(*domain) for domain in domains)

    def _compute_separation_loss(
        self, branch: nn.Module, inputs: Tensor, shared: Tensor, weights: Tensor
    ) -> Tensor:
        private_features, reconstruction_target, decoder_output = branch(inputs, shared)
        reconstruction_loss = (
            weights
            * compute_reconstruction_error(reconstruction_target, decoder_output, self.scale_invariant)
        ).sum()
        difference_loss = compute_difference_loss(shared, private_features)
        return self.reconstruction_weight * reconstruction_loss + self.difference_weight * difference_loss

    def source_weights(self) -> ClassWeights | None:
        return self.sampling_weights

    def observe_target(self, probs: Tensor, progress: float) -> None:
        if self.sampling_weights:
            self.sampling_weights.refresh(probs)
        # A deselected class is no longer trained and cannot recover, so selection starts at `weights_from`.
        if self.selection == "none" or progress < self.weights_from:
            return
        if self.selection == "cautious":
            # On a linear scale, the threshold of an imbalanced γ would lie just below its largest classes.
            gamma = probs.mean(0, keepdim=True) + MIN_GAMMA_FRACTION / probs.shape[1]
            self.class_weights.refresh((gamma / gamma.min()).log())
            # A weak classifier gives some true classes a small γ, but still predicts them for a few rows.
            row_count, class_count = probs.shape
            predicted_counts = probs.argmax(1).bincount(minlength=class_count)
            is_predicted = predicted_counts >= MIN_PREDICTED_FRACTION * row_count / class_count
            probs = self.class_weights.binary().maximum(is_predicted)[None]
        self.class_weights.refresh(probs)
