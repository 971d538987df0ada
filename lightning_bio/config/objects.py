"""Python objects stored as files that a config can name, so that any process can load them.

They are pickles, so an untrusted checkpoint that names one needs `--trust`.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import IO, Self

import cloudpickle
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from lightning_bio.config.imports import check_pickle
from lightning_bio.errors import InputError
from lightning_bio.files import open_atomically
from lightning_bio.migrations import load_pickle
from lightning_bio.plain_config import Config
from lightning_bio.provenance import hash_object

INPUTS_DIRECTORY = Path("mlruns", "inputs")


class _Stored:
    """A class that a config can name. Calling it returns the object that is pickled in `file`."""

    def __new__(cls, name: str, file: str) -> Self:
        check_pickle(file)
        try:
            return load_pickle(Path(file).read_bytes())
        except FileNotFoundError:
            raise InputError(f"the {name} that was passed from Python is missing: {file}") from None


class StoredNetwork(_Stored, nn.Module):
    def __init__(self, name: str, file: str) -> None: ...


class StoredModel(_Stored, LightningModule):
    def __init__(self, name: str, file: str) -> None: ...


class StoredData(_Stored, LightningDataModule):
    def __init__(self, name: str, file: str) -> None: ...


class StoredEstimator(_Stored):
    def __init__(self, name: str, file: str) -> None: ...


def store_object(loader: type[_Stored], value: object) -> Config:
    """Pickle `value` as it is now, and return the spec with which `loader` gives a copy of it."""
    name = type(value).__name__
    try:
        path = save_input(value, f"{name}.pkl", lambda file: cloudpickle.dump(value, file))
    except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(f"this {name} cannot be copied ({error}); pass its class") from error
    init_args = {"name": name, "file": path}
    return {"class_path": f"{__name__}.{loader.__name__}", "init_args": init_args}


def save_input(value: object, name: str, write: Callable[[IO[bytes]], object]) -> str:
    """Return the path of a file `name` that holds `value`, calling `write` if there is none yet.

    Equal values with equal code have one file.
    """
    path = INPUTS_DIRECTORY / hash_object(value) / name
    if not path.exists():
        with open_atomically(path, durable=True) as file:
            write(file)
    return path.as_posix()
