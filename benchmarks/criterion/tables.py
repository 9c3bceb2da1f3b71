"""Writes the recorded runs into docs/criterion.md. A later record of a run replaces an earlier one."""

from collections import defaultdict
from collections.abc import Callable
from statistics import mean
from typing import Any

from benchmarks.criterion.loops import LOOPS
from benchmarks.doc_tables import format_table, write_sections

SUITE_TITLES = {
    "tuning": "Five tuning tasks",
    "held_out": "Ten held-out pairs, half of the classes",
    "all_classes": "The same, all classes",
    "one_class": "The same, one class",
    "no_shift": "No shift, ten tasks",
    "class_shift": "Each class shifted in its own direction",
    "raw": "CNN, six pairs of signals and images",
    "omniglot": "CNN, Omniglot, 84 of 1,000 classes",
}
VARIANT_TITLES = {
    "cross_entropy": "Cross-entropy",
    "no_adversary": "No adversary",
    "one_discriminator": "One discriminator",
    "class_wise_only": "Class-wise only",
    "default": "Both (default)",
}
Record = dict[str, Any]


def write_tables(records: list[Record]) -> None:
    latest_runs = {(run["task"], run["variant"], run["loop"], run["seed"]): run for run in records}
    groups: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    variants_by_suite = defaultdict(set)
    for task, variant, *_ in latest_runs:
        variants_by_suite[task.split("/")[0]].add(variant)
    for (task, variant, loop, seed), run in latest_runs.items():
        suite = task.split("/")[0]
        # A row of the first table compares its variants on the same runs.
        if all(
            (task, other_variant, loop, seed) in latest_runs for other_variant in variants_by_suite[suite]
        ):
            groups[suite, variant].append(run)
        if suite == "tuning":
            groups[task, variant, loop].append(run)
            groups["tuning/mean", variant, loop].append(run)

    def format_mean(*key: str, field: str = "accuracy") -> str:
        return f"{mean(run[field] for run in groups[key]):.1f}" if groups[key] else ""

    def bind_column(*key: str) -> Callable[[Record], str]:
        return lambda row: format_mean(row["name"], *key)

    recorded_variants = {variant for _, variant, *_ in latest_runs}
    suites = [{"name": suite} for suite in SUITE_TITLES if groups[suite, "default"]]
    suite_columns = {
        "Tasks": lambda row: SUITE_TITLES[row["name"]],
        "Runs": lambda row: len(groups[row["name"], "default"]),
        **{
            title: bind_column(variant)
            for variant, title in VARIANT_TITLES.items()
            if variant in recorded_variants
        },
        "F1 of `shared_classes`": lambda row: format_mean(row["name"], "default", field="shared_f1"),
    }
    task_names = dict.fromkeys(task for task, *_ in latest_runs if task.startswith("tuning/"))
    tasks = [{"name": name} for name in (*task_names, "tuning/mean")]
    task_columns: dict[str, Any] = {"Task": lambda row: f"`{row['name'].removeprefix('tuning/')}`"}
    for loop in LOOPS:
        task_columns[f"`{loop}`, cross-entropy"] = bind_column("cross_entropy", loop)
        task_columns[f"`{loop}`, default"] = bind_column("default", loop)
    tables = {"suites": format_table(suites, suite_columns), "tasks": format_table(tasks, task_columns)}
    write_sections(tables, "criterion.md")
