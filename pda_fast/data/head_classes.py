"""The classes of a pretrained head: they name its outputs, and can replace a source."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import normalize_spelling
from pda_fast.exceptions import InputError


@dataclass(frozen=True)
class HeadClasses:
    """The label and description of each output of the head of the backbone `backbone_name`."""

    backbone_name: str
    labels: Sequence[str]  # The class labels, which are WordNet ids for ImageNet.
    descriptions: Sequence[str] = ()  # Comma-separated synonyms. Empty if the backbone has none.

    def build_source(self, target: DatasetInputs) -> Dataset:
        """Returns a source with one item per class and no content, in the row shape of `target`."""
        if target.categories or len(target.row_shape) > 1:
            raise InputError(
                f"{target.path} must hold images, or the numeric features that {self.backbone_name} computes "
                "from them; for other data, pass a `source`."
            )
        features = np.zeros((len(self.labels), *target.row_shape), np.float32) if target.row_shape else None
        inputs = DatasetInputs(Path(self.backbone_name), "features", self.labels, features=features)
        return Dataset(inputs, self.labels, self.labels)

    def map_descriptions(self, labels: Iterable[str], classes: Sequence[str], strict: bool) -> dict[str, str]:
        """Maps each of `labels` that is a class's description, or a synonym in it, to its name in `classes`.

        A label that matches several classes raises `InputError` if `strict`, and is otherwise omitted.
        """
        class_by_label = {}
        for label in set(labels).difference(classes):
            indices = self._indices_by_name.get(normalize_spelling(label), [])
            indices = [index for index in indices if index < len(classes)]
            if len(indices) == 1:
                class_by_label[label] = classes[indices[0]]
            elif indices and strict:
                choices = " or ".join(f"{classes[index]} ({self.descriptions[index]})" for index in indices)
                raise InputError(f"The label {label!r} in `target_annotations` is ambiguous; use {choices}.")
        return class_by_label

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices_by_synonym = defaultdict(list)
        indices_by_description = defaultdict(list)
        for index, description in enumerate(self.descriptions):
            indices_by_description[normalize_spelling(description)].append(index)
            for synonym in set(map(normalize_spelling, description.split(","))):
                indices_by_synonym[synonym].append(index)
        # A full description takes precedence, so that values of the `name` column are valid labels.
        return indices_by_synonym | indices_by_description


NO_HEAD = HeadClasses("", ())
