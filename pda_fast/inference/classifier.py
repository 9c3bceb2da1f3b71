"""A finished run's model as a module."""

import os
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from pda_fast.data.data_frames import read_data_frame
from pda_fast.data.pairing import check_row_shape, recode_categories, select_columns
from pda_fast.exceptions import InputError
from pda_fast.model_output import ModelOutput
from pda_fast.models.serialization import load_model, pack_model, unpack_model
from pda_fast.models.trained_model import TrainedModel
from pda_fast.storage.output_directory import MODEL_FILE


class Classifier(nn.Module):
    """The model that `load` returns. It labels each row on its own.

    Attributes
    ----------
    classes : list of str
        In the order of the probabilities.
    columns : list of str
        The features' names, in order, if a table gave them.
    """

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.model = model
        self.classes: list[str] = model.classes
        self.columns: list[str] = model.columns

    @property
    def names(self) -> list[str]:
        """For a pretrained head: each class's description, such as "tabby, tabby cat". Otherwise empty."""
        return self.model.class_descriptions

    @property
    def categories(self) -> list[Sequence[str] | None]:
        """For a model of a table: each column's category names, or None if the column is numeric.

        An input holds a category as its index in that list, and a missing or unlisted value as NaN.
        """
        return list(self.model.table_encoding.categories) if self.model.table_encoding else []

    @property
    def transform(self) -> Callable[[Image.Image], Tensor] | None:
        """From an RGB image to one input. None for a model of arrays."""
        preprocessing = self.model.backbone and self.model.backbone.preprocessing
        return preprocessing.transform_image if preprocessing else None

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one row."""
        if self.categories:
            return (len(self.categories),)
        return tuple((self.model.frozen_backbone or self.model.network).input_shape)

    def encode_frame(self, frame: Any) -> Tensor:
        """The inputs [rows, columns] for a pandas or polars data frame, whose columns match by name."""
        dataset = read_data_frame("frame", frame, expected=self.model.expected_features)
        inputs = select_columns(dataset, self.columns, "the model").inputs
        check_row_shape(inputs, self.input_shape)
        return torch.from_numpy(recode_categories(inputs, self.categories or inputs.categories))

    def answer(self, inputs: Tensor) -> ModelOutput:
        """A named tuple of `probs`, `novelty`, and the masks `unknown` and `unfamiliar` (drifted)."""
        for encoder in (self.model.frozen_backbone, self.model.table_encoder):
            inputs = inputs if encoder is None else encoder(inputs)
        return self.model.compute_outputs(inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        """Probabilities [rows, classes], from float inputs [rows, *input_shape]."""
        return self.answer(inputs).probs

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_modules": self._modules | {"model": pack_model(self.model)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        modules = state["_modules"]
        super().__setstate__(state | {"_modules": modules | {"model": unpack_model(modules["model"])}})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Classifier":
        """Copies the modules themselves, with any changes and hooks that the caller has added."""
        duplicate = memo[id(self)] = Classifier.__new__(type(self))
        vars(duplicate).update(deepcopy(super().__getstate__(), memo))
        return duplicate


def load(run: str | os.PathLike[str], all_classes: bool = False, backbone: str | None = None) -> Classifier:
    """A finished run's model, on the CPU and in evaluation mode.

    Parameters
    ----------
    run : path
        The run's output directory, or its model file.
    all_classes : bool
        Give the classes found in the target no advantage over the others.
    backbone : str, optional
        Your own encoder's "module:Class" again, since a model file never causes an import.
    """
    path = Path(run, MODEL_FILE) if Path(run).is_dir() else Path(run)
    if not path.is_file():
        raise InputError(f"{path} does not exist; pass the `output_directory` of a finished run.")
    try:
        model = load_model(path, backbone)
    except (KeyError, TypeError, RuntimeError) as error:
        cause = f"does not match the current code of {backbone}" if backbone else "could not be loaded"
        raise InputError(f"{path} {cause}: {error}") from error
    model.all_classes = all_classes
    return Classifier(model).eval()
