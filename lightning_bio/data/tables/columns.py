"""Looking up a sheet's columns, parsing them, and inferring the kind of each."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_bio.data.numbering import MIN_IDENTIFIER_ROWS, are_serial_numbers
from lightning_bio.data.tables.cells import (
    BOOLEAN_VALUES,
    Categories,
    DecimalMark,
    KeyFunction,
    category_key,
    class_key,
    find_missing_tokens,
    is_missing,
    is_numeric,
    option_key,
    parse_number,
)
from lightning_bio.data.tables.sheet import Sheet
from lightning_bio.errors import InputError

ColumnKind = Literal["numbers", "categories", "names", "empty"]
"""A column of "names" only identifies the rows. Neither it nor an "empty" one is a feature."""
NaCodes = int | float | str | list[int | float | str]
NaValues = NaCodes | dict[int | str, NaCodes]

MAX_CATEGORIES = 1000
MAX_MIXED_CATEGORIES = 20
"""The most distinct values with which a mix of numbers and words may be categorical."""
_ID_NAME = re.compile(r"(?i:unnamed \d+|#|no\.?|row|index|(.*[ _.-])?id)|.*[a-z]I[dD]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(?i)((19|20)\d\d([-/.])\d\d?\3\d\d?|(19|20)\d\d[-/](0[1-9]|1[0-2])"
    r"|\d\d?([-/.])\d\d?\6(19|20)\d\d|\d\d?/\d\d?/\d\d"
    rf"|(\d\d?[ .-]+)?{_MONTH}[ .,-]+(\d\d?,? )?\d\d(\d\d)?)([ T]\d\d?:\d\d.*)?"
)
_CLOCK_TIME = re.compile(r"\d{1,4}(:[0-5]\d){1,2}(\.\d+)?")  # h:mm:ss or m:ss
_NUMBER_WITH_UNIT = re.compile(r"[-+<>~]?\s*\d[\d.,]*\s*[^\d\s.,-][^\d]*|\d+'\s*\d+\"?")


@dataclass(frozen=True)
class Rows:
    """A selection of a sheet's rows.

    The methods parse whole columns, so index their results with `rows`.
    """

    sheet: Sheet
    rows: NDArray[np.intp]
    """The indices of the selected rows in `sheet.frame`."""
    converted: dict[tuple[str, object], Any] = field(default_factory=dict)
    """A cache that the selections of one sheet share, so that each column is parsed once.

    A key is a column's name, or "" for the whole sheet, and a description of the result.
    """

    @classmethod
    def from_sheet(cls, sheet: Sheet) -> Self:
        """Select all rows of `sheet`, with an empty cache."""
        return cls(sheet, np.arange(len(sheet.frame)))

    @property
    def column_names(self) -> list[str]:
        return list(self.sheet.frame.columns)

    def get_cached[T](self, key: tuple[str, object], compute: Callable[[], T]) -> T:
        """Return the cached result of `compute`, which may depend only on the sheet and `key`."""
        if key not in self.converted:
            self.converted[key] = compute()
        return self.converted[key]

    def get_factorized(self, name: str) -> tuple[NDArray[np.intp], pd.Index]:
        """Return the codes and the distinct cells of column `name`, as `pandas.factorize` does."""
        return self.get_cached((name, None), lambda: _factorize_column(self.sheet.frame[name]))

    def get_categories(
        self, name: str, key: KeyFunction, trained_names: Iterable[str] | None = None
    ) -> Categories:
        """Return the categories of column `name`, in which cells with an equal `key` are merged.

        A token such as "null" is a missing value, unless it is in `trained_names` or, without
        those, the file's format declares it as a category.
        """
        if trained_names is None:
            trained_names = self.get_factorized(name)[1] if self.sheet.declares_categories else ()
        literal_tokens = find_missing_tokens(trained_names)
        return self.get_cached(
            (name, (key, literal_tokens)),
            lambda: Categories.from_factorized(*self.get_factorized(name), key, literal_tokens),
        )

    def get_numbers(self, name: str, joins_digits: bool = False) -> NDArray[np.float64]:
        """Return column `name` as floats, with NaN for missing values.

        With `joins_digits`, all spaces and apostrophes are ignored, as format 1 did.

        Raises:
            InputError: If a cell is not a number, or exceeds the range of float32.
        """
        return self.get_cached(
            (name, joins_digits),
            lambda: _parse_numeric_column(self.sheet.frame[name], self.sheet.decimal, joins_digits),
        )


def find_columns(
    names: Sequence[str], selectors: Iterable[str | int], key: KeyFunction = option_key
) -> list[str]:
    """Return the element of the column `names` that each of `selectors` refers to.

    A selector is a column's index, its exact name, or a name with an equal `key`.
    """
    name_set = set(names)

    @cache
    def get_names_by_key() -> dict[str, str]:
        return {key(name): name for name in reversed(names)}

    def find_column(selector: str | int) -> str:
        """Return the name of the column that `selector` gives by index or by name."""
        if isinstance(selector, int) and -len(names) <= selector < len(names):
            return names[selector]
        if str(selector) in name_set:  # this may be a number too, such as a year
            return str(selector)
        if key(selector) in get_names_by_key():
            return get_names_by_key()[key(selector)]
        if f"[{selector}]" in name_set:  # the command line parses `[Na]` as a list of one name
            return f"[{selector}]"
        listing = ", ".join(names[:12])
        if len(names) > 12:
            listing += ", …"
        raise InputError(f"there is no column {selector!r}; the columns are {listing}")

    return [find_column(selector) for selector in selectors]


def infer_column_kind(
    rows: Rows, name: str, may_be_row_names: bool, may_be_durations: bool
) -> ColumnKind:
    """Return whether the non-empty column `name` holds numbers, categories or row names.

    With `may_be_durations`, times such as 1:23:45 are numbers if too many differ for categories.

    Raises:
        InputError: If it has too many distinct strings to be categorical.
    """
    column = rows.sheet.frame[name]
    counts = None if column.dtype.kind in "iuf" else _count_values(rows, name)
    if counts is None or _is_numeric_text(column, counts):
        numbers = rows.get_numbers(name)
        if not may_be_row_names:
            return "numbers"
        if name in rows.sheet.get_unnamed_columns() and not (numbers % 1 > 0).any():
            return "names"
        # Widely spaced serial numbers differ from measurements only by their name or position.
        is_suspected = bool(_ID_NAME.fullmatch(name)) or _is_headerless_id(rows, name)
        return "names" if are_serial_numbers(numbers, is_suspected) else "numbers"
    is_mostly_distinct = len(counts) >= max(MIN_IDENTIFIER_ROWS, 0.9 * len(column))
    has_few_repeats = len(counts) > max(20, len(column) / 2)
    has_many_values = is_mostly_distinct or has_few_repeats or len(counts) > MAX_CATEGORIES
    if may_be_durations and has_many_values and _are_clock_times(counts.index):
        return "numbers"
    if (
        may_be_row_names
        and is_mostly_distinct
        and not all(_NUMBER_WITH_UNIT.fullmatch(str(cell)) for cell in counts.index)
    ):
        return "names"
    if len(counts) > MAX_CATEGORIES or (may_be_row_names and has_few_repeats):
        raise InputError(
            f"column {name!r} has {len(counts):,} distinct strings, such as"
            f" {str(counts.index[0])!r}; convert them to numbers, or name it in --data.group if it"
            " identifies subjects, in --data.ignore, or in --data.keep to encode up to"
            f" {MAX_CATEGORIES:,} categories"
        )
    return "categories"


def get_omitted_kind(rows: Rows, name: str, is_declared: bool) -> ColumnKind:
    """Return "names" for the column `name`, whose values were not stored.

    Raises:
        InputError: If it `is_declared` as a feature, or was omitted only because it was ignored.
    """
    if is_declared or not rows.sheet.omitted[name].holds_row_names:
        raise InputError(
            f"column {name!r} was omitted when the DataFrame was stored; to use it, pass a Table"
            " that has it in `keep` and not in `ignore`"
        )
    return "names"


def is_empty_column(rows: Rows, name: str) -> bool:
    """Return whether every cell of column `name` is missing."""
    column = rows.sheet.frame[name]
    if column.dtype.kind in "iuf" or rows.sheet.declares_categories:
        return bool(pd.isna(column.array[0]) and column.isna().all())
    return all(map(is_missing, rows.get_factorized(name)[1]))


def check_no_dates(rows: Rows, name: str) -> None:
    """Raise InputError if all categories of column `name` are dates, which later samples lack."""
    categories = [label for label in rows.get_categories(name, category_key).names if label]
    if categories and all(map(_DATE.fullmatch, categories)):
        raise InputError(
            f"column {name!r} holds dates, such as {categories[0]!r}, and as categories they would"
            " match no later date; derive numbers from them, or name the column in --data.ignore,"
            " or in --data.keep to use them as categories"
        )


def _factorize_column(column: pd.Series) -> tuple[NDArray[np.intp], pd.Index]:
    try:
        return pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise InputError(
            f"column {column.name!r} has several values in a cell; split it into one column per"
            " value, or train with it in --data.ignore"
        ) from error


def _count_values(rows: Rows, name: str) -> pd.Series:
    """Return the count of each distinct cell of column `name`, in descending order."""
    codes, cells = rows.get_factorized(name)
    counts = np.bincount(codes + 1, minlength=1)[1:]
    return pd.Series(counts, cells).sort_values(ascending=False, kind="stable")


def _is_headerless_id(rows: Rows, name: str) -> bool:
    """Return whether `name` is the first column of a file without a header, and never repeats."""
    if name != "0" or rows.sheet.has_header:
        return False
    column = rows.sheet.frame[name]
    return len(column) > 20 and column.is_unique


def _is_numeric_text(column: pd.Series, counts: pd.Series) -> bool:
    """Return whether to parse the non-numeric `column` as numbers, given its value `counts`."""
    cells = counts.index[:MAX_CATEGORIES].tolist()
    numeric_count = sum(is_numeric(cell) and any(map(str.isdigit, str(cell))) for cell in cells)
    if numeric_count < len(cells) / 2 or isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if len(cells) > MAX_MIXED_CATEGORIES or len(cells) ** 2 > len(column):
        return True
    # Among few values, a word that recurs is a category (2, 4, more), and any other is a typo.
    is_word = [
        not (is_missing(cell) or is_numeric(cell) or str(cell).strip().lower() in BOOLEAN_VALUES)
        for cell in cells
    ]
    return not any(is_word) or counts[is_word].min() == 1


def _are_clock_times(cells: Iterable[object]) -> bool:
    """Return whether each of `cells` is missing, or is a time such as 1:23:45 or 23:45."""
    return all(is_missing(cell) or _CLOCK_TIME.fullmatch(str(cell).strip()) for cell in cells)


def _parse_clock_time(cell: object) -> float:
    """Return the seconds in `cell`, which is h:mm:ss or m:ss, or NaN if it is missing."""
    if is_missing(cell):
        return np.nan
    seconds = 0.0
    for part in str(cell).split(":"):
        seconds = 60 * seconds + float(part)
    return seconds


def _parse_numeric_column(
    column: pd.Series, decimal: DecimalMark, joins_digits: bool
) -> NDArray[np.float64]:
    """Return `column` as floats, and raise InputError for a non-number or a float32 overflow."""

    def parse_cell(cell: object) -> float:
        """Return the value of `cell`, or infinity if it is neither a number nor a boolean."""
        value = parse_number(cell, decimal)
        if value is None and joins_digits and isinstance(cell, str):
            value = parse_number(re.sub("[\\s'\N{RIGHT SINGLE QUOTATION MARK}]", "", cell), decimal)
        return BOOLEAN_VALUES.get(str(cell).strip().lower(), np.inf) if value is None else value

    if column.dtype.kind in "iuf":
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        codes, cells = _factorize_column(column)
        # A time among other numbers is a mistake, so only a whole column is parsed as times.
        parse = _parse_clock_time if _are_clock_times(cells) else parse_cell
        values = np.array([*map(parse, cells.tolist()), np.nan])[codes]
    limit = np.finfo(np.float32).max
    if np.fmax.reduce(values, initial=0) > limit or np.fmin.reduce(values, initial=0) < -limit:
        index = np.argmax(np.abs(values) > limit)
        raise InputError(
            f"column {column.name!r} holds numbers, but row {column.index[index]} has"
            f" {str(column.iloc[index])!r}; correct it, name it in --data.na_values, or train with"
            " the column in --data.categorical or --data.ignore"
        )
    return values


def mask_missing_values(sheet: Sheet, na_values: NaValues, trained_names: Sequence[str]) -> Sheet:
    """Return `sheet` with NaN in each cell that holds one of `na_values`.

    If `na_values` is a mapping, its keys are among `trained_names`, of which `sheet` may lack some.
    """
    if isinstance(na_values, Mapping):
        keys = map(class_key, find_columns(trained_names, map(str, na_values)))
        codes_by_key = dict(zip(keys, na_values.values(), strict=True))
    else:
        codes_by_key = dict.fromkeys(map(class_key, sheet.frame.columns), na_values)
    columns = {}
    for name in sheet.frame.columns:
        columns[name] = sheet.frame[name]
        if (codes := codes_by_key.get(class_key(name))) is not None:
            columns[name] = _mask_column(columns[name], codes, sheet.decimal)
    return replace(sheet, frame=pd.DataFrame(columns))


def _mask_column(column: pd.Series, codes: NaCodes, decimal: DecimalMark) -> pd.Series:
    """Mask the cells that equal one of `codes` as text or as a number: -200 matches -200,0."""
    texts = [str(code) for code in (codes if isinstance(codes, list | tuple) else [codes])]
    numbers = pd.to_numeric(pd.Series(texts), errors="coerce").dropna().tolist()
    if column.dtype.kind in "iuf":
        if str(column.dtype).lower() == "float32":
            numbers = list(map(np.float32, numbers))
        return column.mask(column.isin(numbers))
    keys = set(map(class_key, texts))
    cells = column.astype(str)
    matches = [
        cell
        for cell in cells.dropna().unique()
        if class_key(cell) in keys or parse_number(cell, decimal) in numbers
    ]
    return column.mask(cells.isin(matches))
