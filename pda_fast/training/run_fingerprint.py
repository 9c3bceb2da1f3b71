"""The options and digests that must match for a run to be resumed, or to count as finished."""

import hashlib
import inspect
import json
import pkgutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pda_fast.data.dataset import METADATA_FINGERPRINT_PREFIX
from pda_fast.data.run_data import RunData
from pda_fast.exceptions import InputError
from pda_fast.models.encoder import is_custom_name
from pda_fast.storage.migrations.checkpoint import migrate_fingerprint
from pda_fast.storage.tensor_file import compute_tensors_checksum
from pda_fast.training.config import TrainingConfig
from pda_fast.training.task import Task

ITEMS_KEY = "item_names"


class RunFingerprint:
    """A run's options and digests. Checkpoints and summaries store `parts`."""

    def __init__(self, config: TrainingConfig, data: RunData) -> None:
        self.data = data
        annotated_dataset = data.get_annotated_dataset()
        self.parts = _normalize_json(config.get_portable_options()) | {
            "source": data.source.compute_fingerprint(),
            "target": data.target.compute_fingerprint(),
            "labelled_target": annotated_dataset and annotated_dataset.compute_fingerprint(),
            "classes": _compute_digest(list(data.source_classes)),
            ITEMS_KEY: _compute_digest([data.input_order.tolist(), list(data.target.inputs.items)]),
            "own_code": compute_custom_code_digest(config),
        }

    def add_backbone_weights(self, task: Task) -> None:
        """Hashes the frozen backbone's weights, which checkpoints omit and a hub can change."""
        backbone = task.frozen_backbone
        self.parts["backbone_weights"] = compute_tensors_checksum(backbone.state_dict()) if backbone else None

    def check_match(self, saved: Mapping[str, Any], path: Path, ignored: Collection[str] = ()) -> None:
        """Raises `InputError` if `saved`, from `path`, differs in a part that is not `ignored`."""
        # An option that `saved` lacks was added later, and so had its default.
        expected_parts = _normalize_json(TrainingConfig().get_portable_options())
        expected_parts |= migrate_fingerprint(saved, self.parts, self.data)
        changed_keys = [
            name
            for name, value in self.parts.items()
            if name not in ignored and expected_parts.get(name, value) != value
        ]
        if changed_keys:
            raise InputError(
                f"{path} was made with other data or options ({', '.join(sorted(changed_keys))}), so it "
                "cannot be resumed. Restore them, choose another `output_directory`, or pass "
                "`overwrite=True` without `resume=True` to start again."
            )


def needs_content_digests(saved: Mapping[str, Any], data: RunData) -> bool:
    """Whether the run `saved` identified by content a dataset that `data` identifies by file metadata."""
    return any(
        dataset.inputs.is_lazy and not saved[name].startswith(METADATA_FINGERPRINT_PREFIX)
        for name, dataset in (("source", data.source), ("target", data.target))
    )


def compute_custom_code_digest(config: TrainingConfig) -> str | None:
    """Returns the SHA-256 of the files that define the custom method and encoder, if any."""
    file_contents = []
    for name in (config.method, config.backbone or ""):
        if is_custom_name(name):
            try:
                file_contents.append(Path(inspect.getfile(pkgutil.resolve_name(name))).read_bytes())
            except (ImportError, AttributeError, ValueError, TypeError, OSError):
                continue  # `name` has no source file, or is invalid, which loading it reports.
    return hashlib.sha256(b"".join(file_contents)).hexdigest() if file_contents else None


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _normalize_json(parts: dict[str, Any]) -> dict[str, Any]:
    """Converts the tuples in `parts` to lists, as in a stored fingerprint."""
    return json.loads(json.dumps(parts))
