"""Reject a source that contains the target, whose images would be trained on as a source class."""

import os
from collections import defaultdict
from pathlib import Path

from pda_fast.data.dataset import Dataset, hash_file
from pda_fast.exceptions import InputError


def check_target_outside_source(source: Dataset, target: Dataset) -> None:
    """Raises InputError if the directory `source` contains the images of `target`."""
    if source.inputs.kind != "directory" or not target.inputs.files:
        return
    if directory := _find_target_in_source(source, target):
        raise InputError(
            f"`target` {target.inputs.path} is inside the source, as {directory}, and would be trained on "
            "as a class; move it out."
        )


def check_no_shared_files(source: Dataset, target: Dataset, root: Path) -> None:
    """Raises InputError if most of the target's list resolved to source files under `root`.

    Domains often use the same relative file names, so one `root` can resolve both lists to the source.
    """
    source_files = set(map(os.path.abspath, source.inputs.files))
    shared_count = sum(os.path.abspath(file) in source_files for file in target.inputs.files)
    if 2 * shared_count > len(target.labels) and not source.inputs.path.samefile(target.inputs.path):
        raise InputError(
            f"Under `root` {root}, {target.inputs.path} resolves to the source's files. "
            "Pass the directory that contains both domains, or the target's directory as `target_root`."
        )


def _find_target_in_source(source: Dataset, target: Dataset) -> str | None:
    """Returns the source directory that is the target, a link to it, or a copy of it."""
    target_path = target.inputs.path.resolve()
    if target_path.is_dir() and not source.inputs.path.resolve().is_relative_to(target_path):
        for directory in dict.fromkeys(map(os.path.dirname, source.inputs.files)):
            if Path(directory).resolve().is_relative_to(target_path):
                return directory
    if target.inputs.is_lazy:
        return None
    target_digests = set(target.inputs.digests)
    target_labels = set(target.labels)
    files_by_class = defaultdict(list)
    for label, file in zip(source.labels, source.inputs.files, strict=True):
        files_by_class[label].append(file)
    for label, files in files_by_class.items():
        is_candidate = label and len(files) >= len(target_digests) and label not in target_labels
        # This stops at the first file of nearly every class, so a large source is not hashed.
        if is_candidate and all(hash_file(file) in target_digests for file in files):
            return str(source.inputs.path / str(label))
    return None
