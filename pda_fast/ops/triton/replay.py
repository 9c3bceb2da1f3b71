"""Records a compiled kernel's launch, so that a replay can bypass Triton's launcher."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from pda_fast.ops.launch_recorder import Recorder

_SUPPORTED_TYPES = ("*", "i32", "i64", "fp32")
_SCRATCH_POINTERS = (0, 0)  # Triton appends two to every kernel's parameters. These kernels use neither.
_MAX_SHARED_BYTES = 228 * 1024  # Above this, a launch needs an extra attribute.


def record_launch(
    recorder: Recorder,
    compiled: Any,
    program_count: int,
    arguments: tuple[Any, ...],
    get_stream: Callable[[], int],
) -> None:
    """Adds the launch to `recorder`. An unrecognized launch convention disables replay, without an error."""
    try:
        typed_arguments = list(_flatten_arguments(tuple(compiled.src.signature.values()), arguments))
        parameter_values = [*(value for _, value in typed_arguments), *_SCRATCH_POINTERS]
        metadata = compiled.metadata
        launch_config = (compiled.function, program_count, 32 * metadata.num_warps, metadata.shared)
        is_supported = _count_parameters(compiled) == len(parameter_values) and all(
            type_name.startswith(_SUPPORTED_TYPES) for type_name, _ in typed_arguments
        )
    except (AttributeError, KeyError, TypeError):
        is_supported = False
    if is_supported:
        recorder.add_launch(launch_config, parameter_values, get_stream, compiled)
    else:
        recorder.is_replayable = False


def _flatten_arguments(signature: Any, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(signature, tuple):  # Constants passed by keyword come last, and have no entry in `value`.
        for pair in zip(signature, value, strict=False):
            yield from _flatten_arguments(*pair)
    elif signature != "constexpr":
        yield signature, value


@lru_cache(1024)
def _count_parameters(compiled: Any) -> int | None:
    """Counts the parameters in the kernel's PTX. Returns None if it needs launch attributes or scratch."""
    metadata = compiled.metadata
    if (
        metadata.num_ctas != 1
        or metadata.launch_cooperative_grid
        or metadata.launch_pdl
        or metadata.global_scratch_size
        or metadata.profile_scratch_size
        or metadata.shared > _MAX_SHARED_BYTES
    ):
        return None
    entry_match = re.search(r"\.entry[^)]*", compiled.asm["ptx"])
    return entry_match[0].count(".param") if entry_match else None
