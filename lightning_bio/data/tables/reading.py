"""Reading a file of any supported format as a `Sheet`, and the reader for delimited text."""

import csv
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO

import pandas as pd
from python_calamine import CalamineError

from lightning_bio.data.array_files import CORRUPT_FILE_ERRORS, open_decompressed
from lightning_bio.data.tables.cells import MISSING_TOKENS, detect_decimal_mark, key_of
from lightning_bio.data.tables.formats import (
    read_arff,
    read_excel,
    read_libsvm,
    read_matlab,
    read_parquet,
    read_stata,
)
from lightning_bio.data.tables.sheet import (
    PREVIEW_ROWS,
    Dialect,
    ReadHints,
    Sheet,
    TableLayout,
    detect_layout,
    transpose_rows,
)
from lightning_bio.errors import InputError

SheetReader = Callable[[IO[bytes], Dialect, ReadHints], Sheet]

MAX_FILE_BYTES = 8_000_000_000
_READERS_BY_SUFFIX: dict[str, SheetReader] = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_excel),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    ".arff": read_arff,
    ".mat": read_matlab,
    ".dta": read_stata,
}
# KEEL's files are named .dat, and LIBSVM's have no conventional suffix.
_ARFF_SIGNATURE = re.compile(rb"(?i)(\xef\xbb\xbf)?(\s|%[^\n]*\n)*@relation\s")
_LIBSVM_SIGNATURE = re.compile(
    rb"(\s|#[^\n]*\n|[-+.\d]+[ \t\r]*\n)*[-+.,\deE]+[ \t]+(qid:\d+[ \t]+)?(0|[1-9]\d*):[-+.\deE]+"
    rb"([ \t]+[1-9]\d*:|[ \t]*[#\r\n])"
)
_SIGNATURE_BYTES = 1 << 16
_PREVIEW_CHARACTERS = 1 << 20
_WHITESPACE = " "
"""The separator that stands for any run of spaces and tabs."""


def read_sheet(path: Path, dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read the table in the file at `path`, which may be compressed.

    Raises:
        InputError: If the file is unreadable, too large, malformed or ambiguous.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it has over {MAX_FILE_BYTES:,} bytes")
        with open_decompressed(path) as (file, suffix):
            reader = _READERS_BY_SUFFIX.get(suffix) or _select_text_reader(file, dialect)
            return reader(file, dialect, hints).normalize_frame()
    except UnicodeError as error:
        raise InputError(
            f"{path.name} is not {dialect.encoding.removesuffix('-sig')} text, nor named as an"
            " Excel, Parquet, Stata, MATLAB or compressed file; if it is text, save it as"
            " UTF-8, or set --data.encoding, for instance to cp1252 or utf-16"
        ) from error
    except (*CORRUPT_FILE_ERRORS, ValueError, LookupError, csv.Error, CalamineError) as error:
        # InputError is a ValueError, so this names the file that a reader's message calls "it".
        raise InputError(f"cannot read {path.name}: {str(error).strip()}") from error


def _select_text_reader(file: IO[bytes], dialect: Dialect) -> SheetReader:
    """Select a reader by the first bytes of `file`, unless `dialect` has a separator."""
    head = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    if dialect.detects_format and not dialect.separator:
        if _ARFF_SIGNATURE.match(head):
            return read_arff
        if _LIBSVM_SIGNATURE.match(head):
            return read_libsvm
    return read_delimited


def read_delimited(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read a text `file` whose cells are delimited by one character, or by whitespace."""
    text = io.TextIOWrapper(file, dialect.encoding, newline="")
    lines = text.readlines(_PREVIEW_CHARACTERS)
    text.detach().seek(0)
    preview = "".join(lines[:PREVIEW_ROWS])
    if "\0" in preview:
        raise UnicodeError
    separator = dialect.separator or _detect_separator(preview, hints)
    if not dialect.separator and separator == "\t" and _is_aligned_with_tabs(lines):
        separator = _WHITESPACE
    if dialect.transpose:
        return _read_transposed(file, replace(dialect, separator=separator), hints)

    rows = _split_rows(preview, separator)
    layout = detect_layout(rows, dialect, hints)
    body = rows[layout.first_row :]
    width = len(layout.names)
    preview_cells = (cell for row in body for cell in row[:200])
    decimal = dialect.decimal or detect_decimal_mark(preview_cells, separator)
    missing_tokens = MISSING_TOKENS - hints.literal_tokens
    na_values = dict.fromkeys(range(width), missing_tokens)
    if separator == _WHITESPACE:
        na_values[width - 1] = {""}  # so that only a row with too few cells ends in NaN
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are checked later
        frame = pd.read_csv(
            getattr(file, "name", file),  # pandas reads a named file with several threads
            # pandas drops a byte-order mark itself, and is fastest with plain UTF-8.
            encoding=dialect.encoding.removesuffix("-sig"),
            compression=None,
            sep=r"\s+" if separator == _WHITESPACE else separator,
            decimal=decimal,
            header=None,
            names=range(width),
            skiprows=layout.first_row,
            skipinitialspace=f"{separator} " in preview,  # which slows pandas by half
            dtype=dict.fromkeys(_select_text_columns(layout, body, hints), str),
            keep_default_na=False,
            na_values=na_values,
            skip_blank_lines=False,
        )
    if not isinstance(frame.index, pd.RangeIndex):  # pandas makes an index of surplus cells
        raise InputError(f"line {layout.first_row + 1} has more than {width} cells")
    frame = layout.label_axes(frame)

    if separator == _WHITESPACE:
        _check_no_short_rows(frame)
        last_column = frame.iloc[:, -1]
        frame.isetitem(width - 1, last_column.mask(last_column.isin(missing_tokens)))
        return Sheet(frame, decimal, layout.has_header)
    raw_rows = csv.reader(io.StringIO(preview, newline=""), delimiter=separator)
    raw_header = next(islice(raw_rows, max(layout.first_row - 1, 0), None), [])
    return Sheet(frame, decimal, layout.has_header, spellings=layout.get_spellings(raw_header))


def _read_transposed(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read a `file` with one sample per column, by rewriting it with one sample per row."""
    assert dialect.separator
    rows = _split_rows(file.read().decode(dialect.encoding), dialect.separator)
    # Whitespace cannot delimit an empty cell, such as the one in the top left corner.
    separator = dialect.separator.replace(_WHITESPACE, "\t")
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(transpose_rows(rows))
    dialect = replace(dialect, separator=separator, encoding="utf-8", transpose=False)
    return read_delimited(io.BytesIO(text.getvalue().encode()), dialect, hints)


def _split_rows(text: str, separator: str) -> list[list[str]]:
    if separator == _WHITESPACE:
        text = re.sub(r" +(?=[\r\n]|$)", "", text.replace("\t", " "))
    lines = io.StringIO(text, newline="")
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _detect_separator(text: str, hints: ReadHints) -> str:
    """Return the first candidate separator that most lines of `text` contain, or else a comma."""
    unquoted_text = re.sub(r'(?<![^\s,;|])"[^"]*"', "x", text)
    lines = [line for line in unquoted_text.splitlines() if line.strip()]
    expected_keys = hints.category_keys.union(map(key_of, hints.names))
    is_single_column = lines and key_of(lines[0]) in expected_keys
    candidates = ["\t", ";", "|", ","]  # a comma may be a decimal mark, so it ranks lower
    if not is_single_column:
        candidates.append(_WHITESPACE)
    for separator in candidates:
        if sum(separator in line.strip(" ") for line in lines) > len(lines) / 2:
            return separator
    return ","


def _is_aligned_with_tabs(lines: list[str]) -> bool:
    """Return whether consecutive tabs in `lines` are padding, and do not delimit empty cells."""
    tabbed_lines = [line for line in lines if "\t" in line]
    cell_counts = {line.count("\t") + 1 for line in tabbed_lines}
    word_counts = {len(line.split()) for line in tabbed_lines}
    return len(cell_counts) > 1 and len(word_counts) == 1 and min(cell_counts) >= min(word_counts)


def _select_text_columns(layout: TableLayout, body: list[list[str]], hints: ReadHints) -> list[int]:
    """Return the indices of the text columns of `hints` that pandas might parse as numbers.

    Setting a dtype slows pandas, so the columns that hold only words in `body` are excluded.
    """
    width = len(layout.names)
    selectors = {key_of(name) if isinstance(name, str) else name for name in hints.text_columns}
    if not layout.has_header:
        selectors |= {index for count, index in hints.headerless_text_columns if count == width}
    complete_rows = [row for row in body if len(row) == width]
    indices = []
    for index, name in enumerate(layout.names):
        is_selected = selectors & {key_of(name), index, index - width}
        if is_selected and not all(_is_word(row[index]) for row in complete_rows):
            indices.append(index)
    return indices


def _is_word(cell: str) -> bool:
    """Return whether pandas is certain to read `cell` as text."""
    return (
        cell[:1].isalpha()
        and cell not in MISSING_TOKENS
        and cell.lower() not in ("true", "false", "inf")
    )


def _check_no_short_rows(frame: pd.DataFrame) -> None:
    """Raise InputError if a row of `frame` lacks a cell, which shifts those after it."""
    short_rows = frame[frame.iloc[:, -1].isna()].dropna(how="all")
    if len(short_rows):
        raise InputError(
            f"line {short_rows.index[0]} has fewer than {frame.shape[1]} cells; write ? for a"
            " missing value"
        )
