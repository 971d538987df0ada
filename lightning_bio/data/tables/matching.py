"""Matching the columns of new samples to those that a model was trained on.

Columns are matched by name if possible, and otherwise by position. For that, each possible
*assignment* of the trained names to the positions is checked against the columns' values.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_bio.data.numbering import are_serial_numbers
from lightning_bio.data.tables.cells import (
    class_key,
    detect_decimal_mark,
    find_missing_tokens,
    is_missing,
    is_numeric,
    key_of,
    match_cells,
    parse_number,
)
from lightning_bio.data.tables.columns import Rows
from lightning_bio.data.tables.features import ColumnEncoding
from lightning_bio.data.tables.reading import read_sheet
from lightning_bio.data.tables.sheet import (
    Dialect,
    ReadHints,
    Sheet,
    create_default_names,
    insert_named_index,
    transpose_frame,
)
from lightning_bio.errors import InputError

TableEncoding = dict[str, Any]
"""The `encoding` of a `Table`, which a checkpoint stores. Those of older formats lack some keys.

- `columns`: The `ColumnEncoding` of each feature column.
- `names`: All columns of the training table, in order.
- `target`: The target's name, or a list of several.
- `group`, `row_names`, `kept`: The group column, those that identify rows, and those in `keep`.
- `has_header`, `spellings`, `decimal`: As in the training table's `Sheet`.
- `left_out`: The result of `detect_traits` for each column that is neither feature nor target.
- `first_span`: The minimum and maximum of the first feature, or None if it is not numeric.
"""

_SAMPLE_SIZE = 1000
_INDEX_NAME = ""  # no trained column has this name


def get_feature_columns(encoding: TableEncoding) -> list[str]:
    return [column["name"] for column in encoding["columns"]]


def get_target_columns(encoding: TableEncoding) -> list[str]:
    target = encoding["target"]
    return target if isinstance(target, list) else [target]


def detect_traits(column: pd.Series, min_distinct_fraction: float) -> list[str]:
    """List the properties of the first values of `column`, to recognize it later without its name.

    Checkpoints store these strings.
    """
    cells = [cell for cell in map(str, column.head(_SAMPLE_SIZE).dropna()) if not is_missing(cell)]
    numbers = [parse_number(cell, ".") for cell in cells]
    checks = {
        "text": all(number is None for number in numbers),
        "numbers": None not in numbers,
        "whole numbers": all(number is not None and number.is_integer() for number in numbers),
        "different values": len(set(cells)) >= min_distinct_fraction * len(cells),
    }
    return [trait for trait, is_true in checks.items() if is_true]


def learn_traits(rows: Rows, ignored: list[str], row_names: list[str]) -> dict[str, list[str]]:
    """Return the traits of the `ignored` and `row_names` columns that have values, by name."""
    frame = rows.sheet.frame
    # An ignored column need not be distinct in new samples, so its threshold is unreachable.
    thresholds = dict.fromkeys(ignored, 2.0) | dict.fromkeys(row_names, 0.9)
    traits = {name: column.traits for name, column in rows.sheet.omitted.items()}
    for name, threshold in thresholds.items():
        if frame[name].head(_SAMPLE_SIZE).notna().any():
            detect = partial(detect_traits, frame[name], threshold)
            traits[name] = rows.get_cached((name, ("traits", threshold)), detect)
    return traits


def learn_position_hints(
    rows: Rows,
    first_feature: ColumnEncoding,
    ignored: list[str],
    row_names: list[str],
    keep: set[str],
) -> TableEncoding:
    """Return the entries of a table's encoding that matching by position needs.

    Args:
        rows: The training rows.
        first_feature: The first feature column, which must be distinguished from an index.
        ignored: The columns that options exclude from the features.
        row_names: The columns that only identify the rows.
        keep: The columns in the option `keep`.
    """
    traits = learn_traits(rows, ignored, row_names)
    span = None
    if "mean" in first_feature:
        values = rows.get_numbers(first_feature["name"])[rows.rows]
        values = values[~np.isnan(values)]
        if len(values):
            span = [float(values.min()), float(values.max())]
    return {"left_out": traits, "kept": sorted(keep), "first_span": span}


def read_matched_sheet(
    source: object, dialect: Dialect, encoding: TableEncoding, class_names: list[str]
) -> Sheet:
    """Read new samples as a sheet whose columns have the names that they had in training.

    Args:
        source: A path, a DataFrame, or anything that pandas converts to one.
        dialect: How to parse a file.
        encoding: The encoding of the training table.
        class_names: The trained classes. For regression there are none.
    """
    decimal = encoding.get("decimal", ".")
    if isinstance(source, str | Path):
        sheet = read_sheet(Path(source), dialect, _build_read_hints(encoding, class_names))
    else:
        sheet = convert_to_sheet(source, decimal)
    features = get_feature_columns(encoding)
    # Under the trained names the samples are rows, which is how an exported model receives them.
    has_trained_names = encoding["has_header"] and set(features) <= set(sheet.frame.columns)
    if dialect.transpose and not (isinstance(source, str | Path) or has_trained_names):
        sheet = convert_to_sheet(transpose_frame(pd.DataFrame(source)), decimal)
    unindexed = sheet.drop_index_columns() if dialect.detects_index else sheet
    names = list(unindexed.frame.columns)
    # The default names of pandas and R identify no column, unless training had them too.
    r_default_names = [f"V{index + 1}" for index in range(len(names))]
    has_default_names = names in (create_default_names(len(names)), r_default_names)
    if encoding["has_header"] and sheet.has_header:
        if not dialect.detects_index:
            return sheet
        if not has_default_names or set(names) & set(features):
            _check_no_blank_features(sheet, features)
            return replace(sheet, frame=insert_named_index(sheet.frame))
    # Even if training had no header, columns may be named by their positions in training.
    if set(features) <= set(names) <= set(encoding["names"]) and not has_default_names:
        return unindexed
    if sheet.has_header:
        check_header_is_not_data(names)
    return _match_by_position(unindexed, encoding, class_names, dialect.detects_index)


def convert_to_sheet(source: object, decimal: str = ".") -> Sheet:
    """Convert `source`, a DataFrame, a tensor or anything that pandas takes, to a sheet.

    If the training table's `decimal` mark was a comma, that of `source` is detected from its text.
    """
    if isinstance(source, Tensor):
        source = source.detach().cpu().numpy()
    try:
        frame = pd.DataFrame(source).rename(columns=str)
    except ValueError as error:
        raise InputError(f"the input is not a table: {error}") from error
    if frame.columns.has_duplicates:
        raise InputError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    has_header = list(frame.columns) != create_default_names(frame.shape[1])
    if decimal == ".":
        return Sheet(frame, ".", has_header)
    texts = (cell for cell in frame.head(_SAMPLE_SIZE).to_numpy().flat if isinstance(cell, str))
    return Sheet(frame, detect_decimal_mark(texts, ";"), has_header)


def check_header_is_not_data(names: list[str]) -> None:
    """Raise InputError if the column `names` seem to be the values of a sample."""
    if names == create_default_names(len(names)):
        return
    numeric_names = [name for name in names if is_numeric(name)]
    steps = np.diff(pd.to_numeric(names, errors="coerce"))
    is_axis = (steps == 1).all() or (len(steps) >= 8 and (steps > 0).all())  # such as wavelengths
    if len(numeric_names) >= len(names) / 2 and not (len(steps) and is_axis):
        raise InputError(
            f"a column is named {numeric_names[0]!r}, so the first sample was parsed as a header;"
            " add a header to the input"
        )


def _check_no_blank_features(sheet: Sheet, features: list[str]) -> None:
    """Raise InputError if one of `features` is blank, as a workbook's uncalculated formulas are."""
    blank_features = sheet.blank.intersection(features)
    if len(sheet.frame) > 1 and blank_features:
        raise InputError(
            f"column {min(blank_features)!r} has no values; if it holds formulas, save the file"
            " from a spreadsheet program to calculate them, and otherwise write NA in a cell of it"
        )


def _build_read_hints(encoding: TableEncoding, class_names: list[str]) -> ReadHints:
    """Return what `encoding` and `class_names` imply about a file of new samples."""
    categories = {
        column["name"]: column["categories"]
        for column in encoding["columns"]
        if "categories" in column
    }
    if class_names:
        categories[encoding["target"]] = class_names
    all_categories = [category for names in categories.values() for category in names]
    hints = ReadHints(
        headerless_text_columns=tuple(
            (len(names), index)
            for names in _list_column_orders(encoding)
            for index, name in enumerate(names)
            if name in categories
        ),
        category_keys=frozenset(map(key_of, all_categories)) - {""},
        literal_tokens=find_missing_tokens(all_categories),
    )
    if not encoding["has_header"]:
        return hints
    return replace(
        hints,
        names=tuple(get_feature_columns(encoding)),
        text_columns=(*categories, *encoding.get("group", ())),
    )


def _list_column_orders(encoding: TableEncoding) -> list[list[str]]:
    """List the columns that unnamed samples may have for `encoding`, in order of preference.

    They have all trained columns or only the features, each with or without the targets.
    """
    names = encoding["names"]
    features = get_feature_columns(encoding)
    targets = set(get_target_columns(encoding)) - set(features)  # a series' are features too
    features_and_targets = {*features, *targets}
    return [
        names,
        [name for name in names if name not in targets],
        features,
        [name for name in names if name in features_and_targets],
    ]


def _match_by_position(
    sheet: Sheet, encoding: TableEncoding, class_names: list[str], detects_index: bool
) -> Sheet:
    """Name the columns of `sheet` by the one assignment that is consistent with their values.

    With `detects_index`, the first column may be an index that training did not have.

    Raises:
        InputError: If no assignment is consistent, or several that differ in the features.
    """
    mismatches = []

    def iterate_assignments(unnamed: Sheet, prefix: list[str]) -> Iterator[Sheet]:
        for names in _list_column_orders(encoding):
            if len(prefix + names) == unnamed.frame.shape[1]:
                assignment = unnamed.rename_columns(prefix + names)
                if mismatch := _describe_mismatch(assignment, encoding, class_names):
                    mismatches.append(mismatch)
                else:
                    yield assignment

    measurements = {column["name"] for column in encoding["columns"] if "mean" in column}
    measurements -= set(encoding.get("kept", ()))
    for variant in (sheet, sheet.trim_empty_columns()):
        assignments = list(iterate_assignments(variant, []))
        if assignments and not detects_index:
            return assignments[0]
        is_first_measurement = all(
            assignment.frame.columns[0] in measurements for assignment in assignments
        )
        is_first_suspect = bool(assignments) and _has_out_of_range_index(
            variant, encoding.get("first_span")
        )
        if detects_index and is_first_measurement and (is_first_suspect or _has_index(variant)):
            assignments += iterate_assignments(variant, [_INDEX_NAME])
        if assignments:
            return _select_assignment(assignments, measurements, encoding)
    if not mismatches:
        raise InputError(
            f"the input has {sheet.frame.shape[1]} columns and no names to match, but the training"
            f" table had {len(encoding['names'])}"
        )
    raise InputError(
        f"with no names to match, {mismatches[0]}; pass only the features, in the trained order,"
        " and for `test` also the target at its trained position"
    )


def _describe_mismatch(sheet: Sheet, encoding: TableEncoding, class_names: list[str]) -> str | None:
    """Return why a target or an excluded column of `sheet` contradicts its name, or None."""
    expected_traits = dict.fromkeys(get_target_columns(encoding), ("numbers",))
    expected_traits |= encoding.get("left_out", {})
    for index, name in enumerate(sheet.frame.columns):
        if name == encoding["target"] and class_names:
            cells = sheet.frame[name].head(_SAMPLE_SIZE).dropna().astype(str).unique()
            labels = [cell for cell in cells if not is_missing(cell)]
            class_indices = match_cells(labels, class_names, class_key)
            if None in class_indices:
                return (
                    f"column {index} would be the target {name!r}, but the model was not trained"
                    f" on the class {labels[class_indices.index(None)]!r}"
                )
        elif name in expected_traits and sheet.frame[name].notna().any():
            missing_traits = set(expected_traits[name]) - set(detect_traits(sheet.frame[name], 0.5))
            if missing_traits:
                return (
                    f"column {index} would be {name!r}, which is not a feature and held"
                    f" {min(missing_traits)}"
                )
    return None


def _parse_first_numbers(column: pd.Series) -> pd.Series:
    """Return the first cells of `column` as floats, with NaN for those that are not numbers."""
    return pd.to_numeric(column.head(_SAMPLE_SIZE).astype(str), errors="coerce").astype(float)


def _has_index(sheet: Sheet) -> bool:
    """Return whether the first column of `sheet` counts from 0 or 1, or holds serial numbers."""
    values = _parse_first_numbers(sheet.frame.iloc[:, 0]).to_numpy()
    is_range = len(values) > 2 and values[0] in (0, 1) and (np.diff(values) == 1).all()
    return bool(is_range) or are_serial_numbers(values)


def _has_out_of_range_index(sheet: Sheet, span: list[float] | None) -> bool:
    """Return whether the first column of `sheet` may be a subsampled index, mostly outside `span`.

    `span` is the range of the first feature in training.
    """
    values = _parse_first_numbers(sheet.frame.iloc[:, 0])
    if not span or not are_serial_numbers(values.to_numpy(), is_suspected=True):
        return False
    return bool(values.between(*span).mean() < 0.5)


def _select_assignment(
    assignments: list[Sheet], measurements: set[str], encoding: TableEncoding
) -> Sheet:
    """Return the first of the `assignments` with the fewest serial numbers in `measurements`.

    Raises:
        InputError: If those assignments disagree on the position of a feature.
    """
    features = get_feature_columns(encoding)

    def get_feature_indices(assignment: Sheet) -> tuple[int, ...]:
        return tuple(assignment.frame.columns.get_indexer(pd.Index(features)))

    def count_serial_columns(assignment: Sheet) -> int:
        columns = (_parse_first_numbers(assignment.frame[name]) for name in measurements)
        return sum(are_serial_numbers(column.to_numpy()) for column in columns)

    if len(set(map(get_feature_indices, assignments))) > 1:
        # Training would not have used serial numbers as a feature.
        counts = list(map(count_serial_columns, assignments))
        assignments = [
            assignment
            for assignment, count in zip(assignments, counts, strict=True)
            if count == min(counts)
        ]
    indices_by_feature = zip(*map(get_feature_indices, assignments), strict=True)
    for name, indices in zip(features, indices_by_feature, strict=True):
        if min(indices) < max(indices):
            raise InputError(
                f"with no names to match, the feature {name!r} may be column {min(indices)} or"
                f" {max(indices)}; pass only the features, or all the trained columns"
            )
    return assignments[0]
