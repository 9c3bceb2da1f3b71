"""The output of a trained model, which each refiner takes and revises."""

from typing import NamedTuple

from torch import Tensor


class ModelOutput(NamedTuple):
    """A model's output for n rows and K classes."""

    probs: Tensor  # [n, K]
    novelty: Tensor  # [n]: cosine distance to the nearest source class
    unknown: Tensor  # [n], boolean: the row belongs to none of the model's classes
    unfamiliar: Tensor  # [n], boolean: the row lies outside the target that the model was adapted to
