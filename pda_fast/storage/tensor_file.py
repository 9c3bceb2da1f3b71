"""Checksummed tensors and their JSON description in a safetensors file, which runs no code on loading."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from pda_fast.exceptions import InputError
from pda_fast.storage.migrations.checksums import predates_checksums
from pda_fast.storage.versioning import VERSION_KEY, add_version

# A file has two checksums, so that a description can be verified without reading the tensors.
DESCRIPTION_CHECKSUM = "description_sha256"
TENSORS_CHECKSUM = "tensors_sha256"


@dataclass(frozen=True)
class TensorFormat:
    """A kind of file that is written as `version`, and read in every version up to it.

    `remedy` ends the error message about an unreadable file.
    """

    kind: str
    version: int
    remedy: str

    def save(self, path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
        """Writes `tensors`, from any device, and the JSON-serializable `description` to `path`."""
        tensors = _prepare_tensors(tensors)
        text = json.dumps(description)
        metadata = {
            VERSION_KEY: str(self.version),
            self.kind: text,
            DESCRIPTION_CHECKSUM: _compute_text_checksum(f"{self.version}{text}"),
            TENSORS_CHECKSUM: compute_tensors_checksum(tensors),
        }
        path.touch()
        default_mode = path.stat().st_mode  # safetensors creates a file that only its owner can read.
        try:
            save_file(tensors, path, metadata)
        except SafetensorError as error:
            raise OSError(f"Could not write {path.name}: {error}") from error
        with suppress(OSError):  # Some FUSE and CIFS mounts have no chmod.
            path.chmod(default_mode)

    def read_description(self, path: Path) -> dict[str, Any]:
        """Returns the description in `path`, with the file's integer version under "format_version"."""
        return self._parse_description(self._read_metadata(path), path)

    def load(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Returns the verified CPU tensors in `path`, and the result of `read_description`."""
        metadata = self._read_metadata(path)
        description = self._parse_description(metadata, path)
        tensors = load_file(path)
        if predates_checksums(metadata) or metadata.get(TENSORS_CHECKSUM) == compute_tensors_checksum(
            tensors
        ):
            return tensors, description
        raise self._build_corruption_error(path)

    def check_version(self, version: object, subject: object) -> None:
        """Raises `InputError`, naming `subject`, unless `version` (a number or its text) is readable."""
        if str(version) not in map(str, range(1, self.version + 1)):
            raise InputError(
                f"{subject} has format version {version}, but this pda-fast reads up to version "
                f"{self.version}; use the release that wrote it."
            )

    def _read_metadata(self, path: Path) -> dict[str, str]:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
        except SafetensorError as error:
            raise InputError(
                f"{path} is not a complete safetensors file ({error}); {self.remedy}."
            ) from error
        if self.kind not in metadata:
            raise InputError(f"{path} is not a pda-fast {self.kind}; {self.remedy}.")
        self.check_version(metadata.get(VERSION_KEY), path)
        return metadata

    def _parse_description(self, metadata: dict[str, str], path: Path) -> dict[str, Any]:
        version = metadata[VERSION_KEY]
        text = metadata[self.kind]
        checksum = _compute_text_checksum(version + text)
        if not predates_checksums(metadata) and metadata.get(DESCRIPTION_CHECKSUM) != checksum:
            raise self._build_corruption_error(path)
        try:
            return add_version(json.loads(text), int(version))
        except (ValueError, TypeError) as error:
            raise self._build_corruption_error(path) from error

    def _build_corruption_error(self, path: Path) -> InputError:
        return InputError(
            f"{path} is damaged: its content has changed since it was written. Restore it, or {self.remedy}."
        )


def compute_tensors_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Returns the hexadecimal SHA-256 of the names, dtypes, shapes and values of `tensors`."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        # A dimension of size 1 may have any stride and still count as contiguous, which `view` rejects.
        digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _compute_text_checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _prepare_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns contiguous CPU tensors that share no storage, as safetensors requires."""
    prepared_tensors = {}
    seen_addresses = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        prepared_tensors[name] = tensor.clone() if address in seen_addresses else tensor
        seen_addresses.add(address)
    return prepared_tensors
