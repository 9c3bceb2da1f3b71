"""Output buffers. Large CPU buffers are pooled, since page faults take longer than the kernels."""

import contextlib
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from pda_fast.storage.migrations.optimizer import shared_pool  # noqa: F401  Old pickles import it from here.

_HOST = torch.device("cpu")
_ALIGNMENT = 256
_MIN_POOLED_BYTES = 2**20
_HUGE_PAGE_BYTES = 2**21
_MAX_OVERSIZE_FACTOR = 4  # A block may be this many times as large as the request.
_MAX_IDLE_REQUESTS = 256  # A block that stays unused for this many requests is unmapped.


class BufferPool:
    """A pool of memory blocks, freed when the last loss module that references it is deleted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._request_count = 0
        self._free: list[tuple[mmap.mmap, int]] = []
        # Finalizers append to `_released`; they may run on any thread and while `_lock` is held.
        self._released: deque[mmap.mmap] = deque()

    def acquire_block(self, size: int) -> memoryview:
        """Returns at least `size` bytes, which the pool reclaims once no tensor references them."""
        with self._lock:
            block = self._pop_free_block(size) or _map_block(size)
        block_view = memoryview(block)
        weakref.finalize(block_view, _release_block, weakref.ref(self), block).atexit = False
        return block_view

    def _pop_free_block(self, size: int) -> mmap.mmap | None:
        self._request_count += 1
        while self._released:
            self._free.append((self._released.pop(), self._request_count))
        self._free = [entry for entry in self._free if self._request_count - entry[1] < _MAX_IDLE_REQUESTS]
        candidate_entries = [
            entry for entry in self._free if size <= len(entry[0]) <= _MAX_OVERSIZE_FACTOR * size
        ]
        if candidate_entries:
            smallest_entry = min(candidate_entries, key=lambda entry: len(entry[0]))
            self._free.remove(smallest_entry)
            return smallest_entry[0]
        # The block about to be mapped replaces these smaller ones.
        self._free = [
            entry for entry in self._free if not size // _MAX_OVERSIZE_FACTOR <= len(entry[0]) < size
        ]
        return None


def _map_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, -(-size // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _release_block(pool: "weakref.ref[BufferPool]", block: mmap.mmap) -> None:
    if (live_pool := pool()) is not None:
        live_pool._released.append(block)


_pools: "weakref.WeakValueDictionary[str, BufferPool]" = weakref.WeakValueDictionary()


def get_shared_pool() -> BufferPool:
    """Returns the process-wide pool, creating it if no module holds one."""
    return _pools.get("shared") or _pools.setdefault("shared", BufferPool())


def align_size(size: int) -> int:
    """Rounds `size`, in bytes, up so that the next part of a shared allocation is aligned."""
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def allocate(shape: Sequence[int] | int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an uninitialized contiguous tensor. Large CPU tensors come from the shared pool."""
    if device == _HOST:
        element_count = shape if isinstance(shape, int) else math.prod(shape)
        if (byte_count := element_count * dtype.itemsize) >= _MIN_POOLED_BYTES:
            return torch.frombuffer(
                get_shared_pool().acquire_block(byte_count), dtype=dtype, count=element_count
            ).view(shape)
    # torch parses a tuple faster as a keyword argument.
    return torch.empty(size=(shape,) if isinstance(shape, int) else shape, dtype=dtype, device=device)
