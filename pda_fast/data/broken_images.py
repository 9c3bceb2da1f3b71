"""Report, drop or replace the images that cannot be decoded."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import decode_file_name
from pda_fast.data.images import DECODER_VERSION, try_decode_image
from pda_fast.exceptions import MAX_LISTED, InputError, format_list
from pda_fast.utils.threads import map_files

T = TypeVar("T")

logger = logging.getLogger(__name__)


class SkippedImage(NamedTuple):
    """One row of skipped_images.csv."""

    input: str
    item: str
    cause: str


class BrokenImageLog:
    """Records the unreadable images of a source that is decoded on demand, and finds substitutes for them.

    A substitute is the next readable image with the same label, so batches keep their size and labels, and
    remain a function of the seed, the step and the files.
    """

    def __init__(self, inputs: DatasetInputs, labels: np.ndarray, skip_broken: bool = False) -> None:
        self.inputs = inputs
        self.labels = labels  # [rows]
        self.skip_broken = skip_broken
        self.errors: dict[int, str] = {}  # Maps a row index to its error message.

    def find_substitute(self, row: int, cause: str, load_row: Callable[[int], T | str]) -> T:
        """Records that `row` failed with `cause`. `load_row` returns a row's value, or its error message."""
        self._record_error(row, cause)
        same_class_rows = np.flatnonzero(self.labels == self.labels[row])
        for candidate in np.roll(same_class_rows, -np.searchsorted(same_class_rows, row)).tolist():
            if candidate not in self.errors:
                if not isinstance(value := load_row(candidate), str):
                    return value
                self._record_error(candidate, value)
        raise InputError(
            f"No image of the class of {self.inputs.files[row]} can be read; repair or remove the class."
        )

    @property
    def must_stop(self) -> bool:
        return bool(self.errors) and not self.skip_broken

    def check_errors(self) -> None:
        """Raises InputError if an image was unreadable, unless `skip_broken`."""
        if self.must_stop:
            error_lines = [f"{self.inputs.files[row]}: {cause}" for row, cause in self.errors.items()]
            raise InputError(
                f"{len(error_lines)} images cannot be read. To continue this run without them, leave them "
                f"unchanged and pass `resume=True` and `skip_broken=True`:{format_list(error_lines)}"
            )

    def list_skipped(self) -> list[SkippedImage]:
        """Returns the recorded files in row order."""
        return _list_skipped(self.inputs, self.errors)

    def _record_error(self, row: int, cause: str) -> None:
        if self.skip_broken and row not in self.errors and len(self.errors) < MAX_LISTED:
            logger.warning("Skipped %s, which cannot be read: %s", self.inputs.files[row], cause)
        self.errors[row] = cause


def build_broken_images_error(errors: Mapping[str, str]) -> InputError:
    """Returns one error that lists every unreadable file in `errors` with its message."""
    error_lines = [f"{file}: {cause}" for file, cause in errors.items()]
    return InputError(
        f"{len(error_lines)} images cannot be read; repair or remove them, or pass `skip_broken=True` to "
        f"continue without them:{format_list(error_lines, len(error_lines))}"
    )


def drop_broken_images(
    dataset: Dataset, decoder_version: int = DECODER_VERSION
) -> tuple[Dataset, list[SkippedImage]]:
    """Decodes every image, and returns `dataset` without the unreadable ones and a record of each."""

    def get_error(file: str) -> str | None:
        pixels = try_decode_image(file, side=1, version=decoder_version)
        return pixels if isinstance(pixels, str) else None

    inputs = dataset.inputs
    error_messages = map_files(get_error, inputs.files, "Checking images")
    errors = {row: cause for row, cause in enumerate(error_messages) if cause}
    skipped_images = _list_skipped(inputs, errors)
    if not skipped_images:
        return dataset, []
    error_lines = [f"{image.item}: {image.cause}" for image in skipped_images]
    if len(skipped_images) == len(inputs.files):
        raise InputError(f"{inputs.path}: none of its images can be read:{format_list(error_lines)}")
    logger.warning(
        "%s: skipped %d images that cannot be read:%s",
        inputs.path,
        len(error_lines),
        format_list(error_lines, len(error_lines)),
    )
    readable_dataset = dataset.select([row for row in range(len(inputs.files)) if row not in errors])
    # Keep the declared classes, so that a class with no readable image is rejected like an empty one.
    return replace(readable_dataset, declared_classes=dataset.declared_classes), skipped_images


def _list_skipped(inputs: DatasetInputs, errors: Mapping[int, str]) -> list[SkippedImage]:
    return [
        SkippedImage(decode_file_name(inputs.path), inputs.items[row], errors[row]) for row in sorted(errors)
    ]
