"""Opens .mat files: versions 4 to 7 with scipy, and 7.3, which is HDF5, with h5py."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pda_fast.data.readers.feature_arrays import ArrayFile
from pda_fast.data.validation import check_unpacked_size, densify
from pda_fast.exceptions import require_extra

# The major versions that `scipy.io.matlab.matfile_version` returns.
LEVEL_4_VERSION = 0
HDF5_VERSION = 2
ARRAY_CLASSES = {
    *("double", "single", "logical", "char", "cell", "sparse"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "canonical empty",  # The target of an empty cell's reference in version 7.3.
}


@contextmanager
def open_mat(path: Path) -> Iterator[ArrayFile]:
    """Opens the .mat file at `path`. Structs and objects such as `string` or `table` are unreadable."""
    from scipy.io import matlab  # scipy is slow to import.

    try:
        version = HDF5_VERSION if _has_hdf5_signature(path) else matlab.matfile_version(path)[0]
        if version == HDF5_VERSION:
            with _open_hdf5(path) as file:
                yield file
        else:
            yield _open_with_scipy(path, version)
    except (matlab.MatReadError, OSError, TypeError, IndexError, RuntimeError, ArithmeticError) as error:
        raise ValueError(f"not a complete MATLAB file ({error}); save it again.") from error


def _has_hdf5_signature(path: Path) -> bool:
    """Whether `path` starts with the HDF5 signature. Octave writes HDF5 without MATLAB's header."""
    with path.open("rb") as file:
        return file.read(4) == b"\x89HDF"


def _describe_unreadable(name: str, matlab_class: str) -> str:
    return (
        f"variable {name!r} contains a MATLAB {matlab_class}, which cannot be read; "
        "convert it with cellstr, double or table2array, and save it as a top-level variable."
    )


def _open_with_scipy(path: Path, version: int) -> ArrayFile:
    from scipy.io import loadmat, matlab, whosmat

    # `whosmat` fails on a file with an object in it, so each variable is split into a separate stream.
    with path.open("rb") as file:
        variable_streams = [("", path)] if version == LEVEL_4_VERSION else matlab.varmats_from_mat(file)
    streams = {}
    shapes = {}
    unreadable = {}
    for header_name, stream in variable_streams:
        # An object's header has no name: the name and the class are the first and third fields of its data.
        if header_name == "None" and isinstance(record := loadmat(stream)["None"], matlab.MatlabOpaque):
            name, _, matlab_class = (text.decode() for text in record[0].item()[:3])
            unreadable[name] = _describe_unreadable(name, matlab_class)
            continue
        for name, shape, matlab_class in whosmat(stream):
            if matlab_class not in ARRAY_CLASSES:
                unreadable[name] = _describe_unreadable(name, matlab_class)
            elif not name.startswith("__"):
                streams[name] = stream
                shapes[name] = shape

    def load_array(name: str) -> np.ndarray:
        check_unpacked_size(f"variable {name!r}", shapes[name])
        array = densify(f"variable {name!r}", loadmat(streams[name], variable_names=[name])[name])
        if array.dtype.kind == "U":
            return np.char.rstrip(array)  # The rows of a character matrix are padded with spaces.
        return _unwrap_cells(array, name) if array.dtype == object else array

    return ArrayFile(shapes, load_array, is_matlab=True, unreadable=unreadable)


@contextmanager
def _open_hdf5(path: Path) -> Iterator[ArrayFile]:
    require_extra("h5py", "mat")
    import h5py
    from scipy.sparse import csc_array

    def read_node(node: Any, name: str) -> np.ndarray:
        if (matlab_class := _get_class(node)) not in ARRAY_CLASSES:
            raise ValueError(_describe_unreadable(name, matlab_class))
        if not isinstance(node, h5py.Dataset) or node.external or node.is_virtual:
            raise ValueError(
                f"variable {name!r} is not a plain array stored in the file; save it as a matrix."
            )
        check_unpacked_size(f"variable {name!r}", node.shape, node.dtype.itemsize)
        array = np.asarray(node[()]).T  # MATLAB is column-major.
        if node.attrs.get("MATLAB_empty"):
            return np.array([""])
        if matlab_class == "char":
            return np.array([row.astype("<u2").tobytes().decode("utf-16-le").rstrip() for row in array])
        return array

    def load_array(name: str) -> np.ndarray:
        node = file[name]
        if "MATLAB_sparse" in node.attrs:
            values, indices, offsets = (
                read_node(node[dataset_name], name) for dataset_name in ("data", "ir", "jc")
            )
            matrix = csc_array((values, indices.astype(np.int64), offsets.astype(np.int64)), _get_shape(node))
            matrix.check_format()
            return densify(f"variable {name!r}", matrix)
        array = read_node(node, name)
        if h5py.check_ref_dtype(array.dtype) is None:
            return array
        cells = np.empty(array.shape, object)
        for index, reference in np.ndenumerate(array):
            cells[index] = read_node(file[reference], name)
        return _unwrap_cells(cells, name)

    with h5py.File(path, "r", locking=False) as file:
        # Soft and external links could point into any other file.
        names = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        classes = {name: _get_class(file[name]) for name in names if not name.startswith("#")}
        shapes = {name: _get_shape(file[name]) for name in classes if classes[name] in ARRAY_CLASSES}
        unreadable = {
            name: _describe_unreadable(name, classes[name]) for name in classes if name not in shapes
        }
        yield ArrayFile(shapes, load_array, is_matlab=True, unreadable=unreadable)


def _get_class(node: Any) -> str:
    """Returns the MATLAB class of `node`, which distinguishes an object's uint32 reference from numbers."""
    matlab_class = node.attrs.get(
        "MATLAB_class", "object" if "MATLAB_object_decode" in node.attrs else "double"
    )
    return matlab_class.decode() if isinstance(matlab_class, bytes) else str(matlab_class)


def _get_shape(node: Any) -> tuple[int, ...]:
    if "MATLAB_sparse" in node.attrs:
        return int(node.attrs["MATLAB_sparse"]), len(node["jc"]) - 1
    shape = getattr(node, "shape", ())[::-1]
    return shape[:1] if _get_class(node) == "char" else shape  # A char matrix has one string per row.


def _unwrap_cells(cells: np.ndarray, name: str) -> np.ndarray:
    """Converts a cell array of strings or scalars to an ndarray of the same shape."""
    if any(np.asarray(cell).dtype.names for cell in cells.flat):
        raise ValueError(_describe_unreadable(name, "object or struct"))
    if any(np.size(cell) > 1 for cell in cells.flat):
        raise ValueError(f"variable {name!r} is a cell array of arrays; convert it with cell2mat.")
    return np.array([np.ravel(cell)[0] if np.size(cell) else "" for cell in cells.flat]).reshape(cells.shape)
