"""Encoding a sheet's target columns as classes or numbers, and checking its labels."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.data.tables.cells import (
    Categories,
    class_key,
    find_missing_tokens,
    is_missing,
    key_of,
    parse_number,
)
from lightning_bio.data.tables.columns import MAX_MIXED_CATEGORIES, Rows
from lightning_bio.data.tables.sheet import Sheet
from lightning_bio.data.targets import (
    MAX_CLASSES,
    LabelType,
    TaskName,
    has_fixed_number_format,
    infer_label_type,
    infer_task,
    to_regression_targets,
)
from lightning_bio.errors import InputError
from lightning_bio.notices import warn_once

_SUMMARY_TITLE = re.compile(r"(?i)\s*((grand |sub-?)?totals?|sum|average|avg|mean|median)\s*:?\s*")
_FOOTER_ROWS = 5
# Shorter words are codes, such as A, B, II and III, in which every letter matters.
_LONG_WORD = re.compile(r"[^\W\d_]{4,}")
_PUNCTUATION = ' .,;:"`'


class Targets(NamedTuple):
    """The targets of a sheet's labelled rows."""

    rows: NDArray[np.intp]
    """The indices of the rows that have a target."""
    y: Tensor
    """Class indices of shape (rows,), or float32 of shape (rows, targets)."""
    names: list[str]
    """The names of the classes, or of the numeric targets."""
    label_type: LabelType = "str"


def read_targets(
    sheet: Sheet,
    columns: Sequence[str],
    task: TaskName | None,
    by_spelling: bool = False,
    trained_classes: list[str] | None = None,
) -> Targets:
    """Read the target `columns` of `sheet`.

    Args:
        sheet: The table.
        columns: The names of the targets.
        task: Classification or regression. If None, it is inferred from the values.
        by_spelling: Whether labels are compared as case-insensitive text, and not by value.
        trained_classes: The class names of a trained model.
    """
    table = Rows.from_sheet(sheet)
    if len(columns) > 1 and task == "classification":
        raise InputError(
            f"data.task=classification takes one data.target, not {len(columns)}; several targets"
            " need regression"
        )
    if len(columns) == 1 and (task or _infer_column_task(table, columns[0])) == "classification":
        return _read_classes(table, columns[0], by_spelling, trained_classes)
    values = np.stack([read_numeric_target(table, name) for name in columns], 1)
    description = " or ".join(map(repr, columns))
    indices = _select_labelled_rows(~np.isnan(values).any(1), sheet, description)
    y = to_regression_targets(values[indices], f"the target {description}")
    return Targets(indices, y, list(columns))


def read_numeric_target(table: Rows, name: str) -> NDArray[np.float64]:
    """Return the whole column `name` as floats, with NaN for missing values.

    Raises:
        InputError: If a cell is not a finite number.
    """
    codes, cells = table.get_factorized(name)
    values = np.append(_parse_numbers(cells, table.sheet), np.nan)[codes]
    if np.isinf(values).any():
        column = table.sheet.frame[name]
        index = np.isinf(values).argmax()
        raise InputError(
            f"the target {name!r} must hold numbers for regression, but row {column.index[index]}"
            f" has {str(column.iloc[index])!r}"
        )
    return values


def _parse_numbers(cells: pd.Index, sheet: Sheet) -> NDArray[np.float64]:
    """Return `cells` as floats, with infinity for each that is not a number."""
    if sheet.decimal == "." and cells.dtype.kind in "iufO":
        with suppress(ValueError, TypeError):  # many times faster than `parse_number`
            return cells.to_numpy().astype(np.float64)
    numbers = (parse_number(cell, sheet.decimal) for cell in cells.tolist())
    return np.array([np.inf if number is None else number for number in numbers])


def _infer_column_task(table: Rows, name: str) -> TaskName:
    """Infer the task from the dtype and the values of the target column `name`."""
    sheet = table.sheet
    codes, cells = table.get_factorized(name)
    is_categorical = isinstance(sheet.frame[name].dtype, pd.CategoricalDtype)
    if is_categorical or len(cells) <= 2 or (sheet.is_typed and isinstance(cells[0], str)):
        return "classification"
    numbers = _parse_numbers(cells, sheet)
    is_text = np.isinf(numbers)
    has_many_values = len(cells) > MAX_MIXED_CATEGORIES
    is_text_typos = has_many_values and is_text.mean() < 0.1
    if is_text.any() and not is_text_typos:
        starts_with_digit = [bool(re.match(r"\s*[-+]?\d", str(cell))) for cell in cells]
        if np.mean(starts_with_digit) > 0.9 and has_many_values and len(cells) > len(codes) / 10:
            raise InputError(
                f"the target {name!r} has {len(cells):,} distinct strings, such as"
                f" {str(cells[is_text.argmax()])!r}; convert them to numbers, or set"
                " --data.task=classification"
            )
        return "classification"
    values = np.append(numbers, np.nan)[codes]
    values = values[np.isfinite(values)]
    return infer_task(values, f"the target {name!r}") if len(values) else "classification"


def _read_classes(
    table: Rows, name: str, by_spelling: bool, trained_classes: list[str] | None
) -> Targets:
    """Encode the column `name` as class indices. The other arguments are as in `read_targets`."""
    sheet = table.sheet
    codes, cells = table.get_factorized(name)
    if len(cells) > MAX_CLASSES or len(cells) > max(20, len(codes) / 2):
        raise InputError(
            f"the target {name!r} has {len(cells):,} distinct values, which is too many for"
            " classification"
        )
    if not (by_spelling or trained_classes or sheet.is_typed):
        texts = [str(cell) for cell in cells if not is_missing(cell)]
        if has_fixed_number_format(texts, sheet.decimal):
            cells = pd.Index([parse_number(cell, sheet.decimal) for cell in cells])
    declared_classes = cells if sheet.declares_categories else trained_classes or ()
    key = key_of if by_spelling else class_key
    labels = Categories.from_factorized(codes, cells, key, find_missing_tokens(declared_classes))
    index_by_label = {label: index for index, label in enumerate(filter(None, labels.names))}
    classes = np.array([index_by_label.get(label, -1) for label in labels.names])[labels.codes]
    indices = _select_labelled_rows(classes >= 0, sheet, repr(name))
    class_names = list(index_by_label)
    is_text = sheet.is_typed and all(isinstance(cell, str) for cell in labels.cells)
    label_type = "str" if is_text else infer_label_type(class_names)
    return Targets(indices, torch.from_numpy(classes[indices]), class_names, label_type)


def _select_labelled_rows(
    is_labelled: NDArray[np.bool_], sheet: Sheet, target_description: str
) -> NDArray[np.intp]:
    """Return the indices at which `is_labelled` is true, and warn if that drops any row."""
    if not is_labelled.any():
        raise InputError(f"the target {target_description} is empty")
    if not is_labelled.all():
        warn_once(
            f"{np.count_nonzero(~is_labelled):,} rows have no {target_description} and are"
            f" dropped; the first is row {sheet.frame.index[~is_labelled][0]}"
        )
    return np.flatnonzero(is_labelled)


def check_no_summary_rows(table: Rows, target: str) -> None:
    """Raise InputError if a row of `table` is an aggregate of others, and not a sample.

    Such a row has a title like "Total" that is unique in its column, and is either in the `target`
    column or in one of the last rows.
    """
    frame = table.sheet.frame
    titles = [(target, cell) for cell in table.get_factorized(target)[1] if _is_summary_title(cell)]
    footer = frame.tail(_FOOTER_ROWS).select_dtypes(exclude="number")
    for name, cells in footer.items():
        titles += [(str(name), cell) for cell in cells if _is_summary_title(cell)]
    for name, title in titles:
        indices = np.flatnonzero(frame[name].isin([title]))
        if len(indices) == 1:
            raise InputError(
                f"row {frame.index[indices[0]]} seems to be a summary row, since it has {title!r}"
                f" in column {name!r}; remove it, or change that cell if the row is a sample"
            )


def _is_summary_title(cell: object) -> bool:
    return isinstance(cell, str) and bool(_SUMMARY_TITLE.fullmatch(cell))


def check_no_misspelt_label(target: str, labels: Sequence[str], counts: Sequence[int]) -> None:
    """Raise InputError if one of `labels`, which occur `counts` times, seems to duplicate another.

    That is so if they differ only in surrounding punctuation, or if one occurs once and is a
    single edit away from a label that repeats.
    """
    by_stripped: dict[str, str] = {}
    by_variant: dict[str, str] = {}
    for count, label in sorted(zip(counts, labels, strict=True), key=lambda pair: -pair[0]):
        intended = by_stripped.setdefault(_strip_punctuation(label), label)
        variants = _list_variants(label)
        if count > 1:
            by_variant.update(dict.fromkeys(variants, label))
        elif intended == label:
            intended = next((by_variant[text] for text in variants if text in by_variant), label)
        if intended != label:
            raise InputError(
                f"the target {target!r} has the label {label!r} in {count:,} of its rows, which"
                f" seems to be a misspelling of {intended!r}; correct it, or name the target in"
                " --data.keep if it is a separate class"
            )


def warn_of_singleton_classes(target: str, labels: Sequence[str], counts: Sequence[int]) -> None:
    """Warn of the `labels` that have one row, which can be trained on or scored, but not both."""
    singletons = [repr(label) for label, count in zip(labels, counts, strict=True) if count == 1]
    if singletons:
        warn_once(
            f"{len(singletons):,} of the classes of the target {target!r} have only one row:"
            f" {', '.join(singletons[:5])}"
        )


def _strip_punctuation(label: str) -> str:
    """Return `label` without surrounding punctuation, but keep a leading point, as in .5."""
    stripped = label.rstrip(_PUNCTUATION)
    return re.sub(rf"^[{_PUNCTUATION}]+(?=[^\W\d])", "", stripped) or label


def _list_variants(label: str) -> list[str]:
    """Return `label` whole and with each letter deleted. Labels one edit apart share a variant."""
    text = _strip_punctuation(label).casefold()
    indices = (index for word in _LONG_WORD.finditer(text) for index in range(*word.span()))
    return [text, *(text[:index] + text[index + 1 :] for index in indices)]
