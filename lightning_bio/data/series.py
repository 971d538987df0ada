"""`Series`, the DataModule for a table of one or several time series, and their time axis."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.data.base import Splits
from lightning_bio.data.forecasting import Forecasting, gather_windows
from lightning_bio.data.in_memory import PathOrFrame, resolve_column_names
from lightning_bio.data.splitting import ValSplit
from lightning_bio.data.table import Table, as_list
from lightning_bio.data.tables import times
from lightning_bio.data.tables.cells import category_key, class_key
from lightning_bio.data.tables.columns import ColumnKind, Rows, find_columns
from lightning_bio.data.tables.matching import TableEncoding, get_target_columns
from lightning_bio.data.tables.sheet import MAX_CELLS
from lightning_bio.data.tables.targets import check_no_summary_rows, read_numeric_target
from lightning_bio.data.tables.times import SeriesCodes
from lightning_bio.data.targets import to_regression_targets
from lightning_bio.errors import InputError, check_range
from lightning_bio.notices import print_notice, warn_once

_DAY_SECONDS = 86_400
_SERIES_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id|series|ticker|symbol)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class Timeline:
    """One entry for each time step of each series, sorted by series and then by time."""

    rows: NDArray[np.intp]
    """The index of the sheet's row. An empty row, which the sheet omits, repeats the one before."""
    series: SeriesCodes
    steps: NDArray[np.intp]
    """The rank of the time among the distinct times of all series."""
    segments: NDArray[np.intp]
    """Equal for the entries of one series that no gap separates."""
    max_interval: float | None
    """The longest time between two rows of a segment; in seconds, for dates."""

    @property
    def is_observed(self) -> NDArray[np.bool_]:
        """False for the entries of empty rows."""
        return np.diff(self.rows, prepend=-1) != 0


@dataclass(frozen=True)
class Windows:
    """Windows over a table, before their features are encoded."""

    whole: Rows
    """All rows of the table."""
    timeline: Timeline
    ends: Tensor
    """The index in `timeline` of each window's last row."""


class Series(Table, Forecasting):
    """Forecasting of a table's columns from the preceding rows, in which they are features too.

    Args:
        path: The file, or from Python a DataFrame.
        target: The column to forecast, or several.
        window: The number of past rows that a forecast is made from.
        horizon: How many rows past the end of the window to forecast. A list gives one output per
            horizon.
        time: The columns that order the rows. By default they are detected; if there are none, the
            file's order is used.
        series_id: The column, or columns, that identify each series in a table of several. They are
            not features. One network forecasts all series.
        max_gap: How many missing time steps a window may skip between two rows. By default none,
            except for the weekends and holidays of a calendar of working days.
        val_split: A series is validated on its last training windows.
    """

    # Defaults for the instances that earlier releases pickled.
    series_id: Sequence[str | int] = ()
    max_gap: int | None = None

    _reads_durations = False  # in a series, they are the time axis

    def __init__(
        self,
        path: PathOrFrame,
        target: int | str | list[int | str],
        window: int = 12,
        horizon: int | list[int] = 1,
        *,
        time: int | str | list[int | str] | None = None,
        series_id: int | str | list[int | str] | None = None,
        max_gap: int | None = None,
        val_split: ValSplit = "last",
        **kwargs: Any,
    ) -> None:
        source = _convert_pandas_input(path, target)
        if isinstance(source, pd.DataFrame):
            time, series_id = resolve_column_names(source, [time, series_id])
        super().__init__(source, target, val_split=val_split, **kwargs)
        self.set_window(window, horizon)
        check_range("max_gap", max_gap or 0, 0)
        if self.group:
            raise InputError("a Series has no data.group; name the column in --data.series_id")
        self.time = as_list(time)
        self.max_gap = max_gap
        self.series_id = as_list(series_id)
        self.group = as_list(series_id)  # so that Table reads these as text, and excludes them

    def load(self) -> Splits:
        """Read the table, cut it into windows with their targets, and split them by time."""
        table = self._read_table()
        targets = self._resolve_columns(table, self.targets)
        cache_key = self._make_cache_key("timeline")
        timeline = table.get_cached(cache_key, lambda: self._build_timeline(table))
        windows, y = self._build_windows(table, timeline, targets)
        train, test = self.split_test_windows(windows.ends, torch.from_numpy(timeline.steps))
        self._print_order(table, timeline)
        return Splits(
            train_x=replace(windows, ends=windows.ends[train]),
            train_y=y[train],
            test_x=replace(windows, ends=windows.ends[test]),
            test_y=y[test],
            num_classes=y.shape[1],
            class_names=self.get_output_names(targets),
        )

    def learn_encoding(self, train_rows: Tensor) -> TableEncoding:
        """Return the encoding fitted on the rows up to the last window in `train_rows`."""
        windows = self.splits.train_x
        table = windows.whole
        timeline = windows.timeline
        last_step = timeline.steps[windows.ends[train_rows].numpy()].max()
        past_rows = timeline.rows[(timeline.steps <= last_step) & timeline.is_observed]
        return {
            **self._build_encoding(replace(table, rows=past_rows)),
            "time": self._get_time_columns(table),
            "series_id": self._resolve_columns(table, self.series_id),
            "max_interval": timeline.max_interval,
            "window": self.window,
        }

    def encode(self, x: Windows) -> Tensor:  # type: ignore[override]
        """Return the features of the windows `x`, of shape (windows, window, features)."""
        rows = replace(x.whole, rows=x.timeline.rows)
        indices = np.arange(len(rows.rows))
        is_series_start = np.diff(x.timeline.series, prepend=-1) != 0
        # Missing numbers are filled forward, which unlike the mean suits a series that drifts.
        # The filled columns replace those of `Rows.get_numbers` in a copy of the cache.
        cache = dict(rows.converted)
        numeric_names = [column["name"] for column in self.encoding["columns"] if "mean" in column]
        for name in _find_trained_columns(rows, numeric_names):
            values = rows.get_numbers(name)[rows.rows]
            is_source = is_series_start | ~np.isnan(values)
            source_indices = np.maximum.accumulate(np.where(is_source, indices, 0))
            cache[name, False] = np.empty(len(x.whole.rows))
            cache[name, False][rows.rows] = values[source_indices]
        features = super().encode(replace(rows, converted=cache))
        if len(x.ends) * self.window * features.shape[1] > MAX_CELLS:
            raise InputError(
                f"with data.window={self.window}, the windows would hold over {MAX_CELLS:,} values;"
                " set a shorter one"
            )
        return gather_windows(features, x.ends, self.window)

    def extract_targets(self, features: Tensor) -> Tensor:
        values_by_column = {}
        index = 0
        for column in self.encoding["columns"]:
            values_by_column[column["name"]] = features[:, index] + column.get("offset", 0)
            index += len(column["categories"]) if "categories" in column else 1
        targets = get_target_columns(self.encoding)
        return torch.stack([values_by_column[name] for name in targets], 1)

    def read_inputs(self, source: object, input_shape: Sequence[int]) -> tuple[Any, list[Any]]:
        """Return all `Windows` of `source`, even without a target, and their last rows' labels."""
        source = _convert_pandas_input(source, get_target_columns(self.encoding))
        table, labels = super().read_inputs(source, input_shape)
        timeline = self._build_trained_timeline(table, is_file=isinstance(source, str | Path))
        if len(timeline.rows) < self.window:
            raise InputError(f"a forecast needs {self.window} rows, and there are {len(labels)}")
        ends = np.arange(self.window - 1, len(timeline.rows))
        ends = ends[self._is_contiguous(timeline, ends, 0) & timeline.is_observed[ends]]
        series_ends = np.flatnonzero(np.diff(timeline.series, append=-1))
        skipped_ends = np.setdiff1d(series_ends, ends)
        if len(skipped_ends):
            warn_once(
                f"{len(skipped_ends):,} series get no forecast from their last row, such as row"
                f" {labels[timeline.rows[skipped_ends[0]]]}, since they do not end with"
                f" window={self.window} consecutive time steps"
            )
        windows = Windows(table, timeline, torch.from_numpy(ends))
        return windows, [labels[row] for row in timeline.rows[ends]]

    def read_test_samples(self) -> tuple[Any, Tensor]:
        table = super().read_inputs(self.path, ())[0]
        targets = _find_trained_columns(table, get_target_columns(self.encoding))
        timeline = self._build_trained_timeline(table, is_file=True)
        return self._build_windows(table, timeline, targets)

    def mark_scorable_samples(self, x: Windows, is_new: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Restrict `is_new` to the windows of `x` that end at or after every training target."""
        origins, targets = self.get_spans(x.ends, torch.from_numpy(x.timeline.steps)).numpy().T
        return is_new & (origins >= targets[~is_new].max(initial=0))

    def read_test_groups(self) -> None:
        """Return None, since every series is on both sides of a split in time."""

    def _build_timeline(self, table: Rows) -> Timeline:
        """Order the rows of `table` in time, by the rules of `split_version`."""
        time_columns = self._get_time_columns(table)
        series = self._get_series_codes(table)
        if self.split_version == 1:
            return _sort_by_time(table, time_columns, series, None)
        _check_time_columns(table, time_columns)
        if not time_columns:
            _check_untimed_series(table, self._get_unassigned_columns(table), series)
        if not (time_columns or self.series_id):
            return _restore_empty_rows(table)
        max_interval = _compute_max_interval(table, time_columns, series, self.max_gap)
        return _sort_by_time(table, time_columns, series, max_interval)

    def _build_trained_timeline(self, table: Rows, is_file: bool) -> Timeline:
        """Order a new `table` as in training. Its empty rows were dropped only if it `is_file`."""
        time_columns = self._find_trained_time_columns(table)
        id_columns = _find_trained_columns(table, self.encoding.get("series_id", []))
        if is_file and self.split_version > 1 and not (time_columns or id_columns):
            return _restore_empty_rows(table)
        series = _compute_series_codes(table, id_columns)
        return _sort_by_time(table, time_columns, series, self.encoding.get("max_interval"))

    def _print_order(self, table: Rows, timeline: Timeline) -> None:
        """Print how `timeline` orders the rows of `table`, and the number of gaps in time."""
        order = "as in the file, earliest first"
        if time_columns := self._get_time_columns(table):
            extremes = timeline.rows[[timeline.steps.argmin(), timeline.steps.argmax()]]
            cells = table.sheet.frame[time_columns].iloc[extremes].to_numpy(object)
            earliest, latest = (" ".join(map(str, row)) for row in cells)
            order = f"by {' and '.join(map(repr, time_columns))}, from {earliest} to {latest}"
        series_count = timeline.series.max() + 1
        source = self.path.name
        if self.series_id:
            source = f"the {series_count:,} series in {source}"
        print_notice(f"The rows of {source} are ordered {order}.")
        if gap_count := timeline.segments[-1] - timeline.segments[0] + 1 - series_count:
            print_notice(
                f"Windows that span a gap in time are dropped (gaps: {gap_count:,});"
                " --data.max_gap would allow them."
            )

    def _build_windows(
        self, table: Rows, timeline: Timeline, targets: list[str]
    ) -> tuple[Windows, Tensor]:
        """Return the windows that have all `targets`, and their values, sorted by target time."""
        for name in targets:
            check_no_summary_rows(table, name)
        values = np.stack([read_numeric_target(table, name)[timeline.rows] for name in targets], 1)
        values[~timeline.is_observed] = np.nan
        ends, y = (tensor.numpy() for tensor in self.build_window_targets(torch.from_numpy(values)))
        horizon = max(self.horizons)
        valid = np.flatnonzero(self._is_contiguous(timeline, ends, horizon))
        valid = valid[np.argsort(timeline.steps[ends[valid] + horizon], kind="stable")]
        windows = Windows(table, timeline, torch.from_numpy(ends[valid]))
        return windows, to_regression_targets(y[valid], "the target")

    def _is_contiguous(
        self, timeline: Timeline, ends: NDArray[np.intp], horizon: int
    ) -> NDArray[np.bool_]:
        """Return whether each window of `ends` and the next `horizon` rows lie in one segment.

        Raises:
            InputError: If none does.
        """
        segments = timeline.segments
        is_contiguous = segments[ends - self.window + 1] == segments[ends + horizon]
        if not is_contiguous.any():
            raise InputError(
                f"no series has {self.window + horizon:,} consecutive time steps; if its times have"
                " gaps, train with a shorter --data.window or a larger --data.max_gap"
            )
        return is_contiguous

    def _get_series_codes(self, table: Rows) -> SeriesCodes:
        names = self._resolve_columns(table, self.series_id)
        cache_key = self._make_cache_key("series")
        return table.get_cached(cache_key, lambda: _compute_series_codes(table, names))

    def _get_unassigned_columns(self, rows: Rows) -> list[str]:
        """Return the columns of `rows` to which no option gives a role, except perhaps `time`."""
        selectors = [*self.targets, *self.ignore, *self.keep, *self.series_id]
        assigned = self._resolve_columns(rows, selectors)
        return [name for name in rows.column_names if name not in assigned]

    def _get_time_columns(self, rows: Rows) -> list[str]:
        """Return the columns in the option `time`, or else detect them in the sheet of `rows`."""
        if self.split_version == 1 and self.encoding:  # that version detected other columns
            return self._find_trained_time_columns(rows)
        if names := self._resolve_columns(rows, self.time):
            return names
        table = replace(rows, rows=np.arange(len(rows.sheet.frame)))

        def detect_columns() -> list[str]:
            candidates = self._get_unassigned_columns(table)
            return times.detect_time_columns(table, candidates, self._get_series_codes(table))

        return rows.get_cached(self._make_cache_key("time"), detect_columns)

    def _find_trained_time_columns(self, rows: Rows) -> list[str]:
        """Return the trained time columns, or none if `rows` lack one and so count as sorted."""
        trained_names = self.encoding["time"]
        if set(map(class_key, rows.column_names)) >= set(map(class_key, trained_names)):
            return _find_trained_columns(rows, trained_names)
        return []

    def _get_excluded_columns(self, rows: Rows) -> list[str]:
        return [*super()._get_excluded_columns(rows), *self._get_time_columns(rows)]

    def _make_cache_key(self, name: str) -> tuple[str, object]:
        table_key = super()._make_cache_key(name)
        return "", (table_key, "series", self.split_version, self.max_gap, *self.time)

    def _get_column_kinds(self, rows: Rows) -> dict[str, ColumnKind]:
        kinds = dict(super()._get_column_kinds(rows))
        for name in self._resolve_columns(rows, self.targets):
            kinds[name] = "numbers"  # past targets are features
        return {name: kinds[name] for name in rows.column_names if name in kinds}


def _find_trained_columns(rows: Rows, trained_names: list[str]) -> list[str]:
    """Return the name that each of `trained_names` has in the sheet of `rows`."""
    return find_columns(rows.column_names, trained_names, class_key)


def _convert_pandas_input(source: object, target: int | str | Sequence[int | str]) -> Any:
    """Return a pandas object as a DataFrame in which an index of times is named, and so a column.

    Args:
        source: Any input. Other types are returned unchanged.
        target: The name that an unnamed `pandas.Series` takes.
    """
    if isinstance(source, pd.Series):
        name = target if isinstance(target, int | str) else target[0]
        source = source.to_frame(name if source.name is None else source.name)
    if not isinstance(source, pd.DataFrame):
        return source
    names = list(source.index.names)
    for level, name in enumerate(names):
        if name is None and times.has_dates(pd.Series(source.index.get_level_values(level))):
            names[level] = "index time" if "time" in source.columns else "time"
            return source.rename_axis(names)
    return source


def _compute_series_codes(table: Rows, names: Sequence[str]) -> SeriesCodes:
    """Return the index of each row's series, which the columns `names` identify together."""
    codes = np.zeros(len(table.rows), np.intp)
    for name in names:
        column = table.get_categories(name, category_key)
        if "" in column.names:
            row = table.sheet.frame.index[np.argmax(column.codes == column.names.index(""))]
            raise InputError(f"row {row} has no {name!r}, so its series is unknown")
        codes = pd.factorize(codes * len(column.names) + column.codes)[0]
    return codes


def _sort_by_time(
    table: Rows, names: Sequence[str], series: SeriesCodes, max_interval: float | None
) -> Timeline:
    """Return the timeline of the time columns `names`, or of the row order if there are none.

    An interval above `max_interval` starts a new segment, as does each of `series`.
    """
    if names:
        columns = {name: times.read_times(table, name, series) for name in names}
        steps = pd.DataFrame(columns).groupby(list(names)).ngroup().to_numpy()
    else:
        steps = pd.Series(series).groupby(series).cumcount().to_numpy()
    keys = series * len(steps) + steps
    order = np.argsort(keys, kind="stable")
    times.check_unique_times(table, names, order, keys)
    is_start = np.diff(series[order], prepend=-1) != 0
    if names and max_interval is not None:
        intervals = times.compute_intervals(times.combine_times(columns).iloc[order], series[order])
        is_start[~is_start] = intervals > max_interval
    return Timeline(order, series[order], steps[order], is_start.cumsum(), max_interval)


def _compute_max_interval(
    table: Rows, names: Sequence[str], series: SeriesCodes, max_gap: int | None
) -> float | None:
    """Return the longest time between two rows at which at most `max_gap` steps are missing.

    A step is the median interval. By default none may be missing, except that a calendar of working
    days may skip up to a week, for weekends and holidays.
    """
    if not names:
        return None
    combined = times.combine_times({name: times.read_times(table, name, series) for name in names})
    order = np.argsort(combined.to_numpy())
    intervals = times.compute_intervals(combined.iloc[order], series[order])
    if not intervals.any():
        return None
    step = float(np.median(intervals[intervals > 0]))
    # Half a step of tolerance covers months of unequal length, and jitter.
    max_interval = ((max_gap or 0) + 1.5) * step
    is_daily = combined.dtype.kind == "M" and step > _DAY_SECONDS / 2
    if max_gap is None and is_daily and combined.dt.day_of_week.nunique() < 7:
        return max(max_interval, 7.5 * _DAY_SECONDS)
    return max_interval


def _restore_empty_rows(table: Rows) -> Timeline:
    """Return the timeline of a `table` of one series without times. An empty row is a time step."""
    distances = np.diff(table.sheet.frame.index)
    if len(distances) and not table.sheet.is_typed:  # a text file may be double-spaced
        distances //= distances.min()
    rows = np.repeat(table.rows, [*distances, 1])
    zeros = np.zeros_like(rows)
    return Timeline(rows, zeros, np.arange(len(rows)), zeros, None)


def _check_time_columns(table: Rows, names: Sequence[str]) -> None:
    """Raise InputError if one of several time columns `names` may instead identify series.

    Sorting by it would interleave them.
    """
    if len(names) < 2:
        return
    for name in names:
        if not times.is_time_column(table.sheet.frame[name]):
            raise InputError(
                f"data.time lists {name!r}, which is not recognized as a part of the time; if it"
                " identifies a series, name it in --data.series_id, and otherwise rename it, for"
                " instance to 'step'"
            )


def _check_untimed_series(table: Rows, candidates: Sequence[str], series: SeriesCodes) -> None:
    """Raise InputError if one of `candidates` is an undeclared series id, or the time of `series`.

    This is for a `table` in which no time column was named or detected.
    """
    frame = table.sheet.frame
    counters = [name for name in candidates if _has_repeating_steps(frame[name])]
    if series.any():
        for name in counters:
            if _is_step_counter(frame[name], series):
                raise InputError(
                    f"column {name!r} seems to hold the times of the series; name it in"
                    " --data.time, in --data.keep if it is a feature, or in --data.ignore"
                )
        return
    for name in candidates:
        if times.is_time_column(frame[name]):
            continue
        codes, values = table.get_factorized(name)
        if not 1 < len(values) <= len(frame) / 2:
            continue
        is_text = frame[name].dtype.kind == "O"
        is_stacked = is_text and np.count_nonzero(np.diff(codes)) < len(values)
        has_counter = any(_is_step_counter(frame[counter], codes) for counter in counters)
        if _SERIES_ID_NAME.fullmatch(name) or is_stacked or has_counter:
            raise InputError(
                f"column {name!r} seems to identify {len(values):,} series; name it in"
                " --data.series_id, or in --data.keep if it is a feature of one series"
            )


def _has_repeating_steps(column: pd.Series) -> bool:
    """Return whether `column` has numbers that repeat like the times of several series."""
    if column.dtype.kind not in "iuf" or column.is_unique:
        return False
    intervals = np.diff(column.to_numpy(float, na_value=np.nan))
    return bool((intervals >= 0).all() or (intervals <= 0).all()) or _is_regular(intervals)


def _is_step_counter(column: pd.Series, series: SeriesCodes) -> bool:
    """Return whether `column` advances regularly, without repeats, within each of `series`."""
    intervals = times.compute_intervals(column, series)
    return _is_regular(intervals) and not times.has_repeats(column, series)


def _is_regular(intervals: NDArray[np.float64]) -> bool:
    """Return whether most `intervals` have one size, other than zero."""
    median = np.median(intervals) if len(intervals) else 0
    return bool(median and np.isclose(intervals, median, atol=0).mean() > 0.5)
