"""Reads text files, plain or compressed."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from pda_fast.data.validation import check_unpacked_size
from pda_fast.exceptions import InputError

SUPPORTED_FORMATS = (
    "The supported formats are: a directory of images; a UTF-8 list of `path [label]` lines; a table as "
    ".csv, .tsv, .jsonl or .parquet; features as .npz, .npy, .mat, .safetensors or svmlight."
)
BLOCK_BYTES = 2**24
SNIFFED_BYTES = 4096
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")


def _open_zip_member(path: Path) -> IO[bytes]:
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
        if len(names) != 1:
            raise BadZipFile(f"it contains {len(names)} files, not one")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}


def get_format_suffix(path: Path) -> str:
    """Returns the lowercase suffix before any compression suffix: ".csv" for a.CSV and for a.csv.gz."""
    return (Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def build_format_error(path: Path) -> InputError:
    """Returns the error for a file in none of the supported formats."""
    cause = " contains binary data, such as NUL bytes, and" if is_binary(path) else ":"
    return InputError(f"{path}{cause} files of this format are not read. {SUPPORTED_FORMATS}")


def is_binary(path: Path) -> bool:
    """Whether the file starts with control bytes. False for UTF-16, which `read_utf8` reports."""
    if not path.is_file():  # A pipe can be read only once.
        return False
    leading_bytes = _read_bytes(path, SNIFFED_BYTES)
    is_utf16 = leading_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return bool(_CONTROL_BYTE.search(leading_bytes)) and not is_utf16


def read_utf8(path: Path) -> bytes:
    """Returns the file's decompressed content, validated as UTF-8 and without a byte order mark."""
    content = _read_bytes(path).removeprefix(codecs.BOM_UTF8)
    try:
        if not content.isascii():
            content.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8.") from error
    return content


def open_lines(content: bytes) -> IO[str]:
    """Returns a stream that decodes `content` lazily, with every line ending translated to a line feed."""
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


def read_lines(path: Path) -> list[str]:
    """Returns the file's lines, stripped of surrounding whitespace."""
    return [line.strip() for line in open_lines(read_utf8(path))]


def _read_bytes(path: Path, size: int = -1) -> bytes:
    """Returns the first `size` decompressed bytes, or all of them for -1."""
    if not (decompressor := DECOMPRESSORS.get(path.suffix.lower())):
        with path.open("rb") as file:
            return file.read(size)
    try:
        with decompressor(path) as file:
            if size >= 0:
                return file.read(size)
            content = io.BytesIO()
            while content.write(file.read(BLOCK_BYTES)):
                check_unpacked_size(str(path), [content.tell()], item_bytes=1)
            return content.getvalue()
    except (OSError, EOFError, RuntimeError, BadZipFile, lzma.LZMAError, zlib.error) as error:
        raise InputError(f"{path} cannot be decompressed ({error}); extract or download it again.") from error
