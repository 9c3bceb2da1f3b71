"""The criterion's discriminators and their optimizers."""

import math
from typing import Any

import torch
from torch import Tensor

from pda_fast.loss import SelectiveAdversarialLoss
from pda_fast.selective_sgd import SelectiveSGD

INPUT_NORM = 8.0  # L2 norm of every feature row, so that the learning rate is independent of the width.
SHARED_WIDTH = 64
CLASS_WISE_WIDTH = 16
# Without momentum and with strong decay, the discriminators track the encoder and do not saturate.
LEARNING_RATE = 0.1
WEIGHT_DECAY = 0.05
MAX_GRADIENT_BOOST = 5.0
# Each row has one pair, which is then above the sampling threshold: the loss is exact, in O(n) memory.
PAIRS_PER_SAMPLE = 2


class Discriminators:
    """One discriminator for all classes, and class-wise ones on a shared trunk.

    Class-wise discriminators alone learn too slowly when there are more classes than rows in a batch.
    """

    def __init__(self, in_features: int, num_classes: int, class_wise_fraction: float, backend: str) -> None:
        self._constructor_args = (in_features, num_classes, class_wise_fraction, backend)
        self.fractions = {"shared": 1 - class_wise_fraction, "class_wise": class_wise_fraction}
        shapes = {
            "shared": (1, (), (SHARED_WIDTH,)),
            "class_wise": (num_classes, (SHARED_WIDTH,), (CLASS_WISE_WIDTH,)),
        }
        self.optimizers = {
            name: _build_optimizer(in_features, *shape, backend)
            for name, shape in shapes.items()
            if self.fractions[name]
        }

    def train_step(
        self, source: Tensor, target: Tensor, classes: Tensor, is_valid: Tensor, class_count: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Takes one SGD step. Returns the reversed gradient of `target`, and [loss, accuracy].

        Parameters
        ----------
        source, target
            [n, D] rows of norm `INPUT_NORM`. If any is NaN, the step is skipped.
        classes, is_valid
            [n]: the class of row i in both domains, and whether those two rows are in the loss.
        class_count
            0-d, the target's effective number of classes.
        """
        features = torch.cat([source, target])
        is_source = torch.arange(len(features), device=features.device) < len(source)
        row_weights = is_valid.to(features.dtype).repeat(2)[:, None]
        target_grad = torch.zeros_like(target)
        stats = target.new_zeros(2)
        for name, optimizer in self.optimizers.items():
            adversary = optimizer.adversary
            probs = row_weights
            gain: Tensor | float = 1.0
            if adversary.num_classes > 1:
                probs = features.new_zeros(len(features), adversary.num_classes)
                probs.scatter_(1, classes.repeat(2)[:, None], row_weights)
                gain = class_count.clamp(max=len(target))  # Class count of this batch.
            class_weights = features.new_ones(adversary.num_classes)
            loss, grad = optimizer.minimize(features, probs, is_source, class_weights, gain=gain, seed=0)
            assert adversary.last_stats is not None
            # Reversed gradients vanish as `loss` nears 0. The odds of a correct prediction restore the
            # magnitude that inverted labels would give, without a second pass. They are 1 at chance.
            odds = loss.expm1().reciprocal().clamp(max=MAX_GRADIENT_BOOST)
            target_grad.addcmul_(grad[len(source) :], odds, value=self.fractions[name])
            stats.add_(torch.stack([loss, adversary.last_stats.accuracy]), alpha=self.fractions[name])
        return target_grad, stats

    def move_to(self, device: torch.device) -> None:
        for optimizer in self.optimizers.values():
            optimizer.adversary.to(device)

    def get_stored_tensors(self) -> dict[str, Tensor]:
        """Returns aliases of the weights and their pending decay. A flush would change the rounding."""
        return {
            f"{name}.{key}": tensor
            for name, optimizer in self.optimizers.items()
            for key, tensor in optimizer.get_stored_tensors().items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return {"args": self._constructor_args, "tensors": self.get_stored_tensors()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            Discriminators.__init__(self, *state["args"])
        self.move_to(next(iter(state["tensors"].values())).device)
        for name, tensor in self.get_stored_tensors().items():
            tensor.copy_(state["tensors"][name])


def _build_optimizer(
    in_features: int, num_classes: int, trunk: tuple[int, ...], hidden: tuple[int, ...], backend: str
) -> SelectiveSGD:
    adversary = SelectiveAdversarialLoss(
        in_features,
        num_classes,
        hidden,
        dropout=0.0,
        pairs_per_sample=PAIRS_PER_SAMPLE,
        backend=backend,
        trunk=trunk,
        dtype=torch.float32,
    )
    with torch.no_grad():
        # Equal initial weights give all classes' trunk gradients the same direction.
        for stacked_parameter in (*adversary.weights, *adversary.biases):
            stacked_parameter[1:] = stacked_parameter[0]
        # The default initialization assumes inputs of norm √D.
        first_weight = adversary.get_parameter("trunk_layers.0.weight" if trunk else "weights.0")
        first_weight.mul_(math.sqrt(in_features) / INPUT_NORM)
    return SelectiveSGD(adversary, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
