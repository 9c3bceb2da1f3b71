"""Partial domain adaptation with a fused selective adversarial loss."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pda_fast.class_weights import ClassWeights
    from pda_fast.criterion import PartialAdaptationLoss
    from pda_fast.estimator import PartialAdapter
    from pda_fast.inference.predict import load
    from pda_fast.loss import SelectiveAdversarialLoss
    from pda_fast.selective_sgd import SelectiveSGD

__all__ = [
    "ClassWeights",
    "PartialAdaptationLoss",
    "PartialAdapter",
    "SelectiveAdversarialLoss",
    "SelectiveSGD",
    "load",
]

# Imported on first use, so that `pda-fast --help` does not wait for torch.
_MODULE_BY_NAME = {
    "ClassWeights": "class_weights",
    "PartialAdaptationLoss": "criterion",
    "PartialAdapter": "estimator",
    "load": "inference",
    "SelectiveAdversarialLoss": "loss",
    "SelectiveSGD": "selective_sgd",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'pda_fast' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"pda_fast.{_MODULE_BY_NAME[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
