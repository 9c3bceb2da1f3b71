"""Exports a finished run's model to ONNX."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from pda_fast.exceptions import require_extra
from pda_fast.inference.classifier import Classifier, load
from pda_fast.storage.atomic_write import stage_files


class _ExportedModel(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output = self.classifier.answer(inputs)
        return output.probs, output.novelty, output.unknown


def export_onnx(run: Path, path: Path, all_classes: bool = False, backbone: str | None = None) -> None:
    """Writes `run`'s model to `path`, as a graph from `inputs` to `probabilities`, `novelty` and `unknown`.

    The row count is dynamic. `all_classes` and `backbone` are as for `load`.
    """
    require_extra("onnxscript", "onnx")
    classifier = load(run, all_classes, backbone)
    preprocessing = classifier.model.backbone and classifier.model.backbone.preprocessing
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # The exporter emits these.
        program = torch.onnx.export(
            _ExportedModel(classifier).eval(),
            (torch.zeros(2, *classifier.input_shape),),
            input_names=["inputs"],
            output_names=["probabilities", "novelty", "unknown"],
            dynamic_shapes=({0: "rows"},),
            verbose=False,
        )
    assert program is not None
    metadata = {
        "classes": classifier.classes,
        "names": classifier.names,
        "columns": classifier.columns,
        "categories": classifier.categories,
        "preprocessing": asdict(preprocessing) if preprocessing else None,
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    # The exporter records each node's source lines, which would leak local paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    with stage_files(path.parent) as staging:
        program.save(staging / path.name)
