"""The PNG figures of a study. Uses no pyplot, so it needs no display and keeps no global state."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from pda_fast.report.plots import FeatureSample

# Otherwise matplotlib typesets a class name with two dollar signs as a formula.
disable_math_text = matplotlib.rc_context({"text.parse_math": False})


@disable_math_text
def draw_curves(
    path: Path,
    title: str,
    axis_labels: tuple[str, str],
    curves: Mapping[str, tuple[Sequence[int], np.ndarray]],
) -> None:
    """Writes a plot of `curves` to `path`.

    Each curve is x and y [len(x), seeds]. The line is the mean over seeds, and the band their range.
    """
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, (x, y) in curves.items():
        (line,) = axes.plot(x, y.mean(1), marker=".", label=name)
        axes.fill_between(x, y.min(1), y.max(1), color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(title=title, xlabel=axis_labels[0], ylabel=axis_labels[1])
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


@disable_math_text
def draw_tsne(path: Path, title: str, samples: Mapping[str, FeatureSample]) -> None:
    """Writes a PNG to `path`: a column for each of `samples`, colored by class above and by domain below."""
    figure = Figure(figsize=(max(2.8 * len(samples), 4.5) + 2.4, 6), layout="constrained")
    figure.suptitle(title)
    columns = figure.subplots(2, len(samples), squeeze=False, subplot_kw={"xticks": [], "yticks": []}).T
    for (name, sample), (class_axes, domain_axes) in zip(samples.items(), columns, strict=True):
        points = sample.compute_tsne()
        classes = sample.classes
        class_axes.set_title(name)
        for label in dict.fromkeys(classes):
            # matplotlib omits legend labels that start with an underscore, hence the space.
            class_axes.scatter(*points[classes == label].T, s=7, label=f" {label:.30}")
        for label, color, rows in sample.group_by_domain():
            domain_axes.scatter(*points[rows].T, s=7, label=label, color=color)
    for axes in columns[-1]:
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=2)
    figure.savefig(path, dpi=90)
