from pathlib import Path

import pytest

from pda_fast.data.dataset import Dataset, DatasetInputs
from pda_fast.data.label_encoding import (
    index_source_labels,
    resolve_annotation_labels,
    resolve_target_labels,
    warn_similar_class_names,
)
from pda_fast.exceptions import InputError


def make_dataset(kind, rows, declared=()):
    return Dataset(DatasetInputs(Path("d"), kind, list(rows), list(rows)), list(rows.values()), declared)


DIRECTORY_SOURCE = make_dataset("directory", {"bike/1.png": "bike", "café/1.png": "café", "mug/1.png": "mug"})
INTEGER_SOURCE = make_dataset("list", {"x/mug/1.png": "2", "x/bike/1.png": "10"})


def resolve_labels(target, source):
    return resolve_target_labels(target, source, index_source_labels(source, target.inputs)[0])


@pytest.mark.parametrize(
    ("rows", "expected_for_directory", "expected_for_list"),
    [
        ({"y/mug/1.png": "2", "y/bike/1.png": "10"}, ["mug", "bike"], ["2", "10"]),
        ({"y/Mug/1.png": "0", "y/bike/1.png": "2"}, ["mug", "bike"], ["2", "10"]),
        (
            {"y/bike/a/1.png": "2", "y/bike/b/1.png": "2", "y/yak/a/1.png": "10"},
            ["bike", "bike", "yak"],
            ["10", "10", "yak"],
        ),
        ({"y/1.png": "mug", "y/2.png": None}, ["mug", None], ["2", None]),
        ({"y/cup/1.png": "02", "y/cycle/1.png": "10.0"}, ["02", "10.0"], ["2", "10"]),
    ],
)
def test_list_labels_match_by_directory_name_not_by_number(rows, expected_for_directory, expected_for_list):
    assert resolve_labels(make_dataset("list", rows), DIRECTORY_SOURCE) == expected_for_directory
    assert resolve_labels(make_dataset("list", rows), INTEGER_SOURCE) == expected_for_list


def test_integer_labels_match_by_value_and_others_by_text():
    source = make_dataset(
        "features", dict(zip("abcdefg", ["1", "01", "+1", "1.00", "007", "-1", "0.50"], strict=True))
    )
    assert index_source_labels(source, source.inputs) == (["1", "007", "-1", "0.50"], [0, 0, 0, 0, 1, 2, 3])
    assert resolve_labels(make_dataset("features", {"a": "7", "b": "0.5", "c": "8"}), source) == [
        "007",
        "0.5",
        "8",
    ]


def test_decimal_codes_are_distinct_classes():
    codes = ["1,1", "1.1", "1.10", "1.100", "2E3", "2000", "1,000", "1"]
    source = make_dataset("features", {code: code for code in codes})
    classes, _ = index_source_labels(source, source.inputs)
    assert sorted(classes) == sorted(codes)
    assert resolve_annotation_labels(codes, classes) == codes
    target = make_dataset("features", {"a": "1.10", "b": "2e+03", "c": "1,0"})
    assert resolve_labels(target, source) == ["1.10", "2000", "1"]


def test_annotation_labels_ignore_case_and_spacing():
    annotations = ["MUG", "desk lamp", "7", "-7", "Yak", "yak", "A"]
    classes = ["mug", "desk_lamp", "007", "a", "A"]
    assert resolve_annotation_labels(annotations, classes) == [
        "mug",
        "desk_lamp",
        "007",
        "-7",
        "Yak",
        "Yak",
        "A",
    ]


def test_integer_source_is_relabeled_only_for_directory_target():
    assert index_source_labels(INTEGER_SOURCE, DIRECTORY_SOURCE.inputs) == (["bike", "mug"], [1, 0])
    assert index_source_labels(INTEGER_SOURCE, INTEGER_SOURCE.inputs) == (["2", "10"], [0, 1])


def test_integer_labels_are_kept_without_class_directories():
    flat = make_dataset("list", {"images/a.png": "1", "images/b.png": "0"})
    assert index_source_labels(flat, DIRECTORY_SOURCE.inputs) == (["0", "1"], [1, 0])
    assert resolve_target_labels(flat, DIRECTORY_SOURCE, ["0", "1"]) == ["1", "0"]


def test_labels_match_across_unicode_normalization_forms():
    classes, _ = index_source_labels(DIRECTORY_SOURCE, DIRECTORY_SOURCE.inputs)
    assert (
        resolve_target_labels(make_dataset("directory", {"a.png": "cafe\u0301"}), DIRECTORY_SOURCE, classes)[
            0
        ]
        in classes
    )


def test_declared_class_order_is_kept_and_unused_classes_are_dropped():
    source = make_dataset("features", {"0": "a", "1": "z"}, declared=["z", "unused", "a"])
    assert index_source_labels(source, source.inputs) == (["z", "a"], [1, 0])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (make_dataset("list", {"a.png": "x", "b.png": None}), "1 have none:\n  b.png"),
        (
            make_dataset("directory", {"a": "x", "b": "y"}, declared=["x", "y", "empty"]),
            "contain no images.*\n  empty",
        ),
        (make_dataset("list", {"a.png": "x"}), "at least two"),
    ],
)
def test_invalid_source_labels_raise_input_error(source, message):
    with pytest.raises(InputError, match=message):
        index_source_labels(source, source.inputs)


@pytest.mark.parametrize("similar_name", ["Desk Lamp", "desk\xa0lamp", "desk  lamp", "\uff44esk lamp"])
def test_similar_class_names_log_warning(caplog, similar_name):
    source = make_dataset("list", {"1.png": "desk lamp", "2.png": similar_name, "3.png": "mug"})
    classes, _ = index_source_labels(source, source.inputs)
    warn_similar_class_names(classes, source.inputs)
    assert len(classes) == 3
    assert repr(similar_name) in caplog.text
    assert "mug" not in caplog.text
