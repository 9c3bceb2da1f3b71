"""The exceptions that the command line shows without a traceback, and helpers for their messages."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

MAX_LISTED = 20
OUT_OF_MEMORY = (
    "There is not enough memory. Lower `batch_size`, `image_size` or `workers`, use fewer rows, "
    "or give this job more memory."
)
# Out-of-memory errors from torch, its libraries and the OS share no exception type or message.
_OUT_OF_MEMORY_PATTERN = re.compile(
    r"can(not|'t) allocate memory|out of memory|not enough memory|bad_alloc|can't start new thread"
    r"|failed to map segment|could not create a (primitive|memory)",
    re.IGNORECASE,
)


class InputError(ValueError):
    """An invalid file or parameter. The message names it, its value and the fix.

    A parameter is written in backticks, as in `batch_size` or `resume=True`; see `rename_parameters`.
    """


def rename_parameters(message: str, names: Mapping[str, str]) -> str:
    """Returns `message` with each backticked parameter that is a key of `names` replaced by its value."""
    return re.sub(r"`([\w=]+)`", lambda match: names.get(match[1], match[0]), message)


def format_list(problems: Sequence[object], max_count: int = MAX_LISTED) -> str:
    """Returns one indented line for each of the first `max_count` `problems`, and a count of the rest."""
    lines = [f"\n  {problem}" for problem in problems[:max_count]]
    if len(problems) > max_count:
        lines.append(f"\n  and {len(problems) - max_count} more")
    return "".join(lines)


class Interrupted(Exception):
    """Training stopped on a signal, after saving a checkpoint. The message says how to resume."""


def require_extra(module: str, extra: str) -> None:
    """Raises `InputError` unless `module`, which the optional dependency group `extra` provides, exists."""
    if find_spec(module) is None:
        raise InputError(f"{module} is not installed. In pda_fast's directory, run: pip install '.[{extra}]'")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether `error`, or any exception in its chain of causes, reports a failed allocation."""
    while error is not None:
        may_quote_input = isinstance(error, ValueError)
        if isinstance(error, MemoryError) or (
            not may_quote_input and _OUT_OF_MEMORY_PATTERN.search(str(error))
        ):
            return True
        error = error.__cause__
    return False
