"""Checks and times the loss on a CPU, against baselines: python -m benchmarks.cpu_suite [PATTERN]

Each case's check and timing are saved in build/bench/ as they finish, and are skipped if their files
exist, so an interrupted run resumes. benchmarks.cpu_report turns them into tables.
"""

import argparse
import ctypes
import gc
import itertools
import json
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.baselines import DenseBaseline, LoopedBaseline
from benchmarks.checks import check_against_oracle, check_baselines
from benchmarks.comparison import BATCH_COUNT, OPTIMIZERS, Case, InterleavedTimer, Step
from benchmarks.doc_tables import Row
from benchmarks.workloads import CALTECH, IMAGENET, OFFICE, PIXELS, STANDARD, Shape

OUTPUT_DIRECTORY = Path("build/bench")
MIN_ROUNDS = 3
MAX_ROUNDS = 9
MAX_CASE_SECONDS = 2.0  # No round starts later than this, once MIN_ROUNDS are done.
MAX_DENSE_SCALING_CLASSES = 3000

IRREGULAR = (
    Shape("irregular", 30, 777, (333,), rows=32),
    Shape("irregular", 126, 1001, (61,), rows=257),
    Shape("irregular", 53, 383, (190, 47), rows=512),
    Shape("irregular", 640, 100, (50, 25), rows=48),
    Shape("irregular", 1000, 255, (97,), rows=384),
)
LINEAR = (
    Shape("linear", 31, 256, ()),
    Shape("linear", 1000, 2048, ()),
    Shape("linear", 345, 513, (), rows=512),
)
TINY = (Shape("tiny", 4, 16, (8,), rows=8), Shape("tiny linear", 4, 16, (), rows=8))
SCALING = [Shape("scaling", classes, 512, (128,)) for classes in (30, 100, 300, 1000, 3000, 10000)]

CASES = [
    *(Case("exact", shape) for shape in (*STANDARD, *IRREGULAR, PIXELS)),
    *(Case("sampled", shape, sampled=True) for shape in (*STANDARD, *IRREGULAR)),
    *(Case("uniform", shape, uniform=True) for shape in STANDARD),
    *(Case("other", shape) for shape in (*LINEAR, *TINY)),
    *(Case("other", shape, dtype=torch.bfloat16) for shape in (OFFICE, IMAGENET, *LINEAR[1:])),
    *(Case("other", shape, autocast=True) for shape in (CALTECH, LINEAR[1])),
    *(Case("optimizer", shape, optimizer=name) for shape in STANDARD for name in OPTIMIZERS),
    *(Case("logits", shape) for shape in (*STANDARD, IRREGULAR[2], TINY[0])),
    Case("logits", IMAGENET, dtype=torch.bfloat16),
    *(Case("exact scaling", shape) for shape in SCALING),
    *(Case("sampled scaling", shape, sampled=True) for shape in SCALING),
    Case("memory", replace(IMAGENET, rows=4096)),
]


def get_result_path(case: Case, phase: str) -> Path:
    return OUTPUT_DIRECTORY / f"{case}.{phase}.json"


def is_bfloat16_emulated(case: Case) -> bool:
    """Without bfloat16 instructions, PyTorch's bfloat16 matmuls are too slow for a baseline."""
    return case.precision != "float32" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def get_baseline_case(case: Case) -> Case:
    return replace(case, dtype=torch.float32, autocast=False) if is_bfloat16_emulated(case) else case


def create_logit_step(case: Case, is_baseline: bool) -> Callable[[], torch.Tensor]:
    module = case.create_module().eval().requires_grad_(False)
    features = case.create_inputs().features.detach()
    compute_logits = module.logits
    if is_baseline:
        compute_logits = DenseBaseline(module).eval().requires_grad_(False).compute_logits
    return lambda: compute_logits(features)


def create_steps(case: Case) -> dict[str, Step]:
    """Returns pda_fast's step and those of the baselines that apply to `case`, by name."""
    baseline_case = get_baseline_case(case)
    if case.group == "logits":
        return {"eager": create_logit_step(baseline_case, True), "pda_fast": create_logit_step(case, False)}
    module = case.create_module("cpu")
    steps = {}
    is_scaling = case.group.endswith("scaling")
    if not is_scaling or case.shape.classes <= MAX_DENSE_SCALING_CLASSES:
        dense = DenseBaseline(module).to(baseline_case.dtype)
        steps["eager"] = baseline_case.create_step(dense)
        if not is_scaling and not case.optimizer:
            steps["compiled"] = baseline_case.create_step(dense, compiled=True)
    if case.group in ("exact", "sampled"):
        steps["loop"] = case.create_sparse_step(LoopedBaseline(module, gather_once=False))
        steps["gathered loop"] = case.create_sparse_step(LoopedBaseline(module, gather_once=True))
    return steps | {"pda_fast": case.create_step(module)}


def check_case(case: Case) -> Row:
    """Raises unless pda_fast and the baselines match the oracle. Returns the relative error."""
    # The memory case is too large for the oracle, and torch's optimizers get the exact cases' gradients.
    if case.group == "memory" or case.optimizer in ("SGD", "AdamW"):
        return {}
    if case.group == "logits":
        module = case.create_module().eval().requires_grad_(False)
        features = case.create_inputs().features.detach()
        expected = DenseBaseline(module).float().eval().compute_logits(features.float()).detach()
        actual = module.logits(features).float()
        error = ((actual - expected).norm() / expected.norm()).item()
        assert error < (1e-5 if case.dtype == torch.float32 else 0.02), f"{case}: relative error {error}"
        return {"error": error}
    module = case.create_module("cpu")
    error = check_against_oracle(case, module)
    if case.group in ("exact", "sampled", "uniform", "other") and not is_bfloat16_emulated(case):
        looped_baselines = [
            LoopedBaseline(module, gather_once)
            for gather_once in (False, True)
            if case.group in ("exact", "sampled")
        ]
        check_baselines(case, module, DenseBaseline(module), *looped_baselines)
    return {"error": error}


def get_clock() -> Callable[[], float]:
    """On one thread, CPU time equals wall time, minus the time spent descheduled."""
    return time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def run_rounds(timer: InterleavedTimer) -> None:
    start_time = timer.clock()
    for index in range(MAX_ROUNDS):
        if index >= MIN_ROUNDS and timer.clock() - start_time > MAX_CASE_SECONDS:
            break
        timer.run_round(timer.steps)


def time_case(case: Case) -> Row:
    if case.group == "memory":
        return {}
    timer = InterleavedTimer(create_steps(case), clock=get_clock())
    run_rounds(timer)
    return {"milliseconds": timer.get_median_milliseconds(), "baseline": get_baseline_case(case).precision}


def count_minimum_work(case: Case) -> Row:
    """Returns the pair fraction and the minimum FLOPs and bytes of a step, averaged over the batches.

    Dropout leaves half of a layer's outputs nonzero, and dropout with ReLU a quarter.
    """
    is_pair = torch.stack([case.compute_pair_weights(seed) > 0 for seed in range(BATCH_COUNT)])
    pair_count = is_pair.sum().item() / BATCH_COUNT
    class_count = is_pair.any(1).sum().item() / BATCH_COUNT
    shape = case.shape
    weight_count = shape.weights_per_class
    first_layer_weight_count = shape.widths[0] * shape.widths[1]
    multiplications = (
        first_layer_weight_count / 2 + (3 * weight_count - first_layer_weight_count) / 4
        if shape.hidden
        else 3 * weight_count
    )
    # A step reads the weights, then reads and writes them and the momentum. A gradient is written in full.
    class_transfer_count = 5 * class_count if case.sampled else class_count + shape.classes
    return {
        "pair_fraction": pair_count / is_pair[0].numel(),
        "min_flops": 2 * pair_count * multiplications,
        "min_bytes": (class_transfer_count * weight_count + 2 * shape.rows * shape.in_features)
        * case.dtype.itemsize,
    }


def measure_peak_mib(create_step: Callable[[], Step]) -> int | None:
    """Returns the peak resident memory of two steps, parameters included. Linux only."""
    status_path = Path("/proc/self/status")
    if not status_path.exists():
        return None

    def reset_peak() -> None:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")

    def read_peak_kib() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", status_path.read_text())[0])

    reset_peak()
    baseline_kib = read_peak_kib()
    step = create_step()
    reset_peak()
    for _ in range(2):
        step()
    return round((read_peak_kib() - baseline_kib) / 1024)


def measure_resources(case: Case) -> Row:
    """Returns the work counts and peak memory, which do not depend on system load."""
    row = count_minimum_work(case) if case.group in ("exact", "sampled") else {}
    is_standard = case.group in ("exact", "sampled") and case.shape in STANDARD
    if is_standard or case.group == "memory":
        batches = BATCH_COUNT if is_standard else 1
        row["peak_mib"] = {
            "parameters": round(4 * case.shape.classes * case.shape.weights_per_class / 2**20),
            "pda_fast": measure_peak_mib(lambda: case.create_step(case.create_module(), batches=batches)),
        }
    if is_standard:
        row["peak_mib"]["eager"] = measure_peak_mib(
            lambda: case.create_step(DenseBaseline(case.create_module()))
        )
    return row


PHASES = {"check": check_case, "resources": measure_resources, "time": time_case}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases' names")
    parser.add_argument("--phases", nargs="+", choices=PHASES, default=list(PHASES))
    arguments = parser.parse_args()
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for case, phase in itertools.product(CASES, arguments.phases):
        path = get_result_path(case, phase)
        if path.exists() or not re.search(arguments.pattern, str(case)):
            continue
        torch.compiler.reset()
        gc.collect()
        path.write_text(result := json.dumps(PHASES[phase](case)))
        print(case, phase, result, flush=True)


if __name__ == "__main__":
    main()
