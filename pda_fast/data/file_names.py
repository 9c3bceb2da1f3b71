"""Convert file names, which Python decodes by the locale, to and from the UTF-8 of lists and results."""

import os
import re
import unicodedata


def decode_file_name(name: str | os.PathLike[str]) -> str:
    """Decodes a file name or command-line argument as UTF-8. Invalid bytes become backslash escapes."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def encode_file_name(text: str) -> str:
    """Returns the path string whose bytes on disk are `text` in UTF-8."""
    return os.fsdecode(text.encode("utf-8"))


def get_directory_name(file: str) -> str:
    """Returns the decoded name of the directory that contains `file`."""
    return decode_file_name(os.path.basename(os.path.dirname(file)))


def normalize_spelling(name: str) -> str:
    """Returns a key that is equal for `Real World`, `real_world` and `RealWorld`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold()) or name
