"""Charts of one trained network, returned as the contents of their files.

Each takes longer to draw than a small network takes to train, so only `fit`, `validate`, `test`
and a search's winner get them.
"""

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from lightning_bio.outputs import COLOURS

type Array = NDArray[Any]

MAX_CLASSES = 30
"""Beyond this number of classes, a confusion matrix or a legend is illegible."""

_MAX_CLASSES_WITH_ZEROS = 5
_MAX_LABEL_LENGTH = 40
_MAX_LEGEND_ENTRIES = 20
_MAX_PANELS = 6
_MAX_POINTS = 1000
_PANEL_INCHES = 3.6
_LINE_STYLES = ("solid", "dashed", "dotted", "dashdot", (0, (1, 4)))
_MARKERS = "o^sDv"
_STYLE: Any = {
    "legend.frameon": False,
    "savefig.bbox": "tight",
    "savefig.dpi": 120,
    "svg.fonttype": "none",  # text stays text, and the viewer supplies any missing glyph
    "svg.hashsalt": "lightning-bio",  # equal charts give equal files
    "text.parse_math": False,  # a user's labels may contain `$`
    "text.usetex": False,
}


@contextmanager
def _use_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from")
        yield


@_use_style()
def draw_confusion_matrix(counts: Array, class_names: Sequence[str]) -> bytes:
    """Return the (true, predicted) `counts` as SVG.

    A cell's shade is its share of its true class, so that a rare class is visible too.
    """
    class_count = len(class_names)
    labels = [_format_label(name) for name in class_names]
    cell_inches = max(_PANEL_INCHES / class_count, 0.12 + 0.09 * len(str(counts.max())))
    figure, (axes,) = _create_panels(1, cell_inches * class_count)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    edges = np.arange(class_count + 1) - 0.5
    colour_map = LinearSegmentedColormap.from_list("shares", ["white", COLOURS[0]])
    # With vmax above 1, black text is legible on the darkest cell.
    axes.pcolormesh(
        edges, edges, shares, cmap=colour_map, vmin=0, vmax=1.4, edgecolor="0.85", lw=0.5
    )
    for row, column in np.ndindex(class_count, class_count):
        if counts[row, column] or class_count <= _MAX_CLASSES_WITH_ZEROS:
            text = str(counts[row, column])
            axes.text(column, row, text, ha="center", va="center", color="black", in_layout=False)
    is_crowded = 0.1 * max(map(len, labels)) > cell_inches
    axes.set_xticks(range(class_count), labels, rotation=90 if is_crowded else 0)
    axes.set_yticks(range(class_count), labels)
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.invert_yaxis()
    return _render_figure(figure, "svg")


@_use_style()
def draw_roc_curves(curves: Sequence[tuple[str, float, Array, Array]]) -> bytes:
    """Return an SVG of `curves`: class name, AUC, false positive rates and true positive rates."""
    figure, (axes,) = _create_panels(1)
    axes.axline((0, 0), (1, 1), color="grey", linestyle="dashed", linewidth=1)
    styles = itertools.product(_LINE_STYLES, COLOURS)
    lines: list[Artist] = []
    labels = []
    for (name, area, false_rates, true_rates), (style, colour) in zip(curves, styles, strict=False):
        lines += axes.plot(false_rates, true_rates, color=colour, linestyle=style)
        labels.append(f"{_format_label(name)} (AUC {area:.3f})")
    axes.set(xlabel="false positive rate (1 − specificity)", xlim=(-0.02, 1.02))
    axes.set(ylabel="true positive rate (sensitivity)", ylim=(-0.02, 1.02))
    _add_legend(axes, lines, labels)
    return _render_figure(figure, "svg")


@_use_style()
def draw_predicted_against_true(
    true: Array, predicted: Array, target_names: Sequence[str]
) -> bytes:
    """Return an SVG with a panel for each target. Both arrays are (samples, targets)."""
    figure, panels = _create_panels(min(len(target_names), _MAX_PANELS))
    stride = math.ceil(len(true) / _MAX_POINTS)
    for index, axes in enumerate(panels):
        x = true[::stride, index]
        y = predicted[::stride, index]
        axes.plot(x, y, ".", color=COLOURS[0], alpha=0.6, markeredgewidth=0)
        limits = (*axes.get_xlim(), *axes.get_ylim())
        span = (min(limits), max(limits))
        axes.plot(span, span, color="grey", linestyle="dashed", linewidth=1)
        axes.set(xlim=span, ylim=span, xlabel="true", ylabel="predicted")
        axes.set_title(_format_label(target_names[index]), fontsize="medium")
    return _render_figure(figure, "svg")


@_use_style()
def draw_regions(
    regions: Mapping[str, Array],
    bounds: tuple[Array, Array],
    x: Array,
    labels: Array,
    feature_names: Sequence[str],
    class_names: Sequence[str],
) -> bytes:
    """Return a PNG of `regions` in the plane of two features, with the samples `x` on top.

    Args:
        regions: Boolean masks by name, each (second feature, first feature), in ascending order.
        bounds: The lowest and the highest value of the two features in those masks.
        labels: The class index of each sample. Colours are for regions, so classes get markers.
    """
    figure, (axes,) = _create_panels(1)
    handles: list[Artist] = []
    for index in range(len(class_names)):
        points = x[:_MAX_POINTS][labels[:_MAX_POINTS] == index]
        marker = _MARKERS[index // 2 % len(_MARKERS)]
        fill = "black" if index % 2 else "white"
        handles += axes.plot(*points.T, marker, markersize=4, mfc=fill, mec="black", mew=0.7)
    shape = next(iter(regions.values())).shape if regions else (1, 1)
    image = np.ones((*shape, 3))
    for mask, colour in zip(regions.values(), itertools.cycle(COLOURS[:-1]), strict=False):
        tint = 0.55 + 0.45 * np.array(to_rgb(colour))
        image[mask] *= tint  # overlapping regions are darker
        handles.append(Patch(color=tuple(tint)))
    low, high = bounds
    axes.imshow(image, origin="lower", aspect="auto", extent=(low[0], high[0], low[1], high[1]))
    axes.set(xlabel=_format_label(feature_names[0]), ylabel=_format_label(feature_names[1]))
    names = [*(f"class {name}" for name in class_names), *regions][:_MAX_LEGEND_ENTRIES]
    _add_legend(axes, handles[: len(names)], [_format_label(name) for name in names])
    return _render_figure(figure, "png")


def _create_panels(count: int, side_inches: float = _PANEL_INCHES) -> tuple[Figure, list[Axes]]:
    """Create a row of square panels. Saving enlarges the figure to include their labels."""
    gap = 0.3  # in panel widths
    figure = Figure((side_inches * (count + gap * (count - 1)), side_inches))
    figure.set_layout_engine("none")
    margins = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": gap}
    return figure, list(figure.subplots(1, count, squeeze=False, gridspec_kw=margins)[0])


def _add_legend(axes: Axes, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0)


def _format_label(name: str) -> str:
    """Return `name` without control characters, which XML forbids, and shortened in its middle."""
    label = "".join(filter(str.isprintable, name))
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    half_length = _MAX_LABEL_LENGTH // 2
    return f"{label[: half_length - 1]}…{label[-half_length:]}"


def _render_figure(figure: Figure, file_format: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=file_format, metadata={"Date": None})
    return file.getvalue()
