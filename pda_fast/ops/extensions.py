"""Imports the compiled extension modules."""

from importlib import import_module
from typing import Any

import torch  # noqa: F401  torch is imported first, so that the extensions use its OpenMP runtime.

_BUILD_HINT = (
    "Install the package with `pip install .`, which compiles it, and run from outside the checkout; or run "
    '`make build` in the checkout. backend="reference" needs no extension, but is slow.'
)
_NVCC_BUILD_HINT = (
    'It is built only where nvcc is found: reinstall with nvcc on the PATH, or use backend="triton", '
    "which needs none."
)


def import_extension(name: str) -> Any:
    """Imports `pda_fast.<name>`, or raises an ImportError that explains how to build it."""
    try:
        return import_module(f"pda_fast.{name}")
    except ImportError as error:
        language = "CUDA" if name == "_cuda" else "C++"
        build_hint = _NVCC_BUILD_HINT if name == "_cuda" else _BUILD_HINT
        raise ImportError(
            f"pda_fast's {language} extension could not be loaded ({error}). {build_hint}"
        ) from error
