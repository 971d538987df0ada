"""Detecting and parsing the columns of a table that hold times."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_bio.data.tables.columns import Rows
from lightning_bio.errors import InputError

SeriesCodes = NDArray[np.intp]
"""The index of each row's series."""

_TIME_NAME = re.compile(
    r"(?i)t|ts|ds|year|step|period|unix|epoch|(.*[ _.-])?(date|time)(time|stamp)?([ _.(\[-].*)?"
)
_UNIT_NAME = re.compile(
    r"(?i)(.*[ _.-])?(year|yr|season|quarter|qtr|month|mnth|week|weekday|day|hour|hr|minute|second"
    r"|period|step|cycle)s?([ _.(\[-].*)?"
)
_CALENDAR_UNITS = "year", "month", "day", "hour", "minute"
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE_PREFIX = re.compile(
    r"(?i)\s*(\d{1,4}([-/.])\d\d?\2\d|\d{4}[-/]\d|\d\d?[-/]\d{4}|\d{4}-?Q[1-4]"
    rf"|(\w+,? )?(\d+[ ./-]+)?({_MONTH})[a-z]*[ .,/-]+\d)"
)
# Without a four-digit year, pandas infers no format, and would parse each cell independently.
_SHORT_DATE_FORMATS = "%d %m %y", "%m %d %y", "%y %m %d", "%d %b %y", "%b %d %y", "%b %y", "%B %y"
_CLOCK_SUFFIXES = "", " %H %M", " %H %M %S", " %I %M %p"
_YEARLESS_FORMATS = "%b", "%B", "%H %M", "%H %M %S"
_SHORT_FORMATS = (
    *(date + clock for date in _SHORT_DATE_FORMATS for clock in _CLOCK_SUFFIXES),
    *_YEARLESS_FORMATS,
)
# Periods that pandas does not parse. Each has a `year`, and a `week` or a key of `_PERIOD_MONTHS`.
_PERIOD_PATTERNS = (
    r"(?P<year>\d{4})[ /:_-]*Q(?P<quarter>[1-4])",
    r"Q(?P<quarter>[1-4])[ /:_-]*(?P<year>\d{4})",
    r"(?P<year>\d{4})[ /:_-]*[HS](?P<half>[12])",
    r"(?P<year>\d{4})[ /:_-]*M(?P<month>\d\d?)",
    r"(?P<year>\d{4})[ /:_-]*W(?P<week>\d\d?)",
    r"(?P<year>\d{4})[年년] ?(?P<month>\d\d?)[月월] ?(?:(?P<day>\d\d?)[日일])?",
)
_PERIOD_MONTHS = {"month": 1, "quarter": 3, "half": 6}
# Formats of dates that are written as one integer, with the factor by which each shifts the year.
_INTEGER_DATE_SCALES = {
    "%Y%m": 1e2,
    "%Y%m%d": 1e4,
    "%Y%m%d%H": 1e6,
    "%Y%m%d%H%M": 1e8,
    "%Y%m%d%H%M%S": 1e10,
}
_YEAR = r"(?<!\d)([12]\d{3})(?!\d)"
_IGNORE_REMEDY = "or name the column in --data.ignore to keep the rows in the file's order"
_SERIES_REMEDY = "if the table holds several series, name their identifier in --data.series_id"


def detect_time_columns(table: Rows, candidates: Sequence[str], series: SeriesCodes) -> list[str]:
    """Return those of `candidates` that hold the time, or none if the file's order is to be used.

    A column that is not monotonic in each of `series` is selected only if it certainly holds dates.

    Raises:
        InputError: If a column suggests that the rows are out of order, but cannot sort them.
    """
    frame = table.sheet.frame
    numeric_columns = {name.lower(): name for name in candidates if frame[name].dtype.kind in "iuf"}
    date_columns = [name for name in candidates if has_dates(frame[name])]
    if not date_columns and {"year", "month"} <= numeric_columns.keys():
        return [numeric_columns[unit] for unit in _CALENDAR_UNITS if unit in numeric_columns]

    time_columns = [*date_columns, *filter(_TIME_NAME.fullmatch, numeric_columns.values())]
    usable_columns = [
        name
        for name in time_columns
        if any(_is_monotonic(times, series) for times in _list_interpretations(table, name))
    ]
    usable_columns += [name for name in date_columns if _has_four_digit_year(frame[name])]
    if usable_columns:
        name = usable_columns[0]
        # Years that repeat, as beside the names of months, only confirm the file's order.
        is_repeated_year = name == numeric_columns.get("year") and has_repeats(frame[name], series)
        if is_repeated_year and (compute_intervals(frame[name], series) >= 0).all():
            return []
        return [name]
    if time_columns:
        raise InputError(
            f"column {time_columns[0]!r} seems to hold times, but they are not in order; name it in"
            " --data.time to sort by it, in --data.keep if it is a feature, or in --data.ignore;"
            f" {_SERIES_REMEDY}"
        )

    for name in filter(_UNIT_NAME.fullmatch, numeric_columns.values()):
        if _is_monotonic(frame[name], series) and not has_repeats(frame[name], series):
            return [name]
    for name in candidates:
        _check_no_descending_years(frame[name], series)
        _check_no_descending_integers(frame[name], series)
    return []


def is_time_column(column: pd.Series) -> bool:
    """Return whether `column` is named like a time or its unit, or holds dates or times of day."""
    name = str(column.name)
    is_clock = re.match(r"\d\d?:\d\d", _get_first_text(column))
    has_time_name = _TIME_NAME.fullmatch(name) or _UNIT_NAME.fullmatch(name)
    return bool(has_time_name or is_clock or has_dates(column))


def has_dates(column: pd.Series) -> bool:
    """Return whether `column` has a datetime or period dtype, or begins with a date or a period."""
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    return bool(_DATE_PREFIX.match(_get_first_text(column)) or _find_period_pattern(column))


def read_times(table: Rows, name: str, series: SeriesCodes) -> pd.Series:
    """Return the column `name` as datetimes or numbers, with a default index.

    Among several date formats, those under which each of `series` is monotonic are preferred.

    Raises:
        InputError: If no format parses all cells, or the order depends on the format.
    """
    column = table.sheet.frame[name]
    interpretations = _list_interpretations(table, name)
    complete = [times for times in interpretations if times.notna().all()]
    if not complete:
        index = max((int(times.isna().to_numpy().argmax()) for times in interpretations), default=0)
        raise InputError(
            f"column {name!r} has {str(column.iloc[index])!r} in row {column.index[index]}, which"
            f" cannot be parsed as a time; write times as 2024-12-31 23:59, {_IGNORE_REMEDY}"
        )
    candidates = [times for times in complete if _is_monotonic(times, series)] or complete
    ranks = [np.unique(times.to_numpy(), return_inverse=True)[1] for times in candidates]
    if not all(np.array_equal(ranks[0], other_ranks) for other_ranks in ranks[1:]):
        raise InputError(
            f"the dates in column {name!r} have an ambiguous format; write them as 2024-12-31,"
            f" {_IGNORE_REMEDY}"
        )
    # Months that are mistaken for days keep their order, but jump at the end of each year.
    smoothest = min(candidates, key=lambda times: times.sort_values().diff().max())
    return smoothest.reset_index(drop=True)


def combine_times(columns: Mapping[str, pd.Series]) -> pd.Series:
    """Return one datetime or number for each row, from `columns` as `read_times` returns them.

    The first column is refined by those others that hold a part of the date, or the time of day.
    """
    parts = {name.lower(): times for name, times in columns.items() if times.dtype.kind == "f"}
    combined, *other_columns = columns.values()
    if {"year", "month"} <= parts.keys():
        fields = {"day": 1} | {unit: parts[unit] for unit in _CALENDAR_UNITS if unit in parts}
        dates = pd.to_datetime(pd.DataFrame(fields), errors="coerce")
        return dates if dates.notna().all() else combined
    combined = _parse_integer_dates(combined)
    if combined.dtype.kind != "M":
        return combined
    for unit in parts.keys() & {"hour", "minute"}:
        combined = combined + parts[unit] * pd.Timedelta(f"1 {unit}")
    for times in other_columns:
        if times.dtype.kind == "M":
            combined = combined + (times - times.dt.normalize())
    return combined


def check_unique_times(
    table: Rows, names: Sequence[str], order: NDArray[np.intp], keys: NDArray[np.intp]
) -> None:
    """Raise InputError if two rows that are adjacent in `order` have equal `keys`."""
    is_repeat = np.diff(keys[order]) == 0
    if is_repeat.any():
        first_row, second_row = table.sheet.frame.index[order[is_repeat.argmax() :][:2]]
        raise InputError(
            f"rows {first_row} and {second_row} have the same {' and '.join(map(repr, names))}, but"
            f" a series has one row for each time; {_SERIES_REMEDY}; if another column holds a"
            " finer unit, such as the hour, list both in --data.time"
        )


def compute_intervals(times: pd.Series, series: SeriesCodes) -> NDArray[np.float64]:
    """Return the differences between the consecutive `times` of each of `series`, in row order.

    Those between datetimes are in seconds.
    """
    is_datetime = times.dtype.kind == "M"
    order = np.argsort(series, kind="stable")
    values = times.to_numpy() if is_datetime else times.to_numpy(float, na_value=np.nan)
    intervals = np.diff(values[order])[np.diff(series[order]) == 0]
    return intervals / np.timedelta64(1, "s") if is_datetime else intervals


def has_repeats(times: pd.Series, series: SeriesCodes) -> bool:
    """Return whether any of `series` has one of the `times` twice."""
    return bool(pd.DataFrame({"time": times, "series": series}).duplicated().any())


def _is_monotonic(times: pd.Series, series: SeriesCodes) -> bool:
    intervals = compute_intervals(times, series)
    return bool((intervals >= 0).all() or (intervals <= 0).all())


def _check_no_descending_years(column: pd.Series, series: SeriesCodes) -> None:
    """Raise InputError if `column` has an unknown time format, and the latest year is first."""
    if column.dtype.kind != "O" or not re.search(_YEAR, _get_first_text(column)):
        return
    years = column.astype(str).str.extract(_YEAR, expand=False).astype(float)
    intervals = compute_intervals(years, series)
    if (intervals <= 0).all() and intervals.any():
        raise InputError(
            f"column {column.name!r} seems to hold descending times, but"
            f" {_get_first_text(column)!r} cannot be parsed as one; write times as 2024-12-31,"
            f" {_IGNORE_REMEDY}"
        )


def _check_no_descending_integers(column: pd.Series, series: SeriesCodes) -> None:
    """Raise InputError if `column` has strictly decreasing integers, which may be times."""
    if column.dtype.kind in "iu" and (compute_intervals(column, series) < 0).all():
        raise InputError(
            f"column {column.name!r} decreases in every row, so the latest row may be first; name"
            " it in --data.time to sort by it, in --data.keep if it is a feature, or in"
            " --data.ignore"
        )


def _get_first_text(column: pd.Series) -> str:
    """Return the first non-missing cell of `column` as text, or "" if there is none."""
    return "".join(map(str, column.dropna().head(1))).strip()


def _has_four_digit_year(column: pd.Series) -> bool:
    return bool(re.search(r"\d{4}", _get_first_text(column)))


def _find_period_pattern(column: pd.Series) -> str | None:
    text = _get_first_text(column).upper()
    return next((pattern for pattern in _PERIOD_PATTERNS if re.fullmatch(pattern, text)), None)


def _list_interpretations(table: Rows, name: str) -> list[pd.Series]:
    """Return column `name` as numbers, or as naive datetimes under each plausible format."""
    column = table.sheet.frame[name]
    if column.dtype.kind in "iuf":
        return [pd.Series(table.get_numbers(name))]
    with warnings.catch_warnings(action="ignore"):  # pandas warns of the `dayfirst` being tried
        return table.get_cached(
            (name, "times"), lambda: [dates.dt.tz_localize(None) for dates in _parse_dates(column)]
        )


def _parse_dates(column: pd.Series) -> Iterator[pd.Series]:
    """Yield `column` as UTC datetimes, once for each format that may fit its first cell."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    text = column if column.dtype.kind == "M" else column.astype(str).str.strip()
    if pattern := _find_period_pattern(column):
        yield _parse_periods(text, pattern)
        return
    if _has_four_digit_year(column):
        yield pd.to_datetime(text, errors="coerce", dayfirst=False, utc=True)
        if not re.match(r"\d{4}", _get_first_text(column)):
            yield pd.to_datetime(text, errors="coerce", dayfirst=True, utc=True)
        return
    text = text.str.replace(r"[-/.,:\s]+", " ", regex=True)
    for date_format in _SHORT_FORMATS:
        if pd.notna(pd.to_datetime(text.iloc[0], errors="coerce", format=date_format)):
            dates = pd.to_datetime(text, errors="coerce", format=date_format, utc=True)
            # Years from 00 to 68 are parsed as 2000 and later, but 62 beside 71 is 1962.
            shifted = dates.where(dates.dt.year < 2050, dates - pd.DateOffset(years=100))
            yield min(dates, shifted, key=lambda times: times.max() - times.min())


def _parse_periods(text: pd.Series, pattern: str) -> pd.Series:
    """Return the first day of each period in `text`, or NaT where `pattern` does not match."""
    fields = text.str.upper().str.extract(f"^{pattern}$")
    if "week" in fields:
        weeks = fields["year"] + " " + fields["week"] + " 1"
        return pd.to_datetime(weeks, errors="coerce", format="%G %V %u", utc=True)
    fields = fields.astype(float)
    (unit,) = _PERIOD_MONTHS.keys() & set(fields)
    dates = pd.DataFrame(
        {
            "year": fields["year"],
            "month": (fields[unit] - 1) * _PERIOD_MONTHS[unit] + 1,
            "day": fields["day"].fillna(1) if "day" in fields else 1,
        }
    )
    return pd.to_datetime(dates, errors="coerce", utc=True)


def _parse_integer_dates(times: pd.Series) -> pd.Series:
    """Return numbers such as 202412 or 202412312359 as datetimes, and other `times` unchanged."""
    if times.dtype.kind == "f" and not (times % 1).any():
        for date_format, scale in _INTEGER_DATE_SCALES.items():
            if times.between(1000 * scale, 3000 * scale).all():
                dates = pd.to_datetime(times.astype(int).astype(str), "coerce", format=date_format)
                return dates if dates.notna().all() else times
    return times
