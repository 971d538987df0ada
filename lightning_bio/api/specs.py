"""Converting Python's classes and objects to the plain values of a config."""

import copy
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn

from lightning_bio.config import objects
from lightning_bio.data import Arrays, SupervisedData, Table
from lightning_bio.data.table import as_list
from lightning_bio.errors import InputError
from lightning_bio.models import Classifier, Supervised
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import SECTIONS, Config
from lightning_bio.redaction import make_serializable

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_CLASSIFIER_PATH = "lightning_bio.models.Classifier"
_FLAGS = ("fresh", "resume", "trust")
_TOP_LEVEL_OPTIONS = (*SECTIONS, "workers", "ray", "output")


def convert_arguments(command: str, model: object, data: object, keywords: Config) -> Config:
    """Return the arguments of a call of `command` as plain values, by the names of its options."""
    options: Config = {}
    if model is not None:
        options["model"] = _convert_model(model)
    if data is not None:
        if keywords.get("data.ignore") is not None:
            data = _ignore_columns(data, keywords["data.ignore"])
        options["data"] = _convert_data(data)
    for name, value in keywords.items():
        if value is None or (name in _FLAGS and not value):
            continue
        if name in _FLAGS:
            options[name] = True
        elif name == "data" and isinstance(value, Mapping):
            options[f"{command}.data"] = {key: _convert_data(item) for key, item in value.items()}
        elif name == "data":
            options[f"{command}.data"] = list(map(_convert_data, value))
        elif command == "fit" or "." in name or name in _TOP_LEVEL_OPTIONS:
            options[name] = convert_to_plain(value)
        else:
            options[f"{command}.{name}"] = _convert_job_option(value)
    return options


def convert_to_plain(value: object) -> Any:
    """Return `value` in JSON's types. A `functools.partial` stands for a class with options."""
    if isinstance(value, Mapping):
        return {str(key): convert_to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(convert_to_plain, value))
    if isinstance(value, type):
        return {"class_path": _get_import_path(value)}
    if isinstance(value, partial) and isinstance(value.func, type):
        positional = inspect.signature(value.func).bind_partial(*value.args).arguments
        init_args = convert_to_plain(positional | value.keywords)
        return {"class_path": _get_import_path(value.func), "init_args": init_args}
    if isinstance(value, LightningDataModule):
        return _convert_data_module(value)
    if isinstance(value, nn.Module):
        return _convert_module(value)
    if hasattr(value, "fit") and hasattr(value, "get_params"):
        return _convert_estimator(value)
    if inspect.isroutine(value):
        return _get_import_path(value)
    plain = make_serializable(value.tolist() if isinstance(value, torch.Tensor) else value)
    if plain is None or isinstance(plain, str | int | float | list):
        return plain
    name = type(value).__name__
    raise InputError(f"a {name} instance cannot be stored; pass its class, or partial({name}, ...)")


def _convert_job_option(value: object) -> object:
    """Convert `value`. In a grid or a space, `model` and `data` convert as those arguments do."""
    if isinstance(value, list | tuple):
        return list(map(_convert_job_option, value))
    if not isinstance(value, Mapping):
        return convert_to_plain(value)
    converters = {"model": _convert_model, "data": _convert_data}
    converted = {}
    for name, choices in value.items():
        if name in converters and isinstance(choices, list | tuple):
            converted[name] = list(map(converters[name], choices))
        else:
            converted[name] = convert_to_plain(choices)
    return converted


def _convert_model(model: object) -> object:
    """Return the spec of `model`. A plain network is wrapped in `Classifier`, which trains any."""
    spec = convert_to_plain(model)
    definition = model.func if isinstance(model, partial) else model
    cls = definition if isinstance(definition, type) else type(definition)
    if issubclass(cls, nn.Module) and not issubclass(cls, LightningModule):
        return {"class_path": _CLASSIFIER_PATH, "init_args": {"network": spec}}
    return spec


def _convert_data(data: object) -> object:
    return convert_to_plain(_wrap_pair(data))


def _ignore_columns(data: object, columns: object) -> object:
    """Return `data` with `columns` ignored, so that its DataFrame is stored without them."""
    data = _wrap_pair(data)
    if isinstance(data, Table):
        data = copy.copy(data)
        data.ignore = as_list(convert_to_plain(columns))
    return data


def _wrap_pair(data: object) -> object:
    """Return a pair `(x, y)` as a DataModule, and any other `data` unchanged."""
    if isinstance(data, pd.DataFrame):
        raise InputError("a DataFrame needs a target column; pass data=Table(frame, target=...)")
    if not (isinstance(data, tuple) and len(data) == 2):
        return data
    x, y = data
    if not isinstance(x, pd.DataFrame):
        return Arrays(x, y)
    if len(y) != len(x):
        raise InputError(f"x has {len(x):,} rows, and y {len(y):,}")
    is_named = isinstance(y, pd.DataFrame) or isinstance(getattr(y, "name", None), str)
    targets = pd.DataFrame(y) if is_named else pd.DataFrame(np.asarray(y)).add_prefix("y")
    names: list[int | str] = list(map(str, targets))
    frame = pd.concat([x, targets.set_axis(x.index)], axis=1)
    return Table(frame, names if len(names) > 1 else names[0])


def _get_import_path(definition: Callable[..., object]) -> str:
    """Return the dotted path of `definition`, or raise InputError if it is not importable."""
    path = f"{definition.__module__}.{definition.__qualname__}"
    try:
        is_reachable = resolve_name(path) is definition
    except (ImportError, AttributeError, ValueError):
        raise InputError(
            f"{definition.__name__} must be defined at the top level of a module or cell"
        ) from None
    if not is_reachable:
        raise InputError(f"{definition.__name__} has been redefined; pass the new definition")
    return path


def _convert_data_module(data: LightningDataModule) -> Config:
    """Return the spec of `data`. In-memory samples are saved, for workers and later commands."""
    if not type(data).__module__.startswith("lightning_bio.data."):
        return objects.store_object(objects.StoredData, data)
    spec = _convert_hyperparameters(data)
    options = spec["init_args"]
    if isinstance(data, Table) and (parquet := data.parquet):
        options["path"] = objects.save_input(
            parquet, "table.parquet", lambda file: file.write(parquet)
        )
    elif isinstance(data, Arrays) and data.arrays:
        arrays: dict[str, Any] = data.arrays
        options["path"] = objects.save_input(arrays, "arrays.npz", partial(np.savez, **arrays))
    if isinstance(data, SupervisedData) and data.augment:
        options["augment"] = convert_to_plain(data.augment)
    return spec


def _convert_module(module: nn.Module) -> Config:
    """Return the spec of `module`: a built-in model by its options, any other as a pickle."""
    name = type(module).__name__
    if isinstance(module, Supervised):
        spec = _convert_hyperparameters(module)
        if isinstance(module, Classifier):
            spec["init_args"]["network"] = convert_to_plain(module.network)
        elif hasattr(module, "network"):
            raise InputError(
                f"this {name} has weights already; pass a new one, its `network`, or a run's id"
                " as `start_from`"
            )
        return spec
    if next(module.parameters(), None) is not None:
        print_notice(
            f"Except in compare, every run of this {name} starts from its current weights."
        )
    if not module.training:  # pretrained modules come in eval mode, which Lightning would keep
        module = copy.deepcopy(module).train()
    loader = objects.StoredModel if isinstance(module, LightningModule) else objects.StoredNetwork
    return objects.store_object(loader, module)


def _convert_estimator(estimator: "BaseEstimator") -> Config:
    """Return the spec of `estimator`: by its options if they are scalars, else as a pickle.

    Only scikit-learn's public classes are named by their options.
    """
    from sklearn.base import clone

    cls = type(estimator)
    defaults = _get_defaults(cls)
    options = estimator.get_params(deep=False)
    changed_options = {
        name: value for name, value in options.items() if repr(value) != repr(defaults.get(name))
    }
    package = ".".join(cls.__module__.split(".")[:2])
    is_public = (
        package.startswith("sklearn.") and getattr(sys.modules[package], cls.__name__, None) is cls
    )
    if is_public and all(map(_is_json_scalar, changed_options.values())):
        return {"class_path": f"{package}.{cls.__name__}", "init_args": changed_options}
    return objects.store_object(objects.StoredEstimator, clone(estimator))


def _is_json_scalar(value: object) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def _convert_hyperparameters(component: LightningModule | LightningDataModule) -> Config:
    """Return the spec of `component`, with the options that differ from its class's defaults."""
    defaults = make_serializable(_get_defaults(type(component)))
    options = dict(component.hparams)
    initial_options = component.hparams_initial
    for name, value in vars(component).items():  # such as a `batch_size` that was set afterwards
        if {type(value), type(initial_options.get(name))} <= {
            int,
            float,
        } and value != initial_options[name]:
            options[name] = value
    changed_options = {
        name: value
        for name, value in options.items()
        if name not in defaults or defaults[name] != value
    }
    return {
        "class_path": _get_import_path(type(component)),
        "init_args": convert_to_plain(changed_options),
    }


def _get_defaults(cls: type) -> dict[str, object]:
    """Return the defaults of the constructor parameters of `cls` and of its bases."""
    constructors = (
        vars(base)["__init__"] for base in cls.__mro__[::-1] if "__init__" in vars(base)
    )
    return {
        name: parameter.default
        for constructor in constructors
        for name, parameter in inspect.signature(constructor).parameters.items()
        if parameter.default is not parameter.empty
    }
