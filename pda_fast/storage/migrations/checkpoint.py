"""Converts the checkpoints and summaries of formats 1 and 2, so that their runs can be resumed."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pda_fast.storage.migrations.names import rename_tensors
from pda_fast.storage.versioning import get_version

if TYPE_CHECKING:
    from pda_fast.data.run_data import RunData

# The defaults of format 1 that have changed since. They decide which tensors its checkpoints hold.
_FORMAT_1_METHOD_OPTIONS: dict[str, dict[str, Any]] = {
    "san": {"balance_domains": False},
    "san_no_entropy": {"balance_domains": False},
    "srl": {"selection": "otsu", "entropy_weight": 0.1},
}
_FORMAT_1_PREPROCESSING = {"crop_fraction": 224 / 256, "interpolation": "bilinear", "keep_aspect": False}
# The methods' attributes that format 3 renamed, as regular expression to replacement.
_RENAMED_ATTRIBUTES = {
    r"^(\w+)\.target_labels\.classes$": r"\1.pseudo_labels.classes",
    r"^(\w+)\.target_labels\.shares$": r"\1.pseudo_labels.probs",
    r"^(\w+)\.target_shares\.": r"\1.sampling_weights.",
    r"^(\w+)\.weigher\.": r"\1.importance_discriminator.",
}


def migrate_checkpoint_description(description: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's `description` with the current keys."""
    if get_version(description) >= 3:
        return description
    fingerprint = description["identity"]
    # Format 2 marks a run that format 1 started.
    has_format_1_defaults = description.get("first_release", get_version(description) == 1)
    overrides = _get_format_1_overrides(fingerprint) if has_format_1_defaults else {}
    preprocessing = _FORMAT_1_PREPROCESSING if has_format_1_defaults else {}
    overrides["preprocessing_overrides"] = preprocessing | {"decoder_version": get_version(description)}
    return {
        "fingerprint": fingerprint,
        "config_overrides": overrides,
        "progress": description["progress"],
    }


def migrate_checkpoint_tensors(tensors: dict[str, Tensor], description: dict[str, Any]) -> dict[str, Tensor]:
    """Returns `tensors` under both the current names and the stored ones, which a custom method may use."""
    if get_version(description) >= 3:
        return tensors
    migrated_entries = tensors | rename_tensors(tensors)
    for pattern, replacement in _RENAMED_ATTRIBUTES.items():
        migrated_entries |= {
            re.sub(pattern, replacement, name): tensor for name, tensor in migrated_entries.items()
        }
    return migrated_entries


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the contents of a `summary.json` with the keys that older formats lack."""
    return {
        "class_names": {},
        "to_label": [],
        "to_label_columns": ["item", "guess", "label"],
        "trust": None,
        "unknown_items": 0,
    } | summary


def get_summary_overrides(summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the `TrainingConfig` values that restore the defaults of the run that wrote `summary`."""
    return _get_format_1_overrides(summary["identity"]) if _is_format_1(summary["identity"]) else {}


def migrate_fingerprint(
    saved: Mapping[str, Any], current: Mapping[str, Any], data: "RunData"
) -> dict[str, Any]:
    """Returns `saved` with the `current` digest for each dataset of `data` that its old digest matches."""
    migrated_entries = dict(saved)
    if not _is_format_1(saved):
        return migrated_entries
    # Format 1 read -1 as a class, found labels only under `labels`, and hashed annotations unresolved.
    for name, dataset in {"target": data.target, "labelled_target": data.unresolved_annotations}.items():
        if dataset is not None and saved.get(name) != current[name]:
            label_variants = (
                dataset.labels,
                [label or "-1" for label in dataset.labels],
                [None] * len(dataset.labels),
            )
            if any(
                dataset.with_labels(labels).compute_fingerprint() == saved.get(name)
                for labels in label_variants
            ):
                migrated_entries[name] = current[name]
    return migrated_entries


def _is_format_1(fingerprint: Mapping[str, Any]) -> bool:
    return "classes" not in fingerprint


def _get_format_1_overrides(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    method = fingerprint.get("method", "")
    if method == "default" and fingerprint.get("finetune"):  # Format 1 did not adapt an encoder.
        return {"method": "source_only", "refine": fingerprint.get("refine") is not False}
    return {
        "method_options": _FORMAT_1_METHOD_OPTIONS.get(method, {}) | fingerprint.get("method_options", {})
    }
