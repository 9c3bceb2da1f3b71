"""Writes the tables of docs/gpu.md from a report: python -m benchmarks.gpu_tables REPORT.json"""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks.doc_tables import Row, format_number, format_table, write_sections

BACKENDS = ("triton", "cuda")
DENSE = ("eager", "compiled", "grouped_mm")
SAME_PAIRS = ("same pairs",)
ALL_BASELINES = DENSE + SAME_PAIRS


def get_minimum(measurements: dict[str, float], names: Sequence[str], graphed: bool = False) -> float:
    """Returns the minimum measurement among `names`. `graphed` includes their CUDA graph runs."""
    keys = [*names, *(f"{name}, graphed" for name in names if graphed)]
    return min(measurements[key] for key in keys if key in measurements)


def compute_speedup(row: Row, baselines: Sequence[str], graphed: bool) -> float:
    return get_minimum(row["milliseconds"], baselines, graphed) / get_minimum(
        row["milliseconds"], BACKENDS, graphed
    )


def compute_memory_fraction(row: Row) -> float:
    return get_minimum(row["peak_mib"], BACKENDS) / get_minimum(row["peak_mib"], ALL_BASELINES)


def format_speedup(row: Row, baselines: Sequence[str], graphed: bool) -> str:
    return f"{format_number(compute_speedup(row, baselines, graphed))}×"


def format_speedups(rows: list[Row], baselines: dict[str, Sequence[str]], with_type: bool = True) -> str:
    """Returns a table with two speedup columns for each entry of `baselines`, whose keys end the headings."""
    columns: dict[str, Callable[[Row], Any]] = {"Shape": lambda row: f"{row['name']}: {row['shape']}"}
    if with_type:
        columns["Type"] = itemgetter("precision")
    for mode, graphed in (("Eager", False), ("Graphed", True)):
        columns[f"{mode} (ms)"] = partial(format_milliseconds, graphed=graphed)
        for suffix, names in baselines.items():
            columns[mode + suffix] = partial(format_speedup, baselines=names, graphed=graphed)
    columns["Memory"] = lambda row: f"{compute_memory_fraction(row):.0%}"
    return format_table(rows, columns)


def format_milliseconds(row: Row, graphed: bool) -> str:
    return format_number(get_minimum(row["milliseconds"], BACKENDS, graphed))


def format_roofline_ratio(row: Row, phase: str) -> str:
    backend = min(row["kernels"], key=lambda name: row["milliseconds"][f"{name}, graphed"])
    measured_ms, roofline_ms = row["kernels"][backend][phase].values()
    return f"{measured_ms / roofline_ms:.1f}×"


def format_rooflines(rows: list[Row]) -> str:
    phases = ("forward", "backward", "gradient")
    columns = {phase.capitalize(): partial(format_roofline_ratio, phase=phase) for phase in phases}
    return format_table(
        rows, {"Case": lambda row: f"{row['group']}, {row['name']}, {row['rows']} rows"} | columns
    )


def format_fine_tuning(times: dict[str, float]) -> str:
    rows = [{"name": name} for name in times if not name.endswith("graphed")]
    columns = {
        "Discriminators": itemgetter("name"),
        "Eager (ms)": lambda row: format_number(times[row["name"]]),
        "Graphed (ms)": lambda row: format_number(times[row["name"] + ", graphed"]),
    }
    return format_table(rows, columns)


def format_shortcuts(times: dict[str, float]) -> str:
    columns = {
        "Disabled": itemgetter("name"),
        "Step (ms)": lambda row: format_number(row["ms"]),
        "Change": lambda row: f"{row['ms'] / times['nothing'] - 1:+.0%}",
    }
    return format_table([{"name": name, "ms": ms} for name, ms in times.items()], columns)


def format_sections(report: dict[str, Any]) -> dict[str, str]:
    """Returns the text of each generated section of docs/gpu.md, by name."""

    def select_rows(*groups: str) -> list[Row]:
        return [row for row in report["cases"] if row["group"] in groups]

    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    exact_rows = select_rows("exact")
    eager_mean = statistics.geometric_mean(
        compute_speedup(row, ALL_BASELINES, False) for row in exact_rows if row["rows"] < 512
    )
    graphed_mean = statistics.geometric_mean(
        compute_speedup(row, ALL_BASELINES, True) for row in exact_rows if row["rows"] >= 512
    )
    means_text = (
        f"The geometric mean is {format_number(eager_mean)}× at 72 rows, eager, "
        f"and {format_number(graphed_mean)}× from 512 rows, graphed."
    )
    best_baseline = {" speedup": ALL_BASELINES}
    return {
        "machine": f"{report['device']}; {versions}; {report['probabilities']} probabilities.",
        "exact": f"{format_speedups(exact_rows, best_baseline, with_type=False)}\n\n{means_text}",
        "sampled": format_speedups(
            select_rows("sampled"), {", over dense": DENSE, ", over same pairs": SAME_PAIRS}
        ),
        "other": format_speedups(select_rows("other"), best_baseline),
        "fine-tuning": format_fine_tuning(select_rows("fine-tuning")[0]["milliseconds"]),
        "shortcuts": format_shortcuts(select_rows("shortcuts")[0]["milliseconds"]),
        "rooflines": format_rooflines(
            [row for row in select_rows("exact", "sampled") if row["precision"] == "bfloat16"]
        ),
    }


if __name__ == "__main__":
    write_sections(format_sections(json.loads(Path(sys.argv[1]).read_text("utf-8"))), "gpu.md")
