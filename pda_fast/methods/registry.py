"""Find a method by name, and validate its options."""

import inspect
import math
import pkgutil
from collections.abc import Mapping
from typing import Any

from pda_fast.exceptions import InputError
from pda_fast.methods import METHODS
from pda_fast.methods.base import MAX_LAYER_WIDTH, Method


def find_method(name: str) -> type[Method]:
    """Imports the method's class. `name` is a key of `METHODS`, or `module:Class` for a custom method."""
    if name not in METHODS and ":" not in name:
        raise InputError(
            f"There is no method {name!r}. Choose from {', '.join(METHODS)}, or pass module:Class."
        )
    try:
        method = pkgutil.resolve_name(METHODS.get(name, name))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"Could not import the method {name!r}: {error}. Is it on PYTHONPATH?") from error
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"{name} is not a subclass of pda_fast.methods.base.Method.")
    return method


def resolve_options(name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every option of the method `name`: its defaults, updated with the validated `overrides`."""
    parameters = inspect.signature(find_method(name).__init__).parameters.values()
    options = {option.name: option.default for option in parameters if option.kind is option.KEYWORD_ONLY}
    for option, value in overrides.items():
        if option not in options:
            raise InputError(f"{name} has no option {option!r}. It has: {', '.join(options) or 'none'}.")
        if isinstance(options[option], tuple) and type(value) is int:
            value = (value,)  # hidden=64 is one layer.
        if not _matches_default_type(value, options[option]):
            raise InputError(f"{name}'s {option} cannot be {value!r}; pass a value like {options[option]!r}.")
        if isinstance(value, tuple | list) and any(type(v) is int and v > MAX_LAYER_WIDTH for v in value):
            raise InputError(f"{name}'s {option} must be at most {MAX_LAYER_WIDTH:,}, not {value!r}.")
        options[option] = value
    return options


def _matches_default_type(value: Any, default: Any) -> bool:
    if isinstance(default, float):
        return type(value) in (int, float) and math.isfinite(value) and (value >= 0 or default < 0)
    if isinstance(default, tuple):
        return isinstance(value, tuple | list) and all(
            _matches_default_type(v, d) for v in value for d in default[:1]
        )
    return default is None or type(value) is type(default)
