from xml.etree import ElementTree

import numpy as np

from pda_fast.report.plots import CURVE_SIZE, FeatureSample, render_curves, render_tsne


def find_elements(document, tag):
    return ElementTree.fromstring(document).findall(f".//{{*}}{tag}")


def test_curves_span_their_panel_and_skip_nonfinite_values():
    document = render_curves([10, 20, 30], {"falling": [2.0, np.nan, 1.0], "constant": [1.0, 1.0, 1.0]})
    falling, constant = (
        [tuple(map(float, point.split(","))) for point in line.get("points").split()]
        for line in find_elements(document, "polyline")
    )
    assert falling == [(0, 0), CURVE_SIZE]
    assert {y for _, y in constant} == {CURVE_SIZE[1] / 2}


def test_tsne_draws_each_row_twice_and_keeps_names_as_text():
    features = np.random.default_rng(0).normal(size=(12, 4))
    names = np.array(["<b>&", "bell\x07"] * 3)
    document = render_tsne(FeatureSample(features[:6], names, features[6:], names))
    legend = [text.text for text in find_elements(document, "text")]
    assert legend[:2] == ["<b>&", "bell "]
    assert len(find_elements(document, "circle")) == 2 * len(features) + len(legend)
