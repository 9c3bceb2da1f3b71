"""Collectives over an explicit process group. A `group` of None means a single process."""

import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed

from pda_fast.exceptions import InputError

Group: TypeAlias = "distributed.ProcessGroup | None"

# Long enough for the slowest rank to read and embed its shard of the images.
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)


@contextmanager
def init_distributed(device: str | None = None) -> Iterator[Group]:
    """Yields the group of the torchrun job that started this process, or None if there is no such job.

    `device="cpu"` disables NCCL. On exit, each rank waits for the others.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield None
        return
    uses_cuda = device != "cpu" and torch.cuda.is_available()
    if uses_cuda:
        local_rank = int(os.environ["LOCAL_RANK"])
        if local_rank >= (gpu_count := torch.cuda.device_count()):
            raise InputError(
                f"Each process needs a GPU, but this node has {gpu_count}; lower torchrun's --nproc-per-node."
            )
        torch.cuda.set_device(local_rank)
    # A group's threads stop only when it is freed, and one that runs while Python exits aborts the process.
    # Optimizers import this module, whose default arguments would retain a group that exists by then.
    importlib.import_module("torch.distributed.nn")
    backend = "cpu:gloo,cuda:nccl" if uses_cuda else "gloo"
    distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
    try:
        yield distributed.group.WORLD
        # A barrier on the host: NCCL's would keep the idle GPUs spinning.
        reduce_any([False], distributed.group.WORLD)
    finally:
        distributed.destroy_process_group()


def get_world_size(group: Group) -> int:
    return 1 if group is None else group.size()


def get_rank(group: Group) -> int:
    return 0 if group is None else group.rank()


def get_rank_slice(total: int, group: Group, rank: int | None = None) -> slice:
    """Returns the shard of `range(total)` that belongs to `rank`, by default this process."""
    rank = get_rank(group) if rank is None else rank
    world_size = get_world_size(group)
    return slice(total * rank // world_size, total * (rank + 1) // world_size)


def reduce_any(flags: list[bool], group: Group) -> list[bool]:
    """Returns the logical or of each flag over the ranks."""
    if group is None:
        return flags
    flag_counts = torch.tensor(flags, dtype=torch.int32)
    distributed.all_reduce(flag_counts, group=group)
    return flag_counts.bool().tolist()


def all_gather(value: Any, group: Group) -> list[Any]:
    """Returns every rank's picklable `value`, in rank order."""
    gathered_values = [value] * get_world_size(group)
    if group is not None:
        distributed.all_gather_object(gathered_values, value, group=group)
    return gathered_values


def broadcast(tensors: Iterable[Tensor], group: Group, source: int = 0) -> None:
    """Overwrites `tensors` with those of the rank `source` of `group`."""
    if group is not None:
        for tensor in tensors:
            distributed.broadcast(tensor, group=group, group_src=source)


def average_gradients(parameters: Iterable[Tensor], group: Group) -> None:
    """Averages `.grad` over the ranks in one all-reduce. The same parameters must have one on every rank."""
    if group is None:
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flat_gradients = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(group.size())
    distributed.all_reduce(flat_gradients, group=group)
    mean_gradients = flat_gradients.split([gradient.numel() for gradient in gradients])
    for gradient, mean_gradient in zip(gradients, mean_gradients, strict=True):
        gradient.copy_(mean_gradient.view(gradient.shape))
