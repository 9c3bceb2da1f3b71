"""Read a directory of class directories, or one flat directory of unlabeled images."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pda_fast.data.column_names import normalize_words
from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import decode_file_name
from pda_fast.data.readers.text import SUPPORTED_FORMATS
from pda_fast.exceptions import InputError, format_list

IMAGE_SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
IMAGES_DIRECTORY = "images"
METADATA_FILE = "metadata.jsonl"
SPLIT_NAME = re.compile(
    r"((seg|img|images?|data) )?(train(ing|val)?|test(ing)?|val(id|idation)?|dev|eval)"
    r"( ?(set|data|split|images?|imgs|\d+))?"
)
IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}

logger = logging.getLogger(__name__)


def is_image_name(name: str) -> bool:
    """Whether `name` ends in one of `IMAGE_SUFFIXES`, in any case."""
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_split_name(name: str) -> bool:
    """Whether `name` denotes a dataset split, such as `train` or `Test Set`."""
    return bool(SPLIT_NAME.fullmatch(normalize_words(name)))


def read_image_directory(root: Path, is_source: bool) -> Dataset:
    """Lists the images under `root` without opening them. `is_source` makes an ambiguous layout an error."""
    files: list[str] = []
    other_files: list[str] = []
    prefix = os.path.join(root, "")
    for file in _walk_files(prefix, frozenset()):
        (files if is_image_name(file) else other_files).append(file)
    if other_files := [file for file in other_files if file != prefix + METADATA_FILE]:
        logger.warning(
            "Ignored %d files without a known image suffix:%s", len(other_files), format_list(other_files)
        )
    if not files:
        raise InputError(f"{root} contains no images ({', '.join(IMAGE_SUFFIXES)}). {SUPPORTED_FORMATS}")
    items = [decode_file_name(file[len(prefix) :]) for file in files]
    labels = _infer_labels(root, items, is_source)
    subdirectories = [decode_file_name(entry.name) for entry in _list_entries(prefix) if entry.is_dir()]
    has_top_level_classes = labels == [_get_top_directory(item) for item in items]
    inputs = DatasetInputs(root, "directory", items, files)
    return Dataset(inputs, labels, subdirectories if has_top_level_classes else [])


def _get_top_directory(item: str) -> str | None:
    return item.partition("/")[0] if "/" in item else None


def _infer_labels(root: Path, items: Sequence[str], is_source: bool) -> list[str | None]:
    """Returns each path's first directory that is neither a split, such as `train`, nor a single `images`."""
    labels = [_get_top_directory(item) for item in items]
    directories = set(filter(None, labels))
    splits = sorted(filter(is_split_name, directories))
    subpaths = [item.partition("/")[2] for item in items]
    # A single train/ directory that contains images directly is a class, not a split.
    are_splits = len(splits) == len(directories) and (
        len(splits) > 1 or any("/" in path for path in subpaths)
    )
    if None not in labels and (are_splits or {name.casefold() for name in directories} == {IMAGES_DIRECTORY}):
        if len(splits) > 1:
            logger.warning(
                "%s: %s are splits, not classes; all of their images are used.", root, ", ".join(splits)
            )
        return _infer_labels(root, subpaths, is_source)
    if is_source and any(item.startswith(f"{IMAGES_DIRECTORY}/") and item.count("/") > 1 for item in items):
        raise InputError(
            f"{root} contains other images beside its {IMAGES_DIRECTORY}/ directory; "
            f"pass {root / IMAGES_DIRECTORY} itself."
        )
    if is_source and splits:
        split_classes = {
            _get_top_directory(path) for path, label in zip(subpaths, labels, strict=True) if label in splits
        }
        if len(splits) > 1 or not split_classes.isdisjoint(directories):
            raise InputError(
                f"{root} contains {', '.join(splits)} beside other entries, so they could be "
                "splits or classes. Pass the directory that contains only the class directories; "
                "to use several, repeat `source`."
            )
    return labels


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible_entries = (
            entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in IGNORED_NAMES
        )
        return sorted(visible_entries, key=lambda entry: os.fsencode(entry.name))


def _walk_files(directory: str, ancestors: frozenset[str]) -> Iterator[str]:
    """Follows symbolic links, which dataset subsets often consist of, but skips cycles."""
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    for entry in _list_entries(directory):
        if entry.is_dir():
            yield from _walk_files(entry.path, ancestors | {real_path})
        else:
            yield entry.path
