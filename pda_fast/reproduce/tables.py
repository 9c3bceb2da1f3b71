"""A table of accuracies, with the published values for comparison."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ResultsTable:
    """Accuracies in percent."""

    tasks: Sequence[str]
    measured: Mapping[str, np.ndarray]  # method → [tasks, seeds]
    published: Mapping[str, Mapping[str, np.ndarray]]  # paper → method → [tasks]

    def to_markdown(self) -> str:
        """Returns a Markdown table with one row per method."""
        lines = [["Method", *self.tasks, "Mean", *self.published]]
        lines.append(["---"] + ["--:"] * (len(lines[0]) - 1))
        for method, accuracies in self.measured.items():
            cells = [
                " ± ".join(filter(None, _format_statistics(seed_accuracies, 1)))
                for seed_accuracies in _append_mean(accuracies)
            ]
            published_values = [
                f"{paper[method].mean():.1f}" if method in paper else "" for paper in self.published.values()
            ]
            lines.append([f"`{method}`", *cells, *published_values])
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def iter_csv_rows(self) -> Iterator[Sequence[str]]:
        """Yields a header, and one row per method and task."""
        yield "method", "task", "mean", "deviation", "seeds", *self.published
        for method, accuracies in self.measured.items():
            published_values = [
                _append_mean(paper[method]) if method in paper else None for paper in self.published.values()
            ]
            for column, (task, seed_accuracies) in enumerate(
                zip([*self.tasks, "Mean"], _append_mean(accuracies), strict=True)
            ):
                values = ("" if paper is None else f"{paper[column]:.2f}" for paper in published_values)
                yield (
                    method,
                    task.replace("→", "-"),
                    *_format_statistics(seed_accuracies, 2),
                    str(len(seed_accuracies)),
                    *values,
                )


def _append_mean(by_task: np.ndarray) -> np.ndarray:
    return np.concatenate([by_task, by_task.mean(0, keepdims=True)])


def _format_statistics(seeds: np.ndarray, decimals: int) -> tuple[str, str]:
    """Returns the mean, and the sample standard deviation if there is more than one seed."""
    return f"{seeds.mean():.{decimals}f}", f"{seeds.std(ddof=1):.{decimals}f}" if len(seeds) > 1 else ""
