"""Reading new inputs for a trained model from arrays, image files or a numeric table."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor

from lightning_bio.data.array_files import ARRAY_SUFFIXES, convert_to_samples, read_arrays
from lightning_bio.data.images import ImageDecoder, Pictures, is_image, list_image_files
from lightning_bio.data.preprocessing import Levels, scale_by_dtype
from lightning_bio.data.tables.cells import key_of
from lightning_bio.data.tables.columns import Rows, find_columns
from lightning_bio.data.tables.matching import check_header_is_not_data, convert_to_sheet
from lightning_bio.data.tables.reading import read_sheet
from lightning_bio.data.tables.sheet import Dialect, ReadHints, Sheet
from lightning_bio.errors import InputError


def read_scaled_inputs(
    source: object,
    shape: Sequence[int],
    feature_names: Sequence[str] = (),
    levels: Levels | None = None,
    image_decoder: ImageDecoder = "all_pages",
) -> tuple[Pictures | Tensor, list[object]]:
    """Read `source` as `read_raw_inputs` does, and scale a tensor by `levels` or by its dtype.

    `Pictures` are scaled later, by their DataModule's `encode`.
    """
    x, sample_names = read_raw_inputs(source, shape, feature_names, image_decoder)
    if isinstance(x, Pictures):
        return x, sample_names
    if levels is None:
        return scale_by_dtype(x), sample_names
    return levels.scale_if_raw(x, ones_are_white=True), sample_names


def read_raw_inputs(
    source: object,
    shape: Sequence[int],
    feature_names: Sequence[str] = (),
    image_decoder: ImageDecoder = "all_pages",
    stored_shape: Sequence[int] = (),
) -> tuple[Pictures | Tensor, list[object]]:
    """Read the samples of `source`, without scaling their values.

    Args:
        source: The path of an image, a directory of images, an array file or a table; or a
            DataFrame, a tensor or an array.
        shape: The model's input shape.
        feature_names: The columns to select from a table that has a header.
        image_decoder: How image files are decoded.
        stored_shape: A sample's shape in the training file, in which flat rows are read.

    Returns:
        The inputs (samples, *shape), and a name for each sample: its file or its row.
    """
    path = Path(source) if isinstance(source, str | Path) else None
    if path and (path.is_dir() or is_image(path, path.parent)):
        files = list_image_files(path) if path.is_dir() else [str(path)]
        if len(shape) != 3:
            raise InputError(f"the model takes samples of shape {tuple(shape)}, not images")
        if not files:
            raise InputError(f"{path} has no images")
        return Pictures(files, shape, image_decoder), list(files)

    row_names = None
    if path and path.suffix.lower() in ARRAY_SUFFIXES:
        array = _select_input_array(read_arrays(path), path.name)
    elif path:
        sheet = read_sheet(path, Dialect(), ReadHints(tuple(feature_names)))
        sheet = sheet.trim_empty_columns().drop_index_columns()
        array = _convert_sheet_to_array(sheet, feature_names)
        row_names = sheet.frame.index.tolist()
    elif isinstance(source, pd.DataFrame):
        sheet = convert_to_sheet(source).drop_index_columns()
        has_all_names = set(map(key_of, feature_names)) <= set(map(key_of, sheet.frame.columns))
        check_header_is_not_data(list(sheet.frame.columns))
        array = _convert_sheet_to_array(sheet, feature_names if has_all_names else ())
    elif isinstance(source, Tensor):
        array = source.detach().cpu().numpy()
    else:
        array = np.asarray(source)
    if stored_shape and array.shape[1:] == (math.prod(stored_shape),):
        array = array.reshape(len(array), *stored_shape)
    x = _reshape_samples(convert_to_samples(array, path.name if path else "the input"), shape)
    return x, row_names or list(range(len(x)))


def _select_input_array(arrays: dict[str, np.ndarray], file_name: str) -> np.ndarray:
    """Return the only one of `arrays`, or else the one named "x" or "x_test"."""
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    for name in ("x", "x_test"):
        if name in arrays:
            return arrays[name]
    raise InputError(f"{file_name} has no array x or x_test")


def _convert_sheet_to_array(sheet: Sheet, feature_names: Sequence[str]) -> np.ndarray:
    """Return the columns `feature_names` of `sheet`, or else all columns, as (rows, columns)."""
    columns = list(sheet.frame.columns)
    if feature_names and sheet.has_header:
        columns = find_columns(columns, feature_names)
    elif set(sheet.frame.dtypes) == {np.dtype(np.uint8)}:
        return sheet.frame.to_numpy()
    rows = Rows(sheet, np.arange(len(sheet.frame)))
    for name in columns:
        is_missing = np.isnan(rows.get_numbers(name))
        if is_missing.any():
            row = sheet.frame.index[is_missing.argmax()]
            raise InputError(
                f"column {name!r} has a missing value in row {row}, which the model does not accept"
            )
    return np.stack([rows.get_numbers(name) for name in columns], 1)


def _reshape_samples(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `x` as (samples, *shape). Its samples may be flat, or differ in axes of length 1."""
    actual_sizes = [size for size in x.shape[1:] if size != 1]
    expected_sizes = [size for size in shape if size != 1]
    if actual_sizes not in (expected_sizes, [math.prod(shape)]):
        raise InputError(
            f"the model takes samples of shape {tuple(shape)}, not {tuple(x.shape[1:])}"
        )
    return x.reshape(len(x), *shape)
