"""Encodes labels as class indices, and matches classes across domains by name."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import decode_file_name, get_directory_name, normalize_spelling
from pda_fast.data.numbers import get_number_key, is_number
from pda_fast.exceptions import InputError, format_list

MAX_CLASSES = 100_000
MAX_CLASS_DIRECTORY_DEPTH = 3  # The number of directory levels searched above an image file.

logger = logging.getLogger(__name__)


def index_source_labels(source: Dataset, target: DatasetInputs) -> tuple[list[str], list[int]]:
    """Returns the source's class names, and each source row's index into them.

    If `source` is a list with integer labels and `target` is a directory, the class names are those of the
    source's directories.
    """
    check_source_labels(source)
    path = source.inputs.path
    is_directory = source.inputs.kind == "directory"
    uses_directory_names = source.inputs.kind == "list" and target.kind == "directory"
    labeled_source = relabel_by_directory(source) if uses_directory_names else source
    labels = _unify_spellings(filter(None, labeled_source.labels))

    present_classes = set(labels)
    declared_classes = list(dict.fromkeys(map(_normalize_unicode, source.declared_classes)))
    spellings = set(map(_normalize_unicode, filter(None, source.labels)))
    if is_directory and (empty_classes := [name for name in declared_classes if name not in spellings]):
        raise InputError(
            f"{path}: these class directories contain no images; fill or remove them:"
            f"{format_list(empty_classes)}"
        )
    if len(present_classes) < 2:
        hint = f" If its subdirectories are the classes, pass {path / labels[0]}." if is_directory else ""
        raise InputError(f"{path} has one class, {labels[0]!r}; a source needs at least two.{hint}")
    if len(present_classes) > MAX_CLASSES:
        raise InputError(
            f"{path} has {len(present_classes):,} classes; the limit is {MAX_CLASSES:,}. "
            "Check that `label_column` is not a column of ids."
        )
    if source.inputs.kind == "features" and present_classes <= set(declared_classes):
        classes = [name for name in declared_classes if name in present_classes]
    else:
        classes = sorted(
            present_classes, key=lambda name: (int(name) if _is_index(name) else float("inf"), name)
        )
    class_indices = {name: index for index, name in enumerate(classes)}
    return classes, [class_indices[label] for label in labels]


def check_source_labels(source: Dataset) -> None:
    """Raises `InputError` if a row of `source` has no label."""
    rows = zip(source.inputs.items, source.labels, strict=True)
    if unlabeled_items := [item for item, label in rows if not label]:
        cause = f"{len(unlabeled_items)} have none:{format_list(unlabeled_items)}"
        raise InputError(
            f"{source.inputs.path}: every source item needs a label, but "
            f"{cause if any(source.labels) else 'none has one.'}\n"
            "A label is a class directory, the text after a listed path, an entry of the array `labels` (in "
            "an .npz, -1 is unlabeled), or a cell of `label_column` (a blank or an unquoted NA is "
            "unlabeled). For a table without a header or a plain matrix, `label_column` is an index from 0, "
            "or -1 for the last column. If features and labels are in two files, combine them with "
            "numpy.savez(path, features=..., labels=...)."
        )


def warn_similar_class_names(classes: Sequence[str], source: DatasetInputs) -> None:
    """Logs the names in `classes` that differ from another only in case or spacing."""
    key_counts = Counter(map(_get_fuzzy_key, classes))
    if similar_names := [repr(name) for name in classes if key_counts[_get_fuzzy_key(name)] > 1]:
        logger.warning(
            "%s: these labels differ only in case or spacing, and count as different classes:%s",
            source.path,
            format_list(similar_names),
        )


def find_class_directories(inputs: DatasetInputs, labels: Sequence[str | None]) -> dict[str, str]:
    """Maps each of `labels`, one per row of `inputs`, to a directory name in that row's path.

    The result is empty unless labels and directory names correspond one to one at some depth.
    """
    paths = inputs.files or inputs.items
    label_parent_pairs = {
        (label, path.replace("\\", "/").rpartition("/")[0]) for label, path in zip(labels, paths, strict=True)
    }
    components = [
        (label, (decode_file_name(parent) if inputs.files else parent).split("/"))
        for label, parent in label_parent_pairs
        if label
    ]
    for depth in range(1, MAX_CLASS_DIRECTORY_DEPTH + 1):
        label_directory_pairs = {
            (label, _normalize_unicode(names[-depth]) if depth <= len(names) else "")
            for label, names in components
        }
        directories = dict(label_directory_pairs)
        if len(label_directory_pairs) == len(directories) == len(set(directories.values())) and all(
            directories.values()
        ):
            return directories
    return {}


def relabel_by_directory(dataset: Dataset) -> Dataset:
    """Replaces integer labels with directory names, if they correspond one to one."""
    labels = _get_integer_labels(dataset)
    directories = find_class_directories(dataset.inputs, labels) if labels else {}
    return dataset.with_labels([label and directories[label] for label in labels]) if directories else dataset


def resolve_target_labels(target: Dataset, source: Dataset, classes: Sequence[str]) -> list[str | None]:
    """Returns each label of `target`, spelled as in `classes`, the class names of `source`.

    Two lists may number their classes differently, so class directories take precedence over integer labels.
    A label that matches no class is returned unchanged.
    """
    class_by_key = {get_number_key(name): name for name in classes}
    # For a target directory, `index_source_labels` has already relabeled the source by its directories.
    is_directory = target.inputs.kind == "directory"
    class_by_directory = {} if is_directory else _map_directories_to_classes(source, classes)
    class_by_label = {
        label: class_by_key.get(get_number_key(_normalize_unicode(label)))
        or class_by_directory.get(_get_fuzzy_key(label), _normalize_unicode(label))
        for label in set(target.labels)
        if label
    }
    labels = [label and class_by_label[label] for label in target.labels]
    if not (integer_labels := _get_integer_labels(target)):
        return labels
    if not class_by_directory and not _get_integer_labels(source.with_labels(classes)):
        class_by_directory = _index_by_fuzzy_key(classes)
    if directories := find_class_directories(target.inputs, integer_labels):
        names = _match_class_directories(target.inputs, directories, class_by_directory, classes)
        return [label and names[label] for label in integer_labels] if names else labels
    if source.inputs.kind == "list" or not target.inputs.files:
        return labels
    # An integer that is itself a class name is kept, unless the source's classes are directories.
    preserved_labels = set() if source.inputs.kind == "directory" else set(classes)
    directory_classes = (
        class_by_directory.get(_get_fuzzy_key(get_directory_name(file))) for file in target.inputs.files
    )
    return [
        name if name and label and label not in preserved_labels else label
        for label, name in zip(labels, directory_classes, strict=True)
    ]


def resolve_annotation_labels(labels: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Returns manually typed `labels`, spelled as in `classes`.

    Case, spacing, a trailing period and an integer's leading zeros are ignored. A label that matches no class
    is a new class, spelled as at its first occurrence.
    """
    exact_names = set(classes)
    name_by_key = _index_by_fuzzy_key(classes)
    names = []
    for label in map(_normalize_unicode, labels):
        if label not in exact_names:
            key = _get_fuzzy_key(label)
            label = name_by_key.get(key.rstrip(".")) or name_by_key.setdefault(key, label)
        names.append(label)
    return names


def index_annotation_labels(
    labels: Sequence[str | None], classes: Sequence[str]
) -> tuple[list[int], list[str]]:
    """Returns each label's index into `[*classes, *new_classes]`, and the sorted `new_classes`."""
    names = list(filter(None, labels))
    new_classes = sorted(set(names).difference(classes))
    class_indices = {name: index for index, name in enumerate([*classes, *new_classes])}
    return [class_indices[name] for name in names], new_classes


def _match_class_directories(
    target: DatasetInputs,
    directories: dict[str, str],
    class_by_directory: dict[str, str],
    classes: Sequence[str],
) -> dict[str, str]:
    """Maps each integer label in `directories` to a class name. Empty if no directory matches a class."""
    class_by_label = {
        label: class_by_directory.get(_get_fuzzy_key(name)) for label, name in directories.items()
    }
    if not any(class_by_label.values()):
        if class_by_directory and len(directories) > 1:
            logger.warning(
                "%s has no class directory in common with the source, so its labels match by number.",
                target.path,
            )
        return {}
    if unmatched_directories := sorted(
        directories[label] for label, name in class_by_label.items() if not name
    ):
        logger.warning(
            "%s: these directories match no source class:%s", target.path, format_list(unmatched_directories)
        )
    # The slash keeps an unmatched directory named 3 distinct from the source's class 3.
    fallback_names = {label: f"{name}/" if name in classes else name for label, name in directories.items()}
    return {label: name or fallback_names[label] for label, name in class_by_label.items()}


def _map_directories_to_classes(source: Dataset, classes: Sequence[str]) -> dict[str, str]:
    """For a source with integer labels, maps the fuzzy key of each class directory to its class name."""
    labels = _get_integer_labels(source)
    class_by_key = {get_number_key(name): name for name in classes}
    directories = find_class_directories(source.inputs, labels) if labels else {}
    if not directories.keys() <= class_by_key.keys():
        return {}
    key_counts = Counter(map(_get_fuzzy_key, directories.values()))
    return {
        _get_fuzzy_key(directory): class_by_key[label]
        for label, directory in directories.items()
        if key_counts[_get_fuzzy_key(directory)] == 1
    }


def _get_fuzzy_key(name: str) -> str:
    """Numbers bypass `normalize_spelling`, which would drop a minus sign as it does a hyphen."""
    return get_number_key(name) if is_number(name) else normalize_spelling(name)


def _index_by_fuzzy_key(classes: Sequence[str]) -> dict[str, str]:
    """Maps each fuzzy key to its name in `classes`, omitting keys that several classes share."""
    keys = list(map(_get_fuzzy_key, classes))
    key_counts = Counter(keys)
    return {key: name for key, name in zip(keys, classes, strict=True) if key_counts[key] == 1}


def _get_integer_labels(dataset: Dataset) -> list[str | None]:
    """Returns the labels in canonical form if all are non-negative integers and not directory names."""
    keys = {label: get_number_key(label) for label in set(dataset.labels) if label}
    if dataset.inputs.kind == "directory" or not keys or not all(map(_is_index, keys.values())):
        return []
    return [label and keys[label] for label in dataset.labels]


def _is_index(name: str) -> bool:
    return name.isdecimal() and len(name) < 100


def _unify_spellings(labels: Iterable[str]) -> list[str]:
    """Replaces the spellings of one integer, such as 7 and 007, with the shortest that occurs."""
    labels = list(labels)
    keys = {label: get_number_key(_normalize_unicode(label)) for label in set(labels)}
    labels_by_descending_length = sorted(keys, key=lambda label: (len(label), label), reverse=True)
    shortest_spellings = {keys[label]: _normalize_unicode(label) for label in labels_by_descending_length}
    return [shortest_spellings[keys[label]] for label in labels]


def _normalize_unicode(name: str) -> str:
    """Returns `name` in NFC, since macOS may store é as two code points where an editor writes one."""
    return unicodedata.normalize("NFC", name)
