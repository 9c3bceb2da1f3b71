"""Read all of a run's inputs, and align their columns and classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pda_fast.data.annotation_csv import TargetIndex
from pda_fast.data.annotations import (
    AnnotationFile,
    TargetAnnotations,
    match_annotated_dataset,
    merge_annotations,
    read_annotation_csv,
)
from pda_fast.data.broken_images import SkippedImage, drop_broken_images
from pda_fast.data.column_names import normalize_column_name
from pda_fast.data.dataset import MAX_EAGER_FILES, Dataset, DatasetInputs
from pda_fast.data.file_names import decode_file_name
from pda_fast.data.head_classes import NO_HEAD, HeadClasses
from pda_fast.data.joining import concatenate_datasets, harmonize_class_names
from pda_fast.data.label_encoding import (
    check_source_labels,
    index_source_labels,
    resolve_target_labels,
    warn_similar_class_names,
)
from pda_fast.data.overlap import check_no_shared_files, check_target_outside_source
from pda_fast.data.pairing import (
    check_same_row_shape,
    find_duplicates,
    select_columns,
    select_common_columns,
    sort_by_content,
    sort_naturally,
)
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.data.readers.options import ExpectedFeatures, ReadOptions
from pda_fast.data.table_encoding import TableEncoding, encode_table, fit_table_encoding
from pda_fast.exceptions import InputError


@dataclass(frozen=True)
class RunPaths:
    sources: Sequence[Path]  # Empty if a pretrained head replaces the source.
    target: Path
    annotations: Sequence[Path] = ()
    target_root: Path | None = None  # Replaces `ReadOptions.root` for the target and the annotations.

    def to_json(self) -> dict[str, str | list[str] | None]:
        """Returns the paths as `summary.json` lists them under `options`."""

        def format_paths(paths: Sequence[Path]) -> str | list[str] | None:
            names = list(map(decode_file_name, paths))
            return names if len(names) > 1 else next(iter(names), None)

        return {
            "source": format_paths(self.sources),
            "target": decode_file_name(self.target),
            "labelled_target": format_paths(self.annotations),
        }


@dataclass(frozen=True)
class RunData:
    paths: RunPaths
    source: Dataset
    target: Dataset
    classes: Sequence[str]  # The source classes, followed by those that occur only in `annotations`.
    source_labels: np.ndarray  # [source rows]: indices into `classes`
    input_order: np.ndarray  # The target's row indices, in the order of the user's input.
    raw_target: DatasetInputs  # The rows of `target`, before `table_encoding` is applied.
    table_encoding: TableEncoding | None
    columns: Sequence[str]  # The feature names before encoding, if the source has any.
    columns_reordered: bool  # Whether the order of `columns` differs from that of the source file.
    annotations: TargetAnnotations | None
    unresolved_annotations: Dataset | None  # The last annotated dataset, with its labels as they were read.
    skipped: Sequence[SkippedImage]
    head_classes: HeadClasses  # The classes of the pretrained head, if the run uses one.

    @property
    def source_classes(self) -> Sequence[str]:
        return self.classes[: self.source_labels.max() + 1]

    def get_excluded_columns(self) -> dict[str, str]:
        """Returns the reason for each table column that is not a feature or the label, by its title."""
        excluded_columns = dict(self.source.inputs.excluded_columns)
        excluded_keys = set(map(normalize_column_name, excluded_columns))
        target_exclusions = self.target.inputs.excluded_columns.items()
        return excluded_columns | {
            title: reason
            for title, reason in target_exclusions
            if normalize_column_name(title) not in excluded_keys
        }

    def get_target_labels(self) -> list[str | None]:
        """Returns the target's ground-truth labels as class names, for scoring only."""
        labels = resolve_target_labels(self.target, self.source, self.classes)
        class_by_label = self.head_classes.map_descriptions(filter(None, labels), self.classes, strict=False)
        return [label and class_by_label.get(label, label) for label in labels]

    def get_annotated_dataset(self) -> Dataset | None:
        """Returns the annotated rows, labeled with class names."""
        if self.annotations is None:
            return None
        assert isinstance(self.annotations.inputs, DatasetInputs)
        return Dataset(self.annotations.inputs, [self.classes[label] for label in self.annotations.labels])

    def get_annotated_mask(self) -> np.ndarray:
        """Returns the mask of unscored target rows: the annotated ones and their duplicates."""
        if self.annotations is None:
            return np.zeros(len(self.input_order), bool)
        rows = self.annotations.target_rows
        return find_duplicates(self.target.inputs, rows[rows >= 0])


@dataclass
class _DatasetReader:
    """Reads datasets, and sets `options.expected` from the features of the first one."""

    options: ReadOptions
    skipped: list[SkippedImage] = field(default_factory=list)

    def read(self, path: Path) -> Dataset:
        dataset = read_dataset(path, self.options)
        if self.options.force_eager:
            dataset = replace(dataset, inputs=replace(dataset.inputs, force_eager=True))
        expected_features = self.options.expected
        if expected_features is None or (dataset.inputs.columns and not expected_features.columns):
            self.options = replace(self.options, expected=ExpectedFeatures.from_source(dataset.inputs))
        return dataset

    def skip_broken_images(self, dataset: Dataset) -> Dataset:
        if self.options.skip_broken:
            dataset, skipped_images = drop_broken_images(dataset)
            self.skipped += skipped_images
        return dataset


def read_run_data(paths: RunPaths, options: ReadOptions, head_classes: HeadClasses = NO_HEAD) -> RunData:
    """Reads and validates the inputs. The result is independent of the order of files and columns.

    If `paths` has no sources, `head_classes` defines the classes.
    """
    reader = _DatasetReader(options)
    sources = [reader.read(path) for path in dict.fromkeys(paths.sources)]
    # A lazy source keeps its unreadable images, which are replaced on first access in training.
    if options.force_eager or sum(len(source.inputs.files) for source in sources) <= MAX_EAGER_FILES:
        sources = list(map(reader.skip_broken_images, sources))
    for source in sources:
        check_source_labels(source)
    reader.options = replace(reader.options, root=paths.target_root or options.root, is_source=False)
    *sources, target = select_common_columns([*sources, reader.skip_broken_images(reader.read(paths.target))])
    for source in sources:
        check_target_outside_source(source, target)
        if options.root and not paths.target_root and source.inputs.kind == target.inputs.kind == "list":
            check_no_shared_files(source, target, options.root)
    if sources:
        source = concatenate_datasets(harmonize_class_names(sources) if len(sources) > 1 else sources)
    else:
        source = head_classes.build_source(target.inputs)
    file_columns = source.inputs.columns or target.inputs.columns
    # A target without column names can be matched only by position.
    columns = (
        sort_naturally(file_columns) if source.inputs.columns and target.inputs.columns else file_columns
    )

    def align_dataset(dataset: Dataset, use_labels: bool) -> tuple[Dataset, np.ndarray]:
        if columns != file_columns and not dataset.inputs.columns:
            check_same_row_shape(dataset.inputs, source.inputs)
            dataset = replace(dataset, inputs=replace(dataset.inputs, columns=file_columns))
        dataset = select_columns(dataset, columns, "the source")
        check_same_row_shape(dataset.inputs, source.inputs)
        return sort_by_content(dataset, use_labels)

    if sources:
        source, _ = align_dataset(source, use_labels=True)
    target, input_order = align_dataset(target, use_labels=False)
    raw_target = target.inputs
    encoding = (
        fit_table_encoding(source.inputs) if source.inputs.categories or raw_target.categories else None
    )
    classes, source_labels = index_source_labels(source, target.inputs)
    warn_similar_class_names(classes, source.inputs)
    encoded_source = encode_table(source, encoding)
    target = encode_table(target, encoding)
    annotation_files = []
    unresolved_dataset = None
    for path in paths.annotations:
        if not (
            annotation_file := read_annotation_csv(
                path, target.inputs, TargetIndex(raw_target, input_order), classes
            )
        ):
            annotated_dataset = reader.skip_broken_images(reader.read(path))
            unresolved_dataset, _ = align_dataset(_select_labeled_rows(annotated_dataset), use_labels=True)
            unresolved_dataset = encode_table(unresolved_dataset, encoding)
            annotation_file = match_annotated_dataset(unresolved_dataset, source, target.inputs, classes)
        annotation_files.append(_resolve_descriptions(annotation_file, head_classes, classes))
    annotations = None
    if annotation_files:
        annotations, classes = merge_annotations(annotation_files, target.inputs, classes)
    return RunData(
        paths,
        encoded_source,
        target,
        classes,
        np.array(source_labels),
        input_order,
        raw_target=raw_target,
        table_encoding=encoding,
        columns=source.inputs.columns,
        columns_reordered=list(columns) != list(file_columns),
        annotations=annotations,
        unresolved_annotations=unresolved_dataset,
        skipped=reader.skipped,
        head_classes=head_classes,
    )


def _resolve_descriptions(
    file: AnnotationFile, head_classes: HeadClasses, classes: Sequence[str]
) -> AnnotationFile:
    labels = list(filter(None, file.dataset.labels))
    class_by_label = head_classes.map_descriptions(labels, classes, strict=True)
    return file._replace(
        dataset=file.dataset.with_labels([class_by_label.get(label, label) for label in labels])
    )


def _select_labeled_rows(dataset: Dataset) -> Dataset:
    if not (rows := [row for row, label in enumerate(dataset.labels) if label is not None]):
        raise InputError(f"{dataset.inputs.path} has no labels; `target_annotations` needs labeled items.")
    return dataset.select(rows)
