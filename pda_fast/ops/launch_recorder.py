"""Records the kernel launches of a function of tensors, and replays them with new addresses.

A recorded function returns nothing, takes its temporaries from `allocate_scratch`, and accesses memory only
through kernels: a torch operator inside it would not be replayed.
"""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from pda_fast.ops import buffers
from pda_fast.ops.extensions import import_extension

_replay = import_extension("_replay")
read_values = _replay.read_values
_ZERO_SLOT = -1  # This slot holds 0, the base address of integer constants and of empty tensors.

F = TypeVar("F", bound=Callable[..., None])
Value = Tensor | float | None


class _ThreadState(threading.local):
    recorder: "Recorder | None" = None
    values: list[Any]  # The running replay's addresses and floats, then the scratch address and a zero.


_thread_state = _ThreadState()


class LaunchSequence:
    """The launches of one recorded call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.scratch_bytes = 0
        self.steps: list[Callable[[list[Any]], None]] = []

    def replay(self, values: list[Any]) -> None:
        """Repeats the launches on `values`, the addresses and floats that `read_values` returns."""
        if self.scratch_bytes:
            scratch_buffer = buffers.allocate(self.scratch_bytes, torch.uint8, self.device)
            values.append(scratch_buffer.data_ptr())
        values.append(0)
        for step in self.steps:
            step(values)


def record(function: Callable[..., None], arguments: Sequence[Value]) -> LaunchSequence | None:
    """Runs `function(*arguments)`, and returns its launches, or None if they cannot be replayed.

    The sequence is valid for any arguments for which `read_values` returns the same signature.
    """
    recorder = Recorder(arguments)
    outer_recorder = _thread_state.recorder
    _thread_state.recorder = recorder
    try:
        function(
            *(
                _FloatArgument(argument, slot) if isinstance(argument, float) else argument
                for slot, argument in enumerate(arguments)
            )
        )
    finally:
        _thread_state.recorder = outer_recorder
    return recorder.sequence if recorder.is_replayable else None


def get_active_recorder() -> "Recorder | None":
    """Returns the recorder of this thread's running `record` call, if any."""
    return _thread_state.recorder


def allocate_scratch(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an uninitialized temporary. In a replay, a function's temporaries share one allocation."""
    tensor = buffers.allocate(shape, dtype, device)
    if _thread_state.recorder:
        _thread_state.recorder.add_scratch(tensor)
    return tensor


def extension_call(function: F) -> F:
    """Marks a function that only forwards its arguments to C++, so that a replay can call it with proxies."""

    @wraps(function)
    def record_and_call(*arguments: Any) -> None:
        if _thread_state.recorder:
            _thread_state.recorder.add_call(function, arguments)
        function(*arguments)

    return record_and_call  # type: ignore[return-value]


class Recorder:
    """Builds a `LaunchSequence`, storing each pointer as an offset into an argument or the scratch buffer."""

    def __init__(self, arguments: Sequence[Value]) -> None:
        assert isinstance(arguments[0], Tensor)
        self.sequence = LaunchSequence(arguments[0].device)
        self.is_replayable = True
        self._scratch_slot = len(arguments)
        self._regions = [
            (argument, slot, 0) for slot, argument in enumerate(arguments) if isinstance(argument, Tensor)
        ]
        self._launches: Any = None
        for tensor, *_ in self._regions:
            if tensor.numel() and not tensor.data_ptr():
                raise RuntimeError(
                    f"The loss got an input or parameter of shape {tuple(tensor.shape)} whose storage is "
                    "missing or was freed; pass a tensor that owns its memory."
                )

    def add_scratch(self, tensor: Tensor) -> None:
        """Reserves space for `tensor` in the replay's scratch buffer."""
        self._regions.append((tensor, self._scratch_slot, self.sequence.scratch_bytes))
        self.sequence.scratch_bytes += buffers.align_size(tensor.nbytes)

    def add_call(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Appends a call of an `extension_call` function."""
        proxies = self._make_proxy(arguments)

        def replay_call(values: list[Any]) -> None:
            _thread_state.values = values
            function(*proxies)

        self.sequence.steps.append(replay_call)
        self._launches = None

    def add_launch(
        self,
        launch_config: tuple[int, ...],
        parameters: Sequence[Any],
        get_stream: Callable[[], int],
        kernel: object,
    ) -> None:
        """Appends a launch. `launch_config` is (function handle, blocks, threads per block, shared bytes).

        The sequence keeps a reference to the compiled `kernel`, since Triton unloads unreferenced kernels.
        """
        if self._launches is None:
            self._launches = _replay.LaunchList(get_stream)
            self.sequence.steps.append(self._launches.launch_all)
        self._launches.append(kernel, *launch_config, [self._locate_value(value) for value in parameters])

    def _locate_value(self, value: Tensor | int | float) -> tuple[int, int]:
        """Returns (slot, offset): `value` is the replay's `values[slot]` plus `offset`."""
        if isinstance(value, _FloatArgument):
            return value.slot, 0
        if not isinstance(value, Tensor):
            self.is_replayable &= isinstance(value, int)
            return _ZERO_SLOT, int(value)
        if not value.numel():
            return _ZERO_SLOT, 0
        matching_locations = [
            (slot, region_offset + offset)
            for tensor, slot, region_offset in self._regions
            if 0 <= (offset := value.data_ptr() - tensor.data_ptr()) < tensor.nbytes
        ]
        self.is_replayable &= (
            len(matching_locations) == 1
        )  # Arguments that alias in this call may not in the next.
        return matching_locations[0] if matching_locations else (_ZERO_SLOT, 0)

    def _make_proxy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _TensorProxy(value, *self._locate_value(value))
        if isinstance(value, _FloatArgument):
            return _FloatProxy(value.slot)
        if isinstance(value, tuple | list):
            item_proxies = [self._make_proxy(item) for item in value]
            return type(value)(*item_proxies) if hasattr(value, "_fields") else item_proxies
        return value


class _FloatArgument(float):
    """A float argument, whose value may differ in every replay."""

    slot: int

    def __new__(cls, value: float, slot: int) -> "_FloatArgument":
        argument = super().__new__(cls, value)
        argument.slot = slot
        return argument


class _FloatProxy:
    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __float__(self) -> float:
        return _thread_state.values[self.slot]


class _TensorProxy:
    def __init__(self, tensor: Tensor, slot: int, offset: int) -> None:
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.slot = slot
        self.offset = offset

    def data_ptr(self) -> int:
        return _thread_state.values[self.slot] + self.offset
