"""Encoding a sheet's columns as a network's input features."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NotRequired, TypedDict

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.batches import Feature
from lightning_bio.data.numbering import compute_offset
from lightning_bio.data.tables.cells import (
    category_key,
    class_key,
    find_missing_tokens,
    key_of,
    match_cells,
    normalize_text,
)
from lightning_bio.data.tables.columns import MAX_CATEGORIES, Rows, find_columns
from lightning_bio.data.tables.sheet import MAX_CELLS
from lightning_bio.data.targets import infer_label_type
from lightning_bio.errors import InputError

MAX_FEATURES = 50_000
_CHUNK_VALUES = 1 << 20
_MIN_CHUNK_ROWS = 256


class ColumnEncoding(TypedDict):
    """How to encode one column, as a checkpoint stores it. It has either `mean` or `categories`."""

    name: str

    mean: NotRequired[float]
    """The training mean, which replaces missing values."""
    offset: NotRequired[float]
    """What is then subtracted, so that float32 can represent the differences."""
    has_gaps: NotRequired[bool]
    """Whether the training rows had missing values."""
    joins_digits: NotRequired[bool]
    """Whether spaces and apostrophes between any digits are ignored, as in format 1."""

    categories: NotRequired[list[str]]
    """The categories of the training rows, each of which is one feature."""
    shares: NotRequired[list[float]]
    """Their relative frequencies in training. They encode a missing value if training had none."""
    untrained: NotRequired[list[str]]
    """The categories that only the file's other rows had. They are encoded as `shares`."""
    allows_unknown: NotRequired[bool]
    """Whether an unknown category is encoded as zeros, as in format 1, or is an error."""


def learn_column_encoding(rows: Rows, name: str, is_categorical: bool) -> ColumnEncoding:
    """Compute the statistics or the categories of column `name` from the training `rows`."""
    if not is_categorical:
        values = rows.get_numbers(name)[rows.rows]
        if np.isnan(values.sum()):
            values = values[~np.isnan(values)]
        return {
            "name": name,
            "mean": float(values.mean()) if len(values) else 0.0,
            "offset": compute_offset(values),
            "has_gaps": len(values) < len(rows.rows),
        }
    categories = rows.get_categories(name, category_key)
    counts = np.bincount(categories.codes[rows.rows], minlength=len(categories.cells))
    if np.count_nonzero(counts) > MAX_CATEGORIES:
        raise InputError(f"column {name!r} has over {MAX_CATEGORIES:,} categories")
    names = np.array(categories.names, object)
    return {
        "name": name,
        "categories": names[counts > 0].tolist(),
        "shares": (counts[counts > 0] / counts.sum()).tolist(),
        "untrained": names[counts == 0].tolist(),
    }


def list_feature_names(columns: list[ColumnEncoding]) -> list[str]:
    """Return a name for each feature of `columns`: `age`, `colour=red` or `time-1700000000`."""
    names = []
    for column in columns:
        if "categories" in column:
            names += [f"{column['name']}={category or '?'}" for category in column["categories"]]
        elif offset := column.get("offset"):
            names.append(f"{column['name']}{-offset:+.17g}")
        else:
            names.append(column["name"])
    return names


def describe_features(columns: list[ColumnEncoding]) -> list[Feature]:
    """Return the column, category, offset and fill value of each feature of `columns`."""
    features = []
    for column in columns:
        fill_value = _get_fill_values(column)[0] if column.get("has_gaps") else None
        for category in column.get("categories", [None]):
            features.append(Feature(column["name"], category, column.get("offset", 0), fill_value))
    return features


def encode_features(rows: Rows, columns: list[ColumnEncoding]) -> Tensor:
    """Encode `columns` of `rows` as unscaled float32 of shape (rows, features).

    A numeric column is one feature, and a categorical column is one-hot encoded.
    """
    fill_values = np.array(
        [value for column in columns for value in _get_fill_values(column)], np.float32
    )
    feature_count = len(fill_values)
    if feature_count > MAX_FEATURES or feature_count * len(rows.rows) > MAX_CELLS:
        raise InputError(
            f"{len(rows.rows):,} rows of {feature_count:,} features exceed the limits of"
            f" {MAX_FEATURES:,} features and {MAX_CELLS:,} values; use --data.ignore"
        )
    # For each column, either its numbers and None, or its codes and their one-hot vectors.
    sources: list[tuple[NDArray[Any], NDArray[np.float32] | None]] = []
    for name, column in zip(_find_sheet_names(rows, columns), columns, strict=True):
        if "categories" in column:
            sources.append(_build_one_hot_lookup(rows, name, column))
        else:
            sources.append((_read_shifted_numbers(rows, name, column), None))
    features = np.empty((len(rows.rows), feature_count), np.float32)
    chunk_size = max(_CHUNK_VALUES // feature_count, _MIN_CHUNK_ROWS)

    def encode_chunk(start: int) -> None:
        """Write one chunk of `features` from row `start`, with missing values filled."""
        indices = rows.rows[start : start + chunk_size]
        chunk = np.empty((feature_count, len(indices)), np.float32)
        feature_index = 0
        for values, lookup in sources:
            if lookup is None:
                block = values[None, indices]
            else:
                block = lookup.take(values[indices], axis=1)
            chunk[feature_index : feature_index + len(block)] = block
            feature_index += len(block)
        np.copyto(chunk, fill_values[:, None], where=np.isnan(chunk))
        features[start : start + chunk_size] = chunk.T  # transposed while it is in the CPU cache

    encode_chunk(0)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # NumPy releases the GIL
        list(pool.map(encode_chunk, range(chunk_size, len(features), chunk_size)))
    return torch.from_numpy(features)


def build_feature_frame(rows: Rows, columns: list[ColumnEncoding]) -> pd.DataFrame:
    """Return `columns` of `rows` unencoded: float64 numbers and text, with NaN where missing."""
    values = {}
    for name, column in zip(_find_sheet_names(rows, columns), columns, strict=True):
        if "categories" in column:
            values[name] = _get_category_values(rows, name)
        else:
            values[name] = rows.get_numbers(name)[rows.rows]
    return pd.DataFrame(values)


def _find_sheet_names(rows: Rows, columns: list[ColumnEncoding]) -> list[str]:
    """Return the name that each of the trained `columns` has in the sheet of `rows`."""
    return find_columns(rows.column_names, (column["name"] for column in columns), class_key)


def _get_category_values(rows: Rows, name: str) -> pd.Index:
    """Return the categories in column `name` of `rows`, with the dtype that pandas would infer."""
    column = rows.sheet.frame[name]
    if rows.sheet.is_typed and isinstance(column.dtype, pd.CategoricalDtype):
        return pd.Index(column).take(rows.rows)
    categories = rows.get_categories(name, category_key)
    labels = pd.Index([label or None for label in categories.names], dtype="str")
    label_type = infer_label_type(labels.dropna().tolist())
    if label_type == "bool":
        labels = labels.str.lower().map({"true": True, "false": False})
    elif label_type != "str":
        labels = pd.Index(pd.to_numeric(labels))
    return labels.take(categories.codes[rows.rows]).infer_objects()


def _get_fill_values(column: ColumnEncoding) -> list[float]:
    """Return the value that replaces NaN in each feature of `column`."""
    if "categories" in column:
        return column["shares"]
    return [column["mean"] - column.get("offset", 0)]


def _read_shifted_numbers(rows: Rows, name: str, column: ColumnEncoding) -> NDArray[np.float64]:
    """Return the numbers of the sheet's column `name`, minus the offset of `column`."""
    values = rows.get_numbers(name, joins_digits=column.get("joins_digits", False))
    return values - column["offset"] if column.get("offset") else values


def _build_one_hot_lookup(
    rows: Rows, name: str, column: ColumnEncoding
) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Match the categories of the sheet's column `name` to the trained ones of `column`.

    Returns:
        The category code of each row of the sheet, and the one-hot vector of each code, of shape
        (trained categories, codes). The vector of an untrained category is NaN.

    Raises:
        InputError: If one of `rows` has an unknown category, unless `column` allows that.
    """
    is_strict = not column.get("allows_unknown")
    trained_names = column["categories"]
    key = category_key if is_strict else key_of
    valid_names = [*trained_names, *column.get("untrained", [])]
    categories = rows.get_categories(name, key, valid_names)
    cells = categories.cells if is_strict else categories.names
    if is_strict and "" not in valid_names and not set(valid_names).issuperset(cells):
        # A missing value is valid even if training had none. But if pandas has parsed a category
        # such as "None" as missing, the missing value must match that category.
        is_missing_distinct = all(map(key, valid_names)) or (
            rows.sheet.declares_categories and find_missing_tokens(valid_names)
        )
        if is_missing_distinct:
            valid_names = [*valid_names, ""]
    matches = match_cells(cells, valid_names, key)
    indices = np.array([-1 if index is None else index for index in matches], int)
    if is_strict and None in matches:
        is_unknown = indices[categories.codes[rows.rows]] < 0
        if is_unknown.any():
            row = rows.rows[is_unknown.argmax()]
            listing = ", ".join(map(repr, trained_names[:8]))
            if len(trained_names) > 8:
                listing += ", …"
            raise InputError(
                f"column {name!r} has {normalize_text(cells[categories.codes[row]])!r} in row"
                f" {rows.sheet.frame.index[row]}, which does not match exactly one of the"
                f" categories that the model was trained on: {listing}"
            )
    lookup = (indices == np.arange(len(trained_names))[:, None]).astype(np.float32)
    lookup[:, indices >= len(trained_names)] = np.nan
    return categories.codes, lookup
