"""The format version in a stored state."""

from collections.abc import Mapping
from typing import Any

VERSION_KEY = "format_version"


def add_version(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Returns a copy of `state` that records its format `version`."""
    return state | {VERSION_KEY: version}


def get_version(state: Mapping[str, Any]) -> int:
    """Returns the format version of `state`, which is 1 if it records none."""
    return int(state.get(VERSION_KEY, 1))


def validate_state(owner: object, state: dict[str, Any], max_version: int) -> dict[str, Any]:
    """Returns the `state` of `owner` without its version, which must not exceed `max_version`."""
    if get_version(state) > max_version:
        raise ValueError(
            f"This {type(owner).__name__} was stored in format version {get_version(state)}, but this "
            f"pda_fast reads up to version {max_version}; upgrade pda_fast."
        )
    return {name: value for name, value in state.items() if name != VERSION_KEY}
