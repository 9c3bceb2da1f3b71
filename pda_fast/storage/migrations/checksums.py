"""Identifies the tensor files that were written without checksums."""

from collections.abc import Mapping

from pda_fast.storage.versioning import VERSION_KEY


def predates_checksums(metadata: Mapping[str, str]) -> bool:
    """Whether safetensors `metadata` is of format 1, and not a later file with a corrupted version."""
    return metadata[VERSION_KEY] == "1" and len(metadata) == 2
