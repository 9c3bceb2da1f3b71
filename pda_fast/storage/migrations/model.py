"""Converts the tensors and the description of a model of format 1 or 2."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from pda_fast.storage.migrations.names import rename_tensor, rename_tensors
from pda_fast.storage.migrations.refiner_v1 import RefinerV1
from pda_fast.storage.migrations.refiner_v2 import RefinerV2

# A fitted refiner cannot be converted without its training data, so each format keeps its own module.
# The key is the refiner's `kind`, and the value builds it from its stored configuration.
LEGACY_REFINERS: dict[str, Callable[[dict[str, Any]], nn.Module]] = {
    RefinerV1.kind: RefinerV1,
    RefinerV2.kind: RefinerV2,
}

# The fields that format 2 added. Novelty is at most 2, so these thresholds flag no row.
_FORMAT_1_DEFAULTS = {
    "all_classes": False,
    "architecture": None,
    "columns_reordered": False,
    "from_scratch": False,
    "given_rows": 0,
    "input_shape": None,
    "labeller": None,
    "rules": {"unknown_above": 3.0, "unfamiliar_above": 3.0},
}


def migrate_model(
    tensors: Mapping[str, Tensor], description: Mapping[str, Any], version: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the `tensors` and `description` of a model of format `version` in the current format."""
    if version >= 3:
        return dict(tensors), dict(description)
    converted_fields: dict[str, Any] = _FORMAT_1_DEFAULTS | dict(description)
    if converted_fields["preprocessing"]:  # The decoder version equals the format version.
        converted_fields["preprocessing"] = converted_fields["preprocessing"] | {"decoder_version": version}
    converted_fields["linear"] = False
    converted_fields["table_encoding"] = None
    converted_fields["class_descriptions"] = []
    stored_thresholds = converted_fields.pop("rules")
    converted_fields["thresholds"] = {
        name: stored_thresholds[name] for name in ("unknown_above", "unfamiliar_above")
    }
    converted_fields["annotated_row_count"] = converted_fields.pop("given_rows")
    if config := converted_fields.pop("labeller"):
        converted_fields["refiner"] = {"kind": RefinerV2.kind, "config": config}
    elif config := converted_fields["refiner"]:
        converted_fields["refiner"] = {"kind": RefinerV1.kind, "config": config}
    return rename_tensors(tensors), converted_fields


def migrate_state_dict(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A `load_state_dict` pre-hook that renames, in place, the keys of `state_dict` under `prefix`."""
    for key in [key for key in state_dict if key.startswith(prefix)]:
        state_dict[prefix + rename_tensor(key.removeprefix(prefix))] = state_dict.pop(key)
