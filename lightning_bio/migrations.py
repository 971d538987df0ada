"""Upgrading stored configs, checkpoints, studies and pickles to the current format.

Each reader calls one function of this module, so no other code sees an earlier format. A migration
is keyed by the last format that needs it, and changes nothing that it has already migrated.

This module imports neither torch nor Lightning.
"""

import copy
import io
import pickle
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from lightning_bio.errors import InputError

METADATA_KEY = "lightning_bio"
"""The key of this package's metadata in a checkpoint, and among a study's user attributes."""
FORMAT_VERSION = 6
"""The format of checkpoints, of the DataModule states in them, and of stored configs."""
FORMAT_KEY = "format"

# The former modules whose definitions a module now holds, as far as stored data can name them.
_FORMER_MODULES = {
    "batches": ("features",),
    "biophysics": ("biophysics.tripartite",),
    "data.corpora": ("data.imdb", "data.lines"),
    "data.forecasting": ("data.mackey_glass",),
    "data.images": ("data.pictures",),
    "data.in_memory": ("data.tables.stored_frames",),
    "data.preprocessing": ("data.augmentation", "data.input_noise", "data.levels", "data.scaling"),
    "data.series": ("data.timeline",),
    "data.tables.cells": ("data.tables.categories",),
    "data.tables.matching": ("data.tables.positional",),
    "data.tables.reading": ("data.tables.delimited",),
    "data.tables.sheet": ("data.tables.layout",),
    "data.targets": ("data.labels",),
    "data.toy": ("data.digits", "data.noise", "data.shapes"),
    "data.vision": ("data.cifar", "data.mnist"),
    "jobs.compare.candidates": ("comparisons.initialization",),
    "models.convolutional": ("models.dendritic_cnn",),
    "models.denn": ("models.dann",),
    "models.mlp": ("models.maxout", "models.perceptron"),
    "models.recurrent": ("models.lstm", "models.rnn"),
    "nn.activations": ("nn.gain",),
    "nn.convolution": ("nn.residual",),
    "nn.dendritic": ("nn.branch_maxima",),
    "nn.dispatch": ("nn.fast_gpu", "nn.inspection", "nn.products", "nn.reruns", "nn.second_order"),
    "nn.glia": ("nn.glia_readings", "nn.glia_response"),
    "nn.neurons": ("nn.synapses",),
    "nn.recurrent": ("nn.hidden", "nn.recurrence"),
    "nn.retrofit": ("nn.retrofit.dendrites", "nn.retrofit.glia", "nn.retrofit.rewiring"),
    "nn.scopes": ("nn.retrofit.scopes",),
    "nn.tracing": ("nn.retrofit.flow", "nn.retrofit.samples", "nn.retrofit.tracing"),
    "nn.wiring": ("nn.branches",),
    "rules": ("rules.pruning",),
    "search.pruning": ("search.pruner",),
    "search.sampler": ("search.counts",),
    "train.stacking.chain": ("train.stacking.forms",),
    "train.stacking.layer": (
        "train.stacking.attributes",
        "train.stacking.functions",
        "train.stacking.random_stream",
        "train.stacking.trial",
    ),
    "train.stacking.stack": ("train.stacking.check", "train.stacking.optimizer_state"),
    "train.stacking.stacked": ("train.stacking.linear", "train.stacking.padding"),
    "train.steps": ("train.scores",),
    "train.tasks": ("train.tasks.classification", "train.tasks.regression", "train.tasks.task"),
}
MOVED_MODULES: dict[str, str] = {
    f"lightning_bio.{former_name}": f"lightning_bio.{name}"
    for name, former_names in _FORMER_MODULES.items()
    for former_name in former_names
} | {
    "lightning_bio.models.lstm:_LastState": "lightning_bio.models.recurrent:_LSTMReadout",
    "lightning_bio.models.rnn:_LastState": "lightning_bio.models.recurrent:_RNNReadout",
    "lightning_bio.train.recipe:Recipe": "lightning_bio.train.optimizer_config:OptimizerConfig",
}
"""The current name of each module, or "module:name", that stored data may name by an old one."""

type PlainDict = dict[str, Any]
type _Migrations = dict[int, Callable[[PlainDict], None]]

_NO_PRUNER = "optuna.pruners.NopPruner"
_TRAINER_LIMITS = {"max_epochs", "max_steps", "max_time"}
_FORMAT_3_EPOCHS = 10
_FORMAT_3_LEARNING_RATE = 0.001
_FORMAT_3_MODEL_DEFAULTS: dict[str, PlainDict] = {
    "MLP": {"hidden": [18], "activation": "sigmoid", "lr": _FORMAT_3_LEARNING_RATE},
    "GliaMLP": {"hidden": [18], "activation": "sigmoid", "lr": _FORMAT_3_LEARNING_RATE},
    "DENN": {"hidden": [64, 64], "branches": 8, "lr": _FORMAT_3_LEARNING_RATE},
    "SingleBranch": {"calibrate": False},
    "DNM": {"calibrate": False},
}
_FORMAT_3_DATA_DEFAULTS = {"class_weights": "none", "positive": None, "task": "classification"}

# The options that every format has stored for the built-in models, DataModules and jobs.
_MODEL_OPTIONS = {"lr", "lr_decay", "weight_decay"}
_DATA_OPTIONS = {"batch_size", "val_size", "val_split", "folds", "fold", "random_labels", "seed"}
_SWEEP_OPTIONS = {"grid", "seeds", "folds", "name", "test"}
_SEARCH_OPTIONS = {"space", "population", "generations", "metric", "direction", "sampler"}


def migrate_config(config: PlainDict, is_stored: bool = False) -> PlainDict:
    """Return `config` in the current format, without its format number.

    Args:
        config: The contents of a config file.
        is_stored: Whether the file is known to come from a run, and not from a user's editor.

    Raises:
        InputError: If the config's format is unknown.
    """
    config = _update_import_paths(config)
    has_number = isinstance(config.get(FORMAT_KEY), int)  # `export` has a text option `format`
    version = config.pop(FORMAT_KEY) if has_number else _infer_format(config, is_stored)
    check_format(version, "the config")
    _apply_migrations(_CONFIG_MIGRATIONS, config, version)
    return config


def migrate_checkpoint(checkpoint: PlainDict) -> None:
    """Upgrade the metadata of `checkpoint` in place. Its `format` stays as it was saved.

    A DataModule upgrades its own state with `migrate_data_state`, since any Trainer may load it.
    """
    metadata = checkpoint[METADATA_KEY]
    metadata["config"] = migrate_config({**metadata["config"], FORMAT_KEY: metadata[FORMAT_KEY]})
    _apply_migrations(_METADATA_MIGRATIONS, metadata, metadata[FORMAT_KEY])


def migrate_data_state(state: PlainDict) -> PlainDict:
    """Return `state`, from `SupervisedData.state_dict()`, in the current format."""
    state = dict(state)
    version = state.get(FORMAT_KEY, 2 if "reads_as_format_1" in state else 1)
    _apply_migrations(_DATA_STATE_MIGRATIONS, state, version)
    return {**state, FORMAT_KEY: FORMAT_VERSION}


def migrate_study_settings(settings: PlainDict) -> PlainDict:
    """Return a study's flattened `settings` as an equivalent current search would store them."""
    # Format 1 kept checksums among them, under names such as "the contents of data.path".
    settings = {name: value for name, value in settings.items() if " " not in name}
    settings.setdefault("search.pruner", _NO_PRUNER)
    return _update_import_paths(settings)


def check_format(version: object, source: str) -> None:
    """Raise `InputError` unless this release can read the format `version` of `source`."""
    if type(version) is not int or version < 1:
        raise InputError(f"the format of {source} must be a positive integer, not {version!r}")
    if version > FORMAT_VERSION:
        raise InputError(f"{source} has format {version}; upgrade lightning-bio to open it")


def locate_definition(module_name: str, name: str) -> tuple[str, str]:
    """Return the current module and name of the definition `name` in `module_name`."""
    if location := MOVED_MODULES.get(f"{module_name}:{name}"):
        module_name, _, name = location.partition(":")
        return module_name, name
    return MOVED_MODULES.get(module_name, module_name), name


class MigratingUnpickler(pickle.Unpickler):
    """Finds each definition where it is now. Like any unpickler, it is for trusted files only."""

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return self.import_module
        return super().find_class(*locate_definition(module, name))

    def import_module(self, module_name: str) -> ModuleType:
        """Import `module_name`, which a pickled function has among its globals."""
        return import_module(MOVED_MODULES.get(module_name, module_name))


def load_pickle(contents: bytes) -> Any:
    """Unpickle the trusted `contents`, which may name modules that have moved."""
    return MigratingUnpickler(io.BytesIO(contents)).load()


def _apply_migrations(migrations: _Migrations, value: PlainDict, version: int) -> None:
    for last_version, migrate in migrations.items():
        if version <= last_version:
            migrate(value)


def _update_import_paths(value: object) -> Any:
    """Return a copy of `value` in which the package's import paths are the current ones."""
    if isinstance(value, dict):
        return {key: _update_import_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_update_import_paths(item) for item in value]
    if isinstance(value, str) and value.startswith("lightning_bio."):
        module_name, _, name = value.rpartition(".")
        return ".".join(locate_definition(module_name, name))
    return value


def _infer_format(config: PlainDict, is_stored: bool) -> int:
    """Return the format of an unnumbered `config`, which a user wrote or format 1 to 5 stored.

    A stored config names every option, and format 4 added `patience` and `class_weights`.
    """
    model_path = _get_class_path(config, "model")
    model_options = _get_options(config, "model").keys()
    data_options = _get_options(config, "data").keys()
    search = config.get("search")
    is_model_complete = model_path.startswith("lightning_bio.") and model_options >= (
        _MODEL_OPTIONS | _get_format_3_defaults(model_path).keys() - {"calibrate"}
    )
    is_data_complete = data_options >= _DATA_OPTIONS
    is_search_complete = isinstance(search, dict) and search.keys() >= _SEARCH_OPTIONS
    # A user's DataModule and `Dinosaurs` have other options, so the other sections decide.
    is_complete = is_data_complete or (
        "seed_everything" in config
        and (is_search_complete or (is_model_complete and _has_custom_data(config)))
    )
    if not (is_stored or is_complete):
        return FORMAT_VERSION
    if is_model_complete and "patience" not in model_options:
        return 3
    if is_data_complete and "class_weights" not in data_options:
        return 3
    return 4


def _has_custom_data(config: PlainDict) -> bool:
    """Return whether `config` names a DataModule that does not take `_DATA_OPTIONS`."""
    module_name, _, name = _get_class_path(config, "data").rpartition(".")
    return name == "Dinosaurs" if module_name.startswith("lightning_bio.") else bool(module_name)


def _get_options(config: PlainDict, section: str) -> PlainDict:
    spec = config.get(section)
    options = spec.get("init_args") if isinstance(spec, dict) else None
    return options if isinstance(options, dict) else {}


def _get_class_path(config: PlainDict, section: str) -> str:
    spec = config.get(section)
    return str(spec.get("class_path", "")) if isinstance(spec, dict) else ""


def _get_format_3_defaults(class_path: str) -> PlainDict:
    module_name, _, name = class_path.rpartition(".")
    is_built_in = not module_name or module_name.startswith("lightning_bio.")
    return copy.deepcopy(_FORMAT_3_MODEL_DEFAULTS.get(name, {})) if is_built_in else {}


def _migrate_config_3(config: PlainDict) -> None:
    """Pin in `config` what format 4 changed: stopping, calibration, class weights, defaults."""
    data_options = _get_options(config, "data")
    if data_options.keys() >= _DATA_OPTIONS and "class_weights" not in data_options:
        data_options |= _FORMAT_3_DATA_DEFAULTS | data_options
        if _get_class_path(config, "data").endswith(".Arrays"):
            data_options.setdefault("grouped", False)

    model_options = _get_options(config, "model")
    if "lr_decay" not in model_options or "patience" in model_options:
        return
    if "calibrate" in _get_format_3_defaults(_get_class_path(config, "model")):
        model_options.setdefault("calibrate", False)
    for models in _list_model_choices(config):
        _add_format_3_defaults(models, model_options)
    if "optimizer" in config and model_options.get("lr") == _FORMAT_3_LEARNING_RATE:
        del model_options["lr"]  # it was the default, and only that is valid with an optimizer
    trainer = config.get("trainer") or {}
    if not trainer.keys() & _TRAINER_LIMITS:
        config["trainer"] = {**trainer, "max_epochs": _FORMAT_3_EPOCHS}


def _list_model_choices(config: PlainDict) -> list[list[str | PlainDict]]:
    """Return each list of models in the sweep's grids and the search's space of `config`."""
    grid = (config.get("sweep") or {}).get("grid") or []
    grids = grid if isinstance(grid, list) else [grid]
    gene = ((config.get("search") or {}).get("space") or {}).get("model", [])
    choices = gene.get("choices", []) if isinstance(gene, dict) else gene
    return [*(grid.get("model", []) for grid in grids), choices]


def _add_format_3_defaults(models: list[str | PlainDict], shared_options: PlainDict) -> None:
    """Give each of `models` its former defaults, apart from `shared_options`."""
    for index, model in enumerate(models):
        spec: PlainDict = model if isinstance(model, dict) else {"class_path": model}
        defaults = _get_format_3_defaults(spec["class_path"])
        missing = {name: defaults[name] for name in defaults if name not in shared_options}
        if missing:
            models[index] = {**spec, "init_args": missing | spec.get("init_args", {})}


def _migrate_config_4(config: PlainDict) -> None:
    """Turn off in `config` what format 5 added: a split for each seed, and pruning."""
    sweep = config.get("sweep")
    if isinstance(sweep, dict) and sweep.keys() == _SWEEP_OPTIONS:
        sweep["vary_data"] = False
    search = config.get("search")
    if isinstance(search, dict) and search.keys() >= _SEARCH_OPTIONS and not search.get("pruner"):
        search["pruner"] = {"class_path": _NO_PRUNER}


def _migrate_metadata_1(metadata: PlainDict) -> None:
    """Record in `metadata` that format 1 had text labels and no hashes of its samples."""
    metadata["label_type"] = "str"
    metadata["recomputes_samples"] = True


def _migrate_data_state_1(state: PlainDict) -> None:
    state.setdefault("label_type", "str")
    state["reads_as_format_1"] = True


def _migrate_data_state_3(state: PlainDict) -> None:
    """Add to `state` the fields for regression and fine-tuning, which format 4 introduced."""
    state.setdefault("target_summary", {"kind": "classification"})
    state.setdefault("earlier", None)


def _migrate_data_state_4(state: PlainDict) -> None:
    state.setdefault("split_version", 1)


def _migrate_data_state_5(state: PlainDict) -> None:
    """Replace the flag `reads_as_format_1` in `state` with a field for each of its effects."""
    encoding = state.get("encoding")
    is_table = isinstance(encoding, dict) and "columns" in encoding
    if is_table:
        columns = list(map(_migrate_column, state["encoding"]["columns"]))
        state["encoding"] = {**state["encoding"], "columns": columns}
    if not state.pop("reads_as_format_1", False):
        return
    state["split_version"] = 0
    state["image_decoder"] = "first_page"
    if is_table:
        state["encoding"] |= {
            "detects_index": False,
            "fills_merged_cells": False,
            "labels_by_spelling": True,
        }


def _migrate_column(column: PlainDict) -> PlainDict:
    """Complete a `column` of format 1, which has only its `mean` or its `categories`.

    Fine-tuning passes such columns on to checkpoints of later formats.
    """
    if "mean" in column and "offset" not in column:
        return {**column, "offset": 0, "joins_digits": True}
    if "categories" in column and "shares" not in column:
        return {**column, "shares": [0] * len(column["categories"]), "allows_unknown": True}
    return column


_CONFIG_MIGRATIONS: _Migrations = {3: _migrate_config_3, 4: _migrate_config_4}
_METADATA_MIGRATIONS: _Migrations = {1: _migrate_metadata_1}
_DATA_STATE_MIGRATIONS: _Migrations = {
    1: _migrate_data_state_1,
    3: _migrate_data_state_3,
    4: _migrate_data_state_4,
    5: _migrate_data_state_5,
}
