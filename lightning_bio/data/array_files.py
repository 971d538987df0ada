"""Reading arrays from NumPy and MATLAB files, and opening compressed files."""

import bz2
import gzip
import io
import lzma
import math
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import IO

import numpy as np
import pyarrow
import torch
from torch import Tensor

from lightning_bio.errors import InputError

ARRAY_SUFFIXES = (".npz", ".npy", ".mat")
MAX_VALUES = 4_000_000_000
"""The size limit of a data set that is held in memory: 16 GB of float32."""
MAX_DECOMPRESSED_BYTES = 2_000_000_000
CORRUPT_FILE_ERRORS = (
    OSError,
    EOFError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pyarrow.input_stream, compression="zstd"),
    ".lz4": partial(pyarrow.input_stream, compression="lz4"),
}
_READ_BLOCK_BYTES = 1 << 24
_MATLAB_HDF5_VERSION = 2
_CHANNEL_COUNTS = (1, 3, 4)


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Open `path`, or the single file that it compresses or archives.

    Yields:
        The binary stream and its lower-case suffix, such as ".csv" for "a.csv.gz".
    """
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        name = PurePath(path.name.lower().replace(".tgz", ".tar.gz"))
        if name.suffix in _DECOMPRESSORS:
            file = _read_into_memory(_DECOMPRESSORS[name.suffix](file))
            name = PurePath(name.stem)
        if name.suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(file))
            entry_name = _select_single_entry([n for n in archive.namelist() if n[-1] != "/"])
            name = PurePath(entry_name)
            check_decompressed_size(archive.getinfo(entry_name).file_size)
            file = _read_into_memory(archive.open(entry_name))
        elif name.suffix == ".tar":
            tar = stack.enter_context(tarfile.open(fileobj=file, mode="r:"))
            entry_name = _select_single_entry([entry.name for entry in tar if entry.isfile()])
            name = PurePath(entry_name)
            stream = tar.extractfile(entry_name)
            assert stream is not None
            file = _read_into_memory(stream)
        yield file, name.suffix.lower()


def check_decompressed_size(size: int) -> None:
    """Raise `InputError` if `size`, in bytes, exceeds `MAX_DECOMPRESSED_BYTES`."""
    if size > MAX_DECOMPRESSED_BYTES:
        raise InputError(f"its decompressed size is over {MAX_DECOMPRESSED_BYTES:,} bytes")


def is_hidden(parts: Sequence[str]) -> bool:
    """Return whether any of a path's `parts` is a hidden entry, as editors and archivers leave."""
    return any(part.startswith((".", "__MACOSX")) for part in parts)


def _select_single_entry(names: list[str]) -> str:
    """Return the one archive entry in `names` that is not hidden, or raise `InputError`."""
    visible = [name for name in names if not is_hidden(PurePath(name).parts)]
    if len(visible) != 1:
        raise InputError(f"it must hold one file, not {len(visible):,}: {', '.join(visible[:5])}")
    return visible[0]


def _read_into_memory(stream: IO[bytes] | io.BufferedIOBase) -> IO[bytes]:
    """Return a seekable copy of `stream`, and check its size while reading."""
    buffer = io.BytesIO()
    while block := stream.read(_READ_BLOCK_BYTES):
        check_decompressed_size(buffer.tell() + len(block))
        buffer.write(block)
    buffer.seek(0)
    return buffer


def read_matlab_variables(file: IO[bytes]) -> dict[str, np.ndarray]:
    """Return the numeric and text arrays of the MATLAB `file`, without their axes of length 1.

    Each field of a struct becomes an array of its own.
    """
    from scipy.io import matlab  # slow to import, and needed only here

    try:
        if matlab.matfile_version(file)[0] == _MATLAB_HDF5_VERSION:
            return dict(_flatten_variables(_read_matlab_hdf5(file)))
        for _, shape, matlab_class in matlab.whosmat(file):
            item_size = 1 if matlab_class.endswith("int8") else 8
            check_decompressed_size(math.prod(shape) * item_size)
        # Without `mat_dtype`, integer-valued doubles would have the narrow dtype of their storage.
        variables = matlab.loadmat(file, mat_dtype=True, simplify_cells=True, spmatrix=False)
        return dict(_flatten_variables(variables))
    except (matlab.MatReadError, TypeError, IndexError) as error:
        raise InputError(f"it is not a complete MATLAB file ({error})") from error


def _read_matlab_hdf5(file: IO[bytes]) -> dict[str, object]:
    """Return the variables of `file`, which has MATLAB's format 7.3."""
    import h5py  # type: ignore[import-untyped]
    import mat73  # type: ignore[import-untyped]

    sizes: list[int] = []
    with h5py.File(file) as contents:
        contents.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    check_decompressed_size(sum(sizes))
    return mat73.loadmat(file, verbose=False)


def _flatten_variables(variables: Mapping[str, object]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a (name, dense array) pair for each of `variables`, and for each field of a struct."""
    from scipy.io.matlab import MatlabOpaque
    from scipy.sparse import sparray, spmatrix

    for name, value in variables.items():
        if name.startswith("__"):
            continue
        if value is None or isinstance(value, MatlabOpaque):
            raise InputError("it holds a MATLAB object, such as a table; save it with writetable")
        if isinstance(value, Mapping):
            for field, array in _flatten_variables(value):
                yield (f"{name}.{field}" if field in variables else field), array
            continue
        if isinstance(value, sparray | spmatrix):
            check_decompressed_size(8 * math.prod(value.shape))
            value = value.toarray()
        array = np.squeeze(np.asarray(value, object if isinstance(value, list) else None))
        if array.dtype.kind == "O" and not all(map(np.isscalar, array.flat)):
            array = _unwrap_cells(array, name)
        if array.dtype.kind == "U":
            array = np.char.rstrip(array)
        yield name, array


def _unwrap_cells(array: np.ndarray, name: str) -> np.ndarray:
    """Replace each cell of the cell array `array` by its single element, or None if it is empty."""
    if any(isinstance(cell, Mapping) or np.size(cell) > 1 for cell in array.flat):
        raise InputError(f"its variable {name} holds nested arrays")
    cells = [np.ravel(cell)[0] if np.size(cell) else None for cell in array.flat]
    return np.array(cells, object).reshape(array.shape)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of the file `path` by their lower-case names. Nothing is unpickled."""
    try:
        if path.suffix.lower() == ".npy":
            return {"x": np.load(path, allow_pickle=False)}
        if path.suffix.lower() == ".mat":
            return _read_matlab_arrays(path)
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > 4 * MAX_VALUES:
                raise InputError(f"its decompressed size is over {4 * MAX_VALUES // 10**9} GB")
        with np.load(path, allow_pickle=False) as file:
            return {name.lower(): np.asarray(file[name]) for name in file.files}
    except (*CORRUPT_FILE_ERRORS, ValueError, MemoryError) as error:
        raise InputError(f"cannot read {path} as plain arrays: {error}") from error


def _read_matlab_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of the MATLAB file `path`, with the names and layout of an .npz file.

    The file may have its samples along the last axis, names such as `Xtrain`, or just one matrix
    and one vector with arbitrary names.
    """
    with path.open("rb") as file:
        variables = read_matlab_variables(file)
    arrays = {name.lower(): array for name, array in variables.items()}
    is_matrix_and_vector = sorted(array.ndim > 1 for array in arrays.values()) == [False, True]
    if is_matrix_and_vector and not any(name.startswith("x") for name in arrays):
        arrays = {"x" if array.ndim > 1 else "y": array for array in arrays.values()}

    for stage in ("", "train", "val", "test"):
        x_name = f"x_{stage}" if stage else "x"
        y_name = f"y_{stage}" if stage else "y"
        for name, matlab_name in ((x_name, f"x{stage}"), (y_name, f"y{stage}")):
            if matlab_name in arrays:
                arrays[name] = arrays.pop(matlab_name)
        if x_name in arrays and y_name in arrays:
            arrays[y_name] = np.array(np.atleast_1d(arrays[y_name]).tolist())
            arrays[x_name] = _move_samples_first(arrays[x_name], len(arrays[y_name]))
    return arrays


def _move_samples_first(x: np.ndarray, sample_count: int) -> np.ndarray:
    """Return `x` with its axis of length `sample_count` first, if that axis is the last."""
    if sample_count == 1:
        return x[None]  # reading has removed the axis
    if x.shape[:1] != (sample_count,) and x.shape[-1:] == (sample_count,):
        return np.moveaxis(x, -1, 0)
    return x


def convert_to_samples(array: np.ndarray, source: str) -> Tensor:
    """Convert `array` to a tensor (samples, ...), with the channels of images first.

    Args:
        array: Numbers, with the samples along the first axis.
        source: The name of the data, for error messages.

    Returns:
        uint8 for uint8; float64 for feature vectors whose dtype is wider than float32, since they
        may hold timestamps or serial numbers that need all their digits; otherwise float32.
    """
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"x of {source} must hold an array of numbers, not {array.dtype}")
    if array.size > MAX_VALUES:
        raise InputError(f"{source} has over {MAX_VALUES:,} values")
    if array.ndim == 1 or (array.ndim == 3 and array.dtype == np.uint8):
        array = array[:, None]
    elif array.ndim == 4 and _is_channels_last(array.shape):
        array = array.transpose(0, 3, 1, 2)

    dtype: type[np.generic] = np.float32
    if array.dtype == np.uint8:
        dtype = np.uint8
    elif array.ndim == 2 and not np.can_cast(array.dtype, np.float32):
        dtype = np.float64
    x = torch.from_numpy(array.astype(dtype, order="C"))
    if array.dtype.kind == "f" and x.numel():
        extremes = torch.stack(x.aminmax()).float()
        if not extremes.isfinite().all():
            raise InputError(f"x of {source} has values that are NaN or infinite")
    return x


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[3] in _CHANNEL_COUNTS and shape[1] not in _CHANNEL_COUNTS
