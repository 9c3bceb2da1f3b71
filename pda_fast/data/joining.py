"""Combines several datasets into one."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.file_names import normalize_spelling
from pda_fast.data.label_encoding import relabel_by_directory
from pda_fast.data.mapped_array import create_scratch_matrix, iter_chunks
from pda_fast.data.pairing import recode_categories


def concatenate_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Concatenates the rows of `parts`, which are all images, or all features of one row shape."""
    if len(parts) == 1:
        return parts[0]
    first_inputs = parts[0].inputs
    items = [item for dataset in parts for item in dataset.inputs.items]
    features = None
    categories = _merge_categories([dataset.inputs for dataset in parts])
    if first_inputs.features is not None:
        features = create_scratch_matrix(len(items), first_inputs.features[0].size).reshape(
            -1, *first_inputs.row_shape
        )
        offset = 0
        for dataset in parts:
            for _, chunk in iter_chunks(recode_categories(dataset.inputs, categories)):
                features[offset : offset + len(chunk)] = chunk
                offset += len(chunk)
    kinds = {dataset.inputs.kind for dataset in parts}
    inputs = replace(
        first_inputs,
        kind=kinds.pop() if len(kinds) == 1 else "list",
        items=items,
        files=[file for dataset in parts for file in dataset.inputs.files],
        features=features,
        categories=categories,
        preview=None,
        excluded_columns=dict(ChainMap(*(dict(dataset.inputs.excluded_columns) for dataset in parts))),
    )
    declared_classes = list(dict.fromkeys(name for dataset in parts for name in dataset.declared_classes))
    return Dataset(inputs, [label for dataset in parts for label in dataset.labels], declared_classes)


def harmonize_class_names(sources: Sequence[Dataset]) -> Sequence[Dataset]:
    """Relabels `sources` by directory name, if they assign different integers to the same class directory."""
    source_pairs = [(source, relabel_by_directory(source)) for source in sources]
    mappings = [
        {
            (normalize_spelling(name), label)
            for name, label in set(zip(relabeled_source.labels, source.labels, strict=True))
            if name
        }
        for source, relabeled_source in source_pairs
    ]
    name_label_pairs = set().union(*mappings)
    names = {name for name, _ in name_label_pairs}
    has_common_directory = len(names) < sum(map(len, mappings))
    is_consistent = len(name_label_pairs) == len(names) == len({label for _, label in name_label_pairs})
    if is_consistent or not has_common_directory:
        return sources
    # Sources that were not relabeled come last, so that their spellings take precedence.
    spellings = {
        normalize_spelling(name): name
        for _, relabeled_source in sorted(source_pairs, key=lambda pair: pair[0] is pair[1])
        for name in sorted(set(filter(None, relabeled_source.labels)))
    }
    return [
        source
        if relabeled_source is source
        else source.with_labels(
            [name and spellings[normalize_spelling(name)] for name in relabeled_source.labels]
        )
        for source, relabeled_source in source_pairs
    ]


def _merge_categories(parts: Sequence[DatasetInputs]) -> list[list[str] | None]:
    """Returns the sorted union of each column's categories. Empty if none of `parts` is a table."""
    columns = zip(*(dataset.categories for dataset in parts if dataset.categories), strict=True)
    return [
        None
        if category_lists[0] is None
        else sorted({name for names in category_lists for name in names or ()})
        for category_lists in columns
    ]
