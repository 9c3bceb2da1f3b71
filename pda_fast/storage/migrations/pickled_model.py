"""Loads pickles of format 1, which hold a model's objects. Later formats hold only built-in values."""

import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from pda_fast.storage.versioning import VERSION_KEY, get_version

# The classes that such pickles name and that no longer exist there, and a container for the attributes.
_REMOVED_MODULES: dict[str, dict[str, type]] = {
    "pda_fast.models.model_file": {"TrainedModel": nn.Module},
    "pda_fast.refinement.dissent": {"Dissent": nn.Module},
    "pda_fast.refinement.graph": {"Graph": nn.Module},
    "pda_fast.refinement.prototypes": {"Prototypes": nn.Module},
    "pda_fast.refinement.recipe": {"Recipe": SimpleNamespace},
    "pda_fast.refinement.refiner": {"Refiner": nn.Module, "Shape": SimpleNamespace},
}
_REMOVED_CLASSES: dict[str, dict[str, type]] = {
    "pda_fast.data.images": {"Preprocessing": SimpleNamespace},
    "pda_fast.models.network": {"Standardiser": nn.Module},
}


def register_removed_classes() -> None:
    """Makes each class path of format 1 importable, since `pickle.load` has no other extension point."""
    for module_name in _REMOVED_MODULES:
        sys.modules.setdefault(module_name, ModuleType(module_name))
    for module_name, classes in (_REMOVED_MODULES | _REMOVED_CLASSES).items():
        for class_name, container in classes.items():
            vars(import_module(module_name)).setdefault(class_name, container)


def migrate_pickled_model(model: Any) -> dict[str, Any]:
    """Returns `model` as `pack_model` stores it, if it is an unpickled object of format 1, or unchanged."""
    if not isinstance(model, nn.Module):
        return model
    return {
        VERSION_KEY: 1,
        "description": _describe_model(model),
        "tensors": dict(model.state_dict()),
        "training": model.training,
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
    }


def migrate_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the pickled `state` of a `PartialAdapter` with the attributes that its format lacks."""
    if get_version(state) > 2:
        return state
    added_attributes: dict[str, Any] = {"backbone": None}
    if "model_" in state:
        # The model named each class by its index in `classes_`.
        class_names = migrate_pickled_model(state["model_"])["description"]["classes"]
        added_attributes["output_indices_"] = np.array(class_names).astype(np.int64).argsort()
        added_attributes |= {
            "warnings_": {},
            "excluded_columns_": {},
            "frame_columns_": [],
            "to_label_": np.empty(0, np.int64),
        }
    return added_attributes | state


def _describe_model(model: Any) -> dict[str, Any]:
    """Returns the description that format 1 wrote into a model file."""
    network = model.network
    backbone = network.backbone or model.frozen_backbone
    refiner = model.refiner
    return {
        "classes": model.classes,
        "columns": model.columns,
        "adapted_network": model.adapted_network,
        "all_classes": model.all_classes,
        "in_width": network.in_width,
        "pretrained_head": isinstance(network.head, nn.Linear),
        "finetuned": network.backbone is not None,
        "backbone": backbone and backbone.name,
        "preprocessing": backbone and vars(backbone.preprocessing),
        "refiner": refiner and {"shape": vars(refiner.shape), "recipe": vars(refiner.recipe)},
    }
