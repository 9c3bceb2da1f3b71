"""Maps the tensor names of formats 1 and 2 to the current ones."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

# Maps a regular expression to its replacement. Names under `body.` belong to an encoder and are kept.
RENAMED_TENSORS = {
    r"\bstandardiser\.(shift|scale)$": r"standardizer.\1",
    r"^labeller\.": "refiner.",
    r"^given\.": "annotated_rows.",
}


def rename_tensor(name: str) -> str:
    """Returns the current name of the tensor that an older model or checkpoint stored as `name`."""
    if ".body." not in name:
        for pattern, replacement in RENAMED_TENSORS.items():
            name = re.sub(pattern, replacement, name)
    return name


def rename_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    """Returns `tensors` with `rename_tensor` applied to each key."""
    return {rename_tensor(name): tensor for name, tensor in tensors.items()}
