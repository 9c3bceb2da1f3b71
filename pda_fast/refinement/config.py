"""The refinement's hyperparameters. The ablation benchmark disables components through them."""

from dataclasses import dataclass, replace

# Statistics, validation and the selection of rows to annotate use at most this many rows, and so does a block
# of a pairwise distance matrix.
MAX_SAMPLE_ROWS = 2048


@dataclass(frozen=True)
class RefinementConfig:
    """Values are counts or ratios, so none depends on the features' unit."""

    transforms: tuple[str, ...] = ("network", "asinh", "root", "direction")
    max_components: int = 128
    num_trees: int = 72
    iterations: int = 7  # the iteration count of the alignment, and of each label propagation
    # The shift AUC above 0.5 at which adaptation reaches its full strength. 0 disables this gate.
    full_shift_excess: float = 0.15

    # The weights of a class's adapted logit.
    prototype_weight: float = 11.0
    regression_weight: float = 0.35
    forest_weight: float = 1.0
    network_weight: float = 0.4
    annotation_weight: float = 10.0  # also the weight of an annotated row in the source classifiers

    prior_knee: float = 0.2  # the relative class frequency below which the prior penalizes a class
    ridge: float = 0.45  # the regularization of the whitening, relative to the mean variance
    neighbors: int = 14
    residual_weight: float = 0.1  # weight of a row's own logits after propagation; protects rare classes

    def for_expert_network(self) -> "RefinementConfig":
        """Returns the config for a pretrained head or a trained encoder, which replace the classifiers."""
        return replace(self, transforms=("network",), num_trees=0, regression_weight=0.0, full_shift_excess=0)

    def with_network_for_prototypes(self, fraction: float) -> "RefinementConfig":
        """Returns the config in which the network's logits replace `fraction` of the prototypes' evidence."""
        return replace(
            self,
            prototype_weight=(1 - fraction) * self.prototype_weight,
            network_weight=fraction + (1 - fraction) * self.network_weight,
            residual_weight=(1 - fraction) * self.residual_weight,
        )
