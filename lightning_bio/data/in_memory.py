"""Accepting DataFrames and arrays instead of paths, and storing a DataFrame as Parquet.

A job stores a DataFrame without its ignored columns. The file's metadata lists them, so that
column names and indices keep their meaning.
"""

import io
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow
from numpy.typing import NDArray
from torch import Tensor

from lightning_bio.data.tables.sheet import OmittedColumn, Sheet
from lightning_bio.errors import InputError

if TYPE_CHECKING:
    PathOrFrame = str | Path | pd.DataFrame
else:  # the command line's parser reads annotations, and takes only paths
    PathOrFrame = str | Path

# The values of `path` for data in memory, which messages print instead of a file name.
FRAME_PLACEHOLDER = "the DataFrame"
ARRAYS_PLACEHOLDER = "the arrays"
STORED_FRAME_KEY = b"lightning_bio.omitted_columns"
"""A file with this metadata has its samples in rows, even if the DataFrame had them in columns."""

_ARRAY_NAMES = {
    name + suffix for name in ("x", "y", "groups") for suffix in ("", "_train", "_val", "_test")
}
_MIXED_DTYPES = "mixed", "mixed-integer", "interval"


def serialize_frame(frame: pd.DataFrame, metadata: Mapping[bytes, bytes] | None = None) -> bytes:
    """Return `frame` as Parquet, with any `metadata` in its schema.

    A `Table` reads even a DataFrame from these bytes, so that a job's stored copy gives the same
    samples. Column labels, and the cells of columns with mixed types, become strings.
    """
    from pyarrow import parquet

    frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
    if frame.columns.has_duplicates:
        raise InputError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}")
    for name in frame.columns[[dtype in ("object", "category") for dtype in frame.dtypes]]:
        column = frame[name].astype(object)
        if pd.api.types.infer_dtype(column) in _MIXED_DTYPES:
            frame[name] = column.map(str, na_action="ignore")
    buffer = io.BytesIO()
    try:
        if metadata:
            table = pyarrow.Table.from_pandas(frame, preserve_index=False)
            table = table.replace_schema_metadata({**table.schema.metadata, **metadata})
            parquet.write_table(table, buffer)
        else:
            frame.to_parquet(buffer, index=any(frame.index.names))
    except (pyarrow.ArrowException, ValueError, TypeError) as error:
        raise InputError(f"cannot read {FRAME_PLACEHOLDER}: {error}") from error
    return buffer.getvalue()


def serialize_sheet(sheet: Sheet, omitted: Mapping[str, OmittedColumn]) -> bytes:
    """Return `sheet` as Parquet, without the values of the `omitted` columns."""
    frame = sheet.frame.drop(columns=list(omitted))
    frame = frame.reindex(range(1, frame.index[-1] + 1))  # empty rows are time steps of a series
    metadata = json.dumps({name: asdict(column) for name, column in omitted.items()})
    return serialize_frame(frame, {STORED_FRAME_KEY: metadata.encode()})


def restore_sheet(frame: pd.DataFrame, metadata: bytes) -> Sheet:
    """Return the sheet of a stored `frame`, with an empty column for each that `metadata` lists."""
    omitted = {name: OmittedColumn(**fields) for name, fields in json.loads(metadata).items()}
    names = list(frame.columns)
    for name in sorted(omitted, key=lambda name: omitted[name].index):
        names.insert(omitted[name].index, name)
    empty_columns = pd.DataFrame(None, frame.index, list(omitted), object)
    return Sheet(pd.concat([frame, empty_columns], axis=1)[names], is_typed=True, omitted=omitted)


def resolve_column_names(frame: pd.DataFrame, selectors: Any) -> Any:
    """Replace each integer in `selectors`, which may be nested lists, by a column name of `frame`.

    An integer is a column's label, or else its position. Positions must be resolved before `frame`
    is stored, since a named index then becomes a leading column.
    """
    if isinstance(selectors, list | tuple | pd.Index):
        return [resolve_column_names(frame, selector) for selector in selectors]
    if isinstance(selectors, int):
        if selectors in frame.columns:
            return str(selectors)
        if -frame.shape[1] <= selectors < frame.shape[1]:
            return str(frame.columns[selectors])
    return selectors


def accept_array_arguments(init: Callable[..., None]) -> Callable[..., None]:
    """Let the constructor `init` take `(x, y)`, a mapping, or keywords such as `x_test` for a path.

    The arrays are stored in the attribute `arrays`. They are absent from the signature, from which
    the command line derives its options.
    """

    @wraps(init)
    def init_with_arrays(self: Any, *args: Any, **options: object) -> None:
        """Call `init` with a placeholder path, and store any array arguments in `arrays`."""
        values = {name: options.pop(name) for name in list(options) if name.lower() in _ARRAY_NAMES}
        if args and isinstance(args[0], Mapping):
            values |= args[0]
            args = args[1:]
        elif args and not isinstance(args[0], str | Path):
            values |= dict(zip(("x", "y"), args, strict=False))
            args = args[2:]
        if values:
            args = ARRAYS_PLACEHOLDER, *args
        init(self, *args, **options)
        arrays = {
            name.lower(): _convert_to_array(name, value)
            for name, value in values.items()
            if value is not None
        }
        self.arrays = arrays or None

    return init_with_arrays


def _convert_to_array(name: str, value: object) -> NDArray[Any]:
    """Return a copy of the argument `name` as an array of numbers or strings."""
    if name[0] in "xX" and any(isinstance(label, str) for label in getattr(value, "columns", ())):
        raise InputError(f"Arrays would lose the names of {name}'s columns; use Table")
    array = np.array(value.numpy(force=True) if isinstance(value, Tensor) else value)
    if array.dtype == object:  # which is how pandas exports strings
        if pd.isna(array).any():
            raise InputError(f"{name} has missing values")
        array = np.array(array.tolist())
    if array.dtype == object:
        raise InputError(f"{name} must hold numbers or text, not {type(array.flat[0]).__name__}")
    return array
