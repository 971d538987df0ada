"""The figures of reports. Each is one panel, which fits a phone's screen or a paper's column.

Margins are computed from the sizes of the labels. Matplotlib's layout engines would find them by
drawing the figure several times, which takes most of a small job's report.
"""

import base64
import io
import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from cycler import cycler
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.container import Container
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from lightning_bio.analysis.formatting import OptionValue, is_number
from lightning_bio.analysis.statistics import PairResult
from lightning_bio.outputs import COLOURS

MAX_LINES = len(COLOURS)
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.titley": 1.0,  # an automatic position measures both axes at each draw
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 10,
    "legend.frameon": False,
    "text.parse_math": False,  # a user's names may contain dollar signs
    "savefig.dpi": 200,
    "svg.fonttype": "none",  # text stays text, and needs no outline of each glyph
    "pdf.fonttype": 42,  # journals reject the default, Type 3 fonts
}
# Lengths are in inches.
_WIDTH = 4.4
_HEIGHT = 2.9
_LINE_HEIGHT = 0.17
_LEGEND_ROW_HEIGHT = 0.21
_PADDING = 0.06
_TICK_LENGTH = 0.1
_RIGHT_MARGIN = 0.25
_CHARACTERS_PER_LINE = 44
_MARKERS = "osD^v<>PX*ph"
_VERDICT_STYLES = {
    "better": (COLOURS[2], "^"),
    "worse": (COLOURS[5], "v"),
    "equivalent": (COLOURS[0], "s"),
}

Curve = Mapping[int, float]
"""A metric's values by epoch."""
ScorePoint = tuple[OptionValue, float, float]
"""A value of an option, with the mean and the standard deviation of its scores."""


class NotebookFigure(Figure):
    """A figure that a notebook displays, although it is not registered with pyplot."""

    def _repr_html_(self) -> str:
        return f'<img src="{encode_data_url(self)}">'

    def _repr_png_(self) -> bytes:
        return save_figure(self, "png")


def use_style() -> AbstractContextManager[None]:
    """Return a context in which new figures get the style of reports."""
    return matplotlib.rc_context(_STYLE)


def save_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as a file in `file_format`, such as "png"."""
    file = io.BytesIO()
    with use_style():
        figure.savefig(file, format=file_format)
    return file.getvalue()


def encode_data_url(figure: Figure) -> str:
    """Return `figure` as the `src` of an image in a self-contained page."""
    return f"data:image/svg+xml;base64,{base64.b64encode(save_figure(figure, 'svg')).decode()}"


def plot_curves(groups: Mapping[str, Sequence[Curve]], metric: str, title: str = "") -> Figure:
    """Plot `metric` by epoch, with a colour for each of `groups` and a line for each run.

    Runs are not averaged, since they stop at different epochs.
    """
    axes = _create_axes("epoch", metric, title)
    legend: dict[str, Artist] = {}
    for colour, (name, curves) in zip(COLOURS, groups.items(), strict=False):
        # One artist draws all runs, and NaN separates them.
        epochs = [epoch for curve in curves for epoch in (*curve, math.nan)]
        values = [value for curve in curves for value in (*curve.values(), math.nan)]
        marker = "." if any(len(curve) < 12 for curve in curves) else ""
        (legend[name],) = axes.plot(epochs, values, c=colour, lw=1.1, alpha=0.8, marker=marker)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    values = [value for curves in groups.values() for curve in curves for value in curve.values()]
    if "loss" in metric and _has_min_ratio(values, 100):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.minorticks_off()
    return _apply_layout(axes, legend)


def plot_means(
    lines: Mapping[str, Sequence[ScorePoint]], option: str, metric: str, title: str = ""
) -> Figure:
    """Plot `metric` against the values of `option`, with error bars, for each of `lines`."""
    levels = list(dict.fromkeys(point[0] for points in lines.values() for point in points))
    if all(re.fullmatch(r"\[\d+\]", str(level)) for level in levels):  # widths of one layer
        numeric_lines = {
            name: [(int(str(value)[1:-1]), mean, deviation) for value, mean, deviation in points]
            for name, points in lines.items()
        }
        return plot_means(numeric_lines, option, metric, title)
    axes = _create_axes(option, metric, title)
    is_numeric = _configure_x_axis(axes, levels)
    legend: dict[str, Container] = {}
    for index, (name, points) in enumerate(lines.items()):
        values, means, deviations = zip(*(sorted(points) if is_numeric else points), strict=True)
        style = _MARKERS[index % len(_MARKERS)]
        if is_numeric:
            positions = list(values)
            style += "-" if index < MAX_LINES else "--"
        else:
            offset = 0.3 * ((index + 0.5) / len(lines) - 0.5)
            positions = [levels.index(value) + offset for value in values]
        legend[name] = axes.errorbar(positions, means, deviations, fmt=style, ms=4, capsize=2)
    return _apply_layout(axes, legend)


def plot_scatter(
    points: Sequence[tuple[OptionValue, float]], option: str, metric: str, is_log: bool | None
) -> Figure:
    """Plot `points` of an `option`'s value and a score. `is_log=None` infers the scale."""
    axes = _create_axes(option, metric)
    levels = list(dict.fromkeys(value for value, _ in points))
    is_numeric = _configure_x_axis(axes, levels, is_log)
    positions = [value if is_numeric else levels.index(value) for value, _ in points]
    axes.plot(positions, [score for _, score in points], "o", ms=4, alpha=0.45, mew=0)
    return _apply_layout(axes)


def plot_generations(
    values: Mapping[int, Sequence[float]], label: str, best_values: Sequence[float] = ()
) -> Figure:
    """Plot the trials' `values` by generation, and a line through any `best_values`."""
    axes = _create_axes("generation", label)
    generations = [generation for generation, trials in values.items() for _ in trials]
    (dots,) = axes.plot(generations, np.hstack(list(values.values())), "o", ms=4, alpha=0.35, mew=0)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    if not best_values:
        return _apply_layout(axes)
    (line,) = axes.plot(list(values), best_values, ".-", color=COLOURS[5])
    return _apply_layout(axes, {"a trial": dots, "best so far": line})


def plot_bars(values: Mapping[str, float], label: str) -> Figure:
    """Plot a horizontal bar for each of `values`."""
    axes = _create_row_axes(values, label)
    axes.barh(range(len(values)), list(values.values()))
    return _apply_layout(axes)


def plot_by_neuron(layers: Sequence[Sequence[float]], x_label: str, y_label: str) -> Figure:
    """Plot a value for each neuron, with the `layers` side by side."""
    axes = _create_axes(x_label, y_label)
    legend: dict[str, Artist] = {}
    start = 0
    for number, layer in enumerate(layers, 1):
        edges = range(start, start + len(layer) + 1)
        legend[f"layer {number}"] = axes.stairs(layer, edges, fill=True)
        start += len(layer)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    return _apply_layout(axes, legend)


def plot_fractions_by_neuron(table: pd.DataFrame, label: str, title: str) -> Figure:
    """Plot `table`, which has a column for each neuron and values from 0 to 1, as a heat map."""
    axes = _create_axes("neuron", str(table.index.name), title)
    image = axes.imshow(table, vmin=0, aspect="auto", interpolation="nearest")
    if len(table) <= 20:
        axes.set_yticks(range(len(table)), [_wrap_text(str(name), 16) for name in table.index])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure = _get_figure(axes)
    figure.set_layout_engine("constrained")  # for the colour bar
    figure.colorbar(image, label=label)
    return figure


def plot_differences(results: Sequence[PairResult], names: Iterable[str], label: str) -> Figure:
    """Plot the difference, interval, margin and verdict of each of `results`, in a named row."""
    axes = _create_row_axes(names, label)
    axes.axvline(0, color="black", linewidth=0.8)
    legend: dict[str, Artist] = {}
    margins = np.nan_to_num([result.margin for result in results])
    if margins.any():
        edges = np.arange(len(results) + 1) - 0.5
        legend["margin of equivalence"] = axes.stairs(
            margins, edges, baseline=-margins, orientation="horizontal", fill=True, color="0.9"
        )
        axes.use_sticky_edges = False
    for verdict in dict.fromkeys(result.verdict for result in results):
        colour, marker = _VERDICT_STYLES.get(verdict, ("0.35", "o"))
        rows = {index: result for index, result in enumerate(results) if result.verdict == verdict}
        # One artist draws all intervals, and NaN separates them.
        bounds = np.ravel([(result.low, result.high, math.nan) for result in rows.values()])
        axes.plot(bounds, np.repeat(list(rows), 3), color=colour)
        differences = [result.difference for result in rows.values()]
        (legend[verdict],) = axes.plot(differences, list(rows), marker, color=colour)
    return _apply_layout(axes, legend)


def _create_axes(x_label: str, y_label: str, title: str = "") -> Axes:
    axes = NotebookFigure((_WIDTH, _HEIGHT)).add_subplot()
    axes.set_xlabel(_wrap_text(x_label))
    axes.set_ylabel(_wrap_text(y_label, 30))
    axes.set_title(_wrap_text(title))
    # The default number of ticks depends on the size of the axes, which depends on their labels.
    axes.locator_params("y", nbins=5)
    return axes


def _create_row_axes(names: Iterable[str], label: str) -> Axes:
    """Return axes with a row for each of `names`, from the top down."""
    labels = [_wrap_text(name, _CHARACTERS_PER_LINE // 2) for name in names]
    row_height = 0.12 + _LINE_HEIGHT * max(map(_count_lines, labels))
    axes = _create_axes("", "")
    _get_figure(axes).set_figheight(0.8 + len(labels) * row_height)
    axes.set_xlabel(_wrap_text(label, 30))
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.locator_params("x", nbins=4)
    return axes


def _configure_x_axis(
    axes: Axes, levels: Sequence[OptionValue], is_log: bool | None = None
) -> bool:
    """Set the scale and ticks of the x axis for `levels`, and return whether all are numbers.

    If they are not, they label the positions 0, 1 and so on. `is_log=None` infers the scale.
    """
    numbers = [level for level in levels if is_number(level)]
    if len(numbers) < len(levels):
        width = _CHARACTERS_PER_LINE // len(levels) - 1
        labels = [_wrap_text(str(level), max(width, 14)) for level in levels]
        is_crowded = any(len(line) > width for label in labels for line in label.splitlines())
        axes.set_xticks(range(len(levels)), labels, rotation=90 if is_crowded else 0)
        axes.set_xlim(-0.5, len(levels) - 0.5)
        return False
    if is_log or (is_log is None and _has_min_ratio(numbers, 10) and _is_geometric(numbers)):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params("x", which="minor", labelbottom=not _has_min_ratio(numbers, 10))
        if is_log is None and len(numbers) <= 5:
            axes.set_xticks(numbers)
    else:
        is_integer = all(type(number) is int for number in numbers)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=is_integer))
    return True


def _has_min_ratio(values: Sequence[float], ratio: float) -> bool:
    """Return whether `values` are positive and span a factor of at least `ratio`."""
    return bool(values) and 0 < min(values) * ratio <= max(values)


def _is_geometric(levels: Sequence[float]) -> bool:
    """Return whether `levels` are more evenly spaced on a logarithmic axis than on a linear one."""
    log_steps = np.diff(np.sort(np.log(levels)))
    steps = np.diff(np.sort(levels))
    return bool(log_steps.std() / log_steps.mean() <= steps.std() / steps.mean())


def _apply_layout(axes: Axes, legend: Mapping[str, Artist | Container] | None = None) -> Figure:
    """Add `legend` below `axes`, which keep their size, and fit the margins to the labels."""
    figure = _get_figure(axes)
    legend_height = _add_legend(figure, legend or {})
    height = figure.get_figheight() + legend_height
    figure.set_figheight(height)

    y_ticks_width = _TICK_LENGTH + max(map(_measure_width, _format_ticks(axes.yaxis)), default=0)
    x_ticks = _format_ticks(axes.xaxis)
    if axes.xaxis.majorTicks[0].label1.get_rotation():
        x_ticks_height = _TICK_LENGTH + max(map(_measure_width, x_ticks), default=0)
    else:
        x_ticks_height = _TICK_LENGTH + _LINE_HEIGHT * max(map(_count_lines, x_ticks), default=0)
    header_line_count = _count_lines(axes.get_title())
    if axes.yaxis.get_major_formatter().get_offset():  # such as 1e6, above the axis
        header_line_count = max(header_line_count, 1)

    left = 2 * _PADDING + _LINE_HEIGHT * _count_lines(axes.get_ylabel()) + y_ticks_width
    x_label_height = _LINE_HEIGHT * _count_lines(axes.get_xlabel())
    bottom = 2 * _PADDING + legend_height + x_label_height + x_ticks_height
    top = 2 * _PADDING + _LINE_HEIGHT * header_line_count
    axes_width = _WIDTH - left - _RIGHT_MARGIN
    axes_height = height - bottom - top
    axes.set_position((left / _WIDTH, bottom / height, axes_width / _WIDTH, axes_height / height))
    axes.xaxis.set_label_coords(0.5, -(x_ticks_height + _PADDING / 2) / axes_height)
    axes.yaxis.set_label_coords(-(y_ticks_width + _PADDING) / axes_width, 0.5)
    return figure


def _add_legend(figure: Figure, legend: Mapping[str, Artist | Container]) -> float:
    """Add the entries of `legend` that have a name, and return the height that they need."""
    entries = {_wrap_text(name): artist for name, artist in legend.items() if name}
    if not entries:
        return 0
    column_count = _CHARACTERS_PER_LINE // (max(map(len, entries)) + 5)
    column_count = max(min(column_count, len(entries)), 1)
    # Matplotlib omits a label that starts with an underscore, so names are set afterwards.
    placeholders = ["name"] * len(entries)
    handles: list[Any] = list(entries.values())  # Matplotlib's stubs omit containers
    box = figure.legend(handles, placeholders, loc="lower center", ncols=column_count)
    for text, name in zip(box.texts, entries, strict=True):
        text.set_text(name)
    row_count = math.ceil(sum(map(_count_lines, entries)) / column_count)
    return _LEGEND_ROW_HEIGHT * (row_count + 0.5)


def _format_ticks(axis: Axis) -> list[str]:
    """Return the labels of the visible major ticks of `axis`, without creating their artists."""
    low, high = sorted(axis.get_view_interval())
    positions = list(axis.get_majorticklocs())
    labels = axis.get_major_formatter().format_ticks(positions)
    return [
        label for label, position in zip(labels, positions, strict=True) if low <= position <= high
    ]


def _measure_width(text: str) -> float:
    """Return the width of the longest line of `text`, in inches."""
    font = FontProperties()
    widths = (
        text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]
        for line in text.splitlines()
    )
    return max(widths, default=0) / 72


def _count_lines(text: str) -> int:
    return len(text.splitlines())


def _get_figure(axes: Axes) -> Figure:
    figure = axes.get_figure(root=True)
    assert isinstance(figure, Figure)
    return figure


def _wrap_text(text: str, width: int = _CHARACTERS_PER_LINE) -> str:
    return textwrap.fill(text, width, max_lines=6, placeholder="…")
