"""Profiles a step's GPU kernels by phase, and computes each phase's roofline on an H100 or H200."""

import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.comparison import Case, Step

FLOPS_PER_MS = 800e9
# Patterns of Triton and CUDA kernel names. Any other kernel counts as "torch".
PHASES = {
    "plan": "_copy_inputs|_sum_columns|_damp_class_weights|_build_histogram|_sum_inclusion|_write_pairs",
    "forward": (
        "_round_weights|_compute_hidden_layer|_compute_head_loss|_reduce_loss_stats|_copy_loss"
        "|.*pda::cuda::(forward|score)"
    ),
    "backward": (
        "_start_backward|_backpropagate_layer|_index_active_classes|_sum_over_classes|.*pda::cuda::backward"
    ),
    "gradient": r"_prepare_step|_compute_\w+_gradient|_advance_pending|.*pda::cuda::(update|advance)",
}


def compute_rooflines(case: Case, batch: int) -> dict[str, float]:
    """Returns each phase's minimum milliseconds, for the batch's pairs and the weights of their classes."""
    is_pair = case.compute_pair_weights(batch) > 0
    bytes_per_ms = 4.3e9 if is_pair.is_cuda and "H200" in torch.cuda.get_device_name() else 3.0e9
    class_bytes = case.shape.weights_per_class * case.dtype.itemsize
    read_ms = is_pair.any(0).sum().item() * class_bytes / bytes_per_ms
    compute_ms = 2 * is_pair.sum().item() * case.shape.weights_per_class / FLOPS_PER_MS
    # An update reads and writes the weights and the momentum; a dense gradient is written for every class.
    write_ms = 4 * read_ms if case.sampled else case.shape.classes * class_bytes / bytes_per_ms
    return {
        "plan": 4 * is_pair.numel() / bytes_per_ms,
        "forward": max(read_ms, compute_ms),
        "backward": max(read_ms, compute_ms),
        "gradient": max(write_ms, compute_ms),
    }


def get_phase(kernel_name: str) -> str:
    return next((phase for phase, pattern in PHASES.items() if re.match(pattern, kernel_name)), "torch")


def profile_phases(case: Case, step: Step, batch_count: int) -> dict[str, dict[str, float]]:
    """Returns each phase's measured and roofline milliseconds per step, averaged over the batches."""
    activity = ProfilerActivity.CUDA if case.device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        for _ in range(batch_count):
            step()
        if case.device == "cuda":
            torch.cuda.synchronize()
    measured_ms: Counter[str] = Counter()
    for event in trace.key_averages():
        measured_ms[get_phase(event.key)] += event.self_device_time_total / 1e3 / batch_count
    rooflines: Counter[str] = Counter()
    for batch in range(batch_count):
        rooflines.update({phase: ms / batch_count for phase, ms in compute_rooflines(case, batch).items()})
    return {
        phase: {"ms": round(measured_ms[phase], 5), "roofline_ms": float(f"{rooflines[phase]:.4g}")}
        for phase in (*PHASES, "torch")
    }
