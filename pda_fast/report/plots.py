"""The report's plots, as SVG. Importing and running matplotlib would take a tenth of a run on features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2
import numpy as np

CLASS_COLORS = "#1f77b4 #ff7f0e #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #bcbd22 #17becf".split()  # noqa: SIM905
MAX_LEGEND_CHARACTERS = 30
TSNE_ITERATIONS = 350  # On 340 Office-31 rows, 1,000 iterations take over twice as long and are no better.
CURVE_SIZE = (240, 160)  # Width and height in pixels.
SCATTER_SIZE = (320, 320)


@dataclass(frozen=True)
class FeatureSample:
    """A sample of learned features [n, D] and class names [n], from each domain."""

    source: np.ndarray
    source_classes: np.ndarray
    target: np.ndarray
    target_classes: np.ndarray

    @property
    def classes(self) -> np.ndarray:
        """The class names of the source's rows, and then of the target's."""
        return np.concatenate([self.source_classes, self.target_classes])

    def compute_tsne(self) -> np.ndarray:
        """Returns a t-SNE embedding [rows, 2], in the order of `classes`."""
        from sklearn.manifold import TSNE  # scikit-learn is slow to import.

        features = np.concatenate([self.source, self.target]).astype(np.float32)
        tsne = TSNE(perplexity=min(30, len(features) / 4), max_iter=TSNE_ITERATIONS, random_state=0)
        return tsne.fit_transform(features)

    def group_by_domain(self) -> list[tuple[str, str, np.ndarray]]:
        """Returns the legend entry, the color and the row mask of each group in the plot by domain."""
        is_source = np.arange(len(self.classes)) < len(self.source)
        is_shared = np.isin(self.classes, self.target_classes)
        return [
            ("source, shared class", "#1f77b4", is_source & is_shared),
            ("source, outlier class", "#c0c0c0", ~is_shared),
            ("target", "#d62728", ~is_source),
        ]


def render_curves(steps: Sequence[int], curves: Mapping[str, Sequence[float]]) -> str:
    """Returns an SVG document with a panel for each of `curves`, which have a value for each of `steps`."""
    panels = []
    for title, values in curves.items():
        points = np.column_stack([steps, values])
        points = points[np.isfinite(points).all(1)]
        if len(points):
            bounds = {"low": points.min(0), "high": points.max(0)}
            panels.append({"title": title, "points": _scale_points(points, CURVE_SIZE), **bounds})
    return _render_template("curves.svg", panels=panels, size=CURVE_SIZE)


def render_tsne(sample: FeatureSample) -> str:
    """Returns an SVG document of the t-SNE of `sample`, colored by class and by domain."""
    points = _scale_points(sample.compute_tsne(), SCATTER_SIZE)
    class_groups = [
        (_format_legend(name), CLASS_COLORS[index % len(CLASS_COLORS)], sample.classes == name)
        for index, name in enumerate(dict.fromkeys(sample.classes.tolist()))
    ]
    panels = [class_groups, sample.group_by_domain()]
    return _render_template("tsne.svg", panels=panels, points=points, size=SCATTER_SIZE)


def _scale_points(points: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Maps `points` [n, 2] to pixels, with y pointing down. A constant coordinate is centered."""
    extent = np.ptp(points, axis=0).astype(np.float64)
    centered_points = (points - points.min(0) - extent / 2) / np.where(extent > 0, extent, 1)
    return ((centered_points * [1, -1] + 0.5) * size).round(1)


def _format_legend(name: str) -> str:
    """Truncates `name` and replaces its control characters, which XML forbids, with spaces."""
    return "".join(
        character if character.isprintable() else " " for character in name[:MAX_LEGEND_CHARACTERS]
    )


def _render_template(name: str, **values: object) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("pda_fast.report"), autoescape=True)
    return environment.get_template(name).render(**values)
