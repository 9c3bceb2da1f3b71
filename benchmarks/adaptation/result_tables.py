"""Format the benchmark's records as the tables of docs/default-results.md."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benchmarks.doc_tables import Row, format_table

PAGE = "default-results.md"
RESULTS_DIRECTORY = Path(__file__).parent / "results"
LOSS_MARGIN = 5  # percentage points below the better of regression and trees that count as a loss
METHODS = ("default", "unadapted", "regression", "trees")
SHIFTED_PARTS = {"shifts": "Nine families", "untidy": "Untidy", "tables": "Tables", "tuning": "Tuning"}


def read_records(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def format_tables(directory: Path) -> dict[str, str]:
    """Returns the Markdown tables for which `directory` has records, by the name of their section."""
    records_by_part = {path.stem: read_records(path) for path in sorted(directory.glob("*.jsonl"))}
    tables = {
        part: _format_accuracy(records_by_part[part]) for part in SHIFTED_PARTS if part in records_by_part
    }
    columns = {
        title: _compute_measures(records_by_part[part])
        for part, title in SHIFTED_PARTS.items()
        if part in records_by_part
    }
    if "shifts" in records_by_part and "unknown" in records_by_part:
        columns["Nine families"] |= {
            "With new classes: their items flagged": _format_fraction(
                records_by_part["unknown"], "flagged", 1
            ),
            "With new classes: other items flagged": _format_fraction(
                records_by_part["unknown"], "flagged", 0
            ),
        }
    if columns:
        tables["measures"] = _format_columns(columns)
    titles = {"unshifted": "Twelve families", "tables_unshifted": "Tables"}
    if columns := {
        title: _compare_unshifted(records_by_part[part])
        for part, title in titles.items()
        if part in records_by_part
    }:
        tables["unshifted"] = _format_columns(columns)
    if records := records_by_part.get("photographs", []) + records_by_part.get("stress", []):
        tables["other tasks"] = _format_rows(
            [
                {"Family": family, "Tasks": len(group)} | _compute_means(group, METHODS[:2])
                for family, group in _group_by_family(records).items()
            ]
        )
    if "ablation" in records_by_part:
        means = _compute_means(records_by_part["ablation"])
        tables["ablation"] = _format_rows([{"Without": name, "Mean": mean} for name, mean in means.items()])
    return tables


def _format_rows(rows: list[Row]) -> str:
    def create_formatter(name: str) -> Callable[[Row], str]:
        return lambda row: f"{row[name]:.1f}" if isinstance(row[name], float) else row[name]

    return format_table(rows, {name: create_formatter(name) for name in rows[0]})


def _format_columns(columns: dict[str, Row]) -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return _format_rows(
        [{"": name} | {title: column.get(name, "") for title, column in columns.items()} for name in names]
    )


def _group_by_family(records: Iterable[Row]) -> dict[str, list[Row]]:
    families = defaultdict(list)
    for record in records:
        families[record["family"]].append(record)
    return families


def _compute_family_mean(records: list[Row], get_value: Callable[[Row], float]) -> float:
    """Returns the mean of the families' means."""
    return float(
        np.mean([np.mean(list(map(get_value, group))) for group in _group_by_family(records).values()])
    )


def _compute_means(records: list[Row], methods: Iterable[str] = (), measure: str = "accuracy") -> Row:
    return {
        method: _compute_family_mean(records, lambda record, method=method: record[measure][method])
        for method in methods or records[0][measure]
    }


def _compute_margins(records: list[Row], method: str, measure: str = "accuracy") -> np.ndarray:
    """Returns each task's points above the better of regression and trees."""
    scores = [record[measure] for record in records]
    return np.array([score[method] - max(score["regression"], score["trees"]) for score in scores])


def _format_accuracy(records: list[Row]) -> str:
    groups = {**_group_by_family(records), "**Mean**": records}
    rows = [{"Family": family} | _compute_means(group) for family, group in groups.items()]
    losses = {
        method: f"{np.mean(_compute_margins(records, method) < -LOSS_MARGIN):.1%}"
        for method in records[0]["accuracy"]
    }
    return _format_rows([*rows, {"Family": "Losses"} | losses])


def _compare_unshifted(records: list[Row]) -> Row:
    margins = _compute_margins(records, "default")
    return {
        "Accuracy": _compute_means(records)["default"],
        "Accuracy above the better baseline": float(margins.mean()),
        "The same on the worst task": float(margins.min()),
        "Balanced accuracy above the better baseline": float(
            _compute_margins(records, "default", "balanced_accuracy").mean()
        ),
        "F1 of `shared_classes`": 100 * _compute_family_mean(records, lambda record: record["shared_f1"]),
        "Items flagged unknown": _format_fraction(records, "flagged", 0),
    }


def _compute_measures(records: list[Row]) -> Row:
    accuracy = np.array([record["accuracy"]["default"] for record in records])
    has_warning = np.array([bool(record["warnings"]) for record in records])
    balanced_accuracy = _compute_means(records, measure="balanced_accuracy")
    measures = {
        "Balanced accuracy": balanced_accuracy["default"],
        "The same for trees": balanced_accuracy["trees"],
        "F1 of `shared_classes`": 100 * _compute_family_mean(records, lambda record: record["shared_f1"]),
        "Wrongly listed or omitted classes marked uncertain": _format_fraction(records, "uncertain", 0),
        "Correctly listed classes marked uncertain": _format_fraction(records, "uncertain", 1),
    }
    for method in ("default", "regression"):
        confident_count, error_count = np.sum(
            [record["confident_and_wrong"][method] for record in records], axis=0
        )
        row_count = sum(record["rows"] for record in records)
        measures[f"Labels of {method} with confidence over 0.9"] = f"{confident_count / row_count:.1%}"
        measures[f"Wrong among those of {method}"] = f"{error_count / max(1, confident_count):.1%}"
    for title, mask in {"under 70%": accuracy < 70, "over 90%": accuracy > 90}.items():
        measures[f"Tasks {title} that warn"] = f"{has_warning[mask].sum()}/{mask.sum()}"
    if annotated_records := [record for record in records if "with_annotations" in record]:
        for title, measure, method in (
            ("Half-class tasks", "accuracy", "default"),
            ("The same with 20 labels", "with_annotations", "default"),
            ("Regression with those labels", "with_annotations", "regression"),
        ):
            measures[title] = float(np.mean([record[measure][method] for record in annotated_records]))
    return measures | {"Items flagged when none is unknown": _format_fraction(records, "flagged", 0)}


def _format_fraction(records: list[Row], key: str, index: int) -> str:
    numerator, denominator = np.sum([record[key][index] for record in records], axis=0)
    return f"{numerator / max(1, denominator):.1%}"
