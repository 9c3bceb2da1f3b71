"""Runs a function on several gloo ranks, on loopback."""

import os
import sys
from datetime import timedelta

import torch
from torch import distributed

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def run_on_ranks(function, world_size, directory):
    """Calls `function()` on `world_size` ranks, and raises if any fails. `directory` holds the store."""
    torch.multiprocessing.spawn(_run_rank, (function, world_size, directory / "store"), nprocs=world_size)


def _run_rank(rank, function, world_size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", timedelta(minutes=10), world_size, rank)
    function()
    distributed.barrier()
    # torch's own modules keep a destroyed group alive, and its threads can abort Python's shutdown.
    os._exit(0)
