import numpy as np
import pytest

from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.exceptions import InputError


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_directory_labels_come_from_top_level_and_hidden_files_are_ignored(tmp_path, caplog):
    create_files(tmp_path, "mug/b.JPG", "mug/2024/a.png", "desk lamp/é.webp", "loose.png", "mug/c.heic")
    create_files(tmp_path, ".DS_Store", "mug/._b.JPG", "mug/Thumbs.db", ".cache/x.png", "__MACOSX/mug/x.png")
    (tmp_path / "mug/loop").symlink_to(tmp_path)
    dataset = read_dataset(tmp_path)
    assert dataset.inputs.items == ["desk lamp/é.webp", "loose.png", "mug/2024/a.png", "mug/b.JPG"]
    assert dataset.labels == ["desk lamp", None, "mug", "mug"]
    assert dataset.declared_classes == ["desk lamp", "mug"]
    assert "Ignored 1 files" in caplog.text
    assert "c.heic" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "a/my photo 1.png Alarm Clock\na/b.png 7\na/c 2.png\n",
        "\ufeffa/my photo 1.png\tAlarm Clock\r\n\r\n  a/b.png   7 \r\na/c 2.png",
        '# my list\r"a\\my photo 1.png" "Alarm Clock"\ra\\b.png 7\r"a/c 2.png"\r',
    ],
)
def test_list_parsing_ignores_line_endings_quotes_and_separators(tmp_path, text):
    names = "a/my photo 1.png", "a/b.png", "a/c 2.png"
    create_files(tmp_path, *names)
    (tmp_path / "list.txt").write_bytes(text.encode())
    dataset = read_dataset(tmp_path / "list.txt")
    assert list(dataset.inputs.files) == [str(tmp_path / name) for name in names]
    assert list(dataset.labels) == ["Alarm Clock", "7", None]


def test_listed_file_needs_no_suffix(tmp_path):
    create_files(tmp_path, "scan 1", "a.png copy")
    (tmp_path / "list.txt").write_text("scan 1 desk lamp\na.png copy mug")
    dataset = read_dataset(tmp_path / "list.txt")
    assert (dataset.inputs.items, dataset.labels) == (("scan 1", "a.png copy"), ("desk lamp", "mug"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png 0\ngone.png 1\nlost.png", "(?s)line 2 names no file.*line 3 names no file"),
        (b"a.png copy.png", "line 1 could name more than one file"),
        (b"x" * 5000, "line 1 names no file"),
        ("a.png 0".encode("utf-16"), "save it as UTF-8"),
        (b"\n\n", "lists no images"),
    ],
)
def test_invalid_list_raises_input_error(tmp_path, content, message):
    create_files(tmp_path, "a.png", "a.png copy.png")
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "list.txt")


@pytest.mark.parametrize(
    ("arrays", "labels"),
    [
        ({}, [None, None, None]),
        ({"labels": [1, 0, -1], "classes": ["cat", "dog"]}, ["dog", "cat", None]),
        ({"labels": [[1.0], [0.0], [np.nan]], "classes": [b"cat", b"dog"]}, ["dog", "cat", None]),
        ({"labels": ["dog", "cat ", ""]}, ["dog", "cat", None]),
        ({"labels": [10, 0, -1]}, ["10", "0", None]),
        ({"labels": ["-1", "a", "b"]}, [None, "a", "b"]),
    ],
)
def test_npz_labels_are_converted_to_class_names(tmp_path, arrays, labels):
    np.savez(tmp_path / "d.npz", features=np.eye(3), **arrays)
    dataset = read_dataset(tmp_path / "d.npz")
    assert dataset.labels == labels
    assert dataset.inputs.items == ["0", "1", "2"]


@pytest.mark.parametrize("shape", [(3, 2, 5), (3, 1, 4, 5)])
def test_signals_and_small_images_keep_their_shape(tmp_path, shape):
    features = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    np.savez(tmp_path / "d.npz", features=features)
    assert np.array_equal(read_dataset(tmp_path / "d.npz").inputs.features, features)


def test_npz_ids_become_item_names(tmp_path):
    np.savez_compressed(tmp_path / "d.npz", features=np.eye(2, dtype=int), ids=["007", "x"])
    assert read_dataset(tmp_path / "d.npz").inputs.items == ["007", "x"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": np.eye(2), "Z": np.eye(2)}, r"no array is named 'features'; the arrays are \['X', 'Z'\]"),
        ({"features": np.ones((2, 8, 8, 3))}, "channels last"),
        ({"features": np.ones(2)}, "rows, columns"),
        ({"features": np.ones((0, 2))}, "rows, columns"),
        ({"features": [[1, 2], [np.nan, 0]]}, "first row 1"),
        ({"features": [[1e300]]}, "NaN or infinity"),
        ({"features": np.eye(2), "labels": np.eye(2)}, r"'labels' has shape \[2, 2\]"),
        ({"features": np.eye(2), "labels": [1, 2], "classes": ["a", "b"]}, "labels include 2"),
        ({"features": np.eye(2), "labels": np.array(["a", "b"], dtype=object)}, r"'labels'.*astype\(str\)"),
    ],
)
def test_invalid_npz_raises_input_error(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=f"d.npz: .*{message}"):
        read_dataset(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone", "does not exist"),
        ("a.xlsx", "are not read"),
        ("a.npz", "not a complete .npz"),
        (".", "no images"),
    ],
)
def test_unsupported_path_raises_input_error(tmp_path, name, message):
    create_files(tmp_path, "a.xlsx", "a.npz")
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / name)
