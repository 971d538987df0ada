"""The loader for `mlflow.pyfunc.load_model`. Exports name this module, so it cannot move."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_bio.config.resolving import clear_class_caches
from lightning_bio.data import Series
from lightning_bio.errors import InputError
from lightning_bio.inference.predictor import Predictor
from lightning_bio.plain_config import OBJECTS_MODULE
from lightning_bio.provenance import PACKAGE_DIRECTORY, hash_imported_module, hash_source_file
from lightning_bio.tracking.checkpoints import read_checkpoint
from lightning_bio.tracking.model_format import create_client_error
from lightning_bio.train.supervised import METADATA_KEY

_exported_digests: dict[str, str] = {}
"""The source digests of all loaded exports' modules, by name, even if not yet imported."""


class _ServedModel:
    def __init__(self, checkpoint_path: Path) -> None:
        code_directory = checkpoint_path.absolute().parent.parent / "code"
        _register_modules(code_directory)
        checkpoint = read_checkpoint(checkpoint_path)  # trusted, since the export is code already
        config = checkpoint[METADATA_KEY]["config"]
        config = map_pickle_paths(config, lambda file: _locate_pickle(file, code_directory))
        clear_class_caches()
        self.predictor = Predictor(checkpoint, config)

    def predict(self, model_input: object, params: dict[str, object] | None = None) -> pd.DataFrame:
        try:
            # A series has fewer forecasts than rows, and perhaps in another order.
            is_series = isinstance(self.predictor.data, Series)
            return self.predictor.predict(model_input).reset_index(drop=not is_series)
        except InputError as error:
            raise create_client_error(str(error)) from error


def _load_pyfunc(checkpoint: str) -> _ServedModel:
    return _ServedModel(Path(checkpoint))


def map_pickle_paths(value: object, convert: Callable[[str], str]) -> Any:
    """Return a copy of the config `value` with `convert` applied to each stored object's path."""
    if isinstance(value, list):
        return [map_pickle_paths(item, convert) for item in value]
    if not isinstance(value, dict):
        return value
    if str(value.get("class_path")).startswith(f"{OBJECTS_MODULE}."):
        options = value["init_args"]
        return {**value, "init_args": {**options, "file": convert(options["file"])}}
    return {key: map_pickle_paths(item, convert) for key, item in value.items()}


def _locate_pickle(file: str, code_directory: Path) -> str:
    """Return the path of the pickle `file` in `code_directory`, if it is there.

    In an export of an earlier release, `file` is relative to the working directory.
    """
    path = code_directory / file
    return str(path) if path.exists() else file


def _register_modules(code_directory: Path) -> None:
    """Record the modules in `code_directory`, or raise if this process has other versions."""
    digests = {}
    for path in code_directory.rglob("*.py"):
        parts = path.relative_to(code_directory).with_suffix("").parts
        if parts[0] != PACKAGE_DIRECTORY.name and all(part.isidentifier() for part in parts):
            name = ".".join(parts).removesuffix(".__init__")
            digests[name] = hash_source_file(path)
    for name, digest in digests.items():
        if hash_imported_module(name) != digest or _exported_digests.get(name, digest) != digest:
            # MLflow has put `code_directory` first, where it would shadow the other version.
            if sys.path and Path(sys.path[0]).absolute() == code_directory:
                del sys.path[0]
            raise create_client_error(
                f"this process already has another version of the module {name};"
                f" load {code_directory.parent} in a new process"
            )
    _exported_digests.update(digests)
