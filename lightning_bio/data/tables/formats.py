"""Readers for the formats whose cells have types: Excel, Parquet, Stata, ARFF, LIBSVM, MATLAB."""

import io
import re
import struct
import zipfile
from collections import Counter
from itertools import islice
from typing import IO, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from python_calamine import CalamineWorkbook, MergedCellsNotSupported

from lightning_bio.data.array_files import check_decompressed_size, read_matlab_variables
from lightning_bio.data.in_memory import STORED_FRAME_KEY, restore_sheet
from lightning_bio.data.tables.cells import MISSING_TOKENS, detect_decimal_mark, is_numeric, key_of
from lightning_bio.data.tables.sheet import (
    PREVIEW_ROWS,
    Dialect,
    ReadHints,
    Row,
    Sheet,
    check_size,
    create_default_names,
    detect_layout,
    insert_named_index,
    transpose_frame,
    transpose_rows,
)
from lightning_bio.errors import InputError

CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The (row, column) indices of the top left and the bottom right cell."""

MAX_ARFF_CELLS = 50_000_000
_ARFF_ATTRIBUTE = re.compile(
    r"""(?i)\s*@attribute\s+('(?:\\.|[^'])*'|"[^"]*"|[^\s{]+)\s*(?:(\{.*\})|(\w+))"""
)
# The `arff` library rejects dates, and truncates the values of an "integer", which Weka does not.
_ARFF_TYPE_REPLACEMENTS = {"date": "string", "integer": "numeric"}
_KEEL_ROLE_LINE = re.compile(r"(?i)\s*@(input|output)s?\s")
_MATLAB_TEST_VARIABLE = re.compile(r"(?i)[xy]_?test|test[_.]?(x|y|data|labels?)")
_ODS_ROW_SPAN = re.compile(rb'number-rows-spanned="(?!1")')


def read_excel(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read the worksheet `dialect.sheet` of the Excel or OpenDocument workbook in `file`."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            check_decompressed_size(sum(entry.file_size for entry in archive.infolist()))
    file.seek(0)
    cells = _read_cells(file, dialect.sheet)
    if dialect.transpose:
        _fill_merged_cells(cells, _read_merged_ranges(file, dialect.sheet), 0)
        cells = pd.DataFrame(transpose_rows(cells.to_numpy().tolist()), dtype=object)
    rows = cells.head(PREVIEW_ROWS).to_numpy().tolist()
    _check_worksheet(file, dialect, hints, rows)
    layout = detect_layout(rows, dialect, hints)
    has_blanks = (cells.iloc[layout.first_row :] == "").any(axis=None)
    if has_blanks and dialect.fills_merged_cells and not dialect.transpose:
        _fill_merged_cells(cells, _read_merged_ranges(file, dialect.sheet), layout.first_row)
    text_cells = (cell for row in rows[layout.first_row :] for cell in row if isinstance(cell, str))
    body = layout.label_axes(cells.iloc[layout.first_row :])
    return Sheet(
        body.mask(body.isin(MISSING_TOKENS - hints.literal_tokens)).infer_objects(),
        dialect.decimal or detect_decimal_mark(text_cells, ","),
        layout.has_header,
        is_typed=True,
        spellings=layout.get_spellings(rows[layout.first_row - 1]),
        blank=frozenset(body.columns[(body == "").all()]),
    )


def _read_cells(file: IO[bytes], sheet: str | int | None, row_count: int | None = None) -> Any:
    """Return the cells of `sheet` as a DataFrame or, if it is None, all worksheets' by name."""
    file.seek(0)
    return pd.read_excel(
        file, sheet, header=None, dtype=object, na_filter=False, nrows=row_count, engine="calamine"
    )


def _check_worksheet(file: IO[bytes], dialect: Dialect, hints: ReadHints, rows: list[Row]) -> None:
    """Raise InputError if `rows` have none of `hints.names`, and another worksheet has them."""
    keys = {key_of(name) for name in hints.names if not is_numeric(name)}
    if not keys or any(key_of(cell) in keys for row in rows for cell in row):
        return
    for name, cells in _read_cells(file, None, PREVIEW_ROWS).items():
        if keys <= set(map(key_of, cells.to_numpy().flat)):
            raise InputError(
                f"sheet {dialect.sheet!r} has no column {hints.names[0]!r}, but sheet {name!r}"
                " has; name it in --data.sheet"
            )


def _read_merged_ranges(file: IO[bytes], sheet: str | int) -> list[CellRange]:
    """Return the merged cells of `sheet`. Raise InputError for merged rows in an .ods `file`."""
    file.seek(0)
    with CalamineWorkbook.from_filelike(file) as workbook:
        name = workbook.sheet_names[sheet] if isinstance(sheet, int) else sheet
        try:
            return workbook.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges
        except MergedCellsNotSupported:  # an .ods file
            with zipfile.ZipFile(file) as archive:
                if _ODS_ROW_SPAN.search(archive.read("content.xml")):
                    raise InputError(
                        "it has merged rows; unmerge them, or save it as .xlsx"
                    ) from None
            return []


def _fill_merged_cells(cells: pd.DataFrame, ranges: list[CellRange], first_row: int) -> None:
    """Copy the first cell of each of the merged `ranges` to its other `cells`, in place.

    Ranges above `first_row` are skipped, and so is a note, which is the only value in its row.
    """
    for (top, left), (bottom, right) in ranges:
        if first_row <= top < len(cells) and left < cells.shape[1]:
            is_note = top == bottom and (cells.iloc[top] != "").sum() == 1
            if not is_note:
                cells.iloc[top : bottom + 1, left : right + 1] = cells.iloc[top, left]


def read_parquet(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read the Parquet `file`, which may be a DataFrame that a job has stored."""
    from pyarrow import parquet

    file_metadata = parquet.read_metadata(file)
    check_size(file_metadata.num_rows, file_metadata.num_columns)
    frame = pd.read_parquet(file)
    if dialect.detects_format:  # Arrow restores a categorical column only if it holds text
        for column in (parquet.read_schema(file).pandas_metadata or {}).get("columns", ()):
            name = column["name"]
            is_categorical = column["pandas_type"] == "categorical" and name in frame
            if is_categorical and frame[name].dtype.kind in "iuf":
                frame[name] = pd.Categorical(frame[name].convert_dtypes().tolist())
    if STORED_FRAME_KEY in (file_metadata.metadata or {}):
        return restore_sheet(_reset_axes(frame), file_metadata.metadata[STORED_FRAME_KEY])
    return Sheet(_orient_frame(frame, dialect), is_typed=True)


def read_stata(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read the Stata `file`. Value labels become categories, and all missing-value codes NaN."""
    try:
        frame = pd.read_stata(file)
    except (struct.error, ValueError) as error:
        raise InputError(f"it is not a valid Stata file: {error}") from error
    check_size(*frame.shape)
    return Sheet(_orient_frame(frame, dialect), is_typed=True)


def read_libsvm(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read the LIBSVM `file`. The first column is `label`, and the others are named by index."""
    from sklearn.datasets import load_svmlight_file  # slow to import, and needed only here

    try:
        matrix, labels = load_svmlight_file(file, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise InputError(f"it is not valid LIBSVM: {error}") from error
    # New samples may be zero in a trained feature, and then do not list it.
    trained_indices = [int(name) for name in hints.names if name.isdecimal()]
    indices = np.union1d(matrix.indices, np.array(trained_indices, int))
    check_size(len(labels), len(indices))
    matrix.resize(len(labels), indices.max(initial=0) + 1)
    frame = pd.DataFrame(matrix[:, indices].toarray(), columns=indices)
    frame.insert(0, "label", labels)
    return Sheet(_orient_frame(frame, dialect), is_typed=True)


def read_arff(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Read the ARFF or KEEL `file`. Nominal attributes become categorical columns."""
    import arff  # type: ignore[import-untyped]

    lines = map(_normalize_arff_line, io.TextIOWrapper(file, dialect.encoding))
    try:
        contents = arff.load(lines, return_type=arff.DENSE_GEN)
        types = dict(contents["attributes"])
        rows = list(islice(contents["data"], MAX_ARFF_CELLS // len(types) + 1))
    except arff.ArffException as error:
        reason = error.message.partition(" at line")[0].partition(" in line")[0].rstrip(",")
        raise InputError(f"it is not valid ARFF: {reason}") from error
    check_size(len(rows), len(types), MAX_ARFF_CELLS)
    nominal_dtypes = {name: "category" for name in types if isinstance(types[name], list)}
    frame = pd.DataFrame(rows, columns=list(types)).astype(nominal_dtypes)
    return Sheet(_orient_frame(frame, dialect), declares_categories=True)


def _normalize_arff_line(line: str) -> str:
    """Rewrite a `line` of ARFF or of KEEL's dialect in the syntax that the `arff` library takes."""
    if _KEEL_ROLE_LINE.match(line):
        return ""
    if attribute := _ARFF_ATTRIBUTE.match(line):
        name, nominal_values, type_name = attribute.groups()
        declaration = nominal_values or _ARFF_TYPE_REPLACEMENTS.get(type_name.lower(), type_name)
        return f"@attribute {name} {declaration}"
    if line.lstrip()[:9].lower() == "@relation":
        return "@relation table"
    return line.replace("<null>", "?")


def read_matlab(file: IO[bytes], dialect: Dialect, hints: ReadHints) -> Sheet:
    """Join the variables in `file` that have an entry per sample: first matrices, then vectors."""
    variables = read_matlab_variables(file)
    for name, array in variables.items():
        if array.ndim > 2 or _MATLAB_TEST_VARIABLE.fullmatch(name):
            raise InputError("it holds images or a test set; read it with --data Arrays")
    matrices = {name: array for name, array in variables.items() if array.ndim == 2}
    vectors = {name: array for name, array in variables.items() if array.ndim == 1}
    if not matrices and len(vectors) == 1:  # a single sample
        matrices = {name: array[None] for name, array in vectors.items()}
        vectors = {name: array[None] for name, array in variables.items() if not array.ndim}
    if not matrices and not vectors:
        raise InputError("it holds no matrix")

    size_votes: Counter[int] = Counter()
    for array in (matrices | vectors).values():
        size_votes.update(dict.fromkeys(array.shape, 1))
    for vector in vectors.values():
        # A vector of distinct strings holds the names of a matrix's columns, not labels.
        if vector.dtype.kind in "OU" and len(set(vector)) == len(vector) > 1:
            size_votes[len(vector)] -= 1
    row_count = size_votes.most_common(1)[0][0]

    columns = {name: vector for name, vector in vectors.items() if len(vector) == row_count}
    blocks = []
    block_names = []
    for name, matrix in matrices.items():
        if row_count not in matrix.shape:
            raise InputError(
                f"its matrix {name} is {matrix.shape}, but the others have {row_count} rows"
            )
        if len(matrix) != row_count:
            matrix = matrix.T
        # MATLAB's neural network toolbox takes labels as a one-hot matrix.
        if len(matrices) > 1 and not columns and _is_one_hot(matrix):
            columns[name] = matrix.argmax(1) + 1
            continue
        blocks.append(pd.DataFrame(matrix))
        prefix = f"{name}_" if len(matrices) > 1 else ""
        block_names += [prefix + suffix for suffix in create_default_names(matrix.shape[1])]
    frame = pd.concat([*blocks, pd.DataFrame(columns)], axis=1).infer_objects()
    check_size(*frame.shape)
    frame = frame.set_axis([*block_names, *columns], axis=1)
    return Sheet(_orient_frame(frame, dialect), has_header=not blocks, is_typed=True)


def _is_one_hot(matrix: NDArray[Any]) -> bool:
    return bool(np.isin(matrix, (0, 1)).all() and (matrix.sum(1) == 1).all())


def _orient_frame(frame: pd.DataFrame, dialect: Dialect) -> pd.DataFrame:
    """Return `frame` with a numbered row for each sample, and a named index as a column."""
    if dialect.transpose:
        frame = transpose_frame(frame)
    if dialect.detects_index:
        frame = insert_named_index(frame)
    return _reset_axes(frame)


def _reset_axes(frame: pd.DataFrame) -> pd.DataFrame:
    """Number the rows of `frame` from 1, and convert its column labels to strings."""
    return frame.set_axis(np.arange(1, len(frame) + 1)).rename(columns=str)
