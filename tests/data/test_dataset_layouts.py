"""Directory and list layouts of published datasets."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.run_data import RunPaths, read_run_data
from pda_fast.exceptions import InputError


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_images(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (len(name), 1), name.encode()).save(name)


def write_lines(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(lines))
    return Path(name)


def read_inputs(sources, target, **options):
    return read_run_data(RunPaths(list(map(Path, sources.split())), Path(target)), ReadOptions(**options))


FILES = ["data/Real World/images/mug/1.png", "data/Real World/images/pen/1.png"]


@pytest.mark.parametrize(
    ("directory", "prefix", "root"),
    [
        ("data", "Real World/images/", None),
        ("data/image_list", "Real World/images/", None),
        ("data", "./real_world/", None),
        ("data/Real World", "", None),
        ("lists", "", "data/Real World"),
        ("lists", "/home/author/data/RealWorld/", "data"),
        ("lists", "D:\\sets\\Real World\\images\\", "data"),
        ("lists", "../../office/Real World/images/", "data/Real World/images"),
    ],
)
@pytest.mark.parametrize(
    ("name", "header", "separator"), [("a.txt", [], " "), ("a.csv", ["file,label"], ",")]
)
def test_listed_paths_are_resolved(directory, prefix, root, name, header, separator):
    write_images(*FILES)
    listing = write_lines(
        f"{directory}/{name}", *header, f"{prefix}mug/1.png{separator}0", f"{prefix}pen/1.png{separator}1"
    )
    dataset = read_dataset(listing, ReadOptions(root=root and Path(root)))
    assert (list(map(os.path.relpath, dataset.inputs.files)), list(dataset.labels)) == (FILES, ["0", "1"])


def test_missing_file_does_not_resolve_to_same_name_elsewhere():
    write_images("data/mug/1.png", "data/mug/2.png", "data/1.png", "data/3.png", "mug/3.png")
    for lines in (["mug/1.png", "mug/2.png", "mug/3.png"], ["/far/cup/1.png", "/far/pen/1.png"]):
        with pytest.raises(InputError, match=f"line {len(lines)} names no file"):
            read_dataset(write_lines("data/a.txt", *lines), ReadOptions(root=Path("data")))


def test_root_that_resolves_target_to_source_files_is_rejected():
    write_images("shop/mug/1.png", "shop/pen/1.png", "desk/mug/1.png")
    write_lines("s.txt", "/far/shop/mug/1.png 0", "/far/shop/pen/1.png 1")
    write_lines("t.txt", "/far/desk/mug/1.png 0")
    with pytest.raises(InputError, match="`target_root`"):
        read_inputs("s.txt", "t.txt", root=Path("shop"))
    named = RunPaths([Path("s.txt")], Path("t.txt"), target_root=Path("desk"))
    assert read_run_data(named, ReadOptions(root=Path("shop"))).target.inputs.files == ["desk/mug/1.png"]


def test_table_paths_may_omit_directory_and_suffix():
    write_images("train/0001.png", "train/0002.png")
    dataset = read_dataset(
        write_lines("a.csv", "imageId,label", "0001,a", "0002,b"), ReadOptions(root=Path("train"))
    )
    assert (dataset.inputs.files, dataset.labels) == (["train/0001.png", "train/0002.png"], ["a", "b"])


@pytest.mark.parametrize(
    ("remainders", "column", "labels"),
    [
        (["3 0", "5 0", "3 1"], None, ["3", "5", "3"]),
        (["0 3", "0 5", "1 3"], None, ["3", "5", "3"]),
        (["mug\t2020", "pen\t2021", "mug\t2021"], None, ["mug", "pen", "mug"]),
        (["mug train", "pen train", "mug test"], None, ["mug", "pen", "mug"]),
        (["class 1", "class 2", "class 1"], None, ["class 1", "class 2", "class 1"]),
        (["1 0.5", "1 0.2", "2 0.9"], "1", ["1", "1", "2"]),
        (["7 up", "7 up", "3 wheeler"], "all", ["7 up", "7 up", "3 wheeler"]),
        (["1 0.5", "1 0.2", "2 0.9"], None, None),
        (["mug shop", "pen shop", "mug desk"], None, None),
    ],
)
def test_extra_list_columns_are_excluded_from_label(remainders, column, labels):
    write_images(*(names := ["mug/1.png", "pen/1.png", "mug/2.png"]))
    listing = write_lines("a.txt", *map(" ".join, zip(names, remainders, strict=True)))
    if labels:
        assert list(read_dataset(listing, ReadOptions(column)).labels) == labels
    else:
        with pytest.raises(InputError, match="several columns"):
            read_dataset(listing)


@pytest.mark.parametrize("name", ["d", "d/metadata.jsonl"])
def test_hugging_face_metadata_provides_labels(name):
    write_images("d/a.png", "d/b.png")
    write_lines(
        "d/metadata.jsonl",
        *(json.dumps({"file_name": f"{k}.png", "text": "a photo", "label": k}) for k in "ab"),
    )
    assert read_dataset(Path(name)).labels == ["a", "b"]


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        ("images/mug/1 images/pen/1", ["mug", "pen"]),
        ("test/mug/1 train/mug/1 train/pen/1", ["mug", "mug", "pen"]),
        ("Training Set/images/mug/1 Val/images/pen/1", ["mug", "pen"]),
        ("train/mug/1 train/pen/1", ["mug", "pen"]),
        ("test/1 train/1", [None, None]),
        ("train/1 truck/1", ["train", "truck"]),
        ("images/mug/1 images/pen/1 masks/mug/1", None),
        ("extra/1 test/mug/1 train/mug/1", None),
        ("mug/1 pen/1 test/mug/1", None),
    ],
)
def test_split_and_images_directories_are_not_classes(files, labels):
    write_images(*(f"d/{name.strip()}1.png" for name in files.split("1")[:-1]))
    if labels:
        assert read_dataset(Path("d")).labels == labels
    else:
        with pytest.raises(InputError, match=r"splits or classes|pass d/images"):
            read_dataset(Path("d"))


@pytest.mark.parametrize("layout", ["directory", "deeper", "link out", "link in", "list"])
def test_target_inside_source_is_rejected(layout):
    target_directory = {"deeper": "s/mug/new", "link out": "t"}.get(layout, "s/new")
    write_images("s/mug/1.png", "s/pen/1.png", f"{target_directory}/1.png", f"{target_directory}/2.png")
    if layout == "link out":
        Path("s/new").symlink_to("../t")
    if layout == "link in":
        Path("t").symlink_to("s/new")
    write_lines("t.txt", "s/new/1.png", "s/new/2.png")
    with pytest.raises(InputError, match="is inside the source"):
        read_inputs("s", {"link in": "t", "list": "t.txt"}.get(layout, target_directory))


def test_multiple_sources_match_classes_by_name():
    write_images(
        "a/mug/1.png",
        "a/pen/1.png",
        "b/Pen/1.png",
        "b/yak/1.png",
        "c/mug/1.png",
        "c/zip/1.png",
        "t/yak/1.png",
    )
    write_lines("a.txt", "a/mug/1.png 0", "a/pen/1.png 1")
    write_lines("b.txt", "b/Pen/1.png 0", "b/yak/1.png 1")
    data = read_inputs("a.txt b.txt c", write_lines("t.txt", "t/yak/1.png 0"))
    assert sorted(map(str.lower, data.source.labels)) == ["mug", "mug", "pen", "pen", "yak", "zip"]
    assert (len(data.classes), data.get_target_labels()) == (4, ["yak"])


def test_multiple_feature_sources_align_columns():
    write_lines("a.csv", "x,y,label", "1.5,2,a", "3,4,b")
    write_lines("b.csv", "label,y,x", "c,6,5.5")
    np.savez("c.npz", features=[[7, 8]], labels=["a"])
    np.savez("d.npz", features=[[7]], labels=["a"])
    data = read_inputs("a.csv b.csv c.npz", "b.csv")
    assert data.source.inputs.features.tolist() == [[1.5, 2], [3, 4], [5.5, 6], [7, 8]]
    assert data.source.labels == list("abca")
    with pytest.raises(InputError, match=r"2 columns but d\.npz has 1"):
        read_inputs("a.csv d.npz", "b.csv")


def test_skip_broken_drops_unreadable_images():
    write_images("s/mug/1.png", "s/pen/1.png", "t/1.png", "t/2.png")
    write_lines("s/pen/2.png", "not an image")
    Path("s/pen/3.png").symlink_to("gone")
    data = read_inputs("s", write_lines("t.txt", "t/1.png", "t/gone.png", "t/2.png"), skip_broken=True)
    assert [image.item for image in data.skipped] == ["pen/2.png", "pen/3.png", "t/gone.png"]
    assert (len(data.source.labels), len(data.target.labels)) == (2, 2)
