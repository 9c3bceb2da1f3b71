"""Opens .npz, .npy and .safetensors files."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
from safetensors import SafetensorError, safe_open

from pda_fast.data.dataset import Dataset
from pda_fast.data.mapped_array import map_from_archive, read_array_header
from pda_fast.data.readers.feature_arrays import ArrayFile, build_array_dataset
from pda_fast.data.readers.options import ReadOptions
from pda_fast.data.validation import check_unpacked_size
from pda_fast.exceptions import InputError

Opener = Callable[[Path], AbstractContextManager[ArrayFile]]
_READ_ERRORS = (
    ValueError,
    OSError,
    KeyError,
    EOFError,
    SyntaxError,
    TokenError,
    BadZipFile,
    zlib.error,
    SafetensorError,
    NotImplementedError,  # zipfile raises this for a corrupt compression method field.
)


def read_arrays(path: Path, options: ReadOptions, opener: Opener) -> Dataset:
    """Reads the file at `path` with `opener`, and reports any failure as an `InputError`."""
    try:
        with opener(path) as file:
            return build_array_dataset(path, file, options)
    except _READ_ERRORS as error:
        raise InputError(f"{path}: {error}") from error


@contextmanager
def open_npz(path: Path) -> Iterator[ArrayFile]:
    """Opens the .npz at `path`. Large uncompressed arrays are memory-mapped."""
    if not is_zipfile(path):
        raise ValueError("not a complete .npz archive; write it with numpy.savez(path, features=...).")
    with ZipFile(path) as archive:
        headers = {}
        for entry in archive.infolist():
            if entry.flag_bits & 1:
                raise ValueError(f"{entry.filename} is encrypted or corrupt; save the archive again.")
            if entry.filename.endswith(".npy"):
                with archive.open(entry) as file:
                    headers[entry.filename.removesuffix(".npy")] = read_array_header(file)

        def load_array(name: str) -> np.ndarray:
            shape, _, dtype = headers[name]
            _check_no_objects(f"array {name!r}", dtype)
            if (mapped_array := map_from_archive(path, f"{name}.npy")) is not None:
                return mapped_array
            check_unpacked_size(f"array {name!r}", shape, dtype.itemsize)
            with archive.open(f"{name}.npy") as file:
                return np.lib.format.read_array(file, allow_pickle=False)

        shapes = {name: shape for name, (shape, *_) in headers.items()}
        yield ArrayFile(shapes, load_array, minus_one_is_unlabeled=True)


@contextmanager
def open_npy(path: Path) -> Iterator[ArrayFile]:
    """Opens the .npy at `path`. Each field of a structured array is exposed as a named array."""
    with path.open("rb") as file:
        _check_no_objects("the array", read_array_header(file)[2])
    content = np.load(path, mmap_mode="r", allow_pickle=False)
    arrays = {name: content[name] for name in content.dtype.names or ()} or {"features": content}
    yield ArrayFile({name: array.shape for name, array in arrays.items()}, arrays.__getitem__)


@contextmanager
def open_safetensors(path: Path) -> Iterator[ArrayFile]:
    """Opens the .safetensors file at `path` through torch, since numpy has no bfloat16."""
    with safe_open(path, "pt") as file:

        def load_array(name: str) -> np.ndarray:
            tensor = file.get_tensor(name)
            return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()

        names = file.keys()
        yield ArrayFile({name: file.get_slice(name).get_shape() for name in names}, load_array)


def _check_no_objects(name: str, dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise ValueError(
            f"{name} contains Python objects, which are unsafe to load; "
            "save it with .astype(str) or .astype(float)."
        )
