"""The layout of the figures in reports."""

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg

from lightning_bio.analysis import figures
from lightning_bio.analysis.statistics import PairResult

LONG_NAME = "WideModel(hidden=[128,128], activation=relu, norm=layer, dropout=0.5)"
RESULT = PairResult(10, 0.02, -0.01, 0.05, margin=0.01)
PLOTS = {
    "large values": lambda: figures.plot_curves({"a": [{0: 2e7, 1: 1e7}]}, "val/rmse"),
    "log scale": lambda: figures.plot_curves({LONG_NAME: [{0: 2, 9: 1e-4}]}, "loss", LONG_NAME),
    "rotated labels": lambda: figures.plot_means(
        {"a": [(f"{index} {LONG_NAME}", 0.5, 0.1) for index in range(5)]}, "model", "accuracy"
    ),
    "rows": lambda: figures.plot_differences([RESULT] * 2, [LONG_NAME, "MLP"], LONG_NAME),
}


@pytest.mark.parametrize("name", PLOTS)
def test_labels_and_legend_fit_without_overlap(name):
    with figures.use_style():
        figure = PLOTS[name]()
        FigureCanvasAgg(figure).draw()
    axes_box = figure.axes[0].get_tightbbox()
    legend_box = figure.legends[0].get_window_extent()
    for box in (axes_box, legend_box):
        assert figure.bbox.contains(*box.p0)
        assert figure.bbox.contains(*box.p1)
    assert legend_box.y1 <= axes_box.y0
    assert figure.axes[0].bbox.height >= figure.dpi


def test_legend_keeps_name_with_leading_underscore():
    points = [(0, 0.5, 0.1), (1, 0.6, 0.1)]
    line_figure = figures.plot_means({"_ablation": points, "MLP": points}, "noise", "accuracy")
    curve_figure = figures.plot_curves({"_ablation": [{0: 1.0}], "MLP": [{0: 2.0}]}, "loss")
    for figure in (line_figure, curve_figure):
        assert [text.get_text() for text in figure.legends[0].texts] == ["_ablation", "MLP"]
