"""`Sheet`, the cells of a table, and the detection of its header and first row in a file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile
from typing import Self

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from lightning_bio.data.tables.cells import (
    DecimalMark,
    class_key,
    is_missing,
    is_numeric,
    key_of,
    normalize_text,
    parse_value,
    strip_quotes,
)
from lightning_bio.errors import InputError

Row = Sequence[object]

MAX_COLUMNS = 50_000
MAX_CELLS = 1_000_000_000
PREVIEW_ROWS = 300
"""The number of rows at the start of a file from which its layout is detected."""
_MAX_HEADER_CANDIDATES = 20
# The names that this package, pandas and readr give to a column whose header cell is empty.
_UNNAMED_COLUMN = re.compile(r"(?i)unnamed:? \d+(\.\d+)?|\.\.\.\d+|")


@dataclass(frozen=True)
class Dialect:
    """The options for parsing a file. Those that are None are detected from its first rows."""

    header: bool | None = None
    separator: str | None = None
    decimal: DecimalMark | None = None
    encoding: str = "utf-8-sig"
    sheet: str | int = 0
    transpose: bool = False
    detects_format: bool = True
    """Whether to detect ARFF and LIBSVM by their contents, whatever the file's suffix."""
    detects_index: bool = True
    """Whether to recognize the index that pandas writes, or to read it like any other column."""
    fills_merged_cells: bool = True
    """Whether each cell of a merged range has the range's value, or only the first."""


@dataclass(frozen=True)
class ReadHints:
    """What the options or a trained model say about a file's contents, to resolve ambiguities."""

    names: tuple[str, ...] = ()
    """Column names that occur in the header, if there is one."""
    text_columns: tuple[str | int, ...] = ()
    """The columns to read as text, so that a code such as 007 keeps its spelling."""
    headerless_text_columns: tuple[tuple[int, int], ...] = ()
    """More text columns, for a file without a header, as (column count, column index) pairs."""
    category_keys: frozenset[str] = frozenset()
    """The keys of the known categories and classes. A row that has one is not a header."""
    literal_tokens: frozenset[str] = frozenset()
    """Categories and classes, such as "null", that must not be parsed as missing values."""


@dataclass(frozen=True)
class OmittedColumn:
    """The metadata of a column whose values were not stored."""

    index: int
    holds_row_names: bool
    traits: list[str]
    """The result of `matching.detect_traits` for the values."""


@dataclass(frozen=True)
class Sheet:
    """A table's cells, and what its format says about them."""

    frame: pd.DataFrame
    """The cells. For a file, the index is each row's number in it, counted from 1."""
    decimal: DecimalMark = "."
    has_header: bool = True
    is_typed: bool = False
    """Whether the format distinguishes the text "1" from the number 1."""
    declares_categories: bool = False
    """Whether the format has its own marker for missing values, so that "null" is a category."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The header's original text for each column name that differs from it, as by padding."""
    blank: frozenset[str] = frozenset()
    """A workbook's columns whose cells are all blank, as uncalculated formulas are."""
    omitted: Mapping[str, OmittedColumn] = field(default_factory=dict)
    """The columns of a stored DataFrame that are empty because their values were not stored."""

    def get_unnamed_columns(self) -> list[str]:
        """Return the leading columns that have no name, as pandas and R write an index."""
        return list(takewhile(_UNNAMED_COLUMN.fullmatch, self.frame.columns))

    def drop_index_columns(self) -> Self:
        """Drop the leading unnamed columns, except those with fractions, which are features."""
        index_names = [
            name for name in self.get_unnamed_columns() if not _has_fractions(self.frame[name])
        ]
        return replace(self, frame=self.frame.drop(columns=index_names))

    def normalize_frame(self) -> Self:
        """Drop the empty rows and the empty unnamed columns, and name the other unnamed columns.

        Raises:
            InputError: If no row is left, or two columns have equivalent names.
        """
        frame = self.frame
        columns = [column for _, column in frame.items()]
        is_used = [column.name != "" or column.notna().any() for column in columns]
        empty_rows = np.arange(len(frame))
        for column in columns:  # after the first column, few rows are left to check
            if len(empty_rows):
                empty_rows = empty_rows[column.take(empty_rows).isna()]
        if not all(is_used):
            frame = frame.loc[:, is_used]
        if len(empty_rows):
            frame = frame.drop(frame.index[empty_rows])
        if not len(frame):
            raise InputError("it has no rows of data")
        names = [name or f"unnamed {index}" for index, name in enumerate(frame.columns)]
        for key, count in Counter(map(class_key, names)).items():
            if count > 1:
                raise InputError(f"it has two columns named {key!r}")
        return replace(self, frame=frame.set_axis(names, axis=1))

    def trim_empty_columns(self) -> Self:
        """Drop the leading and trailing empty columns of a table that has no header."""
        width = self.frame.shape[1]
        if self.has_header or list(self.frame.columns) != create_default_names(width):
            return self

        def has_values(index: int) -> bool:
            return bool(self.frame.iloc[:, index].notna().any())

        start = next(filter(has_values, range(width)), 0)
        stop = next(filter(has_values, reversed(range(width))), 0) + 1
        return self.rename_columns(create_default_names(stop - start), slice(start, stop))

    def rename_columns(self, names: list[str], columns: slice = slice(None)) -> Self:
        """Return a sheet that has the slice `columns` of this one, under the new `names`."""
        return replace(self, frame=self.frame.iloc[:, columns].set_axis(names, axis=1))


def _has_fractions(column: pd.Series) -> bool:
    return column.dtype.kind == "f" and bool((column.to_numpy(float, na_value=0) % 1).any())


def insert_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a leading column for each named index level. The index is kept."""
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    if not levels:
        return frame
    return frame.reset_index(levels).set_axis(frame.index).rename(columns=str)


def transpose_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert `frame` from one sample per column to one sample per row.

    The features are named by the index or, if that only numbers them, by a first column of text.
    The samples' labels become a named index, and so a column.
    """
    is_numbered = frame.index.dtype.kind in "iu" and frame.index.name is None
    if is_numbered and frame.shape[1] and infer_dtype(frame.iloc[:, 0].astype(object)) == "string":
        frame = frame.iloc[:, 1:].set_axis(pd.Index(frame.iloc[:, 0]))
    elif is_numbered:
        frame = frame.reset_index(drop=True)
    transposed = frame.T.rename_axis(columns=None)
    if not all(dtype.kind in "iuf" for dtype in transposed.dtypes):
        transposed = transposed.apply(_restore_numeric_dtype)
    if all(str(label).isdecimal() for label in transposed.index) or any(transposed.index.names):
        return transposed
    return transposed.rename_axis(str(frame.index.name or "sample"))


def _restore_numeric_dtype(column: pd.Series) -> pd.Series:
    """Convert `column` to numbers if possible. Transposing mixed dtypes leaves it as objects."""
    try:
        return pd.to_numeric(column)
    except (ValueError, TypeError):
        return column


def create_default_names(column_count: int) -> list[str]:
    """Return "0", "1" and so on, the names of `column_count` columns without a header."""
    return [str(index) for index in range(column_count)]


def check_size(row_count: int, column_count: int, max_cells: int = MAX_CELLS) -> None:
    if row_count * column_count > max_cells or column_count > MAX_COLUMNS:
        raise InputError(f"it has over {max_cells:,} cells or {MAX_COLUMNS:,} columns")


@dataclass(frozen=True)
class TableLayout:
    """Where the data starts in a file's rows, and what its columns are named."""

    first_row: int
    """The index of the first row of data."""
    names: list[str]
    has_header: bool

    def label_axes(self, body: pd.DataFrame) -> pd.DataFrame:
        """Return the data rows `body` with column names, and indexed by row number from 1."""
        row_numbers = range(self.first_row + 1, self.first_row + 1 + len(body))
        return body.set_axis(row_numbers).set_axis(self.names, axis=1)

    def get_spellings(self, header: Row) -> dict[str, str]:
        """Map each column name that differs from its cell in `header` to that cell's text."""
        if not self.has_header or len(header) != len(self.names):
            return {}
        pairs = zip(self.names, map(str, header), strict=True)
        return {name: spelling for name, spelling in pairs if name and spelling not in (name, "")}


def detect_layout(rows: Sequence[Row], dialect: Dialect, hints: ReadHints) -> TableLayout:
    """Find the header, if any, and the first row of data among a file's first `rows`.

    Titles, notes and comments above the table are skipped.

    Raises:
        InputError: If `rows` are empty, or their first row could be either a header or data.
    """
    value_counts = {}  # by the index of each non-empty row
    for index, row in enumerate(rows):
        if count := sum(not is_missing(cell) for cell in row):
            value_counts[index] = count
    if not value_counts:
        raise InputError("it is empty")
    nonempty = list(value_counts)
    has_header = dialect.header
    may_have_header = has_header is not False
    if may_have_header and (layout := _find_multilevel_header(rows)):
        return layout

    start = _find_table_start(rows, value_counts)
    if may_have_header and dialect.detects_index:
        for index in nonempty:
            if index > start:
                break
            if _is_pandas_header(rows[index], [rows[below] for below in nonempty if below > index]):
                start = index
                has_header = True
    if may_have_header:
        header_index = _find_header_by_names(rows, nonempty, start, hints.names)
        if header_index is not None:
            start = header_index
            has_header = True

    first_row = list(rows[start])
    body = [rows[index] for index in nonempty if index > start]
    modal_width = Counter(map(len, body)).most_common(1)[0][0] if body else len(first_row)
    if may_have_header and len(first_row) == modal_width + 1 and first_row[0] == "#":
        first_row = first_row[1:]  # `numpy.savetxt` writes the header as a comment
        has_header = True
    width = max(len(first_row), modal_width)
    check_size(1, width)
    if may_have_header and _has_r_row_names(first_row, body, width):
        first_row = ["", *first_row]
        has_header = True
    if has_header is None:
        has_header = _is_header(first_row, body, hints)

    if not has_header:
        # Samples with many missing values resemble titles, and so may have been skipped.
        skipped_samples = (
            index
            for index in nonempty
            if index < start and _is_data_row(rows[index], [first_row, *body], hints)
        )
        return TableLayout(next(skipped_samples, start), create_default_names(width), False)
    names = [
        "" if pd.isna(cell) else " ".join(strip_quotes(str(cell)).split()) for cell in first_row
    ]
    if len(names) < width and _has_value_in_last_column(body, width):
        raise InputError(f"its header has {len(names)} names, but its rows have {width} cells")
    return TableLayout(start + 1, names + [""] * (width - len(names)), True)


def transpose_rows(rows: Sequence[Row]) -> list[Row]:
    """Return the columns of the table in `rows`, without any title above it."""
    layout = detect_layout(rows[:PREVIEW_ROWS], Dialect(header=False), ReadHints())
    width = len(layout.names)
    body: list[Row] = []
    for line_number, row in enumerate(rows[layout.first_row :], layout.first_row + 1):
        if all(map(is_missing, row)) and len(row) != width:
            continue
        if not body and len(row) == width - 1:  # R writes no header for the row names
            body.append(["", *row])
        elif len(row) == width:
            body.append(row)
        else:
            raise InputError(f"line {line_number} has {len(row)} cells, not {width}")
    return list(zip(*body, strict=True))


def _find_table_start(rows: Sequence[Row], value_counts: Mapping[int, int]) -> int:
    """Return the index of the first of `rows` that is not a title, a note or a comment.

    Args:
        rows: The first rows of a file.
        value_counts: The number of non-missing cells in each non-empty row, by its index.
    """
    modal_count = Counter(value_counts.values()).most_common(1)[0][0]
    # A title or a note has few cells, and does not begin with a number.
    candidates = [
        index
        for index, count in value_counts.items()
        if count > modal_count / 2 or is_numeric(rows[index][0])
    ]
    for index, next_index in pairwise(candidates):
        if not _is_comment(rows[index], rows[next_index]):
            return index
    return candidates[-1]


def _is_comment(row: Row, next_row: Row) -> bool:
    """Return whether `row` is a comment. The last one is a header if it fits `next_row`'s width."""
    markers = ("#", "%")
    if row[0] not in markers:
        return False
    return next_row[0] in markers or len(row) - len(next_row) not in (0, 1)


def _find_header_by_names(
    rows: Sequence[Row], nonempty: Sequence[int], start: int, names: Sequence[str]
) -> int | None:
    """Return the index of the row that has the most of the column `names`, or None if none has any.

    Args:
        rows: The first rows of a file.
        nonempty: The indices of the non-empty rows.
        start: The index of the first row after any title.
        names: Names that the header is expected to have.
    """
    keys = {key_of(name) for name in names}
    match_counts = {}
    for index in nonempty[:_MAX_HEADER_CANDIDATES]:
        # The header of an unnamed index and one column has as few cells as a title.
        if index >= start or (len(rows[index]) == 2 and rows[index][0] == ""):
            match_counts[index] = _count_matching_names(rows[index], keys)
    if not any(match_counts.values()):
        return None
    return max(match_counts, key=match_counts.__getitem__)


def _count_matching_names(row: Row, keys: set[str]) -> int:
    """Count the `keys` in `row`. Numbers may be data, so alone they count only if all match."""
    matches = keys & set(map(key_of, row))
    return len(matches) if matches == keys or not all(map(is_numeric, matches)) else 0


def _find_multilevel_header(rows: Sequence[Row]) -> TableLayout | None:
    """Return the layout of pandas' header for a MultiIndex, if `rows` begin with one.

    It has a row of text for each level, and then a row with only the index's name. A column's name
    joins the levels that differ between columns.
    """
    level_count = next(
        (index for index, row in enumerate(rows) if all(map(is_missing, row[1:2]))), 0
    )
    if not 2 <= level_count < len(rows) - 1:
        return None
    levels = rows[:level_count]
    index_row = rows[level_count]
    first_sample = rows[level_count + 1]
    if (
        any(len(row) != len(first_sample) for row in (*levels, index_row))
        or any(is_numeric(cell) for row in levels for cell in row)
        or [index for index, cell in enumerate(index_row) if cell != ""] != [0]
        or not _is_mostly_numeric([cell for cell in first_sample[1:] if not is_missing(cell)])
    ):
        return None
    # In a workbook, equal neighbours are merged, and only the first has the text.
    labels = [_fill_forward([normalize_text(cell) for cell in row[1:]]) for row in levels]
    varying_levels = [level for level in labels if len(set(level)) > 1] or labels[:1]
    names = [" ".join(parts) for parts in zip(*varying_levels, strict=True)]
    return TableLayout(level_count + 1, [normalize_text(index_row[0]), *names], True)


def _fill_forward(texts: list[str]) -> list[str]:
    """Replace each empty string in `texts` by the last non-empty one before it."""
    filled = list(texts)
    for index in range(1, len(filled)):
        if not filled[index]:
            filled[index] = filled[index - 1]
    return filled


def _is_pandas_header(row: Row, body: Sequence[Row]) -> bool:
    """Return whether `row` is pandas' default header, `,0,1,…`, for the data rows `body`.

    One of the numbers may be absent, as when the target was dropped.
    """
    cells = [str(cell).strip() for cell in row]
    index_width = next((index for index, cell in enumerate(cells) if cell), 0)
    names = cells[index_width:]
    name_set = set(names)
    default_names = [name for name in create_default_names(len(names) + 1) if name in name_set]
    if not (index_width and body and names == default_names):
        return False
    # A sample may begin with a missing value too, but an index has none, and seldom repeats.
    labels = _get_column_values(body, index_width - 1)
    is_long_header = len(names) > 2 and names == create_default_names(len(names))
    is_mostly_distinct = len(set(labels)) > len(labels) / 2
    is_like_index = is_mostly_distinct and not any("." in str(label) for label in labels)
    return len(labels) == len(body) and (is_long_header or is_like_index)


def _has_r_row_names(first_row: Row, body: Sequence[Row], width: int) -> bool:
    """Return whether `body` begins with R's row names, for which `first_row` has no cell."""
    if len(first_row) != width - 1 or any(map(is_numeric, first_row)):
        return False
    names = [str(row[0]).strip() for row in body]
    are_names = all(name.isdigit() or not is_numeric(name) for name in names)
    return are_names and len(set(names)) == len(names) and _has_value_in_last_column(body, width)


def _has_value_in_last_column(body: Sequence[Row], width: int) -> bool:
    return any(normalize_text(row[-1]) for row in body if len(row) == width)


def _get_column_values(body: Sequence[Row], index: int) -> list[object]:
    """Return the non-missing cells of column `index` in the rows `body`."""
    return [row[index] for row in body if index < len(row) and not is_missing(row[index])]


def _is_mostly_numeric(cells: Sequence[object]) -> bool:
    return sum(map(is_numeric, cells)) > len(cells) / 2


def _is_data_row(row: Row, body: Sequence[Row], hints: ReadHints) -> bool:
    """Return whether each value in `row` is consistent with its column in `body`."""

    def is_consistent(cell: object, column: list[object]) -> bool:
        if is_numeric(cell):
            return not column or _is_mostly_numeric(column)
        return key_of(cell) in hints.category_keys or key_of(cell) in map(key_of, column)

    return len(row) == len(body[0]) and all(
        is_missing(cell) or is_consistent(cell, _get_column_values(body, index))
        for index, cell in enumerate(row)
    )


def _is_header(first_row: Row, body: Sequence[Row], hints: ReadHints) -> bool:
    """Return whether `first_row` holds column names, by comparing it with the rows `body`.

    Raises:
        InputError: If the evidence is inconclusive.
    """
    if body and list(map(normalize_text, first_row)) == create_default_names(len(first_row)):
        return True  # pandas' default names
    if all(is_missing(cell) or is_numeric(cell) for cell in first_row):
        return False
    if hints.category_keys.intersection(key_of(cell) for cell in first_row if not is_numeric(cell)):
        return False
    if not body:
        return not any(map(is_numeric, first_row))

    numbers = []  # the numeric cells above numeric columns
    text_count = 0  # of the text cells above numeric columns
    has_unseen_category = False
    for index, cell in enumerate(first_row):
        column = _get_column_values(body, index)
        if is_missing(cell) or not column:
            continue
        if not _is_mostly_numeric(column):
            categories = set(map(key_of, column))
            if key_of(cell) in categories and not text_count:
                return False
            if len(categories) <= len(column) / 2:
                has_unseen_category = True
        elif is_numeric(cell):
            numbers.append(parse_value(cell))
        else:
            text_count += 1
    # Numeric names, such as years, are sorted. Among unsorted numbers, text may be a corrupt cell.
    values = pd.Index(numbers)
    is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
    if text_count and (text_count >= len(numbers) or (is_sorted and values.is_unique)):
        return True
    if numbers and not (has_unseen_category or text_count):
        return False
    raise InputError("its first row may be a header or data; set --data.header to true or false")
