"""Writes benchmarks/results and the tables of docs/performance.md from the output of benchmarks.cpu_suite."""

import json
import os
import platform
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.comparison import Case
from benchmarks.cpu_suite import CASES, PHASES, get_clock, get_result_path
from benchmarks.doc_tables import Row, format_number, format_table, write_sections
from benchmarks.workloads import get_logits_origin
from pda_fast.ops import cpu

BENCHMARK_DIRECTORY = Path(__file__).parent
DENSE = {"Over dense stock": ("eager", "compiled")}
SPARSE_AND_DENSE = {"Over stock on the same pairs": ("loop", "gathered loop")} | DENSE
Columns = dict[str, Callable[[Row], Any]]


def measure_peak_gflops() -> int:
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "peak")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["cc", *flags, BENCHMARK_DIRECTORY / "fma_peak.c", "-o", program], check=True)
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        return max(int(subprocess.check_output(program, env=environment)) for _ in range(3))


def measure_bandwidth() -> int:
    """Returns the GB/s, read and written, of an in-place update that is far larger than the caches."""
    values = torch.ones(2**28)
    clock = get_clock()
    seconds = []
    for _ in range(5):
        start_time = clock()
        values.mul_(1.0)
        seconds.append(clock() - start_time)
    return round(2 * values.nbytes / min(seconds) / 1e9)


def get_processor_name() -> str:
    """Returns the CPU name, with its family number on Linux, since virtual machines hide the model."""
    cpu_info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpu_info.read_text(), re.M)) if cpu_info.exists() else {}
    if "cpu family" not in fields:
        return platform.processor()
    return f"{fields['model name']}, family {fields['cpu family']}"


def load_row(case: Case) -> Row:
    row = {
        "group": case.group,
        "name": case.shape.name,
        "shape": str(case.shape),
        "classes": case.shape.classes,
        "precision": case.precision,
        "optimizer": case.optimizer,
    }
    for phase in PHASES:
        if (path := get_result_path(case, phase)).exists():
            row |= json.loads(path.read_text())
        else:
            print(f"{case}: the {phase} phase has not run.")
    return row


def compute_speedup(row: Row, baselines: tuple[str, ...]) -> float:
    times = row["milliseconds"]
    return min(ms for name, ms in times.items() if name in baselines) / times["pda_fast"]


def format_speedups(rows: list[Row], baselines: dict[str, tuple[str, ...]], extra_columns: Columns) -> str:
    columns: Columns = {
        "Shape": lambda row: f"{row['name']}: {row['shape']}",
        "pda_fast (ms)": lambda row: format_number(row["milliseconds"]["pda_fast"]),
    }
    for title, names in baselines.items():
        columns[title] = lambda row, names=names: f"**{format_number(compute_speedup(row, names))}×**"
    return format_table(rows, columns | extra_columns)


def format_sparse_comparison(rows: list[Row], results: Row) -> str:
    def format_roofline_ratio(row: Row) -> str:
        nanoseconds = max(
            row["min_bytes"] / results["gigabytes_per_second"], row["min_flops"] / results["peak_gflops"]
        )
        return f"{format_number(1e6 * row['milliseconds']['pda_fast'] / nanoseconds)}×"

    columns = {
        "Pairs": lambda row: f"{row['pair_fraction']:.1%}",
        "Times the roofline": format_roofline_ratio,
    }
    sparse_mean, dense_mean = (
        format_number(statistics.geometric_mean(compute_speedup(row, names) for row in rows))
        for names in SPARSE_AND_DENSE.values()
    )
    return (
        f"{format_speedups(rows, SPARSE_AND_DENSE, columns)}\n\n"
        f"Geometric means: {sparse_mean}× stock on the same pairs, and {dense_mean}× dense stock."
    )


def format_memory(rows: list[Row]) -> str:
    def make_cell(name: str) -> Callable[[Row], str]:
        return lambda row: f"{peak:,}" if (peak := row["peak_mib"].get(name)) else "–"

    columns = {
        "Mode": lambda row: "sampled" if row["group"] == "sampled" else "exact",
        "Shape": itemgetter("shape"),
        "Parameters (MiB)": make_cell("parameters"),
        "Eager (MiB)": make_cell("eager"),
        "pda_fast (MiB)": make_cell("pda_fast"),
    }
    return format_table([row for row in rows if "peak_mib" in row], columns)


def format_sections(results: Row) -> dict[str, str]:
    def select_rows(*groups: str) -> list[Row]:
        return [row for row in results["cases"] if row["group"] in groups and "milliseconds" in row]

    dtype_columns = {
        "Type": lambda row: "float32, uniform" if row["group"] == "uniform" else row["precision"],
        "Stock's type": itemgetter("baseline"),
    }
    return {
        "machine": (
            f"{results['processor']} ({results['instruction_set']}), {results['threads']} thread(s), "
            f"{results['peak_gflops']} GFLOP/s float32 peak, {results['gigabytes_per_second']} GB/s; "
            f"torch {results['torch']}; {results['probabilities']} probabilities."
        ),
        "exact": format_sparse_comparison(select_rows("exact"), results),
        "other": format_speedups(select_rows("uniform", "other"), DENSE, dtype_columns),
        "optimizer": format_speedups(select_rows("optimizer"), DENSE, {"Optimizer": itemgetter("optimizer")}),
        "logits": format_speedups(select_rows("logits"), DENSE, dtype_columns),
        "sampled": format_sparse_comparison(select_rows("sampled"), results),
        "memory": format_memory(results["cases"]),
    }


def plot_cost_against_classes(cases: list[Row], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    titles = {"exact scaling": "Exact: forward and backward", "sampled scaling": "Sampled: whole step"}
    for axes, (group, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for name, label in (("eager", "stock PyTorch, eager"), ("pda_fast", "pda_fast")):
            rows = [row for row in cases if row["group"] == group and name in row["milliseconds"]]
            milliseconds = [row["milliseconds"][name] for row in rows]
            axes.loglog([row["classes"] for row in rows], milliseconds, "o-", label=label)
        axes.set(title=title, xlabel="classes (512→128→1, 72 rows)", ylabel="milliseconds")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    results = {
        "processor": get_processor_name(),
        "instruction_set": cpu.INSTRUCTION_SETS[cpu._instruction_set_index],
        "threads": torch.get_num_threads(),
        "peak_gflops": measure_peak_gflops(),
        "gigabytes_per_second": measure_bandwidth(),
        "torch": torch.__version__,
        "probabilities": get_logits_origin(),
        "cases": [load_row(case) for case in CASES],
    }
    output_directory = BENCHMARK_DIRECTORY / "results"
    text = json.dumps(results, indent=1, ensure_ascii=False)
    (output_directory / "cpu.json").write_text(text + "\n", "utf-8")
    if all("milliseconds" in row for row in results["cases"] if row["group"].endswith("scaling")):
        plot_cost_against_classes(results["cases"], output_directory / "cost_against_classes.png")
    write_sections(format_sections(results))


if __name__ == "__main__":
    main()
