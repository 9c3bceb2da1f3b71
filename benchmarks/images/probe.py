"""Run a training module in this process, and record the time and memory of its backbone's optimizer steps.

Usage: python -m benchmarks.images.probe --result FILE [--resident] [--no-image-cache] MODULE ARGUMENT...
"""

import argparse
import json
import os
import resource
import runpy
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

WARM_UP_FRACTION = 0.1  # This fraction of the steps is excluded from the throughput.


def get_peak_rss_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def record_event() -> dict[str, float]:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return {"time": time.time(), "cpu_seconds": time.process_time(), "peak_rss_bytes": get_peak_rss_bytes()}


def replace_loader_with_resident_tensors() -> None:
    """Makes each loader repeat one batch of each size, which stays on the device."""
    from pda_fast.data.image_loader import ImageLoader

    load_batches = ImageLoader.load_batches

    @cache
    def load_resident_batch(loader: ImageLoader, row_count: int) -> torch.Tensor:
        return next(load_batches(loader, [np.arange(row_count) % len(loader)]))

    ImageLoader.load_batches = lambda loader, indices, seeds=None: (
        load_resident_batch(loader, len(rows)) for rows in indices
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--result", type=Path, required=True)
    parser.add_argument("--resident", action="store_true")
    parser.add_argument("--no-image-cache", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    total_steps = int(arguments.command[arguments.command.index("--steps") + 1])
    warm_step = max(1, int(WARM_UP_FRACTION * total_steps))
    events = {}
    step_count = 0

    @cache
    def trains_backbone(optimizer: torch.optim.Optimizer) -> bool:
        return any(parameter.ndim == 4 for group in optimizer.param_groups for parameter in group["params"])

    def record_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal step_count
        if trains_backbone(optimizer):
            step_count += 1
            for name, step in (("first_step", 1), ("warm_step", warm_step), ("last_step", total_steps)):
                if step_count == step:
                    events[name] = record_event() | {"step": step}

    def record_first_batch(module: torch.nn.Module, inputs: tuple) -> None:
        # pda_fast probes a new backbone with two images, which are not data.
        if isinstance(module, torch.nn.Conv2d) and (len(inputs[0]) != 2 or inputs[0].std() > 0):
            events["first_batch"] = record_event()
            forward_hook.remove()

    register_optimizer_step_post_hook(record_step)
    forward_hook = torch.nn.modules.module.register_module_forward_pre_hook(record_first_batch)
    if arguments.resident:
        replace_loader_with_resident_tensors()
    if arguments.no_image_cache:
        os.environ["PDA_FAST_IMAGE_CACHE_GIB"] = "0"
    sys.argv = arguments.command
    try:
        runpy.run_module(arguments.command[0], run_name="__main__")
    finally:
        gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0
        events["end"] = record_event() | {"peak_gpu_bytes": gpu_bytes}
        arguments.result.write_text(json.dumps(events))


if __name__ == "__main__":
    main()
