"""The device properties that decide tile sizes and grids."""

from functools import cache
from typing import NamedTuple

import torch


class DeviceLimits(NamedTuple):
    multiprocessor_count: int
    shared_bytes: int  # The shared memory limit per thread block.
    major_capability: int

    @property
    def is_hopper(self) -> bool:
        return self.major_capability == 9

    @property
    def has_tensor_memory(self) -> bool:
        return self.major_capability in (10, 11)


@cache
def get_device_limits(device: torch.device) -> DeviceLimits:
    """Returns the limits of a CUDA device, or those of a small Hopper GPU for Triton's interpreter."""
    if device.type != "cuda":
        return DeviceLimits(4, 2**20, 9)
    properties = torch.cuda.get_device_properties(device)
    shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return DeviceLimits(properties.multi_processor_count, shared_bytes, properties.major)
