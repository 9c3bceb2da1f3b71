"""Runs every GPU test and benchmark, and writes benchmarks/results/gpu-<device>.json after each result.

Without a GPU it runs tiny shapes in Triton's interpreter and writes to build/. Ignore those times.
"""

import gc
import importlib.metadata
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_cases import HAS_GPU, list_cases, time_case, time_fine_tuning, warm_up
from benchmarks.gpu_shortcuts import time_shortcuts
from benchmarks.workloads import get_logits_origin

ROOT = Path(__file__).parent.parent
PYTEST = [sys.executable, "-m", "pytest", "--quiet", "--tb=short"]
KERNEL_TESTS = ("tests/ops", "tests/loss", "tests/selective_sgd")
GPU_KEYWORDS = "(triton or cuda or gpu) and not (triton_compiles or gpu_report)"
SANITIZED_KEYWORDS = "(triton or cuda) and (ragged-dtype0 or sparse-dtype0 or chunks and hidden1 or nesterov)"
SANITIZER = [
    "compute-sanitizer",
    "--error-exitcode=1",
    "--report-api-errors=no",
    "--target-processes=application-only",
]
CHECK_TIMEOUT_SECONDS = 360  # Leaves four of the report's ten minutes for timing.
CORE_COUNT = os.cpu_count() or 1


class Report:
    """A JSON report that is rewritten after every result, so that an interrupted run keeps its results."""

    def __init__(self, path: Path, device: str) -> None:
        self.path = path
        self.start_time = time.monotonic()
        versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
        self.content: dict[str, Any] = {
            "device": device,
            "versions": versions | {"cuda": torch.version.cuda},
            "probabilities": get_logits_origin(),
            "complete": False,
            "checks": {},
            "cases": [],
        }

    def save(self) -> None:
        self.content["seconds"] = round(time.monotonic() - self.start_time)
        self.path.write_text(json.dumps(self.content, indent=1, ensure_ascii=False) + "\n", "utf-8")

    def add_case(self, result: dict[str, Any]) -> None:
        self.content["cases"].append(result)
        self.save()
        print(
            result["group"], result["shape"], result["milliseconds"] if HAS_GPU else "rehearsed", flush=True
        )


def find_gpu_test_files() -> list[str]:
    """Returns the test files that use a GPU if there is one, relative to the repository."""
    pattern = r"requires_gpu|without_gpu|HAS_GPU|cuda\.is_available\(|parametrize_backends"
    return [
        path.relative_to(ROOT).as_posix()
        for path in sorted((ROOT / "tests").rglob("test_*.py"))
        if re.search(pattern, path.read_text("utf-8"))
    ]


def get_check_commands() -> dict[str, list[str]]:
    """Returns the test commands by name. Without a GPU, `make test` runs these tests on the CPU instead."""
    files = find_gpu_test_files()
    if not HAS_GPU:
        return {"collection": [*PYTEST, "--collect-only", "--quiet", *files, "-k", GPU_KEYWORDS]}
    other_files = [file for file in files if not file.startswith(KERNEL_TESTS)]
    parallel_pytest = [*PYTEST, "--dist=worksteal", "-k", GPU_KEYWORDS]
    commands = {
        "kernel tests": [*parallel_pytest, f"-n{min(CORE_COUNT // 2, 10)}", *KERNEL_TESTS],
        "training tests": [*parallel_pytest, f"-n{min(CORE_COUNT // 5, 4)}", *other_files],
    }
    if shutil.which(SANITIZER[0]):
        # With the caching allocator, the sanitizer sees only large blocks and misses overruns within them.
        no_caching_prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
        commands[SANITIZER[0]] = [
            *no_caching_prefix,
            *SANITIZER,
            *PYTEST,
            *KERNEL_TESTS,
            "-k",
            SANITIZED_KEYWORDS,
        ]
    return commands


def run_check(command: list[str]) -> dict[str, Any]:
    """Runs a test command. On timeout pytest gets SIGINT, so that it still prints its summary."""
    result = subprocess.run(
        ["timeout", "--signal=INT", "--kill-after=10", str(CHECK_TIMEOUT_SECONDS), *command],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(result.stdout[-20000:], flush=True)
    summary = re.findall(
        r"^(?:FAILED|ERROR) .*|.*(?:\d (?:passed|failed)|SUMMARY).*", result.stdout, re.MULTILINE
    )
    return {"passed": result.returncode == 0, "summary": summary}


def check_and_compile(report: Report) -> list[dict[str, float]]:
    """Runs all untimed work concurrently. Returns each case's relative errors against the oracle."""
    # Each worker needs 16 GiB for the baselines and the float64 oracle.
    worker_count = max(1, min(CORE_COUNT // 3, torch.cuda.mem_get_info()[0] // 2**34)) if HAS_GPU else 1
    context = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor() as threads, ProcessPoolExecutor(worker_count, context) as processes:
        checks = {name: threads.submit(run_check, command) for name, command in get_check_commands().items()}
        errors = processes.map(warm_up, list_cases())
        for name, check in checks.items():
            report.content["checks"][name] = check.result()
            report.save()
        return list(errors)


def write_report(output_directory: Path, inductor_cache: Path) -> Report:
    """Checks and times all cases. Timing continues after a failed test, which the report records."""
    device = torch.cuda.get_device_name() if HAS_GPU else "rehearsal on a CPU"
    output_directory.mkdir(exist_ok=True)
    report = Report(output_directory / ("gpu-" + re.sub(r"\W+", "-", device.lower()) + ".json"), device)
    errors = check_and_compile(report)
    # The compiled baseline must autotune again, now that no other process uses the GPU.
    for autotune_result in inductor_cache.rglob("*.best_config"):
        autotune_result.unlink()
    for case, case_errors in zip(list_cases(), errors, strict=True):
        report.add_case(time_case(case) | {"errors": case_errors})
        gc.collect()
        torch.cuda.empty_cache()
    report.add_case(time_shortcuts(next(case for case in list_cases() if case.sampled)))
    report.add_case(time_fine_tuning())
    report.content["complete"] = True
    report.save()
    return report


def main() -> None:
    if not HAS_GPU and "TRITON_INTERPRET" not in os.environ:  # Triton reads the variable on import.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"TRITON_INTERPRET": "1"})
    with tempfile.TemporaryDirectory() as inductor_cache:
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": inductor_cache, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        report = write_report(Path("benchmarks/results" if HAS_GPU else "build"), Path(inductor_cache))
    print(f"Wrote {report.path}")
    if failed_checks := [name for name, check in report.content["checks"].items() if not check["passed"]]:
        sys.exit(f"These checks failed: {', '.join(failed_checks)}. See their output above.")


if __name__ == "__main__":
    main()
