"""Every supported format gives the same dataset."""

import contextlib
import gzip
import io
import json
import pickle
import struct

import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from safetensors.torch import save_file
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file

from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.data.readers.options import ExpectedFeatures, ReadOptions
from pda_fast.exceptions import InputError

X = np.array([[0.5, 0, 2], [1.25, -3, 0], [0, 4, 8], [7, 0, 0.75]], np.float32)
Y = np.array([1, -1, 3, 1])


def save_hdf5(path, **arrays):
    """Writes the HDF5 layout of MATLAB 7.3."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            if sparse.issparse(array):
                group = file.create_group(name)
                group.attrs["MATLAB_sparse"] = array.shape[0]
                group.update(data=array.data, ir=array.indices, jc=array.indptr)
            elif array.dtype.kind == "U":
                cells = []
                for index, text in enumerate(array):
                    file[f"#refs#/{index}"] = np.frombuffer(text.encode("utf-16-le"), "<u2")[:, None]
                    file[f"#refs#/{index}"].attrs["MATLAB_class"] = np.bytes_("char")
                    cells.append(file[f"#refs#/{index}"].ref)
                file[name] = np.array([cells], h5py.ref_dtype)
            else:
                file[name] = np.atleast_2d(array).T
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_json_lines(path):
    path.write_text(
        "".join(
            json.dumps({"emb": x, "label": y}) + "\n" for x, y in zip(X.tolist(), Y.tolist(), strict=True)
        )
    )


WRITERS = {
    "surf.mat": lambda path: savemat(path, {"fts": X, "labels": Y[:, None]}),
    "pooled.mat": lambda path: savemat(
        path, {"resnet50_features": X[:, :, None, None], "labels": Y}, do_compression=True
    ),
    "columns.mat": lambda path: savemat(path, {"fea": sparse.csc_matrix(X.T.astype(float)), "gnd": Y}),
    "cells.mat": lambda path: savemat(path, {"X": X, "Y": Y.astype(str).astype(object)}),
    "characters.mat": lambda path: savemat(path, {"X": X, "Y": Y.astype(str)}),
    "hdf5.mat": lambda path: save_hdf5(path, feas=X, label=Y),
    "hdf5 cells.mat": lambda path: save_hdf5(path, feas=sparse.csc_array(X), labels=Y.astype(str)),
    "fields.npy": lambda path: np.save(
        path, np.array(list(zip(X, Y, strict=True)), [("x", "f4", 3), ("y", int)])
    ),
    "a.safetensors": lambda path: save_file(
        {"embeddings": torch.tensor(X).bfloat16(), "labels": torch.tensor(Y)}, path
    ),
    "columns.parquet": lambda path: parquet.write_table(
        pa.table({"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "label": Y}), path
    ),
    "vectors.parquet": lambda path: parquet.write_table(
        pa.table({"year": Y * 9, "emb": X.tolist(), "label": Y}), path
    ),
    "fixed.parquet": lambda path: parquet.write_table(
        pa.table({"emb": pa.FixedSizeListArray.from_arrays(X.ravel(), 3), "label": Y.astype(str)}), path
    ),
    "from zero.svm": lambda path: dump_svmlight_file(X, Y, str(path), comment="a note"),
    "from one.txt": lambda path: dump_svmlight_file(X, Y, str(path), zero_based=False),
    "a.jsonl": save_json_lines,
    "level 4.mat": lambda path: savemat(path, {"X": X, "Y": Y}, format="4"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_same_dataset(tmp_path, name):
    WRITERS[name](tmp_path / name)
    for options in (ReadOptions(), ReadOptions(expected=ExpectedFeatures(shape=[3]))):
        dataset = read_dataset(tmp_path / name, options)
        assert (dataset.inputs.features.tolist(), list(dataset.labels)) == (X.tolist(), ["1", "-1", "3", "1"])


@pytest.mark.parametrize("name", ["surf.mat", "hdf5.mat", "fields.npy", "a.safetensors", "vectors.parquet"])
def test_truncated_file_raises_input_error(tmp_path, name):
    WRITERS[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    for size in (0, 7, len(content) // 2):
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(InputError, match=name):
            read_dataset(tmp_path / name)


def test_bit_flip_in_npz_is_detected_or_harmless(tmp_path):
    np.savez(path := tmp_path / "a.npz", features=X, labels=Y)
    content = path.read_bytes()
    for offset, byte in enumerate(content):
        path.write_bytes(content[:offset] + bytes([byte ^ (1 << offset % 8)]) + content[offset + 1 :])
        with contextlib.suppress(InputError):
            assert read_dataset(path).inputs.features.tolist() == X.tolist()


def test_label_column_is_split_from_plain_matrix(tmp_path):
    np.save(tmp_path / "source.npy", np.c_[X, Y])
    np.save(tmp_path / "target.npy", X)
    source = read_dataset(tmp_path / "source.npy", ReadOptions("-1"))
    target = read_dataset(tmp_path / "target.npy", ReadOptions("-1", expected=ExpectedFeatures(shape=[3])))
    assert source.inputs.features.tolist() == target.inputs.features.tolist() == X.tolist()
    assert (source.labels, target.labels) == (["1", "-1", "3", "1"], [None] * 4)


def test_matlab_labels_are_one_based(tmp_path):
    classes = np.array(["a", "b", "c"], object)
    savemat(tmp_path / "a.mat", {"fts": X, "labels": [1, 2, 3, 1], "classes": classes})
    assert read_dataset(tmp_path / "a.mat").labels == list("abca")
    savemat(tmp_path / "a.mat", {"fts": X, "labels": [1, 2, 2, 1], "classes": classes})
    with pytest.raises(InputError, match="from 0 or from 1"):
        read_dataset(tmp_path / "a.mat")


def test_hugging_face_parquet_decodes_labels_and_rejects_embedded_images(tmp_path):
    info = json.dumps({"info": {"features": {"label": {"names": list("abcd")}}}})
    table = pa.table({"emb": X.tolist(), "label": Y}, metadata={"huggingface": info})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert read_dataset(tmp_path / "a.parquet").labels == ["b", None, "d", "b"]
    images = [{"bytes": bytes([row]) * 200, "path": f"{row}.jpg"} for row in range(4)]
    parquet.write_table(pa.table({"image": images, "width": X[:, 0], "label": Y}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="'image' contains binary or nested data"):
        read_dataset(tmp_path / "a.parquet")


def test_svmlight_columns_align_by_index(tmp_path):
    (tmp_path / "source").write_text("1 0:1 3:4\n2 1:2\n")
    (tmp_path / "target").write_text("1 1:5\n2 2:6 9:1\n")
    source = read_dataset(tmp_path / "source").inputs
    options = ReadOptions(expected=ExpectedFeatures(source.columns, source.row_shape))
    assert read_dataset(tmp_path / "target", options).inputs.features.tolist() == [[0, 5, 0, 0], [0, 0, 6, 0]]
    (tmp_path / "target").write_text("1 1:1 4:4\n")
    with pytest.raises(InputError, match="one from 0 and one from 1"):
        read_dataset(tmp_path / "target", options)
    (tmp_path / "source").write_text("1 1:1 2000000000:4\n")
    with pytest.raises(InputError, match="the limit is"):
        read_dataset(tmp_path / "source")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pkl", pickle.dumps(X, 0)),
        ("a.joblib", pickle.dumps(X)),
        ("a.csv", b"PK\x03\x04\xff"),
        ("a.npy.gz", gzip.compress(b"\x93NUMPY\x01\x00")),
        ("a.bin", b"\xff\xfe\xfd"),
        ("a.docs", b"Dear reader"),
    ],
)
def test_unsupported_format_error_lists_supported_formats(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=r"The supported formats are.*\.npz") as caught:
        read_dataset(tmp_path / name)
    assert "not UTF-8" not in str(caught.value)


def save_mat_with_objects(path, arrays, objects):
    """Writes version 7, with each of `objects`, a name and a class, as MATLAB's mxOPAQUE_CLASS element."""

    def pack_element(data_type, data):
        return struct.pack("<II", data_type, len(data)) + data + bytes(-len(data) % 8)

    savemat(stream := io.BytesIO(), {"r": np.uint32([[0xDD000000], [2], [1], [1], [1], [1]])})
    reference = stream.getvalue()[128:]
    content = b""
    for name, matlab_class in objects.items():
        texts = b"".join(pack_element(1, text.encode()) for text in (name, "MCOS", matlab_class))
        content += pack_element(14, pack_element(6, struct.pack("<II", 17, 0)) + texts + reference)
    savemat(stream := io.BytesIO(), arrays)
    path.write_bytes(stream.getvalue()[:128] + content + stream.getvalue()[128:])


def save_hdf5_with_objects(path, arrays, objects):
    save_hdf5(path, **arrays)
    with h5py.File(path, "r+") as file:
        for name, matlab_class in objects.items():
            file[name] = np.uint32([[0xDD000000, 2, 1, 1, 1, 1]])
            file[name].attrs.update(MATLAB_class=np.bytes_(matlab_class), MATLAB_object_decode=3)


@pytest.mark.parametrize("save", [save_mat_with_objects, save_hdf5_with_objects])
def test_matlab_objects_are_skipped_or_rejected_but_never_read_as_numbers(tmp_path, caplog, save):
    path = tmp_path / "a.mat"
    save(path, {"fts": X, "labels": Y}, {"created": "datetime", "note": "string", "classes": "string"})
    dataset = read_dataset(path)
    assert (dataset.inputs.features.tolist(), dataset.labels) == (X.tolist(), ["1", "-1", "3", "1"])
    assert "'classes' contains a MATLAB string" in caplog.text
    save(path, {"fts": X}, {"Y": "categorical"})
    with pytest.raises(InputError, match=r"'Y' contains a MATLAB categorical.*cellstr"):
        read_dataset(path)
    save(path, {"labels": Y}, {"data": "table"})
    with pytest.raises(InputError, match="'data' contains a MATLAB table"):
        read_dataset(path)


def test_matlab_object_in_hdf5_cell_is_rejected(tmp_path):
    save_hdf5(tmp_path / "a.mat", fts=X, labels=Y.astype(str))
    with h5py.File(tmp_path / "a.mat", "r+") as file:
        file["#refs#/0"].attrs["MATLAB_class"] = np.bytes_("string")
    with pytest.raises(InputError, match="'labels' contains a MATLAB string"):
        read_dataset(tmp_path / "a.mat")


@pytest.mark.parametrize("empty_columns", [[], [0], [-1], [0, -1]])
@pytest.mark.parametrize("source_is_zero_based", [True, False])
def test_svmlight_base_mismatch_is_detected_from_column_densities(
    tmp_path, empty_columns, source_is_zero_based
):
    rng = np.random.default_rng(0)
    features = (rng.random((400, 40)) < rng.random(40)).astype(float)
    features[:, empty_columns] = 0
    features[200:, -1] = 0
    labels = np.arange(200) % 2
    dump_svmlight_file(features[:200], labels, str(tmp_path / "source"), zero_based=source_is_zero_based)
    options = ReadOptions(expected=ExpectedFeatures.from_source(read_dataset(tmp_path / "source").inputs))
    dump_svmlight_file(features[200:], labels, str(tmp_path / "target"), zero_based=source_is_zero_based)
    assert read_dataset(tmp_path / "target", options).inputs.features.sum() == features[200:].sum()
    dump_svmlight_file(features[200:], labels, str(tmp_path / "target"), zero_based=not source_is_zero_based)
    with pytest.raises(InputError, match="one from 0 and one from 1"):
        read_dataset(tmp_path / "target", options)


def test_float32_labels_keep_their_shortest_spelling(tmp_path):
    np.savez(tmp_path / "a.npz", features=X, labels=np.float32([1.1, 2, np.nan, 1.1]))
    assert read_dataset(tmp_path / "a.npz").labels == ["1.1", "2", None, "1.1"]
